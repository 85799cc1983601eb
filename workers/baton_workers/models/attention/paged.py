"""What MLA and GQA have in common: one paged KV row for each token, an optional indexer, and the attention routes."""

from abc import ABC, abstractmethod
from dataclasses import replace

import torch

from baton_kernels import backend
from baton_kernels.attention.reference import TILE_VALUES
from baton_kernels.batch import Batch
from baton_kernels.gemm.interface import Activations
from baton_kernels.indexer.interface import IndexerQueries
from baton_kernels.kv_cache.interface import RopeTable
from baton_kernels.kv_cache.layout import FP8_MAX, PAGE_SIZE, CacheLayout, LayerCache
from baton_kernels.spec import AttentionSpec, Limits
from baton_workers.cache.pools import Pool
from baton_workers.models.attention.indexer import own_rows, select_top_k
from baton_workers.models.attention.routes import AttentionRoute, split
from baton_workers.models.context import ForwardContext, ModelContext, StepMemory, attention_dtype
from baton_workers.models.interface import PagedCache, Placement
from baton_workers.models.loading.weights import WeightLoader
from baton_workers.models.rope import RopeSpec

KV_POOL, INDEXER_POOL = "latents", "keys"
MIN_GAIN_BOUND = 1e-12  # keeps the gain of all-zero weights finite


def fp8_gain(bounds: torch.Tensor) -> torch.Tensor:
    """The largest power of two by which values within `bounds` can be multiplied and still fit e4m3, as a scalar.

    The kernels have a single scale for an fp8-plain KV cache, but latents differ in size by hundreds of times between
    layers, and from the RoPE key in the same row. So that scale stays 1. Each layer multiplies what it stores by its
    own gain, and divides it out when it reads. A power of two adds no rounding error, and `bounds` come from
    replicated weights, so all ranks and workers derive the same gain.
    """
    headroom = FP8_MAX / bounds.amax().double().clamp_min(MIN_GAIN_BOUND)
    return (headroom / (2 * headroom.frexp().mantissa)).float()


class PagedAttentionSpec(ABC):
    rope: RopeSpec
    heads: int  # over all ranks
    has_indexer: bool  # a sparse layer without one reuses the latest selection

    @abstractmethod
    def layout(self, placement: Placement) -> CacheLayout: ...

    @abstractmethod
    def kernel_spec(self, placement: Placement, limits: Limits) -> AttentionSpec: ...

    def kv_cache(self, placement: Placement, layer: int) -> list[Pool]:
        layout = self.layout(placement)
        pools = [Pool(KV_POOL, (layer,), layout.latent_row_bytes, PAGE_SIZE)]
        if self.has_indexer:
            pools.append(Pool(INDEXER_POOL, (layer,), layout.index_row_bytes, PAGE_SIZE))
        return pools

    def step_memory(self, placement: Placement, limits: Limits) -> StepMemory:
        spec, value_bytes = self.kernel_spec(placement, limits), attention_dtype(placement).itemsize
        layout = spec.layout
        # For each token: the queries and outputs of its heads, the indexer's queries, and three copies of the top-k.
        head_values = spec.qk_dim + layout.key_dim + layout.latent_dim + 3 * spec.v_dim
        indexer_values = 2 * spec.index_heads * layout.index_dim
        per_token = (spec.heads * head_values + indexer_values) * value_bytes + 3 * spec.top_k * torch.int32.itemsize
        # For one ragged or masked call: the gathered KV rows, and the keys and values decompressed from them.
        keys = max(spec.dense_keys, spec.masked_context)
        decompressed = keys * (layout.key_dim + spec.heads * (spec.qk_dim + spec.v_dim)) * value_bytes
        indexer_scores = limits.workspace_bytes
        if placement.device.type == "cuda":
            return StepMemory(per_token, decompressed, max(indexer_scores, backend.gathered_prefill_bytes(spec)))
        reference_tiles = 3 * max(TILE_VALUES, limits.context * layout.key_dim) * value_bytes
        return StepMemory(per_token, 2 * decompressed + reference_tiles, indexer_scores)


class PagedBackends:
    """The backends of all layers that have one `AttentionSpec`. Raises `UnsupportedError` if the policy allows none."""

    def __init__(self, ctx: ModelContext, spec: AttentionSpec) -> None:
        self.indexer = backend.select_indexer(spec, ctx.workspace) if spec.top_k else None
        self.decode = backend.select_decode(spec, ctx.workspace)
        self.prefill = backend.select_prefill(spec, ctx.workspace)
        self.ragged = backend.select_ragged(spec, ctx.workspace)
        self.masked = backend.select_masked(spec, ctx.workspace)
        ctx.backend_names["cache"] = ctx.cache.name
        for operation in ("indexer", "decode", "prefill", "ragged", "masked"):
            if selected := getattr(self, operation):
                ctx.backend_names[operation] = selected.name


class PagedAttentionLayer(ABC):
    """A subclass defines what a KV row contains, and how queries and outputs are projected to match."""

    def __init__(
        self, layer_spec: PagedAttentionSpec, ctx: ModelContext, weights: WeightLoader, prefix: str, layer: int
    ) -> None:
        self.ctx, self.layer, self.has_indexer = ctx, layer, layer_spec.has_indexer
        self.spec = replace(layer_spec.kernel_spec(ctx.placement, ctx.limits), policy=ctx.policy)
        self.ops = ctx.once((PagedBackends, self.spec), lambda: PagedBackends(ctx, self.spec))
        self.dtype = attention_dtype(ctx.placement)
        self.rope = RopeTable(ctx.cos_sin(layer_spec.rope), layer_spec.rope.interleaved)
        self.o_proj = ctx.gemm.pack(weights.matrix(f"{prefix}.o_proj.weight"))
        self.reuses_selection = self.spec.top_k > 0 and not self.has_indexer
        self.shards_heads = self.spec.heads < layer_spec.heads
        self._view: tuple[PagedCache, LayerCache] | None = None

    def __call__(self, x: Activations, step: ForwardContext) -> torch.Tensor:
        routes, cache, selections = self.routes(step), self.layer_cache(step.cache), step.selections
        q, indexer_inputs = self.write_kv(x, step)
        outputs = []
        for index, route in enumerate(routes):
            selects = route.selects and self.has_indexer
            if route.kind in ("ragged", "masked"):
                if selects:
                    selections[index] = self._select(self.indexer_queries(indexer_inputs, route), cache, route)
                outputs.append(self._attend_decompressed(q[route.rows], cache, route, selections.get(index)))
            else:
                absorbed, indexer_queries = self.absorb_queries(q, indexer_inputs if selects else [], route)
                if indexer_queries:
                    selections[index] = self._select(indexer_queries, cache, route)
                attend = self.ops.decode if route.kind == "decode" else self.ops.prefill
                outputs.append(self.project_values(attend(absorbed, cache, route.batch, selections.get(index))))
        heads = outputs[0] if len(outputs) == 1 else Activations(torch.cat([output.values for output in outputs]))
        out = self.ctx.gemm.linear(heads, self.o_proj)
        return step.layout.reduce(out) if self.shards_heads else out

    def routes(self, step: ForwardContext) -> list[AttentionRoute]:
        """The step's routes. The first layer computes them for all layers that share its backends."""
        if self.ops not in step.routes:
            step.routes[self.ops] = split(step.batch, self.spec, self.spec.masked_context if self.ops.masked else 0)
        return step.routes[self.ops]

    def layer_cache(self, cache: PagedCache) -> LayerCache:
        """This layer's view of the KV cache. It is built once, because a cache's tensors never move."""
        if self._view is None or self._view[0] is not cache:
            layout, table = self.spec.layout, cache.table(KV_POOL)
            latents = cache.pages(KV_POOL, self.layer).view(-1, PAGE_SIZE, layout.latent_row_bytes)
            if self.has_indexer:
                keys, key_table = cache.pages(INDEXER_POOL, self.layer), cache.table(INDEXER_POOL)
            else:
                keys, key_table = latents.new_empty((0, 0)), table.new_empty((0, 0))
            self._view = cache, LayerCache(layout, latents, table, keys, key_table)
        return self._view[1]

    def _select(self, queries: IndexerQueries, cache: LayerCache, route: AttentionRoute) -> torch.Tensor:
        assert self.ops.indexer
        (q, weights), group = queries, self.ctx.groups.tensor
        rows = own_rows(route.batch, group)
        return select_top_k(self.ops.indexer, (q[rows], weights[rows]), cache, route.batch, group, self.spec.top_k)

    def _attend_decompressed(
        self, q: torch.Tensor, cache: LayerCache, route: AttentionRoute, slots: torch.Tensor | None
    ) -> Activations:
        batch = route.batch
        rows = q.new_empty((sum(span.context for span in batch.spans), cache.layout.key_dim))
        self.ctx.cache.gather(cache, batch, rows)
        qkv = self.decompress(q, rows, batch)
        if slots is None:
            assert self.ops.ragged
            attended = self.ops.ragged(*qkv, batch)
        else:
            assert self.ops.masked
            attended = self.ops.masked(*qkv, cache, batch, slots)
        return Activations(attended.flatten(1).to(cache.layout.dtype))

    @abstractmethod
    def write_kv(self, x: Activations, step: ForwardContext) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Write the KV cache. Returns this rank's queries [tokens, heads, qk_dim], and the indexer's inputs if any."""

    @abstractmethod
    def absorb_queries(
        self, q: torch.Tensor, indexer_inputs: list[torch.Tensor], route: AttentionRoute
    ) -> tuple[torch.Tensor, IndexerQueries | None]:
        """Project the route's queries so that they score KV rows directly. One kernel also prepares the indexer's."""

    @abstractmethod
    def indexer_queries(self, indexer_inputs: list[torch.Tensor], route: AttentionRoute) -> IndexerQueries:
        """Prepare only the indexer's queries for the route."""

    @abstractmethod
    def project_values(self, attended: torch.Tensor) -> Activations:
        """Map each head's weighted sum of KV rows to its output, and concatenate the heads."""

    @abstractmethod
    def decompress(
        self, q: torch.Tensor, rows: torch.Tensor, batch: Batch
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Queries, keys and values for ordinary attention over the gathered KV `rows`."""
