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
    if device.type == "cpu":
        return [torch.tensor(array) for array in arrays]
    *starts, size = itertools.accumulate((round_up(array.nbytes, ALIGNMENT) for array in arrays), initial=0)
    staged = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    for start, array in zip(starts, arrays, strict=True):
        staged.numpy()[start : start + array.nbytes] = array.view(np.uint8)
    packed = staged.to(device, non_blocking=True)
    return [
        packed[start : start + array.nbytes].view(getattr(torch, array.dtype.name))
        for start, array in zip(starts, arrays, strict=True)
    ]


def download(tensor: torch.Tensor) -> torch.Tensor:
    """Start copying to the host. The copy may be read once a later `mark` has been waited for."""
    return tensor.to("cpu", non_blocking=True)


def mark(device: torch.device) -> Callable[[], None]:
    """A function that waits for all the work that the device has been given so far."""
    if device.type == "cpu":
        return lambda: None
    return torch.cuda.current_stream(device).record_event().synchronize
