import numpy as np
import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from baton_workers.engine import drawing
from baton_workers.engine.interface import Sampling
from baton_workers.engine.sequence import BANNED, Sequence
from tests.engine.simulation import job

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def shaped(logits, one):
    """Shape the last row as the job's next draw would, and check that the others are left alone."""
    sequence = Sequence(one, 0, print)
    result = logits.clone()
    drawing.shape(result, {len(logits) - 1: sequence.next_chunk(sequence.known).choose.shaping})
    assert torch.equal(result[:-1], logits[:-1])
    return result[-1]


@pytest.fixture
def logits(device):
    return torch.randn(3, 70, generator=torch.Generator().manual_seed(0)).to(device)


@devices
def test_the_repetition_penalty_is_transformers(logits):
    one = job([1, 2, 2, 5], 9, generated=(5, 9), sampling=Sampling(repetition_penalty=1.7))
    history = torch.tensor([[1, 2, 2, 5, 5, 9]], device=logits.device)
    torch.testing.assert_close(shaped(logits, one), RepetitionPenaltyLogitsProcessor(1.7)(history, logits[-1:])[0])


@devices
def test_presence_and_frequency_count_the_answer_but_not_the_prompt(logits):
    sampling = Sampling(presence_penalty=0.5, frequency_penalty=0.25, logit_bias={4: 2.0, 6: -1.0})
    change = shaped(logits, job([1, 2], 9, generated=(3, 3, 4), sampling=sampling)) - logits[-1]
    assert change[:8].tolist() == pytest.approx([0, 0, 0, -1.0, 1.25, 0, -1.0, 0], abs=1e-6)


@devices
def test_a_grammar_that_allows_only_stopping_overrules_min_tokens(logits):
    class Only:
        def allowed(self):
            return np.array([0, 1 << 3], np.int32)  # token 35; the mask is shorter than the vocabulary

    result = shaped(logits, job([1], 9, constraint=Only(), stop_tokens=frozenset([35]), min_tokens=2))
    assert result.isfinite().nonzero().tolist() == [[35]]
    assert result[35].item() == pytest.approx(BANNED)
