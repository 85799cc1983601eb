"""The launcher of DeepSeek-V4's masked attention: which tokens of a large step it takes, and their bit masks.

The choice is made on the GPU from the tokens' positions and sequences, so one CUDA graph serves any step.
"""

import math

import torch
import torch.nn.functional as F
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from baton_kernels.arithmetic import next_power_of_2, round_up
from baton_kernels.attention.compressed.interface import CompressedKV, SlidingWindow
from baton_kernels.attention.compressed.masked_sm90 import MAX_MASK_TILES, QUERIES, attend_masked_entries
from baton_kernels.attention.compressed.paged_triton import PagedArg
from baton_kernels.attention.sm90.tile import TILE
from baton_kernels.batch import Batch
from baton_kernels.common import pdl, ptx

# Masked attention reads all entries, where the sparse kernel of `sm90.py` reads top-k for each token. A query tile is
# faster up to this many times top-k entries, for each of the sparse kernel's CTAs that it replaces.
MAX_ENTRIES_PER_TOP_K = 0.5


@gluon.jit(do_not_specialize=["positions", "sequences"])
def _make_entry_masks(
    selected: gl.tensor, entries: PagedArg, masks: gl.tensor, is_taken: gl.tensor, positions: gl.tensor,
    sequences: gl.tensor, RATIO: gl.constexpr, TOP_K: gl.constexpr, LIST: gl.constexpr,
) -> None:  # fmt: skip
    """One warp turns a token's selected slots into a bit for each entry. It searches the block table for the pages."""
    LINE: gl.constexpr = gl.BlockedLayout([4], [32], [1], [0])
    token, words = gl.program_id(0).to(gl.int64), ptx.shared_alloc(2 * MAX_MASK_TILES)
    count, sequence = (gl.load(positions + token) + 1) // RATIO, gl.load(sequences + token)
    pdl.wait()
    if not gl.load(is_taken + token):
        return
    word, column = gl.arange(0, 2 * MAX_MASK_TILES, LINE), gl.arange(0, LIST, LINE)
    slot = gl.load(selected + token * TOP_K + column, column < TOP_K, -1)
    ptx.shared_load_and_clear(words, word)
    page, page_index = slot // TILE, gl.zeros_like(slot)
    for index in range(1, gl.cdiv(count, TILE)):
        page_index = gl.where(page == gl.load(entries.table + sequence * entries.width + index), index, page_index)
    entry = page_index * TILE + (slot & TILE - 1)
    gl.thread_barrier()
    ptx.shared_or(words, entry // 32, (slot >= 0).to(gl.int32) << entry % 32)
    gl.thread_barrier()
    masks = (masks + token * MAX_MASK_TILES).to(gl.pointer_type(gl.int32))
    gl.store(masks + word, ptx.shared_load_and_clear(words, word))


def supports(heads: int, entries: CompressedKV | None, batch: Batch) -> bool:
    """A query tile must be whole tokens or lie within one, and a page of selected entries must be one KV tile."""
    has_tile_pages = entries is None or entries.selected is None or entries.rows.page_rows == TILE.value
    return (QUERIES.value % heads == 0 or heads % QUERIES.value == 0) and has_tile_pages and not batch.draft_blocks


def taken_tokens(batch: Batch, tile_tokens: int, max_position: float) -> torch.Tensor:
    """bool [tokens]: whether a token's query tile is whole, consecutive in one sequence and before `max_position`."""
    rest = len(batch) % tile_tokens
    positions = batch.positions[: len(batch) - rest].view(-1, tile_tokens)
    sequences = batch.sequences[: len(batch) - rest].view(-1, tile_tokens)
    is_consecutive = ((positions.diff() == 1) & (sequences.diff() == 0)).all(1)
    is_taken = is_consecutive & (positions[:, 0] >= 0) & (positions[:, -1] < max_position)
    return F.pad(is_taken[:, None].expand(-1, tile_tokens).flatten(), (0, rest))


def attend(
    q: torch.Tensor, window: SlidingWindow, entries: CompressedKV | None, batch: Batch, out: torch.Tensor,
    lse: torch.Tensor, sparse_heads: int, num_sms: int,
) -> torch.Tensor:  # fmt: skip
    """Fill `out` and `lse` for the tokens for which masked attention is faster, and return which those are.

    `sparse_heads` is the number of heads in a CTA of the sparse kernel.
    """
    (tokens, heads, _), max_position = q.shape, math.inf
    query_tiles, tile_tokens = tokens * heads // QUERIES.value, max(QUERIES.value // heads, 1)
    rows, ratio, selected = (PagedArg.of(entries.rows), *entries[1:]) if entries else (None, 0, None)
    if selected is not None:
        wave_efficiency = query_tiles / round_up(query_tiles, num_sms)
        max_entries = MAX_ENTRIES_PER_TOP_K * selected.shape[1] * (QUERIES.value // sparse_heads) * wave_efficiency
        max_position = ratio * min(int(max_entries), MAX_MASK_TILES.value * TILE.value)
    key = taken_tokens, tile_tokens, max_position
    is_taken, masks = batch.cached(key, lambda: taken_tokens(batch, tile_tokens, max_position)), None
    batch_args = is_taken, batch.positions, batch.sequences
    if selected is not None:
        masks, top_k = q.new_empty((tokens, MAX_MASK_TILES.value), dtype=torch.int64), selected.shape[1]
        _make_entry_masks[(tokens,)](
            selected, rows, masks, *batch_args, ratio, top_k, next_power_of_2(top_k), num_warps=1, launch_pdl=True
        )
    attend_masked_entries[(min(query_tiles, num_sms),)](
        q, PagedArg.of(window.rows), rows, masks, *batch_args, query_tiles, out, lse, heads, window.tokens, ratio,
        launch_pdl=True,
    )  # fmt: skip
    return is_taken
