import pytest
import torch
import torch.nn.functional as F
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE

from baton_kernels.dense.interface import Experts, Weight
from baton_kernels.dense.reference import TorchDense
from tests.kernels.dense_cases import ROUTINGS, random_choices, random_experts, random_weight, worst_row_error

ops = TorchDense()
FP8 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [1e-7, 1.0, 1e7])
def test_packing_keeps_float32_accuracy_even_outside_the_range_of_float16(dtype, size):
    values, x = (torch.randn(200, 300) * size).to(dtype), torch.randn(5, 600)[:, :300]
    assert worst_row_error(ops.linear(x, ops.pack(Weight(values))), x.double() @ values.double().T) < 1e-6


def test_each_block_of_an_fp8_weight_has_its_own_scale_and_the_last_may_be_partial():
    weight, x = random_weight(200, 300, dtype=FP8), torch.randn(5, 300)
    exact = weight.values.double() * weight.scales[torch.arange(200)[:, None] // 128, torch.arange(300) // 128]
    assert worst_row_error(ops.linear(x, ops.pack(weight)), x.double() @ exact.T) < 1e-6


def test_linear_takes_no_rows_and_can_widen_its_result():
    weight = ops.pack(random_weight(8, 16, dtype=torch.bfloat16))
    for rows in (0, 2):
        out = ops.linear(torch.randn(rows, 16).bfloat16(), weight, torch.float32)
        assert (out.shape, out.dtype) == ((rows, 8), torch.float32)


def test_the_norm_adds_to_the_residual_in_place():
    x, residual, gain = torch.randn(3, 50), torch.randn(3, 50), torch.randn(50)
    total = x + residual
    torch.testing.assert_close(ops.rms_norm(x, gain, 1e-3, residual), F.rms_norm(total, (50,), gain, 1e-3))
    assert torch.equal(residual, total)


def test_routing_and_experts_match_transformers():
    count, routing = ROUTINGS["v3"]
    block = DeepseekV3MoE(DeepseekV3Config(hidden_size=32, moe_intermediate_size=16)).requires_grad_(False)
    for tensor in (*block.parameters(), block.gate.e_score_correction_bias):
        tensor.normal_(std=0.2)
    x = torch.randn(40, 32)
    ids, weights = ops.route(x, block.gate.weight, block.gate.e_score_correction_bias, routing)
    gate_up, down, shared = block.experts.gate_up_proj, block.experts.down_proj, block.shared_experts
    out = ops.mlp(
        x, Weight(torch.cat([shared.gate_proj.weight, shared.up_proj.weight])), Weight(shared.down_proj.weight)
    )
    for first in range(0, count, 64):
        share = Experts(Weight(gate_up[first : first + 64]), Weight(down[first : first + 64]), first)
        out += ops.experts(x, ids, weights, share)
    assert worst_row_error(out, block(x[None])[0]) < 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, FP8])
def test_a_row_gives_the_same_bits_in_any_batch(dtype):
    hidden, width = 579, 131  # no vector width divides them, and fbgemm cuts the depth
    gate_up, down = (ops.pack(random_weight(*shape, dtype=dtype)) for shape in [(2 * width, hidden), (hidden, width)])
    experts, gain, gate = random_experts(4, hidden, 21, dtype), torch.randn(hidden), torch.randn(60, hidden) / 20
    x, (ids, weights) = torch.randn(500, hidden), random_choices(500, 4, 3)

    def results(rows):
        return [
            ops.mlp(x[rows], gate_up, down),
            ops.rms_norm(x[rows], gain, 1e-6),
            ops.experts(x[rows], ids[rows], weights[rows], experts),
            *ops.route(x[rows], gate, None, ROUTINGS["v2"][1]),
            *ops.route(x[rows], gate[:12], gain[:12], ROUTINGS["glm"][1]),
        ]

    whole = results(slice(None))
    for count in [*range(1, 19), 31, 32, 121, 122, 254]:
        rows = slice(count, 2 * count)
        assert [torch.equal(a, b[rows]) for a, b in zip(results(rows), whole, strict=True)] == [True] * 7, count
