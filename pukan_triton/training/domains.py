"""Settling open domains before training."""

from collections.abc import Sequence

from torch import nn

from ..grid.module import GridModule
from .conditions import Condition, residuals_of

_MARGIN = 2.0  # spacings beyond each end of the data. Without centres there, curves ripple near the ends


def settle_domains(model: nn.Module, conditions: Sequence[Condition]) -> None:
    """Let the layers see all conditions, as in training, and then fix their domains for good."""
    layers = [layer for layer in model.modules() if isinstance(layer, GridModule)]
    unchosen = [layer for layer in layers if not layer.domain_chosen]
    for layer in layers:
        layer.training = True
    try:
        residuals_of(model, conditions)
    finally:
        for layer in layers:
            layer.training = False
    for layer in filter(lambda layer: layer.domain_chosen, layers):
        grid = layer.grid
        if layer in unchosen:
            (lo, hi), share = grid.bounds(), min(0.1, _MARGIN / (grid.num_centers - 1))
            margin = (hi - lo) * share / (1 - 2 * share)
            grid = grid.on_range(lo - margin, hi + margin)
        layer.set_grid(grid)
