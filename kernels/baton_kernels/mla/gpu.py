"""The launchers of MLA's fused kernels, for Hopper, bfloat16 and latent rows of 512 + 64 values."""

from typing import Any

import torch

from baton_kernels.arithmetic import ceil_div, next_power_of_2
from baton_kernels.batch import Batch
from baton_kernels.common.partials import partials_args
from baton_kernels.gemm.activations import empty_activations
from baton_kernels.gemm.interface import WEIGHT_BLOCK, Activations
from baton_kernels.indexer.interface import Indexer, IndexerQueries
from baton_kernels.kv_cache.gpu import latent_format
from baton_kernels.kv_cache.interface import KVCacheOps, RopeTable
from baton_kernels.kv_cache.layout import LayerCache
from baton_kernels.mla import kernels
from baton_kernels.mla.interface import IndexerInputs, KVWrite
from baton_kernels.mla.reference import UnfusedMla
from baton_kernels.norm.interface import NormOps, NormWeights
from baton_kernels.spec import AttentionSpec

HEAD_BLOCK = 16
TILE_VALUES = 128 * 128  # the values of `key_up` that one CTA loads
SMALL_BLOCK_M, LARGE_BLOCK_M = 16, 64  # tokens per CTA of the value projection
MAX_SMALL_TOKENS = 256  # Larger steps get launches that suit prefill, where they do not go to cuBLAS.
WRITE_WARPS = 4  # per token when there are partials to reduce; a larger batch needs only one
# Multiplications are not fused into FMAs, so that RoPE rounds as in the reference implementation.
OPTIONS = {"launch_pdl": True, "enable_fp_fusion": False}


class FusedMla(UnfusedMla):
    name = "fused"
    # cuBLAS is faster above this many tokens to absorb, or this many groups of 128 values to project.
    max_absorb_tokens: float = 256
    max_value_groups: float = 2048

    def __init__(
        self, spec: AttentionSpec, norm: NormOps, cache: KVCacheOps, indexer: Indexer | None, fp8: bool
    ) -> None:
        super().__init__(spec, norm, cache, indexer)
        self.fp8 = fp8

    def write_kv(
        self, q: torch.Tensor, q_norm: NormWeights | None, row: KVWrite, key: KVWrite | None, cache: LayerCache,
        batch: Batch,
    ) -> Activations:  # fmt: skip
        if q_norm is None:
            return super().write_kv(q, q_norm, row, key, cache, batch)
        layout, (tokens, q_dim) = self.layout, q.shape[1:]
        out, targets = empty_activations(tokens, q_dim, q_norm.weight, self.fp8)
        key_args: tuple[Any, ...] = None, 0, 0, 0, None, 0.0, None, None, None, 0, None, False
        if key:
            key_pool = cache.key_table, cache.key_table.stride(0), cache.keys
            key_args = *partials_args(key.partials), *key.norm, key.rope.cos_sin, *key_pool, key.rope.interleaved
        kernels.write_kv[tokens, 3 if key else 2](
            *partials_args(q), q_norm.weight, q_norm.eps, *targets,
            *partials_args(row.partials), row.norm.weight, row.norm.eps, row.rope.cos_sin,
            cache.latent_table, cache.latent_table.stride(0), cache.latents, row.rope.interleaved,
            *key_args, batch.positions, batch.sequences,
            Q_DIM=q_dim, KEY_DIM=layout.index_dim, KEY_BYTES=layout.index_row_bytes, **latent_format(layout),
            num_warps=WRITE_WARPS if q.dtype == torch.float32 else 1, **OPTIONS,
        )  # fmt: skip
        return out

    def absorb_queries(
        self, q: torch.Tensor, key_up: torch.Tensor, rope: RopeTable, index: IndexerInputs | None, batch: Batch
    ) -> tuple[torch.Tensor, IndexerQueries | None]:
        tokens, (heads, nope, latent) = len(q), key_up.shape
        if tokens > self.max_absorb_tokens:
            return super().absorb_queries(q, key_up, rope, index, batch)
        out = q.new_empty((tokens, heads, self.layout.key_dim))
        block_n = min(latent, TILE_VALUES // next_power_of_2(nope))
        gemm_ctas = ceil_div(tokens, kernels.BLOCK_M.value) * heads * (latent // block_n)
        rope_ctas = tokens * ceil_div(heads, HEAD_BLOCK)
        prepared = None
        indexer_args: tuple[Any, ...] = None, 0, 0, None, None, None, 0, 0, 0, None, 0, 0, False
        if index:
            stored = q.dtype if self.layout.kind == "unquantized" else torch.float8_e4m3fn
            prepared = q.new_empty(index.q.shape, dtype=stored), q.new_empty(index.q.shape[:2], dtype=torch.float32)
            indexer_args = (
                index.q, *index.q.stride()[:2], index.rope.cos_sin, prepared[0], *partials_args(index.weights),
                prepared[1], *index.q.shape[1:], index.rope.interleaved,
            )  # fmt: skip
            rope_ctas += tokens * ceil_div(index.q.shape[1], HEAD_BLOCK)
        # In a large step RoPE has its own launch, where the GEMM's shared memory does not limit its occupancy.
        launches: list[tuple[int, torch.Tensor | None]] = [(gemm_ctas, key_up), (rope_ctas, None)]
        for ctas, up in launches if tokens > MAX_SMALL_TOKENS else [(gemm_ctas + rope_ctas, key_up)]:
            kernels.absorb_queries[(ctas,)](
                q, *q.stride()[:2], up, key_up.stride(0), rope.cos_sin, out, batch.positions, tokens, *indexer_args,
                heads, nope, latent, self.layout.rope_dim, rope.interleaved, block_n, HEAD_BLOCK, **OPTIONS,
            )  # fmt: skip
        return out, prepared

    def project_values(self, attn_out: torch.Tensor, value_up: torch.Tensor) -> Activations:
        tokens, (heads, v_dim, latent) = len(attn_out), value_up.shape
        if tokens * heads * v_dim // WEIGHT_BLOCK > self.max_value_groups:
            return super().project_values(attn_out, value_up)
        out, targets = empty_activations(tokens, heads * v_dim, attn_out, self.fp8)
        block_m = SMALL_BLOCK_M if tokens <= MAX_SMALL_TOKENS else LARGE_BLOCK_M
        kernels.project_values[heads * v_dim // WEIGHT_BLOCK, ceil_div(tokens, block_m)](
            attn_out, *attn_out.stride()[:2], value_up, value_up.stride(0), tokens, *targets, v_dim, latent,
            block_m, num_warps=8, maxnreg=128, launch_pdl=True,
        )  # fmt: skip
        return out
