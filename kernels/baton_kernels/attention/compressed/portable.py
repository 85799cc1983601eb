"""Attention over a window and compressed entries, for any GPU, and the kernel that merges KV splits.

A CTA takes up to 16 heads of one token and every `splits`-th tile of its KV rows. The KV rows take the rows of the MMA
and the heads its columns, so a small head count needs little padding. A row is read in chunks of one scale group, and
fp8 is converted to float16, whose range a normalized row never exceeds.
"""

import triton
import triton.language as tl

from baton_kernels.attention.compressed.paged_triton import SCALE_GROUP, PagedArg, apply_tail_rope, table_entry
from baton_kernels.common import pdl
from baton_kernels.gemm.activations import GROUP, store_groups
from baton_kernels.kv_cache.kernels import as_type

NO_SCORE = tl.constexpr(-1e30)  # finite, so that a difference of two is never NaN
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def token_info(
    token: tl.tensor, positions: tl.tensor, sequences: tl.tensor, entries: PagedArg, selected: tl.tensor,
    WINDOW: tl.constexpr, RATIO: tl.constexpr, TOP_K: tl.constexpr, TILE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Returns (token, position, sequence, number of entries to attend to), and the token's number of KV tiles."""
    position, sequence = tl.load(positions + token), tl.load(sequences + token)
    count = position * 0 if entries is None else (position + 1) // RATIO
    if selected is not None:
        count = tl.minimum(count, TOP_K)
    tiles = tl.where(position < 0, 0, (WINDOW + TILE - 1) // TILE + (count + TILE - 1) // TILE)
    return (token, position, sequence, count), tiles


@triton.jit
def load_row_indices(
    tile: tl.tensor, tile_row: tl.tensor, query: tl.tuple, window: PagedArg, entries: PagedArg, selected: tl.tensor,
    WINDOW: tl.constexpr, TOP_K: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Load a tile's block table entries or selected slots, for `row_pointers`. The window's tiles come first."""
    TILE: tl.constexpr = tile_row.shape[0]
    WINDOW_TILES: tl.constexpr = (WINDOW + TILE - 1) // TILE
    token, position, sequence, count = query
    in_window, row = tile < WINDOW_TILES, position - (tile * TILE + tile_row)
    source, exists = table_entry(window, sequence, row), (row >= 0) & (position - row < WINDOW)
    if entries is not None:
        entry = (tile - WINDOW_TILES) * TILE + tile_row
        entry_source = table_entry(entries, sequence, entry) if selected is None else selected + token * TOP_K + entry
        source, row = tl.where(in_window, source, entry_source), tl.where(in_window, row, entry)
        exists = tl.where(in_window, exists, entry < count)
    return tl.load(source, exists, 0), row, exists, in_window


@triton.jit
def row_pointers(indices: tl.tuple, window: PagedArg, entries: PagedArg, selected: tl.tensor) -> tl.tuple:
    """The addresses of the rows' values and scales, and which rows exist."""
    page, row, exists, in_window = indices
    pool, page_bytes, page_rows, offset = window.pages, window.PAGE_BYTES, window.PAGE_ROWS, row % window.PAGE_ROWS
    if entries is not None:
        if selected is not None:
            row, page = page, tl.where(in_window, page, page // entries.PAGE_ROWS)
        offset = tl.where(in_window, offset, row % entries.PAGE_ROWS)
        pool = tl.where(in_window, pool, entries.pages)
        page_bytes = tl.where(in_window, window.PAGE_BYTES, entries.PAGE_BYTES)
        page_rows = tl.where(in_window, window.PAGE_ROWS, entries.PAGE_ROWS)
    start = page.to(tl.int64) * page_bytes
    scales = start + (page_rows * window.VALUE_BYTES + offset * window.SCALE_BYTES)
    return pool + (start + offset * window.VALUE_BYTES), pool + scales, exists


@triton.jit
def _chunk_columns(paged: PagedArg, CHUNK: tl.constexpr) -> tl.tuple:
    """A chunk's columns and their mask. The RoPE values of an fp8 row start a chunk of their own."""
    NOPE: tl.constexpr = paged.DIM - paged.ROPE
    column = CHUNK * SCALE_GROUP + tl.arange(0, SCALE_GROUP)
    if CHUNK * SCALE_GROUP < NOPE:
        inside = column < NOPE
    else:
        column -= (SCALE_GROUP - NOPE % SCALE_GROUP) % SCALE_GROUP
        inside = column < paged.DIM
    return column, inside


@triton.jit
def _load_rows(
    paged: PagedArg, values: tl.tensor, scales: tl.tensor, exists: tl.tensor, CHUNKS: tl.constexpr
) -> tl.tuple:
    """Load and dequantize a tile of KV rows, as one [rows, SCALE_GROUP] tensor per chunk."""
    NOPE: tl.constexpr = paged.DIM - paged.ROPE
    if not paged.IS_PLAIN:
        exponents = tl.load(as_type(scales, tl.int64), exists, 0)
    chunks: tl.tuple = ()
    for chunk in tl.static_range(CHUNKS):
        column, inside = _chunk_columns(paged, chunk)
        mask = exists[:, None] & inside[None, :]
        if paged.IS_PLAIN:
            rows = tl.load(as_type(values, paged.PLAIN)[:, None] + column[None, :], mask, 0.0)
        elif chunk * SCALE_GROUP < NOPE:
            exponent = (exponents >> 8 * chunk).to(tl.int32) & 0xFF
            scale = (tl.maximum(exponent - (127 - 15), 0) << 10).to(tl.int16).to(tl.float16, bitcast=True)
            rows = tl.load(as_type(values, tl.float8e4nv)[:, None] + column[None, :], mask, 0.0)
            rows = rows.to(tl.float16) * scale[:, None]
        else:
            rows = tl.load(as_type(values - NOPE, tl.bfloat16)[:, None] + column[None, :], mask, 0.0)
            rows = rows.to(tl.float32).to(tl.float16)
        chunks += (rows,)
    return chunks


@triton.jit(do_not_specialize=["positions", "sequences"])
def attend(
    q: tl.tensor, window: PagedArg, entries: PagedArg, selected: tl.tensor, positions: tl.tensor, sequences: tl.tensor,
    partials: tl.tensor, lse: tl.tensor, HEADS: tl.constexpr, WINDOW: tl.constexpr, RATIO: tl.constexpr,
    TOP_K: tl.constexpr, CHUNKS: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Write one split's normalized output for BLOCK heads of one token, and its log-sum-exp in base 2."""
    OPERAND: tl.constexpr = window.PLAIN if window.IS_PLAIN else tl.float16
    token, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    head = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    query, tiles = token_info(token, positions, sequences, entries, selected, WINDOW, RATIO, TOP_K, TILE)
    pdl.wait_and_launch_dependents()

    queries: tl.tuple = ()
    for chunk in tl.static_range(CHUNKS):
        column, inside = _chunk_columns(window, chunk)
        at = (token * HEADS + head[None, :]) * window.DIM + column[:, None]
        queries += (tl.load(q + at, inside[:, None] & (head[None, :] < HEADS), 0.0).to(tl.float32).to(OPERAND),)
    running_max, row_sum = tl.full([BLOCK], NO_SCORE, tl.float32), tl.zeros([TILE, BLOCK], tl.float32)
    acc = (tl.zeros([SCALE_GROUP, BLOCK], tl.float32),) * CHUNKS
    for tile in range(split, tiles, splits):
        indices = load_row_indices(tile, tl.arange(0, TILE), query, window, entries, selected, WINDOW, TOP_K)
        values, scales, exists = row_pointers(indices, window, entries, selected)
        rows = _load_rows(window, values, scales, exists, CHUNKS)
        scores = tl.zeros([TILE, BLOCK], tl.float32)
        for chunk in tl.static_range(CHUNKS):
            scores = tl.dot(rows[chunk], queries[chunk], scores, input_precision="ieee")
        scores = tl.where(exists[:, None], scores * (LOG2_E * window.DIM**-0.5), float("-inf"))
        new_max = tl.maximum(running_max, tl.max(scores, 0))
        rescale = tl.exp2(running_max - new_max)[None, :]
        probabilities = tl.exp2(scores - new_max[None, :])
        running_max = new_max
        row_sum, probabilities = row_sum * rescale + probabilities, probabilities.to(OPERAND)
        new_acc: tl.tuple = ()
        for chunk in tl.static_range(CHUNKS):
            new_acc += (tl.dot(rows[chunk].T, probabilities, acc[chunk] * rescale, input_precision="ieee"),)
        acc = new_acc

    denominator, result = tl.sum(row_sum, 0), (token * HEADS + head) * splits + split
    tl.store(lse + result, tl.maximum(running_max + tl.log2(denominator), NO_SCORE), head < HEADS)
    inverse = tl.where(denominator > 0, 1 / denominator, 0.0)[None, :]
    for chunk in tl.static_range(CHUNKS):
        column, inside = _chunk_columns(window, chunk)
        target = partials + result[None, :] * window.DIM + column[:, None]
        tl.store(target, acc[chunk] * inverse, inside[:, None] & (head[None, :] < HEADS))


@triton.jit(do_not_specialize=["splits", "positions"])
def merge(
    partials: tl.tensor, lse: tl.tensor, splits: int, sinks: tl.tensor, cos_sin: tl.tensor, positions: tl.tensor,
    out: tl.tensor, values: tl.tensor, scales: tl.tensor, scale_stride: int, DIM: tl.constexpr, ROPE: tl.constexpr,
    GROUP_HEADS: tl.constexpr, MAX_SPLITS: tl.constexpr, CTA_HEADS: tl.constexpr,
) -> None:  # fmt: skip
    """Merge each head's splits with its sink, and invert RoPE. `out` and `values` are [head groups, tokens, width]."""
    WIDTH: tl.constexpr = GROUP_HEADS * DIM
    pdl.launch_dependents_early()
    token, first_head = tl.program_id(0).to(tl.int64), tl.program_id(1) * CTA_HEADS
    head, column = first_head + tl.arange(0, CTA_HEADS)[:, None], tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    position, sink = tl.load(positions + token), tl.load(sinks + head) * LOG2_E
    pdl.prefetch_vector(cos_sin + tl.maximum(position, 0) * ROPE, ROPE)
    split = tl.arange(0, MAX_SPLITS)[:, None, None]
    result = (token * tl.num_programs(1) * CTA_HEADS + head[None, :, :]) * splits + split
    pdl.wait_and_launch_dependents()

    split_lse = tl.load(lse + result, split < splits, NO_SCORE)
    partial_values = tl.load(partials + result * DIM + column[None, :, :], (split < splits) & (column < DIM), 0.0)
    running_max = tl.maximum(tl.max(split_lse, 0), sink)
    weights = tl.exp2(split_lse - running_max[None, :, :])
    x = tl.sum(partial_values * weights, 0) * (1 / (tl.sum(weights, 0) + tl.exp2(sink - running_max)))
    x = apply_tail_rope(x, cos_sin, position, DIM, ROPE, -1).to(out.dtype.element_ty)
    group = first_head // GROUP_HEADS
    start = group.to(tl.int64) * tl.num_programs(0) * WIDTH
    tl.store(out + start + token * WIDTH + (head - group * GROUP_HEADS) * DIM + column, x, column < DIM)
    if values is not None:
        SCALE_GROUPS: tl.constexpr = CTA_HEADS * DIM // GROUP
        scale_group = first_head % GROUP_HEADS * (DIM // GROUP) + tl.arange(0, SCALE_GROUPS)
        scales += group * (WIDTH // GROUP) * scale_stride
        by_group = x.to(tl.float32).reshape(SCALE_GROUPS, GROUP)
        store_groups(by_group, values + start, scales, scale_stride, token, scale_group, WIDTH)
