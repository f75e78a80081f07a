"""What is minimised: the mean squares of residuals at given points."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .jacobian import precise

Residual = Callable[[Any, Tensor], Tensor]


class Condition(NamedTuple):
    points: Tensor  # in random order if divisible, so that the first few are a fair sample
    residual: Residual
    divisible: bool = True  # whether the residual also accepts a part of the points


def first_points(conditions: Sequence[Condition], count: int) -> list[Condition]:
    """At most `count` points of each condition that can be divided."""
    return [c._replace(points=c.points[:count]) if c.divisible else c for c in conditions]


def random_points(conditions: Sequence[Condition], count: int) -> list[Condition]:
    """A fresh batch of at most `count` points of each condition that can be divided."""
    return [
        c._replace(points=c.points[torch.randint(len(c.points), (count,), device="cpu")])
        if c.divisible and len(c.points) > count
        else c
        for c in conditions
    ]


@torch.enable_grad()
def residual_at(model: nn.Module, residual: Residual, points: Tensor, name: str = "a residual") -> Tensor:
    """As (points, k). Gradients are on, since a residual may use autograd itself."""
    result = residual(model, points.detach().requires_grad_(points.requires_grad))
    if not isinstance(result, Tensor) or result.shape[:1] != points.shape[:1]:
        got = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise ValueError(f"{name} must be a tensor with a row for each of its {len(points)} points; got {got}")
    return result.reshape(len(points), -1)


def residuals_of(model: nn.Module, conditions: Sequence[Condition]) -> list[Tensor]:
    return [residual_at(model, condition.residual, condition.points) for condition in conditions]


def mean_squares(model: nn.Module, conditions: Sequence[Condition]) -> Tensor:
    """One for each column of each residual."""
    return torch.cat([precise(residual).square().mean(0) for residual in residuals_of(model, conditions)])


def column_lengths(residuals: Sequence[Tensor]) -> list[int]:
    return [len(residual) for residual in residuals for _ in range(residual.shape[1])]


def row_factors(residuals: Sequence[Tensor], weights: Tensor) -> Tensor:
    """Multiplied by these, the flat residuals' sum of squares is the weighted sum of their columns' mean squares."""
    lengths = torch.tensor(column_lengths(residuals), device=weights.device)
    return (weights / lengths).sqrt().repeat_interleave(lengths)
