"""The indexer's reference and GPU kernels. Inputs are small integers, so scores are exact and results are equal."""

from collections import defaultdict
from dataclasses import dataclass, replace

import pytest
import torch

from baton_kernels.arithmetic import ceil_div, round_up
from baton_kernels.backend import select_indexer
from baton_kernels.batch import Batch, Span
from baton_kernels.indexer.reference import TorchIndexer
from baton_kernels.kv_cache.interface import RopeTable
from baton_kernels.kv_cache.layout import PAGE_SIZE, CacheLayout, LayerCache
from baton_kernels.kv_cache.reference import FP8, split_key_pages
from baton_kernels.spec import AttentionSpec, Limits, UnsupportedError
from baton_kernels.workspace import Workspace
from tests.kernels.interpreter import interpreted

gpu = pytest.mark.gpu


@dataclass(frozen=True)
class Shape:
    device: str
    heads: int
    dim: int
    top_k: int
    kind: str = "fp8"
    dtype: torch.dtype = torch.bfloat16

    def spec(self, logits_bytes=32 << 20):
        layout = CacheLayout(self.kind, self.dtype, 32, 16, self.dim)
        limits = Limits(tokens=4096, sequences=512, context=163840, logits_bytes=logits_bytes)
        return AttentionSpec(torch.device(self.device), layout, limits, 8, 1.0, 48, 32, self.top_k, self.heads)

    def indexer(self, *budget, backend=select_indexer):
        workspace = Workspace(torch.device(self.device))
        indexer = backend(self.spec(*budget), workspace)
        workspace.lock()
        return indexer


V32 = Shape("cuda", 64, 128, 2048)
ON_CPU = Shape("cpu", 16, 32, 16)
MAIN = [pytest.param(ON_CPU, id="reference"), pytest.param(V32, id="v32", marks=gpu)]
SHAPES = [
    *MAIN,
    pytest.param(replace(ON_CPU, kind="unquantized", dtype=torch.float32), id="reference-float32"),
    pytest.param(Shape("cuda", 32, 128, 2048, "fp8-plain"), id="glm", marks=gpu),
    pytest.param(Shape("cuda", 64, 128, 3001), id="odd-top-k", marks=gpu),
    pytest.param(Shape("cuda", 9, 192, 2048), id="gqa", marks=gpu),
    pytest.param(Shape("cuda", 64, 128, 2048, "unquantized"), id="bfloat16", marks=gpu),
    pytest.param(Shape("cuda", 16, 32, 16, "unquantized", torch.float32), id="tiny", marks=gpu),
]


class PagedKeys:
    """Sequences in shuffled pages, with NaN in every byte that they do not use."""

    def __init__(self, shape, contexts, spread=2, first_page=0):
        torch.manual_seed(0)
        self.shape, self.device = shape, shape.device
        blocks = [ceil_div(context, PAGE_SIZE) for context in contexts]
        layout = shape.spec().layout
        size = (first_page + sum(blocks), PAGE_SIZE * layout.index_row_bytes)
        pool = torch.full(size, 0xFF, dtype=torch.uint8, device=self.device)
        tables = torch.full((2, len(contexts), max(blocks) + 1), -1, dtype=torch.int32, device=self.device)
        for table in tables:
            for row, pages in zip(table, torch.randperm(sum(blocks)).split(blocks), strict=True):
                row[: len(pages)] = first_page + pages
        self.cache = LayerCache(layout, pool[:0], tables[0], pool, tables[1])
        self.keys = [self.integers(-spread, spread, context, shape.dim) for context in contexts]
        for sequence, keys in enumerate(self.keys):
            self.store(sequence, keys, 2 ** self.integers(0, min(spread, 1), len(keys), 1))

    def integers(self, low, high, *size):
        return torch.randint(low, high + 1, size, device=self.device).float()

    def store(self, sequence, values, scales):
        self.keys[sequence] = values * scales
        position = torch.arange(len(values), device=self.device)
        place = self.cache.key_table[sequence, position // PAGE_SIZE], position % PAGE_SIZE
        if self.shape.kind == "unquantized":
            stored = self.cache.keys.view(self.shape.dtype).unflatten(1, (PAGE_SIZE, -1))
            stored[place] = self.keys[sequence].to(self.shape.dtype)
        else:
            stored_values, stored_scales = split_key_pages(self.cache.keys, self.cache.layout)
            stored_values[place], stored_scales[place] = values.to(FP8).view(torch.uint8), scales

    def queries(self, count, weights=(-9, 9)):
        q = self.integers(-2, 2, count, self.shape.heads, self.shape.dim)
        dtype = self.shape.dtype if self.shape.kind == "unquantized" else FP8
        return q.to(dtype), self.integers(*weights, count, self.shape.heads)

    def decode(self, tokens):
        sequences, positions = torch.tensor(tokens, dtype=torch.int32, device=self.device).view(-1, 2).T.contiguous()
        return Batch(positions, sequences, 163840 if self.device == "cuda" else max(map(len, self.keys)))

    def prefill(self, *spans):
        tokens = [(span.sequence, at) for span in spans for at in range(span.context - span.count, span.context)]
        return replace(self.decode(tokens), spans=spans)

    def expected(self, q, weights, batch):
        out = torch.full((len(batch), self.shape.top_k), -1, dtype=torch.int32, device=self.device)
        for row, (sequence, position) in enumerate(
            zip(batch.sequences.tolist(), batch.positions.tolist(), strict=True)
        ):
            scores = (self.keys[sequence][: position + 1] @ q[row].float().T).relu() @ weights[row] + 0.0
            best = scores.sort(descending=True, stable=True).indices[: self.shape.top_k].sort().values
            out[row, : len(best)] = self.cache.latent_table[sequence, best // PAGE_SIZE] * PAGE_SIZE + best % PAGE_SIZE
        return out

    def check(self, batch, queries=None):
        q, weights = queries or self.queries(len(batch))
        found = self.shape.indexer().select(q, weights, self.cache, batch)
        torch.testing.assert_close(found, self.expected(q, weights, batch), rtol=0, atol=0)


@pytest.mark.parametrize("shape", SHAPES)
def test_decode_selects_the_best_tokens_at_every_length(shape):
    k = shape.top_k
    contexts = [1, k - 1, k, k + 1, 3 * k + 7, 16384, 16385, 33 * k - 5, 131072, 163840]
    tokens = [(sequence, context - 1) for sequence, context in enumerate(contexts)]
    case = PagedKeys(shape, contexts)
    case.check(case.decode([*tokens, (0, -1), (9, 50 * k), (9, 50 * k + 1)]))


@pytest.mark.parametrize("shape", SHAPES)
def test_every_chunking_of_a_prefill_selects_the_same_tokens(shape):
    k = shape.top_k
    spans = Span(2, 13, k + 6), Span(0, 1, 5 * k), Span(3, 2, 2), Span(1, 70, 12 * k + 3), Span(4, 3, 40 * k)
    case = PagedKeys(shape, [span.context for span in sorted(spans)])
    batch = case.prefill(*spans)
    q, weights = case.queries(len(batch))
    expected = case.expected(q, weights, batch)
    for budget in 1, 400 * k, 32 << 20:
        assert torch.equal(shape.indexer(budget).select(q, weights, case.cache, batch), expected)


@pytest.mark.parametrize("shape", MAIN)
@pytest.mark.parametrize("scores", ["zero", "negative", "three values", "rising", "falling", "huge range"])
def test_selection_is_exact_and_ties_go_to_the_earlier_token(shape, scores):
    contexts = [5 * shape.top_k + 1, 70 * shape.top_k + 9]
    case = PagedKeys(shape, contexts, spread=0 if scores == "zero" else 1)
    for sequence, context in enumerate(contexts):
        ramp = torch.arange(1.0, context + 1, device=shape.device)[:, None]
        scales = {
            "three values": case.integers(1, 3, context, 1),
            "rising": ramp,
            "falling": ramp.flip(0),
            "huge range": 2 ** case.integers(-90, 90, context, 1),
        }
        if scores in scales:
            case.store(sequence, torch.eye(shape.dim, device=shape.device)[0].expand(context, -1), scales[scores])
    for batch in case.decode(list(enumerate(n - 1 for n in contexts))), case.prefill(Span(1, 6, contexts[1])):
        q, weights = case.queries(len(batch), (-1, 0) if scores == "negative" else (-1, 1))
        case.check(batch, (q, weights))


@pytest.mark.parametrize("shape", MAIN)
def test_large_and_empty_decode_batches(shape):
    case = PagedKeys(shape, [shape.top_k + 300])
    case.check(case.decode([(0, shape.top_k + row) for row in range(300)]))
    case.check(case.decode([]))


@gpu
@pytest.mark.parametrize("top_k", [512, 1024])
@pytest.mark.parametrize("spread", [0, 1], ids=["all tied", "distinct"])
def test_a_small_top_k_is_exact_in_a_prefill_that_takes_fewer_warps_for_each_row(top_k, spread):
    """The contexts cross top-k, the length from which groups are selected first, and a tile of the groups' minima."""
    spans = [Span(sequence, 100, context + 50) for sequence, context in enumerate((top_k, 8192, 65536))]
    case = PagedKeys(replace(V32, top_k=top_k), [span.context for span in spans], spread=spread)
    batch = case.prefill(*spans)
    q, weights = case.queries(len(batch))
    selected = case.shape.indexer(128 << 20).select(q, weights, case.cache, batch)
    assert torch.equal(selected, case.expected(q, weights, batch))


@pytest.mark.parametrize("shape", MAIN)
def test_prompts_may_come_as_decode_tokens_among_others_and_padding(shape):
    k = shape.top_k
    case = PagedKeys(shape, [k + 500, 40 * k, 3 * k, 9])
    prompt = [(0, position) for position in range(max(k - 100, 0), k + 500)]
    case.check(case.decode([(1, 40 * k - 1), (3, 8), (2, 3 * k - 1), *prompt, *[(0, -1)] * 37]))


@pytest.mark.parametrize("shape", MAIN)
def test_scratch_stays_within_the_logits_budget_at_the_longest_context(shape):
    workspace = Workspace(torch.device(shape.device))
    select_indexer(shape.spec(512 << 20), workspace)
    assert 0 < workspace.size <= 512 << 20


@gpu
@interpreted
@pytest.mark.parametrize(
    "shape",
    [Shape("cuda", 9, 192, 16), Shape("cuda", 16, 32, 16, "unquantized", torch.float32)],
    ids=["fp8", "float32"],
)
def test_the_portable_kernels_scores_rank_the_best_tokens_first(shape, monkeypatch):
    """The top-k kernel is in Gluon, which the interpreter cannot run, so this sorts the radix keys in its place."""

    def select_slots(radix_keys, minima, positions, sequences, table, _stride, out, start, width, **_):
        for row, (position, sequence) in enumerate(zip(positions.tolist(), sequences.tolist(), strict=True)):
            keys = radix_keys[row * width :][: round_up(position + 1, PAGE_SIZE)].long()
            assert torch.equal(minima[row * width // 8 :][: len(keys) // 8].long(), keys.view(-1, 8).amin(1))
            best = keys.argsort(stable=True)[: shape.top_k].sort().values
            out[start + row] = table[sequence, best // PAGE_SIZE] * PAGE_SIZE + best % PAGE_SIZE

    monkeypatch.setattr("baton_kernels.indexer.top_k.select_slots", defaultdict(lambda: select_slots))
    case = PagedKeys(shape, [17, 300])
    case.check(case.decode([(1, 299), (0, 16), (1, 127)]))


@gpu
def test_nan_scores_still_give_distinct_tokens_of_the_context():
    case = PagedKeys(V32, [5000, 50000])
    q, weights = case.queries(2)
    slots = V32.indexer().select(q, weights * torch.nan, case.cache, case.decode([(0, 4999), (1, 49999)]))
    for row, table in zip(slots, case.cache.latent_table, strict=True):
        assert len(row.unique()) == V32.top_k and row.min() >= 0 and torch.isin(row // PAGE_SIZE, table).all()


@gpu
@pytest.mark.parametrize("shape", [V32, Shape("cuda", 9, 192, 2048)], ids=["v32", "gqa"])
def test_pages_past_four_gigabytes(shape):
    case = PagedKeys(shape, [30000], first_page=(1 << 32) // (PAGE_SIZE * shape.dim))
    case.check(case.decode([(0, 29999)]))
    case.check(case.prefill(Span(0, 5, 30000)))


@gpu
def test_a_graph_captured_on_padding_replays_with_new_lengths():
    case, indexer = PagedKeys(V32, [40000, 9000, 100]), V32.indexer()
    batch, (q, weights) = case.decode([(0, -1)] * 3), case.queries(3)
    indexer.select(q, weights, case.cache, batch)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = indexer.select(q, weights, case.cache, batch)
    for tokens in [(0, 39999), (1, 8999), (2, 99)], [(1, 2048), (0, -1), (0, 25000)]:
        step = case.decode(tokens)
        batch.positions.copy_(step.positions)
        batch.sequences.copy_(step.sequences)
        graph.replay()
        assert torch.equal(out, case.expected(q, weights, step))


@gpu
def test_real_valued_scores_differ_from_float32_only_at_the_threshold():
    case = PagedKeys(V32, [60000])
    values, scales = torch.randn(60000, 128, device="cuda"), torch.rand(60000, 1, device="cuda") + 0.5
    case.store(0, values.to(FP8).float(), scales)
    q, weights = torch.randn(8, 64, 128, device="cuda").to(FP8), torch.randn(8, 64, device="cuda")
    for batch in case.prefill(Span(0, 8, 60000)), case.decode([(0, 7000 * row + 3000) for row in range(8)]):
        found = V32.indexer().select(q, weights, case.cache, batch)
        for ours, expected in zip(found, case.expected(q, weights, batch), strict=True):
            assert torch.isin(expected, ours).sum() >= V32.top_k - 4


@gpu
@interpreted
@pytest.mark.parametrize("shape", [V32, Shape("cuda", 9, 192, 2048), Shape("cuda", 16, 32, 16, "unquantized")])
@pytest.mark.parametrize("interleaved", [False, True, None])
def test_prepare_gives_the_reference_bytes(shape, interleaved):
    case = PagedKeys(shape, [50])
    batch = case.decode([(0, 49), (0, -1), (0, 3)])
    q = torch.randn(3, shape.heads, shape.dim + 16, device="cuda").to(shape.dtype)[..., : shape.dim]
    q[0, 1] = 0
    weights = torch.randn(3, 80, device="cuda").to(shape.dtype)[:, : shape.heads]
    rope = None if interleaved is None else RopeTable(torch.randn(50, shape.dim // 2, device="cuda"), interleaved)
    found = shape.indexer().prepare(q, weights, rope, batch)
    for ours, expected in zip(found, shape.indexer(backend=TorchIndexer).prepare(q, weights, rope, batch), strict=True):
        assert ours.dtype == expected.dtype and torch.equal(ours.float(), expected.float())


@gpu
def test_a_top_k_beyond_the_kernel_is_refused_by_name():
    with pytest.raises(UnsupportedError, match="not 8192"):
        replace(V32, top_k=8192).indexer()
