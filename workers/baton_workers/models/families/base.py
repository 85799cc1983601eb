"""Everything that follows from a config and its layer specs: the KV cache pools, the tensors, the memory, the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from msgspec import structs

from baton_kernels.spec import Limits, UnsupportedError
from baton_runtime.errors import StartupError
from baton_workers.cache.pools import Pool
from baton_workers.models.config import DecoderConfig
from baton_workers.models.context import ModelContext
from baton_workers.models.decoder import Decoder, LayerSpec, decoder_tensors
from baton_workers.models.interface import LoadOptions, Placement
from baton_workers.models.layer_skipping import LayerSkipping
from baton_workers.models.loading.manifest import NamedTensors, TensorSpec, require_aligned_shards, total_bytes
from baton_workers.models.loading.weights import CheckpointLoader, DummyLoader, WeightLoader, loading
from baton_workers.parallel.groups import Groups


class DrafterSpec(Protocol):
    """The layers that a checkpoint has for speculative decoding."""

    @property
    def layers(self) -> list[LayerSpec]:
        """In the KV cache they are numbered after the model's layers."""

    @property
    def lookahead(self) -> int:
        """How many later tokens one of their KV rows depends on."""

    @property
    def skipped_prefixes(self) -> tuple[str, ...]:
        """The name prefixes of the drafter's tensors that are not loaded."""

    def tensors(self, groups: Groups) -> NamedTensors: ...

    def extra_step_bytes(self, placement: Placement, limits: Limits) -> int:
        """An upper bound on what drafting adds to the activations of a step."""

    def load(
        self, layers: Sequence[LayerSpec], ctx: ModelContext, weights: WeightLoader, skipping: LayerSkipping | None
    ) -> Decoder:
        """The model of these `layers`, with the drafter."""


@dataclass(frozen=True, eq=False)
class DecoderFamily:
    """Implements `Family`."""

    config: DecoderConfig
    layers: list[LayerSpec]
    drafter: DrafterSpec | None = None
    unused_drafter: str | None = None
    skipping: LayerSkipping | None = None
    captures_full_budget: bool = False

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def max_positions(self) -> int:
        return self.config.max_position_embeddings

    @property
    def has_fp8_weights(self) -> bool:
        return self.config.linear_format.fp8_activations

    @property
    def layers_with_drafter(self) -> list[LayerSpec]:
        return [*self.layers, *self.drafter.layers] if self.drafter else self.layers

    def pools(self, placement: Placement) -> tuple[Pool, ...]:
        """The layers' KV cache specs, merged by name and ordered by compression ratio."""
        declared: dict[str, Pool] = {}
        owners: dict[str, set[int]] = {}
        for index, layer in enumerate(self.layers_with_drafter):
            for pool in layer.kv_cache(placement, index):
                layout = structs.replace(pool, layers=())
                assert declared.setdefault(pool.name, layout) == layout, f"layers disagree on the pool {pool.name}"
                owners.setdefault(pool.name, set()).update(pool.layers)
        lookahead = self.drafter.lookahead if self.drafter else 0
        pools = [
            structs.replace(
                pool,
                layers=tuple(sorted(owners[name])),
                lookahead=lookahead,
                skip_distance=self._skip_distance(owners[name]),
            )
            for name, pool in declared.items()
        ]
        return tuple(sorted(pools, key=lambda pool: pool.window.step if pool.window else pool.row_tokens))

    def _skip_distance(self, layers: set[int]) -> int:
        skipping = self.skipping
        return skipping.reach(skipping.first_layer) if skipping and max(layers) > skipping.first_layer else 0

    def manifest(self, groups: Groups) -> dict[str, TensorSpec]:
        manifest = dict(decoder_tensors(self.config, self.layers, groups))
        if self.drafter:
            manifest.update(self.drafter.tensors(groups))
        if groups.tensor.size > 1:
            require_aligned_shards(manifest, groups.tensor)
        return manifest

    def weight_bytes(self, placement: Placement) -> int:
        placement = placement.on_largest_shard()
        manifest, attentions = self.manifest(placement.groups), [layer.attention for layer in self.layers_with_drafter]
        total = total_bytes(manifest.values(), placement.device, placement.dtype)
        total += sum(attention.derived_bytes(placement) for attention in attentions)
        rope_values = sum(self.max_positions * rope.dim for rope in {attention.rope for attention in attentions})
        total += rope_values * torch.float32.itemsize
        if placement.device.type == "cpu" and self.config.tie_word_embeddings:
            total += manifest[self.config.names.embedding].shard_numel * torch.float16.itemsize  # the repacked LM head
        return total

    def shared_weight_bytes(self, placement: Placement) -> int:
        tensors = self.manifest(placement.on_largest_shard().groups).values()
        shared = (tensor for tensor in tensors if not tensor.is_repacked(placement.device))
        return total_bytes(shared, placement.device, placement.dtype)

    def host_bytes(self, placement: Placement) -> int:
        engrams = (layer.engram for layer in self.layers if layer.engram)
        tables = (tensor for engram in engrams for _, tensor in engram.tensors() if tensor.on_host)
        return sum(table.format.nbytes(table.shape, placement.dtype, repacked=False) for table in tables)

    def step_bytes(self, placement: Placement, limits: Limits) -> int:
        attentions = {layer.attention for layer in self.layers}
        workspace = max(each.step_memory(placement.on_largest_shard(), limits).workspace for each in attentions)
        return workspace + self.activation_bytes(placement, limits)

    def activation_bytes(self, placement: Placement, limits: Limits) -> int:
        """An upper bound on what one step allocates beside the workspace. Only one sublayer runs at a time."""
        config, placement = self.config, placement.on_largest_shard()
        attention = [each.step_memory(placement, limits) for each in {layer.attention for layer in self.layers}]
        ffn = max(each.token_bytes(placement) for each in {layer.ffn for layer in self.layers})
        residual = max(layer.residual.token_bytes(placement) for layer in self.layers)
        engrams = [layer.engram for layer in self.layers if layer.engram]
        sublayers = [
            ffn,
            *(memory.per_token for memory in attention),
            *(each.token_bytes(placement) for each in engrams),
        ]
        per_token = residual + sum(each.embedding_bytes(placement) for each in engrams) + max(sublayers)
        logits = 3 * limits.sequences * config.vocab_size * torch.float32.itemsize
        total = limits.tokens * per_token + max(memory.fixed for memory in attention) + logits
        if self.drafter:
            total += self.drafter.extra_step_bytes(placement, limits)
        if placement.device.type == "cpu":  # the reference GEMM makes a float32 copy of its weight
            largest_matrix = config.hidden_size * max(config.vocab_size, 6 * config.intermediate_size)
            total += largest_matrix * torch.float32.itemsize // placement.groups.tensor.size
        return total

    def load(self, folder: Path | None, options: LoadOptions) -> Decoder:
        config, placement = self.config, options.placement
        manifest = self.manifest(placement.groups)
        weights: WeightLoader
        if folder is None:
            weights = DummyLoader(config, manifest, placement)
        else:
            skipped = self.drafter.skipped_prefixes if self.drafter else config.draft_prefixes
            weights = CheckpointLoader(config, manifest, placement, folder, skipped + config.unused_prefixes)
        with loading(weights, options):
            try:
                ctx = ModelContext(config, options)
                build = self.drafter.load if self.drafter else Decoder
                return build(self.layers, ctx, weights, self.skipping)
            except UnsupportedError as error:
                raise StartupError(str(error)) from error
