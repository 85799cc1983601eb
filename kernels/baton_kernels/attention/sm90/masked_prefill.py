"""Sparse prefill on Hopper as dense attention under a bit mask, over decompressed heads.

With few heads and a moderate context this beats gathering each query's rows, which is bound by L2. A CTA takes 128
queries of one head. A producer warp loads K and V with TMA, and two consumer warpgroups take 64 queries each. They
ping-pong on the tensor cores, so that one's softmax overlaps the other's WGMMAs.
"""

import math

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor as Tiles

from baton_kernels.arithmetic import ceil_div, next_power_of_2
from baton_kernels.attention.sm90.softmax import NO_SCORE
from baton_kernels.attention.sm90.tile import Shared
from baton_kernels.attention.support import page_indices, require, require_gpu
from baton_kernels.batch import Batch
from baton_kernels.common import ptx
from baton_kernels.common.device import HOPPER
from baton_kernels.common.tma import allocate_barriers, tma_descriptor
from baton_kernels.kv_cache.kernels import PAGE_SIZE
from baton_kernels.kv_cache.layout import LayerCache
from baton_kernels.spec import AttentionSpec
from baton_kernels.workspace import Workspace

WARPGROUP_M = gl.constexpr(64)  # queries of one warpgroup
PIECE = gl.constexpr(64)  # head-dim values per TMA copy
STAGES = gl.constexpr(2)
HEADS_PER_WAVE = 4  # heads scheduled together, so that their K and V stay in L2
KEYS_IN_TILE = {(64, 64): 128, (128, 128): 128, (192, 128): 128, (256, 256): 64}  # by QK and V head dim
# Every 128 keys have four mask words, one for each lane that holds their scores, so a lane loads one word per tile.
LANES, KEYS_PER_GROUP = gl.constexpr(4), gl.constexpr(128)
MIN_WORDS = 512  # four for each thread of a CTA


@gluon.jit
def _bit_of(key: gl.tensor) -> gl.tensor:
    """In a WGMMA accumulator, a lane holds two adjacent columns of every eight."""
    return key % KEYS_PER_GROUP // 8 * 2 + key % 2


@gluon.jit
def _make_masks(
    slots: gl.tensor, page_index: gl.tensor, masks: gl.tensor, TOP_K: gl.constexpr, LIST: gl.constexpr,
    WORDS: gl.constexpr,
) -> None:  # fmt: skip
    row, words = gl.program_id(0).to(gl.int64), ptx.shared_alloc(WORDS)
    word = gl.arange(0, WORDS, gl.BlockedLayout([4], [32], [4], [0]))
    column = gl.arange(0, LIST, gl.BlockedLayout([8], [32], [4], [0]))
    slot = gl.load(slots + row * TOP_K + column, column < TOP_K, -1)
    ptx.shared_load_and_clear(words, word)
    key = gl.load(page_index + slot // PAGE_SIZE, slot >= 0, 0) * PAGE_SIZE + (slot & PAGE_SIZE - 1)
    gl.thread_barrier()
    ptx.shared_or(words, key // KEYS_PER_GROUP * LANES + key // 2 % LANES, (slot >= 0).to(gl.int32) << _bit_of(key))
    gl.thread_barrier()
    gl.store(masks + row * WORDS + word, ptx.shared_load_and_clear(words, word))


def make_masks(slots: torch.Tensor, page_index: torch.Tensor, max_context: int) -> torch.Tensor:
    """int32 [tokens, words], for contexts of up to `max_context` keys. `page_index` comes from `page_indices`."""
    (tokens, top_k), words = slots.shape, max(MIN_WORDS, next_power_of_2(ceil_div(max_context, 32)))
    masks = slots.new_empty((tokens, words))
    _make_masks[(tokens,)](slots.contiguous(), page_index, masks, top_k, next_power_of_2(top_k), words)
    return masks


@gluon.jit
def load_mask(masks: gl.tensor, first_key: gl.tensor) -> gl.tensor:
    """This lane's word of each query's mask."""
    return gl.load(masks + (first_key // KEYS_PER_GROUP * LANES + ptx.lane_id() % LANES))


@gluon.jit
def apply_mask(scores: gl.tensor, mask: gl.tensor, first_key: gl.tensor) -> gl.tensor:
    KEYS: gl.constexpr = scores.shape[1]
    bits = 1 << _bit_of(gl.arange(0, KEYS, gl.SliceLayout(0, scores.type.layout)))
    return gl.where((mask >> _bit_of(first_key))[:, None] & bits[None, :] != 0, scores, float("-inf"))


@gluon.constexpr_function
def mma_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def wait(barriers: Shared, tile: gl.tensor) -> None:
    mbarrier.wait(barriers.index(tile & STAGES - 1), tile // STAGES & 1)


@gluon.jit
def release(barriers: Shared, tile: gl.tensor) -> None:
    """One thread arrives for the whole warpgroup."""
    gl.thread_barrier()
    mbarrier.arrive(barriers.index(tile & STAGES - 1))


@gluon.jit
def _fetch_tile(source: Tiles, pipeline: gl.tuple, head: gl.tensor, tile: gl.tensor) -> None:
    pieces, full, empty = pipeline
    PIECES: gl.constexpr = pieces.shape[0] // STAGES
    stage = tile & STAGES - 1
    wait(empty, tile + STAGES)  # wait for the stage's previous use; a new mbarrier passes at once
    mbarrier.expect(full.index(stage), PIECES * source.block_type.nbytes)
    for piece in gl.static_range(PIECES):
        start = [tile * pieces.shape[1], (head * PIECES + piece) * pieces.shape[2]]
        tma.async_copy_global_to_shared(source, start, full.index(stage), pieces.index(stage * PIECES + piece))


@gluon.jit
def _producer(k: Tiles, v: Tiles, keys: gl.tuple, values: gl.tuple, head: gl.tensor, tiles: gl.tensor) -> None:
    """Keys are needed one tile ahead of values."""
    _fetch_tile(k, keys, head, 0)
    for tile in range(tiles):
        if tile + 1 < tiles:
            _fetch_tile(k, keys, head, tile + 1)
        _fetch_tile(v, values, head, tile)


@gluon.jit
def _start_qk(queries: Shared, keys: Shared, tile: gl.tensor, WARPGROUP: gl.constexpr) -> gl.base_value:
    PIECES: gl.constexpr = keys.shape[0] // STAGES
    KEYS: gl.constexpr = keys.shape[1]
    scores = gl.zeros([WARPGROUP_M, KEYS], gl.float32, mma_layout(KEYS))
    for piece in gl.static_range(PIECES):
        query, key = queries.index(WARPGROUP * PIECES + piece), keys.index((tile & STAGES - 1) * PIECES + piece)
        scores = hopper.warpgroup_mma(query, key.permute((1, 0)), scores, use_acc=piece > 0, is_async=True)
    return scores


@gluon.jit
def online_softmax(scores: gl.tensor, running_max: gl.tensor, row_sum: gl.tensor, scale: gl.tensor) -> gl.tuple:
    """One online softmax step: the tile's P, the accumulator's rescale, and the new `running_max` and `row_sum`."""
    new_max = gl.maximum(running_max, gl.max(scores, 1) * scale)
    rescale, probs = gl.exp2(running_max - new_max), gl.exp2(scores * scale - new_max[:, None])
    return probs, rescale, new_max, row_sum * rescale + gl.sum(probs, 1)


@gluon.jit
def _consumer(
    shared: gl.tuple, task: gl.tuple, scale: gl.tensor, WORDS: gl.constexpr, HEADS: gl.constexpr,
    WARPGROUP: gl.constexpr,
) -> None:  # fmt: skip
    """Each iteration issues one tile's QK together with the previous tile's PV."""
    queries, q_full, keys, values, pingpong = shared
    masks, out, head, first, count, tiles = task
    key_tiles, keys_full, keys_empty = keys
    value_tiles, values_full, values_empty = values
    KEYS: gl.constexpr = value_tiles.shape[1]
    V_DIM: gl.constexpr = value_tiles.shape[2]
    QK_LAYOUT: gl.constexpr = gl.SliceLayout(1, mma_layout(KEYS))
    PV_LAYOUT: gl.constexpr = gl.SliceLayout(1, mma_layout(V_DIM))
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, mma_layout(V_DIM), 2)
    first += WARPGROUP * WARPGROUP_M
    masks += gl.minimum(first + gl.arange(0, WARPGROUP_M, QK_LAYOUT), count - 1) * WORDS
    running_max = gl.full([WARPGROUP_M], NO_SCORE, gl.float32, QK_LAYOUT)
    row_sum = gl.zeros([WARPGROUP_M], gl.float32, QK_LAYOUT)
    acc = gl.zeros([WARPGROUP_M, V_DIM], gl.float32, mma_layout(V_DIM))

    mask = load_mask(masks, 0)
    mbarrier.wait(q_full, 0)
    wait(keys_full, 0)
    scores = hopper.warpgroup_mma_wait(0, deps=[_start_qk(queries, key_tiles, 0, WARPGROUP)])
    release(keys_empty, 0)
    probs, rescale, running_max, row_sum = online_softmax(apply_mask(scores, mask, 0), running_max, row_sum, scale)
    operand = gl.convert_layout(probs.to(gl.bfloat16), OPERAND, assert_trivial=True)
    for tile in range(1, tiles):
        mask = load_mask(masks, tile * KEYS)
        wait(keys_full, tile)
        wait(values_full, tile - 1)
        mbarrier.wait(pingpong.index(WARPGROUP), tile + WARPGROUP & 1)  # warpgroup 0 passes at once, and so goes first
        pending_qk = _start_qk(queries, key_tiles, tile, WARPGROUP)
        pending_pv = hopper.warpgroup_mma(operand, value_tiles.index(tile - 1 & STAGES - 1), acc, is_async=True)
        release(pingpong, 1 - WARPGROUP)
        scores = hopper.warpgroup_mma_wait(1, deps=[pending_qk])
        release(keys_empty, tile)
        probs, rescale, running_max, row_sum = online_softmax(
            apply_mask(scores, mask, tile * KEYS), running_max, row_sum, scale
        )
        acc, operand = hopper.warpgroup_mma_wait(0, deps=[pending_pv, operand])
        release(values_empty, tile - 1)
        acc *= gl.convert_layout(rescale, PV_LAYOUT, assert_trivial=True)[:, None]
        operand = gl.convert_layout(probs.to(gl.bfloat16), OPERAND, assert_trivial=True)
    wait(values_full, tiles - 1)
    acc = hopper.warpgroup_mma(operand, value_tiles.index(tiles - 1 & STAGES - 1), acc)

    acc *= gl.convert_layout(gl.where(row_sum > 0, 1.0 / row_sum, 0.0), PV_LAYOUT, assert_trivial=True)[:, None]
    row = first + gl.arange(0, WARPGROUP_M, PV_LAYOUT)
    column = gl.arange(0, V_DIM, gl.SliceLayout(0, mma_layout(V_DIM)))
    out += (row.to(gl.int64) * HEADS + head) * V_DIM
    gl.store(out[:, None] + column[None, :], acc.to(gl.bfloat16), (row < count)[:, None])


@gluon.jit
def _allocate_pipeline(source: Tiles, PIECES: gl.constexpr) -> gl.tuple:
    KEYS: gl.constexpr = source.block_type.shape[0]
    COLUMNS: gl.constexpr = source.block_type.shape[1]
    tiles = gl.allocate_shared_memory(gl.bfloat16, [STAGES * PIECES, KEYS, COLUMNS], source.layout)
    return tiles, allocate_barriers(STAGES, 1), allocate_barriers(STAGES, 2)


@gluon.jit(do_not_specialize=["count", "context"])
def _attend_masked(
    q: Tiles, k: Tiles, v: Tiles, masks: gl.tensor, out: gl.tensor, count: gl.tensor, context: gl.tensor,
    scale: gl.tensor, HEADS: gl.constexpr, PIECES: gl.constexpr, WORDS: gl.constexpr,
) -> None:  # fmt: skip
    """The last queries have the most keys, so their CTAs are scheduled first."""
    KEYS: gl.constexpr = v.block_type.shape[0]
    head = gl.program_id(2) * gl.num_programs(0) + gl.program_id(0)
    first = (gl.num_programs(1) - 1 - gl.program_id(1)) * (2 * WARPGROUP_M)
    tiles = gl.cdiv(gl.minimum(context - count + first + 2 * WARPGROUP_M, context), KEYS)
    queries = gl.allocate_shared_memory(gl.bfloat16, [2 * PIECES, WARPGROUP_M, PIECE], q.layout)
    keys, values = _allocate_pipeline(k, PIECES), _allocate_pipeline(v, 1)
    q_full, pingpong = allocate_barriers(1, 1).index(0), allocate_barriers(2, 1)
    hopper.fence_async_shared()
    gl.thread_barrier()
    mbarrier.expect(q_full, 2 * PIECES * q.block_type.nbytes)
    for piece in gl.static_range(2 * PIECES):
        start = [first + piece // PIECES * WARPGROUP_M, (head * PIECES + piece % PIECES) * PIECE]
        tma.async_copy_global_to_shared(q, start, q_full, queries.index(piece))
    shared, task = (queries, q_full, keys, values, pingpong), (masks, out, head, first, count, tiles)
    gl.warp_specialize(
        [
            (_consumer, (shared, task, scale, WORDS, HEADS, 0)),
            (_consumer, (shared, task, scale, WORDS, HEADS, 1)),
            (_producer, (k, v, keys, values, head, tiles)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )


class Sm90MaskedPrefill:
    name = "baton"

    def __init__(self, spec: AttentionSpec, workspace: Workspace) -> None:
        require_gpu("masked", spec, HOPPER)
        require("masked", spec.layout.dtype == torch.bfloat16, "bfloat16", spec.layout.dtype)
        widths = spec.qk_dim, spec.v_dim
        require("masked", widths in KEYS_IN_TILE, f"keys and values of widths among {list(KEYS_IN_TILE)}", widths)
        self.scale, self.keys = spec.scale * math.log2(math.e), KEYS_IN_TILE[widths]
        self.max_context = spec.masked_context

    def __call__(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, cache: LayerCache, batch: Batch, slots: torch.Tensor
    ) -> torch.Tensor:
        (count, heads, qk_dim), (span,) = q.shape, batch.spans
        masks = make_masks(slots, batch.cached(Sm90MaskedPrefill, lambda: page_indices(cache, span)), self.max_context)
        out, wave_heads = q.new_empty((count, *v.shape[1:])), math.gcd(heads, HEADS_PER_WAVE)
        q, k, v = q.flatten(1), k.flatten(1), v.flatten(1)
        _attend_masked[wave_heads, ceil_div(count, 2 * WARPGROUP_M.value), heads // wave_heads](
            tma_descriptor(q, WARPGROUP_M.value, PIECE.value), tma_descriptor(k, self.keys, PIECE.value),
            tma_descriptor(v, self.keys, out.shape[2]), masks, out, count, span.context, self.scale, heads,
            qk_dim // PIECE.value, masks.shape[1],
        )  # fmt: skip
        return out
