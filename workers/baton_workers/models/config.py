"""A checkpoint's config.json, checked and put into one vocabulary for every family."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton_runtime.errors import StartupError
from baton_workers.models.checkpoint import read_json

SPARSE_FAMILIES = ("deepseek_v32", "glm_moe_dsa")
MLA_FAMILIES = (*SPARSE_FAMILIES, "deepseek_v3", "deepseek_v2")
ADAPTED_FAMILIES = ("llama", "mistral", "qwen2")
ADAPTED_TOP_K = 2048
# The row that the GPU kernels are built for. An adapted model's values and keys share its latent part.
ROW_LATENT, ROW_ROPE = 512, 64


@dataclass(frozen=True)
class RopeConfig:
    kind: str  # "default", "linear", "yarn" or "llama3"
    dim: int
    theta: float
    interleaved: bool
    factor: float = 1.0
    trained_positions: int = 0
    # Pairs that turn fewer than `slow` times over the trained positions are stretched, and those above `fast` are not.
    slow: float = 0.0
    fast: float = 0.0
    truncate: bool = True
    attention_factor: float = 0.0  # this and the next two are 0 when the config has none
    mscale: float = 0.0
    mscale_all_dim: float = 0.0


@dataclass(frozen=True)
class Mla:
    q_rank: int  # 0 when queries come straight from the hidden state
    latent_dim: int
    nope_dim: int
    v_dim: int


@dataclass(frozen=True)
class Gqa:
    kv_heads: int
    head_dim: int
    bias: bool

    @property
    def width(self) -> int:
        """Of one token's keys, and of its values."""
        return self.kv_heads * self.head_dim


@dataclass(frozen=True)
class Moe:
    layers: tuple[bool, ...]
    experts: int
    width: int
    shared_width: int
    per_token: int
    sigmoid: bool  # with a bias for choosing; else softmax
    groups: int
    kept_groups: int
    normalise: bool
    scale: float


@dataclass(frozen=True)
class ModelConfig:
    architecture: str  # the config's model_type
    vocab_size: int
    max_positions: int
    layers: int
    hidden: int
    heads: int
    mlp_width: int
    norm_eps: float
    tied_embeddings: bool
    fp8: bool  # matrices are e4m3 with block scales
    extra_layers: int  # multi-token prediction blocks after the last layer, which are not loaded
    eos_token_ids: tuple[int, ...]
    attention: Mla | Gqa
    rope: RopeConfig
    moe: Moe | None
    indexer_layers: tuple[bool, ...]  # in a model with an indexer, the others reuse the last selection
    top_k: int  # this and the next two are 0 without an indexer
    index_heads: int
    index_dim: int
    index_interleaved: bool

    @staticmethod
    def read(folder: Path) -> "ModelConfig":
        path = Path(folder) / "config.json"
        generation = path.with_name("generation_config.json")
        try:
            return _parse(_Fields(read_json(path)), read_json(generation) if generation.exists() else {})
        except ValueError as error:
            raise StartupError(f"{path}: {error}") from error


class _Fields(dict[str, Any]):
    """Typed access to a JSON object. A null counts as absent, and a fault is a ValueError that names the key."""

    def _checked(self, key: str, default: Any, kinds: tuple[type, ...], wanted: str) -> Any:
        value = default if self.get(key) is None else self[key]
        if value is None:
            raise ValueError(f"{key} is missing")
        positive = not isinstance(value, int | float) or 0 < value < float("inf") or value == default == 0
        if type(value) not in kinds or not (positive or type(value) is bool):
            raise ValueError(f"{key} must be {wanted}, not {value!r}")
        return value

    def count(self, key: str, default: int | None = None) -> int:
        return self._checked(key, default, (int,), "a positive integer")

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._checked(key, default, (int, float), "a positive number"))

    def flag(self, key: str, default: bool) -> bool:
        return self._checked(key, default, (bool,), "true or false")

    def section(self, key: str) -> "_Fields":
        return _Fields(self._checked(key, {}, (dict,), "an object"))

    def choice(self, key: str, choices: tuple[str, ...], default: str | None = None) -> str:
        if (value := self._checked(key, default, (str,), "a string")) not in choices:
            raise ValueError(f"{key} {value!r} is not supported; Baton serves {', '.join(choices)}")
        return value

    def per_layer(self, key: str, yes: tuple[str, ...], no: tuple[str, ...]) -> tuple[bool, ...] | None:
        """Entries past the last layer are ignored, so lowering num_hidden_layers is enough to cut a model short."""
        if self.get(key) is None:
            return None
        layers = self.count("num_hidden_layers")
        kinds = self._checked(key, None, (list, str), "a list")[:layers]
        if len(kinds) < layers or any(kind not in yes + no for kind in kinds):
            raise ValueError(f"{key} must say {yes[0]!r} or {no[0]!r} for each of the {layers} layers")
        return tuple(kind in yes for kind in kinds)


def _parse(raw: _Fields, generation: dict[str, Any]) -> ModelConfig:
    family = raw.choice("model_type", MLA_FAMILIES + ADAPTED_FAMILIES)
    raw.choice("hidden_act", ("silu",), "silu")
    layers, heads = raw.count("num_hidden_layers"), raw.count("num_attention_heads")
    attention: Mla | Gqa
    if family in MLA_FAMILIES:
        q_rank = raw.count("q_lora_rank", None if family in SPARSE_FAMILIES else 0)
        attention = Mla(q_rank, raw.count("kv_lora_rank"), raw.count("qk_nope_head_dim"), raw.count("v_head_dim"))
        rope = _rope(raw, raw.count("qk_rope_head_dim"), raw.flag("rope_interleave", True))
        indexer_layers, top_k, index_heads, index_dim = (False,) * layers, 0, 0, 0
        if family in SPARSE_FAMILIES:
            indexer_layers, top_k = _indexer_layers(raw), raw.count("index_topk")
            index_heads, index_dim = raw.count("index_n_heads"), raw.count("index_head_dim")
            if index_dim < rope.dim:
                raise ValueError("index_head_dim must be at least qk_rope_head_dim")
        if attention.latent_dim % 4:
            raise ValueError("kv_lora_rank must be a multiple of 4")
    else:
        attention = _gqa(raw, family)
        rope = _rope(raw, attention.head_dim, interleaved=False)
        indexer_layers, top_k = (True,) * layers, raw.count("index_topk", ADAPTED_TOP_K)
        index_heads, index_dim = heads, attention.width
    return ModelConfig(
        architecture=family,
        vocab_size=raw.count("vocab_size"),
        max_positions=raw.count("max_position_embeddings"),
        layers=layers,
        hidden=raw.count("hidden_size"),
        heads=heads,
        mlp_width=raw.count("intermediate_size"),
        norm_eps=raw.number("rms_norm_eps", 1e-6),
        tied_embeddings=raw.flag("tie_word_embeddings", False),
        fp8=_is_fp8(raw.section("quantization_config")),
        extra_layers=max(raw.count("num_nextn_predict_layers", 0), int(family in MLA_FAMILIES)),
        eos_token_ids=_eos_ids(raw.get("eos_token_id"), generation.get("eos_token_id")),
        attention=attention,
        rope=rope,
        moe=_moe(raw, family) if family in MLA_FAMILIES else None,
        indexer_layers=indexer_layers,
        top_k=top_k,
        index_heads=index_heads,
        index_dim=index_dim,
        index_interleaved=raw.flag("indexer_rope_interleave", family == "glm_moe_dsa"),
    )


def _gqa(raw: _Fields, family: str) -> Gqa:
    heads = raw.count("num_attention_heads")
    head_dim = raw.count("head_dim", raw.count("hidden_size") // heads)
    gqa = Gqa(raw.count("num_key_value_heads", heads), head_dim, bias=family == "qwen2")
    if heads % gqa.kv_heads or gqa.width % 4:
        raise ValueError(f"{heads} heads cannot share {gqa.kv_heads} key heads of {head_dim} values")
    if 2 * gqa.width > ROW_LATENT:
        raise ValueError(
            f"the keys and values of a token ({gqa.kv_heads} heads of {head_dim} each, {2 * gqa.width} values) "
            f"do not fit the cache row of {ROW_LATENT}"
        )
    windowed = raw.flag("use_sliding_window", family == "mistral")
    if windowed and 0 < raw.count("sliding_window", 0) < raw.count("max_position_embeddings"):
        raise ValueError("sliding_window attention is not supported")
    return gqa


def _rope(raw: _Fields, dim: int, interleaved: bool) -> RopeConfig:
    given = raw.section("rope_scaling") or raw.section("rope_parameters")
    kind = given.choice("rope_type", ("default", "linear", "yarn", "llama3"), given.get("type") or "default")
    theta = given.number("rope_theta", raw.number("rope_theta", 10000))
    if dim % 2 or given.number("partial_rotary_factor", raw.number("partial_rotary_factor", 1)) != 1:
        raise ValueError("RoPE must turn an even number of values, and partial_rotary_factor must be 1")
    if kind == "default":
        return RopeConfig(kind, dim, theta, interleaved)
    yarn = kind == "yarn"
    return RopeConfig(
        kind,
        dim,
        theta,
        interleaved,
        factor=given.number("factor"),
        trained_positions=given.count("original_max_position_embeddings", raw.count("max_position_embeddings")),
        slow=given.number("beta_slow" if yarn else "low_freq_factor", 1),
        fast=given.number("beta_fast", 32) if yarn else given.number("high_freq_factor", 4),
        truncate=given.flag("truncate", True),
        attention_factor=given.number("attention_factor", 0),
        mscale=given.number("mscale", 0),
        mscale_all_dim=given.number("mscale_all_dim", 0),
    )


def _indexer_layers(raw: _Fields) -> tuple[bool, ...]:
    every = raw.count("index_topk_freq", 1)
    offset = raw.count("index_skip_topk_offset", 0) if raw.get("index_skip_topk_offset") is not None else 2
    chosen = (
        raw.per_layer("indexer_types", ("full",), ("shared",))
        or raw.per_layer("index_topk_pattern", ("full", "F"), ("shared", "S"))
        or tuple(max(layer - offset + 1, 0) % every == 0 for layer in range(raw.count("num_hidden_layers")))
    )
    if not chosen[0]:
        raise ValueError("the first layer has no indexer, and no earlier selection to reuse")
    return chosen


def _moe(raw: _Fields, family: str) -> Moe | None:
    first, every = raw.count("first_k_dense_replace", 0), raw.count("moe_layer_freq", 1)
    layers = raw.per_layer("mlp_layer_types", ("sparse",), ("dense",)) or tuple(
        layer >= first and layer % every == 0 for layer in range(raw.count("num_hidden_layers"))
    )
    if not any(layers) or not raw.count("n_routed_experts", 0):
        return None
    sigmoid = family != "deepseek_v2"
    scoring = "sigmoid" if sigmoid else "softmax"
    raw.choice("scoring_func", (scoring,), scoring)
    grouped = sigmoid or raw.choice("topk_method", ("greedy", "group_limited_greedy"), "greedy") != "greedy"
    moe = Moe(
        layers=layers,
        experts=raw.count("n_routed_experts"),
        width=raw.count("moe_intermediate_size"),
        shared_width=raw.count("moe_intermediate_size") * raw.count("n_shared_experts", 0),
        per_token=raw.count("num_experts_per_tok"),
        sigmoid=sigmoid,
        groups=raw.count("n_group", 1) if grouped else 1,
        kept_groups=raw.count("topk_group", 1) if grouped else 1,
        normalise=sigmoid and raw.flag("norm_topk_prob", True),
        scale=raw.number("routed_scaling_factor", 1),
    )
    reachable = moe.experts // moe.groups * moe.kept_groups
    if moe.experts % moe.groups or not moe.per_token <= reachable <= moe.experts:
        raise ValueError("n_routed_experts, n_group, topk_group and num_experts_per_tok do not fit together")
    return moe


def _is_fp8(quantization: _Fields) -> bool:
    if not quantization:
        return False
    quantization.choice("quant_method", ("fp8",))
    quantization.choice("fmt", ("e4m3",), "e4m3")
    if (block := quantization.get("weight_block_size")) != [128, 128]:
        raise ValueError(f"fp8 weights must be scaled in blocks of [128, 128], but weight_block_size is {block}")
    return True


def _eos_ids(*values: Any) -> tuple[int, ...]:
    ids = [token for value in values if value is not None for token in (value if isinstance(value, list) else [value])]
    if any(type(token) is not int for token in ids):
        raise ValueError(f"eos_token_id must be integers, not {ids}")
    return tuple(dict.fromkeys(ids))
