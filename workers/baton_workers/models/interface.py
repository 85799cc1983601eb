"""The interface between a model and the rest of a worker."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

import torch

from baton_kernels.batch import Batch
from baton_kernels.kv_cache.layout import CacheKind
from baton_kernels.spec import BackendPolicy, Limits
from baton_kernels.workspace import Workspace
from baton_workers.cache.pools import Pool
from baton_workers.models.loading.manifest import TensorSpec
from baton_workers.models.loading.shared_weights import WeightStore
from baton_workers.parallel.groups import Group, Groups


@dataclass(frozen=True)
class Placement:
    """A rank's device, dtypes and process groups."""

    device: torch.device
    dtype: torch.dtype
    cache_kind: CacheKind
    cache_scale: float | None = None  # the scale of an fp8-plain KV cache; if None, each layer derives its own
    groups: Groups = field(default_factory=Groups)

    @property
    def derives_cache_scales(self) -> bool:
        return self.cache_kind == "fp8-plain" and self.cache_scale is None

    def on_largest_shard(self) -> "Placement":
        """Rank 0's placement. It has the largest shard, so every rank plans its memory with it and they agree."""
        tensor, experts = Group(0, self.groups.tensor.size), Group(0, self.groups.experts.size)
        return replace(self, groups=replace(self.groups, tensor=tensor, experts=experts))


@dataclass(frozen=True)
class LoadOptions:
    placement: Placement
    limits: Limits
    workspace: Workspace
    policy: BackendPolicy = field(default_factory=BackendPolicy)
    weight_store: WeightStore | None = None  # if None, the weights are not shared with other workers


class PagedCache(Protocol):
    """The KV cache pools that the family declared. The tensors never move, so a CUDA graph may capture them."""

    def pages(self, pool: str, layer: int) -> torch.Tensor:
        """uint8 [pages, pool.layer_bytes]: one layer's pages, which the pool's block table indexes."""

    def table(self, pool: str) -> torch.Tensor:
        """The block table of all the pool's layers, int32 [sequences, blocks]: a sequence's pages, then -1."""

    def window_table(self, pool: str, layer: int) -> torch.Tensor:
        """One layer's block table in a sliding-window or state pool. It is a ring: block b is in column `b % width`.

        Only the blocks of the step's tokens, and of the windows before them, are valid.
        """


class ResumableForward(Protocol):
    """A forward pass that can pause between layers. It owns its activations, so other passes may run meanwhile."""

    next_layer: int
    # [tokens, hidden], for each i that `Model.begin` was asked for: the residual stream before layer i, or after the
    # last layer if i is `num_layers`. Hyper-connections give the mean of their streams. A token that skipped the layer
    # before has a meaningless row, and if all did, there is no entry.
    hidden_states: dict[int, torch.Tensor]

    def run_until(self, stop: int) -> None:
        """Run the layers from `next_layer` up to, but not including, `stop`."""

    def join_side_streams(self) -> None:
        """Make the current stream wait for the pass's work on other streams, as it must before a pause."""

    def finish(self) -> torch.Tensor:
        """Run the remaining layers and the final norm, and return the final hidden states [tokens, hidden].

        With `Batch.distances`, only the tokens whose whole window is needed have meaningful ones.
        """

    def finish_kv(self) -> None:
        """Run only as much of the remaining layers as it takes to write their KV cache."""

    def finish_rows(self, rows: torch.Tensor) -> torch.Tensor:
        """`finish()[rows]`, for which the other tokens only write the last layer's KV. A row of -1 is padding."""

    def fork(self) -> "ResumableForward":
        """A copy that shares the activations, so that a CUDA graph can capture another way to finish.

        Pre-norm updates the residual stream in place, so only one of the two may execute on a step's data.
        """


class Model(Protocol):
    backends: dict[str, str]  # the name of the backend that runs each operation
    can_finish_rows: bool  # whether `ResumableForward.finish_rows` works for this model and its parallel layout
    after_layer: Callable[[], None]  # the engine's heartbeat, so that a slow step is not mistaken for a hung one

    @property
    def num_layers(self) -> int: ...

    def require_unchanged_weights(self) -> None:
        """Raise if a file from which the model still reads weights has been overwritten."""

    def begin(
        self, tokens: torch.Tensor, batch: Batch, cache: PagedCache, hidden_layers: Collection[int] = ()
    ) -> ResumableForward:
        """Embed the int32 `tokens`, but run no layer yet. `hidden_layers` selects `ResumableForward.hidden_states`.

        A batch without prefill spans can be captured in a CUDA graph. No batch synchronizes with the device.
        """

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """float32 [rows, vocabulary], all-gathered over the tensor-parallel group."""


class DraftState(NamedTuple):
    hidden: torch.Tensor  # [tokens, hidden]; `Model.logits` maps it to the logits of the next draft token
    selection: torch.Tensor | None  # int32 [decode tokens, top_k]: the top-k slots, if later draft steps reuse them


class DraftLayer(Protocol):
    def empty_state(self, rows: int) -> DraftState: ...

    def forward(self, tokens: torch.Tensor, state: DraftState, batch: Batch, cache: PagedCache) -> DraftState:
        """Run the layer at the batch's positions. `tokens` are the tokens that *follow* those positions.

        In the first draft step, `state` is the target model's output. In later ones it is this layer's previous output.
        """

    def write_kv(self, tokens: torch.Tensor, hidden: torch.Tensor, batch: Batch, cache: PagedCache) -> None:
        """Only write the layer's KV cache, which needs neither attention nor the FFN."""


@runtime_checkable
class DraftingModel(Model, Protocol):
    @property
    def draft_layer(self) -> DraftLayer: ...


class BlockOutput(NamedTuple):
    """Both parts lack the Markov head's terms, which depend on the previous draft."""

    hidden: torch.Tensor  # [block size, sequences, hidden]; `Model.logits` maps it to the logits of each draft
    confidence: torch.Tensor  # float32 [block size, sequences]: the logit of a draft's acceptance


class BlockDrafter(Protocol):
    block_size: int

    def forward(self, tokens: torch.Tensor, starts: Batch, cache: PagedCache) -> BlockOutput:
        """Run a block from each sequence's last token, which has no KV yet. `starts` is the batch of those `tokens`.

        It writes KV at the block's positions, so their pages must be allocated.
        """

    def markov_step(self, previous: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """What the `previous` tokens add to the next drafts' logits and to their confidence, both in float32."""


@runtime_checkable
class BlockDraftingModel(Model, Protocol):
    """Its forward pass also writes the KV that the drafter attends to."""

    @property
    def block_drafter(self) -> BlockDrafter: ...


class Family(Protocol):
    """A model's validated config. Only `load` allocates memory or needs the device to be present."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def max_positions(self) -> int: ...

    @property
    def has_fp8_weights(self) -> bool: ...

    @property
    def captures_full_budget(self) -> bool:
        """Whether CUDA graphs cover the whole token budget. That suits a model whose prefill uses no spans."""

    @property
    def unused_drafter(self) -> str | None:
        """The method of speculative decoding that would load the checkpoint's drafter, if that is left out."""

    def pools(self, placement: Placement) -> tuple[Pool, ...]:
        """The KV cache's pools. Each has at least one layer, and at least one pool keeps every token."""

    def manifest(self, groups: Groups) -> dict[str, TensorSpec]:
        """Every tensor that is loaded from the checkpoint, with this rank's shard of it."""

    def weight_bytes(self, placement: Placement) -> int:
        """The memory of the loaded model on the rank with the largest shard."""

    def shared_weight_bytes(self, placement: Placement) -> int:
        """The part of `weight_bytes` that all workers of a cache share."""

    def host_bytes(self, placement: Placement) -> int:
        """The weights that stay in host memory, beside `weight_bytes`. A host has one copy for all its workers."""

    def step_bytes(self, placement: Placement, limits: Limits) -> int:
        """An upper bound on the memory of one step, the workspace included."""

    def load(self, folder: Path | None, options: LoadOptions) -> Model:
        """Without a `folder` the weights are random. The caller locks the workspace afterwards."""
