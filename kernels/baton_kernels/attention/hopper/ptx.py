"""Instructions that Gluon has no word for."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def _run(code: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise(code, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def follow_previous_launch() -> None:
    """Wait for the kernel before this one, which a dependent launch overtakes, and let the next one overtake."""
    _run("griddepcontrol.wait; griddepcontrol.launch_dependents;")


@gluon.jit
def uniform(x: gl.tensor) -> gl.tensor:
    """Show ptxas that a warp agrees on `x`, so that what follows from it stays in uniform registers."""
    code: gl.constexpr = "shfl.sync.idx.b32 $0, $1, 0, 31, -1;"
    return gl.inline_asm_elementwise(code, "=r,r", [x], gl.int32, is_pure=False, pack=1)


@gluon.jit
def log2(x: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=r,r", [x], gl.float32, is_pure=True, pack=1)


@gluon.jit
def declare_vote() -> None:
    """Call once before `any_above`. A named predicate carries each thread's vote from a tensor to a scalar."""
    _run(".reg .pred above; setp.ne.u32 above, 0, 0;")


@gluon.jit
def any_above(x: gl.tensor, limit: gl.tensor) -> gl.tensor:
    """Whether any of `x` in the block passes `limit`. Costs one barrier, where a reduction costs two and shuffles."""
    x, limit = gl.broadcast(x, limit)
    code: gl.constexpr = "setp.gt.or.f32 above, $1, $2, above;"
    gl.inline_asm_elementwise(code, "=r,r,r", [x, limit], gl.int32, is_pure=False, pack=1)
    return uniform(_run("bar.red.or.pred above, 0, above; selp.u32 $0, 1, 0, above; setp.ne.u32 above, 0, 0;")) != 0


@gluon.jit
def unzip_e4m3(pairs: gl.tensor) -> gl.tuple:
    """The first and the second e4m3 value of each int16, as fp16."""
    code: gl.constexpr = """{
        .reg .b32 sorted; .reg .b16 first, second;
        prmt.b32 sorted, $2, $2, 0x3120; mov.b32 {first, second}, sorted;
        cvt.rn.f16x2.e4m3x2 $0, first; cvt.rn.f16x2.e4m3x2 $1, second;
    }"""
    return gl.inline_asm_elementwise(code, "=r,=r,r", [pairs], (gl.float16, gl.float16), is_pure=True, pack=2)


@gluon.jit
def meet(counter: gl.tensor, blocks: gl.tensor) -> None:
    """Wait until `blocks` blocks are here, and see their writes. Each counts in and out; the last wraps to zero."""
    code: gl.constexpr = """{
        .reg .pred other, early; .reg .u32 seen;
        mov.u32 $0, %tid.x; setp.ne.u32 other, $0, 0; @other bra done;
        red.release.gpu.global.add.u32 [$1], 1;
        poll: ld.acquire.gpu.global.u32 seen, [$1]; setp.lt.u32 early, seen, $2; @early bra poll;
        red.relaxed.gpu.global.inc.u32 [$1], $3;
        done:
    }"""
    gl.thread_barrier()
    gl.inline_asm_elementwise(code, "=&r,l,r,r", [counter, blocks, 2 * blocks - 1], gl.int32, is_pure=False, pack=1)
    gl.thread_barrier()
