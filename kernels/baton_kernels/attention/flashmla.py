"""FlashMLA's Hopper kernels as back ends. They know 64 and 128 heads, so fewer are padded."""

from types import ModuleType

import torch
import triton
import triton.language as tl

from baton_kernels.arithmetic import ceil_div
from baton_kernels.attention.support import (
    HOPPER,
    LATENT_DIM,
    library,
    listed_slots,
    pad_heads,
    require,
    require_card,
    require_rows,
)
from baton_kernels.batch import Batch
from baton_kernels.cache.choose import choose_cache_ops
from baton_kernels.layout import PAGE_SIZE, CacheKind, LayerCache
from baton_kernels.spec import AttentionSpec
from baton_kernels.workspace import Request, Workspace

NAME = "flashmla"
HEAD_BLOCK, MOST_HEADS, SLOT_BLOCK = 64, 128, 128


def _load(spec: AttentionSpec, *kinds: CacheKind) -> ModuleType:
    require_card(NAME, spec, HOPPER)
    require_rows(NAME, spec, *kinds)
    require(NAME, spec.heads <= MOST_HEADS, f"at most {MOST_HEADS} heads", spec.heads)
    require(NAME, spec.top_k > 0 and not spec.top_k % SLOT_BLOCK, f"a top-k in steps of {SLOT_BLOCK}", spec.top_k)
    flash_mla = library(NAME, "flash_mla")
    require(NAME, getattr(flash_mla, "has_legacy", bool)(), "sgl-flash-mla with its Hopper kernels", "this build")
    return flash_mla


class FlashMLADecode:
    name = NAME

    def __init__(self, spec: AttentionSpec, workspace: Workspace) -> None:
        self.flash_mla, self.spec = _load(spec, "fp8"), spec
        # A schedule depends on the shapes alone, and captured graphs hold its address.
        self.schedules: dict[int, object] = {}

    def __call__(self, q: torch.Tensor, cache: LayerCache, batch: Batch, slots: torch.Tensor | None) -> torch.Tensor:
        if not len(q):
            return q[..., :LATENT_DIM]
        schedule = self.schedules.get(len(q)) or self.flash_mla.get_mla_metadata()[0]
        if not torch.cuda.is_current_stream_capturing():  # one made in a capture is filled only by its replays
            self.schedules[len(q)] = schedule
        slots = listed_slots(cache, batch, slots, self.spec.top_k)
        out, _ = self.flash_mla.flash_mla_with_kvcache(
            pad_heads(q, HEAD_BLOCK)[:, None], cache.latents[:, :, None], None, None, LATENT_DIM, schedule,
            softmax_scale=self.spec.scale, is_fp8_kvcache=True, indices=slots[:, None], use_legacy=True,
        )  # fmt: skip
        return out[:, 0, : q.shape[1]]


@triton.jit
def _to_positions(
    slots: tl.tensor, blocks: tl.tensor, out: tl.tensor, top_k: tl.constexpr, width: tl.constexpr, page: tl.constexpr
) -> None:
    """Slots to positions in their sequence, given each of its pages' place in its block table."""
    column = tl.arange(0, width)
    at = tl.program_id(0).to(tl.int64) * top_k + column
    slot = tl.load(slots + at, column < top_k, -1)
    block = tl.load(blocks + slot // page, slot >= 0)
    tl.store(out + at, tl.where(slot >= 0, block * page + slot % page, -1), column < top_k)


class FlashMLAPrefill:
    """Reads bf16 only, so each span's context is first gathered and upconverted."""

    name = NAME

    def __init__(self, spec: AttentionSpec, workspace: Workspace) -> None:
        self.flash_mla = _load(spec, "fp8", "fp8-plain", "unquantized")
        self.spec, self.workspace, self.gather = spec, workspace, choose_cache_ops(spec.device).gather
        self.order = torch.arange(ceil_div(spec.limits.context, PAGE_SIZE), dtype=torch.int32, device=spec.device)
        workspace.reserve(self.name, *self._scratch(spec.limits.tokens, spec.limits.context))

    def _scratch(self, tokens: int, context: int) -> list[Request]:
        return [((context, self.spec.layout.key_dim), torch.bfloat16), ((tokens, self.spec.top_k), torch.int32)]

    def __call__(self, q: torch.Tensor, cache: LayerCache, batch: Batch, slots: torch.Tensor | None) -> torch.Tensor:
        if not len(q):
            return q[..., :LATENT_DIM]
        top_k, padded = self.spec.top_k, pad_heads(q, HEAD_BLOCK)
        slots = listed_slots(cache, batch, slots, top_k).contiguous()
        blocks = self.order.new_empty(len(cache.latents))
        results, start = [], 0
        for span, alone in zip(batch.spans, batch.once(FlashMLAPrefill, lambda: _each_span(batch)), strict=True):
            part, pages = slice(start, start + span.count), ceil_div(span.context, PAGE_SIZE)
            keys, positions = self.workspace.take(self.name, *self._scratch(span.count, span.context))
            self.gather(cache, alone, keys)
            blocks[cache.latent_table[span.sequence, :pages]] = self.order[:pages]
            _to_positions[(span.count,)](
                slots[part], blocks, positions, top_k, triton.next_power_of_2(top_k), PAGE_SIZE
            )
            out, _, _ = self.flash_mla.flash_mla_sparse_fwd(
                padded[part], keys[:, None], positions[:, None], self.spec.scale, use_legacy=True, return_log2_lse=False
            )
            results.append(out[:, : q.shape[1]])
            start = part.stop
        return results[0] if len(results) == 1 else torch.cat(results)


def _each_span(batch: Batch) -> list[Batch]:
    counts = [span.count for span in batch.spans]
    parts = zip(batch.positions.split(counts), batch.sequences.split(counts), batch.spans, strict=True)
    return [Batch(positions, sequences, span.context, (span,)) for positions, sequences, span in parts]
