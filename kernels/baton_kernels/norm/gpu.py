"""RMSNorm on a GPU, fused with the residual add and with the fp8 quantization that the next GEMM needs.

One CTA holds a whole row in registers, so the row is read once. The MLA, compressed attention and hyper-connection
kernels call the device functions here, to apply the norm without another launch.
"""

import torch
import triton
import triton.language as tl

from baton_kernels.common import pdl
from baton_kernels.common.partials import sum_partials
from baton_kernels.gemm.activations import GROUP, empty_activations, store_groups
from baton_kernels.gemm.interface import Activations

MAX_REGISTERS = 64  # lets four CTAs share an SM


@triton.jit
def row_columns(WIDTH: tl.constexpr) -> tl.tensor:
    """The column indices of a row as [groups, GROUP], padded to a power of two."""
    group = tl.arange(0, triton.next_power_of_2((WIDTH + GROUP - 1) // GROUP))
    return group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]


@triton.jit
def store_rms_norm(
    y: tl.tensor, norm_weight: tl.tensor, eps: tl.tensor, out: tl.tensor, values: tl.tensor, scales: tl.tensor,
    scale_stride: tl.tensor, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Store the RMSNorm of `y` in this CTA's row of `out`. If there are `values`, store it there in fp8 too."""
    row, column = tl.program_id(0).to(tl.int64), row_columns(WIDTH)
    y = (y * tl.rsqrt(tl.sum(y * y) / WIDTH + eps) * norm_weight.to(tl.float32)).to(out.dtype.element_ty)
    tl.store(out + row * WIDTH + column, y, column < WIDTH)
    if values is not None:
        store_groups(y.to(tl.float32), values, scales, scale_stride, row, tl.arange(0, y.shape[0]), WIDTH)


@triton.jit
def rms_norm_row(
    x: tl.tensor, splits: tl.tensor, split_stride: tl.tensor, residual: tl.tensor, weight: tl.tensor, eps: tl.tensor,
    out: tl.tensor, values: tl.tensor, scales: tl.tensor, scale_stride: tl.tensor, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Load the row at `x`, reduce its partials, add it to `residual` if there is one, and store its RMSNorm."""
    column = row_columns(WIDTH)
    inside = column < WIDTH
    norm_weight = tl.load(weight + column, inside, 0.0)
    pdl.wait_and_launch_dependents()
    y = sum_partials(x + column, inside, splits, split_stride)
    if residual is not None:
        total = (y + tl.load(residual + column, inside, 0.0)).to(residual.dtype.element_ty)
        tl.store(residual + column, total, inside)
        y = total.to(tl.float32)
    store_rms_norm(y, norm_weight, eps, out, values, scales, scale_stride, WIDTH)


@triton.jit
def _rms_norm(
    x: tl.tensor, x_stride: tl.tensor, residual: tl.tensor, residual_stride: tl.tensor, weight: tl.tensor,
    eps: tl.tensor, out: tl.tensor, values: tl.tensor, scales: tl.tensor, scale_stride: tl.tensor, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    pdl.launch_dependents_early()
    row = tl.program_id(0).to(tl.int64)
    if residual is not None:
        residual += row * residual_stride
    rms_norm_row(x + row * x_stride, None, None, residual, weight, eps, out, values, scales, scale_stride, WIDTH)


class TritonNorm:
    name = "triton"

    def __init__(self, device: torch.device, fp8: bool) -> None:
        self._fp8, self._use_pdl = fp8, pdl.is_supported(device)

    def rms_norm(
        self, x: torch.Tensor, weight: torch.Tensor, eps: float, residual: torch.Tensor | None = None
    ) -> Activations:
        rows, width = x.shape
        out, outputs = empty_activations(rows, width, x, self._fp8)
        _rms_norm[(rows,)](
            x, x.stride(0), residual, 0 if residual is None else residual.stride(0), weight, eps, *outputs, width,
            num_warps=8 if width > 2048 else 4, maxnreg=MAX_REGISTERS, launch_pdl=self._use_pdl,
        )  # fmt: skip
        return out
