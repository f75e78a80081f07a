"""`fit`, `solve` and `formula` beside their peers, as tables. Each of our errors comes from a run with that budget."""

import importlib.util
import math
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from unittest import mock

import sympy
import torch
from matplotlib.figure import Figure

from pukan_triton import PUKAN, NoFormulaError, fit, formula, solve

from . import peers
from .cache import cached
from .peers import Curve
from .problems import EQUATIONS, MAIN, UNTUNED, Problem, function

Rows = list[list[str]]
_BASELINE = "AdamW, then L-BFGS"
_OPTIMISERS = {  # with the module that each needs
    _BASELINE: ("torch", peers.adamw_then_lbfgs),
    "torch-levenberg-marquardt": ("torch_levenberg_marquardt", peers.levenberg_marquardt),
    "SSBroyden": ("scimba_torch", peers.ssbroyden),
}
_SHARES = (1 / 8, 1 / 4, 1 / 2, 1)  # of the peers' time
_RECOVERED = 1e-6  # the relative error on unseen points below which a formula counts as the right one


def our_error(problem: Problem, model: PUKAN, seconds: float) -> float:
    with mock.patch("pukan_triton.training.history.clock", time.process_time):
        if problem.conditions:
            solve(model, problem.conditions, seconds=seconds, progress=False)
        else:
            fit(model, *problem.data(), seconds=seconds, progress=False)
    return problem.error(model)


def _best_by(curves: Sequence[Curve], seconds: float) -> float:
    """A peer is given its lowest test error so far, which it could not have known."""
    return median(min((error for spent, error in curve if spent <= seconds), default=math.inf) for curve in curves)


def _default_network(problem: Problem, seed: int) -> PUKAN:
    torch.manual_seed(seed)
    return PUKAN(problem.widths, dtype=torch.float64)


def optimisers(seeds: range, out: Path) -> Rows:
    present = {label: run for label, (module, run) in _OPTIMISERS.items() if importlib.util.find_spec(module)}
    rows, figure = (
        [["RMSE", "seconds", *present, "ours in half the time", "ours"]],
        Figure((12, 3.8), layout="constrained"),
    )
    for axes, (name, problem) in zip(figure.subplots(1, len(MAIN)), MAIN.items(), strict=True):
        cells = []
        for label, run in present.items():
            curves = [cached(out, run, name, problem, seed) for seed in seeds]
            times = [problem.seconds * step / 50 for step in range(1, 51)]
            axes.semilogy(times, [_best_by(curves, seconds) for seconds in times], label=label)
            cells.append(_best_by(curves, math.inf))
        budgets = [share * problem.seconds for share in _SHARES]
        ours = [median(our_error(problem, problem.network(seed), budget) for seed in seeds) for budget in budgets]
        axes.semilogy(budgets, ours, "o-", color="black", label="solve" if problem.conditions else "fit")
        axes.set(title=name, xlabel="CPU seconds", ylabel="test RMSE")
        axes.legend(fontsize=8)
        rows.append([name, f"{problem.seconds:g}", *[f"{error:.1e}" for error in (*cells, *ours[-2:])]])
    figure.savefig(out / "fitting.png")
    return rows


def untuned(seeds: range, out: Path) -> Rows:
    rows = [["RMSE", "seconds", _BASELINE, "ours", "ratio"]]
    for name, problem in UNTUNED.items():
        theirs = _best_by([cached(out, peers.adamw_then_lbfgs, name, problem, seed) for seed in seeds], math.inf)
        ours = median(our_error(problem, problem.network(seed), problem.seconds) for seed in seeds)
        rows.append([name, f"{problem.seconds:g}", f"{theirs:.1e}", f"{ours:.1e}", f"{theirs / ours:.0f}"])
    return rows


def against_pykan(seeds: range, out: Path) -> Rows:
    rows = [["RMSE", "pykan's seconds", "pykan", "ours in a twentieth"]]
    for name, problem in EQUATIONS.items() if importlib.util.find_spec("kan") else ():
        best = [min(cached(out, peers.pykan_fit, name, problem, seed), key=lambda point: point[1]) for seed in seeds]
        seconds, theirs = map(median, zip(*best, strict=True))
        ours = median(our_error(problem, _default_network(problem, seed), seconds / 20) for seed in seeds)
        rows.append([name, f"{seconds:.0f}", f"{theirs:.1e}", f"{ours:.1e}"])
    return rows


def our_formula(problem: Problem, seed: int) -> tuple[float, str | None]:
    start, model, data = time.process_time(), _default_network(problem, seed), problem.data()
    fit(model, *data, steps=40, progress=False)
    try:
        found = str(formula(model, *data, progress=False).expressions[0])
    except NoFormulaError:
        found = None
    return time.process_time() - start, found


def _is_right(problem: Problem, text: str | None) -> bool:
    if text is None or sympy.sympify(text).has(sympy.nan, sympy.zoo, sympy.I):
        return False
    return problem.error(function(text)) < _RECOVERED * float(problem.test_data()[1].std())


def formulas(seeds: range, out: Path) -> Rows:
    """Training is included in the seconds. We get twice the seeds on the tutorial, and pykan two on the others."""
    rows = [["formula", "ours: right", "wrong", "seconds", "pykan: right", "wrong", "seconds"]]
    has_pykan = importlib.util.find_spec("kan")
    for name, problem in EQUATIONS.items():
        our_seeds, their_seeds = (range(2 * len(seeds)), seeds) if name == "tutorial" else (seeds, seeds[:2])
        ours = [our_formula(problem, seed) for seed in our_seeds]
        theirs = [cached(out, peers.pykan_formula, name, problem, seed) for seed in their_seeds if has_pykan]
        rows.append([name, *tally(problem, ours), *tally(problem, theirs)])
    return rows


def tally(problem: Problem, runs: Sequence[tuple[float, str | None]]) -> list[str]:
    if not runs:
        return ["-"] * 3
    verdicts = [_is_right(problem, text) for _, text in runs if text is not None]
    return [f"{sum(verdicts)} of {len(runs)}", str(verdicts.count(False)), f"{median(run[0] for run in runs):.1f}"]
