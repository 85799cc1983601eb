"""An unquantized GEMM for large M whose results have the same bits as those of `split_k.py`.

A CTA computes a 128 x 128 tile over all of K, with the split-K kernel's mainloop. It takes the splits one after another
and adds their accumulators in order, as the reader of split-K partials does. cuBLAS is faster, but it picks the order
of its sums by M.
"""

import torch
import triton
import triton.language as tl

from baton_kernels.arithmetic import ceil_div
from baton_kernels.common import pdl
from baton_kernels.gemm.interface import Weight
from baton_kernels.gemm.sm90.scheduler import locate_tile
from baton_kernels.gemm.split_k import mainloop, plan_splits

BLOCK, STAGES, WARPS = tl.constexpr(128), tl.constexpr(4), 8


@triton.jit(do_not_specialize=["m"])
def _serial_k_gemm(
    x: tl.tensor, w: tl.tensor, out: tl.tensor, m: tl.tensor, n: tl.tensor, k: tl.tensor, k_per_split: tl.tensor
) -> None:
    _, first_row, _, n_tile = locate_tile(tl.program_id(0), None, m, tl.cdiv(n, BLOCK), BLOCK)
    row, first = first_row + tl.arange(0, BLOCK), n_tile * BLOCK
    w += first.to(tl.int64) * k
    pdl.wait_and_launch_dependents()
    total = tl.zeros([BLOCK, BLOCK], tl.float32)
    for start in range(0, k, k_per_split):
        end = min(start + k_per_split, k)
        total += mainloop(x, None, 0, row, row < m, w, None, n - first, k, start, end, BLOCK, STAGES)
    column = first + tl.arange(0, BLOCK)[:, None]
    tl.store(out + row.to(tl.int64)[None, :] * n + column, total, (row < m) & (column < n))


def gemm(x: torch.Tensor, weight: Weight, dtype: torch.dtype, splits: int) -> torch.Tensor:
    """[M, N]: the sum of the partials that `SplitKGemm` gives for the same `splits`."""
    m, (n, k) = len(x), weight.values.shape
    out = x.new_empty(m, n, dtype=dtype)
    _serial_k_gemm[(ceil_div(m, BLOCK.value) * ceil_div(n, BLOCK.value),)](
        x, weight.values, out, m, n, k, plan_splits(weight, splits).k_per_split,
        num_warps=WARPS, launch_pdl=pdl.is_supported(x.device),
    )  # fmt: skip
    return out
