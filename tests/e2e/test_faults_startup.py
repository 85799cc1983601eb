"""A process of a worker dies or freezes during start-up."""

import signal
import socket
import sys

import pytest

from baton_runtime import network
from baton_runtime.errors import STARTUP_EXIT_CODE
from testkit.checkpoints import greedy
from testkit.cluster import HOST, Cluster, Service, alive, wait_until
from tests.e2e.completions import MAX_TOKENS, prompt, tokens


@pytest.fixture
def cluster():
    with Cluster() as started:
        yield started


def process_of(parent, *words):
    """Wait for a descendant process whose command line has these words, and return it."""

    def find():
        return next((each for each in parent.descendants() if alive(each) and {*words} <= {*each.cmdline()}), None)

    return wait_until(find, f"a process with {words}")


def test_dp_ranks_restart_together_when_one_is_killed_while_both_load(cluster, tiny):
    served = cluster.serve(
        *tiny, "--colocated", 1, "-dp", 2, "--worker-timeout", 170, "--stuck-seconds", 170, wait=False
    )
    (cache := process_of(served, "baton_workers.cache")).suspend()  # so that neither can finish loading
    wait_until(lambda: served.log().count("has connected") == 2, "the ranks to connect")
    first = process_of(served, "baton_workers.worker", "--data-parallel-rank=0")
    process_of(served, "baton_workers.worker", "--data-parallel-rank=1").kill()
    wait_until(lambda: not alive(first), "the other DP rank to end")
    cache.resume()
    assert tokens(served.wait_ready(workers=2), prompt(30)) == greedy(tiny[1], prompt(30), MAX_TOKENS)


@pytest.mark.parametrize(
    ("flags", "victim", "reason"),
    [
        (["-tp=2"], ["baton_workers.rank"], "has been frozen"),
        (["-dp=2"], ["baton_workers.worker", "--data-parallel-rank=1"], "DP rank 1 has been frozen"),
    ],
)
def test_a_worker_exits_when_one_of_its_processes_freezes(cluster, tiny, flags, victim, reason):
    worker = cluster.worker("both", *tiny, *flags, "--stuck-seconds", 1, "--master-port", cluster.free_port())
    (frozen := process_of(worker, *victim)).suspend()
    assert worker.wait() == 1
    assert reason in worker.log()
    wait_until(lambda: not alive(frozen), "the frozen process to end")


def test_a_worker_exits_when_its_cache_is_frozen(cluster, tiny):
    # Like a stopped process: the kernel accepts connections and nothing replies.
    with network.bind(HOST, 0) as silent:
        silent.listen()
        worker = cluster.worker("both", *tiny, "--stuck-seconds", 1, cache=Service(silent.getsockname()[1]))
        assert worker.wait() == 1
    assert "has not answered" in worker.log()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux keeps the port reserved")
def test_no_other_program_can_take_the_port_of_a_workers_own_cache_while_it_starts(cluster, tiny):
    (cache := process_of(cluster.worker("both", *tiny), "baton_workers.cache")).suspend()
    (port,) = (int(word.removeprefix("--port=")) for word in cache.cmdline() if word.startswith("--port="))
    with socket.socket() as other, pytest.raises(OSError, match="in use"):
        other.bind((HOST, port))


def test_a_dp_rank_exits_when_another_host_falls_silent_and_one_with_another_layout_is_refused(cluster, tiny):
    shared = (*tiny, "-dp=2", "--nnodes=2", "--master-port", cluster.free_port(), "--stuck-seconds", 3)
    first = cluster.worker("both", *shared)
    odd = cluster.worker("both", *shared, "--node-rank=1", "-tp=2")
    other_experts = cluster.worker("both", *shared, "--node-rank=1", "--enable-expert-parallel", "--max-num-seqs=3")
    assert odd.wait() == other_experts.wait() == STARTUP_EXIT_CODE
    assert "its --tensor-parallel-size is 2, not 1" in odd.log()
    assert "its --enable-expert-parallel is True, not False; --max-num-seqs is 3, not " in other_experts.log()
    second = cluster.worker("both", *shared, "--node-rank=1", "--data-parallel-rank=1")
    process_of(second, "baton_workers.rank")
    second.process.send_signal(signal.SIGSTOP)
    assert first.wait() == 1
    assert "DP rank 1 ended or fell silent" in first.log()
