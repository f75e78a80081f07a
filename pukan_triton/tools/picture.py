"""A picture of a whole network."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ..fitting.least_squares import on_host
from ..layer import PUKANLayer
from ..network import PUKAN
from ..training.data import checked_rows
from .plotting import new_figure
from .pruned import columns_read
from .strengths import edge_strengths, layer_inputs

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_CURVES, _MOST_LINES = 30, 1000  # in one layer; the strongest edges get them
_MOST_LABELS = 40  # in one row of nodes
_ROWS = 1024  # on which strengths are measured
_PANEL, _PITCH, _STOREY = 0.5, 0.6, 2.0  # inches: a curve's square, from one to the next, and between rows of nodes


@torch.no_grad()
def plot_network(model: PUKAN, x: Any = None) -> "Figure":
    """The network from its inputs at the bottom to its outputs, each edge drawn as its curve and faded by its strength.

    An edge's strength is its share of the outputs' variation. In a layer with more than 30 edges, only the strongest 30
    show their curves.

    Args:
        model: a `PUKAN`, pruned or not.
        x: the rows on which to measure strengths and ranges. None spreads points over the first layer's domain.
    """
    if not isinstance(model, PUKAN):
        raise TypeError(f"plot_network takes a PUKAN; got {type(model).__name__}")
    first = model._layers[0]
    rows = _spread_over(first) if x is None else checked_rows("x", x, first.weight).flatten(0, -2)
    rows = rows[:: max(1, len(rows) // _ROWS)]
    strengths = edge_strengths(model, rows)
    width = _PITCH * max(5, min(max(own.numel() for own in strengths), _MOST_CURVES))
    figure = new_figure("plot_network", (width + 0.4, _STOREY * len(strengths) + 0.9))
    axes = figure.add_subplot(aspect="equal", xlim=(0, width), ylim=(-0.4, _STOREY * len(strengths) + 0.4))
    axes.set_axis_off()
    for depth, (layer, inputs) in enumerate(layer_inputs(model, rows)):
        _draw_layer(axes, layer, inputs, on_host(strengths[depth]).numpy(), width, _STOREY * depth)

    _label(axes, [f"x{column}" for column in columns_read(model)], width, -0.25)
    _label(axes, [f"y{output}" for output in range(model.widths[-1])], width, _STOREY * len(strengths) + 0.25)
    return figure


def _label(axes: "Axes", names: list[str], width: float, height: float) -> None:
    step = 1 + len(names) // _MOST_LABELS
    for name, place in zip(names[::step], _places(len(names), width)[::step], strict=True):
        axes.text(place, height, name, ha="center", va="center")


def _spread_over(layer: PUKANLayer) -> Tensor:
    (lo, hi), generator = layer.grid.bounds(), torch.Generator().manual_seed(0)
    return (lo + (hi - lo) * torch.rand(_ROWS, layer.in_features, generator=generator, device="cpu")).to(layer.weight)


def _places(count: int, width: float) -> np.ndarray:
    return (np.arange(count) + 0.5) * width / count


def _draw_layer(
    axes: "Axes", layer: PUKANLayer, inputs: Tensor, strengths: np.ndarray, width: float, bottom: float
) -> None:
    below, above = _places(layer.in_features, width), _places(layer.out_features, width)
    middle, top = bottom + _STOREY / 2, bottom + _STOREY
    opacity = 0.04 + 0.96 * np.sqrt(strengths / (strengths.max() or 1))
    by_strength = [divmod(index, layer.in_features) for index in np.argsort(-strengths.ravel())[:_MOST_LINES]]
    for o, i in by_strength[_MOST_CURVES:]:
        axes.plot([below[i], above[o]], [bottom, top], color="black", linewidth=0.3, alpha=opacity[o, i] / 4, zorder=0)

    shown = sorted(by_strength[:_MOST_CURVES], key=lambda edge: edge[::-1])
    (lo, hi), unit = inputs.aminmax(dim=0), torch.linspace(0, 1, 100).to(inputs)
    points = lo + (hi - lo) * unit.unsqueeze(1)
    outputs, sources = map(list, zip(*shown, strict=True))
    curves = torch.cat([layer.edges(piece)[:, outputs, sources] for piece in points.split(10)])
    square = _PANEL / 2 * np.array([[-1, 1, 1, -1], [-1, -1, 1, 1]])
    for (o, i), place, curve in zip(shown, _places(len(shown), width), on_host(curves).numpy().T, strict=True):
        style: dict[str, Any] = {"color": "black", "linewidth": 0.8, "alpha": opacity[o, i]}
        axes.plot([below[i], place], [bottom, middle - _PANEL / 2], **style)
        axes.plot([place, above[o]], [middle + _PANEL / 2, top], **style)
        axes.fill(place + square[0], middle + square[1], color="white", zorder=2)
        axes.fill(place + square[0], middle + square[1], fill=False, zorder=2, **style)
        heights = (curve - (curve.max() + curve.min()) / 2) / (np.ptp(curve) or 1)
        across = place + 0.85 * _PANEL * np.linspace(-0.5, 0.5, len(curve))
        axes.plot(
            across, middle + 0.85 * _PANEL * heights, color="C0", alpha=opacity[o, i], zorder=3, label=f"{i} → {o}"
        )
    for places, height in ((below, bottom), (above, top)):
        axes.scatter(places, np.full(len(places), height), s=min(40, 1200 / len(places)), color="black", zorder=3)
