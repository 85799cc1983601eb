"""The model, for every family: embedding, layers of attention and MLP, and the head."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from baton_kernels.attention.interface import PagedAttention, RaggedAttention
from baton_kernels.batch import Batch
from baton_kernels.cache.interface import CacheOps, Norm, Rope
from baton_kernels.dense.interface import DenseOps, Experts, Routing, Weight
from baton_kernels.indexer.interface import Indexer
from baton_kernels.layout import PAGE_SIZE, LayerCache
from baton_kernels.spec import AttentionSpec
from baton_workers.models.config import Gqa, Mla, ModelConfig, Moe
from baton_workers.models.manifest import EMBEDDING, HEAD, held_heads
from baton_workers.models.routes import Route, split
from baton_workers.models.shard import Shard
from baton_workers.models.weights import Weights, join_rows, pad_to_blocks

INNER_EPS = 1e-6  # of the norms inside MLA and its indexer, whatever the config's rms_norm_eps

Selections = list[torch.Tensor | None]  # the slots that each route's tokens attend to


@dataclass(frozen=True)
class Context:
    """What all the layers of a rank share."""

    config: ModelConfig
    spec: AttentionSpec
    shard: Shard
    cos_sin: torch.Tensor
    dense: DenseOps
    cache: CacheOps
    indexer: Indexer | None
    decode: PagedAttention
    prefill: PagedAttention
    ragged: RaggedAttention

    @property
    def attention_dtype(self) -> torch.dtype:
        """A CPU stays in float64 from the queries to the heads' results, so every route rounds to the same bits."""
        return torch.float64 if self.spec.device.type == "cpu" else self.spec.layout.dtype


class Transformer:
    def __init__(self, ctx: Context, weights: Weights) -> None:
        self.ctx = ctx
        self.vocabulary = ctx.shard.share(ctx.config.vocab_size)
        self.embedding = weights.tensor(EMBEDDING)
        self.head = ctx.dense.pack(Weight(self.embedding) if ctx.config.tied_embeddings else weights.matrix(HEAD))
        self.layers = [Layer(ctx, weights, index) for index in range(ctx.config.layers)]
        self.norm = weights.tensor("model.norm.weight")
        operations = ("dense", "cache", "indexer", "decode", "prefill", "ragged")
        self.backends = {name: getattr(ctx, name).name for name in operations if getattr(ctx, name)}

    def forward(self, tokens: torch.Tensor, batch: Batch, caches: Sequence[LayerCache]) -> torch.Tensor:
        norm, eps = self.ctx.dense.rms_norm, self.ctx.config.norm_eps
        routes = split(batch, self.ctx.spec)
        selections: Selections = [None] * len(routes)
        x = residual = self._embed(tokens)
        for layer, cache in zip(self.layers, caches, strict=True):
            x = norm(x, layer.attention_norm, eps, None if x is residual else residual)
            x = layer.attention(x, cache, batch, routes, selections)
            x = self.ctx.shard.all_reduce(layer.mlp(norm(x, layer.mlp_norm, eps, residual)))
        return norm(x, self.norm, eps, residual)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        held = self.ctx.dense.linear(hidden, self.head, torch.float32)
        return self.ctx.shard.all_gather(held, self.ctx.config.vocab_size)

    def _embed(self, tokens: torch.Tensor) -> torch.Tensor:
        if self.ctx.shard.size == 1:
            return self.embedding.index_select(0, tokens)
        local = tokens - self.vocabulary.start
        held = local.clamp(0, len(self.vocabulary) - 1)
        return self.ctx.shard.all_reduce(self.embedding.index_select(0, held) * (held == local)[:, None])


class Layer:
    def __init__(self, ctx: Context, weights: Weights, index: int) -> None:
        config, prefix = ctx.config, f"model.layers.{index}"
        self.attention_norm = weights.tensor(f"{prefix}.input_layernorm.weight")
        self.mlp_norm = weights.tensor(f"{prefix}.post_attention_layernorm.weight")
        self.attention: Attention
        if isinstance(config.attention, Mla):
            self.attention = LatentAttention(ctx, weights, index, config.attention)
        else:
            self.attention = AdaptedAttention(ctx, weights, index, config.attention)
        self.mlp: Mlp | MixtureOfExperts
        if config.moe and config.moe.layers[index]:
            self.mlp = MixtureOfExperts(ctx, weights, f"{prefix}.mlp", config.moe)
        else:
            self.mlp = Mlp(ctx, weights, f"{prefix}.mlp")


class Mlp:
    def __init__(self, ctx: Context, weights: Weights, prefix: str) -> None:
        self.dense = ctx.dense
        self.gate_up, self.down = map(ctx.dense.pack, weights.mlp(prefix))

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return self.dense.mlp(x, self.gate_up, self.down)


class MixtureOfExperts:
    def __init__(self, ctx: Context, weights: Weights, prefix: str, moe: Moe) -> None:
        self.dense = ctx.dense
        group_top = min(2 if moe.sigmoid else 1, moe.experts // moe.groups)
        self.routing = Routing(
            moe.per_token, moe.sigmoid, moe.groups, moe.kept_groups, group_top, moe.normalise, moe.scale
        )
        self.gate = weights.tensor(f"{prefix}.gate.weight")
        self.bias = weights.tensor(f"{prefix}.gate.e_score_correction_bias") if moe.sigmoid else None
        self.shared = Mlp(ctx, weights, f"{prefix}.shared_experts") if moe.shared_width else None
        mine = ctx.shard.share(moe.experts)
        gate_up, down = map(ctx.dense.pack, weights.experts(f"{prefix}.experts", mine))
        self.experts = Experts(gate_up, down, mine.start, ctx.shard.size)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        out = self.dense.experts(x, *self.dense.route(x, self.gate, self.bias, self.routing), self.experts)
        return out.add_(self.shared(x)) if self.shared else out


class Projections:
    """Several products of one input, computed as one for the fp8 matrices and one for the others."""

    def __init__(self, dense: DenseOps, matrices: dict[str, Weight]) -> None:
        self.dense, self.names = dense, list(matrices)
        self.products: list[tuple[Weight, dict[str, slice]]] = []
        for fp8 in (True, False):
            if names := [name for name, weight in matrices.items() if (weight.scales is not None) == fp8]:
                parts = [*(pad_to_blocks(matrices[name], 0) for name in names[:-1]), matrices[names[-1]]]
                columns, start = {}, 0
                for name, part in zip(names, parts, strict=True):
                    columns[name] = slice(start, start + len(matrices[name].values))
                    start += len(part.values)
                self.products.append((dense.pack(join_rows(parts)), columns))
        self.gapless = len(self.products) == 1 and start == sum(len(weight.values) for weight in matrices.values())

    def __call__(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        results = [(self.dense.linear(x, weight), columns) for weight, columns in self.products]
        return {name: result[:, place] for result, columns in results for name, place in columns.items()}

    def joined(self, x: torch.Tensor) -> torch.Tensor:
        """The results side by side, in the order of the matrices."""
        if self.gapless:
            return self.dense.linear(x, self.products[0][0])
        results = self(x)
        return torch.cat([results[name] for name in self.names], 1)


def per_head(x: torch.Tensor, matrices: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    """[tokens, heads, n] from `x` [tokens, heads or 1, m] and `matrices` [heads, m, n], written in place."""
    if out is None:
        out = x.new_empty((len(x), len(matrices), matrices.shape[2]))
    torch.bmm(x.transpose(0, 1).expand(len(matrices), -1, -1), matrices, out=out.transpose(0, 1))
    return out


class Attention(ABC):
    """Writes a step's tokens to the cache, and takes each route through it. A subclass says what a row means."""

    def __init__(self, ctx: Context, weights: Weights, index: int) -> None:
        self.ctx = ctx
        self.prefix = f"model.layers.{index}.self_attn"
        self.indexed = ctx.config.indexer_layers[index]
        self.rope = Rope(ctx.cos_sin, ctx.config.rope.interleaved)
        self.output = ctx.dense.pack(weights.matrix(f"{self.prefix}.o_proj.weight"))

    def __call__(
        self, x: torch.Tensor, cache: LayerCache, batch: Batch, routes: list[Route], selections: Selections
    ) -> torch.Tensor:
        """`selections` come in as the previous layer's, and leave as this one's."""
        ctx = self.ctx
        q, for_indexer = self.write(x, cache, batch)
        results = []
        for number, route in enumerate(routes):
            if route.way == "ragged":
                rows = q.new_empty((sum(span.context for span in route.batch.spans), cache.layout.key_dim))
                ctx.cache.gather(cache, route.batch, rows)
                results.append(ctx.ragged(*self.decompress(q[route.rows], rows, route.batch), route.batch))
                continue
            if (slots := selections[number]) is not None and not self.indexed:
                # A page's layers lie side by side, so the same tokens are one page further on.
                slots = torch.add(slots, slots >= 0, alpha=PAGE_SIZE)
            elif route.selects and ctx.indexer:
                queries = self.index_queries(ctx.indexer, [part[route.rows] for part in for_indexer], route.batch)
                slots = ctx.indexer.select(*queries, cache, route.batch)
            selections[number] = slots
            attend = ctx.decode if route.way == "decode" else ctx.prefill
            results.append(self.read(attend(self.absorb(q[route.rows], route.batch), cache, route.batch, slots)))
        heads = results[0] if len(results) == 1 else torch.cat(results)
        out = ctx.dense.linear(heads.flatten(1).to(x.dtype), self.output)
        return ctx.shard.all_reduce(out) if ctx.spec.heads < ctx.config.heads else out

    @abstractmethod
    def write(self, x: torch.Tensor, cache: LayerCache, batch: Batch) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Store the tokens. Returns this rank's queries [tokens, heads, qk_dim], and what `index_queries` needs."""

    @abstractmethod
    def index_queries(
        self, indexer: Indexer, inputs: list[torch.Tensor], batch: Batch
    ) -> tuple[torch.Tensor, torch.Tensor]: ...

    @abstractmethod
    def absorb(self, q: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Queries that score cache rows as they are."""

    @abstractmethod
    def read(self, mixed: torch.Tensor) -> torch.Tensor:
        """Each head's result, from its mixture of cache rows."""

    @abstractmethod
    def decompress(
        self, q: torch.Tensor, rows: torch.Tensor, batch: Batch
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Queries, keys and values for ordinary attention over the cache `rows`."""


class LatentAttention(Attention):
    """MLA. A row is a latent that every head's key and value are made from, and one rotated key for them all."""

    def __init__(self, ctx: Context, weights: Weights, index: int, mla: Mla) -> None:
        super().__init__(ctx, weights, index)
        self.mla, prefix = mla, self.prefix
        names = {"q": "q_a_proj" if mla.q_rank else "q_proj"}
        if mla.q_rank:
            self.q_norm = weights.tensor(f"{prefix}.q_a_layernorm.weight")
            self.q_up = ctx.dense.pack(weights.matrix(f"{prefix}.q_b_proj.weight"))
        if self.indexed:
            names |= {"index_key": "indexer.wk", "index_weights": "indexer.weights_proj"}
            self.index_up = ctx.dense.pack(weights.matrix(f"{prefix}.indexer.wq_b.weight"))
            scale, bias = (weights.tensor(f"{prefix}.indexer.k_norm.{name}") for name in ("weight", "bias"))
            self.index_norm = Norm(scale, INNER_EPS, bias)
            self.index_rope = Rope(ctx.cos_sin, ctx.config.index_interleaved)
        names["row"] = "kv_a_proj_with_mqa"  # last, because it ends in a partial block
        self.inputs = Projections(ctx.dense, {key: weights.matrix(f"{prefix}.{n}.weight") for key, n in names.items()})
        self.latent_norm = Norm(weights.tensor(f"{prefix}.kv_a_layernorm.weight"), INNER_EPS)
        up = weights.tensor(f"{prefix}.kv_b_proj.weight").to(ctx.attention_dtype).unflatten(0, (ctx.spec.heads, -1))
        self.key_up, self.value_up = up[:, : mla.nope_dim].mT, up[:, mla.nope_dim :].mT  # [heads, latent_dim, dim]

    def write(self, x: torch.Tensor, cache: LayerCache, batch: Batch) -> tuple[torch.Tensor, list[torch.Tensor]]:
        ctx, inputs, for_indexer = self.ctx, self.inputs(x), []
        ctx.cache.write_latents(inputs["row"], self.latent_norm, self.rope, cache, batch)
        q = inputs["q"]
        if self.mla.q_rank:
            q_latent = ctx.dense.rms_norm(q, self.q_norm, INNER_EPS)
            q = ctx.dense.linear(q_latent, self.q_up)
        if self.indexed:
            ctx.cache.write_keys(inputs["index_key"], self.index_norm, self.index_rope, cache, batch)
            for_indexer = [q_latent, inputs["index_weights"]]
        return q.unflatten(1, (ctx.spec.heads, -1)).to(ctx.attention_dtype), for_indexer

    def index_queries(
        self, indexer: Indexer, inputs: list[torch.Tensor], batch: Batch
    ) -> tuple[torch.Tensor, torch.Tensor]:
        # The published formula scales the weights by a positive constant, which cannot change the choice.
        q_latent, weights = inputs
        q = self.ctx.dense.linear(q_latent, self.index_up).unflatten(1, (self.ctx.spec.index_heads, -1))
        return indexer.prepare(q, weights, self.index_rope, batch)

    def absorb(self, q: torch.Tensor, batch: Batch) -> torch.Tensor:
        nope, latent = self.mla.nope_dim, self.mla.latent_dim
        absorbed = q.new_empty((*q.shape[:2], self.ctx.spec.layout.key_dim))
        per_head(q[..., :nope], self.key_up.mT, absorbed[..., :latent])
        self.ctx.cache.rotate(q[..., nope:], self.rope, batch, absorbed[..., latent:])
        return absorbed

    def read(self, mixed: torch.Tensor) -> torch.Tensor:
        return per_head(mixed, self.value_up)

    def decompress(
        self, q: torch.Tensor, rows: torch.Tensor, batch: Batch
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        nope, latents = self.mla.nope_dim, rows[:, None, : self.mla.latent_dim]
        self.ctx.cache.rotate(q[..., nope:], self.rope, batch, q[..., nope:])
        k = q.new_empty((len(rows), *q.shape[1:]))
        per_head(latents, self.key_up, k[..., :nope])
        k[..., nope:] = rows[:, None, self.mla.latent_dim :]
        return q, k, per_head(latents, self.value_up)


class AdaptedAttention(Attention):
    """Grouped-query attention. A row is the values of all the key heads, and then their rotated keys.

    In a padded row this is MLA whose up-projections only pick a head's own group. The torch back ends also take
    unpadded rows, and then pick the groups themselves. The indexer scores with the model's own queries and keys.
    """

    def __init__(self, ctx: Context, weights: Weights, index: int, gqa: Gqa) -> None:
        super().__init__(ctx, weights, index)
        self.gqa, layout, heads = gqa, ctx.spec.layout, ctx.config.heads
        names = [f"{self.prefix}.{name}_proj" for name in "vkq"]  # a row is then a slice, and so is all that rotates
        self.inputs = Projections(ctx.dense, {name: weights.matrix(f"{name}.weight") for name in names})
        self.bias = torch.cat([weights.tensor(f"{name}.bias") for name in names]) if gqa.bias else None
        mine = held_heads(ctx.config, ctx.shard)[0]
        self.in_group = slice(mine.start, mine.stop)
        self.padding = layout.key_dim - 2 * gqa.width
        if self.padding:
            eye = torch.eye(layout.key_dim, dtype=ctx.attention_dtype, device=ctx.spec.device)
            picks = eye[:, : 2 * gqa.width].unflatten(1, (2, gqa.kv_heads, -1)).permute(1, 2, 0, 3)
            values, self.key_up = picks.repeat_interleave(ctx.spec.heads // gqa.kv_heads, 1)
            self.value_up = values[:, : layout.latent_dim]
            self.index_up = picks[0, :, : gqa.width].mT.repeat_interleave(heads // gqa.kv_heads, 0).to(layout.dtype)

    def write(self, x: torch.Tensor, cache: LayerCache, batch: Batch) -> tuple[torch.Tensor, list[torch.Tensor]]:
        ctx, width = self.ctx, self.gqa.width
        vkq = self.inputs.joined(x)
        if self.bias is not None:
            vkq += self.bias
        turning = vkq[:, width:].unflatten(1, (-1, self.gqa.head_dim))
        ctx.cache.rotate(turning, self.rope, batch, turning)
        row = vkq[:, : 2 * width]
        row = torch.nn.functional.pad(row, (0, self.padding)) if self.padding else row
        ctx.cache.write_latents(row, None, None, cache, batch)
        ctx.cache.write_keys(vkq[:, width : 2 * width], None, None, cache, batch)
        q = every_head = turning[:, self.gqa.kv_heads :]
        if ctx.spec.heads < ctx.config.heads:
            q = q.unflatten(1, (self.gqa.kv_heads, -1))[:, :, self.in_group].flatten(1, 2)
        return q.to(ctx.attention_dtype), [every_head]

    def index_queries(
        self, indexer: Indexer, inputs: list[torch.Tensor], batch: Batch
    ) -> tuple[torch.Tensor, torch.Tensor]:
        (q,) = inputs
        weights = batch.once(AdaptedAttention, lambda: q.new_ones(q.shape[:2]))
        return indexer.prepare(per_head(q, self.index_up) if self.padding else q, weights, None, batch)

    def absorb(self, q: torch.Tensor, batch: Batch) -> torch.Tensor:
        return per_head(q, self.key_up.mT) if self.padding else q

    def read(self, mixed: torch.Tensor) -> torch.Tensor:
        return per_head(mixed, self.value_up) if self.padding else mixed

    def decompress(
        self, q: torch.Tensor, rows: torch.Tensor, batch: Batch
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        v, k = rows[:, : 2 * self.gqa.width].unflatten(1, (2, self.gqa.kv_heads, -1)).unbind(1)
        if self.padding:
            v, k = (part.repeat_interleave(q.shape[1] // self.gqa.kv_heads, 1) for part in (v, k))
        return q, k, v
