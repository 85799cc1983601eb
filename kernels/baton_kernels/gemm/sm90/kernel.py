"""The SM90 block-fp8 GEMM's entry point, launcher and supported shapes. `__init__.py` explains its tiling."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor as TmaDescriptor

from baton_kernels.arithmetic import ceil_div
from baton_kernels.common import pdl
from baton_kernels.common.tma import allocate_barriers, tma_descriptor
from baton_kernels.gemm.activations import GROUP, GemmOperand
from baton_kernels.gemm.interface import WEIGHT_BLOCK, Weight
from baton_kernels.gemm.sm90.consumer import consumer
from baton_kernels.gemm.sm90.pipeline import (
    BLOCK_M,
    MAX_N_TILES,
    STAGES,
    TILE_ROWS,
    WARPGROUP_M,
    WARPGROUP_ROWS,
    Pipeline,
)
from baton_kernels.gemm.sm90.producer import GATHER_WARPS, producer
from baton_kernels.gemm.sm90.scheduler import GroupedSchedule

FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit(do_not_specialize=["m", "n", "k_blocks"])
def _gemm_sm90(
    x: TmaDescriptor, x_scales: gl.tensor, sources: gl.tensor, w: TmaDescriptor, w_scales: gl.tensor,
    out: TmaDescriptor, out_scales: gl.tensor, table: gl.tensor, counter: gl.tensor, m: gl.tensor, n: gl.tensor,
    k_blocks: gl.tensor, scale_stride: gl.tensor, out_scale_stride: gl.tensor, swiglu_limit: gl.tensor,
    GATED: gl.constexpr,
) -> None:  # fmt: skip
    smem_x = gl.allocate_shared_memory(w.dtype, [2 * STAGES, WARPGROUP_M, GROUP], w.layout)
    smem_w = gl.allocate_shared_memory(w.dtype, [2 * STAGES, GROUP, GROUP], w.layout)
    staging = gl.allocate_shared_memory(out.dtype, [2, WARPGROUP_M, GROUP], out.layout)
    row_scales = gl.allocate_shared_memory(gl.float32, [STAGES, BLOCK_M], FLAT)
    block_scales = gl.allocate_shared_memory(gl.float32, [2 * STAGES, 1], FLAT)
    packed_tiles = gl.allocate_shared_memory(gl.int32, [STAGES, 1], FLAT)
    full, empty = allocate_barriers(STAGES, 1), allocate_barriers(STAGES, 2)
    hopper.fence_async_shared()
    pipeline = Pipeline(smem_x, smem_w, row_scales, block_scales, packed_tiles, full, empty)
    shape = m, n, k_blocks, scale_stride
    pdl.wait_and_launch_dependents()
    gl.warp_specialize(
        [
            (consumer, (out, out_scales, out_scale_stride, staging, pipeline, n, k_blocks, swiglu_limit, GATED, 0)),
            (consumer, (out, out_scales, out_scale_stride, staging, pipeline, n, k_blocks, swiglu_limit, GATED, 1)),
            (producer, (x, x_scales, sources, w, w_scales, counter, pipeline, shape, table, GATED)),
        ],
        worker_num_warps=[4, 1 if sources is None else GATHER_WARPS],
        worker_num_regs=[232, 40],
    )


def supports(weight: Weight, dtype: torch.dtype) -> bool:
    """Whether the kernel takes `weight`. TMA needs rows that are a multiple of 16 bytes."""
    n, k = weight.values.shape[-2:]
    fits = n % 8 == 0 and k % WEIGHT_BLOCK == 0 and count_output_tiles(1, n) <= MAX_N_TILES.value
    return weight.scales is not None and dtype == torch.bfloat16 and fits


def count_output_tiles(m: int, n: int) -> int:
    return ceil_div(m, TILE_ROWS) * ceil_div(n, 2 * WEIGHT_BLOCK)


class Sm90Gemm:
    """An instance serves one CUDA stream. Its launches share the tile counter, so two must never run concurrently."""

    def __init__(self, device: torch.device, num_sms: int) -> None:
        self._num_sms = num_sms
        self._counter = torch.zeros(1, dtype=torch.int32, device=device)

    def __call__(
        self, x: GemmOperand, weight: Weight, out: GemmOperand, schedule: GroupedSchedule | None = None,
        sources: torch.Tensor | None = None, swiglu_limit: float | None = None,
    ) -> GemmOperand:  # fmt: skip
        """Fill `out` with the GEMM's result. If `out` is quantized, SwiGLU is applied to the result's two halves first.

        A `schedule` makes it a grouped GEMM over a stack of experts. `sources` gives the row of `x` for each row of
        `out`, if they differ.
        """
        m, (n, k) = len(out.values), weight.values.shape[-2:]
        _gemm_sm90[(self._num_sms,)](
            tma_descriptor(x.values, WARPGROUP_ROWS, WEIGHT_BLOCK) if sources is None else x.values, x.scales, sources,
            tma_descriptor(weight.values.view(-1, k), WEIGHT_BLOCK, WEIGHT_BLOCK), weight.scales,
            tma_descriptor(out.values, WARPGROUP_ROWS, WEIGHT_BLOCK), out.scales, schedule.table if schedule else None,
            self._counter, m, n, k // WEIGHT_BLOCK, x.scale_stride, out.scale_stride, swiglu_limit,
            out.scales is not None, launch_pdl=True,
        )  # fmt: skip
        return out
