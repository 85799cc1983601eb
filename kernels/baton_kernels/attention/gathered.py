"""The base of sparse prefill backends that read only bfloat16. It first gathers and dequantizes each span's context."""

from abc import ABC, abstractmethod

import torch
import triton
import triton.language as tl

from baton_kernels.arithmetic import next_power_of_2
from baton_kernels.attention.support import LATENT_DIM, explicit_slots, pad_heads, page_indices, require_kv_layout
from baton_kernels.batch import Batch
from baton_kernels.kv_cache.gpu import TritonKVCacheOps
from baton_kernels.kv_cache.layout import PAGE_SIZE, CacheKind, LayerCache
from baton_kernels.spec import AttentionSpec
from baton_kernels.workspace import BufferSpec, Workspace

ALL_CACHE_KINDS: tuple[CacheKind, ...] = ("fp8", "fp8-plain", "unquantized")


@triton.jit
def _to_positions(
    slots: tl.tensor, blocks: tl.tensor, out: tl.tensor, top_k: tl.constexpr, width: tl.constexpr, page: tl.constexpr
) -> None:
    """Convert KV slots to positions in their sequence. `blocks` is the inverse of its block table."""
    column = tl.arange(0, width)
    at = tl.program_id(0).to(tl.int64) * top_k + column
    slot = tl.load(slots + at, column < top_k, -1)
    block = tl.load(blocks + slot // page, slot >= 0)
    tl.store(out + at, tl.where(slot >= 0, block * page + slot % page, -1), column < top_k)


class GatheredPrefill(ABC):
    name: str
    head_block: int  # heads are padded to a multiple of this

    def __init__(self, spec: AttentionSpec, workspace: Workspace) -> None:
        require_kv_layout(self.name, spec, *ALL_CACHE_KINDS)
        self.spec, self.workspace, self.gather = spec, workspace, TritonKVCacheOps().gather
        workspace.reserve(self.name, *self._scratch(spec.limits.tokens, spec.limits.context))

    @abstractmethod
    def attend(self, q: torch.Tensor, keys: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """Attend to the rows of `keys` at `positions` [tokens, top_k], skipping each -1."""

    def _scratch(self, tokens: int, context: int) -> list[BufferSpec]:
        return [((context, self.spec.layout.key_dim), torch.bfloat16), ((tokens, self.spec.top_k), torch.int32)]

    def __call__(self, q: torch.Tensor, cache: LayerCache, batch: Batch, slots: torch.Tensor | None) -> torch.Tensor:
        if not len(q):
            return q[..., :LATENT_DIM]
        top_k, padded = self.spec.top_k, pad_heads(q, self.head_block)
        slots = explicit_slots(cache, batch, slots, top_k).contiguous()
        results, start = [], 0
        for span, span_batch in zip(batch.spans, batch.cached(GatheredPrefill, lambda: _each_span(batch)), strict=True):
            tokens = slice(start, start + span.count)
            keys, positions = self.workspace.take(self.name, *self._scratch(span.count, span.context))
            self.gather(cache, span_batch, keys)
            _to_positions[(span.count,)](
                slots[tokens], page_indices(cache, span), positions, top_k, next_power_of_2(top_k), PAGE_SIZE
            )
            results.append(self.attend(padded[tokens], keys, positions)[:, : q.shape[1]])
            start = tokens.stop
        return results[0] if len(results) == 1 else torch.cat(results)


def _each_span(batch: Batch) -> list[Batch]:
    counts = [span.count for span in batch.spans]
    parts = zip(batch.positions.split(counts), batch.sequences.split(counts), batch.spans, strict=True)
    return [Batch(positions, sequences, span.context, (span,)) for positions, sequences, span in parts]
