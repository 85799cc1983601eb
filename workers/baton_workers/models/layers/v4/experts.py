"""V4's mixture of experts. A rank of the expert group holds whole routed experts, and the shared one is split."""

from typing import Literal

import torch

from baton_kernels.batch import Batch
from baton_kernels.dense.interface import WEIGHT_BLOCK, Activations, Experts
from baton_kernels.mixture.interface import Gate
from baton_workers.models.layers.mlp import keep_stack, read_mlp
from baton_workers.models.layers.v4.config import Config
from baton_workers.models.layers.v4.context import Context
from baton_workers.models.loading.manifest import Entries, Entry, ExpertShare, share, under
from baton_workers.models.loading.weights import Weights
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
    yield from under("shared_experts", _mlp_tensors(config, "matrix", (columns,), routed=False))
    mine = ExpertShare.of(groups, experts, config.intermediate_size, config.fp8)
    for expert in range(experts):
        parts = mine.parts(expert)
        yield from under(f"experts.{expert}", _mlp_tensors(config, "fp4" if config.fp4 else "matrix", parts, True))


def _mlp_tensors(
    config: Config, held_as: Literal["matrix", "fp4"], parts: tuple[range, ...] | None, routed: bool
) -> Entries:
    hidden, width = config.hidden_size, config.intermediate_size
    yield "w1.weight", Entry((width, hidden), held_as, 0, parts, routed)
    yield "w3.weight", Entry((width, hidden), held_as, 0, parts, routed)
    yield "w2.weight", Entry((hidden, width), held_as, 1, parts, routed)


class MixtureOfExperts:
    def __init__(self, ctx: Context, weights: Weights, prefix: str, layer: int) -> None:
        config, is_hashed = ctx.config, layer < ctx.config.num_hash_layers
        self.ops, self.groups, self.limit = ctx.mixture, ctx.groups, config.swiglu_limit
        self.gate = Gate(
            matrix=weights.tensor(f"{prefix}.gate.weight"),
            bias=None if is_hashed else weights.tensor(f"{prefix}.gate.bias"),
            table=weights.tensor(f"{prefix}.gate.tid2eid") if is_hashed else None,
            top_k=config.num_experts_per_tok,
            normalise=config.norm_topk_prob,
            scale=config.routed_scaling_factor,
        )
        shared = weights.matrices(lambda: read_mlp(weights, f"{prefix}.shared_experts", GATE_UP_DOWN))
        self.shared_gate_up, self.shared_down = map(ctx.dense.pack, shared)
        mine = ExpertShare.of(ctx.groups, config.n_routed_experts, config.intermediate_size, config.fp8).numbers
        gate_up, down = keep_stack(weights, [f"{prefix}.experts.{number}" for number in mine], GATE_UP_DOWN)
        self.experts = Experts(gate_up, down, mine.start)

    def __call__(self, x: Activations, tokens: torch.Tensor, batch: Batch) -> torch.Tensor:
        dispatch = Dispatch(self.groups, batch)
        everyones = dispatch.activations(x)
        choices = self.ops.route(everyones, dispatch.integers("tokens", tokens, 0), dispatch.positions(), self.gate)
        routed = self.ops.experts(everyones, choices, self.experts, self.limit)
        shared = self.ops.mlp(x, self.shared_gate_up, self.shared_down, self.limit)
        if self.groups.data.size > 1:
            return dispatch.combine(routed, shared)
        if self.groups.experts == self.groups.tensor:
            return self.groups.tensor.all_reduce(routed + shared)
        return self.groups.experts.all_reduce(routed) + self.groups.tensor.all_reduce(shared)
