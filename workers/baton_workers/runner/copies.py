"""Small copies between host and device that never make the host wait for a running step."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from baton_kernels.arithmetic import round_up

ALIGNMENT = 16  # Triton compiles a kernel again for a pointer that is less aligned


def upload(device: torch.device, *arrays: NDArray[Any]) -> list[torch.Tensor]:
    """The one-dimensional arrays on the device, by a single copy."""
    tensors = [torch.from_numpy(array) for array in arrays]
    if device.type == "cpu":
        return tensors
    *starts, size = itertools.accumulate((round_up(array.nbytes, ALIGNMENT) for array in arrays), initial=0)
    staged = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    for start, array in zip(starts, arrays, strict=True):
        staged.numpy()[start : start + array.nbytes] = array.view(np.uint8)
    packed = staged.to(device, non_blocking=True)
    return [packed[start : start + t.nbytes].view(t.dtype) for start, t in zip(starts, tensors, strict=True)]


def download(device: torch.device, tensors: list[torch.Tensor]) -> Callable[[], list[Any]]:
    """Start copying, and return a function that waits for the device to get this far and gives the values."""
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    done = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def values() -> list[Any]:
        if done:
            done.synchronize()
        return [copy.tolist() for copy in copies]

    return values
