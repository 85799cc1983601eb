"""Attention in plain torch: the CPU path, and the definition that the GPU kernels are tested against."""

import torch
import torch.nn.functional as F

from baton_kernels.batch import Batch, Span
from baton_kernels.cache.reference import page_slots, read_rows, wide_dtype
from baton_kernels.layout import PAGE_SIZE, LayerCache
from baton_kernels.spec import AttentionSpec
from baton_kernels.workspace import Workspace

TILE_VALUES = 1 << 24  # the most scores or upconverted cache values held at one time, unless one token needs more
QUERY_TILE = 256  # a tile skips the keys after its last query, so short tiles halve the work of a causal span
SHORT_CONTEXT = 256  # padding a context this far costs less than another round of calls
MASKED_REACH = 16  # on a CPU, one product over a context this many times top-k still beats gathering for each query


def decode_groups(batch: Batch, width: int, longest: int) -> list[tuple[torch.Tensor | slice, int]]:
    """Decode tokens to compute together, each group with its longest context.

    A token reads at most `longest` keys of `width` values. A CPU groups tokens of similar contexts. A GPU may be
    capturing a graph, and must not look at them.
    """

    def group() -> list[tuple[torch.Tensor | slice, int]]:
        if batch.positions.is_cuda:
            step = max(1, TILE_VALUES // (width * longest))
            return [(slice(start, start + step), batch.max_context) for start in range(0, len(batch), step)]
        positions = batch.positions.tolist()
        buckets: dict[int, list[int]] = {}
        for token, position in enumerate(positions):
            buckets.setdefault(max(position, SHORT_CONTEXT - 1).bit_length(), []).append(token)
        groups: list[tuple[torch.Tensor | slice, int]] = []
        for tokens in buckets.values():
            context = max(0, *(positions[token] for token in tokens)) + 1
            step = max(1, TILE_VALUES // (width * min(context, longest)))
            if len(tokens) == len(positions) <= step:
                return [(slice(None), context)]
            groups += [(part, context) for part in torch.tensor(tokens).split(step)]
        return groups

    return batch.once((decode_groups, width, longest), group)


def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, allowed: torch.Tensor, scale: float) -> torch.Tensor:
    """[batch, queries, heads, v_dim] from `q` [batch, queries, heads, dim] and `k`, `v` [batch, keys, groups, dim].

    `allowed` is bool [batch, queries, keys]. A query that is allowed nothing gets zeros.
    """
    k, v, allowed = k.transpose(1, 2), v.transpose(1, 2), allowed[:, None]
    if q.shape[1] == 1:  # the heads of a group stand in for queries, so that its keys are read once
        folded = q.reshape(len(q), k.shape[1], -1, q.shape[-1]).to(k.dtype)
        return F.scaled_dot_product_attention(folded, k, v, allowed, scale=scale).flatten(1, 2)[:, None]
    q = q.transpose(1, 2).to(k.dtype)
    return F.scaled_dot_product_attention(q, k, v, allowed, scale=scale, enable_gqa=True).transpose(1, 2)


def _attend_span(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, chosen: torch.Tensor | None, scale: float, out: torch.Tensor
) -> None:
    """The last queries of a context attend to their `chosen` positions (-1 for none), or else to all so far."""
    count, context = len(q), len(k)
    step = max(1, min(QUERY_TILE, TILE_VALUES // (context * q.shape[1])))
    for start in range(0, count, step):
        rows = slice(start, min(start + step, count))
        end = context - count + rows.stop
        if chosen is None:
            allowed = q.new_ones((rows.stop - start, end), dtype=torch.bool).tril_(context - count + start)
        else:
            allowed = q.new_zeros((rows.stop - start, end + 1), dtype=torch.bool)
            allowed = allowed.scatter_(1, chosen[rows].long() + 1, True)[:, 1:]
        out[rows] = attend(q[None, rows], k[None, :end], v[None, :end], allowed[None], scale)[0, ..., : out.shape[-1]]


class TorchAttention:
    """Serves decode and prefill.

    It also takes grouped-query attention without padding. Queries narrower than a row mean that the row's latent
    part holds the values of several key heads, and its RoPE part their keys. The result is then as wide as a query.
    """

    name = "torch"

    def __init__(self, spec: AttentionSpec, workspace: Workspace) -> None:
        self.scale = spec.scale
        self.wide = wide_dtype(spec.device)

    def __call__(self, q: torch.Tensor, cache: LayerCache, batch: Batch, slots: torch.Tensor | None) -> torch.Tensor:
        out = q.new_empty((*q.shape[:2], min(q.shape[2], cache.layout.latent_dim)))
        start = 0
        for span in batch.spans:
            rows = slice(start, start + span.count)
            self._prefill(q[rows], cache, span, None if slots is None else slots[rows], out[rows])
            start += span.count
        if not batch.spans:
            self._decode(q, cache, batch, slots, out)
        return out

    def _decode(
        self, q: torch.Tensor, cache: LayerCache, batch: Batch, slots: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        longest = batch.max_context if slots is None else slots.shape[1]
        for tokens, context in decode_groups(batch, cache.layout.key_dim, longest):
            if slots is None:
                chosen = page_slots(cache.latent_table[batch.sequences[tokens]], context)
                allowed = torch.arange(context, device=q.device) <= batch.positions[tokens, None]
            else:
                chosen = slots[tokens]
                if not q.is_cuda and context < longest and chosen[:, context:].max() < 0:
                    chosen = chosen[:, :context]
                allowed = (chosen >= 0) & (batch.positions[tokens, None] >= 0)
            out[tokens] = self._gathered(q[tokens], cache, chosen, allowed)

    def _prefill(
        self, q: torch.Tensor, cache: LayerCache, span: Span, slots: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        if slots is not None and (q.is_cuda or span.context > min(MASKED_REACH, span.count) * slots.shape[1]):
            step = max(1, TILE_VALUES // (slots.shape[1] * cache.layout.key_dim))
            for queries, chosen, result in zip(q.split(step), slots.split(step), out.split(step), strict=True):
                result.copy_(self._gathered(queries, cache, chosen, chosen >= 0))
            return
        pages = cache.latent_table[span.sequence, : -(-span.context // PAGE_SIZE)]
        positions = None
        if slots is not None:
            shift = pages.new_zeros(len(cache.latents) + 1)  # from slot to position; the last entry keeps -1 as it is
            shift[pages] = (torch.arange(len(pages), dtype=pages.dtype) - pages) * PAGE_SIZE
            positions = slots + shift[slots // PAGE_SIZE]
        k, v = self._read(cache, page_slots(pages, span.context), q.shape[2])
        _attend_span(q, k, v, positions, self.scale, out)

    def _gathered(self, q: torch.Tensor, cache: LayerCache, slots: torch.Tensor, allowed: torch.Tensor) -> torch.Tensor:
        # A masked NaN would still poison the sums, so the places that are not allowed repeat a row that is.
        filler = (slots * allowed).amax(1, keepdim=True)
        k, v = self._read(cache, torch.where(allowed, slots, filler), q.shape[2])
        result = attend(q[:, None], k, v, allowed[:, None], self.scale)[:, 0, :, : cache.layout.latent_dim]
        return torch.where(allowed.any(1)[:, None, None], result, 0).to(q.dtype)

    def _read(self, cache: LayerCache, slots: torch.Tensor, width: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Keys and values [..., groups, width]. They are equally wide, as torch's fused attention requires."""
        heads = read_rows(cache, slots, self.wide).unflatten(-1, (-1, width))
        if width == cache.layout.key_dim:
            return heads, heads
        v, k = heads.chunk(2, -2)
        return k, v


class TorchRagged:
    name = "torch"

    def __init__(self, spec: AttentionSpec, workspace: Workspace) -> None:
        self.scale = spec.scale
        self.wide = wide_dtype(spec.device)

    def __call__(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, batch: Batch) -> torch.Tensor:
        out = q.new_empty((*q.shape[:2], v.shape[2]))
        counts, contexts = [span.count for span in batch.spans], [span.context for span in batch.spans]
        spans = zip(q.split(counts), k.split(contexts), v.split(contexts), out.split(counts), strict=True)
        for queries, keys, values, result in spans:
            _attend_span(queries, keys.to(self.wide), values.to(self.wide), None, self.scale, result)
        return out
