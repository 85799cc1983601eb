"""The kernels that write a sublayer's output into the streams, on any GPU.

`write_streams` also computes the next connection's logits, as a split-K GEMM. A CTA takes a tile of tokens and a range
of hidden columns, so that a few tokens still fill the GPU.
"""

import triton
import triton.language as tl

from baton_kernels.common import pdl, ptx


@triton.jit
def _load_columns(
    old: tl.tensor, stream_stride: tl.tensor, matrix: tl.tensor, start: tl.tensor, STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr, LOGITS: tl.constexpr, PADDED_LOGITS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """For each stream, its old values [tokens, COLUMNS] and its weights [PADDED_LOGITS, COLUMNS]."""
    logit, column = tl.arange(0, PADDED_LOGITS)[:, None], start + tl.arange(0, COLUMNS)[None, :]
    streams: tl.tuple = ()
    weights: tl.tuple = ()
    for index in tl.static_range(STREAMS):
        streams += (tl.load(old + index * stream_stride + column, column < HIDDEN, 0.0, cache_modifier=".cg"),)
        rows = matrix + (logit * STREAMS + index) * HIDDEN
        weights += (tl.load(rows + column, (logit < LOGITS) & (column < HIDDEN), 0.0),)
    return streams, weights


@triton.jit(do_not_specialize=["tokens"])
def write_streams(
    old: tl.tensor, token_stride: int, stream_stride: int, y: tl.tensor, coefficients: tl.tensor, new: tl.tensor,
    matrix: tl.tensor, partials: tl.tensor, tokens: int, STREAMS: tl.constexpr, HIDDEN: tl.constexpr,
    LOGITS: tl.constexpr, PADDED_LOGITS: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
    SPLIT_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A partial has PADDED_LOGITS values per token: the unnormalized logits, and in the last one the sum of squares."""
    PRECISION: tl.constexpr = "ieee" if new.dtype.element_ty.is_fp32() else "tf32"
    token_index = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    token = tl.minimum(token_index, tokens - 1).to(tl.int64)[:, None]
    coefs: tl.tuple = ()
    if y is None:
        pdl.wait_and_launch_dependents()
    else:  # a sublayer has run since the streams and coefficients were written, so only `y` needs the PDL wait
        for index in tl.static_range(STREAMS + STREAMS * STREAMS):
            coefs += (pdl.load_before_wait(coefficients + token * (STREAMS + STREAMS * STREAMS) + index),)
    acc, squares = tl.zeros([PADDED_LOGITS, TOKENS], tl.float32), tl.zeros([TOKENS, COLUMNS], tl.float32)
    for step in tl.range(0, SPLIT_COLUMNS, COLUMNS, num_stages=1):
        start = tl.program_id(0) * SPLIT_COLUMNS + step
        column = start + tl.arange(0, COLUMNS)[None, :]
        olds, weights = _load_columns(
            old + token * token_stride, stream_stride, matrix, start, STREAMS, HIDDEN, LOGITS, PADDED_LOGITS, COLUMNS
        )
        if y is not None:
            if step == 0:
                pdl.wait_and_launch_dependents()
            result = tl.load(y + token * HIDDEN + column, column < HIDDEN, 0.0)
        for stream in tl.static_range(STREAMS):
            values = olds[stream]
            if y is not None:
                values = coefs[stream] * result
                for index in tl.static_range(STREAMS):
                    values += coefs[(1 + index) * STREAMS + stream] * olds[index]
            tl.store(new + (token * STREAMS + stream) * HIDDEN + column, values, column < HIDDEN)
            values = ptx.opaque(values.to(tl.float32))  # or every warp that needs it for the MMA would recompute it
            acc = tl.dot(weights[stream], values.T, acc, input_precision=PRECISION)
            squares += values * values
    logit = tl.arange(0, PADDED_LOGITS)[None, :]
    partials += (token * tl.num_programs(0) + tl.program_id(0)) * PADDED_LOGITS + logit
    tl.store(
        partials,
        tl.where(logit == PADDED_LOGITS - 1, tl.sum(squares, 1)[:, None], acc.T),
        token_index[:, None] < tokens,
    )


@triton.jit
def write_only(
    old: tl.tensor, token_stride: int, stream_stride: int, y: tl.tensor, coefficients: tl.tensor, new: tl.tensor,
    STREAMS: tl.constexpr, HIDDEN: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token, stream = tl.program_id(0).to(tl.int64), tl.arange(0, STREAMS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    coefficients += token * (STREAMS + STREAMS * STREAMS)
    values = tl.load(coefficients + stream) * tl.load(y + token * HIDDEN + column, column < HIDDEN, 0.0)
    for index in tl.static_range(STREAMS):
        row = tl.load(old + token * token_stride + index * stream_stride + column, column < HIDDEN, 0.0)
        values += tl.load(coefficients + (1 + index) * STREAMS + stream) * row
    tl.store(new + (token * STREAMS + stream) * HIDDEN + column, values, column < HIDDEN)
