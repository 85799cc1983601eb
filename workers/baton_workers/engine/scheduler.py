"""The scheduler plans each step and processes its results. It runs on one thread and touches no tensors."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from msgspec import structs

from baton_protocol.errors import ApiError
from baton_workers.cache.messages import ClaimedLease
from baton_workers.engine.admission import SequenceAdmitter
from baton_workers.engine.budget import ScheduledSequence, TokenBudget
from baton_workers.engine.drafts import DraftController
from baton_workers.engine.interface import Logprob
from baton_workers.engine.kv_cache_manager import KVCacheManager
from baton_workers.engine.messages import Failure, Outbox, Update
from baton_workers.engine.sequence import Sequence, SequenceGroup, SequenceStatus
from baton_workers.engine.slots import SlotTable
from baton_workers.engine.step import GrammarMasks, SequenceResult, StepPlan

SUSPEND_SECONDS = 0.5  # how long a suspended request keeps its slots and pages, in case its client is only slow


class Step(NamedTuple):
    plan: StepPlan
    scheduled: list[ScheduledSequence]  # in the same order as the runner's results

    def split(self) -> tuple["Step", "Step"]:
        """Return a step of the decodes and the one-token chunks, and a step of the longer chunks to launch after it."""
        plan = self.plan
        num_short = sum(len(chunk.tokens) == 1 for chunk in plan.chunks)
        decodes = structs.replace(plan, chunks=plan.chunks[:num_short])
        prefills = StepPlan([], [], [], plan.chunks[num_short:], plan.max_seq_len)
        boundary = len(plan.decode_slots) + num_short
        return Step(decodes, self.scheduled[:boundary]), Step(prefills, self.scheduled[boundary:])


class Scheduler:
    """Continuous batching with chunked prefill.

    Each step lets `num_computed_tokens` catch up with `num_tokens`, for as many sequences as its token budget allows.
    Scheduling is asynchronous: a step may be planned while the previous one is still running. The steps of any one
    sequence complete in the order in which they were planned.
    """

    def __init__(
        self,
        kv_cache: KVCacheManager,
        max_num_batched_tokens: int,
        max_num_seqs: int,
        draft_controller: DraftController,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._kv_cache, self._draft_controller, self._clock = kv_cache, draft_controller, clock
        self._token_budget = max_num_batched_tokens
        self._slots, self._outbox = SlotTable(max_num_seqs), Outbox()
        self._admitter = SequenceAdmitter(kv_cache, self._slots, self._outbox, clock)
        self._sequences: dict[int, Sequence] = {}  # the unfinished sequences, by id
        self._groups: dict[int, SequenceGroup] = {}  # their groups, by id
        self._suspend_deadlines: dict[SequenceGroup, float] = {}  # when each suspended group is preempted

    @property
    def has_work(self) -> bool:
        return any(not group.suspended for group in self._groups.values())

    def register(self, sequence: Sequence) -> None:
        """Track a sequence that is still being prepared, so that it can be aborted. `add` queues it afterwards."""
        self._sequences[sequence.seq_id] = sequence
        self._groups[sequence.group.group_id] = sequence.group
        sequence.group.num_unfinished += 1

    def add(self, sequence: Sequence, claimed: ClaimedLease | None = None) -> None:
        if sequence.status is not SequenceStatus.FINISHED:
            self._admitter.enqueue(sequence, claimed)

    def suspend(self, group_id: int) -> None:
        if group := self._groups.get(group_id):
            group.suspended = True
            self._suspend_deadlines[group] = self._clock() + SUSPEND_SECONDS

    def resume(self, group_id: int) -> None:
        if group := self._groups.get(group_id):
            group.suspended = False
            self._suspend_deadlines.pop(group, None)

    def preempt(self, seq_id: int) -> None:
        """The cache needs this sequence's pages for a more urgent one, which may belong to another worker."""
        if sequence := self._sequences.get(seq_id):
            if sequence.status in (SequenceStatus.RUNNING, SequenceStatus.CLAIMED):
                self._admitter.preempt(sequence)
            elif sequence.status is SequenceStatus.PREPARING:
                sequence.defer_preemption()
                self._kv_cache.release(sequence)  # This cannot wait, since its grammar may take seconds to compile.

    def abort(self, seq_id: int) -> None:
        if seq_id in self._sequences:
            self._finish(self._sequences[seq_id])
        else:  # It may have been handed off while the abort was on its way.
            self._kv_cache.cancel_lease(seq_id)

    def end_leases(self, request_id: str) -> None:
        self._kv_cache.end_leases(request_id)

    def fail(self, sequence: Sequence, error: ApiError) -> None:
        if sequence.status is not SequenceStatus.FINISHED:
            self._finish(sequence)
            self._outbox.update.failures.append(Failure.of(sequence.seq_id, error))

    def take_update(self) -> Update:
        return self._outbox.take(running=len(self._slots.running))

    def plan(self, paused: Step | None = None) -> Step | None:
        """Returns None if nothing can run until a step completes, pages are freed or a job arrives.

        Between the layers of a `paused` prefill step, only other sequences run, and they only decode. No sequence
        is admitted, because it might get the slot of an aborted sequence that the remaining layers still use.
        """
        now = self._clock()
        self._preempt_suspended(now)
        in_prefill = {item.sequence for item in paused.scheduled} if paused else set()
        num_decoding = sum(sequence.is_decoding and sequence not in in_prefill for sequence in self._slots.running)
        # Draft tokens may fill only half of the budget, so that they do not starve prefill.
        query_len, num_drafts = self._draft_controller.select(num_decoding, self._token_budget // 2)
        budget, tokens = TokenBudget(self._slots, self._admitter, query_len, now), self._token_budget
        scheduled = budget.schedule_decodes(tokens, excluded=in_prefill) if paused else budget.schedule(tokens)
        max_query_len = self._draft_controller.max_query_len(query_len)
        if max_query_len > query_len:  # Each sequence needs pages and masks for that many tokens.
            scheduled = [item._replace(num_tokens=max_query_len) if item.is_decode else item for item in scheduled]
        if self._admitter.num_refusals:
            self._break_handoff_deadlocks()
        if out_of_pages := self._kv_cache.grow([(item.sequence, self._length_after(item)) for item in scheduled]):
            scheduled = [item for item in scheduled if item.sequence not in out_of_pages]
        if not scheduled:
            return None
        plan = StepPlan([], [], [], [], max(map(self._length_after, scheduled)), query_len, num_drafts)
        for sequence, num_tokens, is_decode, do_sample in scheduled:
            sequence.schedule(plan, num_tokens, is_decode, do_sample)
        return Step(plan, scheduled)

    def masks(self, step: Step) -> GrammarMasks:
        """A grammar mask depends on all earlier tokens, so every step before `step` must have completed."""
        masks: dict[int, list[np.ndarray | None]] = {}
        for sequence, num_tokens, is_decode, do_sample in step.scheduled:
            if do_sample and sequence.constraint and sequence.status is not SequenceStatus.FINISHED:
                drafts = sequence.drafts[: num_tokens - 1] if is_decode else []
                try:
                    masks[sequence.slot] = sequence.constraint.token_bitmasks(drafts)
                except ApiError as error:
                    self.fail(sequence, error)
        return GrammarMasks(masks)

    def complete(self, step: Step, results: list[SequenceResult], next_launched: bool = False) -> None:
        """Process a step's results. `next_launched` tells whether the device has gone straight on to another step."""
        self._draft_controller.record_step(step.plan, next_launched)
        for item, result in zip(step.scheduled, results, strict=True):
            sequence = item.sequence
            sequence.complete_step(item.do_sample)
            if sequence.status is not SequenceStatus.FINISHED:
                self._process_result(item, result)
            elif not sequence.steps_in_flight:
                self._kv_cache.release(sequence)
            if sequence.status is SequenceStatus.PREEMPTED and not sequence.steps_in_flight:
                self._admitter.requeue(sequence)

    def _preempt_suspended(self, now: float) -> None:
        for group in [group for group, deadline in self._suspend_deadlines.items() if deadline <= now]:
            del self._suspend_deadlines[group]
            for sequence in group.waiting:
                self._kv_cache.release(sequence)  # It has no pages, but it may be in the cache's wait queue.
            for sequence in [*group.claimed, *reversed(group.running)]:
                self._admitter.preempt(sequence)

    def _break_handoff_deadlocks(self) -> None:
        """Keep a request from waiting for pages that its own leases occupy.

        No decode worker claims those leases until all of the request's choices have been handed off. So when the cache
        is full, its waiting choices are handed off without prefill. Choices that need prompt logprobs must run here,
        so if there are any, the request's leases are ended to make space for them.
        """
        for group in [group for group in self._slots.queued_groups if group.has_leases]:
            for sequence in [sequence for sequence in group.waiting if not sequence.needs_prompt_logprobs]:
                self._outbox.update.outputs.append((sequence.seq_id, sequence.hand_off_without_prefill()))
                self._finish(sequence)
            if group.waiting:
                self._kv_cache.end_leases(group.waiting[0].job.request_id)
                group.has_leases = False

    def _length_after(self, item: ScheduledSequence) -> int:
        """How many positions need pages for this step. The last token of a sequence never gets KV."""
        lookahead = self._draft_controller.num_lookahead_tokens if item.is_decode else 0
        return min(item.sequence.num_launched_tokens + item.num_tokens + lookahead, item.sequence.max_len - 1)

    def _process_result(self, item: ScheduledSequence, result: SequenceResult) -> None:
        sequence, num_tokens, is_decode, do_sample = item
        if is_decode:
            self._record_acceptance(sequence.drafts, result.query_len, result.tokens)
        sequence.record_result(result, num_tokens - len(result.tokens) if is_decode else 0)
        if not do_sample:
            self._kv_cache.advance(sequence, num_tokens)
        elif sequence.needs_prompt_logprobs:
            sequence.group.share_prompt_logprobs(sequence)
        for index, token in enumerate(result.tokens):
            logprob = result.logprobs[index] if result.logprobs else None
            self._process_token(sequence, token, logprob, 1 if is_decode else num_tokens)
            if sequence.status is SequenceStatus.FINISHED:
                break

    def _record_acceptance(self, drafts: list[int], query_len: int, sampled: list[int]) -> None:
        self._draft_controller.record_acceptance(drafts, sampled)
        if query_len > 1:
            self._outbox.update.draft_tokens += min(len(drafts), query_len - 1)
            self._outbox.update.accepted_tokens += len(sampled) - 1

    def _process_token(self, sequence: Sequence, token: int, logprob: Logprob | None, num_computed: int) -> None:
        """Append a sampled token. The KV of the `num_computed` tokens before it is committed."""
        try:
            output = sequence.append_token(token, logprob)
        except ApiError as error:
            self.fail(sequence, error)
            return
        self._kv_cache.advance(sequence, num_computed)
        if output.finish == "hand_off":
            output = output._replace(lease=self._kv_cache.lease(sequence))
            sequence.group.has_leases = True
        if output.finish:
            self._finish(sequence)
        self._outbox.update.outputs.append((sequence.seq_id, output))

    def _finish(self, sequence: Sequence) -> None:
        """If a step in flight can still write to the sequence's pages, `complete` releases them later."""
        self._slots.finish(sequence)
        del self._sequences[sequence.seq_id]
        sequence.group.num_unfinished -= 1
        if not sequence.group.num_unfinished:
            del self._groups[sequence.group.group_id]
        if not sequence.steps_in_flight:
            self._kv_cache.release(sequence)
