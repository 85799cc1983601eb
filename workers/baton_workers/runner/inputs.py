"""A step's plan as the model takes it: one column for each token, the decode rows first."""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton_kernels.batch import Span
from baton_workers.engine.step import StepPlan

LAST_DRAWN = -1  # in place of a token: the one that its row drew last


class StepInputs(NamedTuple):
    # [4, tokens]: the token, its row, how far past the row's length it stands, and 1 to count it into that length.
    columns: NDArray[np.int32]
    spans: tuple[Span, ...]  # a chunk of one token is none: it is computed as a decode row is
    chunk_starts: list[int]  # among the columns
    drawing_columns: list[int]  # those after which a token is drawn, and their rows
    drawing_rows: list[int]


def padding_column(padding_row: int) -> tuple[int, int, int, int]:
    return 0, padding_row, 0, 0


def step_inputs(plan: StepPlan) -> StepInputs:
    decoding = len(plan.decode_rows)
    *starts, total = itertools.accumulate((len(chunk.tokens) for chunk in plan.chunks), initial=decoding)
    columns = np.ones((4, total), np.int32)
    tokens, rows, offsets, _ = columns
    tokens[:decoding], rows[:decoding], offsets[:decoding] = LAST_DRAWN, plan.decode_rows, 0
    spans, drawing_columns, drawing_rows = [], list(range(decoding)), plan.decode_rows.copy()
    for start, chunk in zip(starts, plan.chunks, strict=True):
        count = len(chunk.tokens)
        place = slice(start, start + count)
        tokens[place], rows[place], offsets[place] = chunk.tokens, chunk.row, np.arange(count)
        if count > 1:
            spans.append(Span(chunk.row, count, chunk.start + count))
        if chunk.draws:
            drawing_columns.append(place.stop - 1)
            drawing_rows.append(chunk.row)
    return StepInputs(columns, tuple(spans), starts, drawing_columns, drawing_rows)
