"""What the engine asks of a model."""

from collections.abc import Sequence
from typing import Protocol

import torch

from baton_kernels.batch import Batch
from baton_kernels.layout import LayerCache


class Model(Protocol):
    backends: dict[str, str]  # operation -> the back end that serves it

    def forward(self, tokens: torch.Tensor, batch: Batch, caches: Sequence[LayerCache]) -> torch.Tensor:
        """Write the int32 `tokens` into each layer's cache, and return their final hidden states [tokens, hidden].

        A batch without spans can be captured in a graph. In any batch, nothing waits for the device.
        """

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """float32 [rows, vocabulary], whole on every rank."""
