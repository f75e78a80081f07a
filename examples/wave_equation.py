"""Solve u_tt = u_xx on (0, 1) × (0, 3) for a string with fixed ends.

The exact solution is our own choice. Run it as `python -m examples.wave_equation`.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn, pi

from pukan_triton import derivatives

from .solver import solve

DOMAIN = ((0.0, 1.0), (0.0, 3.0))


def exact(points: Tensor) -> Tensor:
    x, t = points.split(1, dim=1)
    return torch.sin(pi * x) * torch.cos(pi * t)


def collocation() -> tuple[Tensor, Tensor, Tensor]:
    """Points inside, at the ends, and at t = 0."""
    inside = torch.quasirandom.SobolEngine(2).draw(1000) * torch.tensor([1, 3])
    ends = torch.cartesian_prod(torch.tensor([0.0, 1.0]), torch.linspace(0, 3, 150))
    return inside, ends, torch.cartesian_prod(torch.linspace(0, 1, 100), torch.zeros(1))


def loss(model: nn.Module, inside: Tensor, ends: Tensor, start: Tensor) -> Tensor:
    u_xx, u_tt = derivatives(model, inside).second.unbind(-1)
    u0 = derivatives(model, start)
    conditions = (model(ends), u0.value - exact(start), u0.gradient[..., 1] / pi)
    return (u_tt - u_xx).square().mean() + 100 * sum(misfit.square().mean() for misfit in conditions)


def main(steps: int = 6000, picture: Path = Path("results/wave_equation.png"), **start: Any) -> float:
    points = collocation()
    return solve(lambda model: loss(model, *points), exact, DOMAIN, "t", steps, picture, **start)


if __name__ == "__main__":
    main()
