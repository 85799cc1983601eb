"""Which sliding block tables a device gets."""

import torch

from baton_kernels.tables.interface import SlidingTables
from baton_kernels.tables.reference import TorchSlidingTables


def choose_sliding_tables(device: torch.device) -> SlidingTables:
    if device.type == "cpu":
        return TorchSlidingTables()
    from baton_kernels.tables.gpu import TritonSlidingTables

    return TritonSlidingTables()
