"""A model with a cache of its own, driven step by step without the engine."""

from contextlib import nullcontext
from unittest import mock

import torch

from baton_kernels.batch import Batch, Span
from baton_kernels.spec import BackendPolicy, Limits
from baton_kernels.workspace import Workspace
from baton_workers.cache.pools import PageRun
from baton_workers.models.attention import gqa
from baton_workers.models.families import read_family
from baton_workers.models.interface import DraftState, LoadOptions, Placement
from baton_workers.parallel.groups import Groups
from baton_workers.runner.tables import PageTables
from testkit.checkpoints import VOCABULARY

CPU = torch.device("cpu")
NAN_BYTE = 0xFF  # a NaN in every dtype of the KV cache


def random_tokens(count, seed=0):
    return torch.randint(VOCABULARY, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def relative_errors(logits, expected):
    return (logits - expected).norm(dim=1) / expected.norm(dim=1)


class InMemoryWeightStore:
    """Shares weights between models, as the cache process does between workers."""

    memory = contents = None

    def open(self, size):
        if self.memory is None:
            self.memory = torch.empty(size, dtype=torch.uint8)
        return self.memory, self.contents

    def filled(self, contents):
        self.contents = contents


class Harness:
    """Sequences are numbered from 0. Their pages are shuffled, and every byte that they have not written is NaN."""

    def __init__(
        self,
        folder,
        kind="unquantized",
        *,
        cache_scale=None,
        weight_store=None,
        dtype=torch.float32,
        device=CPU,
        padded=False,
        dummy=False,
        drafter=None,
        index_topk=None,
        groups=None,
        context=512,
        sequences=4,
        logits_bytes=1 << 16,
        batch_invariant=False,
    ):
        self.family, self.device, self.drafter = read_family(folder, drafter, index_topk), device, drafter
        self.placement = Placement(device, dtype, kind, cache_scale, groups or Groups())
        self.limits = Limits(context, sequences, context, logits_bytes)
        workspace = Workspace(device)
        with mock.patch.object(gqa, "pads_rows", lambda _: True) if padded else nullcontext():
            self.pools = self.family.pools(self.placement)
            self.model = self.family.load(
                None if dummy else folder,
                LoadOptions(
                    self.placement, self.limits, workspace, BackendPolicy(batch_invariant=batch_invariant), weight_store
                ),
            )
        workspace.lock()
        self.reset()

    def reset(self):
        sequences, context = self.limits.sequences, self.limits.context
        count = sequences * max(pool.pages_for(context) for pool in self.pools)
        self.pages = torch.randperm(count, generator=torch.Generator().manual_seed(0)).view(sequences, -1)
        self.lengths = [0] * sequences
        self.memory = [
            torch.full((count * pool.page_bytes,), NAN_BYTE, dtype=torch.uint8, device=self.device)
            for pool in self.pools
        ]
        self.cache = PageTables(self.pools, self.memory, sequences, context, context)

    def _allocate_pages(self):
        """Allocate only the pages that a sequence has reached, so that the rest of its block table is -1."""
        for sequence, length in enumerate(self.lengths):
            runs = [PageRun(0, self.pages[sequence, : pool.pages_for(length)].tolist()) for pool in self.pools]
            self.cache.add([(sequence, runs)])

    def schedule(self, decode=(), prefill=(), padding=0):
        """The tokens and batch of a step: `decode` (sequence, token) pairs, padding, `prefill` (sequence, tokens)."""
        rows, spans = [], []

        def append(sequence, tokens):
            rows.extend((token, self.lengths[sequence] + index, sequence) for index, token in enumerate(tokens))
            self.lengths[sequence] += len(tokens)

        for sequence, token in decode:
            append(sequence, [token])
        rows += [(0, -1, 0)] * padding
        for sequence, tokens in prefill:
            append(sequence, tokens)
            spans.append(Span(sequence, len(tokens), self.lengths[sequence]))
        tokens, positions, sequences = (
            torch.tensor(column, dtype=torch.int32, device=self.device) for column in zip(*rows, strict=True)
        )
        self._allocate_pages()
        return tokens, Batch(positions, sequences, max(self.lengths), tuple(spans))

    @torch.inference_mode()
    def hidden(self, decode=(), prefill=(), padding=0):
        """Run one step, and return the hidden states of every token but the padding."""
        tokens, batch = self.schedule(decode, prefill, padding)
        hidden = self.model.begin(tokens, batch, self.cache).finish()
        if self.drafter == "mtp":
            hidden = self.model.draft_layer.forward(tokens, DraftState(hidden, None), batch, self.cache).hidden
        assert hidden.isfinite().all()
        return hidden[batch.positions >= 0]

    def step(self, decode=(), prefill=(), padding=0):
        """The logits of every token but the padding."""
        return self.model.logits(self.hidden(decode, prefill, padding)).cpu()

    def run(self, tokens, chunks=(), sequence=0):
        """The logits of `tokens`: prefill `chunks` of these sizes, or all at once, and decode the rest."""
        logits, start = [], 0
        for size in chunks or [len(tokens)]:
            logits.append(self.step(prefill=[(sequence, tokens[start : start + size])]))
            start += size
        return torch.cat(logits + [self.step(decode=[(sequence, token)]) for token in tokens[start:]])

    def greedy(self, prompt, count, sequence=0, chunk=512):
        for start in range(0, len(prompt), chunk):
            hidden = self.hidden(prefill=[(sequence, prompt[start : start + chunk])])
        tokens = [int(self.model.logits(hidden[-1:]).argmax())]
        while len(tokens) < count:
            tokens.append(int(self.step(decode=[(sequence, tokens[-1])]).argmax()))
        return tokens

    def selections(self, tokens):
        """The top-k slots that each indexer selects in a prefill of `tokens`."""
        indexer, chosen = self.model.layers[0].attention.ops.indexer, []
        select = indexer.select
        with mock.patch.object(indexer, "select", lambda *inputs: chosen.append(select(*inputs)) or chosen[-1]):
            self.run(tokens)
        return chosen
