"""The rows' operations that a device gets."""

import torch

from baton_kernels.rows.interface import RowOps
from baton_kernels.rows.reference import TorchRowOps


def choose_row_ops(device: torch.device) -> RowOps:
    if device.type != "cuda":
        return TorchRowOps()
    from baton_kernels.rows.gpu import TritonRowOps

    return TritonRowOps()
