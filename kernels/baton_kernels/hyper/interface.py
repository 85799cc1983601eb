"""Hyper-connections: a residual of several streams, which each block reads, mixes and writes by learned shares.

`streams` is [tokens, n, hidden]. A token's result depends on nothing but its own streams.
"""

from typing import NamedTuple, Protocol

import torch


class Connection(NamedTuple):
    """Gives the logits `matrix @ rms(flat streams) * scale + base`: n to read by, n to write by, and n * n to mix by.

    All three tensors are float32. After the last block there are only the first n logits, and one scale.
    """

    matrix: torch.Tensor  # [logits, n * hidden]
    scale: torch.Tensor  # [3]: one for each kind of logit
    base: torch.Tensor  # [logits]
    norm_eps: float
    eps: float
    sinkhorn_rounds: int


class Shares(NamedTuple):
    """float32. Stream j becomes `write[j] * y + sum over i of mix[i, j] * stream i`."""

    write: torch.Tensor  # [tokens, n]
    mix: torch.Tensor  # [tokens, n, n]


class HyperOps(Protocol):
    name: str

    def read(self, streams: torch.Tensor, connection: Connection) -> tuple[torch.Tensor, Shares]:
        """A block's input [tokens, hidden], which is the streams weighted by sigmoid + eps, and its shares.

        `write` is twice a sigmoid. `mix` is a softmax of each row, plus eps. Its columns are then divided by their
        sums plus eps, and in each further Sinkhorn round first its rows and then its columns.
        """

    def write(self, streams: torch.Tensor, y: torch.Tensor, shares: Shares) -> torch.Tensor:
        """The streams after a block whose result is `y` [tokens, hidden]."""

    def merge(self, streams: torch.Tensor, connection: Connection) -> torch.Tensor:
        """What `read` gives first, from a connection that has no other logits."""
