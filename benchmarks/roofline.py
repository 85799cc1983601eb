"""The least time that an H100 could take over a step of a model, from its config alone."""

import math

from baton_kernels.layout import CacheLayout
from baton_workers.models.config import Mla, ModelConfig
from baton_workers.models.manifest import EMBEDDING, HEAD, Entry, manifest
from baton_workers.models.shard import Shard
from benchmarks.timing import BYTES_PER_US, FLOPS_PER_US

FP8_GAIN = 2  # fp8's rate over bf16's


def _layer_tensors(config: ModelConfig, experts_used: float) -> list[tuple[Entry, float, bool]]:
    """Each tensor between the embedding and the head, the share of it that is used, and whether it is fp8."""
    share = experts_used / config.moe.experts if config.moe else 0.0
    return [
        (entry, share if ".experts." in name else 1.0, config.fp8 and entry.held_as == "matrix")
        for name, entry in manifest(config, Shard()).items()
        if name not in (EMBEDDING, HEAD)
    ]


def decode_floor_us(config: ModelConfig, layout: CacheLayout, batch: int, context: int, experts_used: float) -> float:
    """Reading once the weights, each layer's chosen experts, the indexer's keys and the selected rows."""
    size = layout.dtype.itemsize
    tensors = _layer_tensors(config, experts_used)
    weights = sum(math.prod(entry.shape) * share * (1 if fp8 else size) for entry, share, fp8 in tensors)
    head = config.vocab_size * config.hidden * size
    rows = config.layers * min(context, config.top_k or context) * layout.latent_row_bytes
    keys = sum(config.indexer_layers) * context * layout.index_row_bytes
    return (weights + head + batch * (rows + keys)) / BYTES_PER_US


def prefill_floor_us(config: ModelConfig, layout: CacheLayout, tokens: int) -> float:
    """The products of one prompt. fp8 weights and the indexer count at fp8's rate, and the rest at bf16's."""
    tensors = _layer_tensors(config, config.moe.per_token if config.moe else 0)
    products = tokens * sum(math.prod(entry.shape) * share / (FP8_GAIN if fp8 else 1) for entry, share, fp8 in tensors)

    # Tokens within top-k need no indexer, and can attend with decompressed heads, which are narrower.
    within = min(tokens, config.top_k or tokens)
    dense_pairs, all_pairs = within * (within + 1) / 2, tokens * (tokens + 1) / 2
    if isinstance(heads := config.attention, Mla):
        dense_width, sparse_width = heads.nope_dim + config.rope.dim + heads.v_dim, layout.key_dim + layout.latent_dim
    else:
        dense_width = sparse_width = 2 * heads.head_dim
    attention = config.heads * (dense_pairs * dense_width + (tokens - within) * config.top_k * sparse_width)
    indexer = (all_pairs - dense_pairs) * config.index_heads * config.index_dim / FP8_GAIN
    return 2 * (products + config.layers * attention + sum(config.indexer_layers) * indexer) / FLOPS_PER_US
