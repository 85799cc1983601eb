"""Choosing the next token."""

from typing import NamedTuple, Protocol

import torch


class Draw(NamedTuple):
    """One value for each row of logits."""

    temperature: torch.Tensor  # float32; 0 takes the first of the largest logits
    top_k: torch.Tensor  # int32; 0 is off
    top_p: torch.Tensor  # float32; 1 is off
    min_p: torch.Tensor  # float32; 0 is off
    seed: torch.Tensor  # int64
    position: torch.Tensor  # int32


class Sampler(Protocol):
    name: str

    def __call__(self, logits: torch.Tensor, draw: Draw) -> torch.Tensor:
        """int32 [rows] tokens from float32 `logits` [rows, vocabulary], which may hold -inf and are left unchanged.

        Temperature applies first, then top-k, top-p and min-p. The draw is Gumbel-max with noise hashed from
        (seed, position, token), so a row's result depends on that row alone. Can be captured in a graph.
        """
