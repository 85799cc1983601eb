"""What a cache does for its connections."""

import asyncio
import contextvars
import importlib.util
import logging
import os
import secrets

from baton_kernels.arithmetic import ceil_div
from baton_protocol.cluster import CacheInfo, differences
from baton_runtime import logs
from baton_runtime.settings.commands import CacheSettings
from baton_workers.cache import bookkeeping, messages
from baton_workers.cache.client import CacheError
from baton_workers.cache.ledger import Ledger
from baton_workers.cache.memory import CacheHandle, Geometry, Region, machine
from baton_workers.cache.messages import Adoption, Claim
from baton_workers.cache.store import PageStore
from baton_workers.cache.ticket import Ticket
from baton_workers.cache.transfer.pull import Puller

log = logging.getLogger(__name__)


class Cache:
    """Made when the first worker joins, which is how a cache needs no model of its own."""

    def __init__(self, settings: CacheSettings, address: str, geometry: Geometry) -> None:
        if settings.transport == "nixl" and not importlib.util.find_spec("nixl"):
            raise CacheError("--transport nixl needs Baton's `nixl` extra")
        gib = geometry.size / 2**30
        try:
            regions = [Region(device, geometry.size) for device in geometry.devices]
        except OSError as error:
            raise CacheError(f"no room for {gib:.1f} GiB of pages; lower --num-pages ({error})") from None
        self._secret = settings.cluster_secret
        self.handle = CacheHandle(
            cache_id=secrets.token_hex(8),
            address=address,
            machine=machine(),
            geometry=geometry,
            region_names=[region.name for region in regions],
            region_addresses=[region.address for region in regions],
        )
        self.ledger = Ledger(PageStore(geometry.pools, geometry.pages), settings.lease_seconds)
        self._puller = Puller(settings, self.handle, regions, self.ledger)
        self._pulls: dict[tuple[str, int], asyncio.Task[Adoption | None]] = {}
        self._listening: dict[str, asyncio.Task[list[int]]] = {}  # each owner's latest `AwaitRecalls`
        self._refused = self._failed = 0
        log.info("holding %d pages, %.2f GiB", geometry.blocks, gib)

    def answer(self, owner: str, request: messages.Request) -> object:
        """The request's answer, or a task that will have it."""
        match request:
            case messages.Join(wanted):
                return self._join(wanted)
            case messages.Describe():
                return self.handle
            case messages.Claim():
                return self._claim(owner, request)
            case messages.AwaitRecalls():
                self._listening[owner] = asyncio.create_task(self._await_recalls(owner))
                return self._listening[owner]
            case messages.Report():
                return self._info().model_dump()
            case messages.NixlMetadata():
                return asyncio.create_task(asyncio.to_thread(lambda: self._puller.nixl().agent.get_agent_metadata()))
            case messages.Release(hold) if (owner, hold) in self._pulls:
                self._pulls[owner, hold].cancel()
        return bookkeeping.answer(self.ledger, owner, request)

    def drop(self, owner: str) -> None:
        for (puller, _), task in self._pulls.items():
            if puller == owner:
                task.cancel()
        if listening := self._listening.pop(owner, None):
            listening.cancel()
        self.ledger.drop(owner)

    async def _await_recalls(self, owner: str) -> list[int]:
        recalls, news = self.ledger.recalls, asyncio.Event()
        recalls.listeners[owner] = news.set
        try:
            while not (holds := recalls.tell(owner)):
                news.clear()
                await news.wait()
            return holds
        finally:
            del recalls.listeners[owner]

    def _join(self, wanted: Geometry) -> CacheHandle:
        def traits(geometry: Geometry) -> dict[str, str]:
            return geometry.fingerprint | {"set of devices": str(geometry.devices)}

        if difference := differences(traits(self.handle.geometry), traits(wanted)):
            raise CacheError(f"this worker's {difference}")
        return self.handle

    def _claim(self, owner: str, claim: Claim) -> Adoption | asyncio.Task[Adoption | None] | None:
        ticket = Ticket.open(claim.ticket, self._secret)
        if ticket and ticket.address != self.handle.address:
            context = contextvars.Context()
            context.run(logs.request_id.set, claim.log_id)
            task = asyncio.create_task(self._pull(owner, claim, ticket), context=context)
            self._pulls[owner, claim.hold] = task
            task.add_done_callback(lambda _: self._pulls.pop((owner, claim.hold)))
            return task
        if ticket and (held := self.ledger.adopt(owner, claim.hold, ticket.lease, claim.digest)):
            return Adoption(held.pages, ticket.issued, held.standing.turn)
        self._refused += 1
        return None

    async def _pull(self, owner: str, claim: Claim, ticket: Ticket) -> Adoption | None:
        try:
            if pages := await self._puller.pull(ticket, claim.digest, owner, claim.hold):
                return Adoption(pages, ticket.issued, self.ledger.holds[owner, claim.hold].standing.turn)
            self._refused += 1
        except Exception as error:
            self._failed += 1
            log.warning("no pages came from the cache at %s, so the prompt is recomputed: %r", ticket.address, error)
        return None

    def _info(self) -> CacheInfo:
        """Pages are counted in blocks, by the pool that is fullest."""
        blocks, allocators = self.handle.geometry.blocks, self.ledger.store.allocators
        return CacheInfo(
            id=self.handle.cache_id,
            address=self.handle.address,
            pid=os.getpid(),
            pages_total=blocks,
            pages_in_use=max(ceil_div(pool.in_use * blocks, pool.total) for pool in allocators),
            pages_cached=max(ceil_div(pool.cached * blocks, pool.total) for pool in allocators),
            leases=len(self.ledger.leases),
            leases_expired=self.ledger.expired,
            leases_refused=self._refused,
            pulls_failed=self._failed,
            bytes_pulled=self._puller.bytes_pulled,
        )
