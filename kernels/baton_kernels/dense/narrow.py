"""The matrix product for few rows, which is bound by reading the weights. It serves any shape, on any card.

The weights take the 64 rows of the tensor cores' tile and the tokens its columns, so little is padded.
"""

import torch
import triton
import triton.language as tl

from baton_kernels.dense.interface import WEIGHT_BLOCK, Weight
from baton_kernels.dense.routing import Schedule, count_tiles, locate
from baton_kernels.dense.rowwise import GROUP, Rows

ROW_TILES = (16, 32, 64)
COLUMNS = 64
STAGES = 6
BLOCKS_PER_SM = 2  # the depth is split until the card holds this many
MIN_STEPS = 4  # of a split


def row_tile(rows: float) -> int:
    return next((tile for tile in ROW_TILES if rows <= tile), ROW_TILES[-1])


@triton.jit(do_not_specialize=["rows", "steps"])
def _narrow_product(
    x: tl.tensor, x_scales: tl.tensor, w: tl.tensor, w_scales: tl.tensor, out: tl.tensor, table: tl.tensor,
    partials: tl.tensor, counters: tl.tensor, rows: tl.tensor, width: tl.tensor, depth: tl.tensor, pitch: tl.tensor,
    steps: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    work, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    column_tiles = tl.cdiv(width, COLUMNS)
    if work >= count_tiles(table, rows, ROWS) * column_tiles:
        return
    expert, first_row, end_row, column_tile = locate(work, table, rows, column_tiles, ROWS)
    row = (first_row + tl.arange(0, ROWS)).to(tl.int64)
    column = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    live_row, live_column = (row < end_row)[None, :], (column < width)[:, None]
    along = tl.arange(0, STEP)
    x += row[None, :] * depth + along[:, None]
    w += (expert * width + column).to(tl.int64)[:, None] * depth + along[None, :]
    all_steps = tl.cdiv(depth, STEP)
    if w_scales is not None:
        x_scales += row
        w_scales += (expert * tl.cdiv(width, GROUP) + column_tile * COLUMNS // GROUP) * all_steps

    total = tl.zeros([COLUMNS, ROWS], tl.float32)
    for step in tl.range(split * steps, min(split * steps + steps, all_steps), num_stages=STAGES):
        live = along < depth - step * STEP
        a = tl.load(w + step * STEP, live_column & live[None, :], 0.0)
        b = tl.load(x + step * STEP, live_row & live[:, None], 0.0)
        if w_scales is None:
            total = tl.dot(a, b, total, input_precision="ieee")
        else:
            scale = tl.load(x_scales + step * pitch) * tl.load(w_scales + step)
            total += tl.dot(a, b) * scale[None, :]

    out += row[None, :] * width + column[:, None]
    if table is None and splits > 1:
        # The last block to arrive adds the parts up in a fixed order, so that the result is repeatable.
        parts = partials + (work * splits * COLUMNS + tl.arange(0, COLUMNS)[:, None]) * ROWS + tl.arange(0, ROWS)
        tl.store(parts + split * ROWS * COLUMNS, total)
        tl.debug_barrier()
        if tl.atomic_add(counters + work, 1) == splits - 1:
            tl.store(counters + work, 0)
            total = tl.zeros([COLUMNS, ROWS], tl.float32)
            for part in tl.range(splits, loop_unroll_factor=4):
                total += tl.load(parts + part * ROWS * COLUMNS, cache_modifier=".cg")
            tl.store(out, total, live_row & live_column)
    else:
        tl.store(out, total, live_row & live_column)


class NarrowProduct:
    """Its launches share counters, so they must follow one another on one stream."""

    def __init__(self, device: torch.device, multiprocessors: int) -> None:
        self._counters = torch.zeros(BLOCKS_PER_SM * multiprocessors, dtype=torch.int32, device=device)

    def __call__(self, x: Rows, weight: Weight, dtype: torch.dtype, schedule: Schedule | None) -> torch.Tensor:
        rows, (width, depth) = len(x.values), weight.values.shape[-2:]
        tile = schedule.tile if schedule else row_tile(rows)
        work = (schedule.tiles if schedule else triton.cdiv(rows, tile)) * triton.cdiv(width, COLUMNS)
        step = WEIGHT_BLOCK // weight.values.itemsize
        all_steps = triton.cdiv(depth, step)
        wanted = 1 if schedule else max(1, min(len(self._counters) // work, all_steps // MIN_STEPS))
        steps = triton.cdiv(all_steps, wanted)
        splits = triton.cdiv(all_steps, steps)
        out = x.values.new_empty(rows, width, dtype=dtype)
        partials = out.new_empty(work * splits * tile * COLUMNS if splits > 1 else 1, dtype=torch.float32)
        _narrow_product[work, splits](
            *x, weight.values, weight.scales, out, schedule.table if schedule else None, partials, self._counters,
            rows, width, depth, x.pitch, steps, tile, COLUMNS, step, STAGES,
        )  # fmt: skip
        return out
