"""One run of training: Levenberg-Marquardt with restarts, then Adam if that could not use everything."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm

from .. import modes
from ..grid.module import GridModule
from . import steps
from .adam import Adam
from .conditions import Condition, first_points, mean_squares, residuals_of
from .domains import settle_domains
from .history import Budget, History, Step
from .jacobian import affordable_rows
from .marquardt import Marquardt

WATCHED_POINTS = 8192  # of each condition, on which errors are measured
_FEWEST_POINTS = 256  # with which Levenberg-Marquardt is worth trying
_FIRST_ROWS = 1024  # of a large condition; they double when the model starts to overfit them
_BALANCED_AT = (0, 2, 4, 8, 16)  # steps
_PATIENCE = 12  # steps without a gain of a tenth, which end an attempt
_CLOSING_STEPS = 2
_FIRST_RATE, _SETBACKS = 0.02, 4  # Adam's rate falls to a third after so many steps in a row with no gain
_MOST_FALLS = 5  # of that rate, which end the run


class Task(NamedTuple):
    training: Sequence[Condition]
    validation: Sequence[Condition] = ()
    everything: Sequence[Condition] = ()  # if the validation set was held out: it and the rest, for the last steps
    balance: bool = False  # whether the conditions are in different units


class _Snapshot(NamedTuple):
    values: list[Tensor]
    squares: Tensor  # by column, since the weights of the columns may still change
    step: Step
    damping: float | None


def train(model: nn.Module, task: Task, budget: Budget, restarts: int, progress: bool, goal: float = 0.0) -> History:
    """Leaves the model with its best weights, however the run ends. An error of `goal` is good enough."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        modes.evaluating(model),
        modes.without_autocast(next(model.parameters())),
        tqdm(unit=" steps", disable=not progress) as bar,
    ):
        run = _Run(model, task, budget, bar, goal)
        try:
            run.all_stages(restarts)
        except KeyboardInterrupt:
            run.history.stopped = "interrupted"
        finally:
            run.restore_best()
    return run.history


class _Run:
    best: _Snapshot

    def __init__(self, model: nn.Module, task: Task, budget: Budget, bar: tqdm, goal: float) -> None:
        self.model, self.task, self.budget, self.bar, self.goal = model, task, budget, bar, goal
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        settle_domains(model, first_points(task.everything or task.training, 4 * WATCHED_POINTS))
        self.widths = [residual.shape[1] for residual in residuals_of(model, first_points(task.training, 16))]
        self.points = max(len(condition.points) for condition in task.training)
        # A few points of each condition show the model's structure and scale.
        self.sample = first_points(task.training, max(16, min(128, _FIRST_ROWS // sum(self.widths))))
        self.marquardt, self.history = Marquardt(model, self.sample), History()
        if task.balance:
            self.marquardt.balance(self.sample)
        self.margin = 1.0  # the share of the best error that new weights must get below
        if self.record("start") == math.inf:
            raise ValueError("the model gives NaN or infinity before any training: check its weights")

    def all_stages(self, restarts: int) -> None:
        most_points = self.affordable_points()
        needs_adam = most_points < self.points
        closing = _CLOSING_STEPS if self.task.everything and not needs_adam and self.budget.steps >= 10 else 0
        if most_points:
            self.attempts(most_points, restarts, closing, restart_until=0.5 if needs_adam else 1)
        if needs_adam:
            self.descend(from_scratch=not most_points)
        elif closing:
            self.close()

    def goes_on(self, reserved_steps: int = 0) -> bool:
        if self.score(self.best) <= self.goal:
            return False
        if not (allowed := self.budget.allows(self.history, 1 + reserved_steps)):
            self.history.stopped = "budget"
        return allowed

    def attempts(self, most_points: int, restarts: int, reserved_steps: int, restart_until: float) -> None:
        """From the present weights, and then from new ones for as long as that pays. Restarts end at this share
        of the budget."""

        def may_restart() -> bool:
            return self.goes_on(reserved_steps) and self.budget.spent(self.history) < restart_until

        was_trained = not all(layer.is_untrained for layer in self.model.modules() if isinstance(layer, GridModule))
        self.attempt(most_points, lambda: self.goes_on(reserved_steps))
        failures = 0
        while may_restart():
            overfits = (self.history[-1].validation or 0) > 2 * self.history[-1].error  # so it was not stuck
            if failures >= (min(restarts, 1) if overfits else restarts):
                break
            before = self.score(self.best)
            self.margin = 0.5 if was_trained else 0.98  # what a model has learned elsewhere is not given up lightly
            self.reset()
            self.attempt(most_points, may_restart)
            failures = 0 if self.score(self.best) < 0.8 * before else failures + 1
        self.margin = 1.0

    def attempt(self, most_points: int, goes_on: Callable[[], bool]) -> None:
        """Levenberg-Marquardt, until it gains little."""
        marquardt, errors = self.marquardt, list[float]()
        few = max(_FIRST_ROWS // max(self.widths), _FEWEST_POINTS // 2)
        points = min(most_points, self.points if self.points <= 2 * few else few)
        marquardt.damping = None
        while goes_on():
            if marquardt.damping is None:
                marquardt.match_scale(self.sample)
            if self.task.balance and len(self.history) - 1 in _BALANCED_AT:
                marquardt.balance(self.sample)
                errors.clear()
            conditions = first_points(self.task.training, points)
            moved = marquardt.step(conditions)
            errors.append(self.record("Levenberg-Marquardt"))
            # Adam sees all the points, so it gets its turn soon once these steps are slow or time is short.
            is_pressed = most_points < self.points and (points == most_points or self.budget.spent(self.history) > 0.5)
            patience = 2 if is_pressed else max(_PATIENCE, len(errors) // 2)
            stalled = not moved or not min(errors[-patience:]) < 0.9 * min(errors[:-patience], default=math.inf)
            if points < most_points and not (stalled and is_pressed):
                if stalled or self.error(self.latest.squares) > 1.15 * self.error(mean_squares(self.model, conditions)):
                    points = min(2 * points, most_points)
                    del errors[: -_PATIENCE // 2]
            elif stalled:
                return

    def descend(self, from_scratch: bool) -> None:
        """Adam. Its rate falls whenever it gains nothing, and in any case towards the end of the budget."""
        self.restore_best()
        if not self.goes_on():
            return
        if from_scratch:
            self.marquardt.match_scale(self.sample)
        sizes = {p: steps.usual_size(p) for p in self.parameters} | self.marquardt.step_sizes(self.sample)
        adam = Adam(self.model, sizes, self.marquardt.weights)
        rate = _FIRST_RATE * (1 if from_scratch else min(1, self.error(self.best.squares)))
        least, setbacks, falls = math.inf, 0, 0
        while falls < _MOST_FALLS and self.goes_on():
            fading = min(1, 3 * (1 - self.budget.spent(self.history)))
            adam.step(self.task.training, rate * fading / 3**falls)
            error = self.record("Adam")
            if error < 0.995 * least:
                least, setbacks = error, 0
            else:
                setbacks += 1
            if setbacks == _SETBACKS:
                setbacks, falls = 0, falls + 1

    def close(self) -> None:
        """Learn from the held-out rows too, until they are fitted about as well as the others."""
        self.restore_best()
        self.marquardt.damping, enough = self.best.damping, max(self.best.step.error, self.goal)
        self.task, self.margin = Task(self.task.everything), math.inf  # with no validation set, every step is kept
        for _ in range(_CLOSING_STEPS):
            error = self.error(mean_squares(self.model, self.task.training))
            if error > enough and self.budget.allows(self.history, 0):
                self.marquardt.step(self.task.training)
                self.record("Levenberg-Marquardt")

    def reset(self) -> None:
        """New random weights, where modules can draw them. Frozen parameters and buffers stay."""
        self.restore_best()
        others = [*[p for p in self.model.parameters() if not p.requires_grad], *self.model.buffers()]
        kept = [tensor.clone() for tensor in others]
        for module in self.model.modules():
            if hasattr(module, "reset_parameters") and list(module.parameters(recurse=False)):
                module.reset_parameters()  # type: ignore[operator]
        _assign(others, kept)

    def record(self, method: str) -> float:
        """Measure the model, and keep its weights if they are the best so far. Returns the error that decides."""
        squares, validation = mean_squares(self.model, first_points(self.task.training, WATCHED_POINTS)), None
        if self.task.validation:
            validation = _root_mean(mean_squares(self.model, first_points(self.task.validation, WATCHED_POINTS)))
        step = Step(self.budget.elapsed(), _root_mean(squares), validation, method)
        values = [parameter.detach().clone() for parameter in self.parameters]
        self.latest = now = _Snapshot(values, squares, step, self.marquardt.damping)
        if not self.history or self.score(now) < self.margin * self.score(self.best):
            self.best, self.margin = now, max(self.margin, 1)
        self.history.append(step)
        self.bar.set_postfix_str(f"error {self.best.step.validation or self.best.step.error:.2e}", refresh=False)
        self.bar.update(len(self.history) > 1)
        return self.score(now)

    def error(self, squares: Tensor) -> float:
        """With the columns' weights, which the history leaves out."""
        return _root_mean(squares * self.marquardt.weights)

    def score(self, snapshot: _Snapshot) -> float:
        return self.error(snapshot.squares) if snapshot.step.validation is None else snapshot.step.validation

    def restore_best(self) -> None:
        _assign(self.parameters, self.best.values)
        self.history.kept = self.best.step

    def affordable_points(self) -> int:
        """How many points of each condition a Jacobian can have; 0 if too few to be of use."""
        if not self.marquardt.linearisation.is_complete:
            return 0
        points, most_rows = self.points, affordable_rows(list(self.marquardt.linearised(self.sample).blocks.values()))
        while True:
            conditions = first_points(self.task.training, points)
            if sum(len(own.points) * width for own, width in zip(conditions, self.widths, strict=True)) <= most_rows:
                return points
            if (points := points * 9 // 10) < _FEWEST_POINTS:
                return 0


def _root_mean(squares: Tensor) -> float:
    return float(squares.mean().sqrt().nan_to_num(math.inf, math.inf))


@torch.no_grad()
def _assign(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)
