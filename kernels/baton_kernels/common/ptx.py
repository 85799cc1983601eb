"""Inline PTX for what Gluon lacks: scattered shared-memory access, bit and warp operations, and a barrier across CTAs.

An `array` is the address of int32 words in shared memory. The compiler does not see these accesses, so callers must
place their own barriers.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

STORE_BIT_INDICES = gl.constexpr(
    "{ .reg .pred p; .reg .b32 address, t; mov.b32 address, $1;"
    + "".join(
        f"and.b32 t, $2, {1 << bit}; setp.ne.b32 p, t, 0; add.s32 t, $3, {bit};"
        "@p st.shared.b32 [address], t; @p add.s32 address, address, 4;"
        for bit in range(32)
    )
    + "}"
)


@gluon.constexpr_function
def _constraints(inputs: int) -> str:
    return "=r" + ",r" * inputs


@gluon.jit
def _asm(CODE: gl.constexpr, inputs: gl.tuple) -> gl.tensor:
    return gl.inline_asm_elementwise(CODE, _constraints(len(inputs)), inputs, gl.int32, is_pure=False, pack=1)


@gluon.constexpr_function
def _declaration(words: int) -> str:
    return f"{{ .shared .align 16 .b32 words[{words}]; mov.u32 $0, words; }}"


@gluon.jit
def shared_alloc(WORDS: gl.constexpr) -> gl.tensor:
    """Allocate an array in static shared memory, of which a CTA has 48 KiB."""
    return _asm(_declaration(WORDS), ())


@gluon.jit
def shared_load(array: gl.tensor, index: gl.tensor) -> gl.tensor:
    return _asm("ld.shared.b32 $0, [$1];", (array + 4 * index,))


@gluon.jit
def shared_store(array: gl.tensor, index: gl.tensor, value: gl.tensor, mask: gl.tensor) -> None:
    CODE: gl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.shared.b32 [$1], $2; }"
    _asm(CODE, (array + 4 * index, value, mask.to(gl.int32)))


@gluon.jit
def shared_increment(array: gl.tensor, index: gl.tensor) -> None:
    _asm("red.shared.add.u32 [$1], 1;", (array + 4 * index,))


@gluon.jit
def shared_or(array: gl.tensor, index: gl.tensor, bits: gl.tensor) -> None:
    _asm("red.shared.or.b32 [$1], $2;", (array + 4 * index, bits))


@gluon.jit
def shared_load_and_clear(array: gl.tensor, index: gl.tensor) -> gl.tensor:
    """Each thread's indices must come in aligned runs of four."""
    CODE: gl.constexpr = "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4]; st.shared.v4.b32 [$4], {0, 0, 0, 0};"
    return gl.inline_asm_elementwise(CODE, "=r,=r,=r,=r,r,r,r,r", [array + 4 * index], gl.int32, is_pure=False, pack=4)


@gluon.jit
def store_bit_indices(array: gl.tensor, index: gl.tensor, bits: gl.tensor, first: gl.tensor) -> None:
    """Store `first + i` for each set bit i, from `index` on."""
    _asm(STORE_BIT_INDICES, (array + 4 * index, bits, first))


@gluon.jit
def popcount(bits: gl.tensor) -> gl.tensor:
    return _asm("popc.b32 $0, $1;", (bits,))


@gluon.jit
def clear_lowest_bits(bits: gl.tensor, count: gl.tensor) -> gl.tensor:
    """`bits` without their lowest `count` set bits."""
    CODE: gl.constexpr = "{ .reg .b32 at; fns.b32 at, $1, 0, $2; shr.u32 $0, $1, at; shl.b32 $0, $0, at; }"
    return _asm(CODE, (bits, gl.minimum(gl.maximum(count, 0), 32) + 1))


@gluon.jit
def shuffle_xor(value: gl.tensor, LANES: gl.constexpr) -> gl.tensor:
    """The value held by the lane whose id is this lane's XOR `LANES`."""
    return _asm("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", (value, gl.to_tensor(LANES))).to(value.dtype)


@gluon.jit
def lane_id() -> gl.tensor:
    """This thread's index in its warp. The compiler treats it as a scalar."""
    return _asm("mov.u32 $0, %laneid;", ())


@gluon.jit
def warp_first_thread() -> gl.tensor:
    """The id of this warp's first thread. It differs between warps, so a branch on it must not contain a barrier."""
    return warp_uniform(_asm("mov.u32 $0, %tid.x;", ()))


@gluon.jit
def prefetch_l1(pointer: gl.tensor) -> None:
    gl.inline_asm_elementwise("prefetch.global.L1 [$1];", "=r,l", [pointer], gl.int32, is_pure=False, pack=1)


@gluon.jit
def warp_uniform(x: gl.tensor) -> gl.tensor:
    """Tell ptxas that `x` is the same across the warp, so that values derived from it stay in uniform registers."""
    return _asm("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", (x,))


@gluon.jit
def log2(x: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=r,r", [x], gl.float32, is_pure=True, pack=1)


@gluon.jit
def declare_vote() -> None:
    """Call once before `any_above`. A named predicate carries each thread's vote from a tensor to a scalar."""
    _asm(".reg .pred above; setp.ne.u32 above, 0, 0;", ())


@gluon.jit
def any_above(x: gl.tensor, limit: gl.tensor) -> gl.tensor:
    """Whether any `x` in the CTA exceeds `limit`. This costs one barrier, where a reduction costs two and shuffles."""
    x, limit = gl.broadcast(x, limit)
    CODE: gl.constexpr = "setp.gt.or.f32 above, $1, $2, above;"
    _asm(CODE, (x, limit))
    vote = _asm("bar.red.or.pred above, 0, above; selp.u32 $0, 1, 0, above; setp.ne.u32 above, 0, 0;", ())
    return warp_uniform(vote) != 0


@gluon.jit
def unzip_e4m3(pairs: gl.tensor) -> gl.tuple:
    """The first and the second e4m3 value of each int16, as fp16."""
    CODE: gl.constexpr = """{
        .reg .b32 sorted; .reg .b16 first, second;
        prmt.b32 sorted, $2, $2, 0x3120; mov.b32 {first, second}, sorted;
        cvt.rn.f16x2.e4m3x2 $0, first; cvt.rn.f16x2.e4m3x2 $1, second;
    }"""
    return gl.inline_asm_elementwise(CODE, "=r,=r,r", [pairs], (gl.float16, gl.float16), is_pure=True, pack=2)


@gluon.jit
def sync_ctas(counter: gl.tensor, ctas: gl.tensor) -> None:
    """A barrier for `ctas` CTAs, which must become resident together. Afterwards each sees the others' writes.

    Every CTA increments the counter when it arrives and again when it leaves, and the last increment wraps it to zero.
    """
    CODE: gl.constexpr = """{
        .reg .pred other, early; .reg .u32 seen;
        mov.u32 $0, %tid.x; setp.ne.u32 other, $0, 0; @other bra done;
        red.release.gpu.global.add.u32 [$1], 1;
        poll: ld.acquire.gpu.global.u32 seen, [$1]; setp.lt.u32 early, seen, $2; @early bra poll;
        red.relaxed.gpu.global.inc.u32 [$1], $3;
        done:
    }"""
    gl.thread_barrier()
    gl.inline_asm_elementwise(CODE, "=&r,l,r,r", [counter, ctas, 2 * ctas - 1], gl.int32, is_pure=False, pack=1)
    gl.thread_barrier()


@triton.jit
def opaque(x: tl.tensor) -> tl.tensor:
    """Float32 `x`, whose computation the compiler can no longer move or repeat. Plain Triton kernels may use it too."""
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [x], tl.float32, is_pure=False, pack=1)
