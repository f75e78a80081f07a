"""One edge's curve as a sum of one or two terms c·f(a·t + b), with each f from a library."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import sympy
from scipy.optimize import least_squares

from .constants import numeric

LIBRARY: tuple[Callable[[Any], Any], ...] = (
    lambda z: z**2,
    lambda z: z**3,
    lambda z: z**4,
    lambda z: 1 / z,
    lambda z: 1 / z**2,
    lambda z: 1 / z**3,
    lambda z: 1 / sympy.sqrt(z),
    lambda z: sympy.exp(-(z**2)),
    sympy.sqrt,
    sympy.exp,
    sympy.log,
    sympy.sin,
    sympy.tanh,
    sympy.asin,
    sympy.atan,
    sympy.Abs,
)

_Z = sympy.Symbol("z")
_POINTS = 64  # of a curve
# The (a, b) that are scanned, for t from -1 to 1. Shifts of just over 1 put a singularity just beyond an end.
_SLOPES = np.geomspace(0.25, 24, 28)
_SHIFTS = np.concatenate([np.linspace(0, 0.9, 7), 1 + np.geomspace(0.01, 8, 9)])
_A, _SHIFT = (grid.ravel() for grid in np.meshgrid(np.r_[_SLOPES, -_SLOPES[::3]], np.r_[_SHIFTS, -_SHIFTS[1:]]))


class Function(NamedTuple):
    expression: sympy.Expr  # in _Z
    values: Callable[[np.ndarray], np.ndarray]
    cost: float  # of a term, in factors of e by which it must lower a curve's error


class Term(NamedTuple):
    function: Function
    a: float
    b: float


class Curve(NamedTuple):
    terms: Sequence[Term]
    coefficients: np.ndarray  # the constant, and then each term's
    error: float  # RMS

    @property
    def cost(self) -> float:
        return sum(term.function.cost for term in self.terms)

    def rank(self, accuracy: float) -> float:
        """Less is likelier. Errors below `accuracy` tell nothing."""
        return np.log(self.error + accuracy) + self.cost

    def of(self, t: sympy.Expr) -> sympy.Expr:
        terms = [function.expression.xreplace({_Z: float(a) * t + float(b)}) for function, a, b in self.terms]
        return sympy.Add(*[float(c) * term for c, term in zip(self.coefficients, [sympy.S.One, *terms], strict=True)])


def library(more: Sequence[Callable[[Any], Any]]) -> list[Function]:
    """The identity, then LIBRARY and the user's functions."""
    functions = [Function(_Z, lambda z: z, 0.4)]
    for function in (*LIBRARY, *more):
        try:
            expression = sympy.sympify(function(_Z))
            values = numeric([_Z], expression)
            np.asarray(values(_SLOPES * (1 + 0j)), complex).reshape(_SLOPES.shape)
        except (TypeError, ValueError, NameError, AttributeError, NotImplementedError) as error:
            raise TypeError(
                f"functions must map a SymPy expression to one that NumPy or SciPy can evaluate, as sympy.cosh does; "
                f"{function!r} does not: {error}"
            ) from error
        functions.append(Function(expression, values, _cost(expression, values)))
    return functions


def _cost(expression: sympy.Expr, values: Callable[[np.ndarray], np.ndarray]) -> float:
    """Mostly the number of constants that matter: in c·(a·t + b)² or c·exp(a·t + b), one of the three is spare."""
    z = np.linspace(0.1, 0.9, 9) + 1e-100j
    value, slope = values(z).real, values(z).imag * 1e100
    changes = np.nan_to_num([np.ones(len(z)), value, slope, z.real * slope])
    return 0.4 * (np.linalg.matrix_rank(changes, tol=1e-9) - 1) + 0.02 * sympy.count_ops(expression)


def candidates(t: np.ndarray, y: np.ndarray, functions: Sequence[Function], accuracy: float) -> list[Curve]:
    """Curves for y as a function of t. They get a second term only if one leaves more error than `accuracy`."""
    chosen = np.argsort(t)[np.linspace(0, len(t) - 1, _POINTS).astype(int)]
    middle, reach, size = (t.max() + t.min()) / 2, np.ptp(t) / 2 or 1, y.std() or 1
    t, y, accuracy = (t[chosen] - middle) / reach, y[chosen] / size, accuracy / size

    line = _fitted([Term(functions[0], 1, 0)], t, y)
    singles = sorted(_extensions([], functions[1:], t, y, len(functions)), key=lambda curve: curve.rank(accuracy))
    curves = [_fitted([], t, y), line, *singles]
    if min(curve.error for curve in curves) > 2 * accuracy:
        curves += _extensions(line.terms, functions[1:], t, y, len(functions))
        for first in singles[:2]:
            curves += _extensions(first.terms, functions[1:], t, y, 3)
    return [
        Curve([Term(f, a / reach, b - a * middle / reach) for f, a, b in terms], coefficients * size, error * size)
        for terms, coefficients, error in curves
    ]


def _columns(terms: Sequence[Term], t: np.ndarray) -> np.ndarray:
    return np.stack([np.ones_like(t), *[function.values(a * t + b) for function, a, b in terms]], 1)


def _solved(terms: Sequence[Term], t: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The best coefficients and their misfit. A term that is undefined somewhere fits nothing."""
    columns = _columns(terms, t)
    norms = np.linalg.norm(columns, axis=0)
    if not (np.isfinite(norms).all() and norms.all()):
        return np.zeros(len(norms)), np.full_like(y, 1e3)
    coefficients = np.linalg.lstsq(columns / norms, y, rcond=1e-10)[0] / norms
    return coefficients, columns @ coefficients - y


def _fitted(terms: Sequence[Term], t: np.ndarray, y: np.ndarray) -> Curve:
    coefficients, misfit = _solved(terms, t, y)
    return Curve(terms, coefficients, float(np.sqrt(np.mean(misfit**2))))


def _extensions(
    terms: Sequence[Term], functions: Sequence[Function], t: np.ndarray, y: np.ndarray, count: int
) -> list[Curve]:
    """The `count` best curves with one more term: a scan over its (a, b), and then least squares over all of them."""
    basis = np.linalg.qr(_columns(terms, t))[0]
    rest, scanned = y - basis @ (basis.T @ y), []
    for function in functions:
        values = function.values(_A[:, None] * (t + _SHIFT[:, None]))
        fresh = values - (values @ basis) @ basis.T
        gains = np.nan_to_num((fresh @ rest) ** 2 / ((fresh**2).sum(1) + 1e-18 * (values**2).sum(1)), posinf=0)
        best = gains.argmax()
        scanned.append((gains[best], Term(function, _A[best], _A[best] * _SHIFT[best])))
    return [_refined([*terms, term], t, y) for _, term in sorted(scanned, key=lambda pair: -pair[0])[:count]]


def _refined(terms: Sequence[Term], t: np.ndarray, y: np.ndarray) -> Curve:
    def moved(values: np.ndarray) -> list[Term]:
        return [Term(term.function, a, b) for term, (a, b) in zip(terms, values.reshape(-1, 2), strict=True)]

    start = np.ravel([(term.a, term.b) for term in terms])
    result = least_squares(lambda values: _solved(moved(values), t, y)[1], start, max_nfev=15, ftol=1e-3, gtol=None)
    return _fitted(moved(result.x), t, y)
