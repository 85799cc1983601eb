"""Hopper's update of the residual streams for many tokens. The same pass over memory computes the mixing logits.

A CTA takes 64 tokens and loops over the hidden columns, 64 at a time, with TMA loading the old streams and the
sublayer's output two iterations ahead. The new streams replace the old ones in shared memory, where both the TMA store
and the logits' WGMMAs read them. The float32 matrix is split into a high and a low bfloat16 part, which together keep
more of its bits than TF32.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import shared_memory_descriptor as Shared
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor as TmaDescriptor

from baton_kernels.arithmetic import ceil_div
from baton_kernels.common import pdl
from baton_kernels.common.tma import tma_descriptor
from baton_kernels.hyper_connections.interface import ResidualStreams

TILE = gl.constexpr(64)  # tokens, and columns
PADDED_LOGITS = gl.constexpr(32)
STAGES, WARPS = gl.constexpr(3), 8


@gluon.jit
def _load_stage(
    old: TmaDescriptor, y: TmaDescriptor, tiles: Shared, full: Shared, stage: gl.tensor, row: gl.tensor,
    column: gl.tensor, wanted: gl.tensor, STREAMS: gl.constexpr, HIDDEN: gl.constexpr,
) -> None:  # fmt: skip
    barrier, first = full.index(stage), stage * (STREAMS + 1)
    mbarrier.expect(barrier, (STREAMS + 1) * y.block_type.nbytes, pred=wanted)
    for stream in gl.static_range(STREAMS):
        target = tiles.index(first + stream)
        tma.async_copy_global_to_shared(old, [row, stream * HIDDEN + column], barrier, target, wanted)
    tma.async_copy_global_to_shared(y, [row, column], barrier, tiles.index(first + STREAMS), wanted)


@gluon.jit
def _load_weights(
    matrix: gl.tensor, tile: gl.tensor, STREAMS: gl.constexpr, HIDDEN: gl.constexpr, LOGITS: gl.constexpr
) -> gl.tuple:
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    logit = gl.arange(0, PADDED_LOGITS, gl.SliceLayout(1, LAYOUT))[:, None]
    at = logit * (STREAMS * HIDDEN) + tile * TILE + gl.arange(0, TILE, gl.SliceLayout(0, LAYOUT))[None, :]
    weights: gl.tuple = ()
    for stream in gl.static_range(STREAMS):
        weights += (gl.load(matrix + stream * HIDDEN + at, logit < LOGITS, 0.0),)
    return weights


@gluon.jit(do_not_specialize=["tokens", "split_columns"])
def _write_streams_sm90(
    old: TmaDescriptor, y: TmaDescriptor, new: TmaDescriptor, coefficients: gl.tensor, matrix: gl.tensor,
    partials: gl.tensor, tokens: gl.tensor, split_columns: gl.tensor, STREAMS: gl.constexpr, HIDDEN: gl.constexpr,
    LOGITS: gl.constexpr,
) -> None:  # fmt: skip
    # A thread has one token, and so one set of coefficients.
    BY_TOKEN: gl.constexpr = gl.BlockedLayout([1, 8], [32, 1], [2, gl.num_warps() // 2], [0, 1])
    WARPGROUPS: gl.constexpr = gl.num_warps() // 4
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, WARPGROUPS], [16, 2 * PADDED_LOGITS // WARPGROUPS, 16])
    tiles = gl.allocate_shared_memory(y.dtype, [STAGES * (STREAMS + 1), TILE, TILE], y.layout)
    parts = gl.allocate_shared_memory(y.dtype, [STREAMS, 2 * PADDED_LOGITS, TILE], y.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
    hopper.fence_async_shared()
    row, start = gl.program_id(1) * TILE, gl.program_id(0) * split_columns
    end = min(start + split_columns, HIDDEN)
    weights = _load_weights(matrix, start // TILE, STREAMS, HIDDEN, LOGITS)
    pdl.wait_and_launch_dependents()
    for stage in gl.static_range(STAGES):
        _load_stage(old, y, tiles, full, stage, row, start + stage * TILE, start + stage * TILE < end, STREAMS, HIDDEN)
    token = gl.minimum(row + gl.arange(0, TILE, gl.SliceLayout(1, BY_TOKEN)), tokens - 1)
    coefs: gl.tuple = ()
    for index in gl.static_range(STREAMS + STREAMS * STREAMS):
        coefs += (gl.load(coefficients + token * (STREAMS + STREAMS * STREAMS) + index)[:, None],)

    acc, squares = gl.zeros([TILE, 2 * PADDED_LOGITS], gl.float32, MMA), gl.zeros([TILE, TILE], gl.float32, BY_TOKEN)
    for iteration in range((end - start) // TILE):
        current, column = iteration % STAGES, start + iteration * TILE
        first = current * (STREAMS + 1)
        for stream in gl.static_range(STREAMS):
            high = weights[stream].to(y.dtype)
            low = (weights[stream] - high.to(gl.float32)).to(y.dtype)
            parts.index(stream).store(gl.join(high, low).permute(0, 2, 1).reshape(2 * PADDED_LOGITS, TILE))
        weights = _load_weights(matrix, min(column + TILE, HIDDEN - TILE) // TILE, STREAMS, HIDDEN, LOGITS)
        mbarrier.wait(full.index(current), iteration // STAGES & 1)
        inputs: gl.tuple = ()
        for index in gl.static_range(STREAMS + 1):
            inputs += (tiles.index(first + index).load(BY_TOKEN).to(gl.float32),)
        for stream in gl.static_range(STREAMS):
            values = coefs[stream] * inputs[STREAMS]
            for index in gl.static_range(STREAMS):
                values += coefs[(1 + index) * STREAMS + stream] * inputs[index]
            tiles.index(first + stream).store(values.to(y.dtype))
            squares += values * values
        hopper.fence_async_shared()
        gl.thread_barrier()
        for stream in gl.static_range(STREAMS):
            tma.async_copy_shared_to_global(new, [row, stream * HIDDEN + column], tiles.index(first + stream))
        for stream in gl.static_range(STREAMS):
            transposed = parts.index(stream).permute((1, 0))
            acc = hopper.warpgroup_mma(tiles.index(first + stream), transposed, acc, is_async=True)
        acc = hopper.warpgroup_mma_wait(0, deps=[acc])
        # The previous stage is refilled, because the TMA store is still reading the current one.
        tma.store_wait(STREAMS)
        gl.thread_barrier()
        ahead, free = column + (STAGES - 1) * TILE, (current + STAGES - 1) % STAGES
        _load_stage(old, y, tiles, full, free, row, ahead, (iteration > 0) & (ahead < end), STREAMS, HIDDEN)

    logits = gl.sum(acc.reshape(TILE, PADDED_LOGITS, 2), 2)
    BY_LOGIT: gl.constexpr = logits.type.layout
    total = gl.convert_layout(gl.sum(squares, 1), gl.SliceLayout(1, BY_LOGIT))[:, None]
    logit = gl.arange(0, PADDED_LOGITS, gl.SliceLayout(0, BY_LOGIT))[None, :]
    out_token = row + gl.arange(0, TILE, gl.SliceLayout(1, BY_LOGIT))[:, None]
    at = (out_token * gl.num_programs(0) + gl.program_id(0)) * PADDED_LOGITS + logit
    gl.store(partials + at, gl.where(logit == PADDED_LOGITS - 1, total, logits), out_token < tokens)
    tma.store_wait(0)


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
    descriptors = (tma_descriptor(each.view(tokens, -1), TILE.value, TILE.value) for each in (old, y, new))
    _write_streams_sm90[splits, token_tiles](
        *descriptors, residual.coefficients, matrix, partials, tokens, split_columns, count, hidden, len(matrix),
        num_warps=WARPS, launch_pdl=True,
    )  # fmt: skip
    return new, partials
