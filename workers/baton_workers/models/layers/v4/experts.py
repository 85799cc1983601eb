"""V4's mixture of experts. The expert group splits the routed ones, and the tensor group the shared one."""

from typing import Literal

import torch

from baton_kernels.batch import Batch
from baton_kernels.dense.interface import WEIGHT_BLOCK, Activations, Experts
from baton_kernels.mixture.interface import Gate, Mlp
from baton_workers.models.layers.mlp import read_mlp
from baton_workers.models.layers.v4.config import Config
from baton_workers.models.layers.v4.context import Context
from baton_workers.models.loading.manifest import Entries, Entry, ExpertShare, routed_experts, share, under
from baton_workers.models.loading.weights import Weights, stack
from baton_workers.parallel.dispatch import Dispatch
from baton_workers.parallel.groups import Groups

GATE_UP_DOWN = ("w1", "w3", "w2")


def expert_tensors(config: Config, layer: int, groups: Groups) -> Entries:
    experts = config.n_routed_experts
    yield "gate.weight", Entry((experts, config.hidden_size))
    if layer < config.num_hash_layers:
        yield "gate.tid2eid", Entry((config.vocab_size, config.num_experts_per_tok), "int32", below=experts)
    else:
        yield "gate.bias", Entry((experts,), "float32")
    unit, units = (WEIGHT_BLOCK, "fp8 blocks") if config.fp8 else (1, "rows")
    columns = share(groups.tensor, config.intermediate_size, f"{units} in the shared expert", unit)
    yield from under("shared_experts", _mlp_tensors(config, "matrix", (columns,)))
    mine = ExpertShare.of(groups, experts, config.intermediate_size, config.fp8)
    expert = _mlp_tensors(config, "fp4" if config.fp4 else "matrix", parts=None)
    yield from routed_experts("experts", experts, mine, *expert)


def _mlp_tensors(config: Config, held_as: Literal["matrix", "fp4"], parts: tuple[range, ...] | None) -> Entries:
    hidden, width = config.hidden_size, config.intermediate_size
    yield "w1.weight", Entry((width, hidden), held_as, 0, parts)
    yield "w3.weight", Entry((width, hidden), held_as, 0, parts)
    yield "w2.weight", Entry((hidden, width), held_as, 1, parts)


class MixtureOfExperts:
    def __init__(self, ctx: Context, weights: Weights, prefix: str, layer: int) -> None:
        config, is_hashed = ctx.config, layer < ctx.config.num_hash_layers
        self.ops, self.groups = ctx.mixture, ctx.groups
        self.gate = Gate(
            matrix=weights.tensor(f"{prefix}.gate.weight"),
            bias=None if is_hashed else weights.tensor(f"{prefix}.gate.bias"),
            table=weights.tensor(f"{prefix}.gate.tid2eid") if is_hashed else None,
            top_k=config.num_experts_per_tok,
            normalise=config.norm_topk_prob,
            scale=config.routed_scaling_factor,
        )
        shared = weights.matrices(lambda: read_mlp(weights, f"{prefix}.shared_experts", GATE_UP_DOWN))
        self.shared = Mlp(*map(ctx.dense.pack, shared))
        mine = ExpertShare.of(ctx.groups, config.n_routed_experts, config.intermediate_size, config.fp8).numbers

        def read_stacks() -> Mlp:
            each = (read_mlp(weights, f"{prefix}.experts.{number}", GATE_UP_DOWN) for number in mine)
            return self.ops.pack(Mlp(*stack(each, len(mine))), weights.dtype)

        gate_up, down = map(ctx.dense.pack, weights.keep(read_stacks))
        self.experts = Experts(gate_up, down, mine.start)

    def __call__(self, x: Activations, tokens: torch.Tensor, batch: Batch) -> torch.Tensor:
        if self.groups.data.size == 1:
            mixed = self.ops.mix(x, tokens, batch.positions, self.gate, self.experts, self.shared)
            return self.groups.tensor.all_reduce(mixed)
        dispatch = Dispatch(self.groups, batch)
        everyones = dispatch.activations(x), dispatch.integers("tokens", tokens, 0), dispatch.positions()
        routed = self.ops.mix(*everyones, self.gate, self.experts, shared=None)
        return dispatch.combine(routed, self.ops.mlp(x, self.shared))
