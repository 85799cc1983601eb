"""A function as CUDA graphs, one for each of a ladder of sizes."""

import bisect
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from baton_kernels.arithmetic import round_up
from baton_workers.runner.copies import ALIGNMENT

# Each is at most half as large again as the one before, once that is more than a few rows.
SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048)

T = TypeVar("T")


def ladder(largest: int) -> list[int]:
    beyond = range(SIZES[-1] + 512, largest, 512)
    return [*(size for size in SIZES if size < largest), *beyond, largest]


class _Graph(NamedTuple, Generic[T]):
    graph: torch.cuda.CUDAGraph
    inputs: torch.Tensor
    uploaded: NDArray[np.int32]  # what `inputs` holds
    result: T


class Graphs(Generic[T]):
    """`function` takes int32 vectors of one length, and `padding` has each one's value for an unused place."""

    def __init__(self, function: Callable[..., T], padding: Sequence[int], largest: int, device: torch.device) -> None:
        self.sizes = ladder(largest)
        self._padding = np.array(padding, np.int32)[:, None]
        self._graphs: dict[int, _Graph[T]] = {}
        pool = torch.cuda.graph_pool_handle()
        for size in reversed(self.sizes):  # the smaller ones then fit the memory that the largest took
            blank = self._padding.repeat(round_up(size, ALIGNMENT // self._padding.itemsize), axis=1)
            inputs = torch.tensor(blank, device=device)
            function(*inputs[:, :size])  # compiling cannot be captured
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                self._graphs[size] = _Graph(graph, inputs, blank, function(*inputs[:, :size]))

    def __call__(self, inputs: NDArray[np.int32]) -> T:
        """`inputs` is [vectors, length]. The result has the padding's places too, and lasts until the next call."""
        length = inputs.shape[1]
        chosen = self._graphs[self.sizes[bisect.bisect_left(self.sizes, length)]]
        padded = self._padding.repeat(chosen.uploaded.shape[1], axis=1)
        padded[:, :length] = inputs
        if not np.array_equal(padded, chosen.uploaded):  # the same rows decoding again need nothing from the host
            chosen.inputs.copy_(torch.from_numpy(padded).pin_memory(), non_blocking=True)
            chosen.uploaded[:] = padded
        chosen.graph.replay()
        return chosen.result
