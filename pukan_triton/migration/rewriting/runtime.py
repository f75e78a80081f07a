"""What a rewritten layer calls. `dtype` is always the one that the layer's own code gave."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import modes, ops
from ...bases import KNOTTED
from ...functional import stacked
from ...grid import GridTable


def contracted(z: Tensor, weight: Tensor, knots: Any, basis: str | None, dtype: torch.dtype, *branch: Any) -> Tensor:
    """(rows, O), from z (rows, I) and a weight (O, I, G); or with no basis, a weight (O, I).

    `branch` is the weight of a SiLU branch and a bias, each in that dtype or None.
    """
    if basis is None:
        return _in_dtype(dtype, F.linear, z, weight)
    return _in_dtype(dtype, _layer, z, weight, GridTable(knots, KNOTTED[basis], weight.shape[2]), *branch)


def _layer(z: Tensor, weight: Tensor, grid: GridTable, base_weight: Any = None, bias: Any = None) -> Tensor:
    parameters = [x if x is None else x.contiguous() for x in (weight, base_weight, bias)]
    return stacked(z, [grid], parameters, "auto")


def grouped(z: Tensor, weight: Tensor, knots: Any, basis: str | None, dtype: torch.dtype) -> Tensor:
    """`contracted` for each group, along the first axis."""
    tables = [None] * len(weight) if knots is None else knots.unbind()
    return torch.stack(
        [contracted(*group, basis, dtype) for group in zip(z.unbind(), weight.unbind(), tables, strict=True)]
    )


def convolved(z: Tensor, weight: Tensor, knots: Tensor, basis: str, dtype: torch.dtype, settings: tuple) -> Tensor:
    grid = GridTable(knots, KNOTTED[basis], weight.shape[2])
    return _in_dtype(dtype, ops.convolve, z, weight, grid, "auto", *settings).contiguous()


def features(z: Tensor, knots: Tensor, basis: str, count: int, dtype: torch.dtype) -> Tensor:
    like = ops.weight_like(knots, z.shape[1], count)
    return _in_dtype(dtype, ops.features, z, like, GridTable(knots, KNOTTED[basis], count), "auto")


def _in_dtype(dtype: torch.dtype, function: Callable, z: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    """z is never rounded, since it is a place among the knots."""
    lowered = modes.autocast_dtype(z)
    if lowered == dtype or (lowered is None and z.dtype == weight.dtype == dtype):
        return function(z, weight, *rest)
    wide = torch.promote_types(z.dtype, dtype)
    with modes.without_autocast(z):
        return function(z.to(wide), weight.to(wide), *rest).to(dtype)


def mixed(weight: Tensor, mix: Tensor) -> Tensor:
    """A weight for the layer's polynomials as one for the kernels'."""
    # A product with so few columns is twice as fast on several rows at once.
    together = next(count for count in (4, 2, 1) if weight.shape[0] % count == 0)
    with modes.without_autocast(weight):
        rows = weight.to(mix.dtype).reshape(-1, together * weight.shape[1])
        blocks = torch.eye(together, dtype=mix.dtype, device=mix.device).view(together, 1, -1, 1) * mix.unsqueeze(1)
        return F.linear(rows, blocks.view(-1, rows.shape[1])).view(-1, mix.shape[0])


def coefficients(from_values: Tensor, values: Tensor, dtype: torch.dtype) -> Tensor:
    with modes.without_autocast(values):
        return (from_values @ values.to(from_values.dtype)).to(dtype)


def with_item(tensor: Tensor, index: Any, value: Any) -> Tensor:
    tensor = tensor.clone()
    tensor[index] = value
    return tensor
