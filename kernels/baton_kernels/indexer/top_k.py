"""The exact top-k of each row of radix keys, as KV slots in the order of their positions. One CTA takes one row.

The k best keys lie within the k groups that have the best minima, so a long row is never read whole. One selection over
the minima finds those groups, and a second over their keys finds the result. Each is a radix select of at most three
passes, over a tile that stays in registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from baton_kernels.common import pdl, ptx
from baton_kernels.gemm.sm90.pipeline import one_per_thread
from baton_kernels.indexer.scores import GROUP, TILE_ARGUMENTS, WORST_KEY, add
from baton_kernels.kv_cache.kernels import PAGE_SIZE

MAX_TOP_K = 4096  # two lists of this length and the histogram fit in static shared memory
WARP_KEYS = gl.constexpr(32 * 32)  # in a tile: 32 keys per thread, so that its flags fill one word
DIGIT_BITS = gl.constexpr(11)
BINS = gl.constexpr(1 << DIGIT_BITS.value)
# The histogram array holds the bins, an overflow bin, the outcome of a pass, and a sum for each warp.
OUTCOME, WARP_SUMS, HISTOGRAM_WORDS = (gl.constexpr(BINS.value + offset) for offset in (1, 2, 2 + 32))


@gluon.constexpr_function
def _tile_layout(warps: int) -> gl.BlockedLayout:
    """A tile as [groups of 8 lanes, 8 loads, 8 lanes, 4 keys], so that 8 lanes read a whole cache line."""
    return gl.BlockedLayout([1, 8, 1, 4], [4, 1, 8, 1], [warps, 1, 1, 1], [3, 2, 1, 0])


@gluon.constexpr_function
def _runs(each: int, warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, each], [32, 1], [warps, 1], [1, 0])


@gluon.jit
def _thread_ids() -> gl.tensor:
    return gl.arange(0, 32 * gl.num_warps(), one_per_thread(gl.num_warps()))


@gluon.jit
def _numbers(COUNT: gl.constexpr) -> gl.tensor:
    """0 to COUNT - 1 as [threads, each], so that a thread holds consecutive numbers."""
    EACH: gl.constexpr = COUNT // (32 * gl.num_warps())
    RUNS: gl.constexpr = _runs(EACH, gl.num_warps())
    thread = gl.arange(0, COUNT // EACH, gl.SliceLayout(1, RUNS))
    return thread[:, None] * EACH + gl.arange(0, EACH, gl.SliceLayout(0, RUNS))[None, :]


@gluon.jit
def _exclusive_scan(counts: gl.tensor, histogram: gl.tensor) -> gl.tuple:
    """The CTA-wide exclusive prefix sum of `counts`, and their total. A barrier must come before the next call."""
    WARPS: gl.constexpr = gl.num_warps()
    LANES: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [WARPS, 1], [1, 0])
    warp = gl.arange(0, WARPS, gl.SliceLayout(1, LANES))[:, None]
    lane = gl.arange(0, 32, gl.SliceLayout(0, LANES))[None, :]
    by_warp = gl.convert_layout(counts.reshape(WARPS, 32), LANES, assert_trivial=True)
    ptx.shared_store(histogram, WARP_SUMS + warp, gl.sum(by_warp, 1)[:, None], lane == 0)
    within = gl.associative_scan(by_warp, 1, add) - by_warp
    gl.thread_barrier()
    sums = ptx.shared_load(histogram, WARP_SUMS + lane)
    before = within + gl.sum(gl.where(lane < warp, sums, 0), 1)[:, None]
    before = gl.convert_layout(before.reshape(counts.shape), counts.type.layout, assert_trivial=True)
    return before, gl.sum(gl.where(lane < WARPS, sums, 0))


@gluon.jit
def _load_tile(source: gl.tuple, start: gl.tensor, count: gl.tensor) -> gl.tensor:
    """`source` is the array of radix keys, whether only some of its groups are candidates, and the list of those."""
    radix_keys, is_grouped, groups = source
    TILED: gl.constexpr = _tile_layout(gl.num_warps())
    LOADS: gl.constexpr = gl.SliceLayout(3, TILED)
    octet = gl.arange(0, 4 * gl.num_warps(), gl.SliceLayout(1, gl.SliceLayout(2, LOADS)))[:, None, None]
    load = gl.arange(0, 8, gl.SliceLayout(0, gl.SliceLayout(2, LOADS)))[None, :, None]
    lane = gl.arange(0, 8, gl.SliceLayout(0, gl.SliceLayout(1, LOADS)))[None, None, :]
    element = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, gl.SliceLayout(2, TILED))))[None, None, None, :]
    index = start + octet * 256 + load * 32 + lane * 4
    mask = index < count
    if is_grouped:
        index = ptx.shared_load(groups, start // GROUP + octet * 32 + load * 4 + lane // 2) * GROUP + lane % 2 * 4
    return gl.load(radix_keys + (index[:, :, :, None] + element), mask[:, :, :, None], WORST_KEY)


@gluon.jit
def _as_bits(flags: gl.tensor) -> gl.tensor:
    """Pack a tile's `flags` into one word per thread, with 32 consecutive flags in each."""
    RUNS: gl.constexpr = _runs(32, gl.num_warps())
    flags = gl.convert_layout(flags.permute(0, 2, 1, 3).reshape(32 * gl.num_warps(), 32), RUNS, assert_trivial=True)
    word = gl.sum(gl.where(flags, 1 << gl.arange(0, 32, gl.SliceLayout(0, RUNS))[None, :], 0), 1)
    word = gl.convert_layout(word, one_per_thread(gl.num_warps()), assert_trivial=True).to(gl.uint32)
    for step in gl.static_range(3):  # transpose each octet's 8 x 8 nibbles
        even = gl.to_tensor(0xFFFFFFFF // ((1 << (4 << step)) + 1)).to(gl.uint32)
        other = ptx.shuffle_xor(word, 1 << step)
        lower, upper = (word & even) | (other & even) << (4 << step), (word & ~even) | (other >> (4 << step) & even)
        word = gl.where(_thread_ids() >> step & 1 == 0, lower, upper)
    return word.to(gl.int32)


@gluon.jit
def _find_digit(histogram: gl.tensor, needed: gl.tensor) -> gl.tuple:
    """Clear the bins. Returns the bin of the `needed`-th key, its rank in that bin, and whether the bin has more."""
    digits = _numbers(BINS)
    gl.thread_barrier()
    counts = ptx.shared_load_and_clear(histogram, digits)
    before, _ = _exclusive_scan(gl.sum(counts, 1), histogram)
    rank = needed - (before[:, None] + gl.associative_scan(counts, 1, add) - counts)
    ptx.shared_store(histogram, OUTCOME, (rank * BINS + digits) * 2 + (rank < counts), (rank > 0) & (rank <= counts))
    gl.thread_barrier()
    outcome = ptx.shared_load(histogram, OUTCOME)
    return (outcome >> 1 & BINS - 1).to(gl.uint32), outcome >> DIGIT_BITS + 1, outcome & 1 == 1


@gluon.jit
def _radix_select(
    source: gl.tuple, count: gl.tensor, histogram: gl.tensor, top_indices: gl.tensor, TOP_K: gl.constexpr
) -> None:
    """Write the indices of the TOP_K lowest of `count` radix keys, in order. The lower index wins a tie."""
    TILE: gl.constexpr = WARP_KEYS * gl.num_warps()
    warp_end = count - 32 * ptx.warp_first_thread()  # this warp has no keys in tiles that start here or later
    # Keys below `low` are selected, and so are `needed` of those from `low` to `low + 2 ** shift`.
    low, shift, needed, has_excess = gl.to_tensor(0).to(gl.uint32), gl.to_tensor(32), gl.to_tensor(TOP_K), True
    radix_keys = gl.full([4 * gl.num_warps(), 8, 8, 4], WORST_KEY, gl.uint32, _tile_layout(gl.num_warps()))
    while has_excess & (shift > 0):
        must_load = (shift == 32) | (count > TILE)
        shift = gl.maximum(shift - DIGIT_BITS, 0)
        for start in range(0, warp_end, TILE):
            if must_load:
                radix_keys = _load_tile(source, start, count)
            ptx.shared_increment(histogram, gl.minimum((radix_keys - low) >> shift.to(gl.uint32), BINS))
        digit, needed, has_excess = _find_digit(histogram, needed)
        low += digit << shift.to(gl.uint32)

    worst = low + ((1 << shift) - 1).to(gl.uint32)
    done = 0
    for start in range(0, count, TILE):
        if count > TILE:
            radix_keys = _load_tile(source, start, count)
        selected = gl.zeros_like(_thread_ids())
        if start < warp_end:
            selected = _as_bits(radix_keys <= worst)
        if has_excess:  # more keys tie with the worst one than are needed
            equal = _as_bits(radix_keys == worst)
            earlier, ties = _exclusive_scan(ptx.popcount(equal), histogram)
            selected ^= ptx.clear_lowest_bits(equal, needed - earlier)
            needed -= ties
            gl.thread_barrier()
        offset, taken = _exclusive_scan(ptx.popcount(selected), histogram)
        if start < warp_end:
            ptx.store_bit_indices(top_indices, done + offset, selected, start + 32 * _thread_ids())
        done += taken
        gl.thread_barrier()


def num_warps(top_k: int, rows_per_sm: float) -> int:
    """With half the warps, twice as many rows are in flight. That is faster if a row's candidates still fit a tile."""
    return 8 if rows_per_sm > 2 and top_k * GROUP.value <= 8 * WARP_KEYS.value else 16


@gluon.constexpr_function
def _list_length(top_k: int, warps: int) -> int:
    return max(1 << (top_k - 1).bit_length(), WARP_KEYS.value * warps // GROUP.value)


@gluon.jit(do_not_specialize=TILE_ARGUMENTS)
def select_slots(
    radix_keys: gl.tensor, minima: gl.tensor, positions: gl.tensor, sequences: gl.tensor, table: gl.tensor,
    table_stride: int, out: gl.tensor, start: int, width: int, TOP_K: gl.constexpr,
) -> None:  # fmt: skip
    LIST: gl.constexpr = _list_length(TOP_K, gl.num_warps())
    histogram, groups, top_indices = ptx.shared_alloc(HISTOGRAM_WORDS), ptx.shared_alloc(LIST), ptx.shared_alloc(LIST)
    ptx.shared_load_and_clear(histogram, _numbers(BINS))
    row = gl.program_id(0).to(gl.int64)
    context = gl.load(positions + start + row) + 1
    table += gl.load(sequences + start + row) * table_stride
    gl.thread_barrier()
    pdl.wait()

    column = _numbers(LIST)
    selected = column.to(gl.uint32)
    if context > TOP_K:
        pages = gl.cdiv(context, PAGE_SIZE)
        ptx.prefetch_l1(table + gl.minimum(8 * _thread_ids(), pages - 1))
        grouped = context > LIST * GROUP
        for level in range(0 if grouped else 1, 2):  # a loop, so that level 1 hits the instruction cache
            if level == 0:
                array = minima + gl.multiple_of(row * width // GROUP, GROUP)
                count, result = pages * (PAGE_SIZE // GROUP), groups
            else:
                array = radix_keys + row * width
                count, result = TOP_K * GROUP if grouped else pages * PAGE_SIZE, top_indices
            _radix_select((array, grouped & (level == 1), groups), count, histogram, result, TOP_K)
        selected = gl.where(column < TOP_K, ptx.shared_load(top_indices, column), 0).to(gl.uint32)
        if grouped:
            selected = ptx.shared_load(groups, selected // GROUP) * GROUP + selected % GROUP
    valid = column < gl.minimum(context, TOP_K)
    slots = gl.load(table + selected // PAGE_SIZE, valid) * PAGE_SIZE + (selected % PAGE_SIZE).to(gl.int32)
    gl.store(out + (start + row) * TOP_K + column, gl.where(valid, slots, -1), column < TOP_K)
