"""GLM-5 and GLM-5.2: sparse MLA, in which a layer without an indexer reuses the last selection."""

from typing import Any, Literal

from baton_workers.cache.pools import Pool
from baton_workers.models.families.stack import Stack
from baton_workers.models.interface import Placement
from baton_workers.models.layers.decoder import BlockSpec
from baton_workers.models.layers.experts import MoeConfig, MoeSpec, sigmoid_routing
from baton_workers.models.layers.indexer import IndexerConfig, IndexerSpec
from baton_workers.models.layers.latent_attention import MlaConfig, MlaSpec
from baton_workers.models.layers.mlp import MlpSpec
from baton_workers.models.layers.pools import key_pool, latent_pool
from baton_workers.models.loading.fields import Count, CountOrZero, Flag, LayerKinds, per_layer


class Config(MlaConfig, IndexerConfig, MoeConfig):
    q_lora_rank: Count  # the indexer's queries are made from that latent
    indexer_rope_interleave: Flag = True
    scoring_func: Literal["sigmoid"] = "sigmoid"
    # Three ways to say which layers have an indexer. The first that is given counts.
    indexer_types: LayerKinds | None = None
    index_topk_pattern: LayerKinds | None = None
    index_topk_freq: Count = 1
    index_skip_topk_offset: CountOrZero = 2

    @property
    def indexer_layers(self) -> tuple[bool, ...]:
        layers, words = self.num_hidden_layers, {"full": True, "shared": False}
        if self.indexer_types is not None:
            return per_layer("indexer_types", self.indexer_types, layers, words)
        if self.index_topk_pattern is not None:
            return per_layer("index_topk_pattern", self.index_topk_pattern, layers, words | {"F": True, "S": False})
        # The first layers all have one. From the last of them on, one layer in `index_topk_freq` does.
        last = self.index_skip_topk_offset - 1
        return tuple(layer <= last or (layer - last) % self.index_topk_freq == 0 for layer in range(layers))


def block(config: Config, layer: int) -> BlockSpec:
    indexer = IndexerSpec(config, config.indexer_rope_interleave) if config.indexer_layers[layer] else None
    # The latents' norms take the config's epsilon, as in Z.ai's training code. transformers fixes 1e-6.
    attention = MlaSpec(config, config.rms_norm_eps, indexer)
    if config.has_experts(layer):
        return BlockSpec(attention, MoeSpec(config, sigmoid_routing(config)))
    return BlockSpec(attention, MlpSpec(config, config.intermediate_size))


class Glm(Stack):
    def __init__(self, given: dict[str, Any]) -> None:
        config = Config.model_validate(given)
        self.indexed = [layer for layer, has_one in enumerate(config.indexer_layers) if has_one]
        if 0 not in self.indexed:
            raise ValueError("the first layer has no indexer, and no earlier selection to reuse")
        super().__init__(config, [block(config, layer) for layer in range(config.num_hidden_layers)])

    def pools(self, placement: Placement) -> tuple[Pool, ...]:
        layout = self.layout(placement)
        return latent_pool(layout, self.layers), key_pool(layout, self.indexed)
