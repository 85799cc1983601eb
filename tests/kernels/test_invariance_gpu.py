"""Each batch-invariant backend gives a token the same bits in steps of any size, and agrees with its reference.

The GPU's cases have the published models' shapes, and steps on both sides of every choice that the ordinary backends
make. The interpreter's cases check the splits and the roundings, but its dot product does not model the tensor cores.
"""

from dataclasses import replace

import pytest
import torch

from baton_kernels import backend
from baton_kernels.attention.compressed.interface import CompressedKV
from baton_kernels.batch import Batch, Span
from baton_kernels.gemm.interface import Activations
from baton_kernels.gemm.reference import TorchGemm
from baton_kernels.hyper_connections.interface import ResidualStreams
from baton_kernels.kv_cache.layout import CacheLayout
from baton_kernels.mla.interface import IndexerInputs
from baton_kernels.moe.interface import ExpertWeights, MlpWeights
from baton_kernels.moe.reference import TorchMoe
from baton_kernels.ordered_sum.reference import ordered_sum
from baton_kernels.spec import AttentionSpec, BackendPolicy, Limits
from baton_kernels.workspace import Workspace
from tests.kernels import attention_cases, test_compressed_gpu, test_indexer, test_mla_gpu
from tests.kernels.gemm_cases import assert_near, random_experts, random_mxfp4, random_router, random_weight
from tests.kernels.interpreter import INTERPRETED, interpreted, small
from tests.kernels.test_hyper_connections_gpu import connection

pytestmark = pytest.mark.gpu

CUDA, BF16, FP8 = torch.device("cuda"), torch.bfloat16, torch.float8_e4m3fn
INVARIANT = BackendPolicy(batch_invariant=True)
STEP_SIZES = (1, 3, 12, 17, 40, 100, 256, 300, 1100)
MANY = 2500


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def randn(*shape, dtype=BF16):
    return torch.randn(shape, device=CUDA).to(dtype)


def bits(tensor):
    return tensor.contiguous().view(torch.uint8)


def assert_invariant(run, tokens):
    """`run(rows)` gives tensors with a row for each of those tokens. Returns its result for all the tokens."""
    whole = run(slice(0, tokens))
    for size in (size for size in STEP_SIZES if size < tokens):
        start = (tokens - size) * 2 // 3
        rows = slice(start, start + size)
        for index, (part, expected) in enumerate(zip(run(rows), whole, strict=True)):
            assert torch.equal(bits(part), bits(expected[rows])), f"result {index} differs in a step of {size}"
    return whole


def sub_batch(batch, rows):
    return Batch(batch.positions[rows].clone(), batch.sequences[rows].clone(), batch.max_context)


def in_order(partials):
    return ordered_sum(partials.contiguous())


@pytest.mark.parametrize(
    ("tokens", "k", "n", "second_n", "dtype"),
    [
        (MANY, 7168, 2240, 64, FP8),  # V3.2's input projection, with the indexer's weights
        (MANY, 4096, 1536, 2624, FP8),  # V4's, with its compressors
        (MANY, 256, 4096, 256, FP8),
        (MANY, 5120, 1824, 384, BF16),
        (MANY, 576, 49152, 16, BF16),
        (MANY, 576, 960, 16, torch.float32),
        small(20, 512, 64, 16, FP8),
        small(260, 512, 24, 16, BF16),
    ],
)
def test_a_gemm(tokens, k, n, second_n, dtype):
    x = randn(tokens, k, dtype=BF16 if dtype == FP8 else dtype)
    gemm, weight = backend.select_gemm(CUDA, INVARIANT), random_weight(n, k, dtype=dtype, device=CUDA)
    second = random_weight(second_n, k, dtype=x.dtype, device=CUDA)

    def run(rows):
        inputs = Activations(x[rows])
        both = gemm.linear_partials(inputs, [weight, second])
        return gemm.linear(inputs, weight), gemm.linear(inputs, second, torch.float32), *map(in_order, both)

    first, in_float32, *from_partials = assert_invariant(run, tokens)
    assert all(map(torch.equal, (first, in_float32), from_partials))
    assert_near(first, TorchGemm().linear(Activations(x), weight), 0.04 if dtype == FP8 else 0.004)
    assert_near(in_float32, TorchGemm().linear(Activations(x), second, torch.float32), 1e-4)


@pytest.mark.parametrize(
    ("tokens", "hidden", "width", "dtype"),
    [(MANY, 7168, 2304, FP8), (MANY, 4096, 256, FP8), (MANY, 576, 1536, BF16), small(20, 256, 128, FP8)],
)
def test_an_mlp(tokens, hidden, width, dtype):
    x, gemm = randn(tokens, hidden), backend.select_gemm(CUDA, INVARIANT)
    weights = [random_weight(*shape, dtype=dtype, device=CUDA) for shape in ((2 * width, hidden), (hidden, width))]
    (out,) = assert_invariant(lambda rows: [gemm.mlp(Activations(x[rows]), *weights, 10.0)], tokens)
    assert_near(out, TorchGemm().mlp(Activations(x), *weights, 10.0), 0.07 if dtype == FP8 else 0.01)


@pytest.mark.parametrize(
    ("tokens", "hidden", "width", "dtype"),
    [
        (MANY, 7168, 256, FP8),
        (MANY, 1024, 2048, FP8),
        (MANY, 1024, 256, BF16),
        (MANY, 4096, 256, "fp4"),
        small(4, 1024, 128, FP8),
    ],
)
def test_the_moe(tokens, hidden, width, dtype):
    x, router, count = randn(tokens, hidden), random_router("glm", hidden, BF16, CUDA), 4 if INTERPRETED else 12
    if dtype == "fp4":
        stacks = (random_mxfp4(count, *shape, device=CUDA) for shape in ((2 * width, hidden), (hidden, width)))
        experts = ExpertWeights(*stacks, first=0)
    else:
        experts = random_experts(count, hidden, width, dtype, first=12 - count, device=CUDA, shared=True)
    positions, ops = torch.zeros(tokens, dtype=torch.int32, device=CUDA), backend.select_moe(CUDA, INVARIANT)
    expected = TorchMoe(TorchGemm()).forward(Activations(x), router, experts, positions)
    packed = ExpertWeights(*ops.pack(MlpWeights(*experts[:2]), BF16), *experts[2:])
    (out,) = assert_invariant(lambda rows: [ops.forward(Activations(x[rows]), router, packed, positions[rows])], tokens)
    assert_near(out, expected, 0.07)


@pytest.mark.parametrize("dtype", [FP8, BF16])
def test_a_shared_expert_that_overlaps_the_routed_ones_in_small_steps(dtype):
    x, router = randn(MANY, 4096), random_router("glm", 4096, BF16, CUDA)
    experts, positions = random_experts(12, 4096, 256, dtype, device=CUDA), torch.zeros(MANY, device=CUDA).int()
    shared = MlpWeights(*(random_weight(*shape, dtype=dtype, device=CUDA) for shape in ((512, 4096), (4096, 256))))

    def run(ops, rows):
        return ops.forward(Activations(x[rows]), router, experts, positions[rows], shared=shared)

    ops = backend.select_moe(CUDA, INVARIANT, overlap_shared=True)
    (out,) = assert_invariant(lambda rows: [run(ops, rows)], MANY)
    assert_near(out, run(TorchMoe(TorchGemm()), slice(None)), 0.07)


@pytest.mark.parametrize(("tokens", "hidden"), [(MANY, 4096), (MANY, 5120), small(4, 160)])
def test_hyper_connections(tokens, hidden):
    ops, weights = backend.select_hyper_connections(CUDA, INVARIANT, 4, fp8=True), connection(hidden, 24, BF16)
    streams, y = randn(tokens, 4, hidden), randn(tokens, hidden)
    coefficients, read = (randn(tokens, *shape, dtype=torch.float32) for shape in ((5, 4), (4,)))

    def run(rows):
        before = ResidualStreams(streams[rows], coefficients[rows])
        after, x = ops.write_and_read(before, y[rows], weights)
        shifted, next_read, shifted_x = ops.write_and_read_shifted(before, y[rows], read[rows], weights)
        return *after, x.values, *shifted, next_read, shifted_x.values

    assert_invariant(run, tokens)


@pytest.mark.parametrize(("name", "tokens"), [("v32", 1200), ("glm", 1200), test_mla_gpu.small("glm", 3)])
def test_mla(name, tokens):
    model = test_mla_gpu.MODELS[name]
    spec = AttentionSpec(
        CUDA, model.layout, Limits(1, 1, 1, 1), model.heads, 1.0, model.nope + 64, model.v_dim, 2048, 0
    )
    ops = backend.select_mla(replace(spec, policy=INVARIANT), True, None, None, None)
    up = random_weight(model.heads, model.nope + model.v_dim, 512, dtype=BF16, device=CUDA).values
    q, attended = randn(tokens, model.heads, model.nope + 64), randn(tokens, model.heads, 512)
    index_q, weights = randn(tokens, model.index_heads, 128), randn(3, tokens, model.index_heads, dtype=torch.float32)
    batch, rope = test_mla_gpu.make_batch(tokens), test_mla_gpu.make_rope(True)

    def run(rows):
        index = IndexerInputs(index_q[rows], weights[:, rows], rope)
        absorbed, prepared = ops.absorb_queries(q[rows], up[:, : model.nope], rope, index, sub_batch(batch, rows))
        values = ops.project_values(attended[rows], up[:, model.nope :])
        return absorbed, *prepared, values.values, values.quantized.values

    assert_invariant(run, tokens)


@pytest.mark.parametrize(
    ("tokens", "heads", "kind", "top_k"),
    [
        (MANY, 16, "fp8", 2048),
        (MANY, 128, "fp8", 2048),
        (MANY, 9, "fp8", 0),
        (400, 16, "fp8-plain", 2048),
        small(4, 2, "fp8", 128),
    ],
)
def test_paged_attention(tokens, heads, kind, top_k):
    spec = attention_cases.make_spec("cuda", heads, kind, top_k)
    step = attention_cases.make_step(spec, [tokens + top_k // 2 + 200], [tokens])
    attend = attention_cases.build(backend.select_decode, replace(spec, policy=INVARIANT))

    def run(rows):
        slots = None if step.slots is None else step.slots[rows]
        return [attend(step.q[rows], step.cache, sub_batch(step.batch, rows), slots)]

    (out,) = assert_invariant(run, tokens)
    attention_cases.assert_agrees(out, attention_cases.expected(spec, step))


@pytest.mark.parametrize(("tokens", "ratio"), [(MANY, 0), (MANY, 128), small(4, 128)])
def test_compressed_attention(tokens, ratio):
    cases, context = test_compressed_gpu, test_compressed_gpu.CONTEXT
    layout = CacheLayout("fp8", BF16, cases.DIM - cases.ROPE, cases.ROPE, cases.INDEX_DIM)
    spec = AttentionSpec(CUDA, layout, Limits(1, 1, 1, 1), 8, 1.0, cases.DIM, cases.DIM, cases.TOP_K, 64, INVARIANT)
    ops, row_format = backend.select_compressed(spec, True, None, None), cases.row_format("fp8")
    window, entries = cases.window_of(cases.write_random_rows(cases.pool(row_format, 64, context), [context])), None
    if ratio:
        pool = cases.pool(row_format, 256 // ratio, context // ratio)
        entries = CompressedKV(cases.write_random_rows(pool, [context // ratio]), ratio, None)
    q, sinks = randn(tokens, 2 if INTERPRETED else 8, cases.DIM), randn(8, dtype=torch.float32)
    batch = Batch(cases.ints(torch.randint(context, (tokens,))), cases.ints([0] * tokens), context)
    assert_invariant(
        lambda rows: [ops.attend(q[rows], sinks, window, entries, 1, sub_batch(batch, rows))[0].values], tokens
    )


@pytest.mark.parametrize("heads", [32, 64])
def test_the_indexer(heads):
    """Many keys have equal scores but for the order of their sums over heads, so rounding decides the top-k."""
    shape, context = test_indexer.Shape("cuda", heads, 128, 2048), 9000
    keys = test_indexer.PagedKeys(shape, [context])
    order = torch.rand(context, 128, device=CUDA).argsort(1)
    keys.store(0, torch.eye(128, device=CUDA)[:heads].sum(0)[order], torch.ones(context, 1, device=CUDA))
    q = torch.eye(128, device=CUDA)[:heads].expand(MANY, -1, -1).to(FP8)
    weights = torch.tensor([0.1, 0.7], device=CUDA)[torch.randint(2, (MANY, heads), device=CUDA)]
    workspace, batch = Workspace(CUDA), keys.prefill(Span(0, MANY, context))
    indexer = backend.select_indexer(replace(shape.spec(), policy=INVARIANT), workspace)
    workspace.lock()
    (decoded,) = assert_invariant(
        lambda rows: [indexer.select(q[rows], weights[rows], keys.cache, sub_batch(batch, rows))], MANY
    )
    assert torch.equal(indexer.select(q, weights, keys.cache, batch), decoded)


@interpreted
@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_the_ordered_sum_equals_its_reference(dtype):
    terms = randn(3, 5, 413, dtype=dtype)
    assert torch.equal(backend.select_ordered_sum(CUDA)(terms), ordered_sum(terms))
