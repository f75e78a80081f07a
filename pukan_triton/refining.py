"""The same function on a finer grid."""

import copy
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from . import fitting
from .bases import BASES
from .functional import check_input
from .grid import MAX_CENTERS, Grid, checked_count

if TYPE_CHECKING:
    from .layer import PUKANLayer

TOLERANCE = 1e-3
_PROBES = 4096


@torch.no_grad()
def refined(layers: Sequence["PUKANLayer"], num_centers: int, x: Tensor | None) -> list["PUKANLayer"]:
    """Copies of a stack of layers that give the same output on x, or else on the first one's whole domain."""
    checked_count("num_centers", num_centers, max(layer.num_centers for layer in layers), MAX_CENTERS)
    if not all(layer.weight.isfinite().all() for layer in layers):
        raise ValueError("cannot refine weights that hold NaN or infinity")
    expected = result = _probes(layers[0], x)
    copies = []
    for index, layer in enumerate(layers):
        inputs, expected = expected, layer(expected)
        span = _span(layer, layer.basis_input(inputs) if index or x is not None else None)
        # A later layer can magnify this one's error, so judge each candidate by the output of the whole stack.
        final, best = _through(layers[index + 1 :], expected), None
        for grid in _candidates(layer.grid, num_centers, *span):
            candidate = copy.deepcopy(layer)
            candidate.replace_grid(grid, fitting.refit(layer.weight, fitting.features_of(layer.grid), grid, span))
            error = fitting.relative_error(_through([candidate, *layers[index + 1 :]], result), final)
            if best is None or error < best[0]:
                best = error, candidate
            if error <= TOLERANCE * (index + 1) / len(layers):
                break
        assert best is not None
        copies.append(best[1])
        result = best[1](result)
    if not (error := fitting.relative_error(result, expected)) <= TOLERANCE:
        raise ValueError(
            f"{num_centers} centres keep the function only to {error:.1e}, not {TOLERANCE:g}: "
            f"try more, such as {2 * num_centers - 1}"
        )
    return copies


def _through(layers: Sequence["PUKANLayer"], x: Tensor) -> Tensor:
    for layer in layers:
        x = layer(x)
    return x


def _probes(layer: "PUKANLayer", x: Tensor | None) -> Tensor:
    if x is not None:
        check_input(x, layer.in_features)
        if not (x.numel() and x.isfinite().all()):
            raise ValueError("x must hold at least one row, and no NaN or infinity")
        return x.reshape(-1, layer.in_features)
    lo, hi = fitting.bounds_of(layer.grid)
    generator = torch.Generator().manual_seed(0)
    unit = torch.rand(_PROBES, layer.in_features, generator=generator, dtype=torch.float64, device="cpu")
    return (lo + (hi - lo) * unit).to(layer.weight)


def _span(layer: "PUKANLayer", inputs: Tensor | None) -> tuple[Tensor, Tensor]:
    """Where the function must stay the same: the domain, and as far beyond as inputs go and edges still bend."""
    lo, hi = fitting.bounds_of(layer.grid)
    if inputs is None:
        return lo, hi
    least, most = (extreme.to("cpu", torch.float64) for extreme in inputs.aminmax(dim=0))
    margin, tail = 0.05 * (most - least), (hi - lo) / (layer.num_centers - 1) * (2 + 4 * layer.scale**2)
    return torch.where(least < lo, (least - margin).maximum(lo - tail), lo), torch.where(
        most > hi, (most + margin).minimum(hi + tail), hi
    )


def _candidates(grid: Grid, num_centers: int, lo: Tensor, hi: Tensor) -> Iterator[Grid]:
    """The least changed first. Centres beyond the span help at its ends, and kinks need the old centres kept."""
    lowest = BASES[grid.basis].lowest_scale
    scales = [grid.scale] if grid.basis == "cubic" else dict.fromkeys([grid.scale, 1.5 * lowest, 2 * lowest])
    for scale in scales:
        for padding in range(min(4, num_centers // 2)):
            spacing = (hi - lo) / (num_centers - 1 - 2 * padding)
            yield fitting.on_range(grid, num_centers, lo - padding * spacing, hi + padding * spacing, scale)
    for per_spacing in range((num_centers - 1) // (grid.num_centers - 1), 1, -1)[:2]:
        nested = fitting.aligned(grid, num_centers, per_spacing)
        yield nested if grid.basis == "cubic" else fitting.with_scale(nested, grid.scale * per_spacing)
