"""The cache's request handlers, which tie together paging, device memory, shared weights and transfers."""

import asyncio
import contextvars
import logging
import os
import secrets
from collections.abc import Callable, Coroutine, Hashable, Sequence
from functools import partial
from typing import Any

import psutil

from baton_kernels.arithmetic import ceil_div
from baton_protocol.cluster import CacheInfo, describe_mismatch
from baton_runtime import logs, processes
from baton_runtime.settings.commands import CacheSettings
from baton_workers.cache import messages
from baton_workers.cache.client import CacheError
from baton_workers.cache.memory.regions import CacheHandle, Geometry, Region, device_number, machine, pci_bus_id
from baton_workers.cache.memory.weights import SharedWeightStore
from baton_workers.cache.messages import Allocation, BorrowBlocks, ClaimedLease, ClaimLease
from baton_workers.cache.paging.allocator import Allocator
from baton_workers.cache.paging.manager import PageManager
from baton_workers.cache.paging.store import PageStore
from baton_workers.cache.ticket import Ticket
from baton_workers.cache.transfer.host import HostCopies
from baton_workers.cache.transfer.peer import LocalCache
from baton_workers.cache.transfer.pull import Puller
from baton_workers.cache.transfer.transport import read_pieces

GIB = 2**30
LATE_LEASE_SECONDS = 0.02  # how long a claim waits for a lease that does not exist

log = logging.getLogger(__name__)


class TransportError(CacheError):
    """The transport that `--transport` names cannot start in this process."""


class CacheService:
    """Built when the first worker joins, from that worker's geometry, so the cache never loads a model itself."""

    def __init__(self, settings: CacheSettings, address: str, geometry: Geometry) -> None:
        self._host = _host_geometry(geometry, settings.host_cache_gb)
        regions = _allocate(geometry)
        self._secret = settings.cluster_secret
        self.handle = CacheHandle(
            cache_id=secrets.token_hex(8),
            address=address,
            machine=machine(),
            geometry=geometry,
            region_names=[region.name for region in regions],
            nixl_regions=[(region.address, region.device) for region in regions],
            pci_bus_ids=[pci_bus_id(region.device) for region in regions],
        )
        self.manager = PageManager(PageStore(geometry.pools, geometry.pages, self._host.pages), settings.lease_seconds)
        self.host_copies = HostCopies(self.manager.host, geometry, regions, self._host) if self._host.blocks else None
        self._local = LocalCache(settings, self.handle, regions)
        if settings.transport == "nixl":
            try:
                self._local.nixl_metadata()
            except CacheError as error:
                raise TransportError(f"--transport nixl cannot be used. {error}") from None
        self._puller, self._weights = Puller(self._local, self.manager), SharedWeightStore()
        self._tasks: dict[tuple[str, Hashable], asyncio.Task[Any]] = {}  # by owner, and sequence id or task name
        self._block_waiters: dict[asyncio.Event, str] = {}  # pending `BorrowBlocks` calls, each with its request id
        self._leases_refused = self._pulls_failed = 0
        log.info("allocated %d KV cache pages, %.2f GiB", geometry.blocks, geometry.size / GIB)
        if self.host_copies:
            log.info("allocated %d KV cache pages in host memory", self._host.blocks)

    def handle_request(self, owner: str, request: messages.CacheRequest) -> object:
        """Return the request's result, or a task that will produce it."""
        match request:
            case messages.Join(wanted):
                return self._join(wanted)
            case messages.AwaitWeights(name):
                return self._start(owner, ("weights", name), self._weights.wait(owner, request))
            case messages.WeightsLoaded():
                self._weights.loaded(owner, request)
                return None
            case messages.Describe():
                return self.handle
            case messages.ClaimLease():
                return self._claim(owner, request)
            case messages.Prefetch(request_id, address):
                return self._start(owner, ("prefetch", request_id), self._prefetch(address, request_id))
            case messages.EndPrefetch(request_id):
                self._cancel(owner, ("prefetch", request_id))
                return None
            case messages.BorrowLease(seq_id, lease, prompt_hash):
                lend = partial(self.manager.lend_lease, owner, seq_id, lease, prompt_hash)
                return self._once_leased(owner, seq_id, lease, lend)
            case messages.BorrowBlocks(seq_id):
                return self._start(owner, seq_id, self._await_blocks(owner, request))
            case messages.AwaitPreemptions():
                return self._start(owner, "preemptions", self._await_preemptions(owner))
            case messages.GetInfo():
                return self._info().model_dump()
            case messages.NixlMetadata():
                return asyncio.create_task(asyncio.to_thread(self._local.nixl_metadata))
            case messages.ReadBytes(pieces):
                return asyncio.create_task(asyncio.to_thread(read_pieces, self._local.regions[0], pieces))
            case messages.Release(seq_id):
                self._cancel(owner, seq_id)
            case messages.Admit(request=tag):
                self._wake_block_waiters(tag.request_id)
            case messages.Advance(seq_id, _, keys) if keys:
                self._wake_block_waiters(self.manager.allocations[owner, seq_id].request.request_id)
        return handle_paging_request(self.manager, owner, request)

    def drop_owner(self, owner: str) -> None:
        for (task_owner, _), task in self._tasks.items():
            if task_owner == owner:
                task.cancel()
        self._weights.drop_owner(owner)
        self.manager.drop_owner(owner)

    def _start(self, owner: str, name: Hashable, work: Coroutine[Any, Any, Any], log_id: str = "") -> asyncio.Task[Any]:
        """Start a task that is cancelled when its owner disconnects, or starts another task with the same name."""

        def forget(task: asyncio.Task[Any]) -> None:
            if self._tasks.get((owner, name)) is task:
                del self._tasks[owner, name]

        self._cancel(owner, name)
        context = contextvars.Context()
        context.run(logs.request_id.set, log_id)
        task = self._tasks[owner, name] = asyncio.create_task(work, context=context)
        task.add_done_callback(forget)
        return task

    def _cancel(self, owner: str, name: Hashable) -> None:
        if task := self._tasks.get((owner, name)):
            task.cancel()

    async def _await_preemptions(self, owner: str) -> list[int]:
        preemptions, changed = self.manager.preemptions, asyncio.Event()
        preemptions.listeners[owner] = changed.set
        try:
            while not (seq_ids := preemptions.take_unsent(owner)):
                changed.clear()
                await changed.wait()
            return seq_ids
        finally:
            del preemptions.listeners[owner]

    async def _await_blocks(self, owner: str, wanted: BorrowBlocks) -> Allocation:
        changed, request_id = asyncio.Event(), wanted.request_id
        self._block_waiters[changed] = request_id
        try:
            while not (allocation := self.manager.lend_blocks(owner, wanted.seq_id, request_id, wanted.first_block)):
                changed.clear()
                await changed.wait()
            return allocation
        finally:
            del self._block_waiters[changed]

    def _wake_block_waiters(self, request_id: str) -> None:
        for changed, awaited_id in self._block_waiters.items():
            if awaited_id == request_id:
                changed.set()

    def _join(self, wanted: Geometry) -> CacheHandle:
        def traits(geometry: Geometry) -> dict[str, str]:
            return geometry.fingerprint | {"set of devices": ", ".join(geometry.devices)}

        current = self.handle.geometry
        old, new = current.fingerprint.get("model"), wanted.fingerprint.get("model")
        if wanted.source and wanted.source == current.source and new != old:
            # The old checkpoint is gone, so no worker could ever join again. Exiting also stops the running workers.
            processes.die(f"the checkpoint changed from version {old} to {new}, so this cache and its workers restart")
        if difference := describe_mismatch(traits(current), traits(wanted)):
            raise CacheError(f"this worker's {difference}")
        return self.handle

    def _claim(self, owner: str, claim: ClaimLease) -> object:
        ticket = Ticket.verify(claim.ticket, self._secret)
        if ticket is None:
            self._leases_refused += 1
            return None
        if ticket.address != self.handle.address:
            return self._start(owner, claim.seq_id, self._pull(owner, claim, ticket), claim.log_id)
        return self._once_leased(owner, claim.seq_id, ticket.lease, partial(self._claim_here, owner, claim, ticket))

    def _claim_here(self, owner: str, claim: ClaimLease, ticket: Ticket) -> ClaimedLease | None:
        if allocation := self.manager.claim_lease(owner, claim.seq_id, ticket.lease, claim.prompt_hash):
            return ClaimedLease(allocation.pages, ticket.issued, allocation.request.priority_key)
        self._leases_refused += 1
        return None

    def _once_leased(self, owner: str, seq_id: int, lease: str, claim: Callable[[], object]) -> object:
        """Call `claim` now if the lease exists, and otherwise after the other connections have been read.

        A prefill worker gives out a ticket without waiting for a reply to `MakeLease`. A busy cache may then find that
        message and the claim both waiting, and read the claim first.
        """

        async def claim_later() -> object:
            await asyncio.sleep(LATE_LEASE_SECONDS)
            return claim()

        return claim() if lease in self.manager.leases else self._start(owner, seq_id, claim_later())

    async def _pull(self, owner: str, claim: ClaimLease, ticket: Ticket) -> ClaimedLease | None:
        try:
            if pages := await self._puller.pull(ticket, claim.prompt_hash, owner, claim.seq_id):
                priority_key = self.manager.allocations[owner, claim.seq_id].request.priority_key
                return ClaimedLease(pages, ticket.issued, priority_key)
            self._leases_refused += 1
        except Exception as error:
            self._pulls_failed += 1
            log.warning("the KV transfer from %s failed, so the prompt is recomputed: %r", ticket.address, error)
        return None

    async def _prefetch(self, address: str, request_id: str) -> None:
        try:
            await self._puller.prefetch(address, request_id)
        except (OSError, CacheError) as error:
            log.info("prefetching from the cache at %s failed: %r", address, error)

    def _info(self) -> CacheInfo:
        blocks, store, copies = self.handle.geometry.blocks, self.manager.store, self.host_copies
        in_use, cached = _in_blocks(store.allocators, blocks)
        return CacheInfo(
            id=self.handle.cache_id,
            address=self.handle.address,
            pid=os.getpid(),
            pages_total=blocks,
            pages_in_use=in_use,
            pages_cached=cached,
            leases=len(self.manager.leases),
            leases_expired=self.manager.leases_expired,
            leases_refused=self._leases_refused,
            pulls_failed=self._pulls_failed,
            bytes_pulled=self._puller.bytes_pulled,
            host_pages_total=self._host.blocks,
            host_pages_cached=_in_blocks(store.host, self._host.blocks)[1],
            host_bytes_saved=copies.bytes_saved if copies else 0,
            host_bytes_loaded=copies.bytes_loaded if copies else 0,
            host_load_seconds=copies.load_seconds if copies else 0,
            weight_bytes=self._weights.bytes_loaded,
        )


def handle_paging_request(manager: PageManager, owner: str, request: messages.CacheRequest) -> object:
    """Handle the requests that need only the page manager, and no memory, socket or other cache."""
    match request:
        case messages.Admit(seq_id, keys, tokens, tag, join_queue, shared_prefixes):
            return manager.admit(owner, seq_id, keys, tokens, tag, join_queue, shared_prefixes)
        case messages.PollLoads(seq_ids):
            return [manager.loads.status((owner, seq_id)) for seq_id in seq_ids]
        case messages.Grow(lengths):
            return manager.grow(owner, lengths)
        case messages.MatchPrefix(keys):
            return manager.store.match_prefix(keys)
        case messages.ResetPrefixCache():
            for allocator in (*manager.store.allocators, *manager.store.host):
                allocator.clear()
        case messages.Advance(seq_id, tokens, keys):
            manager.publish(owner, seq_id, keys)
            manager.trim(owner, seq_id, tokens)
        case messages.Release(seq_id):
            manager.release(owner, seq_id)
        case messages.MakeLease(seq_id, name, request_id, prompt_hash):
            manager.lease(owner, seq_id, name, request_id, prompt_hash)
        case messages.CancelLease(seq_id):
            manager.cancel_lease(owner, seq_id)
        case messages.EndRequestLeases(request_id):
            manager.end_leases(request_id)
        case messages.RenewLeases(request_ids):
            manager.renew_leases(request_ids)
        case _:
            raise TypeError(f"{type(request).__name__} is not a paging request")
    return None


def _in_blocks(pools: Sequence[Allocator], blocks: int) -> tuple[int, int]:
    """The pages in use and the pages cached, scaled to a total of `blocks`. Each is taken from the fullest pool."""
    in_use = max(ceil_div(pool.in_use * blocks, pool.total or 1) for pool in pools)
    return in_use, max(ceil_div(pool.cached * blocks, pool.total or 1) for pool in pools)


def _allocate(geometry: Geometry) -> list[Region]:
    numbers = list(map(device_number, geometry.devices))
    try:
        return [Region(number, geometry.size) for number in numbers]
    except OSError as error:
        size = f"{geometry.size / GIB:.1f} GiB"
        raise CacheError(f"cannot allocate {size} of KV cache; lower --num-pages ({error})") from None


def _host_geometry(device: Geometry, gib: float) -> Geometry:
    if gib * GIB > (free := psutil.virtual_memory().available):
        raise CacheError(f"--host-cache-gb {gib:g} is more than the {free / GIB:.1f} GiB that the host has free")
    host = device.scaled_to(int(gib * GIB))
    if gib and host.blocks <= device.blocks:
        log.warning("--host-cache-gb %g is no larger than the KV cache on the device, so it helps little", gib)
    return host
