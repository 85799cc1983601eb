"""The torch reference implementation of compressed attention.

A CPU accumulates in float64 and rounds once, so that a token's result is the same in any batch.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from baton_kernels.attention.compressed.interface import (
    CompressedIndexerInputs,
    CompressedKV,
    CompressorStep,
    EntryTarget,
    SlidingWindow,
)
from baton_kernels.attention.compressed.layout import PagedRows
from baton_kernels.attention.compressed.paged_torch import find_slots, load, store
from baton_kernels.attention.reference import TILE_SCORES
from baton_kernels.batch import Batch
from baton_kernels.common.device import accumulation_dtype
from baton_kernels.gemm.interface import Activations
from baton_kernels.indexer.interface import Indexer, IndexerQueries
from baton_kernels.norm.interface import NormOps, NormWeights
from baton_kernels.norm.reference import normalize


def finished_entries(positions: torch.Tensor, ratio: int) -> torch.Tensor:
    """How many entries each token may attend to."""
    return (positions + 1) // ratio


class TorchCompressed:
    name = "torch"

    def __init__(self, norm: NormOps, indexer: Indexer) -> None:
        self._norm, self._indexer = norm, indexer

    def write_kv(
        self, q: torch.Tensor, q_norm: NormWeights, rows: torch.Tensor, window: SlidingWindow,
        compressions: Sequence[CompressorStep], batch: Batch,
    ) -> Activations:  # fmt: skip
        sequences, positions = batch.sequences, batch.positions
        rotated = _apply_rope(normalize(rows.sum(0), window.norm)[:, None], window.cos_sin, positions)[:, 0]
        store(window.rows, find_slots(window.rows, sequences, positions[:, None])[:, 0], rotated)
        for compressor, partials, state, _ in compressions:
            values, gates = partials.sum(0).chunk(2, 1)
            both = torch.cat((values, gates + compressor.bias[positions % compressor.ratio]), 1)
            store(state, find_slots(state, sequences, positions[:, None])[:, 0], both)
        return self._norm.rms_norm(q.sum(0).to(q_norm.weight.dtype), q_norm.weight, q_norm.eps)

    def write_entries(
        self, source: torch.Tensor | PagedRows, target: EntryTarget, cos_sin: torch.Tensor, batch: Batch
    ) -> torch.Tensor:
        rows, ratio, norm = target
        ends_group = _ends_group(batch.positions, ratio)
        sequences, positions = batch.sequences[ends_group], batch.positions[ends_group]
        out = norm.weight.new_zeros(len(batch), rows.format.dim)
        if len(positions):
            if isinstance(source, PagedRows):
                normalized = normalize(_pool(source, ratio, False, sequences, positions), norm)
            else:
                normalized = normalize(source.sum(0)[ends_group], norm)
            _store_entries(rows, ratio, normalized, cos_sin, sequences, positions)
            out[ends_group] = normalized.to(out.dtype)
        return out

    def prepare_queries(
        self, q: torch.Tensor, window: SlidingWindow, index: CompressedIndexerInputs | None,
        compressions: Sequence[CompressorStep], batch: Batch,
    ) -> tuple[torch.Tensor, IndexerQueries | None]:  # fmt: skip
        for compression in compressions:
            _compress(compression, window.cos_sin, batch)
        acc_dtype, prepared = accumulation_dtype(q.device), None
        if index:
            tokens = index.tokens_of(batch)
            rotated = _apply_rope(index.q.to(acc_dtype), window.cos_sin, tokens.positions).to(q.dtype)
            prepared = self._indexer.prepare(rotated, index.weights.sum(0), None, tokens)
        heads = q.to(acc_dtype)
        if window.normalizes_queries:
            heads = F.rms_norm(heads, q.shape[-1:], eps=window.norm.eps)
        return _apply_rope(heads, window.cos_sin, batch.positions).to(q.dtype), prepared

    def attend(
        self, q: torch.Tensor, sinks: torch.Tensor, window: SlidingWindow, entries: CompressedKV | None, groups: int,
        batch: Batch,
    ) -> list[Activations]:  # fmt: skip
        in_window = _last_positions(*batch.attended_window(window.tokens))
        sources = [(window.rows, find_slots(window.rows, batch.sequences, in_window))]
        if entries:
            selected = _all_finished(entries, batch) if entries.selected is None else entries.selected
            sources.append((entries.rows, selected))
        width, acc_dtype = sum(slots.shape[1] for _, slots in sources), accumulation_dtype(q.device)
        step = max(1, TILE_SCORES[q.device.type] // (width * max(q.shape[1:])))
        out = torch.empty_like(q)
        for start in range(0, len(q), step):
            tile = slice(start, start + step)
            rows = torch.cat([load(paged, slots[tile], acc_dtype) for paged, slots in sources], 1)
            is_missing = torch.cat([slots[tile] < 0 for _, slots in sources], 1)
            scores = q[tile].to(acc_dtype) @ rows.mT * q.shape[2] ** -0.5
            scores.masked_fill_(is_missing[:, None], -torch.inf)
            with_sinks = torch.cat((scores, sinks.to(acc_dtype).expand(len(scores), -1)[..., None]), 2)
            attended = with_sinks.softmax(2)[..., :-1] @ rows
            out[tile] = _apply_rope(attended, window.cos_sin, batch.positions[tile], direction=-1)
        return [Activations(group) for group in out.flatten(1).chunk(groups, 1)]


def _compress(compression: CompressorStep, cos_sin: torch.Tensor, batch: Batch) -> None:
    compressor, _, state, entries = compression
    ends_group = _ends_group(batch.positions, compressor.ratio)
    sequences, positions = batch.sequences[ends_group], batch.positions[ends_group]
    if len(positions):
        pooled = _pool(state, compressor.ratio, compressor.overlaps, sequences, positions)
        _store_entries(entries, compressor.ratio, normalize(pooled, compressor.norm), cos_sin, sequences, positions)


def _ends_group(positions: torch.Tensor, ratio: int) -> torch.Tensor:
    return (positions >= 0) & (positions % ratio == ratio - 1)


def _pool(
    state: PagedRows, ratio: int, overlaps: bool, sequences: torch.Tensor, positions: torch.Tensor
) -> torch.Tensor:
    """The gated sum of the values of each group that ends at one of `positions`."""
    slots = find_slots(state, sequences, _last_positions(positions, 2 * ratio if overlaps else ratio))
    group = load(state, slots, accumulation_dtype(slots.device)).unflatten(2, (2, -1))  # [groups, tokens, 2, width]
    if overlaps:
        first_halves, second_halves = group.chunk(2, -1)
        group = torch.cat((first_halves[:, :ratio], second_halves[:, ratio:]), 1)
    weights = group[:, :, 1].masked_fill(slots[..., None] < 0, -torch.inf).softmax(1)
    return (weights * group[:, :, 0]).sum(1)


def _store_entries(
    entries: PagedRows, ratio: int, values: torch.Tensor, cos_sin: torch.Tensor, sequences: torch.Tensor,
    positions: torch.Tensor,
) -> None:  # fmt: skip
    rotated = _apply_rope(values[:, None], cos_sin, positions + 1 - ratio)[:, 0]
    store(entries, find_slots(entries, sequences, positions[:, None] // ratio)[:, 0], rotated)


def _last_positions(positions: torch.Tensor, count: int) -> torch.Tensor:
    """[tokens, count]: the last `count` positions up to each token's. Those before the sequence are negative."""
    return positions[:, None] + torch.arange(1 - count, 1, device=positions.device)


def _all_finished(entries: CompressedKV, batch: Batch) -> torch.Tensor:
    counts = finished_entries(batch.positions, entries.ratio)
    every = torch.arange(int(counts.max()), device=counts.device)
    return find_slots(entries.rows, batch.sequences, torch.where(every < counts[:, None], every, -1))


def _apply_rope(x: torch.Tensor, cos_sin: torch.Tensor, positions: torch.Tensor, direction: int = 1) -> torch.Tensor:
    """Apply RoPE to the last values of `x` [tokens, heads, dim]. A `direction` of -1 inverts it."""
    nope, pairs = x.split([x.shape[2] - cos_sin.shape[1], cos_sin.shape[1]], 2)
    cos, sin = cos_sin[positions.clamp_min(0), None].chunk(2, 2)
    even, odd, sin = pairs[..., 0::2], pairs[..., 1::2], sin * direction
    pairs = torch.stack((even * cos - odd * sin, even * sin + odd * cos), 3)
    return torch.cat((nope, pairs.flatten(2)), 2)
