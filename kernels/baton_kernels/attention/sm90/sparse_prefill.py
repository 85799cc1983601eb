"""Sparse MLA prefill on Hopper for 64 heads or more, where the tensor cores are the bottleneck.

The kernel is persistent and reads gathered bfloat16 rows. A task is 64 heads of one token, and a tile is 64 KV rows.
Three warpgroups share a three-stage pipeline, so that the tensor cores have work during the softmax.

The QK warpgroup keeps the queries in registers, and overwrites a tile's RoPE values with its probabilities. Each of the
two PV warpgroups accumulates half of the latent values, and then fetches its half of a later tile.
"""

import math

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from baton_kernels.arithmetic import ceil_div
from baton_kernels.attention.gathered import GatheredPrefill
from baton_kernels.attention.sm90.softmax import NO_SCORE
from baton_kernels.attention.sm90.tile import LATENT, ROPE, SMEM_16BIT, TILE, Shared, in_loop
from baton_kernels.attention.support import LATENT_DIM, require, require_gpu
from baton_kernels.common import pdl, ptx
from baton_kernels.common.device import HOPPER, sm_count
from baton_kernels.common.tma import allocate_barriers
from baton_kernels.spec import AttentionSpec
from baton_kernels.workspace import Workspace

HEADS, STAGES, HALF, WIDTH = gl.constexpr(64), gl.constexpr(3), LATENT // 2, LATENT + ROPE
QK_LAYOUT, PV_LAYOUT = (
    gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, n.value, 16])) for n in (TILE, HALF)
)
COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
SMEM_Q_DIM = gl.constexpr(16)  # the last latent values of each query, which do not fit in registers
PIECES = gl.constexpr(5)  # a query's other latent values are in registers, in pieces of 256, 128, 64, 32 and 16


@gluon.jit
def _task(iteration: gl.tensor, TILES: gl.constexpr) -> gl.tensor:
    """The task of an iteration. A CTA's iterations count its KV tiles across all its tasks."""
    return gl.program_id(0) + iteration // TILES * gl.num_programs(0)


@gluon.jit
def _tile_positions(
    positions: gl.tensor, iteration: gl.tensor, HEAD_BLOCKS: gl.constexpr, TILES: gl.constexpr
) -> gl.tensor:
    return positions + (_task(iteration, TILES) // HEAD_BLOCKS * TILES + iteration % TILES) * TILE


@gluon.jit
def _wait(barriers: Shared, iteration: gl.tensor) -> None:
    mbarrier.wait(barriers.index(iteration % STAGES), iteration // STAGES & 1)


@gluon.jit
def _load_queries(q: gl.tensor, COLUMNS: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    head, column = gl.arange(0, HEADS, gl.SliceLayout(1, layout)), gl.arange(0, COLUMNS, gl.SliceLayout(0, layout))
    return gl.load(q + head[:, None] * WIDTH + column[None, :])


@gluon.jit
def _stage_queries(q: gl.tensor, q_last: Shared, q_rope: Shared) -> gl.tuple:
    """Load the queries into registers, in pieces of halving width. The last values and RoPE go to shared memory."""
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, QK_LAYOUT, 2)
    pieces: gl.tuple = ()
    for piece in gl.static_range(PIECES):
        pieces += (_load_queries(q + (LATENT - (LATENT >> piece)), HALF >> piece, OPERAND),)
    q_last.store(_load_queries(q + (LATENT - SMEM_Q_DIM), SMEM_Q_DIM, OPERAND))
    q_rope.store(_load_queries(q + LATENT, ROPE, COPY))
    return pieces


@gluon.jit
def _start_qk(
    pieces: gl.tuple, q_last: Shared, q_rope: Shared, left: Shared, right: Shared, rope: Shared
) -> gl.base_value:
    zeros = gl.zeros([HEADS, TILE], gl.float32, QK_LAYOUT)
    scores = hopper.warpgroup_mma(q_rope, rope.permute((1, 0)), zeros, use_acc=False, is_async=True)
    scores = hopper.warpgroup_mma(
        q_last, right.slice(HALF - SMEM_Q_DIM, SMEM_Q_DIM, 1).permute((1, 0)), scores, is_async=True
    )
    scores = hopper.warpgroup_mma(pieces[0], left.permute((1, 0)), scores, is_async=True)
    for piece in gl.static_range(1, PIECES):
        keys = right.slice(HALF - (LATENT >> piece), HALF >> piece, 1)
        scores = hopper.warpgroup_mma(pieces[piece], keys.permute((1, 0)), scores, is_async=True)
    return scores


@gluon.jit
def _qk_warpgroup(
    q: gl.tensor, positions: gl.tensor, q_last: Shared, q_rope: Shared, pipeline: gl.tuple, iterations: gl.tensor,
    scale: gl.tensor, HEAD_BLOCKS: gl.constexpr, TILES: gl.constexpr,
) -> None:  # fmt: skip
    """QK and softmax. A tile's P is signalled after the next QK is issued, so that PV overlaps the next softmax."""
    latents, ropes, rescales, kv_full, p_full, _ = pipeline
    for first in range(0, iterations, TILES):
        task_q, last = q + _task(first, TILES).to(gl.int64) * (HEADS * WIDTH), first + TILES - 1
        pieces = _stage_queries(task_q, q_last, q_rope)
        running_max = gl.full([HEADS], NO_SCORE, gl.float32, gl.SliceLayout(1, QK_LAYOUT))
        row_sum = gl.zeros([HEADS], gl.float32, gl.SliceLayout(1, QK_LAYOUT))
        for iteration in range(first, first + TILES):
            stage, tile_positions = iteration % STAGES, _tile_positions(positions, iteration, HEAD_BLOCKS, TILES)
            _wait(kv_full, iteration)
            hopper.fence_async_shared()
            rows = gl.load(tile_positions + gl.arange(0, TILE, gl.BlockedLayout([2], [32], [4], [0])))
            keys = latents.index(2 * stage), latents.index(2 * stage + 1), ropes.index(stage)
            scores = _start_qk(pieces, in_loop(q_last, iteration), in_loop(q_rope, iteration), *keys)
            mbarrier.arrive(p_full.index((iteration + STAGES - 1) % STAGES), pred=iteration > first)
            if iteration == last - 1 and iteration + 2 < iterations:
                head = gl.arange(0, HEADS, gl.BlockedLayout([1], [32], [4], [0]))
                pdl.prefetch_bulk(task_q + (gl.num_programs(0) * HEADS + head) * WIDTH, head * 0 + 2 * WIDTH)
            lowest = ptx.warp_uniform(gl.min(rows, 0))
            scores = hopper.warpgroup_mma_wait(0, deps=[scores])

            if lowest < 0:
                exists = gl.load(tile_positions + gl.arange(0, TILE, gl.SliceLayout(0, QK_LAYOUT))) >= 0
                scores = gl.where(exists[None, :], scores, float("-inf"))
            new_max = gl.maximum(running_max, gl.max(scores, 1) * scale)
            rescale, running_max = gl.exp2(running_max - new_max), new_max
            probabilities = gl.exp2(scores * scale - new_max[:, None])
            row_sum = row_sum * rescale + gl.sum(probabilities, 1)
            if iteration == last:
                inverse = gl.where(row_sum > 0, 1.0 / row_sum, 0.0)
                rescale, probabilities = rescale * inverse, probabilities * inverse[:, None]
            gl.thread_barrier()  # every warp has read the RoPE values
            ropes.index(stage).store(probabilities.to(gl.bfloat16))
            rescales.index(stage).store(rescale)
            hopper.fence_async_shared()
            gl.thread_barrier()
        mbarrier.arrive(p_full.index(last % STAGES))


@gluon.jit
def _load_rows(source: gl.tensor, mask: gl.tensor, WARPGROUP: gl.constexpr) -> gl.tuple:
    """All of a tile's positions, and those whose RoPE values this warpgroup fetches."""
    row, rope_row = gl.arange(0, TILE, gl.SliceLayout(1, COPY)), gl.arange(0, TILE // 2, gl.SliceLayout(1, COPY))
    return gl.load(source + row, mask, -1), gl.load(source + WARPGROUP * (TILE // 2) + rope_row, mask, -1)


@gluon.jit
def _copy(target: Shared, keys: gl.tensor, rows: gl.tensor) -> None:
    columns = gl.arange(0, target.shape[1], gl.SliceLayout(0, COPY))
    async_copy.async_copy_global_to_shared(
        target, (keys + rows * WIDTH)[:, None] + columns[None, :], (rows >= 0)[:, None]
    )


@gluon.jit
def _fetch(keys: gl.tensor, rows: gl.tuple, pipeline: gl.tuple, iteration: gl.tensor, WARPGROUP: gl.constexpr) -> None:
    latents, ropes, _, kv_full, _, p_empty = pipeline
    stage = iteration % STAGES
    _copy(latents.index(2 * stage + WARPGROUP), keys + WARPGROUP * HALF, rows[0])
    _wait(p_empty, iteration + STAGES)  # wait for the stage's previous use; a new mbarrier passes at once
    halves = ropes._reinterpret(gl.bfloat16, [2 * STAGES, TILE // 2, ROPE], SMEM_16BIT)
    _copy(halves.index(2 * stage + WARPGROUP), keys + LATENT, rows[1])
    async_copy.mbarrier_arrive(kv_full.index(stage), increment_count=False)


@gluon.jit
def _pv_warpgroup(
    keys: gl.tensor, positions: gl.tensor, out: gl.tensor, pipeline: gl.tuple, iterations: gl.tensor,
    HEAD_BLOCKS: gl.constexpr, TILES: gl.constexpr, WARPGROUP: gl.constexpr,
) -> None:  # fmt: skip
    latents, ropes, rescales, _, p_full, p_empty = pipeline
    for early in range(min(STAGES, iterations)):
        _fetch(
            keys, _load_rows(_tile_positions(positions, early, HEAD_BLOCKS, TILES), early >= 0, WARPGROUP), pipeline,
            early, WARPGROUP,
        )  # fmt: skip
    for first in range(0, iterations, TILES):
        acc = gl.zeros([HEADS, HALF], gl.float32, PV_LAYOUT)
        for iteration in range(first, first + TILES):
            stage, ahead = iteration % STAGES, iteration + STAGES
            rows = _load_rows(_tile_positions(positions, ahead, HEAD_BLOCKS, TILES), ahead < iterations, WARPGROUP)
            _wait(p_full, iteration)
            acc *= rescales.index(stage).load(gl.SliceLayout(1, PV_LAYOUT))[:, None]
            pending = hopper.warpgroup_mma(ropes.index(stage), latents.index(2 * stage + WARPGROUP), acc, is_async=True)
            acc = hopper.warpgroup_mma_wait(0, deps=[pending])
            gl.thread_barrier()
            mbarrier.arrive(p_empty.index(stage))
            if ahead < iterations:
                _fetch(keys, rows, pipeline, ahead, WARPGROUP)
        head = gl.arange(0, HEADS, gl.SliceLayout(1, PV_LAYOUT))
        column = gl.arange(0, HALF, gl.SliceLayout(0, PV_LAYOUT))
        task_out = out + _task(first, TILES).to(gl.int64) * (HEADS * LATENT) + WARPGROUP * HALF
        gl.store((task_out + head * LATENT)[:, None] + column[None, :], acc.to(gl.bfloat16))


@gluon.jit(do_not_specialize=["tasks"])
def _sparse_prefill(
    q: gl.tensor, keys: gl.tensor, positions: gl.tensor, out: gl.tensor, tasks: gl.tensor, scale: gl.tensor,
    HEAD_BLOCKS: gl.constexpr, TILES: gl.constexpr,
) -> None:  # fmt: skip
    latents = gl.allocate_shared_memory(gl.bfloat16, [2 * STAGES, TILE, HALF], SMEM_16BIT)
    ropes = gl.allocate_shared_memory(gl.bfloat16, [STAGES, TILE, ROPE], SMEM_16BIT)
    q_last = gl.allocate_shared_memory(gl.bfloat16, [HEADS, SMEM_Q_DIM], gl.NVMMASharedLayout(2 * SMEM_Q_DIM, 16))
    q_rope = gl.allocate_shared_memory(gl.bfloat16, [HEADS, ROPE], SMEM_16BIT)
    rescales = gl.allocate_shared_memory(gl.float32, [STAGES, HEADS], FLAT)
    kv_full = allocate_barriers(STAGES, 2 * 128)  # Every thread of the PV warpgroups arrives.
    p_full, p_empty = allocate_barriers(STAGES, 1), allocate_barriers(STAGES, 2)
    pipeline = latents, ropes, rescales, kv_full, p_full, p_empty
    iterations = gl.cdiv(tasks - gl.program_id(0), gl.num_programs(0)) * TILES
    gl.warp_specialize(
        [
            (_qk_warpgroup, (q, positions, q_last, q_rope, pipeline, iterations, scale, HEAD_BLOCKS, TILES)),
            (_pv_warpgroup, (keys, positions, out, pipeline, iterations, HEAD_BLOCKS, TILES, 0)),
            (_pv_warpgroup, (keys, positions, out, pipeline, iterations, HEAD_BLOCKS, TILES, 1)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[160, 160],
    )


class Sm90SparsePrefill(GatheredPrefill):
    name = "baton-sparse-prefill"
    head_block = HEADS.value

    def __init__(self, spec: AttentionSpec, workspace: Workspace) -> None:
        require_gpu(self.name, spec, HOPPER)
        require(self.name, spec.top_k > 0 and not spec.top_k % TILE.value, "a top-k of whole tiles", spec.top_k)
        super().__init__(spec, workspace)
        self.scale, self.num_sms = spec.scale * math.log2(math.e), sm_count(spec.device)

    def attend(self, q: torch.Tensor, keys: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        out, blocks = q.new_empty((*q.shape[:2], LATENT_DIM)), q.shape[1] // self.head_block
        tasks, tiles = len(q) * blocks, ceil_div(positions.shape[1], TILE.value)
        _sparse_prefill[(min(tasks, self.num_sms),)](q, keys, positions, out, tasks, self.scale, blocks, tiles)
        return out
