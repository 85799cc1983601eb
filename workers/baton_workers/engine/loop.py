"""The engine's thread, and the bridge between it and the event loop."""

import asyncio
import collections.abc
import functools
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NoReturn, Protocol

import numpy as np
from numpy.typing import NDArray

from baton_protocol.cluster import CacheInfo, Fingerprint
from baton_protocol.errors import ApiError
from baton_runtime import logs
from baton_workers.cache.client import CacheClient
from baton_workers.cache.keys import PAGE_TOKENS, page_keys
from baton_workers.engine import metrics
from baton_workers.engine.interface import Job, Load, Output
from baton_workers.engine.scheduler import Scheduler, Step
from baton_workers.engine.sequence import Sequence
from baton_workers.engine.sizing import Sizes
from baton_workers.engine.step import ChunkResult, StepPlan

RETRY_SECONDS = 0.005  # between requests for pages that another worker holds
UPKEEP_SECONDS = 0.25


class Runner(Protocol):
    backends: dict[str, str]
    overlaps: bool  # whether `launch` returns while the step still runs

    def launch(self, plan: StepPlan) -> Callable[[], list[ChunkResult]]:
        """Start a step, and return a function that waits for its results."""


class Submission:
    """A `Generation`. It lives on the event loop."""

    def __init__(self, engine: "ModelLoop", jobs: collections.abc.Sequence[Job]) -> None:
        self._engine = engine
        self._outputs: list[Output] = []
        self._leases: dict[int, str] = {}
        self._error: ApiError | None = None
        self._changed = asyncio.Event()
        self.live = {
            choice: Sequence(job, choice, lambda item: engine.outbox.append((self, item)))
            for choice, job in enumerate(jobs)
        }

    async def outputs(self) -> list[Output]:
        while self.live and not self._outputs:
            self._changed.clear()
            await self._changed.wait()
        if self._error:
            raise self._error
        outputs, self._outputs = self._outputs, []
        return outputs

    def stop(self, choice: int) -> None:
        if choice in self.live:
            self._engine.abort(self.live[choice])
            self._forget(choice)
        if choice in self._leases:
            self._engine.forfeit(self._leases.pop(choice))
        self._outputs = [output for output in self._outputs if output.choice != choice]

    def close(self) -> None:
        for choice in [*self.live, *(output.choice for output in self._outputs)]:
            self.stop(choice)

    def fail(self, error: ApiError) -> None:
        self._error = error
        self.close()

    def receive(self, item: Output | ApiError) -> None:
        if isinstance(item, ApiError):
            self.fail(item)
        elif item.choice in self.live:
            self._outputs.append(item)
            self._changed.set()
            if item.lease:
                self._leases[item.choice] = item.lease
            if item.finish:
                self._forget(item.choice)
        elif item.lease:
            self._engine.forfeit(item.lease)

    def _forget(self, choice: int) -> None:
        del self._engine.live[self.live.pop(choice)]
        self._changed.set()


class ModelLoop:
    """An `Engine`. `run` is its thread; the other methods belong to the event loop, and reach it through the inbox."""

    def __init__(
        self,
        runner: Runner,
        cache: CacheClient,
        sizes: Sizes,
        fingerprint: Fingerprint,
        max_queued: int,
        stuck_seconds: float,
    ) -> None:
        self.vocab_size, self.max_model_len, self.max_running = sizes.vocabulary, sizes.context, sizes.sequences
        self.backends, self.fingerprint = runner.backends, fingerprint
        self._runner, self._cache = runner, cache
        self._capacity, self._stuck_seconds = sizes.sequences + max_queued, stuck_seconds
        self._scheduler = Scheduler(cache, sizes.tokens, sizes.sequences)
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._last_turn = time.monotonic()
        self._events: asyncio.AbstractEventLoop | None = None
        self.live: dict[Sequence, Submission] = {}  # the event loop's
        self.outbox: list[tuple[Submission, Output | ApiError]] = []  # the engine thread's
        metrics.running.set_function(lambda: self.load().running)
        metrics.waiting.set_function(lambda: self.load().waiting)

    def run(self) -> NoReturn:
        """Launch step N + 1 before reading step N, so that the device never waits for Python."""
        previous: tuple[Step, Callable[[], list[ChunkResult]]] | None = None
        idle = False
        while True:
            self._last_turn = time.monotonic()
            self._read_inbox(idle)
            step = self._scheduler.plan()
            current = (step, self._runner.launch(step.plan)) if step else None
            idle = not (previous or current)
            if not self._runner.overlaps:
                previous, current = current, None
            if previous:
                self._scheduler.complete(previous[0], previous[1]())
            previous = current
            if self.outbox and self._events:
                self._events.call_soon_threadsafe(self._deliver, self.outbox)
                self.outbox = []

    def _read_inbox(self, wait: bool) -> None:
        try:
            self._inbox.get(wait, RETRY_SECONDS if self._scheduler.waiting else UPKEEP_SECONDS)()
            while True:
                self._inbox.get_nowait()()
        except queue.Empty:
            pass

    def submit(self, jobs: collections.abc.Sequence[Job]) -> Submission:
        if self.live and len(self.live) + len(jobs) > self._capacity:
            raise ApiError(429, "The server's queue is full. Try again shortly.", code="queue_full")
        if self._events is None:
            self._events = asyncio.get_running_loop()
            self._renew_leases()
        submission = Submission(self, jobs)
        fresh = []
        for sequence in submission.live.values():
            self.live[sequence] = submission
            job = sequence.job
            if job.lease and job.generated and not job.prompt_logprobs:
                # Claimed on arrival, so that the lease cannot run out while the sequence waits its turn.
                claim = self._cache.ask("claim", sequence.hold, job.lease, sequence.digest, logs.request_id.get())
                claim.add_done_callback(functools.partial(self._claimed, sequence))
            else:
                fresh.append(sequence)
        if fresh:
            self._inbox.put(functools.partial(self._add, fresh))
        return submission

    def abort(self, sequence: Sequence) -> None:
        self._inbox.put(lambda: self._scheduler.end(sequence))

    def forfeit(self, lease: str) -> None:
        self._cache.tell("forfeit", lease)

    def release(self, request_id: str) -> None:
        for sequence, submission in list(self.live.items()):
            if sequence.job.hand_off and sequence.job.request_id == request_id:
                submission.fail(ApiError(409, "The request was released."))
        # Behind the aborts in the inbox, so that no lease can be made after this.
        self._inbox.put(lambda: self._cache.tell("revoke", request_id))

    async def cached_tokens(self, prompt: NDArray[np.int32], cache_salt: str) -> int:
        return PAGE_TOKENS * await asyncio.wrap_future(self._cache.ask("match", page_keys(cache_salt, prompt[:-1])))

    async def cache_info(self) -> CacheInfo:
        info = CacheInfo(**await asyncio.wrap_future(self._cache.ask("info")))
        metrics.observe_cache(info)
        return info

    def load(self) -> Load:
        running = len(self._scheduler.running)
        stuck = time.monotonic() - self._last_turn > self._stuck_seconds
        return Load(running, max(len(self.live) - running, 0), stuck)

    def _add(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self._scheduler.add(sequence)

    def _claimed(self, sequence: Sequence, claim: Future[Any]) -> None:
        self._inbox.put(lambda: self._scheduler.add(sequence, claim.result()))

    def _deliver(self, items: list[tuple[Submission, Output | ApiError]]) -> None:
        for submission, item in items:
            submission.receive(item)

    def _renew_leases(self) -> None:
        """The leases of a request's first choices must last while its other choices are computed."""
        if request_ids := {sequence.job.request_id for sequence in self.live if sequence.job.hand_off}:
            self._cache.tell("renew", list(request_ids))
        asyncio.get_running_loop().call_later(UPKEEP_SECONDS, self._renew_leases)
