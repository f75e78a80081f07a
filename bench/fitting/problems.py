"""The functions and PDEs of the benchmark, in float64."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import Tensor, pi

from examples.franke import franke, halton
from pukan_triton import PUKAN, derivatives

Box = Sequence[tuple[float, float]]
Condition = tuple[Tensor, Callable[[Any, Tensor], Tensor]]
UNIT, SYMMETRIC = (0.0, 1.0), (-1.0, 1.0)


@dataclass
class Problem:
    exact: Callable[[Tensor], Tensor]
    box: Box
    hidden: Sequence[int] = (5,)
    seconds: float = 4
    conditions: Sequence[Condition] = ()  # a PDE's; a regression has none
    weights: Sequence[float] = (1,)  # of the conditions' mean squares, for the optimisers that need to be told
    margin: float = 0  # by which the network's domain exceeds the box at each end, as a share of its width

    @property
    def widths(self) -> list[int]:
        return [len(self.box), *self.hidden, 1]

    def network(self, seed: int) -> PUKAN:
        torch.manual_seed(seed)
        domain = [(lo - self.margin * (hi - lo), hi + self.margin * (hi - lo)) for lo, hi in self.box]
        return PUKAN(self.widths, domain=domain, scale=2 if self.conditions else None, dtype=torch.float64)

    def data(self) -> tuple[Tensor, Tensor]:
        x = stretched(halton(1000, len(self.box)), self.box)
        return x, self.exact(x)

    def test_data(self) -> tuple[Tensor, Tensor]:
        x = stretched(torch.rand(2000, len(self.box), generator=torch.Generator().manual_seed(0)), self.box)
        return x, self.exact(x)

    @torch.no_grad()
    def error(self, model: Callable[[Tensor], Tensor]) -> float:
        """The RMSE on points that no training has seen; infinite for NaN."""
        x, y = self.test_data()
        return float((model(x) - y).square().mean().sqrt().nan_to_num(math.inf))


def stretched(unit: Tensor, box: Box) -> Tensor:
    lo, hi = torch.tensor(box, dtype=torch.float64).T
    return lo + (hi - lo) * unit.double()


def function(text: str) -> Callable[[Tensor], Tensor]:
    """An expression in x0, x1, ... as a function from (N, d) to (N, 1)."""
    on_arrays = sympy.lambdify(sympy.symbols("x:9"), sympy.sympify(text))
    return lambda x: torch.as_tensor(on_arrays(*x.numpy().T, *[0] * (9 - x.shape[1]))).expand(len(x)).unsqueeze(1)


def _grid(first: Sequence[float] | Tensor, second: Sequence[float] | Tensor) -> Tensor:
    return torch.cartesian_prod(torch.as_tensor(first).double(), torch.as_tensor(second).double())


def _helmholtz() -> Problem:
    def exact(points: Tensor) -> Tensor:
        return torch.sin(pi * points[:, :1]) * torch.sin(4 * pi * points[:, 1:])

    def equation(model: Any, points: Tensor) -> Tensor:
        u = derivatives(model, points)
        return u.laplacian + 100 * u.value + (17 * pi**2 - 100) * exact(points)

    sides = _grid(UNIT, torch.linspace(0, 1, 100))
    inside, boundary = torch.quasirandom.SobolEngine(2).draw(1000).double(), torch.cat([sides, sides.flip(1)])
    conditions = [(inside, equation), (boundary, lambda model, points: model(points))]
    return Problem(exact, [UNIT] * 2, (5, 5), 15, conditions, (1, 1e4))


def _wave() -> Problem:
    def exact(points: Tensor) -> Tensor:
        return torch.sin(pi * points[:, :1]) * torch.cos(pi * points[:, 1:])

    def equation(model: Any, points: Tensor) -> Tensor:
        u_xx, u_tt = derivatives(model, points).second.unbind(-1)
        return u_tt - u_xx

    def start(model: Any, points: Tensor) -> Tensor:
        u = derivatives(model, points)
        return torch.cat([u.value - exact(points), u.gradient[..., 1] / pi], 1)

    box = [UNIT, (0.0, 3.0)]
    conditions = [
        (stretched(torch.quasirandom.SobolEngine(2).draw(1000), box), equation),
        (_grid(UNIT, torch.linspace(0, 3, 150)), lambda model, points: model(points)),
        (_grid(torch.linspace(0, 1, 100), [0.0]), start),
    ]
    return Problem(exact, box, (5, 5), 8, conditions, (1, 100, 200))


MAIN = {
    "Franke, [2, 12, 12, 1]": Problem(franke, [UNIT] * 2, (12, 12), 4),
    "Franke, [2, 6, 6, 1]": Problem(franke, [UNIT] * 2, (6, 6), 10),
    "Helmholtz, [2, 5, 5, 1]": _helmholtz(),
}

# No setting of `fit` or `solve` was chosen by looking at these.
UNTUNED = {
    "Runge's function, [2, 8, 8, 1]": Problem(function("1/(1 + 4*x0**2 + 9*(x1 - x0/2)**2)"), [SYMMETRIC] * 2, (8, 8)),
    "a chirp, [2, 10, 1]": Problem(function("sin(3*x0*x1 + 2*x0**2)*exp(-x1/2)"), [SYMMETRIC] * 2, (10,)),
    "three inputs, [3, 8, 8, 1]": Problem(function("log(2 + x0*x1 + x2**2)*cos(2*x0 - x2)"), [UNIT] * 3, (8, 8)),
    "the wave equation, [2, 5, 5, 1]": _wave(),
}
# The same on the domain that `fit` would choose, for every optimiser.
UNTUNED |= {f"{name}, with a margin": replace(own, margin=1 / 8) for name, own in UNTUNED.items() if not own.conditions}

# pykan's tutorial, and equations from the Feynman lectures on the ranges that pykan gives them.
_EQUATIONS: list[tuple[str, str, Box]] = [
    ("tutorial", "exp(sin(pi*x0) + x1**2)", [SYMMETRIC] * 2),
    ("I.6.20a", "exp(-x0**2/2)/sqrt(2*pi)", [(-3, 3)]),
    ("I.6.20", "exp(-x0**2/(2*x1**2))/sqrt(2*pi*x1**2)", [SYMMETRIC, (0.5, 2)]),
    ("I.12.1", "x0*x1", [SYMMETRIC] * 2),
    ("I.12.4", "x0/(4*pi*x1*x2**2)", [SYMMETRIC, (0.5, 2), (0.5, 2)]),
    ("I.14.4", "x0*x1**2/2", [UNIT, SYMMETRIC]),
    ("I.16.6", "(x0 + x1)/(1 + x0*x1/x2**2)", [(-0.8, 0.8), (-0.8, 0.8), (1, 2)]),
    ("I.25.13", "x0/x1", [SYMMETRIC, (0.5, 2)]),
    ("I.26.2", "asin(x0*sin(x1))", [(0, 0.99), (0, 2 * pi)]),
    ("I.27.6", "1/(1/x0 + x2/x1)", [(0.5, 2), (1, 2), (0.5, 2)]),
    ("I.39.11", "x1*x2/(x0 - 1)", [(1.5, 3), UNIT, UNIT]),
]
EQUATIONS = {name: Problem(function(text), box) for name, text, box in _EQUATIONS}
