"""A split-K GEMM for small M, where reading the weights is the bottleneck. It takes any shape, on any GPU.

A CTA computes a BLOCK_M x BLOCK_N tile over one split of K. The operands are swapped: the weights take the 64 rows of
the MMA and the tokens its columns, so that a few tokens need little padding. K is split until every SM has work, and
the next kernel reduces the partials. Where there is PDL, the first weights are prefetched before its wait.

On Hopper, the kernel of `split_k_sm90.py` takes the place of this file's for the weights that it supports.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from baton_kernels.arithmetic import ceil_div, next_power_of_2
from baton_kernels.common import pdl
from baton_kernels.common.device import is_hopper, sm_count
from baton_kernels.common.partials import MAX_K_SPLITS
from baton_kernels.gemm import split_k_sm90
from baton_kernels.gemm.activations import GROUP, GemmOperand
from baton_kernels.gemm.interface import WEIGHT_BLOCK, Weight

MIN_BLOCK_M, MAX_BLOCK_M = 16, 64  # Hopper's kernel also has tiles of 8 tokens.
BLOCK_N, STAGES = split_k_sm90.BLOCK_N.value, 6
CTAS_PER_SM = 2  # K is split until each SM has this many CTAs
MIN_K_BLOCKS = 8  # per split
PREFETCH_BYTES = 1024  # per weight row; the prefetches of all CTAs must fit in L2 together


@triton.jit
def mainloop(
    x: tl.tensor, x_scales: tl.tensor, scale_stride: tl.tensor, row: tl.tensor, valid: tl.tensor, w: tl.tensor,
    w_scales: tl.tensor, valid_n: tl.tensor, k: tl.tensor, start: tl.tensor, end: tl.tensor,
    BLOCK_N: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Multiply the `valid_n` weight rows at `w` by each `row` of `x` over K in [start, end), giving [BLOCK_N, rows].

    A `row` that is not `valid` has an undefined result, but its scales must still be readable.
    """
    BLOCK_K: tl.constexpr = 8 * GROUP // w.dtype.element_ty.primitive_bitwidth
    column, k_offset = tl.arange(0, BLOCK_N)[:, None], tl.arange(0, BLOCK_K)
    x += row.to(tl.int64)[None, :] * k + k_offset[:, None]
    w += column * k + k_offset[None, :]
    acc = tl.zeros([BLOCK_N, row.shape[0]], tl.float32)
    for k_block in tl.range(start // BLOCK_K, tl.cdiv(end, BLOCK_K), num_stages=STAGES):
        k_mask = k_offset < k - k_block * BLOCK_K
        a = tl.load(w + k_block * BLOCK_K, (column < valid_n) & k_mask[None, :], 0.0)
        b = tl.load(x + k_block * BLOCK_K, valid[None, :] & k_mask[:, None], 0.0)
        if w_scales is None:
            acc = tl.dot(a, b, acc, input_precision="ieee")
        else:
            scale = tl.load(x_scales + k_block * scale_stride + row) * tl.load(w_scales + k_block)
            acc = tl.fma(tl.dot(a, b), scale[None, :], acc)
    return acc


@triton.jit
def _split_tile(
    work: tl.tensor, x: tl.tensor, x_scales: tl.tensor, scale_stride: tl.tensor, w: tl.tensor, w_scales: tl.tensor,
    out: tl.tensor, m: tl.tensor, n: tl.tensor, k: tl.tensor, k_per_split: tl.tensor, prefetch_bytes: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Compute one split of one output tile. M varies fastest with `work`, so neighbouring CTAs share weights."""
    m_tiles, splits = tl.cdiv(m, BLOCK_M), tl.cdiv(k, k_per_split)
    row = work % m_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    split, first = work // m_tiles % splits, work // m_tiles // splits * BLOCK_N
    start, end = split * k_per_split, min(split * k_per_split + k_per_split, k)
    valid, valid_n = row < m, min(n - first, BLOCK_N)
    w += first.to(tl.int64) * k
    length = min(end - start, 8 * prefetch_bytes // w.dtype.element_ty.primitive_bitwidth)
    pdl.prefetch_rows(w + start, k, tl.where(work % m_tiles == 0, valid_n, 0), length)
    if w_scales is not None:
        w_scales += first // GROUP * tl.cdiv(k, GROUP)
        pdl.prefetch(w_scales + start // GROUP, start < end)
    pdl.wait_and_launch_dependents()
    acc = mainloop(x, x_scales, scale_stride, row, valid, w, w_scales, valid_n, k, start, end, BLOCK_N, STAGES)
    column = first + tl.arange(0, BLOCK_N)[:, None]
    tl.store(out + (split * m + row).to(tl.int64)[None, :] * n + column, acc, valid & (column < n))


@triton.jit(do_not_specialize=["m", "aux_ctas"])
def _split_k_gemm(
    x: tl.tensor, x_scales: tl.tensor, scale_stride: tl.tensor, m: tl.tensor, k: tl.tensor,
    w: tl.tensor, w_scales: tl.tensor, out: tl.tensor, n: tl.tensor, k_per_split: tl.tensor,
    aux_x: tl.tensor, aux_w: tl.tensor, aux_out: tl.tensor, aux_n: tl.tensor, aux_k_per_split: tl.tensor,
    aux_ctas: tl.tensor, prefetch_bytes: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """The first `aux_ctas` CTAs compute a second, unquantized GEMM of the same input, which saves a launch."""
    work = tl.program_id(0) - aux_ctas
    if work >= 0:
        _split_tile(
            work, x, x_scales, scale_stride, w, w_scales, out, m, n, k, k_per_split, prefetch_bytes, BLOCK_M, BLOCK_N,
            STAGES,
        )  # fmt: skip
    elif aux_w is not None:
        _split_tile(
            work + aux_ctas, aux_x, None, 0, aux_w, None, aux_out, m, aux_n, k, aux_k_per_split, prefetch_bytes,
            BLOCK_M, BLOCK_N, STAGES,
        )  # fmt: skip


class KSplit(NamedTuple):
    """How K is divided among CTAs."""

    splits: int
    k_per_split: int


class AuxGemm(NamedTuple):
    """A second, unquantized GEMM of the same input, which shares a launch with the first."""

    x: torch.Tensor
    weight: Weight
    splits: int


def plan_splits(weight: Weight, wanted: int) -> KSplit:
    """Divide K evenly into at most `wanted` splits of whole scale blocks."""
    k_blocks = ceil_div(weight.values.shape[-1], WEIGHT_BLOCK)
    # MIN_K_BLOCKS counts fp8 blocks, and a bf16 block has twice the bytes.
    splits = max(1, min(wanted, MAX_K_SPLITS, k_blocks * weight.values.itemsize // MIN_K_BLOCKS))
    blocks_per_split = ceil_div(k_blocks, splits)
    return KSplit(ceil_div(k_blocks, blocks_per_split), blocks_per_split * WEIGHT_BLOCK)


def _count_tiles(m: int, weight: Weight) -> int:
    return ceil_div(m, MAX_BLOCK_M) * ceil_div(len(weight.values), BLOCK_N)


class SplitKGemm:
    def __init__(self, device: torch.device) -> None:
        self._num_sms, self._is_hopper, self._use_pdl = sm_count(device), is_hopper(device), pdl.is_supported(device)

    def choose_splits(self, m: int, weight: Weight, aux: Weight | None = None) -> int:
        """The number of splits that fills the GPU. An `aux` GEMM of one tile is too small to count."""
        tiles = _count_tiles(m, weight)
        if aux and len(aux.values) > BLOCK_N:
            tiles += _count_tiles(m, aux) * aux.values.itemsize  # It gets `itemsize` times as many K splits.
        return plan_splits(weight, CTAS_PER_SM * self._num_sms // tiles).splits

    def __call__(
        self, x: GemmOperand, weight: Weight, dtype: torch.dtype, splits: int, aux: AuxGemm | None = None
    ) -> list[torch.Tensor]:
        """The partials [at most `splits`, M, N] in `dtype`, and those of `aux` in float32."""
        m, (n, k), plan = len(x.values), weight.values.shape, plan_splits(weight, splits)
        outs = [x.values.new_empty(plan.splits, m, n, dtype=dtype)]
        aux_args: tuple[torch.Tensor | int | None, ...] = (None, None, None, None, None)
        aux_ctas = 0
        if aux:
            aux_x, aux_weight, aux_plan = aux.x, aux.weight, plan_splits(aux.weight, aux.splits)
            outs.append(aux_x.new_empty(aux_plan.splits, m, len(aux_weight.values), dtype=torch.float32))
            aux_args = aux_x, aux_weight.values, outs[1], len(aux_weight.values), aux_plan.k_per_split
            aux_ctas = _count_tiles(m, aux_weight) * aux_plan.splits
        ctas, block_m = aux_ctas + _count_tiles(m, weight) * plan.splits, min(next_power_of_2(m), MAX_BLOCK_M)
        main_args = weight.values, weight.scales, outs[0], n, plan.k_per_split
        arguments = *x, x.scale_stride, m, k, *main_args, *aux_args, aux_ctas
        weights = (weight, aux.weight) if aux else (weight,)
        if self._is_hopper and all(split_k_sm90.supports(each.values) for each in weights):
            block_m = max(block_m, min(split_k_sm90.PIPELINES))
            pipeline = split_k_sm90.PIPELINES[block_m][ctas > self._num_sms]
            split_k_sm90.split_k_gemm_sm90[(ctas,)](*arguments, block_m, *pipeline, launch_pdl=True)
        else:
            tiles = max(block_m, MIN_BLOCK_M), BLOCK_N, STAGES
            _split_k_gemm[(ctas,)](*arguments, PREFETCH_BYTES, *tiles, launch_pdl=self._use_pdl)
        return outs
