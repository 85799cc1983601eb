"""The cache operations that a device gets."""

import torch

from baton_kernels.cache.interface import CacheOps
from baton_kernels.cache.reference import TorchCacheOps


def choose_cache_ops(device: torch.device) -> CacheOps:
    if device.type != "cuda":
        return TorchCacheOps()
    from baton_kernels.cache.triton_ops import TritonCacheOps

    return TritonCacheOps()
