"""Which tokens a step computes, as the kernels see them."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

T = TypeVar("T")


class Span(NamedTuple):
    """Consecutive prefill tokens of one sequence. The last one is at position `context - 1`."""

    sequence: int  # row of the block tables
    count: int  # type: ignore[assignment]  # it hides tuple.count
    context: int


class DraftBlocks(NamedTuple):
    """Blocks of consecutive tokens, whose tokens all attend to the whole block and to a full window before it."""

    size: int
    last_positions: torch.Tensor  # int32 [tokens]: where each token's block ends, or -1 for padding


@dataclass(frozen=True, eq=False)
class Batch:
    """A step's tokens: decode tokens first, then the tokens of each prefill span in order.

    A token attends to its own position and the earlier ones of its sequence. Decode tokens are described by the
    tensors alone, so that a captured graph can be replayed with new values, and several may share a sequence.
    """

    positions: torch.Tensor  # int32 [tokens]; -1 marks a padding token, which writes and reads nothing
    sequences: torch.Tensor  # int32 [tokens]: each token's row of the block tables
    max_context: int  # an upper bound on every token's context length
    spans: tuple[Span, ...] = ()
    dp_tokens: int = 0  # the largest token count of any DP rank in this step, if it exceeds this rank's
    # If given, each token's distance before the next window whose KV its sequence needs in every layer. A model may
    # skip the layers in which a token cannot affect that KV. Such a batch cannot be captured in a graph.
    distances: np.ndarray | None = None
    draft_blocks: DraftBlocks | None = None  # Only attention over a sliding window alone supports them.
    _memo: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def decode_tokens(self) -> int:
        return len(self) - sum(span.count for span in self.spans)

    def attended_window(self, window: int) -> tuple[torch.Tensor, int]:
        """In a layer with a sliding `window`: the last position that each token attends to, and how many it does."""
        blocks = self.draft_blocks
        return (blocks.last_positions, window + blocks.size) if blocks else (self.positions, window)

    def sub_batch(self, rows: slice) -> "Batch":
        """A slice of the tokens. The tensors are copied, because Triton recompiles for an unaligned pointer."""
        spans, start = [], self.decode_tokens
        for span in self.spans:
            end = start + span.count
            first, last = max(start, rows.start), min(end, rows.stop)
            if first < last:
                spans.append(Span(span.sequence, last - first, span.context - (end - last)))
            start = end
        return Batch(self.positions[rows].clone(), self.sequences[rows].clone(), self.max_context, tuple(spans))

    def cached(self, key: Hashable, make: Callable[[], T]) -> T:
        """Compute something that all layers of the step share, such as a plan or an index, on its first use."""
        if key not in self._memo:
            self._memo[key] = make()
        return self._memo[key]
