"""Send requests on a schedule, and note when each token arrives."""

import asyncio
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from baton_server.tools.bench.client import Client, Piece, RequestError
from baton_server.tools.bench.workload import Body


@dataclass
class Trace:
    """One request as its client saw it. Times are `time.perf_counter` seconds."""

    start: float = field(default_factory=time.perf_counter)
    end: float = 0
    arrivals: list[float] = field(default_factory=list)  # one for each token seen
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0  # the server's count if it gives one: an event may hold several tokens
    error: str | None = None

    def add(self, piece: Piece) -> None:
        self.arrivals += [time.perf_counter()] * piece.tokens
        self.output_tokens = max(self.output_tokens, len(self.arrivals))
        if usage := piece.usage:
            self.prompt_tokens = usage.get("prompt_tokens") or 0
            self.output_tokens = usage.get("completion_tokens") or self.output_tokens
            self.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0

    @property
    def first_token_seconds(self) -> float:
        """For an answer with nothing to show, how long that took to learn."""
        return (self.arrivals[0] if self.arrivals else self.end) - self.start

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.arrivals)]

    @property
    def seconds_per_token(self) -> float:
        """The mean after the first token, or 0 if no time passed after it."""
        return sum(self.gaps) / max(self.output_tokens - 1, 1)


async def send(client: Client, body: Body) -> Trace:
    trace = Trace()
    try:
        async for piece in client.stream(body):
            trace.add(piece)
    except RequestError as error:
        trace.error = str(error)
    trace.end = time.perf_counter()
    return trace


async def at_concurrency(
    client: Client, bodies: Sequence[Body], concurrency: int, on_done: Callable[[], object] = lambda: None
) -> list[Trace]:
    """Start a request whenever one ends."""
    slots = asyncio.Semaphore(concurrency)

    async def take_turn(body: Body) -> Trace:
        async with slots:
            trace = await send(client, body)
        on_done()
        return trace

    return await asyncio.gather(*map(take_turn, bodies))


async def at_rate(
    client: Client,
    bodies: Sequence[Body],
    rate: float,
    rng: random.Random,
    on_done: Callable[[], object] = lambda: None,
) -> list[Trace]:
    """Poisson arrivals, which do not slow down when the server does."""

    async def arrive(body: Body, delay: float) -> Trace:
        await asyncio.sleep(delay)
        trace = await send(client, body)
        on_done()
        return trace

    delays = accumulate((rng.expovariate(rate) for _ in bodies), initial=0.0)
    return await asyncio.gather(*map(arrive, bodies, delays))
