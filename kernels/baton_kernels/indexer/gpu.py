"""The indexer on a GPU. For each tile of queries, one launch scores the paged keys and one selects the top-k."""

from collections.abc import Iterator

import torch

from baton_kernels.arithmetic import ceil_div, next_power_of_2
from baton_kernels.batch import Batch
from baton_kernels.common.device import is_hopper, sm_count
from baton_kernels.indexer import chunks, scores, scores_sm90, top_k
from baton_kernels.indexer.interface import IndexerQueries
from baton_kernels.kv_cache.gpu import rope_heads, stored_type
from baton_kernels.kv_cache.interface import RopeTable
from baton_kernels.kv_cache.layout import PAGE_SIZE, LayerCache
from baton_kernels.spec import AttentionSpec, UnsupportedError
from baton_kernels.workspace import ALIGNMENT, BufferSpec, Workspace

CALLER = "the Triton indexer"
GROUP = scores.GROUP.value
# CTAs per SM.
DECODE_CTAS, PREFILL_CTAS, PORTABLE_CTAS = 4, 3, 8
SELECT_REGISTERS = 64
PREFILL_PAGES = 32  # per CTA: enough to amortize loading its queries, and few enough for a short last wave
MAX_SPLITS = 16  # KV splits when there are no spans, so that the host does not know the context lengths
MIN_PREFILL_TOKENS = 128  # above this, a batch with no spans and few sequences is scored like a prefill


def _registers(ctas: int) -> int:
    """The register limit per thread at which `ctas` CTAs of one warpgroup fit on an SM."""
    return 65536 // (ctas * 128) // 8 * 8


def score_buffers(radix_keys: int) -> tuple[BufferSpec, BufferSpec]:
    return ((radix_keys,), torch.uint32), ((radix_keys // GROUP,), torch.uint32)


class TritonIndexer:
    def __init__(self, spec: AttentionSpec, workspace: Workspace) -> None:
        if spec.top_k > top_k.MAX_TOP_K:
            raise UnsupportedError(f"{CALLER} selects at most {top_k.MAX_TOP_K} tokens, not {spec.top_k}")
        limits = spec.limits
        self.spec, self.workspace, self.num_sms = spec, workspace, sm_count(spec.device)
        self.quantized = spec.layout.kind != "unquantized"
        fits = self.quantized and spec.layout.index_dim == scores_sm90.DIM.value and spec.index_heads in (32, 64)
        self.use_sm90 = fits and is_hopper(spec.device)
        self.name = "triton-hopper" if self.use_sm90 else "triton"
        # The per-group minima and the workspace's alignment count against the logits budget too.
        self.score_bytes = (limits.logits_bytes - 2 * ALIGNMENT) * GROUP // (GROUP + 1)
        workspace.reserve(CALLER, *score_buffers(chunks.max_scores(limits.tokens, limits.context, self.score_bytes)))

    def prepare(self, q: torch.Tensor, weights: torch.Tensor, rope: RopeTable | None, batch: Batch) -> IndexerQueries:
        out = q.new_empty(q.shape, dtype=torch.float8_e4m3fn if self.quantized else q.dtype)
        scaled = q.new_empty(weights.shape, dtype=torch.float32)
        rope_heads(q, rope, batch, out, weights, scaled)
        return out, scaled

    def select(self, q: torch.Tensor, weights: torch.Tensor, cache: LayerCache, batch: Batch) -> torch.Tensor:
        out = q.new_empty((len(batch), self.spec.top_k), dtype=torch.int32)
        for tile, scratch in self._scored_tiles(q, weights, cache, batch):
            self._top_k(tile, scratch, batch.positions, batch.sequences, cache.latent_table, out, self.use_sm90)
        return out

    def _scored_tiles(
        self, q: torch.Tensor, weights: torch.Tensor, cache: LayerCache, batch: Batch
    ) -> Iterator[tuple[chunks.QueryTile, list[torch.Tensor]]]:
        """Each tile with its radix keys and their minima, which the next tile overwrites."""
        tokens = batch.positions, batch.sequences
        inputs = q.contiguous(), weights.contiguous(), *tokens, cache.keys, cache.key_table, cache.key_table.stride(0)
        is_prefill = self._is_prefill_like(batch)
        for tile in batch.cached((CALLER, self.score_bytes), lambda: self._tiles(batch)):
            scratch = self.workspace.take(CALLER, *score_buffers(tile.count * tile.width))
            self._score(tile, is_prefill, *inputs, *scratch, tile.start, tile.width)
            yield tile, scratch

    def _top_k(
        self, tile: chunks.QueryTile, scratch: list[torch.Tensor], positions: torch.Tensor, sequences: torch.Tensor,
        table: torch.Tensor, out: torch.Tensor, use_pdl: bool = False,
    ) -> None:  # fmt: skip
        warps = top_k.num_warps(out.shape[1], tile.count / self.num_sms)
        top_k.select_slots[(tile.count,)](
            *scratch, positions, sequences, table, table.stride(0), out, tile.start, tile.width,
            TOP_K=out.shape[1], launch_pdl=use_pdl, num_warps=warps, maxnreg=SELECT_REGISTERS,
        )  # fmt: skip

    def _is_prefill_like(self, batch: Batch) -> bool:
        """Whether most neighbouring tokens share a sequence. This affects only speed: both kernels take any batch."""
        max_decode_tokens = max(MIN_PREFILL_TOKENS, next_power_of_2(self.spec.limits.sequences))
        return bool(batch.spans) or len(batch) > max_decode_tokens

    def _tiles(self, batch: Batch) -> list[chunks.QueryTile]:
        if batch.spans:
            return chunks.tile(batch.spans, self.score_bytes)
        width = chunks.row_width(batch.max_context)
        max_rows = len(batch) if self._is_prefill_like(batch) else scores_sm90.DECODE_ROWS.value
        rows = chunks.max_scores(max_rows, width, self.score_bytes) // width
        return [
            chunks.QueryTile(start, min(rows, len(batch) - start), width, ()) for start in range(0, len(batch), rows)
        ]

    def _score(self, tile: chunks.QueryTile, is_prefill: bool, *arguments: torch.Tensor | int) -> None:
        layout, pages = self.spec.layout, tile.width // PAGE_SIZE
        shape = {"TOP_K": self.spec.top_k, "HEADS": self.spec.index_heads}
        if not self.use_sm90:
            splits = min(pages, ceil_div(PORTABLE_CTAS * self.num_sms, tile.count))
            scores.score_portable[tile.count, splits](
                *arguments, **shape, DIM=layout.index_dim, ROW_BYTES=layout.index_row_bytes, STORED=stored_type(layout)
            )
        elif is_prefill:
            quads = ceil_div(tile.count, scores_sm90.QUAD.value)
            pages_per_cta = min(PREFILL_PAGES, ceil_div(quads * pages, PREFILL_CTAS * self.num_sms))
            kv_splits = ceil_div(pages, pages_per_cta)
            if not tile.pieces:
                pages_per_cta, kv_splits = PREFILL_PAGES // 2, min(kv_splits, MAX_SPLITS)
            scores_sm90.score_prefill[quads, kv_splits](
                *arguments, tile.count, pages_per_cta, **shape, maxnreg=_registers(PREFILL_CTAS), launch_pdl=True
            )
        else:
            scores_sm90.score_decode[(DECODE_CTAS * self.num_sms,)](
                *arguments, tile.count, **shape, maxnreg=_registers(DECODE_CTAS), launch_pdl=True
            )
