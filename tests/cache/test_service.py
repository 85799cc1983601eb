"""Real cache processes, with the test in the place of their workers."""

import ctypes
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from baton_runtime import lifetime
from baton_runtime.settings import CacheSettings
from baton_workers.cache.client import CacheClient, CacheError
from baton_workers.cache.memory import CPU, Region, Shape
from testkit.cluster import PATIENCE_SECONDS, wait_until

SECRET = "secret"
SHAPE = Shape(fingerprint={"model": "one"}, pages=8, page_bytes=(512, 128), devices=[CPU])
KEYS = ["a", "ab"]


def eventually(condition):
    return wait_until(condition, "the cache")


class Cache:
    def __init__(self, **settings):
        with lifetime.bind("127.0.0.1", 0) as reserved:
            self.port = reserved.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self.process = lifetime.spawn(
            "baton_workers.cache",
            CacheSettings(port=self.port, cluster_secret=SECRET, **settings),
            env={"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"},
        )

    def listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def join(self, owner="worker", shape=SHAPE, secret=SECRET):
        eventually(self.listening)
        client = CacheClient(self.address, secret, owner)
        offer = client.join(shape)
        client.region = Region(CPU, offer.shape.size, offer.handles[0])
        return client


@pytest.fixture
def start():
    caches = []
    yield lambda **settings: caches.append(Cache(**settings)) or caches[-1]
    for cache in caches:
        cache.process.kill()
        cache.process.wait()


def places(client, page):
    return [(client.region.address + SHAPE.offset(pool, page), size) for pool, size in enumerate(SHAPE.page_bytes)]


def prefill(client, hold=0):
    """Lease a prompt of two full pages and a part of one. Page i of pool p is filled with the byte 10 * i + p + 1."""
    pages, matched = client.call("admit", hold, KEYS, 3)
    for index, page in enumerate(pages):
        for pool, (address, size) in enumerate(places(client, page)):
            ctypes.memset(address, 10 * index + pool + 1, size)
    client.tell("publish", hold, KEYS[matched:])
    ticket = client.lease(hold, "request", "digest")
    assert client.call("info")["leases"] == 1
    return ticket


def holds_the_prompt(client, claim):
    found = [[set(ctypes.string_at(*place)) for place in places(client, page)] for page in claim[0]]
    return found == [[{1}, {2}], [{11}, {12}], [{21}, {22}]]


def in_use(client):
    return client.call("info")["pages_in_use"]


def test_a_lease_outlives_its_worker_and_is_adopted_once_without_a_copy(start):
    cache = start()
    first, second = cache.join("prefill"), cache.join("decode")
    ticket = prefill(first)
    first.close()
    assert second.call("claim", 0, ticket, "another prompt") is None
    assert holds_the_prompt(second, second.call("claim", 1, ticket, "digest"))
    assert second.call("claim", 2, ticket, "digest") is None
    assert second.call("info").items() >= {"bytes_pulled": 0, "leases_refused": 2, "pages_in_use": 3}.items()


def test_pages_come_back_when_a_workers_last_rank_has_gone(start):
    cache = start()
    leader, follower, watcher = cache.join(), cache.join(), cache.join("watcher")
    leader.call("admit", 0, [], 3)
    leader.close()
    leader.closed.result(PATIENCE_SECONDS)
    assert in_use(watcher) == 3
    follower.close()
    eventually(lambda: in_use(watcher) == 0)


def test_an_unclaimed_lease_expires_and_its_prefix_stays(start):
    client = start(lease_seconds=1).join()
    ticket = prefill(client)
    eventually(lambda: in_use(client) == 0)
    assert client.call("claim", 1, ticket, "digest") is None
    assert client.call("match", KEYS) == 2


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_a_killed_cache_leaves_no_shared_memory(platform):
    program = (
        "import sys; from baton_workers.cache.memory import CPU, Region;"
        f"sys.platform = {platform!r}; region = Region(CPU, 4096); print(region.handle, flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        path = Path(process.stdout.readline().decode().strip())
        assert path.stat().st_size == 4096
        process.kill()
    eventually(lambda: not path.exists())


def test_a_stranger_or_a_mismatched_worker_is_refused_with_the_reason(start):
    cache = start()
    cache.join()
    with pytest.raises(CacheError, match="secret"):
        cache.join(secret="guess")
    with pytest.raises(CacheError, match="model is two, not one"):
        cache.join(shape=SHAPE.model_copy(update={"fingerprint": {"model": "two"}}))


@pytest.fixture(params=["mapped", "nixl"])
def transport(request):
    if request.param == "nixl":
        pytest.importorskip("nixl")
    return request.param


def test_only_the_missing_pages_are_pulled(start, transport):
    # Leases here last less long than NIXL takes to start.
    source, target = (cache.join() for cache in [start(lease_seconds=1), start(transport=transport)])
    target.call("admit", 9, [], 1)  # so that the two caches' page numbers differ
    for hold, pages_pulled in enumerate([3, 4]):
        assert holds_the_prompt(target, target.call("claim", hold, prefill(source, hold), "digest"))
        assert target.call("info")["bytes_pulled"] == pages_pulled * sum(SHAPE.page_bytes)
        target.tell("release", hold)
        assert (in_use(source), in_use(target)) == (0, 1)


def test_a_source_that_dies_during_a_pull_means_recompute(start, transport):
    doomed = start()
    source, target = (cache.join() for cache in [doomed, start(transport=transport)])
    target.call("admit", 9, [], 7)
    claim = target.ask("claim", 0, prefill(source), "digest")  # waits for room, with the source's pages held
    eventually(lambda: source.call("info")["leases"] == 0)
    doomed.process.kill()
    doomed.process.wait()
    target.tell("release", 9)
    assert claim.result(PATIENCE_SECONDS) is None
    assert target.call("info").items() >= {"pulls_failed": 1, "pages_in_use": 0, "pages_cached": 0}.items()


def test_a_pull_that_is_abandoned_frees_both_sides(start):
    source, target = (cache.join() for cache in [start(), start()])
    target.call("admit", 9, [], 7)
    claim = target.ask("claim", 0, prefill(source), "digest")
    eventually(lambda: source.call("info")["leases"] == 0)
    target.tell("release", 0)
    assert claim.result(PATIENCE_SECONDS) is None
    eventually(lambda: (in_use(source), in_use(target)) == (0, 7))


def test_pages_under_an_unfinished_read_are_not_handed_to_anyone_else(start):
    pytest.importorskip("nixl")
    frozen = start()
    source, target = (cache.join() for cache in [frozen, start(transport="nixl")])
    assert target.call("claim", 8, prefill(source, 8), "digest")  # so that the transport is open
    target.tell("release", 8)
    target.call("admit", 9, [], 7)
    claim = target.ask("claim", 0, prefill(source), "digest")
    eventually(lambda: source.call("info")["leases"] == 0)
    frozen.process.send_signal(signal.SIGSTOP)
    target.tell("release", 9)
    eventually(lambda: in_use(target) == 3)
    target.tell("release", 0)
    assert claim.result(PATIENCE_SECONDS) is None
    assert in_use(target) == 3
    frozen.process.send_signal(signal.SIGCONT)
    eventually(lambda: (in_use(source), in_use(target)) == (0, 0))


def test_a_cache_of_another_model_is_not_read(start):
    source, target = start().join(), start().join(shape=SHAPE.model_copy(update={"fingerprint": {"model": "two"}}))
    assert target.call("claim", 0, prefill(source), "digest") is None
    assert target.call("info")["bytes_pulled"] == 0
