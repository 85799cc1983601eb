"""A rank's view of the cache: the mapped pools, each sequence's pages, and the tables that kernels read."""

import itertools

import numpy as np
import torch

from baton_kernels.cache.choose import choose_cache_ops
from baton_kernels.layout import PAGE_SIZE, CacheLayout, LayerCache
from baton_workers.cache.keys import pages_for
from baton_workers.cache.memory import CPU, Region, Shape
from baton_workers.engine.sizing import Sizes
from baton_workers.engine.step import NewPages
from baton_workers.runner.copies import upload


class Paging:
    """A page keeps its layers side by side, so layer L of page P is page `P * layers + L` to a kernel."""

    def __init__(
        self, region: Region, shape: Shape, layout: CacheLayout, indexer_layers: tuple[bool, ...], sizes: Sizes
    ) -> None:
        self._region, self._layout = region, layout  # the tensors below do not keep the mapping alive
        if region.device == CPU:
            memory = torch.frombuffer(region.buffer, dtype=torch.uint8)
        else:
            memory = torch.as_tensor(region, device=torch.device("cuda", region.device))
        self.device = memory.device
        self._ops = choose_cache_ops(self.device)
        self.scratch_page = shape.pages
        self.padding_row = sizes.sequences  # has no pages

        layers, key_layers = len(indexer_layers), sum(indexer_layers)
        latents, keys = (memory[shape.offset(pool) :][: (shape.pages + 1) * shape.page_bytes[pool]] for pool in (0, 1))
        self._latents = latents.view(-1, PAGE_SIZE, layout.latent_row_bytes)
        self._keys = keys.view((shape.pages + 1) * key_layers, PAGE_SIZE * layout.index_row_bytes)

        key_layer = itertools.count()
        offsets = [[layer, next(key_layer) if indexed else -1] for layer, indexed in enumerate(indexer_layers)]
        self._offset = torch.tensor(offsets, dtype=torch.int32, device=self.device)
        self._scale = torch.tensor([[layers, max(key_layers, 1)]] * layers, dtype=torch.int32, device=self.device)
        blocks = _table_width(sizes.context)
        self._pages = torch.full((sizes.sequences + 1, blocks), -1, dtype=torch.int32, device=self.device)
        self._tables = torch.empty(layers * 2 * sizes.sequences * blocks, dtype=torch.int32, device=self.device)

    def add_pages(self, additions: list[NewPages]) -> None:
        if not additions:
            return
        width = self._pages.shape[1]
        places, pages = [], []
        for row, first, new in additions:
            stale = 0 if first else width - len(new)  # what the row's last sequence left
            pages += [np.array(new, np.int32), np.full(stale, -1, np.int32)]
            places.append(np.arange(len(new) + stale) + row * width + first)
        self._pages.view(-1).index_copy_(0, *upload(self.device, np.concatenate(places), np.concatenate(pages)))

    def caches(self, rows: torch.Tensor, context: int) -> list[LayerCache]:
        """Each layer's view for a step over the sequences in `rows`, valid until the next call."""
        size = (len(self._offset), 2, len(rows), _table_width(context))
        tables = self._tables[: np.prod(size)].view(size)
        self._ops.build_tables(self._pages, rows, self._scale, self._offset, tables)
        flat = tables.flatten(0, 1).unbind()
        return [
            LayerCache(self._layout, self._latents, latent_table, self._keys, key_table)
            for latent_table, key_table in zip(flat[::2], flat[1::2], strict=True)
        ]


def _table_width(context: int) -> int:
    """A multiple of 16, so that every table is aligned alike and no kernel is compiled a second time."""
    return -(-pages_for(context) // 16) * 16
