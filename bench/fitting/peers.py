"""Other ways to train. Each run gives a curve of (CPU seconds, test RMSE); measuring the error is not timed."""

import contextlib
import io
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .problems import Problem

Curve = list[tuple[float, float]]


def _loss_closure(problem: Problem, model: nn.Module, factor: float = 1) -> Callable[[], Any]:
    x, y = problem.data()
    conditions = problem.conditions or [(x, lambda model, x: model(x) - y)]

    def closure() -> Tensor:
        model.zero_grad()
        terms = [residual(model, points).square().mean() for points, residual in conditions]
        loss = factor * torch.stack([weight * term for weight, term in zip(problem.weights, terms, strict=True)]).sum()
        loss.backward()
        return loss

    return closure


def _curve(problem: Problem, model: nn.Module, step: Callable[[float], Any]) -> Curve:
    """Call `step` with the share of the time that is spent, until all of it is."""
    curve, spent = [(0.0, problem.error(model))], 0.0
    while spent < problem.seconds:
        start = time.process_time()
        step(spent / problem.seconds)
        spent += time.process_time() - start
        if spent > min(1.05 * curve[-1][0], problem.seconds):
            curve.append((spent, problem.error(model)))
    return curve


def adamw_then_lbfgs(problem: Problem, seed: int) -> Curve:
    model = problem.network(seed)
    closure = _loss_closure(problem, model, 1e6)  # L-BFGS drops curvature pairs below a fixed 1e-10
    adamw = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    lbfgs = torch.optim.LBFGS(model.parameters(), tolerance_grad=0, tolerance_change=0, line_search_fn="strong_wolfe")
    return _curve(problem, model, lambda spent: (adamw if spent < 1 / 3 else lbfgs).step(closure))


def ssbroyden(problem: Problem, seed: int) -> Curve:
    with _in_float64():  # which scimba sets when it is imported
        from scimba_torch.optimizers.ssbroyden import SSBroyden

        model = problem.network(seed)
        closure, optimiser = _loss_closure(problem, model), SSBroyden(model.parameters(), method="ssbroyden")
        adamw = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
        warm_up = 0.15 if problem.conditions else 0  # it gains 30 times on Helmholtz, and loses on Franke
        return _curve(problem, model, lambda spent: (adamw if spent < warm_up else optimiser).step(closure))


class _Residuals(nn.Module):
    """A PDE as a regression on zeros. A row holds a point, and then each condition's factor for it."""

    def __init__(self, problem: Problem, model: nn.Module) -> None:
        super().__init__()
        self.problem, self.model = problem, model

    def rows(self) -> Tensor:
        sets = [points for points, _ in self.problem.conditions]
        factors = torch.diag(torch.tensor(self.problem.weights) / torch.tensor([len(points) for points in sets])).sqrt()
        return torch.cat([torch.cat([p, f.expand(len(p), -1)], 1) for p, f in zip(sets, factors, strict=True)])

    def forward(self, rows: Tensor) -> Tensor:
        points, factors = rows.tensor_split([len(self.problem.box)], 1)
        residuals = torch.cat([residual(self.model, points) for _, residual in self.problem.conditions], 1)
        return (residuals * factors).sum(1, keepdim=True)


def levenberg_marquardt(problem: Problem, seed: int) -> Curve:
    import torch_levenberg_marquardt as package

    model = problem.network(seed)
    trained: nn.Module = model
    x, y = problem.data()
    if problem.conditions:
        trained = _Residuals(problem, model)
        x = trained.rows()
        y = x.new_zeros(len(x), 1)
    module = package.training.LevenbergMarquardtModule(trained, solve_method="cholesky")  # its fastest
    return _curve(problem, model, lambda spent: module.training_step(x, y))


@contextlib.contextmanager
def _in_float64() -> Iterator[None]:
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@contextlib.contextmanager
def _pykan(problem: Problem, seed: int) -> Iterator[tuple[Any, dict[str, Tensor]]]:
    """A silenced model and its data. pykan evaluates the test set at every step, so it gets a tiny one."""
    from kan import KAN

    x, y = problem.data()
    data = {"train_input": x, "train_label": y, "test_input": x[:8], "test_label": y[:8]}
    with (
        _in_float64(),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
        tempfile.TemporaryDirectory() as folder,  # `prune` and `refine` save checkpoints, whatever `auto_save` says
    ):
        yield KAN(problem.widths, grid=3, k=3, seed=seed, ckpt_path=folder), data


def pykan_fit(problem: Problem, seed: int) -> Curve:
    """Its recipe for accuracy: L-BFGS on finer and finer grids. It skips its symbolic branch by itself."""
    curve, spent = [], 0.0
    with _pykan(problem, seed) as (model, data):
        for intervals in (3, 5, 10, 20):
            start = time.process_time()
            if intervals > 3:
                model.save_act = True
                model(data["train_input"])
                model = model.refine(intervals)
            model.fit(data, opt="LBFGS", steps=25)
            spent += time.process_time() - start
            curve.append((spent, problem.error(model)))
    return curve


def pykan_formula(problem: Problem, seed: int) -> tuple[float, str | None]:
    """The steps of its tutorial: the seconds, and the formula unless it failed."""
    library = ["x", "x^2", "x^3", "x^4", "1/x", "1/x^2", "exp", "log", "sqrt", "tanh", "sin", "arcsin", "gaussian"]
    with _pykan(problem, seed) as (model, data):
        start = time.process_time()
        try:
            model.fit(data, opt="LBFGS", steps=50, lamb=0.001)
            model = model.prune()
            model.fit(data, opt="LBFGS", steps=50)
            model = model.refine(10)
            model.fit(data, opt="LBFGS", steps=50)
            model.auto_symbolic(lib=library)
            model.fit(data, opt="LBFGS", steps=50)
            found = str(model.symbolic_formula(var=[f"x{k}" for k in range(len(problem.box))])[0][0])
        except (RuntimeError, ValueError, UnboundLocalError):  # its least squares fail once a weight is NaN
            found = None
        return time.process_time() - start, found
