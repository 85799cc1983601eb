"""A job's state while the engine has it."""

import itertools
from collections import Counter
from collections.abc import Callable
from functools import cached_property

import numpy as np

from baton_protocol.errors import ApiError
from baton_workers.cache.keys import digest
from baton_workers.engine.interface import Job, Logprob, Output
from baton_workers.engine.step import DRAWN, Choose, Chunk, Shaping

GREEDY_BELOW = 1e-5  # dividing by a smaller temperature can overflow
BANNED = -1e9  # finite, so that a grammar which allows nothing else still wins

_holds = itertools.count()


class Sequence:
    """Along its tokens, computed <= scheduled <= known + drawing. The scheduler's one rule is to close those gaps."""

    def __init__(self, job: Job, choice: int, deliver: Callable[[Output | ApiError], None]) -> None:
        self.job, self.choice, self.deliver = job, choice, deliver
        self.digest = digest(job.cache_salt, job.prompt)
        self.known = len(job.prompt) + len(job.generated)
        self.limit = self.known + 1 if job.hand_off else max(len(job.prompt) + job.max_tokens, self.known + 1)
        self.tokens = np.empty(self.limit, np.int32)
        self.tokens[: len(job.prompt)], self.tokens[len(job.prompt) : self.known] = job.prompt, job.generated
        self.counts = Counter(job.generated)
        self.drawing = 0  # tokens that steps in flight will add
        self.scheduled = 0
        self.computed = 0
        self.in_flight = 0  # steps that may still write to its pages
        self.ended = False

        self.hold = next(_holds)  # the cache's name for `pages`; it also tells the order of arrival
        self.pages: list[int] = []
        self.published = 0  # leading pages whose keys the cache has
        self.row = -1
        self.pages_in_row = 0  # how many of `pages` the runner has been told of

        self.cached_tokens: int | None = None
        self.prompt_logprobs: list[Logprob] | None = [] if job.prompt_logprobs else None  # until they are delivered

        sampling = job.sampling
        self.penalised = bool(
            sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
        )
        temperature = sampling.temperature if sampling.temperature >= GREEDY_BELOW else 0.0
        self._choose = Choose(temperature, sampling.top_k, sampling.top_p, sampling.min_p, sampling.seed % 2**63, None)

    @property
    def backlog(self) -> int:
        """Tokens that could be scheduled now."""
        return 0 if self.known + self.drawing >= self.limit else self.known + self.drawing - self.scheduled

    @property
    def reusable(self) -> int:
        """Tokens that may come from the cache. The last is computed for its logits, and prompt logprobs need all."""
        return self.known - 1 if self.prompt_logprobs is None else 0

    @property
    def needs_last_token(self) -> bool:
        """Whether its next draw cannot be planned until the one in flight has been read."""
        return self.drawing > 0 and (self.penalised or self.job.constraint is not None)

    def next_chunk(self, count: int) -> Chunk:
        start, end = self.scheduled, self.scheduled + count
        tokens = [DRAWN] if self.drawing else self.tokens[start:end].tolist()
        choose = None
        if end == self.known + self.drawing:
            shaping = self._shaping()
            choose = self._choose._replace(shaping=shaping) if shaping else self._choose
        targets = self.job.prompt[start + 1 : end + 1].tolist() if self.prompt_logprobs is not None else []
        self.scheduled, self.drawing, self.in_flight = end, self.drawing + bool(choose), self.in_flight + 1
        return Chunk(self.row, start, tokens, choose, self.job.logprobs, targets)

    def append(self, token: int, logprob: Logprob | None) -> Output:
        job = self.job
        self.tokens[self.known] = token
        self.known += 1
        self.counts[token] += 1
        output = Output(self.choice, token, None, self.cached_tokens or 0, logprob, self.prompt_logprobs)
        self.prompt_logprobs = None
        if job.max_tokens == 0:
            return output._replace(token=None, logprob=None, finish="length")
        if token in job.stop_tokens:
            return output._replace(finish="stop")
        if self.known - len(job.prompt) >= job.max_tokens:
            return output._replace(finish="length")
        if job.hand_off:
            return output._replace(finish="hand_off")
        if job.constraint:
            job.constraint.advance(token)
        return output

    def forget_pages(self) -> None:
        self.pages = []
        self.published = self.pages_in_row = self.scheduled = self.computed = 0
        if self.prompt_logprobs:
            self.prompt_logprobs = []

    @cached_property
    def _prompt_vocabulary(self) -> list[int]:
        return np.unique(self.job.prompt).tolist()

    def _shaping(self) -> Shaping | None:
        job, sampling = self.job, self.job.sampling
        too_early = self.known + self.drawing - len(job.prompt) < job.min_tokens
        mask = job.constraint.allowed() if job.constraint else None
        if not (self.penalised or sampling.logit_bias or too_early or mask is not None):
            return None
        biases = dict(sampling.logit_bias)
        if sampling.presence_penalty or sampling.frequency_penalty:
            for token, count in self.counts.items():
                biases[token] = biases.get(token, 0) - sampling.presence_penalty - sampling.frequency_penalty * count
        if too_early:
            biases |= dict.fromkeys(job.stop_tokens, BANNED)
        repeated = [*self._prompt_vocabulary, *self.counts] if sampling.repetition_penalty != 1 else []
        bits = None if mask is None else mask.tobytes()
        return Shaping(repeated, sampling.repetition_penalty, list(biases), list(biases.values()), bits)
