"""The launchers of the KV cache kernels."""

from itertools import accumulate
from typing import Any

import torch
import triton.language as tl

from baton_kernels.arithmetic import ceil_div
from baton_kernels.batch import Batch
from baton_kernels.kv_cache import kernels as kernels
from baton_kernels.kv_cache.interface import RopeTable
from baton_kernels.kv_cache.layout import CacheLayout, LayerCache
from baton_kernels.norm.interface import NormWeights

FLOAT_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
HEAD_BLOCK = 16
GATHER_ROWS = 16


def stored_type(layout: CacheLayout) -> tl.dtype:
    return FLOAT_TYPES[layout.dtype] if layout.kind == "unquantized" else tl.float8e4nv


def latent_format(layout: CacheLayout) -> dict[str, Any]:
    return {
        "plain_scale": layout.value_scale,
        "LATENT": layout.latent_dim,
        "ROPE": layout.rope_dim,
        "ROW_BYTES": layout.latent_row_bytes,
        "STORED": stored_type(layout),
        "SCALED": layout.kind == "fp8",
    }


def _rope_arguments(rope: RopeTable | None, batch: Batch) -> dict[str, Any]:
    return {
        "cos_sin": rope.cos_sin if rope else None,
        "positions": batch.positions,
        "WIDTH": rope.cos_sin.shape[1] if rope else 0,
        "INTERLEAVED": bool(rope and rope.interleaved),
        "enable_fp_fusion": False,  # without FMAs, the stored bytes equal the reference implementation's
    }


def _write_arguments(
    norm: NormWeights | None, rope: RopeTable | None, table: torch.Tensor, batch: Batch
) -> dict[str, Any]:
    return {
        **(norm._asdict() if norm else {"weight": None, "bias": None, "eps": 0.0}),
        **_rope_arguments(rope, batch),
        "sequences": batch.sequences,
        "table": table,
        "table_stride": table.stride(0),
        "num_warps": 1,
    }


def rope_heads(
    x: torch.Tensor, rope: RopeTable | None, batch: Batch, out: torch.Tensor, weights: torch.Tensor | None = None,
    scaled_weights: torch.Tensor | None = None,
) -> None:  # fmt: skip
    tokens, heads, dim = x.shape
    kernels.rope_heads[tokens, ceil_div(heads, HEAD_BLOCK)](
        x, *x.stride()[:2], out, *out.stride()[:2],
        weights=weights, weight_stride=0 if weights is None else weights.stride(0), scaled_weights=scaled_weights,
        HEADS=heads, DIM=dim, BLOCK=HEAD_BLOCK, **_rope_arguments(rope, batch),
    )  # fmt: skip


class TritonKVCacheOps:
    name = "triton"

    def write_latents(
        self, rows: torch.Tensor, norm: NormWeights | None, rope: RopeTable | None, cache: LayerCache, batch: Batch
    ) -> None:
        kernels.write_latents[(len(batch),)](
            rows, None, None, rows.stride(0), pool=cache.latents,
            **latent_format(cache.layout), **_write_arguments(norm, rope, cache.latent_table, batch),
        )  # fmt: skip

    def write_keys(
        self, keys: torch.Tensor, norm: NormWeights | None, rope: RopeTable | None, cache: LayerCache, batch: Batch
    ) -> None:
        layout = cache.layout
        kernels.write_keys[(len(batch),)](
            keys, None, None, keys.stride(0), pool=cache.keys,
            DIM=layout.index_dim, ROW_BYTES=layout.index_row_bytes, STORED=stored_type(layout),
            **_write_arguments(norm, rope, cache.key_table, batch),
        )  # fmt: skip

    def apply_rope(self, x: torch.Tensor, rope: RopeTable, batch: Batch, out: torch.Tensor) -> None:
        rope_heads(x, rope, batch, out)

    def gather(self, cache: LayerCache, batch: Batch, out: torch.Tensor) -> None:
        contexts = [span.context for span in batch.spans]

        def describe() -> torch.Tensor:
            starts = accumulate(contexts, initial=0)
            rows = [(span.sequence, span.context, next(starts)) for span in batch.spans]
            return torch.tensor(rows, dtype=torch.int32).to(out.device, non_blocking=True)

        table = cache.latent_table
        kernels.gather[ceil_div(max(contexts, default=0), GATHER_ROWS), len(contexts)](
            cache.latents, table, table.stride(0), batch.cached(TritonKVCacheOps.gather, describe), out, out.stride(0),
            BLOCK=GATHER_ROWS, **latent_format(cache.layout),
        )  # fmt: skip
