"""Hopper's update of the residual streams for many tokens. The same pass over memory computes the mixing logits.

A CTA takes 64 tokens and loops over the hidden columns, 64 at a time. A producer warp does all the loads and stores
with TMA, through a three-stage pipeline. The new streams replace the old ones in shared memory, where both the logits'
WGMMAs and the store read them. A small kernel first splits the float32 matrix into a high and a low bfloat16 part,
which together keep more of its bits than TF32.
"""

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import shared_memory_descriptor as Shared
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor as TmaDescriptor

from baton_kernels.arithmetic import ceil_div
from baton_kernels.common import pdl
from baton_kernels.common.tma import allocate_barriers, tma_descriptor
from baton_kernels.hyper_connections.interface import ResidualStreams

TILE = gl.constexpr(64)  # tokens, and columns
PADDED_LOGITS = gl.constexpr(32)
MATRIX_COLUMNS = gl.constexpr(4096)  # per CTA of `_split_matrix`
STAGES, WARPS = gl.constexpr(3), 8


@triton.jit
def _split_matrix(matrix: tl.tensor, parts: tl.tensor, WIDTH: tl.constexpr, LOGITS: tl.constexpr) -> None:
    """Row i of `matrix` becomes rows 2i and 2i + 1 of `parts`. The rows of padding are zeros."""
    logit, column = tl.program_id(1), tl.program_id(0) * MATRIX_COLUMNS + tl.arange(0, MATRIX_COLUMNS)
    weights = tl.load(matrix + logit * WIDTH + column, (logit < LOGITS) & (column < WIDTH), 0.0)
    high = weights.to(tl.bfloat16)
    pdl.wait_and_launch_dependents()
    tl.store(parts + 2 * logit * WIDTH + column, high, column < WIDTH)
    tl.store(parts + (2 * logit + 1) * WIDTH + column, weights - high.to(tl.float32), column < WIDTH)


@gluon.jit
def _load_stage(
    sources: gl.tuple, tiles: Shared, full: Shared, stage: gl.tensor, row: gl.tensor, column: gl.tensor,
    STREAMS: gl.constexpr, HIDDEN: gl.constexpr,
) -> None:  # fmt: skip
    """A stage's tiles are the streams, the sublayer's output, and then the matrix's parts for each stream."""
    old, y, parts = sources
    barrier, first = full.index(stage), stage * (2 * STREAMS + 1)
    mbarrier.expect(barrier, (2 * STREAMS + 1) * y.block_type.nbytes)
    for stream in gl.static_range(STREAMS):
        at = stream * HIDDEN + column
        tma.async_copy_global_to_shared(old, [row, at], barrier, tiles.index(first + stream))
        tma.async_copy_global_to_shared(parts, [0, at], barrier, tiles.index(first + STREAMS + 1 + stream))
    tma.async_copy_global_to_shared(y, [row, column], barrier, tiles.index(first + STREAMS))


@gluon.jit
def _producer(
    sources: gl.tuple, new: TmaDescriptor, pipeline: gl.tuple, start: gl.tensor, iterations: gl.tensor,
    STREAMS: gl.constexpr, HIDDEN: gl.constexpr,
) -> None:  # fmt: skip
    """Stores each stage that the consumers are done with, and then refills it."""
    tiles, full, done = pipeline
    row = gl.program_id(1) * TILE
    for early in range(min(STAGES, iterations)):
        _load_stage(sources, tiles, full, early, row, start + early * TILE, STREAMS, HIDDEN)
    for iteration in range(iterations):
        stage, column = iteration % STAGES, start + iteration * TILE
        mbarrier.wait(done.index(stage), iteration // STAGES & 1)
        for stream in gl.static_range(STREAMS):
            tile = tiles.index(stage * (2 * STREAMS + 1) + stream)
            tma.async_copy_shared_to_global(new, [row, stream * HIDDEN + column], tile)
        tma.store_wait(0)
        if iteration + STAGES < iterations:
            _load_stage(sources, tiles, full, stage, row, column + STAGES * TILE, STREAMS, HIDDEN)


@gluon.jit
def _consumers(
    pipeline: gl.tuple, coefficients: gl.tensor, partials: gl.tensor, tokens: gl.tensor, iterations: gl.tensor,
    STREAMS: gl.constexpr,
) -> None:  # fmt: skip
    # A thread has one token, and so one set of coefficients.
    BY_TOKEN: gl.constexpr = gl.BlockedLayout([1, 8], [32, 1], [2, gl.num_warps() // 2], [0, 1])
    WARPGROUPS: gl.constexpr = gl.num_warps() // 4
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, WARPGROUPS], [16, 2 * PADDED_LOGITS // WARPGROUPS, 16])
    tiles, full, done = pipeline
    row = gl.program_id(1) * TILE
    token = gl.minimum(row + gl.arange(0, TILE, gl.SliceLayout(1, BY_TOKEN)), tokens - 1)
    coefs: gl.tuple = ()
    for index in gl.static_range(STREAMS + STREAMS * STREAMS):
        coefs += (gl.load(coefficients + token * (STREAMS + STREAMS * STREAMS) + index)[:, None],)

    acc, squares = gl.zeros([TILE, 2 * PADDED_LOGITS], gl.float32, MMA), gl.zeros([TILE, TILE], gl.float32, BY_TOKEN)
    for iteration in range(iterations):
        stage = iteration % STAGES
        first = stage * (2 * STREAMS + 1)
        mbarrier.wait(full.index(stage), iteration // STAGES & 1)
        inputs: gl.tuple = ()
        for index in gl.static_range(STREAMS + 1):
            inputs += (tiles.index(first + index).load(BY_TOKEN).to(gl.float32),)
        for stream in gl.static_range(STREAMS):
            values = coefs[stream] * inputs[STREAMS]
            for index in gl.static_range(STREAMS):
                values += coefs[(1 + index) * STREAMS + stream] * inputs[index]
            tiles.index(first + stream).store(values.to(tiles.dtype))
            squares += values * values
        hopper.fence_async_shared()
        gl.thread_barrier()
        for stream in gl.static_range(STREAMS):
            transposed = tiles.index(first + STREAMS + 1 + stream).permute((1, 0))
            acc = hopper.warpgroup_mma(tiles.index(first + stream), transposed, acc, is_async=True)
        acc = hopper.warpgroup_mma_wait(0, deps=[acc])
        gl.thread_barrier()
        mbarrier.arrive(done.index(stage))

    logits = gl.sum(acc.reshape(TILE, PADDED_LOGITS, 2), 2)
    BY_LOGIT: gl.constexpr = logits.type.layout
    total = gl.convert_layout(gl.sum(squares, 1), gl.SliceLayout(1, BY_LOGIT))[:, None]
    logit = gl.arange(0, PADDED_LOGITS, gl.SliceLayout(0, BY_LOGIT))[None, :]
    out_token = row + gl.arange(0, TILE, gl.SliceLayout(1, BY_LOGIT))[:, None]
    at = (out_token * gl.num_programs(0) + gl.program_id(0)) * PADDED_LOGITS + logit
    gl.store(partials + at, gl.where(logit == PADDED_LOGITS - 1, total, logits), out_token < tokens)


@gluon.jit(do_not_specialize=["tokens", "split_columns"])
def _write_streams_sm90(
    old: TmaDescriptor, y: TmaDescriptor, new: TmaDescriptor, parts: TmaDescriptor, coefficients: gl.tensor,
    partials: gl.tensor, tokens: gl.tensor, split_columns: gl.tensor, STREAMS: gl.constexpr, HIDDEN: gl.constexpr,
) -> None:  # fmt: skip
    tiles = gl.allocate_shared_memory(y.dtype, [STAGES * (2 * STREAMS + 1), TILE, TILE], y.layout)
    pipeline = tiles, allocate_barriers(STAGES, 1), allocate_barriers(STAGES, 1)
    hopper.fence_async_shared()
    start = gl.program_id(0) * split_columns
    iterations = min(split_columns, HIDDEN - start) // TILE
    pdl.wait_and_launch_dependents()
    gl.warp_specialize(
        [
            (_consumers, (pipeline, coefficients, partials, tokens, iterations, STREAMS)),
            (_producer, ((old, y, parts), new, pipeline, start, iterations, STREAMS, HIDDEN)),
        ],
        worker_num_warps=[1],
        worker_num_regs=[40],
    )


def supports(streams: torch.Tensor) -> bool:
    return streams.dtype == torch.bfloat16 and streams.is_contiguous() and streams.shape[2] % TILE.value == 0


def write_with_logits(
    residual: ResidualStreams, y: torch.Tensor, matrix: torch.Tensor, num_sms: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The new streams, and the logits' partials as `write.py` lays them out."""
    old = residual.streams
    tokens, count, hidden = old.shape
    token_tiles = ceil_div(tokens, TILE.value)
    split_columns = TILE.value * ceil_div(hidden // TILE.value, max(num_sms // token_tiles, 1))
    splits = ceil_div(hidden, split_columns)
    new, partials = torch.empty_like(old), old.new_empty((tokens, splits, PADDED_LOGITS.value), dtype=torch.float32)
    parts = old.new_empty(2 * PADDED_LOGITS.value, count * hidden)
    _split_matrix[ceil_div(count * hidden, MATRIX_COLUMNS.value), PADDED_LOGITS.value](
        matrix, parts, count * hidden, len(matrix), launch_pdl=True
    )
    descriptors = (tma_descriptor(each.view(len(each), -1), TILE.value, TILE.value) for each in (old, y, new, parts))
    _write_streams_sm90[splits, token_tiles](
        *descriptors, residual.coefficients, partials, tokens, split_columns, count, hidden,
        num_warps=WARPS, launch_pdl=True,
    )  # fmt: skip
    return new, partials
