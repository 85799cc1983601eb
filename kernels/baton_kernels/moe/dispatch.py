"""Dispatch and combine on one GPU: listing each expert's tokens, and summing each token's expert outputs.

A pair is a token and one of its experts, with the number `token * pairs_per_token + choice`. The router kernel appends
each pair to its expert's list with an atomic, so nothing is sorted or copied and the host reads no count. The order
within a list varies from run to run. No result depends on it, because a GEMM treats every row alike.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from baton_kernels.arithmetic import ceil_div, next_power_of_2
from baton_kernels.common import pdl
from baton_kernels.gemm.sm90.scheduler import GroupedSchedule
from baton_kernels.moe.interface import ExpertWeights, TopKOutput

MAX_EXPERTS = 1023  # per rank
NUM_COUNTERS, LINE_WORDS = tl.constexpr(MAX_EXPERTS + 1), tl.constexpr(32)
COMBINE_COLUMNS = 1024  # per CTA
COMBINE_REGISTERS = 64  # Given no limit, ptxas aims for fewer, and loads the rows one after another.
SORT_BLOCK = tl.constexpr(1024)


class ExpertLists(NamedTuple):
    """Each local expert's pairs, cut into tiles of `block_m`. All tensors are int32."""

    counts: torch.Tensor  # the number of routed tiles, and each expert's pairs (see `count_of`); combine resets them
    pairs_by_expert: torch.Tensor  # [experts, tokens]
    tiles: torch.Tensor  # [max tiles]: each tile's offset in `pairs_by_expert`, the shared expert's first
    pair_rows: torch.Tensor  # [tokens, pairs_per_token]: the output row of each pair, or -1 if it is not local
    block_m: int
    shared_tiles: int
    expected_tiles: int  # an estimate that assumes balanced routing


def empty_top_k(
    tokens: int, top_k: int, total_experts: int, experts: ExpertWeights, counts: torch.Tensor, block_m: int
) -> tuple[TopKOutput, tuple[torch.Tensor | int, ...]]:
    """Allocate a router's output. Also returns the kernel arguments through which `dispatch_token` fills it."""
    routed = experts.num_routed
    pairs_per_token, pairs = top_k + experts.has_shared, tokens * min(top_k, routed)
    shared_tiles = ceil_div(tokens, block_m) if experts.has_shared else 0
    max_tiles = shared_tiles + (pairs + min(routed, pairs) * (block_m - 1)) // block_m
    expected_tiles = shared_tiles + ceil_div(min(tokens * top_k, total_experts) * routed, total_experts)
    ids, weights = counts.new_empty(tokens, top_k), counts.new_empty(tokens, top_k, dtype=torch.float32)
    pairs_by_expert, tiles = counts.new_empty(len(experts.down.values), tokens), counts.new_empty(max_tiles)
    lists = counts, pairs_by_expert, tiles, counts.new_empty(tokens, pairs_per_token), block_m, shared_tiles
    return TopKOutput(ids, weights, ExpertLists(*lists, expected_tiles)), (ids, weights, *lists, experts.first, routed)


@triton.jit
def count_of(counts: tl.tensor, expert: tl.tensor) -> tl.tensor:
    """The address of an expert's count. Atomics on one cache line serialize, so neighbours are in different lines."""
    return counts + (expert + 1) % LINE_WORDS * (NUM_COUNTERS // LINE_WORDS) + (expert + 1) // LINE_WORDS


@triton.jit
def dispatch_token(
    chosen: tl.tensor, weight: tl.tensor, choice: tl.tensor, valid: tl.tensor, ids: tl.tensor, weights: tl.tensor,
    counts: tl.tensor, pairs_by_expert: tl.tensor, tiles: tl.tensor, pair_rows: tl.tensor, block_m: tl.tensor,
    shared_tiles: tl.tensor, first: tl.tensor, num_local: tl.tensor, TOP_K: tl.constexpr, PAIRS_PER_TOKEN: tl.constexpr,
) -> None:  # fmt: skip
    """Store the top-k of this CTA's token, and append its pairs to the local experts' lists."""
    token, tokens = tl.program_id(0), tl.num_programs(0)
    tl.store(ids + token * TOP_K + choice, tl.where(valid, chosen, -1), choice < TOP_K)
    tl.store(weights + token * TOP_K + choice, weight, choice < TOP_K)

    # The shared expert takes every token, so its list needs no atomics.
    local = chosen - first
    is_local, shared = valid & (local >= 0) & (local < num_local), (choice >= TOP_K) & (choice < PAIRS_PER_TOKEN)
    list_index = tl.where(shared, token, tl.atomic_add(count_of(counts, local), 1, is_local, sem="relaxed"))
    tl.store(count_of(counts, num_local), tokens, (token == 0) & (PAIRS_PER_TOKEN > TOP_K))
    start, pair = tl.where(shared, num_local, local) * tokens + list_index, token * PAIRS_PER_TOKEN + choice
    tl.store(pairs_by_expert + start, pair, is_local | shared)
    tl.store(pair_rows + pair, tl.where(is_local | shared, pair, -1), choice < PAIRS_PER_TOKEN)
    starts_tile = list_index % block_m == 0
    index = shared_tiles + tl.atomic_add(counts + 0 * choice, 1, is_local & starts_tile, sem="relaxed")
    tl.store(tiles + tl.where(shared, token // block_m, index), start, (is_local | shared) & starts_tile)


@triton.jit
def find_tile(counts: tl.tensor, tiles: tl.tensor, shared_tiles: tl.tensor) -> tl.tensor:
    """The offset of this CTA's tile in the lists, or -1. The grid is for the worst case, so thousands may exit here."""
    index = tl.program_id(2)
    return tl.where(index < shared_tiles + pdl.load_before_wait(counts), pdl.load_before_wait(tiles + index), -1)


@triton.jit
def read_tile(
    counts: tl.tensor, pairs_by_expert: tl.tensor, tile: tl.tensor, tokens: tl.tensor, rows: tl.tensor
) -> tl.tuple:
    """A tile's expert, its pairs, and which of them are valid. The invalid ones repeat the first pair."""
    expert, list_index = tile // tokens, tile % tokens + rows
    pair = pdl.load_before_wait(pairs_by_expert + expert * tokens + tl.minimum(list_index, tokens - 1))
    valid = list_index < pdl.load_before_wait(count_of(counts, expert))
    return expert, tl.where(valid, pair, pdl.load_before_wait(pairs_by_expert + tile)), valid


@triton.jit(do_not_specialize=["tokens", "pairs_per_token", "block_m", "align"])
def _sort_by_expert(
    counts: tl.tensor, pairs_by_expert: tl.tensor, pair_rows: tl.tensor, sources: tl.tensor, table: tl.tensor,
    tokens: tl.tensor, pairs_per_token: tl.tensor, block_m: tl.tensor, align: tl.tensor, BINS: tl.constexpr,
) -> None:  # fmt: skip
    expert = tl.program_id(0)
    bins = tl.arange(0, BINS)
    pdl.wait_and_launch_dependents()
    earlier, rows = tl.load(count_of(counts, bins), bins < expert, 0), tl.load(count_of(counts, expert))
    first_row, first_tile = tl.sum(tl.cdiv(earlier, align)) * align, tl.sum(tl.cdiv(earlier, block_m))
    end_tile = first_tile + tl.cdiv(rows, block_m)
    if expert == tl.num_programs(0) - 1:
        tl.store(table, end_tile)
    for index in range(first_tile, end_tile):
        entry = table + 1 + 4 * index
        tl.store(entry, expert)
        tl.store(entry + 1, first_tile)
        tl.store(entry + 2, first_row)
        tl.store(entry + 3, rows)
    for start in range(0, rows, SORT_BLOCK):
        list_index = start + tl.arange(0, SORT_BLOCK)
        pair = tl.load(pairs_by_expert + expert * tokens + list_index, list_index < rows, 0)
        tl.store(pair_rows + pair, first_row + list_index, list_index < rows)
        tl.store(sources + first_row + list_index, pair // pairs_per_token, list_index < rows)


def sort_by_expert(lists: ExpertLists, align: int) -> GroupedSchedule:
    """Give each expert consecutive output rows, starting at a multiple of `align`, and update `lists.pair_rows`."""
    (tokens, pairs_per_token), experts = lists.pair_rows.shape, len(lists.pairs_by_expert)
    pairs = tokens * pairs_per_token
    sources = lists.pair_rows.new_empty(pairs + min(experts, pairs) * (align - 1))
    table = lists.pair_rows.new_empty(1 + 4 * len(lists.tiles))
    _sort_by_expert[(experts,)](
        lists.counts, lists.pairs_by_expert, lists.pair_rows, sources, table, tokens, pairs_per_token, lists.block_m,
        align, next_power_of_2(experts), num_warps=8, launch_pdl=pdl.is_supported(table.device),
    )  # fmt: skip
    return GroupedSchedule(sources, table)


@triton.jit
def _combine(
    outputs: tl.tensor, pair_rows: tl.tensor, weights: tl.tensor, addend: tl.tensor, out: tl.tensor, counts: tl.tensor,
    width: tl.tensor, TOP_K: tl.constexpr, PAIRS_PER_TOKEN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    # The experts' weights have evicted the next kernel's inputs from L2, so let it start to load them now.
    pdl.launch_dependents_early()
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source_rows: tl.tuple = ()
    factors: tl.tuple = ()
    for choice in tl.static_range(PAIRS_PER_TOKEN):
        source_rows += (pdl.load_before_wait(pair_rows + token * PAIRS_PER_TOKEN + choice).to(tl.int64),)
        if choice < TOP_K:
            factors += (pdl.load_before_wait(weights + token * TOP_K + choice),)
    pdl.wait_and_launch_dependents()
    acc = tl.zeros([BLOCK], tl.float32)
    for choice in tl.static_range(PAIRS_PER_TOKEN):
        at, mask = source_rows[choice] * width + column, (column < width) & (source_rows[choice] >= 0)
        row = tl.load(outputs + at, mask, 0.0, eviction_policy="evict_first").to(tl.float32)
        acc += row * factors[choice] if choice < TOP_K else row
    if addend is not None:
        acc += tl.load(addend + token * width + column, column < width)
    tl.store(out + token * width + column, acc, column < width)
    if token + tl.program_id(1) == 0:
        tl.store(counts + tl.arange(0, NUM_COUNTERS), 0)


def combine(outputs: torch.Tensor, topk: TopKOutput, addend: torch.Tensor | None) -> torch.Tensor:
    """Sum each token's weighted `outputs` in top-k order, add `addend`, and reset the counts for the next dispatch."""
    (tokens, top_k), width, lists = topk.ids.shape, outputs.shape[1], topk.dispatch
    out = outputs.new_empty(tokens, width)
    _combine[tokens, ceil_div(width, COMBINE_COLUMNS)](
        outputs, lists.pair_rows, topk.weights, addend, out, lists.counts, width, top_k, lists.pair_rows.shape[1],
        COMBINE_COLUMNS, maxnreg=COMBINE_REGISTERS, launch_pdl=pdl.is_supported(outputs.device),
    )  # fmt: skip
    return out
