"""DSpark, the drafter of DeepSeek-V4 (from -0731 on) and V4.1. One pass of three layers drafts a block of tokens.

The layers attend to a sliding window of *context* KV, which is projected from hidden states of the target model. No
context token runs through them. They run only on a block: a sequence's last token, followed by noise tokens. A small
Markov head then makes each draft depend on the one before, and a confidence head predicts whether it is accepted.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from baton_kernels.batch import Batch, DraftBlocks
from baton_kernels.gemm.interface import Activations
from baton_kernels.spec import Limits
from baton_workers.models.attention.compressed import CompressedAttention
from baton_workers.models.config import DecoderConfig
from baton_workers.models.context import ForwardContext, ModelContext
from baton_workers.models.decoder import Decoder, DecoderLayer, DecoderPass, LayerSpec
from baton_workers.models.interface import BlockOutput, PagedCache, Placement
from baton_workers.models.layer_skipping import LayerSkipping
from baton_workers.models.loading.fields import Count, CountOrZero, LayerIds, Section
from baton_workers.models.loading.manifest import NamedTensors, TensorSpec
from baton_workers.models.loading.weights import WeightLoader
from baton_workers.models.quant.base import FLOAT32
from baton_workers.models.residual import HyperConnection, Residual, ShiftedHyperConnection
from baton_workers.parallel.groups import Groups

LAYER_NAMES = "mtp.0", "mtp.1", "mtp.2"  # No key of V4's config gives their number: num_nextn_predict_layers says 1.
FIRST, LAST = LAYER_NAMES[0], LAYER_NAMES[-1]


class DSparkConfig(Section):
    dspark_block_size: Count
    dspark_noise_token_id: CountOrZero
    dspark_target_layer_ids: LayerIds
    dspark_markov_rank: Count
    dspark_n_routed_experts: Count | None = None  # This key and the next default to the target model's.
    dspark_num_experts_per_tok: Count | None = None


@dataclass(frozen=True, eq=False)
class DSparkSpec:
    """Implements `DrafterSpec`."""

    target: DecoderConfig
    config: DSparkConfig
    layer: LayerSpec  # The three layers have the same shapes.
    hidden_layers: tuple[int, ...]  # The context comes from the hidden states before these layers of the target model.
    markov_names: tuple[str, str]  # the modules of the Markov head's embedding and of its projection to logits

    lookahead = 0

    @property
    def layers(self) -> list[LayerSpec]:
        return [self.layer] * len(LAYER_NAMES)

    @property
    def skipped_prefixes(self) -> tuple[str, ...]:
        """V4.1's routers have a second bias, for the tokens of images."""
        return tuple(f"{name}.ffn.gate.bias_vl" for name in LAYER_NAMES)

    def tensors(self, groups: Groups) -> NamedTensors:
        """Every rank has the whole Markov head, because sharding it would add an all-gather to each draft."""
        target, hidden, rank = self.target, self.target.hidden_size, self.config.dspark_markov_rank
        for name in LAYER_NAMES:
            yield from self.layer.tensors(target, name, groups)
        yield f"{FIRST}.main_proj.weight", TensorSpec((hidden, len(self.hidden_layers) * hidden), target.linear_format)
        yield f"{FIRST}.main_norm.weight", TensorSpec((hidden,))
        yield from self.layer.residual.tensors(f"{LAST}.", "head")
        for name in self.markov_names:
            yield f"{LAST}.markov_head.{name}.weight", TensorSpec((target.vocab_size, rank))
        yield f"{LAST}.confidence_head.proj.weight", TensorSpec((1, hidden + rank), FLOAT32)

    def extra_step_bytes(self, placement: Placement, limits: Limits) -> int:
        """The context's inputs stay allocated during the last layers, and the block's graphs have their own pool."""
        target, layer = self.target, self.layer
        # The hidden states, their concatenation, its quantized copy, and the projection with its norm.
        context = (3 * len(self.hidden_layers) + 2) * target.hidden_size * placement.dtype.itemsize
        # A sequence counts at least twice in `limits.sequences`, and its block has the full size for any draft count.
        block_tokens = limits.sequences // 2 * self.config.dspark_block_size
        attention = layer.attention.step_memory(placement, limits)
        block = layer.residual.token_bytes(placement) + max(attention.per_token, layer.ffn.token_bytes(placement))
        logits = 3 * limits.sequences * target.vocab_size * torch.float32.itemsize
        return limits.tokens * context + block_tokens * block + attention.fixed + logits

    def load(
        self, layers: Sequence[LayerSpec], ctx: ModelContext, weights: WeightLoader, skipping: LayerSkipping | None
    ) -> Decoder:
        return DSparkDecoder(layers, self, ctx, weights, skipping)


class DSparkDecoder(Decoder):
    """Implements `BlockDraftingModel`. Context KV depends on no later token, so each forward pass writes it."""

    def __init__(
        self,
        layers: Sequence[LayerSpec],
        spec: DSparkSpec,
        ctx: ModelContext,
        weights: WeightLoader,
        skipping: LayerSkipping | None,
    ) -> None:
        super().__init__(layers, ctx, weights, skipping)
        self.block_drafter = DSpark(spec, self, weights)
        self.can_finish_rows = False  # V4's drafter reads the last layer's output for every token.

    def begin(
        self, tokens: torch.Tensor, batch: Batch, cache: PagedCache, hidden_layers: Collection[int] = ()
    ) -> DecoderPass:
        return DSparkPass(self, self._forward_context(tokens, batch, cache), hidden_layers)


class DSparkPass(DecoderPass):
    def __init__(self, model: DSparkDecoder, step: ForwardContext, hidden_layers: Collection[int]) -> None:
        self._drafter, self._batch, self._cache = model.block_drafter, step.batch, step.cache
        super().__init__(model, step, {*hidden_layers, *self._drafter.hidden_layers})

    def finish(self) -> torch.Tensor:
        hidden = super().finish()
        self._drafter.write_context(self.hidden_states, self._batch, self._cache)
        return hidden

    def finish_kv(self) -> None:
        """Run the last layer in full, because V4's drafter reads its output."""
        self.finish()


class DSpark:
    """Implements `BlockDrafter`."""

    def __init__(self, spec: DSparkSpec, model: Decoder, weights: WeightLoader) -> None:
        ctx, target = model.ctx, spec.target
        self.ctx, self.embedding, self.eps = ctx, model.embedding, target.rms_norm_eps
        self.block_size, self.noise_token = spec.config.dspark_block_size, spec.config.dspark_noise_token_id
        self.hidden_layers = spec.hidden_layers
        self.layers = [
            DecoderLayer(spec.layer, index, name, ctx, weights)
            for index, name in enumerate(LAYER_NAMES, model.num_layers)
        ]
        self.main_proj = ctx.gemm.pack(weights.matrix(f"{FIRST}.main_proj.weight"))
        self.main_norm = weights.tensor(f"{FIRST}.main_norm.weight")
        head_input = spec.layer.residual.load(ctx, weights, f"{LAST}.", "head")
        assert isinstance(head_input, HyperConnection | ShiftedHyperConnection)
        self.head_input = head_input
        embedding, projection = (f"{LAST}.markov_head.{name}.weight" for name in spec.markov_names)
        self.markov_embedding, self.markov_proj = weights.tensor(embedding), ctx.gemm.pack(weights.matrix(projection))
        confidence = weights.tensor(f"{LAST}.confidence_head.proj.weight")[0]
        self.confidence_of_hidden, self.confidence_of_token = confidence.tensor_split([target.hidden_size])

    def write_context(self, hidden_states: dict[int, torch.Tensor], batch: Batch, cache: PagedCache) -> None:
        """Write the KV of the batch's tokens in each layer. That of a rejected draft is overwritten later."""
        if not hidden_states.keys() >= set(self.hidden_layers):
            return  # Every token has skipped the upper layers, so no window that is kept contains one of them.
        joined = torch.cat([hidden_states[layer] for layer in self.hidden_layers], 1)
        projected = self.ctx.gemm.linear(Activations(joined), self.main_proj)
        context = self.ctx.norm.rms_norm(projected, self.main_norm, self.eps)
        for layer in self.layers:
            assert isinstance(layer.attention, CompressedAttention)
            layer.attention.write_window(context, batch, cache)

    def forward(self, tokens: torch.Tensor, starts: Batch, cache: PagedCache) -> BlockOutput:
        size, count = self.block_size, len(tokens)
        is_padding, depths = starts.positions < 0, torch.arange(size, dtype=torch.int32, device=tokens.device)
        positions = (starts.positions + depths[:, None]).masked_fill_(is_padding, -1)  # [block size, sequences]
        batch = Batch(
            positions.flatten(),
            starts.sequences.repeat(size),
            starts.max_context,
            dp_tokens=size * starts.dp_tokens,
            draft_blocks=DraftBlocks(size, last_positions=positions[-1].repeat(size)),
        )
        with_noise = F.pad(tokens, (0, (size - 1) * count), value=self.noise_token)
        step = ForwardContext(with_noise, batch, cache, self.ctx.replicated)
        residual = Residual(self.embedding.embed(step.tokens))
        for layer in self.layers:
            layer(layer.attention_input(residual), residual, step)
        hidden = self.head_input(residual).values
        # The confidence head reads the merged streams before their norm, which no kernel stores.
        scores = residual.stream.float() @ self.confidence_of_hidden
        confidence = (scores * self.head_input.read_weights(residual)).sum(1)
        return BlockOutput(hidden.view(size, count, -1), confidence.view(size, count))

    def markov_step(self, previous: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        embedded = self.markov_embedding.index_select(0, previous)
        logits = self.ctx.gemm.linear(Activations(embedded), self.markov_proj, torch.float32)
        return logits, embedded.float() @ self.confidence_of_token
