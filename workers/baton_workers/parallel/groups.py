"""The groups of ranks that share a worker's model, by what they split."""

from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from baton_kernels.arithmetic import ceil_div


@dataclass(frozen=True)
class Group:
    """One rank's view of a group. Sizing a model takes only `rank` and `size`, and a single rank needs no `handle`."""

    rank: int = 0
    size: int = 1
    handle: dist.ProcessGroup | None = None

    def share(self, total: int, unit: int = 1) -> range:
        """This rank's part of `total`, cut at multiples of `unit`. No rank has more units than the first."""
        units = ceil_div(total, unit)
        start = ceil_div(units * self.rank, self.size) * unit
        stop = ceil_div(units * (self.rank + 1), self.size) * unit
        return range(start, min(stop, total))

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        """The sum of every rank's `x`, which may be overwritten."""
        if self.size > 1:
            x = x.contiguous()
            dist.all_reduce(x, group=self.handle)
        return x

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier(self.handle)

    def gather_rows(self, x: torch.Tensor) -> torch.Tensor:
        """Every rank's `x`, one below the other. They have the same shape."""
        rows = x.new_empty((self.size * len(x), *x.shape[1:]))
        dist.all_gather(list(rows.chunk(self.size)), x.contiguous(), group=self.handle)
        return rows

    def all_gather(self, x: torch.Tensor, total: int) -> torch.Tensor:
        """[rows, total] from each rank's columns `share(total)`."""
        if self.size == 1:
            return x
        widths = [len(Group(rank, self.size).share(total)) for rank in range(self.size)]
        padded = torch.nn.functional.pad(x, (0, widths[0] - x.shape[1])).contiguous()
        parts = x.new_empty((self.size, *padded.shape))
        dist.all_gather(list(parts), padded, group=self.handle)
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)


@dataclass(frozen=True)
class Groups:
    tensor: Group = field(default_factory=Group)  # splits the heads, the dense MLPs and the vocabulary
    experts: Group = field(default_factory=Group)  # splits the routed experts
    hosts: Group = field(default_factory=Group)  # every rank, for tensors in the host's memory
    whole_experts: bool = False  # a rank has some experts whole, and not a slice of each

    @classmethod
    def tensor_parallel(cls, rank: int, size: int, whole_experts: bool = False) -> "Groups":
        """For sizing. Every rank computes every token, so the same ranks split everything."""
        everyone = Group(rank, size)
        return cls(tensor=everyone, experts=everyone, whole_experts=whole_experts)
