"""Ordered collectives and sequence parallelism, on gloo."""

import math
from dataclasses import replace
from unittest import mock

import numpy as np
import torch

from baton_kernels.ordered_sum.reference import ordered_sum
from baton_workers.models.attention import indexer
from baton_workers.models.residual import HyperConnection, ShiftedHyperConnection
from baton_workers.parallel import groups, sequence
from baton_workers.parallel.groups import Group, Groups
from testkit.dspark import make_dspark_checkpoint
from tests.models.harness import Harness, random_tokens
from tests.models.ranks import on_ranks

TOKENS = random_tokens(130)
PROMPT = 127  # Two ranks cannot divide it evenly.


def terms_of(rank):
    return torch.randn(100, 7, generator=torch.Generator().manual_seed(rank))


def sums_and_logits(group, folder):
    group = replace(group, ordered_sum=ordered_sum)
    with mock.patch.object(groups, "MAX_GATHERED_BYTES", 1000):  # so that both kinds of all-reduce run
        terms = terms_of(group.rank)
        sums = [group.all_reduce(terms[:rows].clone()) for rows in (1, 100)] + [group.reduce_scatter(terms)]
        harnesses = (Harness(folder, "fp8", groups=Groups(group, group)) for _ in range(2))
        return sums, [each.run(TOKENS, chunks) for each, chunks in zip(harnesses, ([130], [3, 61, 50]), strict=True)]


def test_three_ranks_sum_in_their_order_so_chunking_changes_no_bit(checkpoint, tmp_path):
    expected = terms_of(0) + terms_of(1) + terms_of(2)
    for rank, (sums, logits) in enumerate(on_ranks(3, tmp_path, sums_and_logits, checkpoint("v32"))):
        own_rows = torch.cat((expected, torch.zeros(2, 7))).chunk(3)[rank]
        assert all(map(torch.equal, sums, (expected[:1], expected, own_rows)))
        assert torch.equal(*logits)


@torch.inference_mode()
def prefill_and_draft(folder, group):
    """The logits of the prompt's last token and of the drafter, and the tokens of the first connection."""
    harness, rows = Harness(folder, drafter="dspark", groups=Groups(group, group)), []
    tokens, batch = harness.schedule(prefill=[(0, TOKENS[:PROMPT])])
    if harness.model.skipping:
        batch = replace(batch, distances=PROMPT - 24 - np.arange(PROMPT))

    def counting(connection):
        call = connection.__call__
        return mock.patch.object(
            connection, "__call__", lambda self, residual: rows.append(len(residual.stream)) or call(self, residual)
        )

    with counting(HyperConnection), counting(ShiftedHyperConnection):
        hidden = harness.model.begin(tokens, batch, harness.cache).finish()[-1:]
    tokens, block = harness.schedule(prefill=[(0, TOKENS[:5])])
    drafts = harness.model.block_drafter.forward(tokens[:1], block.sub_batch(slice(0, 1)), harness.cache).hidden[:, 0]
    return harness.model.logits(torch.cat((hidden, drafts))), rows[0]


@torch.inference_mode()
def some_rows_and_all(group, folder):
    some, whole = (Harness(folder, groups=Groups(group, group)) for _ in range(2))
    prompt, rows = [(0, TOKENS[:PROMPT])], torch.tensor([5, 63, 64, PROMPT - 1], dtype=torch.int32)
    with mock.patch.object(sequence, "MIN_TOKENS", 100):
        forward = some.model.begin(*some.schedule(prefill=prompt), some.cache)
        return forward.finish_rows(rows), whole.hidden(prefill=prompt)[rows]


def test_the_last_layer_takes_its_rows_from_whichever_rank_has_them(checkpoint, tmp_path):
    for hidden, expected in on_ranks(2, tmp_path, some_rows_and_all, checkpoint("v4")):
        assert torch.equal(hidden, expected)


def with_and_without_sequence_parallelism(group, folders):
    group, results = replace(group, ordered_sum=ordered_sum), []
    for min_tokens in 100, math.inf:
        with (
            mock.patch.object(sequence, "MIN_TOKENS", min_tokens),
            mock.patch.object(indexer, "MIN_TOKENS_PER_RANK", min_tokens / 2),
        ):
            results.append([prefill_and_draft(folder, group) for folder in folders])
    return results


def test_sequence_parallelism_halves_the_hyper_connections_and_changes_no_bit(tmp_path):
    """The ranks also divide attention's input projections and the indexer's queries.

    V4.1 has Engram and skips layers, and each drafter reads hidden states that the ranks have divided.
    """
    folders = [make_dspark_checkpoint(kind, tmp_path / kind) for kind in ("v4", "v41")]
    for divided, replicated in on_ranks(2, tmp_path, with_and_without_sequence_parallelism, folders):
        for folder, (logits, rows), (expected, all_rows) in zip(folders, divided, replicated, strict=True):
            assert (rows, all_rows) == (64, PROMPT) and torch.equal(logits, expected)
            torch.testing.assert_close(logits, prefill_and_draft(folder, Group())[0], atol=1e-4, rtol=0)
