"""The record of a run, and its budget."""

import math
import numbers
import time
from typing import NamedTuple

from ..grid.settings import checked_count

clock = time.perf_counter
DEFAULT_STEPS = 300


class Step(NamedTuple):
    seconds: float  # since the start
    error: float  # the RMS residual on the training points
    validation: float | None  # the same on the validation set, for as long as there is one
    method: str  # "start", "Levenberg-Marquardt" or "Adam"


class History(list[Step]):
    """One entry for each step, after one for the start. `kept` is the entry whose weights the model now has, and
    `stopped` says why the run ended: "budget", "converged" or "interrupted"."""

    kept: Step
    stopped = "converged"

    def __repr__(self) -> str:
        summary = f"{len(self) - 1} steps in {self[-1].seconds:.1f} s, {self.stopped}: error {self.kept.error:.2g}"
        validations = [step.validation for step in self if step.validation is not None]
        return f"{summary}, validation error {min(validations):.2g}" if validations else summary


class Budget:
    """Seconds and steps; whichever runs out first. With neither, there are DEFAULT_STEPS."""

    def __init__(self, seconds: float | None, steps: int | None) -> None:
        if seconds is not None and not (isinstance(seconds, numbers.Real) and float(seconds) > 0):
            raise ValueError(f"seconds must be a positive number; got {seconds!r}")
        self.seconds = math.inf if seconds is None else float(seconds)
        self.steps = math.inf if seconds else DEFAULT_STEPS
        if steps is not None:
            self.steps = checked_count("steps", steps, 0, 2**62)
        self.started = clock()

    def elapsed(self) -> float:
        return clock() - self.started

    def spent(self, history: History) -> float:
        """As a share of the budget."""
        return max(self.elapsed() / self.seconds, (len(history) - 1) / max(self.steps, 1))

    def allows(self, history: History, more: int) -> bool:
        """Whether so many more steps fit, if each takes as long as the last."""
        last = history[-1].seconds - history[-2].seconds if len(history) > 1 else 0
        return len(history) - 1 + more <= self.steps and self.elapsed() + more * last <= self.seconds
