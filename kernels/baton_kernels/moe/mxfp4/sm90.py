"""The grouped GEMM for mxfp4 experts with many tokens each, on Hopper. It is persistent and warp-specialized.

An output tile is 256 weight rows by 128 (token, expert) pairs, or by 64 at the end of an expert's list. Four producer
warps gather the activations with `cp.async` and load the packed weights with TMA, through the pipeline of `gemm/sm90/`.
Two consumer warpgroups take 128 weight rows each, so that one's dequantization can overlap the other's WGMMAs.

The sums are in the order of `gemm.py`'s kernel, so the two give the same bits.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import shared_memory_descriptor as Shared
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor as TmaDescriptor

from baton_kernels.common import pdl
from baton_kernels.common.tma import allocate_barriers
from baton_kernels.gemm.activations import swiglu
from baton_kernels.gemm.sm90.pipeline import (
    STAGES,
    acquire_stage,
    next_tile,
    one_per_thread,
    publish_tile,
    release_stage,
    wait_stage,
)
from baton_kernels.moe.dispatch import count_of, read_tile
from baton_kernels.moe.mxfp4.layout import GROUP, GROUPS, HEADROOM, dequantize, gate_and_up

BLOCK_M, BLOCK_N, BLOCK_K = gl.constexpr(128), gl.constexpr(256), GROUPS * GROUP
HALF_M, WGMMA_ROWS = BLOCK_M // 2, gl.constexpr(64)
FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
GATHER = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
SCALE_COPY = gl.constexpr(gl.BlockedLayout([2], [32], [4], [0]))


class Pipeline(NamedTuple):
    x: Shared  # [STAGES, BLOCK_M, BLOCK_K]
    units: Shared  # [STAGES, BLOCK_N, GROUP]: the packed weights, as `layout.py` describes them
    scales: Shared  # [STAGES, BLOCK_N]
    pairs: Shared  # [STAGES, BLOCK_M]: of the tile whose first K block is in this stage, and -1 past the list's end
    tiles: Shared  # [STAGES, 1]: for that tile, `n_tile << 1 | both_halves`, or -1 to exit
    full: Shared
    empty: Shared


@gluon.jit
def _producer(
    x: gl.tensor, units: TmaDescriptor, scales: gl.tensor, lists: gl.tuple, counter: gl.tensor, pipeline: Pipeline,
    GATED: gl.constexpr, N: gl.constexpr, K_BLOCKS: gl.constexpr,
) -> None:  # fmt: skip
    counts, pairs_by_expert, tiles, tokens, pairs_per_token = lists
    N_TILES: gl.constexpr = N // BLOCK_N
    end, work, iteration = gl.load(counts) * N_TILES, gl.program_id(0), 0
    while work < end:
        tile, n_tile = gl.load(tiles + work // N_TILES), work % N_TILES
        ticket = gl.atomic_add(counter, 1, sem="relaxed")
        expert, pair, valid = read_tile(counts, pairs_by_expert, tile, tokens, gl.arange(0, BLOCK_M, one_per_thread(4)))
        both_halves = tile % tokens + HALF_M < gl.load(count_of(counts, expert))
        starts: gl.tuple = ()
        for half in gl.static_range(2):
            rows = half * HALF_M + gl.arange(0, HALF_M, gl.SliceLayout(1, GATHER))
            source = read_tile(counts, pairs_by_expert, tile, tokens, rows)[1]
            starts += (source // pairs_per_token if GATED else source,)
        acquire_stage(pipeline.empty, iteration)
        pipeline.pairs.index(iteration & (STAGES - 1)).store(gl.where(valid, pair, -1))
        publish_tile(pipeline.tiles, pipeline.empty, iteration, 2 * n_tile + both_halves.to(gl.int32))
        for k_block in range(K_BLOCKS):
            acquire_stage(pipeline.empty, iteration)
            stage, first = iteration & (STAGES - 1), (expert * K_BLOCKS + k_block) * N + n_tile * BLOCK_N
            columns = k_block * BLOCK_K + gl.arange(0, BLOCK_K, gl.SliceLayout(0, GATHER))[None, :]
            for half in gl.static_range(2):
                if half == 0 or both_halves:
                    target = pipeline.x.index(stage).slice(half * HALF_M, HALF_M)
                    at = starts[half].to(gl.int64)[:, None] * (K_BLOCKS * BLOCK_K) + columns
                    async_copy.async_copy_global_to_shared(target, x + at)
            scale_rows = gl.multiple_of(first, BLOCK_N) + gl.arange(0, BLOCK_N, SCALE_COPY)
            async_copy.async_copy_global_to_shared(pipeline.scales.index(stage), scales + scale_rows)
            async_copy.mbarrier_arrive(pipeline.full.index(stage))
            gl.thread_barrier()  # all warps' copies must be counted before the single arrival below
            mbarrier.expect(pipeline.full.index(stage), units.block_type.nbytes)
            tma.async_copy_global_to_shared(units, [first, 0], pipeline.full.index(stage), pipeline.units.index(stage))
            iteration += 1
        if ticket == end - 1:  # each tile takes one ticket, so this is the last: reset for the next launch
            gl.store(counter, 0)
        work = gl.num_programs(0) + ticket
    publish_tile(pipeline.tiles, pipeline.empty, iteration, -1)
    mbarrier.arrive(pipeline.full.index(iteration & (STAGES - 1)))


@gluon.jit
def _start_wgmmas(pipeline: Pipeline, stage: gl.tensor, acc: gl.tensor, FIRST_ROW: gl.constexpr) -> gl.base_value:
    """Dequantize 64 weight rows of a K block. Each WGMMA takes two scale groups: a 128-byte swizzle row of `x`."""
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, acc.type.layout, 2)
    groups = dequantize(
        pipeline.units.index(stage).slice(FIRST_ROW, WGMMA_ROWS).load(OPERAND),
        pipeline.scales.index(stage).slice(FIRST_ROW, WGMMA_ROWS).load(gl.SliceLayout(1, OPERAND)),
    )
    x = pipeline.x.index(stage).slice(0, acc.shape[1])
    for group in gl.static_range(0, GROUPS, 2):
        weights = gl.join(groups[group], groups[group + 1]).permute(0, 2, 1).reshape(WGMMA_ROWS, 2 * GROUP)
        weights = gl.convert_layout(weights, OPERAND, assert_trivial=True)
        acc = hopper.warpgroup_mma(weights, x.slice(group * GROUP, 2 * GROUP, 1).permute((1, 0)), acc, is_async=True)
    return acc


@gluon.jit
def _compute_tile(
    out: gl.tensor, pipeline: Pipeline, iteration: gl.tensor, n_tile: gl.tensor, swiglu_limit: gl.tensor,
    GATED: gl.constexpr, N: gl.constexpr, K_BLOCKS: gl.constexpr, FIRST_ROW: gl.constexpr, PAIRS: gl.constexpr,
) -> None:  # fmt: skip
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, PAIRS, 16])
    SHRINK: gl.constexpr = 2 if GATED else 1
    STORE: gl.constexpr = gl.BlockedLayout([1, 8], [4 * SHRINK, 8 // SHRINK], [4, 1], [1, 0])
    pair = pipeline.pairs.index(iteration & (STAGES - 1)).slice(0, PAIRS).load(gl.SliceLayout(1, STORE))[:, None]
    upper, lower = gl.zeros([WGMMA_ROWS, PAIRS], gl.float32, MMA), gl.zeros([WGMMA_ROWS, PAIRS], gl.float32, MMA)
    for current in range(iteration, iteration + K_BLOCKS):
        wait_stage(pipeline.full, current)
        first = _start_wgmmas(pipeline, current & (STAGES - 1), upper, FIRST_ROW)
        second = _start_wgmmas(pipeline, current & (STAGES - 1), lower, FIRST_ROW + WGMMA_ROWS)
        upper, lower = hopper.warpgroup_mma_wait(0, deps=[first, second])
        release_stage(pipeline.empty, current, True)
    out += pair.to(gl.int64) * (N // SHRINK) + (n_tile * BLOCK_N + FIRST_ROW) // SHRINK
    for half in gl.static_range(2):
        values = (lower if half else upper) * 2.0**HEADROOM
        if GATED:
            gate, up = gate_and_up(values)
            values = swiglu(gate, up, swiglu_limit).reshape(WGMMA_ROWS // 2, PAIRS)
        column = half * values.shape[0] + gl.arange(0, values.shape[0], gl.SliceLayout(0, STORE))[None, :]
        gl.store(out + column, gl.convert_layout(values.to(gl.bfloat16).permute(1, 0), STORE), pair >= 0)


@gluon.jit
def _consumer(
    out: gl.tensor, pipeline: Pipeline, swiglu_limit: gl.tensor, GATED: gl.constexpr, N: gl.constexpr,
    K_BLOCKS: gl.constexpr, FIRST_ROW: gl.constexpr,
) -> None:  # fmt: skip
    iteration = 0
    tile = next_tile(pipeline.tiles, pipeline.full, iteration)
    while tile >= 0:
        if tile % 2:
            _compute_tile(out, pipeline, iteration, tile // 2, swiglu_limit, GATED, N, K_BLOCKS, FIRST_ROW, BLOCK_M)
        else:
            _compute_tile(out, pipeline, iteration, tile // 2, swiglu_limit, GATED, N, K_BLOCKS, FIRST_ROW, HALF_M)
        iteration += K_BLOCKS
        tile = next_tile(pipeline.tiles, pipeline.full, iteration)


@gluon.jit(do_not_specialize=["tokens", "pairs_per_token"])
def mxfp4_gemm_sm90(
    counter: gl.tensor, x: gl.tensor, units: TmaDescriptor, scales: gl.tensor, out: gl.tensor, counts: gl.tensor,
    pairs_by_expert: gl.tensor, tiles: gl.tensor, tokens: gl.tensor, pairs_per_token: gl.tensor,
    swiglu_limit: gl.tensor, GATED: gl.constexpr, N: gl.constexpr, K_BLOCKS: gl.constexpr,
) -> None:  # fmt: skip
    """CTAs take tiles from `counter`. The other arguments are those of `gemm._mxfp4_gemm`."""
    pipeline = Pipeline(
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, BLOCK_M, BLOCK_K], gl.NVMMASharedLayout(128, 16)),
        gl.allocate_shared_memory(gl.int16, [STAGES, BLOCK_N, GROUP], units.layout),
        gl.allocate_shared_memory(gl.int32, [STAGES, BLOCK_N], FLAT),
        gl.allocate_shared_memory(gl.int32, [STAGES, BLOCK_M], FLAT),
        gl.allocate_shared_memory(gl.int32, [STAGES, 1], FLAT),
        allocate_barriers(STAGES, 1),
        allocate_barriers(STAGES, 2),
    )
    hopper.fence_async_shared()
    lists = counts, pairs_by_expert, tiles, tokens, pairs_per_token
    pdl.wait_and_launch_dependents()
    gl.warp_specialize(
        [
            (_consumer, (out, pipeline, swiglu_limit, GATED, N, K_BLOCKS, 0)),
            (_consumer, (out, pipeline, swiglu_limit, GATED, N, K_BLOCKS, BLOCK_N // 2)),
            (_producer, (x, units, scales, lists, counter, pipeline, GATED, N, K_BLOCKS)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[232, 40],
    )
