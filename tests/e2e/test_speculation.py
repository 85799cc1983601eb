"""Speculative decoding through the whole stack. The output must equal that of a server without it."""

import json
import os
import signal

import pytest

from baton_runtime.errors import STARTUP_EXIT_CODE
from testkit.checkpoints import greedy, make_checkpoint
from testkit.client import open_stream, tokens_of
from testkit.cluster import Cluster
from testkit.drafters import make_mtp_checkpoint
from tests.e2e.completions import complete, prompt, tokens_concurrently
from tests.e2e.worker_requests import direct

EXACT = ("--device", "cpu", "--kv-cache-dtype", "unquantized", "--num-pages", 16)
# The drafter samples with the model's random noise, so at this temperature even a random drafter is often accepted.
HOT = {"temperature": 4, "seed": 1, "max_tokens": 66, "ignore_eos": True, "return_token_ids": True}


def speculating(method):
    return "--speculative-config", json.dumps({"method": method, "num_speculative_tokens": 3})


def accepted(worker):
    return worker.metric("baton:spec_decode_num_accepted_tokens_total")


@pytest.mark.slow
def test_mtp_changes_no_output_with_two_caches_two_ranks_and_a_killed_worker(tmp_path):
    flags = ("--model", make_mtp_checkpoint("v32", tmp_path), *EXACT)
    with Cluster() as cluster:
        router, plain = cluster.router(), cluster.worker("both", *flags)
        prefill = cluster.worker("prefill", *flags, *speculating("mtp"), router=router)
        decode = cluster.worker("decode", *flags, *speculating("mtp"), "--tensor-parallel-size", 2, router=router)
        router.wait_ready(workers=2)
        plain.wait_ready()
        for fields in [{"n": 3, "frequency_penalty": 0.5}, {"stop": "e", "min_tokens": 30}]:
            ours, theirs = (complete(server, prompt(190), **HOT | fields) for server in (router, plain))
            assert ours["choices"] == theirs["choices"]
        assert ours["usage"]["prompt_tokens_details"]["cached_tokens"] == 128
        assert 0 < accepted(decode) < decode.metric("baton:spec_decode_num_draft_tokens_total")
        assert decode.metric("baton:prefix_cache_queries_total") == 0, "the decode worker computed a prompt"

        long = HOT | {"prompt": prompt(70), "max_tokens": 200}
        spare = cluster.worker("decode", *flags, *speculating("mtp"), router=router)
        with open_stream(router, **long) as events:
            received = [next(events) for _ in range(20)]
            os.kill(decode.pid, signal.SIGKILL)
            received += events
        assert tokens_of(received) == plain.post("/v1/completions", **long).json()["choices"][0]["token_ids"]
        assert len(received) == 200, "a chunk for each token"
        assert (router.metric("baton:resumes_total"), accepted(spare) > 0, accepted(prefill)) == (1, True, 0)
        router.wait_idle()


def test_ngram_matches_transformers_on_sliding_windows_and_compressed_kv(tmp_path):
    folder = make_checkpoint("v4", tmp_path)
    # The outputs cross a compression group of 128 and a block boundary. The logit bias limits sampling to three tokens,
    # so that ngram finds drafts, of which some are accepted and some rejected.
    prompts, three_tokens = [prompt(length) for length in (100, 233)], dict.fromkeys(["5", "6", "7"], 30)
    with Cluster() as cluster:
        router = cluster.serve("--model", folder, *EXACT, *speculating("ngram"))
        plain = cluster.worker("both", "--model", folder, *EXACT)
        assert tokens_concurrently(router, prompts, max_tokens=30) == [greedy(folder, ids, 30) for ids in prompts]
        plain.wait_ready()
        for ids in prompts:
            ours, theirs = (
                complete(server, ids, max_tokens=60, logit_bias=three_tokens, logprobs=1) for server in (router, plain)
            )
            assert ours["choices"] == theirs["choices"]
        decode = direct(router, "decode")
        assert 0 < accepted(decode) < decode.metric("baton:spec_decode_num_draft_tokens_total")
        router.wait_idle()


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ("mtp", "Invalid JSON"),
        ('{"method": "eagle", "num_speculative_tokens": 3}', "method: Input should be 'dspark', 'mtp' or 'ngram'"),
        ('{"method": "mtp"}', "num_speculative_tokens: Field required"),
        ('{"method": "mtp", "num_speculative_tokens": 3, "model": "x"}', "model: leave it out"),
    ],
)
def test_a_bad_config_fails_start_up_with_one_line(config, reason):
    with Cluster() as cluster:
        served = cluster.serve("--speculative-config", config, wait=False)
        assert served.wait() == STARTUP_EXIT_CODE
        (line,) = served.log().splitlines()
    assert line.startswith("baton: error: --speculative-config")
    assert reason in line
