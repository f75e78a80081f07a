"""Solve the steady Navier-Stokes equations for Kovasznay's flow behind a grid, at Reynolds number 40.

The boundary values are built into the model, so the loss has the equations alone.
Run it as `python -m examples.kovasznay`.
"""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, pi

from pukan_triton import derivatives

from .solver import WEIGHT, Model, solve

LEFT, RIGHT, BOTTOM, TOP = -0.5, 1.0, -0.5, 1.5
DOMAIN = ((LEFT, RIGHT), (BOTTOM, TOP))
VISCOSITY = 1 / 40
DECAY = 1 / (2 * VISCOSITY) - math.sqrt(1 / (2 * VISCOSITY) ** 2 + 4 * pi**2)


def flow(x: Tensor, y: Tensor) -> Tensor:
    """The exact u, v and p, as columns."""
    wake = torch.exp(DECAY * x)
    u, v = 1 - wake * torch.cos(2 * pi * y), DECAY / (2 * pi) * wake * torch.sin(2 * pi * y)
    return torch.cat([u, v, (1 - wake**2) / 2], dim=1)


def exact(points: Tensor) -> Tensor:
    return flow(*points.split(1, dim=1))


def constrained(network: Model) -> Model:
    """A blend of the values on the four sides, plus the network times a bubble that is 0 on them."""

    def model(points: Tensor) -> Tensor:
        x, y = points.split(1, dim=1)
        a, b = (x - LEFT) / (RIGHT - LEFT), (y - BOTTOM) / (TOP - BOTTOM)

        def across(y: Tensor) -> Tensor:
            return (1 - a) * flow(torch.full_like(x, LEFT), y) + a * flow(torch.full_like(x, RIGHT), y)

        def missed_at(side: float) -> Tensor:
            return flow(x, torch.full_like(y, side)) - across(torch.full_like(y, side))

        blend = across(y) + (1 - b) * missed_at(BOTTOM) + b * missed_at(TOP)
        return blend + 16 * a * (1 - a) * b * (1 - b) * network(points)

    return model


def loss(model: Model, points: Tensor) -> Tensor:
    fields = derivatives(model, points, laplacian=True)
    velocity, jacobian, pressure_gradient = fields.value[:, :2], fields.gradient[:, :2], fields.gradient[:, 2]
    momentum = (jacobian * velocity.unsqueeze(1)).sum(2) + pressure_gradient - VISCOSITY * fields.laplacian[:, :2]
    return WEIGHT * (momentum.square().mean() + (jacobian[:, 0, 0] + jacobian[:, 1, 1]).square().mean())


def main(steps: int = 1500, picture: Path = Path("results/kovasznay.png"), **start: Any) -> float:
    lo, hi = torch.tensor(DOMAIN).T
    points = lo + (hi - lo) * torch.quasirandom.SobolEngine(2).draw(1000)
    return solve(lambda model: loss(model, points), exact, DOMAIN, "y", steps, picture, wrap=constrained, **start)


if __name__ == "__main__":
    main()
