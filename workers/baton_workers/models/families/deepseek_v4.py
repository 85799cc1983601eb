"""DeepSeek-V4: sliding windows, entries compressed 4 and 128 to one, hyper-connections and clamped experts."""

from pathlib import Path
from typing import Any

from baton_kernels.attention.reference import TILE_VALUES
from baton_kernels.spec import Limits
from baton_runtime.errors import StartupError
from baton_workers.cache.pools import Pool
from baton_workers.models.interface import LoadOptions, Placement
from baton_workers.models.layers.v4.config import HEAVY, SPARSE, Config
from baton_workers.models.layers.v4.context import Context
from baton_workers.models.layers.v4.decoder import Decoder, decoder_tensors
from baton_workers.models.layers.v4.pools import Pools
from baton_workers.models.loading.manifest import Entry, require_whole_blocks, shared_bytes
from baton_workers.models.loading.weights import Naming, open_weights
from baton_workers.parallel.groups import Groups

NAMING = Naming(skipped=("mtp.",), scale="scale")
WIDE_BYTES = 8  # the torch twins compute in float64


class DeepseekV4:
    """A `Family`."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.config = config = Config.model_validate(given)
        if not any(config.ratios):
            raise ValueError("compress_ratios must give at least one layer entries")
        self.vocab_size, self.max_positions = config.vocab_size, config.max_position_embeddings
        self.ropes = config.ropes()

    @property
    def has_fp8_weights(self) -> bool:
        return self.config.fp8

    def pools(self, placement: Placement) -> tuple[Pool, ...]:
        _require_served(placement)
        return Pools(self.config, placement).declared()

    def manifest(self, groups: Groups) -> dict[str, Entry]:
        """Every tensor of the checkpoint, and the rank's part of it."""
        entries = dict(decoder_tensors(self.config, groups))
        if self.config.fp8 and groups.tensor.size > 1:
            require_whole_blocks(entries, groups.tensor)
        return entries

    def weight_bytes(self, placement: Placement) -> int:
        placement = placement.on_fullest_rank()
        total = sum(entry.held_bytes(placement, self.config.fp8) for entry in self.manifest(placement.groups).values())
        return total + sum(self.max_positions * rope.dim * 4 for rope in self.ropes)  # the tables of angles

    def shared_bytes(self, placement: Placement) -> int:
        placement = placement.on_fullest_rank()
        return shared_bytes(self.manifest(placement.groups).values(), placement, self.config.fp8)

    def step_bytes(self, placement: Placement, limits: Limits) -> int:
        config, entries = self.config, limits.context // SPARSE
        attended = config.sliding_window + max(config.index_topk, limits.context // HEAVY)
        queries = config.num_attention_heads * config.head_dim + config.index_n_heads * config.index_head_dim
        groups = 8 * config.head_dim  # values and gates, twice as wide, for two entries
        experts = 2 * config.intermediate_size + config.n_routed_experts
        per_token = (
            4
            * (queries + groups + attended + experts * placement.groups.data.size + config.hc_mult * config.hidden_size)
            * WIDE_BYTES
        )
        tile = max(TILE_VALUES, attended * config.head_dim, entries * config.index_head_dim)
        tiles = 4 * tile * WIDE_BYTES * max(1, config.index_n_heads // config.index_head_dim)
        indexer_scores = min(limits.logits_bytes, 4 * limits.tokens * entries)
        logits = 3 * limits.sequences * config.vocab_size * 4
        largest_matrix = config.hidden_size * max(config.vocab_size, 8 * config.intermediate_size)  # upconverted
        return limits.tokens * per_token + tiles + indexer_scores + logits + 4 * largest_matrix

    def load(self, folder: Path | None, options: LoadOptions) -> Decoder:
        placement = options.placement
        _require_served(placement)
        if named := {options.decode_backend, options.prefill_backend} - {"auto", "torch"}:
            raise StartupError(f"the back end {min(named)} does not serve DeepSeek-V4")
        with open_weights(folder, NAMING, self.manifest(placement.groups), self.config.fp8, options) as weights:
            return Decoder(Context(self.config, options), weights)


def _require_served(placement: Placement) -> None:
    if placement.device.type != "cpu":
        raise StartupError("Baton has no GPU kernels for DeepSeek-V4, and serves it only with --device cpu")
    if placement.cache_kind == "fp8-plain":
        raise StartupError("DeepSeek-V4 has no fp8-plain layout: use --kv-cache-dtype fp8 or unquantized")
