import functools
import json

import pytest

from testkit import v4, v41
from testkit.checkpoints import make_checkpoint
from tests.models.files import quantize_checkpoint

# Widths that end in partial fp8 blocks, with heads that two ranks can split at a block's edge.
PARTIAL_BLOCKS = {
    "hidden_size": 160,
    "intermediate_size": 320,
    "moe_intermediate_size": 136,
    "q_lora_rank": 144,
    "kv_lora_rank": 160,
    "qk_nope_head_dim": 48,
    "v_head_dim": 64,
}


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint(kind, **overrides)` is a folder that tests share, and so must not change."""

    @functools.cache
    def make(kind, overrides):
        return make_checkpoint(kind, tmp_path_factory.mktemp(kind), **json.loads(overrides))

    return lambda kind, **overrides: make(kind, json.dumps(overrides))


@pytest.fixture(scope="session")
def fp8_checkpoint(tmp_path_factory):
    """A V3.2 in the published format, and a float32 checkpoint of the same values."""
    plain = make_checkpoint("v32", tmp_path_factory.mktemp("plain"), **PARTIAL_BLOCKS)
    return quantize_checkpoint(plain, tmp_path_factory.mktemp("fp8")), plain


@pytest.fixture(scope="session")
def quantized_v4(tmp_path_factory):
    """`quantized_v4(base)` is a V4 in the published format, and a float32 checkpoint of the same values."""
    widths = {"hidden_size": 160, "moe_intermediate_size": 288, "q_lora_rank": 144, "head_dim": 64, "o_lora_rank": 128}

    @functools.cache
    def make(base, **overrides):
        fields = widths | {"num_hidden_layers": 3, "n_routed_experts": 4} | overrides
        plain = make_checkpoint("v4", tmp_path_factory.mktemp("plain"), **fields)
        return v4.quantise(plain, tmp_path_factory.mktemp("v4"), base), plain

    return make


@pytest.fixture(scope="session")
def quantized_v41(tmp_path_factory):
    """A V4.1 in the published format, and a float32 checkpoint of the same values."""
    plain = make_checkpoint("v41", tmp_path_factory.mktemp("plain"), o_lora_rank=128)
    return v41.quantise(plain, tmp_path_factory.mktemp("v41")), plain
