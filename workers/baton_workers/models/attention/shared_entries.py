"""DeepSeek-V4.1's attention. It is V4's, except that layers share their compressed KV entries and their selections.

Only a few *source* layers make entries and indexer keys. A layer attends to its own sliding window, and to the latest
source's entries that the latest indexer selected. One indexer also picks candidate blocks, within which all later
indexers select.
"""

from typing import Annotated, Self, cast

import torch
from pydantic import Field, model_validator

from baton_kernels.attention.compressed.interface import (
    CompressedKV,
    CompressorStep,
    CompressorWeights,
    EntryTarget,
    SlidingWindow,
)
from baton_kernels.attention.compressed.layout import PagedRows, RowFormat
from baton_kernels.backend import select_candidate_indexer
from baton_kernels.batch import Batch
from baton_kernels.gemm.interface import Activations
from baton_kernels.indexer.interface import CandidateBlocks, CandidateIndexer, IndexerQueries
from baton_kernels.kv_cache.layout import PAGE_SIZE, LayerCache
from baton_kernels.norm.interface import NormWeights
from baton_kernels.spec import Limits
from baton_workers.cache.pools import Pool, Window
from baton_workers.models.attention.compressed import (
    CompressedAttention,
    CompressedAttentionConfig,
    CompressedAttentionSpec,
    entry_batch,
)
from baton_workers.models.attention.compressor import STATE_PAGE_ROWS, LayerPool
from baton_workers.models.attention.indexer import own_rows, select_across_ranks
from baton_workers.models.context import ForwardContext, ModelContext, StepMemory
from baton_workers.models.interface import Placement
from baton_workers.models.loading.fields import Count, LayerIds, must_be
from baton_workers.models.loading.manifest import NamedTensors, TensorSpec
from baton_workers.models.loading.weights import WeightLoader
from baton_workers.parallel.groups import Group

SELECTED, CANDIDATES = 0, 1  # keys of `ForwardContext.selections`


class SharedEntriesConfig(CompressedAttentionConfig):
    kv_source_layer_ids: LayerIds
    index_source_layer_ids: LayerIds
    candidate_source_layer_id: Annotated[int, Field(strict=True, ge=-1), must_be("a layer, or -1 for none")]
    candidate_block_size: Count
    candidate_topk_blocks: Count

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        ratios, candidate_source = self.compress_ratios[: self.num_hidden_layers], self.candidate_source_layer_id
        for layer, ratio in enumerate(ratios):
            source = self.source_of(layer)
            if ratio and (source is None or ratios[source] != ratio):
                raise ValueError(f"kv_source_layer_ids gives layer {layer} no source with its ratio of {ratio}")
            if not ratio and layer in (*self.kv_source_layer_ids, *self.index_source_layer_ids):
                raise ValueError(f"layer {layer} has a ratio of 0, so it cannot be a source of entries or selections")
        if not {*self.kv_source_layer_ids} <= {*self.index_source_layer_ids}:
            raise ValueError("index_source_layer_ids must include all of kv_source_layer_ids")
        if candidate_source >= 0:
            if candidate_source not in self.index_source_layer_ids or candidate_source < max(self.kv_source_layer_ids):
                raise ValueError("candidate_source_layer_id must have an indexer, and no later layer may make entries")
            if (self.candidate_topk_blocks - 1) * self.candidate_block_size + 1 < self.index_topk:
                raise ValueError("candidate_topk_blocks is too small to always contain index_topk entries")
        return self

    def source_of(self, layer: int) -> int | None:
        """The layer whose entries `layer` attends to."""
        return max((source for source in self.kv_source_layer_ids if source <= layer), default=None)


class SharedEntriesSpec(CompressedAttentionSpec):
    config: SharedEntriesConfig
    indexer_ratio = 1

    def __init__(self, config: SharedEntriesConfig, layer: int) -> None:
        super().__init__(config, config.compress_ratios[layer])
        self.compressors = []  # V4's compute entries and keys separately, but here the keys come from the entries.
        self.source, self.is_source = config.source_of(layer), layer in config.kv_source_layer_ids
        self.has_indexer = layer in config.index_source_layer_ids
        self.picks_candidates = layer == config.candidate_source_layer_id
        self.uses_candidates = 0 <= config.candidate_source_layer_id < layer

    @property
    def compressor_projections(self) -> dict[str, list[str]]:
        gates = ["compressor.wgate"] if self.ratio > 1 else []
        return {"compressor": ["compressor.wkv", *gates]} if self.is_source else {}

    def shared_pools(self, placement: Placement) -> list[LayerPool]:
        """The source's entries and indexer keys, or nothing for a layer that has only its window."""
        if not self.ratio or self.source is None:
            return []
        return [
            LayerPool.of(f"{name} at ratio {self.ratio}", self.source, rows, PAGE_SIZE, row_tokens=self.ratio)
            for name, rows in zip(("entries", "keys"), self.row_formats(placement), strict=True)
        ]

    def state_pool(self, layer: int) -> LayerPool | None:
        """The values and gates of the unfinished group, in a source whose groups have several tokens."""
        if not self.is_source or self.ratio == 1:
            return None
        rows = RowFormat("plain", 2 * self.config.head_dim, torch.float32)
        return LayerPool.of("entries' state", layer, rows, STATE_PAGE_ROWS, window=Window(step=self.ratio))

    def kv_cache(self, placement: Placement, layer: int) -> list[Pool]:
        pools = [self.window_pool(placement, layer), *self.shared_pools(placement), self.state_pool(layer)]
        return [each.pool for each in pools if each]

    def tensors(self, group: Group) -> NamedTensors:
        yield from super().tensors(group)
        config, dim = self.config, self.config.head_dim
        if self.is_source:
            for module in self.compressor_projections["compressor"]:
                yield f"{module}.weight", TensorSpec((dim, config.hidden_size))
            yield "compressor.norm.weight", TensorSpec((dim,))
            yield "indexer.wk.weight", TensorSpec((config.index_head_dim, dim))
            yield "indexer.k_norm.weight", TensorSpec((config.index_head_dim,))

    def step_memory(self, placement: Placement, limits: Limits) -> StepMemory:
        """Beyond V4's bound, the candidates have a few copies, and the blocks' scores are outside the workspace."""
        per_token, fixed, scores = super().step_memory(placement, limits)
        candidates = 4 * self.config.candidate_topk_blocks * torch.int32.itemsize
        return StepMemory(per_token + candidates, fixed + 4 * scores // self.config.candidate_block_size, scores)

    def load(self, ctx: ModelContext, weights: WeightLoader, prefix: str, layer: int) -> "SharedEntriesAttention":
        return SharedEntriesAttention(self, ctx, weights, prefix, layer)


class SharedEntriesAttention(CompressedAttention):
    config: SharedEntriesConfig
    reuses_selection = True

    def __init__(
        self, spec: SharedEntriesSpec, ctx: ModelContext, weights: WeightLoader, prefix: str, layer: int
    ) -> None:
        super().__init__(spec, ctx, weights, prefix, layer)
        self.role, self.shared_pools, self.state_pool = spec, spec.shared_pools(ctx.placement), spec.state_pool(layer)
        if spec.is_source:
            eps = self.config.rms_norm_eps
            no_bias = torch.zeros(self.ratio, self.config.head_dim, device=ctx.device)
            norm = NormWeights(weights.tensor(f"{prefix}.compressor.norm.weight"), eps)
            self.compressor = CompressorWeights(self.ratio, False, no_bias, norm)
            self.wk = ctx.gemm.pack(weights.matrix(f"{prefix}.indexer.wk.weight"))
            self.k_norm = NormWeights(weights.tensor(f"{prefix}.indexer.k_norm.weight"), eps)

    def __call__(self, x: Activations, step: ForwardContext) -> torch.Tensor:
        by_entry = entry_batch(step.batch, self.ratio) if self.has_indexer else step.batch
        inputs, window = self.input_proj.gathered_partials(x, step.layout), self._window(step)
        q, indexer_queries = self._queries(self._write(inputs, window, step), inputs, window, [], step.batch)
        entries = None
        if self.ratio:
            rows, keys = (pool.view(step.cache) for pool in self.shared_pools)
            if indexer_queries:
                self._update_selections(indexer_queries, rows, keys, by_entry, step.selections)
            entries = CompressedKV(rows, self.ratio, step.selections[SELECTED])
        return self._attend(q, window, entries, step)

    def write_kv(self, x: Activations, step: ForwardContext) -> None:
        self._write(self.input_proj.gathered_partials(x, step.layout), self._window(step), step)

    def _select_indexer(self) -> CandidateIndexer:
        blocks = CandidateBlocks(self.config.candidate_block_size, self.config.candidate_topk_blocks)
        return select_candidate_indexer(self.spec, self.ctx.workspace, blocks)

    def _window(self, step: ForwardContext) -> SlidingWindow:
        rows = self.window_pool.view(step.cache)
        return SlidingWindow(rows, self.config.sliding_window, self.kv_norm, self.cos_sin, normalizes_queries=False)

    def _write(self, inputs: dict[str, torch.Tensor], window: SlidingWindow, step: ForwardContext) -> Activations:
        """Write the window, and in a source the entries and their keys. Returns the normalized query latent."""
        batch, ops = step.batch, self.ops
        if not self.role.is_source:
            return ops.write_kv(inputs["q"], self.q_norm, inputs["kv"], window, [], batch)
        rows, keys = (pool.view(step.cache) for pool in self.shared_pools)
        values, state = inputs["compressor"], self.state_pool.view(step.cache) if self.state_pool else None
        state_writes = [CompressorStep(self.compressor, values, state, rows)] if state else []
        q_latent = ops.write_kv(inputs["q"], self.q_norm, inputs["kv"], window, state_writes, batch)
        entries = ops.write_entries(
            state or values, EntryTarget(rows, self.ratio, self.compressor.norm), self.cos_sin, batch
        )
        (key_partials,) = self.ctx.gemm.linear_partials(Activations(entries), [self.wk])
        ops.write_entries(key_partials, EntryTarget(keys, self.ratio, self.k_norm), self.cos_sin, batch)
        return q_latent

    def _update_selections(
        self,
        queries: IndexerQueries,
        rows: PagedRows,
        keys: PagedRows,
        batch: Batch,
        selections: dict[int, torch.Tensor],
    ) -> None:
        indexer, group, top_k = cast(CandidateIndexer, self.indexer), self.ctx.groups.tensor, self.spec.top_k
        cache = LayerCache(self.spec.layout, rows.pages, rows.table, keys.pages, keys.table)

        def with_candidates(q: torch.Tensor, weights: torch.Tensor, part: Batch) -> torch.Tensor:
            return torch.cat(indexer.select_with_candidates(q, weights, cache, part), 1)

        def among(q: torch.Tensor, weights: torch.Tensor, candidates: torch.Tensor, part: Batch) -> torch.Tensor:
            return indexer.select_among(q, weights, candidates, cache, part)

        if self.role.picks_candidates:
            widths = [top_k, self.config.candidate_topk_blocks]
            both = select_across_ranks(with_candidates, queries, batch, group, sum(widths))
            selections[SELECTED], selections[CANDIDATES] = (part.contiguous() for part in both.split(widths, 1))
        elif self.role.uses_candidates:
            candidates = selections[CANDIDATES][own_rows(batch, group)]
            selections[SELECTED] = select_across_ranks(among, (*queries, candidates), batch, group, top_k)
        else:
            selections[SELECTED] = self._select(queries, rows, keys, batch)
