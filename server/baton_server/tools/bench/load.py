"""Send requests on a schedule, and record when each token arrives."""

import asyncio
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain, pairwise

from baton_server.tools.bench.client import OpenAIClient, RequestError, StreamChunk
from baton_server.tools.bench.workload import Agent, Body


@dataclass
class RequestTiming:
    """One request's timing and token counts, measured at the client. Times are `time.perf_counter` seconds."""

    start: float = field(default_factory=time.perf_counter)
    end: float = 0
    token_times: list[float] = field(default_factory=list)  # the arrival time of each output token
    finished_at: float = 0  # when `finish_reason` arrived. The last tokens may have had no text, as EOS has none.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0  # from the server's usage if it sends one, because an event may carry several tokens
    error: str | None = None

    def add(self, chunk: StreamChunk) -> None:
        now = time.perf_counter()
        self.token_times += [now] * chunk.tokens
        if chunk.finish_reason is not None:
            self.finished_at = now
        self.output_tokens = max(self.output_tokens, len(self.token_times))
        if usage := chunk.usage:
            self.prompt_tokens = usage.get("prompt_tokens") or 0
            self.output_tokens = usage.get("completion_tokens") or self.output_tokens
            self.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0

    @property
    def ttft_seconds(self) -> float:
        """The time to first token, or the whole latency if the response had no output."""
        return (self.token_times[0] if self.token_times else self.end) - self.start

    @property
    def itls(self) -> list[float]:
        """The inter-token latencies, in seconds."""
        return [later - earlier for earlier, later in pairwise(self.token_times)]

    @property
    def tpot_seconds(self) -> float:
        """The mean time per output token after the first, or 0 if they all arrived together."""
        if not self.token_times or self.output_tokens < 2:
            return 0
        return (max(self.finished_at, self.token_times[-1]) - self.token_times[0]) / (self.output_tokens - 1)


async def send(client: OpenAIClient, body: Body) -> RequestTiming:
    timing = RequestTiming()
    try:
        async for chunk in client.stream(body):
            timing.add(chunk)
    except RequestError as error:
        timing.error = str(error)
    timing.end = time.perf_counter()
    return timing


async def at_concurrency(
    client: OpenAIClient, bodies: Sequence[Body], concurrency: int, on_done: Callable[[], object] = lambda: None
) -> list[RequestTiming]:
    """Closed-loop load: start a new request whenever one finishes."""
    slots = asyncio.Semaphore(concurrency)

    async def send_when_free(body: Body) -> RequestTiming:
        async with slots:
            timing = await send(client, body)
        on_done()
        return timing

    return await asyncio.gather(*map(send_when_free, bodies))


async def as_agents(
    client: OpenAIClient, agents: Sequence[Agent], on_done: Callable[[], object] = lambda: None
) -> list[RequestTiming]:
    """All agents run at once, and each sends its next turn as soon as it has the previous response."""
    timings = await asyncio.gather(*(at_concurrency(client, agent.turns, 1, on_done) for agent in agents))
    return list(chain.from_iterable(timings))


async def at_rate(
    client: OpenAIClient,
    bodies: Sequence[Body],
    rate: float,
    rng: random.Random,
    on_done: Callable[[], object] = lambda: None,
) -> list[RequestTiming]:
    """Open-loop load: Poisson arrivals, which do not slow down when the server does."""

    async def arrive(body: Body, delay: float) -> RequestTiming:
        await asyncio.sleep(delay)
        timing = await send(client, body)
        on_done()
        return timing

    delays = accumulate((rng.expovariate(rate) for _ in bodies), initial=0.0)
    return await asyncio.gather(*map(arrive, bodies, delays))
