"""Which of a step's tokens take which way through attention."""

from collections.abc import Iterator
from itertools import groupby
from typing import Literal, NamedTuple

from baton_kernels.batch import Batch, Span
from baton_kernels.indexer.chunks import pack
from baton_kernels.spec import AttentionSpec

Way = Literal["decode", "ragged", "masked", "prefill"]
FEWEST_CUT_OFF = 1024  # tokens, which repay the launches of a route of their own
MASKED_SHARE = 4  # a span repays the decompressing of a context up to this many times its length


class Route(NamedTuple):
    """Consecutive tokens that one call of a back end serves."""

    way: Way
    rows: slice  # of the step's tokens
    batch: Batch
    selects: bool  # false when its tokens attend to their whole contexts


def split(batch: Batch, spec: AttentionSpec, masked_context: int) -> list[Route]:
    """Routes that cover the batch in order, so that each one's tensors are slices of the step's."""
    routes = []
    start = batch.decode_tokens
    if start:
        # A captured graph must select whatever the contexts are now. A CPU can look, and skip the scoring.
        on_cpu = batch.positions.is_cpu
        context = max(int(batch.positions[:start].max()), 0) + 1 if on_cpu else batch.max_context
        part = Batch(batch.positions[:start], batch.sequences[:start], context)
        routes.append(Route("decode", slice(0, start), part, spec.top_k > 0 and (context > spec.top_k or not on_cpu)))
    for way, spans in _runs(batch.spans, spec, masked_context):
        rows = slice(start, start + sum(span.count for span in spans))
        # Copies, because Triton compiles another variant for a pointer that is not aligned.
        positions, sequences = batch.positions[rows].clone(), batch.sequences[rows].clone()
        part = Batch(positions, sequences, max(span.context for span in spans), tuple(spans))
        routes.append(Route(way, rows, part, way != "ragged" and spec.top_k > 0))
        start = rows.stop
    return routes


def _pieces(span: Span, spec: AttentionSpec, masked_context: int) -> list[tuple[Way, Span]]:
    """The start of a long prompt attends to most of its context, which the dense ways do several times as fast."""
    start, end = span.context - span.count, min(span.context, masked_context)
    way: Way
    if span.context <= spec.dense_context:
        return [("ragged", span)]
    if end - start >= max(spec.top_k, end // MASKED_SHARE, 1):
        way = "masked"
    elif spec.dense_context - start >= FEWEST_CUT_OFF:
        way, end = "ragged", spec.dense_context
    else:
        return [("prefill", span)]
    first = way, Span(span.sequence, end - start, end)
    return [first, ("prefill", span._replace(count=span.context - end))] if end < span.context else [first]


def _runs(spans: tuple[Span, ...], spec: AttentionSpec, masked_context: int) -> Iterator[tuple[Way, list[Span]]]:
    pieces = (piece for span in spans for piece in _pieces(span, spec, masked_context))
    for way, neighbours in groupby(pieces, lambda piece: piece[0]):
        run = [span for _, span in neighbours]
        if way == "ragged":
            for chunk in pack([span.context for span in run], spec.dense_keys):
                yield way, run[chunk.start : chunk.stop]
        elif way == "masked":
            yield from ((way, [span]) for span in run)
        else:
            yield way, run
