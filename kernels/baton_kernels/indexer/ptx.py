"""Instructions that Gluon lacks: scatter and atomics in shared memory, and work on the bits and lanes of a warp.

An `array` is the address of int32 words in shared memory. The compiler does not know of these accesses, so callers
place their own barriers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

LIST_BITS = gl.constexpr(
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
def _run(CODE: gl.constexpr, inputs: gl.tuple) -> gl.tensor:
    return gl.inline_asm_elementwise(CODE, _constraints(len(inputs)), inputs, gl.int32, is_pure=False, pack=1)


@gluon.constexpr_function
def _declaration(words: int) -> str:
    return f"{{ .shared .align 16 .b32 words[{words}]; mov.u32 $0, words; }}"


@gluon.jit
def allocate(WORDS: gl.constexpr) -> gl.tensor:
    """A new array, in the 48 KiB of static shared memory."""
    return _run(_declaration(WORDS), ())


@gluon.jit
def get(array: gl.tensor, index: gl.tensor) -> gl.tensor:
    return _run("ld.shared.b32 $0, [$1];", (array + 4 * index,))


@gluon.jit
def put(array: gl.tensor, index: gl.tensor, value: gl.tensor, wanted: gl.tensor) -> None:
    CODE: gl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.shared.b32 [$1], $2; }"
    _run(CODE, (array + 4 * index, value, wanted.to(gl.int32)))


@gluon.jit
def increment(array: gl.tensor, index: gl.tensor) -> None:
    _run("red.shared.add.u32 [$1], 1;", (array + 4 * index,))


@gluon.jit
def take(array: gl.tensor, index: gl.tensor) -> gl.tensor:
    """Read and clear. Each thread's indices must come in aligned runs of four."""
    CODE: gl.constexpr = "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4]; st.shared.v4.b32 [$4], {0, 0, 0, 0};"
    return gl.inline_asm_elementwise(CODE, "=r,=r,=r,=r,r,r,r,r", [array + 4 * index], gl.int32, is_pure=False, pack=4)


@gluon.jit
def list_bits(array: gl.tensor, index: gl.tensor, bits: gl.tensor, first: gl.tensor) -> None:
    """Store `first + i` for each set bit i, from `index` on."""
    _run(LIST_BITS, (array + 4 * index, bits, first))


@gluon.jit
def count_bits(bits: gl.tensor) -> gl.tensor:
    return _run("popc.b32 $0, $1;", (bits,))


@gluon.jit
def bits_after(bits: gl.tensor, count: gl.tensor) -> gl.tensor:
    """`bits` without their lowest `count` set bits."""
    CODE: gl.constexpr = "{ .reg .b32 at; fns.b32 at, $1, 0, $2; shr.u32 $0, $1, at; shl.b32 $0, $0, at; }"
    return _run(CODE, (bits, gl.minimum(gl.maximum(count, 0), 32) + 1))


@gluon.jit
def swap(value: gl.tensor, LANES: gl.constexpr) -> gl.tensor:
    """The value of the lane whose number differs in the bits LANES."""
    return _run("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", (value, gl.to_tensor(LANES))).to(value.dtype)


@gluon.jit
def first_thread() -> gl.tensor:
    """The number of this warp's first thread. Warps differ in it, so no barrier may stand in a branch on it."""
    return _run("mov.u32 $0, %tid.x; shfl.sync.idx.b32 $0, $0, 0, 31, -1;", ())


@gluon.jit
def prefetch(pointer: gl.tensor) -> None:
    gl.inline_asm_elementwise("prefetch.global.L1 [$1];", "=r,l", [pointer], gl.int32, is_pure=False, pack=1)
