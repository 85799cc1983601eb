"""DeepSeek-V4's prefill on Hopper, as dense attention under a mask, so that neighbouring tokens share their KV tiles.

A CTA takes a query tile of 64 (token, head) pairs, whose tokens are consecutive in one sequence. It attends to the
union of their windows, and then to all the entries of the last one. A bit mask hides those that were not selected.
`masked.py` decides which query tiles come here, and makes the masks.

The kernel is persistent. A producer warpgroup converts the fp8 KV rows to bfloat16, in a two-stage pipeline. One
warpgroup computes QK and the softmax, while two others compute the previous tile's PV, each for half of the values.
The output is that of `sm90.py` with one split.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from baton_kernels.attention.compressed.paged_triton import SCALE_GROUP, PagedArg, table_entry
from baton_kernels.attention.compressed.portable import LOG2_E, row_pointers
from baton_kernels.attention.compressed.sm90 import DIM, GROUPS, ROPE
from baton_kernels.attention.sm90.masked_prefill import STAGES, mma_layout, online_softmax, release, wait
from baton_kernels.attention.sm90.softmax import NO_SCORE
from baton_kernels.attention.sm90.tile import SMEM_16BIT, TILE, Shared, in_loop
from baton_kernels.common import pdl, ptx
from baton_kernels.common.tma import allocate_barriers

QUERIES, HALF, GROUP_WORDS = gl.constexpr(64), DIM // 2, SCALE_GROUP // 4
SCALE = LOG2_E * DIM.value**-0.5
MAX_MASK_TILES = gl.constexpr(64)  # A token's mask has one int64 for each tile of entries.
COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
WORDS = gl.constexpr(gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0]))  # a scale group of each row, as int32
# An e4m3 number, sign-extended to 16 bits, shifted and masked, is a bfloat16 number that is 2 ** 120 too small.
DEQUANTIZE = gl.constexpr("""{
    .reg .b32 low, high, zero;
    mov.b32 zero, 0x80008000;
    prmt.b32 low, $2, 0, 0x9180; shl.b32 low, low, 4; and.b32 low, low, 0x87F087F0;
    prmt.b32 high, $2, 0, 0xB3A2; shl.b32 high, high, 4; and.b32 high, high, 0x87F087F0;
    fma.rn.bf16x2 low, low, $3, zero; fma.rn.bf16x2 $1, high, $3, zero; mov.b32 $0, low;
}""")
BIAS_DIFFERENCE = gl.constexpr(120)  # between the exponents of bfloat16 and e4m3


class Pipeline(NamedTuple):
    """A CTA's iterations count its KV tiles across all its query tiles. Iteration i uses stage i % STAGES."""

    q: Shared  # [2, QUERIES, HALF]
    kv: Shared  # [2 * STAGES, TILE, HALF]. A query tile's last stage also stages its output.
    probabilities: Shared  # [STAGES, QUERIES, TILE]
    rescales: Shared  # [STAGES, QUERIES]: the accumulators' factors
    kv_full: Shared
    p_full: Shared
    empty: Shared


class BatchArg(NamedTuple):
    is_taken: gl.tensor  # bool [tokens]: whether this kernel computes the token
    positions: gl.tensor
    sequences: gl.tensor
    query_tiles: gl.tensor


class Task(NamedTuple):
    """A query tile and its KV rows. The window's tiles come first."""

    first_query: gl.tensor
    first_position: gl.tensor
    sequence: gl.tensor
    window_start: gl.tensor
    window_end: gl.tensor
    entries_end: gl.tensor
    window_tiles: gl.tensor
    tiles: gl.tensor  # 0 if the query tile is left to `sm90.py`


@gluon.jit
def _load_task(
    batch: BatchArg, index: gl.tensor, HEADS: gl.constexpr, WINDOW: gl.constexpr, RATIO: gl.constexpr
) -> Task:
    """A prompt's last query tiles have the most entries, so the CTAs take the step's tiles in reverse."""
    first_query = (batch.query_tiles - 1 - index) * QUERIES
    token = first_query // HEADS
    position, sequence = ptx.warp_uniform(gl.load(batch.positions + token)), gl.load(batch.sequences + token)
    start, end = gl.maximum(position + 1 - WINDOW, 0), position + max(QUERIES // HEADS, 1)
    entries_end, window_tiles = end // RATIO if RATIO else end * 0, gl.cdiv(end - start, TILE)
    tiles = gl.where(gl.load(batch.is_taken + token), window_tiles + gl.cdiv(entries_end, TILE), 0)
    return Task(first_query, position, sequence, start, end, entries_end, window_tiles, ptx.warp_uniform(tiles))


@gluon.jit
def _first_row(task: Task, tile: gl.tensor) -> gl.tensor:
    return gl.where(tile < task.window_tiles, task.window_start, -TILE * task.window_tiles) + tile * TILE


@gluon.jit
def _load_pages(task: Task, tile: gl.tensor, window: PagedArg, entries: PagedArg) -> gl.tuple:
    """A tile's block table entries, for `row_pointers`."""
    in_window, row = tile < task.window_tiles, _first_row(task, tile) + gl.arange(0, TILE, gl.SliceLayout(1, WORDS))
    exists = row < gl.where(in_window, task.window_end, task.entries_end)
    source = table_entry(window, task.sequence, row)
    if entries is not None:
        source = gl.where(in_window, source, table_entry(entries, task.sequence, row))
    return gl.load(source, exists, 0), row, exists, in_window


@gluon.jit
def _locate_rows(pages: gl.tuple, window: PagedArg, entries: PagedArg) -> gl.tuple:
    """The addresses of a tile's rows, which rows exist, and their scales' exponents. All are [TILE, 1]."""
    values, scales, exists = row_pointers(pages, window, entries, None)
    exponents = gl.load(scales.to(gl.pointer_type(gl.int64)), exists, 0)
    return values.to(gl.pointer_type(gl.int32))[:, None], exists[:, None], exponents[:, None]


@gluon.jit
def _load_group(rows: gl.tuple, GROUP: gl.constexpr) -> gl.tensor:
    values, exists, _ = rows
    word = gl.arange(0, GROUP_WORDS, gl.SliceLayout(0, WORDS))[None, :]
    return gl.load(values + GROUP * GROUP_WORDS + word, exists, 0)


@gluon.jit
def _producer(
    pipeline: Pipeline, batch: BatchArg, window: PagedArg, entries: PagedArg, HEADS: gl.constexpr, WINDOW: gl.constexpr,
    RATIO: gl.constexpr,
) -> None:  # fmt: skip
    """A missing row becomes zeros. Once a scale group is converted, its registers take that group of the next tile."""
    AS_WORDS: gl.constexpr = gl.NVMMASharedLayout(128, 32)
    groups = pipeline.kv._reinterpret(gl.int32, [STAGES * (GROUPS + 1), TILE, SCALE_GROUP // 2], AS_WORDS)
    rope_words, iteration = GROUPS * GROUP_WORDS + gl.arange(0, ROPE // 2, gl.SliceLayout(0, WORDS))[None, :], 0
    for index in range(gl.program_id(0), batch.query_tiles, gl.num_programs(0)):
        task = _load_task(batch, index, HEADS, WINDOW, RATIO)
        if task.tiles > 0:
            first_pages, pages = _load_pages(task, 0, window, entries), _load_pages(task, 1, window, entries)
            rows = _locate_rows(first_pages, window, entries)
            words: gl.tuple = ()
            for group in gl.static_range(GROUPS):
                words += (_load_group(rows, group),)
            for tile in range(task.tiles):
                values, exists, exponents = rows
                first = iteration % STAGES * (GROUPS + 1)
                rows, pages = _locate_rows(pages, window, entries), _load_pages(task, tile + 2, window, entries)
                wait(pipeline.empty, iteration + STAGES)  # for the stage's previous use; a new mbarrier passes at once
                async_copy.async_copy_global_to_shared(groups.index(first + GROUPS), values + rope_words, exists)
                async_copy.commit_group()
                next_words: gl.tuple = ()
                for group in gl.static_range(GROUPS):
                    exponent = gl.minimum(((exponents >> 8 * group).to(gl.int32) & 0xFF) + BIAS_DIFFERENCE, 254)
                    inputs = [words[group], exponent * 0x00800080]  # the scale, as a pair of bfloat16 numbers
                    low, high = gl.inline_asm_elementwise(DEQUANTIZE, "=r,=r,r,r", inputs, (gl.int32,) * 2, True, 1)
                    groups.index(first + group).store(gl.join(low, high).reshape(TILE, SCALE_GROUP // 2))
                    next_words += (_load_group(rows, group),)
                async_copy.wait_group(0)
                hopper.fence_async_shared()
                release(pipeline.kv_full, iteration)
                words, iteration = next_words, iteration + 1


@gluon.jit
def _low_bits(count: gl.tensor) -> gl.tensor:
    """The int64 whose lowest `count` bits are set. PTX clamps a shift to the width, where LLVM leaves it undefined."""
    CODE: gl.constexpr = "shl.b64 $0, -1, $1;"
    return ~gl.inline_asm_elementwise(CODE, "=l,r", [gl.maximum(count, 0)], gl.int64, is_pure=True, pack=1)


@gluon.jit
def _offsets(first_query: gl.tensor) -> gl.tensor:
    """The offsets of the first half of a query tile's values, in the queries or in the output."""
    query, column = gl.arange(0, QUERIES, gl.SliceLayout(1, COPY)), gl.arange(0, HALF, gl.SliceLayout(0, COPY))
    return first_query.to(gl.int64) * DIM + (query[:, None] * DIM + column[None, :])


@gluon.jit
def _qk_warpgroup(
    pipeline: Pipeline, batch: BatchArg, q: gl.tensor, masks: gl.tensor, lse: gl.tensor, HEADS: gl.constexpr,
    WINDOW: gl.constexpr, RATIO: gl.constexpr,
) -> None:  # fmt: skip
    LAYOUT: gl.constexpr = mma_layout(TILE)
    column, iteration = gl.arange(0, TILE, gl.SliceLayout(0, LAYOUT))[None, :].to(gl.int64), 0
    for index in range(gl.program_id(0), batch.query_tiles, gl.num_programs(0)):
        task = _load_task(batch, index, HEADS, WINDOW, RATIO)
        if task.tiles > 0:
            for half in gl.static_range(2):
                async_copy.async_copy_global_to_shared(
                    pipeline.q.index(half), q + half * HALF + _offsets(task.first_query)
                )
            async_copy.commit_group()
            next_query = task.first_query - gl.num_programs(0) * QUERIES
            pdl.prefetch_range(q + next_query.to(gl.int64) * DIM, gl.where(next_query < 0, 0, 2 * QUERIES * DIM))
            query = task.first_query + gl.arange(0, QUERIES, gl.SliceLayout(1, LAYOUT))
            end_position = task.first_position + 1 + query // HEADS - task.first_query // HEADS
            running_max = gl.full_like(query, NO_SCORE, dtype=gl.float32)
            row_sum = gl.zeros_like(query, dtype=gl.float32)
            selected = gl.full_like(query, -1, dtype=gl.int64)
            async_copy.wait_group(0)
            hopper.fence_async_shared()
            gl.thread_barrier()
            for tile in range(task.tiles):
                stage, in_window, first_row = iteration % STAGES, tile < task.window_tiles, _first_row(task, tile)
                wait(pipeline.kv_full, iteration)
                scores = gl.zeros([QUERIES, TILE], gl.float32, LAYOUT)
                for half in gl.static_range(2):
                    queries, keys = in_loop(pipeline.q.index(half), tile), pipeline.kv.index(2 * stage + half)
                    scores = hopper.warpgroup_mma(
                        queries, keys.permute((1, 0)), scores, use_acc=half > 0, is_async=True
                    )
                start = gl.where(in_window, end_position - WINDOW, 0)
                end = gl.where(in_window, end_position, end_position // max(RATIO, 1))
                visible = selected & _low_bits(end - first_row) & ~_low_bits(start - first_row)
                if masks is not None:
                    ahead = tile + 1 - task.window_tiles
                    exists = (ahead >= 0) & (tile + 1 < task.tiles)
                    selected = gl.load(masks + query // HEADS * MAX_MASK_TILES + ahead, exists, -1)
                scores = hopper.warpgroup_mma_wait(0, deps=[scores])
                scores = gl.where(visible[:, None] >> column & 1 != 0, scores, float("-inf"))
                probs, rescale, running_max, row_sum = online_softmax(scores, running_max, row_sum, SCALE)
                if tile == task.tiles - 1:  # Every token attends to itself, so the sum is positive.
                    rescale, probs = rescale / row_sum, probs * (1 / row_sum)[:, None]
                pipeline.probabilities.index(stage).store(probs.to(gl.bfloat16))
                pipeline.rescales.index(stage).store(rescale)
                hopper.fence_async_shared()
                release(pipeline.p_full, iteration)
                iteration += 1
            gl.store(lse + query, running_max + ptx.log2(row_sum))


@gluon.jit
def _pv_warpgroup(
    pipeline: Pipeline, batch: BatchArg, out: gl.tensor, HEADS: gl.constexpr, WINDOW: gl.constexpr, RATIO: gl.constexpr,
    WARPGROUP: gl.constexpr,
) -> None:  # fmt: skip
    """ptxas refuses a WGMMA of all HALF columns, which needs more than the 128 registers that a thread starts with."""
    WIDTH: gl.constexpr = HALF // 2
    iteration = 0
    for index in range(gl.program_id(0), batch.query_tiles, gl.num_programs(0)):
        task = _load_task(batch, index, HEADS, WINDOW, RATIO)
        if task.tiles > 0:
            acc = (gl.zeros([QUERIES, WIDTH], gl.float32, mma_layout(WIDTH)),) * 2
            for tile in range(task.tiles):
                stage = iteration % STAGES
                wait(pipeline.p_full, iteration)
                rescale = pipeline.rescales.index(stage).load(gl.SliceLayout(1, mma_layout(WIDTH)))[:, None]
                acc = acc[0] * rescale, acc[1] * rescale
                pending: gl.tuple = ()
                for part in gl.static_range(2):
                    values = pipeline.kv.index(2 * stage + WARPGROUP).slice(part * WIDTH, WIDTH, 1)
                    pending += (
                        hopper.warpgroup_mma(pipeline.probabilities.index(stage), values, acc[part], is_async=True),
                    )
                acc = hopper.warpgroup_mma_wait(0, pending)
                gl.thread_barrier()
                mbarrier.arrive(pipeline.empty.index(stage), pred=tile < task.tiles - 1)
                iteration += 1
            staging = pipeline.kv.index(2 * ((iteration - 1) % STAGES) + WARPGROUP)
            for part in gl.static_range(2):
                staging.slice(part * WIDTH, WIDTH, 1).store(acc[part].to(gl.bfloat16))
            result = staging.load(COPY)
            release(pipeline.empty, iteration - 1)
            gl.store(out + WARPGROUP * HALF + _offsets(task.first_query), result)


@gluon.jit(do_not_specialize=["positions", "sequences", "query_tiles"])
def attend_masked_entries(
    q: gl.tensor, window: PagedArg, entries: PagedArg, masks: gl.tensor, is_taken: gl.tensor, positions: gl.tensor,
    sequences: gl.tensor, query_tiles: gl.tensor, out: gl.tensor, lse: gl.tensor, HEADS: gl.constexpr,
    WINDOW: gl.constexpr, RATIO: gl.constexpr,
) -> None:  # fmt: skip
    pipeline = Pipeline(
        gl.allocate_shared_memory(gl.bfloat16, [2, QUERIES, HALF], SMEM_16BIT),
        gl.allocate_shared_memory(gl.bfloat16, [2 * STAGES, TILE, HALF], SMEM_16BIT),
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, QUERIES, TILE], SMEM_16BIT),
        gl.allocate_shared_memory(gl.float32, [STAGES, QUERIES], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        allocate_barriers(STAGES, 1),
        allocate_barriers(STAGES, 1),
        allocate_barriers(STAGES, 2),
    )
    batch = BatchArg(is_taken, positions, sequences, query_tiles)
    pdl.wait()
    gl.warp_specialize(
        [
            (_qk_warpgroup, (pipeline, batch, q, masks, lse, HEADS, WINDOW, RATIO)),
            (_pv_warpgroup, (pipeline, batch, out, HEADS, WINDOW, RATIO, 0)),
            (_pv_warpgroup, (pipeline, batch, out, HEADS, WINDOW, RATIO, 1)),
            (_producer, (pipeline, batch, window, entries, HEADS, WINDOW, RATIO)),
        ],
        worker_num_warps=[4, 4, 4],
        worker_num_regs=[160, 160, 112],
    )
