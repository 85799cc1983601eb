"""The dense route through torch's fused attention, which every card has."""

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from baton_kernels.batch import Batch
from baton_kernels.spec import AttentionSpec
from baton_kernels.workspace import Workspace

# Not cuDNN, which builds a kernel for every new length.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class SdpaRagged:
    name = "torch-sdpa"

    def __init__(self, spec: AttentionSpec, workspace: Workspace) -> None:
        from torch.nn.attention.bias import causal_lower_right  # imports torch's compiler, which a CPU worker is spared

        self.scale, self.causal = spec.scale, causal_lower_right

    def __call__(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, batch: Batch) -> torch.Tensor:
        out = q.new_empty((*q.shape[:2], v.shape[2]))
        if v.shape[2] < k.shape[2]:  # the fastest kernel wants them equally wide
            v = F.pad(v, (0, k.shape[2] - v.shape[2]))
        counts, contexts = [span.count for span in batch.spans], [span.context for span in batch.spans]
        spans = zip(q.split(counts), k.split(contexts), v.split(contexts), out.split(counts), strict=True)
        with sdpa_kernel(KERNELS):
            for *inputs, result in spans:
                queries, keys, values = (x.transpose(0, 1)[None] for x in inputs)
                mask = self.causal(queries.shape[2], keys.shape[2])
                attended = F.scaled_dot_product_attention(queries, keys, values, mask, scale=self.scale)
                result.copy_(attended[0, ..., : out.shape[2]].transpose(0, 1))
        return out
