"""The launchers of the hyper-connections' kernels. A small step takes two launches, and a large one up to four."""

import torch

from baton_kernels.arithmetic import ceil_div, next_power_of_2
from baton_kernels.common import pdl
from baton_kernels.common.device import is_hopper, sm_count
from baton_kernels.gemm.activations import empty_activations
from baton_kernels.gemm.interface import Activations
from baton_kernels.hyper_connections import write_sm90
from baton_kernels.hyper_connections.interface import HyperConnectionWeights, ResidualStreams
from baton_kernels.hyper_connections.read import finish_logits, read_shifted, read_streams
from baton_kernels.hyper_connections.write import write_only, write_streams
from baton_kernels.norm.interface import NormWeights
from baton_kernels.spec import UnsupportedError

SMALL_CONFIG, LARGE_CONFIG = (16, 64, 128), (32, 32, 8)  # a tile's tokens and columns, and the maximum number of splits
FINISH_TOKENS = 8  # per CTA of `finish_logits`, which is one warp
WRITE_COLUMNS = 1024  # per CTA of `write_only`


class TritonHyperConnections:
    name = "triton"
    max_small_batch: float = 256  # the most tokens of a small step

    def __init__(self, device: torch.device, streams: int, fp8: bool) -> None:
        if streams not in (2, 4):
            raise UnsupportedError(f"on a GPU, hyper-connections have 2 or 4 streams, not {streams}")
        self._fp8, self._use_pdl = fp8, pdl.is_supported(device)
        self._is_hopper, self._num_sms = is_hopper(device), sm_count(device)

    def write_and_read(
        self, residual: ResidualStreams, y: torch.Tensor | None, connection: HyperConnectionWeights
    ) -> tuple[ResidualStreams, Activations]:
        (new, coefficients), partials = self._write_with_logits(residual, y, connection)
        if len(new) > self.max_small_batch:
            read = self._finish_logits(partials, coefficients, connection, *new.shape[1:])
            return ResidualStreams(new, coefficients), self.read(new, read, connection.norm)
        (tokens, count, hidden), (_, splits, padded_logits), norm = new.shape, partials.shape, connection.norm
        x, targets = empty_activations(tokens, hidden, new, self._fp8)
        read_streams[tokens, 1 + (coefficients is not None)](
            new, partials, connection.scale, connection.base, coefficients, norm.weight, norm.eps, connection.eps,
            connection.sinkhorn_iters, *targets, count, hidden, len(connection.matrix), padded_logits, splits,
            num_warps=8, launch_pdl=self._use_pdl,
        )  # fmt: skip
        return ResidualStreams(new, coefficients), x

    def write(self, residual: ResidualStreams, y: torch.Tensor) -> torch.Tensor:
        old = residual.streams
        (tokens, count, hidden), new = old.shape, old.new_empty(old.shape)
        write_only[tokens, ceil_div(hidden, WRITE_COLUMNS)](
            old, *old.stride()[:2], y, residual.coefficients, new, count, hidden, WRITE_COLUMNS
        )
        return new

    def write_and_read_shifted(
        self, residual: ResidualStreams, y: torch.Tensor | None, read: torch.Tensor, connection: HyperConnectionWeights
    ) -> tuple[ResidualStreams, torch.Tensor, Activations]:
        after, partials = self._write_with_logits(residual, y, connection)
        if len(read) > self.max_small_batch:
            next_read = self._finish_logits(partials, after.coefficients, connection, *after.streams.shape[1:])
            return after, next_read, self.read(after.streams, read, connection.norm)
        (tokens, count, hidden), (_, splits, padded_logits), norm = after.streams.shape, partials.shape, connection.norm
        next_read, (x, targets) = torch.empty_like(read), empty_activations(tokens, hidden, after.streams, self._fp8)
        read_shifted[tokens, 2](
            after.streams, read, norm.weight, norm.eps, *targets, partials, connection.scale, connection.base,
            after.coefficients, next_read, connection.eps, connection.sinkhorn_iters, padded_logits, splits, count,
            hidden, num_warps=8, launch_pdl=self._use_pdl,
        )  # fmt: skip
        return after, next_read, x

    def read(self, streams: torch.Tensor, read: torch.Tensor, norm: NormWeights) -> Activations:
        tokens, count, hidden = streams.shape
        x, targets = empty_activations(tokens, hidden, streams, self._fp8)
        no_logits = None, None, None, None, None, 0.0, 0, 0, 0
        read_shifted[tokens, 1](
            streams, read, norm.weight, norm.eps, *targets, *no_logits, count, hidden,
            num_warps=8, launch_pdl=self._use_pdl,
        )  # fmt: skip
        return x

    def _write_with_logits(
        self, residual: ResidualStreams, y: torch.Tensor | None, connection: HyperConnectionWeights
    ) -> tuple[ResidualStreams, torch.Tensor]:
        """The new streams with their coefficients uninitialized, and the logits' partials [tokens, splits, padded]."""
        old, logit_count = residual.streams, len(connection.matrix)
        tokens, count, hidden = old.shape
        coefficients = old.new_empty((tokens, 1 + count, count), dtype=torch.float32) if logit_count > count else None
        if tokens > self.max_small_batch and y is not None and self._is_hopper and write_sm90.supports(old):
            new, partials = write_sm90.write_with_logits(residual, y, connection.matrix, self._num_sms)
            return ResidualStreams(new, coefficients), partials
        rows, columns, max_splits = SMALL_CONFIG if tokens <= self.max_small_batch else LARGE_CONFIG
        split_columns = columns * ceil_div(hidden, columns * max_splits)
        padded_logits, splits = max(16, next_power_of_2(logit_count + 1)), ceil_div(hidden, split_columns)
        new, partials = old.new_empty(old.shape), old.new_empty((tokens, splits, padded_logits), dtype=torch.float32)
        write_streams[splits, ceil_div(tokens, rows)](
            old, *old.stride()[:2], y, residual.coefficients, new, connection.matrix, partials, tokens, count, hidden,
            logit_count, padded_logits, rows, columns, split_columns, launch_pdl=self._use_pdl,
        )  # fmt: skip
        return ResidualStreams(new, coefficients), partials

    def _finish_logits(
        self, partials: torch.Tensor, coefficients: torch.Tensor | None, connection: HyperConnectionWeights, count: int,
        hidden: int,
    ) -> torch.Tensor:  # fmt: skip
        """Fill `coefficients`, and return the read weights."""
        (tokens, splits, padded_logits), read = partials.shape, partials.new_empty(len(partials), count)
        finish_logits[(ceil_div(tokens, FINISH_TOKENS),)](
            partials, connection.scale, connection.base, read, coefficients, tokens, splits, connection.norm.eps,
            connection.eps, connection.sinkhorn_iters, count, hidden, padded_logits, FINISH_TOKENS,
            num_warps=1, launch_pdl=self._use_pdl,
        )  # fmt: skip
        return read
