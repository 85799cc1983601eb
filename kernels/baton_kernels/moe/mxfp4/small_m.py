"""The grouped GEMM for mxfp4 experts with few tokens each, where dequantizing takes about as long as loading.

A tile has 8 pairs, the width of one `mma.sync`. To save instructions, nothing passes through shared memory: each thread
loads 16 bytes of a weight row straight into its operand registers, REGISTER_DEPTH K blocks ahead. The L2_DEPTH blocks
after those are prefetched into L2.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import ampere

from baton_kernels.common import pdl
from baton_kernels.moe.dispatch import find_tile, read_tile
from baton_kernels.moe.mxfp4.layout import GROUP, GROUPS, dequantize, store_result

# The consecutive values of a row that a thread loads. With 4, each MMA sums the same 16 products as a WGMMA of the
# other kernels, and so gives their bits. That takes twice as many loads.
FASTEST_K_WIDTH, WGMMA_ORDER_K_WIDTH = 8, 4


@gluon.constexpr_function
def _result_layout(warps: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([2, 0], [warps, 1], [16, 8])


@gluon.jit
def _as_operand(values: gl.tensor) -> gl.tensor:
    """Renumber K, without moving data, so that 16 consecutive values that were loaded four at a time share an MMA."""
    LAYOUT: gl.constexpr = values.type.layout
    if LAYOUT.k_width == 4:
        if LAYOUT.operand_index == 0:
            values = values.reshape(values.shape[0], 2, 4, 2, 2).permute(0, 1, 3, 2, 4).reshape(values.shape)
        else:
            values = values.reshape(2, 4, 2, 2, values.shape[1]).permute(0, 2, 1, 3, 4).reshape(values.shape)
        OPERAND: gl.constexpr = gl.DotOperandLayout(LAYOUT.operand_index, LAYOUT.parent, 2)
        values = gl.convert_layout(values, OPERAND, assert_trivial=True)
    return values


@gluon.jit
def _load_weights(
    units: gl.tensor, scales: gl.tensor, iteration: gl.tensor, N: gl.constexpr, K_BLOCKS: gl.constexpr,
    BLOCK_N: gl.constexpr, K_WIDTH: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, _result_layout(gl.num_warps()), K_WIDTH)
    column, k_offset = gl.arange(0, BLOCK_N, gl.SliceLayout(1, LAYOUT)), gl.arange(0, GROUP, gl.SliceLayout(0, LAYOUT))
    first = iteration % K_BLOCKS * N + iteration // K_BLOCKS * BLOCK_N
    pointers = units + first * GROUP + (column[:, None] * GROUP + k_offset[None, :])
    return gl.load(pointers, cache_modifier=".cg"), gl.load(scales + first + column)


@gluon.jit
def _prefetch_weights(
    units: gl.tensor, scales: gl.tensor, iteration: gl.tensor, N: gl.constexpr, K_BLOCKS: gl.constexpr,
    BLOCK_N: gl.constexpr, TILES_PER_CTA: gl.constexpr,
) -> None:  # fmt: skip
    first = iteration % K_BLOCKS * N + iteration // K_BLOCKS * BLOCK_N
    rows = gl.where(iteration < TILES_PER_CTA * K_BLOCKS, BLOCK_N, 0)
    pdl.prefetch_range(units + first * GROUP, rows * (2 * GROUP))
    pdl.prefetch_range(scales + first, rows * GROUPS)


@gluon.jit
def _load_inputs(x: gl.tensor) -> gl.tuple:
    groups: gl.tuple = ()
    for group in gl.static_range(GROUPS):
        groups += (gl.load(x + group * GROUP),)
    return groups


@gluon.jit(do_not_specialize=["tokens", "pairs_per_token"])
def mxfp4_gemm_small_m(
    x: gl.tensor, units: gl.tensor, scales: gl.tensor, out: gl.tensor, counts: gl.tensor, pairs_by_expert: gl.tensor,
    tiles: gl.tensor, tokens: gl.tensor, pairs_per_token: gl.tensor, swiglu_limit: gl.tensor, GATED: gl.constexpr,
    N: gl.constexpr, K_BLOCKS: gl.constexpr, BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, TILES_PER_CTA: gl.constexpr,
    REGISTER_DEPTH: gl.constexpr, L2_DEPTH: gl.constexpr, K_WIDTH: gl.constexpr,
) -> None:  # fmt: skip
    """The arguments up to TILES_PER_CTA are those of `gemm._mxfp4_gemm`. REGISTER_DEPTH must divide K_BLOCKS."""
    RESULT: gl.constexpr = _result_layout(gl.num_warps())
    INPUT: gl.constexpr = gl.DotOperandLayout(1, RESULT, K_WIDTH)
    if GATED:
        pdl.wait_and_launch_dependents()
    tile = find_tile(counts, tiles, 0)
    if tile < 0:
        pdl.wait_and_launch_dependents()
        return
    expert, source, _ = read_tile(
        counts, pairs_by_expert, tile, tokens, gl.arange(0, BLOCK_M, gl.SliceLayout(0, INPUT))
    )
    pair, valid = read_tile(counts, pairs_by_expert, tile, tokens, gl.arange(0, BLOCK_M, gl.SliceLayout(0, RESULT)))[1:]
    first = gl.program_id(1) * (TILES_PER_CTA * BLOCK_N)
    start = expert.to(gl.int64) * (K_BLOCKS * N) + first
    units, scales = units + start * GROUP, scales + start
    weights: gl.tuple = ()
    for ahead in gl.static_range(REGISTER_DEPTH):
        weights += (_load_weights(units, scales, ahead, N, K_BLOCKS, BLOCK_N, K_WIDTH),)
    for ahead in gl.static_range(REGISTER_DEPTH, REGISTER_DEPTH + L2_DEPTH):
        _prefetch_weights(units, scales, ahead, N, K_BLOCKS, BLOCK_N, TILES_PER_CTA)
    if not GATED:
        pdl.wait_and_launch_dependents()
    else:
        source //= pairs_per_token
    K: gl.constexpr = K_BLOCKS * GROUPS * GROUP
    x += source.to(gl.int64)[None, :] * K + gl.arange(0, GROUP, gl.SliceLayout(1, INPUT))[:, None]
    inputs = _load_inputs(x)
    column = first + gl.arange(0, BLOCK_N, gl.SliceLayout(1, RESULT))
    for n_tile in range(TILES_PER_CTA):
        acc = gl.zeros([BLOCK_N, BLOCK_M], gl.float32, RESULT)
        for k_block in range(0, K_BLOCKS, REGISTER_DEPTH):
            next_weights: gl.tuple = ()
            for ahead in gl.static_range(REGISTER_DEPTH if L2_DEPTH else 0):
                later = n_tile * K_BLOCKS + k_block + ahead + REGISTER_DEPTH + L2_DEPTH
                _prefetch_weights(units, scales, later, N, K_BLOCKS, BLOCK_N, TILES_PER_CTA)
            for ahead in gl.static_range(REGISTER_DEPTH):
                next_inputs = _load_inputs(x + (k_block + ahead + 1) % K_BLOCKS * (GROUPS * GROUP))
                groups = dequantize(*weights[ahead])
                iteration = gl.minimum(
                    n_tile * K_BLOCKS + k_block + ahead + REGISTER_DEPTH, TILES_PER_CTA * K_BLOCKS - 1
                )
                next_weights += (_load_weights(units, scales, iteration, N, K_BLOCKS, BLOCK_N, K_WIDTH),)
                for group in gl.static_range(GROUPS):
                    acc = ampere.mma_v2(_as_operand(groups[group]), _as_operand(inputs[group]), acc)
                inputs = next_inputs
            weights = next_weights
        store_result(out, acc, pair, valid, column + n_tile * BLOCK_N, swiglu_limit, GATED, N)
