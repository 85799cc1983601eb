"""KV transfer from another cache: pulling a lease's pages, and prefetching blocks while prefill is still running.

The receiver drives the copy, and keeps the target pages pinned until it has ended. So a late write can never land in a
page that has been reallocated.
"""

import asyncio
import itertools
import time
from contextlib import ExitStack
from typing import NamedTuple

from baton_workers.cache.memory.regions import Copy
from baton_workers.cache.messages import Allocation, BorrowBlocks, BorrowLease, Release
from baton_workers.cache.paging.loads import PendingLoad
from baton_workers.cache.paging.manager import PageManager
from baton_workers.cache.paging.preemption import WORKER_TIMEOUT_SECONDS
from baton_workers.cache.pools import Pages
from baton_workers.cache.ticket import Ticket
from baton_workers.cache.transfer.peer import LocalCache, Peer

RETRY_SECONDS = 0.01
STALL_SECONDS = 2 * WORKER_TIMEOUT_SECONDS
PULLER = "pull"  # the owner of a pull's allocation until the copy is complete


class WaitingPull(NamedTuple):
    peer: Peer
    remote: Allocation
    admitted: asyncio.Future[PendingLoad]


class Puller:
    def __init__(self, local: LocalCache, manager: PageManager) -> None:
        self._local, self._manager = local, manager
        self.bytes_pulled = 0
        self._peers: dict[str, Peer] = {}
        self._seq_ids = itertools.count()  # A pull has the same id in this cache and in the peer.
        self._waiting: dict[int, WaitingPull] = {}  # by sequence id
        self._next_attempt: asyncio.Handle | None = None
        self._last_progress = 0.0  # when it last seemed that the waiting pulls could get pages
        self._copying: set[asyncio.Task[None]] = set()

    async def pull(self, ticket: Ticket, prompt_hash: str, owner: str, owner_seq_id: int) -> Pages | None:
        """Copy the ticket's pages into an allocation of `owner`. Returns None if the lease is stale."""
        peer, seq_id, manager = await self._peer(ticket.address), next(self._seq_ids), self._manager
        try:
            with ExitStack() as unless_queued:
                unless_queued.callback(peer.client.tell, Release(seq_id))
                remote = await peer.ask(BorrowLease(seq_id, ticket.lease, prompt_hash))
                if remote is None:
                    return None
                unless_queued.pop_all()
            load = await self._start_copy_when_admitted(peer, seq_id, remote)
            pages = manager.allocations[PULLER, seq_id].pages
            for awaited in {load, *manager.loads.awaited_by((PULLER, seq_id))}:
                await asyncio.wrap_future(awaited.ended)
            manager.deliver_copy((PULLER, seq_id), (owner, owner_seq_id), remote.keys)
            return pages
        finally:
            manager.release(PULLER, seq_id)

    async def prefetch(self, address: str, request_id: str) -> None:
        """Runs until it is cancelled. The blocks go into the prefix cache, where the later pull finds them."""
        peer, blocks = await self._peer(address), 0
        while True:
            seq_id = next(self._seq_ids)
            with ExitStack() as unless_copied:
                unless_copied.callback(peer.client.tell, Release(seq_id))
                remote = await asyncio.wrap_future(peer.client.ask(BorrowBlocks(seq_id, request_id, blocks)))
                if remote is None or (load := self._manager.prefetch(remote)) is None:
                    return
                unless_copied.pop_all()
            self._start_copy(peer, seq_id, remote, load)
            blocks = len(remote.keys)

    async def _peer(self, address: str) -> Peer:
        if address not in self._peers or self._peers[address].lost:
            self._peers[address] = Peer(address, self._local)
        peer = self._peers[address]
        await peer.connected()
        return peer

    async def _start_copy_when_admitted(self, peer: Peer, seq_id: int, remote: Allocation) -> PendingLoad:
        """Wait for pages while any may be freed. The source's pages stay pinned, as backpressure on prefill."""
        if not self._waiting:
            self._last_progress = time.monotonic()
        waiting = self._waiting[seq_id] = WaitingPull(peer, remote, asyncio.get_running_loop().create_future())
        if self._next_attempt:
            self._next_attempt.cancel()
        self._next_attempt = asyncio.get_running_loop().call_soon(self._admit_waiting)
        try:
            return await waiting.admitted
        finally:
            if self._waiting.pop(seq_id, None):  # Otherwise the copy has started, and releases the source's pages.
                peer.client.tell(Release(seq_id))

    def _admit_waiting(self) -> None:
        """Ask for every waiting pull's pages in priority order, as a worker does for its prompts.

        The first pull that is refused joins the wait queue, so it cannot starve. Two full caches can still deadlock by
        pulling from each other. No pages can be freed here in that case, so the first pull gives up after a while.
        """
        now, is_first = time.monotonic(), True
        if self._manager.expects_freed_pages:
            self._last_progress = now
        for seq_id in sorted(self._waiting, key=lambda seq_id: self._waiting[seq_id].remote.request.priority_key):
            peer, remote, admitted = self._waiting[seq_id]
            if admitted.done():  # Its request was aborted.
                continue
            if peer.lost:
                admitted.set_exception(ConnectionError("the cache closed the connection"))
            elif load := self._manager.admit_copy(PULLER, seq_id, remote, join_queue=is_first):
                del self._waiting[seq_id]
                self._start_copy(peer, seq_id, remote, load)
                admitted.set_result(load)
            elif is_first and now - self._last_progress > STALL_SECONDS:
                admitted.set_exception(TimeoutError("this cache is full, and no pages are about to be freed"))
                self._last_progress = now
            else:
                is_first = False
        if self._waiting:
            self._next_attempt = asyncio.get_running_loop().call_later(RETRY_SECONDS, self._admit_waiting)

    def _start_copy(self, peer: Peer, seq_id: int, remote: Allocation, load: PendingLoad) -> None:
        """The copy continues even if its request is aborted, since other sequences may wait for the same pages."""
        task = asyncio.create_task(self._copy(peer, seq_id, remote, load))
        self._copying.add(task)
        task.add_done_callback(self._copying.remove)

    async def _copy(self, peer: Peer, seq_id: int, remote: Allocation, load: PendingLoad) -> None:
        copies: list[Copy] = []
        for pool, (targets, run) in enumerate(zip(load.pages, remote.pages, strict=True)):
            sources = [run.pages[logical - run.first] for logical in targets]
            copies += self._local.handle.geometry.copies(pool, list(targets.values()), peer.handle.geometry, sources)
        try:
            await peer.read(copies)
            await peer.ask(Release(seq_id))  # The reply proves that the pages stayed pinned throughout the copy.
        except Exception as error:
            self._manager.loads.end(load, error)
        else:
            self.bytes_pulled += sum(copy.size for copy in copies) * len(self._local.regions)
            self._manager.loads.end(load)
