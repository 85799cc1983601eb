"""Triton device functions that locate and write paged rows, and apply V4's RoPE."""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from baton_kernels.attention.compressed import layout
from baton_kernels.attention.compressed.layout import PagedRows, RowFormat
from baton_kernels.kv_cache.gpu import FLOAT_TYPES
from baton_kernels.kv_cache.kernels import as_type, quantize

SCALE_GROUP = tl.constexpr(layout.SCALE_GROUP)


class PagedArg(NamedTuple):
    """`PagedRows` as one argument of a kernel."""

    pages: torch.Tensor
    table: torch.Tensor
    width: int
    PAGE_BYTES: tl.constexpr
    PAGE_ROWS: tl.constexpr
    IS_PLAIN: tl.constexpr
    IS_KEY: tl.constexpr
    DIM: tl.constexpr
    PLAIN: tl.constexpr  # the dtype of an unquantized row
    ROPE: tl.constexpr  # the number of bfloat16 RoPE values in an fp8 row
    VALUE_BYTES: tl.constexpr
    SCALE_BYTES: tl.constexpr

    @classmethod
    def of(cls, rows: PagedRows) -> "PagedArg":
        constants = _constants(rows.format, rows.pages.stride(0), rows.page_rows)
        return cls(rows.pages, rows.table, rows.table.shape[1], *constants)


@cache
def _constants(row_format: RowFormat, page_bytes: int, page_rows: int) -> tuple[tl.constexpr, ...]:
    """Cached, because a launch finds its compiled kernel sooner if its constants are the same objects as before."""
    kinds = row_format.kind == "plain", row_format.kind == "fp8-key"
    values = row_format.dim, FLOAT_TYPES[row_format.dtype], row_format.rope_dim * (row_format.kind == "fp8")
    sizes = row_format.value_bytes, row_format.scale_bytes
    return tuple(map(tl.constexpr, (page_bytes, page_rows, *kinds, *values, *sizes)))


@triton.jit
def table_entry(paged: PagedArg, sequence: tl.tensor, row: tl.tensor) -> tl.tensor:
    """The address of the block table entry for a sequence's `row`."""
    return paged.table + sequence * paged.width + row // paged.PAGE_ROWS % paged.width


@triton.jit
def values_at(paged: PagedArg, page: tl.tensor, row: tl.tensor) -> tl.tensor:
    return paged.pages + page.to(tl.int64) * paged.PAGE_BYTES + row % paged.PAGE_ROWS * paged.VALUE_BYTES


@triton.jit
def apply_tail_rope(
    x: tl.tensor, cos_sin: tl.tensor, position: tl.tensor, DIM: tl.constexpr, ROPE: tl.constexpr, direction: int = 1
) -> tl.tensor:
    """Apply RoPE to the last ROPE of the DIM values in `x` [rows, DIM or more]. A `direction` of -1 inverts it."""
    even, odd = x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
    angle = tl.arange(0, x.shape[1] // 2)[None, :] - (DIM - ROPE) // 2
    inside, angles = (angle >= 0) & (angle < ROPE // 2), cos_sin + tl.maximum(position, 0) * ROPE + angle
    cos, sin = tl.load(angles, inside, 1.0), tl.load(angles + ROPE // 2, inside, 0.0) * direction
    return tl.join(even * cos - odd * sin, even * sin + odd * cos).reshape(x.shape)


@triton.jit
def columns_of(paged: PagedArg) -> tl.tensor:
    """The column indices of a row, as [1, DIM padded to a power of two]."""
    return tl.arange(0, max(SCALE_GROUP, triton.next_power_of_2(paged.DIM)))[None, :]


@triton.jit
def store_row(paged: PagedArg, page: tl.tensor, row: tl.tensor, x: tl.tensor) -> None:
    """Encode and store one row. `x` is float32 in the shape of `columns_of`, with zeros past the row's end."""
    column, out = columns_of(paged), values_at(paged, page, row)
    rows_left = paged.PAGE_ROWS - row % paged.PAGE_ROWS
    scales = out + rows_left * paged.VALUE_BYTES + row % paged.PAGE_ROWS * paged.SCALE_BYTES
    if paged.IS_PLAIN:
        tl.store(as_type(out, paged.PLAIN) + column, x.to(paged.PLAIN), column < paged.DIM)
    elif paged.IS_KEY:
        values, scale = quantize(x)
        tl.store(as_type(out, tl.float8e4nv) + column, values, column < paged.DIM)
        tl.store(as_type(scales, tl.float32) + tl.arange(0, 1), scale)
    else:
        NOPE: tl.constexpr = paged.DIM - paged.ROPE
        values, scale = quantize(tl.where(column < NOPE, x, 0.0).reshape(x.shape[1] // SCALE_GROUP, SCALE_GROUP))
        tl.store(as_type(out, tl.float8e4nv) + column, values.reshape(x.shape), column < NOPE)
        is_rope = (column >= NOPE) & (column < paged.DIM)
        tl.store(as_type(out - NOPE, tl.bfloat16) + column, x.to(tl.bfloat16), is_rope)
        group = tl.arange(0, scale.shape[0])
        exponent = tl.where(group * SCALE_GROUP < NOPE, scale.to(tl.int32, bitcast=True) >> 23, 0)
        tl.store(scales + group, exponent.to(tl.uint8), group < paged.SCALE_BYTES)
