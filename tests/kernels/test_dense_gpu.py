import pytest
import torch
import torch.nn.functional as F

from baton_kernels.dense.choose import choose_dense
from baton_kernels.dense.interface import WEIGHT_BLOCK, Experts, Weight
from baton_kernels.dense.reference import TorchDense
from baton_kernels.layout import FP8_MAX
from tests.kernels.dense_cases import ROUTINGS, random_choices, random_experts, random_weight, worst_row_error

pytestmark = pytest.mark.gpu
DEVICE = "cuda"
FP8, BF16 = torch.float8_e4m3fn, torch.bfloat16
# Two fp8 products in a row: a last-bit difference in the first moves some values to the next fp8 step.
MLP_TOLERANCE = {FP8: 0.05, BF16: 0.015, torch.float32: 1e-5}


class QuantizingTwin(TorchDense):
    """Rounds activations to fp8 as the GPU does, which leaves only the order of sums to differ."""

    def linear(self, x, weight, dtype=None):
        if weight.scales is None:
            return super().linear(x, weight, dtype)
        groups = F.pad(x.float(), (0, -x.shape[1] % WEIGHT_BLOCK)).unflatten(1, (-1, WEIGHT_BLOCK))
        scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-20) * (1 / FP8_MAX)
        rounded = (groups * (1 / scales)).to(FP8).float() * scales
        return super().linear(rounded.flatten(1)[:, : x.shape[1]], weight, dtype or x.dtype)


twin = QuantizingTwin()


@pytest.fixture
def ops():
    torch.manual_seed(0)
    return choose_dense(torch.device(DEVICE))


def activations(rows, width, dtype=BF16):
    """Strided rows, whose size changes from group to group."""
    sizes = torch.rand(rows, width // WEIGHT_BLOCK + 2, device=DEVICE).repeat_interleave(WEIGHT_BLOCK, 1) + 0.1
    return (torch.randn_like(sizes) * sizes).to(dtype)[:, :width]


@pytest.mark.parametrize(
    ("rows", "width", "depth"),
    [(1, 2112, 7168), (32, 576, 1536), (70, 1024, 2048), (3, 200, 300), (2200, 2112, 1536), (129, 24576, 128)],
)
@pytest.mark.parametrize("dtype", [FP8, BF16])
def test_linear_matches_the_twin_and_repeats_itself(ops, rows, width, depth, dtype):
    x, weight = activations(rows, depth), ops.pack(random_weight(width, depth, dtype=dtype, device=DEVICE))
    out = ops.linear(x, weight)
    assert worst_row_error(out, twin.linear(x, weight)) < 0.006
    assert torch.equal(ops.linear(x, weight), out)


def test_logits_keep_float32_precision(ops):
    x, weight = activations(5, 512), random_weight(1000, 512, dtype=BF16, device=DEVICE)
    assert worst_row_error(ops.linear(x, weight, torch.float32), x.double() @ weight.values.double().T) < 1e-5


@pytest.mark.parametrize(("rows", "dtype"), [(9, FP8), (1100, FP8), (9, BF16)])
def test_mlp_matches_the_twin_and_a_zero_row_stays_zero(ops, rows, dtype):
    x = activations(rows, 2048)
    x[0] = 0
    weights = [random_weight(*shape, dtype=dtype, device=DEVICE) for shape in [(2304, 2048), (2048, 1152)]]
    assert worst_row_error(ops.mlp(x, *weights), twin.mlp(x, *weights)) < MLP_TOLERANCE[dtype]


@pytest.mark.parametrize("width", [7168, 40])
def test_rms_norm_matches_the_twin(ops, width):
    x, residual, gain = activations(7, width), activations(7, width), activations(1, width)[0]
    expected_residual = residual.clone()
    assert worst_row_error(ops.rms_norm(x, gain, 1e-3), twin.rms_norm(x, gain, 1e-3)) < 0.002
    expected = twin.rms_norm(x, gain, 1e-3, expected_residual)
    assert worst_row_error(ops.rms_norm(x, gain, 1e-3, residual), expected) < 0.002
    assert torch.equal(residual, expected_residual)


@pytest.mark.parametrize("model", ROUTINGS)
def test_routing_matches_the_twin_and_survives_ties_and_nan(ops, model):
    count, routing = ROUTINGS[model]
    x, gate = activations(50, 256), random_weight(count, 256, dtype=BF16, device=DEVICE).values
    bias = torch.randn(count, device=DEVICE) / 10 if routing.sigmoid else None
    x[0], x[1] = torch.nan, 0
    ids, weights = ops.route(x, gate, bias, routing)
    expected_ids, expected_weights = twin.route(x[1:], gate, bias, routing)
    assert torch.equal(ids[1:], expected_ids)
    torch.testing.assert_close(weights[1:], expected_weights, rtol=1e-4, atol=0)
    assert len(set(ids[0].tolist()) & set(range(count))) == routing.top_k


@pytest.mark.parametrize(
    ("tokens", "hidden", "width", "dtype"),
    [(1, 512, 256, FP8), (40, 512, 256, FP8), (1500, 1152, 384, FP8), (300, 48, 24, BF16), (5, 48, 24, torch.float32)],
)
@pytest.mark.parametrize(("first", "count"), [(0, 16), (6, 7)])
def test_experts_match_the_twin_whole_or_as_a_share(ops, tokens, hidden, width, dtype, first, count):
    x = activations(tokens, hidden, BF16 if dtype == FP8 else dtype)
    arguments = x, *random_choices(tokens, 16, 4, DEVICE), random_experts(count, hidden, width, dtype, first, DEVICE)
    assert worst_row_error(ops.experts(*arguments), twin.experts(*arguments)) < MLP_TOLERANCE[dtype]


@pytest.mark.parametrize("tokens", [4, 5000])
def test_experts_are_read_past_two_gigabytes(ops, tokens):
    last, count = random_experts(4, 4096, 2048, FP8, first=128, device=DEVICE), 132
    stacks = [Weight(*(part.new_empty(count, *part.shape[1:]) for part in weight[:2])) for weight in last[:2]]
    for stack, weight in zip(stacks, last[:2], strict=True):
        stack.values[-4:], stack.scales[-4:] = weight[:2]
    x, (ids, weights) = activations(tokens, 4096), random_choices(tokens, 4, 4, DEVICE)
    out = ops.experts(x, ids + last.first, weights, Experts(*stacks, 0))
    assert worst_row_error(out[-8:], twin.experts(x[-8:], ids[-8:] + last.first, weights[-8:], last)) < 0.05


def test_a_captured_moe_follows_new_tokens_and_an_empty_batch_is_empty(ops):
    count, routing = ROUTINGS["glm"]
    experts, gate = random_experts(count, 512, 256, FP8, device=DEVICE), activations(count, 512)

    def moe(x):
        return ops.experts(x, *ops.route(x, gate, None, routing), experts)

    x, graph = activations(8, 512), torch.cuda.CUDAGraph()
    assert moe(x[:0]).shape == (0, 512)
    moe(x)
    with torch.cuda.graph(graph):
        out = moe(x)
    x.copy_(activations(8, 512))
    graph.replay()
    assert torch.equal(out, moe(x))
