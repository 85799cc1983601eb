"""Hopper's kernel for the split-K GEMM of `split_k.py`. The MoE's grouped GEMM shares its mainloop.

A CTA is one warpgroup. It multiplies 64 weight rows, which are the WGMMA's rows, by a few tokens. A pipeline stage has
BLOCKS blocks of 128 bytes of K, whose WGMMAs run back to back. The first stages' weights are loaded into shared memory
before the PDL wait, and they are often all of the CTA's weights. The rest are prefetched into L2.

The sums are in the order of `split_k.mainloop`, so the two give the same bits.
"""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import shared_memory_descriptor as Shared
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from baton_kernels.common import pdl
from baton_kernels.gemm.activations import GROUP

BLOCK_N, BLOCK_BYTES = gl.constexpr(64), gl.constexpr(128)
FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
ONE_PER_THREAD = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
# For each BLOCK_M, the K blocks per stage (BLOCKS) and the STAGES: with one CTA per SM, and with two.
PIPELINES = {8: ((4, 4), (4, 3)), 16: ((4, 4), (2, 5)), 32: ((4, 4), (2, 4)), 64: ((2, 6), (2, 3))}


class Rows(NamedTuple):
    """A tile's tokens: `count` consecutive rows from `first`, or else the (token, expert) pairs at `pairs + first`."""

    first: gl.tensor
    count: gl.tensor
    pairs: gl.tensor
    pairs_per_token: gl.tensor


@gluon.jit
def _output_rows(rows: Rows, index: gl.tensor) -> gl.tensor:
    at = rows.first + gl.minimum(index, rows.count - 1)
    if rows.pairs is not None:
        at = gl.load(rows.pairs + at)
    return at


@gluon.jit
def _input_rows(rows: Rows, index: gl.tensor) -> gl.tensor:
    return _output_rows(rows, index) // rows.pairs_per_token


@gluon.constexpr_function
def _copy_layout(rows: int, bits: int) -> gl.BlockedLayout:
    warps = [2, 2] if rows == 8 else [4, 1]
    return gl.BlockedLayout([1, 128 // bits], [4, 8], warps, [1, 0])


@gluon.jit
def _copy_rows(target: Shared, starts: gl.tensor, valid: gl.tensor, block: gl.tensor, end: gl.tensor) -> None:
    """Copy a stage's K blocks from `block` on. Whatever is not `valid`, or is past the `end` block, is zero-filled."""
    BLOCK_K: gl.constexpr = 8 * BLOCK_BYTES // target.dtype.primitive_bitwidth
    column = gl.arange(0, target.shape[1], gl.SliceLayout(0, starts.type.layout))[None, :]
    async_copy.async_copy_global_to_shared(
        target, starts + block * BLOCK_K + column, valid & (column < (end - block) * BLOCK_K)
    )


@gluon.jit
def _copy_scales(
    target: Shared, starts: gl.tensor, stride: gl.tensor, block: gl.tensor, end: gl.tensor, BLOCKS: gl.constexpr
) -> None:
    block += gl.arange(0, target.shape[0], ONE_PER_THREAD) // (target.shape[0] // BLOCKS)
    async_copy.async_copy_global_to_shared(target, starts + block * stride, block < end)


@gluon.jit
def mainloop(
    x: gl.tensor, x_scales: gl.tensor, scale_stride: gl.tensor, rows: Rows, w: gl.tensor, w_scales: gl.tensor,
    valid_n: gl.tensor, k: gl.tensor, start: gl.tensor, end: gl.tensor, BLOCK_M: gl.constexpr, BLOCKS: gl.constexpr,
    STAGES: gl.constexpr, WAITS: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Multiply the `valid_n` weight rows at `w` by the `rows` of `x`, over the K blocks from `start` to `end`.

    The result is [BLOCK_N, BLOCK_M]. If WAITS, this executes the PDL wait, before its first load of tokens.
    """
    DTYPE: gl.constexpr = w.dtype.element_ty
    BITS: gl.constexpr = DTYPE.primitive_bitwidth
    BLOCK_K: gl.constexpr = 8 * BLOCK_BYTES // BITS
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_M, 256 // BITS])
    w_tiles = gl.allocate_shared_memory(DTYPE, [STAGES, BLOCK_N, BLOCKS * BLOCK_K], gl.NVMMASharedLayout(128, BITS))
    x_tiles = gl.allocate_shared_memory(DTYPE, [STAGES, BLOCK_M, BLOCKS * BLOCK_K], gl.NVMMASharedLayout(128, BITS))
    w_row = gl.arange(0, BLOCK_N, gl.SliceLayout(1, _copy_layout(BLOCK_N, BITS)))[:, None]
    w += w_row * k
    if w_scales is not None:
        block_scales = gl.allocate_shared_memory(gl.float32, [STAGES, BLOCKS], FLAT)
        row_scales = gl.allocate_shared_memory(gl.float32, [STAGES, BLOCKS * BLOCK_M], FLAT)
    for stage in gl.static_range(STAGES):
        if start + stage * BLOCKS < end:
            _copy_rows(w_tiles.index(stage), w, w_row < valid_n, start + stage * BLOCKS, end)
            if w_scales is not None:
                _copy_scales(block_scales.index(stage), w_scales, 1, start + stage * BLOCKS, end, BLOCKS)
    x_row = gl.arange(0, BLOCK_M, gl.SliceLayout(1, _copy_layout(BLOCK_M, BITS)))[:, None]
    x += _input_rows(rows, x_row).to(gl.int64) * k
    if w_scales is not None:
        x_scales += _input_rows(rows, gl.arange(0, BLOCKS * BLOCK_M, ONE_PER_THREAD) % BLOCK_M)
    if WAITS:
        pdl.wait_and_launch_dependents()
    for stage in gl.static_range(STAGES):
        if start + stage * BLOCKS < end:
            _copy_rows(x_tiles.index(stage), x, x_row < rows.count, start + stage * BLOCKS, end)
            if w_scales is not None:
                _copy_scales(row_scales.index(stage), x_scales, scale_stride, start + stage * BLOCKS, end, BLOCKS)
        async_copy.commit_group()

    acc, current = gl.zeros([BLOCK_N, BLOCK_M], gl.float32, MMA), 0
    for block in range(start, end, BLOCKS):
        async_copy.wait_group(STAGES - 2)  # As in Triton's own pipelines, no proxy fence follows `cp.async`.
        gl.thread_barrier()
        pending: gl.tuple = ()
        for index in gl.static_range(BLOCKS):
            a = w_tiles.index(current).slice(index * BLOCK_K, BLOCK_K, 1)
            b = x_tiles.index(current).slice(index * BLOCK_K, BLOCK_K, 1).permute((1, 0))
            if w_scales is None:
                pending = (hopper.warpgroup_mma(a, b, pending[0] if index else acc, is_async=True),)
            else:
                pending += (hopper.warpgroup_mma(a, b, gl.zeros_like(acc), use_acc=False, is_async=True),)
        scales: gl.tuple = ()
        if w_scales is not None:
            for index in gl.static_range(BLOCKS):
                row_scale = row_scales.index(current).slice(index * BLOCK_M, BLOCK_M).load(gl.SliceLayout(0, MMA))
                scales += (row_scale * block_scales.index(current).slice(index, 1).load(gl.SliceLayout(0, MMA)),)
        if block > start:  # the previous stage is refilled while the tensor cores work on this one
            ahead, free = block + (STAGES - 1) * BLOCKS, (current + STAGES - 1) % STAGES
            if ahead < end:
                _copy_rows(w_tiles.index(free), w, w_row < valid_n, ahead, end)
                _copy_rows(x_tiles.index(free), x, x_row < rows.count, ahead, end)
                if w_scales is not None:
                    _copy_scales(block_scales.index(free), w_scales, 1, ahead, end, BLOCKS)
                    _copy_scales(row_scales.index(free), x_scales, scale_stride, ahead, end, BLOCKS)
            async_copy.commit_group()
        if w_scales is None:
            acc = hopper.warpgroup_mma_wait(0, pending)
        else:
            partials = hopper.warpgroup_mma_wait(0, pending)
            for index in gl.static_range(BLOCKS):
                acc = gl.fma(partials[index], scales[index][None, :], acc)
        current = (current + 1) % STAGES
    return acc


@gluon.jit
def store_tile(out: gl.tensor, n: gl.tensor, acc: gl.tensor, rows: Rows, valid_n: gl.tensor) -> None:
    """Store `acc` in its rows of `out`, which points to the tile's first column."""
    index = gl.arange(0, acc.shape[1], gl.SliceLayout(0, acc.type.layout))[None, :]
    column = gl.arange(0, BLOCK_N, gl.SliceLayout(1, acc.type.layout))[:, None]
    out += _output_rows(rows, index).to(gl.int64) * n + column
    gl.store(out, acc.to(out.dtype.element_ty), (index < rows.count) & (column < valid_n))


@gluon.jit
def _split_tile(
    work: gl.tensor, x: gl.tensor, x_scales: gl.tensor, scale_stride: gl.tensor, w: gl.tensor, w_scales: gl.tensor,
    out: gl.tensor, m: gl.tensor, n: gl.tensor, k: gl.tensor, k_per_split: gl.tensor, BLOCK_M: gl.constexpr,
    BLOCKS: gl.constexpr, STAGES: gl.constexpr,
) -> None:  # fmt: skip
    """Compute one split of one output tile. M varies fastest with `work`, so neighbouring CTAs share weights."""
    BLOCK_K: gl.constexpr = 8 * BLOCK_BYTES // w.dtype.element_ty.primitive_bitwidth
    m_tiles, splits = gl.cdiv(m, BLOCK_M), gl.cdiv(k, k_per_split)
    first_row, split, first = work % m_tiles * BLOCK_M, work // m_tiles % splits, work // m_tiles // splits * BLOCK_N
    start, end = split * k_per_split // BLOCK_K, min(split * k_per_split + k_per_split, k) // BLOCK_K
    rows, valid_n = Rows(first_row, m - first_row, None, 1), n - first
    w += first.to(gl.int64) * k
    if w_scales is not None:
        w_scales += first // GROUP * (k // GROUP)
    w_row, rest = gl.arange(0, 128, ONE_PER_THREAD), start + STAGES * BLOCKS
    wanted = (w_row < min(valid_n, BLOCK_N)) & (first_row == 0)
    pdl.prefetch_bulk(w + w_row * k + rest * BLOCK_K, gl.where(wanted, (end - rest) * BLOCK_BYTES, 0))
    acc = mainloop(x, x_scales, scale_stride, rows, w, w_scales, valid_n, k, start, end, BLOCK_M, BLOCKS, STAGES, True)
    store_tile(out + (split * m).to(gl.int64) * n + first, n, acc, rows, valid_n)


@gluon.jit(do_not_specialize=["m", "aux_ctas"])
def split_k_gemm_sm90(
    x: gl.tensor, x_scales: gl.tensor, scale_stride: gl.tensor, m: gl.tensor, k: gl.tensor,
    w: gl.tensor, w_scales: gl.tensor, out: gl.tensor, n: gl.tensor, k_per_split: gl.tensor,
    aux_x: gl.tensor, aux_w: gl.tensor, aux_out: gl.tensor, aux_n: gl.tensor, aux_k_per_split: gl.tensor,
    aux_ctas: gl.tensor, BLOCK_M: gl.constexpr, BLOCKS: gl.constexpr, STAGES: gl.constexpr,
) -> None:  # fmt: skip
    """The last `aux_ctas` CTAs compute a second, unquantized GEMM of the same input, which saves a launch."""
    work, main_ctas = gl.program_id(0), gl.num_programs(0) - aux_ctas
    if work < main_ctas:
        _split_tile(work, x, x_scales, scale_stride, w, w_scales, out, m, n, k, k_per_split, BLOCK_M, BLOCKS, STAGES)
    elif aux_w is not None:
        _split_tile(
            work - main_ctas, aux_x, None, 0, aux_w, None, aux_out, m, aux_n, k, aux_k_per_split, BLOCK_M, BLOCKS,
            STAGES,
        )  # fmt: skip


def supports(values: torch.Tensor) -> bool:
    """Whether the mainloop takes these weights: fp8 or 16-bit ones, whose rows are whole blocks."""
    return values.itemsize <= 2 and values.shape[-1] * values.itemsize % BLOCK_BYTES.value == 0
