"""Which tokens the next step computes, and what becomes of its results. No tensors, and one thread."""

import math
import time
from collections import deque
from typing import NamedTuple

import numpy as np

from baton_protocol.errors import ApiError
from baton_workers.cache.messages import Adoption
from baton_workers.engine.holds import Holds
from baton_workers.engine.interface import Logprob
from baton_workers.engine.messages import Failure, Update
from baton_workers.engine.sequence import Sequence, Status
from baton_workers.engine.step import Masks, RowResult, StepPlan

PATIENCE_SECONDS = 0.25  # how long a request that has no room keeps the leases of its earlier choices


class Share(NamedTuple):
    """One sequence's part in a step."""

    sequence: Sequence
    tokens: int
    decodes: bool
    draws: bool


class Step(NamedTuple):
    plan: StepPlan
    shares: list[Share]  # in the order of the step's results


class Scheduler:
    """The one rule: computed tokens catch up with known tokens, within a budget for each step.

    A step may be planned while the one before it still runs. Steps complete in the order they were planned.
    """

    def __init__(self, holds: Holds, max_tokens: int, max_sequences: int, width: int) -> None:
        self._holds, self._max_tokens, self._width = holds, max_tokens, width
        self._long = max(max_tokens // 2, 1)
        self._free_rows = list(reversed(range(max_sequences)))
        self._sequences: dict[int, Sequence] = {}  # all that have not ended, by number
        self._waiting: deque[Sequence] = deque()
        self._adopted: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self._steps_in_flight = 0
        self._stalled = -1, 0.0  # the sequence that was last refused room, and since when
        self._update = Update()

    @property
    def waiting(self) -> int:
        return len(self._waiting) + len(self._adopted)

    def expect(self, sequence: Sequence) -> None:
        """A sequence can be aborted from now on, though it is not ready to `add`."""
        self._sequences[sequence.number] = sequence

    def add(self, sequence: Sequence, adoption: Adoption | None = None) -> None:
        if sequence.status is Status.ENDED:
            return
        if adoption:
            self._holds.adopt(sequence, adoption)
            sequence.status = Status.ADOPTED
            self._adopted.append(sequence)
        else:
            sequence.status = Status.WAITING
            self._waiting.append(sequence)

    def abort(self, number: int) -> None:
        if number in self._sequences:
            self._end(self._sequences[number])
        else:
            self._holds.end_lease(number)

    def end_leases(self, request_id: str) -> None:
        self._holds.end_leases(request_id)

    def fail(self, sequence: Sequence, error: ApiError) -> None:
        if sequence.status is not Status.ENDED:
            self._end(sequence)
            self._update.failures.append(Failure.of(sequence.number, error))

    def take_update(self) -> Update:
        update, self._update = self._update, Update()
        update.running = len(self.running)
        return update

    def plan(self) -> Step | None:
        """None if nothing can run until a step completes, pages come free or a job arrives."""
        self._admit()
        while shares := self._divide_step():
            if self._holds.grow([(share.sequence, self._end_of(share)) for share in shares]):
                return self._start(shares)
            if self._steps_in_flight:  # they may still write to the pages of any sequence that could be preempted
                break
            self._preempt(self.running[-1])
        return None

    def masks(self, step: Step) -> Masks:
        """A grammar follows the tokens that have been read, so every earlier step must have completed."""
        masks: dict[int, np.ndarray | None] = {}
        for sequence, _, _, draws in step.shares:
            if draws and sequence.constraint and sequence.status is Status.RUNNING:
                try:
                    masks[sequence.row] = sequence.constraint.allowed()
                except ApiError as error:
                    self.fail(sequence, error)
        return Masks(masks)

    def complete(self, step: Step, results: list[RowResult]) -> None:
        self._steps_in_flight -= 1
        for share, result in zip(step.shares, results, strict=True):
            sequence = share.sequence
            sequence.steps_in_flight -= 1
            sequence.draws_in_flight -= share.draws
            if sequence.status is not Status.ENDED:
                self._take_result(share, result)
            elif not sequence.steps_in_flight:
                self._holds.release(sequence)

    def _divide_step(self) -> list[Share]:
        """Decode rows first, then short prompts: nobody waits for the whole of a long one."""
        backlogs = [(sequence, sequence.backlog(self._width)) for sequence in self.running]
        backlogs.sort(key=lambda pair: (not pair[0].decoding, pair[1] > 1, pair[1] > self._long))
        budget, shares = self._max_tokens, []
        for sequence, backlog in backlogs:
            tokens = min(backlog, budget)
            if tokens and (tokens == backlog or not sequence.decoding):
                shares.append(Share(sequence, tokens, sequence.decoding, draws=tokens == backlog))
                budget -= tokens
        shares.sort(key=lambda share: (not share.decodes, share.tokens > 1))
        return shares

    def _end_of(self, share: Share) -> int:
        """A sequence's last token is never computed, however wide its row is."""
        return min(share.sequence.reserved + share.tokens, share.sequence.limit - 1)

    def _start(self, shares: list[Share]) -> Step:
        plan = StepPlan([], [], [], [], context=max(map(self._end_of, shares)))
        for sequence, tokens, decodes, draws in shares:
            if sequence.row_is_new:
                plan.new_rows.append(sequence.new_row())
                sequence.row_is_new = False
            if sequence.new_pages:
                plan.new_pages += [(sequence.row, pages) for pages in sequence.new_pages]
                sequence.new_pages = []
            if decodes:
                plan.decode_rows.append(sequence.row)
            else:
                plan.chunks.append(sequence.next_chunk(tokens))
            sequence.reserved += tokens
            sequence.decoding = draws
            sequence.steps_in_flight += 1
            sequence.draws_in_flight += draws
        self._steps_in_flight += 1
        return Step(plan, shares)

    def _take_result(self, share: Share, result: RowResult) -> None:
        sequence = share.sequence
        if sequence.prompt_logprobs is not None:
            sequence.prompt_logprobs += result.target_logprobs
        if share.decodes:
            sequence.reserved -= share.tokens - len(result.tokens)
        else:
            self._holds.advance(sequence, share.tokens)
        for place, token in enumerate(result.tokens):
            if share.decodes:  # each token that is taken verifies the row before it
                self._holds.advance(sequence, 1)
            self._take_token(sequence, token, result.logprobs[place] if result.logprobs else None)
            if sequence.status is Status.ENDED:
                break

    def _take_token(self, sequence: Sequence, token: int, logprob: Logprob | None) -> None:
        try:
            output = sequence.append(token, logprob)
        except ApiError as error:
            self.fail(sequence, error)
            return
        if output.finish == "hand_off":
            output = output._replace(lease=self._holds.lease(sequence))
        if output.finish:
            self._end(sequence)
        self._update.outputs.append((sequence.number, output))

    def _admit(self) -> None:
        """Seat sequences in their order of arrival. One that has its pages passes those that must wait for theirs."""
        if self._waiting and self._free_rows:
            load = sum(map(self._load_of, self.running))
            for sequence in list(self._waiting):
                self._seat_adopted(before=sequence.number)
                if self._has_twin(sequence):
                    continue
                if not self._free_rows or load >= self._max_tokens or not self._find_pages(sequence):
                    break
                load += self._load_of(sequence)
                self._waiting.remove(sequence)
                self._seat(sequence)
        self._seat_adopted(before=math.inf)

    def _load_of(self, sequence: Sequence) -> int:
        """A long prompt counts as half a step, which lets short ones in beside it but never leaves it nothing."""
        return min(sequence.backlog(self._width), self._long)

    def _seat_adopted(self, before: float) -> None:
        while self._adopted and self._free_rows and self._adopted[0].number < before:
            sequence = self._adopted.popleft()
            self._update.handoff_seconds.append(time.time() - sequence.lease_issued)
            self._seat(sequence)

    def _has_twin(self, sequence: Sequence) -> bool:
        """Whether the same prompt is being computed, so that its pages are about to be in the prefix index."""
        return sequence.reusable >= self._holds.block_tokens and any(
            other.digest == sequence.digest and other.verified < len(other.job.prompt) for other in self.running
        )

    def _find_pages(self, sequence: Sequence) -> bool:
        if not self._holds.admit(sequence):
            self._stall(sequence)
            return False
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.verified, len(sequence.job.prompt))
            self._update.prefix_queries += len(sequence.job.prompt)
            self._update.prefix_hits += sequence.cached_tokens
        return True

    def _stall(self, sequence: Sequence) -> None:
        """The room may be held by the leases of requests that cannot be handed off until their other choices run."""
        number, since = self._stalled
        if number != sequence.number:
            self._stalled = sequence.number, time.monotonic()
        elif time.monotonic() - since > PATIENCE_SECONDS:
            self._stalled = number, time.monotonic()
            for request_id in {other.job.request_id for other in self._waiting if other.job.hand_off}:
                self._holds.end_leases(request_id)

    def _seat(self, sequence: Sequence) -> None:
        sequence.status, sequence.row, sequence.row_is_new = Status.RUNNING, self._free_rows.pop(), True
        self.running.append(sequence)

    def _vacate(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._free_rows.append(sequence.row)

    def _preempt(self, sequence: Sequence) -> None:
        self._update.preemptions += 1
        self._vacate(sequence)
        self._holds.release(sequence)
        sequence.forget_pages()
        sequence.status = Status.WAITING
        self._waiting.appendleft(sequence)

    def _end(self, sequence: Sequence) -> None:
        """Its pages go back once no step can write to them."""
        if sequence.status is Status.RUNNING:
            self._vacate(sequence)
        elif sequence.status is Status.ADOPTED:
            self._adopted.remove(sequence)
        elif sequence.status is Status.WAITING:
            self._waiting.remove(sequence)
        sequence.status = Status.ENDED
        del self._sequences[sequence.number]
        if not sequence.steps_in_flight:
            self._holds.release(sequence)
