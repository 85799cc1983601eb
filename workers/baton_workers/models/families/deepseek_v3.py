"""DeepSeek-V3 and R1: MLA over the whole context, and experts after the first dense layers."""

from typing import Any, Literal

from baton_workers.cache.pools import Pool
from baton_workers.models.families.stack import Stack
from baton_workers.models.interface import Placement
from baton_workers.models.layers.decoder import BlockSpec
from baton_workers.models.layers.experts import MoeConfig, MoeSpec, sigmoid_routing
from baton_workers.models.layers.latent_attention import DEEPSEEK_LATENT_EPS, MlaConfig, MlaSpec
from baton_workers.models.layers.mlp import MlpSpec
from baton_workers.models.layers.pools import latent_pool


class Config(MlaConfig, MoeConfig):
    scoring_func: Literal["sigmoid"] = "sigmoid"


def block(config: Config, layer: int) -> BlockSpec:
    attention = MlaSpec(config, DEEPSEEK_LATENT_EPS)
    if config.has_experts(layer):
        return BlockSpec(attention, MoeSpec(config, sigmoid_routing(config)))
    return BlockSpec(attention, MlpSpec(config, config.intermediate_size))


class DeepseekV3(Stack):
    def __init__(self, given: dict[str, Any]) -> None:
        config = Config.model_validate(given)
        super().__init__(config, [block(config, layer) for layer in range(config.num_hidden_layers)])

    def pools(self, placement: Placement) -> tuple[Pool, ...]:
        return (latent_pool(self.layout(placement), self.layers),)
