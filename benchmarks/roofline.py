"""The least time that an H100 could take over a step of a whole model, from its config alone."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import torch

from baton_kernels.dense.interface import Activations, Choices, Experts
from baton_kernels.spec import AttentionSpec, Limits
from baton_workers.models.families.stack import Stack
from baton_workers.models.interface import Family, Model, Placement
from baton_workers.models.layers.decoder import Decoder
from baton_workers.models.layers.experts import MoeSpec
from baton_workers.models.layers.latent_attention import MlaSpec
from baton_workers.models.layers.pools import KEYS
from baton_workers.parallel.groups import Groups
from benchmarks.timing import BYTES_PER_US, FLOPS_PER_US

FP8_GAIN = 2  # fp8's rate over bf16's


@contextmanager
def chosen_experts(model: Model) -> Iterator[list[torch.Tensor]]:
    """A list that gains int32 [tokens, experts a token] whenever a layer runs its experts. It launches nothing.

    A tensor that was listed while a graph was captured holds the choices of that graph's latest replay.
    """
    assert isinstance(model, Decoder)
    run, chosen = model.ctx.dense.experts, []

    def record(x: Activations, choices: Choices, experts: Experts, addend: torch.Tensor | None) -> torch.Tensor:
        chosen.append(choices.ids)
        return run(x, choices, experts, addend)

    with mock.patch.object(model.ctx.dense, "experts", record):
        yield chosen


def decode_floor_us(family: Family, placement: Placement, batch: int, context: int, experts_used: float) -> float:
    """Reading once the weights, each layer's chosen experts, the indexer's keys and the selected rows."""
    assert isinstance(family, Stack)
    spec, value_bytes = _whole_attention(family, placement), placement.dtype.itemsize
    fp8, others = _used_weights(family, experts_used)
    head = family.vocab_size * family.config.hidden_size
    rows = len(family.layers) * min(context, spec.top_k or context) * spec.layout.latent_row_bytes
    keys = _indexer_layers(family, placement) * context * spec.layout.index_row_bytes
    return (fp8 + (others + head) * value_bytes + batch * (rows + keys)) / BYTES_PER_US


def prefill_floor_us(family: Family, placement: Placement, tokens: int) -> float:
    """The products of one prompt. fp8 weights and the indexer count at fp8's rate, and the rest at bf16's."""
    assert isinstance(family, Stack)
    spec = _whole_attention(family, placement)
    fp8, others = _used_weights(family, experts_used=None)
    products = tokens * (fp8 / FP8_GAIN + others)

    # Tokens within top-k need no indexer, and can attend with decompressed heads, which are narrower.
    within = min(tokens, spec.top_k or tokens)
    dense_pairs, all_pairs = within * (within + 1) / 2, tokens * (tokens + 1) / 2
    dense_width = sparse_width = spec.qk_dim + spec.v_dim
    if isinstance(family.attention, MlaSpec):  # an adapted row's padding is not work that must be done
        sparse_width = spec.layout.key_dim + spec.layout.latent_dim
    attention = spec.heads * (dense_pairs * dense_width + (tokens - within) * spec.top_k * sparse_width)
    indexer = (all_pairs - dense_pairs) * spec.index_heads * spec.layout.index_dim / FP8_GAIN
    return 2 * (products + len(family.layers) * attention + _indexer_layers(family, placement) * indexer) / FLOPS_PER_US


def _whole_attention(family: Stack, placement: Placement) -> AttentionSpec:
    no_limits = Limits(tokens=0, sequences=0, context=0, logits_bytes=0)  # only the widths are read
    return family.attention.kernel_spec(replace(placement, groups=Groups()), no_limits)


def _indexer_layers(family: Stack, placement: Placement) -> int:
    return sum(len(pool.layers) for pool in family.pools(placement) if pool.name == KEYS)


def _used_weights(family: Stack, experts_used: float | None) -> tuple[float, float]:
    """The blocks' fp8 values and their other values, with so many experts a layer, or else with one token's."""
    fp8 = others = 0.0
    for block in family.blocks:
        routed_share = 0.0
        if isinstance(block.mlp, MoeSpec):
            routed_share = (block.mlp.routing.top_k if experts_used is None else experts_used) / block.mlp.experts
        for _, entry in block.tensors(family.config, Groups()):
            values = math.prod(entry.shape) * (routed_share if entry.routed else 1)
            if family.config.fp8 and entry.held_as == "matrix":
                fp8 += values
            else:
                others += values
    return fp8, others
