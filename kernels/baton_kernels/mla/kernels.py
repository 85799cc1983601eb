"""MLA's fused kernels: the KV cache write, query absorption, and the value projection.

In a decode step each of these operations is too small to fill the GPU, so the first two kernels run several of them in
one launch, and a CTA's index selects its role. The per-head GEMMs do not loop over K. A CTA loads its whole weight tile
before the PDL wait, which hides the load behind the previous kernel.
"""

import triton
import triton.language as tl

from baton_kernels.common import pdl
from baton_kernels.gemm.activations import GROUP, group_scale
from baton_kernels.kv_cache.kernels import rope_head_block, write_keys, write_latents
from baton_kernels.norm.gpu import rms_norm_row

BLOCK_M = tl.constexpr(64)  # tokens per tile of the absorption GEMM


@triton.jit(do_not_specialize=["q_splits", "row_splits", "key_splits", "positions", "sequences", "table", "key_table"])
def write_kv(
    q: tl.tensor, q_splits: int, q_split_stride: int, q_stride: int, q_weight: tl.tensor, q_eps: float,
    out: tl.tensor, values: tl.tensor, scales: tl.tensor, scale_stride: int,
    row: tl.tensor, row_splits: int, row_split_stride: int, row_stride: int, row_weight: tl.tensor, row_eps: float,
    row_angles: tl.tensor, table: tl.tensor, table_stride: int, latents: tl.tensor, ROW_INTERLEAVED: tl.constexpr,
    key: tl.tensor, key_splits: int, key_split_stride: int, key_stride: int, key_weight: tl.tensor, key_eps: float,
    key_bias: tl.tensor, key_angles: tl.tensor, key_table: tl.tensor, key_table_stride: int, keys: tl.tensor,
    KEY_INTERLEAVED: tl.constexpr, positions: tl.tensor, sequences: tl.tensor, plain_scale: float,
    Q_DIM: tl.constexpr, KEY_DIM: tl.constexpr, KEY_BYTES: tl.constexpr, LATENT: tl.constexpr, ROPE: tl.constexpr,
    ROW_BYTES: tl.constexpr, STORED: tl.constexpr, SCALED: tl.constexpr,
) -> None:  # fmt: skip
    pdl.launch_dependents_early()
    role = tl.program_id(1)
    if role == 0:
        q += tl.program_id(0).to(tl.int64) * q_stride
        rms_norm_row(q, q_splits, q_split_stride, None, q_weight, q_eps, out, values, scales, scale_stride, Q_DIM)
    elif role == 1:
        write_latents(
            row, row_splits, row_split_stride, row_stride, row_weight, None, row_eps, row_angles, positions, sequences,
            table, table_stride, latents, plain_scale, LATENT, ROPE, ROW_BYTES, STORED, SCALED, ROPE, ROW_INTERLEAVED,
        )  # fmt: skip
    elif key is not None:
        write_keys(
            key, key_splits, key_split_stride, key_stride, key_weight, key_bias, key_eps, key_angles, positions,
            sequences, key_table, key_table_stride, keys, KEY_DIM, KEY_BYTES, STORED, ROPE, KEY_INTERLEAVED,
        )  # fmt: skip


@triton.jit
def _absorb_tile(
    work: tl.tensor, q: tl.tensor, q_stride: int, q_head_stride: int, key_up: tl.tensor, up_stride: int,
    out: tl.tensor, tokens: int, HEADS: tl.constexpr, NOPE: tl.constexpr, LATENT: tl.constexpr, ROPE: tl.constexpr,
    BLOCK_N: tl.constexpr, ATTENTION_NEXT: tl.constexpr,
) -> None:  # fmt: skip
    """Compute BLOCK_N latent values of one head for BLOCK_M tokens."""
    TILES: tl.constexpr = LATENT // BLOCK_N
    column = work % TILES * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    head = work // TILES % HEADS
    token = (work // (TILES * HEADS) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]).to(tl.int64)
    k = tl.arange(0, triton.next_power_of_2(NOPE))
    up = tl.load(key_up + head * up_stride + k[:, None] * LATENT + column, k[:, None] < NOPE, 0.0)
    if ATTENTION_NEXT:
        pdl.wait()
    else:
        pdl.wait_and_launch_dependents()
    q += token * q_stride + head * q_head_stride + k[None, :]
    acc = tl.dot(tl.load(q, (token < tokens) & (k[None, :] < NOPE), 0.0), up)
    tl.store(out + (token * HEADS + head) * (LATENT + ROPE) + column, acc, token < tokens)


@triton.jit(do_not_specialize=["tokens", "weight_splits", "positions"])
def absorb_queries(
    q: tl.tensor, q_stride: int, q_head_stride: int, key_up: tl.tensor, up_stride: int, angles: tl.tensor,
    out: tl.tensor, positions: tl.tensor, tokens: int,
    index_q: tl.tensor, index_stride: int, index_head_stride: int, index_angles: tl.tensor, index_out: tl.tensor,
    weights: tl.tensor, weight_splits: int, weight_split_stride: int, weight_stride: int, scaled_weights: tl.tensor,
    INDEX_HEADS: tl.constexpr, INDEX_DIM: tl.constexpr, INDEX_INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr, NOPE: tl.constexpr, LATENT: tl.constexpr, ROPE: tl.constexpr, INTERLEAVED: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The first CTAs compute the GEMM's tiles, if there is a `key_up`. The rest apply RoPE to the heads."""
    HEAD_CTAS: tl.constexpr = (HEADS + BLOCK - 1) // BLOCK
    TOKEN_CTAS: tl.constexpr = HEAD_CTAS + (INDEX_HEADS + BLOCK - 1) // BLOCK
    work = tl.program_id(0)
    rest = work if key_up is None else work - tl.cdiv(tokens, BLOCK_M) * HEADS * (LATENT // BLOCK_N)
    token, block = rest // TOKEN_CTAS, rest % TOKEN_CTAS
    if key_up is not None and rest < 0:
        _absorb_tile(
            work, q, q_stride, q_head_stride, key_up, up_stride, out, tokens, HEADS, NOPE, LATENT, ROPE, BLOCK_N,
            index_q is None,
        )  # fmt: skip
    elif block < HEAD_CTAS:
        rope_head_block(
            token, block, q + NOPE, q_stride, q_head_stride, out + LATENT, HEADS * (LATENT + ROPE), LATENT + ROPE,
            angles, positions, None, None, None, None, None, HEADS, ROPE, BLOCK, ROPE, INTERLEAVED,
        )  # fmt: skip
    elif index_q is not None:
        rope_head_block(
            token, block - HEAD_CTAS, index_q, index_stride, index_head_stride, index_out, INDEX_HEADS * INDEX_DIM,
            INDEX_DIM, index_angles, positions, weights, weight_splits, weight_split_stride, weight_stride,
            scaled_weights, INDEX_HEADS, INDEX_DIM, BLOCK, ROPE, INDEX_INTERLEAVED,
        )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def project_values(
    attn_out: tl.tensor, stride: int, head_stride: int, value_up: tl.tensor, up_stride: int, tokens: int,
    out: tl.tensor, values: tl.tensor, scales: tl.tensor, scale_stride: int, V_DIM: tl.constexpr, LATENT: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """A CTA computes 128 values of one head, which is one fp8 scale group, so it can also quantize them."""
    pdl.launch_dependents_early()
    group, width = tl.program_id(0), tl.num_programs(0) * GROUP
    head, column = group * GROUP // V_DIM, group * GROUP + tl.arange(0, GROUP)[:, None]
    token = (tl.program_id(1) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)).to(tl.int64)
    valid, k = token < tokens, tl.arange(0, LATENT)
    value_up += head * up_stride + group * GROUP % V_DIM * LATENT
    pdl.prefetch_rows(value_up, 8 * LATENT, GROUP // 8, 8 * LATENT)
    up = tl.load(value_up + tl.arange(0, GROUP)[:, None] * LATENT + k[None, :])
    pdl.wait_and_launch_dependents()
    x = tl.load(attn_out + token[None, :] * stride + head * head_stride + k[:, None], valid[None, :], 0.0)
    y = tl.dot(up, x).to(out.dtype.element_ty)
    at = token[None, :] * width + column
    tl.store(out + at, y, valid[None, :])
    if values is not None:
        y = y.to(tl.float32)
        scale = group_scale(tl.max(tl.abs(y), 0))
        tl.store(values + at, (y * (1 / scale)[None, :]).to(values.dtype.element_ty), valid[None, :])
        tl.store(scales + group * scale_stride + token, scale, valid)
