"""Who holds which pages.

Every reference to a page is in exactly one hold, and a hold belongs either to a connected owner or to a lease that
expires. So there is no state in which pages are held for nobody.
"""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from baton_workers.cache.messages import Admission, Hold
from baton_workers.cache.pools import PageRun, Pages
from baton_workers.cache.store import Demand, PageStore

TURN_SECONDS = 2.0  # an owner that stops asking for room loses its place in line


@dataclass
class Lease:
    hold: Hold
    maker: tuple[str, int]  # the owner and the number of the hold that it was
    request_id: str
    digest: str  # of the salt and prompt that the pages were computed from
    deadline: float


class Turn(NamedTuple):
    hold: int
    costs: list[int]
    deadline: float


class Ledger:
    """An owner numbers its own holds. Pages that are not published belong to their hold alone."""

    def __init__(self, store: PageStore, lease_seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.store = store
        self.holds: dict[tuple[str, int], Hold] = {}
        self.leases: dict[str, Lease] = {}
        self.expired = 0
        self._line: dict[str, Turn] = {}  # owners that were refused room, oldest first
        self._lease_seconds, self._clock = lease_seconds, clock

    def admit(self, owner: str, hold: int, keys: list[str], tokens: int) -> Admission | None:
        """Hold the pages of a sequence of so many tokens, reusing as many of the blocks in `keys` as there are.

        A pool that keeps only a tail gives just the pages of the hit, and the rest as the sequence grows. It
        will keep the tail at the prompt's last block, and where the prompt parts from one that was seen before.
        """
        stops = (len(keys), self.store.shared(keys)) if self.store.keeps_tails else ()
        keys = keys[: self.store.hit(keys)]
        cached = len(keys) * self.store.block_tokens
        places = [pool.needed_after(tokens if pool.kept is None else cached) for pool in self.store.pools]
        pages = self._take_turn(owner, hold, self.store.demands(keys, places))
        if pages is None:
            return None
        self.holds[owner, hold] = Hold(pages, keys, stops)
        return Admission([PageRun(run.first, run.pages.copy()) for run in pages], cached)

    def admit_copy(self, owner: str, hold: int, original: Hold) -> list[int] | None:
        """Hold pages for a copy of another cache's hold. Says how many lead each pool that need no copying."""
        demands = self.store.demands(original.keys, [run.places for run in original.pages])
        pages = self._take_turn(owner, hold, demands)
        if pages is None:
            return None
        self.holds[owner, hold] = Hold(pages, [])
        return [len(demand.found) for demand in demands]

    def grow(self, owner: str, wanted: Sequence[tuple[int, int, int]]) -> list[Pages]:
        """Make each (hold, tokens, settled) cover its tokens, and return the new pages.

        All or nothing: scratch fits only the step that it was taken for, and a step that is refused is planned anew.
        """
        held = [self.holds[owner, hold] for hold, _, _ in wanted]
        extensions = [
            self.store.extensions(hold.pages, tokens, settled, hold.stops)
            for hold, (_, tokens, settled) in zip(held, wanted, strict=True)
        ]
        if not self.store.has_room([sum(each.cost for each in pool) for pool in zip(*extensions, strict=True)]):
            return []
        return [self.store.extend(hold.pages, more) for hold, more in zip(held, extensions, strict=True)]

    def publish(self, owner: str, hold: int, keys: list[str]) -> None:
        """The hold's next blocks are full, and nothing will write to them again."""
        held = self.holds[owner, hold]
        first_block = len(held.keys)
        held.keys += keys
        self.store.publish(held.pages, held.keys, first_block)

    def trim(self, owner: str, hold: int, tokens: int) -> None:
        """No step of the hold's sequence will start before so many tokens again."""
        self.store.trim(self.holds[owner, hold].pages, tokens)

    def release(self, owner: str, hold: int) -> None:
        if owner in self._line and self._line[owner].hold == hold:
            del self._line[owner]
        if held := self.holds.pop((owner, hold), None):
            self.store.release(held.pages)

    def drop(self, owner: str) -> None:
        self._line.pop(owner, None)
        for holder, hold in list(self.holds):
            if holder == owner:
                self.release(owner, hold)

    def lease(self, owner: str, hold: int, name: str, request_id: str, digest: str) -> None:
        """Turn a hold into a lease. Whoever knows its `name` and `digest` can adopt it."""
        deadline = self._clock() + self._lease_seconds
        self.leases[name] = Lease(self.holds.pop((owner, hold)), (owner, hold), request_id, digest, deadline)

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

    def forfeit(self, owner: str, hold: int) -> None:
        """End the lease that was made from this hold, if nobody has adopted it."""
        self._end_leases(lambda lease: lease.maker == (owner, hold))

    def revoke(self, request_id: str) -> None:
        self._end_leases(lambda lease: lease.request_id == request_id)

    def expire(self) -> None:
        now = self._clock()
        self.expired += self._end_leases(lambda lease: lease.deadline <= now)
        self._line = {owner: turn for owner, turn in self._line.items() if turn.deadline > now}

    def _take_turn(self, owner: str, hold: int, demands: list[Demand]) -> Pages | None:
        """All or nothing, so that no two workers wait on each other with half a prompt each.

        Room is left for every other sequence to grow by a page or a tail, and for the owners that asked earlier, so
        that long prompts do not starve.
        """
        costs = self.store.costs(demands)
        others = len(self.holds) + len(self.leases)
        needed = [cost + others * (pool.tail_pages or 1) for cost, pool in zip(costs, self.store.pools, strict=True)]
        for other, turn in self._line.items():
            if other == owner:
                break
            needed = [ours + theirs for ours, theirs in zip(needed, turn.costs, strict=True)]
        if not self.store.has_room(needed):
            self._line[owner] = Turn(hold, costs, self._clock() + TURN_SECONDS)
            return None
        self._line.pop(owner, None)
        return self.store.acquire(demands)

    def _end_leases(self, over: Callable[[Lease], bool]) -> int:
        names = [name for name, lease in self.leases.items() if over(lease)]
        for name in names:
            self.store.release(self.leases.pop(name).hold.pages)
        return len(names)
