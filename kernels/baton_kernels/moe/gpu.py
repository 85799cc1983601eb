"""The MoE backend for GPUs. It chooses the experts' GEMM by their format and by the average tokens per expert.

- `mxfp4/` takes fp4 experts.
- `gemm/sm90/` takes block-fp8 experts with many tokens each, on Hopper.
- `grouped_gemm.py` takes everything else.
"""

import torch

from baton_kernels.common.device import is_hopper, sm_count
from baton_kernels.gemm.activations import GemmOperand, reduce_and_quantize
from baton_kernels.gemm.gpu import TritonGemm, empty_input, gemm_input
from baton_kernels.gemm.interface import Activations, Weight
from baton_kernels.gemm.sm90 import kernel as sm90
from baton_kernels.gemm.sm90.pipeline import TILE_ROWS, WARPGROUP_ROWS
from baton_kernels.moe import dispatch, grouped_gemm
from baton_kernels.moe.dispatch import MAX_EXPERTS, ExpertLists
from baton_kernels.moe.interface import ExpertWeights, MlpWeights, RouterWeights, TopKOutput
from baton_kernels.moe.mxfp4 import layout as mxfp4_layout
from baton_kernels.moe.mxfp4.gemm import Mxfp4Gemm
from baton_kernels.moe.router import route
from baton_kernels.spec import UnsupportedError

MAX_SMALL_TOKENS = 12  # up to this many tokens per expert, tiles have the small BLOCK_M
MAX_OVERLAP_TOKENS = 64  # up to here neither the shared expert nor the router fills the GPU, so they can overlap


class TritonMoe:
    """With `overlap_shared`, a small batch runs the shared expert beside the routed experts.

    Its gate and up projection then shares the router's launch, and the rest runs on a side stream. A `TritonGemm`
    serves one stream, so the side stream has its own and shares no counter with the caller's.
    """

    name = "triton"
    gemm_class = TritonGemm

    def __init__(self, device: torch.device, overlap_shared: bool) -> None:
        self._num_sms, self._is_hopper, self._gemm = sm_count(device), is_hopper(device), self.gemm_class(device)
        self._side = (torch.cuda.Stream(device), self.gemm_class(device)) if overlap_shared else None
        self._mxfp4_gemm = Mxfp4Gemm(device)
        self._counts = torch.zeros(MAX_EXPERTS + 1, dtype=torch.int32, device=device)

    def pack(self, stacks: MlpWeights, dtype: torch.dtype) -> MlpWeights:
        gate_up, down = (stack.contiguous() for stack in stacks)
        if len(down.values) > MAX_EXPERTS:
            raise UnsupportedError(f"a GPU holds at most {MAX_EXPERTS} of a layer's experts, not {len(down.values)}")
        if down.is_mxfp4:
            if dtype != torch.bfloat16:
                raise UnsupportedError(f"on a GPU, fp4 experts need bfloat16, not {dtype}")
            mxfp4_layout.pack(gate_up, gated=True)
            mxfp4_layout.pack(down, gated=False)
        return MlpWeights(gate_up, down)

    def forward(
        self, x: Activations, router: RouterWeights, experts: ExpertWeights, positions: torch.Tensor,
        token_ids: torch.Tensor | None = None, shared: MlpWeights | None = None,
    ) -> torch.Tensor:  # fmt: skip
        if not (shared and self._side and 0 < len(x.values) <= MAX_OVERLAP_TOKENS):
            addend = self._gemm.mlp(x, *shared, experts.swiglu_limit) if shared else None
            topk = self.route(x, router, experts, positions, token_ids)
            return self.combine(self.experts(x, topk, experts), topk, addend)
        (side_stream, side_gemm), main_stream = self._side, torch.cuda.current_stream()
        gate_up, logits = self._gemm.linear_partials(x, [shared.gate_up, Weight(router.gate)])
        side_stream.wait_stream(main_stream)
        topk = self.route(x, router, experts, positions, token_ids, logits)
        outputs = self.experts(x, topk, experts)
        with torch.cuda.stream(side_stream):  # A graph replays faster if this branch was captured second.
            addend = side_gemm.finish_mlp(gate_up, shared.down, x.values.dtype, experts.swiglu_limit)
        main_stream.wait_stream(side_stream)
        return self.combine(outputs, topk, addend)

    def route(
        self, x: Activations, router: RouterWeights, experts: ExpertWeights, positions: torch.Tensor,
        token_ids: torch.Tensor | None = None, logits: torch.Tensor | None = None,
    ) -> TopKOutput:  # fmt: skip
        """`logits` are the partials of the router's GEMM, if it has already run."""
        block_m = self._block_m(len(x.values) * router.routing.top_k / len(router.gate), experts, x.values.dtype)
        if logits is None:
            logits = self._gemm.float32_partials(x, Weight(router.gate))
        return route(logits, router, experts, positions, token_ids, self._counts, block_m)

    def experts(self, x: Activations, topk: TopKOutput, experts: ExpertWeights) -> torch.Tensor:
        """[rows, hidden], where `ExpertLists.pair_rows` gives each pair's row."""
        values, lists = x.values, topk.dispatch
        gate_up, down, limit = experts.gate_up, experts.down, experts.swiglu_limit
        if not len(values):
            return torch.empty_like(values)
        if down.is_mxfp4:
            activated = self._mxfp4_gemm(values, gate_up, lists, gated=True, swiglu_limit=limit)
            return self._mxfp4_gemm(activated, down, lists, gated=False)
        tokens = gemm_input(x, gate_up)
        if lists.block_m == TILE_ROWS:
            schedule = dispatch.sort_by_expert(lists, align=WARPGROUP_ROWS)
            hidden = empty_input(down, len(schedule.sources), values)
            if self._gemm.fuses_swiglu:
                self._gemm.sm90(tokens, gate_up, hidden, schedule, schedule.sources, limit)
            else:
                both = GemmOperand(values.new_empty(len(schedule.sources), gate_up.values.shape[1]), None)
                self._gemm.sm90(tokens, gate_up, both, schedule, schedule.sources)
                reduce_and_quantize(both.values[None], hidden, gated=True, swiglu_limit=limit)
            out = GemmOperand(values.new_empty(len(schedule.sources), values.shape[1]), None)
            return self._gemm.sm90(hidden, down, out, schedule).values
        partials = self._gate_up_partials(tokens, gate_up, lists, values.dtype)
        hidden = empty_input(down, lists.pair_rows.numel(), values)
        reduce_and_quantize(partials, hidden, gated=True, swiglu_limit=limit)
        return grouped_gemm.down(hidden, down, lists, values.dtype, self._num_sms)

    def combine(self, outputs: torch.Tensor, topk: TopKOutput, addend: torch.Tensor | None = None) -> torch.Tensor:
        return dispatch.combine(outputs, topk, addend) if len(outputs) else outputs

    def _gate_up_partials(self, x: GemmOperand, weight: Weight, lists: ExpertLists, dtype: torch.dtype) -> torch.Tensor:
        """Only the batch-invariant backend uses the model's `dtype`, to which it rounds its one partial."""
        splits = grouped_gemm.choose_splits(weight, lists, self._num_sms)
        return grouped_gemm.gate_up(x, weight, lists, splits, torch.float32, self._num_sms, self._is_hopper)

    def _block_m(self, tokens_per_expert: float, experts: ExpertWeights, dtype: torch.dtype) -> int:
        """The rows in a tile of an expert's list, which also decides the kernel that `experts` launches."""
        if experts.down.is_mxfp4:
            return self._mxfp4_gemm.block_m(tokens_per_expert, experts)
        if tokens_per_expert <= MAX_SMALL_TOKENS:
            return grouped_gemm.SMALL_BLOCK_M
        uses_sm90 = self._is_hopper and sm90.supports(experts.gate_up, dtype) and sm90.supports(experts.down, dtype)
        return TILE_ROWS if uses_sm90 else grouped_gemm.LARGE_BLOCK_M
