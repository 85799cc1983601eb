"""With --deterministic, a token's log-probability has the same bits however it was computed."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton_workers.models.families import family_of
from baton_workers.parallel.groups import Groups
from testkit import v4_shard
from testkit.checkpoints import VOCABULARY, make_checkpoint, write_tokenizer
from testkit.cluster import Cluster
from tests.compiling.test_architectures import DEFAULT_MODEL, V32, V41
from tests.e2e.completions import complete, prompt
from tests.e2e.test_gpu_full_width import GLM

NGRAM = "--speculative-config=" + json.dumps({"method": "ngram", "num_speculative_tokens": 3})
MTP = "--speculative-config=" + json.dumps({"method": "mtp", "num_speculative_tokens": 3})
OUTPUT_TOKENS = 24
V4_SHARD = v4_shard.v4_shard(layers=4) | {"n_routed_experts": 32}
SHALLOW_V41 = {key: value for key, value in V41["text_config"].items() if "source" in key or key == "compress_ratios"}
V41_SHARD = v4_shard.v41_shard(layers=5)
GPU_CASES = {  # the config, the TP size and other flags
    "v32": (V32, 1, [MTP]),
    "glm": (GLM, 1, []),
    "v4": (V4_SHARD, 1, [NGRAM]),
    "v41": (V41_SHARD | {"text_config": V41_SHARD["text_config"] | SHALLOW_V41}, 1, []),
    "default": (DEFAULT_MODEL | {"num_hidden_layers": 4}, 1, []),
    "v32 on three ranks": (V32 | {"num_attention_heads": 12, "moe_intermediate_size": 768}, 3, []),
    "v4 on two ranks": (V4_SHARD | {"num_attention_heads": 16, "o_groups": 2}, 2, []),
}


def generate(server, ids, **fields):
    body = {"max_tokens": OUTPUT_TOKENS, "temperature": 1, "seed": len(ids), "logprobs": 0} | fields
    (choice,) = complete(server, ids, **body)["choices"]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


def assert_deterministic(server, lengths):
    prompts = [prompt(length) for length in lengths]
    alone = [generate(server, ids) for ids in prompts]
    assert [generate(server, ids) for ids in prompts] == alone, "after a prefix hit"
    with ThreadPoolExecutor(len(prompts)) as threads:
        assert list(threads.map(lambda ids: generate(server, ids, cache_salt="new"), prompts)) == alone, "in a batch"
    # Two prompts share a prefix with the longest. For the first, V4.1 skips layers between that prefix and the end.
    branches = [prompts[-1][: lengths[-1] // 7] + prompt(lengths[-1] * 3 // 7, seed) for seed in (1, 2)]
    outputs = alone + [generate(server, ids) for ids in branches]
    for ids, (tokens, logprobs) in zip(prompts + branches, outputs, strict=True):
        assert generate(server, ids + tokens, max_tokens=0, echo=True)[1][-OUTPUT_TOKENS:] == logprobs, "when scored"


@pytest.mark.slow
def test_three_cpu_ranks_are_deterministic_and_admit_no_worker_without_the_flag(tmp_path):
    flags = ("--model", make_checkpoint("v32", tmp_path), "--device=cpu", "--num-pages=64", NGRAM)
    with Cluster() as cluster:
        router = cluster.router()
        cluster.worker("both", *flags, "-tp=3", router=router, env={"VLLM_BATCH_INVARIANT": "1"})
        assert_deterministic(router.wait_ready(workers=1), (1, 70, 200))
        other = cluster.worker("both", *flags, router=router)
        assert other.wait() != 0
        assert "--deterministic" in other.log() and "given with -tp 3 -dp 1" in other.log()


@pytest.mark.parametrize("name", GPU_CASES)
def test_the_gpu_cases_can_be_sharded(name):
    config, ranks, _ = GPU_CASES[name]
    assert family_of(config).manifest(Groups.tensor_parallel(ranks - 1, ranks))


@pytest.mark.gpu
@pytest.mark.parametrize("name", GPU_CASES)
def test_a_model_at_full_width_is_deterministic_on_a_gpu(tmp_path, name):
    config, ranks, flags = GPU_CASES[name]
    if name.startswith("v4"):  # Dummy weights would give every token the same hyper-connection coefficients.
        v4_shard.write_shard(config, tmp_path)
    else:
        (tmp_path / "config.json").write_text(json.dumps(config | {"vocab_size": VOCABULARY}))
        write_tokenizer(tmp_path)
        flags = [*flags, "--load-format=dummy"]
    sizes = ("--num-pages", 512, "--max-num-seqs", 8, "--max-num-batched-tokens", 4096, "--max-model-len", 8192)
    flags = ["--model", tmp_path, "--deterministic", *sizes, *flags]
    with Cluster() as cluster:
        if ranks == 1:
            router = cluster.serve(*flags)
        else:  # only `baton worker` can put several ranks on one GPU
            router = cluster.router()
            cluster.worker("both", *flags, f"-tp={ranks}", "--gpus", ",".join("0" * ranks), router=router)
        assert_deterministic(router.wait_ready(), (1, 63, 300, 1500, 2500, 7000))
