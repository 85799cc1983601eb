"""The GPU layout of mxfp4 experts. Hopper has no fp4 MMA, so the kernels dequantize to bfloat16 in registers.

`pack` does most of that work at load time. It puts an e2m1 number's sign at bfloat16's sign bit and its other three
bits across the boundary of exponent and mantissa, or at a fixed shift from there. A mask then yields the number times
2 ** -126, even if it is subnormal, and one packed multiplication by the group's scale dequantizes two numbers.

Three such patterns fit in 16 bits. A fourth number takes the bits that are left, and an integer multiplication, which
is a sum of three shifts, moves them into place.
"""

import torch
import triton
import triton.language as tl

from baton_kernels.arithmetic import ceil_div
from baton_kernels.gemm.activations import swiglu
from baton_kernels.gemm.interface import MXFP4_GROUP, Weight
from baton_kernels.spec import UnsupportedError

GROUP = tl.constexpr(MXFP4_GROUP)
GROUPS = tl.constexpr(4)  # scale groups per K block; a 16-bit unit holds one number from each
BLOCK_K = GROUPS.value * MXFP4_GROUP
# The bit positions of the mantissa, the two exponent bits and the sign, for each number in a unit.
BIT_POSITIONS = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 14, 10, 11))
HEADROOM = tl.constexpr(32)  # weights come out 2 ** 32 too small, so that scales above 2 also fit bfloat16
INTERLEAVE = tl.constexpr(8)  # gate and up rows alternate in runs of this many, so that a thread holds both
DEQUANTIZE = tl.constexpr("""{
    .reg .b32 even, odd, scale, bits, zero; .reg .b16 s0, s1, s2, s3;
    shl.b32 even, $5, 7; and.b32 even, even, 0x7F807F80; mov.b32 {s0, s2}, even;
    shr.b32 odd, $5, 1; and.b32 odd, odd, 0x7F807F80; mov.b32 {s1, s3}, odd;
    mov.b32 zero, 0x80008000;
    and.b32 bits, $4, 0x81C081C0;
    mov.b32 scale, {s0, s0}; fma.rn.bf16x2 $0, bits, scale, zero;
    shl.b32 bits, $4, 3; and.b32 bits, bits, 0x81C081C0;
    mov.b32 scale, {s1, s1}; fma.rn.bf16x2 $1, bits, scale, zero;
    shl.b32 bits, $4, 6; and.b32 bits, bits, 0x81C081C0;
    mov.b32 scale, {s2, s2}; fma.rn.bf16x2 $2, bits, scale, zero;
    shr.b32 bits, $4, 7; and.b32 bits, bits, 0x00D800D8; mul.lo.u32 bits, bits, 0x821; and.b32 bits, bits, 0x81C081C0;
    mov.b32 scale, {s3, s3}; fma.rn.bf16x2 $3, bits, scale, zero;
}""")
PACK_CHUNK = 1 << 24  # values that are rearranged at one time, which bounds the temporary memory


def pack(stack: Weight, gated: bool) -> None:
    """Rearrange each expert in place, into int16 units [K blocks, N, GROUP] and scales [K blocks, N, GROUPS]."""
    assert stack.scales is not None
    n, k = stack.values.shape[1], 2 * stack.values.shape[2]
    if n % BLOCK_K or k % BLOCK_K:
        raise UnsupportedError(f"on a GPU, an fp4 expert's N and K must be multiples of {BLOCK_K}, not {n} and {k}")
    encodings = [
        [sum((number >> bit & 1) << at for bit, at in enumerate(bits)) for number in range(16)]
        for bits in BIT_POSITIONS
    ]
    tables = torch.tensor(encodings, dtype=torch.int32, device=stack.values.device)

    def by_k_block(rows: torch.Tensor) -> torch.Tensor:
        if gated:
            rows = rows.unflatten(1, (2, -1, INTERLEAVE.value)).transpose(1, 2).flatten(1, 3)
        return rows.unflatten(2, (k // BLOCK_K, len(BIT_POSITIONS), -1)).transpose(1, 2)

    chunk_size = ceil_div(PACK_CHUNK, n * k)
    for values, scales in zip(stack.values.split(chunk_size), stack.scales.split(chunk_size), strict=True):
        numbers = by_k_block(torch.stack((values & 0xF, values >> 4), -1).flatten(2)).unbind(3)
        units = torch.stack([table[codes.int()] for table, codes in zip(tables, numbers, strict=True)]).sum(0)
        values.view(torch.int16).view(units.shape).copy_(units)
        exponents = (by_k_block(scales).int() + (126 - HEADROOM.value)).clamp_max(254)
        scales.view(exponents.shape).copy_(exponents)


@triton.jit
def dequantize(units: tl.tensor, scales: tl.tensor) -> tl.tuple:
    """Each group's bfloat16 values, from int16 `units` [BLOCK_N, GROUP] and one int32 of `scales` per weight row."""
    TYPES: tl.constexpr = (tl.bfloat16, tl.bfloat16, tl.bfloat16, tl.bfloat16)
    return tl.inline_asm_elementwise(
        DEQUANTIZE, "=r,=r,=r,=r,r,r,r", [units, scales[:, None]], TYPES, is_pure=True, pack=2
    )


@triton.jit
def gate_and_up(x: tl.tensor) -> tl.tuple:
    return x.reshape(x.shape[0] // (2 * INTERLEAVE), 2, INTERLEAVE, x.shape[1]).permute(0, 2, 3, 1).split()


@triton.jit
def store_result(
    out: tl.tensor, acc: tl.tensor, pair: tl.tensor, valid: tl.tensor, column: tl.tensor, swiglu_limit: tl.tensor,
    GATED: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    """The epilogue: undo HEADROOM in `acc` [BLOCK_N, pairs], apply SwiGLU if GATED, and store."""
    acc *= 2.0**HEADROOM
    if not GATED:
        tl.store(out + pair.to(tl.int64)[None, :] * N + column[:, None], acc.to(tl.bfloat16), valid[None, :])
    else:
        within = column // (2 * INTERLEAVE) * INTERLEAVE + column % INTERLEAVE
        at, _ = gate_and_up(tl.where(valid, pair, -1)[None, :] * (N // 2) + within[:, None])
        gate, up = gate_and_up(acc)
        tl.store(out + at, swiglu(gate, up, swiglu_limit).to(tl.bfloat16), at >= 0)
