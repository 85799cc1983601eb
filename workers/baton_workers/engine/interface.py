"""The engine as the HTTP front end sees it. Token ids go in and token ids come out. Text never reaches it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal, NamedTuple, Protocol

import numpy as np
from msgspec import msgpack
from numpy.typing import NDArray

from baton_protocol.cluster import CacheInfo

SEED_LIMIT = 2**63

Finish = Literal["stop", "length"]


@dataclass(frozen=True)
class SamplingParams:
    seed: int = 0  # below SEED_LIMIT
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


@dataclass(frozen=True)
class GrammarSpec:
    """A grammar as plain data, from which the engine's process makes a `Constraint`."""

    source: str  # empty if only `reasoning_budget` constrains the output
    param: str  # the request field to name in the error if the grammar is invalid
    in_reasoning: bool = False  # the grammar starts only once the reasoning has ended
    trigger: str = ""  # the text that starts a tool call. It also ends reasoning and free text.
    free_text: bool = False  # Until the trigger appears, the output is unconstrained and may end.
    reasoning_budget: int | None = None  # After this many tokens of reasoning, `</think>` is forced.


class Constraint(Protocol):
    """One job's grammar matcher. Each method may raise an `ApiError`, which fails the job."""

    def token_bitmasks(self, drafts: Sequence[int]) -> list[NDArray[np.int32] | None]:
        """Return the next token's bitmask, and then the one after each draft, up to the first draft that is invalid.

        Token t is bit t % 32 of word t // 32, and None allows any token. The matcher's state does not change.
        """

    def advance(self, token: int) -> None: ...


@dataclass(frozen=True)
class Job:
    """One choice of one request. Every token id in it has been checked against the vocabulary."""

    request_id: str  # identifies the job's leases. The choices of a request share it.
    prompt: np.ndarray  # int32, and at least one token
    max_tokens: int  # includes `generated`, and may be 0. With the prompt it is at most `max_model_len`.
    sampling: SamplingParams = field(default_factory=SamplingParams)
    generated: tuple[int, ...] = ()  # output tokens that another worker has already sampled
    stop_tokens: frozenset[int] = frozenset()  # They end the job, and cannot be sampled before `min_tokens`.
    min_tokens: int = 0
    logprobs: int | None = None  # how many top logprobs to report with each token
    prompt_logprobs: bool = False
    grammar: GrammarSpec | None = None
    cache_salt: str = ""
    priority: int = 0  # lower goes first. It is the same for all the jobs that are submitted together
    hand_off: bool = False  # Prefill only: sample one token and, unless that ends the job, lease out the pages.
    lease: str | None = None  # the ticket of a prefill worker's pages. If it is stale, the prompt is recomputed.
    # The lengths of the prompt's prefixes that other prompts are likely to start with, such as its system prompt.
    shared_prefixes: tuple[int, ...] = ()


def finish_reason(token: int | None, count: int, stop_tokens: frozenset[int], max_tokens: int) -> Finish | None:
    """Whether `token`, the `count`-th output token, ends the completion. The front end checks for stop strings."""
    if token in stop_tokens:
        return "stop"
    return "length" if count >= max_tokens else None


class Logprob(NamedTuple):
    """Computed from the raw logits, unless `--logprobs-mode` asks for an output token's processed logits."""

    value: float
    top: list[tuple[int, float]]
    rank: int = 0  # 1 for the most likely token. It is computed only for prompt tokens.


def pack_logprobs(logprobs: list[Logprob]) -> bytes:
    """Prompt logprobs are serialized chunk by chunk. Sending millions of objects at once would stall both processes."""
    return msgpack.encode(logprobs)


def unpack_logprobs(packs: Iterable[bytes]) -> Iterator[Logprob]:
    for pack in packs:
        yield from msgpack.decode(pack, type=list[Logprob])


class Output(NamedTuple):
    choice: int  # the job's index in the list that was submitted
    token: int | None  # None if `max_tokens` is 0, or if the job is handed off before any of it was computed
    finish: Literal[Finish, "hand_off"] | None
    cached_tokens: int  # prompt tokens that the prefix cache supplied; claimed pages do not count
    logprob: Logprob | None = None
    # Set in a job's first output, for every prompt token but the first, as `pack_logprobs` encodes them. The list may
    # be empty if an earlier output of the same request had them for the same prompt.
    prompt_logprobs: list[bytes] | None = None
    lease: str | None = None  # when `finish` is "hand_off"
    queued_seconds: float = 0  # from the job's arrival in the engine until it first got a slot


class OutputStream(Protocol):
    """The outputs of a request, which is suspended while they go unread, so a slow client delays no other."""

    async def outputs(self) -> list[Output]:
        """Wait for the outputs not yet read. Empty once every job has ended. Raises `ApiError` if a job failed."""

    def stop(self, choice: int) -> None:
        """End one job early, as at a stop string. It gives no more outputs, and its lease, if any, is released."""

    def close(self) -> None:
        """End the jobs that still run. Leases that were handed out stay."""


class EngineLoad(NamedTuple):
    running: int
    waiting: int
    stuck: bool  # The engine has sent no heartbeat for --stuck-seconds.


class DrainState(IntEnum):
    """The progress of a graceful shutdown. A DP group is draining once any rank is, and drained once all ranks are."""

    SERVING = 0
    DRAINING = 1
    DRAINED = 2


class Engine(Protocol):
    """Called from the event loop. No method blocks."""

    vocab_size: int
    max_model_len: int
    max_running: int
    backends: dict[str, str]
    fingerprint: dict[str, str]

    async def connect(self) -> None:
        """Called once, before any other method."""

    def submit(self, jobs: Sequence[Job]) -> OutputStream:
        """Queue all of the jobs, or raise a 429 `ApiError`. Jobs with one prompt share its computation."""

    def end_leases(self, request_id: str) -> None:
        """End a request's handoff jobs and its leases."""

    async def prefetch(self, request_id: str, cache_address: str) -> None:
        """Copy a request's pages from another cache as they are computed there, until this call is cancelled."""

    async def cached_tokens(self, prompt: NDArray[np.int32], cache_salt: str) -> int:
        """How many of the prompt's tokens are in this worker's prefix cache."""

    async def reset_prefixes(self) -> None: ...

    async def cache_info(self) -> CacheInfo: ...

    def load(self) -> EngineLoad: ...

    def sync_drain_state(self, own: DrainState) -> DrainState:
        """Report this rank's state to the other DP ranks. Returns the last known state of the whole DP group."""
