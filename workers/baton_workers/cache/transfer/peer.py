"""A connection to another cache, and the choice of how its pages are read."""

import asyncio
import logging
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from baton_protocol.cluster import differences
from baton_runtime.settings.commands import CacheSettings
from baton_workers.cache.client import CacheClient, CacheError
from baton_workers.cache.memory import CacheHandle, Copy, Region
from baton_workers.cache.messages import Describe, NixlMetadata, Request
from baton_workers.cache.transfer.transport import (
    MappedTransport,
    NixlAgent,
    NixlTransport,
    SocketTransport,
    Transport,
)

ANSWER_SECONDS = 10.0

log = logging.getLogger(__name__)
R = TypeVar("R")


class Local:
    """This cache, as its connections to others need it."""

    def __init__(self, settings: CacheSettings, handle: CacheHandle, regions: list[Region]) -> None:
        self.settings, self.handle, self.regions = settings, handle, regions
        self.warned_of: set[str] = set()  # addresses
        self._nixl: NixlAgent | None = None
        self._nixl_lock = threading.Lock()

    def nixl_metadata(self) -> bytes:
        """By which others read this cache. The first call takes seconds, so it must not be made on the event loop."""
        with self._nixl_lock:
            self._nixl = self._nixl or NixlAgent(self.handle.cache_id, self.regions)
            return bytes(self._nixl.agent.get_agent_metadata())


class Peer:
    """The pages that we read there are held for as long as the connection is open."""

    def __init__(self, address: str, local: Local) -> None:
        self.lost = False
        self._address, self._local = address, local
        self._thread = ThreadPoolExecutor(1, "peer")  # connects, opens, reads and closes, strictly in turn
        self._connected = self._thread.submit(self._connect)
        self._transport = self._thread.submit(self._open)

    async def connected(self) -> None:
        """Does not wait for the transport, which may take longer to open than a lease lasts."""
        await asyncio.shield(asyncio.wrap_future(self._connected))

    async def ask(self, request: Request[R]) -> R:
        try:
            # Not `wait_for`, which in Python 3.11 loses a cancellation that comes together with the answer.
            async with asyncio.timeout(ANSWER_SECONDS):
                return await asyncio.wrap_future(self.client.ask(request))
        except TimeoutError:
            self.client.close()  # the next pull connects afresh
            raise

    async def read(self, copies: list[Copy]) -> None:
        """It must not be cancelled: only its end says that the copy can write no more."""
        await asyncio.wrap_future(self._thread.submit(self._read, copies))

    def _connect(self) -> None:
        ours = self._local.handle
        self.client = CacheClient(self._address, self._local.settings.cluster_secret, f"{ours.cache_id}-{uuid.uuid4()}")
        self.client.closed.add_done_callback(lambda _: self._close())
        self.handle = self.client.ask(Describe()).result(ANSWER_SECONDS)
        if difference := differences(ours.geometry.fingerprint, self.handle.geometry.fingerprint):
            raise CacheError(f"its {difference}")

    def _open(self) -> Transport:
        try:
            self._connected.result()
            return self._choose()
        except Exception:
            self.lost = True
            if hasattr(self, "client"):
                self.client.close()
            raise

    def _choose(self) -> Transport:
        local = self._local
        ways: dict[str, Callable[[], Transport]] = {
            "mapped": lambda: MappedTransport(local.regions, self.handle),
            "nixl": lambda: NixlTransport(local.regions, self.handle, self.client.ask(NixlMetadata())),
            "socket": lambda: SocketTransport(local.regions, self.client),
        }
        if local.settings.transport != "auto":
            return ways[local.settings.transport]()
        if self.handle.machine != local.handle.machine:
            del ways["mapped"]
        reasons = []
        for name, start in ways.items():
            try:
                transport = start()
            except (OSError, CacheError) as error:  # two GPUs without peer access, or a cache without NIXL
                reasons.append(f"{name}: {error}")
                continue
            if reasons and self._address not in local.warned_of:
                local.warned_of.add(self._address)
                log.warning("pages come from %s by the %s transport (%s)", self._address, name, "; ".join(reasons))
            return transport
        raise OSError("; ".join(reasons))

    def _read(self, copies: list[Copy]) -> None:
        transport = self._transport.result()
        if self.lost:
            raise ConnectionError("the cache closed the connection")
        if copies:
            try:
                transport.read(copies, time.monotonic() + self._local.settings.transfer_seconds)
            except Exception:
                self.lost = True
                self.client.close()
                raise

    def _close(self) -> None:
        self.lost = True
        self._thread.submit(lambda: self._transport.result().close())
