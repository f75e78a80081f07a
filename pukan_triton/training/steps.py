"""What counts as a step of unit length in each parameter.

Damping favours short steps, so this decides which of the many models that fit the data is found. An edge moves in
polynomial modes whose sizes fall with their degree: curves stay smooth, and gain detail only as the damping falls.
"""

import dataclasses
import functools
import math

import torch
from torch import Tensor

from ..fitting.least_squares import features_of
from ..grid import Grid
from .jacobian import Block, precise

_HIGHEST_MODE = 1e-3  # its size, beside a straight line's
_SINGLE_WEIGHT = 1e-3  # the size of a step in one centre's weight alone, so that any curve can be reached
_HIDDEN, _OUTPUT = 0.7, 2.5  # factors on the sizes below. Under a freer last layer, narrow networks get stuck
_MOST_CENTRES = 512  # finding the modes takes centres³ steps


def modes_of(grid: Grid) -> Tensor | None:
    """(centres, modes): the weights of each mode. None stands for the single weights."""
    if grid.num_centers > _MOST_CENTRES:
        return None
    return _modes(dataclasses.replace(grid, domain=((-1.0, 1.0),)))


@functools.lru_cache(maxsize=32)
def _modes(grid: Grid) -> Tensor:
    centres = grid.num_centers
    t = torch.linspace(-1, 1, 8 * centres, dtype=torch.float64, device="cpu").unsqueeze(1)
    degrees, identity = torch.arange(centres).to(t), torch.eye(centres).to(t)
    polynomials = torch.cos(degrees * t.acos()) * _HIGHEST_MODE ** ((degrees - 1).clamp(min=0) / max(centres, 20))
    features = features_of(grid)(t)[:, 0]
    normal = features.T @ features
    fitted = torch.linalg.solve(normal + 1e-6 * normal.diagonal().mean() * identity, features.T @ polynomials)
    return torch.linalg.cholesky(fitted @ fitted.T + _SINGLE_WEIGHT**2 * identity)


def usual_size(parameter: Tensor) -> Tensor:
    """For a hidden or loose parameter: a step that moves a layer's outputs by about 1, or more if it is large."""
    inputs = parameter.shape[1] if parameter.dim() > 1 else 1
    return precise(parameter).square().mean().sqrt().clamp(min=_HIDDEN / math.sqrt(inputs))


def output_sizes(parameter: Tensor, block: Block, residual: Tensor) -> Tensor:
    """For a last layer, one for each output, in the targets' units: how much its weights vary, or if that is less,
    the step that the remaining residual calls for."""
    norms = block.squared_norms()
    needed = (residual.square() @ norms / norms.square().sum(0)).sqrt().nan_to_num(0, 0)
    weights = precise(parameter)
    if weights.dim() == 1:  # a bias
        return needed
    variation = weights - weights.mean(-1, keepdim=True) if weights.dim() == 3 else weights
    return needed.maximum(_OUTPUT * variation.reshape(len(needed), -1).square().mean(1).sqrt())
