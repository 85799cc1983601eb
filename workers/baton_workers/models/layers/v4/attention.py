"""Attention to a window of rows and to compressed entries. Every head reads the same row, as key and as value.

The output projection takes the heads in groups, and a rank of the tensor group holds whole groups.
"""

import torch

from baton_kernels.batch import Batch
from baton_kernels.cache.interface import Norm
from baton_kernels.compressed import interface
from baton_kernels.dense.interface import Activations, Weight
from baton_workers.models.interface import PagedCache
from baton_workers.models.layers.projections import Projections
from baton_workers.models.layers.v4.compressor import Compressor, EntryIndexer, compressor_tensors, indexer_tensors
from baton_workers.models.layers.v4.config import SPARSE, WINDOW_ONLY, Config
from baton_workers.models.layers.v4.context import Context
from baton_workers.models.loading.manifest import Entries, Entry, by_head, share
from baton_workers.models.loading.weights import Weights
from baton_workers.parallel.groups import Group


def attention_tensors(config: Config, ratio: int, group: Group) -> Entries:
    hidden, heads, dim, q_rank = config.hidden_size, config.num_attention_heads, config.head_dim, config.q_lora_rank
    group_heads, o_width = heads // config.o_groups, config.o_groups * config.o_lora_rank
    my_groups = [share(group, config.o_groups, "groups of attention heads")]
    my_heads, my_outputs = by_head(my_groups, group_heads), by_head(my_groups, config.o_lora_rank)
    yield "wq_a.weight", Entry((q_rank, hidden), "matrix")
    yield "q_norm.weight", Entry((q_rank,))
    yield "wq_b.weight", Entry((heads * dim, q_rank), "matrix", 0, by_head(my_heads, dim))
    yield "wkv.weight", Entry((dim, hidden), "matrix")
    yield "kv_norm.weight", Entry((dim,))
    yield "attn_sink", Entry((heads,), "float32", 0, my_heads)
    yield "wo_a.weight", Entry((o_width, group_heads * dim), "matrix", 0, my_outputs)
    yield "wo_b.weight", Entry((hidden, o_width), "matrix", 1, my_outputs)
    if ratio != WINDOW_ONLY:
        yield from compressor_tensors(config, ratio, dim)
    if ratio == SPARSE:
        yield from indexer_tensors(config)


class Attention:
    def __init__(self, ctx: Context, weights: Weights, prefix: str, layer: int) -> None:
        config, dense = ctx.config, ctx.dense
        self.ctx, self.layer, self.ratio, self.eps = ctx, layer, config.ratios[layer], config.rms_norm_eps
        self.cos_sin = ctx.plain_cos_sin if self.ratio == WINDOW_ONLY else ctx.stretched_cos_sin
        self.inputs = Projections(dense, weights, {name: f"{prefix}.{name}.weight" for name in ("wq_a", "wkv")})
        self.q_norm = weights.tensor(f"{prefix}.q_norm.weight")
        self.q_up = dense.pack(weights.matrix(f"{prefix}.wq_b.weight"))
        self.row_norm = Norm(weights.tensor(f"{prefix}.kv_norm.weight"), self.eps)
        self.sinks = weights.tensor(f"{prefix}.attn_sink")
        groups = _split_rows(weights.matrix(f"{prefix}.wo_a.weight"), len(ctx.groups.tensor.share(config.o_groups)))
        self.group_outputs = [dense.pack(weight) for weight in groups]
        self.output = dense.pack(weights.matrix(f"{prefix}.wo_b.weight"))
        pools = ctx.pools.by_ratio.get(self.ratio)
        self.compressor = Compressor(ctx, weights, prefix, pools, layer) if pools else None
        self.indexer = EntryIndexer(ctx, weights, prefix, layer) if self.ratio == SPARSE else None

    def __call__(self, x: Activations, cache: PagedCache, batch: Batch) -> torch.Tensor:
        ctx, inputs, window = self.ctx, self.inputs(x), self.ctx.pools.window.of_layer(cache, self.layer)
        ctx.compressed.write_window(inputs["wkv"], self.row_norm, self.cos_sin, window, batch)
        q_latent = ctx.dense.rms_norm(inputs["wq_a"], self.q_norm, self.eps)
        q = ctx.dense.linear(q_latent, self.q_up).unflatten(1, (len(self.sinks), -1))
        q = ctx.compressed.queries(q, self.eps, self.cos_sin, batch)
        entries = None
        if self.compressor:
            rows = self.compressor(x, cache, batch)
            chosen = self.indexer(x, q_latent, rows, cache, batch) if self.indexer else None
            entries = interface.Entries(rows, self.ratio, chosen)
        heads = ctx.compressed.attend(q, self.sinks, self.cos_sin, window, ctx.config.sliding_window, entries, batch)
        groups = zip(heads.flatten(1).chunk(len(self.group_outputs), 1), self.group_outputs, strict=True)
        low_rank = torch.cat([ctx.dense.linear(Activations(group), weight) for group, weight in groups], 1)
        # The ranks of a CPU share scratch pages, and this sum keeps one from writing the next layer's too soon.
        return ctx.groups.tensor.all_reduce(ctx.dense.linear(Activations(low_rank), self.output))


def _split_rows(weight: Weight, count: int) -> list[Weight]:
    if weight.scales is None:
        return [Weight(values) for values in weight.values.chunk(count)]
    return [Weight(*pair) for pair in zip(weight.values.chunk(count), weight.scales.chunk(count), strict=True)]
