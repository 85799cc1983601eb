"""Real cache processes, with the test in the place of their workers."""

import ctypes
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from baton_runtime import lifetime
from baton_runtime.settings.commands import CacheSettings
from baton_workers.cache.client import CacheClient, CacheError
from baton_workers.cache.memory import CPU, Geometry, Region
from baton_workers.cache.messages import Admit, Advance, AwaitRecalls, Claim, Grow, Match, Release, Report, Standing
from baton_workers.cache.pools import Pool
from testkit.cluster import PATIENCE_SECONDS, wait_until

SECRET = "secret"
POOLS = Pool("latents", (0, 1), 256, page_rows=1), Pool("keys", (0,), 128, page_rows=1)
GEOMETRY = Geometry({"model": "one"}, POOLS, pages=(8, 8), devices=[CPU])
ANOTHER_MODEL = Geometry({"model": "two"}, POOLS, pages=(8, 8), devices=[CPU])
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

    def join(self, owner="worker", geometry=GEOMETRY, secret=SECRET):
        eventually(self.listening)
        client = CacheClient(self.address, secret, owner)
        handle = client.join(geometry)
        client.region = Region(CPU, handle.geometry.size, handle.region_names[0])
        return client


@pytest.fixture
def start():
    caches = []
    yield lambda **settings: caches.append(Cache(**settings)) or caches[-1]
    for cache in caches:
        cache.process.kill()
        cache.process.wait()


def places(client, pages):
    """For each of a sequence's places, the address and size of its page in each pool."""
    for place in zip(*(run.pages for run in pages), strict=True):
        sizes = [pool.page_bytes for pool in POOLS]
        yield [
            (client.region.address + GEOMETRY.offset(pool) + page * sizes[pool], sizes[pool])
            for pool, page in enumerate(place)
        ]


def prefill(client, hold=0):
    """Lease a prompt of two full pages and a part of one. Page i of pool p is filled with the byte 10 * i + p + 1."""
    admission = client.call(Admit(hold, KEYS, 3))
    for index, place in enumerate(places(client, admission.pages)):
        for pool, (address, size) in enumerate(place):
            ctypes.memset(address, 10 * index + pool + 1, size)
    client.tell(Advance(hold, 3, KEYS[admission.cached_tokens :]))
    ticket = client.lease(hold, "request", "digest")
    assert client.call(Report())["leases"] == 1
    return ticket


def holds_the_prompt(client, claim):
    found = [[set(ctypes.string_at(*place)) for place in pages] for pages in places(client, claim.pages)]
    return found == [[{1}, {2}], [{11}, {12}], [{21}, {22}]]


def in_use(client):
    return client.call(Report())["pages_in_use"]


def test_a_lease_outlives_its_worker_and_is_adopted_once_without_a_copy(start):
    cache = start()
    first, second = cache.join("prefill"), cache.join("decode")
    ticket = prefill(first)
    first.close()
    assert second.call(Claim(0, ticket, "another prompt")) is None
    assert holds_the_prompt(second, second.call(Claim(1, ticket, "digest")))
    assert second.call(Claim(2, ticket, "digest")) is None
    assert second.call(Report()).items() >= {"bytes_pulled": 0, "leases_refused": 2, "pages_in_use": 3}.items()


def test_pages_come_back_when_a_workers_last_rank_has_gone(start):
    cache = start()
    leader, follower, watcher = cache.join(), cache.join(), cache.join("watcher")
    leader.call(Admit(0, [], 3))
    leader.close()
    leader.closed.result(PATIENCE_SECONDS)
    assert in_use(watcher) == 3
    follower.close()
    eventually(lambda: in_use(watcher) == 0)


def test_an_unclaimed_lease_expires_and_its_prefix_stays(start):
    client = start(lease_seconds=1).join()
    ticket = prefill(client)
    eventually(lambda: in_use(client) == 0)
    assert client.call(Claim(1, ticket, "digest")) is None
    assert client.call(Match(KEYS)) == 2


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_a_killed_cache_leaves_no_shared_memory(platform):
    program = (
        "import sys; from baton_workers.cache.memory import CPU, Region;"
        f"sys.platform = {platform!r}; region = Region(CPU, 4096); print(region.name, flush=True); input()"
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
        cache.join(geometry=ANOTHER_MODEL)


@pytest.fixture(params=["mapped", "nixl"])
def transport(request):
    if request.param == "nixl":
        pytest.importorskip("nixl")
    return request.param


def test_only_the_missing_pages_are_pulled(start, transport):
    # Leases here last less long than NIXL takes to start.
    source, target = (cache.join() for cache in [start(lease_seconds=1), start(transport=transport)])
    target.call(Admit(9, [], 1))  # so that the two caches' page numbers differ
    for hold, pages_pulled in enumerate([3, 4]):
        assert holds_the_prompt(target, target.call(Claim(hold, prefill(source, hold), "digest")))
        assert target.call(Report())["bytes_pulled"] == pages_pulled * sum(pool.page_bytes for pool in POOLS)
        target.tell(Release(hold))
        assert (in_use(source), in_use(target)) == (0, 1)


def test_a_source_that_dies_during_a_pull_means_recompute(start, transport):
    doomed = start()
    source, target = (cache.join() for cache in [doomed, start(transport=transport)])
    target.call(Admit(9, [], 7))
    claim = target.ask(Claim(0, prefill(source), "digest"))  # waits for room, with the source's pages held
    eventually(lambda: source.call(Report())["leases"] == 0)
    doomed.process.kill()
    doomed.process.wait()
    target.tell(Release(9))
    assert claim.result(PATIENCE_SECONDS) is None
    assert target.call(Report()).items() >= {"pulls_failed": 1, "pages_in_use": 0, "pages_cached": 0}.items()


def test_a_pull_that_is_abandoned_frees_both_sides(start):
    source, target = (cache.join() for cache in [start(), start()])
    target.call(Admit(9, [], 7))
    claim = target.ask(Claim(0, prefill(source), "digest"))
    eventually(lambda: source.call(Report())["leases"] == 0)
    target.tell(Release(0))
    assert claim.result(PATIENCE_SECONDS) is None
    eventually(lambda: (in_use(source), in_use(target)) == (0, 7))


def test_pages_under_an_unfinished_read_are_not_handed_to_anyone_else(start):
    pytest.importorskip("nixl")
    frozen = start()
    source, target = (cache.join() for cache in [frozen, start(transport="nixl")])
    assert target.call(Claim(8, prefill(source, 8), "digest"))  # so that the transport is open
    target.tell(Release(8))
    target.call(Admit(9, [], 7))
    claim = target.ask(Claim(0, prefill(source), "digest"))
    eventually(lambda: source.call(Report())["leases"] == 0)
    frozen.process.send_signal(signal.SIGSTOP)
    target.tell(Release(9))
    eventually(lambda: in_use(target) == 3)
    target.tell(Release(0))
    assert claim.result(PATIENCE_SECONDS) is None
    assert in_use(target) == 3
    frozen.process.send_signal(signal.SIGCONT)
    eventually(lambda: (in_use(source), in_use(target)) == (0, 0))


def test_a_cache_of_another_model_is_not_read(start):
    source, target = start().join(), start().join(geometry=ANOTHER_MODEL)
    assert target.call(Claim(0, prefill(source), "digest")) is None
    assert target.call(Report())["bytes_pulled"] == 0


@pytest.mark.parametrize("pages", [1, 1000, 66_001])
def test_the_memory_is_whole_large_pages_of_a_gpu_and_no_pool_reaches_into_the_next(pages):
    pools = Pool("latents", tuple(range(20)), 656, 64), Pool("keys", tuple(range(20)), 132, 64)
    geometry = Geometry({}, pools, (pages, pages), [0])
    assert geometry.size % 2**21 == 0
    assert (pages + 1) * 20 * 656 * 64 <= geometry.offset(1) <= geometry.size - (pages + 1) * 20 * 132 * 64


def test_a_worker_hears_that_another_workers_older_sequence_needs_its_pages(start):
    cache = start()
    older, younger = cache.join("older"), cache.join("younger")
    total = older.call(Report())["pages_total"]
    recalls = younger.ask(AwaitRecalls())
    older.call(Admit(0, [], 1, Standing("stream", 1)))
    younger.call(Admit(7, [], total - 2, Standing("prompt", 2)))
    assert older.call(Grow([(0, 3, 3)])) == [None]
    assert recalls.result(PATIENCE_SECONDS) == [7]
    younger.call(Release(7))
    assert older.call(Grow([(0, 3, 3)])) != [None]
