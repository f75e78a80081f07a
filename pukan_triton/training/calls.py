"""`fit` and `solve`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import modes
from ..grid.settings import checked_count
from . import data
from .conditions import Condition, Residual, residual_at, residuals_of
from .data import Table
from .domains import check_coverage
from .history import Budget, History
from .run import WATCHED_POINTS, Task, train


@torch.inference_mode(False)
def fit(
    model: nn.Module,
    x: Any,
    y: Any,
    *,
    seconds: float | None = None,
    steps: int | None = None,
    validation: float | tuple[Any, Any] | None = 0.1,
    restarts: int = 3,
    progress: bool = True,
) -> History:
    """Train the model in place so that model(x) is close to y, by least squares, and return the history.

    Errors are RMS, relative to each output's standard deviation. The model ends with its best weights, also on Ctrl-C.

    Args:
        model: a `PUKAN`, a layer, or any module that treats rows independently. It runs in eval mode.
        x, y: tensors, arrays or DataFrames with a row for each example, in any units.
        seconds, steps: the budget; the run ends sooner if it converges. With neither, it is 300 steps.
        validation: the share of the rows that is held out to stop before noise is fitted, or a pair (x, y), or None.
        restarts: how many new random starts in a row may gain little before the run ends.
        progress: whether to show the best error so far, on stderr.
    """
    budget, (training, held_out) = Budget(seconds, steps), data.split(model, x, y, validation)
    check_coverage(model, training.x)
    task = regression(training, held_out, learns_held_out=not isinstance(validation, tuple | list))
    restarts = checked_count("restarts", restarts, 0, 2**62)
    return train(model, task, budget, restarts, progress, goal=4 * torch.finfo(training.y.dtype).eps)


def regression(training: Table, held_out: Table, learns_held_out: bool = False) -> Task:
    """A condition's points are row numbers here, since each has its own target."""
    x, y = map(torch.cat, zip(held_out, training, strict=True))
    rows, spread = torch.arange(len(x), device=x.device), data.spread(y)

    def misfit(model: nn.Module, chosen: Tensor) -> Tensor:
        return (model(x[chosen]).reshape(len(chosen), -1) - y[chosen]) / spread

    if not (count := len(held_out.x)):
        return Task([Condition(rows, misfit)])
    everything = [Condition(rows, misfit)] if learns_held_out else []
    return Task([Condition(rows[count:], misfit)], [Condition(rows[:count], misfit)], everything)


@torch.inference_mode(False)
def solve(
    model: nn.Module,
    conditions: Sequence[tuple[Any, Residual]],
    *,
    seconds: float | None = None,
    steps: int | None = None,
    validation: Sequence[tuple[Any, Residual]] | None = None,
    balance: bool = True,
    restarts: int = 3,
    progress: bool = True,
) -> History:
    """Train the model in place so that residuals vanish, such as a PDE's and its boundary's, and return the history.

    Args:
        model: as for `fit`. Unknown coefficients of the equation can be parameters of it.
        conditions: pairs (points, residual). `residual(model, points)` is (N, k) or (N,), row by row.
        seconds, steps, restarts, progress: as for `fit`.
        validation: more such pairs. They are not trained on, and their RMS residual decides which weights are best.
        balance: whether to weight each column of each residual so that its units do not matter. If False, the loss is
            the plain sum of their mean squares.
    """
    budget, restarts = Budget(seconds, steps), checked_count("restarts", restarts, 0, 2**62)
    like = data.first_parameter(model)
    with modes.evaluating(model):
        training = _checked(model, conditions, like, "condition")
        held_out = [] if validation is None else _checked(model, validation, like, "validation condition")
    return train(model, Task(training, held_out, balance=balance), budget, restarts, progress)


def _checked(model: nn.Module, pairs: Sequence[tuple[Any, Residual]], like: Tensor, kind: str) -> list[Condition]:
    conditions = []
    for index, pair in enumerate(pairs):
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and callable(pair[1])):
            raise TypeError(f"{kind} {index} must be a pair (points, residual), where residual is a function")
        points = data.checked_rows(f"the array of points of {kind} {index}", pair[0], like)
        points.requires_grad_(getattr(pair[0], "requires_grad", False))
        divisible, name = _is_divisible(model, Condition(points, pair[1])), f"the residual of {kind} {index}"
        values = []
        for part in points.tensor_split(1 + len(points) // WATCHED_POINTS) if divisible else [points]:
            if not (result := residual_at(model, pair[1], part, name)).requires_grad:
                raise ValueError(f"{name} does not depend on any parameter that requires a gradient")
            if len(part) > 8 and result.shape[1] == len(part):
                raise ValueError(
                    f"{name} has shape {tuple(result.shape)}: was an (N, 1) tensor broadcast with an (N,)?"
                )
            values.append(result.detach())
        data.check_finite(name, torch.cat(values))
        conditions.append(Condition(points[data.shuffled_order(points)] if divisible else points, pair[1], divisible))
    if not conditions:
        raise ValueError(f"at least one {kind} is needed")
    return conditions


def _is_divisible(model: nn.Module, condition: Condition) -> bool:
    """A residual that holds its own data for each row, such as measured values, works on all its points only."""
    if len(condition.points) < 8:
        return False
    few = condition.points[:7]
    try:
        forwards, backwards = residuals_of(
            model, [condition._replace(points=order) for order in (few, few[1:].flip(0))]
        )
        return bool((forwards[1:] - backwards.flip(0)).norm() <= 1e-4 * forwards.norm())
    except (RuntimeError, ValueError, IndexError):
        return False
