"""One pool's reference-counted pages, and the index that finds full ones by their content."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

PageKey = tuple[str, int]  # the key of the page's block, and the page's place in its sequence


class Allocator:
    """Each page is free, in use (referenced), or cached (unreferenced, but still indexed and evictable)."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._references = [0] * total
        self._free = list(reversed(range(total)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # next to be evicted first
        self._page_of: dict[PageKey, int] = {}
        self._key_of: dict[int, PageKey] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    @property
    def in_use(self) -> int:
        return self.total - self.available

    @property
    def cached(self) -> int:
        return len(self._cached)

    def match(self, keys: Iterable[PageKey]) -> list[int]:
        """The pages of the longest indexed prefix of `keys`."""
        pages = []
        for key in keys:
            if key not in self._page_of:
                break
            pages.append(self._page_of[key])
        return pages

    def cost(self, matched: Sequence[int], count: int) -> int:
        """By how much `acquire` would lower `available`."""
        return count - sum(self._references[page] > 0 for page in matched)

    def acquire(self, matched: Sequence[int], count: int) -> list[int]:
        """Reference the `matched` pages, and add private ones to make `count`. The caller has checked the cost."""
        for page in matched:
            self._cached.pop(page, None)
        pages = [*matched, *(self._take() for _ in range(count - len(matched)))]
        for page in pages:
            self._references[page] += 1
        return pages

    def publish(self, page: int, key: PageKey) -> None:
        """Index a full page, which must not be written again. A second copy of the same content stays private."""
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # tails are evicted first, since they are useless without their heads
            self._references[page] -= 1
            if self._references[page] == 0:
                if page in self._key_of:
                    self._cached[page] = None
                else:
                    self._free.append(page)

    def _take(self) -> int:
        if self._free:
            return self._free.pop()
        page, _ = self._cached.popitem(last=False)
        del self._page_of[self._key_of.pop(page)]
        return page
