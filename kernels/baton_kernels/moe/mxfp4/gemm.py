"""The grouped GEMM for mxfp4 experts: the launcher, and the kernel for any GPU and any number of tokens.

A CTA multiplies 16 or 64 (token, expert) pairs by up to 128 weight rows. It dequantizes the weights to bfloat16 in
registers, where they are the MMA's first operand, and the activations stay in bfloat16. The gate and up projection
applies SwiGLU as it stores. `small_m.py` is faster for very few tokens per expert, and on Hopper `sm90.py` for many.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from baton_kernels.arithmetic import ceil_div
from baton_kernels.common import pdl
from baton_kernels.common.device import is_hopper, sm_count
from baton_kernels.common.tma import tma_descriptor
from baton_kernels.gemm.interface import Weight
from baton_kernels.moe.dispatch import ExpertLists, find_tile, read_tile
from baton_kernels.moe.interface import ExpertWeights
from baton_kernels.moe.mxfp4 import sm90, small_m
from baton_kernels.moe.mxfp4.layout import BLOCK_K, GROUP, GROUPS, dequantize, store_result
from baton_kernels.spec import UnsupportedError


class Mxfp4Config(NamedTuple):
    block_n: int
    stages: int
    min_k_blocks: int  # if K has fewer blocks than this, a CTA takes several N tiles
    registers: int | None = None  # the limit per thread, which decides the occupancy


# MMA_SYNC_BLOCK_M selects the kernel of `small_m.py`.
MMA_SYNC_BLOCK_M, SMALL_BLOCK_M, LARGE_BLOCK_M = 8, 16, 64
CONFIGS = {  # of the gate and up projection, and of the down projection
    MMA_SYNC_BLOCK_M: (Mxfp4Config(64, 3, 1, registers=56), Mxfp4Config(128, 3, 8, registers=80)),
    SMALL_BLOCK_M: (Mxfp4Config(64, 4, 1), Mxfp4Config(128, 3, 8)),
    LARGE_BLOCK_M: (Mxfp4Config(128, 3, 1), Mxfp4Config(128, 3, 8)),
}
# With few active experts, `small_m.py` is bound by the latency of its loop over K rather than by occupancy. It then
# takes this config, up to a number of active weight rows per SM: for the gate and up projection, and for the down.
FEW_EXPERTS_CONFIG, MAX_FEW_ROWS_PER_SM = Mxfp4Config(64, 4, 1, registers=96), (600, 1000)


@triton.jit(do_not_specialize=["tokens", "pairs_per_token"])
def _mxfp4_gemm(
    x: tl.tensor, units: tl.tensor, scales: tl.tensor, out: tl.tensor, counts: tl.tensor, pairs_by_expert: tl.tensor,
    tiles: tl.tensor, tokens: int, pairs_per_token: int, swiglu_limit: tl.tensor, GATED: tl.constexpr, N: tl.constexpr,
    K_BLOCKS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, TILES_PER_CTA: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """The gate and up projection runs right after the router, so it reads the lists only after the PDL wait."""
    if GATED:
        pdl.wait_and_launch_dependents()
    tile = find_tile(counts, tiles, 0)
    if tile < 0:
        pdl.wait_and_launch_dependents()
        return
    expert, pair, valid = read_tile(counts, pairs_by_expert, tile, tokens, tl.arange(0, BLOCK_M))
    first = tl.program_id(1) * (TILES_PER_CTA * BLOCK_N)
    start = expert.to(tl.int64) * (K_BLOCKS * N) + first
    units, scales = units + start * GROUP, scales + start
    if not GATED:
        pdl.wait_and_launch_dependents()
    column, k_offset = tl.arange(0, BLOCK_N), tl.arange(0, GROUP)
    source = pair // pairs_per_token if GATED else pair
    x += source.to(tl.int64)[None, :] * (K_BLOCKS * GROUPS * GROUP) + k_offset[:, None]
    acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for iteration in tl.range(0, TILES_PER_CTA * K_BLOCKS, num_stages=STAGES):
        k_block, n_offset = iteration % K_BLOCKS, iteration // K_BLOCKS * BLOCK_N
        row = k_block * N + n_offset + column
        groups = dequantize(tl.load(units + row[:, None] * GROUP + k_offset[None, :]), tl.load(scales + row))
        for group in tl.static_range(GROUPS):
            acc = tl.dot(groups[group], tl.load(x + (k_block * GROUPS + group) * GROUP, valid[None, :], 0.0), acc)
        if TILES_PER_CTA > 1 and k_block == K_BLOCKS - 1:
            store_result(out, acc, pair, valid, first + n_offset + column, swiglu_limit, GATED, N)
            acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    if TILES_PER_CTA == 1:
        store_result(out, acc, pair, valid, first + column, swiglu_limit, GATED, N)


class Mxfp4Gemm:
    """An instance serves one CUDA stream. Its launches share the tile counter, so two must never run concurrently."""

    def __init__(self, device: torch.device) -> None:
        self._num_sms, self._is_hopper, self._use_pdl = sm_count(device), is_hopper(device), pdl.is_supported(device)
        self._counter = torch.zeros(1, dtype=torch.int32, device=device)

    def block_m(self, tokens_per_expert: float, experts: ExpertWeights) -> int:
        """The rows in a tile of an expert's list, which also decides the kernel."""
        if tokens_per_expert <= SMALL_BLOCK_M:
            return MMA_SYNC_BLOCK_M if tokens_per_expert <= MMA_SYNC_BLOCK_M else SMALL_BLOCK_M
        fits = all(stack.values.shape[1] % sm90.BLOCK_N.value == 0 for stack in (experts.gate_up, experts.down))
        return sm90.BLOCK_M.value if self._is_hopper and fits else LARGE_BLOCK_M

    def __call__(
        self, x: torch.Tensor, weight: Weight, lists: ExpertLists, gated: bool, swiglu_limit: float | None = None
    ) -> torch.Tensor:
        """One projection of the experts, with an output row for each pair.

        If `gated`, this is the gate and up projection: `x` has a row for each token, and SwiGLU makes the output N / 2
        wide. Otherwise it is the down projection, and `x` has a row for each pair.
        """
        assert weight.scales is not None
        if lists.shared_tiles:
            raise UnsupportedError("on a GPU, a stack of fp4 experts cannot hold the shared expert")
        n, k_blocks = weight.values.shape[1], 2 * weight.values.shape[2] // BLOCK_K
        out, units = x.new_empty(lists.pair_rows.numel(), n // 2 if gated else n), weight.values.view(torch.int16)
        arguments = (
            weight.scales.flatten().view(torch.int32), out, lists.counts, lists.pairs_by_expert, lists.tiles,
            *lists.pair_rows.shape, swiglu_limit, gated, n, k_blocks,
        )  # fmt: skip
        if lists.block_m == sm90.BLOCK_M.value:
            descriptor = tma_descriptor(units.view(-1, GROUP.value), sm90.BLOCK_N.value, GROUP.value)
            sm90.mxfp4_gemm_sm90[(self._num_sms,)](self._counter, x, descriptor, *arguments, launch_pdl=True)
            return out
        kernel, projection = _mxfp4_gemm, 0 if gated else 1
        config = CONFIGS[lists.block_m][projection]
        if lists.block_m == MMA_SYNC_BLOCK_M:
            kernel = small_m.mxfp4_gemm_small_m
            if lists.expected_tiles * n / self._num_sms <= MAX_FEW_ROWS_PER_SM[projection]:
                config = FEW_EXPERTS_CONFIG
        n_tiles, max_tiles = n // config.block_n, ceil_div(config.min_k_blocks, k_blocks)
        tiles_per_cta = max(count for count in range(1, max_tiles + 1) if n_tiles % count == 0)
        kernel[1, n_tiles // tiles_per_cta, len(lists.tiles)](
            x, units, *arguments, lists.block_m, config.block_n, tiles_per_cta,
            min(config.stages, tiles_per_cta * k_blocks), maxnreg=config.registers, launch_pdl=self._use_pdl,
        )  # fmt: skip
        return out
