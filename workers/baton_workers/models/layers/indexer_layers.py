"""Which layers of a sparse model run an indexer. The others reuse the last selection, and have no indexer tensors."""

from functools import cached_property

from baton_workers.models.layers.config import DecoderConfig
from baton_workers.models.loading.fields import Count, CountOrZero, Flag, LayerKinds, per_layer


class IndexerLayersConfig(DecoderConfig):
    """A config has three ways to say it, and the first that is given counts. Without any, every layer has one."""

    indexer_types: LayerKinds | None = None
    index_topk_pattern: LayerKinds | None = None
    index_topk_freq: Count = 1
    index_skip_topk_offset: CountOrZero = 2
    index_share_for_mtp_iteration: Flag = False  # chained drafts reuse the first draft's selection

    @cached_property
    def indexed_layers(self) -> list[int]:
        indexed = [layer for layer, has_one in enumerate(self._has_indexer()) if has_one]
        if 0 not in indexed:
            raise ValueError("the first layer has no indexer, and no earlier selection to reuse")
        return indexed

    def _has_indexer(self) -> tuple[bool, ...]:
        layers, words = self.num_hidden_layers, {"full": True, "shared": False}
        if self.indexer_types is not None:
            return per_layer("indexer_types", self.indexer_types, layers, words)
        if self.index_topk_pattern is not None:
            return per_layer("index_topk_pattern", self.index_topk_pattern, layers, words | {"F": True, "S": False})
        # The first layers all have one. From the last of them on, one layer in `index_topk_freq` does.
        last = self.index_skip_topk_offset - 1
        return tuple(layer <= last or (layer - last) % self.index_topk_freq == 0 for layer in range(layers))
