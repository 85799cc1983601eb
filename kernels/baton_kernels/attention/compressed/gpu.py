"""The launchers of the compressed attention kernels."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl

from baton_kernels.arithmetic import ceil_div, next_power_of_2
from baton_kernels.attention.compressed import masked, portable, prologue, sm90
from baton_kernels.attention.compressed.interface import (
    CompressedIndexerInputs,
    CompressedKV,
    CompressorStep,
    EntryTarget,
    SlidingWindow,
)
from baton_kernels.attention.compressed.layout import SCALE_GROUP, PagedRows
from baton_kernels.attention.compressed.paged_triton import PagedArg
from baton_kernels.attention.compressed.prologue import CompressArg, PartialsArg, StateWriteArg
from baton_kernels.attention.support import require
from baton_kernels.batch import Batch
from baton_kernels.common import pdl
from baton_kernels.common.device import is_hopper, sm_count
from baton_kernels.common.partials import partials_args
from baton_kernels.gemm.activations import GemmOperand, empty_activations
from baton_kernels.gemm.interface import WEIGHT_BLOCK, Activations
from baton_kernels.indexer.interface import IndexerQueries
from baton_kernels.norm.interface import NormWeights
from baton_kernels.spec import AttentionSpec

SM90_KV_FORMAT = "fp8", torch.bfloat16, sm90.DIM.value, sm90.ROPE.value  # that of the released V4 models
MAX_DIM = 512
MAX_SPLITS = 16
HEAD_BLOCK = 16
SMALL_QUERY_VALUES, LARGE_QUERY_VALUES = 2048, 4096  # per CTA, in a small step and in a large one
WARPS = 4  # per CTA of `prepare_queries`
SHORT_GROUP_WARPS = 2  # the same in a large step's launch of the compressors at ratio 4, which pool only 8 tokens
MERGE_HEADS = 4  # per CTA when there is one split; with one head each, launching the CTAs is the bottleneck
TILE_ROWS = 64  # for fp8 rows; wider rows get proportionally fewer


def _partials_arg(partials: torch.Tensor) -> PartialsArg:
    first, _, *strides = partials_args(partials)
    return PartialsArg(first, *strides)


def _compress_arg(step: CompressorStep) -> CompressArg:
    ratio, overlaps, _, norm = step.compressor
    constants = tl.constexpr(ratio), tl.constexpr(1 + overlaps)
    return CompressArg(PagedArg.of(step.state), PagedArg.of(step.entries), norm.weight, norm.eps, *constants)


def _query_blocks(q: torch.Tensor, cta_values: int) -> int:
    return ceil_div(q.shape[1] * next_power_of_2(q.shape[2]), cta_values)


class TritonCompressed:
    name = "baton"
    max_splits = MAX_SPLITS
    # A larger step may use masked attention, and gets variants with fewer registers, so that more CTAs fit an SM.
    max_small_batch: float = 256

    def __init__(self, spec: AttentionSpec, fp8: bool) -> None:
        dim, self._rope = spec.qk_dim, spec.layout.rope_dim
        fits = dim <= MAX_DIM and dim % 16 == self._rope % 16 == 0
        require(
            self.name, fits, f"heads of at most {MAX_DIM} values, in steps of 16", f"{dim} with {self._rope} for RoPE"
        )
        self._fp8, self._num_sms, self._max_decode_tokens = fp8, sm_count(spec.device), spec.limits.sequences
        self._index_type = spec.layout.dtype if spec.layout.kind == "unquantized" else torch.float8_e4m3fn
        self._use_pdl = pdl.is_supported(spec.device)
        has_sm90_format = (spec.layout.kind, spec.layout.dtype, dim, self._rope) == SM90_KV_FORMAT
        self._use_sm90 = has_sm90_format and is_hopper(spec.device)

    def write_kv(
        self, q: torch.Tensor, q_norm: NormWeights, rows: torch.Tensor, window: SlidingWindow,
        compressions: Sequence[CompressorStep], batch: Batch,
    ) -> Activations:  # fmt: skip
        out, targets = empty_activations(len(batch), q.shape[2], q_norm.weight, self._fp8)
        state_writes = tuple(
            StateWriteArg(_partials_arg(partials), compressor.bias, PagedArg.of(state), tl.constexpr(compressor.ratio))
            for compressor, partials, state, _ in compressions
        )
        state_ctas = sum(ceil_div(each.partials.shape[2], prologue.STATE_COLUMNS.value) for each in compressions)
        splits = len(q) if len(q) > 1 else None  # Given None, the kernel needs no registers for several partials.
        state_splits: int | None = len(compressions[0].partials) if compressions else 0
        if state_splits == 1 and len(batch) > self.max_small_batch:
            state_splits = None
        prologue.write_kv[len(batch), 2 + state_ctas](
            _partials_arg(q), _partials_arg(rows), splits, q_norm.weight, q_norm.eps, *targets, window.norm.weight,
            window.norm.eps, window.cos_sin, PagedArg.of(window.rows), state_writes, state_splits, batch.positions,
            batch.sequences, q.shape[2], self._rope, num_warps=4 if splits else 1, launch_pdl=self._use_pdl,
        )  # fmt: skip
        return out

    def write_entries(
        self, source: torch.Tensor | PagedRows, target: EntryTarget, cos_sin: torch.Tensor, batch: Batch
    ) -> torch.Tensor:
        rows, ratio, norm = target
        out = norm.weight.new_empty(len(batch), rows.format.dim)
        inputs: tuple[Any, ...]
        if isinstance(source, PagedRows):
            inputs = None, 0, PagedArg.of(source)
        else:
            inputs = _partials_arg(source), len(source), None
        prologue.write_entries[(len(batch),)](
            *inputs, PagedArg.of(rows), norm.weight, norm.eps, cos_sin, out, batch.positions, batch.sequences, ratio,
            self._rope,
        )  # fmt: skip
        return out

    def prepare_queries(
        self, q: torch.Tensor, window: SlidingWindow, index: CompressedIndexerInputs | None,
        compressions: Sequence[CompressorStep], batch: Batch,
    ) -> tuple[torch.Tensor, IndexerQueries | None]:  # fmt: skip
        compressors, no_heads = tuple(map(_compress_arg, compressions)), q[:, :0]
        if compressors and len(batch) > self.max_small_batch:  # They need many registers, and so their own launch.
            warps = SHORT_GROUP_WARPS if compressions[0].compressor.overlaps else WARPS
            self._prepare(no_heads, window, None, compressors, batch, warps)
            compressors = ()
        if index and len(index.q) < len(batch):
            _, prepared = self._prepare(no_heads, window, index, (), index.tokens_of(batch))
            return self._prepare(q, window, None, compressors, batch)[0], prepared
        return self._prepare(q, window, index, compressors, batch)

    def _prepare(
        self, q: torch.Tensor, window: SlidingWindow, index: CompressedIndexerInputs | None,
        compressors: tuple[CompressArg, ...], batch: Batch, warps: int = WARPS,
    ) -> tuple[torch.Tensor, IndexerQueries | None]:  # fmt: skip
        """One launch, in which `index` has all the tokens of `batch`, and `q` may have no heads."""
        cta_values = SMALL_QUERY_VALUES if len(batch) <= self.max_small_batch else LARGE_QUERY_VALUES
        out, prepared, index_shape, q_blocks = q.new_empty(q.shape), None, (0, 0), _query_blocks(q, cta_values)
        indexer_args: tuple[Any, ...] = None, 0, None, 0, None, None
        roles = len(compressors) + q_blocks
        if index:
            index_shape, roles = (index.q.shape[1], index.q.shape[2]), roles + _query_blocks(index.q, cta_values)
            scaled_weights = q.new_empty(index.q.shape[:2], dtype=torch.float32)
            prepared = q.new_empty(index.q.shape, dtype=self._index_type), scaled_weights
            indexer_args = index.q, index.q.stride(0), _partials_arg(index.weights), len(index.weights), *prepared
        prologue.prepare_queries[len(batch), roles](
            q, q.stride(0), window.norm.eps if window.normalizes_queries else None, out, *indexer_args, compressors,
            window.cos_sin, batch.positions, batch.sequences, *q.shape[1:], q_blocks, *index_shape, self._rope,
            cta_values, num_warps=warps, launch_pdl=self._use_pdl,
        )  # fmt: skip
        return out, prepared

    def attend(
        self, q: torch.Tensor, sinks: torch.Tensor, window: SlidingWindow, entries: CompressedKV | None, groups: int,
        batch: Batch,
    ) -> list[Activations]:  # fmt: skip
        (tokens, heads, dim), row_format = q.shape, window.rows.format
        tile, block = (
            TILE_ROWS // (row_format.value_bytes // dim),
            max(8, min(HEAD_BLOCK, next_power_of_2(heads))),
        )
        ratio, selected = (entries.ratio, entries.selected) if entries else (0, None)
        top_k = 0 if selected is None else selected.shape[1]
        window_ends, window_rows = batch.attended_window(window.tokens)
        tiles = ceil_div(window_rows, tile) + ceil_div(top_k or (ratio and batch.max_context // ratio), tile)
        head_blocks = ceil_div(heads, block)
        splits = max(1, min(self._num_sms // (tokens * head_blocks), tiles, self.max_splits))
        partials = q.new_empty((tokens, heads, splits, dim), dtype=q.dtype if splits == 1 else torch.float32)
        lse = q.new_empty((tokens, heads, splits), dtype=torch.float32)
        paged = PagedArg.of(window.rows)
        chunks = ceil_div(dim - paged.ROPE.value, SCALE_GROUP) + ceil_div(paged.ROPE.value, SCALE_GROUP)
        is_taken = None
        if self._use_sm90 and self._is_large_prefill(batch) and masked.supports(heads, entries, batch):
            is_taken = masked.attend(q, window, entries, batch, partials, lse, block, self._num_sms)
        kernel = sm90.attend if self._use_sm90 else portable.attend
        kernel_args = (block, is_taken) if self._use_sm90 else (chunks, block, tile)
        kernel[tokens, splits, head_blocks](
            q, paged, PagedArg.of(entries.rows) if entries else None, selected, window_ends, batch.sequences,
            partials, lse, heads, window_rows, ratio, top_k, *kernel_args, launch_pdl=self._use_pdl,
        )  # fmt: skip
        out = q.new_empty(groups, tokens, heads * dim // groups)
        return self._merge(partials, lse, sinks, window.cos_sin, out, batch)

    def _is_large_prefill(self, batch: Batch) -> bool:
        """Whether masked attention is worth its launches.

        It is not in a step that could be all decode tokens. Nor is it for the tokens that are left once others have
        skipped layers, which have distances but no spans. Their layers are bound by the host.
        """
        has_skipped = batch.distances is not None and not batch.spans
        return len(batch) > max(self.max_small_batch, self._max_decode_tokens) and not has_skipped

    def _merge(
        self, partials: torch.Tensor, lse: torch.Tensor, sinks: torch.Tensor, cos_sin: torch.Tensor, out: torch.Tensor,
        batch: Batch,
    ) -> list[Activations]:  # fmt: skip
        tokens, heads, splits, dim = partials.shape
        results = [Activations(group) for group in out]
        targets: tuple[Any, ...] = None, None, 0
        if self._fp8 and dim in (WEIGHT_BLOCK, 2 * WEIGHT_BLOCK, 4 * WEIGHT_BLOCK):
            fp8 = GemmOperand.empty(tokens, heads * dim, out, quantized=True)
            assert fp8.scales is not None
            per_group = zip(out, fp8.values.view(out.shape), fp8.scales.chunk(len(out)), strict=True)
            results, targets = (
                [Activations(group, GemmOperand(*quantized)) for group, *quantized in per_group],
                (*fp8, fp8.scale_stride),
            )
        max_splits = 1 if splits == 1 else 4 if splits <= 4 else MAX_SPLITS
        cta_heads = math.gcd(heads // len(out), MERGE_HEADS) if splits == 1 else 1
        portable.merge[tokens, heads // cta_heads](
            partials, lse, splits, sinks, cos_sin, batch.positions, out, *targets, dim, self._rope, heads // len(out),
            max_splits, cta_heads, num_warps=cta_heads if splits == 1 else 4, launch_pdl=self._use_pdl,
        )  # fmt: skip
        return results
