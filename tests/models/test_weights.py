"""Weight formats, and weights that workers share by name."""

import pytest
import torch

from baton_kernels.gemm.interface import Weight
from baton_kernels.gemm.reference import dequantize_weight
from baton_workers.models.loading.shared_weights import SharedWeights
from baton_workers.models.quant.block_fp8 import BLOCK_FP8, RequantizedFp8
from tests.models.checks import refusal
from tests.models.harness import InMemoryWeightStore


def test_shared_weights_are_found_by_name_in_any_order():
    store, weights = InMemoryWeightStore(), {"a": Weight(torch.ones(3)), "b": Weight(torch.arange(4), torch.rand(2))}
    loader = SharedWeights(store, 4096)
    loader.get(list(weights), weights.values)
    loader.publish()

    mapper = SharedWeights(store, 4096)
    b, a = (mapper.get([name], pytest.fail)[0] for name in "ba")
    assert torch.equal(a.values, weights["a"].values) and a.scales is None
    assert torch.equal(b.values, weights["b"].values) and torch.equal(b.scales, weights["b"].scales)
    assert "shared weights have no c" in refusal(mapper.get, ["c"], pytest.fail)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize(("weight_format", "block"), [(RequantizedFp8(32), 32), (BLOCK_FP8, 128)])
def test_a_shard_that_cuts_through_fp8_blocks_is_dequantized_with_their_scales(weight_format, block, dim):
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(200, 300, generator=generator).to(torch.float8_e4m3fn)
    scales = torch.rand(weight_format.stored(values.shape)[1].shape, generator=generator)
    whole = values.float() * torch.kron(scales, torch.ones(block, block))[:200, :300]
    shard = weight_format.dequantize(values.narrow(dim, 100, 70), scales, dim, torch.arange(100, 170))
    assert torch.equal(shard, whole.narrow(dim, 100, 70))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("exponent_range", [1, 4, 30])
def test_requantizing_small_blocks_changes_only_values_that_are_tiny_within_their_new_block(exponent_range, device):
    """The shard ends inside a new block in both dimensions. Its first block is all zeros."""
    generator = torch.Generator().manual_seed(0)
    values = (torch.randn(288, 400, generator=generator) * 150).clamp(-448, 448)
    values[:128, :128] = 0
    values = values.to(torch.float8_e4m3fn)
    scales = 2.0 ** -torch.randint(exponent_range, (9, 13), generator=generator)
    exact = values.float() * torch.kron(scales, torch.ones(32, 32))[:, :400]

    stored = values.to(device), scales.to(torch.float8_e8m0fnu).to(device)
    weight = RequantizedFp8(32).read(lambda *_: stored[0], lambda *_: stored[1], torch.bfloat16)
    assert weight.values.dtype == torch.float8_e4m3fn and weight.values.is_contiguous() and (weight.scales > 0).all()
    error = (dequantize_weight(weight).cpu() - exact).abs()
    block_max = torch.max_pool2d(exact.abs()[None], 128, ceil_mode=True)[0]
    largest = torch.kron(block_max, torch.ones(128, 128))[:288, :400]
    assert (error <= largest * 2**-17).all()
    assert not error[exact.abs() >= largest * 2**-13].any()
