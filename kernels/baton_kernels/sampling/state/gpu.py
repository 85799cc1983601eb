"""The per-sequence decode state on a GPU.

`_resolve` is elementwise. The other two kernels have a CTA per column, and the CTA of a sequence's first column does
all of that sequence's work, so the grid does not depend on how many drafts each sequence has.
"""

import torch
import triton
import triton.language as tl

from baton_kernels.arithmetic import ceil_div
from baton_kernels.sampling.interface import SamplingBatch
from baton_kernels.sampling.state import interface
from baton_kernels.sampling.state.interface import ResolvedTokens, SequenceState

PENDING, NO_TOKEN = tl.constexpr(interface.PENDING), tl.constexpr(interface.NO_TOKEN)
COLUMNS = tl.constexpr(128)  # per CTA of `_resolve`
SCAN_BLOCK = tl.constexpr(4096)  # tokens of a history that are searched at one time
LENGTH_WEIGHT = tl.constexpr(1 << 24)  # a match's key is length * this + its end, so length decides first


@triton.jit(do_not_specialize=["count"])
def _resolve(
    input_tokens: tl.tensor, sequences: tl.tensor, offsets: tl.tensor, lengths: tl.tensor, limits: tl.tensor,
    pending: tl.tensor, filters: tl.tensor, top_ks: tl.tensor, seeds: tl.tensor, tokens: tl.tensor,
    positions: tl.tensor, depths: tl.tensor, temperature: tl.tensor, top_k: tl.tensor, top_p: tl.tensor,
    min_p: tl.tensor, seed: tl.tensor, next_positions: tl.tensor, count: int, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < count
    token, sequence = tl.load(input_tokens + column, inside, 0), tl.load(sequences + column, inside, 0)
    offset = tl.load(offsets + column, inside, 0)
    is_pending = token == PENDING
    depth = tl.where(is_pending, offset, 0)
    token = tl.where(is_pending, tl.load(pending + sequence * WIDTH + depth), token)
    position = tl.where(is_pending, tl.load(lengths + sequence) + depth, offset)
    is_padding = (token == NO_TOKEN) | (position < 0) | (position >= tl.load(limits + sequence))
    position = tl.where(is_padding, -1, position)
    tl.store(tokens + column, tl.where(is_padding, 0, token), inside)
    tl.store(positions + column, position, inside)
    tl.store(depths + column, depth, inside)
    tl.store(temperature + column, tl.load(filters + 3 * sequence), inside)
    tl.store(top_p + column, tl.load(filters + 3 * sequence + 1), inside)
    tl.store(min_p + column, tl.load(filters + 3 * sequence + 2), inside)
    tl.store(top_k + column, tl.load(top_ks + sequence), inside)
    tl.store(seed + column, tl.load(seeds + sequence), inside)
    tl.store(next_positions + column, position + 1, inside)


@triton.jit
def _sequence_columns(depths: tl.tensor, count: int, WIDTH: tl.constexpr) -> tl.tuple:
    """The columns from this CTA's on, and which of them belong to the sequence that starts here, if one does."""
    depth = tl.arange(0, triton.next_power_of_2(WIDTH))
    column = tl.program_id(0) + depth
    is_first = tl.load(depths + tl.program_id(0)) == 0
    return column, depth, (tl.load(depths + column, column < count, -1) == depth) & is_first


@triton.jit(do_not_specialize=["count"])
def _accept(
    sampled: tl.tensor, sequences: tl.tensor, tokens: tl.tensor, positions: tl.tensor, depths: tl.tensor,
    lengths: tl.tensor, pending: tl.tensor, counts: tl.tensor, out: tl.tensor, count: int, vocabulary: int,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    column, depth, in_sequence = _sequence_columns(depths, count, WIDTH)
    token, position = tl.load(sampled + column, in_sequence, 0), tl.load(positions + column, in_sequence, -1)
    is_draft = in_sequence & (depth > 0)
    agrees = tl.load(tokens + column, is_draft, 0) == tl.load(sampled + column - 1, is_draft, 0)
    num_accepted = tl.min(tl.where((position >= 0) & agrees, WIDTH, depth))
    is_accepted = depth < num_accepted
    tl.store(out + column, tl.where(is_accepted, token, NO_TOKEN), in_sequence)
    if num_accepted > 0:
        sequence = tl.load(sequences + tl.program_id(0))
        tl.atomic_add(counts + sequence.to(tl.int64) * vocabulary + token, 1, is_accepted, sem="relaxed")
        is_last = depth == num_accepted - 1
        tl.store(lengths + sequence, tl.sum(tl.where(is_last, position, 0)) + 1)
        last = tl.sum(tl.where(is_last, token, 0))
        tl.store(pending + sequence * WIDTH + depth, tl.where(depth == 0, last, NO_TOKEN), depth < WIDTH)


@triton.jit(do_not_specialize=["count", "context"])
def _draft_ngram(
    accepted: tl.tensor, sequences: tl.tensor, positions: tl.tensor, depths: tl.tensor, lengths: tl.tensor,
    pending: tl.tensor, history: tl.tensor, count: int, context: int, WIDTH: tl.constexpr, SHORTEST: tl.constexpr,
    LONGEST: tl.constexpr,
) -> None:  # fmt: skip
    column, depth, in_sequence = _sequence_columns(depths, count, WIDTH)
    token = tl.load(accepted + column, in_sequence, NO_TOKEN)
    if tl.max(token) == NO_TOKEN:
        return
    sequence = tl.load(sequences + tl.program_id(0))
    history += sequence.to(tl.int64) * context
    tl.store(history + tl.load(positions + column, in_sequence, 0) + 1, token, token != NO_TOKEN)
    tl.debug_barrier()

    num_tokens = tl.load(lengths + sequence) + 1
    match_keys = tl.zeros([SCAN_BLOCK], tl.int32)
    for first in range(0, num_tokens, SCAN_BLOCK):
        start = first + tl.arange(0, SCAN_BLOCK)
        matching, length = start < num_tokens, tl.zeros([SCAN_BLOCK], tl.int32)
        for back in tl.static_range(1, LONGEST + 1):
            suffix_token = tl.load(history + num_tokens - back, num_tokens >= back, NO_TOKEN)
            reaches = (start < num_tokens) & (start >= back)
            matching &= reaches & (tl.load(history + start - back, reaches, 0) == suffix_token)
            length += matching.to(tl.int32)
        match_keys = tl.maximum(match_keys, length * LENGTH_WEIGHT + start)
    best = tl.max(match_keys)
    if best // LENGTH_WEIGHT >= SHORTEST:
        source = best % LENGTH_WEIGHT
        is_draft = (depth > 0) & (depth < WIDTH)
        drafts = tl.load(history + source + (depth - 1) % (num_tokens - source), is_draft, 0)
        tl.store(pending + sequence * WIDTH + depth, drafts, is_draft)


class TritonSequenceStateOps:
    def resolve(
        self, tokens: torch.Tensor, sequences: torch.Tensor, offsets: torch.Tensor, state: SequenceState
    ) -> ResolvedTokens:
        count = len(tokens)
        integers = [tokens.new_empty(count) for _ in range(5)]
        temperature, top_p, min_p = (state.filters.new_empty(count) for _ in range(3))
        sampling = SamplingBatch(temperature, integers[0], top_p, min_p, state.seeds.new_empty(count), integers[1])
        out = ResolvedTokens(integers[2], integers[3], integers[4], sampling)
        _resolve[(ceil_div(count, COLUMNS.value),)](
            tokens, sequences, offsets, *state, out.tokens, out.positions, out.depths, *sampling, count,
            state.pending.shape[1],
        )  # fmt: skip
        return out

    def accept(
        self, sampled: torch.Tensor, sequences: torch.Tensor, columns: ResolvedTokens, state: SequenceState,
        counts: torch.Tensor,
    ) -> torch.Tensor:  # fmt: skip
        out = torch.empty_like(sampled)
        _accept[(len(sampled),)](
            sampled, sequences, columns.tokens, columns.positions, columns.depths, state.lengths, state.pending, counts,
            out, len(sampled), counts.shape[1], state.pending.shape[1], num_warps=1,
        )  # fmt: skip
        return out

    def draft_ngram(
        self, accepted: torch.Tensor, sequences: torch.Tensor, columns: ResolvedTokens, state: SequenceState,
        history: torch.Tensor, matches: range,
    ) -> None:  # fmt: skip
        _draft_ngram[(len(accepted),)](
            accepted, sequences, columns.positions, columns.depths, state.lengths, state.pending, history,
            len(accepted), history.shape[1], state.pending.shape[1], matches.start, matches.stop - 1, num_warps=16,
        )  # fmt: skip
