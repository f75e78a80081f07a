"""The same function on a finer grid."""

import copy
import dataclasses
from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from ..bases import BASES
from ..grid.module import GridModule
from ..grid.settings import Grid, checked_count
from ..modes import without_autocast
from ..ops import check_input
from . import least_squares

Layer = TypeVar("Layer", bound=GridModule)

TOLERANCE = 1e-3
_PROBES = 4096


@torch.no_grad()
def refined(layers: Sequence[Layer], num_centers: int, x: Tensor | None) -> list[Layer]:
    """Copies of a stack of layers that give the same output on the first one's domain, and on x."""
    checked_count(
        "num_centers", num_centers, max(layer.num_centers for layer in layers), least_squares.MAX_FITTED_CENTERS
    )
    if not all(isinstance(layer.weight, nn.Parameter) for layer in layers):
        raise ValueError("cannot refine a parametrized or pruned weight: make it permanent first")
    if not all(layer.weight.isfinite().all() for layer in layers):
        raise ValueError("cannot refine weights that hold NaN or infinity")
    with without_autocast(layers[0].weight.device):
        copies, error = _best_copies(layers, num_centers, _probes(layers[0], x))
    if not error <= TOLERANCE:
        dtype = layers[0].weight.dtype
        cure = (
            f"{dtype} rounds by about that much, so refine in float32"
            if dtype.itemsize < 4
            else f"try more, such as {2 * num_centers - 1}"
        )
        raise ValueError(f"{num_centers} centres keep the function only to {error:.1e}, not {TOLERANCE:g}: {cure}")
    return copies


def _best_copies(layers: Sequence[Layer], num_centers: int, probes: Tensor) -> tuple[list[Layer], float]:
    """Layer by layer. A later layer can magnify an error, so each candidate is judged by the whole stack's output."""
    final, old_inputs, new_inputs = _through(layers, probes), probes, probes
    copies = []
    for index, layer in enumerate(layers):
        span, errors = _span(layer, layer.basis_input(old_inputs)), {}
        for grid in _candidates(layer.grid, num_centers, *span):
            candidate = copy.deepcopy(layer)
            candidate.replace_grid(
                grid, least_squares.refit(layer.weight, least_squares.features_of(layer.grid), grid, span)
            )
            result = _through([candidate, *layers[index + 1 :]], new_inputs)
            parts = (slice(_PROBES), slice(_PROBES, None))  # the domain, and x
            errors[candidate] = max(least_squares.relative_error(result[part], final[part]) for part in parts)
            if errors[candidate] <= TOLERANCE * (index + 1) / len(layers):
                break
        copies.append(min(errors, key=errors.__getitem__))
        old_inputs, new_inputs = layer(old_inputs), copies[-1](new_inputs)
    return copies, errors[copies[-1]]


def _through(layers: Sequence[Layer], x: Tensor) -> Tensor:
    for layer in layers:
        x = layer(x)
    return x


def _probes(layer: Layer, x: Tensor | None) -> Tensor:
    """_PROBES rows over the domain, then x's."""
    lo, hi = layer.grid.bounds()
    generator = torch.Generator().manual_seed(0)
    unit = torch.rand(_PROBES, layer.in_features, generator=generator, dtype=torch.float64, device="cpu")
    probes = (lo + (hi - lo) * (1e-3 + 0.998 * unit)).to(layer.weight)
    if x is None:
        return probes
    check_input(x, layer.in_features)
    if not x.isfinite().all():
        raise ValueError("x must hold no NaN or infinity")
    return torch.cat([probes, x.reshape(-1, layer.in_features).to(probes)])


def _span(layer: Layer, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Where the function must stay the same: the domain, and as far beyond as inputs go and edges still bend."""
    lo, hi = layer.grid.bounds()
    least, most = (least_squares.on_host(extreme) for extreme in inputs.aminmax(dim=0))
    margin, tail = 0.05 * (most - least), (hi - lo) / (layer.num_centers - 1) * (2 + 4 * layer.scale**2)
    return torch.where(least < lo, (least - margin).maximum(lo - tail), lo), torch.where(
        most > hi, (most + margin).minimum(hi + tail), hi
    )


def _candidates(grid: Grid, num_centers: int, lo: Tensor, hi: Tensor) -> Iterator[Grid]:
    """The least changed first. Centres beyond the span help at its ends, and kinks need the old centres kept."""
    basis = BASES[grid.basis]
    wider = [1.5 * basis.lowest_scale, 2 * basis.lowest_scale] if basis.has_scale else []
    scales = dict.fromkeys([grid.scale, *wider])
    for scale in scales:
        for padding in range(min(4, num_centers // 2)):
            spacing = (hi - lo) / (num_centers - 1 - 2 * padding)
            yield grid.on_range(lo - padding * spacing, hi + padding * spacing, num_centers=num_centers, scale=scale)
    for per_spacing in range((num_centers - 1) // (grid.num_centers - 1), 1, -1)[:2]:
        nested = least_squares.aligned(grid, num_centers, per_spacing)
        yield dataclasses.replace(nested, scale=grid.scale * per_spacing) if basis.has_scale else nested
