"""MLA. A cache row is a latent that every head's key and value are made from, and one rotated key for them all."""

import torch

from baton_kernels.batch import Batch
from baton_kernels.cache.interface import Norm
from baton_kernels.indexer.interface import Indexer
from baton_kernels.layout import CacheLayout, LayerCache
from baton_kernels.spec import AttentionSpec, Limits
from baton_workers.models.interface import Placement
from baton_workers.models.layers.attention import Attention
from baton_workers.models.layers.config import DecoderConfig
from baton_workers.models.layers.context import Context, attention_dtype
from baton_workers.models.layers.indexer import IndexerSpec, TrainedIndexer
from baton_workers.models.layers.projections import Projections, per_head
from baton_workers.models.layers.rope import softmax_gain
from baton_workers.models.loading.fields import Count, CountOrZero, Flag
from baton_workers.models.loading.manifest import Entries, Entry, by_head, share, under
from baton_workers.models.loading.weights import Weights
from baton_workers.parallel.groups import Group

DEEPSEEK_LATENT_EPS = 1e-6  # DeepSeek's norms of the two latents do not take the config's rms_norm_eps


class MlaConfig(DecoderConfig):
    q_lora_rank: CountOrZero = 0  # 0 when queries come straight from the hidden state
    kv_lora_rank: Count
    qk_nope_head_dim: Count
    qk_rope_head_dim: Count
    v_head_dim: Count
    rope_interleave: Flag = True

    @property
    def draft_layers(self) -> int:
        """A checkpoint may hold one that its config does not mention."""
        return max(self.num_nextn_predict_layers, 1)


class MlaSpec:
    """`norm_eps` is that of the query's and the key's latents."""

    def __init__(self, config: MlaConfig, norm_eps: float, indexer: IndexerSpec | None = None) -> None:
        if config.kv_lora_rank % 4:
            raise ValueError("kv_lora_rank must be a multiple of 4")
        if indexer and indexer.config.index_head_dim < config.qk_rope_head_dim:
            raise ValueError("index_head_dim must be at least qk_rope_head_dim")
        self.config, self.norm_eps, self.indexer = config, norm_eps, indexer
        self.rope = config.rope(config.qk_rope_head_dim, config.rope_interleave)
        self.qk_dim = config.qk_nope_head_dim + config.qk_rope_head_dim

    def layout(self, placement: Placement) -> CacheLayout:
        latent_dim, index_dim = self.config.kv_lora_rank, self.indexer.config.index_head_dim if self.indexer else 0
        return CacheLayout(
            placement.cache_kind, placement.dtype, latent_dim, self.rope.dim, index_dim, placement.cache_scale
        )

    def kernel_spec(self, placement: Placement, limits: Limits) -> AttentionSpec:
        return AttentionSpec(
            device=placement.device,
            layout=self.layout(placement),
            limits=limits,
            heads=len(self._held_heads(placement.groups.tensor)),
            scale=self.qk_dim**-0.5 * softmax_gain(self.rope),
            qk_dim=self.qk_dim,
            v_dim=self.config.v_head_dim,
            top_k=self.indexer.config.index_topk if self.indexer else 0,
            index_heads=self.indexer.config.index_n_heads if self.indexer else 0,
        )

    def tensors(self, group: Group) -> Entries:
        config, mine = self.config, [self._held_heads(group)]
        hidden, heads, q_rank = config.hidden_size, config.num_attention_heads, config.q_lora_rank
        latent_dim, qk_dim, v_dim = config.kv_lora_rank, self.qk_dim, config.v_head_dim
        up_dim = config.qk_nope_head_dim + v_dim
        if q_rank:
            yield "q_a_proj.weight", Entry((q_rank, hidden), "matrix")
            yield "q_a_layernorm.weight", Entry((q_rank,))
            yield "q_b_proj.weight", Entry((heads * qk_dim, q_rank), "matrix", 0, by_head(mine, qk_dim))
        else:
            yield "q_proj.weight", Entry((heads * qk_dim, hidden), "matrix", 0, by_head(mine, qk_dim))
        yield "kv_a_proj_with_mqa.weight", Entry((latent_dim + self.rope.dim, hidden), "matrix")
        yield "kv_a_layernorm.weight", Entry((latent_dim,))
        yield "kv_b_proj.weight", Entry((heads * up_dim, latent_dim), "dtype", 0, by_head(mine, up_dim))
        yield "o_proj.weight", Entry((hidden, heads * v_dim), "matrix", 1, by_head(mine, v_dim))
        if self.indexer:
            yield from under("indexer", self.indexer.tensors(hidden, q_rank))

    def derived_bytes(self, placement: Placement) -> int:
        """The up-projection is held in attention's type, which may be wider than the model's."""
        up = dict(self.tensors(placement.groups.tensor))["kv_b_proj.weight"]
        return up.held_values * (attention_dtype(placement).itemsize - placement.dtype.itemsize)

    def load(self, ctx: Context, weights: Weights, prefix: str) -> "LatentAttention":
        return LatentAttention(self, ctx, weights, prefix)

    def _held_heads(self, group: Group) -> range:
        return share(group, self.config.num_attention_heads, "attention heads")


class LatentAttention(Attention):
    def __init__(self, spec: MlaSpec, ctx: Context, weights: Weights, prefix: str) -> None:
        config, output = spec.config, weights.matrix(f"{prefix}.o_proj.weight")
        super().__init__(ctx, spec.rope, output, config.num_attention_heads, indexed=spec.indexer is not None)
        self.q_rank, self.latent_dim, self.nope_dim = config.q_lora_rank, config.kv_lora_rank, config.qk_nope_head_dim
        names = {"q": "q_a_proj" if self.q_rank else "q_proj"}
        if self.q_rank:
            self.q_norm = Norm(weights.tensor(f"{prefix}.q_a_layernorm.weight"), spec.norm_eps)
            self.q_up = ctx.dense.pack(weights.matrix(f"{prefix}.q_b_proj.weight"))
        if spec.indexer:
            self.indexer = TrainedIndexer(spec.indexer, ctx, weights, f"{prefix}.indexer")
            names |= {"index_key": "indexer.wk", "index_weights": "indexer.weights_proj"}
        names["row"] = "kv_a_proj_with_mqa"  # last, because it ends in a partial block
        self.inputs = Projections(ctx.dense, {key: weights.matrix(f"{prefix}.{n}.weight") for key, n in names.items()})
        self.latent_norm = Norm(weights.tensor(f"{prefix}.kv_a_layernorm.weight"), spec.norm_eps)
        up = weights.tensor(f"{prefix}.kv_b_proj.weight").to(ctx.attention_dtype).unflatten(0, (ctx.spec.heads, -1))
        self.key_up, self.value_up = up[:, : self.nope_dim].mT, up[:, self.nope_dim :].mT  # [heads, latent_dim, dim]

    def write(self, x: torch.Tensor, cache: LayerCache, batch: Batch) -> tuple[torch.Tensor, list[torch.Tensor]]:
        ctx, inputs, for_indexer = self.ctx, self.inputs(x), []
        ctx.cache.write_latents(inputs["row"], self.latent_norm, self.rope, cache, batch)
        q = inputs["q"]
        if self.q_rank:
            q_latent = ctx.dense.rms_norm(q, self.q_norm.weight, self.q_norm.eps)
            q = ctx.dense.linear(q_latent, self.q_up)
        if self.indexed:
            self.indexer.write(inputs["index_key"], cache, batch)
            for_indexer = [q_latent, inputs["index_weights"]]
        return q.unflatten(1, (ctx.spec.heads, -1)).to(ctx.attention_dtype), for_indexer

    def index_queries(
        self, indexer: Indexer, inputs: list[torch.Tensor], batch: Batch
    ) -> tuple[torch.Tensor, torch.Tensor]:
        q_latent, head_weights = inputs
        return self.indexer.queries(indexer, q_latent, head_weights, batch)

    def absorb(self, q: torch.Tensor, batch: Batch) -> torch.Tensor:
        nope, latent = self.nope_dim, self.latent_dim
        absorbed = q.new_empty((*q.shape[:2], self.ctx.spec.layout.key_dim))
        per_head(q[..., :nope], self.key_up.mT, absorbed[..., :latent])
        self.ctx.cache.rotate(q[..., nope:], self.rope, batch, absorbed[..., latent:])
        return absorbed

    def read(self, mixed: torch.Tensor) -> torch.Tensor:
        return per_head(mixed, self.value_up)

    def decompress(
        self, q: torch.Tensor, rows: torch.Tensor, batch: Batch
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        nope, latents = self.nope_dim, rows[:, None, : self.latent_dim]
        self.ctx.cache.rotate(q[..., nope:], self.rope, batch, q[..., nope:])
        k = q.new_empty((len(rows), *q.shape[1:]))
        per_head(latents, self.key_up, k[..., :nope])
        k[..., nope:] = rows[:, None, self.latent_dim :]
        return q, k, per_head(latents, self.value_up)
