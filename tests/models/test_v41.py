"""DeepSeek-V4.1 against nemo-automodel: its mechanisms, its checkpoints and its sizes."""

import json
import os

import pytest
import torch
from tokenizers import Tokenizer, models

from baton_workers.models.families import family_of, read_family
from baton_workers.models.interface import Placement
from baton_workers.models.loading.token_classes import read_token_classes
from baton_workers.parallel.groups import Groups
from testkit import v41
from testkit.checkpoints import greedy, make_checkpoint, reference_logits
from testkit.configs import v41_flash_config
from tests.models.checks import on_gpus, peak_bytes, refusal
from tests.models.files import copy_with, edit_tensors
from tests.models.harness import CPU, Harness, InMemoryWeightStore, random_tokens, relative_errors
from tests.models.test_v4 import SlidingWindowHarness

TOKENS = random_tokens(400)
RAGGED = [3, 2, 122, 1, 200, 7, 60]  # the remaining tokens are decoded


@pytest.fixture(scope="module")
def folder(checkpoint):
    return checkpoint("v41")


@pytest.fixture(scope="module")
def expected(folder):
    return reference_logits(folder, TOKENS)


@pytest.fixture(scope="module")
def flash():
    return family_of(v41_flash_config())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_logits_equal_the_reference_in_ragged_chunks_with_scratch_pages(folder, expected, device):
    harness = SlidingWindowHarness(folder, step_tokens=200, device=torch.device(device))
    torch.testing.assert_close(harness.run(TOKENS, RAGGED), expected, atol=1e-4, rtol=0)
    assert harness.scratch_taken


def test_greedy_tokens_equal_the_reference(folder):
    assert Harness(folder).greedy(TOKENS[:61], 6) == greedy(folder, TOKENS[:61], 6)


@pytest.mark.parametrize(
    ("change", "first_moved"),
    [
        ({"index_topk": 9}, 8),
        ({"candidate_topk_blocks": 100}, 16),
        ({"sliding_window": 25}, 24),
        ({"engram_pad_token_id": 9}, 0),
        ({"engram_vocab_size": 90}, 0),
    ],
)
def test_each_mechanism_matters_to_the_tiny_model_from_where_it_should(folder, expected, tmp_path, change, first_moved):
    logits = Harness(copy_with(folder, tmp_path, **change)).run(TOKENS[:40])
    moved = (logits - expected[:40]).abs().amax(1) > 2e-4
    assert moved.tolist().index(True) == first_moved


def test_a_token_is_the_same_in_any_batch_and_after_rejected_drafts(folder):
    alone, harness = Harness(folder, "fp8").run(TOKENS[:70]), Harness(folder, "fp8")
    logits = [harness.step([(1, 7)], [(2, [5, 6]), (0, TOKENS[:61])], padding=2)[-61:]]
    for start in 61, 64, 67:
        harness.step([(0, 1), (0, 2), (0, 3)])
        harness.lengths[0] = start
        logits.append(harness.step([(1, 9), *((0, token) for token in TOKENS[start : start + 3])], padding=1)[1:])
    assert torch.equal(torch.cat(logits), alone)


def test_a_step_of_padding_writes_nothing(folder):
    harness = Harness(folder, "fp8")
    harness.run(TOKENS[:9])
    before = [memory.clone() for memory in harness.memory]
    assert not len(harness.hidden(padding=5))
    assert all(map(torch.equal, harness.memory, before))


def test_the_fp8_cache_moves_the_logits_little_where_it_can_change_no_top_k(folder, tmp_path):
    smooth = copy_with(folder, tmp_path, index_topk=100, candidate_topk_blocks=100, num_experts_per_tok=4)
    errors = relative_errors(*(Harness(smooth, cache).run(TOKENS[:100]) for cache in ("fp8", "unquantized")))
    assert 0 < errors.median() < 0.08 and errors.max() < 0.2


def test_a_published_checkpoint_equals_the_reference_on_the_same_values(quantized_v41):
    folder, plain = quantized_v41
    harness = Harness(folder)
    torch.testing.assert_close(harness.run(TOKENS[:90], [80]), reference_logits(plain, TOKENS[:90]), atol=2e-4, rtol=0)
    layer = harness.model.layers[1]
    assert layer.ffn.experts.down.values.dtype == layer.engram.table.values.dtype == torch.uint8


@pytest.mark.gpu
def test_a_published_checkpoint_on_a_gpu_stays_near_the_reference(tmp_path):
    """Every entry and expert is selected, so that rounding cannot change a top-k."""
    rows = {"head_dim": 512, "qk_rope_head_dim": 64, "index_head_dim": 128, "num_attention_heads": 8}
    widths = {"hidden_size": 256, "moe_intermediate_size": 256, "o_lora_rank": 128}
    smooth = {"index_topk": 512, "candidate_topk_blocks": 256, "num_experts_per_tok": 4}
    plain = make_checkpoint("v41", tmp_path / "plain", **rows, **widths, **smooth)
    folder = v41.quantise(plain, tmp_path / "published")
    harness = SlidingWindowHarness(folder, "fp8", dtype=torch.bfloat16, device=torch.device("cuda"))
    errors = relative_errors(harness.run(TOKENS, [300, 1, 80]), reference_logits(plain, TOKENS))
    medians = [float(chunk.median()) for chunk in errors.split([301, 80, 19])]
    print(medians, errors.max())
    assert max(medians) < 0.1 and errors.max() < 0.2  # the references give 0.05 and 0.08 with fp8 activations


def test_dummy_weights_are_repeatable_and_sane(quantized_v41):
    first, second = (Harness(quantized_v41[0], "fp8", dummy=True).run(TOKENS[:50]) for _ in range(2))
    assert torch.equal(first, second)
    assert 0.5 < first.std() < 2


def test_step_bytes_bounds_a_full_step(folder):
    harness = Harness(folder, "fp8", context=600, sequences=1)
    assert (
        1 << 20 < peak_bytes(harness, random_tokens(600)) < harness.family.step_bytes(harness.placement, harness.limits)
    )


def test_flash_has_its_published_tensors_and_sizes(flash):
    manifest = flash.manifest(Groups())
    stored = sum(1 + bool(tensor.format.stored(tensor.shape)[1]) for tensor in manifest.values())
    # The checkpoint's 96,085 tensors include 266 for images, a router bias for images in each layer, and the drafter.
    assert stored + 266 + 40 + 2401 == 96085
    assert flash.host_bytes(on_gpus(1)) == pytest.approx(203e9, rel=2e-3)
    pools = flash.pools(Placement(CPU, torch.bfloat16, "fp8"))
    assert sum(len(pool.layers) * pool.row_bytes / pool.row_tokens for pool in pools if not pool.window) == 1790


def test_flash_has_its_published_hash_constants(flash):
    config = flash.config
    assert [multipliers[0] for multipliers in config.engram_multipliers] == [76632096046245, 67716810739261]
    assert [sum(primes) for primes in config.engram_primes] == config.engram_num_embeddings


@pytest.mark.parametrize(("ranks", "experts", "columns"), [(2, 384, 1152), (4, 96, 2304), (8, 48, 2304)])
def test_every_rank_of_flash_has_as_many_whole_tiles_of_experts(flash, ranks, experts, columns):
    for rank in 0, ranks - 1:
        shard = flash.layers[0].ffn.shard(Groups.tensor_parallel(rank, ranks))
        assert (len(shard.experts), len(shard.columns)) == (experts, columns)
    assert flash.manifest(Groups.tensor_parallel(ranks - 1, ranks))


def test_tokens_that_differ_in_case_accents_or_spaces_share_a_class(tmp_path):
    groups = [["Cafe", " café", "ＣＡＦＥ\n"], [" ", "\t\n"], ["a b", "A  b"], ["ab"], ["\u0301"], ["\u0302"]]
    words = [word for group in groups for word in group]
    Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}, "ab")).save(
        str(tmp_path / "tokenizer.json")
    )
    assert read_token_classes(tmp_path, 100) == [number for number, group in enumerate(groups) for _ in group]


def test_the_tables_are_the_checkpoints_own_pages_and_not_copies(quantized_v41):
    store = InMemoryWeightStore()
    address = Harness(quantized_v41[0], weight_store=store).model.layers[1].engram.table.values
    with open("/proc/self/maps") as maps:
        ranges = [(*(int(edge, 16) for edge in line.split()[0].split("-")), line.split()) for line in maps]
    [fields] = (fields for start, end, fields in ranges if start <= address.data_ptr() < end)
    assert (fields[1], fields[-1]) == ("r--s", str(quantized_v41[0] / v41.WEIGHTS))
    assert not any("engram.embed" in name for name in store.contents)


def test_a_replaced_file_is_harmless_and_an_overwritten_one_stops_the_model(folder, expected, tmp_path):
    path = copy_with(folder, tmp_path) / v41.WEIGHTS
    harness, kept = Harness(tmp_path), path.rename(tmp_path / "old")
    path.write_bytes(bytes(kept.stat().st_size))
    torch.testing.assert_close(harness.run(TOKENS[:9]), expected[:9], atol=1e-4, rtol=0)
    harness.model.require_unchanged_weights()
    os.truncate(kept, 8)
    with pytest.raises(RuntimeError, match="was overwritten"):
        harness.model.require_unchanged_weights()


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"compress_ratios": [0, 4, 4, 4, 1, 1, 1]}, "compress_ratios must be a list of 0, 1 and 2"),
        ({"kv_source_layer_ids": [1, 2]}, "gives layer 4 no source with its ratio of 1"),
        ({"index_source_layer_ids": [0, 1, 2, 4]}, "layer 0 has a ratio of 0"),
        ({"index_source_layer_ids": [1, 4]}, "must include all of kv_source_layer_ids"),
        ({"candidate_source_layer_id": 2}, "no later layer may make entries"),
        ({"candidate_topk_blocks": 2}, "too small to always contain index_topk"),
        ({"engram_num_embeddings": [660, 10]}, "gives layer 2 10 rows"),
        ({"engram_layer_ids": [1]}, "must have a size for each"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}, "blocks of [32, 32]"),
    ],
)
def test_a_bad_config_is_refused_in_one_line(folder, tmp_path, fields, words):
    assert words in refusal(read_family, copy_with(folder, tmp_path, **fields))


def test_overrides_reach_the_nested_config_by_either_name(folder):
    for overrides in {"num_hidden_layers": 3}, {"text_config": {"num_hidden_layers": 3}}:
        assert len(read_family(folder, hf_overrides=overrides).layers) == 3
    assert "does not read index_top_k" in refusal(read_family, folder, None, None, {"text_config": {"index_top_k": 3}})


def test_another_tokenizer_than_the_models_is_refused(folder, tmp_path):
    path = copy_with(folder, tmp_path) / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"decoder": None}))
    assert "the tokenizer that it was trained with" in refusal(Harness, tmp_path)


@pytest.mark.parametrize("name", ["layers.1.engram.embed.scale", "layers.0.attn.wo_a.scale"])
def test_missing_scales_are_named(quantized_v41, tmp_path, name):
    edit_tensors(copy_with(quantized_v41[0], tmp_path), lambda tensors: tensors.pop(name))
    assert f"{name} is missing" in refusal(Harness, tmp_path)
