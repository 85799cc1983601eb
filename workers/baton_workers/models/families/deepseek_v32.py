"""DeepSeek-V3.2: MLA over the tokens that an indexer picks. Its experts are V3's."""

from typing import Any, Literal

from baton_workers.cache.pools import Pool
from baton_workers.models.families.stack import Stack
from baton_workers.models.interface import Placement
from baton_workers.models.layers.decoder import BlockSpec
from baton_workers.models.layers.experts import MoeConfig, MoeSpec, sigmoid_routing
from baton_workers.models.layers.indexer import IndexerConfig, IndexerSpec
from baton_workers.models.layers.indexer_layers import IndexerLayersConfig
from baton_workers.models.layers.latent_attention import DEEPSEEK_LATENT_EPS, MlaConfig, MlaSpec
from baton_workers.models.layers.mlp import MlpSpec
from baton_workers.models.layers.pools import key_pool, latent_pool
from baton_workers.models.loading.fields import Count, Flag


class Config(MlaConfig, IndexerConfig, IndexerLayersConfig, MoeConfig):
    q_lora_rank: Count  # the indexer's queries are made from that latent
    indexer_rope_interleave: Flag = False
    scoring_func: Literal["sigmoid"] = "sigmoid"


def block(config: Config, layer: int) -> BlockSpec:
    indexer = IndexerSpec(config, config.indexer_rope_interleave) if layer in config.indexed_layers else None
    attention = MlaSpec(config, DEEPSEEK_LATENT_EPS, indexer)
    if config.has_experts(layer):
        return BlockSpec(attention, MoeSpec(config, sigmoid_routing(config)))
    return BlockSpec(attention, MlpSpec(config, config.intermediate_size))


class DeepseekV32(Stack):
    def __init__(self, given: dict[str, Any]) -> None:
        config = Config.model_validate(given)
        self.indexed = config.indexed_layers
        super().__init__(config, [block(config, layer) for layer in range(config.num_hidden_layers)])

    def pools(self, placement: Placement) -> tuple[Pool, ...]:
        layout = self.layout(placement)
        return latent_pool(layout, self.layers), key_pool(layout, self.indexed)
