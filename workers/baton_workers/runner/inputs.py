"""Input preparation: flattening a `StepPlan` into one entry per token, with the decode tokens first."""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from baton_kernels.batch import Batch, Span
from baton_kernels.sampling.state.interface import PENDING
from baton_workers.engine.step import DPMetadata, StepPlan


class StepInputs(NamedTuple):
    vectors: NDArray[np.int32]  # [3, tokens]: token ids, slots and offsets, as in `baton_kernels.sampling.state`
    spans: tuple[Span, ...]  # the prefill chunks, except those of one token, which run as decode tokens
    chunk_starts: list[int]  # the index of each chunk's first token
    sample_indices: NDArray[np.int32]  # the tokens whose logits are sampled

    @property
    def num_tokens(self) -> int:
        return int(self.vectors.shape[1])


class BatchMetadata(NamedTuple):
    """The host-side fields of a `Batch`. A CUDA graph is captured with the model's full context and the defaults."""

    max_context: int
    spans: tuple[Span, ...] = ()
    dp_tokens: int = 0
    distances: NDArray[np.int32] | None = None

    def batch(self, positions: torch.Tensor, slots: torch.Tensor) -> Batch:
        return Batch(positions, slots, **self._asdict())


class DecodeLayout(NamedTuple):
    """How the device has divided a step's decode tokens among its sequences, which keep their order."""

    slots_and_depths: torch.Tensor  # int32 [2, decode tokens]: these replace the slots and offsets of `StepInputs`
    query_lens: torch.Tensor  # int32 [decoding sequences]


class ForwardPass(NamedTuple):
    """A step whose forward pass has been launched. After a graph replay the tensors end in padding."""

    plan: StepPlan
    inputs: StepInputs
    dp_metadata: DPMetadata  # without data parallelism, it describes this rank's plan alone
    batch_metadata: BatchMetadata
    allows_graphs: bool
    hidden: torch.Tensor
    has_all_hidden: bool  # whether `hidden` has a row for every token, or only for those of `inputs.sample_indices`
    positions: torch.Tensor  # int32 [tokens]
    decode_layout: DecodeLayout | None = None


def prepare_inputs(plan: StepPlan, padding: tuple[int, int, int]) -> StepInputs:
    """An idle DP rank has an empty plan. It runs one `padding` token, in order to take part in the collectives."""
    if not (plan.decode_slots or plan.chunks):
        return StepInputs(np.array(padding, np.int32)[:, None], (), [], np.empty(0, np.int32))
    num_decode = len(plan.decode_slots) * plan.decode_query_len
    *starts, num_tokens = itertools.accumulate((len(chunk.tokens) for chunk in plan.chunks), initial=num_decode)
    vectors = np.empty((3, num_tokens), np.int32)
    tokens, slots, offsets = vectors
    tokens[:num_decode] = PENDING
    slots[:num_decode] = np.repeat(plan.decode_slots, plan.decode_query_len)
    offsets[:num_decode] = np.arange(num_decode) % plan.decode_query_len
    spans, sample_indices = [], list(range(num_decode))
    for start, chunk in zip(starts, plan.chunks, strict=True):
        count = len(chunk.tokens)
        end = start + count
        tokens[start:end], slots[start:end] = chunk.tokens, chunk.slot
        offsets[start:end] = np.arange(chunk.start, chunk.start + count)
        if count > 1:
            spans.append(Span(chunk.slot, count, chunk.start + count))
        if chunk.do_sample:
            sample_indices.append(end - 1)
    return StepInputs(vectors, tuple(spans), starts, np.array(sample_indices, np.int32))


def needed_distances(plan: StepPlan, inputs: StepInputs) -> NDArray[np.int32]:
    """`Batch.distances`. A token that must run every layer gets the most negative distance."""
    distances = np.full(inputs.num_tokens, np.iinfo(np.int32).min, np.int32)
    for start, chunk in zip(inputs.chunk_starts, plan.chunks, strict=True):
        # Earlier windows overwrite later ones, so each token gets the first window that ends after it.
        for first, stop in reversed(chunk.needed_windows):
            positions = np.arange(chunk.start, min(stop, chunk.start + len(chunk.tokens)))
            distances[start : start + len(positions)] = first - positions
    return distances
