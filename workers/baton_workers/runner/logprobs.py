"""Log-probabilities, computed on the device for those who ask."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from baton_workers.engine.interface import Logprob
from baton_workers.runner.copies import download

TILE_ROWS = 256  # rows of logits held at one time for a prompt's log-probabilities


class Scores(NamedTuple):
    """Of some tokens, on their way to the host."""

    own: torch.Tensor  # [tokens]
    best_tokens: torch.Tensor  # [tokens, alternatives]
    best_values: torch.Tensor

    def read(self) -> list[Logprob]:
        columns = self.own.tolist(), self.best_tokens.tolist(), self.best_values.tolist()
        return [
            Logprob(own, list(zip(tokens, values, strict=True))) for own, tokens, values in zip(*columns, strict=True)
        ]


def score(logits: torch.Tensor, tokens: torch.Tensor, alternatives: int) -> Scores:
    logprobs = logits.log_softmax(1)
    best = logprobs.topk(min(alternatives, logprobs.shape[1]))
    own = logprobs.gather(1, tokens.long()[:, None])[:, 0]
    return Scores(download(own), download(best.indices), download(best.values))


def score_prompt(
    logits_of: Callable[[torch.Tensor], torch.Tensor], hidden: torch.Tensor, targets: torch.Tensor, alternatives: int
) -> list[Scores]:
    """Of `targets`, which follow the leading rows of `hidden`, tile by tile."""
    tiles = zip(hidden[: len(targets)].split(TILE_ROWS), targets.split(TILE_ROWS), strict=True)
    return [score(logits_of(rows), tokens, alternatives) for rows, tokens in tiles]
