"""DSpark through router, prefill and decode. The output must equal that of a server without drafts."""

import os
import signal

import pytest

from testkit.checkpoints import greedy
from testkit.client import open_stream, tokens_of
from testkit.cluster import Cluster
from testkit.dspark import make_dspark_checkpoint
from tests.e2e.completions import complete, prompt, tokens_concurrently
from tests.e2e.test_gpu import EXACT as ON_GPU
from tests.e2e.test_speculation import accepted
from tests.e2e.worker_requests import direct

DSPARK = "--speculative-config", '{"method": "dspark"}'
# The token budget cannot verify every draft of eight sequences, so the confidence head has to choose.
EXACT = ("--device", "cpu", "--kv-cache-dtype", "unquantized", "--num-pages", 64, "--max-num-batched-tokens", 64)
# Drafts get the model's Gumbel noise, so at this temperature a random drafter's are often accepted.
HOT = {"temperature": 2, "seed": 5, "max_tokens": 12, "ignore_eos": True, "return_token_ids": True}
PROMPTS = [prompt(length) for length in (1, 6, 60, 123)]
HINT = """to use it, give every worker --speculative-config '{"method": "dspark"}'"""


@pytest.fixture(scope="module", params=["v4", "v41"])
def folder(request, tmp_path_factory):
    if request.param == "v41":
        pytest.importorskip("nemo_automodel")
    return make_dspark_checkpoint(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="module")
def expected(folder):
    return [greedy(folder, ids, 10) for ids in PROMPTS]


@pytest.fixture(scope="module")
def plain(folder):
    with Cluster() as cluster:
        yield cluster.worker("both", "--model", folder, *EXACT)


def accepted_by_decode_workers(router):
    return sum(accepted(direct(router, "decode", index)) for index in range(len(router.workers("decode"))))


def assert_changes_no_output(router, plain, expected):
    """The greedy requests come last, because their rejected drafts make the engine stop drafting."""
    plain.wait_ready()
    for cached in False, True:
        ours, theirs = (complete(server, prompt(300), n=8, **HOT) for server in (router, plain))
        assert [each["token_ids"] for each in ours["choices"]] == [each["token_ids"] for each in theirs["choices"]]
        assert ours["usage"]["prompt_tokens_details"]["cached_tokens"] >= 256 * cached
    assert tokens_concurrently(router, PROMPTS, max_tokens=10) == expected


@pytest.mark.parametrize("folder", ["v41"], indirect=True)
@pytest.mark.slow
def test_two_caches_two_tp_ranks_and_a_killed_worker_change_no_output(folder, plain, expected):
    flags = ("--model", folder, *EXACT, *DSPARK)
    with Cluster() as cluster:
        router = cluster.router()
        prefill = cluster.worker("prefill", *flags, router=router)
        decode = cluster.worker("decode", *flags, "--tensor-parallel-size", 2, router=router)
        router.wait_ready(workers=2)
        assert_changes_no_output(router, plain, expected)
        assert 0 < accepted(decode) < decode.metric("baton:spec_decode_num_draft_tokens_total")
        assert decode.metric("baton:prefix_cache_queries_total") == 0, "the decode worker computed a prompt"
        assert (plain.log().count(HINT), decode.log().count(HINT)) == (1, 0)

        long = HOT | {"prompt": prompt(70), "max_tokens": 40}
        with open_stream(router, **long) as events:
            received = [next(events) for _ in range(10)]
            os.kill(decode.pid, signal.SIGKILL)
            cluster.worker("decode", *flags, router=router)
            received += events
        assert tokens_of(received) == plain.post("/v1/completions", **long).json()["choices"][0]["token_ids"]
        assert (router.metric("baton:resumes_total"), accepted(prefill)) == (1, 0)
        router.wait_idle()


@pytest.mark.parametrize("folder", ["v4"], indirect=True)
def test_a_tp_prefill_hands_off_to_dp_ranks(folder, plain, expected):
    layouts = ("--prefill-tensor-parallel-size", 2, "--decode-data-parallel-size", 2)
    with Cluster() as cluster:
        router = cluster.serve(folder, *EXACT, *layouts, *DSPARK)
        assert len(router.workers("decode")) == 2
        assert_changes_no_output(router, plain, expected)
        assert accepted_by_decode_workers(router) > 0
        router.wait_idle()


@pytest.mark.gpu
def test_greedy_tokens_match_the_reference_in_cuda_graphs(folder, expected):
    with Cluster() as cluster:
        router = cluster.serve("--model", folder, *ON_GPU, *DSPARK)
        for _ in "cold", "cached":
            assert tokens_concurrently(router, PROMPTS, max_tokens=10) == expected
        complete(router, prompt(300), n=8, **HOT)
        assert accepted_by_decode_workers(router) > 0
        assert "CUDA graphs" in router.workers("decode")[0]["backends"]["decode_step"]
        router.wait_idle()
