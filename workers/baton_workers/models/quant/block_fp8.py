"""Block fp8: e4m3 values, with one float32 scale for each square block. Blocks at the edges may be partial."""

import math

import torch

from baton_kernels.arithmetic import ceil_div
from baton_kernels.gemm.interface import WEIGHT_BLOCK, Weight
from baton_kernels.kv_cache.layout import FP8_MAX
from baton_workers.models.quant.base import (
    FLOAT_DTYPES,
    UE8M0_DTYPE,
    ReadShard,
    StoredTensor,
    Unquantized,
    WeightFormat,
)

FP8, FP8_DTYPE = torch.float8_e4m3fn, "F8_E4M3"
MIN_BLOCK_MAX = 1e-20  # gives an all-zero block a positive scale
RANDOM_STD = 32.0  # of dummy values before scaling; it is far from both ends of e4m3's range


class BlockFp8(WeightFormat):
    fp8_activations = True

    def __init__(self, block: int) -> None:
        self.block = self.stored_block = self.row_alignment = self.shard_unit = block

    def stored(self, shape: tuple[int, ...]) -> tuple[StoredTensor, StoredTensor]:
        return StoredTensor(shape, (FP8_DTYPE,)), StoredTensor(self._grid(shape), (*FLOAT_DTYPES, UE8M0_DTYPE))

    def nbytes(self, shape: tuple[int, ...], dtype: torch.dtype, repacked: bool) -> int:
        value_bytes = torch.float16.itemsize if repacked else FP8.itemsize
        return math.prod(self._grid(shape)) * (self.block**2 * value_bytes + torch.float32.itemsize)

    def read(self, values: ReadShard, scales: ReadShard, dtype: torch.dtype) -> Weight:
        return Weight(values(1, 1), scales(self.block, self.block).float())

    def random(
        self, shape: tuple[int, ...], std: float, dtype: torch.dtype, device: torch.device, generator: torch.Generator
    ) -> Weight:
        values = Unquantized().random(shape, RANDOM_STD, FP8, device, generator).values
        return Weight(values, torch.full(self._grid(shape), std / RANDOM_STD, device=device))

    def pad(self, weight: Weight, dim: int) -> Weight:
        if not (missing := -weight.values.shape[dim] % self.block):
            return weight
        padding = (0, 0, 0, missing) if dim == 0 else (0, missing)
        return Weight(torch.nn.functional.pad(weight.values.view(torch.uint8), padding).view(FP8), weight.scales)

    def dequantize(self, values: torch.Tensor, scales: torch.Tensor, dim: int, indices: torch.Tensor) -> torch.Tensor:
        """Convert a shard to float32. It has the whole matrix's `indices` along `dim`, and `scales` are unsharded."""
        other, block = 1 - dim, self.stored_block
        scales = scales.float().index_select(dim, indices // block).repeat_interleave(block, other)
        return values.float() * scales.narrow(other, 0, values.shape[other])

    def _grid(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(ceil_div(size, self.block) for size in shape)


class RequantizedFp8(BlockFp8):
    """Block fp8 whose checkpoint has smaller blocks than the GEMM kernels. Each shard is requantized as it is loaded.

    The old and the new scales are powers of two, so a value only changes its exponent. It is rounded only if that makes
    it subnormal, and then by less than 2 ** -17 of the largest value in its new block.
    """

    def __init__(self, stored_block: int) -> None:
        super().__init__(WEIGHT_BLOCK)
        self.stored_block = self.shard_unit = stored_block

    def stored(self, shape: tuple[int, ...]) -> tuple[StoredTensor, StoredTensor]:
        values, scales = BlockFp8(self.stored_block).stored(shape)
        return values, scales._replace(dtypes=(UE8M0_DTYPE,))

    def read(self, values: ReadShard, scales: ReadShard, dtype: torch.dtype) -> Weight:
        stored, small = values(1, 1), self.stored_block
        (rows, columns), (row_blocks, column_blocks) = stored.shape, self._grid(stored.shape)
        exact = stored.new_zeros(row_blocks * self.block, column_blocks * self.block, dtype=torch.float32)
        exact[:rows, :columns] = stored
        old_scales = scales(small, small).float()[:, None, :, None]
        small_blocks = exact.view(-1, small, exact.shape[1] // small, small)
        small_blocks[: len(old_scales), :, : old_scales.shape[2]] *= old_scales
        blocks = exact.view(row_blocks, self.block, column_blocks, self.block)
        largest = torch.linalg.vector_norm(blocks, math.inf, (1, 3), keepdim=True).clamp_min(MIN_BLOCK_MAX)
        new_scales = (largest / FP8_MAX).log2().ceil().exp2()
        blocks /= new_scales
        return Weight(exact[:rows, :columns].to(FP8), new_scales.view(row_blocks, column_blocks))


BLOCK_FP8 = BlockFp8(WEIGHT_BLOCK)  # the block size that the GEMM kernels support
