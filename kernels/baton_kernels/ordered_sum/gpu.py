"""The ordered sum on a GPU. It is elementwise, so a CTA takes any BLOCK consecutive values."""

import torch
import triton
import triton.language as tl

from baton_kernels.arithmetic import ceil_div

BLOCK = tl.constexpr(1024)


@triton.jit
def _ordered_sum(terms: tl.tensor, out: tl.tensor, size: tl.tensor, TERMS: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for _ in tl.static_range(TERMS):
        total += tl.load(terms + at, at < size, 0.0).to(tl.float32)
        terms += size
    tl.store(out + at, total, at < size)


def ordered_sum(terms: torch.Tensor) -> torch.Tensor:
    out = terms.new_empty(terms.shape[1:])
    _ordered_sum[(ceil_div(out.numel(), BLOCK.value),)](terms, out, out.numel(), len(terms))
    return out
