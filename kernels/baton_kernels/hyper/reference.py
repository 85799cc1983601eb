"""Hyper-connections in plain torch: the CPU path, and the definition of the kernels.

They are computed in float64 and rounded once, so that a token's result is the same in any batch.
"""

import torch
import torch.nn.functional as F

from baton_kernels.cache.reference import wide_dtype
from baton_kernels.hyper.interface import Connection, Shares

COLUMN_SUMS, ROW_SUMS = 1, 2  # the dimension of [tokens, n, n] that each runs along


class TorchHyper:
    name = "torch"

    def read(self, streams: torch.Tensor, connection: Connection) -> tuple[torch.Tensor, Shares]:
        wide, count = streams.to(wide_dtype(streams.device)), streams.shape[1]
        read, write, mix = _logits(wide, connection, [count, count, count * count])
        mix = mix.unflatten(1, (count, count)).softmax(2) + connection.eps
        for dim in [COLUMN_SUMS] + [ROW_SUMS, COLUMN_SUMS] * (connection.sinkhorn_rounds - 1):
            mix /= mix.sum(dim, keepdim=True).add_(connection.eps)
        shares = Shares((2 * write.sigmoid()).float(), mix.float())
        return _weighted(wide, read, connection).to(streams.dtype), shares

    def write(self, streams: torch.Tensor, y: torch.Tensor, shares: Shares) -> torch.Tensor:
        wide = wide_dtype(streams.device)
        mixed = shares.mix.to(wide).mT @ streams.to(wide)
        return (mixed + shares.write.to(wide)[..., None] * y[:, None]).to(streams.dtype)

    def merge(self, streams: torch.Tensor, connection: Connection) -> torch.Tensor:
        wide = streams.to(wide_dtype(streams.device))
        (read,) = _logits(wide, connection, [streams.shape[1]])
        return _weighted(wide, read, connection).to(streams.dtype)


def _logits(streams: torch.Tensor, connection: Connection, sizes: list[int]) -> list[torch.Tensor]:
    flat = streams.flatten(1)
    products = F.linear(F.rms_norm(flat, flat.shape[1:], eps=connection.norm_eps), connection.matrix.to(flat.dtype))
    kinds = zip(products.split(sizes, 1), connection.scale, connection.base.split(sizes), strict=True)
    return [product * scale + base for product, scale, base in kinds]


def _weighted(streams: torch.Tensor, logits: torch.Tensor, connection: Connection) -> torch.Tensor:
    return ((logits.sigmoid() + connection.eps)[..., None] * streams).sum(1)
