"""Making sure that the layers' domains cover the data, since edges are flat outside them."""

from collections.abc import Sequence

from torch import Tensor, nn

from ..grid.evidence import Evidence
from ..grid.module import GridModule
from ..grid.ranges import columns_where, widened_where_constant
from ..layer import PUKANLayer
from ..network import PUKAN
from .conditions import Condition, residuals_of

_MARGIN = 2.0  # spacings beyond each end of the data. Without centres there, curves ripple near the ends
_MOST_OUTSIDE = 0.25  # the share of a column that may lie beyond that margin


def settle_domains(model: nn.Module, conditions: Sequence[Condition]) -> None:
    """Let the layers see all conditions, as in training, and then fix their domains for good."""
    layers = [layer for layer in model.modules() if isinstance(layer, GridModule)]
    for layer in layers:
        layer.training = True
        if layer.is_untrained and Evidence.read(layer.grid_evidence).calls:  # those calls were only trials
            layer.set_grid(layer.grid, domain_chosen=False)
    try:
        residuals_of(model, conditions)
    finally:
        for layer in layers:
            layer.training = False
    for layer in filter(lambda layer: layer.domain_chosen, layers):
        grid, seen = layer.grid, Evidence.read(layer.grid_evidence)
        if seen.calls and layer.is_untrained:  # it was still choosing, and nothing depends on its choice
            (lo, hi), share = widened_where_constant(*seen.range()), min(0.1, _MARGIN / (grid.num_centers - 1))
            margin = (hi - lo) * share / (1 - 2 * share)
            grid = grid.on_range(lo - margin, hi + margin)
        layer.set_grid(grid)


def check_coverage(model: nn.Module, x: Tensor) -> None:
    """For a model that is known to pass x to a layer as it is."""
    layer = model._layers[0] if type(model) is PUKAN else model
    if type(layer) is not PUKANLayer or not layer.domain_chosen or Evidence.read(layer.grid_evidence).calls:
        return
    lo, hi = (bound.to(x) for bound in layer.grid.bounds())
    margin, rows = (hi - lo) * _MARGIN / (layer.num_centers - 1), x.flatten(0, -2)
    if columns := columns_where(((rows < lo - margin) | (rows > hi + margin)).sum(0) > _MOST_OUTSIDE * len(rows)):
        raise ValueError(
            f"Much of columns {columns} of x lies outside the model's domain, where edges are flat. Build the model "
            "with no domain or a wider one; or use refine(num_centers, x), which widens it and keeps the function."
        )
