"""Runs a step's plan through the model on one rank, and draws its tokens."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from baton_kernels.batch import Batch, Span
from baton_kernels.sampling.choose import choose_processor, choose_sampler
from baton_workers.engine.step import Masks, PendingResults, RowResult, StepPlan
from baton_workers.models.interface import Model
from baton_workers.runner import logprobs
from baton_workers.runner.copies import download, mark, upload
from baton_workers.runner.graphs import Graphs
from baton_workers.runner.inputs import LAST_DRAWN, StepInputs, padding_column, step_inputs
from baton_workers.runner.logprobs import Scores
from baton_workers.runner.rows import Rows
from baton_workers.runner.sizing import Sizes
from baton_workers.runner.tables import PageTables


class Drawn(NamedTuple):
    tokens: torch.Tensor  # int32 [rows]
    logits: torch.Tensor  # float32 [rows, vocabulary]: the model's own, before any penalty


class Forward(NamedTuple):
    """A step whose model pass has been started."""

    plan: StepPlan
    inputs: StepInputs
    hidden: torch.Tensor  # [tokens, hidden], and then a graph's padding


class Downloads(NamedTuple):
    tokens: torch.Tensor  # of the rows that drew
    scores: Scores | None  # of those tokens, if any row wants them
    target_scores: list[list[Scores]]  # for each chunk


class ModelRunner:
    """A `Runner`. On a GPU no call waits for the device, but for the one that `draw` returns."""

    width = 1

    def __init__(self, model: Model, tables: PageTables, sizes: Sizes, device: torch.device) -> None:
        self._model, self._tables, self._sizes, self._device = model, tables, sizes, device
        self._rows = Rows(sizes.sequences, sizes.vocabulary, device)
        self._sample, self._process = choose_sampler(device), choose_processor(device)
        self._alternatives: dict[int, int | None] = {}  # that each row's log-probabilities list, if it wants any
        self._forward: Callable[[], Forward]
        self._model_graphs: Graphs[torch.Tensor] | None = None
        self._draw_graphs: Graphs[Drawn] | None = None
        self._graphs_take_spans = False
        self.backends = model.backends | {"sampler": self._sample.name}

    @torch.inference_mode()
    def capture_graphs(self, prompt_tokens: int) -> None:
        """Steps of decode rows then run in graphs, and so do all steps of up to `prompt_tokens` tokens."""
        most_rows, padding = min(self._sizes.sequences, self._sizes.tokens), self._rows.padding
        largest, device = max(most_rows, prompt_tokens), self._device
        self._model_graphs = Graphs(self._run_model, padding_column(padding), largest, device)
        hidden = self._model_graphs(np.array([padding_column(padding)], np.int32).T)
        self._draw_input = hidden.new_zeros((most_rows, hidden.shape[1]))
        self._draw_graphs = Graphs(
            lambda rows: self._draw_tokens(self._draw_input[: len(rows)], rows), [padding], most_rows, device
        )
        self._graphs_take_spans = prompt_tokens > 0
        self.backends["decode_step"] = f"CUDA graphs for batches of {', '.join(map(str, self._model_graphs.sizes))}"

    def launch(self, plan: StepPlan) -> None:
        """A CPU puts the work off until the draw, or it would hold back the results of the step before."""
        self._forward = functools.cache(lambda: self._start_forward(plan))
        if self._device.type == "cuda":
            self._forward()

    @torch.inference_mode()
    def draw(self, masks: Masks) -> PendingResults:
        plan, inputs, hidden = self._forward()
        del self._forward
        target_scores = self._score_targets(plan, inputs, hidden)
        alternatives = [self._alternatives[row] for row in inputs.drawing_rows]
        tokens, scores = torch.empty(0), None
        if masks.rows:
            self._rows.set_masks(masks)
        if count := len(inputs.drawing_rows):
            drawn = self._start_draw(inputs, hidden)
            tokens = download(drawn.tokens[:count])
            if wanted := [number for number in alternatives if number is not None]:
                scores = logprobs.score(drawn.logits[:count], drawn.tokens[:count], max(wanted))
        wait = mark(self._device)

        def results() -> list[RowResult]:
            wait()
            return _read_results(plan, alternatives, Downloads(tokens, scores, target_scores))

        return results

    @torch.inference_mode()
    def _start_forward(self, plan: StepPlan) -> Forward:
        if plan.new_rows:
            self._tables.clear(self._rows.start(plan.new_rows))
            self._alternatives.update((new.row, new.logprobs) for new in plan.new_rows)
        self._tables.add(plan.new_pages)
        inputs, graphs = step_inputs(plan), self._model_graphs
        fits = graphs is not None and inputs.columns.shape[1] <= graphs.sizes[-1]
        if graphs and fits and (self._graphs_take_spans or not inputs.spans):
            return Forward(plan, inputs, graphs(inputs.columns))
        columns = upload(self._device, *inputs.columns)
        return Forward(plan, inputs, self._run_model(*columns, context=plan.context, spans=inputs.spans))

    def _run_model(
        self, *columns: torch.Tensor, context: int | None = None, spans: tuple[Span, ...] = ()
    ) -> torch.Tensor:
        """Without `context` and `spans` it asks nothing of the host, and a captured graph serves any step."""
        tokens, rows, offsets, counted = columns
        positions = self._rows.lengths.index_select(0, rows) + offsets
        tokens = torch.where(tokens == LAST_DRAWN, self._rows.last_tokens.index_select(0, rows), tokens)
        self._rows.lengths.index_add_(0, rows, counted)
        return self._model.forward(tokens, Batch(positions, rows, context or self._sizes.context, spans), self._tables)

    def _start_draw(self, inputs: StepInputs, hidden: torch.Tensor) -> Drawn:
        count, rows = len(inputs.drawing_rows), np.array(inputs.drawing_rows, np.int32)
        if count == inputs.columns.shape[1]:
            hidden = hidden[:count]
        else:
            hidden = hidden.index_select(0, *upload(self._device, np.array(inputs.drawing_columns, np.int32)))
        if self._draw_graphs is None:
            return self._draw_tokens(hidden, *upload(self._device, rows))
        self._draw_input[:count].copy_(hidden)
        return self._draw_graphs(rows[None])

    def _draw_tokens(self, hidden: torch.Tensor, rows: torch.Tensor) -> Drawn:
        logits, params = self._model.logits(hidden), self._rows.sampling(rows)
        tokens = self._sample(self._process(logits, rows, params.position, self._rows.rules), params)
        self._rows.record(rows.long(), tokens)
        return Drawn(tokens, logits)

    def _score_targets(self, plan: StepPlan, inputs: StepInputs, hidden: torch.Tensor) -> list[list[Scores]]:
        scores: list[list[Scores]] = []
        for start, chunk in zip(inputs.chunk_starts, plan.chunks, strict=True):
            scores.append([])
            if len(chunk.targets):
                (targets,) = upload(self._device, chunk.targets)
                alternatives = self._alternatives[chunk.row] or 0
                scores[-1] = logprobs.score_prompt(self._model.logits, hidden[start:], targets, alternatives)
        return scores


def _read_results(plan: StepPlan, alternatives: list[int | None], downloads: Downloads) -> list[RowResult]:
    scores = downloads.scores.read() if downloads.scores else []
    drawn = []
    for place, (token, wanted) in enumerate(zip(downloads.tokens.tolist(), alternatives, strict=True)):
        own = [] if wanted is None else [scores[place]._replace(top=scores[place].top[:wanted])]
        drawn.append(RowResult([token], own, []))

    decoding = len(plan.decode_rows)
    results, chunks_drawn = drawn[:decoding], iter(drawn[decoding:])
    for chunk, tiles in zip(plan.chunks, downloads.target_scores, strict=True):
        result = next(chunks_drawn) if chunk.draws else RowResult([], [], [])
        results.append(result._replace(target_logprobs=[logprob for tile in tiles for logprob in tile.read()]))
    return results
