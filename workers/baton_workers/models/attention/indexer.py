"""The indexer of sparse attention, which selects the top-k tokens that each query attends to."""

from collections.abc import Callable
from functools import cached_property

import torch

from baton_kernels.arithmetic import ceil_div
from baton_kernels.batch import Batch
from baton_kernels.indexer.interface import Indexer, IndexerQueries
from baton_kernels.kv_cache.layout import LayerCache
from baton_workers.models.config import DecoderConfig
from baton_workers.models.loading.fields import Count, CountOrZero, Flag, LayerKinds, per_layer
from baton_workers.parallel.groups import Group

# A batch without prefill spans is split only if each rank gets this many tokens. With fewer, the indexer would use its
# decode kernel, in which tokens do not share the keys that they read.
MIN_TOKENS_PER_RANK = 256


class IndexerConfig(DecoderConfig):
    """The indexer of sparse MLA. A layer without one reuses the selection of the latest layer that has one."""

    index_topk: Count
    index_n_heads: Count
    index_head_dim: Count
    indexer_rope_interleave: Flag = False  # it may differ from the attention's `rope_interleave`
    # There are three ways to say which layers have an indexer, and the first that is given wins. By default all do.
    indexer_types: LayerKinds | None = None
    index_topk_pattern: LayerKinds | None = None
    index_topk_freq: Count = 1
    index_skip_topk_offset: CountOrZero = 2
    index_share_for_mtp_iteration: Flag = False  # whether later MTP draft steps reuse the first step's selection

    @cached_property
    def indexed_layers(self) -> list[int]:
        indexed = [layer for layer, has_indexer in enumerate(self._has_indexer()) if has_indexer]
        if 0 not in indexed:
            raise ValueError("the first layer has no indexer, and no earlier selection to reuse")
        return indexed

    def _has_indexer(self) -> tuple[bool, ...]:
        layers, words = self.num_hidden_layers, {"full": True, "shared": False}
        if self.indexer_types is not None:
            return per_layer("indexer_types", self.indexer_types, layers, words)
        if self.index_topk_pattern is not None:
            return per_layer("index_topk_pattern", self.index_topk_pattern, layers, words | {"F": True, "S": False})
        # The first `index_skip_topk_offset` layers all have one. After those, one layer in `index_topk_freq` does.
        last = self.index_skip_topk_offset - 1
        return tuple(layer <= last or (layer - last) % self.index_topk_freq == 0 for layer in range(layers))


def is_split(batch: Batch, group: Group) -> bool:
    return group.size > 1 and (bool(batch.spans) or ceil_div(len(batch), group.size) >= MIN_TOKENS_PER_RANK)


def own_rows(batch: Batch, group: Group) -> slice:
    """The tokens whose top-k this rank selects. Every rank has all the keys, so the ranks split a large batch."""
    if not is_split(batch, group):
        return slice(0, len(batch))
    per_rank = ceil_div(len(batch), group.size)
    return slice(group.rank * per_rank, (group.rank + 1) * per_rank)


def select_top_k(
    indexer: Indexer, queries: IndexerQueries, cache: LayerCache, batch: Batch, group: Group, top_k: int
) -> torch.Tensor:
    """The selections of all tokens, from the `queries` of `own_rows`."""
    return select_across_ranks(
        lambda q, weights, part: indexer.select(q, weights, cache, part), queries, batch, group, top_k
    )


def select_across_ranks(
    select: Callable[..., torch.Tensor], inputs: tuple[torch.Tensor, ...], batch: Batch, group: Group, width: int
) -> torch.Tensor:
    """int32 [tokens, width]: every rank's `select(*inputs, its part of the batch)`. `inputs` have only `own_rows`."""
    if not is_split(batch, group):
        return select(*inputs, batch)
    rows = own_rows(batch, group)
    local = batch.cached(select_across_ranks, lambda: batch.sub_batch(rows))
    slots = inputs[0].new_empty((rows.stop - rows.start, width), dtype=torch.int32)
    slots[len(local) :] = -1
    if len(local):
        slots[: len(local)] = select(*inputs, local)
    return group.all_gather_rows(slots)[: len(batch)]
