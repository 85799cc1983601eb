"""The two-level indexer on a GPU: candidate blocks, and the top-k among their keys.

Both levels reuse the top-k kernel, on a shorter row of radix keys: one for each block, or one for each candidate. That
kernel returns slots, so it gets a block table in which page i is i, which makes a slot the index within the row.
"""

import torch
import triton
import triton.language as tl

from baton_kernels.arithmetic import ceil_div, next_power_of_2
from baton_kernels.batch import Batch
from baton_kernels.indexer import chunks, top_k
from baton_kernels.indexer.gpu import CALLER, PORTABLE_CTAS, TritonIndexer, score_buffers
from baton_kernels.indexer.interface import CandidateBlocks
from baton_kernels.indexer.scores import GROUP, TILE_ARGUMENTS, WORST_KEY, to_radix_key
from baton_kernels.kv_cache.gpu import stored_type
from baton_kernels.kv_cache.kernels import PAGE_SIZE, STEP_ARGUMENTS, as_type
from baton_kernels.kv_cache.layout import LayerCache
from baton_kernels.spec import AttentionSpec, UnsupportedError
from baton_kernels.workspace import Workspace


@triton.jit
def _store_page(radix_keys: tl.tensor, minima: tl.tensor, first: tl.tensor, page: tl.tensor) -> None:
    tl.store(radix_keys + first + tl.arange(0, PAGE_SIZE), page)
    best = tl.min(page.reshape(PAGE_SIZE // GROUP, GROUP), 1)
    tl.store(minima + first // GROUP + tl.arange(0, PAGE_SIZE // GROUP), best)


@triton.jit(do_not_specialize=TILE_ARGUMENTS)
def _score_blocks(
    radix_keys: tl.tensor, positions: tl.tensor, block_keys: tl.tensor, minima: tl.tensor, start: int, width: int,
    block_width: int, SIZE: tl.constexpr, COUNT: tl.constexpr,
) -> None:  # fmt: skip
    """Give each block of one query the best of its radix keys, and the newest block the best possible one."""
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + start + row)
    if position < COUNT * SIZE:  # every block is a candidate
        return
    newest = position // SIZE
    for page in range(tl.program_id(1), newest // PAGE_SIZE + 1, tl.num_programs(1)):
        block = page * PAGE_SIZE + tl.arange(0, PAGE_SIZE)
        source = radix_keys + row * width + block[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
        best = tl.min(tl.load(source, block[:, None] < newest, WORST_KEY), 1)
        best = tl.where(block == newest, tl.zeros_like(best), best)
        _store_page(block_keys, minima, row * block_width + page * PAGE_SIZE, best)


@triton.jit(do_not_specialize=[*TILE_ARGUMENTS, "last_candidates"])
def _score_candidates(
    q: tl.tensor, weights: tl.tensor, candidates: tl.tensor, last_candidates: tl.tensor, sequences: tl.tensor,
    pool: tl.tensor, table: tl.tensor, table_stride: int, radix_keys: tl.tensor, minima: tl.tensor, start: int,
    width: int, SIZE: tl.constexpr, COUNT: tl.constexpr, TOP_K: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
    ROW_BYTES: tl.constexpr, STORED: tl.constexpr,
) -> None:  # fmt: skip
    """Score one query against every `num_programs(1)`-th run of PAGE_SIZE candidates, which are gathered."""
    row = tl.program_id(0).to(tl.int64)
    token = start + row
    last = tl.load(last_candidates + token)
    if last < TOP_K:
        return
    table += tl.load(sequences + token) * table_stride
    head = tl.arange(0, max(16, triton.next_power_of_2(HEADS)))[None, :]
    column = tl.arange(0, max(16, triton.next_power_of_2(DIM)))
    OPERAND: tl.constexpr = tl.float16 if STORED.is_fp8() else STORED
    inside = (column[:, None] < DIM) & (head < HEADS)
    queries = tl.load(q + (token * HEADS + head) * DIM + column[:, None], inside, 0.0).to(OPERAND)
    weight = tl.load(weights + token * HEADS + head, head < HEADS, 0.0)

    for run in tl.range(tl.program_id(1), last // PAGE_SIZE + 1, tl.num_programs(1), num_stages=1):
        index = run * PAGE_SIZE + tl.arange(0, PAGE_SIZE)
        exists = index <= last
        position = tl.load(candidates + token * COUNT + index // SIZE, exists, 0) * SIZE + index % SIZE
        pages = pool + tl.load(table + position // PAGE_SIZE, exists, 0).to(tl.int64) * (PAGE_SIZE * ROW_BYTES)
        offset = position % PAGE_SIZE
        rows = as_type(pages, STORED) + offset * DIM
        keys = tl.load(rows[:, None] + column[None, :], exists[:, None] & (column[None, :] < DIM), 0.0).to(OPERAND)
        total = tl.sum(tl.maximum(tl.dot(keys, queries, input_precision="ieee"), 0.0) * weight, 1)
        scale = tl.load(as_type(pages + PAGE_SIZE * DIM, tl.float32) + offset, exists, 0.0) if STORED.is_fp8() else 1.0
        radix_key = tl.where(exists, to_radix_key(total, scale), WORST_KEY)
        _store_page(radix_keys, minima, row * width + run * PAGE_SIZE, radix_key)


@triton.jit(do_not_specialize=STEP_ARGUMENTS)
def _candidates_to_slots(
    selected: tl.tensor, candidates: tl.tensor, sequences: tl.tensor, table: tl.tensor, table_stride: int,
    SIZE: tl.constexpr, COUNT: tl.constexpr, TOP_K: tl.constexpr,
) -> None:  # fmt: skip
    """Replace one token's indices into its candidates by slots, in place."""
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(TOP_K))
    index = tl.load(selected + token * TOP_K + column, column < TOP_K, -1)
    position = tl.load(candidates + token * COUNT + index // SIZE, index >= 0, 0) * SIZE + index % SIZE
    page = tl.load(table + tl.load(sequences + token) * table_stride + position // PAGE_SIZE, index >= 0, 0)
    tl.store(selected + token * TOP_K + column, page * PAGE_SIZE + position % PAGE_SIZE, index >= 0)


class TritonCandidateIndexer(TritonIndexer):
    def __init__(self, spec: AttentionSpec, workspace: Workspace, blocks: CandidateBlocks) -> None:
        super().__init__(spec, workspace)
        if blocks.top_k > top_k.MAX_TOP_K or blocks.size != next_power_of_2(blocks.size):
            raise UnsupportedError(
                f"{CALLER} needs at most {top_k.MAX_TOP_K} candidate blocks whose size is a power of two,"
                f" not {blocks.top_k} of {blocks.size}"
            )
        self.blocks, pages = blocks, chunks.row_width(spec.limits.context) // PAGE_SIZE.value
        self._identity = torch.arange(pages, dtype=torch.int32, device=spec.device).expand(2, -1)  # its stride is 0

    def select_with_candidates(
        self, q: torch.Tensor, weights: torch.Tensor, cache: LayerCache, batch: Batch
    ) -> tuple[torch.Tensor, torch.Tensor]:
        (size, count), sequences = self.blocks, batch.sequences
        selected, candidates = (q.new_empty((len(batch), k), dtype=torch.int32) for k in (self.spec.top_k, count))
        newest = batch.positions // size
        for tile, scratch in self._scored_tiles(q, weights, cache, batch):
            self._top_k(tile, scratch, batch.positions, sequences, cache.latent_table, selected, self.use_sm90)
            block_tile = chunks.QueryTile(tile.start, tile.count, chunks.row_width(tile.width // size), ())
            by_block = [
                q.new_empty(shape, dtype=dtype) for shape, dtype in score_buffers(tile.count * block_tile.width)
            ]
            _score_blocks[self._grid(block_tile)](
                scratch[0], batch.positions, *by_block, tile.start, tile.width, block_tile.width, size, count
            )
            self._top_k(block_tile, by_block, newest, sequences, self._identity, candidates)
        return selected, candidates

    def select_among(
        self, q: torch.Tensor, weights: torch.Tensor, candidates: torch.Tensor, cache: LayerCache, batch: Batch
    ) -> torch.Tensor:
        (size, count), spec, positions, sequences = self.blocks, self.spec, batch.positions, batch.sequences
        selected = q.new_empty((len(batch), spec.top_k), dtype=torch.int32)
        # The newest block comes last and is the only partial one, so a query's candidates have no holes.
        last = torch.minimum(positions, (count - 1) * size + positions % size)
        inputs = q.contiguous(), weights.contiguous(), candidates, last, sequences
        width = chunks.row_width(min(batch.max_context, count * size))
        rows = chunks.max_scores(len(batch), width, self.score_bytes) // width
        for start in range(0, len(batch), rows):
            tile = chunks.QueryTile(start, min(rows, len(batch) - start), width, ())
            scratch = self.workspace.take(CALLER, *score_buffers(tile.count * width))
            _score_candidates[self._grid(tile)](
                *inputs, cache.keys, cache.key_table, cache.key_table.stride(0), *scratch, start, width, size, count,
                spec.top_k, spec.index_heads, spec.layout.index_dim, spec.layout.index_row_bytes,
                stored_type(spec.layout),
            )  # fmt: skip
            self._top_k(tile, scratch, last, sequences, self._identity, selected)
        table = cache.latent_table
        _candidates_to_slots[(len(batch),)](
            selected, candidates, sequences, table, table.stride(0), size, count, spec.top_k
        )
        return selected

    def _grid(self, tile: chunks.QueryTile) -> tuple[int, int]:
        return tile.count, min(tile.width // PAGE_SIZE.value, ceil_div(PORTABLE_CTAS * self.num_sms, tile.count))
