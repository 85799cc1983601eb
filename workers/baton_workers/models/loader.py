"""From a config to a model on a device, and what that will cost in memory."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from tqdm import tqdm

from baton_kernels.attention.choose import choose_decode, choose_prefill, choose_ragged
from baton_kernels.attention.reference import TILE_VALUES
from baton_kernels.cache.choose import choose_cache_ops
from baton_kernels.dense.choose import choose_dense
from baton_kernels.dense.interface import WEIGHT_BLOCK
from baton_kernels.indexer.choose import choose_indexer
from baton_kernels.layout import CacheKind, CacheLayout
from baton_kernels.spec import AttentionSpec, Limits, UnsupportedError
from baton_kernels.workspace import Workspace
from baton_runtime.errors import StartupError
from baton_workers.models import rope
from baton_workers.models.config import ROW_LATENT, ROW_ROPE, Mla, ModelConfig
from baton_workers.models.interface import Model
from baton_workers.models.manifest import EMBEDDING, held_heads, manifest
from baton_workers.models.model import Context, Transformer
from baton_workers.models.shard import Shard
from baton_workers.models.weights import CheckpointWeights, DummyWeights, Weights, blocks

GPU = torch.device("cuda")


@dataclass(frozen=True)
class LoadOptions:
    device: torch.device
    layout: CacheLayout  # its dtype is the model's
    limits: Limits
    workspace: Workspace
    decode_backend: str = "auto"
    prefill_backend: str = "auto"
    shard: Shard = field(default_factory=Shard)


def cache_layout(
    config: ModelConfig, kind: CacheKind, dtype: torch.dtype, device: torch.device, plain_scale: float = 1.0
) -> CacheLayout:
    if isinstance(config.attention, Mla):
        latent_dim, rope_dim = config.attention.latent_dim, config.rope.dim
    elif device.type == "cpu":
        latent_dim = rope_dim = config.attention.width
    else:
        latent_dim, rope_dim = ROW_LATENT, ROW_ROPE
    return CacheLayout(kind, dtype, latent_dim, rope_dim, config.index_dim, plain_scale)


def load_model(config: ModelConfig, folder: Path | None, options: LoadOptions) -> Model:
    """Without a `folder` the weights are random. The caller locks the workspace afterwards."""
    device, dtype, shard, workspace = options.device, options.layout.dtype, options.shard, options.workspace
    entries = manifest(config, shard)
    weights: Weights
    if folder is None:
        weights = DummyWeights(config, entries, device, dtype)
    else:
        weights = CheckpointWeights(folder, config, entries, device, dtype)
    spec = _spec(config, device, options.layout, options.limits, shard)
    try:
        ctx = Context(
            config=config,
            spec=spec,
            shard=shard,
            cos_sin=rope.cos_sin(config.rope, options.limits.context).to(device),
            dense=choose_dense(device),
            cache=choose_cache_ops(device),
            indexer=choose_indexer(spec, workspace) if config.top_k else None,
            decode=choose_decode(options.decode_backend, spec, workspace),
            prefill=choose_prefill(options.prefill_backend, spec, workspace),
            ragged=choose_ragged(options.prefill_backend, spec, workspace),
        )
        total = sum(entry.held_values for entry in entries.values())
        # The delay keeps a load that is over at once out of the log.
        with tqdm(
            desc="Loading weights", total=total, unit="", unit_scale=True, delay=1, disable=shard.rank > 0
        ) as bar:
            weights.on_read = bar.update
            model = Transformer(ctx, weights)
    except UnsupportedError as error:
        raise StartupError(str(error)) from error
    return model


def weight_bytes(config: ModelConfig, dtype: torch.dtype, device: torch.device, ranks: int) -> int:
    """What the fullest rank holds once it has loaded."""
    entries = manifest(config, Shard(0, ranks))
    on_cpu = device.type == "cpu"
    total = config.max_positions * config.rope.dim * 4
    for name, entry in entries.items():
        if config.fp8 and entry.held_as == "matrix":
            count = blocks(entry.held_shape[0]) * blocks(entry.held_shape[1])
            # A CPU may repack a matrix in float16, though not a stack of experts.
            total += count * (WEIGHT_BLOCK**2 * (2 if on_cpu and ".experts." not in name else 1) + 4)
        elif on_cpu and name.endswith("kv_b_proj.weight"):
            total += entry.held_values * 8
        else:
            total += entry.held_values * (4 if entry.held_as == "float32" else dtype.itemsize)
    if on_cpu and config.tied_embeddings:
        total += entries[EMBEDDING].held_values * 2
    if not on_cpu and not isinstance(config.attention, Mla):
        total += config.layers * config.heads * config.attention.head_dim * 3 * (ROW_LATENT + ROW_ROPE) * dtype.itemsize
    return total


def activation_bytes(
    config: ModelConfig, dtype: torch.dtype, limits: Limits, ranks: int, device: torch.device = GPU
) -> int:
    """An upper bound on what one step allocates beside the workspace."""
    spec = _spec(config, device, cache_layout(config, "unquantized", dtype, device), limits, Shard(0, ranks))
    layout, on_cpu = spec.layout, device.type == "cpu"
    size = 8 if on_cpu else dtype.itemsize  # a CPU attends in float64, and its other operations make float32 copies
    attention = spec.heads * (spec.qk_dim + layout.key_dim + layout.latent_dim + 3 * spec.v_dim) * size
    attention += 2 * config.index_heads * config.index_dim * size + 3 * config.top_k * 4
    mlp = 4 * -(-config.mlp_width // ranks) * size
    if config.moe:
        routed = config.moe.per_token * (4 * config.moe.width + 2 * config.hidden)
        mlp = max(mlp, (routed + 4 * config.moe.shared_width) * size + 4 * config.moe.experts * 4)
    per_token = max(attention, mlp) + 8 * config.hidden * size
    ragged = spec.dense_keys * (layout.key_dim + spec.heads * (spec.qk_dim + spec.v_dim)) * size
    logits = 3 * limits.sequences * config.vocab_size * 4
    total = limits.tokens * per_token + ragged + logits
    if on_cpu:  # A second copy of the ragged keys, the twins' tiles, and the largest matrix upconverted.
        total += ragged + 3 * size * max(TILE_VALUES, limits.context * layout.key_dim)
        total += 4 * config.hidden * max(config.vocab_size, 6 * config.mlp_width) // ranks
    return total


def _spec(
    config: ModelConfig, device: torch.device, layout: CacheLayout, limits: Limits, shard: Shard
) -> AttentionSpec:
    if isinstance(config.attention, Mla):
        qk_dim, v_dim = config.attention.nope_dim + config.rope.dim, config.attention.v_dim
        scale = qk_dim**-0.5 * rope.softmax_gain(config.rope)
    else:
        qk_dim = v_dim = config.attention.head_dim
        scale = qk_dim**-0.5
    heads = sum(map(len, held_heads(config, shard)))
    return AttentionSpec(device, layout, limits, heads, scale, qk_dim, v_dim, config.top_k, config.index_heads)
