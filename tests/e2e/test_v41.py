"""DeepSeek-V4.1 through the whole stack, against nemo-automodel.

Prefill skips its upper layers for most tokens, so every hit and handoff also checks that the windows it uses are whole.
"""

import json

import pytest

from testkit.checkpoints import SPECIAL_TOKENS, make_checkpoint, reference_logits
from testkit.cluster import Cluster, wait_until
from tests.e2e.completions import complete, prompt, tokens, tokens_concurrently
from tests.e2e.worker_requests import direct

EXACT = ("--device", "cpu", "--kv-cache-dtype", "unquantized", "--max-num-batched-tokens", 150)
NGRAM = ("--speculative-config", json.dumps({"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}))
# Prompts that are shorter than an n-gram, end inside a pair of tokens, cross a block during decode, end on a block,
# leave a chunk of one token, and have chunks in which every token skips the upper layers.
PROMPTS = [prompt(length) for length in (1, 2, 15, 123, 256, 301, 470)]
TURN = SPECIAL_TOKENS.index("<|im_start|>")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_checkpoint("v41", tmp_path_factory.mktemp("v41"))


@pytest.fixture(scope="module")
def served(folder):
    with Cluster() as cluster:
        yield cluster.serve(folder, *EXACT, *NGRAM, "--num-pages", 12, "--max-num-seqs", 4, "--host-cache-gb", 0.2)


def assert_greedy(folder, prompts, outputs):
    """One forward pass of the reference checks a whole output, since each token must follow from those before it."""
    for ids, output in zip(prompts, outputs, strict=True):
        assert output and reference_logits(folder, ids + output[:-1])[len(ids) - 1 :].argmax(1).tolist() == output


def cached_tokens(server, folder, ids):
    response = complete(server, ids)
    assert_greedy(folder, [ids], [response["choices"][0]["token_ids"]])
    return response["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_greedy_tokens_match_the_reference_cold_and_cached_with_drafts(served, folder):
    cold = [tokens(served, ids) for ids in PROMPTS]
    assert_greedy(folder, PROMPTS, cold)
    decode = direct(served, "decode")
    assert decode.metric("baton:prefix_cache_queries_total") == 0, "it computed a prompt"
    assert decode.metric("baton:spec_decode_num_draft_tokens_total") > 0
    assert tokens_concurrently(served, PROMPTS) == cold
    served.wait_idle()


def test_prompt_logprobs_run_every_layer(served, folder):
    ids = prompt(330, seed=5)
    given = complete(served, ids, echo=True, logprobs=0, max_tokens=1)["choices"][0]["logprobs"]["token_logprobs"]
    expected = reference_logits(folder, ids).log_softmax(1)[range(len(ids) - 1), ids[1:]]
    assert given[1 : len(ids)] == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_system_prompt_hits_from_its_second_use_and_a_next_turn_at_once(served, folder):
    system = [TURN, *prompt(270, seed=1), TURN]
    first, other = ([*system, *prompt(366, seed), TURN, 5, 6] for seed in (1, 2))
    # The next turn renders the last one differently, from a token that is just before the end of the fifth block.
    second = [*first[:-2], 7, *prompt(30)]
    assert [cached_tokens(served, folder, ids) for ids in (first, other, second)] == [0, 256, 512]
    served.wait_idle()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_system_prompt_hits_after_one_chunk_has_skipped_the_tokens_between_it_and_the_end(folder, device):
    system = [TURN, *prompt(140, seed=1), TURN]
    first, other = ([*system, *prompt(520, seed), TURN, 5, 6] for seed in (1, 2))
    with Cluster() as cluster:
        exact = ("--device", device, "--dtype", "float32", "--kv-cache-dtype", "unquantized")
        sizes = ("--max-num-batched-tokens", 1024, "--max-num-seqs", 4, "--num-pages", 16)
        served = cluster.serve(folder, *exact, *sizes, "--colocated", 1)
        assert [cached_tokens(served, folder, ids) for ids in (first, other)] == [0, 128]


def test_a_prefix_that_was_skipped_is_no_hit_until_a_prompt_has_branched_there(served, folder):
    prompts = [prompt(300, seed=3) + prompt(350, seed) for seed in range(3)]
    assert [cached_tokens(served, folder, ids) for ids in prompts] == [0, 0, 256]


def test_an_evicted_prefix_comes_back_from_host_memory(served, folder):
    prefill, ids = direct(served, "prefill"), prompt(400, seed=4)
    assert cached_tokens(served, folder, ids) == 0
    for seed in range(3):
        tokens(served, prompt(520, seed), max_tokens=1)
    assert cached_tokens(served, folder, ids) == 384
    wait_until(lambda: prefill.metric("baton:host_cache_loaded_bytes_total") > 0, "the load to be counted")


def test_preempted_requests_give_the_same_tokens(served, folder):
    decode, prompts = direct(served, "decode"), [prompt(370, seed) for seed in range(3)]
    before = decode.metric("baton:num_preemptions_total")
    # Each grows to more than four blocks, and the pool has twelve.
    choices = complete(decode, prompts, max_tokens=160)["choices"]
    assert_greedy(folder, prompts, [choice["token_ids"] for choice in choices])
    assert decode.metric("baton:num_preemptions_total") > before
    served.wait_idle()


def test_dp_ranks_with_tp_prefill_for_a_decode_worker_with_its_own_cache(folder):
    with Cluster() as cluster:
        router, flags = cluster.router(), ("--model", folder, *EXACT, "--num-pages", 32)
        cluster.worker("prefill", *flags, "-dp=2", "-tp=2", router=router)
        decode = cluster.worker("decode", *flags, router=router)
        router.wait_ready(workers=3)
        cold = tokens_concurrently(router, PROMPTS)
        assert_greedy(folder, PROMPTS, cold)
        assert tokens_concurrently(router, PROMPTS) == cold
        assert decode.metric("baton:prefix_cache_queries_total") == 0, "the decode worker computed a prompt"
        assert any(cache["bytes_pulled"] for cache in router.wait_idle()["caches"])
