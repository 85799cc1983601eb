"""Who holds which pages.

Every reference to a page is in exactly one hold, and a hold belongs either to a connected owner or to a lease that
expires. So there is no state in which pages are held for nobody.
"""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from baton_workers.cache.allocator import Allocator

TURN_SECONDS = 2.0  # an owner that stops asking for room loses its place in line


@dataclass
class Hold:
    """The pages of one sequence, in order."""

    pages: list[int]
    keys: list[str]  # of the leading pages that are full and written


@dataclass
class Lease:
    hold: Hold
    request_id: str
    digest: str  # of the salt and prompt that the pages were computed from
    deadline: float


class Turn(NamedTuple):
    hold: int
    cost: int
    deadline: float


class Ledger:
    """An owner numbers its own holds. Pages that are not published belong to their hold alone."""

    def __init__(self, pages: int, lease_seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.allocator = Allocator(pages)
        self.holds: dict[tuple[str, int], Hold] = {}
        self.leases: dict[str, Lease] = {}
        self.expired = 0
        self._line: dict[str, Turn] = {}  # owners that were refused room, oldest first
        self._lease_seconds, self._clock = lease_seconds, clock

    def admit(self, owner: str, hold: int, keys: list[str], count: int) -> tuple[list[int], int] | None:
        """Hold `count` pages, and say how many of them already have the content that `keys` name.

        All or nothing, so that no two workers wait on each other with half a prompt each. Room is left for every
        other sequence to grow by a page, and for the owners that asked earlier, so that long prompts do not starve.
        """
        matched = self.allocator.match(keys)
        cost = self.allocator.cost(matched, count)
        promised = sum(self._line[other].cost for other in takewhile(owner.__ne__, self._line))
        if cost + promised + len(self.holds) + len(self.leases) > self.allocator.available:
            self._line[owner] = Turn(hold, cost, self._clock() + TURN_SECONDS)
            return None
        self._line.pop(owner, None)
        pages = self.allocator.acquire(matched, count)
        self.holds[owner, hold] = Hold(pages, keys[: len(matched)])
        return list(pages), len(matched)

    def grow(self, owner: str, holds: list[int]) -> list[int]:
        """One more page for each of `holds` in turn, for as long as there are pages."""
        pages = self.allocator.acquire([], min(len(holds), self.allocator.available))
        for hold, page in zip(holds, pages, strict=False):
            self.holds[owner, hold].pages.append(page)
        return pages

    def publish(self, owner: str, hold: int, keys: list[str]) -> None:
        """The hold's next pages are full, and nothing will write to them again."""
        held = self.holds[owner, hold]
        for page, key in zip(held.pages[len(held.keys) :], keys, strict=False):
            self.allocator.publish(page, key)
        held.keys += keys

    def release(self, owner: str, hold: int) -> None:
        if owner in self._line and self._line[owner].hold == hold:
            del self._line[owner]
        if held := self.holds.pop((owner, hold), None):
            self.allocator.release(held.pages)

    def drop(self, owner: str) -> None:
        self._line.pop(owner, None)
        for name in [name for name in self.holds if name[0] == owner]:
            self.release(*name)

    def lease(self, owner: str, hold: int, name: str, request_id: str, digest: str) -> None:
        """Turn a hold into a lease. Whoever knows its `name` and `digest` can adopt it."""
        deadline = self._clock() + self._lease_seconds
        self.leases[name] = Lease(self.holds.pop((owner, hold)), request_id, digest, deadline)

    def adopt(self, owner: str, hold: int, lease: str, digest: str) -> Hold | None:
        """Turn a lease into a hold, once, and only for the prompt that it was made from."""
        if lease not in self.leases or self.leases[lease].digest != digest:
            return None
        held = self.holds[owner, hold] = self.leases.pop(lease).hold
        return held

    def renew(self, request_ids: Collection[str]) -> None:
        for lease in self.leases.values():
            if lease.request_id in request_ids:
                lease.deadline = self._clock() + self._lease_seconds

    def forfeit(self, lease: str) -> None:
        if lease in self.leases:
            self.allocator.release(self.leases.pop(lease).hold.pages)

    def revoke(self, request_id: str) -> None:
        self._end_leases(lambda lease: lease.request_id == request_id)

    def expire(self) -> None:
        now = self._clock()
        self.expired += self._end_leases(lambda lease: lease.deadline <= now)
        self._line = {owner: turn for owner, turn in self._line.items() if turn.deadline > now}

    def _end_leases(self, over: Callable[[Lease], bool]) -> int:
        names = [name for name, lease in self.leases.items() if over(lease)]
        for name in names:
            self.forfeit(name)
        return len(names)
