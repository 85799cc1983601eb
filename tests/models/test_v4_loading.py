"""DeepSeek-V4's checkpoints, configs and sizes."""

import json
import math

import pytest
import torch
import transformers

from baton_workers.models.families import read_family
from baton_workers.models.interface import Placement
from baton_workers.models.loading import checkpoint as files
from baton_workers.parallel.groups import Groups
from testkit.checkpoints import reference_logits, reference_model
from testkit.configs import V4_QUANTIZATION, v4_flash_config
from testkit.engine import local_engine
from tests.models.checks import on_gpus, peak_bytes, refusal, tensor_bytes
from tests.models.files import copy_with, edit_tensors
from tests.models.harness import CPU, Harness, random_tokens

TOKENS = random_tokens(150)
EXPERT, TABLE = "layers.1.ffn.experts.3.w2", "layers.0.ffn.gate.tid2eid"


@pytest.fixture
def flash(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(v4_flash_config()))
    return read_family(tmp_path)


@pytest.mark.parametrize(("base", "dtype"), [(False, torch.uint8), (True, torch.float8_e4m3fn)])
def test_a_published_checkpoint_equals_transformers_on_the_same_values(quantized_v4, base, dtype):
    folder, plain = quantized_v4(base)
    harness = Harness(folder)
    torch.testing.assert_close(harness.run(TOKENS, [140]), reference_logits(plain, TOKENS), atol=2e-4, rtol=0)
    assert harness.model.layers[1].ffn.experts.down.values.dtype == dtype


def test_flash_has_its_published_sizes(flash):
    tensors = flash.manifest(Groups()).values()
    assert sum(math.prod(tensor.shape) for tensor in tensors) == pytest.approx(284e9, rel=2e-3)
    assert flash.weight_bytes(on_gpus(1)) == pytest.approx(156.5e9, rel=5e-3)  # without the drafter
    pools = flash.pools(Placement(CPU, torch.bfloat16, "fp8"))
    assert sum(len(pool.layers) * pool.row_bytes / pool.row_tokens for pool in pools if not pool.window) == 3850.25
    assert [pool.layer_bytes for pool in pools if pool.row_bytes == 584] == [65 * 576, 65 * 576, 3 * 576]


def test_the_plain_fp8_layout_is_refused(flash):
    assert "no fp8-plain layout" in refusal(flash.pools, Placement(CPU, torch.float32, "fp8-plain"))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"compress_ratios": None}, "compress_ratios is missing"),
        ({"compress_ratios": [0, 2, 1, 4, 4]}, "compress_ratios must be a list of 0, 4 and 128"),
        ({"compress_ratios": [0, 4]}, "a ratio for each of the 5 layers"),
        ({"num_hidden_layers": 1}, "at least one layer entries"),
        ({"o_groups": 3}, "a multiple of o_groups"),
        ({"qk_rope_head_dim": 96}, "less than head_dim"),
        ({"moe_intermediate_size": None}, "moe_intermediate_size is missing"),
        ({"num_experts_per_tok": 9}, "more than n_routed_experts"),
        ({"scoring_func": "sigmoid"}, "'sigmoid' is not supported"),
        ({"expert_dtype": "nvfp4"}, "'nvfp4' is not supported"),
        ({"quantization_config": V4_QUANTIZATION}, "o_lora_rank must be a multiple of 128 for fp8"),
    ],
)
def test_a_bad_config_is_refused_in_one_line(checkpoint, tmp_path, fields, words):
    assert words in refusal(read_family, copy_with(checkpoint("v4"), tmp_path, **fields))


def changed(name, change):
    return lambda tensors: tensors.update({name: change(tensors[name])})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda tensors: tensors.pop(f"{EXPERT}.scale"), f"{EXPERT}.scale is missing"),
        (lambda tensors: tensors.pop("layers.0.attn.wo_a.scale"), "layers.0.attn.wo_a.scale is missing"),
        (lambda tensors: tensors.update({"layers.0.ffn.gate.bias": torch.ones(4)}), "gate.bias is unexpected"),
        (changed(f"{EXPERT}.scale", torch.Tensor.float), f"{EXPERT}.scale has the unsupported type F32"),
        (changed(f"{EXPERT}.weight", lambda pairs: pairs.repeat(1, 2)), "has shape [160, 288], not [160, 144]"),
        (changed(TABLE, lambda table: table + 1), f"{TABLE} has values outside 0 to 3"),
        (changed(TABLE, torch.Tensor.float), f"{TABLE} has the unsupported type F32"),
    ],
)
def test_a_wrong_tensor_is_named(quantized_v4, tmp_path, change, words):
    edit_tensors(copy_with(quantized_v4(False)[0], tmp_path), change)
    assert words in refusal(Harness, tmp_path)


@pytest.mark.parametrize("base", [False, True])
def test_the_weights_tell_the_experts_format_if_the_config_does_not(quantized_v4, tmp_path, base):
    folder, _ = quantized_v4(base)
    assert read_family(copy_with(folder, tmp_path, expert_dtype=None)).config == read_family(folder).config


def test_a_worker_learns_of_fp8_experts_from_the_weights_that_it_downloads(quantized_v4, tmp_path, monkeypatch):
    folder = copy_with(quantized_v4(True)[0], tmp_path / "model", expert_dtype=None)
    remote = (folder / "model.safetensors").rename(tmp_path / "remote")
    monkeypatch.setattr(files, "fetch_weights", lambda *_: remote.rename(folder / "model.safetensors"))
    with local_engine(folder, device="cpu", num_pages=8) as engine:
        assert engine.rank.model.layers[1].ffn.experts.down.values.dtype == torch.float8_e4m3fn


def resaved(config, folder):
    """The config as transformers writes it."""
    transformers.AutoConfig.for_model(**json.loads(json.dumps(config))).save_pretrained(folder)
    assert "compress_ratios" not in json.loads((folder / "config.json").read_text())
    return folder


def test_flash_is_the_same_model_after_transformers_saved_its_config(flash, tmp_path):
    saved = read_family(resaved(v4_flash_config(), tmp_path / "saved"))
    assert repr(saved.manifest(Groups())) == repr(flash.manifest(Groups()))
    assert [layer.attention.rope for layer in saved.layers] == [layer.attention.rope for layer in flash.layers]


def test_a_checkpoint_that_transformers_saved_equals_transformers(checkpoint, tmp_path):
    reference_model(str(checkpoint("v4"))).save_pretrained(tmp_path)
    assert "layer_types" in json.loads((tmp_path / "config.json").read_text())
    expected = reference_logits(checkpoint("v4"), TOKENS)
    torch.testing.assert_close(Harness(tmp_path).run(TOKENS, [140]), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"layer_types": ["full_attention"]}, "not as transformers saves them: 'full_attention'"),
        ({"mlp_layer_types": ["moe", "hash_moe"]}, "hash_moe layers first"),
        ({"compress_rope_theta": 5}, "compress_rope_theta differs"),
    ],
)
def test_a_saved_config_that_has_no_published_form_is_refused(tmp_path, fields, words):
    folder = resaved(v4_flash_config(), tmp_path / "saved")
    assert words in refusal(read_family, copy_with(folder, tmp_path / "changed", **fields))


@pytest.mark.parametrize(("base", "said"), [(False, "fp8"), (True, "fp4")])
def test_experts_of_another_type_than_the_config_says_are_refused(quantized_v4, tmp_path, base, said):
    assert "expert_dtype" in refusal(Harness, copy_with(quantized_v4(base)[0], tmp_path, expert_dtype=said))


def test_dummy_weights_are_repeatable_and_sane(quantized_v4):
    first, second = (Harness(quantized_v4(False)[0], "fp8", dummy=True).run(TOKENS) for _ in range(2))
    assert torch.equal(first, second)
    assert 0.5 < first.std() < 2


def test_weight_bytes_bounds_the_loaded_model(quantized_v4, tmp_path):
    harness = Harness(copy_with(quantized_v4(False)[0], tmp_path, max_position_embeddings=512), dtype=torch.bfloat16)
    loaded = tensor_bytes(harness.model, set())
    assert loaded <= harness.family.weight_bytes(harness.placement) <= 1.5 * loaded


def test_step_bytes_bounds_a_full_step(checkpoint):
    harness = Harness(checkpoint("v4", num_hidden_layers=3), "fp8", context=2100, sequences=1)
    peak = peak_bytes(harness, random_tokens(2100))
    assert 1 << 20 < peak < harness.family.step_bytes(harness.placement, harness.limits)
