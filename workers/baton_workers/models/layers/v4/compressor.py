"""The compressor, which folds groups of tokens into entries, and the indexer, which picks among entries."""

import torch

from baton_kernels.batch import Batch
from baton_kernels.cache.interface import Norm
from baton_kernels.compressed import interface
from baton_kernels.compressed.layout import PagedRows
from baton_kernels.compressed.reference import finished_entries
from baton_kernels.dense.interface import Activations
from baton_kernels.layout import LayerCache
from baton_workers.models.interface import PagedCache
from baton_workers.models.layers.v4.config import SPARSE, Config
from baton_workers.models.layers.v4.context import Context
from baton_workers.models.layers.v4.pools import Compressed, overlaps
from baton_workers.models.loading.manifest import Entries, Entry, under
from baton_workers.models.loading.weights import Weights, join_rows


def compressor_tensors(config: Config, ratio: int, dim: int) -> Entries:
    width = 2 * dim if overlaps(ratio) else dim
    yield "compressor.wkv.weight", Entry((width, config.hidden_size))
    yield "compressor.wgate.weight", Entry((width, config.hidden_size))
    yield "compressor.ape", Entry((ratio, width), "float32")
    yield "compressor.norm.weight", Entry((dim,))


def indexer_tensors(config: Config) -> Entries:
    heads, dim = config.index_n_heads, config.index_head_dim
    yield "indexer.wq_b.weight", Entry((heads * dim, config.q_lora_rank), "matrix")
    yield "indexer.weights_proj.weight", Entry((heads, config.hidden_size))
    yield from under("indexer", compressor_tensors(config, SPARSE, dim))


class Compressor:
    def __init__(self, ctx: Context, weights: Weights, owner: str, pools: Compressed, layer: int) -> None:
        self.ctx, self.pools, self.layer = ctx, pools, layer
        prefix, ratio = f"{owner}.compressor", pools.entries.pool.row_tokens
        names = f"{prefix}.wkv.weight", f"{prefix}.wgate.weight"
        self.inputs = ctx.dense.pack(*weights.matrices(lambda: [join_rows(list(map(weights.read, names)))]))
        norm = Norm(weights.tensor(f"{prefix}.norm.weight"), ctx.config.rms_norm_eps)
        bias = weights.tensor(f"{prefix}.ape")
        self.weights = interface.Compressor(ratio, overlaps(ratio), bias, norm, ctx.stretched_cos_sin)

    def __call__(self, x: Activations, cache: PagedCache, batch: Batch) -> PagedRows:
        """Returns the layer's entries, with those that the step's tokens finish."""
        entries, state = (rows.of_layer(cache, self.layer) for rows in self.pools)
        inputs = self.ctx.dense.linear(x, self.inputs, torch.float32)
        self.ctx.compressed.compress(inputs, self.weights, state, entries, batch)
        return entries


class EntryIndexer:
    def __init__(self, ctx: Context, weights: Weights, owner: str, layer: int) -> None:
        self.ctx, prefix = ctx, f"{owner}.indexer"
        self.q_up = ctx.dense.pack(weights.matrix(f"{prefix}.wq_b.weight"))
        self.head_weights = ctx.dense.pack(weights.matrix(f"{prefix}.weights_proj.weight"))
        self.compressor = Compressor(ctx, weights, prefix, ctx.pools.keys, layer)

    def __call__(
        self, x: Activations, q_latent: Activations, entries: PagedRows, cache: PagedCache, batch: Batch
    ) -> torch.Tensor:
        """int32 [tokens, top_k] slots of `entries`, padded with -1."""
        ctx, keys = self.ctx, self.compressor(x, cache, batch)
        q = ctx.dense.linear(q_latent, self.q_up).unflatten(1, (ctx.config.index_n_heads, -1))
        q = ctx.compressed.queries(q, None, ctx.stretched_cos_sin, batch)
        # The published formula scales the weights by a positive constant, which cannot change the choice.
        q, head_weights = ctx.indexer.prepare(q, ctx.dense.linear(x, self.head_weights), None, batch)
        view = LayerCache(ctx.index_spec.layout, entries.parts, entries.table, keys.parts, keys.table)
        return ctx.indexer.select(q, head_weights, view, batch.once(EntryIndexer, lambda: _among_entries(batch)))


def _among_entries(batch: Batch) -> Batch:
    """Each token at the place of its last finished entry. Four tokens share a place, so they make no spans."""
    places = finished_entries(batch.positions, SPARSE) - 1
    return Batch(places, batch.sequences, max(batch.max_context // SPARSE, 1))
