"""How one step's token budget is split among decoding sequences and prefill chunks."""

import heapq
from collections import defaultdict
from collections.abc import Container
from typing import NamedTuple

from baton_kernels.arithmetic import ceil_div
from baton_workers.engine.admission import SequenceAdmitter
from baton_workers.engine.sequence import Sequence, SequenceGroup, SequenceStatus
from baton_workers.engine.slots import SlotTable

SortKey = tuple[float, ...]  # The lowest goes first. It ends in the group's id, so no two are equal.


class ScheduledSequence(NamedTuple):
    """What one sequence computes in a step."""

    sequence: Sequence
    num_tokens: int
    is_decode: bool
    do_sample: bool  # False for every prefill chunk but the last.


class TokenBudget:
    """Schedules one step. Decoding sequences come first, and chunked prefill gets the remaining tokens in two passes.

    Half go first come first served (FCFS, by priority key), so that no prompt starves. The rest go shortest first, so
    that a short prompt does not wait for a long one. Among prompts of similar length, both passes pick the oldest.
    A queued sequence is admitted only when there are tokens left for it.
    """

    def __init__(self, slots: SlotTable, admitter: SequenceAdmitter, decode_query_len: int, now: float) -> None:
        """`decode_query_len` is the tokens that each decoding sequence computes: its last token and its drafts."""
        self._slots, self._admitter, self._decode_query_len, self._now = slots, admitter, decode_query_len, now
        # The running sequences that have tokens left to prefill.
        self._prefills: defaultdict[SequenceGroup, list[Sequence]] = defaultdict(list)
        self._chunk_sizes: defaultdict[Sequence, int] = defaultdict(int)

    def schedule(self, budget: int) -> list[ScheduledSequence]:
        """Returns the runner's batch order: decodes, then chunks of one token, then longer chunks."""
        decodes = self.schedule_decodes(budget)
        budget -= self._decode_query_len * len(decodes)
        budget -= self._schedule_prefills(ceil_div(budget, 2), fcfs=True)
        self._schedule_prefills(budget, fcfs=False)
        chunks = [
            ScheduledSequence(sequence, size, is_decode=False, do_sample=not self._tokens_left(sequence))
            for sequence, size in self._chunk_sizes.items()
        ]
        chunks.sort(key=lambda chunk: chunk.num_tokens > 1)
        # An admission may have preempted a sequence that was scheduled earlier in this step.
        return [item for item in decodes + chunks if item.sequence.status is SequenceStatus.RUNNING]

    def schedule_decodes(self, budget: int, excluded: Container[Sequence] = ()) -> list[ScheduledSequence]:
        self._admitter.begin_step()
        decodes = [item for item in self._collect_running() if item.sequence not in excluded]
        return decodes[: budget // self._decode_query_len]

    def _collect_running(self) -> list[ScheduledSequence]:
        """Return the running sequences that can decode, and record those that are still in prefill."""
        decodes = []
        for sequence in self._slots.running:
            if sequence.group.suspended or sequence.is_loading:
                continue
            if not sequence.is_decoding:
                self._prefills[sequence.group].append(sequence)
            elif sequence.can_sample:
                decodes.append(ScheduledSequence(sequence, self._decode_query_len, True, True))
        return decodes

    def _schedule_prefills(self, budget: int, *, fcfs: bool) -> int:
        """Hand out up to `budget` tokens, one prompt at a time. Returns how many were used."""
        if not budget:
            return 0
        left, heap = budget, self._candidate_heap(fcfs)
        while left and heap:
            _, group = heapq.heappop(heap)
            num_refusals = self._admitter.num_refusals
            if sequence := self._next_prefill(group, fcfs):
                left -= self._extend_chunk(sequence, left)
                heapq.heappush(heap, (self._sort_key(group, fcfs), group))
            elif self._admitter.num_refusals > num_refusals or not self._slots.has_slot_or_victim:
                heap = self._candidate_heap(fcfs)  # Pages or slots have run out, which rules out most candidates.
        return budget - left

    def _candidate_heap(self, fcfs: bool) -> list[tuple[SortKey, SequenceGroup]]:
        """The groups that have a prefill running, or that may be able to start one."""
        groups = {group for group, prefills in self._prefills.items() if prefills}
        groups.update(self._admitter.candidates(fcfs=fcfs))
        heap = [(self._sort_key(group, fcfs), group) for group in groups]
        heapq.heapify(heap)
        return heap

    def _sort_key(self, group: SequenceGroup, fcfs: bool) -> SortKey:
        if fcfs:
            return group.priority_key, group.group_id
        num_tokens = group.num_queued_tokens + sum(map(self._tokens_left, self._prefills.get(group, ())))
        # Lengths are rounded up to a power of two, so that similar prompts finish one by one and do not interleave.
        length_bucket = (num_tokens - 1).bit_length()
        return group.priority, length_bucket, group.priority_key, group.group_id

    def _next_prefill(self, group: SequenceGroup, fcfs: bool) -> Sequence | None:
        """The group's first unfinished prefill. If it has none, try to admit one."""
        prefills = self._prefills[group]
        while prefills and prefills[0].status is not SequenceStatus.RUNNING:  # It was preempted in this step.
            del prefills[0]
        if not prefills:
            sequence = self._admitter.admit_next(group, fcfs=fcfs)
            if sequence and not sequence.is_loading:
                prefills.append(sequence)
        return prefills[0] if prefills else None

    def _extend_chunk(self, sequence: Sequence, budget: int) -> int:
        group, num_tokens = sequence.group, min(self._tokens_left(sequence), budget)
        self._chunk_sizes[sequence] += num_tokens
        if not self._tokens_left(sequence):
            self._prefills[group].remove(sequence)
            if group.is_queued:  # Round robin: other requests go before this one's next prompt.
                group.move_to_back(self._now)
        return num_tokens

    def _tokens_left(self, sequence: Sequence) -> int:
        return sequence.num_tokens - sequence.num_launched_tokens - self._chunk_sizes.get(sequence, 0)
