"""Choosing each token's experts, and laying the choices out expert by expert without asking the host."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from baton_kernels.dense.interface import Routing

NONE = tl.constexpr(float("-inf"))
BAND_TILES = tl.constexpr(16)  # row tiles of a plain product that visit each weight tile together


class Schedule(NamedTuple):
    """Where the (token, expert) pairs stand once each expert's are side by side, cut into tiles of rows."""

    places: torch.Tensor  # int32 [tokens, top_k]: each pair's row, or -1 for another rank's expert
    table: torch.Tensor  # int32: the number of tiles, then for each its expert's (number, first tile, first row, rows)
    tile: int
    tiles: int  # at most
    rows: int  # at most


@triton.jit
def _route(
    logits: tl.tensor, bias: tl.tensor, ids: tl.tensor, weights: tl.tensor, scale: tl.tensor, GROUPS: tl.constexpr,
    SIZE: tl.constexpr, KEPT: tl.constexpr, GROUP_TOP: tl.constexpr, TOP_K: tl.constexpr, SIGMOID: tl.constexpr,
    NORMALISE: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0)
    group = tl.arange(0, triton.next_power_of_2(GROUPS))
    member = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    expert = group[:, None] * SIZE + member
    real = (group[:, None] < GROUPS) & (member < SIZE)
    logit = tl.load(logits + token * GROUPS * SIZE + expert, real, NONE)
    if SIGMOID:
        score = tl.sigmoid(logit)
    else:
        score = tl.exp(logit - tl.max(logit))
        score /= tl.sum(score)
    choice = score if bias is None else score + tl.load(bias + expert, real, 0.0)
    # A padding token's row may be NaN, and must still name distinct experts that exist.
    choice = tl.where(real, tl.where(choice == choice, choice, 0.0), NONE)

    if KEPT < GROUPS:
        rest = choice
        merit = tl.zeros(group.shape, tl.float32)
        for _ in tl.static_range(GROUP_TOP):
            best, at = tl.max(rest, 1, return_indices=True)
            merit += best
            rest = tl.where(member == at[:, None], NONE, rest)
        tied = (merit[None, :] == merit[:, None]) & (group[None, :] < group[:, None])
        ahead = tl.sum(((merit[None, :] > merit[:, None]) | tied).to(tl.int32), 1)
        choice = tl.where(ahead[:, None] < KEPT, choice, NONE)

    ranks = tl.full(choice.shape, -1, tl.int32)
    for rank in range(TOP_K):
        winner = tl.min(tl.where(real & (choice == tl.max(choice)), expert, GROUPS * SIZE))
        ranks = tl.where(real & (expert == winner), rank, ranks)
        choice = tl.where(ranks >= 0, NONE, choice)
    if NORMALISE:
        score /= tl.sum(tl.where(ranks >= 0, score, 0.0)) + 1e-20
    tl.store(ids + token * TOP_K + ranks, expert, ranks >= 0)
    tl.store(weights + token * TOP_K + ranks, score * scale, ranks >= 0)


def route(logits: torch.Tensor, bias: torch.Tensor | None, routing: Routing) -> tuple[torch.Tensor, torch.Tensor]:
    tokens, experts = logits.shape
    ids = logits.new_empty(tokens, routing.top_k, dtype=torch.int32)
    weights = logits.new_empty(tokens, routing.top_k)
    _route[(tokens,)](
        logits, bias, ids, weights, float(routing.scale),
        routing.groups, experts // routing.groups, routing.kept_groups, routing.group_top, routing.top_k,
        routing.sigmoid, routing.normalise, num_warps=1,
    )  # fmt: skip
    return ids, weights


@triton.jit(do_not_specialize=["pairs", "first", "tile", "align"])
def _schedule(
    ids: tl.tensor, places: tl.tensor, table: tl.tensor, pairs: tl.tensor, first: tl.tensor, tile: tl.tensor,
    align: tl.tensor, EXPERTS: tl.constexpr, BINS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One block for each expert. Each counts all the pairs for itself, which spares a launch."""
    expert = tl.program_id(0)
    lane = tl.arange(0, BLOCK)
    counts = tl.zeros([BINS], tl.int32)
    for start in range(0, pairs, BLOCK):
        local = tl.load(ids + start + lane, start + lane < pairs, -1) - first
        counts += tl.histogram(local, BINS, mask=(local >= 0) & (local < EXPERTS))
    bins = tl.arange(0, BINS)
    rows = tl.sum(tl.where(bins == expert, counts, 0))
    first_row = tl.sum(tl.where(bins < expert, tl.cdiv(counts, align), 0)) * align
    first_tile = tl.sum(tl.where(bins < expert, tl.cdiv(counts, tile), 0))
    end_tile = first_tile + tl.cdiv(rows, tile)
    if expert == EXPERTS - 1:
        tl.store(table, end_tile)
    for index in range(first_tile, end_tile):
        entry = table + 1 + 4 * index
        tl.store(entry, expert)
        tl.store(entry + 1, first_tile)
        tl.store(entry + 2, first_row)
        tl.store(entry + 3, rows)

    for start in range(0, pairs, BLOCK):
        inside = start + lane < pairs
        local = tl.load(ids + start + lane, inside, -1) - first
        mine = (local == expert).to(tl.int32)
        foreign = inside & (expert == 0) & ((local < 0) | (local >= EXPERTS))
        place = tl.where(foreign, -1, first_row + tl.cumsum(mine) - 1)
        tl.store(places + start + lane, place, (mine != 0) | foreign)
        first_row += tl.sum(mine)


def schedule(ids: torch.Tensor, first: int, experts: int, tile: int, align: int) -> Schedule:
    """Each expert's rows start at a multiple of `align`."""
    pairs = ids.numel()
    used = min(experts, pairs)
    tiles = (pairs + used * (tile - 1)) // tile
    places, table = torch.empty_like(ids), ids.new_empty(1 + 4 * tiles)
    bins = max(32, triton.next_power_of_2(experts))
    block = 512 if align == 1 else 2048
    _schedule[(experts,)](ids, places, table, pairs, first, tile, align, experts, bins, block, num_warps=8)
    return Schedule(places, table, tile, tiles, pairs + used * (align - 1))


@triton.jit
def count_tiles(table: tl.tensor, rows: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return (rows + TILE - 1) // TILE if table is None else tl.load(table)


@triton.jit
def locate(work: tl.tensor, table: tl.tensor, rows: tl.tensor, column_tiles: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """A piece of work's expert, first row, end of rows and column tile.

    Consecutive pieces take one weight tile through a band of rows, an expert's or a fixed number, so that they run
    at the same time and the tile is read from memory once.
    """
    index = work // column_tiles
    if table is None:
        expert = 0
        first_tile = index // BAND_TILES * BAND_TILES
        first_row = first_tile * TILE
        band = min(rows - first_row, BAND_TILES * TILE)
    else:
        entry = table + 1 + 4 * index
        expert, first_tile, first_row, band = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
    within, tiles = work - first_tile * column_tiles, (band + TILE - 1) // TILE
    return expert, first_row + within % tiles * TILE, first_row + band, within // tiles
