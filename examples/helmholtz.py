"""Solve -Δu - 100u = f on (0, 1)², with u = 0 on the boundary.

The exact solution is our own choice. Run it as `python -m examples.helmholtz`.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn, pi

from pukan_triton import derivatives

from .solver import solve

DOMAIN = ((0.0, 1.0), (0.0, 1.0))


def exact(points: Tensor) -> Tensor:
    x, y = points.split(1, dim=1)
    return torch.sin(pi * x) * torch.sin(4 * pi * y)


def collocation() -> tuple[Tensor, Tensor]:
    """Points inside, and on the boundary."""
    sides = torch.cartesian_prod(torch.tensor([0.0, 1.0]), torch.linspace(0, 1, 100))
    return torch.quasirandom.SobolEngine(2).draw(1000), torch.cat([sides, sides.flip(1)])


def loss(model: nn.Module, inside: Tensor, boundary: Tensor) -> Tensor:
    u, f = derivatives(model, inside), (17 * pi**2 - 100) * exact(inside)
    return (u.laplacian + 100 * u.value + f).square().mean() + 1e4 * model(boundary).square().mean()


def main(steps: int = 6000, picture: Path = Path("results/helmholtz.png"), **start: Any) -> float:
    points = collocation()
    return solve(lambda model: loss(model, *points), exact, DOMAIN, "y", steps, picture, **start)


if __name__ == "__main__":
    main()
