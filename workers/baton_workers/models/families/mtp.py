"""A family together with the multi-token-prediction layer that its checkpoint holds after the last one."""

from dataclasses import replace

from msgspec import structs

from baton_workers.cache.pools import Pool
from baton_workers.models.families.stack import Stack
from baton_workers.models.interface import Placement
from baton_workers.models.layers.context import Context
from baton_workers.models.layers.decoder import Decoder, block_name
from baton_workers.models.layers.indexer_layers import IndexerLayersConfig
from baton_workers.models.layers.mtp import COPIES, MtpLayer, mtp_tensors
from baton_workers.models.loading.manifest import Entry
from baton_workers.models.loading.weights import Weights
from baton_workers.parallel.groups import Groups


class DraftingDecoder(Decoder):
    """A `DraftingModel`."""

    draft_layer: MtpLayer


class WithMtp(Stack):
    def __init__(self, family: Stack) -> None:
        super().__init__(family.config, family.blocks)
        self._family, self._layer = family, len(family.blocks)
        # It has experts, as the last block does. In a sparse model it has its own indexer, as the first block does.
        self._block = replace(family.blocks[-1], attention=family.blocks[0].attention)

    def pools(self, placement: Placement) -> tuple[Pool, ...]:
        """The layer's row at a position is made from the token after it."""
        pools = self._family.pools(placement)
        return tuple(structs.replace(pool, layers=(*pool.layers, self._layer), lookahead=1) for pool in pools)

    def tensors(self, groups: Groups) -> dict[str, Entry]:
        return super().tensors(groups) | dict(mtp_tensors(self.config, self._block, groups))

    def skipped(self) -> tuple[str, ...]:
        _, *further_layers = super().skipped()
        return (*further_layers, *(f"{block_name(self._layer)}.{name}" for name in COPIES))

    def build(self, ctx: Context, weights: Weights) -> Decoder:
        model = DraftingDecoder(self.config, self.blocks, ctx, weights)
        shares = isinstance(self.config, IndexerLayersConfig) and self.config.index_share_for_mtp_iteration
        model.draft_layer = MtpLayer(model, self._block, shares, weights)
        return model
