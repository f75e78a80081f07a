"""Solve the beam equation u'''' = π⁴ sin(πx) on (0, 1), simply supported: u = u'' = 0 at the ends.

The exact solution is sin(πx). Run it as `python -m examples.beam`, with a scale as its argument to try another.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, pi

from pukan_triton import derivatives

from .solver import Model, solve

DOMAIN = ((0.0, 1.0),)


def exact(x: Tensor) -> Tensor:
    return torch.sin(pi * x)


def loss(model: Model, x: Tensor) -> Tensor:
    """The first and last points are the ends."""

    def deflection_and_moment(x: Tensor) -> Tensor:
        u = derivatives(model, x)
        return torch.cat([u.value, u.laplacian], dim=1)

    both = derivatives(deflection_and_moment, x)
    u, moment = both.value[[0, -1]].T
    ends = (pi**4 * u).square() + (pi**2 * moment).square()  # on the scale of the fourth derivative
    return (both.laplacian[:, 1:] - pi**4 * exact(x)).square().mean() + ends.mean()


def main(steps: int = 900, picture: Path = Path("results/beam.png"), scale: float = 4, **start: Any) -> float:
    x = torch.linspace(0, 1, 200).unsqueeze(1)
    return solve(lambda model: loss(model, x), exact, DOMAIN, "u", steps, picture, scale=scale, **start)


if __name__ == "__main__":
    main(scale=float(sys.argv[1]) if sys.argv[1:] else 4)
