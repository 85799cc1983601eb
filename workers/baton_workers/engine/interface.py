"""What the HTTP side asks of the engine. Token ids go in and token ids come out; text never reaches it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from baton_protocol.cluster import CacheInfo


@dataclass(frozen=True)
class Sampling:
    seed: int = 0  # any integer; taken modulo 2**63
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)


class Constraint(Protocol):
    """A grammar's state. Once a job is submitted, only the engine's thread calls it."""

    def allowed(self) -> NDArray[np.int32] | None:
        """The next token's bit mask (token t is bit t % 32 of word t // 32), or None if any token will do."""

    def advance(self, token: int) -> None: ...


@dataclass(frozen=True)
class Job:
    """One choice of one request. Every id in it has been checked against the vocabulary."""

    request_id: str  # names the job's leases, and need not be unique to the job
    prompt: NDArray[np.int32]  # at least one token
    max_tokens: int  # counts `generated`; may be 0. The prompt and these fit the engine's `max_model_len`
    sampling: Sampling = field(default_factory=Sampling)
    generated: tuple[int, ...] = ()  # tokens that another worker made; `constraint` has already taken them
    stop_tokens: frozenset[int] = frozenset()  # end the job, and cannot be drawn before `min_tokens`
    min_tokens: int = 0
    logprobs: int | None = None  # how many alternatives to report beside each token
    prompt_logprobs: bool = False
    constraint: Constraint | None = None
    cache_salt: str = ""
    hand_off: bool = False  # stop after one token, and lease the prompt's pages if the answer goes on
    lease: str | None = None  # pages to adopt. If it is stale, the prompt is computed again


class Logprob(NamedTuple):
    """From the model's own logits, before penalties, masks and temperature."""

    value: float
    top: list[tuple[int, float]]


class Output(NamedTuple):
    choice: int  # the job's place in the list that was submitted
    token: int | None  # None only if `max_tokens` is 0
    finish: Literal["stop", "length", "hand_off"] | None
    cached_tokens: int  # prompt tokens that the prefix cache supplied; adopted pages do not count
    logprob: Logprob | None = None
    prompt_logprobs: list[Logprob] | None = None  # with the first output: one for each prompt token but the first
    lease: str | None = None  # when `finish` is "hand_off"


class Generation(Protocol):
    """Submitted jobs. Outputs pile up here, so a slow reader holds nobody back."""

    async def outputs(self) -> list[Output]:
        """Wait for the outputs not yet read. Empty once every job has ended. Raises `ApiError` if a job failed."""

    def stop(self, choice: int) -> None:
        """End one job early, as at a stop string. It gives no more outputs, and its lease, if any, is released."""

    def close(self) -> None:
        """End the jobs that still run. Leases that were handed out stay."""


class Load(NamedTuple):
    running: int
    waiting: int
    stuck: bool


class Engine(Protocol):
    """Called from the event loop. No method blocks."""

    vocab_size: int
    max_model_len: int
    max_running: int
    backends: dict[str, str]
    fingerprint: dict[str, str]

    def submit(self, jobs: Sequence[Job]) -> Generation:
        """Queue all of the jobs, or raise a 429 `ApiError`. Jobs with one prompt share its computation."""

    def release(self, request_id: str) -> None:
        """End a request's hand-off jobs and release its leases."""

    async def cached_tokens(self, prompt: NDArray[np.int32], cache_salt: str) -> int:
        """How much of the prompt this worker's cache holds now."""

    async def cache_info(self) -> CacheInfo: ...

    def load(self) -> Load: ...
