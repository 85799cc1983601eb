"""Roofline bounds: the minimum bytes and FLOPs of a model's step, computed from its config."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch

from baton_kernels.moe.interface import TopKOutput
from baton_kernels.spec import AttentionSpec, Limits
from baton_workers.models.attention.compressed import CompressedAttentionSpec
from baton_workers.models.attention.compressor import HEAVY
from baton_workers.models.attention.mla import MlaSpec
from baton_workers.models.attention.paged import INDEXER_POOL, PagedAttentionSpec
from baton_workers.models.attention.shared_entries import SharedEntriesSpec
from baton_workers.models.decoder import Decoder
from baton_workers.models.families.base import DecoderFamily
from baton_workers.models.families.deepseek_v4 import DeepseekV4Config
from baton_workers.models.interface import Family, Model, Placement
from baton_workers.models.moe import Moe, MoeSpec
from baton_workers.models.quant.block_fp8 import BlockFp8
from baton_workers.parallel.groups import Groups
from benchmarks.timing import FLOPS_PER_US

FP8_SPEEDUP = 2  # the ratio of fp8 to bf16 tensor core throughput


@contextmanager
def record_routed_experts(model: Model) -> Iterator[list[torch.Tensor]]:
    """Yield a list that records each MoE layer's routed expert ids, as int32 [tokens, top-k]. It launches no kernel.

    A tensor that was recorded during CUDA graph capture holds the ids from that graph's latest replay.
    """
    assert isinstance(model, Decoder)
    backends = {layer.ffn.ops for layer in model.layers if isinstance(layer.ffn, Moe)}
    chosen: list[torch.Tensor] = []

    def record(route: Callable[..., TopKOutput], *arguments: Any, **named: Any) -> TopKOutput:
        choices = route(*arguments, **named)
        chosen.append(choices.ids)
        return choices

    with ExitStack() as patches:
        for ops in backends:
            patches.enter_context(mock.patch.object(ops, "route", partial(record, ops.route)))
        yield chosen


def is_v4(family: Family) -> bool:
    return isinstance(family, DecoderFamily) and isinstance(family.config, DeepseekV4Config)


def decode_bytes(family: Family, placement: Placement, batch: int, context: int, experts_used: float) -> float:
    """The bytes that a decode step must read: the weights, the routed experts, the indexer keys and the selected KV."""
    assert isinstance(family, DecoderFamily)
    if is_v4(family):
        return _v4_decode_bytes(family, placement, batch, context, experts_used)
    spec, value_bytes = _unsharded_attention(family, placement), placement.dtype.itemsize
    fp8, others = _used_weights(family, experts_used)
    head = family.vocab_size * family.config.hidden_size
    rows = len(family.layers) * min(context, spec.top_k or context) * spec.layout.latent_row_bytes
    keys = _indexer_layers(family, placement) * context * spec.layout.index_row_bytes
    return fp8 + (others + head) * value_bytes + batch * (rows + keys)


def _v4_decode_bytes(
    family: DecoderFamily, placement: Placement, batch: int, context: int, experts_used: float
) -> float:
    config = family.config
    assert isinstance(config, DeepseekV4Config)
    weights = 0.0
    for name, tensor in family.manifest(Groups()).items():
        if name != config.names.embedding and not name.endswith("tid2eid"):  # a token reads only one row of these
            size = tensor.shard_bytes(placement.device, placement.dtype)
            weights += size * (experts_used / config.n_routed_experts if tensor.routed else 1)
    cache = 0
    for attention in (layer.attention for layer in family.layers):
        assert isinstance(attention, CompressedAttentionSpec)
        cache += _v4_cache_bytes(attention, placement, context)
    return weights + batch * cache


def _v4_cache_bytes(attention: CompressedAttentionSpec, placement: Placement, context: int) -> int:
    """What one token reads in one layer. A V4.1 layer that reuses a selection counts only its window."""
    config, (kv, key) = attention.config, attention.row_formats(placement)
    entries = keys = context // attention.ratio if attention.has_indexer or attention.ratio == HEAVY else 0
    if not attention.has_indexer:
        return (min(context, config.sliding_window) + entries) * kv.row_bytes
    if isinstance(attention, SharedEntriesSpec) and attention.uses_candidates:
        keys = min(keys, attention.config.candidate_topk_blocks * attention.config.candidate_block_size)
    return (min(context, config.sliding_window) + min(entries, config.index_topk)) * kv.row_bytes + keys * key.row_bytes


def prefill_floor_us(family: Family, placement: Placement, tokens: int) -> float:
    """The minimum time for one prompt's FLOPs.

    fp8 GEMMs and the indexer count at the fp8 rate, and the rest at the bf16 rate.
    """
    assert isinstance(family, DecoderFamily)
    spec = _unsharded_attention(family, placement)
    fp8, others = _used_weights(family, experts_used=None)
    gemm_macs = tokens * (fp8 / FP8_SPEEDUP + others)

    # The first top-k tokens need no indexer. They can use dense MHA, whose head dimension is smaller than absorbed
    # MLA's.
    within = min(tokens, spec.top_k or tokens)
    dense_pairs, all_pairs = within * (within + 1) / 2, tokens * (tokens + 1) / 2
    dense_width = sparse_width = spec.qk_dim + spec.v_dim
    # For GQA models, the padding that the adapter adds is not counted as required work.
    if isinstance(family.layers[0].attention, MlaSpec):
        sparse_width = spec.layout.key_dim + spec.layout.latent_dim
    attention = spec.heads * (dense_pairs * dense_width + (tokens - within) * spec.top_k * sparse_width)
    indexer = (all_pairs - dense_pairs) * spec.index_heads * spec.layout.index_dim / FP8_SPEEDUP
    return (
        2 * (gemm_macs + len(family.layers) * attention + _indexer_layers(family, placement) * indexer) / FLOPS_PER_US
    )


def _unsharded_attention(family: DecoderFamily, placement: Placement) -> AttentionSpec:
    no_limits = Limits(tokens=0, sequences=0, context=0, logits_bytes=0)  # only the head dimensions are read
    attention = family.layers[0].attention
    assert isinstance(attention, PagedAttentionSpec)
    return attention.kernel_spec(replace(placement, groups=Groups()), no_limits)


def _indexer_layers(family: DecoderFamily, placement: Placement) -> int:
    return sum(len(pool.layers) for pool in family.pools(placement) if pool.name == INDEXER_POOL)


def _used_weights(family: DecoderFamily, experts_used: float | None) -> tuple[float, float]:
    """Count the layers' fp8 parameters and their other parameters.

    Each MoE layer counts `experts_used` routed experts, or one token's top-k if that is None.
    """
    fp8 = others = 0.0
    for index, layer in enumerate(family.layers):
        routed_fraction = 0.0
        if isinstance(layer.ffn, MoeSpec):
            used = layer.ffn.routing.top_k if experts_used is None else experts_used
            routed_fraction = used / layer.ffn.config.n_routed_experts
        for _, tensor in layer.tensors(family.config, family.config.names.layer(index), Groups()):
            values = math.prod(tensor.shape) * (routed_fraction if tensor.routed else 1)
            if isinstance(tensor.format, BlockFp8):
                fp8 += values
            else:
                others += values
    return fp8, others
