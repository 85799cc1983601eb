"""V4's compressed attention against its reference, at V4-Flash's dims. Every byte that no token has written is NaN."""

from dataclasses import replace

import pytest
import torch

from baton_kernels.attention.compressed import paged_torch as paged
from baton_kernels.attention.compressed.interface import (
    CompressedIndexerInputs,
    CompressedKV,
    CompressorStep,
    CompressorWeights,
    EntryTarget,
    SlidingWindow,
)
from baton_kernels.attention.compressed.layout import PagedRows, RowFormat
from baton_kernels.backend import select_compressed
from baton_kernels.batch import Batch, DraftBlocks
from baton_kernels.indexer.reference import TorchIndexer
from baton_kernels.kv_cache.layout import CacheLayout
from baton_kernels.norm.interface import NormWeights
from baton_kernels.norm.reference import TorchNorm
from baton_kernels.spec import AttentionSpec, BackendPolicy, Limits
from baton_kernels.workspace import Workspace
from tests.kernels.gemm_cases import assert_near, dequantized_rows
from tests.kernels.interpreter import INTERPRETED, interpreted, small

pytestmark = pytest.mark.gpu

CUDA, BF16 = torch.device("cuda"), torch.bfloat16
DIM, ROPE, INDEX_DIM, SEQUENCES, CONTEXT, TOP_K = 512, 64, 128, 3, 1 << 14, 512
if INTERPRETED:
    CONTEXT, TOP_K = 2048, 64


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=CUDA, dtype=dtype)


def ints(values):
    return torch.as_tensor(values, dtype=torch.int32, device=CUDA)


def backends(kind):
    layout = CacheLayout(kind, BF16, DIM - ROPE, ROPE, INDEX_DIM)
    spec = AttentionSpec(CUDA, layout, Limits(1, 1, 1, 1), 8, DIM**-0.5, DIM, DIM, TOP_K, 64)
    references = TorchNorm(), TorchIndexer(spec, Workspace(CUDA))
    specs = (replace(spec, policy=BackendPolicy(name, name)) for name in ("baton", "torch"))
    return [select_compressed(each, True, *references) for each in specs]


def row_format(kind):
    return RowFormat("fp8" if kind == "fp8" else "plain", DIM, BF16, ROPE)


def pool(row_fmt, page_rows, rows, spare_bytes=0):
    """A pool with `rows` rows per sequence. Its pages start after `spare_bytes`, to test large offsets."""
    width, page_bytes = rows // page_rows, page_rows * row_fmt.row_bytes + row_fmt.padding(page_rows)
    spare = spare_bytes // page_bytes
    pages = torch.empty((spare + SEQUENCES * width, page_bytes), dtype=torch.uint8, device=CUDA)
    pages[spare:] = 0xFF
    return PagedRows(row_fmt, pages, spare + ints(torch.randperm(SEQUENCES * width)).view(SEQUENCES, -1), page_rows)


def window_of(rows):
    angles = randn(CONTEXT, ROPE // 2) * 3
    return SlidingWindow(
        rows, 128, NormWeights(randn(DIM, dtype=BF16), 1e-6), torch.cat((angles.cos(), angles.sin()), 1)
    )


def compression(ratio, row_fmt, splits, tokens):
    overlaps = ratio == 4
    width = row_fmt.dim * (1 + overlaps)
    compressor = CompressorWeights(
        ratio, overlaps, randn(ratio, width), NormWeights(randn(row_fmt.dim, dtype=BF16), 1e-6)
    )
    state, entries = (
        pool(RowFormat("plain", 2 * width, torch.float32), 8, 512),
        pool(row_fmt, 256 // ratio, 512 // ratio),
    )
    return CompressorStep(compressor, randn(splits, tokens, 2 * width), state, entries)


def copied(rows):
    return rows._replace(pages=rows.pages.clone())


@pytest.mark.parametrize(
    ("kind", "ratio", "splits", "length"),
    [("fp8", 4, 3, 300), ("fp8", 128, 1, 300), ("unquantized", 4, 1, 300), small("fp8", 4, 3, 9)],
)
def test_rows_state_entries_and_queries_match_the_reference(kind, ratio, splits, length):
    torch.manual_seed(0)
    positions, sequences = [*range(length), -1, *range(7)], [2] * length + [1] + [0] * 7
    batch, tokens = Batch(ints(positions), ints(sequences), 300), len(positions)
    window, index = window_of(pool(row_format(kind), 64, 512)), None
    compressions = [compression(ratio, row_format(kind), splits, tokens)]
    if ratio == 4:
        keys = RowFormat("fp8-key" if kind == "fp8" else "plain", INDEX_DIM, BF16)
        compressions.append(compression(ratio, keys, splits, tokens))
        index = CompressedIndexerInputs(randn(tokens, 64, INDEX_DIM, dtype=BF16), randn(splits, tokens, 64))
    latent, rows = randn(splits, tokens, 1024 + DIM).split([1024, DIM], 2)
    q, q_norm = randn(tokens, 8, DIM, dtype=BF16), NormWeights(randn(1024, dtype=BF16), 1e-6)

    def run(ops):
        window_copy = window._replace(rows=copied(window.rows))
        steps = [each._replace(state=copied(each.state), entries=copied(each.entries)) for each in compressions]
        results = [ops.write_kv(latent, q_norm, rows, window_copy, steps, batch).values]
        rotated, prepared = ops.prepare_queries(q, window_copy, index, steps, batch)
        results += [rotated, prepared[0].float() * prepared[1][..., None]] if prepared else [rotated]
        return results, [window_copy.rows, *(rows for each in steps for rows in (each.state, each.entries))]

    (ours, our_pools), (reference, reference_pools) = map(run, backends(kind))
    for got, expected in zip(ours, reference, strict=True):
        assert_near(got, expected, 0.015)
    for got, expected in zip(our_pools, reference_pools, strict=True):
        slots = torch.arange(len(got.pages) * got.page_rows, device=CUDA)
        is_written = paged.load(expected, slots, torch.float32).isfinite().all(1)
        assert_near(*(paged.load(rows, slots[is_written], torch.float32) for rows in (got, expected)), 0.003)
        untouched = (expected.pages == 0xFF).all(1)
        assert is_written.any() and (got.pages[untouched] == 0xFF).all()


@pytest.mark.parametrize("tokens", [400, small(8)])
def test_a_rank_prepares_the_indexers_queries_of_its_own_tokens_with_the_same_bits(tokens):
    torch.manual_seed(0)
    batch, rows = Batch(ints(range(tokens)), ints([0] * tokens), tokens), slice(tokens // 2, tokens - 1)
    ops, window, q = backends("fp8")[0], window_of(None), randn(tokens, 8, DIM, dtype=BF16)
    index = CompressedIndexerInputs(randn(tokens, 64, INDEX_DIM, dtype=BF16), randn(1, tokens, 64))
    own = CompressedIndexerInputs(index.q[rows], index.weights[:, rows], rows.start)
    (expected_q, expected), (rotated, prepared) = (ops.prepare_queries(q, window, i, [], batch) for i in (index, own))
    assert torch.equal(rotated, expected_q)
    assert all(torch.equal(got.float(), whole[rows].float()) for got, whole in zip(prepared, expected, strict=True))


@pytest.mark.parametrize(
    ("kind", "ratio", "length"),
    [("fp8", 1, 300), ("unquantized", 2, 300), small("fp8", 2, 5), small("unquantized", 1, 2)],
)
def test_shared_entries_their_keys_and_unnormalized_queries_match_the_reference(kind, ratio, length):
    torch.manual_seed(0)
    batch, tokens = Batch(ints([*range(length), -1]), ints([2] * length + [1]), 300), length + 1
    window = window_of(pool(row_format(kind), 64, 512))._replace(normalizes_queries=False)
    step, key_format = (
        compression(ratio, row_format(kind), 3, tokens),
        RowFormat("fp8-key" if kind == "fp8" else "plain", INDEX_DIM, BF16),
    )
    keys = EntryTarget(pool(key_format, 64, 512), ratio, NormWeights(randn(INDEX_DIM, dtype=BF16), 1e-20))
    rows, key_partials, q = randn(3, tokens, DIM), randn(2, tokens, INDEX_DIM), 3 * randn(tokens, 8, DIM, dtype=BF16)
    finished = torch.arange(length // ratio, device=CUDA)[None]

    def run(ops):
        state, entries = copied(step.state), EntryTarget(copied(step.entries), ratio, step.compressor.norm)
        ops.write_kv(rows, window.norm, rows, window, [step._replace(state=state)], batch)
        results = [ops.prepare_queries(q, window, None, [], batch)[0]]
        for source, target in (
            (state if ratio > 1 else rows, entries),
            (key_partials, keys._replace(rows=copied(keys.rows))),
        ):
            results.append(ops.write_entries(source, target, window.cos_sin, batch))
            results.append(paged.load(target.rows, paged.find_slots(target.rows, ints([2]), finished), torch.float32))
        return results

    for ours, expected in zip(*map(run, backends(kind)), strict=True):
        assert_near(ours, expected, 0.005)


def write_random_rows(rows, lengths):
    for sequence, length in enumerate(lengths):
        positions = torch.arange(length, device=CUDA)[None]
        paged.store(
            rows, paged.find_slots(rows, ints([sequence]), positions)[0], randn(length, DIM) * randn(length, 1).exp()
        )
    return rows


@pytest.mark.parametrize("repeats", [1, 40], ids=["split", "whole"])
@pytest.mark.parametrize(
    ("kind", "ratio", "heads", "groups"),
    [("fp8", 0, 8, 1), ("fp8", 4, 8, 1), ("fp8", 128, 16, 2), ("fp8", 4, 64, 8), ("unquantized", 4, 8, 1)],
)
def test_attention_matches_the_reference_also_far_into_the_pool(kind, ratio, heads, groups, repeats):
    tokens = [(0, CONTEXT - 6), (0, 2000), (0, -1), (1, 129), (1, 126), (2, 0)] * repeats
    check_attention(kind, ratio, heads, groups, tokens, spare_bytes=1 << 31)


@pytest.mark.parametrize(("heads", "groups"), [(4, 1), (8, 1), (16, 2), (24, 3), (64, 8), (128, 16)])
@pytest.mark.parametrize("ratio", [0, 4, 128])
def test_attention_of_a_step_with_prompts_matches_the_reference(ratio, heads, groups):
    """Runs of consecutive tokens start and end inside query tiles, and on both sides of masked attention's limit."""
    runs = [(2, 0, 1), (0, 9000, 2), (1, 0, 130), (0, 130, 290), (0, -1, 1), (0, 2040, 200), (0, CONTEXT - 405, 400)]
    tokens = [(sequence, start + offset) for sequence, start, count in runs for offset in range(count)]
    check_attention("fp8", ratio, heads, groups, tokens + [(0, -1)] * 19, spare_bytes=1 << 31)


@interpreted
@pytest.mark.parametrize(
    ("kind", "ratio", "tokens"),
    [("fp8", 4, [(0, 300)]), ("unquantized", 128, [(1, 129), (0, -1), (2, 0)])],
    ids=["split", "whole"],
)
def test_attention_of_a_few_tokens_matches_the_reference(kind, ratio, tokens):
    check_attention(kind, ratio, heads=4, groups=2, tokens=tokens)


@pytest.mark.parametrize(("kind", "heads"), [("fp8", 8), ("fp8", 64), ("unquantized", 8), small("fp8", 4)])
def test_attention_within_draft_blocks_matches_the_reference(kind, heads):
    """Each token attends up to its block's end, but inverts the RoPE of its own position."""
    tokens, block_ends = [(0, 296), (0, 299), (1, 3), (2, -1)], ints([300, 300, 7, -1])
    check_attention(kind, 0, heads, groups=1, tokens=tokens, draft_blocks=DraftBlocks(5, block_ends))


def check_attention(kind, ratio, heads, groups, tokens, spare_bytes=0, draft_blocks=None):
    """`tokens` are (sequence, position) pairs."""
    torch.manual_seed(0)
    lengths, row_fmt = [CONTEXT - 5, 130, 1], row_format(kind)
    sequences, positions = (ints(column) for column in zip(*tokens, strict=True))
    window, entries = window_of(write_random_rows(pool(row_fmt, 64, CONTEXT, spare_bytes), lengths)), None
    if ratio:
        rows, selected = (
            write_random_rows(pool(row_fmt, 256 // ratio, CONTEXT // ratio), [length // ratio for length in lengths]),
            None,
        )
        if ratio == 4:
            counts = ((positions + 1) // ratio)[:, None]
            entry = torch.arange(CONTEXT // ratio, device=CUDA)
            picks = (torch.rand(len(tokens), len(entry), device=CUDA) + (entry >= counts)).argsort(1)[:, :TOP_K].int()
            selected = paged.find_slots(
                rows, sequences, torch.where(torch.arange(TOP_K, device=CUDA) < counts, picks, -1)
            ).int()
        entries = CompressedKV(rows, ratio, selected)
    inputs = randn(len(tokens), heads, DIM, dtype=BF16), randn(heads) * 4, window, entries, groups
    batch = Batch(positions, sequences, CONTEXT, draft_blocks=draft_blocks)
    ours, reference = (ops.attend(*inputs, batch) for ops in backends(kind))
    for got, expected in zip(ours, reference, strict=True):
        assert_near(got.values, expected.values, 0.004)
        assert_near(dequantized_rows(got.quantized), got.values, 0.04)
