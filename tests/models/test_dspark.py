"""Loading a DSpark drafter: its tensors, its KV cache, its formats, and the configs that are refused."""

import json

import pytest
import torch

from baton_kernels.batch import Batch
from baton_runtime.errors import StartupError
from baton_workers.models.families import family_of, read_family
from baton_workers.models.interface import Placement
from baton_workers.parallel.groups import Groups
from testkit import v4, v41
from testkit.configs import DSPARK_FLASH, v4_flash_config, v41_flash_config
from testkit.dspark import BLOCK_SIZE, make_dspark_checkpoint
from tests.models.harness import Harness, random_tokens, relative_errors

RELEASES = {
    "V4-Flash-0731": v4_flash_config() | DSPARK_FLASH | {"dspark_target_layer_ids": [40, 41, 42]},
    "V4.1-Flash": v41_flash_config(
        **DSPARK_FLASH, dspark_target_layer_ids=[37, 38, 39], dspark_n_routed_experts=128, dspark_num_experts_per_tok=3
    ),
}


def count_stored(family, prefix):
    tensors = [each for name, each in family.manifest(Groups()).items() if name.startswith(prefix)]
    return sum(part is not None for each in tensors for part in each.format.stored(each.shape))


def test_the_manifest_comes_to_the_published_tensor_counts():
    flash, flash_41 = (family_of(config, "dspark") for config in RELEASES.values())
    assert [count_stored(flash, prefix) for prefix in ("", "mtp.0.", "mtp.1.", "mtp.2.")] == [72_317, 1568, 1565, 1572]
    assert count_stored(flash_41, "mtp.") + len(flash_41.drafter.skipped_prefixes) == 2401


@pytest.mark.parametrize("release", RELEASES)
def test_the_drafter_adds_three_windows_and_changes_no_block_key(release):
    placement = Placement(torch.device("cuda"), torch.bfloat16, "fp8")
    plain, drafting = (family_of(RELEASES[release], method) for method in (None, "dspark"))
    pairs = list(zip(plain.pools(placement), drafting.pools(placement), strict=True))
    assert [(new.name, len(new.layers) - len(old.layers)) for old, new in pairs if old != new] == [("windows", 3)]
    assert not any(new.lookahead for _, new in pairs)
    assert (plain.unused_drafter, drafting.unused_drafter) == ("dspark", None)


@pytest.mark.parametrize(("kind", "quantise"), [("v4", v4.quantise), ("v41", v41.quantise)])
def test_a_quantized_drafter_equals_one_with_its_dequantized_weights(kind, quantise, tmp_path):
    """With an fp8 KV cache, the result is only close. V4 uses every expert, so that rounding cannot change a route."""
    sizes = {"moe_intermediate_size": 64, "num_experts_per_tok": 8} if kind == "v4" else {}
    plain, text = make_dspark_checkpoint(kind, tmp_path / "plain", o_lora_rank=128, **sizes), random_tokens(30)
    quantized = quantise(plain, tmp_path / "quantized")
    exact = block_logits(plain, "unquantized", text)
    assert relative_errors(block_logits(quantized, "unquantized", text), exact).max() < 1e-3
    assert 1e-3 < relative_errors(block_logits(quantized, "fp8", text), exact).median() < 0.2


@torch.inference_mode()
def block_logits(folder, cache_kind, text):
    harness = Harness(folder, cache_kind, drafter="dspark")
    harness.run(text[:-1])
    tokens, batch = harness.schedule(prefill=[(0, text[-1:] * BLOCK_SIZE)])  # This allocates the block's pages.
    starts = Batch(batch.positions[:1], batch.sequences[:1], batch.max_context)
    return harness.model.logits(harness.model.block_drafter.forward(tokens[:1], starts, harness.cache).hidden[:, 0])


@pytest.mark.parametrize(
    ("change", "method", "words"),
    [
        ({"dspark_block_size": None}, "dspark", 'only DeepSeek-V4.1, and V4 from -0731 on, have .* "ngram"$'),
        ({}, "mtp", 'no multi-token prediction for deepseek_v4, so .* "dspark"$'),
        ({"dspark_target_layer_ids": [41, 42, 43]}, "dspark", "some of the model's 43 layers"),
        ({"dspark_noise_token_id": 129280}, "dspark", "less than vocab_size"),
        ({"dspark_markov_rank": None}, "dspark", "dspark_markov_rank is missing"),
    ],
)
def test_a_config_without_a_usable_drafter_is_refused_in_one_line(tmp_path, change, method, words):
    (tmp_path / "config.json").write_text(json.dumps(RELEASES["V4-Flash-0731"] | change))
    with pytest.raises(StartupError, match=words):
        read_family(tmp_path, method)
