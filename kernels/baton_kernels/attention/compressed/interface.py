"""DeepSeek-V4's attention: a sliding window, plus compressed KV entries that each stand for several tokens.

Every operation depends only on the batch's tensors, so it can be captured in a CUDA graph, and spans are only a hint. A
token at position -1 is padding: it writes nothing, and its results are finite. Any number of tokens may share a
sequence, so all of a step's writes to a pool must finish before the first read of it.

GEMM results come as partials [splits, tokens, dim], from `GemmOps.linear_partials`.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch

from baton_kernels.attention.compressed.layout import PagedRows
from baton_kernels.batch import Batch
from baton_kernels.gemm.interface import Activations
from baton_kernels.indexer.interface import IndexerQueries
from baton_kernels.norm.interface import NormWeights


class CompressorWeights(NamedTuple):
    """A compressor pools each group of `ratio` tokens into one entry.

    If groups overlap, a token's values and gates are twice as wide as an entry. Their first halves count towards the
    next group's entry, and their second halves towards their own.
    """

    ratio: int
    overlaps: bool
    bias: torch.Tensor  # float32 [ratio, width]: added to a token's gates, by its offset in the group
    norm: NormWeights


class CompressorStep(NamedTuple):
    """A compressor's work in one step."""

    compressor: CompressorWeights
    partials: torch.Tensor  # float32 [splits, tokens, 2 * width]: values, and then gates
    state: PagedRows  # each token's values and gates, with the bias added
    entries: PagedRows


class SlidingWindow(NamedTuple):
    rows: PagedRows
    tokens: int  # the window's size, including the token itself
    norm: NormWeights
    # float32 [positions, rope_dim]: cosines, then sines. Throughout the layer, RoPE applies to the *last* values, in
    # pairs (2i, 2i + 1).
    cos_sin: torch.Tensor
    normalizes_queries: bool = True  # whether each query head gets a weightless RMSNorm, with the eps of `norm`


class EntryTarget(NamedTuple):
    """Where `write_entries` stores one row for each `ratio` tokens."""

    rows: PagedRows
    ratio: int
    norm: NormWeights


class CompressedIndexerInputs(NamedTuple):
    """The indexer's inputs for consecutive tokens of a batch, which need not be all of them."""

    q: torch.Tensor  # [tokens, index_heads, index_dim]
    weights: torch.Tensor  # [splits, tokens, index_heads]
    first_token: int = 0

    def tokens_of(self, batch: Batch) -> Batch:
        rows = slice(self.first_token, self.first_token + len(self.q))
        return Batch(batch.positions[rows], batch.sequences[rows], batch.max_context)


class CompressedKV(NamedTuple):
    """The compressed entries that a token attends to, in addition to its sliding window."""

    rows: PagedRows
    ratio: int
    selected: torch.Tensor | None  # int32 [tokens, top_k]: distinct slots, padded with -1; None selects all


class CompressedOps(Protocol):
    """A layer calls these in order. Only a V4.1 layer that makes entries calls `write_entries`."""

    name: str

    def write_kv(
        self, q: torch.Tensor, q_norm: NormWeights, rows: torch.Tensor, window: SlidingWindow,
        compressions: Sequence[CompressorStep], batch: Batch,
    ) -> Activations:  # fmt: skip
        """Write `rows` to the window after RMSNorm and RoPE, write the compressors' state, and return RMSNorm(q)."""

    def write_entries(
        self, source: torch.Tensor | PagedRows, target: EntryTarget, cos_sin: torch.Tensor, batch: Batch
    ) -> torch.Tensor:
        """Each token that ends a group stores an entry, after RMSNorm and RoPE at the group's first position.

        `source` is either partials, whose row for that token is the entry, or the state of a compressor without
        overlap, which is pooled as in `prepare_queries`. Returns [tokens, dim]: the entries before RoPE, and zeros for
        the other tokens.
        """

    def prepare_queries(
        self, q: torch.Tensor, window: SlidingWindow, index: CompressedIndexerInputs | None,
        compressions: Sequence[CompressorStep], batch: Batch,
    ) -> tuple[torch.Tensor, IndexerQueries | None]:  # fmt: skip
        """Apply the queries' norm, if any, and RoPE to each head of `q` [tokens, heads, dim], and RoPE to `index.q`.

        The indexer's queries are returned only for the tokens that `index` has.

        Each token that ends a group also writes the group's entry: the sum of its values, weighted in each channel by a
        softmax of the gates, with RMSNorm and with RoPE at the position of the group's first token.
        """

    def attend(
        self, q: torch.Tensor, sinks: torch.Tensor, window: SlidingWindow, entries: CompressedKV | None, groups: int,
        batch: Batch,
    ) -> list[Activations]:  # fmt: skip
        """The output of each of `groups` groups of heads, with the inverse RoPE of the token's position.

        A KV row is both the key and the value. One softmax, at the scale dim ** -0.5, covers the window and the
        entries. Each head's attention sink (float32 [heads]) adds its exponential to the denominator.
        """
