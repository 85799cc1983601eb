"""Runs a step's plan through the model on one rank."""

import itertools
from collections.abc import Callable

import numpy as np
import torch

from baton_kernels.batch import Batch, Span
from baton_kernels.sampling.choose import choose_sampler
from baton_kernels.sampling.interface import Draw
from baton_workers.cache.keys import pages_for
from baton_workers.engine import drawing
from baton_workers.engine.graphs import DecodeGraphs
from baton_workers.engine.paging import Paging
from baton_workers.engine.sizing import LOGPROB_ROWS, Sizes
from baton_workers.engine.step import DRAWN, Choose, Chunk, ChunkResult, NewPages, StepPlan
from baton_workers.models.interface import Model
from baton_workers.runner.copies import download, upload


class ModelRunner:
    def __init__(self, model: Model, paging: Paging, sizes: Sizes) -> None:
        self._model, self._paging, self._sizes, self._device = model, paging, sizes, paging.device
        self._sampler = choose_sampler(self._device)
        self._graphs: DecodeGraphs | None = None
        # Each row's latest token stays on the device, so the next step can start before the host has read it.
        self._drawn = torch.zeros(sizes.sequences + 1, dtype=torch.int32, device=self._device)
        self.overlaps = self._device.type == "cuda"
        self.backends = model.backends | {"sampler": self._sampler.name}

    def warm_up(self) -> None:
        """Compile the kernels of every kind of step, and let the allocator see the largest, before a user waits."""
        context, largest = self._sizes.context, min(self._sizes.tokens, self._sizes.context)
        counts = [largest, *(count for count in (2048, 512, 128, 64, 32, 16, 2, 1) if count < largest)]
        steps = [(start, count) for count in counts for start in (0, context - count)] if self.overlaps else [(0, 1)]
        pages = NewPages(0, 0, [self._paging.scratch_page] * pages_for(context))
        for start, count in steps:
            tokens = [token % self._sizes.vocabulary for token in range(count)]
            chunk = Chunk(0, start, tokens, Choose(1.0, 0, 0.9, 0.0, 0, None), None, [])
            self.launch(StepPlan([chunk], [pages]))()

    @torch.inference_mode()
    def capture_graphs(self) -> None:
        def forward(tokens: torch.Tensor, positions: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
            return self._forward(tokens, Batch(positions, rows, self._sizes.context))

        largest = min(self._sizes.sequences, self._sizes.tokens)
        self._graphs = DecodeGraphs(forward, (0, -1, self._paging.padding_row), largest, self._device)
        self.backends["decode_step"] = f"CUDA graphs for batches of {', '.join(map(str, self._graphs.sizes))}"

    @torch.inference_mode()
    def launch(self, plan: StepPlan) -> Callable[[], list[ChunkResult]]:
        chunks = plan.chunks
        self._paging.add_pages(plan.new_pages)
        hidden = self._hidden(chunks)
        starts = list(itertools.accumulate((len(chunk.tokens) for chunk in chunks), initial=0))
        outputs = self._draw(hidden, [(end - 1, c) for end, c in zip(starts[1:], chunks, strict=True) if c.choose])
        for start, chunk in zip(starts, chunks, strict=False):
            if chunk.targets:
                outputs += self._score_targets(hidden[start:], chunk)
        values = download(self._device, outputs)
        return lambda: _results(chunks, values())

    def _hidden(self, chunks: list[Chunk]) -> torch.Tensor:
        counts = [len(chunk.tokens) for chunk in chunks]
        tokens = np.array([token for chunk in chunks for token in chunk.tokens], np.int32)
        sequences = np.repeat(np.arange(len(chunks), dtype=np.int32), counts)
        shifts = np.array([chunk.start for chunk in chunks]) - np.cumsum(counts) + counts
        positions = (np.arange(len(tokens)) + shifts[sequences]).astype(np.int32)
        rows = np.array([chunk.row for chunk in chunks], np.int32)
        spans = tuple(
            Span(chunks[i].row, count, chunks[i].start + count) for i, count in enumerate(counts) if count > 1
        )
        if self._graphs and not spans:
            return self._graphs(tokens, positions, rows)
        inputs = upload(self._device, tokens, positions, rows[sequences])
        return self._forward(inputs[0], Batch(inputs[1], inputs[2], int(positions.max()) + 1, spans))

    def _forward(self, tokens: torch.Tensor, batch: Batch) -> torch.Tensor:
        tokens = torch.where(tokens == DRAWN, self._drawn[batch.sequences], tokens)
        return self._model.forward(tokens, batch, self._paging.tables)

    def _draw(self, hidden: torch.Tensor, drawers: list[tuple[int, Chunk]]) -> list[torch.Tensor]:
        """The tokens that follow the given rows of `hidden`, then their scores if any chunk wants them."""
        if not drawers:
            return []
        chunks = [chunk for _, chunk in drawers]
        last, rows, *draw = upload(
            self._device,
            np.array([index for index, _ in drawers]),
            np.array([chunk.row for chunk in chunks]),
            *drawing.draw_arrays(chunks),
        )
        logits = self._model.logits(hidden if len(hidden) == len(chunks) else hidden[last])
        alternatives = [chunk.logprobs for chunk in chunks if chunk.logprobs is not None]
        logprobs = logits.log_softmax(1) if alternatives else None
        if shapings := {i: c.choose.shaping for i, c in enumerate(chunks) if c.choose and c.choose.shaping}:
            logits = logits.contiguous()
            drawing.shape(logits, shapings)
        tokens = self._sampler(logits, Draw(*draw))
        self._drawn.index_copy_(0, rows, tokens)
        return [tokens] if logprobs is None else [tokens, *drawing.score(logprobs, tokens, max(alternatives))]

    def _score_targets(self, hidden: torch.Tensor, chunk: Chunk) -> list[torch.Tensor]:
        (targets,) = upload(self._device, np.array(chunk.targets))
        tiles = [
            drawing.score(self._model.logits(rows).log_softmax(1), tokens, chunk.logprobs or 0)
            for rows, tokens in zip(
                hidden[: len(targets)].split(LOGPROB_ROWS), targets.split(LOGPROB_ROWS), strict=True
            )
        ]
        return [torch.cat(parts) for parts in zip(*tiles, strict=True)]


def _results(chunks: list[Chunk], values: list[list]) -> list[ChunkResult]:
    """Deal out a step's downloads, which come in the order that `launch` made them."""
    downloads = iter(values)
    drawers = [chunk for chunk in chunks if chunk.choose]
    tokens = iter(next(downloads) if drawers else ())
    scored = any(chunk.logprobs is not None for chunk in drawers)
    logprobs = iter(drawing.read_scores(*itertools.islice(downloads, 3)) if scored else ())
    results = []
    for chunk in chunks:
        token, logprob = (next(tokens), next(logprobs, None)) if chunk.choose else (None, None)
        own = logprob._replace(top=logprob.top[: chunk.logprobs]) if logprob and chunk.logprobs is not None else None
        targets = drawing.read_scores(*itertools.islice(downloads, 3)) if chunk.targets else []
        results.append(ChunkResult(token, own, targets))
    return results
