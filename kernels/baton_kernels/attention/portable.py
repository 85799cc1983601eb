"""Sparse or dense attention over the paged KV cache in plain Triton, for every cache layout, dimension and GPU.

A CTA takes 16 heads of one token and runs an online softmax over tiles of KV rows. In a small batch the rows are split
among several CTAs, as in flash-decoding, and a second launch merges their outputs by their log-sum-exps.
"""

import math

import torch
import triton
import triton.language as tl

from baton_kernels.arithmetic import ceil_div, next_power_of_2
from baton_kernels.attention.support import num_kv_splits
from baton_kernels.batch import Batch
from baton_kernels.common.device import sm_count
from baton_kernels.kv_cache.layout import PAGE_SIZE, SCALE_GROUP, LayerCache
from baton_kernels.spec import AttentionSpec
from baton_kernels.workspace import BufferSpec, Workspace

HEAD_BLOCK = 16
MAX_SPLITS = 32
TILE_BYTES = 1 << 15  # the size of one dequantized KV tile
NO_SCORE = tl.constexpr(-1e30)  # finite, so that a difference of two is never NaN
PAGE, GROUP = tl.constexpr(PAGE_SIZE), tl.constexpr(SCALE_GROUP)


@triton.jit
def _values(
    starts: tl.tensor, valid: tl.tensor, count: tl.constexpr, width: tl.constexpr, stored: tl.constexpr
) -> tl.tensor:
    """Load `count` values at each of `starts` as [rows, width]. e4m3 is loaded as int8, as Ampere cannot cast it."""
    column = tl.arange(0, width)[None, :]
    values = tl.load(starts.to(tl.pointer_type(stored))[:, None] + column, valid[:, None] & (column < count), 0)
    if stored == tl.int8:
        values = ((values.to(tl.int16) << 7) & -0x4001).to(tl.int16).to(tl.float16, bitcast=True) * 256.0
    return values


@triton.jit(do_not_specialize=["source_stride"], do_not_specialize_on_alignment=["source", "positions", "sequences"])
def _attend(
    q: tl.tensor, rows: tl.tensor, source: tl.tensor, positions: tl.tensor, sequences: tl.tensor,
    out: tl.tensor, partials: tl.tensor, lse: tl.tensor,
    token_stride: int, head_stride: int, source_stride: int, score_scale: float, value_scale: float,
    heads: tl.constexpr, top_k: tl.constexpr, kind: tl.constexpr, row_bytes: tl.constexpr,
    latent_dim: tl.constexpr, rope_dim: tl.constexpr, latent_width: tl.constexpr, rope_width: tl.constexpr,
    block: tl.constexpr, tile: tl.constexpr,
) -> None:  # fmt: skip
    """`source` holds each token's slots, or each sequence's pages if `top_k` is 0."""
    dtype: tl.constexpr = q.dtype.element_ty
    token, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    head = tl.program_id(1) * block + tl.arange(0, block)
    q += token * token_stride + head.to(tl.int64) * head_stride
    q_latent = _values(q, head < heads, latent_dim, latent_width, dtype)
    q_rope = _values(q + latent_dim, head < heads, rope_dim, rope_width, dtype)
    if top_k:
        source += token * top_k
        end = top_k
    else:
        source += tl.load(sequences + token) * source_stride
        end = tl.load(positions + token) + 1

    running_max = tl.full([block], NO_SCORE, tl.float32)
    row_sum = tl.zeros([block], tl.float32)
    acc = tl.zeros([block, latent_width], tl.float32)
    for first in range(split * tile, end, splits * tile):
        at = first + tl.arange(0, tile)
        if top_k:
            slots = tl.load(source + at, at < end, -1)
        else:
            slots = tl.where(at < end, tl.load(source + first // PAGE) * PAGE + at % PAGE, -1)
        starts, valid = rows + slots.to(tl.int64) * row_bytes, slots >= 0
        if kind == "fp8":
            groups: tl.constexpr = (latent_dim + GROUP - 1) // GROUP
            group_width: tl.constexpr = (latent_width + GROUP - 1) // GROUP
            scales = _values(starts + latent_dim, valid, groups, group_width, tl.float32)
            latent = _values(starts, valid, latent_dim, latent_width, tl.int8)
            latent = latent.reshape(tile, group_width, latent_width // group_width) * scales[:, :, None]
            latent = latent.reshape(tile, latent_width).to(dtype)
            rope = _values(starts + latent_dim + 4 * groups, valid, rope_dim, rope_width, tl.bfloat16).to(dtype)
        else:
            stored: tl.constexpr = tl.int8 if kind == "fp8-plain" else dtype
            latent = _values(starts, valid, latent_dim, latent_width, stored).to(dtype)
            starts += latent_dim * (stored.primitive_bitwidth // 8)
            rope = _values(starts, valid, rope_dim, rope_width, stored).to(dtype)
        scores = tl.dot(q_latent, latent.T, tl.dot(q_rope, rope.T, input_precision="tf32x3"), "tf32x3")
        scores = tl.where(valid[None, :], scores * score_scale, float("-inf"))
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        rescale, running_max = tl.exp2(running_max - new_max), new_max
        probabilities = tl.exp2(scores - running_max[:, None])
        row_sum = row_sum * rescale + tl.sum(probabilities, 1)
        acc = tl.dot(probabilities.to(dtype), latent, acc * rescale[:, None], "tf32x3")

    acc *= (value_scale / tl.where(row_sum > 0, row_sum, 1.0))[:, None]
    column = tl.arange(0, latent_width)[None, :]
    result = (token * heads + head) * splits + split
    mask = (head < heads)[:, None] & (column < latent_dim)
    if splits == 1:
        tl.store(out + result[:, None] * latent_dim + column, acc, mask)
    else:
        tl.store(partials + result[:, None] * latent_dim + column, acc, mask)
        tl.store(lse + result, running_max + tl.log2(tl.where(row_sum > 0, row_sum, 1.0)), head < heads)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    out: tl.tensor, partials: tl.tensor, lse: tl.tensor, splits: int,
    latent_dim: tl.constexpr, latent_width: tl.constexpr, max_splits: tl.constexpr,
) -> None:  # fmt: skip
    split, column = tl.arange(0, max_splits), tl.arange(0, latent_width)
    result = tl.program_id(0) * splits + split
    weights = tl.load(lse + result, split < splits, float("-inf"))
    weights = tl.exp2(weights - tl.max(weights))
    values = _values(partials + result * latent_dim, split < splits, latent_dim, latent_width, tl.float32)
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + tl.program_id(0) * latent_dim + column, merged, column < latent_dim)


def _width(count: int) -> int:
    return max(16, next_power_of_2(count))


class PortableAttention:
    """Serves decode and prefill."""

    name = "baton-portable"
    max_splits = MAX_SPLITS

    def __init__(self, spec: AttentionSpec, workspace: Workspace) -> None:
        self.scale, self.workspace = spec.scale, workspace
        self.max_ctas = 2 * sm_count(spec.device)
        rows, dim = self.max_ctas * HEAD_BLOCK, spec.layout.latent_dim
        self.scratch: list[BufferSpec] = [((rows, dim), torch.float32), ((rows,), torch.float32)]
        workspace.reserve(self.name, *self.scratch)

    def __call__(self, q: torch.Tensor, cache: LayerCache, batch: Batch, slots: torch.Tensor | None) -> torch.Tensor:
        tokens, heads, _ = q.shape
        layout = cache.layout
        out = q.new_empty((tokens, heads, layout.latent_dim))
        if not tokens:
            return out
        source, top_k = (cache.latent_table, 0) if slots is None else (slots.contiguous(), slots.shape[1])
        width = _width(layout.latent_dim)
        tile = max(16, min(PAGE_SIZE, TILE_BYTES // (width * q.itemsize)))
        head_blocks = ceil_div(heads, HEAD_BLOCK)
        max_splits = min(self.max_splits, ceil_div(top_k or batch.max_context, PAGE_SIZE))
        splits = num_kv_splits(tokens * head_blocks, self.max_ctas, max_splits)
        partials, lse = self.workspace.take(self.name, *self.scratch)
        value_scale = layout.value_scale
        _attend[tokens, head_blocks, splits](
            q, cache.latents, source, batch.positions, batch.sequences, out, partials, lse,
            q.stride(0), q.stride(1), source.stride(0), self.scale * value_scale * math.log2(math.e), value_scale,
            heads, top_k, layout.kind, layout.latent_row_bytes,
            layout.latent_dim, layout.rope_dim, width, _width(layout.rope_dim), HEAD_BLOCK, tile, num_stages=2,
        )  # fmt: skip
        if splits > 1:
            _merge[(tokens * heads,)](out, partials, lse, splits, layout.latent_dim, width, MAX_SPLITS)
        return out
