"""The messages between a worker's front end and its engine process. The front end assigns the sequence ids."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from msgspec import Struct

from baton_protocol.errors import ApiError
from baton_workers.engine.interface import DrainState, Job, Output


class Submit(Struct, tag=True):
    first_seq_id: int  # The jobs have consecutive ids from here on. It is also the id of their group.
    jobs: list[Job]  # To save bytes, an empty prompt stands for the previous job's prompt and grammar.
    log_id: str

    @classmethod
    def of(cls, first_seq_id: int, jobs: Sequence[Job], log_id: str) -> "Submit":
        sent = [jobs[0]]
        for previous, job in pairwise(jobs):
            repeats = job.prompt is previous.prompt and job.grammar == previous.grammar
            sent.append(replace(job, prompt=job.prompt[:0], grammar=None) if repeats else job)
        return cls(first_seq_id, sent, log_id)

    def expand_jobs(self) -> list[Job]:
        jobs: list[Job] = []
        for job in self.jobs:
            jobs.append(job if len(job.prompt) else replace(job, prompt=jobs[-1].prompt, grammar=jobs[-1].grammar))
        return jobs


class Abort(Struct, tag=True):
    """End a job. If it has been handed off already, end its lease."""

    seq_id: int


class EndLeases(Struct, tag=True):
    request_id: str


class Suspend(Struct, tag=True):
    """Stop scheduling a request, because its client is not reading its outputs."""

    group_id: int


class Resume(Struct, tag=True):
    group_id: int


class SetDrainState(Struct, tag=True):
    """Report how far this DP rank's graceful shutdown has come."""

    drain_state: DrainState


Command = Submit | Abort | EndLeases | Suspend | Resume | SetDrainState


class Failure(Struct):
    seq_id: int
    status: int
    message: str
    param: str | None
    code: str | None

    @classmethod
    def of(cls, seq_id: int, error: ApiError) -> "Failure":
        return cls(seq_id, error.status, error.message, error.param, error.code)

    def error(self) -> ApiError:
        return ApiError(self.status, self.message, param=self.param, code=self.code)


class Update(Struct, omit_defaults=True):
    """Outputs and counters since the previous update. It is also the heartbeat, so several are sent each second."""

    outputs: list[tuple[int, Output]] = []  # each with its sequence id
    failures: list[Failure] = []
    running: int = 0
    preemptions: int = 0
    prefix_queries: int = 0  # Queries and hits are both counted in tokens.
    prefix_hits: int = 0
    draft_tokens: int = 0  # draft tokens that were verified
    accepted_tokens: int = 0
    handoff_seconds: list[float] = []  # for each claimed sequence, from the making of its lease until it got a slot
    drain_state: DrainState = DrainState.SERVING  # the combined state of all DP ranks


class Outbox:
    """The next `Update`, which the scheduler and the admitter both write to."""

    def __init__(self) -> None:
        self.update = Update()

    def take(self, running: int) -> Update:
        update, self.update = self.update, Update()
        update.running = running
        return update
