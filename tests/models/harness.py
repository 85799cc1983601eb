"""A model with a cache of its own, driven step by step without the engine."""

from unittest import mock

import torch

from baton_kernels.batch import Batch, Span
from baton_kernels.layout import PAGE_SIZE, LayerCache
from baton_kernels.spec import Limits
from baton_kernels.workspace import Workspace
from baton_workers.models.config import ModelConfig
from baton_workers.models.loader import LoadOptions, cache_layout, load_model
from baton_workers.models.shard import Shard
from testkit.checkpoints import VOCABULARY

CPU = torch.device("cpu")
NAN_BYTE = 0xFF  # in every type that the cache holds


def random_tokens(count, seed=0):
    return torch.randint(VOCABULARY, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def relative_errors(logits, expected):
    return (logits - expected).norm(dim=1) / expected.norm(dim=1)


class Harness:
    """Sequences are numbered from 0. Their pages are shuffled, and every byte that they have not written is NaN."""

    def __init__(
        self,
        folder,
        kind="unquantized",
        *,
        dtype=torch.float32,
        device=CPU,
        padded=False,
        dummy=False,
        shard=None,
        context=512,
        sequences=4,
        logits_bytes=1 << 16,
    ):
        self.config = config = ModelConfig.read(folder)
        self.device = device
        self.layout = cache_layout(config, kind, dtype, torch.device("cuda") if padded else device, 1.0)
        self.limits = Limits(context, sequences, context, logits_bytes)
        workspace = Workspace(device)
        options = LoadOptions(device, self.layout, self.limits, workspace, "auto", "auto", shard or Shard())
        self.model = load_model(config, None if dummy else folder, options)
        workspace.lock()
        self.reset()

    def reset(self):
        layers, indexed, layout = self.config.layers, self.config.indexer_layers, self.layout
        count = self.limits.sequences * -(-self.limits.context // PAGE_SIZE)
        shuffled = torch.randperm(count, generator=torch.Generator().manual_seed(0), dtype=torch.int32)
        self.pages = shuffled.view(self.limits.sequences, -1).to(self.device)
        self.lengths = [0] * self.limits.sequences
        self.latents, self.keys = (
            torch.full(shape, NAN_BYTE, dtype=torch.uint8, device=self.device)
            for shape in (
                (count * layers, PAGE_SIZE, layout.latent_row_bytes),
                (count * sum(indexed), PAGE_SIZE * layout.index_row_bytes),
            )
        )

    def caches(self):
        starts = torch.arange(self.pages.shape[1]) * PAGE_SIZE
        unused = (starts >= torch.tensor(self.lengths)[:, None]).to(self.device)
        layers, indexed = self.config.layers, self.config.indexer_layers
        return [
            LayerCache(
                self.layout,
                self.latents,
                (self.pages * layers + layer).masked_fill(unused, -1),
                self.keys,
                (self.pages * sum(indexed) + sum(indexed[:layer])).masked_fill(unused | (not indexed[layer]), -1),
            )
            for layer in range(layers)
        ]

    @torch.inference_mode()
    def hidden(self, decode=(), prefill=(), padding=0):
        """One step of `decode` (sequence, token) pairs, then padding, then `prefill` (sequence, tokens) pairs."""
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
        hidden = self.model.forward(tokens, Batch(positions, sequences, max(self.lengths), tuple(spans)), self.caches())
        assert hidden.isfinite().all()
        return hidden[positions >= 0]

    def step(self, decode=(), prefill=(), padding=0):
        """The logits of every token but the padding."""
        return self.model.logits(self.hidden(decode, prefill, padding)).cpu()

    def run(self, tokens, chunks=(), sequence=0):
        """Logits of `tokens`: spans of the sizes in `chunks`, or one of them all, and then the rest one by one."""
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
        """What each indexer chooses for a prefill of `tokens`."""
        indexer, chosen = self.model.ctx.indexer, []
        select = indexer.select
        with mock.patch.object(indexer, "select", lambda *inputs: chosen.append(select(*inputs)) or chosen[-1]):
            self.run(tokens)
        return chosen
