"""The trained indexer of a sparse MLA layer, which picks the tokens to attend to."""

from dataclasses import dataclass

import torch

from baton_kernels.batch import Batch
from baton_kernels.cache.interface import Norm, Rope
from baton_kernels.indexer.interface import Indexer
from baton_kernels.layout import LayerCache
from baton_workers.models.layers.context import Context
from baton_workers.models.loading.fields import Count, Section
from baton_workers.models.loading.manifest import Entries, Entry
from baton_workers.models.loading.weights import Weights

KEY_NORM_EPS = 1e-6  # whatever the config's rms_norm_eps


class IndexerConfig(Section):
    index_topk: Count
    index_n_heads: Count
    index_head_dim: Count


@dataclass(frozen=True)
class IndexerSpec:
    config: IndexerConfig
    interleaved: bool  # its RoPE's pairs, which need not be attention's

    def tensors(self, hidden: int, q_rank: int) -> Entries:
        heads, dim = self.config.index_n_heads, self.config.index_head_dim
        yield "wq_b.weight", Entry((heads * dim, q_rank), "matrix")
        yield "wk.weight", Entry((dim, hidden), "matrix")
        yield "k_norm.weight", Entry((dim,), "float32")
        yield "k_norm.bias", Entry((dim,), "float32")
        yield "weights_proj.weight", Entry((heads, hidden))


class TrainedIndexer:
    """Its two products of the hidden state, `wk` and `weights_proj`, are computed together with attention's."""

    def __init__(self, spec: IndexerSpec, ctx: Context, weights: Weights, prefix: str) -> None:
        self.ctx = ctx
        self.q_up = ctx.dense.pack(weights.matrix(f"{prefix}.wq_b.weight"))
        scale, bias = weights.tensor(f"{prefix}.k_norm.weight"), weights.tensor(f"{prefix}.k_norm.bias")
        self.key_norm = Norm(scale, KEY_NORM_EPS, bias)
        self.rope = Rope(ctx.cos_sin, spec.interleaved)

    def write(self, keys: torch.Tensor, cache: LayerCache, batch: Batch) -> None:
        self.ctx.cache.write_keys(keys, self.key_norm, self.rope, cache, batch)

    def queries(
        self, backend: Indexer, q_latent: torch.Tensor, head_weights: torch.Tensor, batch: Batch
    ) -> tuple[torch.Tensor, torch.Tensor]:
        # The published formula scales the weights by a positive constant, which cannot change the choice.
        q = self.ctx.dense.linear(q_latent, self.q_up).unflatten(1, (self.ctx.spec.index_heads, -1))
        return backend.prepare(q, head_weights, self.rope, batch)
