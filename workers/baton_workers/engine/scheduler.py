"""Which tokens the next step computes, and what becomes of its results. No tensors, and one thread."""

import math
import time
from collections import deque
from dataclasses import dataclass
from typing import Any, Protocol

from baton_protocol.errors import ApiError
from baton_workers.cache.keys import PAGE_TOKENS, page_keys, pages_for
from baton_workers.engine import metrics
from baton_workers.engine.sequence import Sequence
from baton_workers.engine.step import ChunkResult, NewPages, StepPlan

PATIENCE_SECONDS = 0.25  # how long a request that has no room keeps the leases of its earlier choices


class Cache(Protocol):
    def call(self, operation: str, *arguments: Any) -> Any: ...

    def tell(self, operation: str, *arguments: Any) -> None: ...

    def lease(self, hold: int, request_id: str, digest: str) -> str: ...


@dataclass(frozen=True)
class Step:
    plan: StepPlan
    sequences: list[Sequence]  # one for each chunk


class Scheduler:
    """A step may be planned while the one before it still runs. Steps complete in the order they were planned."""

    def __init__(self, cache: Cache, max_tokens: int, max_sequences: int) -> None:
        self._cache, self._max_tokens = cache, max_tokens
        self._long = max(max_tokens // 2, 1)
        self._rows = list(reversed(range(max_sequences)))
        self.running: list[Sequence] = []  # oldest first
        self._waiting: deque[Sequence] = deque()  # for pages and a row
        self._adopted: deque[tuple[Sequence, float]] = deque()  # for a row alone, with the time of the first token
        self._steps_in_flight = 0
        self._stalled = -1, 0.0  # the hold that was last refused room, and since when

    @property
    def waiting(self) -> int:
        return len(self._waiting) + len(self._adopted)

    def add(self, sequence: Sequence, claim: tuple[list[int], float] | None = None) -> None:
        """`claim` is the cache's answer to the sequence's lease: its prompt's pages, and when they were leased."""
        if sequence.ended:
            self._cache.tell("release", sequence.hold)
        elif claim:
            sequence.pages, issued = claim
            sequence.scheduled = sequence.computed = len(sequence.job.prompt)
            sequence.published, sequence.cached_tokens = sequence.computed // PAGE_TOKENS, 0
            self._adopted.append((sequence, issued))
        else:
            self._waiting.append(sequence)

    def end(self, sequence: Sequence) -> None:
        """Stop a sequence, wherever it is. Its pages go back once no step can write to them."""
        if sequence.ended:
            return
        sequence.ended = True
        if sequence.row >= 0:
            self._vacate(sequence)
        elif sequence.pages:
            self._adopted = deque(entry for entry in self._adopted if entry[0] is not sequence)
        elif sequence in self._waiting:
            self._waiting.remove(sequence)
        if not sequence.in_flight:
            self._cache.tell("release", sequence.hold)

    def plan(self) -> Step | None:
        """None if nothing can run until a step completes, pages come free or a job arrives."""
        if any(sequence.needs_last_token for sequence in self.running):
            return None
        self._admit()
        if not self._grow():
            return None
        budget, picked, new_pages = self._max_tokens, [], []
        # Decode tokens first, then short prompts: nobody waits for the whole of a long one.
        for sequence in sorted(self.running, key=lambda s: (s.backlog > 1, s.backlog > self._long)):
            if not (count := min(sequence.backlog, budget)):
                continue
            try:
                picked.append((sequence.next_chunk(count), sequence))
            except ApiError as error:
                self._fail(sequence, error)
                continue
            budget -= count
            if sequence.pages_in_row < len(sequence.pages):
                new_pages.append(NewPages(sequence.row, sequence.pages_in_row, sequence.pages[sequence.pages_in_row :]))
                sequence.pages_in_row = len(sequence.pages)
        if not picked:
            return None
        picked.sort(key=lambda pair: len(pair[0].tokens) > 1)
        self._steps_in_flight += 1
        return Step(StepPlan([chunk for chunk, _ in picked], new_pages), [sequence for _, sequence in picked])

    def complete(self, step: Step, results: list[ChunkResult]) -> None:
        self._steps_in_flight -= 1
        for sequence, chunk, result in zip(step.sequences, step.plan.chunks, results, strict=True):
            sequence.in_flight -= 1
            if sequence.ended:
                if not sequence.in_flight:
                    self._cache.tell("release", sequence.hold)
                continue
            sequence.computed += len(chunk.tokens)
            self._publish(sequence)
            if sequence.prompt_logprobs is not None:
                sequence.prompt_logprobs += result.target_logprobs
            if result.token is not None:
                self._take_token(sequence, result.token, result)

    def _take_token(self, sequence: Sequence, token: int, result: ChunkResult) -> None:
        sequence.drawing -= 1
        try:
            output = sequence.append(token, result.logprob)
        except ApiError as error:
            self._fail(sequence, error)
            return
        if output.finish == "hand_off":
            output = output._replace(lease=self._cache.lease(sequence.hold, sequence.job.request_id, sequence.digest))
        if output.finish:
            self.end(sequence)
        sequence.deliver(output)

    def _fail(self, sequence: Sequence, error: ApiError) -> None:
        self.end(sequence)
        sequence.deliver(error)

    def _publish(self, sequence: Sequence) -> None:
        if sequence.computed // PAGE_TOKENS > sequence.published:
            keys = page_keys(sequence.job.cache_salt, sequence.tokens[: sequence.computed], sequence.published)
            self._cache.tell("publish", sequence.hold, keys)
            sequence.published += len(keys)

    def _admit(self) -> None:
        """Seat sequences in their order of arrival. One that has its pages passes those that must wait for theirs."""
        # A long prompt counts as half a step, which lets short ones in beside it but never leaves it nothing.
        load = sum(min(sequence.backlog, self._long) for sequence in self.running)
        for sequence in list(self._waiting) if self._rows else ():
            self._seat_adopted(before=sequence.hold)
            if self._has_twin(sequence):
                continue
            if not self._rows or load >= self._max_tokens or not self._find_pages(sequence):
                break
            load += min(sequence.backlog, self._long)
            self._waiting.remove(sequence)
            self._seat(sequence)
        self._seat_adopted(before=math.inf)

    def _seat_adopted(self, before: float) -> None:
        while self._adopted and self._rows and self._adopted[0][0].hold < before:
            sequence, issued = self._adopted.popleft()
            metrics.handoff_seconds.observe(time.time() - issued)
            self._seat(sequence)

    def _has_twin(self, sequence: Sequence) -> bool:
        """Whether the same prompt is being computed, so that its pages are about to be in the prefix index."""
        return sequence.reusable >= PAGE_TOKENS and any(
            other.digest == sequence.digest and other.computed < len(other.job.prompt) for other in self.running
        )

    def _find_pages(self, sequence: Sequence) -> bool:
        job = sequence.job
        keys = page_keys(job.cache_salt, sequence.tokens[: sequence.reusable])
        room = self._cache.call("admit", sequence.hold, keys, pages_for(sequence.known))
        if room is None:
            self._stall(sequence)
            return False
        sequence.pages, sequence.published = room
        sequence.scheduled = sequence.computed = sequence.published * PAGE_TOKENS
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.computed, len(job.prompt))
            metrics.prefix_queries.inc(len(job.prompt))
            metrics.prefix_hits.inc(sequence.cached_tokens)
        return True

    def _stall(self, sequence: Sequence) -> None:
        """The room may be held by the leases of requests that cannot be handed off until their other choices run."""
        hold, since = self._stalled
        if hold != sequence.hold:
            self._stalled = sequence.hold, time.monotonic()
        elif time.monotonic() - since > PATIENCE_SECONDS:
            self._stalled = hold, time.monotonic()
            for request_id in {other.job.request_id for other in self._waiting if other.job.hand_off}:
                self._cache.tell("revoke", request_id)

    def _grow(self) -> bool:
        """Give a page to each sequence that has filled its last, in one round trip, preempting if there are none."""
        while short := [s for s in self.running if s.backlog and s.scheduled + s.backlog > len(s.pages) * PAGE_TOKENS]:
            pages = self._cache.call("grow", [sequence.hold for sequence in short])
            for sequence, page in zip(short, pages, strict=False):
                sequence.pages.append(page)
            if len(pages) < len(short):
                if self._steps_in_flight:
                    return False
                self._preempt(self.running[-1])
        return True

    def _preempt(self, sequence: Sequence) -> None:
        metrics.preemptions.inc()
        self._vacate(sequence)
        self._cache.tell("release", sequence.hold)
        sequence.forget_pages()
        self._waiting.appendleft(sequence)

    def _seat(self, sequence: Sequence) -> None:
        sequence.row = self._rows.pop()
        self.running.append(sequence)

    def _vacate(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._rows.append(sequence.row)
        sequence.row = -1
