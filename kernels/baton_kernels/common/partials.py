"""Reading the partials of a split-K GEMM.

Each split stores its own float32 partial, and the kernel that consumes the result adds them up in a fixed order. The
GEMM's CTAs therefore need neither atomics nor a barrier, and the result is repeatable.
"""

import torch
import triton
import triton.language as tl

MAX_K_SPLITS = 16
LOADS_IN_FLIGHT = tl.constexpr(8)


def partials_args(partials: torch.Tensor) -> tuple[torch.Tensor, int, int, int]:
    """The kernel arguments for `partials` [splits, rows, width]: the tensor, the split count and two strides."""
    return partials, len(partials), partials.stride(0) if len(partials) > 1 else 0, partials.stride(1)


@triton.jit
def sum_partials(first: tl.tensor, mask: tl.tensor, splits: tl.tensor, split_stride: tl.tensor) -> tl.tensor:
    """The float32 sum of the partials at `first`. A tensor of any other dtype was not split, and is only loaded."""
    if splits is None or not first.dtype.element_ty.is_fp32():
        total = tl.load(first, mask, 0.0).to(tl.float32)
    else:
        total = tl.zeros(first.shape, tl.float32)
        for start in tl.range(0, splits, LOADS_IN_FLIGHT, num_stages=1):
            # Volatile loads keep their order. The first sum needs the last of them, so all are in flight together.
            # Otherwise ptxas saves registers by adding each pair before it loads the next.
            loaded: tl.tuple = ()
            for split in tl.static_range(LOADS_IN_FLIGHT - 1, -1, -1):
                exists = mask & (start + split < splits)
                loaded += (tl.load(first + (start + split) * split_stride, exists, 0.0, volatile=True),)
            for split in tl.static_range(LOADS_IN_FLIGHT - 1, -1, -1):
                total += loaded[split]
    return total
