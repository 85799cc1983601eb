"""Sequence parallelism: between sublayers, each TP rank has the residual streams of only its share of the tokens.

Hyper-connections are bound by memory, and under plain tensor parallelism every rank computes them for every token. A
large step therefore replaces each sublayer's all-reduce by a reduce-scatter before them and an all-gather after them.
Attention's input projections are not sharded, so they too run before the all-gather.
"""

from dataclasses import dataclass

import torch

from baton_kernels.gemm.interface import Activations
from baton_workers.parallel.groups import Group

MIN_TOKENS = 1024  # In a smaller step, the latency of a second collective is about what the ranks would save.


@dataclass(frozen=True)
class ResidualLayout:
    """Which tokens' residual streams a rank has. In this base class, every rank has them all."""

    group: Group

    def reduce(self, partial: torch.Tensor) -> torch.Tensor:
        """Sum a sublayer's output over the ranks, and return this rank's rows."""
        return self.group.all_reduce(partial)

    def scatter(self, whole: torch.Tensor) -> torch.Tensor:
        """This rank's rows of a tensor that every rank has."""
        return whole

    def gather(self, rows: torch.Tensor) -> torch.Tensor:
        """The inverse of `scatter`."""
        return rows

    def gather_rows(self, own: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        """`gather(own)[indices]`."""
        return own.index_select(0, indices)

    def gather_input(self, x: Activations) -> Activations:
        return x


@dataclass(frozen=True)
class SequenceParallelLayout(ResidualLayout):
    """Each rank has an equal, contiguous share of the step's `tokens`, which are padded with zeros at their end."""

    tokens: int

    def reduce(self, partial: torch.Tensor) -> torch.Tensor:
        return self.group.reduce_scatter(partial)

    def scatter(self, whole: torch.Tensor) -> torch.Tensor:
        return self.group.pad_rows(whole).chunk(self.group.size)[self.group.rank]

    def gather(self, rows: torch.Tensor) -> torch.Tensor:
        return self.group.all_gather_rows(rows)[: self.tokens]

    def gather_rows(self, own: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        """Only the wanted rows cross the ranks. One rank has each of them, and the others add zeros."""
        rows = own.index_select(0, indices % len(own))
        is_others = indices // len(own) != self.group.rank
        return self.group.all_reduce(rows.masked_fill_(is_others.view(-1, *[1] * (own.dim() - 1)), 0))

    def gather_input(self, x: Activations) -> Activations:
        """Quantizing again is cheaper than gathering the fp8 copy too."""
        return Activations(self.gather(x.values))


def select_layout(group: Group, tokens: int, sequence_parallel: bool) -> ResidualLayout:
    if sequence_parallel and group.size > 1 and tokens >= MIN_TOKENS:
        return SequenceParallelLayout(group, tokens)
    return ResidualLayout(group)
