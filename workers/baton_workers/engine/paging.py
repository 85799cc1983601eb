"""A rank's view of the cache: the mapped pools, and the tables that kernels read."""

from collections.abc import Sequence

import numpy as np
import torch

from baton_workers.cache.memory import CPU, Region, Shape
from baton_workers.cache.pools import PageRun, Pool
from baton_workers.engine.sizing import Sizes
from baton_workers.engine.step import NewPages
from baton_workers.runner.copies import upload
from baton_workers.runner.tables import PageTables


class Paging:
    """A sequence has the same page numbers in every pool."""

    def __init__(self, region: Region, shape: Shape, pools: Sequence[Pool], sizes: Sizes) -> None:
        self._region, self._pools = region, pools  # the tensors below do not keep the mapping alive
        if region.device == CPU:
            memory = torch.frombuffer(region.buffer, dtype=torch.uint8)
        else:
            memory = torch.as_tensor(region, device=torch.device("cuda", region.device))
        self.device = memory.device
        self.scratch_page = shape.pages
        self.padding_row = sizes.sequences  # has no pages
        parts = [memory[shape.offset(pool) : shape.offset(pool, shape.pages + 1)] for pool in range(len(pools))]
        self.tables = PageTables(pools, parts, sizes.sequences + 1, sizes.context)

    def add_pages(self, additions: list[NewPages]) -> None:
        if reused := [row for row, first, _ in additions if not first]:
            self.tables.clear(*upload(self.device, np.array(reused)))
        self.tables.add([(row, [PageRun(first, pages)] * len(self._pools)) for row, first, pages in additions])
