"""DeepSeek-V4's attention over a window and compressed entries on Hopper, straight from the 584-byte fp8 KV rows.

A CTA is one warpgroup. It takes up to 16 heads of one token and every `splits`-th tile of 64 KV rows, which `cp.async`
fetches two tiles ahead. `portable.merge` then merges the splits. The KV rows are the WGMMA's M dimension and the heads
its N, so that a small head count needs no padding (see `attention/sm90/tile.py`).

A row has seven scale groups of 64 fp8 values. Its bfloat16 RoPE values are part of V too, and are PV's eighth group.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from baton_kernels.attention.compressed.paged_triton import SCALE_GROUP, PagedArg
from baton_kernels.attention.compressed.portable import LOG2_E, load_row_indices, row_pointers, token_info
from baton_kernels.attention.sm90 import softmax, tile
from baton_kernels.attention.sm90.tile import SMEM_16BIT, STAGES, TILE, Shared
from baton_kernels.common import pdl, ptx

DIM, ROPE = gl.constexpr(512), gl.constexpr(64)
GROUPS = (DIM - ROPE) // SCALE_GROUP
ROPE_VALUES, SCALES = GROUPS, GROUPS + 1  # the pipeline has a buffer for each scale group, and then these two
GROUP_SMEM_8BIT, GROUP_SMEM_16BIT = (gl.constexpr(gl.NVMMASharedLayout(SCALE_GROUP.value, bits)) for bits in (8, 16))
COPY_8BIT, COPY_16BIT = (gl.constexpr(gl.BlockedLayout([1, each], [8, 4], [4, 1], [1, 0])) for each in (16, 8))


@gluon.jit
def _copy(target: Shared, starts: gl.tensor, exists: gl.tensor, layout: gl.constexpr) -> None:
    starts = gl.convert_layout(starts.to(gl.pointer_type(target.dtype)), gl.SliceLayout(1, layout), assert_trivial=True)
    exists = gl.convert_layout(exists, gl.SliceLayout(1, layout), assert_trivial=True)
    columns = gl.arange(0, SCALE_GROUP, gl.SliceLayout(0, layout))
    hopper.async_copy.async_copy_global_to_shared(target, starts[:, None] + columns[None, :], exists[:, None])


@gluon.jit
def _fetch(pipeline: gl.tuple, stage: gl.tensor, values: gl.tensor, scales: gl.tensor, exists: gl.tensor) -> None:
    """Issue a tile's `cp.async`. A missing row is zero-filled, and the softmax masks it by its zero scales."""
    for group in gl.static_range(GROUPS):
        _copy(pipeline[group].index(stage), values + group * SCALE_GROUP, exists, COPY_8BIT)
    _copy(pipeline[ROPE_VALUES].index(stage), values + (DIM - ROPE), exists, COPY_16BIT)
    target = pipeline[SCALES].index(stage)
    hopper.async_copy.async_copy_global_to_shared(target, scales.to(gl.pointer_type(gl.int64)), exists)


@gluon.jit
def _score(pipeline: gl.tuple, stage: gl.tensor, terms: Shared, q_rope: Shared) -> gl.tuple:
    """The scores [rows, heads], and each group's scales [rows, 1]."""
    IN_FLIGHT: gl.constexpr = GROUPS if q_rope.shape[0] == 8 else 3  # WGMMAs in flight, limited by registers
    scores = tile.start_qk(pipeline[ROPE_VALUES].index(stage), q_rope)
    partials: gl.tuple = ()
    for group in gl.static_range(IN_FLIGHT):
        partials += (tile.start_qk(pipeline[group].index(stage), terms.slice(group * SCALE_GROUP, SCALE_GROUP, 1)),)
    exponents = pipeline[SCALES].index(stage).load(gl.SliceLayout(1, tile.qk_layout(q_rope.shape[0], 4)))[:, None]
    scales: gl.tuple = ()
    scores = hopper.warpgroup_mma_wait(IN_FLIGHT, (scores,))
    for group in gl.static_range(GROUPS):
        scales += ((((exponents >> 8 * group).to(gl.int32) & 0xFF) << 23).to(gl.float32, bitcast=True),)
        partial = hopper.warpgroup_mma_wait(min(IN_FLIGHT, GROUPS - group) - 1, (partials[group],))
        scores += tile.join_terms(partial) * scales[group]
        if group + IN_FLIGHT < GROUPS:
            group_terms = terms.slice((group + IN_FLIGHT) * SCALE_GROUP, SCALE_GROUP, 1)
            partials += (tile.start_qk(pipeline[group + IN_FLIGHT].index(stage), group_terms),)
    return scores, scales


@gluon.jit
def _store_probabilities(weights: Shared, probabilities: gl.tensor, scales: gl.tuple) -> None:
    """Store P times each group's scales as `weights` [8 * heads, rows]. The RoPE group's P is bfloat16."""
    scaled = [(probabilities * scale).to(gl.float16) for scale in scales]
    last = probabilities.to(gl.bfloat16).to(gl.float16, bitcast=True)
    even = gl.join(gl.join(scaled[0], scaled[4]), gl.join(scaled[2], scaled[6]))
    odd = gl.join(gl.join(scaled[1], scaled[5]), gl.join(scaled[3], last))
    weights.store(gl.join(even, odd).permute(2, 3, 4, 1, 0).reshape(weights.shape))


@gluon.jit
def _start_pv(acc: gl.tuple, pairs: gl.tuple, rope_values: gl.tensor, weights: Shared) -> gl.tuple:
    BLOCK: gl.constexpr = acc[0].shape[1]
    rope_weights = weights._reinterpret(gl.bfloat16, weights.shape, SMEM_16BIT).slice(GROUPS * BLOCK, BLOCK)
    last = hopper.warpgroup_mma(rope_values, rope_weights.permute((1, 0)), acc[GROUPS], is_async=True)
    return tile.start_pv(acc, pairs, weights) + (last,)  # noqa: RUF005


@gluon.jit(do_not_specialize=["positions", "sequences"])
def attend(
    q: gl.tensor, window: PagedArg, entries: PagedArg, selected: gl.tensor, positions: gl.tensor, sequences: gl.tensor,
    partials: gl.tensor, lse: gl.tensor, HEADS: gl.constexpr, WINDOW: gl.constexpr, RATIO: gl.constexpr,
    TOP_K: gl.constexpr, BLOCK: gl.constexpr, is_taken: gl.tensor,
) -> None:  # fmt: skip
    """`is_taken`, if given, marks the tokens that `masked_sm90.py` has taken."""
    if is_taken is not None and pdl.load_before_wait(is_taken + gl.program_id(0)):
        pdl.wait()  # The next kernel waits only for this one, so this one must not end before its predecessor.
        return
    QK_LAYOUT: gl.constexpr = tile.qk_layout(BLOCK, 4)
    PV_LAYOUT: gl.constexpr = tile.pv_layout(BLOCK, 4)
    token, split, splits = gl.program_id(0).to(gl.int64), gl.program_id(1), gl.num_programs(1)
    first_head, tile_row = gl.program_id(2) * BLOCK, gl.arange(0, TILE, gl.SliceLayout(1, COPY_8BIT))
    query, tiles = token_info(token, positions, sequences, entries, selected, WINDOW, RATIO, TOP_K, TILE)
    tiles = ptx.warp_uniform(tiles)
    pdl.wait_and_launch_dependents()

    first_indices: gl.tuple = ()
    for step in gl.static_range(STAGES):
        first_indices += (
            load_row_indices(split + step * splits, tile_row, query, window, entries, selected, WINDOW, TOP_K),
        )
    q += (token * HEADS + first_head) * DIM
    q_nope, q_rope = tile.load_queries(q, gl.to_tensor(DIM), HEADS - first_head, BLOCK, DIM - ROPE)
    pipeline: gl.tuple = ()
    for _ in gl.static_range(GROUPS):
        pipeline += (gl.allocate_shared_memory(gl.float8e4nv, [STAGES, TILE, SCALE_GROUP], GROUP_SMEM_8BIT),)
    pipeline += (gl.allocate_shared_memory(gl.bfloat16, [STAGES, TILE, ROPE], SMEM_16BIT),)
    pipeline += (gl.allocate_shared_memory(gl.int64, [STAGES, TILE], gl.SwizzledSharedLayout(1, 1, 1, [0])),)
    for step in gl.static_range(STAGES):
        if split + step * splits < tiles:
            _fetch(pipeline, step, *row_pointers(first_indices[step], window, entries, selected))
        hopper.async_copy.commit_group()
    terms, ropes, divisor = tile.stage_queries(q_nope, q_rope, GROUP_SMEM_8BIT)
    factor = gl.convert_layout(divisor * (LOG2_E * DIM**-0.5), gl.SliceLayout(0, QK_LAYOUT))[None, :]
    hopper.fence_async_shared()

    weights = gl.allocate_shared_memory(gl.float16, [(GROUPS + 1) * BLOCK, TILE], SMEM_16BIT)
    max_score, row_sum = softmax.start(TILE, BLOCK, QK_LAYOUT)
    acc = (gl.zeros([SCALE_GROUP, BLOCK], gl.float32, PV_LAYOUT),) * (GROUPS + 1)
    stage = 0
    for index in range(split, tiles, splits):
        hopper.async_copy.wait_group(STAGES - 1)
        gl.thread_barrier()
        next_tile = index + STAGES * splits
        next_indices = load_row_indices(next_tile, tile_row, query, window, entries, selected, WINDOW, TOP_K)
        scores, scales = _score(pipeline, stage, tile.in_loop(terms, index), tile.in_loop(ropes, index))
        pairs: gl.tuple = ()
        max_scale = scales[0]
        for group in gl.static_range(GROUPS):
            as_pairs = pipeline[group].index(stage)._reinterpret(gl.int16, [TILE, SCALE_GROUP // 2], GROUP_SMEM_16BIT)
            pairs += (tile.load_pairs(as_pairs),)
            max_scale = gl.maximum(max_scale, scales[group])
        rope_values = pipeline[ROPE_VALUES].index(stage).permute((1, 0)).load(gl.DotOperandLayout(0, PV_LAYOUT, 2))
        probabilities, max_score, row_sum, acc = softmax.update(scores * factor, max_scale, max_score, row_sum, acc)
        _store_probabilities(weights, probabilities, scales)
        hopper.fence_async_shared()
        gl.thread_barrier()

        pending = _start_pv(acc, pairs, rope_values, tile.in_loop(weights, index))
        if next_tile < tiles:
            _fetch(pipeline, stage, *row_pointers(next_indices, window, entries, selected))
        hopper.async_copy.commit_group()
        acc = hopper.warpgroup_mma_wait(0, pending)
        stage = (stage + 1) % STAGES

    inverse, split_lse = softmax.finish(max_score, row_sum, PV_LAYOUT)
    head = first_head + gl.arange(0, BLOCK, gl.SliceLayout(0, QK_LAYOUT))
    gl.store(lse + (token * HEADS + head) * splits + split, split_lse, head < HEADS)
    head = first_head + gl.arange(0, BLOCK, gl.SliceLayout(0, PV_LAYOUT))[None, :]
    partials += ((token * HEADS + head) * splits + split) * DIM
    acc_row = gl.arange(0, SCALE_GROUP, gl.SliceLayout(1, PV_LAYOUT))[:, None]
    for group in gl.static_range(GROUPS + 1):
        column = acc_row if group == GROUPS else acc_row // 16 * 16 + acc_row % 8 * 2 + acc_row // 8 % 2
        values = (acc[group] * inverse[None, :]).to(partials.dtype.element_ty)
        gl.store(partials + group * SCALE_GROUP + column, values, head < HEADS)
