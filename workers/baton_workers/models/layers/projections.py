"""Matrix products that attention layers share."""

import torch

from baton_kernels.dense.interface import Activations, DenseOps, Weight
from baton_workers.models.loading.weights import join_rows, pad_to_blocks


class Projections:
    """Several products of one input, computed as one for the fp8 matrices and one for the others."""

    def __init__(self, dense: DenseOps, matrices: dict[str, Weight]) -> None:
        self.dense, self.names = dense, list(matrices)
        fp8 = {name: weight for name, weight in matrices.items() if weight.scales is not None}
        others = {name: weight for name, weight in matrices.items() if weight.scales is None}
        self.products = [_product(dense, kind) for kind in (fp8, others) if kind]
        rows = sum(len(weight.values) for weight in matrices.values())
        self.gapless = len(self.products) == 1 and len(self.products[0][0].values) == rows

    def __call__(self, x: Activations) -> dict[str, torch.Tensor]:
        results = [(self.dense.linear(x, weight), columns) for weight, columns in self.products]
        return {name: result[:, place] for result, columns in results for name, place in columns.items()}

    def parts(self, x: Activations) -> dict[str, torch.Tensor]:
        """Each result as parts [parts, tokens, out], for a kernel that adds them up as it reads."""
        results = self.dense.linear_parts(x, [weight for weight, _ in self.products])
        products = zip(results, self.products, strict=True)
        return {name: result[..., place] for result, (_, columns) in products for name, place in columns.items()}

    def joined(self, x: Activations) -> torch.Tensor:
        """The results side by side, in the order of the matrices."""
        if self.gapless:
            return self.dense.linear(x, self.products[0][0])
        results = self(x)
        return torch.cat([results[name] for name in self.names], 1)


def _product(dense: DenseOps, matrices: dict[str, Weight]) -> tuple[Weight, dict[str, slice]]:
    """The matrices as one, and the columns of its result that are each one's."""
    last = list(matrices)[-1]
    parts, columns, start = [], {}, 0
    for name, weight in matrices.items():
        part = weight if name == last else pad_to_blocks(weight, 0)
        parts.append(part)
        columns[name] = slice(start, start + len(weight.values))
        start += len(part.values)
    return dense.pack(join_rows(parts)), columns
