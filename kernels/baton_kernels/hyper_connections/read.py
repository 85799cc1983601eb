"""The kernels that turn the logits' partials into coefficients, and read the next sublayer's input from the streams.

`read_streams` has two CTAs per token, which both reduce the partials. One computes the input, while the other runs the
serial Sinkhorn iterations. `read_shifted` replaces it where the input is read with given weights. With many tokens
the Sinkhorn CTAs would take SMs from the bandwidth-bound ones, so `finish_logits` does their work beforehand.
"""

import triton
import triton.language as tl

from baton_kernels.common import pdl
from baton_kernels.common.partials import sum_partials
from baton_kernels.norm.gpu import row_columns, store_rms_norm


@triton.jit
def _inverse_sum(matrix: tl.tensor, eps: float, AXIS: tl.constexpr) -> tl.tensor:
    total = tl.sum(matrix, AXIS, keep_dims=True) + eps
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [total], tl.float32, is_pure=True, pack=1)


@triton.jit
def _sinkhorn(logits: tl.tensor, eps: float, iterations: int, LAST: tl.constexpr) -> tl.tensor:
    """The mixing matrices, which are in the last two dimensions."""
    mix = tl.exp(logits - tl.max(logits, LAST, keep_dims=True))
    mix = mix * _inverse_sum(mix, 0.0, LAST) + eps
    mix *= _inverse_sum(mix, eps, LAST - 1)
    for _ in range(1, iterations):
        mix *= _inverse_sum(mix, eps, LAST)
        mix *= _inverse_sum(mix, eps, LAST - 1)
    return mix


@triton.jit
def _store_coefficients(
    logits: tl.tensor, coefficients: tl.tensor, eps: float, sinkhorn_iters: int, STREAMS: tl.constexpr
) -> None:
    column = tl.arange(0, STREAMS)
    at = STREAMS * column[:, None] + column[None, :]
    tl.store(coefficients + column, 2 * tl.sigmoid(tl.gather(logits, STREAMS + column, 0)))
    mix = tl.gather(logits, 2 * STREAMS + tl.arange(0, STREAMS * STREAMS), 0).reshape(STREAMS, STREAMS)
    tl.store(coefficients + STREAMS + at, _sinkhorn(mix, eps, sinkhorn_iters, 1))


@triton.jit(do_not_specialize=["sinkhorn_iters"])
def read_streams(
    streams: tl.tensor, partials: tl.tensor, scale: tl.tensor, base: tl.tensor, coefficients: tl.tensor,
    weight: tl.tensor, norm_eps: float, eps: float, sinkhorn_iters: int, out: tl.tensor, values: tl.tensor,
    scales: tl.tensor, scale_stride: int, STREAMS: tl.constexpr, HIDDEN: tl.constexpr, LOGITS: tl.constexpr,
    PADDED_LOGITS: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    pdl.launch_dependents_early()
    token, column = tl.program_id(0).to(tl.int64), row_columns(HIDDEN)
    logit_index, split = tl.arange(0, PADDED_LOGITS), tl.arange(0, triton.next_power_of_2(SPLITS))[:, None]
    inside = (column < HIDDEN) & (tl.program_id(1) == 0)
    norm_weight = tl.load(weight + column, inside, 0.0)
    factor = tl.load(scale + tl.minimum(logit_index // STREAMS, 2), logit_index < LOGITS, 0.0)
    offset = tl.load(base + logit_index, logit_index < LOGITS, 0.0)
    pdl.wait_and_launch_dependents()

    sums = tl.load(partials + (token * SPLITS + split) * PADDED_LOGITS + logit_index[None, :], split < SPLITS, 0.0)
    rows: tl.tuple = ()
    for index in tl.static_range(STREAMS):
        rows += (tl.load(streams + (token * STREAMS + index) * HIDDEN + column, inside, 0.0),)
    sums = tl.sum(sums, 0)
    squares = tl.sum(tl.where(logit_index == PADDED_LOGITS - 1, sums, 0.0))
    logit = sums * tl.rsqrt(squares / (STREAMS * HIDDEN) + norm_eps) * factor + offset
    if coefficients is not None and tl.program_id(1) == 1:
        _store_coefficients(logit, coefficients + token * (STREAMS + STREAMS * STREAMS), eps, sinkhorn_iters, STREAMS)
        return
    pre_weights = tl.sigmoid(logit) + eps
    x = tl.zeros(column.shape, tl.float32)
    for index in tl.static_range(STREAMS):
        x += tl.sum(tl.where(logit_index == index, pre_weights, 0.0)) * rows[index]
    store_rms_norm(
        x.to(out.dtype.element_ty).to(tl.float32), norm_weight, norm_eps, out, values, scales, scale_stride, HIDDEN
    )


@triton.jit(do_not_specialize=["sinkhorn_iters"])
def read_shifted(
    streams: tl.tensor, read: tl.tensor, weight: tl.tensor, norm_eps: float, out: tl.tensor, values: tl.tensor,
    scales: tl.tensor, scale_stride: int, partials: tl.tensor, scale: tl.tensor, base: tl.tensor,
    coefficients: tl.tensor, next_read: tl.tensor, eps: float, sinkhorn_iters: int, PADDED_LOGITS: tl.constexpr,
    SPLITS: tl.constexpr, STREAMS: tl.constexpr, HIDDEN: tl.constexpr,
) -> None:  # fmt: skip
    """A token's first CTA reads the input. Its second, if there are `partials`, computes the coefficients."""
    token = tl.program_id(0).to(tl.int64)
    pdl.wait_and_launch_dependents()
    if tl.program_id(1) == 0:
        column = row_columns(HIDDEN)
        x = tl.zeros(column.shape, tl.float32)
        for index in tl.static_range(STREAMS):
            row = tl.load(streams + (token * STREAMS + index) * HIDDEN + column, column < HIDDEN, 0.0)
            x += tl.load(read + token * STREAMS + index) * row
        x = x.to(out.dtype.element_ty).to(tl.float32)
        store_rms_norm(
            x, tl.load(weight + column, column < HIDDEN, 0.0), norm_eps, out, values, scales, scale_stride, HIDDEN
        )
    elif partials is not None:
        logit_index, split = tl.arange(0, PADDED_LOGITS), tl.arange(0, triton.next_power_of_2(SPLITS))[:, None]
        is_logit = logit_index < (2 + STREAMS) * STREAMS
        first = partials + (token * SPLITS + split) * PADDED_LOGITS
        sums = tl.sum(tl.load(first + logit_index[None, :], split < SPLITS, 0.0), 0)
        squares = tl.sum(tl.where(logit_index == PADDED_LOGITS - 1, sums, 0.0))
        factor = tl.load(scale + tl.minimum(logit_index // STREAMS, 2), is_logit, 0.0)
        logit = sums * tl.rsqrt(squares / (STREAMS * HIDDEN) + norm_eps) * factor + tl.load(
            base + logit_index, is_logit, 0.0
        )
        tl.store(next_read + token * STREAMS + logit_index, tl.sigmoid(logit) + eps, logit_index < STREAMS)
        _store_coefficients(logit, coefficients + token * (STREAMS + STREAMS * STREAMS), eps, sinkhorn_iters, STREAMS)


@triton.jit(do_not_specialize=["tokens", "splits", "sinkhorn_iters"])
def finish_logits(
    partials: tl.tensor, scale: tl.tensor, base: tl.tensor, read: tl.tensor, coefficients: tl.tensor, tokens: int,
    splits: int, norm_eps: float, eps: float, sinkhorn_iters: int, STREAMS: tl.constexpr, HIDDEN: tl.constexpr,
    PADDED_LOGITS: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """Reduce the partial logits of a few tokens, and store their read weights and coefficients."""
    token = tl.minimum(tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tokens - 1)[:, None, None]
    column = tl.arange(0, STREAMS)[None, None, :]
    entry = STREAMS * tl.arange(0, STREAMS)[None, :, None] + column
    first = partials + token * splits * PADDED_LOGITS
    pdl.wait_and_launch_dependents()
    squares = sum_partials(first + PADDED_LOGITS - 1, True, splits, PADDED_LOGITS)
    norm = tl.rsqrt(squares / (STREAMS * HIDDEN) + norm_eps)
    logits: tl.tuple = ()
    for kind in tl.static_range(1 if coefficients is None else 3):  # to read, to write and to mix
        at = kind * STREAMS + (entry if kind == 2 else column)
        sums = sum_partials(first + at, True, splits, PADDED_LOGITS)
        logits += (sums * norm * tl.load(scale + kind) + tl.load(base + at),)
    tl.store(read + token * STREAMS + column, tl.sigmoid(logits[0]) + eps)
    if coefficients is not None:
        coefficients += token * (STREAMS + STREAMS * STREAMS)
        tl.store(coefficients + column, 2 * tl.sigmoid(logits[1]))
        tl.store(coefficients + STREAMS + entry, _sinkhorn(logits[2], eps, sinkhorn_iters, 2))
