"""Skipping DeepSeek-V4.1's upper layers in prefill changes no bit of what is needed, and computes nothing else."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from baton_kernels.ordered_sum.reference import ordered_sum
from baton_workers.engine.sequence import NO_TOKENS
from baton_workers.engine.step import Chunk, StepPlan
from baton_workers.models.decoder import DecoderLayer
from baton_workers.models.families import family_of
from baton_workers.parallel.groups import Groups
from baton_workers.runner.inputs import needed_distances, prepare_inputs
from testkit.configs import v41_flash_config
from tests.models.harness import Harness, random_tokens
from tests.models.ranks import on_ranks

TOKENS = random_tokens(260)
PROMPT, LOOKBACK = 256, 23
FIRST_NEEDED = PROMPT - 1 - LOOKBACK  # the start of the last prompt token's window


@pytest.fixture(scope="module")
def folder(checkpoint):
    ratios = [0, 2, 2, 2, 1, 1, 1, 1, 1]
    return checkpoint("v41", num_hidden_layers=9, compress_ratios=ratios, index_source_layer_ids=[1, 2, 4, 6])


@pytest.fixture(scope="module")
def expected(folder):
    return Harness(folder).run(TOKENS)[PROMPT - 1 :]


@torch.inference_mode()
def prefill(harness, chunks, first_needed):
    """The last token's logits. A KV row that was skipped and is read anyway makes them NaN."""
    for size in chunks:
        start = harness.lengths[0]
        tokens, batch = harness.schedule([(1, 5)], [(0, TOKENS[start : start + size])])
        distances = np.array([-1000, *(first_needed - np.arange(start, start + size))])
        hidden = harness.model.begin(tokens, replace(batch, distances=distances), harness.cache).finish()
    return harness.model.logits(hidden[-1:])


@pytest.mark.parametrize("chunks", [[256], [100, 70, 1, 30, 55]])
def test_the_sampled_token_and_the_decode_steps_are_exact(folder, expected, chunks):
    harness = Harness(folder)
    logits = [prefill(harness, chunks, FIRST_NEEDED), *(harness.step([(0, token)]) for token in TOKENS[PROMPT:])]
    assert torch.equal(torch.cat(logits), expected)


@torch.inference_mode()
def prefill_on_dp_rank(group, folder, chunks_by_rank):
    group = replace(group, ordered_sum=ordered_sum)
    harness = Harness(folder, groups=Groups(experts=group, data=group))
    for sizes in zip(*chunks_by_rank, strict=True):
        start, size = harness.lengths[0], sizes[group.rank]
        tokens, batch = harness.schedule(prefill=[(0, TOKENS[start : start + size])])
        batch = replace(batch, dp_tokens=max(sizes), distances=FIRST_NEEDED - np.arange(start, start + size))
        hidden = harness.model.begin(tokens, batch, harness.cache).finish()
    return harness.model.logits(hidden[-1:])


def test_a_dp_rank_may_run_out_of_tokens_in_any_layer(folder, expected, tmp_path):
    """Each of rank 0's chunks skips from a later layer, so some leave after their candidate blocks are selected."""
    chunks_by_rank = [[150, 20, 23, 23, 17, 23], [1, 100, 130, 5, 10, 10]]
    for logits in on_ranks(2, tmp_path, prefill_on_dp_rank, folder, chunks_by_rank):
        torch.testing.assert_close(logits, expected[:1], atol=1e-4, rtol=0)


def test_each_upper_layer_runs_on_one_window_fewer(folder):
    with mock.patch.object(DecoderLayer, "__call__", autospec=True, side_effect=DecoderLayer.__call__) as run:
        prefill(Harness(folder), [PROMPT], FIRST_NEEDED)
    tokens = [len(call.args[1].values) - 1 for call in run.call_args_list]  # without the decode token
    assert tokens == [PROMPT] * 4 + [1 + windows * LOOKBACK for windows in (4, 3, 2, 1, 0)]


@torch.inference_mode()
def test_the_tokens_between_two_windows_of_one_chunk_skip_and_both_windows_are_exact(folder, expected):
    harness, checkpoint = Harness(folder), 64
    windows = (checkpoint - LOOKBACK, checkpoint), (FIRST_NEEDED, PROMPT - 1)
    plan = StepPlan([], [], [], [Chunk(0, 0, np.array(TOKENS[:PROMPT]), True, 0, NO_TOKENS, windows)], PROMPT)
    tokens, batch = harness.schedule(prefill=[(0, TOKENS[:PROMPT])])
    batch = replace(batch, distances=needed_distances(plan, prepare_inputs(plan, (0, 0, -1))))
    with mock.patch.object(DecoderLayer, "__call__", autospec=True, side_effect=DecoderLayer.__call__) as run:
        hidden = harness.model.begin(tokens, batch, harness.cache).finish()
    assert [len(call.args[1].values) for call in run.call_args_list[-3:]] == [1 + 4 * LOOKBACK, 1 + 2 * LOOKBACK, 1]
    assert torch.equal(harness.model.logits(hidden[-1:]), expected[:1])
    harness.lengths[0] = checkpoint  # as after a prefix hit there
    assert torch.equal(harness.step([(0, TOKENS[checkpoint])]), Harness(folder).run(TOKENS[: checkpoint + 1])[-1:])


def test_flash_needs_its_upper_layers_for_the_last_2414_tokens():
    skipping = family_of(v41_flash_config()).skipping
    assert (skipping.first_layer, 128 + skipping.reach(20)) == (20, 2414)
