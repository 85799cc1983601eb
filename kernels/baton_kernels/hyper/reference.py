"""Hyper-connections in plain torch: the CPU path, and the definition of the kernels.

They are computed in float64 and rounded once, so that a token's result is the same in any batch.
"""

import torch
import torch.nn.functional as F

from baton_kernels.cache.reference import wide_dtype
from baton_kernels.dense.interface import Activations
from baton_kernels.dense.reference import TorchDense
from baton_kernels.hyper.interface import Connection, Residual

COLUMN_SUMS, ROW_SUMS = 1, 2  # the dimension of [tokens, n, n] that each runs along


class TorchHyper:
    name = "torch"

    def advance(
        self, residual: Residual, y: torch.Tensor | None, connection: Connection
    ) -> tuple[Residual, Activations]:
        streams = residual.streams if y is None else _written(residual, y, connection)
        wide, norm = streams.to(wide_dtype(streams.device)), connection.norm
        logits = _logits(wide, connection)
        x = ((logits[:, : streams.shape[1], None].sigmoid() + connection.eps) * wide).sum(1)
        return Residual(streams, logits), TorchDense().rms_norm(x.to(streams.dtype), norm.weight, norm.eps)


def _written(residual: Residual, y: torch.Tensor, connection: Connection) -> torch.Tensor:
    (streams, logits), count = residual, residual.streams.shape[1]
    assert logits is not None
    _, write, mix = logits.split([count, count, count * count], 1)
    mix = mix.unflatten(1, (count, count)).softmax(2) + connection.eps
    for dim in [COLUMN_SUMS] + [ROW_SUMS, COLUMN_SUMS] * (connection.sinkhorn_rounds - 1):
        mix /= mix.sum(dim, keepdim=True).add_(connection.eps)
    write, mix = (shares.float().to(logits.dtype) for shares in (2 * write.sigmoid(), mix))
    return (mix.mT @ streams.to(logits.dtype) + write[..., None] * y[:, None]).to(streams.dtype)


def _logits(streams: torch.Tensor, connection: Connection) -> torch.Tensor:
    flat, count = streams.flatten(1), streams.shape[1]
    products = F.linear(F.rms_norm(flat, flat.shape[1:], eps=connection.norm.eps), connection.matrix.to(flat.dtype))
    kinds = (torch.arange(products.shape[1], device=flat.device) // count).clamp_max(2)
    return products * connection.scale[kinds] + connection.base
