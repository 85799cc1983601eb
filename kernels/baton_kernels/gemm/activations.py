"""Preparing a GEMM's input: reducing split-K partials, applying SwiGLU, and quantizing to fp8.

Quantization is per token and per group of 128 values, to match the weights' blocks. In `reduce_and_quantize` a CTA
takes a few groups of one row, so that even one token spreads over several SMs. Other kernels call the device functions
here to quantize their own output.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from baton_kernels.arithmetic import ceil_div, next_power_of_2
from baton_kernels.common import pdl
from baton_kernels.common.partials import partials_args, sum_partials
from baton_kernels.gemm.interface import WEIGHT_BLOCK, Activations
from baton_kernels.kv_cache.layout import FP8_MAX

GROUP = tl.constexpr(WEIGHT_BLOCK)
E4M3_MAX = tl.constexpr(FP8_MAX)
SCALE_ROWS = 128  # scales are padded, so that a kernel can read this many from any row without a mask
# The maximum groups and warps per CTA. Reducing partials takes more registers.
PARTIALS_CTA, PLAIN_CTA = (8, 8), (16, 4)


class GemmOperand(NamedTuple):
    """Contiguous activations [rows, K], as the GEMM kernels read and write them."""

    values: torch.Tensor  # e4m3 if there are scales
    scales: torch.Tensor | None  # float32 [groups, padded rows]: one multiplier for each 128 values of a row

    @classmethod
    def empty(cls, rows: int, width: int, like: torch.Tensor, quantized: bool) -> "GemmOperand":
        if not quantized:
            return cls(like.new_empty(rows, width), None)
        scale_stride = (rows // SCALE_ROWS + 2) * SCALE_ROWS
        scales = like.new_empty(ceil_div(width, WEIGHT_BLOCK), scale_stride, dtype=torch.float32)
        return cls(like.new_empty(rows, width, dtype=torch.float8_e4m3fn), scales)

    @property
    def scale_stride(self) -> int:
        return 0 if self.scales is None else self.scales.shape[1]


@triton.jit
def group_scale(largest: tl.tensor) -> tl.tensor:
    """The fp8 scale of a group whose largest magnitude is `largest`. It is positive even for an all-zero group."""
    return tl.maximum(largest, 1e-20) * (1 / E4M3_MAX)


def empty_activations(
    rows: int, width: int, like: torch.Tensor, quantized: bool
) -> tuple[Activations, tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None, int]]:
    """Allocate activations. Also returns the kernel arguments: values, fp8 values, scales and the scales' stride."""
    values = like.new_empty(rows, width)
    if not quantized:
        return Activations(values), (values, None, None, 0)
    fp8 = GemmOperand.empty(rows, width, like, quantized=True)
    return Activations(values, fp8), (values, fp8.values, fp8.scales, fp8.scale_stride)


@triton.jit
def store_groups(
    y: tl.tensor, values: tl.tensor, scales: tl.tensor, scale_stride: tl.tensor, row: tl.tensor, group: tl.tensor,
    width: tl.tensor,
) -> None:  # fmt: skip
    """Store `y` [groups, GROUP] in one row of `values`, quantized if there are `scales`."""
    column = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    if scales is not None:
        scale = group_scale(tl.max(tl.abs(y), 1))
        y *= (1 / scale)[:, None]
        tl.store(scales + group * scale_stride + row, scale, group * GROUP < width)
    # Keep eight values per thread, as for a bfloat16 load. Otherwise the compiler would first shuffle the fp8 values
    # into sixteen per thread.
    at = tl.max_contiguous(row * width + column, [1, 8])
    tl.store(values + at, y.to(values.dtype.element_ty), column < width)


@triton.jit
def clamp_swiglu(gate: tl.tensor, up: tl.tensor, swiglu_limit: tl.tensor) -> tl.tuple:
    if swiglu_limit is not None:
        gate, up = tl.minimum(gate, swiglu_limit), tl.minimum(tl.maximum(up, -swiglu_limit), swiglu_limit)
    return gate, up


@triton.jit
def swiglu(gate: tl.tensor, up: tl.tensor, swiglu_limit: tl.tensor) -> tl.tensor:
    gate, up = clamp_swiglu(gate, up, swiglu_limit)
    return gate * tl.sigmoid(gate) * up


@triton.jit(do_not_specialize=["splits"])
def _reduce_and_quantize(
    x: tl.tensor, splits: tl.tensor, split_stride: tl.tensor, stride: tl.tensor, values: tl.tensor, scales: tl.tensor,
    scale_stride: tl.tensor, width: tl.tensor, swiglu_limit: tl.tensor, GATED: tl.constexpr, GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    pdl.launch_dependents_early()
    row = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    column = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    x += row * stride + column
    pdl.wait_and_launch_dependents()
    if GATED:
        halves = x[None, :, :] + tl.arange(0, 2)[:, None, None] * width
        gate, up = sum_partials(halves, (column < width)[None, :, :], splits, split_stride).permute(1, 2, 0).split()
        y = swiglu(gate, up, swiglu_limit)
    else:
        y = sum_partials(x, column < width, splits, split_stride)
    store_groups(y, values, scales, scale_stride, row, group, width)


def reduce_and_quantize(
    partials: torch.Tensor, out: GemmOperand, gated: bool = False, swiglu_limit: float | None = None
) -> GemmOperand:
    """Fill `out` with the sum of `partials`. If `gated`, apply SwiGLU to the two halves of that sum first."""
    rows, width = out.values.shape
    max_groups, max_warps = PARTIALS_CTA if partials.dtype == torch.float32 else PLAIN_CTA
    groups = min(max_groups, next_power_of_2(ceil_div(width, WEIGHT_BLOCK)))
    _reduce_and_quantize[rows, ceil_div(width, groups * WEIGHT_BLOCK)](
        *partials_args(partials), *out, out.scale_stride, width, swiglu_limit, gated, groups,
        num_warps=min(groups, max_warps), launch_pdl=pdl.is_supported(partials.device),
    )  # fmt: skip
    return out
