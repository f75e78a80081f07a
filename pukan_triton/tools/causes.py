"""The causes that `diagnose` knows. Each function returns one with its cure, or None."""

from typing import Any

import torch
from torch import Tensor

from ..bases import BASES
from ..basis_layer import BasisLayer
from ..fitting.least_squares import on_host
from ..grid import Grid
from ..grid.ranges import columns_where, robust_range
from ..starts import WIDEST_FIRST_SCALE
from .scales import scale_interval

_SAMPLE = 10_000  # rows that quantiles are taken from


def of_inputs(layer: BasisLayer, x: Tensor, is_first: bool, is_hidden_in_a_network: bool) -> str | None:
    if not x.isfinite().all():
        return f"NaN or infinite inputs: {'clean the data' if is_first else 'lower the learning rate'}."
    grid, sample = layer.grid, on_host(x[:: max(1, len(x) // _SAMPLE)])
    lo, hi = grid.bounds()
    spacing = (hi - lo) / (grid.num_centers - 1)
    bend = torch.minimum(2 * grid.scale * spacing, (hi - lo) / 5)  # further out, an edge is nearly flat
    flat = ((sample < lo - bend) | (sample > hi + bend)).double().mean(0)
    if is_first:
        return _of_data(layer, x, sample, flat)
    if not layer.domain_chosen:  # its first training batch will do that
        return None
    keyword = "the network's `hidden_domain`" if is_hidden_in_a_network else "this layer's `domain`"
    least, most = robust_range(sample)
    if flat.mean() > 0.3:
        cure = (
            f"lower the learning rate, or build again with {keyword} as wide as ({least.min():.3g}, {most.max():.3g})"
        )
        return f"{flat.mean():.0%} of its inputs miss the domain, where edges are flat: {cure}."
    if len(x) > 1 and ((most - least) / spacing).max() < 0.25:
        cure = 'use the default init="lines"' if layer.init != "lines" else f"narrow {keyword}, or train for longer"
        return f"collapsed: no input varies by a quarter of a grid spacing, so the output is nearly constant: {cure}."
    return None


def _of_data(layer: BasisLayer, x: Tensor, sample: Tensor, flat: Tensor) -> str | None:
    (lo, hi), (least, most) = layer.grid.bounds(), robust_range(x)
    refit = (
        "call fit_domain(x)" if layer.is_untrained else "call reset_parameters() and fit_domain(x), then train again"
    )
    if not layer.domain_chosen:
        refit += ". It has no domain yet: a call in training mode, with gradients, would choose one too"
    if columns := columns_where(flat > 0.1):
        return (
            f"up to {flat.max():.0%} of the rows miss the domain in columns {columns}, where edges are flat: {refit}."
        )
    is_narrow = (most > least) & (most - least < 0.15 * (hi - lo))
    has_outlier = (on_host(x.amin(0)) < least) | (on_host(x.amax(0)) > most)
    if columns := columns_where(is_narrow & has_outlier):
        return f"outliers have stretched the domain in columns {columns}: {refit}. fit_domain leaves them out."
    # A column of a few values, such as a rare flag, needs no more centres than it has.
    is_varied = sample.sort(0).values.diff(dim=0).count_nonzero(0) > min(len(sample) / 2, 50)
    if columns := columns_where(is_narrow & is_varied):
        return f"columns {columns} fill under 15% of the domain, so most centres are unused: {refit}."
    low, high = sample.quantile(sample.new_tensor([0.05, 0.95]), 0)
    if columns := columns_where(is_varied & (high - low < 0.05 * (hi - lo))):
        return f"columns {columns} are so skewed that most rows share a centre: take their logarithms or ranks."
    return None


def of_targets(output: Any, y: Tensor | None) -> str | None:
    """Weights start below 1, and an Adam step moves them by the learning rate: targets far from that size are out of
    reach. A model that has chased them is left with a large, nearly constant output."""
    values = output if y is None else y
    if not isinstance(values, Tensor) or not values.is_floating_point() or values.dim() == 0 or len(values) < 2:
        return None
    spread, mean = torch.std_mean(on_host(values).reshape(len(values), -1), 0)
    is_off = (mean.abs() > 3) & (mean.abs() > 10 * spread)
    if y is not None:
        is_off |= (spread > 30) | ((spread > 0) & (spread < 1e-3))
    if not is_off.any():
        return None
    found = f"{mean[is_off][0]:.3g} ± {spread[is_off][0]:.2g}"
    cause = (
        f"the targets are {found}" if y is not None else f"the output is {found}, as after training on large targets"
    )
    return f"{cause}: standardise the targets, by subtracting their mean and dividing by their standard deviation."


def suited_order(grid: Grid) -> int:
    """Each further derivative needs about one more `lowest_scale`, or it ripples between centres and at the ends."""
    basis = BASES[grid.basis]
    by_scale = grid.scale / basis.lowest_scale + 0.01  # a scale as `of_scale` prints it counts
    return int(min(basis.highest_order, by_scale) if basis.has_scale else basis.highest_order)


def of_scale(grid: Grid, order: int) -> str | None:
    basis, wanted = BASES[grid.basis], max(order, 1)
    if wanted > basis.highest_order:
        return f"the {basis.name} basis is too rough for derivatives of order {order}: use the default basis."
    if wanted > suited_order(grid):
        purpose = f"derivatives of order {order}" if order else "neighbouring centres to overlap"
        return f"the scale {grid.scale:.3g} is too narrow for {purpose}: use scale={wanted * basis.lowest_scale:.3g}."
    high = scale_interval(20, basis=grid.basis)[1]
    if grid.scale > 1.1 * max(high, max(order, WIDEST_FIRST_SCALE) * basis.lowest_scale):
        cure = f"use scale={high:.2g}, unless the loss has high derivatives; then pass their `order`"
        return f"ill-conditioned: the scale {grid.scale:.3g} is so wide that centres are hard to tell apart: {cure}."
    return None
