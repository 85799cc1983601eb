"""Capturing a function as CUDA graphs for a range of batch sizes, and replaying the smallest graph that fits."""

import bisect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from baton_kernels.arithmetic import round_up
from baton_workers.runner.copies import ALIGNMENT, upload

# From 16 on, each size is at most 1.5 times the one before, which bounds the work wasted on padding.
CAPTURE_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048)

UNKNOWN = np.iinfo(np.int32).min  # no input has this value

T = TypeVar("T")
Exclusive = Callable[[], AbstractContextManager[None]]  # keeps other workers off the GPUs while start-up work runs


def capture_sizes(max_batch_size: int) -> list[int]:
    larger = range(CAPTURE_SIZES[-1] + 1024, max_batch_size, 1024)
    return [*(size for size in CAPTURE_SIZES if size < max_batch_size), *larger, max_batch_size]


class _CapturedGraph(NamedTuple, Generic[T]):
    pieces: list[torch.cuda.CUDAGraph]  # only a piecewise graph has more than one
    device_vectors: torch.Tensor
    host_vectors: NDArray[np.int32]  # the current contents of `device_vectors`
    output: T


class CudaGraphRunner(Generic[T]):
    """Runs `function(*vectors, *tensors)`, either by replaying a CUDA graph or eagerly.

    `vectors` is an int32 host array [vectors, batch size], and `tensors` are on the device with the batch as their
    first dimension. A replay pads each vector with its value in `padding`. The tensors' padding is arbitrary.
    A `patch` is an int32 device tensor [r, c] that overwrites `vectors[-r:, :c]`, for inputs that only the GPU knows.
    """

    def __init__(self, function: Callable[..., T], padding: Sequence[int], device: torch.device) -> None:
        self._function, self._device = function, device
        self._padding = np.array(padding, np.int32)[:, None]
        self._graphs: dict[int, _CapturedGraph[T]] = {}
        self._static_inputs: list[torch.Tensor] = []
        self.batch_sizes: list[int] = []

    def capture(self, max_batch_size: int, *examples: torch.Tensor, exclusive: Exclusive, above: int = 0) -> T:
        """Capture the batch sizes greater than `above`, and return an example of the function's output.

        `examples` give the tensors' dtypes and trailing dimensions.
        """
        self.batch_sizes = [size for size in capture_sizes(max_batch_size) if size > above]
        self._static_inputs = [example.new_zeros((max_batch_size, *example.shape[1:])) for example in examples]
        inputs = {}
        for size in reversed(self.batch_sizes):  # largest first, so that the others reuse its memory
            host_vectors = self._padding.repeat(round_up(size, ALIGNMENT // self._padding.itemsize), axis=1)
            device_vectors = torch.tensor(host_vectors, device=self._device)
            arguments = [*device_vectors[:, :size], *(tensor[:size] for tensor in self._static_inputs)]
            inputs[size] = device_vectors, host_vectors, arguments
            with exclusive():  # An eager run compiles the kernels, which a capture cannot do. A capture runs nothing.
                self._function(*arguments)
        pool = torch.cuda.graph_pool_handle()  # The first capture frees the eager runs' memory for this pool.
        for size, (device_vectors, host_vectors, arguments) in inputs.items():
            pieces, output = self._capture(arguments, pool)
            self._graphs[size] = _CapturedGraph(pieces, device_vectors, host_vectors, output)
        return output

    def can_replay(self, vectors: NDArray[np.int32], min_batch_size: int = 0) -> bool:
        return bool(self.batch_sizes) and max(vectors.shape[1], min_batch_size) <= self.batch_sizes[-1]

    def replay(
        self,
        vectors: NDArray[np.int32],
        *tensors: torch.Tensor,
        min_batch_size: int = 0,
        patch: torch.Tensor | None = None,
    ) -> T:
        """The output includes the padding, and is valid until the next replay.

        DP ranks pass the same `min_batch_size`, so that they replay graphs whose collectives have the same shapes.
        """
        captured = self._load_inputs(vectors, tensors, min_batch_size, patch)
        (graph,) = captured.pieces  # A piecewise graph needs `replay_by_piece`.
        graph.replay()
        return captured.output

    def run_eagerly(
        self, vectors: NDArray[np.int32], *tensors: torch.Tensor, patch: torch.Tensor | None = None, **options: object
    ) -> T:
        """Call the function without a graph. Only here can it be given `options`: a graph captures their defaults."""
        size, uploaded = vectors.shape[1], upload(self._device, *vectors)
        if patch is not None:
            for vector, values in zip(uploaded[-len(patch) :], patch, strict=True):
                vector[: len(values)] = values
        return self._function(*uploaded, *(tensor[:size] for tensor in tensors), **options)

    def _capture(self, arguments: list[torch.Tensor], pool: Any) -> tuple[list[torch.cuda.CUDAGraph], T]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
            return [graph], self._function(*arguments)

    def _load_inputs(
        self,
        vectors: NDArray[np.int32],
        tensors: Sequence[torch.Tensor],
        min_batch_size: int,
        patch: torch.Tensor | None,
    ) -> _CapturedGraph[T]:
        """Copy the inputs to where the smallest graph that fits reads them, and return that graph."""
        size = vectors.shape[1]
        captured = self._graphs[self.batch_sizes[bisect.bisect_left(self.batch_sizes, max(size, min_batch_size))]]
        padded = self._padding.repeat(captured.host_vectors.shape[1], axis=1)
        padded[:, :size] = vectors
        if not np.array_equal(padded, captured.host_vectors):  # an unchanged decode batch needs no upload
            captured.device_vectors.copy_(torch.from_numpy(padded).pin_memory(), non_blocking=True)
            captured.host_vectors[:] = padded
        if patch is not None:
            patched = slice(-len(patch), None), slice(patch.shape[1])
            captured.device_vectors[patched], captured.host_vectors[patched] = patch, UNKNOWN
        for static_input, tensor in zip(self._static_inputs, tensors, strict=True):
            static_input[:size].copy_(tensor[:size])
        return captured


class PiecewiseGraphRunner(CudaGraphRunner[list[T]]):
    """Captures a function as several graphs, so that a replay can pause between them.

    `pieces` yields None after each piece but the last. The last piece has several variants, of which a replay runs one,
    and `pieces` yields each one's output. Every runner has its own memory pool, so other runners may replay in a pause.
    """

    def __init__(
        self, pieces: Callable[..., Iterator[T | None]], variants: int, padding: Sequence[int], device: torch.device
    ) -> None:
        super().__init__(lambda *inputs: [out for out in pieces(*inputs) if out is not None], padding, device)
        self._pieces, self._variants = pieces, variants

    def replay_by_piece(
        self, vectors: NDArray[np.int32], variant: int, min_batch_size: int, patch: torch.Tensor | None = None
    ) -> Iterator[T | None]:
        """Yields None after each piece but the last, and then the output. The other arguments are as in `replay`."""
        captured = self._load_inputs(vectors, (), min_batch_size, patch)
        for piece in captured.pieces[: -self._variants]:
            piece.replay()
            yield None
        captured.pieces[-self._variants :][variant].replay()
        yield captured.output[variant]

    def _capture(self, arguments: list[torch.Tensor], pool: Any) -> tuple[list[torch.cuda.CUDAGraph], list[T]]:
        graphs, pieces, outputs = [], self._pieces(*arguments), list[T]()
        while len(outputs) < self._variants:
            graphs.append(torch.cuda.CUDAGraph())
            with torch.cuda.graph(graphs[-1], pool, capture_error_mode="thread_local"):
                if (output := next(pieces)) is not None:
                    outputs.append(output)
        return graphs, outputs
