"""The grouped GEMM for mxfp4 experts with few tokens each, where dequantizing takes about as long as loading.

A tile has 8 pairs, the width of one `mma.sync`, and each warp takes 16 or 32 weight rows. `cp.async` fetches weights
and activations several K blocks ahead. That takes no registers, so many CTAs are resident and few wait for a last wave.

Each MMA sums the same 16 products as a WGMMA of the other kernels, and so gives their bits.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import shared_memory_descriptor as Shared
from triton.experimental.gluon.language.nvidia import ampere
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from baton_kernels.common import pdl
from baton_kernels.gemm.sm90.pipeline import one_per_thread
from baton_kernels.moe.dispatch import find_tile, read_tile
from baton_kernels.moe.mxfp4.layout import GROUP, GROUPS, dequantize, store_result

BLOCK_K = GROUPS * GROUP
UNITS_SMEM, X_SMEM = (gl.constexpr(gl.SwizzledSharedLayout(8, *phases, [1, 0])) for phases in ((2, 4), (1, 8)))


@gluon.jit
def _fetch_weights(
    unit_tile: Shared, scale_tile: Shared, units: gl.tensor, scales: gl.tensor, iteration: gl.tensor, N: gl.constexpr,
    K_BLOCKS: gl.constexpr, TILES_PER_CTA: gl.constexpr,
) -> None:  # fmt: skip
    """Iterations count the K blocks of all the CTA's N tiles. An iteration past the last reads nothing."""
    BLOCK_N: gl.constexpr = unit_tile.shape[0]
    COPY: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [gl.num_warps(), 1], [1, 0])
    exists, first = gl.to_tensor(iteration < TILES_PER_CTA * K_BLOCKS), iteration * N
    if TILES_PER_CTA > 1:
        first = iteration % K_BLOCKS * N + iteration // K_BLOCKS * BLOCK_N
    row, k_offset = gl.arange(0, BLOCK_N, gl.SliceLayout(1, COPY)), gl.arange(0, GROUP, gl.SliceLayout(0, COPY))
    pointers = units + first * GROUP + (row[:, None] * GROUP + k_offset[None, :])
    async_copy.async_copy_global_to_shared(unit_tile, pointers, exists, cache_modifier=".cg")
    scale_row = gl.arange(0, BLOCK_N, one_per_thread(gl.num_warps()))
    async_copy.async_copy_global_to_shared(scale_tile, scales + first + scale_row, exists)


@gluon.jit
def _fetch_inputs(tile: Shared, x: gl.tensor, valid: gl.tensor, iteration: gl.tensor, K_BLOCKS: gl.constexpr) -> None:
    """This commits an iteration's copies. The first group also has the weights of all the first stages."""
    async_copy.async_copy_global_to_shared(tile, x + iteration % K_BLOCKS * BLOCK_K, valid[:, None])
    async_copy.commit_group()


@gluon.jit(do_not_specialize=["tokens", "pairs_per_token"])
def mxfp4_gemm_small_m(
    x: gl.tensor, units: gl.tensor, scales: gl.tensor, out: gl.tensor, counts: gl.tensor, pairs_by_expert: gl.tensor,
    tiles: gl.tensor, tokens: gl.tensor, pairs_per_token: gl.tensor, swiglu_limit: gl.tensor, GATED: gl.constexpr,
    N: gl.constexpr, K_BLOCKS: gl.constexpr, BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, TILES_PER_CTA: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:  # fmt: skip
    """The arguments are those of `gemm._mxfp4_gemm`."""
    RESULT: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [gl.num_warps(), 1], [16, 8])
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, RESULT, 2)
    INPUTS: gl.constexpr = gl.DotOperandLayout(1, RESULT, 2)
    COPY: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [gl.num_warps(), 1], [1, 0])
    if GATED:
        pdl.wait_and_launch_dependents()
    tile = find_tile(counts, tiles, 0)
    if tile < 0:
        pdl.wait_and_launch_dependents()
        return
    first = gl.program_id(1) * (TILES_PER_CTA * BLOCK_N)
    start = (tile // tokens).to(gl.int64) * (K_BLOCKS * N) + first
    units, scales = units + start * GROUP, scales + start
    rows = gl.arange(0, BLOCK_M, gl.SliceLayout(1, COPY))
    source, has_source = read_tile(counts, pairs_by_expert, tile, tokens, rows)[1:]
    pair, valid = read_tile(counts, pairs_by_expert, tile, tokens, gl.arange(0, BLOCK_M, gl.SliceLayout(0, RESULT)))[1:]
    unit_tiles = gl.allocate_shared_memory(gl.int16, [STAGES, BLOCK_N, GROUP], UNITS_SMEM)
    scale_tiles = gl.allocate_shared_memory(gl.int32, [STAGES, BLOCK_N], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    x_tiles = gl.allocate_shared_memory(gl.bfloat16, [STAGES, BLOCK_M, BLOCK_K], X_SMEM)
    for ahead in gl.static_range(STAGES):
        unit_tile, scale_tile = unit_tiles.index(ahead), scale_tiles.index(ahead)
        _fetch_weights(unit_tile, scale_tile, units, scales, ahead, N, K_BLOCKS, TILES_PER_CTA)
    if GATED:
        source //= pairs_per_token
    else:
        pdl.wait_and_launch_dependents()
    x += source.to(gl.int64)[:, None] * (K_BLOCKS * BLOCK_K) + gl.arange(0, BLOCK_K, gl.SliceLayout(0, COPY))[None, :]
    for ahead in gl.static_range(STAGES):
        _fetch_inputs(x_tiles.index(ahead), x, has_source, ahead, K_BLOCKS)

    column, stage = first + gl.arange(0, BLOCK_N, gl.SliceLayout(1, RESULT)), 0
    for n_tile in range(TILES_PER_CTA):
        acc = gl.zeros([BLOCK_N, BLOCK_M], gl.float32, RESULT)
        for k_block in range(K_BLOCKS):
            unit_tile, scale_tile, x_tile = unit_tiles.index(stage), scale_tiles.index(stage), x_tiles.index(stage)
            async_copy.wait_group(STAGES - 1)
            gl.thread_barrier()
            packed, exponents = unit_tile.load(WEIGHTS), scale_tile.load(gl.SliceLayout(1, WEIGHTS))
            inputs: gl.tuple = ()
            for group in gl.static_range(GROUPS):
                inputs += (x_tile.slice(group * GROUP, GROUP, 1).permute((1, 0)).load(INPUTS),)
            gl.thread_barrier()
            later = n_tile * K_BLOCKS + k_block + STAGES
            _fetch_weights(unit_tile, scale_tile, units, scales, later, N, K_BLOCKS, TILES_PER_CTA)
            _fetch_inputs(x_tile, x, has_source, later, K_BLOCKS)
            groups = dequantize(packed, exponents)
            for group in gl.static_range(GROUPS):
                acc = ampere.mma_v2(groups[group], inputs[group], acc)
            stage = gl.where(stage + 1 < STAGES, stage + 1, 0)
        if TILES_PER_CTA == 1:  # The epilogue may reuse the shared memory, into which the last refills still write.
            async_copy.wait_group(0)
        store_result(out, acc, pair, valid, column + n_tile * BLOCK_N, swiglu_limit, GATED, N)
