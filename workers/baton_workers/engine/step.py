"""What the scheduler hands the runner, and what comes back. Plain data, so that other ranks can be sent a copy."""

from dataclasses import dataclass
from typing import NamedTuple

from baton_workers.engine.interface import Logprob


class Shaping(NamedTuple):
    """Changes to one row of logits before the draw, in this order."""

    repeated: list[int]  # pushed down by `repetition_penalty`
    repetition_penalty: float
    biased: list[int]
    biases: list[float]
    mask: bytes | None  # a bit for each token, lowest first; 0 forbids it


class Choose(NamedTuple):
    """How to draw the token that follows a chunk."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int
    shaping: Shaping | None


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence."""

    row: int  # the sequence's row in the runner's tables
    start: int  # the position of the first token
    tokens: list[int]  # `DRAWN` stands for the token that the row's previous step drew
    choose: Choose | None  # None while the sequence has more known tokens to compute
    logprobs: int | None  # how many alternatives to report
    targets: list[int]  # the prompt tokens that follow the leading `tokens`, if their logprobs are wanted


DRAWN = -1


class NewPages(NamedTuple):
    row: int
    first: int  # 0 starts the row afresh
    pages: list[int]


@dataclass(frozen=True)
class StepPlan:
    chunks: list[Chunk]  # those of one token come first
    new_pages: list[NewPages]


class ChunkResult(NamedTuple):
    token: int | None
    logprob: Logprob | None
    target_logprobs: list[Logprob]
