"""Which of a step's tokens take which way through attention."""

from collections.abc import Iterator
from itertools import groupby
from typing import Literal, NamedTuple

from baton_kernels.batch import Batch, Span
from baton_kernels.indexer.chunks import pack
from baton_kernels.spec import AttentionSpec

Way = Literal["decode", "ragged", "prefill"]
FEWEST_CUT_OFF = 1024  # tokens, which repay the launches of a route of their own


class Route(NamedTuple):
    """Consecutive tokens that one call of a back end serves."""

    way: Way
    rows: slice  # of the step's tokens
    batch: Batch
    selects: bool  # false when its tokens attend to their whole contexts


def split(batch: Batch, spec: AttentionSpec) -> list[Route]:
    """Routes that cover the batch in order, so that each one's tensors are slices of the step's."""
    routes = []
    start = batch.decode_tokens
    if start:
        # A captured graph must select whatever the contexts are now. A CPU can look, and skip the scoring.
        on_cpu = batch.positions.is_cpu
        context = max(int(batch.positions[:start].max()), 0) + 1 if on_cpu else batch.max_context
        part = Batch(batch.positions[:start], batch.sequences[:start], context)
        routes.append(Route("decode", slice(0, start), part, spec.top_k > 0 and (context > spec.top_k or not on_cpu)))
    for way, spans in _runs(batch.spans, spec):
        rows = slice(start, start + sum(span.count for span in spans))
        # Copies, because Triton compiles another variant for a pointer that is not aligned.
        positions, sequences = batch.positions[rows].clone(), batch.sequences[rows].clone()
        part = Batch(positions, sequences, max(span.context for span in spans), tuple(spans))
        routes.append(Route(way, rows, part, way == "prefill" and spec.top_k > 0))
        start = rows.stop
    return routes


def _cut_where_dense_ends(spans: tuple[Span, ...], spec: AttentionSpec) -> Iterator[Span]:
    """The start of a long prompt attends to everything, which the dense way does several times as fast."""
    for span in spans:
        sparse = span.context - spec.dense_context
        if sparse > 0 and span.count - sparse >= FEWEST_CUT_OFF:
            yield Span(span.sequence, span.count - sparse, spec.dense_context)
            yield Span(span.sequence, sparse, span.context)
        else:
            yield span


def _runs(spans: tuple[Span, ...], spec: AttentionSpec) -> Iterator[tuple[Way, list[Span]]]:
    for short, neighbours in groupby(
        _cut_where_dense_ends(spans, spec), lambda span: span.context <= spec.dense_context
    ):
        run = list(neighbours)
        if short:
            for chunk in pack([span.context for span in run], spec.dense_keys):
                yield "ragged", run[chunk.start : chunk.stop]
        else:
            yield "prefill", run
