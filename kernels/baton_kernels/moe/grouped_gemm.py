"""The grouped GEMM for unquantized or block-fp8 experts, on any GPU. It is tuned for few tokens per expert.

A CTA multiplies one tile of an expert's list of (token, expert) pairs by BLOCK_N of its weight rows. It gathers its
input rows through the list, so the activations are never permuted. The output has a row for each pair, and the rows of
other ranks' experts are not written.

The mainloop is that of `gemm/split_k.py`, or on Hopper that of `gemm/split_k_sm90.py` for the gate and up projection of
small tiles. A down projection with a short K has a kernel of its own.
"""

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from baton_kernels.arithmetic import ceil_div
from baton_kernels.common import pdl
from baton_kernels.gemm import split_k_sm90 as sm90
from baton_kernels.gemm.activations import GROUP, GemmOperand
from baton_kernels.gemm.interface import WEIGHT_BLOCK, Weight
from baton_kernels.gemm.split_k import mainloop, plan_splits
from baton_kernels.moe.dispatch import ExpertLists, count_of, find_tile, read_tile

SMALL_BLOCK_M, LARGE_BLOCK_M = 16, 64
BLOCK_N = sm90.BLOCK_N.value
STAGES = 5
SM90_PIPELINES = (4, 5), (2, 5)  # K blocks per stage, and stages: with one CTA per SM, and with two
MAX_SPLITS = 4
# A K of so few blocks never fills the pipeline, so a CTA pipelines over several N tiles instead.
SHORT_K_BLOCKS, SHORT_K_STAGES, MAX_TILES_PER_CTA, SHORT_K_CTAS = 4, 3, 8, 2
PREFETCH_VALUES = 32768  # per CTA; the prefetches of all CTAs must fit in L2 together
L2_RESIDENT_BYTES = 8 << 20  # outputs up to this size stay in L2 for the combine; more would evict the weights


@triton.jit(do_not_specialize=["shared_tiles", "tokens", "pairs_per_token"])
def _grouped_gemm(
    x: tl.tensor, x_scales: tl.tensor, scale_stride: tl.tensor, w: tl.tensor, w_scales: tl.tensor, out: tl.tensor,
    n: tl.tensor, k: tl.tensor, counts: tl.tensor, pairs_by_expert: tl.tensor, tiles: tl.tensor,
    shared_tiles: tl.tensor, tokens: tl.tensor, pairs_per_token: tl.tensor, k_per_split: tl.tensor, DOWN: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """`x` has a row for each token, or if DOWN for each pair.

    The gate and up projection runs right after the router, so it must execute the PDL wait before it reads the lists.
    """
    if not DOWN:
        pdl.wait_and_launch_dependents()
    tile = find_tile(counts, tiles, shared_tiles)
    if tile < 0:
        pdl.wait_and_launch_dependents()
        return
    expert, pair, valid = read_tile(counts, pairs_by_expert, tile, tokens, tl.arange(0, BLOCK_M))
    split, first = tl.program_id(0), tl.program_id(1) * BLOCK_N
    start, end = split * k_per_split, min(split * k_per_split + k_per_split, k)
    w += (expert.to(tl.int64) * n + first) * k
    if w_scales is not None:
        w_scales += (expert * tl.cdiv(n, GROUP) + first // GROUP) * tl.cdiv(k, GROUP)
    if DOWN:
        pdl.wait_and_launch_dependents()
    row = pair if DOWN else pair // pairs_per_token
    acc = mainloop(x, x_scales, scale_stride, row, valid, w, w_scales, n - first, k, start, end, BLOCK_N, STAGES)
    column = first + tl.arange(0, BLOCK_N)[:, None]
    out_row = (split * tokens * pairs_per_token + pair).to(tl.int64)
    tl.store(out + out_row[None, :] * n + column, acc, valid & (column < n))


@gluon.jit(do_not_specialize=["shared_tiles", "tokens", "pairs_per_token"])
def _gate_up_sm90(
    x: gl.tensor, x_scales: gl.tensor, scale_stride: gl.tensor, w: gl.tensor, w_scales: gl.tensor, out: gl.tensor,
    n: gl.tensor, k: gl.tensor, counts: gl.tensor, pairs_by_expert: gl.tensor, tiles: gl.tensor,
    shared_tiles: gl.tensor, tokens: gl.tensor, pairs_per_token: gl.tensor, k_per_split: gl.tensor,
    BLOCK_M: gl.constexpr, BLOCKS: gl.constexpr, STAGES: gl.constexpr,
) -> None:  # fmt: skip
    """`_grouped_gemm` for the gate and up projection, with Hopper's mainloop."""
    BLOCK_K: gl.constexpr = 8 * sm90.BLOCK_BYTES // w.dtype.element_ty.primitive_bitwidth
    pdl.wait_and_launch_dependents()
    tile = find_tile(counts, tiles, shared_tiles)
    if tile >= 0:
        expert, split, first = tile // tokens, gl.program_id(0), gl.program_id(1) * sm90.BLOCK_N
        rows = sm90.Rows(tile, gl.load(count_of(counts, expert)) - tile % tokens, pairs_by_expert, pairs_per_token)
        start, end = split * k_per_split // BLOCK_K, min(split * k_per_split + k_per_split, k) // BLOCK_K
        w += (expert.to(gl.int64) * n + first) * k
        if w_scales is not None:
            w_scales += (expert * gl.cdiv(n, GROUP) + first // GROUP) * (k // GROUP)
        acc = sm90.mainloop(
            x, x_scales, scale_stride, rows, w, w_scales, n - first, k, start, end, BLOCK_M, BLOCKS, STAGES, False
        )
        sm90.store_tile(out + (split * tokens * pairs_per_token).to(gl.int64) * n + first, n, acc, rows, n - first)


@triton.jit(do_not_specialize=["shared_tiles", "tokens", "tiles_per_cta"])
def _grouped_gemm_short_k(
    x: tl.tensor, x_scales: tl.tensor, scale_stride: tl.tensor, w: tl.tensor, w_scales: tl.tensor, out: tl.tensor,
    n: tl.tensor, counts: tl.tensor, pairs_by_expert: tl.tensor, tiles: tl.tensor, shared_tiles: tl.tensor,
    tokens: tl.tensor, tiles_per_cta: tl.tensor, prefetch_values: tl.tensor, K_BLOCKS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, STAGES: tl.constexpr, EVICTION: tl.constexpr,
) -> None:  # fmt: skip
    """The down projection for a short K. A CTA loads its rows of `x` once, and loops over several weight tiles."""
    K: tl.constexpr = K_BLOCKS * GROUP
    tile = find_tile(counts, tiles, shared_tiles)
    if tile < 0:
        pdl.wait_and_launch_dependents()
        return
    expert, pair, valid = read_tile(counts, pairs_by_expert, tile, tokens, tl.arange(0, BLOCK_M))
    first = tl.program_id(1) * tiles_per_cta
    end = min(first + tiles_per_cta, n // BLOCK_N)
    w += expert.to(tl.int64) * n * K
    w_scales += expert * tl.cdiv(n, GROUP) * K_BLOCKS
    TILE: tl.constexpr = BLOCK_N * K
    pdl.prefetch_rows(w + first * TILE, TILE, min(end - first, prefetch_values // TILE), TILE)
    pdl.prefetch(w_scales + first * BLOCK_N // GROUP * K_BLOCKS, first < end)
    pdl.wait_and_launch_dependents()
    k_offset = tl.arange(0, GROUP)
    inputs: tl.tuple = ()
    scales: tl.tuple = ()
    for k_block in tl.static_range(K_BLOCKS):
        inputs += (tl.load(x + pair[None, :] * K + k_block * GROUP + k_offset[:, None], valid[None, :], 0.0),)
        scales += (tl.load(x_scales + k_block * scale_stride + pair),)
    rows = out + pair.to(tl.int64)[None, :] * n
    for n_tile in tl.range(first, end, num_stages=STAGES):
        column = n_tile * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
        acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
        for k_block in tl.static_range(K_BLOCKS):
            a = tl.load(w + (column * K + k_block * GROUP + k_offset[None, :]))
            scale = scales[k_block] * tl.load(w_scales + n_tile * BLOCK_N // GROUP * K_BLOCKS + k_block)
            acc = tl.fma(tl.dot(a, inputs[k_block]), scale[None, :], acc)
        tl.store(rows + column, acc, valid[None, :], eviction_policy=EVICTION)


def _expected_ctas(weight: Weight, lists: ExpertLists) -> int:
    return lists.expected_tiles * ceil_div(weight.values.shape[1], BLOCK_N)


def choose_splits(weight: Weight, lists: ExpertLists, num_sms: int) -> int:
    """The number of K splits for `gate_up`: as many as leave each CTA an SM of its own."""
    return max(min(num_sms // _expected_ctas(weight, lists), MAX_SPLITS), 1) if lists.block_m == SMALL_BLOCK_M else 1


def gate_up(
    x: GemmOperand, weight: Weight, lists: ExpertLists, splits: int, dtype: torch.dtype, num_sms: int, is_hopper: bool
) -> torch.Tensor:
    """The gate and up projections as partials [splits, pairs, N]. `x` has a row for each token."""
    plan, (n, k) = plan_splits(weight, splits), weight.values.shape[1:]
    out = x.values.new_empty(plan.splits, lists.pair_rows.numel(), n, dtype=dtype)
    if is_hopper and lists.block_m == SMALL_BLOCK_M and sm90.supports(weight.values):
        pipeline = SM90_PIPELINES[plan.splits * _expected_ctas(weight, lists) > num_sms]
        _gate_up_sm90[plan.splits, ceil_div(n, BLOCK_N), len(lists.tiles)](
            *x, x.scale_stride, weight.values, weight.scales, out, n, k, lists.counts, lists.pairs_by_expert,
            lists.tiles, lists.shared_tiles, *lists.pair_rows.shape, plan.k_per_split, SMALL_BLOCK_M, *pipeline,
            launch_pdl=True,
        )  # fmt: skip
    else:
        _launch(x, weight, out, lists, plan.k_per_split, down=False)
    return out


def down(x: GemmOperand, weight: Weight, lists: ExpertLists, dtype: torch.dtype, num_sms: int) -> torch.Tensor:
    """The down projection [pairs, N]. `x` has a row for each pair."""
    n, k = weight.values.shape[1:]
    out = x.values.new_empty(len(x.values), n, dtype=dtype)
    k_blocks = k // WEIGHT_BLOCK
    if weight.scales is None or k_blocks > SHORT_K_BLOCKS or k % WEIGHT_BLOCK or n % BLOCK_N:
        _launch(x, weight, out, lists, k, down=True)
        return out
    n_tiles = n // BLOCK_N
    tiles_per_cta = min(MAX_TILES_PER_CTA, ceil_div(n_tiles * lists.expected_tiles, SHORT_K_CTAS * num_sms))
    _grouped_gemm_short_k[1, ceil_div(n_tiles, tiles_per_cta), len(lists.tiles)](
        *x, x.scale_stride, weight.values, weight.scales, out, n, lists.counts, lists.pairs_by_expert, lists.tiles,
        lists.shared_tiles, len(lists.pair_rows), tiles_per_cta, PREFETCH_VALUES, k_blocks, lists.block_m, BLOCK_N,
        SHORT_K_STAGES, "evict_last" if out.nbytes <= L2_RESIDENT_BYTES else "",
        launch_pdl=pdl.is_supported(out.device),
    )  # fmt: skip
    return out


def _launch(
    x: GemmOperand, weight: Weight, out: torch.Tensor, lists: ExpertLists, k_per_split: int, down: bool
) -> None:
    n, k = weight.values.shape[1:]
    _grouped_gemm[ceil_div(k, k_per_split), ceil_div(n, BLOCK_N), len(lists.tiles)](
        *x, x.scale_stride, weight.values, weight.scales, out, n, k, lists.counts, lists.pairs_by_expert, lists.tiles,
        lists.shared_tiles, *lists.pair_rows.shape, k_per_split, down, lists.block_m, BLOCK_N, STAGES,
        launch_pdl=pdl.is_supported(out.device),
    )  # fmt: skip
