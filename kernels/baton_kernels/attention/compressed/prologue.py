"""The fused kernels between a layer's GEMMs and its attention.

`write_kv` normalizes the query latent and writes the window and the compressors' state. `prepare_queries` pools
finished groups into entries and applies RoPE to the queries. Each operation is too small for a launch of its own, so
the grid is (token, role), and the role selects the operation. V4.1 computes its indexer keys from its entries with a
GEMM, so it stores both with `write_entries`, a launch of its own.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from baton_kernels.attention.compressed.paged_triton import (
    PagedArg,
    apply_tail_rope,
    columns_of,
    store_row,
    table_entry,
    values_at,
)
from baton_kernels.common import pdl
from baton_kernels.common.partials import sum_partials
from baton_kernels.kv_cache.kernels import as_type, quantize
from baton_kernels.norm.gpu import rms_norm_row

STATE_COLUMNS = tl.constexpr(512)  # per CTA
COMPRESS_ROWS = tl.constexpr(8)  # tokens loaded per iteration; a page of state has at least as many


class PartialsArg(NamedTuple):
    """Split-K partials as one kernel argument. The split count is passed separately, so that it is not specialized."""

    first: torch.Tensor
    split_stride: int
    stride: int


class StateWriteArg(NamedTuple):
    """What `write_kv` needs to write one compressor's state."""

    partials: PartialsArg
    bias: torch.Tensor
    state: PagedArg
    RATIO: tl.constexpr


class CompressArg(NamedTuple):
    """What `prepare_queries` needs to make one compressor's entries."""

    state: PagedArg
    entries: PagedArg
    weight: torch.Tensor
    eps: float
    RATIO: tl.constexpr
    GROUPS: tl.constexpr  # the token groups that one entry pools: 2 if they overlap, else 1


@triton.jit
def _load(partials: PartialsArg, splits: tl.tensor, column: tl.tensor, inside: tl.tensor) -> tl.tensor:
    token = tl.program_id(0).to(tl.int64)
    return sum_partials(partials.first + token * partials.stride + column, inside, splits, partials.split_stride)


@triton.jit
def _rms_norm(x: tl.tensor, eps: float, DIM: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None]


@triton.jit
def _store_state(
    inputs: StateWriteArg, splits: tl.tensor, block: tl.tensor, position: tl.tensor, sequence: tl.tensor
) -> None:
    WIDTH: tl.constexpr = inputs.state.DIM // 2
    column = block * STATE_COLUMNS + tl.arange(0, STATE_COLUMNS)
    page = tl.load(table_entry(inputs.state, sequence, position))
    out = as_type(values_at(inputs.state, page, position), tl.float32) + column
    is_gate = (column >= WIDTH) & (column < 2 * WIDTH)
    bias = tl.load(inputs.bias + position % inputs.RATIO * WIDTH + (column - WIDTH), is_gate, 0.0)
    pdl.wait_and_launch_dependents()
    tl.store(out, _load(inputs.partials, splits, column, column < 2 * WIDTH) + bias, column < 2 * WIDTH)


@triton.jit(do_not_specialize=["splits", "input_splits", "positions", "sequences"])
def write_kv(
    q: PartialsArg, row: PartialsArg, splits: tl.tensor, q_weight: tl.tensor, q_eps: float, out: tl.tensor,
    values: tl.tensor, scales: tl.tensor, scale_stride: int, weight: tl.tensor, eps: float, cos_sin: tl.tensor,
    window: PagedArg, compressors: tl.tuple, input_splits: tl.tensor, positions: tl.tensor, sequences: tl.tensor,
    Q_DIM: tl.constexpr, ROPE: tl.constexpr,
) -> None:  # fmt: skip
    pdl.launch_dependents_early()
    token, role = tl.program_id(0), tl.program_id(1)
    if role == 0:
        first = q.first + token.to(tl.int64) * q.stride
        rms_norm_row(first, splits, q.split_stride, None, q_weight, q_eps, out, values, scales, scale_stride, Q_DIM)
        return
    position, sequence = tl.load(positions + token), tl.load(sequences + token)
    if position < 0:
        return
    if role == 1:
        column, page = columns_of(window), tl.load(table_entry(window, sequence, position))
        norm_weight = tl.load(weight + column, column < window.DIM, 0.0)
        pdl.prefetch_vector(cos_sin + position * ROPE, ROPE)
        pdl.wait_and_launch_dependents()
        x = _rms_norm(_load(row, splits, column, column < window.DIM), eps, window.DIM) * norm_weight
        store_row(window, page, position, apply_tail_rope(x, cos_sin, position, window.DIM, ROPE))
    block = role - 2
    for index in tl.static_range(len(compressors)):
        blocks = tl.cdiv(compressors[index].state.DIM, STATE_COLUMNS)
        if block >= 0 and block < blocks:
            _store_state(compressors[index], input_splits, block, position, sequence)
        block -= blocks


@triton.jit
def _load_pages(state: PagedArg, sequence: tl.tensor, first: tl.tensor) -> tl.tuple:
    """The pages of the first and the last of COMPRESS_ROWS rows. With a lookup per row, ptxas serializes them."""
    first_page = tl.load(table_entry(state, sequence, tl.maximum(first, 0)))
    return first_page, tl.load(table_entry(state, sequence, first + COMPRESS_ROWS - 1))


@triton.jit
def _compress(
    compressor: CompressArg, position: tl.tensor, sequence: tl.tensor, cos_sin: tl.tensor, ROPE: tl.constexpr
) -> None:
    """Pool a group with an online softmax for each channel."""
    DIM: tl.constexpr = compressor.entries.DIM
    POOLED: tl.constexpr = compressor.GROUPS * compressor.RATIO
    RUN: tl.constexpr = min(compressor.RATIO, COMPRESS_ROWS)  # rows that are adjacent in memory
    tl.static_assert(compressor.state.PAGE_ROWS % COMPRESS_ROWS == 0 and POOLED % COMPRESS_ROWS == 0)
    column, entry = columns_of(compressor.entries), position // compressor.RATIO
    first = position + 1 - POOLED  # It is negative for the first entry, if groups overlap.
    norm_weight = tl.load(compressor.weight + column, column < DIM, 0.0)
    entry_page = tl.load(table_entry(compressor.entries, sequence, entry))
    first_page, last_page = _load_pages(compressor.state, sequence, first)
    runs = tl.maximum(first + RUN * tl.arange(0, POOLED // RUN), 0)
    starts = values_at(compressor.state, tl.load(table_entry(compressor.state, sequence, runs)), runs)
    pdl.prefetch_rows_at(starts, RUN * compressor.state.VALUE_BYTES)
    pdl.prefetch_vector(cos_sin + entry * compressor.RATIO * ROPE, ROPE)
    running_max = tl.full(column.shape, -1e30, tl.float32)
    acc, total = tl.zeros_like(running_max), tl.zeros_like(running_max)
    pdl.wait_and_launch_dependents()
    for start in range(0, POOLED, COMPRESS_ROWS):
        offset = tl.arange(0, COMPRESS_ROWS)[:, None]
        row = first + start + offset
        source = values_at(compressor.state, tl.where(offset < RUN, first_page, last_page), tl.maximum(row, 0))
        source = as_type(source, tl.float32) + (start + offset) // compressor.RATIO * DIM + column
        if start + COMPRESS_ROWS < POOLED:
            first_page, last_page = _load_pages(compressor.state, sequence, first + start + COMPRESS_ROWS)
        inside = (row >= 0) & (column < DIM)
        values, gates = tl.load(source, inside, 0.0), tl.load(source + compressor.GROUPS * DIM, inside, -1e30)
        new_max = tl.maximum(running_max, tl.max(gates, 0)[None, :])
        rescale, weights, running_max = tl.exp(running_max - new_max), tl.exp(gates - new_max), new_max
        acc, total = acc * rescale + tl.sum(weights * values, 0)[None, :], total * rescale + tl.sum(weights, 0)[None, :]
    x = acc / total
    x = apply_tail_rope(_rms_norm(x, compressor.eps, DIM) * norm_weight, cos_sin, entry * compressor.RATIO, DIM, ROPE)
    store_row(compressor.entries, entry_page, entry, x)


@triton.jit(do_not_specialize=["splits", "positions", "sequences"])
def write_entries(
    partials: PartialsArg, splits: int, state: PagedArg, entries: PagedArg, weight: tl.tensor, eps: float,
    cos_sin: tl.tensor, out: tl.tensor, positions: tl.tensor, sequences: tl.tensor, RATIO: tl.constexpr,
    ROPE: tl.constexpr,
) -> None:  # fmt: skip
    """Either `partials` or `state` is None."""
    DIM: tl.constexpr = entries.DIM
    token, column = tl.program_id(0).to(tl.int64), columns_of(entries)
    position, sequence = tl.load(positions + token), tl.load(sequences + token)
    x = tl.zeros(column.shape, tl.float32)
    if position >= 0 and position % RATIO == RATIO - 1:
        if state is None:
            x = _load(partials, splits, column, column < DIM)
        else:
            row = position + 1 - RATIO + tl.arange(0, RATIO)[:, None]
            source = as_type(values_at(state, tl.load(table_entry(state, sequence, row)), row), tl.float32) + column
            values, gates = tl.load(source, column < DIM, 0.0), tl.load(source + DIM, column < DIM, 0.0)
            weights = tl.exp(gates - tl.max(gates, 0)[None, :])
            x = (tl.sum(weights * values, 0) / tl.sum(weights, 0))[None, :]
        x = _rms_norm(x, eps, DIM) * tl.load(weight + column, column < DIM, 0.0)
        entry = position // RATIO
        rotated = apply_tail_rope(x, cos_sin, entry * RATIO, DIM, ROPE)
        store_row(entries, tl.load(table_entry(entries, sequence, entry)), entry, rotated)
    tl.store(out + token * DIM + column, x, column < DIM)


@triton.jit
def _load_heads(
    q: tl.tensor, stride: int, block: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr, CTA_VALUES: tl.constexpr
) -> tl.tuple:
    """A block of this token's heads in float32, their indices, their offsets in the output, and the mask."""
    WIDTH: tl.constexpr = triton.next_power_of_2(DIM)
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)[None, :]
    head = block * (CTA_VALUES // WIDTH) + tl.arange(0, CTA_VALUES // WIDTH)
    at, inside = head[:, None] * DIM + column, (head[:, None] < HEADS) & (column < DIM)
    return tl.load(q + token * stride + at, inside, 0.0).to(tl.float32), head, token * (HEADS * DIM) + at, inside


@triton.jit(do_not_specialize=["splits", "positions", "sequences"])
def prepare_queries(
    q: tl.tensor, stride: int, eps: tl.tensor, out: tl.tensor, index_q: tl.tensor, index_stride: int,
    weights: PartialsArg, splits: int, index_out: tl.tensor, scaled_weights: tl.tensor, compressors: tl.tuple,
    cos_sin: tl.tensor, positions: tl.tensor, sequences: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr,
    BLOCKS: tl.constexpr, INDEX_HEADS: tl.constexpr, INDEX_DIM: tl.constexpr, ROPE: tl.constexpr,
    CTA_VALUES: tl.constexpr,
) -> None:  # fmt: skip
    token, role = tl.program_id(0), tl.program_id(1)
    position = tl.load(positions + token)
    for index in tl.static_range(len(compressors)):
        if role == index and position >= 0 and position % compressors[index].RATIO == compressors[index].RATIO - 1:
            _compress(compressors[index], position, tl.load(sequences + token), cos_sin, ROPE)
    block = role - len(compressors)
    if block < 0:
        pdl.wait_and_launch_dependents()  # otherwise a launch of the compressors alone might have no CTA that waits
        return
    pdl.prefetch_vector(cos_sin + tl.maximum(position, 0) * ROPE, ROPE)
    pdl.wait_and_launch_dependents()
    if BLOCKS > 0 and block < BLOCKS:
        x, _, at, inside = _load_heads(q, stride, block, HEADS, DIM, CTA_VALUES)
        if eps is not None:
            x = _rms_norm(x, eps, DIM)
        tl.store(out + at, apply_tail_rope(x, cos_sin, position, DIM, ROPE), inside)
    elif index_q is not None:
        y, head, index_at, index_inside = _load_heads(
            index_q, index_stride, block - BLOCKS, INDEX_HEADS, INDEX_DIM, CTA_VALUES
        )
        weight = _load(weights, splits, head, head < INDEX_HEADS)
        y = apply_tail_rope(y, cos_sin, position, INDEX_DIM, ROPE)
        if index_out.dtype.element_ty.is_fp8():
            y, scale = quantize(y)
            weight *= scale
        tl.store(scaled_weights + token * INDEX_HEADS + head, weight, head < INDEX_HEADS)
        tl.store(index_out + index_at, y.to(index_out.dtype.element_ty), index_inside)
