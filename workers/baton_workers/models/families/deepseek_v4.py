"""DeepSeek-V4: compressed attention, hyper-connections, and MoE in every layer with hash routing in the first few."""

from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import AliasPath, Field, model_validator

from baton_kernels.gemm.interface import MXFP4_GROUP
from baton_kernels.moe.interface import RoutingConfig
from baton_workers.models.attention.compressed import CompressedAttentionConfig, CompressedAttentionSpec
from baton_workers.models.config import TensorNames
from baton_workers.models.decoder import LayerSpec
from baton_workers.models.families.base import DecoderFamily
from baton_workers.models.interface import Placement
from baton_workers.models.loading.checkpoint import stored_dtype
from baton_workers.models.loading.fields import Count, CountOrZero, Number
from baton_workers.models.moe import MoeConfig, MoeSpec
from baton_workers.models.quant.base import WeightFormat
from baton_workers.models.quant.block_fp8 import FP8_DTYPE
from baton_workers.models.quant.mxfp4 import MXFP4
from baton_workers.models.residual import HyperConnectionConfig, HyperConnectionSpec

EXPERT_WEIGHT = ".ffn.experts.0.w1.weight"
LAYER_RATIOS = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}


def _with_published_keys(given: dict[str, Any]) -> dict[str, Any]:
    """Add the keys that transformers replaces with its own when it saves a config. A published key wins."""
    converted: dict[str, Any] = {}
    try:
        if kinds := given.get("layer_types"):
            ratios = LAYER_RATIOS | (given.get("compress_rates") or {})
            converted["compress_ratios"] = [ratios[kind] for kind in kinds]
        if kinds := given.get("mlp_layer_types"):
            count = converted["num_hash_layers"] = kinds.count("hash_moe")
            if any(kind != "moe" for kind in kinds[count:]):
                raise ValueError("mlp_layer_types must list the hash_moe layers first, and then only moe")
        if dtype := (given.get("quantization_config") or {}).get("expert_dtype"):
            converted["expert_dtype"] = dtype
        if (factor := given.get("partial_rotary_factor")) is not None:  # transformers counts it over the whole head
            converted["qk_rope_head_dim"] = int(given["head_dim"] * factor)
        config = converted | {key: value for key, value in given.items() if value is not None}
        if "compress" in (rope := given.get("rope_parameters") or {}):
            main, compress = rope["main"], rope["compress"]
            if main.get("rope_type", "default") != "default" or compress.get("attention_factor", 1) != 1:
                raise ValueError("rope_parameters may scale only the compress layers, with an attention_factor of 1")
            for key, section in ("rope_theta", main), ("compress_rope_theta", compress):
                if config.setdefault(key, section["rope_theta"]) != section["rope_theta"]:
                    raise ValueError(f"{key} differs from its copy in rope_parameters")
            config["rope_parameters"] = compress | {"rope_theta": None, "partial_rotary_factor": None}
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"the layer types or rope_parameters are not as transformers saves them: {error}") from None
    return {key: value for key, value in config.items() if key != "partial_rotary_factor"}


def stored_expert_dtype(source: Path, config: dict[str, Any]) -> dict[str, str]:
    """The key expert_dtype if the config lacks it. Checkpoints of both formats do, so only the weights can tell."""
    if config.get("expert_dtype") or not config.get("quantization_config") or not source.is_dir():
        return {}
    return {"expert_dtype": "fp8"} if stored_dtype(source, EXPERT_WEIGHT) == FP8_DTYPE else {}


class DeepseekV4Config(CompressedAttentionConfig, HyperConnectionConfig, MoeConfig):
    """The config and the tensor names as DeepSeek publishes them. Those that transformers saves are converted."""

    names: ClassVar[TensorNames] = TensorNames(
        embedding="embed.weight",
        lm_head="head.weight",
        final_norm="norm",
        layers="layers",
        attention_norm="attn_norm",
        attention="attn",
        ffn_norm="ffn_norm",
        ffn="ffn",
        gate_up_down=("w1", "w3", "w2"),
        router_bias="bias",
        scales="scale",
        aliases=(
            (r"^model\.", ""),
            (r"^embed_tokens\.", "embed."),
            (r"^lm_head\.", "head."),
            (r"^hc_head\.hc_", "hc_head_"),
            (r"\.attn\.norm\.", ".attn.kv_norm."),
        ),
    )

    intermediate_size: Count = Field(validation_alias=AliasPath("moe_intermediate_size"))  # there is no dense MLP
    n_routed_experts: Count
    n_shared_experts: Literal[1] = 1
    num_experts_per_tok: Count
    num_hash_layers: CountOrZero
    scoring_func: Literal["sqrtsoftplus"] = "sqrtsoftplus"
    routed_scaling_factor: Number
    swiglu_limit: Number
    expert_dtype: Literal["fp4", "fp8"] = "fp4"  # applies to a quantized checkpoint

    @model_validator(mode="before")
    @classmethod
    def _convert(cls, given: Any) -> Any:
        return _with_published_keys(given) if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        if self.num_experts_per_tok > self.n_routed_experts:
            raise ValueError("num_experts_per_tok is more than n_routed_experts")
        if self.expert_format is MXFP4 and (self.hidden_size % MXFP4_GROUP or self.intermediate_size % MXFP4_GROUP):
            raise ValueError(f"hidden_size and moe_intermediate_size must be multiples of the fp4 group, {MXFP4_GROUP}")
        return self

    @property
    def expert_format(self) -> WeightFormat:
        return MXFP4 if self.quantization_config and self.expert_dtype == "fp4" else self.linear_format

    @property
    def draft_prefixes(self) -> tuple[str, ...]:
        return ("mtp.",)


class DeepseekV4MoeSpec(MoeSpec):
    def token_bytes(self, placement: Placement) -> int:
        """V4's GPU bound includes headroom for fragmentation, as those of its attention and its residual do."""
        if placement.device.type == "cpu":
            return super().token_bytes(placement)
        config, groups = self.config, placement.groups
        pairs = (self.routing.top_k + 1) * (config.hidden_size + 5 * len(self.shard(groups).columns))
        values = groups.data.size * (pairs + 4 * config.n_routed_experts + 3 * config.hidden_size)
        # Doubled, because the allocator seldom finds a freed block of the right size.
        return 2 * values * placement.dtype.itemsize


def deepseek_v4(given: dict[str, Any]) -> DecoderFamily:
    config = DeepseekV4Config.model_validate(given)
    routing = RoutingConfig(
        config.num_experts_per_tok, "sqrt_softplus", config.norm_topk_prob, config.routed_scaling_factor
    )

    @cache  # equal layers share one spec, so that capacity planning estimates their memory once
    def layer(ratio: int, hashed: bool) -> LayerSpec:
        moe = DeepseekV4MoeSpec(
            config,
            routing,
            router_bias=not hashed,
            hash_routing=hashed,
            swiglu_limit=float(config.swiglu_limit),
            overlap_shared=True,
        )
        return LayerSpec(HyperConnectionSpec(config), CompressedAttentionSpec(config, ratio), moe)

    ratios = config.compress_ratios[: config.num_hidden_layers]  # any later ones belong to the draft layers
    layers = [layer(ratio, index < config.num_hash_layers) for index, ratio in enumerate(ratios)]
    return DecoderFamily(config, layers, captures_full_budget=True)
