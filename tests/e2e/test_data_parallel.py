"""Data-parallel attention: each DP rank has its own requests, and the ranks share the experts."""

import json
import os
import signal
import sys

import pytest

from testkit.checkpoints import greedy, make_checkpoint
from testkit.client import open_stream, tokens_of
from testkit.cluster import Cluster, wait_until
from testkit.drafters import make_mtp_checkpoint
from tests.e2e.completions import MAX_TOKENS, prompt, tokens, tokens_concurrently

EXACT = ("--device", "cpu", "--kv-cache-dtype", "unquantized", "--num-pages", 64, "--max-num-batched-tokens", 100)
PROMPTS = [prompt(length) for length in (1, 9, 28, 128, 211, 300)]
LONG = {"prompt": PROMPTS[3], "max_tokens": 150, "temperature": 0, "ignore_eos": True, "return_token_ids": True}


def drafts(method):
    return "--speculative-config", json.dumps({"method": method, "num_speculative_tokens": 3})


@pytest.mark.slow
def test_a_tp_prefill_hands_off_to_dp_ranks_with_mtp_and_a_killed_dp_rank_loses_no_request(tmp_path):
    folder = make_mtp_checkpoint("v32", tmp_path)
    layouts = ("--prefill-tensor-parallel-size", 2, "--decode-data-parallel-size", 2)
    with Cluster() as cluster:
        router = cluster.serve(folder, *EXACT, *layouts, *drafts("mtp"))
        assert len(router.workers("decode")) == 2
        assert tokens_concurrently(router, PROMPTS) == [greedy(folder, ids, MAX_TOKENS) for ids in PROMPTS]

        with open_stream(router, **LONG) as events:
            received = [next(events) for _ in range(3)]
            idle = min(router.workers("decode"), key=lambda dp_rank: dp_rank["running"])
            os.kill(idle["pid"], signal.SIGKILL)
            received += events
        assert tokens_of(received) == greedy(folder, PROMPTS[3], 150)
        assert router.metric("baton:resumes_total") == 1
        router.wait_idle()


@pytest.mark.parametrize(
    ("kind", "flags"),
    [("glm52", ["-tp=2"]), ("v4", ["--enable-expert-parallel", *drafts("ngram"), "--target-itl-ms=0.001"])],
)
def test_dp_ranks_on_two_hosts_match_transformers_and_exit_together(kind, flags, tmp_path):
    folder = make_checkpoint(kind, tmp_path)
    expected = [greedy(folder, ids, MAX_TOKENS) for ids in PROMPTS]
    with Cluster() as cluster:
        router = cluster.router()
        shared = ("--model", folder, *EXACT, *flags, "-dp=2", "--nnodes=2", "--master-port", cluster.free_port())
        hosts = [cluster.worker("both", *shared, "--node-rank", node, router=router) for node in range(2)]
        router.wait_ready(workers=2)
        assert tokens(hosts[1], PROMPTS[-1], cache_salt="while the other is idle") == expected[-1]
        assert tokens_concurrently(router, PROMPTS) == expected
        assert len(router.wait_idle()["caches"]) == 2
        hosts[1].stop()
        assert hosts[0].wait() == 1


@pytest.mark.parametrize("nodes", [1, 2])
def test_an_idle_dp_rank_that_gets_sigterm_stays_until_the_others_have_drained(nodes, tmp_path):
    folder = make_checkpoint("v32", tmp_path)
    with Cluster() as cluster:
        router = cluster.router()
        flags = (*EXACT, "-dp=2", "--nnodes", nodes, "--master-port", cluster.free_port(), "--router", router.url)
        command = [sys.executable, "-m", "baton_server", "worker", folder, "--role=both", "--port=0", *flags]
        hosts = [cluster.launch([*map(str, command), f"--node-rank={node}"]) for node in range(nodes)]
        router.wait_ready(workers=2)
        with open_stream(router, **LONG) as events:
            received = [next(events)]
            idle = min(router.workers(), key=lambda dp_rank: dp_rank["running"])
            terminated = next(host for host in hosts if idle["pid"] in [child.pid for child in host.descendants()])
            terminated.process.terminate()
            wait_until(lambda: not router.workers(), "both DP ranks to stop taking requests")
            received += events
        assert tokens_of(received) == greedy(folder, PROMPTS[3], 150)
        for host in hosts:
            # The other host fails, so that a supervisor restarts it.
            assert host.wait() == (0 if host is terminated else 1)
            assert "ERROR" not in host.log()
