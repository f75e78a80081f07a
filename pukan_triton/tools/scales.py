"""Choosing the scale, by the condition number of the features on the data."""

import dataclasses
import math
import warnings
from typing import Any

import torch
from torch import Tensor

from ..bases import BASES
from ..fitting import least_squares
from ..grid import Domain, Grid
from ..grid.ranges import as_tensor, robust_range, widened_where_constant

CONDITION_LIMIT = 3e3
_BINS = 16  # for each spacing: rows that share a bin count as their mean
_BLOCK = 256  # centres
_OUTSIDE = 8  # spacings beyond the domain that have bins of their own


def scale_interval(
    num_centers: int, *, basis: str = "gaussian", x: Any = None, domain: Domain | None = None
) -> tuple[float, float]:
    """The useful scales (low, high), in grid spacings; divide by num_centers - 1 for the paper's eps.

    At `low` a profile has fallen to 1/e at the next centre. At `high` the worst input's feature matrix on x, (*, I),
    has condition number 3000. Without x, `high` is 2 for the Gaussian and comes from even points for the others.

    Args:
        num_centers, basis: the layer's.
        x: a sample of the layer's inputs, as a tensor, an array or a DataFrame.
        domain: the layer's. None is (0, 1) if x lies inside that, and otherwise each column's range, as for a layer.
    """
    if x is not None:
        x = as_tensor(x)
        x = x.unsqueeze(1) if x.dim() == 1 else x
        if x.dim() == 0 or not x.numel() or not x.isfinite().all():
            raise ValueError("x must hold at least one row, and no NaN or infinity")
        least, most = robust_range(x.detach().flatten(0, -2))
        if domain is None and not (least.min() >= 0 and most.max() <= 1):
            domain = torch.stack(widened_where_constant(least, most), 1)
    grid = Grid.create(1 if x is None else x.shape[-1], num_centers, basis, domain=None if x is None else domain)
    low, high = BASES[basis].lowest_scale, BASES[basis].highest_scale
    if high is not None and (x is None or not BASES[basis].has_scale):
        return low, high
    points, counts = binned(torch.linspace(0, 1, 50 * num_centers).unsqueeze(1) if x is None else x, grid)

    def too_wide(scale: float) -> Tensor:
        return conditions(points, counts, dataclasses.replace(grid, scale=scale)) > CONDITION_LIMIT

    if columns := too_wide(low).nonzero().flatten().tolist():
        message = f"columns {columns} of x leave centres unused at every scale: fit the domain, or use fewer centres"
        warnings.warn(message, stacklevel=2)
        return low, low
    good, bad = low, 1e3
    while bad > 1.001 * good:
        middle = math.sqrt(good * bad)
        good, bad = (good, middle) if too_wide(middle).any() else (middle, bad)
    return low, good


def binned(x: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """x as a few weighted points for each input, (bins, I) twice, so that no later cost grows with its rows."""
    (lo, hi), last = grid.bounds(), grid.num_centers - 1
    counts = torch.zeros((last + 2 * _OUTSIDE) * _BINS + 1, x.shape[-1], dtype=torch.float64, device="cpu")
    sums = torch.zeros_like(counts)
    for rows in x.detach().reshape(-1, x.shape[-1]).split(4096):
        rows = least_squares.on_host(rows)
        bins = (((rows - lo) / (hi - lo) * last + _OUTSIDE) * _BINS).clamp(0, len(counts) - 1).long()
        counts.scatter_add_(0, bins, torch.ones_like(rows))
        sums.scatter_add_(0, bins, rows)
    return sums / counts.clamp(min=1), counts


def conditions(points: Tensor, counts: Tensor, grid: Grid) -> Tensor:
    """Each input's condition number; infinite past 1e7, where its square is lost in float64.

    Distant centres do not interact, so a long grid is taken a block at a time, at a cost that is linear in its length.
    """
    (lo, hi), last, size = grid.bounds(), grid.num_centers - 1, min(grid.num_centers, _BLOCK)
    spacing, final, eigenvalues = (hi - lo) / last, grid.num_centers - size, []
    for first in (*range(0, final, size - 1), final):
        block = grid.on_range(lo + first * spacing, hi - (final - first) * spacing, num_centers=size)
        start, stop = ((centre + _OUTSIDE) * _BINS for centre in (first, first + size - 1))
        bins = slice(start if first else None, stop if first < final else None)
        (normal,) = least_squares.gram(points[bins], counts[bins], least_squares.features_of(block), [], size)
        eigenvalues.append(torch.linalg.eigvalsh(normal))
    least, most = torch.cat(eigenvalues, 1).aminmax(dim=1)
    return torch.where(least > 1e-14 * most, (most / least).sqrt(), torch.inf)
