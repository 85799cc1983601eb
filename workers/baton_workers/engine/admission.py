"""Admitting a queued sequence, which takes KV cache pages and a slot, and preempting one, which gives both up."""

import math
import time
from collections.abc import Callable

from baton_workers.cache.messages import ClaimedLease
from baton_workers.engine.kv_cache_manager import KVCacheManager
from baton_workers.engine.messages import Outbox
from baton_workers.engine.sequence import Sequence, SequenceGroup, SequenceStatus
from baton_workers.engine.slots import SlotTable


class SequenceAdmitter:
    """`fcfs` tells which pass of `TokenBudget` is asking: first come first served, or else shortest first."""

    def __init__(self, kv_cache: KVCacheManager, slots: SlotTable, outbox: Outbox, clock: Callable[[], float]) -> None:
        self._kv_cache, self._slots, self._outbox, self._clock = kv_cache, slots, outbox, clock
        # These three are reset at the start of each step.
        self.num_refusals = 0  # how often the cache has refused to give a sequence pages
        self._max_len_after_refusal = math.inf  # After a refusal, only sequences shorter than this ask for pages.
        self._prompts_in_prefill: set[str] = set()  # hashes of running prompts that duplicates should wait for

    def enqueue(self, sequence: Sequence, claimed: ClaimedLease | None) -> None:
        job = sequence.job
        if claimed:
            self._kv_cache.start_from_lease(sequence, claimed)
            sequence.group.inherit_priority_key(claimed.priority_key)
            self._slots.enqueue(sequence, SequenceStatus.CLAIMED, sequence.num_tokens - sequence.num_computed_tokens)
            if sequence.preemption_requested or sequence.group.suspended:
                self.preempt(sequence)
        elif sequence.repeats_prompt:  # It will find all but the prompt's last block in the prefix cache.
            last_block_len = (len(job.prompt) - 1) % self._kv_cache.block_tokens + 1
            self._slots.enqueue(sequence, SequenceStatus.WAITING, last_block_len + len(job.generated))
        else:
            self._slots.enqueue(sequence, SequenceStatus.WAITING, sequence.num_tokens)

    def begin_step(self) -> None:
        self.num_refusals, self._max_len_after_refusal = 0, math.inf
        if loading := [sequence for sequence in self._slots.running if sequence.is_loading]:
            for failed in self._kv_cache.poll_loads(loading):
                self.preempt(failed)
        self._prompts_in_prefill = set()
        if self._slots.queued_groups and self._slots.has_slot_or_victim:
            self._prompts_in_prefill = {
                sequence.prompt_hash for sequence in self._slots.running if self._has_shareable_work(sequence)
            }

    def candidates(self, *, fcfs: bool) -> list[SequenceGroup]:
        """The groups for which `admit_next` may succeed."""
        if not self._slots.has_slot_or_victim:
            return []
        limit = self._length_limit(fcfs)
        return [
            group
            for group in self._slots.queued_groups
            if (group.claimed or group.waiting[0].num_tokens < limit) and not group.suspended
        ]

    def admit_next(self, group: SequenceGroup, *, fcfs: bool) -> Sequence | None:
        """Start one more of the group's sequences, if it can get a slot and pages. One with a lease goes first."""
        sequence = group.claimed[0] if group.claimed else self._next_waiting(group, fcfs)
        if sequence is None:
            return None
        victim = None
        if not self._slots.has_free_slot:
            victim = self._slots.select_victim(group)
            if victim is None:
                return None
        if sequence.status is SequenceStatus.CLAIMED:
            self._outbox.update.handoff_seconds.append(time.time() - sequence.lease_issued)
        elif not self._allocate_pages(sequence, fcfs):
            return None
        if victim:
            self.preempt(victim)
        self._slots.assign_slot(sequence, self._clock())
        if self._has_shareable_work(sequence):
            self._prompts_in_prefill.add(sequence.prompt_hash)
        return sequence

    def preempt(self, sequence: Sequence) -> None:
        """Free its slot at once, and its pages when no step in flight can write to them.

        It is recomputed later. Its full blocks stay in the prefix cache until they are evicted.
        """
        self._outbox.update.preemptions += 1
        self._slots.preempt(sequence)
        if sequence.group.running:  # Otherwise the group would be readmitted first, and regain the slot or pages.
            sequence.group.move_to_back(self._clock())
        if not sequence.steps_in_flight:
            self.requeue(sequence)

    def requeue(self, sequence: Sequence) -> None:
        """Release a preempted sequence's pages, and put it at the front of its group's queue."""
        self._kv_cache.release(sequence)
        num_uncached = sequence.num_tokens - sequence.num_published_tokens
        self._slots.enqueue(sequence, SequenceStatus.WAITING, num_uncached, at_front=True)
        sequence.reset_for_recompute()

    def _length_limit(self, fcfs: bool) -> float:
        """Only sequences shorter than this may ask for pages, because each attempt is a round trip to the cache.

        A refusal ends admissions in the FCFS pass. The shortest-first pass may still try sequences of less than half
        the refused one's length, until the cache refuses one of those too.
        """
        if fcfs and self.num_refusals:
            return 0
        return self._max_len_after_refusal

    def _next_waiting(self, group: SequenceGroup, fcfs: bool) -> Sequence | None:
        for sequence in group.waiting:
            if not self._should_wait_for_duplicate(sequence):
                return sequence if sequence.num_tokens < self._length_limit(fcfs) else None
        return None

    def _has_shareable_work(self, sequence: Sequence) -> bool:
        """Whether it has yet to compute a full block or prompt logprobs, which a duplicate prompt could reuse."""
        has_block_left = sequence.num_computed_tokens + self._kv_cache.block_tokens < len(sequence.job.prompt)
        return sequence.needs_prompt_logprobs or has_block_left

    def _should_wait_for_duplicate(self, sequence: Sequence) -> bool:
        """Whether a running sequence is prefilling the same prompt, and this one can reuse the result."""
        if sequence.needs_prompt_logprobs:
            can_reuse = sequence.repeats_prompt  # Prompt logprobs are shared only within a request.
        else:
            can_reuse = sequence.max_cached_tokens >= self._kv_cache.block_tokens
        return can_reuse and sequence.prompt_hash in self._prompts_in_prefill

    def _allocate_pages(self, sequence: Sequence, fcfs: bool) -> bool:
        is_first_admission = sequence.num_cached_tokens is None
        if not self._kv_cache.admit(sequence, join_queue=fcfs):
            self.num_refusals += 1
            self._max_len_after_refusal = sequence.num_tokens / 2 if fcfs else 0
            if sequence.group.running:  # Requests that have nothing running go first.
                sequence.group.move_to_back(self._clock())
            return False
        if is_first_admission:
            self._outbox.update.prefix_queries += len(sequence.job.prompt)
            self._outbox.update.prefix_hits += sequence.num_cached_tokens or 0
        return True
