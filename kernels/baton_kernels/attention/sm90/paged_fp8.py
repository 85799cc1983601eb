"""Sparse or dense MLA attention on Hopper, straight from the 656-byte fp8 KV rows. It serves decode and prefill.

A CTA takes up to 64 heads of one token and loops over tiles of 64 KV rows, which `cp.async` fetches two tiles ahead.
`tile.py` has the WGMMAs, and `softmax.py` the online softmax. In a small batch up to 32 CTAs split a token's rows. They
synchronize through a counter and merge in the same launch, in a fixed order.

The batch-invariant variant cuts every token's rows into the same number of consecutive splits, and merges their
outputs one after another. A small batch has a CTA for each split, and in a large one a single CTA takes them in turn.
"""

import math

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from baton_kernels.arithmetic import ceil_div
from baton_kernels.attention.sm90 import softmax, tile
from baton_kernels.attention.sm90.tile import GROUP, GROUPS, LATENT, STAGES, TILE
from baton_kernels.attention.support import LATENT_DIM, num_kv_splits, require_gpu, require_kv_layout
from baton_kernels.batch import Batch
from baton_kernels.common import pdl, ptx
from baton_kernels.common.device import HOPPER, sm_count
from baton_kernels.kv_cache.layout import PAGE_SIZE, LayerCache
from baton_kernels.spec import AttentionSpec
from baton_kernels.workspace import BufferSpec, Workspace

LOG2_MAX_SPLITS = gl.constexpr(5)
MAX_SPLITS = 1 << LOG2_MAX_SPLITS.value
# Maps heads per CTA to the largest tokens * heads at which that is fastest. Fewer heads per CTA read each KV row more
# often, but fill the GPU with fewer splits and so leave less to merge.
HEAD_BLOCKS = {8: 64, 16: 256, 32: 1024, 64: math.inf}
MAX_ONE_WARPGROUP_HEADS = 16  # more heads than this take two warpgroups


@gluon.jit
def _merge_factors(max_lse: gl.tensor, denominator: gl.tensor, lse: gl.tensor) -> gl.tuple:
    """The new `max_lse` and `denominator`, and the factors of the earlier splits' sum and of this split's output."""
    new_max = gl.maximum(max_lse, lse)
    old, new = gl.exp2(max_lse - new_max), gl.exp2(lse - new_max)
    return new_max, gl.fma(denominator, old, new), old, new


@gluon.jit
def _merge_in_order(
    out: gl.tensor, partials: gl.tensor, lse: gl.tensor, split: gl.tensor, heads: gl.tensor,
    block: gl.constexpr, splits: gl.constexpr,
) -> None:  # fmt: skip
    """Like `_merge`, with the arithmetic of a CTA that takes all the splits in turn."""
    slice_size: gl.constexpr = block * LATENT // splits
    layout: gl.constexpr = gl.BlockedLayout([4], [32], [gl.num_warps()], [0])
    at = split * slice_size + gl.arange(0, slice_size, layout)
    total, denominator = gl.zeros([slice_size], gl.float32, layout), gl.zeros([slice_size], gl.float32, layout)
    max_lse = gl.full([slice_size], softmax.NO_SCORE, gl.float32, layout)
    for source in gl.static_range(splits):
        split_lse = gl.load(lse + source * block + at // LATENT, cache_modifier=".cg")
        max_lse, denominator, old, new = _merge_factors(max_lse, denominator, split_lse)
        total = gl.fma(total, old, gl.load(partials + source * (block * LATENT) + at, cache_modifier=".cg") * new)
    gl.store(out + at, (total * (1.0 / denominator)).to(out.dtype.element_ty), at < heads * LATENT)


@gluon.jit
def _merge(
    out: gl.tensor, partials: gl.tensor, lse: gl.tensor, split: gl.tensor, heads: gl.tensor,
    block: gl.constexpr, splits: gl.constexpr,
) -> None:  # fmt: skip
    """Each of a task's CTAs merges one slice of the output from the partial outputs of all of them."""
    slice_size: gl.constexpr = block * LATENT // splits
    width: gl.constexpr = max(1, min(4, slice_size // (32 * gl.num_warps())))
    layout: gl.constexpr = gl.BlockedLayout([1, 1, width], [1, 32, 1], [1, gl.num_warps(), 1], [2, 1, 0])
    plane: gl.constexpr = gl.SliceLayout(2, layout)
    source = gl.arange(0, splits, gl.SliceLayout(1, plane))[:, None, None]
    first = split * slice_size + gl.arange(0, slice_size // width, gl.SliceLayout(0, plane))[None, :, None] * width
    at = first + gl.arange(0, width, gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, :][:, None, :]
    weights = gl.load(lse + source * block + first // LATENT, cache_modifier=".cg")
    values = gl.load(partials + source * (block * LATENT) + at, cache_modifier=".cg")
    weights = gl.exp2(weights - gl.max(weights, 0)[None, :, :])
    merged = gl.sum(values * weights, 0) * (1.0 / gl.sum(weights, 0))
    gl.store(out + at, merged[None, :, :].to(out.dtype.element_ty), first < heads * LATENT)


@gluon.jit(
    do_not_specialize=["table_stride", "splits", "all_heads"], do_not_specialize_on_alignment=["positions", "sequences"]
)
def _attend_paged_fp8(
    q: gl.tensor, rows: gl.tensor, source: gl.tensor, positions: gl.tensor, sequences: gl.tensor,
    out: gl.tensor, partials: gl.tensor, lse: gl.tensor, counters: gl.tensor,
    token_stride: int, head_stride: int, table_stride: int, scale: float, splits: int, all_heads: int,
    top_k: gl.constexpr, block: gl.constexpr, fixed_splits: gl.constexpr,
) -> None:  # fmt: skip
    """A task is `block` heads of one token. Each of its `splits` CTAs takes every `splits`-th tile of the KV rows.

    `source` holds each token's slots, or each sequence's pages if `top_k` is 0. `scale` includes log2(e).
    `fixed_splits`, unless it is 0, selects the batch-invariant variant. `splits` is then that number or 1, and a CTA's
    tiles are consecutive.
    """
    dense: gl.constexpr = top_k == 0
    qk_layout: gl.constexpr = tile.qk_layout(block, gl.num_warps())
    pv_layout: gl.constexpr = tile.pv_layout(block, gl.num_warps())
    head_blocks = gl.cdiv(all_heads, block)
    task, split = gl.program_id(0) // splits, gl.program_id(0) % splits
    token, first_head = (task // head_blocks).to(gl.int64), task % head_blocks * block
    heads = all_heads - first_head
    pdl.wait_and_launch_dependents()

    # Independent loads are issued first, and the queries are staged while the first KV tiles are in flight.
    if dense:
        source += gl.load(sequences + token) * table_stride
        end = gl.load(positions + token) + 1
    else:
        source += token * top_k
        end = top_k
    first_tile, tile_step = split, splits
    if fixed_splits:
        split_tiles = gl.maximum(gl.cdiv(end, TILE * fixed_splits), 1)
        first_tile, tile_step = split * split_tiles, 1
    first_slots: gl.tuple = ()
    for step in gl.static_range(STAGES):
        first_slots += (tile.load_slots(source, first_tile + step * tile_step, end, dense),)
    q += token * token_stride + first_head.to(gl.int64) * head_stride
    q_latent, q_rope = tile.load_queries(q, head_stride, heads, block, LATENT)
    if not dense:
        at = gl.arange(0, triton.next_power_of_2(top_k), gl.BlockedLayout([4], [32], [gl.num_warps()], [0]))
        selected = gl.load(source + at, at < top_k, -1)
    pipeline = tile.allocate_pipeline()
    for step in gl.static_range(STAGES):
        tile.fetch(pipeline, step, rows, first_slots[step])
        hopper.async_copy.commit_group()
    used = end if dense else gl.max(gl.where(selected >= 0, at + 1, 0), 0)  # a short context ends in -1s
    tiles = gl.cdiv(used, TILE)
    if fixed_splits:
        tiles = gl.minimum(tiles, first_tile + split_tiles * (fixed_splits // splits))
    tiles = ptx.warp_uniform(tiles)
    terms, ropes, divisor = tile.stage_queries(q_latent, q_rope, tile.SMEM_8BIT)
    factor = gl.convert_layout(divisor * scale, gl.SliceLayout(0, qk_layout))[None, :]
    hopper.fence_async_shared()

    weights = gl.allocate_shared_memory(gl.float16, [GROUPS * block, TILE], tile.SMEM_16BIT)
    max_score, row_sum = softmax.start(TILE, block, qk_layout)
    acc = (gl.zeros([GROUP, block], gl.float32, pv_layout),) * GROUPS
    if fixed_splits:
        total, max_lse, denominator = acc, max_score, gl.zeros_like(max_score)
    stage = 0
    for index in range(first_tile, tiles, tile_step):
        hopper.async_copy.wait_group(STAGES - 1)
        gl.thread_barrier()
        next_tile = index + STAGES * tile_step
        slots = tile.load_slots(source, next_tile, end, dense)
        scores, scales = tile.score(pipeline, stage, tile.in_loop(terms, index), tile.in_loop(ropes, index))
        values = tile.load_values(pipeline, stage)

        max_scale = gl.maximum(gl.maximum(scales[0], scales[1]), gl.maximum(scales[2], scales[3]))
        probabilities, max_score, row_sum, acc = softmax.update(scores * factor, max_scale, max_score, row_sum, acc)
        tile.store_probabilities(weights, probabilities, scales)
        hopper.fence_async_shared()
        gl.thread_barrier()

        pending = tile.start_pv(acc, values, tile.in_loop(weights, index))
        if next_tile < tiles:  # the values are in registers, so the stage is free while the tensor cores work
            tile.fetch(pipeline, stage, rows, slots)
        hopper.async_copy.commit_group()
        acc = hopper.warpgroup_mma_wait(0, pending)
        stage = (stage + 1) % STAGES
        if fixed_splits and ((index + 1) % split_tiles == 0 or index + 1 == tiles):
            scaling, done_lse = softmax.finish(max_score, row_sum, pv_layout)
            max_lse, denominator, old, new = _merge_factors(max_lse, denominator, done_lse)
            old, new = gl.convert_layout(old, scaling.type.layout), gl.convert_layout(new, scaling.type.layout)
            merged: gl.tuple = ()
            for group in gl.static_range(GROUPS):
                merged += (gl.fma(total[group], old[None, :], acc[group] * scaling[None, :] * new[None, :]),)
            total, acc = merged, (gl.zeros_like(acc[0]),) * GROUPS
            max_score, row_sum = gl.full_like(max_score, softmax.NO_SCORE), gl.zeros_like(row_sum)
    hopper.async_copy.wait_group(0)

    if fixed_splits:
        inverse = gl.convert_layout(gl.where(denominator > 0, 1.0 / denominator, 0.0), gl.SliceLayout(0, pv_layout))
        acc, split_lse = total, max_lse
    else:
        inverse, split_lse = softmax.finish(max_score, row_sum, pv_layout)
    out += (token * all_heads + first_head) * LATENT
    if splits == 1:
        tile.store_output(out, acc, inverse, heads)
    else:
        partials += task * splits * (block * LATENT)
        lse += task * splits * block
        tile.store_output(partials + split * (block * LATENT), acc, inverse, block)
        lse_index = split * block + gl.arange(0, block, gl.SliceLayout(0, qk_layout))
        gl.store(lse + lse_index, split_lse)
        ptx.sync_ctas(counters + task, splits)
        if fixed_splits:
            _merge_in_order(out, partials, lse, split, heads, block, fixed_splits)
        else:
            for level in gl.static_range(1, LOG2_MAX_SPLITS + 1):  # all split counts share one compiled kernel
                if splits == 1 << level:
                    _merge(out, partials, lse, split, heads, block, 1 << level)


def head_block(heads: int, tokens: float) -> int:
    return next(block for block, max_work in HEAD_BLOCKS.items() if block >= heads or tokens * heads <= max_work)


class Sm90PagedAttention:
    """Serves decode and prefill."""

    name = "baton"
    fixed_splits = 0

    def __init__(self, spec: AttentionSpec, workspace: Workspace) -> None:
        require_gpu(self.name, spec, HOPPER)
        require_kv_layout(self.name, spec, "fp8")
        self.scale, self.workspace = spec.scale * math.log2(math.e), workspace
        self.num_sms = sm_count(spec.device)
        rows = self.num_sms * max(HEAD_BLOCKS)  # a partial output for each head of each CTA in a wave
        self.scratch: list[BufferSpec] = [((rows, LATENT_DIM), torch.float32), ((rows,), torch.float32)]
        workspace.reserve(self.name, *self.scratch)

    def __call__(self, q: torch.Tensor, cache: LayerCache, batch: Batch, slots: torch.Tensor | None) -> torch.Tensor:
        tokens, heads, _ = q.shape
        out = q.new_empty((tokens, heads, LATENT_DIM))
        if not tokens:
            return out
        block, splits = self._block_and_splits(batch, heads, batch.max_context if slots is None else slots.shape[1])
        source, top_k = (cache.latent_table, 0) if slots is None else (slots.contiguous(), slots.shape[1])
        partials, lse = self.workspace.take(self.name, *self.scratch)
        _attend_paged_fp8[(tokens * ceil_div(heads, block) * splits,)](
            q, cache.latents, source, batch.positions, batch.sequences, out, partials, lse, self.workspace.counters,
            q.stride(0), q.stride(1), source.stride(0), self.scale, splits, heads, top_k, block, self.fixed_splits,
            num_warps=4 if block <= MAX_ONE_WARPGROUP_HEADS else 8, launch_pdl=True,
        )  # fmt: skip
        return out

    def _block_and_splits(self, batch: Batch, heads: int, kv_rows: int) -> tuple[int, int]:
        """Heads per CTA, and KV splits per task. A task's CTAs wait for each other, so they are kept to one wave."""
        # Prefill always has the same heads per CTA, a variant that is compiled at start-up.
        block = head_block(heads, math.inf if batch.spans else len(batch))
        tasks, tiles = len(batch) * ceil_div(heads, block), ceil_div(kv_rows, PAGE_SIZE)
        # A CTA with a single tile spends most of its time merging, which pays only when the GPU is nearly idle.
        return block, num_kv_splits(tasks, self.num_sms, min(MAX_SPLITS, tiles if tasks <= 2 else tiles // 2))
