"""TMA descriptors of matrices. They are cached, because building them is much of a launch's time on the host."""

from functools import lru_cache
from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

MAX_SWIZZLE_BYTES = 128
MAX_CACHED = 4096  # a model's weights, and the few addresses at which the allocator puts its activations


class _Address(NamedTuple):
    """What Triton reads of a descriptor's tensor. The tensor itself would keep its memory from being freed."""

    pointer: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.pointer


def tma_descriptor(matrix: torch.Tensor, block_rows: int, block_columns: int) -> TensorDescriptor:
    """For copying blocks of `matrix` to or from swizzled shared memory. Rows past its end are read as zeros.

    The descriptor does not keep `matrix` alive, so a temporary must outlive the launch.
    """
    return _descriptor(matrix.data_ptr(), matrix.dtype, matrix.shape, matrix.stride(), block_rows, block_columns)


@lru_cache(MAX_CACHED)
def _descriptor(
    pointer: int, dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...], block_rows: int, block_columns: int
) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout(min(block_columns * dtype.itemsize, MAX_SWIZZLE_BYTES), 8 * dtype.itemsize)
    return TensorDescriptor(_Address(pointer, dtype), shape, strides, [block_rows, block_columns], layout)


@gluon.jit
def allocate_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers
