"""Holds whose owners are asked to give them up. Only an owner knows when no step writes to its pages any more."""

from collections.abc import Callable

from baton_workers.cache.line import TURN_SECONDS

HoldName = tuple[str, int]  # an owner, and its number for the hold


class Recalls:
    """Whatever waits for an owner here does so for `TURN_SECONDS`, so that one that hangs does not stop the others."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._recalled: dict[HoldName, float] = {}  # each with its deadline, as are the starved
        self._starved: dict[HoldName, float] = {}
        self._untold: set[HoldName] = set()
        self.listeners: dict[str, Callable[[], None]] = {}  # by owner: called when there is something to `tell` it

    def __contains__(self, name: HoldName) -> bool:
        return name in self._recalled

    @property
    def awaited(self) -> bool:
        """Whether pages are on their way back. Until they are here, nobody knows if more are needed."""
        return self._any_in_time(self._recalled)

    @property
    def any_starved(self) -> bool:
        """Whether a hold could not grow. The pages that come back are for it, not for a new one."""
        return self._any_in_time(self._starved)

    def recall(self, name: HoldName) -> None:
        self._recalled[name] = self._clock() + TURN_SECONDS
        self._untold.add(name)
        if listener := self.listeners.get(name[0]):
            listener()

    def starve(self, name: HoldName) -> None:
        self._starved[name] = self._clock() + TURN_SECONDS

    def feed(self, name: HoldName) -> None:
        self._starved.pop(name, None)

    def forget(self, name: HoldName) -> None:
        self._recalled.pop(name, None)
        self._starved.pop(name, None)
        self._untold.discard(name)

    def tell(self, owner: str) -> list[int]:
        """Each recall is told once."""
        names = {name for name in self._untold if name[0] == owner}
        self._untold -= names
        return sorted(hold for _, hold in names)

    def _any_in_time(self, deadlines: dict[HoldName, float]) -> bool:
        return any(deadline > self._clock() for deadline in deadlines.values())
