"""The same function on a finer grid."""

import copy
import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from ..bases import BASES
from ..grid.module import GridModule
from ..grid.ranges import as_tensor, robust_range
from ..grid.settings import Grid, checked_count
from ..modes import without_autocast
from ..ops import check_input
from . import least_squares

Span = tuple[Tensor, Tensor]

_AIM = 1e-3
_MOST_OUTSIDE = 0.05  # the share of a column of x that may stay where edges are flat
_PROBES = 4096
_PADDINGS = (0, 0.5, 1, 2, 3)  # spacings beyond each end of the span, which help the fit there


@torch.no_grad()
def refined[Layer: GridModule](
    layers: Sequence[Layer], num_centers: int, x: Tensor | None, tolerance: float
) -> list[Layer]:
    """Copies of a stack of layers that give the same output on the first one's domain, and on x."""
    checked_count(
        "num_centers", num_centers, max(layer.num_centers for layer in layers), least_squares.MAX_FITTED_CENTERS
    )
    if not tolerance > 0:
        raise ValueError(f"tolerance must be positive; got {tolerance}")
    if not all(isinstance(layer.weight, nn.Parameter) for layer in layers):
        raise ValueError("cannot refine a parametrized or pruned weight: make it permanent first")
    if not all(layer.weight.isfinite().all() for layer in layers):
        raise ValueError("cannot refine weights that hold NaN or infinity")
    with without_autocast(layers[0].weight):
        copies, error = _best_copies(layers, num_centers, _probes(layers[0], x), min(_AIM, tolerance))
    if not error <= tolerance:
        dtype = layers[0].weight.dtype
        cure = (
            f"{dtype} rounds by about that much, so refine in float32"
            if dtype.itemsize < 4
            else f"raise the tolerance, or try more centres, such as {2 * num_centers - 1}"
        )
        raise ValueError(f"{num_centers} centres keep the function only to {error:.1e}, not {tolerance:g}: {cure}")
    if not layers[0].domain_chosen:
        copies[0].keep_domain()
    return copies


def _best_copies[Layer: GridModule](
    layers: Sequence[Layer], num_centers: int, probes: Tensor, aim: float
) -> tuple[list[Layer], float]:
    """Layer by layer. A later layer can magnify an error, so each candidate is judged by the whole stack's output."""
    final, old_inputs, new_inputs = _through(layers, probes), probes, probes
    copies = []
    for index, layer in enumerate(layers):
        grid, errors, inputs = layer.grid, {}, layer.basis_input(old_inputs)
        samples = least_squares.on_host(inputs).T.contiguous().sort().values if index else None
        for span, finer in _candidates(grid, num_centers, inputs, is_hidden=index > 0):
            candidate = copy.deepcopy(layer)
            candidate.replace_grid(
                finer, least_squares.refit(layer.weight, least_squares.features_of(grid), finer, span, samples)
            )
            result = _through([candidate, *layers[index + 1 :]], new_inputs)
            parts = (slice(_PROBES), slice(_PROBES, None))  # the domain, and x
            errors[candidate] = max(least_squares.relative_error(result[part], final[part]) for part in parts)
            if errors[candidate] <= aim * (index + 1) / len(layers):
                break
        copies.append(min(errors, key=errors.__getitem__))
        old_inputs, new_inputs = layer(old_inputs), copies[-1](new_inputs)
    return copies, errors[copies[-1]]


def _through(layers: Sequence[GridModule], x: Tensor) -> Tensor:
    for layer in layers:
        x = layer(x)
    return x


def _probes(layer: GridModule, x: Tensor | None) -> Tensor:
    """_PROBES rows over the domain, then x's."""
    lo, hi = layer.grid.bounds()
    generator = torch.Generator().manual_seed(0)
    unit = torch.rand(_PROBES, layer.in_features, generator=generator, dtype=torch.float64, device="cpu")
    probes = (lo + (hi - lo) * (1e-3 + 0.998 * unit)).to(layer.weight)
    if x is None:
        return probes
    check_input(x := as_tensor(x), layer.in_features)
    if not x.isfinite().all():
        raise ValueError("x must hold no NaN or infinity")
    return torch.cat([probes, x.reshape(-1, layer.in_features).to(probes)])


def _candidates(grid: Grid, num_centers: int, inputs: Tensor, is_hidden: bool) -> Iterator[tuple[Span, Grid]]:
    """Finer grids, the least changed first, each with the span on which it has to keep the function."""
    (lo, hi), basis = grid.bounds(), BASES[grid.basis]
    least, most = map(least_squares.on_host, inputs.aminmax(dim=0))
    spacing, margin = (hi - lo) / (grid.num_centers - 1), 0.05 * (most - least)
    tail = spacing * (2 + 4 * grid.scale**2)  # further out, edges no longer bend
    used = (least - margin).clamp(lo - tail, hi - spacing), (most + margin).clamp(lo + spacing, hi + tail)
    whole = used[0].where(least < lo, lo), used[1].where(most > hi, hi)
    widens = False
    if not is_hidden and len(rows := inputs[_PROBES:]):
        # Where much of x lies beyond even that, the copy could not learn from it. Its domain must reach that far.
        is_short = ((rows < whole[0].to(rows)) | (rows > whole[1].to(rows))).sum(0).cpu() > _MOST_OUTSIDE * len(rows)
        (start, end), widens = robust_range(rows), bool(is_short.any())
        whole = whole[0].minimum(start).where(is_short, whole[0]), whole[1].maximum(end).where(is_short, whole[1])
    # A hidden layer need not keep a part of its domain that no input reaches.
    used = used[0], used[1].maximum(used[0] + spacing)
    kept = used if is_hidden else whole
    # Centres can cover all that is kept, or stay where the old ones were and leave the rest to their own tails.
    covers = [whole, used, (used[0].maximum(lo), used[1].minimum(hi).maximum(used[0].maximum(lo) + spacing))]

    wider = [factor * basis.lowest_scale for factor in (1.5, 1.75, 2)] if basis.has_scale else []
    scales = dict.fromkeys([grid.scale, *wider])
    for (start, end), scale, padding in itertools.product(covers if is_hidden else [whole], scales, _PADDINGS):
        if (steps := num_centers - 1 - 2 * padding) >= 1:
            pad = padding * (end - start) / steps
            yield kept, grid.on_range(start - pad, end + pad, num_centers=num_centers, scale=scale)
    # Kinks need the old centres kept.
    for per_spacing in () if widens else range((num_centers - 1) // (grid.num_centers - 1), 1, -1)[:2]:
        nested = least_squares.aligned(grid, num_centers, per_spacing)
        yield whole, dataclasses.replace(nested, scale=grid.scale * per_spacing) if basis.has_scale else nested
