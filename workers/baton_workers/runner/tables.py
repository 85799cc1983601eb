"""Where pages lie: the one place that turns a sequence's page numbers into the tables that kernels read."""

from collections.abc import Sequence

import numpy as np
import torch

from baton_kernels.arithmetic import round_up
from baton_workers.cache.pools import PageRun, Pages, Pool
from baton_workers.runner.copies import upload

NO_PAGE = -1
WIDTH_STEP = 16  # so that every row of a table is aligned alike, and no kernel is compiled a second time


class _PoolTable:
    """A page keeps its layers side by side, so a layer's parts of two neighbouring pages lie `layers` parts apart.

    The table therefore holds `page * layers`, and each layer sees the memory from its own part of page 0 on. One
    table then serves every layer, and changes only when a sequence gets a page.
    """

    def __init__(self, pool: Pool, memory: torch.Tensor, rows: int, context: int) -> None:
        parts = memory.view(-1, pool.layer_bytes)
        width = round_up(pool.pages_for(context), WIDTH_STEP)
        self.layers = {layer: parts[place:] for place, layer in enumerate(pool.layers)}
        self.table = torch.full((rows, width), NO_PAGE, dtype=torch.int32, device=memory.device)

    def write(self, runs: list[tuple[int, PageRun]]) -> None:
        width = self.table.shape[1]
        places = np.concatenate([np.arange(len(run.pages)) + row * width + run.first for row, run in runs])
        entries = np.concatenate([np.array(run.pages, np.int32) for _, run in runs]) * len(self.layers)
        self.table.view(-1).index_copy_(0, *upload(self.table.device, places, entries))


class PageTables:
    """A `PagedCache` over each pool's `memory` (uint8), with a row of every table for each running sequence."""

    def __init__(self, pools: Sequence[Pool], memory: Sequence[torch.Tensor], rows: int, context: int) -> None:
        self._pools = {
            pool.name: _PoolTable(pool, pool_memory, rows, context)
            for pool, pool_memory in zip(pools, memory, strict=True)
        }

    def pages(self, pool: str, layer: int) -> torch.Tensor:
        return self._pools[pool].layers[layer]

    def table(self, pool: str) -> torch.Tensor:
        return self._pools[pool].table

    def clear(self, rows: torch.Tensor) -> None:
        """Forget the pages of the sequences that had these rows (int64)."""
        for pool in self._pools.values():
            pool.table.index_fill_(0, rows, NO_PAGE)

    def add(self, additions: Sequence[tuple[int, Pages]]) -> None:
        """Give each row more pages."""
        for index, pool in enumerate(self._pools.values()):
            if runs := [(row, pages[index]) for row, pages in additions if pages[index].pages]:
                pool.write(runs)
