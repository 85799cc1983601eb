"""What a cache does for its connections."""

import asyncio
import base64
import contextvars
import importlib.util
import logging
import os
import secrets
from collections.abc import Callable
from typing import Any

from baton_protocol.cluster import CacheInfo, differences
from baton_runtime import logs
from baton_runtime.settings import CacheSettings
from baton_workers.cache.client import CacheError
from baton_workers.cache.ledger import Ledger
from baton_workers.cache.memory import Offer, Region, Shape, machine
from baton_workers.cache.pull import Puller
from baton_workers.cache.ticket import Ticket

log = logging.getLogger(__name__)


class Cache:
    """Made when the first worker joins, which is how a cache needs no model of its own."""

    def __init__(self, settings: CacheSettings, address: str, shape: Shape) -> None:
        if settings.transport == "nixl" and not importlib.util.find_spec("nixl"):
            raise CacheError("--transport nixl needs Baton's `nixl` extra")
        try:
            regions = [Region(device, shape.size) for device in shape.devices]
        except OSError as error:
            raise CacheError(
                f"no room for {shape.size / 2**30:.1f} GiB of pages; lower --num-pages ({error})"
            ) from None
        self.secret = settings.cluster_secret
        self.offer = Offer(
            cache_id=secrets.token_hex(8),
            address=address,
            machine=machine(),
            shape=shape,
            handles=[region.handle for region in regions],
            addresses=[region.address for region in regions],
        )
        self.ledger = ledger = Ledger(shape.pages, settings.lease_seconds)
        self._puller = Puller(settings, self.offer, regions, ledger)
        self._pulls: dict[tuple[str, int], asyncio.Task[Any]] = {}
        self._refused = self._failed = 0
        # Each takes the connection's owner first. One that returns a task is answered when the task ends.
        self.operations: dict[str, Callable[..., Any]] = {
            "join": self._join,
            "admit": ledger.admit,
            "grow": ledger.grow,
            "publish": ledger.publish,
            "release": self._release,
            "lease": ledger.lease,
            "claim": self._claim,
            "forfeit": self._forfeit,
            "renew": lambda _, request_ids: ledger.renew(set(request_ids)),
            "revoke": lambda _, request_id: ledger.revoke(request_id),
            "match": lambda _, keys: len(ledger.allocator.match(keys)),
            "info": lambda _: self._info().model_dump(),
            # For other caches.
            "offer": lambda _: self.offer.model_dump(),
            "adopt": ledger.adopt,
            "nixl_metadata": lambda _: asyncio.create_task(asyncio.to_thread(self._nixl_metadata)),
        }
        log.info("holding %d pages, %.2f GiB", shape.pages, shape.size / 2**30)

    def drop(self, owner: str) -> None:
        for (puller, _), task in self._pulls.items():
            if puller == owner:
                task.cancel()
        self.ledger.drop(owner)

    def _join(self, _: str, wanted: dict[str, Any]) -> dict[str, Any]:
        def traits(shape: Shape) -> dict[str, str]:
            return shape.fingerprint | {"set of devices": str(shape.devices)}

        if difference := differences(traits(self.offer.shape), traits(Shape(**wanted))):
            raise CacheError(f"this worker's {difference}")
        return self.offer.model_dump()

    def _release(self, owner: str, hold: int) -> None:
        if pull := self._pulls.get((owner, hold)):
            pull.cancel()
        self.ledger.release(owner, hold)

    def _forfeit(self, _: str, sealed: str) -> None:
        if ticket := Ticket.open(sealed, self.secret):
            self.ledger.forfeit(ticket.lease)

    def _nixl_metadata(self) -> str:
        return base64.b64encode(self._puller.nixl().agent.get_agent_metadata()).decode()

    def _claim(self, owner: str, hold: int, sealed: str, digest: str, request_id: str = "") -> Any:
        """The leased pages and when the lease was made, or None: the worker must then compute the prompt itself."""
        ticket = Ticket.open(sealed, self.secret)
        if ticket and ticket.address != self.offer.address:
            context = contextvars.Context()
            context.run(logs.request_id.set, request_id)
            pull = self._pull(owner, hold, ticket, digest)
            task = self._pulls[owner, hold] = asyncio.create_task(pull, context=context)
            task.add_done_callback(lambda _: self._pulls.pop((owner, hold)))
            return task
        if ticket and (held := self.ledger.adopt(owner, hold, ticket.lease, digest)):
            return held.pages, ticket.issued
        self._refused += 1
        return None

    async def _pull(self, owner: str, hold: int, ticket: Ticket, digest: str) -> tuple[list[int], float] | None:
        try:
            if pages := await self._puller.pull(ticket, digest, owner, hold):
                return pages, ticket.issued
            self._refused += 1
        except Exception as error:
            self._failed += 1
            log.warning("no pages came from the cache at %s, so the prompt is recomputed: %r", ticket.address, error)
        return None

    def _info(self) -> CacheInfo:
        allocator = self.ledger.allocator
        return CacheInfo(
            id=self.offer.cache_id,
            address=self.offer.address,
            pid=os.getpid(),
            pages_total=allocator.total,
            pages_in_use=allocator.total - allocator.available,
            pages_cached=allocator.cached,
            leases=len(self.ledger.leases),
            leases_expired=self.ledger.expired,
            leases_refused=self._refused,
            pulls_failed=self._failed,
            bytes_pulled=self._puller.bytes_pulled,
        )
