"""The decoder of every model family: an embedding, a list of layers, a final norm and the LM head."""

import copy
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch

from baton_kernels.batch import Batch
from baton_kernels.gemm.interface import Activations
from baton_workers.cache.pools import Pool
from baton_workers.models.attention.interface import AttentionLayerSpec
from baton_workers.models.config import DecoderConfig
from baton_workers.models.context import ForwardContext, ModelContext
from baton_workers.models.embedding import VocabParallelEmbedding, embedding_tensors
from baton_workers.models.engram import Engram, EngramSpec
from baton_workers.models.interface import PagedCache, Placement
from baton_workers.models.layer_skipping import LayerSkipping, row_indices, select_tokens
from baton_workers.models.loading.manifest import NamedTensors, prefixed
from baton_workers.models.loading.weights import WeightLoader
from baton_workers.models.residual import Residual, ResidualConnection, ResidualSpec, ShiftedHyperConnection
from baton_workers.parallel.groups import Groups
from baton_workers.parallel.sequence import select_layout


class Ffn(Protocol):
    def __call__(self, x: Activations, step: ForwardContext) -> torch.Tensor:
        """The output, which has been through `step.layout.reduce`."""


class FfnSpec(Protocol):
    def tensors(self, groups: Groups) -> NamedTensors:
        """The tensors, by their names within the layer."""

    def token_bytes(self, placement: Placement) -> int:
        """An upper bound on what the FFN allocates for each token of a step."""

    def load(self, ctx: ModelContext, weights: WeightLoader, layer: str) -> Ffn:
        """`layer` is the layer's name in the checkpoint."""


@dataclass(frozen=True)
class LayerSpec:
    residual: ResidualSpec
    attention: AttentionLayerSpec
    ffn: FfnSpec
    engram: EngramSpec | None = None  # It runs before the layer, and needs shifted hyper-connections.

    def kv_cache(self, placement: Placement, index: int) -> list[Pool]:
        return self.attention.kv_cache(placement, index) + ([self.engram.history.pool] if self.engram else [])

    def tensors(self, config: DecoderConfig, name: str, groups: Groups) -> NamedTensors:
        yield from self.residual.tensors(f"{name}.", "attn")
        yield from self.residual.tensors(f"{name}.", "ffn")
        yield from prefixed(f"{name}.{config.names.attention}", self.attention.tensors(groups.tensor))
        yield from prefixed(name, self.ffn.tensors(groups))
        if self.engram:
            yield from prefixed(f"{name}.engram", self.engram.tensors())


def decoder_tensors(config: DecoderConfig, layers: Sequence[LayerSpec], groups: Groups) -> NamedTensors:
    yield from embedding_tensors(config, groups.tensor)
    yield from layers[-1].residual.tensors("", "head")
    for index, layer in enumerate(layers):
        yield from layer.tensors(config, config.names.layer(index), groups)


class DecoderLayer:
    def __init__(self, spec: LayerSpec, index: int, name: str, ctx: ModelContext, weights: WeightLoader) -> None:
        """`index` is the layer's number in the KV cache, and `name` its name in the checkpoint."""
        names = weights.config.names
        self.attention_input = spec.residual.load(ctx, weights, f"{name}.", "attn")
        self.attention = spec.attention.load(ctx, weights, f"{name}.{names.attention}", index)
        self.ffn_input = spec.residual.load(ctx, weights, f"{name}.", "ffn")
        self.ffn = spec.ffn.load(ctx, weights, name)
        self.engram = Engram(spec.engram, ctx, weights, f"{name}.engram") if spec.engram else None

    def __call__(self, x: Activations, residual: Residual, step: ForwardContext) -> None:
        """`x` comes from `attention_input`. The FFN's output stays in `residual`, for the next connection."""
        residual.output = self.attention(x, step)
        residual.output = self.ffn(step.layout.gather_input(self.ffn_input(residual)), step)


class Decoder:
    """Implements `Model`."""

    def __init__(
        self,
        layers: Sequence[LayerSpec],
        ctx: ModelContext,
        weights: WeightLoader,
        skipping: LayerSkipping | None = None,
    ) -> None:
        self.skipping = skipping
        self.ctx, self.backends, self.num_layers = ctx, ctx.backend_names, len(layers)
        self.embedding = VocabParallelEmbedding(ctx, weights)
        self.layers = [
            DecoderLayer(spec, index, weights.config.names.layer(index), ctx, weights)
            for index, spec in enumerate(layers)
        ]
        self.head_input = layers[-1].residual.load(ctx, weights, "", "head")
        # DP ranks would have to agree on the number of rows, and an earlier layer's top-k is for the whole batch.
        self.can_finish_rows = ctx.groups.data.size == 1 and not self.layers[-1].attention.reuses_selection
        self.after_layer: Callable[[], None] = lambda: None
        self._mapped, self._sequence_parallel = weights.mapped, layers[0].residual.sequence_parallel

    def require_unchanged_weights(self) -> None:
        for tensor in self._mapped:
            tensor.require_unchanged()

    def begin(
        self, tokens: torch.Tensor, batch: Batch, cache: PagedCache, hidden_layers: Collection[int] = ()
    ) -> "DecoderPass":
        return DecoderPass(self, self._forward_context(tokens, batch, cache), hidden_layers)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.embedding.logits(hidden)

    def _forward_context(self, tokens: torch.Tensor, batch: Batch, cache: PagedCache) -> ForwardContext:
        layout = select_layout(self.ctx.groups.tensor, len(batch), self._sequence_parallel)
        return ForwardContext(tokens, batch, cache, layout)


class DecoderPass:
    """Implements `ResumableForward`."""

    def __init__(self, model: Decoder, step: ForwardContext, hidden_layers: Collection[int]) -> None:
        self._model, self._step, self._hidden_layers = model, step, hidden_layers
        self._lookups = {layer: layer.engram.start_lookup(step) for layer in model.layers if layer.engram}
        self._embeddings: dict[DecoderLayer, torch.Tensor] = {}  # of the lookups that have been waited for
        self._residual = Residual(step.layout.scatter(model.embedding.embed(step.tokens)))
        self._num_tokens = len(step.batch)
        self._rows: torch.Tensor | None = None  # which of the step's tokens are left, once some have skipped layers
        self._has_tokens = True
        self.next_layer = 0
        self.hidden_states: dict[int, torch.Tensor] = {}

    def run_until(self, stop: int) -> None:
        for layer in self._model.layers[self.next_layer : stop]:
            if self._has_tokens and (x := self._drop_skipping_tokens(layer, self._layer_input(layer))):
                layer(x, self._residual, self._step)
            self.next_layer += 1
            self._model.after_layer()

    def join_side_streams(self) -> None:
        self._embeddings |= {layer: wait() for layer, wait in self._lookups.items()}
        self._lookups.clear()

    def finish(self) -> torch.Tensor:
        self.run_until(self._model.num_layers)
        if not self._has_tokens:
            return self._residual.stream.new_zeros(self._num_tokens, self._residual.stream.shape[-1])
        return self._for_all_tokens(self._step.layout.gather(self._next_input(self._model.head_input).values))

    def finish_kv(self) -> None:
        """The last layer's KV cache depends on neither its attention nor its FFN, so those are skipped."""
        self.run_until(self._model.num_layers - 1)
        if self._has_tokens and self.next_layer < self._model.num_layers:
            last = self._model.layers[-1]
            last.attention.write_kv(self._layer_input(last), self._step)

    def finish_rows(self, rows: torch.Tensor) -> torch.Tensor:
        """The rows write their KV a second time, when they run the layer as a small batch."""
        self.run_until(self._model.num_layers - 1)
        last = self._model.layers[-1]
        x = self._layer_input(last)
        last.attention.write_kv(x, self._step)
        self._step = replace(self._step, selections={})  # The last layer reads none, so they need no slicing.
        x = self._keep_rows(x, rows.clamp_min(0), distances=None)
        self._step.batch.positions.masked_fill_(rows < 0, -1)
        last(x, self._residual, self._step)
        return self._model.head_input(self._residual).values

    def fork(self) -> "DecoderPass":
        """The copy has its own per-step caches, since a graph must not read what only another graph computes."""
        other, step = copy.copy(self), self._step
        other._step = replace(step, batch=replace(step.batch), routes={}, selections=dict(step.selections))
        other._residual, other._embeddings = replace(self._residual), dict(self._embeddings)
        return other

    def _keep_rows(self, x: Activations, rows: torch.Tensor, distances: np.ndarray | None) -> Activations:
        """Go on with only some tokens, and return their rows of the layer's input `x`."""
        layout = self._step.layout
        self._residual = self._residual.map(lambda each: layout.gather_rows(each, rows))
        self._step = select_tokens(self._step, rows, distances)
        return Activations(layout.gather_rows(x.values, rows))

    def _drop_skipping_tokens(self, layer: DecoderLayer, x: Activations) -> Activations | None:
        """Tokens that do not need this layer's output write its KV, and leave. Returns the input of the others."""
        skipping, step, device = self._model.skipping, self._step, self._model.ctx.device
        distances = step.batch.distances
        if skipping is None or distances is None or self.next_layer < skipping.first_layer:
            return x
        stays = distances <= skipping.reach(self.next_layer)
        if stays.all():  # DP ranks gather each new batch's positions together, so all need a new one in every layer.
            self._step = replace(step, batch=replace(step.batch))
            return x
        # These layers are bound by the host, so it is faster to write some KV twice than to select the leaving tokens.
        layer.attention.write_kv(x, step)
        is_idle = not stays.any()
        if is_idle and self._model.ctx.groups.data.size == 1:
            self._has_tokens = False
            return None
        stays[0] |= is_idle  # An idle DP rank keeps one token as padding, in order to take part in the collectives.
        rows = row_indices(np.flatnonzero(stays), device)
        x = self._keep_rows(x, rows, distances[stays])
        if is_idle:  # A padding token has no position, and so it must have no selected keys or candidate blocks.
            for tensor in (self._step.batch.positions, *self._step.selections.values()):
                tensor.fill_(-1)
        self._rows = rows if self._rows is None else self._rows.index_select(0, rows)
        return x

    def _for_all_tokens(self, values: torch.Tensor) -> torch.Tensor:
        if self._rows is None:
            return values
        return values.new_zeros(self._num_tokens, values.shape[1]).index_copy_(0, self._rows, values)

    def _layer_input(self, layer: DecoderLayer) -> Activations:
        if layer.engram:
            assert isinstance(layer.attention_input, ShiftedHyperConnection)
            streams = layer.attention_input.add_output(self._residual)
            embeddings = self._lookups.pop(layer)() if layer in self._lookups else self._embeddings.pop(layer)
            self._residual.stream = layer.engram(streams, self._step.layout.scatter(embeddings))
        return self._next_input(layer.attention_input)

    def _next_input(self, connection: ResidualConnection) -> Activations:
        """A layer's hidden state exists only here, because the next connection is what adds the layer's output."""
        x = connection(self._residual)
        if self.next_layer in self._hidden_layers:
            hidden = self._step.layout.gather(connection.hidden_state(self._residual))
            self.hidden_states[self.next_layer] = self._for_all_tokens(hidden)
        return x
