"""The indexer's scoring kernels for Hopper and fp8 keys of 128 values, in Gluon.

A CTA is one warpgroup. The 64 keys of a page are the rows of a WGMMA and the heads are its columns, so the sum over
heads stays in registers. Keys are loaded straight into registers, and the loop over pages has no barrier. Several CTAs
share an SM, so that one's loads and ReLU overlap another's WGMMAs.

Both kernels add up each quarter of the heads in order, and then the quarters in pairs, so they give the same bits.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from baton_kernels.common import pdl, ptx
from baton_kernels.indexer.scores import GROUP, TILE_ARGUMENTS, WORST_KEY, add, to_radix_key
from baton_kernels.kv_cache.kernels import PAGE_SIZE

DIM = gl.constexpr(128)
COLUMNS = gl.constexpr(64)  # per WGMMA; more would take the registers of another CTA
# Four lanes share an accumulator row. In prefill each lane holds all heads of its own query, so no shuffle is needed.
QUAD = gl.constexpr(4)
DECODE_ROWS = gl.constexpr(256)  # the maximum per launch

QUERY_ROWS = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))
EVERY_WARP = gl.constexpr(gl.BlockedLayout([1, DECODE_ROWS.value // 32], [1, 32], [4, 1], [1, 0]))
# A page's scores as [groups, GROUP, queries], in the threads that hold them after the WGMMA.
SCORES = gl.constexpr(gl.BlockedLayout([2, 1, 1], [1, 8, 4], [4, 1, 1], [2, 1, 0]))


@gluon.constexpr_function
def _page_layout(item_bytes: int) -> gl.DistributedLinearLayout:
    """A page's keys in registers. A thread has its two rows of WGMMA's A operand, 16 bytes from each half of a row."""
    run, lanes = 16 // item_bytes, [[1, 0], [2, 0], [4, 0]]
    registers = [[0, 1 << bit] for bit in range(run.bit_length() - 1)] + [[0, 4 * run], [8, 0]]
    return gl.DistributedLinearLayout(
        registers, [[0, run], [0, 2 * run], *lanes], [[16, 0], [32, 0]], [], [64, 8 * run]
    )


@gluon.jit
def _along(AXIS: gl.constexpr, SIZE: gl.constexpr) -> gl.tensor:
    """0 to SIZE - 1 along one axis of SCORES."""
    if AXIS == 0:
        return gl.arange(0, SIZE, gl.SliceLayout(1, gl.SliceLayout(2, SCORES)))[:, None, None]
    elif AXIS == 1:
        return gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(2, SCORES)))[None, :, None]
    else:
        return gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(1, SCORES)))[None, None, :]


@gluon.jit
def _head_of(column: gl.tensor, rows: gl.tensor, HEADS: gl.constexpr, QUERIES: gl.constexpr) -> gl.tensor:
    """The head, counted over all queries, in an accumulator column. Queries past `rows` repeat the last."""
    if QUERIES == 1:
        return column
    else:
        PAIRS: gl.constexpr = HEADS // (2 * QUAD)
        pair = column // (2 * QUAD)  # A quarter's pairs of heads are consecutive in a lane's columns.
        head = pair % PAIRS * (2 * QUAD) + pair // PAIRS * 2 + column % 2
        return gl.minimum(column // 2 % QUAD, rows - 1) * HEADS + head


@gluon.jit
def _reorder(values: gl.tensor) -> gl.tensor:
    """Permute the head dim so that keys need no shuffle. Queries get the same permutation, so scores are unchanged."""
    return values.reshape(values.shape[0], 2, 4, 4, 4).permute(0, 1, 3, 2, 4).reshape(values.shape)


@gluon.jit
def _read_page(pool: gl.tensor, page: gl.tensor, mask: gl.tensor, EVICTION: gl.constexpr) -> gl.tuple:
    """A page's keys and scales. Keys stay int32 words, which the compiler does not unpack between loop iterations."""
    WORDS: gl.constexpr = DIM // 4
    source = pool.to(gl.pointer_type(gl.int32)) + page.to(gl.int64) * (PAGE_SIZE * (WORDS + 1))
    key = gl.arange(0, PAGE_SIZE, gl.SliceLayout(1, _page_layout(4)))
    word = key[:, None] * WORDS + gl.arange(0, WORDS, gl.SliceLayout(0, _page_layout(4)))[None, :]
    words = gl.load(source + word, mask, eviction_policy=EVICTION)
    scales = gl.load(source + PAGE_SIZE * WORDS + key, mask, eviction_policy=EVICTION)
    return words, scales.to(gl.float32, bitcast=True)


@gluon.jit
def _as_operand(words: gl.tensor, MMA: gl.constexpr) -> gl.tensor:
    """Reinterpret the int32 `words` as the e4m3 A operand of a WGMMA, without moving data."""
    twice = gl.join(words, words)
    copies = gl.convert_layout(gl.join(twice, twice).reshape(PAGE_SIZE, DIM), _page_layout(1), assert_trivial=True)
    values = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [copies], gl.int8, is_pure=True, pack=4)
    keys = _reorder(values.to(gl.float8e4nv, bitcast=True))
    return gl.convert_layout(keys, gl.DotOperandLayout(0, MMA, 4), assert_trivial=True)


@gluon.jit
def _unstack(x: gl.tensor) -> gl.tuple:
    """The slices of `x` [keys, QUAD, 2, count] along its last dimension, which is within a thread."""
    if x.shape[3] == 1:
        return (x.reshape(x.shape[0], QUAD, 2),)
    else:
        first, second = x.reshape(x.shape[0], QUAD, 2, 2, x.shape[3] // 2).permute(0, 1, 2, 4, 3).split()
        return _unstack(first) + _unstack(second)


@gluon.jit
def _by_pair(x: gl.tensor) -> gl.tuple:
    return _unstack(x.reshape(PAGE_SIZE, x.shape[1] // (2 * QUAD), QUAD, 2).permute(0, 2, 3, 1))


@gluon.jit
def _quarter_sums(logits: gl.tensor, weight: gl.tensor, PAIRS: gl.constexpr) -> gl.tuple:
    """[keys, QUAD] for each quarter of the heads that a lane holds: the weighted sum of its PAIRS pairs of ReLUs.

    Every FMA is explicit, so that the decode and the prefill kernel round alike.
    """
    relus, weights = gl.broadcast(gl.maximum(logits, 0.0), weight[None, :])
    relus, weights = _by_pair(relus), _by_pair(weights)
    quarters: gl.tuple = ()
    for first in gl.static_range(0, len(relus), PAIRS):
        sums = relus[first] * weights[first]
        for pair in gl.static_range(first + 1, first + PAIRS):
            sums = gl.fma(relus[pair], weights[pair], sums)
        quarters += (ptx.opaque(gl.sum(sums, 2)),)  # Delaying this sum past the next WGMMA would spill registers.
    return quarters


@gluon.jit
def _score_pages(
    q: gl.tensor, weights: gl.tensor, rows: gl.tensor, position: gl.tensor, pool: gl.tensor, table: gl.tensor,
    first: gl.tensor, last: gl.tensor, radix_keys: gl.tensor, minima: gl.tensor, width: int,
    HEADS: gl.constexpr, QUERIES: gl.constexpr, EVICTION: gl.constexpr,
) -> None:  # fmt: skip
    """Score the queries at `q` against pages `first` to `last` of `table`. A query at position -1 stores nothing."""
    WIDTH: gl.constexpr = min(COLUMNS, QUERIES * HEADS)
    N_TILES: gl.constexpr = QUERIES * HEADS // WIDTH
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 32])
    page, next_page = gl.load(table + first), gl.load(table + gl.minimum(first + 1, last - 1))
    values: gl.tuple = ()
    weight: gl.tuple = ()
    for i in gl.static_range(N_TILES):
        head = _head_of(i * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(1, QUERY_ROWS)), rows, HEADS, QUERIES)
        values += (gl.load(q + head[:, None] * DIM + gl.arange(0, DIM, gl.SliceLayout(0, QUERY_ROWS))[None, :]),)
        head = _head_of(i * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, MMA)), rows, HEADS, QUERIES)
        weight += (gl.load(weights + head),)
    words, scales = _read_page(pool, page, True, EVICTION)
    queries = gl.allocate_shared_memory(gl.float8e4nv, [N_TILES, WIDTH, DIM], gl.NVMMASharedLayout(128, 8))
    for i in gl.static_range(N_TILES):
        queries.index(i).store(_reorder(values[i]))
    hopper.fence_async_shared()
    gl.thread_barrier()

    group, query = _along(0, PAGE_SIZE // GROUP), _along(2, QUERIES)
    key = group * GROUP + _along(1, GROUP)
    radix_keys += query * width + first * PAGE_SIZE + key
    minima += query * (width // GROUP) + first * (PAGE_SIZE // GROUP) + group
    unused = gl.zeros([PAGE_SIZE, WIDTH], gl.float32, MMA)
    for block in range(first, last):
        keys = _as_operand(words, MMA)
        scale = gl.convert_layout(scales.reshape(PAGE_SIZE // GROUP, GROUP, 1), SCORES, assert_trivial=True)
        quarters: gl.tuple = ()
        for n_tile in gl.static_range(N_TILES):
            logits = hopper.warpgroup_mma(keys, queries.index(n_tile).permute((1, 0)), unused, use_acc=False)
            if n_tile == N_TILES - 1:  # the keys' registers are free again
                words, scales = _read_page(pool, next_page, block + 1 < last, EVICTION)
                next_page = gl.load(table + gl.minimum(block + 2, last - 1))
            quarters += _quarter_sums(logits, weight[n_tile], HEADS // (2 * QUAD))
        if QUERIES == 1:  # each lane has one quarter
            total = gl.sum(gl.sum(quarters[0].reshape(PAGE_SIZE, 2, 2), 2), 1)
        else:
            total = (quarters[0] + quarters[1]) + (quarters[2] + quarters[3])
        total = total.reshape(PAGE_SIZE // GROUP, GROUP, QUERIES)
        radix_key = to_radix_key(gl.convert_layout(total, SCORES, assert_trivial=True), scale)
        radix_key = gl.where(key <= position - block * PAGE_SIZE, radix_key, WORST_KEY)
        gl.store(radix_keys, radix_key, position >= 0)
        gl.store(minima, gl.min(radix_key, 1)[:, None, :], position >= 0)
        radix_keys += PAGE_SIZE
        minima += PAGE_SIZE // GROUP
    gl.thread_barrier()


@gluon.jit(do_not_specialize=TILE_ARGUMENTS)
def score_decode(
    q: gl.tensor, weights: gl.tensor, positions: gl.tensor, sequences: gl.tensor, pool: gl.tensor, table: gl.tensor,
    table_stride: int, radix_keys: gl.tensor, minima: gl.tensor, start: int, width: int, count: int,
    TOP_K: gl.constexpr, HEADS: gl.constexpr,
) -> None:  # fmt: skip
    """The pages of all queries are concatenated and divided evenly among the CTAs, which balances ragged contexts."""
    index = gl.arange(0, DECODE_ROWS, gl.SliceLayout(0, EVERY_WARP))[None, :]
    all_positions = gl.load(positions + start + index, index < count, -1)
    all_sequences = gl.load(sequences + start + index, index < count, 0)
    pages = gl.where(all_positions >= TOP_K, all_positions // PAGE_SIZE + 1, 0)
    ends, total = gl.associative_scan(pages, 1, add), gl.sum(pages)
    base_pages, extra = total // gl.num_programs(0), total % gl.num_programs(0)
    cursor = gl.program_id(0) * base_pages + gl.minimum(gl.program_id(0), extra)
    stop = cursor + base_pages + (gl.program_id(0) < extra).to(gl.int32)
    pdl.wait_and_launch_dependents()
    while cursor < stop:
        row = gl.sum((ends <= cursor).to(gl.int32))
        position = gl.load(positions + start + row)
        sequence = gl.sum(gl.where(index == row, all_sequences, 0))
        first = cursor - gl.max(gl.where(ends <= cursor, ends, 0))
        last = gl.minimum(position // PAGE_SIZE + 1, first + stop - cursor)
        head, offset = (start + row).to(gl.int64) * HEADS, row.to(gl.int64) * width
        # Keys are read once. Evicting them first leaves the scores in L2 for the top-k kernel.
        _score_pages(
            q + head * DIM, weights + head, 1, position, pool, table + sequence * table_stride, first, last,
            radix_keys + offset, minima + offset // GROUP, width, HEADS, 1, "evict_first",
        )  # fmt: skip
        cursor += last - first


@gluon.jit(do_not_specialize=[*TILE_ARGUMENTS, "pages_per_cta"])
def score_prefill(
    q: gl.tensor, weights: gl.tensor, positions: gl.tensor, sequences: gl.tensor, pool: gl.tensor, table: gl.tensor,
    table_stride: int, radix_keys: gl.tensor, minima: gl.tensor, start: int, width: int, count: int, pages_per_cta: int,
    TOP_K: gl.constexpr, HEADS: gl.constexpr,
) -> None:  # fmt: skip
    """Score QUAD consecutive queries against a range of pages, in one pass for each sequence among them.

    The range is `pages_per_cta` pages, or more if the grid would otherwise not cover the longest context.
    """
    row = gl.program_id(0) * QUAD
    index = row + _along(2, QUAD)
    position = gl.load(positions + start + index, index < count, -1)
    sequence = gl.load(sequences + start + index, index < count, -1)
    pages_per_cta = gl.maximum(pages_per_cta, gl.max(position) // PAGE_SIZE // gl.num_programs(1) + 1)
    first = gl.program_id(1) * pages_per_cta
    pdl.wait_and_launch_dependents()
    waiting = gl.where(position >= gl.maximum(TOP_K, first * PAGE_SIZE), sequence, -1)
    head, offset = (start + row).to(gl.int64) * HEADS, row.to(gl.int64) * width
    current = gl.max(waiting)
    while current >= 0:
        active = gl.where(waiting == current, position, -1)
        last = gl.minimum(gl.max(active) // PAGE_SIZE + 1, first + pages_per_cta)
        _score_pages(
            q + head * DIM, weights + head, count - row, active, pool, table + current * table_stride, first, last,
            radix_keys + offset, minima + offset // GROUP, width, HEADS, QUAD, "",
        )  # fmt: skip
        waiting = gl.where(waiting == current, -1, waiting)
        current = gl.max(waiting)
