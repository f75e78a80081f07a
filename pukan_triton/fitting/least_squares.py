"""Least squares between two bases. An input's edges share its basis, so the fit never touches the outputs."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import ops
from ..functional import table_of
from ..grid import Grid

Features = Callable[[Tensor], Tensor]  # points (M, I) to values (M, I, n), in float64 on the CPU

MAX_FITTED_CENTERS = 4096  # a fit holds centres² numbers for each input, and takes centres³ steps

_CHUNK = 2**22  # feature values held at a time
_EVERYWHERE = 1e-2  # the weight of the whole domain, beside the samples' 1: keeps gaps between them sane
_BEYOND = 1e-9  # the weight of each point outside the domain: keeps the ends from swinging


def features_of(grid: Grid) -> Features:
    def features(points: Tensor) -> Tensor:
        like = points.new_empty(1, points.shape[-1], grid.num_centers)
        return ops.features(points, like, table_of(grid, points.shape[-1], points), "auto")

    return features


def aligned(grid: Grid, num_centers: int, per_spacing: int = 1) -> Grid:
    """A grid with `per_spacing` steps for each of this one's, whose centres include these; the rest pad both ends."""
    lo, hi = grid.bounds()
    steps = (grid.num_centers - 1) * per_spacing
    spare, spacing = num_centers - 1 - steps, (hi - lo) / steps
    return grid.on_range(lo - spare // 2 * spacing, hi + (spare - spare // 2) * spacing, num_centers=num_centers)


def gram(points: Tensor, weights: Tensor, left: Features, rights: Sequence[Features], size: int) -> list[Tensor]:
    """For each input, the weighted sums over points of left times left, then of left times each right."""
    totals: list[Tensor] = []
    step = max(1, _CHUNK // (points.shape[1] * size))
    for chunk, weight in zip(points.split(step), weights.split(step), strict=True):
        values = left(chunk)
        weighted = (values * weight.unsqueeze(-1)).permute(1, 2, 0)
        sums = [weighted @ other.transpose(0, 1) for other in (values, *[right(chunk) for right in rights])]
        totals = [total.add_(more) for total, more in zip(totals, sums, strict=True)] if totals else sums
    return totals


def refit(
    weight: Tensor, source: Features, grid: Grid, span: tuple[Tensor, Tensor], sorted_samples: Tensor | None = None
) -> Tensor:
    """The weight on `grid` whose edges best match `weight`'s on `source`, between the bounds `span`.

    `sorted_samples`, (I, N), says where each input really falls. Without it, every part of the span counts alike.
    """
    (lo, hi), centres = span, grid.num_centers
    cells = max(128, 4 * max(centres, weight.shape[2]))
    edges = lo + (hi - lo) * torch.linspace(0, 1, cells + 1, dtype=torch.float64, device="cpu").unsqueeze(1)
    mass = torch.full_like(edges, 1 / cells)
    if sorted_samples is not None:
        borders = ((edges[:-1] + edges[1:]) / 2).T.contiguous().to(sorted_samples.dtype)
        below = torch.searchsorted(sorted_samples, borders).T / sorted_samples.shape[1]
        mass = _EVERYWHERE * mass + below.diff(dim=0, prepend=0 * below[:1], append=0 * below[:1] + 1)
    beyond = (hi - lo) / (centres - 1) * lo.new_tensor([[1], [2], [4], [8], [32]])
    points = torch.cat([edges, lo - beyond, hi + beyond])
    mass = torch.cat([mass, mass.new_full((2 * len(beyond), len(lo)), _BEYOND)])

    normal, cross = gram(points, mass, features_of(grid), [source], max(centres, weight.shape[2]))
    diagonal = normal.diagonal(dim1=1, dim2=2)
    diagonal += 1e-11 * diagonal.mean(1, keepdim=True) + 1e-300  # wide profiles are nearly dependent
    transfer = torch.cholesky_solve(cross, torch.linalg.cholesky(normal))
    fitted = transfer @ on_host(weight).permute(1, 2, 0)
    return fitted.permute(2, 0, 1).contiguous().to(weight)


def on_host(tensor: Tensor) -> Tensor:
    """In float64 on the CPU. It moves first, since some devices have no float64."""
    return tensor.detach().cpu().double()


def relative_error(result: Tensor, expected: Tensor) -> float:
    """The RMS difference over the RMS of `expected`; infinite if either holds a NaN."""
    result, expected = on_host(result), on_host(expected)
    error = float((result - expected).norm() / expected.norm().clamp(min=1e-300))
    return error if error == error else float("inf")
