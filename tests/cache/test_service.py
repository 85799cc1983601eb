"""Real cache processes, with the test acting as their workers."""

import asyncio
import ctypes
import ipaddress
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

import psutil
import pytest
from msgspec.structs import replace

from baton_runtime import processes
from baton_runtime.settings.commands import CacheSettings
from baton_workers.cache.client import CacheClient, CacheError
from baton_workers.cache.memory.regions import CPU, CPU_NAME, Geometry, Region
from baton_workers.cache.messages import (
    Admit,
    Advance,
    AwaitPreemptions,
    AwaitWeights,
    BorrowLease,
    ClaimLease,
    Describe,
    EndPrefetch,
    EndRequestLeases,
    GetInfo,
    Grow,
    LoadStatus,
    MatchPrefix,
    PollLoads,
    Prefetch,
    Release,
    RequestTag,
    SharedTensor,
    WeightsLoaded,
)
from baton_workers.cache.pools import Pool
from baton_workers.cache.ticket import Ticket
from baton_workers.cache.transfer import peer
from baton_workers.cache.transfer import transport as transports
from testkit.cluster import NIXL_BY_TCP, TIMEOUT_SECONDS, Cluster, wait_until

SECRET = "secret"
POOLS = Pool("latents", (0, 1), 256, page_rows=1), Pool("keys", (0,), 128, page_rows=1)
GEOMETRY = Geometry({"model": "one"}, POOLS, pages=(8, 8), devices=[CPU_NAME])
ANOTHER_MODEL = Geometry({"model": "two"}, POOLS, pages=(8, 8), devices=[CPU_NAME])
LARGE = Geometry({"model": "one"}, POOLS, pages=(64, 64), devices=[CPU_NAME])
KEYS = ["a", "ab"]
BROKEN_NIXL = {"UCX_TLS": "no-such-transport"}


def eventually(condition):
    return wait_until(condition, "the cache")


class CacheProcess:
    def __init__(self, port, env=NIXL_BY_TCP, **settings):
        self.port, self.address = port, f"127.0.0.1:{port}"
        self.process = processes.spawn(
            "baton_workers.cache",
            CacheSettings(port=self.port, cluster_secret=SECRET, **settings),
            env=env,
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
    with Cluster() as cluster:

        def start_cache(**settings):
            cache = CacheProcess(cluster.free_port(), **settings)
            cluster.callback(cache.process.wait)
            cluster.callback(cache.process.kill)
            return cache

        yield start_cache


def page_addresses(client, pages):
    """For each logical page of a sequence, its address and size in each pool."""
    for addresses in zip(*(run.pages for run in pages), strict=True):
        sizes = [pool.page_bytes for pool in POOLS]
        yield [
            (client.region.address + GEOMETRY.offset(pool) + page * sizes[pool], sizes[pool])
            for pool, page in enumerate(addresses)
        ]


def compute(client, seq_id=0):
    """A prompt of two full pages and a part of one. Page i of pool p is filled with the byte 10 * i + p + 1."""
    admission = client.call(Admit(seq_id, KEYS, 3, RequestTag("request", 0)))
    for index, addresses in enumerate(page_addresses(client, admission.pages)):
        for pool, (address, size) in enumerate(addresses):
            ctypes.memset(address, 10 * index + pool + 1, size)
    return admission


def prefill(client, seq_id=0):
    leases = client.call(GetInfo())["leases"]
    client.tell(Advance(seq_id, 3, KEYS[compute(client, seq_id).cached_tokens :]))
    ticket = client.lease(seq_id, "request", "prompt_hash")
    assert client.call(GetInfo())["leases"] == leases + 1
    return ticket


def contains_the_prompt(client, claim):
    found = [
        [set(ctypes.string_at(*addresses)) for addresses in pages] for pages in page_addresses(client, claim.pages)
    ]
    return found == [[{1}, {2}], [{11}, {12}], [{21}, {22}]]


def in_use(client):
    return client.call(GetInfo())["pages_in_use"]


def test_a_lease_outlives_its_worker_and_is_claimed_once_without_a_copy(start):
    cache = start()
    first, second = cache.join("prefill"), cache.join("decode")
    ticket = prefill(first)
    first.close()
    assert second.call(ClaimLease(0, ticket, "another prompt")) is None
    assert contains_the_prompt(second, second.call(ClaimLease(1, ticket, "prompt_hash")))
    assert second.call(ClaimLease(2, ticket, "prompt_hash")) is None
    assert second.call(GetInfo()).items() >= {"bytes_pulled": 0, "leases_refused": 2, "pages_in_use": 3}.items()


@pytest.mark.parametrize("claimant", ["worker", "cache"])
def test_a_busy_cache_grants_a_claim_that_it_reads_before_the_lease_is_made(start, claimant):
    cache = start()
    first, second = cache.join("prefill"), cache.join(claimant)
    compute(first)
    assert in_use(second) == 3
    with mock.patch.object(first, "tell") as unsent:
        ticket = first.lease(0, "request", "prompt_hash")
    name = Ticket.verify(ticket, SECRET).lease
    cache.process.send_signal(signal.SIGSTOP)
    claim = second.ask(
        ClaimLease(0, ticket, "prompt_hash") if claimant == "worker" else BorrowLease(0, name, "prompt_hash")
    )
    first.tell(*unsent.call_args.args)
    cache.process.send_signal(signal.SIGCONT)
    assert claim.result(TIMEOUT_SECONDS) and contains_the_prompt(second, claim.result())
    assert second.call(GetInfo()).items() >= {"leases": 0, "leases_refused": 0}.items()


def test_pages_come_back_when_a_workers_last_rank_has_gone(start):
    cache = start()
    leader, follower, watcher = cache.join(), cache.join(), cache.join("watcher")
    leader.call(Admit(0, [], 3))
    leader.close()
    leader.closed.result(TIMEOUT_SECONDS)
    assert in_use(watcher) == 3
    follower.close()
    eventually(lambda: in_use(watcher) == 0)


def test_an_unclaimed_lease_expires_and_its_prefix_stays(start):
    client = start(lease_seconds=1).join()
    ticket = prefill(client)
    eventually(lambda: in_use(client) == 0)
    assert client.call(ClaimLease(1, ticket, "prompt_hash")) is None
    assert client.call(MatchPrefix(KEYS)) == 2


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_a_killed_cache_leaves_no_shared_memory(platform):
    program = (
        "import sys; from baton_workers.cache.memory.regions import CPU, Region;"
        f"sys.platform = {platform!r}; region = Region(CPU, 4096); print(region.name, flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        path = Path(process.stdout.readline().decode().strip())
        assert path.stat().st_size == 4096
        process.kill()
    eventually(lambda: not path.exists())


def test_a_wrong_secret_or_a_mismatched_worker_is_refused_with_the_reason(start):
    cache = start()
    cache.join()
    with pytest.raises(CacheError, match="secret"):
        cache.join(secret="guess")
    with pytest.raises(CacheError, match="model is two, not one"):
        cache.join(geometry=ANOTHER_MODEL)


@pytest.fixture(params=["mapped", "nixl", "socket"])
def transport(request):
    if request.param == "nixl":
        pytest.importorskip("nixl")
    return request.param


def test_only_the_missing_pages_are_pulled_and_nothing_listens_beyond_loopback(start, transport):
    # Leases here last less long than NIXL takes to start.
    source, target = (cache.join() for cache in [start(lease_seconds=1), start(transport=transport)])
    target.call(Admit(9, [], 1))  # so that the two caches' page numbers differ
    for seq_id, pages_pulled in enumerate([3, 4]):
        assert contains_the_prompt(target, target.call(ClaimLease(seq_id, prefill(source, seq_id), "prompt_hash")))
        assert target.call(GetInfo())["bytes_pulled"] == pages_pulled * sum(pool.page_bytes for pool in POOLS)
        target.tell(Release(seq_id))
        assert (in_use(source), in_use(target)) == (0, 1)
    for client in (source, target):  # NIXL has sockets of its own, on both sides
        sockets = psutil.Process(client.call(GetInfo())["pid"]).net_connections()
        listening = [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN]
        assert {ipaddress.ip_address(address).is_loopback for address in listening} == {True}, listening


def test_a_source_that_dies_during_a_pull_means_recompute(start, transport):
    doomed = start()
    source, target = (cache.join() for cache in [doomed, start(transport=transport)])
    target.call(Admit(9, [], 7))
    claim = target.ask(ClaimLease(0, prefill(source), "prompt_hash"))  # It waits for pages here, and pins the source's.
    eventually(lambda: source.call(GetInfo())["leases"] == 0)
    doomed.process.kill()
    doomed.process.wait()
    target.tell(Release(9))
    assert claim.result(TIMEOUT_SECONDS) is None
    assert target.call(GetInfo()).items() >= {"pulls_failed": 1, "pages_in_use": 0, "pages_cached": 0}.items()


def test_a_pull_that_is_abandoned_frees_both_sides(start):
    source, target = (cache.join() for cache in [start(), start()])
    target.call(Admit(9, [], 7))
    claim = target.ask(ClaimLease(0, prefill(source), "prompt_hash"))
    eventually(lambda: source.call(GetInfo())["leases"] == 0)
    target.tell(Release(0))
    assert claim.result(TIMEOUT_SECONDS) is None
    eventually(lambda: (in_use(source), in_use(target)) == (0, 7))


def test_pages_under_an_unfinished_read_are_not_handed_to_anyone_else(start):
    pytest.importorskip("nixl")
    frozen = start()
    source, target = (cache.join() for cache in [frozen, start(transport="nixl")])
    assert target.call(ClaimLease(8, prefill(source, 8), "prompt_hash"))  # so that the transport is open
    target.tell(Release(8))
    target.call(Admit(9, [], 8))
    claim = target.ask(ClaimLease(0, prefill(source), "prompt_hash"))
    eventually(lambda: source.call(GetInfo())["leases"] == 0)
    frozen.process.send_signal(signal.SIGSTOP)
    target.tell(Release(9))
    eventually(lambda: in_use(target) == 3)
    target.tell(Release(0))
    assert claim.result(TIMEOUT_SECONDS) is None
    assert in_use(target) == 3
    frozen.process.send_signal(signal.SIGCONT)
    eventually(lambda: (in_use(source), in_use(target)) == (0, 0))


def pages_pulled(client):
    return client.call(GetInfo())["bytes_pulled"] / sum(pool.page_bytes for pool in POOLS)


def test_pulls_of_one_prefix_at_the_same_time_copy_it_once(start):
    source, target = start().join(), start().join()
    tickets = [prefill(source, seq_id) for seq_id in (0, 1)]  # before any claim, since `prefill` counts the leases
    claims = [target.ask(ClaimLease(seq_id, ticket, "prompt_hash")) for seq_id, ticket in enumerate(tickets)]
    assert all(contains_the_prompt(target, claim.result(TIMEOUT_SECONDS)) for claim in claims)
    assert (pages_pulled(target), in_use(target)) == (4, 4)


def test_blocks_are_prefetched_as_they_are_published_and_the_claim_copies_only_the_rest(start, transport):
    cache = start()
    source, target = cache.join(), start(transport=transport).join()
    following = target.ask(Prefetch("request", cache.address))
    compute(source)
    for count, key in enumerate(KEYS, 1):
        source.tell(Advance(0, count, [key]))
        eventually(lambda count=count: pages_pulled(target) == count)
    assert (in_use(target), target.call(MatchPrefix(KEYS))) == (0, 2)
    target.tell(EndPrefetch("request"))
    following.result(TIMEOUT_SECONDS)
    ticket = source.lease(0, "request", "prompt_hash")
    assert source.call(GetInfo())["leases"] == 1
    assert contains_the_prompt(target, target.call(ClaimLease(0, ticket, "prompt_hash")))
    assert (pages_pulled(target), in_use(source)) == (3, 0)


def test_blocks_are_still_prefetched_once_their_allocation_has_become_a_lease(start):
    cache = start()
    source, target = cache.join(), start().join()
    compute(source)
    source.tell(Advance(0, len(KEYS), KEYS))
    ticket = source.lease(0, "request", "prompt_hash")
    assert source.call(GetInfo())["leases"] == 1
    target.ask(Prefetch("request", cache.address))
    eventually(lambda: pages_pulled(target) == len(KEYS))
    assert contains_the_prompt(target, target.call(ClaimLease(0, ticket, "prompt_hash")))
    assert (pages_pulled(target), in_use(source)) == (3, 0)


def test_a_claim_that_is_given_up_at_any_moment_of_its_pull_leaves_no_page(start):
    source, target = start().join(), start().join()
    for seq_id in range(200):
        claim = target.ask(ClaimLease(seq_id, prefill(source), "prompt_hash"))
        time.sleep(seq_id % 50 * 20e-6)
        target.tell(Release(seq_id))
        claim.result(TIMEOUT_SECONDS)
        source.tell(EndRequestLeases("request"))
    wait_until(lambda: in_use(target) == in_use(source) == 0, "the pages to come back", TIMEOUT_SECONDS)


def test_a_pull_waits_for_pages_beyond_its_deadline_and_the_source_stays_full(start):
    source, target = start().join(), start(transfer_seconds=0.05).join()
    target.call(Admit(9, [], 7))
    claim = target.ask(ClaimLease(0, prefill(source), "prompt_hash"))
    with pytest.raises(TimeoutError):
        claim.result(0.5)
    assert source.call(Admit(1, [], 6)) is None
    target.tell(Release(9))
    assert contains_the_prompt(target, claim.result(TIMEOUT_SECONDS))


def test_a_pull_that_waits_for_pages_lets_small_and_urgent_ones_overtake_and_does_not_starve(start):
    source, target = (
        start().join(geometry=Geometry({"model": "one"}, POOLS, (256, 256), [CPU_NAME])),
        start().join(geometry=LARGE),
    )

    def claim(seq_id, pages, priority_key):
        assert source.call(Admit(seq_id, [], pages, RequestTag(f"request {seq_id}", priority_key)))
        ticket = source.lease(seq_id, f"request {seq_id}", "prompt_hash")
        assert source.call(GetInfo())["leases"] == 1
        result = target.ask(ClaimLease(seq_id, ticket, "prompt_hash"))
        eventually(lambda: source.call(GetInfo())["leases"] == 0)
        return result

    assert target.call(Admit(9, [], 30))
    long, later_long, medium = (
        claim(0, 50, priority_key=10),
        claim(1, 50, priority_key=11),
        claim(2, 12, priority_key=12),
    )
    small, urgent = claim(3, 1, priority_key=13), claim(4, 20, priority_key=0)
    assert small.result(TIMEOUT_SECONDS)
    assert urgent.result(TIMEOUT_SECONDS)
    target.tell(Release(4))
    assert not any(waiting.done() for waiting in (long, later_long, medium))
    assert in_use(target) == 30 + 1, "the medium pull fits, but would delay the long one"
    target.tell(Release(9))
    for seq_id, waiting in enumerate([long, later_long, medium]):
        assert waiting.result(TIMEOUT_SECONDS)
        target.tell(Release(seq_id))


def test_two_full_caches_that_pull_from_each_other_do_not_wait_for_ever(start):
    caches = [start().join(), start().join()]
    for client in caches:
        client.call(Admit(0, [], 7))
    tickets = [client.lease(0, "request", "prompt_hash") for client in reversed(caches)]
    claims = [client.ask(ClaimLease(1, ticket, "prompt_hash")) for client, ticket in zip(caches, tickets, strict=True)]
    assert None in [claim.result(TIMEOUT_SECONDS) for claim in claims]


@pytest.mark.parametrize("transport", ["nixl", "socket"])
def test_a_read_from_a_frozen_cache_ends_at_its_deadline_and_writes_nothing_later(start, transport):
    if transport == "nixl":
        pytest.importorskip("nixl")
    frozen = start()
    source, target = (cache.join() for cache in [frozen, start(transport=transport, transfer_seconds=2)])
    assert target.call(ClaimLease(8, prefill(source, 8), "prompt_hash"))  # so that the transport is open
    target.tell(Release(8))
    target.call(Admit(9, [], 7))
    claim = target.ask(ClaimLease(0, prefill(source), "prompt_hash"))
    eventually(lambda: source.call(GetInfo())["leases"] == 0)
    frozen.process.send_signal(signal.SIGSTOP)
    target.tell(Release(9))
    assert claim.result(TIMEOUT_SECONDS) is None
    assert in_use(target) == 0
    ctypes.memset(target.region.address, 0, GEOMETRY.size)
    frozen.process.send_signal(signal.SIGCONT)
    with suppress(ConnectionError):  # over TCP, UCX ends a process that replies to a reader that has gone
        eventually(lambda: in_use(source) == 0)
    assert not any(target.region.buffer[:])


class LibraryError(Exception):
    """NIXL's errors, like this one, are no `OSError`."""


@pytest.mark.parametrize("fails_to", ["start", "read"])
def test_auto_skips_a_broken_transport_after_one_failure_and_logs_it_once(start, monkeypatch, caplog, fails_to):
    cache = start()
    source, ours = cache.join(), Region(CPU, GEOMETRY.size)
    page = compute(source).pages[0].pages[0]
    mapped, nixl = mock.Mock(side_effect=OSError("no peer access")), mock.Mock()
    (nixl if fails_to == "start" else nixl.return_value.read).side_effect = LibraryError("no backend")
    monkeypatch.setattr(peer, "MappedTransport", mapped)
    monkeypatch.setattr(peer, "NixlTransport", nixl)
    monkeypatch.setattr(peer, "NixlMetadata", Describe)  # so that the source need not load NIXL
    local = peer.LocalCache(CacheSettings(cluster_secret=SECRET), source.call(Describe()), [ours])
    for target in range(2):
        asyncio.run(peer.Peer(cache.address, local).read(GEOMETRY.copies(0, [target], GEOMETRY, [page])))
    assert set(ours.buffer[: 2 * POOLS[0].page_bytes]) == {1}
    (said,) = caplog.messages
    assert "by the socket transport (mapped: no peer access; nixl: no backend)" in said
    assert (mapped.call_count, nixl.call_count) == (1, 1)


def test_auto_falls_back_when_nixl_cannot_start_at_the_source(start, monkeypatch, caplog):
    pytest.importorskip("nixl")
    cache = start(env=BROKEN_NIXL)
    source, ours = cache.join(), Region(CPU, GEOMETRY.size)
    page = compute(source).pages[0].pages[0]
    monkeypatch.setattr(transports, "NixlAgent", mock.Mock())
    elsewhere = replace(source.call(Describe()), machine="another")
    local = peer.LocalCache(CacheSettings(cluster_secret=SECRET), elsewhere, [ours])
    asyncio.run(peer.Peer(cache.address, local).read(GEOMETRY.copies(0, [0], GEOMETRY, [page])))
    assert set(ours.buffer[: POOLS[0].page_bytes]) == {1}
    assert f"by the socket transport (nixl: NIXL cannot start in the cache at {cache.address}: " in caplog.text


def test_the_memory_of_a_cache_on_another_host_is_never_mapped(start):
    cache = start()
    elsewhere = replace(cache.join().call(Describe()), machine="another")
    local = peer.LocalCache(CacheSettings(cluster_secret=SECRET, transport="mapped"), elsewhere, [])
    with pytest.raises(OSError, match="mapped: that cache is on another host"):
        asyncio.run(peer.Peer(cache.address, local).read([]))


def test_a_named_transport_that_cannot_start_refuses_every_rank_with_the_reason(start):
    cache = start(transport="nixl", env=BROKEN_NIXL)
    for _ in range(2):
        with pytest.raises(CacheError, match=r"--transport nixl cannot be used\. NIXL cannot start"):
            cache.join()


@pytest.mark.parametrize(
    ("host", "devices"),
    [
        ("localhost", "lo"),
        ("127.0.0.2", "lo"),
        ("10.0.0.1", "eth1,mlx5_0:1,mlx5_1:1"),
        ("fd00::1", "ib0,mlx5_0:1,mlx5_1:1"),
        ("0.0.0.0", None),
    ],
)
def test_ucx_gets_the_interface_of_the_host_and_keeps_the_rdma_ports(host, devices, monkeypatch, tmp_path):
    for adapter in ("mlx5_0", "mlx5_1"):
        (tmp_path / adapter / "ports" / "1").mkdir(parents=True)
    interfaces = {"lo": "127.0.0.1", "eth0": "203.0.113.1", "eth1": "10.0.0.1", "ib0": "fd00::1"}
    addresses = {name: [mock.Mock(address=address)] for name, address in interfaces.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: addresses)
    monkeypatch.setattr(transports, "RDMA_DEVICES", tmp_path)
    assert transports.ucx_variables(host).get("UCX_NET_DEVICES") == devices


def test_a_prefix_that_has_left_the_device_comes_back_from_the_host(start):
    client = start(host_cache_gb=1e-4).join()
    compute(client)
    client.tell(Advance(0, 3, KEYS))
    eventually(lambda: client.call(GetInfo())["host_pages_cached"] == 2)
    client.tell(Release(0))
    assert client.call(Admit(1, [], 8))
    ctypes.memset(client.region.address, 0, GEOMETRY.size)
    client.tell(Release(1))
    assert (client.call(MatchPrefix(KEYS)), client.call(MatchPrefix(["another salt's"]))) == (2, 0)
    admission = client.call(Admit(2, KEYS, 2))
    assert (admission.cached_tokens, admission.is_loading) == (2, True)
    eventually(lambda: client.call(PollLoads([2])) == [LoadStatus.DONE])
    found = [
        [set(ctypes.string_at(*addresses)) for addresses in pages] for pages in page_addresses(client, admission.pages)
    ]
    assert found == [[{1}, {2}], [{11}, {12}]]
    assert client.call(GetInfo())["host_bytes_loaded"] == 2 * sum(pool.page_bytes for pool in POOLS)


def test_a_host_tier_beyond_the_hosts_memory_is_refused(start):
    with pytest.raises(CacheError, match="--host-cache-gb 1e\\+06 is more than"):
        start(host_cache_gb=1e6).join()


def test_weights_are_loaded_by_one_worker_or_if_that_one_dies_by_the_next(start):
    cache, wanted, contents = start(), AwaitWeights("rank 0", CPU_NAME, 100), {"w": SharedTensor(0, 8, "int8", (8,))}
    dying, loading, mapping = (cache.join(name) for name in ("dying", "loading", "mapping"))
    assert dying.call(wanted).tensors is None
    second = loading.ask(wanted)
    loading.call(GetInfo())
    assert not second.done()
    dying.close()
    assert second.result(TIMEOUT_SECONDS).tensors is None
    third = mapping.ask(wanted)
    loading.tell(WeightsLoaded("rank 0", contents))
    assert (third.result(TIMEOUT_SECONDS).tensors, third.result().region_name) == (
        contents,
        second.result().region_name,
    )


def test_a_cache_of_another_model_is_not_read(start):
    source, target = start().join(), start().join(geometry=ANOTHER_MODEL)
    assert target.call(ClaimLease(0, prefill(source), "prompt_hash")) is None
    assert target.call(GetInfo())["bytes_pulled"] == 0


@pytest.mark.parametrize("pages", [1, 1000, 66_001])
def test_the_memory_is_whole_large_pages_of_a_gpu_and_no_pool_reaches_into_the_next(pages):
    pools = Pool("latents", tuple(range(20)), 656, 64), Pool("keys", tuple(range(20)), 132, 64)
    geometry = Geometry({}, pools, (pages, pages), ["GPU-0"])
    assert geometry.size % 2**21 == 0
    assert (pages + 1) * 20 * 656 * 64 <= geometry.offset(1) <= geometry.size - (pages + 1) * 20 * 132 * 64


def test_a_worker_hears_that_another_workers_older_sequence_needs_its_pages(start):
    cache = start()
    older, younger = cache.join("older"), cache.join("younger")
    total = older.call(GetInfo())["pages_total"]
    preemptions = younger.ask(AwaitPreemptions())
    older.call(Admit(0, [], 1, RequestTag("stream", 1)))
    younger.call(Admit(7, [], total - 2, RequestTag("prompt", 2)))
    assert older.call(Grow([(0, 3, 3)])) == [None]
    assert preemptions.result(TIMEOUT_SECONDS) == [7]
    younger.call(Release(7))
    assert older.call(Grow([(0, 3, 3)])) != [None]
