"""A network that reads only some columns of x."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..grid.ranges import as_tensor
from ..layer import PUKANLayer
from ..network import PUKAN


class PrunedPUKAN(PUKAN):
    """A `PUKAN` that reads only the columns `inputs` of x. It takes rows of the original width, or those columns alone.

    Args:
        layers: the network's, of which the first has one input for each of `inputs`.
        inputs: the columns that are used.
        original_width: the number of columns that x has.
    """

    inputs: Tensor

    def __init__(self, layers: Sequence[PUKANLayer], inputs: Sequence[int], original_width: int) -> None:
        nn.Module.__init__(self)
        self.layers, self.original_width = nn.ModuleList(layers), original_width
        # With every column used, checkpoints are those of a plain PUKAN.
        columns = torch.tensor(inputs, device=layers[0].weight.device)
        self.register_buffer("inputs", columns, persistent=len(inputs) < original_width)

    def used_columns(self, x: Any) -> Any:
        is_whole = getattr(x, "shape", ())[-1:] == (self.original_width,)
        return x[..., self.inputs.to(x.device)] if is_whole and len(self.inputs) < self.original_width else x

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(self.used_columns(x))

    def fit_domain(self, x: Any) -> PUKAN:
        return super().fit_domain(self.used_columns(as_tensor(x)))

    def refine(self, num_centers: int, x: Tensor | None = None, *, tolerance: float = 1e-2) -> PUKAN:
        return super().refine(num_centers, None if x is None else self.used_columns(as_tensor(x)), tolerance=tolerance)


def columns_read(model: PUKAN) -> list[int]:
    return model.inputs.tolist() if isinstance(model, PrunedPUKAN) else list(range(model.widths[0]))
