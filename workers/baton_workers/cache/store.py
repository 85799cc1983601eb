"""A sequence's pages in every pool: finding them, adding to them and letting them go."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from baton_workers.cache.allocator import Allocator, PageKey
from baton_workers.cache.pools import PageRun, Pages, Pool, block_tokens


class Demand(NamedTuple):
    """What a sequence wants of one pool."""

    places: range
    found: list[int]  # the pages that already hold its leading places


class PageStore:
    """`keys` are always those of a sequence's leading blocks, and lists go pool by pool."""

    def __init__(self, pools: Sequence[Pool], sizes: Sequence[int]) -> None:
        self.pools = pools
        self.allocators = [Allocator(size) for size in sizes]
        self.block_tokens = block_tokens(pools)

    def hit(self, keys: Sequence[str]) -> int:
        """The most blocks after which every pool has all that a sequence needs to go on."""
        blocks = len(keys)
        for pool, allocator in zip(self.pools, self.allocators, strict=True):
            if pool.kept is None:
                found = allocator.match(self._page_keys(pool, keys, pool.needed_after(blocks * self.block_tokens)))
                blocks = len(found) * pool.page_tokens // self.block_tokens
        while blocks and not self._has_tails(keys, blocks):
            blocks -= 1
        return blocks

    def demands(self, keys: Sequence[str], places: Sequence[range]) -> list[Demand]:
        return [
            Demand(wanted, allocator.match(self._page_keys(pool, keys, wanted)))
            for pool, allocator, wanted in zip(self.pools, self.allocators, places, strict=True)
        ]

    def costs(self, demands: Sequence[Demand]) -> list[int]:
        """By how much `acquire` would lower each pool's available pages."""
        return [
            allocator.cost(demand.found, len(demand.places))
            for allocator, demand in zip(self.allocators, demands, strict=True)
        ]

    def has_room(self, costs: Sequence[int]) -> bool:
        return all(cost <= allocator.available for allocator, cost in zip(self.allocators, costs, strict=True))

    def acquire(self, demands: Sequence[Demand]) -> Pages:
        """The caller has checked the costs."""
        return [
            PageRun(demand.places.start, allocator.acquire(demand.found, len(demand.places)))
            for allocator, demand in zip(self.allocators, demands, strict=True)
        ]

    def pin(self, pages: Pages) -> Pages:
        """A second reference to pages that are held."""
        return self.acquire([Demand(run.places, run.pages) for run in pages])

    def extend(self, pages: Pages, tokens: int) -> Pages | None:
        """Make `pages` cover so many tokens, and return what was added. None, and no change, if a pool is short."""
        demands = [
            Demand(range(run.places.stop, pool.pages_for(tokens)), [])
            for pool, run in zip(self.pools, pages, strict=True)
        ]
        if not self.has_room(self.costs(demands)):
            return None
        added = self.acquire(demands)
        for run, more in zip(pages, added, strict=True):
            run.pages += more.pages
        return added

    def publish(self, pages: Pages, keys: Sequence[str], first_block: int) -> None:
        """Index, for each block from `first_block` on, its pages that a hit at its end would need."""
        for pool, allocator, run in zip(self.pools, self.allocators, pages, strict=True):
            pages_a_block = self.block_tokens // pool.page_tokens
            for block in range(first_block, len(keys)):
                needed = pool.needed_after((block + 1) * self.block_tokens)
                for place in range(max(block * pages_a_block, needed.start, run.first), needed.stop):
                    allocator.publish(run.pages[place - run.first], (keys[block], place))

    def trim(self, pages: Pages, tokens: int) -> None:
        """Let go of the pages that a sequence no longer needs after so many tokens."""
        for pool, allocator, run in zip(self.pools, self.allocators, pages, strict=True):
            if (count := pool.needed_after(tokens).start - run.first) > 0:
                allocator.release(run.pages[:count])
                run.first, run.pages = run.first + count, run.pages[count:]

    def release(self, pages: Pages) -> None:
        for allocator, run in zip(self.allocators, pages, strict=True):
            allocator.release(run.pages)

    def _has_tails(self, keys: Sequence[str], blocks: int) -> bool:
        for pool, allocator in zip(self.pools, self.allocators, strict=True):
            places = pool.needed_after(blocks * self.block_tokens)
            if pool.kept is not None and len(allocator.match(self._page_keys(pool, keys, places))) < len(places):
                return False
        return True

    def _page_keys(self, pool: Pool, keys: Sequence[str], places: range) -> Iterator[PageKey]:
        """Of the leading `places`, as far as `keys` reach."""
        pages_a_block = self.block_tokens // pool.page_tokens
        for place in range(places.start, min(places.stop, len(keys) * pages_a_block)):
            yield keys[place // pages_a_block], place
