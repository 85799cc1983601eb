"""Programmatic dependent launch (PDL), and the L2 prefetches that it makes possible.

With PDL a kernel starts while its predecessor still runs. A kernel that is launched with `launch_pdl=True` must call
`wait_and_launch_dependents` or `wait` before it writes anything, and before it reads what its predecessor wrote. Until
then it may read weights, and the step's positions and block tables. It may also read the outputs of the kernels before
the predecessor, which has waited for them, unless the predecessor called `launch_dependents_early`.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from baton_kernels.common.device import HOPPER

MIN_CAPABILITY = tl.constexpr(HOPPER)
SECTOR_BYTES = tl.constexpr(32)


@cache
def is_supported(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device)[0] >= HOPPER


@triton.jit
def wait_and_launch_dependents() -> None:
    """Wait for the previous kernel to finish, and let the next one start."""
    if cuda_capability_geq(MIN_CAPABILITY):
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def launch_dependents_early() -> None:
    """Let the next kernel start before this one's wait. That gives the GEMM after a short kernel time to load weights.

    This kernel must still wait. Take the latest earlier kernel that did not call this function. Before its own
    wait, the next kernel may read only the outputs of the kernels before that one.
    """
    if cuda_capability_geq(MIN_CAPABILITY):
        gdc_launch_dependents()


@triton.jit
def wait() -> None:
    """Wait for the previous kernel to finish, but let the next one start only when this one ends.

    The kernel that precedes attention calls this. CTAs that start early are placed wherever there is room. Attention
    has about one long CTA per SM, and loses more when two share an SM than it gains from an early start.
    Masked attention calls it too, because it fills the SMs' shared memory.
    """
    if cuda_capability_geq(MIN_CAPABILITY):
        gdc_wait()


@triton.jit
def load_before_wait(pointers: tl.tensor) -> tl.tensor:
    """Load an earlier kernel's output before the PDL wait. The load bypasses L1, which may hold stale data."""
    return tl.load(pointers, cache_modifier=".cg")


@triton.jit
def prefetch(pointers: tl.tensor, mask: tl.tensor) -> None:
    """Prefetch into L2."""
    CODE: tl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; }"
    tl.inline_asm_elementwise(CODE, "=r,l,r", [pointers, mask.to(tl.int32)], tl.int32, is_pure=False, pack=1)


@triton.jit
def prefetch_vector(start: tl.tensor, LENGTH: tl.constexpr) -> None:
    if start is not None and LENGTH > 0:
        EACH: tl.constexpr = 8 * SECTOR_BYTES // start.dtype.element_ty.primitive_bitwidth
        at = EACH * tl.arange(0, triton.next_power_of_2(LENGTH // EACH + 1))
        prefetch(start + at, at < LENGTH)


@triton.jit
def prefetch_bulk(starts: tl.tensor, sizes: tl.tensor) -> None:
    """Prefetch `sizes` bytes from each of `starts` into L2 with TMA. Thread i issues the i-th request."""
    CODE: tl.constexpr = """{
        .reg .pred p; .reg .b64 start; .reg .b32 size, thread;
        and.b64 start, $1, -16; and.b32 size, $2, -16; mov.u32 thread, %tid.x;
        setp.gt.s32 p, size, 0; setp.lt.and.u32 p, thread, $3, p;
        @p cp.async.bulk.prefetch.L2.global [start], size;
    }"""
    tl.inline_asm_elementwise(CODE, "=r,l,r,r", [starts, sizes, starts.shape[0]], tl.int32, is_pure=False, pack=1)


@triton.jit
def prefetch_range(start: tl.tensor, size: tl.tensor) -> None:
    """Prefetch `size` bytes, which may be none, into L2 with TMA. Both arguments are scalars and multiples of 16."""
    CODE: tl.constexpr = """{
        .reg .pred p; .reg .b32 thread;
        mov.u32 thread, %tid.x; setp.gt.s32 p, $2, 0; setp.eq.and.u32 p, thread, 0, p;
        @p cp.async.bulk.prefetch.L2.global [$1], $2;
    }"""
    if cuda_capability_geq(MIN_CAPABILITY):
        tl.inline_asm_elementwise(CODE, "=r,l,r", [start, size], tl.int32, is_pure=False, pack=1)


@triton.jit
def prefetch_rows_at(starts: tl.tensor, SIZE: tl.constexpr) -> None:
    """Prefetch SIZE bytes from each of at most 128 `starts` into L2."""
    if cuda_capability_geq(MIN_CAPABILITY):
        prefetch_bulk(starts, tl.full(starts.shape, SIZE, tl.int32))


@triton.jit
def prefetch_rows(first: tl.tensor, stride: tl.tensor, rows: tl.tensor, length: tl.tensor) -> None:
    """Prefetch the first `length` values of at most 128 rows into L2."""
    if cuda_capability_geq(MIN_CAPABILITY):
        row = tl.arange(0, 128)
        sizes = tl.where(row < rows, length * (first.dtype.element_ty.primitive_bitwidth // 8), 0)
        prefetch_bulk(first + row * stride, sizes)
