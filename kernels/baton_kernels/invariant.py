"""The batch-invariant GPU backends, with which a token's results have the same bits in every step.

The ordinary backends choose their kernel, tiles and splits by the step's size, and each choice changes the order of a
sum. Each class here makes those choices from the model's shapes alone. Operations without a class have no such choice.

Tile shapes may still vary, and so may the operand that takes a WGMMA's rows, or whether a bfloat16 MMA is a WGMMA.
None of these changes how Hopper's tensor cores compute one element.
"""

import math
from collections.abc import Sequence

import torch

from baton_kernels.arithmetic import ceil_div
from baton_kernels.attention.compressed.gpu import TritonCompressed
from baton_kernels.attention.portable import PortableAttention
from baton_kernels.attention.sm90.paged_fp8 import MAX_ONE_WARPGROUP_HEADS, Sm90PagedAttention, head_block
from baton_kernels.batch import Batch
from baton_kernels.gemm import serial_k, split_k
from baton_kernels.gemm.activations import GemmOperand, reduce_and_quantize
from baton_kernels.gemm.gpu import MAX_SMALL_M, TritonGemm, gemm_input
from baton_kernels.gemm.interface import Activations, Weight
from baton_kernels.hyper_connections.gpu import TritonHyperConnections
from baton_kernels.mla.gpu import FusedMla
from baton_kernels.moe import grouped_gemm
from baton_kernels.moe.dispatch import ExpertLists
from baton_kernels.moe.gpu import TritonMoe

TARGET_N_TIMES_SPLITS = 8192  # This gives a GEMM of one token about one CTA for each SM.
MAX_HEADS_PER_CTA = 32  # With more heads, a CTA of the paged attention has no registers for a second accumulator.


def _k_splits(weight: Weight) -> int:
    """An fp8 weight is never split, because the SM90 kernel has no registers for a second accumulator."""
    wanted = TARGET_N_TIMES_SPLITS // len(weight.values) if weight.scales is None else 1
    return split_k.plan_splits(weight, wanted).splits


class InvariantGemm(TritonGemm):
    """A result is always rounded to its dtype before the next kernel reads it, as it is in a large step."""

    name = "triton-invariant"
    fuses_swiglu = False

    def linear_partials(self, x: Activations, weights: Sequence[Weight]) -> list[torch.Tensor]:
        (first, *second), m, dtype = weights, len(x.values), x.values.dtype
        if second and 0 < m <= MAX_SMALL_M and _k_splits(first) == 1 and not self._uses_sm90(m, first, dtype):
            aux = split_k.AuxGemm(x.values.contiguous(), second[0], _k_splits(second[0]))
            return self._split_k(gemm_input(x, first), first, dtype, 1, aux)
        return [self.linear(x, first)[None], *(self.float32_partials(x, weight) for weight in second)]

    def float32_partials(self, x: Activations, weight: Weight) -> torch.Tensor:
        if 0 < len(x.values) <= MAX_SMALL_M:
            return self._split_k(gemm_input(x, weight), weight, torch.float32, _k_splits(weight))[0]
        return self.linear(x, weight, torch.float32)[None]

    def _reduced(self, x: GemmOperand, weight: Weight, dtype: torch.dtype) -> torch.Tensor:
        m, splits = len(x.values), _k_splits(weight)
        if self._uses_sm90(m, weight, dtype):
            return super()._reduced(x, weight, dtype)
        if weight.scales is None and m > MAX_SMALL_M:
            return serial_k.gemm(x.values, weight, dtype, splits)
        if splits == 1:
            return self._split_k(x, weight, dtype, splits)[0][0]
        out = GemmOperand(x.values.new_empty(m, len(weight.values), dtype=dtype), None)
        return reduce_and_quantize(self._split_k(x, weight, torch.float32, splits)[0], out).values


class InvariantMoe(TritonMoe):
    name = "triton-invariant"
    gemm_class = InvariantGemm

    def _gate_up_partials(self, x: GemmOperand, weight: Weight, lists: ExpertLists, dtype: torch.dtype) -> torch.Tensor:
        return grouped_gemm.gate_up(x, weight, lists, 1, dtype, self._num_sms, self._is_hopper)


class InvariantHyperConnections(TritonHyperConnections):
    name = "triton-invariant"
    max_small_batch = math.inf


class InvariantMla(FusedMla):
    max_absorb_tokens = max_value_groups = math.inf


class InvariantCompressed(TritonCompressed):
    name = "baton-invariant"
    max_splits, max_small_batch = 1, math.inf


class InvariantPortableAttention(PortableAttention):
    name = "baton-portable-invariant"
    max_splits = 1


class InvariantSm90Attention(Sm90PagedAttention):
    name = "baton-invariant"
    fixed_splits = 4  # More would shorten one token's attention, and lengthen a prefill.

    def _block_and_splits(self, batch: Batch, heads: int, kv_rows: int) -> tuple[int, int]:
        block = min(head_block(heads, math.inf), MAX_HEADS_PER_CTA)
        wave = self.num_sms * (2 if block <= MAX_ONE_WARPGROUP_HEADS else 1)
        fits = len(batch) * ceil_div(heads, block) * self.fixed_splits <= wave
        return block, self.fixed_splits if fits else 1
