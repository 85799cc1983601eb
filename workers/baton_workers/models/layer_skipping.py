"""Exact skipping of a model's upper layers in prefill.

DeepSeek-V4.1's upper layers write only sliding windows. So a token's output in such a layer matters only to the next
window of tokens in the layer above, and a window at the top depends on a triangle of tokens that widens by one window
for each layer down. Tokens outside the triangles of the windows that will be used leave the batch early.
"""

from dataclasses import dataclass

import numpy as np
import torch

from baton_kernels.batch import Batch
from baton_workers.models.context import ForwardContext
from baton_workers.parallel.sequence import ResidualLayout


@dataclass(frozen=True)
class LayerSkipping:
    first_layer: int  # the last layer whose input matters for every token
    num_layers: int
    lookback: int  # how many earlier tokens a window has

    def reach(self, layer: int) -> int:
        """The largest of `Batch.distances` at which a token needs the layer's output.

        It is negative for the last layer: no KV depends on its output, and only a token with a whole window has one.
        """
        return self.lookback * (self.num_layers - 2 - layer)


def row_indices(rows: np.ndarray, device: torch.device) -> torch.Tensor:
    """Upload without waiting for the device."""
    indices = torch.from_numpy(rows)
    return indices.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else indices


def select_tokens(step: ForwardContext, rows: torch.Tensor, distances: np.ndarray | None) -> ForwardContext:
    """The step for only some of its tokens. It has no spans, so they run as decode tokens.

    The result is not sequence-parallel: every rank has all of the selected tokens.
    """
    whole = step.batch
    tokens, positions, sequences = (
        each.index_select(0, rows) for each in (step.tokens, whole.positions, whole.sequences)
    )
    batch = Batch(positions, sequences, whole.max_context, dp_tokens=whole.dp_tokens, distances=distances)
    selections = {key: selected.index_select(0, rows) for key, selected in step.selections.items()}
    return ForwardContext(tokens, batch, step.cache, ResidualLayout(step.layout.group), selections=selections)
