"""The block-scaled fp8 product for many rows on Hopper, which is bound by the tensor cores.

A block stays on its multiprocessor and takes tiles of 128 rows by two weight blocks. One warp feeds a ring of
shared-memory stages, and two warp groups take 64 rows each. Every 128 values of depth have scales of their own, so a
group must stop to fold each partial product into its total, and meanwhile the other group has the tensor cores.

An expert's tokens lie anywhere in the input. The copy engine cannot gather, so four warps then copy the rows.

Blocks draw their tiles from one counter. Tiles that share weights then start together, and find them in L2.
"""

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import shared_memory_descriptor as Shared
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor as Tiles
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from baton_kernels import chain, ptx
from baton_kernels.dense.interface import WEIGHT_BLOCK, Weight
from baton_kernels.dense.rowwise import GROUP, Rows, group_scale
from baton_kernels.dense.schedule import Schedule, count_tiles, locate

GROUP_ROWS = 64  # of one warp group, which stores all of them: an expert's rows must start at a multiple
TILE_ROWS = 2 * GROUP_ROWS

STAGES = gl.constexpr(4)  # a power of two
HALF = gl.constexpr(GROUP_ROWS)
TILE = gl.constexpr(TILE_ROWS)
MMA = gl.constexpr(gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, WEIGHT_BLOCK, 32]))
BY_ROW = gl.constexpr(gl.SliceLayout(1, MMA.value))
FOUR_EACH = gl.constexpr(gl.BlockedLayout([4], [32], [1], [0]))
GATHER_WARPS = gl.constexpr(4)
SIXTEEN_EACH = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [GATHER_WARPS.value, 1], [1, 0]))
FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.constexpr_function
def _one_each(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1], [32], [warps], [0])


@gluon.jit
def _blocks(column_tile: gl.tensor, width: gl.tensor, GATED: gl.constexpr) -> gl.tuple:
    """A tile's two weight blocks: neighbours, or one of the gate and the same one of the up projection."""
    if GATED:
        return column_tile, column_tile + width // (2 * GROUP)
    else:
        return 2 * column_tile, min(2 * column_tile + 1, (width - 1) // GROUP)


@gluon.jit
def _await(barriers: Shared, turn: gl.tensor) -> None:
    mbarrier.wait(barriers.index(turn & (STAGES - 1)), (turn & STAGES) // STAGES)


@gluon.jit
def _announce(works: Shared, empty: Shared, turn: gl.tensor, work: gl.tensor) -> None:
    """The number of a piece of work travels with its first stage."""
    _await(empty, turn + STAGES)
    works.index(turn & (STAGES - 1)).store(gl.full([1], work, gl.int32, _one_each(gl.num_warps())))
    gl.thread_barrier()


@gluon.jit
def _next_work(works: Shared, full: Shared, turn: gl.tensor) -> gl.tensor:
    _await(full, turn)
    return ptx.uniform(gl.max(works.index(turn & (STAGES - 1)).load(BY_ROW), 0))


@gluon.jit
def _find_sources(sources: gl.tensor, row: gl.tensor, end_row: gl.tensor, depth: gl.tensor) -> gl.tuple:
    """Where each half of a tile's rows start in the input, and the tokens of all. Rows past the end get token 0."""
    upper = row + gl.arange(0, HALF, gl.SliceLayout(1, SIXTEEN_EACH))
    every = row + gl.arange(0, TILE, _one_each(GATHER_WARPS))
    return (
        gl.load(sources + upper, upper < end_row, 0) * depth,
        gl.load(sources + upper + HALF, upper + HALF < end_row, 0) * depth,
        gl.load(sources + every, every < end_row, 0),
    )


@gluon.jit
def _gather(tile: Shared, x: gl.tensor, starts: gl.tensor) -> None:
    at = gl.multiple_of(starts, GROUP)[:, None] + gl.arange(0, GROUP, gl.SliceLayout(0, SIXTEEN_EACH))[None, :]
    async_copy.async_copy_global_to_shared(tile, x + at)


@gluon.jit
def _feed(
    x: Tiles, x_scales: gl.tensor, sources: gl.tensor, w: Tiles, w_scales: gl.tensor, counter: gl.tensor,
    ring: gl.tuple, shape: gl.tuple, table: gl.tensor, GATED: gl.constexpr,
) -> None:  # fmt: skip
    x_tiles, w_tiles, row_scales, block_scales, works, full, empty = ring
    rows, width, steps, pitch, _ = shape
    ONE_EACH: gl.constexpr = _one_each(gl.num_warps())
    column_tiles = gl.cdiv(width, 2 * GROUP)
    end = count_tiles(table, rows, TILE) * column_tiles
    work, turn = gl.program_id(0), 0
    while work < end:
        expert, row, end_row, column_tile = locate(work, table, rows, column_tiles, TILE)
        left, right = _blocks(column_tile, width, GATED)
        both = row + HALF < end_row
        if sources is not None:
            upper, lower, tokens = _find_sources(sources, row, end_row, steps * GROUP)
        _announce(works, empty, turn, work)
        for step in range(steps):
            _await(empty, turn + STAGES)  # the lap before; a fresh barrier counts as having passed it
            stage = turn & (STAGES - 1)
            landed, at = full.index(stage), step * GROUP
            if sources is None:
                source = x_scales + gl.multiple_of(step * pitch + row, 4) + gl.arange(0, TILE, FOUR_EACH)
            else:
                source = x_scales + (step * pitch + tokens)
                _gather(x_tiles.index(2 * stage), x + at, upper)
                if both:
                    _gather(x_tiles.index(2 * stage + 1), x + at, lower)
            async_copy.async_copy_global_to_shared(row_scales.index(stage), source)
            scale = w_scales + expert * gl.cdiv(width, GROUP) * steps + step + gl.arange(0, 1, ONE_EACH)
            async_copy.async_copy_global_to_shared(block_scales.index(2 * stage), scale + left * steps)
            async_copy.async_copy_global_to_shared(block_scales.index(2 * stage + 1), scale + right * steps)
            async_copy.mbarrier_arrive(landed)
            if sources is None:
                mbarrier.expect(landed, (TILE + 2 * GROUP) * GROUP, pred=both)
                mbarrier.expect(landed, (HALF + 2 * GROUP) * GROUP, pred=not both)
            else:
                gl.thread_barrier()  # every warp's copies must be counted before the one arrival that is awaited
                mbarrier.expect(landed, 2 * GROUP * GROUP)
            top = expert * width
            tma.async_copy_global_to_shared(w, [top + left * GROUP, at], landed, w_tiles.index(2 * stage))
            tma.async_copy_global_to_shared(w, [top + right * GROUP, at], landed, w_tiles.index(2 * stage + 1))
            if sources is None:
                tma.async_copy_global_to_shared(x, [row, at], landed, x_tiles.index(2 * stage))
                tma.async_copy_global_to_shared(x, [row + HALF, at], landed, x_tiles.index(2 * stage + 1), pred=both)
            turn += 1
        drawn = gl.atomic_add(counter, 1, sem="relaxed")
        if drawn == end - 1:  # there is one draw for each piece of work, so this was the last
            gl.store(counter, 0)
        work = gl.num_programs(0) + drawn
    _announce(works, empty, turn, -1)
    mbarrier.arrive(full.index(turn & (STAGES - 1)))


@gluon.jit
def _release(empty: Shared, turn: gl.tensor, wanted: gl.tensor) -> None:
    """One thread arrives for the whole group."""
    gl.thread_barrier()
    mbarrier.arrive(empty.index(turn & (STAGES - 1)), pred=wanted)
    gl.thread_barrier()  # or the compiler puts one just before the next product


@gluon.jit
def _multiply(x_tile: Shared, w_tile: Shared, part: gl.tensor) -> gl.tensor:
    return hopper.warpgroup_mma(x_tile, w_tile.permute((1, 0)), part, use_acc=False, is_async=True)


@gluon.jit
def _fold(total: gl.tensor, pending: gl.tensor, scale: gl.tensor) -> gl.tuple:
    """Impure, or the compiler moves it past the next product and keeps two partial products in registers."""
    part = hopper.warpgroup_mma_wait(0, deps=[pending])
    operands = [part, scale[:, None], total]
    return gl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", operands, gl.float32, False, 1), part


@gluon.jit
def _accumulate(ring: gl.tuple, turn: gl.tensor, steps: gl.tensor, SIDE: gl.constexpr) -> gl.tuple:
    """The group's rows times both weight blocks. Everything but the folds is done while a product is in flight."""
    x_tiles, w_tiles, row_scales, block_scales, _, full, empty = ring
    first = gl.zeros([HALF, GROUP], gl.float32, MMA)
    second = gl.zeros([HALF, GROUP], gl.float32, MMA)
    part = gl.zeros([HALF, GROUP], gl.float32, MMA)
    for step in range(steps):
        stage, ahead = (turn + step) & (STAGES - 1), turn + min(step + 1, steps - 1)
        x_tile = x_tiles.index(2 * stage + SIDE)
        pending = _multiply(x_tile, w_tiles.index(2 * stage), part)
        row_scale = row_scales.index(stage).slice(SIDE * HALF, HALF).load(BY_ROW)
        first_scale = row_scale * block_scales.index(2 * stage).load(BY_ROW)
        second_scale = row_scale * block_scales.index(2 * stage + 1).load(BY_ROW)
        _release(empty, turn + step - 1, step > 0)
        first, part = _fold(first, pending, first_scale)
        pending = _multiply(x_tile, w_tiles.index(2 * stage + 1), part)
        _await(full, ahead)
        second, part = _fold(second, pending, second_scale)
    _release(empty, turn + steps - 1, True)
    return first, second


@gluon.jit
def _swiglu(gate: gl.tensor, up: gl.tensor) -> gl.tensor:
    """Through the card's rough tanh, whose error is far below fp8's."""
    half = 0.5 * gate
    tanh = gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [half], gl.float32, True, 1)
    return (half * tanh + half) * up


@gluon.jit
def _store(out: Tiles, staging: Shared, values: gl.tensor, row: gl.tensor, column: gl.tensor) -> None:
    tma.store_wait(0)
    gl.thread_barrier()
    staging.store(values.to(out.dtype))
    hopper.fence_async_shared()
    gl.thread_barrier()
    tma.async_copy_shared_to_global(out, [row, column], staging)


@gluon.jit
def _compute(
    out: Tiles, out_scales: gl.tensor, staging: Shared, ring: gl.tuple, shape: gl.tuple, table: gl.tensor,
    GATED: gl.constexpr, SIDE: gl.constexpr,
) -> None:  # fmt: skip
    works, full, empty = ring[4], ring[5], ring[6]
    rows, width, steps, _, pitch = shape
    turn = 0
    work = _next_work(works, full, turn)
    while work >= 0:
        row, end_row, column_tile = locate(work, table, rows, gl.cdiv(width, 2 * GROUP), TILE)[1:]
        row += SIDE * HALF
        if row >= end_row:
            for idle in range(turn, turn + steps):
                _await(full, idle)
                _release(empty, idle, True)
        else:
            first, second = _accumulate(ring, turn, steps, SIDE)
            left, right = _blocks(column_tile, width, GATED)
            if GATED:
                hidden = _swiglu(first, second)
                scale = group_scale(gl.max(gl.abs(hidden), 1))
                gl.store(out_scales + column_tile * pitch + row + gl.arange(0, HALF, BY_ROW), scale)
                _store(out, staging.index(SIDE), hidden * (1 / scale)[:, None], row, left * GROUP)
            else:
                _store(out, staging.index(SIDE), first, row, left * GROUP)
                _store(out, staging.index(SIDE), second, row, right * GROUP)
        turn += steps
        work = _next_work(works, full, turn)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["rows", "width", "steps"])
def _wide_product(
    x: Tiles, x_scales: gl.tensor, sources: gl.tensor, w: Tiles, w_scales: gl.tensor, out: Tiles, out_scales: gl.tensor,
    table: gl.tensor, counter: gl.tensor, rows: gl.tensor, width: gl.tensor, steps: gl.tensor, pitch: gl.tensor,
    out_pitch: gl.tensor, GATED: gl.constexpr,
) -> None:  # fmt: skip
    x_tiles = gl.allocate_shared_memory(w.dtype, [2 * STAGES, HALF, GROUP], w.layout)
    w_tiles = gl.allocate_shared_memory(w.dtype, [2 * STAGES, GROUP, GROUP], w.layout)
    staging = gl.allocate_shared_memory(out.dtype, [2, HALF, GROUP], out.layout)
    row_scales = gl.allocate_shared_memory(gl.float32, [STAGES, TILE], FLAT)
    block_scales = gl.allocate_shared_memory(gl.float32, [2 * STAGES, 1], FLAT)
    works = gl.allocate_shared_memory(gl.int32, [STAGES, 1], FLAT)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=2)
    hopper.fence_async_shared()
    ring = x_tiles, w_tiles, row_scales, block_scales, works, full, empty
    shape = rows, width, steps, pitch, out_pitch
    chain.follow()
    gl.warp_specialize(
        [
            (_compute, (out, out_scales, staging, ring, shape, table, GATED, 0)),
            (_compute, (out, out_scales, staging, ring, shape, table, GATED, 1)),
            (_feed, (x, x_scales, sources, w, w_scales, counter, ring, shape, table, GATED)),
        ],
        worker_num_warps=[4, 1 if sources is None else GATHER_WARPS],
        worker_num_regs=[232, 40],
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


class WideProduct:
    """Its launches share a counter, so they must follow one another on one stream."""

    def __init__(self, device: torch.device, multiprocessors: int) -> None:
        self._blocks = multiprocessors
        self._counter = torch.zeros(1, dtype=torch.int32, device=device)

    def __call__(
        self, x: Rows, weight: Weight, out: Rows, schedule: Schedule | None = None, sources: torch.Tensor | None = None
    ) -> Rows:
        """Fill `out` with the product, or if `out` is quantized with silu(its first half) * its second half.

        `sources` names the row of `x` for each row of `out`, if they are not the same.
        """
        rows, (width, depth) = len(out.values), weight.values.shape[-2:]
        _wide_product[(self._blocks,)](
            _tiles(x.values, GROUP_ROWS) if sources is None else x.values, x.scales, sources,
            _tiles(weight.values.view(-1, depth), WEIGHT_BLOCK), weight.scales,
            _tiles(out.values, GROUP_ROWS), out.scales, schedule.table if schedule else None, self._counter,
            rows, width, depth // WEIGHT_BLOCK, x.pitch, out.pitch, out.scales is not None, launch_pdl=True,
        )  # fmt: skip
        return out
