"""Fused linear layers: several projections of one input, computed by one GEMM."""

from collections.abc import Sequence

import torch

from baton_kernels.arithmetic import ceil_div, round_up
from baton_kernels.gemm.interface import WEIGHT_BLOCK, Activations, GemmOps, Weight
from baton_workers.models.loading.weights import WeightLoader
from baton_workers.models.quant.base import Unquantized
from baton_workers.parallel.sequence import ResidualLayout, SequenceParallelLayout


def concat_rows(weights: Sequence[Weight]) -> Weight:
    """Concatenate matrices of one format. All but the last must be padded to the format's row alignment."""
    scales = [weight.scales for weight in weights if weight.scales is not None]
    return Weight(torch.cat([weight.values for weight in weights]), torch.cat(scales) if scales else None)


def split_rows(weight: Weight, count: int) -> list[Weight]:
    if weight.scales is None:
        return [Weight(values) for values in weight.values.chunk(count)]
    return [Weight(*pair) for pair in zip(weight.values.chunk(count), weight.scales.chunk(count), strict=True)]


class FusedLinear:
    """One GEMM computes the outputs whose matrices are quantized, and another those whose matrices are not.

    `outputs` maps the name of each output to the modules under `prefix` that compute it. An output with several
    modules is the concatenation of their results, so they must be unquantized, which needs no padding between them.
    """

    def __init__(self, gemm: GemmOps, weights: WeightLoader, prefix: str, outputs: dict[str, list[str]]) -> None:
        self.gemm, self.names = gemm, list(outputs)
        quantized: dict[str, list[str]] = {}
        unquantized: dict[str, list[str]] = {}
        for name, modules in outputs.items():
            matrices = [f"{prefix}.{module}.weight" for module in modules]
            (unquantized if isinstance(weights.format_of(matrices[0]), Unquantized) else quantized)[name] = matrices
        # For each GEMM, its weight and the columns of its result that belong to each output.
        self.gemms = [_fuse(gemm, weights, group) for group in (quantized, unquantized) if group]
        weight, columns = self.gemms[0]
        is_unpadded = len(weight.values) == sum(part.stop - part.start for part in columns.values())
        self.is_contiguous = len(self.gemms) == 1 and is_unpadded

    def __call__(self, x: Activations) -> dict[str, torch.Tensor]:
        return self._by_name([self.gemm.linear(x, weight) for weight, _ in self.gemms])

    def partials(self, x: Activations) -> dict[str, torch.Tensor]:
        """Each output as split-K partials [splits, tokens, N], for a kernel that sums them as it reads."""
        return self._by_name(self.gemm.linear_partials(x, [weight for weight, _ in self.gemms]))

    def gathered_partials(self, x: Activations, layout: ResidualLayout) -> dict[str, torch.Tensor]:
        """`partials` for all tokens, from this rank's rows in `layout`. Gathered results have a single split."""
        if not isinstance(layout, SequenceParallelLayout):
            return self.partials(x)
        with_dtypes = zip(self.gemms, (x.values.dtype, torch.float32), strict=False)  # as in `linear_partials`
        results = [self.gemm.linear(x, weight, dtype) for (weight, _), dtype in with_dtypes]
        return self._by_name([layout.gather(result)[None] for result in results])

    def concatenated(self, x: Activations) -> torch.Tensor:
        """All outputs in one tensor, in the order in which they were given."""
        if self.is_contiguous:
            return self.gemm.linear(x, self.gemms[0][0])
        results = self(x)
        return torch.cat([results[name] for name in self.names], 1)

    def _by_name(self, results: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        by_gemm = zip(results, self.gemms, strict=True)
        return {name: result[..., part] for result, (_, columns) in by_gemm for name, part in columns.items()}


class SeparableLinear:
    """Several projections of one input, which can also be computed one at a time, with the same bits.

    They share a GEMM only if they are block-fp8 on a GPU. How an unquantized GEMM splits K depends on its width, and
    the rows of a matrix that was packed for the CPU cannot be sliced.
    """

    def __init__(
        self, gemm: GemmOps, weights: WeightLoader, prefix: str, modules: dict[str, str], device: torch.device
    ) -> None:
        matrices = {name: f"{prefix}.{module}.weight" for name, module in modules.items()}
        is_fp8 = all(weights.format_of(matrix).fp8_activations for matrix in matrices.values())
        self.gemm, self.fused = gemm, None
        if is_fp8 and device.type == "cuda":
            self.fused = FusedLinear(gemm, weights, prefix, {name: [module] for name, module in modules.items()})
            ((weight, columns),) = self.fused.gemms
            self.weights = {name: _block_fp8_rows(weight, part) for name, part in columns.items()}
        else:
            self.weights = {name: gemm.pack(weights.matrix(matrix)) for name, matrix in matrices.items()}

    def __call__(self, x: Activations) -> dict[str, torch.Tensor]:
        return self.fused(x) if self.fused else {name: self.output(name, x) for name in self.weights}

    def output(self, name: str, x: Activations) -> torch.Tensor:
        return self.gemm.linear(x, self.weights[name])


def _block_fp8_rows(weight: Weight, rows: slice) -> Weight:
    assert weight.scales is not None
    return Weight(weight.values[rows], weight.scales[rows.start // WEIGHT_BLOCK : ceil_div(rows.stop, WEIGHT_BLOCK)])


def _fuse(gemm: GemmOps, weights: WeightLoader, outputs: dict[str, list[str]]) -> tuple[Weight, dict[str, slice]]:
    matrices = [matrix for group in outputs.values() for matrix in group]
    weight_format = weights.format_of(matrices[0])

    def build() -> list[Weight]:
        *earlier, last = map(weights.read, matrices)
        return [concat_rows([*(weight_format.pad(weight, 0) for weight in earlier), last])]

    columns, start = {}, 0
    for name, group in outputs.items():
        rows = sum(weights.manifest[matrix].shard_shape[0] for matrix in group)
        columns[name] = slice(start, start + rows)
        start += round_up(rows, weight_format.row_alignment)
    return gemm.pack(*weights.matrices(["+".join(matrices)], build)), columns
