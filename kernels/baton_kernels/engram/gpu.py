"""Engram on a GPU.

The newest token and the drafts exist only on the device, so the n-grams are hashed there. `_gather` then reads the rows
from pinned host memory. It runs on a side stream, with few CTAs, so that the earlier layers hide the PCIe latency and
keep most of the SMs.
"""

import torch
import triton
import triton.language as tl

from baton_kernels.arithmetic import ceil_div
from baton_kernels.attention.compressed.layout import PagedRows
from baton_kernels.batch import Batch
from baton_kernels.common.device import sm_count
from baton_kernels.engram import interface
from baton_kernels.engram.interface import EmbeddingTable, NgramHash, PendingEmbeddings

GROUP, MIN_GATE_LOGIT = tl.constexpr(interface.TABLE_GROUP), tl.constexpr(interface.MIN_GATE_LOGIT)
HASH_TOKENS = 32  # per CTA
GATHER_ROWS = 32  # per iteration of a CTA
SMS_PER_GATHER_CTA = 4
STEP_ARGUMENTS = ["tokens", "positions", "sequences", "count"]


@triton.jit
def _history_pointers(
    history: tl.tensor, table: tl.tensor, width: int, sequence: tl.tensor, position: tl.tensor, PAGE_ROWS: tl.constexpr
) -> tl.tensor:
    page = tl.load(table + sequence * width + position // PAGE_ROWS % width, position >= 0, 0)
    return history + page.to(tl.int64) * PAGE_ROWS + position % PAGE_ROWS


@triton.jit(do_not_specialize=STEP_ARGUMENTS)
def _write_classes(
    tokens: tl.tensor, classes: tl.tensor, history: tl.tensor, table: tl.tensor, width: int, positions: tl.tensor,
    sequences: tl.tensor, count: int, PAGE_ROWS: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    position, sequence = tl.load(positions + token, token < count, -1), tl.load(sequences + token, token < count, 0)
    token_class = tl.load(classes + tl.load(tokens + token, position >= 0, 0))
    tl.store(_history_pointers(history, table, width, sequence, position, PAGE_ROWS), token_class, position >= 0)


@triton.jit(do_not_specialize=[*STEP_ARGUMENTS[1:], "pad_class"])
def _hash(
    multipliers: tl.tensor, primes: tl.tensor, offsets: tl.tensor, pad_class: int, rows: tl.tensor, history: tl.tensor,
    table: tl.tensor, width: int, positions: tl.tensor, sequences: tl.tensor, count: int, PAGE_ROWS: tl.constexpr,
    TOKENS: tl.constexpr, LONGEST: tl.constexpr, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    """A CTA takes some tokens, and all heads of one embedding table."""
    token, embedding = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.program_id(1)
    position, sequence = tl.load(positions + token, token < count, -1), tl.load(sequences + token, token < count, 0)
    head = tl.arange(0, triton.next_power_of_2(HEADS))[None, :]
    length = 2 + head // (HEADS // (LONGEST - 1))
    hashes = tl.zeros([TOKENS, head.shape[1]], tl.int64)
    for back in tl.static_range(LONGEST):
        source = _history_pointers(history, table, width, sequence, position - back, PAGE_ROWS)
        token_class = tl.where(position >= back, tl.load(source, position >= back, 0), pad_class)
        product = token_class.to(tl.int64) * tl.load(multipliers + embedding * LONGEST + back)
        hashes ^= tl.where(back < length, product[:, None], 0)
    at = embedding * HEADS + head
    row = hashes % tl.load(primes + at, head < HEADS, 1) + tl.load(offsets + at, head < HEADS, 0)
    target = rows + (embedding * count + token[:, None]) * HEADS + head
    tl.store(target, tl.where(position[:, None] < 0, -1, row), (token[:, None] < count) & (head < HEADS))


@triton.jit(do_not_specialize=["rows", "count"])
def _gather(
    values: tl.tensor, scales: tl.tensor, table_rows: int, rows: tl.tensor, out: tl.tensor, count: int,
    DIM: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    GROUPS: tl.constexpr = triton.next_power_of_2((DIM + GROUP - 1) // GROUP)
    group = tl.arange(0, GROUPS)[None, :, None]
    column = group * GROUP + tl.arange(0, GROUP)[None, None, :]
    for start in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        index = (start + tl.arange(0, ROWS)[:, None, None]).to(tl.int64)
        row = tl.load(rows + index, index < count, -1)
        exists, row = row >= 0, row % table_rows
        x = tl.load(values + row * DIM + column, exists & (column < DIM), 0)
        if scales is not None:
            exponent = tl.load(scales + row * (DIM // GROUP) + group, exists & (group < DIM // GROUP), 0)
            scale = (exponent.to(tl.int32) << 23).to(tl.float32, bitcast=True)
            x = x.to(tl.float8e4nv, bitcast=True).to(tl.float32) * scale
        tl.store(out + index * DIM + column, x, (index < count) & (column < DIM))


@triton.jit
def _gate(
    streams: tl.tensor, token_stride: int, stream_stride: int, keys_and_value: tl.tensor, weight: tl.tensor, eps: float,
    out: tl.tensor, STREAMS: tl.constexpr, HIDDEN: tl.constexpr,
) -> None:  # fmt: skip
    """A CTA takes one stream of one token."""
    token, stream, column = (
        tl.program_id(0).to(tl.int64),
        tl.program_id(1),
        tl.arange(0, triton.next_power_of_2(HIDDEN)),
    )
    inside, first = column < HIDDEN, keys_and_value + token * (STREAMS + 1) * HIDDEN + column
    x = tl.load(streams + token * token_stride + stream * stream_stride + column, inside, 0.0).to(tl.float32)
    key = tl.load(first + stream * HIDDEN, inside, 0.0).to(tl.float32)
    logit = tl.sum(x * key * tl.load(weight + stream * HIDDEN + column, inside, 0.0)) * HIDDEN**-0.5
    logit = logit * tl.rsqrt(tl.sum(x * x) / HIDDEN + eps) * tl.rsqrt(tl.sum(key * key) / HIDDEN + eps)
    root = tl.sqrt(tl.maximum(tl.abs(logit), MIN_GATE_LOGIT))
    gate = 1 / (1 + tl.exp(tl.where(logit < 0, root, -root)))
    value = tl.load(first + STREAMS * HIDDEN, inside, 0.0)
    tl.store(out + (token * STREAMS + stream) * HIDDEN + column, x + gate * value, inside)


class TritonEngram:
    name = "triton"

    def __init__(self, device: torch.device) -> None:
        self._side_stream = torch.cuda.Stream(device)
        self._gather_ctas = ceil_div(sm_count(device), SMS_PER_GATHER_CTA)

    def hash(self, tokens: torch.Tensor, ngrams: NgramHash, history: PagedRows, batch: Batch) -> torch.Tensor:
        (tables, heads), count, ctas = ngrams.primes.shape, len(batch), ceil_div(len(batch), HASH_TOKENS)
        rows = ngrams.primes.new_empty(tables, count, heads)
        paged = history.pages.view(torch.int32), history.table, history.table.shape[1]
        step = *paged, batch.positions, batch.sequences, count, history.page_rows, HASH_TOKENS
        _write_classes[(ctas,)](tokens, ngrams.classes, *step)
        multipliers, longest = ngrams.multipliers, ngrams.multipliers.shape[1]
        _hash[ctas, tables](multipliers, ngrams.primes, ngrams.offsets, ngrams.pad_class, rows, *step, longest, heads)
        return rows

    def lookup(self, table: EmbeddingTable, rows: torch.Tensor, dtype: torch.dtype) -> PendingEmbeddings:
        (table_rows, dim), count = table.values.shape, rows.numel()
        out = rows.new_empty(*rows.shape, dim, dtype=dtype)
        self._side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._side_stream):
            ctas = min(self._gather_ctas, ceil_div(count, GATHER_ROWS))
            _gather[(ctas,)](*table, table_rows, rows, out, count, dim, GATHER_ROWS)
        gathered = self._side_stream.record_event()

        def wait() -> torch.Tensor:
            torch.cuda.current_stream().wait_event(gathered)
            return out.view(len(rows), -1)  # This reference keeps `rows` allocated while the side stream reads it.

        return wait

    def gate(
        self, streams: torch.Tensor, keys_and_value: torch.Tensor, weight: torch.Tensor, eps: float
    ) -> torch.Tensor:
        (tokens, count, hidden), out = streams.shape, streams.new_empty(streams.shape)
        _gate[tokens, count](
            streams, *streams.stride()[:2], keys_and_value, weight, eps, out, count, hidden, num_warps=8
        )
        return out
