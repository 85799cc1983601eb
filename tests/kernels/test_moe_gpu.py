import pytest
import torch

from baton_kernels.backend import select_moe
from baton_kernels.gemm.interface import Activations, Weight
from baton_kernels.gemm.reference import TorchGemm, dequantize_weight
from baton_kernels.moe.interface import ExpertWeights, MlpWeights, RouterWeights, RoutingConfig
from baton_kernels.moe.reference import TorchMoe
from baton_kernels.spec import BackendPolicy, UnsupportedError
from baton_workers.models.moe import stack_experts
from tests.kernels.gemm_cases import assert_near, random_mxfp4, random_router
from tests.kernels.interpreter import INTERPRETED, interpreted

pytestmark = pytest.mark.gpu

CUDA = torch.device("cuda")
HIDDEN, EXPERTS, TOP_K, VOCABULARY, LIMIT = 256 if INTERPRETED else 1024, 16, 6, 50, 1.0


def fp4(rows, columns, **options):
    return random_mxfp4(rows, columns, device=CUDA, **options)


def fp8(rows, columns):
    values = torch.randn(rows, columns, device=CUDA).mul_(32).to(torch.float8_e4m3fn)
    return Weight(values, (torch.rand(rows // 128, columns // 128, device=CUDA) + 0.5) / 32 / columns**0.5)


def mlp(make_weight, width):
    return MlpWeights(make_weight(2 * width, HIDDEN), make_weight(HIDDEN, width))


def sqrt_softplus_router(hashed):
    gate = (torch.randn(EXPERTS, HIDDEN, device=CUDA) * 3 / HIDDEN**0.5).bfloat16()
    table = torch.randint(EXPERTS, (VOCABULARY, TOP_K), device=CUDA, dtype=torch.int32)  # most rows repeat an expert
    bias = torch.randn(EXPERTS, device=CUDA) / 4
    routing = RoutingConfig(TOP_K, "sqrt_softplus", renormalize=True, scale=1.5)
    return RouterWeights(gate, None if hashed else bias, routing, table if hashed else None)


@pytest.mark.parametrize(
    ("tokens", "hashed"), [(1, False), (19, True), (19, False), (35, False), (300, True), (700, False)]
)
@pytest.mark.parametrize(("make_weight", "width", "error"), [(fp4, 256, 0.006), (fp4, 384, 0.006), (fp8, 256, 0.07)])
def test_a_ranks_experts_give_the_reference_sum(tokens, hashed, make_weight, width, error):
    check_experts(tokens, hashed, make_weight, width, error)


@interpreted
@pytest.mark.parametrize("hashed", [False, True])
def test_narrow_fp8_experts_give_the_reference_sum(hashed):
    check_experts(4, hashed, fp8, width=128, error=0.07)


def check_experts(tokens, hashed, make_weight, width, error):
    torch.manual_seed(0)
    ops, reference = select_moe(CUDA, BackendPolicy(), overlap_shared=True), TorchMoe(TorchGemm())
    local, shared = [mlp(make_weight, width) for _ in range(EXPERTS - 5)], mlp(fp8, width)
    packed = ExpertWeights(
        *ops.pack(MlpWeights(*stack_experts(local, len(local))), torch.bfloat16), first=3, swiglu_limit=LIMIT
    )
    plain = ExpertWeights(*stack_experts(local, len(local)), first=3, swiglu_limit=LIMIT)
    x = Activations(torch.randn(tokens, HIDDEN, device=CUDA, dtype=torch.bfloat16))
    ids = torch.randint(VOCABULARY, (tokens,), device=CUDA, dtype=torch.int32)
    positions = torch.where(torch.arange(tokens, device=CUDA) % 7 == 3, -1, 5).int()
    router = sqrt_softplus_router(hashed)
    assert_near(
        ops.forward(x, router, packed, positions, ids, None),
        reference.forward(x, router, plain, positions, ids, None),
        error,
    )
    assert_near(
        ops.forward(x, router, packed, positions, ids, shared),
        reference.forward(x, router, plain, positions, ids, shared),
        0.07,
    )


@pytest.mark.parametrize("tokens", [3, 300])
def test_fp4_experts_take_sigmoid_routing_and_need_no_clamp(tokens):
    torch.manual_seed(0)
    ops, local = select_moe(CUDA, BackendPolicy()), [mlp(fp4, 256) for _ in range(12)]
    packed = ExpertWeights(*ops.pack(MlpWeights(*stack_experts(local, 12)), torch.bfloat16), first=0)
    x = Activations(torch.randn(tokens, HIDDEN, device=CUDA, dtype=torch.bfloat16))
    router, positions = random_router("glm", HIDDEN, torch.bfloat16, CUDA), torch.arange(tokens, device=CUDA).int()
    expected = TorchMoe(TorchGemm()).forward(x, router, ExpertWeights(*stack_experts(local, 12), first=0), positions)
    assert_near(ops.forward(x, router, packed, positions), expected, 0.006)


@pytest.mark.parametrize("count", [8, 16, 64, 256])
def test_every_fp4_number_is_read_exactly_at_small_scales_and_large(count):
    torch.manual_seed(0)
    ops, weight = select_moe(CUDA, BackendPolicy(), overlap_shared=True), fp4(256, 256, exponents=(80, 150))
    experts = ExpertWeights(*ops.pack(MlpWeights(*stack_experts([(weight, weight)], 1)), torch.bfloat16), first=0)
    rows, zeros = torch.eye(256, device=CUDA, dtype=torch.bfloat16), torch.zeros(count, device=CUDA, dtype=torch.int32)
    one_expert = RouterWeights(
        rows[:1], None, RoutingConfig(1, "sqrt_softplus", renormalize=True, scale=1), zeros[:1, None]
    )
    lists = ops.route(Activations(rows[:count]), one_expert, experts, zeros, zeros).dispatch
    columns = [ops._mxfp4_gemm(chunk, experts.down, lists, gated=False) for chunk in rows.split(count)]
    assert torch.equal(torch.cat(columns).float().T, dequantize_weight(weight))


@pytest.mark.parametrize(("width", "dtype"), [(96, torch.bfloat16), (128, torch.float32)])
def test_fp4_experts_that_the_kernel_cannot_read_are_refused(width, dtype):
    with pytest.raises(UnsupportedError, match="fp4"):
        select_moe(CUDA, BackendPolicy(), overlap_shared=True).pack(
            MlpWeights(*stack_experts([mlp(fp4, width)], 1)), dtype
        )
