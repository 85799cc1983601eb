"""Attention straight from 656-byte fp8 rows on Hopper, in Gluon.

Cache rows fill the 64 rows of each `wgmma`, and heads its columns, so that few heads waste nothing.

Scores:  the tensor cores read the rows as they arrived. A bf16 query is exactly the sum of two e4m3 terms, which
         stand side by side as columns. Each 128 values give one partial score, weighed by the row's scale.
Output:  a transposing load takes the rows into registers, where they become fp16 unscaled. The scales go into the
         probabilities, of which there is one copy for each 128 values.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from baton_kernels import layout

TILE = gl.constexpr(layout.PAGE_SIZE)  # rows a step
GROUP = gl.constexpr(layout.SCALE_GROUP)
GROUPS = gl.constexpr(4)
LATENT = gl.constexpr(512)
ROPE = gl.constexpr(64)
ROW_BYTES = gl.constexpr(656)
SPLIT_LEVELS = gl.constexpr(5)  # a token's rows are shared among at most 2 ** this many blocks
HEADROOM = gl.constexpr(14.0)  # the largest scaled probability is 2 ** this, near the top of fp16's range
NO_SCORE = gl.constexpr(-1e30)  # finite, so that a difference of two is never NaN

BYTES = gl.constexpr(gl.NVMMASharedLayout(128, 8))
HALVES = gl.constexpr(gl.NVMMASharedLayout(128, 16))


@gluon.constexpr_function
def _score_layout(columns: int, warps: int, depth: int) -> gl.NVMMADistributedLayout:
    """Warpgroups share out the heads when they score."""
    return gl.NVMMADistributedLayout([3, 0], [4, warps // 4], [16, columns * 4 // warps, depth])


@gluon.constexpr_function
def _scale_layout(warps: int) -> gl.DistributedLinearLayout:
    """Gives a thread all four scales of the rows that it scores."""
    lanes = [[0, 0], [0, 0], [1, 0], [2, 0], [4, 0]]
    groups = [[16, 0], [32, 0]] + [[0, 0]] * (warps // 8)
    return gl.DistributedLinearLayout([[0, 1], [0, 2], [8, 0]], lanes, groups, [], [64, 4])


@gluon.constexpr_function
def _store_layout(block: int, warps: int) -> gl.DistributedLinearLayout:
    """[heads, values] as the sums hold them, with neighbouring values first so that they are stored together."""
    registers = [[0, 1], [1, 0]] + [[heads, 0] for heads in (8, 16, 32) if heads < block] + [[0, 64]] * (warps == 4)
    lanes = [[2, 0], [4, 0], [0, 2], [0, 4], [0, 8]]
    return gl.DistributedLinearLayout(registers, lanes, [[0, 16], [0, 32]] + [[0, 64]] * (warps == 8), [], [block, 128])


@gluon.jit
def _slots(source, tile, end, copy: gl.constexpr, dense: gl.constexpr):
    within = gl.arange(0, TILE, gl.SliceLayout(1, copy))
    at = tile * TILE + within
    if dense:
        return gl.where(at < end, gl.load(source + tile, mask=tile * TILE < end) * TILE + within, -1)
    else:
        return gl.load(source + at, mask=at < end, other=-1)


@gluon.jit
def _tile_slots(source, tile, end, dense: gl.constexpr, LANES: gl.constexpr):
    """A tile's slots, laid out for copying its latents, its scales and its rope values."""
    warps: gl.constexpr = gl.num_warps()
    return (
        _slots(source, tile, end, gl.BlockedLayout([2 * LANES // warps, 16], [32 // LANES, LANES], [warps, 1], [1, 0]), dense),
        _slots(source, tile, end, gl.BlockedLayout([1, 4], [32, 1], [warps, 1], [1, 0]), dense),
        _slots(source, tile, end, gl.BlockedLayout([16 // warps, 8], [4, 8], [warps, 1], [1, 0]), dense),
    )


@gluon.jit
def _copy(target, start, slots, least):
    """A slot of -1 is filled with zeros, and its scale of zero marks it from then on."""
    columns = gl.arange(0, target.shape[1], gl.SliceLayout(0, slots.type.layout.parent))
    starts = (start + slots.to(gl.int64) * ROW_BYTES).to(gl.pointer_type(target.dtype))
    async_copy.async_copy_global_to_shared(target, starts[:, None] + columns[None, :], (slots >= least)[:, None])


@gluon.jit
def _fetch(ring, stage, rows, slots, least=0):
    _copy(ring[0].index(stage), rows, slots[0], least)
    _copy(ring[1].index(stage), rows + LATENT, slots[1], least)
    _copy(ring[2].index(stage), rows + LATENT + 4 * GROUPS, slots[2], least)


@gluon.jit
def _load_queries(q, head_stride, heads, block: gl.constexpr):
    spread: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [gl.num_warps(), 1], [1, 0])
    head = gl.arange(0, block, gl.SliceLayout(1, spread))[:, None]
    q += head * head_stride
    latent = gl.load(q + gl.arange(0, LATENT, gl.SliceLayout(0, spread))[None, :], mask=head < heads, other=0.0)
    rope = gl.load(q + LATENT + gl.arange(0, ROPE, gl.SliceLayout(0, spread))[None, :], mask=head < heads, other=0.0)
    return latent, rope


@gluon.jit
def _stage_queries(latent, rope):
    """Returns the e4m3 terms and the rope values in shared memory, and the power of two that each head lost."""
    block: gl.constexpr = latent.shape[0]
    latent, rope = latent.to(gl.float32), rope.to(gl.float32)
    largest = gl.maximum(gl.maximum(gl.max(gl.abs(latent), 1), gl.max(gl.abs(rope), 1) * 2.0**-40), 2.0**-60)
    exponent = (largest.to(gl.int32, bitcast=True) & 0x7F800000) - (7 << 23)  # leaves the largest in [128, 256)
    gain = ((254 << 23) - exponent).to(gl.float32, bitcast=True)[:, None]
    latent *= gain
    # Masked, since ptxas 12.8 miscompiles a cast to e4m3 that is both stored and cast back.
    high = (latent.to(gl.int32, bitcast=True) & -(1 << 20)).to(gl.float32, bitcast=True)
    high, low = high.to(gl.float8e4nv), (latent - high).to(gl.float8e4nv)
    # Eight heads' high terms, then their low ones: a thread's accumulators then hold both terms of its heads.
    terms = gl.join(high, low).reshape(block // 8, 8, LATENT, 2).permute(0, 3, 1, 2).reshape(2 * block, LATENT)
    return (
        gl.allocate_shared_memory(gl.float8e4nv, terms.shape, BYTES, terms),
        gl.allocate_shared_memory(gl.bfloat16, rope.shape, HALVES, (rope * gain).to(gl.bfloat16)),
        exponent.to(gl.float32, bitcast=True),
    )


@gluon.jit
def _start_scores(latents, terms, group: gl.constexpr):
    columns: gl.constexpr = terms.shape[0]
    zeros = gl.zeros([TILE, columns], gl.float32, _score_layout(columns, gl.num_warps(), 32))
    keys, queries = latents.slice(group * GROUP, GROUP, 1), terms.slice(group * GROUP, GROUP, 1)
    return hopper.warpgroup_mma(keys, queries.permute((1, 0)), zeros, use_acc=False, is_async=True)


@gluon.jit
def _scores(ring, stage, terms, q_rope, AHEAD: gl.constexpr):
    """A tile's scores [rows, heads], and its four columns of scales."""
    block: gl.constexpr = q_rope.shape[0]
    scored: gl.constexpr = _score_layout(block, gl.num_warps(), 16)
    zeros = gl.zeros([TILE, block], gl.float32, scored)
    scores = hopper.warpgroup_mma(ring[2].index(stage), q_rope.permute((1, 0)), zeros, use_acc=False, is_async=True)
    parts = ()
    for group in gl.static_range(AHEAD):
        parts += (_start_scores(ring[0].index(stage), terms, group),)
    even, odd = ring[1].index(stage).load(_scale_layout(gl.num_warps())).reshape(TILE, 2, 2).split()
    columns = (even.split()[0], odd.split()[0], even.split()[1], odd.split()[1])
    scales = ()
    scores = hopper.warpgroup_mma_wait(AHEAD, (scores,))
    for group in gl.static_range(GROUPS):
        scales += (gl.convert_layout(columns[group], gl.SliceLayout(1, scored), assert_trivial=True)[:, None],)
        part = hopper.warpgroup_mma_wait(min(AHEAD, GROUPS - group) - 1, (parts[group],))
        high, low = part.reshape(TILE, block // 8, 2, 8).permute(0, 1, 3, 2).split()
        scores += gl.convert_layout((high + low).reshape(TILE, block), scored, assert_trivial=True) * scales[group]
        if group + AHEAD < GROUPS:
            parts += (_start_scores(ring[0].index(stage), terms, group + AHEAD),)
    return scores, scales


@gluon.jit
def _load_values(latents, group: gl.constexpr):
    """[pairs of values, rows]. `ldmatrix` transposes 16-bit units only, so a pair travels as one."""
    pairs = latents._reinterpret(gl.int16, [GROUPS, TILE, GROUP // 2], HALVES).index(group)
    return pairs.permute((1, 0)).load(gl.BlockedLayout([1, 2], [8, 4], [gl.num_warps(), 1], [1, 0]))


@gluon.jit
def _widen(pairs, summed: gl.constexpr):
    """fp16 [values, rows], in which every 16 values stand as the eight even ones and then the eight odd."""
    even, odd = gl.inline_asm_elementwise(
        """{ .reg .b32 sorted; .reg .b16 even, odd;
        prmt.b32 sorted, $2, $2, 0x3120; mov.b32 {even, odd}, sorted;
        cvt.rn.f16x2.e4m3x2 $0, even; cvt.rn.f16x2.e4m3x2 $1, odd; }""",
        "=r,=r,r",
        [pairs],
        (gl.float16, gl.float16),
        is_pure=True,
        pack=2,
    )
    values = gl.join(even, odd).reshape(GROUP // 16, 8, TILE, 2).permute(0, 3, 1, 2).reshape(GROUP, TILE)
    return gl.convert_layout(values, gl.DotOperandLayout(0, summed, 2), assert_trivial=True)


@gluon.jit
def _store(target, sums, factor, heads):
    """Write the four [values, heads] sums as [heads, LATENT], undoing the order that `_widen` gave them."""
    block: gl.constexpr = factor.shape[0]
    stored: gl.constexpr = _store_layout(block, gl.num_warps())
    head = gl.arange(0, block, gl.SliceLayout(1, stored))[:, None]
    target += head * LATENT + gl.arange(0, GROUP, gl.SliceLayout(0, stored))[None, :]
    for group in gl.static_range(GROUPS):
        values = (sums[group] * factor[None, :]).reshape(GROUP // 16, 2, 8, block).permute(3, 0, 2, 1)
        values = gl.convert_layout(values.reshape(block, GROUP).to(target.dtype.element_ty), stored, assert_trivial=True)
        gl.store(target + group * GROUP, values, mask=head < heads)


@gluon.jit
def _meet(counter, splits):
    """Wait for the token's other blocks. Each counts in and out, and the last count wraps round to zero."""
    gl.thread_barrier()
    gl.inline_asm_elementwise(
        """{ .reg .pred other, early; .reg .u32 seen;
        mov.u32 $0, %tid.x; setp.ne.u32 other, $0, 0; @other bra done;
        red.release.gpu.global.add.u32 [$1], 1;
        poll: ld.acquire.gpu.global.u32 seen, [$1]; setp.lt.u32 early, seen, $2; @early bra poll;
        red.relaxed.gpu.global.inc.u32 [$1], $3;
        done: }""",
        "=&r,l,r,r",
        [counter, splits, 2 * splits - 1],
        gl.int32,
        is_pure=False,
        pack=1,
    )
    gl.thread_barrier()


@gluon.jit
def _merge(out, partials, weights, split, heads, block: gl.constexpr, splits: gl.constexpr):
    """Every block merges its own share of the output from all the blocks' results."""
    share: gl.constexpr = block * LATENT // splits
    width: gl.constexpr = max(1, min(4, share // (32 * gl.num_warps())))
    spread: gl.constexpr = gl.BlockedLayout([1, 1, width], [1, 32, 1], [1, gl.num_warps(), 1], [2, 1, 0])
    plane: gl.constexpr = gl.SliceLayout(2, spread)
    source = gl.arange(0, splits, gl.SliceLayout(1, plane))[:, None, None]
    first = split * share + gl.arange(0, share // width, gl.SliceLayout(0, plane))[None, :, None] * width
    at = first + gl.arange(0, width, gl.SliceLayout(0, gl.SliceLayout(1, spread)))[None, :][:, None, :]
    logs = gl.load(weights + source * block + first // LATENT, cache_modifier=".cg")
    values = gl.load(partials + source * (block * LATENT) + at, cache_modifier=".cg")
    shares = gl.exp2(logs - gl.max(logs, 0)[None, :, :])
    merged = gl.sum(values * shares, 0) * (1.0 / gl.sum(shares, 0))
    gl.store(out + at, merged[None, :, :].to(out.dtype.element_ty), mask=first < heads * LATENT)


@gluon.jit(do_not_specialize=["source_stride", "splits", "all_heads"], do_not_specialize_on_alignment=["positions", "sequences"])
def attend(
    q, rows, source, positions, sequences, out, partials, weights, counters,
    token_stride, head_stride, source_stride, scale, splits,
    all_heads, top_k: gl.constexpr, block: gl.constexpr, stages: gl.constexpr,
    AHEAD: gl.constexpr, LANES: gl.constexpr, EARLY: gl.constexpr, PDL: gl.constexpr, FENCE: gl.constexpr, LAZY: gl.constexpr = 0,
):  # fmt: skip
    """One block takes `block` heads of a token, and every `splits`-th tile of its rows.

    `source` holds each token's slots, or each sequence's pages if `top_k` is 0. `scale` includes log2(e).
    """
    warps: gl.constexpr = gl.num_warps()
    dense: gl.constexpr = top_k == 0
    scored: gl.constexpr = _score_layout(block, warps, 16)
    summed: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, block, 16])
    head_blocks = gl.cdiv(all_heads, block)
    task, split = gl.program_id(0) // splits, gl.program_id(0) % splits
    token, first_head = (task // head_blocks).to(gl.int64), task % head_blocks * block
    heads = all_heads - first_head
    if PDL == 2:
        gl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], gl.int32, is_pure=False, pack=1)
    if PDL == 1:
        gl.inline_asm_elementwise("griddepcontrol.wait; griddepcontrol.launch_dependents; // $0", "=r", [], gl.int32, is_pure=False, pack=1)

    position = gl.load(positions + token)
    if dense:
        source += gl.load(sequences + token) * source_stride
        end = position + 1
    else:
        source += token * top_k
        end = top_k
    ring = (
        gl.allocate_shared_memory(gl.float8e4nv, [stages, TILE, LATENT], BYTES),
        gl.allocate_shared_memory(gl.float32, [stages, TILE, GROUPS], gl.SwizzledSharedLayout(1, 1, 1, [1, 0])),
        gl.allocate_shared_memory(gl.bfloat16, [stages, TILE, ROPE], HALVES),
    )
    first_slots = ()
    for stage in gl.static_range(stages):
        first_slots += (_tile_slots(source, split + stage * splits, end, dense, LANES),)
    q_latent, q_rope = _load_queries(q + token * token_stride + first_head * head_stride, head_stride, heads, block)
    if dense:
        used = end
    else:
        at = gl.arange(0, triton_pow2(top_k), gl.BlockedLayout([4], [32], [warps], [0]))
        chosen = gl.load(source + at, mask=at < top_k, other=-1)
    for stage in gl.static_range(stages):
        _fetch(ring, stage, rows, first_slots[stage], gl.where(position < 0, 0x7FFFFFFF, 0))
        async_copy.commit_group()
    if not dense:
        used = gl.where(position < 0, 0, gl.max(gl.where(chosen >= 0, at + 1, 0), 0))
    tiles = _uniform(gl.cdiv(used, TILE))

    terms, q_ropes, factor = _stage_queries(q_latent, q_rope)
    factor = gl.convert_layout(factor * scale, gl.SliceLayout(0, scored))[None, :]
    scaled = gl.allocate_shared_memory(gl.float16, [GROUPS, block, TILE], HALVES)
    top = gl.full([block], NO_SCORE, gl.float32, gl.SliceLayout(0, scored))
    total = gl.zeros([TILE, block], gl.float32, scored)
    sums = (gl.zeros([GROUP, block], gl.float32, summed),) * GROUPS
    hopper.fence_async_shared()
    slot = 0
    gl.inline_asm_elementwise(".reg .pred above; setp.ne.u32 above, 0, 0; // $0", "=r", [], gl.int32, is_pure=False, pack=1)
    for tile in range(split, tiles, splits):
        async_copy.wait_group(stages - 1)
        if FENCE:
            hopper.fence_async_shared()
        gl.thread_barrier()
        ahead = tile + stages * splits
        slots = _tile_slots(source, ahead, end, dense, LANES)
        scores, scales = _scores(ring, slot, _unhoisted(terms, tile), _unhoisted(q_ropes, tile), AHEAD)
        pairs = ()
        if EARLY:
            for group in gl.static_range(GROUPS):
                pairs += (_load_values(ring[0].index(slot), group),)

        # The running maximum is that of probability times scale, which is what has to fit in fp16.
        widest = gl.maximum(gl.maximum(scales[0], scales[1]), gl.maximum(scales[2], scales[3]))
        scores = gl.where(widest > 0, scores * factor, float("-inf"))
        if LAZY:
            if _any_above(scores - top[None, :], 15.0 - _log2(widest)):
                new_top = gl.maximum(top, gl.max(scores + (_log2(widest) - 6.0), 0))
                decay, top = gl.exp2(top - new_top), new_top
                total *= decay[None, :]
                decays = gl.convert_layout(decay, gl.SliceLayout(0, summed))[None, :]
                sums = (sums[0] * decays, sums[1] * decays, sums[2] * decays, sums[3] * decays)
        else:
            new_top = gl.maximum(top, gl.max(scores + (_log2(widest) - HEADROOM), 0))
            decay, top = gl.exp2(top - new_top), new_top
            total *= decay[None, :]
            decays = gl.convert_layout(decay, gl.SliceLayout(0, summed))[None, :]
            sums = (sums[0] * decays, sums[1] * decays, sums[2] * decays, sums[3] * decays)
        probabilities = gl.exp2(scores - top[None, :])
        total += probabilities
        _store_scaled(scaled, probabilities, scales)
        if not EARLY:
            for group in gl.static_range(GROUPS):
                pairs += (_load_values(ring[0].index(slot), group),)
        hopper.fence_async_shared()
        gl.thread_barrier()

        if ahead < tiles:
            _fetch(ring, slot, rows, slots)
        async_copy.commit_group()
        pending = ()
        for group in gl.static_range(GROUPS):
            weighed = scaled.index(group + (tile >> 30)).permute((1, 0))
            pending += (hopper.warpgroup_mma(_widen(pairs[group], summed), weighed, sums[group], is_async=True),)
        sums = hopper.warpgroup_mma_wait(0, pending)
        slot = (slot + 1) % stages
    async_copy.wait_group(0)

    totals = gl.sum(total, 0)
    inverse = gl.convert_layout(gl.where(totals > 0, 1.0 / totals, 0.0), gl.SliceLayout(0, summed))
    out += (token * all_heads + first_head) * LATENT
    if splits == 1:
        _store(out, sums, inverse, heads)
    else:
        partials += task * splits * (block * LATENT)
        weights += task * splits * block
        _store(partials + split * (block * LATENT), sums, inverse, block)
        logs = gl.maximum(top + _log2(totals), NO_SCORE)
        gl.store(weights + split * block + gl.arange(0, block, gl.SliceLayout(0, scored)), logs)
        _meet(counters + task, splits)
        for level in gl.static_range(1, SPLIT_LEVELS + 1):
            if splits == 1 << level:
                _merge(out, partials, weights, split, heads, block, 1 << level)


@gluon.constexpr_function
def triton_pow2(n: int) -> int:
    return 1 << (n - 1).bit_length()


@gluon.jit
def _log2(x):
    return gl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=r,r", [x], gl.float32, is_pure=True, pack=1)


@gluon.jit
def _store_scaled(scaled, probabilities, scales):
    """One store for all four copies, since the compiler puts a barrier between any two."""
    block: gl.constexpr = probabilities.shape[1]
    even = gl.join((probabilities * scales[0]).to(gl.float16), (probabilities * scales[2]).to(gl.float16))
    odd = gl.join((probabilities * scales[1]).to(gl.float16), (probabilities * scales[3]).to(gl.float16))
    copies = gl.join(even, odd).permute(2, 3, 1, 0).reshape(GROUPS * block, TILE)
    scaled._reinterpret(gl.float16, [GROUPS * block, TILE], HALVES).store(copies)


@gluon.jit
def _uniform(x):
    """Shows the compiler that a warp agrees on `x`, which keeps what follows from it in uniform registers."""
    return gl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [x], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _unhoisted(buffer, tile):
    """`buffer` itself, at an address that seems to vary. Else its descriptors leave the loop, and spill."""
    return buffer._reinterpret(buffer.dtype, [1, buffer.shape[0], buffer.shape[1]], buffer.layout).index(tile >> 30)


@gluon.jit
def _any_above(x, limit):
    x, limit = gl.broadcast(x, limit)
    gl.inline_asm_elementwise("setp.gt.or.f32 above, $1, $2, above;", "=r,r,r", [x, limit], gl.int32, is_pure=False, pack=1)
    vote: gl.constexpr = "bar.red.or.pred above, 0, above; selp.u32 $0, 1, 0, above; setp.ne.u32 above, 0, 0;"
    return _uniform(gl.inline_asm_elementwise(vote, "=r", [], gl.int32, is_pure=False, pack=1)) != 0
