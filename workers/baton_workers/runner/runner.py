"""The model runner: one rank's forward pass and sampling for each step that the scheduler plans."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from baton_kernels.sampling.interface import SamplingBatch
from baton_workers.capacity.sizing import Capacity
from baton_workers.engine.drafts import DrafterTraits
from baton_workers.engine.step import DPMetadata, GrammarMasks, PendingResults, SequenceResult, StepPlan
from baton_workers.engine.time_slicing import MAX_UNPAUSED_TOKENS
from baton_workers.models.interface import Model, ResumableForward
from baton_workers.parallel.groups import Group
from baton_workers.runner.copies import download, record_event, upload
from baton_workers.runner.drafts.interface import Drafter
from baton_workers.runner.graphs import CudaGraphRunner, Exclusive, PiecewiseGraphRunner
from baton_workers.runner.inputs import BatchMetadata, ForwardPass, StepInputs, needed_distances, prepare_inputs
from baton_workers.runner.outputs import (
    LogprobTensors,
    StepOutputs,
    apply_sampling_params,
    compute_logprobs,
    compute_prompt_logprobs,
)
from baton_workers.runner.slot_state import SlotState
from baton_workers.runner.tables import PageTables

MAX_SAMPLED_ROWS = 32  # A prefill step that samples more tokens than this runs its last layer for all tokens.
# The indices of a piecewise graph's variants, which differ in the tokens that run the last layer. The first has no such
# tokens unless the model `can_finish_rows`. With a drafter, only the last variant is captured.
SAMPLED_ROWS_VARIANT, ALL_ROWS_VARIANT = 0, -1


class ModelOutput(NamedTuple):
    hidden: torch.Tensor  # as in `ForwardPass`
    has_all_hidden: bool
    positions: torch.Tensor  # int32 [tokens]


class SamplerOutput(NamedTuple):
    tokens: torch.Tensor  # int32 [samples]
    accepted: torch.Tensor  # the same, with NO_TOKEN for those that follow a rejected draft
    logits: torch.Tensor  # float32 [samples, vocabulary], raw unless `sampling` is set
    sampling: SamplingBatch | None  # Set for processed logprobs. `logits` then include penalties, biases and masks.


def _finish(layers: ResumableForward, positions: torch.Tensor, rows: torch.Tensor | None) -> ModelOutput:
    """`rows` are the tokens that run the last layer (vLLM's `logits_indices`). None stands for all of them."""
    if rows is None:
        return ModelOutput(layers.finish(), True, positions)
    if len(rows):
        return ModelOutput(layers.finish_rows(rows), False, positions)
    layers.finish_kv()
    return ModelOutput(torch.empty(0), False, positions)


class ModelRunner:
    """Implements `Runner`. On a GPU, only `synchronize` and the function that `sample` returns wait for the device.

    The forward pass and sampling are separate CUDA graphs, so that grammar masks can be computed while the model runs.
    Decode steps and short prefills have a full graph of the forward pass. Longer prefills have a piecewise one, with a
    piece for each layer, so that they can pause.
    """

    def __init__(
        self,
        model: Model,
        tables: PageTables,
        state: SlotState,
        drafter: Drafter | None,
        capacity: Capacity,
        tensor_group: Group,
    ) -> None:
        self._model, self._tables, self._state, self._drafter = model, tables, state, drafter
        self._capacity, self._device, self._tensor_group = capacity, state.device, tensor_group
        self._forward_graphs = CudaGraphRunner(self._run_model, state.padding_input, state.device)
        variants = 1 if drafter else 2
        self._layer_graphs = PiecewiseGraphRunner(self._capture_layers, variants, state.padding_input, state.device)
        self._max_rows = min(MAX_SAMPLED_ROWS, capacity.max_num_seqs) if model.can_finish_rows else 0
        self._graph_rows = torch.full((self._max_rows,), -1, dtype=torch.int32, device=state.device)
        self._sampler_graphs = CudaGraphRunner(self._run_sampler, state.padding_input, state.device)
        self._has_prefill_graphs = False
        self._num_top_logprobs: list[int | None] = [None] * capacity.max_num_seqs  # by slot; None wants no logprobs
        self._forward: Callable[[], ForwardPass]
        self._layers: Iterator[bool]  # of the pausable step
        self.backends = model.backends | {"sampler": state.sampler.name}
        self.drafter_traits = drafter.traits if drafter else DrafterTraits()

    @torch.inference_mode()
    def capture_graphs(self, max_prefill_tokens: int, exclusive: Exclusive) -> None:
        """Capture CUDA graphs for every decode batch, and for steps with prefill of up to `max_prefill_tokens`."""
        capacity = self._capacity
        max_samples = min(capacity.max_num_seqs * capacity.max_query_len, capacity.max_num_batched_tokens)
        max_full_graph_tokens = max(max_samples, min(max_prefill_tokens, MAX_UNPAUSED_TOKENS))
        hidden = self._forward_graphs.capture(max_full_graph_tokens, exclusive=exclusive).hidden
        if max_prefill_tokens > MAX_UNPAUSED_TOKENS:
            self._layer_graphs.capture(max_prefill_tokens, exclusive=exclusive, above=MAX_UNPAUSED_TOKENS)
        self._sampler_graphs.capture(max_samples, hidden, exclusive=exclusive)
        if self._drafter:
            self._drafter.capture(max(max_samples, max_prefill_tokens), hidden, exclusive)
        self._has_prefill_graphs = max_prefill_tokens > 0
        batch_sizes = ", ".join(map(str, self._forward_graphs.batch_sizes))
        self.backends["decode_step"] = f"CUDA graphs for batches of {batch_sizes}"

    def launch(self, plan: StepPlan) -> None:
        """On a CPU the forward pass blocks, so it waits for `sample`, after the previous step's results are sent."""
        if plan.pausable:
            self._layers = self._launch_by_layer(plan)
            return
        self._forward = functools.cache(lambda: self._launch_forward(plan))
        if self._device.type == "cuda":
            self._forward()

    @torch.inference_mode()
    def run_layer(self) -> bool:
        return next(self._layers, True)

    @torch.inference_mode()
    def synchronize(self) -> None:
        self._tensor_group.stream_barrier(self._device)
        record_event(self._device)()

    @torch.inference_mode()
    def sample(self, masks: GrammarMasks) -> PendingResults:
        forward = self._forward()
        del self._forward
        if masks.by_slot:
            self._state.set_masks(masks)
        prompt_logprobs = self._prompt_logprobs(forward)
        accepted, logprobs, sampled, drafts = torch.empty(0), None, None, None
        if count := len(forward.inputs.sample_indices):
            output = self._launch_sampler(forward)
            accepted, sampled = download(output.accepted[:count]), output.tokens[:count]
            logprobs = self._sampled_logprobs(forward, output, count)
        if self._drafter:
            self._drafter.after_step(forward, sampled)
            drafts = download(self._state.sequences.pending[:, 1:].clone())
        self._await_other_ranks(forward)
        query_lens = download(forward.decode_layout.query_lens) if forward.decode_layout else None
        outputs = StepOutputs(accepted, logprobs, prompt_logprobs, drafts, query_lens)
        num_top_logprobs, wait = self._num_top_logprobs.copy(), record_event(self._device)

        def results() -> list[SequenceResult]:
            wait()
            return outputs.split(forward.plan, num_top_logprobs)

        return results

    def _await_other_ranks(self, forward: ForwardPass) -> None:
        """Make the end of this rank's step imply that every rank of the tensor group is done with the KV cache.

        Each rank has its own replica of the pages, but the scheduler publishes, leases and frees them on rank 0's
        results alone. The all-gather of the logits already orders the ranks in a step that ends by sampling. Any other
        step needs a barrier.
        """
        samples = len(forward.inputs.sample_indices) > 0
        if not samples or (self._drafter and self._drafter.ends_with_kv_write(forward)):
            self._tensor_group.stream_barrier(self._device)

    def _prepare(self, plan: StepPlan) -> tuple[StepInputs, DPMetadata, BatchMetadata]:
        """Set up the step's new slots and pages on the device, and flatten its inputs."""
        self._model.require_unchanged_weights()
        if plan.new_sequences:
            self._tables.clear(self._state.add_sequences(plan.new_sequences))
        for new in plan.new_sequences:
            self._num_top_logprobs[new.slot] = new.logprobs
            if self._drafter:
                self._drafter.add_sequence(new)
        self._tables.add(plan.new_pages)
        inputs, dp = prepare_inputs(plan, self._state.padding_input), plan.shape
        distances = needed_distances(plan, inputs) if dp.skips_layers else None
        return inputs, dp, BatchMetadata(plan.max_seq_len, inputs.spans, dp_tokens=dp.tokens, distances=distances)

    def _launch_by_layer(self, plan: StepPlan) -> Iterator[bool]:
        """Yields False after each layer but the last.

        Decode steps can safely run between the layers. Their graphs use another memory pool, their sequences have other
        slots and scratch pages, and the workspace holds nothing from one layer to the next.
        """
        inputs, dp, metadata = self._prepare(plan)
        has_graph = not dp.skips_layers and self._layer_graphs.can_replay(inputs.vectors, dp.tokens)
        rows = self._needed_rows(plan, inputs, dp)
        layers = self._replay_layers(inputs, dp, rows) if has_graph else self._run_layers(inputs, metadata, rows)
        while (output := next(layers)) is None:
            yield False
        forward = ForwardPass(plan, inputs, dp, metadata, has_graph, **output._asdict())
        self._forward = lambda: forward

    @torch.inference_mode()
    def _launch_forward(self, plan: StepPlan) -> ForwardPass:
        inputs, dp, metadata = self._prepare(plan)
        allows_graphs = (self._has_prefill_graphs or not dp.has_multi_token_chunks) and not dp.skips_layers
        layout = self._drafter.decode_layout(plan) if self._drafter else None
        patch = layout.slots_and_depths if layout else None
        if allows_graphs and self._forward_graphs.can_replay(inputs.vectors, dp.tokens):
            output = self._forward_graphs.replay(inputs.vectors, min_batch_size=dp.tokens, patch=patch)
        elif allows_graphs and self._layer_graphs.can_replay(inputs.vectors, dp.tokens):
            (output,) = filter(None, self._replay_layers(inputs, dp, self._needed_rows(plan, inputs, dp), patch))
        else:
            rows = self._needed_rows(plan, inputs, dp)
            output = self._forward_graphs.run_eagerly(inputs.vectors, patch=patch, metadata=metadata, rows=rows)
        return ForwardPass(plan, inputs, dp, metadata, allows_graphs, **output._asdict(), decode_layout=layout)

    def _needed_rows(self, plan: StepPlan, inputs: StepInputs, dp: DPMetadata) -> torch.Tensor | None:
        """The tokens that must run the last layer, or None for all. The others only write its KV."""
        if self._drafter or any(len(chunk.targets) for chunk in plan.chunks):
            return None
        nothing_is_sampled = not dp.needs_hidden_states  # on any DP rank
        # A short step would gain too little to pay for the extra launches.
        few_are_sampled = 0 < len(inputs.sample_indices) <= self._max_rows and inputs.num_tokens > MAX_UNPAUSED_TOKENS
        return upload(self._device, inputs.sample_indices)[0] if nothing_is_sampled or few_are_sampled else None

    def _replay_layers(
        self, inputs: StepInputs, dp: DPMetadata, rows: torch.Tensor | None, patch: torch.Tensor | None = None
    ) -> Iterator[ModelOutput | None]:
        if rows is not None:
            self._graph_rows.fill_(-1)[: len(rows)] = rows
        variant = ALL_ROWS_VARIANT if rows is None else SAMPLED_ROWS_VARIANT
        return self._layer_graphs.replay_by_piece(inputs.vectors, variant, dp.tokens, patch)

    def _run_layers(
        self, inputs: StepInputs, metadata: BatchMetadata, rows: torch.Tensor | None
    ) -> Iterator[ModelOutput | None]:
        """Like `_replay_layers`, without a graph."""
        tokens, slots, offsets = upload(self._device, *inputs.vectors)
        layers, positions = self._begin(tokens, slots, offsets, metadata)
        yield from self._all_but_last_layer(layers)
        yield _finish(layers, positions, rows)

    def _capture_layers(
        self, tokens: torch.Tensor, slots: torch.Tensor, offsets: torch.Tensor
    ) -> Iterator[ModelOutput | None]:
        layers, positions = self._begin(tokens, slots, offsets)
        yield from self._all_but_last_layer(layers)
        if not self._drafter:
            yield _finish(layers.fork(), positions, self._graph_rows)
        yield _finish(layers, positions, None)

    def _run_model(
        self,
        tokens: torch.Tensor,
        slots: torch.Tensor,
        offsets: torch.Tensor,
        metadata: BatchMetadata | None = None,
        rows: torch.Tensor | None = None,
    ) -> ModelOutput:
        return _finish(*self._begin(tokens, slots, offsets, metadata), rows)

    def _begin(
        self, tokens: torch.Tensor, slots: torch.Tensor, offsets: torch.Tensor, metadata: BatchMetadata | None = None
    ) -> tuple[ResumableForward, torch.Tensor]:
        """A graph has no `metadata`. It treats every token as a decode token, which is valid for any step."""
        resolved = self._state.resolve(tokens, slots, offsets)
        batch = (metadata or BatchMetadata(self._capacity.max_model_len)).batch(resolved.positions, slots)
        return self._model.begin(resolved.tokens, batch, self._tables), resolved.positions

    def _all_but_last_layer(self, layers: ResumableForward) -> Iterator[None]:
        """Yields after each layer. A model of one layer yields after its embedding, which both variants need."""
        for stop in range(1, self._model.num_layers) or [0]:
            layers.run_until(stop)
            layers.join_side_streams()
            yield None

    def _launch_sampler(self, forward: ForwardPass) -> SamplerOutput:
        vectors, hidden, indices = forward.inputs.vectors, forward.hidden, forward.inputs.sample_indices
        if len(indices) < forward.inputs.num_tokens:
            if forward.has_all_hidden:
                hidden = hidden.index_select(0, *upload(self._device, indices))
            vectors = np.take(vectors, indices, axis=1)
        patch = forward.decode_layout.slots_and_depths if forward.decode_layout else None
        if self._sampler_graphs.can_replay(vectors):
            return self._sampler_graphs.replay(vectors, hidden, patch=patch)
        return self._sampler_graphs.run_eagerly(vectors, hidden, patch=patch)

    def _run_sampler(
        self, tokens: torch.Tensor, slots: torch.Tensor, offsets: torch.Tensor, hidden: torch.Tensor
    ) -> SamplerOutput:
        resolved, logits = self._state.resolve(tokens, slots, offsets), self._model.logits(hidden)
        processed = self._state.process_logits(logits, slots, resolved)
        sampled = self._state.sampler(processed, resolved.sampling)
        accepted = self._state.accept(sampled, slots, resolved)
        if self._drafter:
            self._drafter.after_accept(accepted, slots, resolved)
        if self._capacity.processed_logprobs:
            return SamplerOutput(sampled, accepted, processed, resolved.sampling)
        return SamplerOutput(sampled, accepted, logits, None)

    def _sampled_logprobs(self, forward: ForwardPass, output: SamplerOutput, count: int) -> LogprobTensors | None:
        slots = [*forward.plan.decode_slots, *(chunk.slot for chunk in forward.plan.chunks if chunk.do_sample)]
        requested = [num_top for slot in slots if (num_top := self._num_top_logprobs[slot]) is not None]
        if not requested:
            return None
        logits, tokens = output.logits[:count], output.tokens[:count]
        if output.sampling is not None:
            logits = apply_sampling_params(logits, tokens, SamplingBatch(*(each[:count] for each in output.sampling)))
        return compute_logprobs(logits, tokens, max(requested))

    def _prompt_logprobs(self, forward: ForwardPass) -> list[list[LogprobTensors]]:
        by_chunk = []
        for start, chunk in zip(forward.inputs.chunk_starts, forward.plan.chunks, strict=True):
            tiles = []
            if len(chunk.targets):
                (targets,) = upload(self._device, chunk.targets)
                num_top = self._num_top_logprobs[chunk.slot] or 0
                tiles = compute_prompt_logprobs(self._model.logits, forward.hidden[start:], targets, num_top)
            by_chunk.append(tiles)
        return by_chunk
