"""The block-scaled fp8 product for many rows on Hopper, which is bound by the tensor cores.

A block stays on its multiprocessor and takes tiles of 128 rows by two weight blocks. One warp feeds a ring of
shared-memory stages, and two warp groups take 64 rows each. Every 128 values of depth have scales of their own, so a
group must stop to fold each partial product into its total, and meanwhile the other group has the tensor cores.
"""

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from baton_kernels.dense.interface import WEIGHT_BLOCK, Weight
from baton_kernels.dense.routing import Schedule, count_tiles, locate
from baton_kernels.dense.rowwise import GROUP, Rows, group_scale, swiglu

GROUP_ROWS = 64  # of one warp group, which stores all of them: an expert's rows must start at a multiple
TILE_ROWS = 2 * GROUP_ROWS
STAGES = 4
OUTS = 1

HALF = gl.constexpr(GROUP_ROWS)
TILE = gl.constexpr(TILE_ROWS)
MMA = gl.constexpr(gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, WEIGHT_BLOCK, 32]))


@gluon.jit
def _blocks(column_tile, width, GATED: gl.constexpr):
    """A tile's two weight blocks: neighbours, or one of the gate and the same one of the up projection."""
    if GATED:
        return column_tile, column_tile + width // (2 * GROUP)
    else:
        return 2 * column_tile, min(2 * column_tile + 1, (width - 1) // GROUP)


@gluon.jit
def _feed(x, w, ring, shape, table, GATED: gl.constexpr):
    x_tiles, w_tiles, full, empty = ring
    rows, width, steps = shape
    STAGES: gl.constexpr = full.shape[0]
    column_tiles = gl.cdiv(width, 2 * GROUP)
    turn = 0
    for work in range(gl.program_id(0), count_tiles(table, rows, TILE) * column_tiles, gl.num_programs(0)):
        expert, row, end_row, column_tile = locate(work, table, rows, column_tiles, TILE)
        left, right = _blocks(column_tile, width, GATED)
        both = row + HALF < end_row
        for step in range(steps):
            stage = turn % STAGES
            mbarrier.wait(empty.index(stage), (turn // STAGES & 1) ^ 1)
            landed, at = full.index(stage), step * GROUP
            mbarrier.expect(landed, (TILE + 2 * GROUP) * GROUP, pred=both)
            mbarrier.expect(landed, (HALF + 2 * GROUP) * GROUP, pred=not both)
            tma.async_copy_global_to_shared(w, [expert * width + left * GROUP, at], landed, w_tiles.index(2 * stage))
            tma.async_copy_global_to_shared(
                w, [expert * width + right * GROUP, at], landed, w_tiles.index(2 * stage + 1)
            )
            tma.async_copy_global_to_shared(x, [row, at], landed, x_tiles.index(2 * stage))
            tma.async_copy_global_to_shared(x, [row + HALF, at], landed, x_tiles.index(2 * stage + 1), pred=both)
            turn += 1


@gluon.jit
def _multiply(x_tile, w_tile, part):
    part = hopper.warpgroup_mma(x_tile, w_tile.permute((1, 0)), part, use_acc=False, is_async=True)
    return hopper.warpgroup_mma_wait(0, deps=[part])


@gluon.jit
def _fold(total, part, scale):
    """Impure, or the compiler moves it past the next product and keeps two partial products in registers."""
    operands = [part, scale[:, None], total]
    return gl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", operands, gl.float32, False, 1)


@gluon.jit
def _release(stage):
    """One thread arrives for the whole group."""
    gl.thread_barrier()
    mbarrier.arrive(stage)


@gluon.jit
def _store(out, staging, values, row, column, PENDING: gl.constexpr):
    tma.store_wait(PENDING)
    gl.thread_barrier()
    staging.store(values.to(out.dtype))
    hopper.fence_async_shared()
    gl.thread_barrier()
    tma.async_copy_shared_to_global(out, [row, column], staging)


@gluon.jit
def _compute(x_scales, w_scales, out, out_scales, staging, ring, shape, table, GATED: gl.constexpr, SIDE: gl.constexpr):
    x_tiles, w_tiles, full, empty = ring
    rows, width, steps = shape
    STAGES: gl.constexpr = full.shape[0]
    OUTS: gl.constexpr = staging.shape[0] // 2
    column_tiles = gl.cdiv(width, 2 * GROUP)
    turn = 0
    for work in range(gl.program_id(0), count_tiles(table, rows, TILE) * column_tiles, gl.num_programs(0)):
        expert, row, end_row, column_tile = locate(work, table, rows, column_tiles, TILE)
        row += SIDE * HALF
        if row >= end_row:
            for idle in range(turn, turn + steps):
                mbarrier.wait(full.index(idle % STAGES), idle // STAGES & 1)
                _release(empty.index(idle % STAGES))
        else:
            left, right = _blocks(column_tile, width, GATED)
            own_rows = row + gl.arange(0, HALF, gl.SliceLayout(1, MMA))
            row_scales = x_scales + gl.minimum(own_rows, end_row - 1) * steps
            left_scales = w_scales + (expert * gl.cdiv(width, GROUP) + left) * steps
            right_scales = left_scales + (right - left) * steps
            row_scale, left_scale, right_scale = gl.load(row_scales), gl.load(left_scales), gl.load(right_scales)
            first = gl.zeros([HALF, GROUP], gl.float32, MMA)
            second = gl.zeros([HALF, GROUP], gl.float32, MMA)
            part = gl.zeros([HALF, GROUP], gl.float32, MMA)
            for step in range(steps):
                stage = (turn + step) % STAGES
                first_scale, second_scale = row_scale * left_scale, row_scale * right_scale
                ahead = min(step + 1, steps - 1)
                row_scale = gl.load(row_scales + ahead)
                left_scale, right_scale = gl.load(left_scales + ahead), gl.load(right_scales + ahead)
                mbarrier.wait(full.index(stage), (turn + step) // STAGES & 1)
                x_tile = x_tiles.index(2 * stage + SIDE)
                part = _multiply(x_tile, w_tiles.index(2 * stage), part)
                first = _fold(first, part, first_scale)
                part = _multiply(x_tile, w_tiles.index(2 * stage + 1), part)
                _release(empty.index(stage))
                second = _fold(second, part, second_scale)
            if GATED:
                hidden = swiglu(first, second)
                scale = group_scale(gl.max(gl.abs(hidden), 1))
                gl.store(out_scales + own_rows * column_tiles + column_tile, scale, own_rows < end_row)
                _store(out, staging.index(SIDE * OUTS), hidden * (1 / scale)[:, None], row, left * GROUP, 0)
            else:
                _store(out, staging.index(SIDE * OUTS), first, row, left * GROUP, OUTS - 1)
                _store(out, staging.index(SIDE * OUTS + OUTS - 1), second, row, right * GROUP, OUTS - 1)
        turn += steps
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["rows", "width", "steps"])
def _product(
    x, x_scales, w, w_scales, out, out_scales, table, rows, width, steps,
    GATED: gl.constexpr, STAGES: gl.constexpr, OUTS: gl.constexpr,
):  # fmt: skip
    x_tiles = gl.allocate_shared_memory(x.dtype, [2 * STAGES, HALF, GROUP], x.layout)
    w_tiles = gl.allocate_shared_memory(w.dtype, [2 * STAGES, GROUP, GROUP], w.layout)
    staging = gl.allocate_shared_memory(out.dtype, [2 * OUTS, HALF, GROUP], out.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=2)
    hopper.fence_async_shared()
    ring, shape = (x_tiles, w_tiles, full, empty), (rows, width, steps)
    gl.warp_specialize(
        [
            (_compute, (x_scales, w_scales, out, out_scales, staging, ring, shape, table, GATED, 0)),
            (_compute, (x_scales, w_scales, out, out_scales, staging, ring, shape, table, GATED, 1)),
            (_feed, (x, w, ring, shape, table, GATED)),
        ],
        [4, 1],
        [232, 40],
    )


def _tiles(matrix: torch.Tensor, rows: int) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8 * matrix.itemsize, rank=2)
    return TensorDescriptor.from_tensor(matrix, [rows, WEIGHT_BLOCK], layout)


def serves(weight: Weight, dtype: torch.dtype) -> bool:
    """The copy engine needs rows of whole 16-byte units."""
    width, depth = weight.values.shape[-2:]
    return weight.scales is not None and dtype == torch.bfloat16 and width % 8 == 0 and depth % WEIGHT_BLOCK == 0


def count_work(rows: int, width: int) -> int:
    return triton.cdiv(rows, TILE_ROWS) * triton.cdiv(width, 2 * WEIGHT_BLOCK)


def product(x: Rows, weight: Weight, out: Rows, schedule: Schedule | None, multiprocessors: int) -> Rows:
    """Fill `out` with the product, or if `out` is quantized with silu(its first half) * its second half."""
    rows, (width, depth) = len(x.values), weight.values.shape[-2:]
    _product[(multiprocessors,)](
        _tiles(x.values, GROUP_ROWS), x.scales, _tiles(weight.values.view(-1, depth), WEIGHT_BLOCK), weight.scales,
        _tiles(out.values, GROUP_ROWS), out.scales, schedule.table if schedule else None,
        rows, width, depth // WEIGHT_BLOCK, out.scales is not None, STAGES, OUTS,
    )  # fmt: skip
    return out
