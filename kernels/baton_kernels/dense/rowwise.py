"""Kernels that make one pass over each token's row: norms, activation, quantisation and the sum over experts."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from baton_kernels.dense.interface import WEIGHT_BLOCK
from baton_kernels.layout import FP8_MAX

GROUP = tl.constexpr(WEIGHT_BLOCK)
LARGEST = tl.constexpr(FP8_MAX)
SCALE_ROWS = 128  # this many rows of scales can be read at once, from any row
GROUPS_PER_BLOCK = 8
COLUMNS_PER_BLOCK = GROUPS_PER_BLOCK * WEIGHT_BLOCK


class Rows(NamedTuple):
    """Activations [rows, in] as a matrix product reads them."""

    values: torch.Tensor  # e4m3 if there are scales
    scales: torch.Tensor | None  # float32 [groups, padded rows]: one multiplier for each 128 values of a row

    @classmethod
    def empty(cls, rows: int, width: int, like: torch.Tensor, quantized: bool) -> "Rows":
        if not quantized:
            return cls(like.new_empty(rows, width), None)
        pitch = (rows // SCALE_ROWS + 2) * SCALE_ROWS
        scales = like.new_empty(triton.cdiv(width, WEIGHT_BLOCK), pitch, dtype=torch.float32)
        return cls(like.new_empty(rows, width, dtype=torch.float8_e4m3fn), scales)

    @property
    def pitch(self) -> int:
        return 0 if self.scales is None else self.scales.shape[1]


@triton.jit
def group_scale(largest: tl.tensor) -> tl.tensor:
    """The multiplier of a group of values, given the largest magnitude among them. An all-zero group gets one too."""
    return tl.maximum(largest, 1e-20) * (1 / LARGEST)


@triton.jit
def _prepare(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor, places: tl.tensor, stride: tl.tensor, width: tl.tensor,
    pitch: tl.tensor, GATED: tl.constexpr, COPIES: tl.constexpr, GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    column = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    inside = column < width
    y = tl.load(x + row * stride + column, inside, 0.0).to(tl.float32)
    if GATED:
        y *= tl.sigmoid(y) * tl.load(x + row * stride + width + column, inside, 0.0).to(tl.float32)
    if scales is not None:
        scale = group_scale(tl.max(tl.abs(y), 1))
        y *= (1 / scale)[:, None]
    y = y.to(values.dtype.element_ty)
    groups = tl.cdiv(width, GROUP)
    for copy in tl.static_range(COPIES):
        place = row if places is None else tl.load(places + row * COPIES + copy).to(tl.int64)
        tl.store(values + place * width + column, y, inside & (place >= 0))
        if scales is not None:
            tl.store(scales + group * pitch + place, scale, (group < groups) & (place >= 0))


def prepare(x: torch.Tensor, out: Rows, places: torch.Tensor | None = None, gated: bool = False) -> Rows:
    """Fill `out` with the rows of `x`, or if `gated` with silu(first half) * second half.

    `places` (int32 [rows, copies]) sends each row to several rows of `out`, or with -1 to none.
    """
    width = out.values.shape[1]
    copies = 1 if places is None else places.shape[1]
    grid = (len(x), triton.cdiv(width, COLUMNS_PER_BLOCK))
    _prepare[grid](x, *out, places, x.stride(0), width, out.pitch, gated, copies, GROUPS_PER_BLOCK, num_warps=2)
    return out


@triton.jit
def _rms_norm(
    x: tl.tensor, residual: tl.tensor, weight: tl.tensor, out: tl.tensor, x_stride: tl.tensor,
    residual_stride: tl.tensor, width: tl.tensor, eps: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    inside = column < width
    y = tl.load(x + row * x_stride + column, inside, 0.0).to(tl.float32)
    gain = tl.load(weight + column, inside).to(tl.float32)
    if residual is not None:
        stream = residual + row * residual_stride + column
        total = (y + tl.load(stream, inside, 0.0)).to(residual.dtype.element_ty)
        tl.store(stream, total, inside)
        y = total.to(tl.float32)
    tl.store(out + row * width + column, y * tl.rsqrt(tl.sum(y * y) / width + eps) * gain, inside)


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float, residual: torch.Tensor | None) -> torch.Tensor:
    out = x.new_empty(x.shape)
    block = triton.next_power_of_2(x.shape[1])
    strides = x.stride(0), 0 if residual is None else residual.stride(0)
    _rms_norm[(len(x),)](x, residual, weight, out, *strides, x.shape[1], eps, block, num_warps=8 if block > 2048 else 4)
    return out


@triton.jit
def _combine(
    y: tl.tensor, places: tl.tensor, weights: tl.tensor, out: tl.tensor, width: tl.tensor, TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for rank in tl.static_range(TOP_K):
        place = tl.load(places + token * TOP_K + rank).to(tl.int64)
        row = tl.load(y + place * width + column, (column < width) & (place >= 0), 0.0)
        total += row.to(tl.float32) * tl.load(weights + token * TOP_K + rank)
    tl.store(out + token * width + column, total, column < width)


def combine(y: torch.Tensor, places: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """For each token, the weighted sum of the rows of `y` at its places."""
    (tokens, top_k), width = places.shape, y.shape[1]
    out = y.new_empty(tokens, width)
    _combine[tokens, triton.cdiv(width, COLUMNS_PER_BLOCK)](y, places, weights, out, width, top_k, COLUMNS_PER_BLOCK)
    return out
