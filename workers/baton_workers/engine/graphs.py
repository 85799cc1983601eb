"""CUDA graphs of the decode step, one for each of a ladder of batch sizes."""

import bisect
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from baton_workers.runner.copies import upload


class DecodeGraphs:
    """`forward` takes int32 tensors with a value for each token, and `padding` has each one's value for no token."""

    def __init__(
        self, forward: Callable[..., torch.Tensor], padding: Sequence[int], largest: int, device: torch.device
    ) -> None:
        self.sizes = [size for size in (1, 2, 4, *range(8, 64, 8), *range(64, largest, 32)) if size < largest]
        self.sizes.append(largest)
        self._padding = np.repeat(np.array(padding, np.int32)[:, None], -(-largest // 4) * 4, axis=1)
        self._inputs = torch.tensor(self._padding, device=device)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, torch.Tensor]] = {}
        pool = torch.cuda.graph_pool_handle()
        for size in reversed(self.sizes):  # the smaller ones then fit the memory that the largest took
            forward(*self._inputs[:, :size])  # compiling cannot be captured
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                self._graphs[size] = graph, forward(*self._inputs[:, :size])

    def __call__(self, *inputs: NDArray[np.int32]) -> torch.Tensor:
        """The result is overwritten by the next call."""
        count, padded = len(inputs[0]), self._padding.copy()
        padded[:, :count] = inputs
        self._inputs.view(-1).copy_(upload(self._inputs.device, padded.ravel())[0])
        graph, result = self._graphs[self.sizes[bisect.bisect_left(self.sizes, count)]]
        graph.replay()
        return result[:count]
