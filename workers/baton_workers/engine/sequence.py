"""A job's state while the engine has it."""

from enum import Enum, auto

import numpy as np

from baton_workers.cache.keys import digest
from baton_workers.cache.pools import Pages
from baton_workers.engine.interface import Constraint, Job, Logprob, Output, finish_reason
from baton_workers.engine.step import Chunk, NewRow

NO_TOKENS = np.empty(0, np.int32)


class Status(Enum):
    ARRIVING = auto()  # its lease is being claimed, or its grammar compiled
    WAITING = auto()  # for pages and a row
    ADOPTED = auto()  # it has a lease's pages, and waits for a row
    RUNNING = auto()
    ENDED = auto()


class Sequence:
    """Along its tokens, published <= verified <= reserved <= room."""

    def __init__(self, number: int, choice: int, job: Job) -> None:
        self.number = number  # also the cache's name for its pages, and its place in the order of arrival
        self.choice, self.job = choice, job
        self.status = Status.ARRIVING
        self.digest = digest(job.cache_salt, job.prompt)
        self.constraint: Constraint | None = None

        self.known = len(job.prompt) + len(job.generated)
        self.limit = self.known + 1 if job.hand_off else max(len(job.prompt) + job.max_tokens, self.known + 1)
        self.tokens = np.empty(self.limit, np.int32)
        self.tokens[: len(job.prompt)] = job.prompt
        self.tokens[len(job.prompt) : self.known] = job.generated

        self.published = 0  # tokens whose blocks the prefix index has been offered
        self.verified = 0  # tokens whose rows in the cache are final
        self.reserved = 0  # and those that the steps in flight may write
        self.room = 0  # tokens that its pages cover in every pool
        self.steps_in_flight = 0
        self.draws_in_flight = 0

        self.row = -1  # while it is RUNNING
        self.row_is_new = False  # the runner has not been told of it
        self.new_pages: list[Pages] = []  # nor of these
        self.decoding = False  # the runner has its last token

        self.lease_issued = 0.0  # if it adopted one
        self.cached_tokens: int | None = None
        self.prompt_logprobs: list[Logprob] | None = [] if job.prompt_logprobs else None  # until they are delivered

    def backlog(self, width: int) -> int:
        """Tokens that could be scheduled now. Each draw in flight brings at least one."""
        if self.known + self.draws_in_flight >= self.limit:
            return 0
        return width if self.decoding else self.known - self.reserved

    @property
    def reusable(self) -> int:
        """Tokens that may come from the cache. The last is computed for its logits, and prompt logprobs need all."""
        return self.known - 1 if self.prompt_logprobs is None else 0

    def new_row(self) -> NewRow:
        job, prompt_end = self.job, len(self.job.prompt)
        first_stop = prompt_end + job.min_tokens
        return NewRow(
            row=self.row,
            length=self.verified,
            sampling=job.sampling,
            logprobs=job.logprobs,
            prompt=job.prompt if job.sampling.repetition_penalty != 1 else NO_TOKENS,
            answer=self.tokens[prompt_end : self.known] if job.sampling.penalises else NO_TOKENS,
            stop_tokens=list(job.stop_tokens) if self.known < first_stop else [],
            first_stop=first_stop,
            constrained=self.constraint is not None,
        )

    def next_chunk(self, count: int) -> Chunk:
        start, end = self.reserved, self.reserved + count
        targets = NO_TOKENS if self.prompt_logprobs is None else self.job.prompt[start + 1 : end + 1]
        return Chunk(self.row, start, self.tokens[start:end], end == self.known, targets)

    def append(self, token: int, logprob: Logprob | None) -> Output:
        job = self.job
        self.tokens[self.known] = token
        self.known += 1
        cached_tokens, prompt_logprobs = self.cached_tokens or 0, self.prompt_logprobs
        self.prompt_logprobs = None
        if job.max_tokens == 0:
            return Output(self.choice, None, "length", cached_tokens, None, prompt_logprobs)
        finish = finish_reason(token, self.known - len(job.prompt), job.stop_tokens, job.max_tokens)
        if job.hand_off and not finish:
            return Output(self.choice, token, "hand_off", cached_tokens, logprob, prompt_logprobs)
        if self.constraint and not finish:
            self.constraint.advance(token)
        return Output(self.choice, token, finish, cached_tokens, logprob, prompt_logprobs)

    def forget_pages(self) -> None:
        self.published = self.verified = self.reserved = self.room = 0
        self.new_pages, self.decoding = [], False
        if self.prompt_logprobs:
            self.prompt_logprobs = []
