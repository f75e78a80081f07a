"""Pictures of what a layer learned."""

from typing import TYPE_CHECKING

import torch

from ..conv import PUKANConv
from ..layer import PUKANLayer
from .strengths import edge_deviations

if TYPE_CHECKING:
    from matplotlib.figure import Figure, FigureBase

_MOST_PANELS = 24


def new_figure(caller: str, inches: tuple[float, float]) -> "Figure":
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(f"{caller} needs matplotlib: pip install matplotlib") from error
    return pyplot.figure(figsize=inches, layout="constrained")


@torch.no_grad()
def plot_edges(layer: PUKANLayer | PUKANConv) -> "Figure":
    """Each edge's curve over its domain. A wide layer gets a map of all edges' strengths and the strongest curves.

    Args:
        layer: one layer or convolution, such as `model.layers[0]`.
    """
    layer = layer.as_layer() if isinstance(layer, PUKANConv) else layer
    if not isinstance(layer, PUKANLayer):
        raise TypeError(f"plot_edges takes one PUKANLayer, such as model.layers[0]; got {type(layer).__name__}")
    (lo, hi), inputs, outputs = layer.grid.bounds(), layer.in_features, layer.out_features
    unit = torch.linspace(0, 1, max(100, 4 * layer.num_centers), dtype=torch.float64, device="cpu").unsqueeze(1)
    t = (lo + (hi - lo) * unit).expand(-1, inputs)
    points = t.to(layer.weight)
    pieces = points.split(max(1, 2**22 // (inputs * outputs)))  # never all points of all edges at once

    wide = inputs * outputs > _MOST_PANELS
    figure = new_figure("plot_edges", (12, 5.5))
    panels: FigureBase = figure
    if wide:
        deviations = edge_deviations(layer, points)
        chosen = deviations.flatten().topk(12).indices
        halves = figure.add_gridspec(1, 2, width_ratios=[2, 3])
        left, panels = figure.add_subfigure(halves[0]), figure.add_subfigure(halves[1])
        axes = left.subplots()
        left.colorbar(axes.imshow(deviations.cpu(), aspect="auto", interpolation="nearest"))
        axes.set(title="standard deviation of each edge", xlabel="input", ylabel="output")
        axes.locator_params(integer=True)
        panels.suptitle("the 12 strongest edges")
    else:
        chosen = torch.arange(inputs * outputs)
    curves = torch.cat([layer.edges(piece).flatten(1)[:, chosen] for piece in pieces]).float().cpu()

    columns = 4 if wide else min(len(chosen), 6)
    grid = panels.subplots(-(-len(chosen) // columns), columns, sharey=True, squeeze=False).flatten()
    for axes, edge, curve in zip(grid, chosen.tolist(), curves.T, strict=False):
        axes.plot(t[:, edge % inputs], curve)
        axes.set_title(f"in {edge % inputs} → out {edge // inputs}", fontsize=9)
    for axes in grid[len(chosen) :]:
        axes.remove()
    return figure
