"""Attention over a sliding window and over entries that each stand for several tokens.

Every operation is described by the batch's tensors alone, so a kernel can be captured in a graph, and spans are only
a hint. A token at position -1 is padding: it writes nothing, and its results are finite. Any number of tokens may
share a sequence, so all of a step's writes to a pool must be done before the first read of it.

`cos_sin` is float32 [positions, rope_dim]: cosines, then sines. It turns the *last* values, in pairs (2i, 2i + 1).
"""

from typing import NamedTuple, Protocol

import torch

from baton_kernels.batch import Batch
from baton_kernels.cache.interface import Norm
from baton_kernels.compressed.layout import PagedRows


class Compressor(NamedTuple):
    """Folds each group of `ratio` tokens into one entry.

    If groups overlap, a token's values and gates are twice as wide as an entry. Their first halves count towards the
    next group's entry, and their second halves towards their own.
    """

    ratio: int
    overlaps: bool
    bias: torch.Tensor  # float32 [ratio, width]: added to a token's gates, by its place in the group
    norm: Norm
    cos_sin: torch.Tensor


class Entries(NamedTuple):
    """What a token attends to beside its window."""

    rows: PagedRows
    ratio: int
    chosen: torch.Tensor | None  # int32 [tokens, top_k] slots, padded with -1; None is every finished entry


class CompressedOps(Protocol):
    name: str

    def queries(self, q: torch.Tensor, eps: float | None, cos_sin: torch.Tensor, batch: Batch) -> torch.Tensor:
        """`q` [tokens, heads, dim] with each head RMS-normalised without a weight, unless `eps` is None, and turned."""

    def write_window(
        self, rows: torch.Tensor, norm: Norm, cos_sin: torch.Tensor, window: PagedRows, batch: Batch
    ) -> None:
        """Store `rows` [tokens, dim] at their positions, normalised and turned."""

    def compress(
        self, inputs: torch.Tensor, compressor: Compressor, state: PagedRows, entries: PagedRows, batch: Batch
    ) -> None:
        """Store `inputs`, float32 [tokens, 2 * width], in `state`: values, and then gates plus their bias.

        Each token that ends a group then writes its entry: the sum of the values, weighted in each channel by a
        softmax of the gates, normalised, and turned to the position of the group's first token.
        """

    def attend(
        self,
        q: torch.Tensor,
        sinks: torch.Tensor,
        cos_sin: torch.Tensor,
        window: PagedRows,
        window_tokens: int,
        entries: Entries | None,
        batch: Batch,
    ) -> torch.Tensor:
        """[tokens, heads, dim], turned back by the token's position. A row is both the key and the value.

        One softmax, at the scale dim ** -0.5, covers the last `window_tokens` rows and the entries. exp of a head's
        sink, float32 [heads], joins its denominator.
        """
