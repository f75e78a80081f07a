"""Solve Burgers' equation u_t + u u_x = ν u_xx on (-1, 1) × (0, 1), from u = -sin(πx), with u = 0 at the ends.

A front forms at x = 0. The exact solution is the Cole-Hopf integral. Run it as `python -m examples.burgers`.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, pi

from pukan_triton import derivatives

from .solver import WEIGHT, Model, solve

DOMAIN = ((-1.0, 1.0), (0.0, 1.0))
VISCOSITY = 0.05 / pi


def exact(points: Tensor) -> Tensor:
    """A weighted mean of the starting values, over the places that can diffuse to x by time t."""
    x, t = points.double().split(1, dim=1)
    steps = torch.linspace(-12, 12, 481, dtype=torch.float64)
    origins = x - (4 * VISCOSITY * t).sqrt() * steps
    weights = torch.softmax(-torch.cos(pi * origins) / (2 * pi * VISCOSITY) - steps**2, dim=1)
    return (weights * -torch.sin(pi * origins)).sum(1, keepdim=True).to(points.dtype)


def constrained(network: Model) -> Model:
    """It has the right start and ends, whatever the network does."""

    def model(points: Tensor) -> Tensor:
        x, t = points.split(1, dim=1)
        return t * (1 - x**2) * network(points) - torch.sin(pi * x)

    return model


def collocation() -> Tensor:
    """The points crowd towards the front."""
    x, t = torch.quasirandom.SobolEngine(2).draw(2000).T
    x = 2 * x - 1
    return torch.stack([0.2 * x + 0.8 * x**3, t], dim=1)


def loss(model: Model, points: Tensor) -> Tensor:
    u = derivatives(model, points, laplacian=[0])
    u_x, u_t = u.gradient.unbind(-1)
    return WEIGHT * (u_t + u.value * u_x - VISCOSITY * u.laplacian).square().mean()


def main(steps: int = 1500, picture: Path = Path("results/burgers.png"), **start: Any) -> float:
    points = collocation()
    return solve(lambda model: loss(model, points), exact, DOMAIN, "t", steps, picture, wrap=constrained, **start)


if __name__ == "__main__":
    main()
