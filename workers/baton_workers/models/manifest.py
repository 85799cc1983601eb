"""Every tensor that a config implies, under its published name, and which part of it a rank holds."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from baton_kernels.dense.interface import WEIGHT_BLOCK
from baton_runtime.errors import StartupError
from baton_workers.models.config import Gqa, Mla, ModelConfig, Moe
from baton_workers.models.shard import Shard

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


class Entry(NamedTuple):
    shape: tuple[int, ...]
    held_as: Literal["matrix", "dtype", "float32"] = "dtype"  # a matrix stays in fp8 if it comes so
    dim: int = 0
    parts: tuple[range, ...] | None = None  # what the rank holds along `dim`; None is all

    @property
    def ranges(self) -> tuple[range, ...]:
        return (range(self.shape[self.dim]),) if self.parts is None else self.parts

    @property
    def held_shape(self) -> tuple[int, ...]:
        return (*self.shape[: self.dim], sum(map(len, self.ranges)), *self.shape[self.dim + 1 :])

    @property
    def held_values(self) -> int:
        return math.prod(self.held_shape)


Entries = Iterator[tuple[str, Entry]]


def held_heads(config: ModelConfig, shard: Shard) -> tuple[range, ...]:
    """The query heads that a rank attends with.

    An adapted model gives each rank some heads of every key head's group. If the groups are too small for that,
    every rank attends with all of them.
    """
    if isinstance(config.attention, Mla):
        return (_share(shard, config.heads, "attention heads"),)
    group = config.heads // config.attention.kv_heads
    if shard.size == 1 or group < shard.size:
        return (range(config.heads),)
    mine = shard.share(group)
    return tuple(range(first + mine.start, first + mine.stop) for first in range(0, config.heads, group))


def manifest(config: ModelConfig, shard: Shard) -> dict[str, Entry]:
    vocabulary = Entry((config.vocab_size, config.hidden), parts=(_share(shard, config.vocab_size, "tokens"),))
    entries = {EMBEDDING: vocabulary, "model.norm.weight": Entry((config.hidden,))}
    if not config.tied_embeddings:
        entries[HEAD] = vocabulary
    for layer in range(config.layers):
        entries.update((f"model.layers.{layer}.{name}", entry) for name, entry in _layer(config, shard, layer))
    if config.fp8 and shard.size > 1:
        for name, entry in entries.items():
            if entry.held_as == "matrix" and not _whole_blocks(entry):
                raise StartupError(
                    f"--tensor-parallel-size {shard.size} would cut {name} inside its fp8 blocks of {WEIGHT_BLOCK}"
                )
    return entries


def _whole_blocks(entry: Entry) -> bool:
    edges = {edge for part in entry.ranges for edge in (part.start, part.stop)} - {entry.shape[entry.dim]}
    return all(edge % WEIGHT_BLOCK == 0 for edge in edges)


def _share(shard: Shard, total: int, what: str, unit: int = 1) -> range:
    if (units := -(-total // unit)) < shard.size:
        raise StartupError(f"--tensor-parallel-size {shard.size} is more than the model's {units} {what}")
    return shard.share(total, unit)


def _by_head(config: ModelConfig, shard: Shard, width: int) -> tuple[range, ...]:
    return tuple(range(heads.start * width, heads.stop * width) for heads in held_heads(config, shard))


def _layer(config: ModelConfig, shard: Shard, layer: int) -> Entries:
    yield "input_layernorm.weight", Entry((config.hidden,))
    yield "post_attention_layernorm.weight", Entry((config.hidden,))
    if isinstance(config.attention, Mla):
        attention = _mla(config, config.attention, shard, config.indexer_layers[layer])
    else:
        attention = _gqa(config, config.attention, shard)
    yield from ((f"self_attn.{name}", entry) for name, entry in attention)
    if config.moe and config.moe.layers[layer]:
        yield from _moe(config, config.moe, shard)
    else:
        yield from _split_mlp("mlp", config, config.mlp_width, shard)


def _mla(config: ModelConfig, mla: Mla, shard: Shard, indexed: bool) -> Entries:
    hidden, heads = config.hidden, config.heads
    qk, kv = mla.nope_dim + config.rope.dim, mla.nope_dim + mla.v_dim
    queries = Entry((heads * qk, mla.q_rank or hidden), "matrix", 0, _by_head(config, shard, qk))
    yield "q_b_proj.weight" if mla.q_rank else "q_proj.weight", queries
    if mla.q_rank:
        yield "q_a_proj.weight", Entry((mla.q_rank, hidden), "matrix")
        yield "q_a_layernorm.weight", Entry((mla.q_rank,))
    yield "kv_a_proj_with_mqa.weight", Entry((mla.latent_dim + config.rope.dim, hidden), "matrix")
    yield "kv_a_layernorm.weight", Entry((mla.latent_dim,))
    yield "kv_b_proj.weight", Entry((heads * kv, mla.latent_dim), "dtype", 0, _by_head(config, shard, kv))
    yield "o_proj.weight", Entry((hidden, heads * mla.v_dim), "matrix", 1, _by_head(config, shard, mla.v_dim))
    if indexed:
        yield "indexer.wq_b.weight", Entry((config.index_heads * config.index_dim, mla.q_rank), "matrix")
        yield "indexer.wk.weight", Entry((config.index_dim, hidden), "matrix")
        yield "indexer.k_norm.weight", Entry((config.index_dim,), "float32")
        yield "indexer.k_norm.bias", Entry((config.index_dim,), "float32")
        yield "indexer.weights_proj.weight", Entry((config.index_heads, hidden))


def _gqa(config: ModelConfig, gqa: Gqa, shard: Shard) -> Entries:
    """Every rank makes all the queries and keys, because the indexer and the cache row need them."""
    width = config.heads * gqa.head_dim
    for name, rows in (("q_proj", width), ("k_proj", gqa.width), ("v_proj", gqa.width)):
        yield f"{name}.weight", Entry((rows, config.hidden), "matrix")
        if gqa.bias:
            yield f"{name}.bias", Entry((rows,))
    yield "o_proj.weight", Entry((config.hidden, width), "matrix", 1, _by_head(config, shard, gqa.head_dim))


def _moe(config: ModelConfig, moe: Moe, shard: Shard) -> Entries:
    yield "mlp.gate.weight", Entry((moe.experts, config.hidden))
    if moe.sigmoid:
        yield "mlp.gate.e_score_correction_bias", Entry((moe.experts,), "float32")
    if moe.shared_width:
        yield from _split_mlp("mlp.shared_experts", config, moe.shared_width, shard)
    mine = _share(shard, moe.experts, "routed experts")
    for expert in range(moe.experts):
        yield from _mlp(f"mlp.experts.{expert}", config.hidden, moe.width, None if expert in mine else ())


def _split_mlp(prefix: str, config: ModelConfig, width: int, shard: Shard) -> Entries:
    unit, what = (WEIGHT_BLOCK, "fp8 blocks") if config.fp8 else (1, "rows")
    return _mlp(prefix, config.hidden, width, (_share(shard, width, f"{what} in {prefix}", unit),))


def _mlp(prefix: str, hidden: int, width: int, parts: tuple[range, ...] | None) -> Entries:
    yield f"{prefix}.gate_proj.weight", Entry((width, hidden), "matrix", 0, parts)
    yield f"{prefix}.up_proj.weight", Entry((width, hidden), "matrix", 0, parts)
    yield f"{prefix}.down_proj.weight", Entry((hidden, width), "matrix", 1, parts)
