"""Hyper-connections in two launches.

The first cuts the streams into columns, so that few tokens still fill the card. It writes them, and leaves each
stretch's part of the logits. The second takes a token at a time, adds up the parts and reads the block's input.
"""

import torch
import triton
import triton.language as tl

from baton_kernels import chain
from baton_kernels.dense.interface import Activations
from baton_kernels.dense.rowwise import empty_activations, row_columns, store_normalised
from baton_kernels.hyper.interface import Connection, Residual
from baton_kernels.spec import UnsupportedError

FEW_TOKENS = 256
FEW_TILE, MANY_TILE = (16, 64), (64, 32)  # tokens, and columns of each stream
FEW_PARTS, MANY_PARTS = 64, 8  # at most


@triton.jit
def _by_columns(rows: tl.tuple, eps: float) -> tl.tuple:
    total = eps + rows[0]
    for index in tl.static_range(1, len(rows)):
        total += rows[index]
    inverse = 1 / total
    return [row * inverse for row in rows]


@triton.jit
def _shares(logits: tl.tensor, eps: float, rounds: int, N: tl.constexpr) -> tl.tuple:
    """`write` and the rows of `mix`, each [tokens, N]. A thread holds a token's whole matrix."""
    logits += tl.arange(0, N)[None, :]
    write = 2 * tl.sigmoid(chain.load_early(logits + N))
    rows: tl.tuple = ()
    for index in tl.static_range(N):
        row = chain.load_early(logits + (2 + index) * N)
        row = tl.exp(row - tl.max(row, 1)[:, None])
        rows += (row / tl.sum(row, 1)[:, None] + eps,)
    rows = _by_columns(rows, eps)
    for _ in range(1, rounds):
        rows = _by_columns([each * (1 / (tl.sum(each, 1) + eps))[:, None] for each in rows], eps)
    return write, rows


@triton.jit(do_not_specialize=["tokens", "rounds"])
def _write_streams(
    old: tl.tensor, token_stride: int, stream_stride: int, y: tl.tensor, logits: tl.tensor, new: tl.tensor,
    matrix: tl.tensor, parts: tl.tensor, tokens: int, eps: float, rounds: int, N: tl.constexpr, HIDDEN: tl.constexpr,
    LOGITS: tl.constexpr, PLACES: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """A part has PLACES values for each token: the products, and in the last place the sum of squares."""
    own = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    token = tl.minimum(own, tokens - 1).to(tl.int64)
    first, stream = tl.program_id(0) * SPAN, tl.arange(0, N)[None, :, None]
    chain.prefetch_rows(matrix + first, HIDDEN, N * LOGITS, min(COLUMNS, HIDDEN - first))
    if y is not None:  # a block ran since the logits were written, so the shares need not wait
        write, mix = _shares(logits + token[:, None] * (2 * N + N * N), eps, rounds, N)
    chain.follow()

    PRECISION: tl.constexpr = "ieee" if new.dtype.element_ty.is_fp32() else "tf32"
    place, flat = tl.arange(0, PLACES)[None, :], tl.arange(0, N * COLUMNS)[:, None]
    old += token[:, None, None] * token_stride
    products, squares = tl.zeros([TOKENS, PLACES], tl.float32), tl.zeros([TOKENS], tl.float32)
    for start in range(0, SPAN, COLUMNS):
        column = first + start + tl.arange(0, COLUMNS)[None, None, :]
        inside = column < HIDDEN
        along = first + start + flat % COLUMNS
        at = (place * N + flat // COLUMNS) * HIDDEN + along
        weights = tl.load(matrix + at, (place < LOGITS) & (along < HIDDEN), 0.0)
        if y is None:
            streams = tl.load(old + stream * stream_stride + column, inside, 0.0)
        else:
            streams = write[:, :, None] * tl.load(y + token[:, None, None] * HIDDEN + column, inside, 0.0)
            for index in tl.static_range(N):
                streams += mix[index][:, :, None] * tl.load(old + index * stream_stride + column, inside, 0.0)
        streams = streams.to(new.dtype.element_ty)
        tl.store(new + (token[:, None, None] * N + stream) * HIDDEN + column, streams, inside)
        values = streams.to(tl.float32).reshape(TOKENS, N * COLUMNS)
        products = tl.dot(values, weights, products, input_precision=PRECISION)
        squares += tl.sum(values * values, 1)
    parts += (token[:, None] * tl.num_programs(0) + tl.program_id(0)) * PLACES + place
    tl.store(parts, tl.where(place == PLACES - 1, squares[:, None], products), own[:, None] < tokens)


@triton.jit
def _read_streams(
    streams: tl.tensor, parts: tl.tensor, scale: tl.tensor, base: tl.tensor, logits: tl.tensor, weight: tl.tensor,
    norm_eps: float, eps: float, out: tl.tensor, values: tl.tensor, scales: tl.tensor, pitch: int,
    N: tl.constexpr, HIDDEN: tl.constexpr, LOGITS: tl.constexpr, PLACES: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    token, column = tl.program_id(0).to(tl.int64), row_columns(HIDDEN)
    place, part = tl.arange(0, PLACES), tl.arange(0, triton.next_power_of_2(PARTS))[:, None]
    gain = tl.load(weight + column, column < HIDDEN, 0.0)
    factor = tl.load(scale + tl.minimum(place // N, 2), place < LOGITS, 0.0)
    offset = tl.load(base + place, place < LOGITS, 0.0)
    chain.follow()

    sums = tl.load(parts + (token * PARTS + part) * PLACES + place[None, :], part < PARTS, 0.0)
    rows: tl.tuple = ()
    for index in tl.static_range(N):
        rows += (tl.load(streams + (token * N + index) * HIDDEN + column, column < HIDDEN, 0.0),)
    sums = tl.sum(sums, 0)
    squares = tl.sum(tl.where(place == PLACES - 1, sums, 0.0))
    logit = sums * tl.rsqrt(squares / (N * HIDDEN) + norm_eps) * factor + offset
    tl.store(logits + token * LOGITS + place, logit, place < LOGITS)
    shares = tl.sigmoid(logit) + eps
    x = tl.zeros(column.shape, tl.float32)
    for index in tl.static_range(N):
        x += tl.sum(tl.where(place == index, shares, 0.0)) * rows[index]
    store_normalised(x.to(out.dtype.element_ty).to(tl.float32), gain, norm_eps, out, values, scales, pitch, HIDDEN)


class TritonHyper:
    name = "triton"

    def __init__(self, device: torch.device, streams: int, fp8: bool) -> None:
        if streams not in (2, 4):
            raise UnsupportedError(f"on a GPU, hyper-connections have 2 or 4 streams, not {streams}")
        self._fp8, self._overlaps = fp8, chain.overlaps(device)

    def advance(
        self, residual: Residual, y: torch.Tensor | None, connection: Connection
    ) -> tuple[Residual, Activations]:
        old, norm, logit_count = residual.streams, connection.norm, len(connection.matrix)
        tokens, count, hidden = old.shape
        (rows, columns), most_parts = (FEW_TILE, FEW_PARTS) if tokens <= FEW_TOKENS else (MANY_TILE, MANY_PARTS)
        span = columns * triton.cdiv(hidden, columns * most_parts)
        places, part_count = max(16, triton.next_power_of_2(logit_count + 1)), triton.cdiv(hidden, span)
        new, logits = old.new_empty(old.shape), old.new_empty((tokens, logit_count), dtype=torch.float32)
        parts = logits.new_empty((tokens, part_count, places))
        _write_streams[part_count, triton.cdiv(tokens, rows)](
            old, *old.stride()[:2], y, residual.logits, new, connection.matrix, parts, tokens, connection.eps,
            connection.sinkhorn_rounds, count, hidden, logit_count, places, rows, columns, span,
            num_stages=2, launch_pdl=self._overlaps,
        )  # fmt: skip
        x, targets = empty_activations(tokens, hidden, new, self._fp8)
        _read_streams[(tokens,)](
            new, parts, connection.scale, connection.base, logits, norm.weight, norm.eps, connection.eps, *targets,
            count, hidden, logit_count, places, part_count, num_warps=8, launch_pdl=self._overlaps,
        )  # fmt: skip
        return Residual(new, logits), x
