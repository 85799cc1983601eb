"""Which sampler a device gets."""

import torch

from baton_kernels.sampling.interface import Sampler
from baton_kernels.sampling.reference import TorchSampler


def choose_sampler(device: torch.device) -> Sampler:
    if device.type != "cuda":
        return TorchSampler()
    from baton_kernels.sampling.gpu import TritonSampler

    return TritonSampler()
