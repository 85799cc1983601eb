"""Fetching a lease's pages from another cache.

The receiver pulls, into pages that it keeps until its own copy has ended, so no late writer can reach a page that
has changed hands.
"""

import asyncio
import itertools
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from baton_protocol.cluster import differences
from baton_runtime.settings.commands import CacheSettings
from baton_workers.cache.client import CacheClient, CacheError
from baton_workers.cache.ledger import Ledger
from baton_workers.cache.memory import CacheHandle, Copy, Region
from baton_workers.cache.messages import Adopt, Describe, Hold, NixlMetadata, Release, Request
from baton_workers.cache.pools import Pages
from baton_workers.cache.ticket import Ticket
from baton_workers.cache.transfer.transport import MappedTransport, NixlAgent, NixlTransport, Transport

ANSWER_SECONDS = 10.0
PULL_SECONDS = 60.0  # for room here and for the copy; after that, recomputing is the better bet
RETRY_SECONDS = 0.01
PULLER = "pull"  # the owner of pages while they are being filled

R = TypeVar("R")


class Peer:
    """A connection to another cache. The pages that we read there are held for as long as it is open."""

    def __init__(self, address: str, puller: "Puller") -> None:
        self.lost = False
        self._thread = ThreadPoolExecutor(1, "peer")  # connects, opens, reads and closes, strictly in turn
        self._connected = self._thread.submit(self._connect, address, puller)
        self._transport = self._thread.submit(self._open, puller)

    def _connect(self, address: str, puller: "Puller") -> None:
        ours = puller.handle
        self.client = CacheClient(address, puller.settings.cluster_secret, f"{ours.cache_id}-{uuid.uuid4()}")
        self.client.closed.add_done_callback(lambda _: self._close())
        self.handle = self.client.ask(Describe()).result(ANSWER_SECONDS)
        if difference := differences(ours.geometry.fingerprint, self.handle.geometry.fingerprint):
            raise CacheError(f"its {difference}")

    def _open(self, puller: "Puller") -> Transport:
        try:
            self._connected.result()
            same_host = self.handle.machine == puller.handle.machine
            if puller.settings.transport == "mapped" or (puller.settings.transport == "auto" and same_host):
                return MappedTransport(puller.regions, self.handle)
            metadata = self.client.ask(NixlMetadata())
            return NixlTransport(puller.nixl(), self.handle, metadata.result(PULL_SECONDS))
        except Exception:
            self.lost = True
            if hasattr(self, "client"):
                self.client.close()
            raise

    def _read(self, copies: list[Copy]) -> None:
        transport = self._transport.result()
        if self.lost:
            raise ConnectionError("the cache closed the connection")
        if copies:
            try:
                transport.read(copies)
            except Exception:
                self.client.close()
                raise

    def _close(self) -> None:
        self.lost = True
        self._thread.submit(lambda: self._transport.result().close())

    async def connected(self) -> None:
        """Does not wait for the transport, which may take longer to open than a lease lasts."""
        await asyncio.shield(asyncio.wrap_future(self._connected))

    async def ask(self, request: Request[R]) -> R:
        try:
            return await asyncio.wait_for(asyncio.wrap_future(self.client.ask(request)), ANSWER_SECONDS)
        except TimeoutError:
            self.client.close()  # the next pull connects afresh
            raise

    async def read(self, copies: list[Copy], on_end: Callable[[], None]) -> None:
        """`on_end` runs once the copy can write no more, which may be long after a cancelled caller has left."""
        copy = asyncio.wrap_future(self._thread.submit(self._read, copies))
        try:
            await asyncio.shield(copy)
        finally:
            copy.add_done_callback(lambda _: on_end())


class Puller:
    def __init__(self, settings: CacheSettings, handle: CacheHandle, regions: list[Region], ledger: Ledger) -> None:
        self.settings, self.handle, self.regions, self._ledger = settings, handle, regions, ledger
        self.bytes_pulled = 0
        self._peers: dict[str, Peer] = {}
        self._holds = itertools.count()
        self._line = asyncio.Lock()
        self._nixl: NixlAgent | None = None
        self._nixl_lock = threading.Lock()

    def nixl(self) -> NixlAgent:
        """The first call takes seconds, so it must not be made on the event loop."""
        with self._nixl_lock:
            self._nixl = self._nixl or NixlAgent(self.handle.cache_id, self.regions)
            return self._nixl

    async def pull(self, ticket: Ticket, digest: str, owner: str, owners_hold: int) -> Pages | None:
        """Give `owner` a hold on a copy of the ticket's pages. None if the lease is stale."""
        if ticket.address not in self._peers or self._peers[ticket.address].lost:
            self._peers[ticket.address] = Peer(ticket.address, self)
        peer, hold, ledger = self._peers[ticket.address], next(self._holds), self._ledger
        await peer.connected()
        try:
            async with asyncio.timeout(PULL_SECONDS):
                original = await peer.ask(Adopt(hold, ticket.lease, digest))
                if original is None:
                    return None
                found = await self._room(hold, original)
                pages = ledger.holds[PULLER, hold].pages
                copies = self._copies(pages, found, peer, original)
                # A second reference, so that the pages outlast the copy whatever becomes of the request.
                pinned = ledger.store.pin(pages)
                await peer.read(copies, on_end=lambda: ledger.store.release(pinned))
                await peer.ask(Release(hold))  # the answer proves that the pages were ours throughout the copy
            self.bytes_pulled += sum(copy.size for copy in copies) * len(self.regions)
            ledger.publish(PULLER, hold, original.keys)
            ledger.transfer((PULLER, hold), (owner, owners_hold))
            return pages
        finally:
            peer.client.tell(Release(hold))
            ledger.release(PULLER, hold)

    async def _room(self, hold: int, original: Hold) -> list[int]:
        async with self._line:
            while (found := self._ledger.admit_copy(PULLER, hold, original)) is None:
                await asyncio.sleep(RETRY_SECONDS)
        return found

    def _copies(self, pages: Pages, found: list[int], peer: Peer, original: Hold) -> list[Copy]:
        """For the pages of each pool that follow those `found` here."""
        copies = []
        for pool, (ours, theirs, skipped) in enumerate(zip(pages, original.pages, found, strict=True)):
            copies += self.handle.geometry.copies(
                pool, ours.pages[skipped:], peer.handle.geometry, theirs.pages[skipped:]
            )
        return copies
