"""One rank's place in a tensor-parallel worker."""

from dataclasses import dataclass

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Shard:
    """The ranks are those of torch.distributed's default group. A single rank needs no group."""

    rank: int = 0
    size: int = 1

    def share(self, total: int, unit: int = 1) -> range:
        """This rank's part of `total`, cut at multiples of `unit`. No rank has more units than the first."""
        units = -(-total // unit)
        start, stop = (-(-units * rank // self.size) * unit for rank in (self.rank, self.rank + 1))
        return range(start, min(stop, total))

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        """The sum of every rank's `x`, which may be overwritten."""
        if self.size > 1:
            x = x.contiguous()
            dist.all_reduce(x)
        return x

    def all_gather(self, x: torch.Tensor, total: int) -> torch.Tensor:
        """[rows, total] from each rank's columns `share(total)`."""
        if self.size == 1:
            return x
        widths = [len(Shard(rank, self.size).share(total)) for rank in range(self.size)]
        parts = x.new_empty((self.size, len(x), widths[0]))
        dist.all_gather(list(parts), torch.nn.functional.pad(x, (0, widths[0] - x.shape[1])).contiguous())
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)
