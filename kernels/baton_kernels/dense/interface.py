"""The matrix products, norms and experts around attention. Every operation can be captured in a graph."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

WEIGHT_BLOCK = 128


class Weight(NamedTuple):
    """A matrix [out, in], or a stack of them [experts, out, in]."""

    values: torch.Tensor  # e4m3 if there are scales
    scales: torch.Tensor | None = None  # float32, one multiplier for each 128 x 128 block; the last may be partial
    packed: Any = None  # a back end's own form, beside which `values` may keep only its shape


@dataclass(frozen=True)
class Routing:
    """How tokens choose experts."""

    top_k: int
    sigmoid: bool  # else softmax
    groups: int
    kept_groups: int
    group_top: int  # a group's score is the sum of its best this many
    normalise: bool
    scale: float


class Experts(NamedTuple):
    """This rank's share of a layer's routed experts."""

    gate_up: Weight  # [experts, 2 * width, hidden]: the gate's rows, then the up projection's
    down: Weight  # [experts, hidden, width]
    first: int  # the model's number for the first of them
    ranks: int = 1  # that share the layer's experts


class DenseOps(Protocol):
    name: str

    def pack(self, weight: Weight) -> Weight:
        """Rearrange a loaded weight, once, into the form that `linear` and `experts` read fastest."""

    def linear(self, x: torch.Tensor, weight: Weight, dtype: torch.dtype | None = None) -> torch.Tensor:
        """x [tokens, in] times the weight's transpose, in `dtype` or else x's. Rows of `x` may be strided."""

    def mlp(self, x: torch.Tensor, gate_up: Weight, down: Weight) -> torch.Tensor:
        """down(silu(gate x) * up x)."""

    def rms_norm(
        self, x: torch.Tensor, weight: torch.Tensor, eps: float, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Normalise the rows of `x`. Given `residual`, add `x` to it in place and normalise that sum instead."""

    def route(
        self, x: torch.Tensor, gate: torch.Tensor, bias: torch.Tensor | None, routing: Routing
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each token's experts (int32) and their weights (float32), both [tokens, top_k]. Scores are float32."""

    def experts(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, experts: Experts) -> torch.Tensor:
        """The weighted sum of each token's experts. Those that another rank holds add nothing."""
