"""The jobs that were submitted together. Steps, seats and places in line are shared among these, not sequences."""

import math
from collections import deque

from baton_workers.engine.interface import Job
from baton_workers.engine.sequence import Sequence

PRIORITY_SECONDS = 10.0


def handicap(priority: int) -> float:
    """The seconds of waiting that make up for a priority. It grows slowly, so that no value starves anybody."""
    return math.copysign(PRIORITY_SECONDS * math.log2(1 + abs(priority)), priority)


class Request:
    def __init__(self, first: int, jobs: list[Job], now: float) -> None:
        self.first, self.priority = first, jobs[0].priority
        self.arrived = now
        self.turn = now + handicap(self.priority)  # the earliest goes first, so waiting outweighs any priority at last
        self.live = 0  # sequences that have not ended
        self.paused = False  # its client does not read
        self.has_leases = False

        self.seated: list[Sequence] = []
        self.adopted: deque[Sequence] = deque()
        self.waiting: deque[Sequence] = deque()
        self.queued_tokens = 0  # that the adopted and the waiting are expected to compute before they draw

    @property
    def is_queued(self) -> bool:
        return bool(self.adopted or self.waiting)

    def go_to_back(self, now: float) -> None:
        """As if its client had sent the rest of it just now."""
        self.turn = max(self.turn, now + handicap(self.priority))

    def share_scores(self, scorer: Sequence) -> None:
        """A prompt is scored and reported once. Its other choices can then start from its cached pages."""
        for sequence in self.waiting:
            if sequence.scoring and sequence.digest == scorer.digest:
                sequence.scoring = False


def sequences_of(first: int, jobs: list[Job], now: float) -> list[Sequence]:
    request, digests = Request(first, jobs, now), set()
    sequences: list[Sequence] = []
    for choice, job in enumerate(jobs):
        sequence = Sequence(first + choice, choice, job, request)
        if sequences and job.prompt is sequences[-1].job.prompt and job.cache_salt == sequences[-1].job.cache_salt:
            sequence.digest = sequences[-1].digest
        sequence.repeats_prompt = sequence.digest in digests
        digests.add(sequence.digest)
        sequences.append(sequence)
    return sequences
