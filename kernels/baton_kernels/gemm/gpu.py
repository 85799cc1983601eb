"""The GEMM backend for GPUs. It chooses among three kernels by the shape and the weight's format.

  - `split_k.py` takes small M, where reading the weights is the bottleneck.
  - `sm90/` takes block-fp8 weights at large M on Hopper, where the tensor cores are the bottleneck.
  - cuBLAS takes unquantized weights, unless the GEMM is as small as a router's.

Against fp8 weights, activations are quantized per token and per 128 values.
"""

from collections.abc import Sequence

import torch

from baton_kernels.common.device import is_hopper, sm_count
from baton_kernels.gemm import split_k
from baton_kernels.gemm.activations import GemmOperand, reduce_and_quantize
from baton_kernels.gemm.interface import Activations, Weight
from baton_kernels.gemm.sm90 import kernel as sm90
from baton_kernels.gemm.sm90.pipeline import WARPGROUP_ROWS
from baton_kernels.spec import UnsupportedError

MIN_SM90_TILES_PER_SM = 0.25  # with fewer output tiles than this, split-K uses the GPU better
MAX_SMALL_N, MAX_SMALL_M = 512, 256  # within both, split-K takes an unquantized GEMM, for which cuBLAS launches twice
MIN_SPLIT_K = 4096  # from this K on, splitting pays for an extra launch that only reduces the partials


def empty_input(weight: Weight, m: int, like: torch.Tensor) -> GemmOperand:
    """An uninitialized [m, K] operand for `weight`."""
    return GemmOperand.empty(m, weight.values.shape[-1], like, quantized=weight.scales is not None)


def gemm_input(x: Activations, weight: Weight) -> GemmOperand:
    """`x` as an operand for `weight`. This launches a kernel only if `x` still has to be quantized."""
    if weight.scales is None:
        return GemmOperand(x.values.contiguous(), None)
    return x.quantized or reduce_and_quantize(x.values[None], empty_input(weight, len(x.values), x.values))


class TritonGemm:
    """An instance serves one CUDA stream, because `Sm90Gemm` does. Work on another stream needs its own instance."""

    name = "triton"
    fuses_swiglu = True  # whether the SM90 kernel applies SwiGLU in its epilogue

    def __init__(self, device: torch.device) -> None:
        self._num_sms, self._is_hopper = sm_count(device), is_hopper(device)
        self.sm90, self._split_k = sm90.Sm90Gemm(device, self._num_sms), split_k.SplitKGemm(device)

    def pack(self, weight: Weight) -> Weight:
        if weight.is_mxfp4:
            raise UnsupportedError("on a GPU, only routed experts can be fp4")
        return weight.contiguous()

    def linear(self, x: Activations, weight: Weight, dtype: torch.dtype | None = None) -> torch.Tensor:
        dtype = dtype or x.values.dtype
        if not len(x.values):
            return x.values.new_empty(0, len(weight.values), dtype=dtype)
        return self._reduced(gemm_input(x, weight), weight, dtype)

    def linear_partials(self, x: Activations, weights: Sequence[Weight]) -> list[torch.Tensor]:
        m, dtype = len(x.values), x.values.dtype
        if not m or not self._uses_split_k(m, weights[0], dtype):
            first, *second = weights
            return [self.linear(x, first)[None], *(self.linear(x, weight, torch.float32)[None] for weight in second)]
        aux = (x.values.contiguous(), weights[1]) if len(weights) > 1 else None
        return self._partials(gemm_input(x, weights[0]), weights[0], aux)

    def float32_partials(self, x: Activations, weight: Weight) -> torch.Tensor:
        """Like `linear_partials` for one weight, but float32 even when K is not split, as router logits must be."""
        if len(x.values) and self._uses_split_k(len(x.values), weight, x.values.dtype):
            return self._partials(gemm_input(x, weight), weight)[0]
        return self.linear(x, weight, torch.float32)[None]

    def linear_from_partials(self, partials: torch.Tensor, weight: Weight, dtype: torch.dtype) -> torch.Tensor:
        x = empty_input(weight, partials.shape[1], partials.new_empty(0, dtype=dtype))
        return self._reduced(reduce_and_quantize(partials, x), weight, dtype)

    def mlp(self, x: Activations, gate_up: Weight, down: Weight, swiglu_limit: float | None = None) -> torch.Tensor:
        m, dtype = len(x.values), x.values.dtype
        if not m:
            return torch.empty_like(x.values)
        if self.fuses_swiglu and self._uses_sm90(m, gate_up, dtype) and sm90.supports(down, dtype):
            hidden = self.sm90(
                gemm_input(x, gate_up), gate_up, empty_input(down, m, x.values), swiglu_limit=swiglu_limit
            )
            return self._reduced(hidden, down, dtype)
        return self.finish_mlp(self.linear_partials(x, [gate_up])[0], down, dtype, swiglu_limit)

    def finish_mlp(
        self, gate_up: torch.Tensor, down: Weight, dtype: torch.dtype, swiglu_limit: float | None
    ) -> torch.Tensor:
        """SwiGLU and the down projection, from the partials of the gate and up projection."""
        hidden = empty_input(down, gate_up.shape[1], gate_up.new_empty(0, dtype=dtype))
        return self._reduced(reduce_and_quantize(gate_up, hidden, gated=True, swiglu_limit=swiglu_limit), down, dtype)

    def _uses_sm90(self, m: int, weight: Weight, dtype: torch.dtype) -> bool:
        fills_gpu = sm90.count_output_tiles(m, len(weight.values)) / self._num_sms > MIN_SM90_TILES_PER_SM
        return self._is_hopper and m > WARPGROUP_ROWS and fills_gpu and sm90.supports(weight, dtype)

    def _uses_split_k(self, m: int, weight: Weight, dtype: torch.dtype) -> bool:
        if weight.scales is None:
            return m <= MAX_SMALL_M and len(weight.values) <= MAX_SMALL_N
        return not self._uses_sm90(m, weight, dtype)

    def _partials(
        self, x: GemmOperand, weight: Weight, aux: tuple[torch.Tensor, Weight] | None = None
    ) -> list[torch.Tensor]:
        splits = self._split_k.choose_splits(len(x.values), weight, aux[1] if aux else None)
        # The second GEMM is split so that every CTA reads as many bytes.
        second = split_k.AuxGemm(*aux, splits * aux[0].itemsize) if aux else None
        return self._split_k(x, weight, torch.float32, splits, second)

    def _reduced(self, x: GemmOperand, weight: Weight, dtype: torch.dtype) -> torch.Tensor:
        """The finished [M, N] result, with any partials added up."""
        m, (n, k) = len(x.values), weight.values.shape
        if weight.scales is None:
            a, b = x.values, weight.values.T
            return a @ b if dtype == a.dtype else torch.mm(a, b, out_dtype=dtype)
        if self._uses_sm90(m, weight, dtype):
            return self.sm90(x, weight, GemmOperand(x.values.new_empty(m, n, dtype=dtype), None)).values
        if k < MIN_SPLIT_K or self._split_k.choose_splits(m, weight) == 1:
            return self._split_k(x, weight, dtype, splits=1)[0][0]
        out = GemmOperand(x.values.new_empty(m, n, dtype=dtype), None)
        return reduce_and_quantize(self._partials(x, weight)[0], out).values
