"""The scheduler's state for each job (`Sequence`) and for each request (`SequenceGroup`)."""

import math
from collections import deque
from enum import Enum, auto
from functools import cached_property

import numpy as np

from baton_workers.cache.keys import BlockHasher, PrefixHash, hash_prompt
from baton_workers.cache.pools import Pages
from baton_workers.engine.interface import Constraint, Job, Logprob, Output, finish_reason, pack_logprobs
from baton_workers.engine.step import Chunk, NewSequence, SequenceResult, StepPlan

NO_TOKENS = np.empty(0, np.int32)
PRIORITY_SECONDS = 10.0  # the waiting time that a priority of 1 is worth


class SequenceStatus(Enum):
    PREPARING = auto()  # Its lease is being claimed, or its grammar is being compiled.
    WAITING = auto()  # It needs pages and a slot.
    CLAIMED = auto()  # It has taken over the pages of a prefill worker's lease, and needs only a slot.
    RUNNING = auto()
    PREEMPTED = auto()  # It keeps its pages until its steps in flight complete, and is then WAITING again.
    FINISHED = auto()


class Sequence:
    """One job. Other modules read its fields, but change them only through the transitions below.

    At all times, num_published_tokens <= num_computed_tokens <= num_launched_tokens.
    """

    def __init__(self, seq_id: int, choice: int, job: Job, group: "SequenceGroup") -> None:
        self.seq_id = seq_id  # The cache process knows the sequence's pages by this id too.
        self.choice, self.job, self.group = choice, job, group
        self.status = SequenceStatus.PREPARING
        self.repeats_prompt = False  # An earlier sequence of its group has the same prompt.
        self.constraint: Constraint | None = None

        self.num_tokens = len(job.prompt) + len(job.generated)  # the prompt and the output so far
        self.max_len = self.num_tokens + 1  # the value of num_tokens at which it must stop
        if not job.hand_off:
            self.max_len = max(len(job.prompt) + job.max_tokens, self.max_len)

        self.num_published_tokens = 0  # tokens in the full blocks that have been added to the prefix cache
        self.num_computed_tokens = 0  # tokens whose KV is committed: their step has completed and accepted them
        self.num_launched_tokens = 0  # the computed tokens, plus those that steps in flight may write
        self.num_allocated_tokens = 0  # tokens that its pages cover in every pool
        self._prefix_hash = PrefixHash(job.cache_salt)  # continued each time that it publishes blocks
        self.steps_in_flight = 0
        self._samples_in_flight = 0

        self.num_queued_tokens = 0  # its contribution to its group's `num_queued_tokens`
        self.preemption_requested = False  # The cache asked for its pages while it was still PREPARING.

        self.slot = -1  # its index in the runner's per-sequence state, valid while it is RUNNING
        self._slot_is_new = False  # The runner has not been told about the slot yet.
        self._new_pages: list[Pages] = []  # pages that the runner has not been told about yet
        self.is_loading = False  # Some of its pages are still being copied from host memory or another cache.
        # For a model that skips layers in prefill: the ranges of positions whose KV is needed in every layer, in order.
        # All positions after the last range are needed too.
        self.needed_windows: list[range] = []
        self.is_decoding = False  # Its last prefill chunk has been scheduled, so its next step is a decode step.
        self.drafts: list[int] = []  # the draft tokens that follow its last token

        self.lease_issued = 0.0  # when the lease that it claimed was made, in wall-clock time
        self.num_cached_tokens: int | None = None  # its prefix cache hit, or None until it is first admitted
        self._queued_seconds: float | None = None  # how long it waited for its first slot
        self.needs_prompt_logprobs = job.prompt_logprobs
        self._prompt_logprobs: list[bytes] = []  # collected chunk by chunk, and sent with the first output

    @cached_property
    def prompt_hash(self) -> str:
        return hash_prompt(self.job.cache_salt, self.job.prompt)

    @cached_property
    def tokens(self) -> np.ndarray:
        """Allocated on first use, so that the waiting choices of a request share one copy of their prompt."""
        job, tokens = self.job, np.empty(self.max_len, np.int32)
        tokens[: len(job.prompt)] = job.prompt
        tokens[len(job.prompt) : len(job.prompt) + len(job.generated)] = job.generated
        return tokens

    @property
    def can_sample(self) -> bool:
        """Whether it can still be short of `max_len` after its steps in flight, which add at least a token each."""
        return self.num_tokens + self._samples_in_flight < self.max_len

    @property
    def max_cached_tokens(self) -> int:
        """The longest usable prefix cache hit. Sampling needs the last token's logits, and prompt logprobs need all."""
        return 0 if self.needs_prompt_logprobs else self.num_tokens - 1

    # Status transitions. `SlotTable` calls the four `mark_` methods, and keeps its queues in step with them.

    def set_constraint(self, constraint: Constraint) -> None:
        self.constraint = constraint

    def defer_preemption(self) -> None:
        self.preemption_requested = True

    def mark_queued(self, status: SequenceStatus, num_tokens_to_compute: int) -> None:
        self.status, self.num_queued_tokens = status, num_tokens_to_compute

    def mark_running(self, slot: int, now: float) -> None:
        self.status, self.slot, self._slot_is_new = SequenceStatus.RUNNING, slot, True
        if self._queued_seconds is None:
            self._queued_seconds = max(now - self.group.arrival_time, 0)

    def mark_preempted(self) -> None:
        self.status, self.preemption_requested = SequenceStatus.PREEMPTED, False

    def mark_finished(self) -> None:
        self.status = SequenceStatus.FINISHED

    # Page transitions, which `KVCacheManager` calls.

    def start_from_prefix(self, num_tokens: int, block_tokens: int, is_loading: bool = False) -> None:
        """It has been given pages that contain the KV of its first `num_tokens` tokens, or will once they load."""
        self.num_computed_tokens = self.num_launched_tokens = num_tokens
        self.num_published_tokens = num_tokens - num_tokens % block_tokens
        self.is_loading = is_loading
        if self.num_cached_tokens is None:
            self.num_cached_tokens = min(num_tokens, len(self.job.prompt))

    def start_from_lease(self, issued: float, block_tokens: int) -> None:
        """A prefill worker computed its prompt. That does not count as a prefix cache hit."""
        self.lease_issued, self.num_cached_tokens = issued, 0
        self.start_from_prefix(len(self.job.prompt), block_tokens)

    def set_needed_windows(self, windows: list[range]) -> None:
        self.needed_windows = windows

    def add_pages(self, pages: Pages, num_allocated_tokens: int) -> None:
        self._new_pages.append(pages)
        self.num_allocated_tokens = num_allocated_tokens

    def finish_loading(self) -> None:
        self.is_loading = False

    def fail_loading(self) -> None:
        """Its prefix cache hit never arrived, so the next admission measures the hit again."""
        self.num_cached_tokens = None

    def advance(self, num_tokens: int) -> None:
        self.num_computed_tokens += num_tokens

    def publish_full_blocks(self, hasher: BlockHasher) -> list[str]:
        """Return the keys of the blocks that have become full since the last call."""
        if self.num_computed_tokens - self.num_published_tokens < hasher.tokens:
            return []
        first_block = self.num_published_tokens // hasher.tokens
        keys = hasher.next_keys(self._prefix_hash, self.tokens, self.num_computed_tokens, first_block)
        self.num_published_tokens += len(keys) * hasher.tokens
        return keys

    def reset_for_recompute(self) -> None:
        """It was preempted and its pages have been released."""
        self.num_published_tokens = self.num_computed_tokens = self.num_launched_tokens = self.num_allocated_tokens = 0
        self._prefix_hash = PrefixHash(self.job.cache_salt)
        self._new_pages, self.is_decoding, self.is_loading = [], False, False
        if self.needs_prompt_logprobs:
            self._prompt_logprobs = []

    # Step transitions, which `Scheduler` calls.

    def schedule(self, plan: StepPlan, num_tokens: int, is_decode: bool, do_sample: bool) -> None:
        """Add its next `num_tokens` tokens to `plan`, along with a slot or pages that are new to the runner."""
        if self._slot_is_new:
            plan.new_sequences.append(self.as_new_sequence())
            self._slot_is_new = False
        if self._new_pages:
            plan.new_pages += [(self.slot, pages) for pages in self._new_pages]
            self._new_pages = []
        if is_decode:
            plan.decode_slots.append(self.slot)
        else:
            plan.chunks.append(self._next_chunk(num_tokens, do_sample))
        self.num_launched_tokens += num_tokens
        self.is_decoding = do_sample
        self.steps_in_flight += 1
        self._samples_in_flight += do_sample

    def complete_step(self, sampled: bool) -> None:
        self.steps_in_flight -= 1
        self._samples_in_flight -= sampled

    def record_result(self, result: SequenceResult, num_rejected_tokens: int) -> None:
        """Keep a step's prompt logprobs and new drafts, and roll back the positions of the drafts that it rejected."""
        if self.needs_prompt_logprobs:
            self._prompt_logprobs.append(pack_logprobs(result.target_logprobs))
        self.num_launched_tokens -= num_rejected_tokens
        self.drafts = result.drafts

    def append_token(self, token: int, logprob: Logprob | None) -> Output:
        job, prompt_logprobs = self.job, self._take_prompt_logprobs()
        self.tokens[self.num_tokens] = token
        self.num_tokens += 1
        cached_tokens, queued = self.num_cached_tokens or 0, self._queued_seconds or 0
        if job.max_tokens == 0:
            return Output(self.choice, None, "length", cached_tokens, None, prompt_logprobs, None, queued)
        finish = finish_reason(token, self.num_tokens - len(job.prompt), job.stop_tokens, job.max_tokens)
        if job.hand_off and not finish:
            return Output(self.choice, token, "hand_off", cached_tokens, logprob, prompt_logprobs, None, queued)
        if self.constraint and not finish:
            self.constraint.advance(token)
        return Output(self.choice, token, finish, cached_tokens, logprob, prompt_logprobs, None, queued)

    def hand_off_without_prefill(self) -> Output:
        """The output has no token and no lease, so the decode worker computes the prompt itself."""
        return Output(self.choice, None, "hand_off", 0, None, self._take_prompt_logprobs())

    def as_new_sequence(self) -> NewSequence:
        job, prompt_len = self.job, len(self.job.prompt)
        min_stop_position = prompt_len + job.min_tokens
        return NewSequence(
            slot=self.slot,
            max_computed_tokens=self.max_len - 1,
            tokens=self.tokens[: self.num_tokens],
            num_prompt_tokens=prompt_len,
            sampling=job.sampling,
            logprobs=job.logprobs,
            stop_tokens=list(job.stop_tokens) if self.num_tokens < min_stop_position else [],
            min_stop_position=min_stop_position,
            constrained=self.constraint is not None,
        )

    def _next_chunk(self, num_tokens: int, do_sample: bool) -> Chunk:
        start, end = self.num_launched_tokens, self.num_launched_tokens + num_tokens
        targets = self.job.prompt[start + 1 : end + 1] if self.needs_prompt_logprobs else NO_TOKENS
        next_token = 0 if do_sample else int(self.tokens[end])
        windows = tuple((window.start, window.stop) for window in self.needed_windows if window.stop > start)
        return Chunk(self.slot, start, self.tokens[start:end], do_sample, next_token, targets, windows)

    def _take_prompt_logprobs(self) -> list[bytes] | None:
        is_first_output = self.num_tokens == len(self.job.prompt) + len(self.job.generated)
        if not (self.job.prompt_logprobs and is_first_output):
            return None
        logprobs, self._prompt_logprobs, self.needs_prompt_logprobs = self._prompt_logprobs, [], False
        return logprobs


def priority_offset(priority: int) -> float:
    """The seconds that a priority adds to a request's arrival time. The logarithm keeps any value from starving it."""
    return math.copysign(PRIORITY_SECONDS * math.log2(1 + abs(priority)), priority)


class SequenceGroup:
    """The sequences of one request, one for each choice of each prompt.

    Tokens and slots are shared fairly among groups, not sequences, so a large `n` does not crowd out other requests.
    """

    def __init__(self, group_id: int, priority: int, now: float) -> None:
        self.group_id = group_id  # the id of its first sequence
        self.priority, self.arrival_time = priority, now
        # A virtual arrival time. The earliest goes first, so a long enough wait makes up for any priority.
        self.priority_key = now + priority_offset(priority)

        # `Scheduler` maintains these.
        self.num_unfinished = 0
        self.suspended = False  # Its client is not reading its outputs.
        self.has_leases = False  # Some of its sequences have been handed off with a lease.

        # `SlotTable` maintains these.
        self.running: list[Sequence] = []
        self.claimed: deque[Sequence] = deque()
        self.waiting: deque[Sequence] = deque()
        self.num_queued_tokens = 0  # what the claimed and waiting sequences are expected to compute before they sample

    @property
    def is_queued(self) -> bool:
        return bool(self.claimed or self.waiting)

    def move_to_back(self, now: float) -> None:
        """Order the rest of the request as if it had arrived `now`."""
        self.priority_key = max(self.priority_key, now + priority_offset(self.priority))

    def inherit_priority_key(self, priority_key: float) -> None:
        """After a handoff, the request keeps the position that it had on the prefill worker."""
        self.priority_key = min(self.priority_key, priority_key)

    def share_prompt_logprobs(self, source: Sequence) -> None:
        """`source` reports its prompt's logprobs for all choices, so the others can use the prefix cache."""
        for sequence in self.waiting:
            if sequence.needs_prompt_logprobs and sequence.prompt_hash == source.prompt_hash:
                sequence.needs_prompt_logprobs = False


def sequences_of(first_seq_id: int, jobs: list[Job], now: float) -> list[Sequence]:
    """Make the sequences of one request, with consecutive ids. A prompt that several choices share is hashed once."""
    group, prompt_hashes = SequenceGroup(first_seq_id, jobs[0].priority, now), set()
    sequences: list[Sequence] = []
    for choice, job in enumerate(jobs):
        sequence = Sequence(first_seq_id + choice, choice, job, group)
        if sequences and job.prompt is sequences[-1].job.prompt and job.cache_salt == sequences[-1].job.cache_salt:
            sequence.prompt_hash = sequences[-1].prompt_hash
        sequence.repeats_prompt = sequence.prompt_hash in prompt_hashes
        prompt_hashes.add(sequence.prompt_hash)
        sequences.append(sequence)
    return sequences
