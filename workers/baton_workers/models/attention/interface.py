"""What the decoder needs from a kind of attention."""

from typing import Protocol

import torch

from baton_kernels.gemm.interface import Activations
from baton_kernels.spec import Limits
from baton_workers.cache.pools import Pool
from baton_workers.models.context import ForwardContext, ModelContext, StepMemory
from baton_workers.models.interface import Placement
from baton_workers.models.loading.manifest import NamedTensors
from baton_workers.models.loading.weights import WeightLoader
from baton_workers.models.rope import RopeSpec
from baton_workers.parallel.groups import Group


class AttentionLayer(Protocol):
    reuses_selection: bool  # whether it may read `step.selections` of an earlier layer

    def __call__(self, x: Activations, step: ForwardContext) -> torch.Tensor:
        """Write the step's KV cache and attend. `x` and the output have this rank's rows in `step.layout`.

        Only V4's and V4.1's attention supports a sequence-parallel layout.
        """

    def write_kv(self, x: Activations, step: ForwardContext) -> object:
        """Only write the KV cache."""


class AttentionLayerSpec(Protocol):
    rope: RopeSpec

    def kv_cache(self, placement: Placement, layer: int) -> list[Pool]:
        """The KV cache spec of layer `layer`: each pool that it uses, with the layer that owns the rows in `layers`.

        The owner is `layer` itself, unless it reads another layer's KV cache. The family merges pools by name.
        """

    def tensors(self, group: Group) -> NamedTensors:
        """The tensors, by their names within the attention module."""

    def derived_bytes(self, placement: Placement) -> int:
        """The memory that the loaded layer takes beyond its `tensors`."""

    def step_memory(self, placement: Placement, limits: Limits) -> StepMemory: ...

    def load(self, ctx: ModelContext, weights: WeightLoader, prefix: str, layer: int) -> AttentionLayer: ...
