"""DeepSeek-V4's attention, over a sliding window of tokens and over compressed KV entries.

All heads read the same KV row, as both key and value. The output projection is low-rank and takes the heads in groups,
so tensor parallelism shards whole groups.
"""

from dataclasses import replace
from typing import Annotated, Literal, NamedTuple, Self

import torch
from pydantic import model_validator

from baton_kernels.arithmetic import ceil_div
from baton_kernels.attention.compressed.interface import (
    CompressedIndexerInputs,
    CompressedKV,
    CompressorStep,
    SlidingWindow,
)
from baton_kernels.attention.compressed.layout import PagedRows, RowFormat
from baton_kernels.attention.compressed.reference import finished_entries
from baton_kernels.attention.reference import TILE_VALUES
from baton_kernels.backend import select_compressed, select_indexer
from baton_kernels.batch import Batch
from baton_kernels.gemm.interface import Activations
from baton_kernels.indexer.interface import Indexer, IndexerQueries
from baton_kernels.kv_cache.layout import PAGE_SIZE, CacheLayout, LayerCache
from baton_kernels.norm.interface import NormWeights
from baton_kernels.spec import AttentionSpec, Limits
from baton_runtime.errors import StartupError
from baton_workers.cache.pools import Pool, Window
from baton_workers.models.attention.compressor import HEAVY, SPARSE, WINDOW_ONLY, Compressor, CompressorSpec, LayerPool
from baton_workers.models.attention.indexer import own_rows, select_top_k
from baton_workers.models.config import DecoderConfig
from baton_workers.models.context import ForwardContext, ModelContext, StepMemory
from baton_workers.models.interface import PagedCache, Placement
from baton_workers.models.linear import FusedLinear, SeparableLinear, split_rows
from baton_workers.models.loading.fields import Count, Number, must_be
from baton_workers.models.loading.manifest import NamedTensors, TensorSpec, head_ranges, nonempty_shard
from baton_workers.models.loading.weights import WeightLoader
from baton_workers.models.quant.base import FLOAT32
from baton_workers.models.rope import RopeSpec
from baton_workers.parallel.groups import Group

PARTIALS_BYTES = 1 << 27  # for the split-K and split-KV partials of a small step


class CompressedAttentionConfig(DecoderConfig):
    compress_ratios: Annotated[list[Literal[0, 4, 128]], must_be("a list of 0, 4 and 128")]
    compress_rope_theta: Number
    sliding_window: Count
    num_key_value_heads: Literal[1] = 1
    head_dim: Count
    qk_rope_head_dim: Count
    q_lora_rank: Count
    o_groups: Count
    o_lora_rank: Count
    index_topk: Count
    index_n_heads: Count
    index_head_dim: Count

    @model_validator(mode="after")
    def _check_attention(self) -> Self:
        if len(self.compress_ratios) < self.num_hidden_layers:
            raise ValueError(f"compress_ratios must have a ratio for each of the {self.num_hidden_layers} layers")
        if not any(self.compress_ratios[: self.num_hidden_layers]):
            raise ValueError("compress_ratios must give at least one layer entries")
        if self.num_attention_heads % self.o_groups:
            raise ValueError("num_attention_heads must be a multiple of o_groups")
        if self.qk_rope_head_dim >= self.head_dim or self.qk_rope_head_dim > self.index_head_dim:
            raise ValueError("qk_rope_head_dim must be less than head_dim, and no more than index_head_dim")
        if self.head_dim % 2 or self.index_head_dim % 4:
            raise ValueError("head_dim must be even, and index_head_dim a multiple of 4")
        if self.o_lora_rank % self.linear_format.row_alignment:
            raise ValueError(f"o_lora_rank must be a multiple of {self.linear_format.row_alignment} for fp8 weights")
        return self


class CompressedAttentionSpec:
    indexer_ratio = SPARSE  # the smallest ratio of any layer with an indexer

    def __init__(self, config: CompressedAttentionConfig, ratio: int) -> None:
        self.config, self.ratio, self.has_indexer = config, ratio, ratio == SPARSE
        self.compressors: list[CompressorSpec] = []  # one for the KV entries, and then one for the indexer's keys
        rope = config.rope(config.qk_rope_head_dim, interleaved=True)
        if ratio == WINDOW_ONLY:
            self.rope = RopeSpec("default", rope.dim, rope.theta, interleaved=True)
        else:
            # YaRN applies only to layers with entries, and without its correction of the attention's scale.
            self.rope = replace(rope, theta=config.compress_rope_theta, attention_factor=1.0)
            pool_name = "sparse entries" if ratio == SPARSE else "heavy entries"
            self.compressors.append(CompressorSpec("compressor", pool_name, ratio, config.head_dim))
        if self.has_indexer:
            self.compressors.append(CompressorSpec("indexer.compressor", "keys", ratio, config.index_head_dim))

    @property
    def compressor_projections(self) -> dict[str, list[str]]:
        return {compressor.name: compressor.projections for compressor in self.compressors}

    def row_formats(self, placement: Placement) -> tuple[RowFormat, RowFormat]:
        """The formats of a KV row and of an indexer key."""
        if placement.cache_kind == "fp8-plain":
            raise StartupError("DeepSeek-V4 has no fp8-plain layout: use --kv-cache-dtype fp8 or unquantized")
        config, is_fp8 = self.config, placement.cache_kind == "fp8"
        return (
            RowFormat("fp8" if is_fp8 else "plain", config.head_dim, placement.dtype, config.qk_rope_head_dim),
            RowFormat("fp8-key" if is_fp8 else "plain", config.index_head_dim, placement.dtype),
        )

    def window_pool(self, placement: Placement, layer: int) -> LayerPool:
        window = Window(lookback=self.config.sliding_window - 1)
        return LayerPool.of("windows", layer, self.row_formats(placement)[0], PAGE_SIZE, window=window)

    def kv_cache(self, placement: Placement, layer: int) -> list[Pool]:
        pools = [self.window_pool(placement, layer)]
        for compressor, entry in zip(self.compressors, self.row_formats(placement), strict=False):
            pools += compressor.pools(layer, entry)
        return [each.pool for each in pools]

    def kernel_spec(self, placement: Placement, limits: Limits) -> AttentionSpec:
        """The indexer is V3.2's, and treats each entry as a token. So its context is counted in entries."""
        config, dim, rope_dim = self.config, self.config.head_dim, self.config.qk_rope_head_dim
        return AttentionSpec(
            device=placement.device,
            layout=CacheLayout(placement.cache_kind, placement.dtype, dim - rope_dim, rope_dim, config.index_head_dim),
            limits=replace(limits, context=ceil_div(limits.context, self.indexer_ratio)),
            heads=config.num_attention_heads,
            scale=dim**-0.5,
            qk_dim=dim,
            v_dim=dim,
            top_k=config.index_topk,
            index_heads=config.index_n_heads,
        )

    def tensors(self, group: Group) -> NamedTensors:
        config, linear = self.config, self.config.linear_format
        hidden, heads, dim, q_rank = config.hidden_size, config.num_attention_heads, config.head_dim, config.q_lora_rank
        heads_per_group, o_width = heads // config.o_groups, config.o_groups * config.o_lora_rank
        groups = [nonempty_shard(group, config.o_groups, "groups of attention heads")]
        local_heads, local_outputs = head_ranges(groups, heads_per_group), head_ranges(groups, config.o_lora_rank)
        yield "wq_a.weight", TensorSpec((q_rank, hidden), linear)
        yield "q_norm.weight", TensorSpec((q_rank,))
        yield "wq_b.weight", TensorSpec((heads * dim, q_rank), linear, 0, head_ranges(local_heads, dim))
        yield "wkv.weight", TensorSpec((dim, hidden), linear)
        yield "kv_norm.weight", TensorSpec((dim,))
        yield "attn_sink", TensorSpec((heads,), FLOAT32, 0, local_heads)
        yield "wo_a.weight", TensorSpec((o_width, heads_per_group * dim), linear, 0, local_outputs)
        yield "wo_b.weight", TensorSpec((hidden, o_width), linear, 1, local_outputs)
        for compressor in self.compressors:
            yield from compressor.tensors(hidden)
        if self.has_indexer:
            yield "indexer.wq_b.weight", TensorSpec((config.index_n_heads * config.index_head_dim, q_rank), linear)
            yield "indexer.weights_proj.weight", TensorSpec((config.index_n_heads, hidden))

    def derived_bytes(self, placement: Placement) -> int:
        return 0

    def step_memory(self, placement: Placement, limits: Limits) -> StepMemory:
        """One bound covers the layers of every ratio."""
        config, entries = self.config, limits.context // self.indexer_ratio
        indexer_scores = min(limits.logits_bytes, limits.tokens * entries * torch.float32.itemsize)
        queries = config.num_attention_heads * config.head_dim
        index_queries = config.index_n_heads * config.index_head_dim
        if placement.device.type == "cuda":
            local_queries = queries // placement.groups.tensor.size
            float32_inputs = config.q_lora_rank + 5 * config.head_dim + 4 * config.index_head_dim
            values = 5 * local_queries + 2 * (index_queries + float32_inputs + config.index_topk)
            # Doubled, because the allocator seldom finds a freed block of the right size.
            return StepMemory(2 * values * placement.dtype.itemsize, PARTIALS_BYTES, indexer_scores)
        value_bytes = 4 * torch.float64.itemsize  # the reference implementation keeps up to four float64 copies
        attended = config.sliding_window + max(config.index_topk, limits.context // HEAVY)
        compressor_inputs = 8 * config.head_dim  # overlapping values and gates, for two entries
        per_token = (queries + index_queries + compressor_inputs + attended) * value_bytes
        tile = max(TILE_VALUES, attended * config.head_dim, entries * config.index_head_dim)
        tiles = tile * max(1, config.index_n_heads // config.index_head_dim) * value_bytes
        return StepMemory(per_token, tiles, indexer_scores)

    def load(self, ctx: ModelContext, weights: WeightLoader, prefix: str, layer: int) -> "CompressedAttention":
        return CompressedAttention(self, ctx, weights, prefix, layer)


class AttentionOperands(NamedTuple):
    q: torch.Tensor
    indexer_queries: IndexerQueries | None
    window: SlidingWindow
    compressors: list[CompressorStep]


class CompressedAttention:
    reuses_selection = False

    def __init__(
        self, spec: CompressedAttentionSpec, ctx: ModelContext, weights: WeightLoader, prefix: str, layer: int
    ) -> None:
        config, gemm = spec.config, ctx.gemm
        self.ctx, self.config, self.ratio, self.has_indexer = ctx, config, spec.ratio, spec.has_indexer
        self.spec = replace(spec.kernel_spec(ctx.placement, ctx.limits), policy=ctx.policy)
        self.indexer = ctx.once((select_indexer, self.spec), self._select_indexer)
        self.ops = ctx.once(
            (select_compressed, self.spec),
            lambda: select_compressed(self.spec, ctx.fp8_activations, ctx.norm, self.indexer),
        )
        ctx.backend_names |= {"indexer": self.indexer.name, "compressed": self.ops.name}
        self.cos_sin, self.window_pool = ctx.cos_sin(spec.rope), spec.window_pool(ctx.placement, layer)
        self.compressors = [
            Compressor(compressor, weights, prefix, layer, entry)
            for compressor, entry in zip(spec.compressors, spec.row_formats(ctx.placement), strict=False)
        ]

        from_hidden, from_q_latent = {"q": ["wq_a"], "kv": ["wkv"]}, {"q": "wq_b"}
        if self.has_indexer:
            from_hidden["index_weights"], from_q_latent["index_q"] = ["indexer.weights_proj"], "indexer.wq_b"
        from_hidden |= spec.compressor_projections
        self.input_proj = FusedLinear(gemm, weights, prefix, from_hidden)
        self.q_proj = SeparableLinear(gemm, weights, prefix, from_q_latent, ctx.device)
        self.q_norm = NormWeights(weights.tensor(f"{prefix}.q_norm.weight"), config.rms_norm_eps)
        self.kv_norm = NormWeights(weights.tensor(f"{prefix}.kv_norm.weight"), config.rms_norm_eps)
        self.sinks = weights.tensor(f"{prefix}.attn_sink")
        local_groups = len(ctx.groups.tensor.shard(config.o_groups))
        self.wo_a = [gemm.pack(group) for group in split_rows(weights.matrix(f"{prefix}.wo_a.weight"), local_groups)]
        self.wo_b = gemm.pack(weights.matrix(f"{prefix}.wo_b.weight"))

    def __call__(self, x: Activations, step: ForwardContext) -> torch.Tensor:
        by_entry = entry_batch(step.batch, SPARSE)
        q, indexer_queries, window, compressors = self._write_kv_and_queries(x, step)
        entries = None
        if compressors:
            rows, selected = compressors[0].entries, None
            if indexer_queries:
                selected = self._select(indexer_queries, rows, compressors[1].entries, by_entry)
            entries = CompressedKV(rows, self.ratio, selected)
        return self._attend(q, window, entries, step)

    def write_kv(self, x: Activations, step: ForwardContext) -> None:
        self._write_kv_and_queries(x, step)

    def write_window(self, x: Activations, batch: Batch, cache: PagedCache) -> None:
        """Only write the sliding window, without computing the queries."""
        inputs = self.input_proj.partials(x)
        window = SlidingWindow(self.window_pool.view(cache), self.config.sliding_window, self.kv_norm, self.cos_sin)
        self.ops.write_kv(inputs["q"], self.q_norm, inputs["kv"], window, [], batch)

    def _write_kv_and_queries(self, x: Activations, step: ForwardContext) -> AttentionOperands:
        """Write the window, the compressors' state and the finished entries. The same kernels prepare the queries."""
        batch, inputs = step.batch, self.input_proj.gathered_partials(x, step.layout)
        window_rows = self.window_pool.view(step.cache)
        window = SlidingWindow(window_rows, self.config.sliding_window, self.kv_norm, self.cos_sin)
        compressors = [compressor.step(inputs[compressor.name], step.cache) for compressor in self.compressors]
        q_latent = self.ops.write_kv(inputs["q"], self.q_norm, inputs["kv"], window, compressors, batch)
        return AttentionOperands(*self._queries(q_latent, inputs, window, compressors, batch), window, compressors)

    def _select_indexer(self) -> Indexer:
        return select_indexer(self.spec, self.ctx.workspace)

    def _queries(
        self,
        q_latent: Activations,
        inputs: dict[str, torch.Tensor],
        window: SlidingWindow,
        compressors: list[CompressorStep],
        batch: Batch,
    ) -> tuple[torch.Tensor, IndexerQueries | None]:
        """The indexer's queries are only those of the tokens whose top-k this rank selects."""
        rows, index = slice(0, len(batch)), None
        if self.has_indexer:
            rows = own_rows(entry_batch(batch, self.ratio), self.ctx.groups.tensor)
        if rows == slice(0, len(batch)):
            queries = self.q_proj(q_latent)
        else:
            latents = {"q": q_latent, "index_q": Activations(q_latent.values[rows])}
            queries = {name: self.q_proj.output(name, latent) for name, latent in latents.items()}
        if self.has_indexer:
            # The published formula also scales the weights by a positive constant, which cannot change the top-k.
            index_q = queries["index_q"].unflatten(1, (self.config.index_n_heads, -1))
            index = CompressedIndexerInputs(index_q, inputs["index_weights"][:, rows], rows.start)
        q = queries["q"].unflatten(1, (len(self.sinks), -1))
        return self.ops.prepare_queries(q, window, index, compressors, batch)

    def _attend(
        self, q: torch.Tensor, window: SlidingWindow, entries: CompressedKV | None, step: ForwardContext
    ) -> torch.Tensor:
        groups = self.ops.attend(q, self.sinks, window, entries, len(self.wo_a), step.batch)
        # CPU ranks share their scratch pages. This collective also keeps a fast rank from overwriting them, in the next
        # layer, while a slow one still reads them.
        return step.layout.reduce(self._project_output(groups, q.dtype))

    def _select(self, queries: IndexerQueries, entries: PagedRows, keys: PagedRows, batch: Batch) -> torch.Tensor:
        """int32 [tokens, top_k]: slots of `entries`, padded with -1."""
        cache = LayerCache(self.spec.layout, entries.pages, entries.table, keys.pages, keys.table)
        return select_top_k(self.indexer, queries, cache, batch, self.ctx.groups.tensor, self.spec.top_k)

    def _project_output(self, groups: list[Activations], dtype: torch.dtype) -> torch.Tensor:
        gemm = self.ctx.gemm
        low_rank = [gemm.linear_partials(group, [weight])[0] for group, weight in zip(groups, self.wo_a, strict=True)]
        return gemm.linear_from_partials(torch.cat(low_rank, 2) if len(groups) > 1 else low_rank[0], self.wo_b, dtype)


def entry_batch(batch: Batch, ratio: int) -> Batch:
    """The batch as the indexer sees it: a token's position is the index of its last finished entry.

    Consecutive tokens may then have the same position, so they cannot be described as spans.
    """
    context = max(batch.max_context // ratio, 1)
    return batch.cached(
        (entry_batch, ratio), lambda: Batch(finished_entries(batch.positions, ratio) - 1, batch.sequences, context)
    )
