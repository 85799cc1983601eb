import pytest
import torch

from baton_kernels.backend import select_hyper_connections
from baton_kernels.hyper_connections.interface import HyperConnectionWeights, ResidualStreams
from baton_kernels.hyper_connections.reference import TorchHyperConnections
from baton_kernels.norm.interface import NormWeights
from baton_kernels.spec import BackendPolicy
from tests.kernels.gemm_cases import assert_near, dequantized_rows
from tests.kernels.interpreter import interpreted, small

pytestmark = pytest.mark.gpu

CUDA = torch.device("cuda")


def connection(hidden, logits, dtype):
    def randn(*shape):
        return torch.randn(shape, device=CUDA)

    matrix, norm = randn(logits, 4 * hidden) / hidden**0.5, NormWeights(randn(hidden).to(dtype), 1e-6)
    return HyperConnectionWeights(matrix, randn(3 if logits > 4 else 1), randn(logits), norm, 1e-6, 20)


WIDTHS = [(4096, torch.bfloat16, 0.006), (160, torch.float32, 1e-5)]


@pytest.mark.parametrize(
    ("tokens", "hidden", "dtype", "error"),
    [*((tokens, *width) for width in WIDTHS for tokens in (1, 33, 700, 8200)), small(3, *WIDTHS[1])],
)
def test_the_first_sublayer_a_later_one_and_the_head_read_what_the_reference_does(tokens, hidden, dtype, error):
    torch.manual_seed(0)
    ops = select_hyper_connections(CUDA, BackendPolicy(), 4, fp8=True)
    embedded = torch.randn(tokens, 1, hidden, device=CUDA, dtype=dtype).expand(-1, 4, -1)
    residual, y = ResidualStreams(embedded), None
    for logits in 24, 24, 4:
        weights = connection(hidden, logits, dtype)
        wanted, wanted_x = TorchHyperConnections().write_and_read(residual, y, weights)
        residual, x = ops.write_and_read(residual, y, weights)
        for ours, expected in zip((*residual, x.values), (*wanted, wanted_x.values), strict=True):
            if expected is not None:  # the LM head's connection has no coefficients
                assert_near(ours, expected, error)
        assert_near(dequantized_rows(x.quantized), x.values, 0.04)
        y = torch.randn_like(x.values)


@interpreted
def test_the_kernels_of_a_large_step_take_a_small_one_too(monkeypatch):
    monkeypatch.setattr("baton_kernels.hyper_connections.gpu.TritonHyperConnections.max_small_batch", 0)
    test_the_first_sublayer_a_later_one_and_the_head_read_what_the_reference_does(3, *WIDTHS[1])


@pytest.mark.parametrize(
    ("tokens", "hidden", "dtype", "error"),
    [(1, 5120, torch.bfloat16, 0.006), (700, 5120, torch.bfloat16, 0.006), small(3, *WIDTHS[1])],
)
def test_shifted_connections_read_what_the_reference_does(tokens, hidden, dtype, error):
    torch.manual_seed(0)
    ops, reference = select_hyper_connections(CUDA, BackendPolicy(), 4, fp8=False), TorchHyperConnections()
    residual, y = ResidualStreams(torch.randn(tokens, 1, hidden, device=CUDA, dtype=dtype).expand(-1, 4, -1)), None
    read = torch.rand(tokens, 4, device=CUDA)
    for _ in range(2):
        weights = connection(hidden, 24, dtype)
        wanted, wanted_read, wanted_x = reference.write_and_read_shifted(residual, y, read, weights)
        residual, read, x = ops.write_and_read_shifted(residual, y, read, weights)
        for ours, expected in zip((*residual, read, x.values), (*wanted, wanted_read, wanted_x.values), strict=True):
            assert_near(ours, expected, error)
        y = torch.randn_like(x.values)
    streams = ops.write(residual, y)
    assert_near(streams, reference.write(residual, y), error)
    assert_near(ops.read(streams, read, weights.norm).values, reference.read(streams, read, weights.norm).values, error)
