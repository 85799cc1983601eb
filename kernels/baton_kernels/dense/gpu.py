"""The dense operations on a CUDA card. Against fp8 weights, activations are quantized per token and 128 values."""

import torch

from baton_kernels.dense import narrow, rowwise, wide
from baton_kernels.dense.interface import Experts, Routing, Weight
from baton_kernels.dense.routing import Schedule, route, schedule
from baton_kernels.dense.rowwise import Rows

# The wide product takes over beyond this average of rows an expert, or with work for this share of the card.
WIDE_EXPERT_ROWS = 16
WIDE_SHARE = 0.25


def _rows_for(weight: Weight, rows: int, like: torch.Tensor) -> Rows:
    return Rows.empty(rows, weight.values.shape[-1], like, quantized=weight.scales is not None)


def _input(x: torch.Tensor, weight: Weight) -> Rows:
    return Rows(x, None) if weight.scales is None else rowwise.prepare(x, _rows_for(weight, len(x), x))


class TritonDense:
    name = "triton"

    def __init__(self, device: torch.device) -> None:
        card = torch.cuda.get_device_properties(device)
        self._hopper = card.major == 9
        self._multiprocessors = card.multi_processor_count
        self._narrow = narrow.NarrowProduct(device, self._multiprocessors)

    def pack(self, weight: Weight) -> Weight:
        return Weight(weight.values.contiguous(), None if weight.scales is None else weight.scales.contiguous())

    def linear(self, x: torch.Tensor, weight: Weight, dtype: torch.dtype | None = None) -> torch.Tensor:
        if not len(x):
            return x.new_empty(0, len(weight.values), dtype=dtype)
        return self._product(_input(x, weight), weight, dtype or x.dtype)

    def mlp(self, x: torch.Tensor, gate_up: Weight, down: Weight) -> torch.Tensor:
        if not len(x):
            return torch.empty_like(x)
        return self._mlp(_input(x, gate_up), gate_up, down, x)

    def rms_norm(
        self, x: torch.Tensor, weight: torch.Tensor, eps: float, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        return rowwise.rms_norm(x, weight, eps, residual)

    def route(
        self, x: torch.Tensor, gate: torch.Tensor, bias: torch.Tensor | None, routing: Routing
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return route(self.linear(x, Weight(gate), torch.float32), bias, routing)

    def experts(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, experts: Experts) -> torch.Tensor:
        if not len(x):
            return torch.empty_like(x)
        gate_up, down, first, ranks = experts
        count = len(down.values)
        average = ids.numel() / (count * ranks)
        if self._hopper and average > WIDE_EXPERT_ROWS and wide.serves(gate_up, x.dtype) and wide.serves(down, x.dtype):
            plan = schedule(ids, first, count, wide.TILE_ROWS, align=wide.GROUP_ROWS)
        else:
            plan = schedule(ids, first, count, narrow.row_tile(min(len(x), 2 * average)), align=1)
        rows = rowwise.prepare(x, _rows_for(gate_up, plan.rows, x), plan.places)
        return rowwise.combine(self._mlp(rows, gate_up, down, x, plan), plan.places, weights)

    def _is_wide(self, x: Rows, weight: Weight, dtype: torch.dtype, plan: Schedule | None) -> bool:
        if plan:
            return plan.tile == wide.TILE_ROWS
        rows = len(x.values)
        share = wide.count_work(rows, len(weight.values)) / self._multiprocessors
        busy = rows > narrow.ROW_TILES[-1] and share > WIDE_SHARE
        return self._hopper and busy and wide.serves(weight, dtype)

    def _product(self, x: Rows, weight: Weight, dtype: torch.dtype, plan: Schedule | None = None) -> torch.Tensor:
        if self._is_wide(x, weight, dtype, plan):
            out = x.values.new_empty(len(x.values), weight.values.shape[-2], dtype=dtype)
            return wide.product(x, weight, Rows(out, None), plan, self._multiprocessors).values
        if plan or weight.scales is not None:
            return self._narrow(x, weight, dtype, plan)
        if dtype == x.values.dtype:
            return x.values @ weight.values.T
        return torch.mm(x.values, weight.values.T, out_dtype=dtype)

    def _mlp(
        self, x: Rows, gate_up: Weight, down: Weight, like: torch.Tensor, plan: Schedule | None = None
    ) -> torch.Tensor:
        hidden = _rows_for(down, len(x.values), like)
        if self._is_wide(x, gate_up, like.dtype, plan) and wide.serves(down, like.dtype):
            wide.product(x, gate_up, hidden, plan, self._multiprocessors)
        else:
            rowwise.prepare(self._product(x, gate_up, like.dtype, plan), hidden, gated=True)
        return self._product(hidden, down, like.dtype, plan)
