"""Draw the README's picture: a partition of unity, one edge made from it, and a network of such edges."""

import argparse
from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from pukan_triton import PUKAN, PUKANLayer

CENTRES = 7
T = torch.linspace(0, 1, 200)


def draw_bumps(axes: Axes, bumps: Tensor, title: str, label: str) -> None:
    for index, bump in enumerate(bumps.T):
        axes.fill_between(T, bump, color=f"C{index}", alpha=0.3, linewidth=0)
        axes.plot(T, bump, color=f"C{index}", linewidth=1)
    axes.plot(T, bumps.sum(1), color="black", linewidth=2, label=label)
    axes.set(title=title, xlabel="input", xticks=[], yticks=[0, 1], ylim=(-0.75, 1.4))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower left", frameon=False)


def draw_network(axes: Axes, model: PUKAN) -> None:
    """From left to right, with each edge's curve in a box."""
    for depth, layer in enumerate(model._layers):
        curves = layer.edges(T).flatten(1).T
        sources, targets, boxes = (
            (torch.arange(count) + 0.5) / count for count in (layer.in_features, layer.out_features, len(curves))
        )
        for index, (curve, box) in enumerate(zip(curves, boxes, strict=True)):
            source, target = sources[index % layer.in_features], targets[index // layer.in_features]
            places, heights = [depth, depth + 0.36, depth + 0.64, depth + 1], [source, box, box, target]
            axes.plot(places, heights, "o-", color="grey", linewidth=1, markevery=3, markerfacecolor="black")
            axes.fill_between(places[1:3], box - 0.07, box + 0.07, facecolor="white", edgecolor="grey", zorder=3)
            shape = (curve - curve.min()) / (curve.max() - curve.min()) - 0.5
            axes.plot(depth + 0.38 + 0.24 * T, box + 0.1 * shape, color="black", zorder=4)
    axes.set(title="3. Each node adds up its edges", ylim=(0, 1))
    axes.set_axis_off()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.picture", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("docs/figures/idea.png"))
    torch.manual_seed(0)
    figure = Figure(figsize=(11, 3), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    bumps = PUKANLayer(1, 1, CENTRES, scale=1, domain=(0, 1)).features(T.unsqueeze(1))[:, 0]
    weights = torch.tensor([0.2, 1.1, 1.3, 0.1, -0.8, -0.3, 0.9])
    draw_bumps(left, bumps, "1. Bumps that add up to one", "their sum")
    draw_bumps(middle, bumps * weights, "2. Weighted, they make an edge", "the edge's curve")
    draw_network(right, PUKAN([2, 3, 1], CENTRES, scale=1, init="paper"))
    figure.savefig(parser.parse_args().out, dpi=100)


if __name__ == "__main__":
    main()
