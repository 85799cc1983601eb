"""Our fast back end: how a step's tokens, heads and rows are shared among the blocks of `hopper_kernel`."""

import math

import torch
import triton

from baton_kernels.attention import hopper_kernel
from baton_kernels.attention.support import HOPPER, LATENT_DIM, processors, require_card, require_rows, split_count
from baton_kernels.batch import Batch
from baton_kernels.layout import PAGE_SIZE, LayerCache
from baton_kernels.spec import AttentionSpec
from baton_kernels.workspace import Request, Workspace

MOST_SPLITS = 1 << hopper_kernel.SPLIT_LEVELS.value
WIDEST_BLOCK = 64  # heads


class HopperAttention:
    """Serves decode and prefill."""

    name = "baton"

    def __init__(self, spec: AttentionSpec, workspace: Workspace) -> None:
        require_card(self.name, spec, HOPPER)
        require_rows(self.name, spec, "fp8")
        self.scale, self.workspace = spec.scale * math.log2(math.e), workspace
        self.processors = processors(spec.device)
        results = self.processors * WIDEST_BLOCK
        self.scratch: list[Request] = [((results, LATENT_DIM), torch.float32), ((results,), torch.float32)]
        workspace.reserve(self.name, *self.scratch)

    def __call__(self, q: torch.Tensor, cache: LayerCache, batch: Batch, slots: torch.Tensor | None) -> torch.Tensor:
        tokens, heads, _ = q.shape
        out = q.new_empty((tokens, heads, LATENT_DIM))
        if not tokens:
            return out
        source, top_k = (cache.latent_table, 0) if slots is None else (slots.contiguous(), slots.shape[1])
        block = min(WIDEST_BLOCK, max(8, triton.next_power_of_2(heads)))
        if tokens * heads <= 256:
            block = min(block, 16)
        tasks = tokens * triton.cdiv(heads, block)
        # Blocks that share a task wait for each other, so all of them must fit on the card at once.
        most = min(MOST_SPLITS, triton.cdiv(top_k or batch.max_context, PAGE_SIZE))
        splits = split_count(tasks, self.processors, most)
        partials, logs = self.workspace.take(self.name, *self.scratch)
        hopper_kernel.attend[(tasks * splits,)](
            q, cache.latents, source, batch.positions, batch.sequences, out, partials, logs, self.workspace.counters,
            q.stride(0), q.stride(1), source.stride(0), self.scale, splits,
            heads, top_k, block, 2, 1 if block == 64 else 4, 8, int(block < 64), 1, 0, 1, launch_pdl=True, num_warps=4 if block <= 16 else 8,
        )  # fmt: skip
        return out
