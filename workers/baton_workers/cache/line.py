"""The sequences that were refused pages: one for each owner, which asks again until it has them."""

from collections.abc import Callable
from typing import NamedTuple

TURN_SECONDS = 2.0  # an owner that stops asking for room loses its place in line


class Waiter(NamedTuple):
    hold: int
    turn: float
    costs: list[int]  # pool by pool
    deadline: float


class Line:
    def __init__(self, pools: int, clock: Callable[[], float]) -> None:
        self._pools, self._clock = pools, clock
        self._waiters: dict[str, Waiter] = {}

    def join(self, owner: str, hold: int, turn: float, costs: list[int]) -> None:
        self._waiters[owner] = Waiter(hold, turn, costs, self._clock() + TURN_SECONDS)

    def leave(self, owner: str, hold: int) -> None:
        if owner in self._waiters and self._waiters[owner].hold == hold:
            del self._waiters[owner]

    def drop(self, owner: str) -> None:
        self._waiters.pop(owner, None)

    def expire(self) -> None:
        now = self._clock()
        self._waiters = {owner: waiter for owner, waiter in self._waiters.items() if waiter.deadline > now}

    def costs_ahead(self, owner: str, hold: int, turn: float) -> list[int]:
        """The pages of each pool that others wait for, whose turn comes before this one."""
        ahead = [
            waiter.costs
            for other, waiter in self._waiters.items()
            if (waiter.turn, other) <= (turn, owner) and (other, waiter.hold) != (owner, hold)
        ]
        return [sum(costs[pool] for costs in ahead) for pool in range(self._pools)]
