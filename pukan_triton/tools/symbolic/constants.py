"""An expression's constants: fitted together to the data, and then made as simple as the data allow."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import sympy
from scipy.optimize import least_squares

_COMPLEX_STEP = 1e-100  # f(c + ih).imag / h is f'(c), with no cancellation, whatever the size of c


class Data(NamedTuple):
    symbols: Sequence[sympy.Symbol]
    x: np.ndarray  # (rows, symbols)
    y: np.ndarray
    spread: float
    rounding: float  # the relative error that rounding the data can cause


def numeric(arguments: Sequence[sympy.Symbol], expression: sympy.Expr) -> Callable[..., np.ndarray]:
    analytic = {"abs": lambda z: z * np.sign(np.real(z))}
    return sympy.lambdify(arguments, expression, [analytic, "scipy", "numpy"], docstring_limit=0)


def misfit(expression: sympy.Expr, data: Data) -> np.ndarray:
    """Relative to the spread."""
    if expression.has(sympy.I, sympy.zoo, sympy.nan):
        return np.full_like(data.y, np.inf)
    return (numeric(data.symbols, expression)(*data.x.T) - data.y) / data.spread


def rms(values: np.ndarray) -> float:
    return float(np.nan_to_num(np.sqrt(np.mean(values**2)), nan=np.inf, posinf=np.inf))


def information(error: float, constants: int, data: Data) -> float:
    """Twice the Bayesian criterion's price for each constant, against the error. Less is better."""
    rows = len(data.y)
    return rows * 2 * math.log(max(error, data.rounding)) + 2 * math.log(rows) * constants


class _Template:
    """An expression with its floats as variables."""

    def __init__(self, expression: sympy.Expr, data: Data) -> None:
        floats = sorted(expression.atoms(sympy.Float))
        self.names, self.start = sympy.symbols(f"c:{len(floats)}"), np.array(floats, dtype=float)
        self.expression, self.data = expression.xreplace(dict(zip(floats, self.names, strict=True))), data
        self.function = numeric([*self.names, *data.symbols], self.expression)

    def misfit(self, values: np.ndarray) -> np.ndarray:
        return (self.function(*values, *self.data.x.T) - self.data.y) / self.data.spread

    def fitted(self, values: np.ndarray, free: np.ndarray) -> tuple[np.ndarray, float]:
        """The best values of the free constants, and their error."""

        def merged(own: np.ndarray) -> np.ndarray:
            whole = values.copy()
            whole[free] = own
            return whole

        def jacobian(own: np.ndarray) -> np.ndarray:
            nudged = merged(own)[:, None] + 1j * _COMPLEX_STEP * np.eye(len(values))[:, free]
            return np.nan_to_num(self.misfit(nudged[..., None]).imag.T / _COMPLEX_STEP, posinf=0, neginf=0)

        if not free.any() or (error := rms(self.misfit(values))) > 1e50:
            return values, rms(self.misfit(values))
        result = least_squares(
            lambda own: self.misfit(merged(own)),
            values[free],
            jacobian,
            x_scale="jac",
            max_nfev=25,
            xtol=1e-14,
            gtol=None,
            ftol=1e-6,
        )
        return merged(result.x), min(error, rms(result.fun))

    def filled(self, values: Sequence[Any]) -> sympy.Expr:
        return self.expression.xreplace(dict(zip(self.names, map(sympy.sympify, values), strict=True)))


class Polished(NamedTuple):
    expression: sympy.Expr
    error: float
    information: float


def polished(expression: sympy.Expr, data: Data) -> Polished:
    """With the best constants."""
    if rms(misfit(expression := _without_spare_factors(expression), data)) == np.inf:
        return Polished(expression, np.inf, np.inf)
    template = _Template(expression, data)
    values, error = template.fitted(template.start, np.ones(len(template.start), bool))
    return Polished(template.filled(values.tolist()), error, information(error, len(values), data))


def simplified(expression: sympy.Expr, data: Data) -> sympy.Expr:
    """Constants become 0, simple fractions or multiples of π, one at a time, while the others make up for it."""
    template = _Template(_without_spare_factors(expression), data)
    values, free = template.start, np.ones(len(template.start), bool)
    error, exact = rms(template.misfit(values)), {}
    for propose in (lambda value: [sympy.S.Zero], _nearby_numbers):
        for index in sorted(np.flatnonzero(free).tolist(), key=lambda index: abs(values[index])):
            for number in propose(values[index]):
                trial, others = values.copy(), free.copy()
                trial[index], others[index] = float(number), False
                trial, new_error = template.fitted(trial, others)
                if information(new_error, 0, data) < information(error, 1, data):
                    values, free, error, exact[index] = trial, others, new_error, number
                    break
        if exact:  # SymPy can now drop or merge terms, which changes the constants
            shorter = template.filled([exact.get(index, float(value)) for index, value in enumerate(values)])
            return simplified(shorter, data) if rms(misfit(shorter, data)) < np.inf else expression
    return template.filled(values.tolist())


def _nearby_numbers(value: float) -> list[sympy.Expr]:
    """The simplest first."""
    numbers = []
    for unit in (sympy.S.One, sympy.S.Half, sympy.pi / 2, sympy.Rational(1, 3), sympy.Rational(1, 4)):
        count = round(value / float(unit))
        if 0 < abs(count) <= 12 and abs(count * float(unit) / value - 1) < 0.03:
            numbers.append(count * unit)
    return list(dict.fromkeys(numbers))


def _without_spare_factors(expression: sympy.Expr) -> sympy.Expr:
    """c·(a·x + b)² has a constant too many, and so have products and logarithms of sums: a is taken out."""

    def split(part: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr]:
        varying = [term for term in part.as_ordered_terms() if term.free_symbols]
        if not varying or not (leading := abs(varying[0].as_coeff_Mul()[0])).is_Float:
            return sympy.S.One, part
        sign, first = sympy.sign(varying[0].as_coeff_Mul()[0]), varying[0].as_coeff_Mul()[1]
        return leading, sign * first + (part - varying[0]) / leading

    if not expression.args:
        return expression
    expression = expression.func(*map(_without_spare_factors, expression.args))
    if expression.is_Mul:
        return sympy.Mul(*[piece for factor in expression.args for piece in split(factor)])
    if expression.is_Pow or isinstance(expression, sympy.Abs | sympy.log):
        factor, rest = (expression.func(piece, *expression.args[1:]) for piece in split(expression.args[0]))
        return factor + rest if isinstance(expression, sympy.log) else factor * rest
    return expression
