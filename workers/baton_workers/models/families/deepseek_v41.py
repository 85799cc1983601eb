"""DeepSeek-V4.1, for text: V4 with KV entries that layers share, shifted hyper-connections, and Engram."""

from typing import Annotated, Any, ClassVar, Literal

from baton_kernels.moe.interface import RoutingConfig
from baton_workers.models.attention.shared_entries import SharedEntriesConfig, SharedEntriesSpec
from baton_workers.models.config import QuantizationConfig
from baton_workers.models.decoder import LayerSpec
from baton_workers.models.engram import EngramConfig, EngramSpec
from baton_workers.models.families.base import DecoderFamily
from baton_workers.models.families.deepseek_v4 import DeepseekV4Config, DeepseekV4MoeSpec
from baton_workers.models.layer_skipping import LayerSkipping
from baton_workers.models.loading.configs import flattened
from baton_workers.models.loading.fields import must_be
from baton_workers.models.loading.manifest import nonempty_shard
from baton_workers.models.moe import ExpertShard
from baton_workers.models.quant.base import UNQUANTIZED, WeightFormat
from baton_workers.models.quant.block_fp8 import RequantizedFp8
from baton_workers.models.residual import ShiftedHyperConnectionSpec
from baton_workers.parallel.groups import Groups

SMALL_BLOCK_FP8 = RequantizedFp8(32)


class SmallBlockQuantization(QuantizationConfig):
    block: ClassVar[int] = SMALL_BLOCK_FP8.stored_block


class DeepseekV41Config(DeepseekV4Config, SharedEntriesConfig, EngramConfig):
    compress_ratios: Annotated[list[Literal[0, 1, 2]], must_be("a list of 0, 1 and 2")]  # type: ignore[assignment]
    quantization_config: SmallBlockQuantization | None = None
    num_hash_layers: Literal[0] = 0
    expert_dtype: Literal["fp4"] = "fp4"

    @property
    def linear_format(self) -> WeightFormat:
        return SMALL_BLOCK_FP8 if self.quantization_config else UNQUANTIZED

    @property
    def unused_prefixes(self) -> tuple[str, ...]:
        """These act only on the tokens of images."""
        biases = (f"{self.names.layer(layer)}.ffn.gate.bias_vl" for layer in range(self.num_hidden_layers))
        return "vision.", "aligner.", "image_", *biases


class DeepseekV41MoeSpec(DeepseekV4MoeSpec):
    def shard(self, groups: Groups) -> ExpertShard:
        """Experts are sliced only if their tiles divide evenly. Flash's 18 tiles do not on 4 or 8 ranks."""
        config, group = self.config, groups.experts
        if config.moe_intermediate_size % (config.expert_format.shard_unit * group.size):
            experts = nonempty_shard(group, config.n_routed_experts, "routed experts")
            return ExpertShard(experts, range(config.moe_intermediate_size))
        return super().shard(groups)


def deepseek_v41(given: dict[str, Any]) -> DecoderFamily:
    config = DeepseekV41Config.model_validate(flattened(given))
    routing = RoutingConfig(
        config.num_experts_per_tok, "sqrt_softplus", config.norm_topk_prob, config.routed_scaling_factor
    )
    limit = float(config.swiglu_limit)
    moe = DeepseekV41MoeSpec(config, routing, router_bias=True, swiglu_limit=limit, overlap_shared=True)
    residual = ShiftedHyperConnectionSpec(config)
    engrams = {layer: EngramSpec(config, table) for table, layer in enumerate(config.engram_layer_ids)}
    count = config.num_hidden_layers
    layers = [LayerSpec(residual, SharedEntriesSpec(config, layer), moe, engrams.get(layer)) for layer in range(count)]
    last_for_all = max(layer for layer in (*config.kv_source_layer_ids, *engrams) if layer < count)
    skipping = LayerSkipping(last_for_all, count, lookback=config.sliding_window - 1)
    return DecoderFamily(config, layers, skipping=skipping if skipping.reach(last_for_all) > 0 else None)
