"""From a network with one output to the best expression that its edges suggest."""

import functools
import math
from collections.abc import Sequence
from operator import methodcaller
from typing import NamedTuple

import numpy as np
import sympy
import torch
from scipy.spatial import KDTree
from tqdm import tqdm

from ...fitting.least_squares import on_host
from ...training.data import Table, spread
from ..pruned import PrunedPUKAN
from ..pruning import refit
from . import constants, curves, shapes
from .constants import Data, Polished
from .curves import Curve, Function
from .shapes import Edge, Node

_ROWS = 1000  # on which constants are fitted
_MOST_EDGES = 8  # beyond one for each input. With more, a formula would explain nothing
_MOST_TERMS = 30  # of an expanded polynomial
_FEW_EDGES = 4  # up to which other curves are always worth trying
_SLACKS = (3e-2, 3e-3, 0)  # of a curve's size: how far it may be from the truth, since other edges can make up for it
_MOST_ROUNDING = 1e-3  # up to which an error within the rounding of the data is always accepted
_MOST_NOISE = 0.3  # of the target's spread; under more, a wrong formula cannot be told from the right one


class Found(NamedTuple):
    expression: sympy.Expr
    error: float
    fits: bool


@np.errstate(all="ignore")  # most trial constants put some function outside its domain
def search(
    small: PrunedPUKAN, training: Table, held_out: Table, functions: Sequence[Function], tolerance: float, bar: tqdm
) -> Found:
    y_spread = spread(torch.cat([held_out.y, training.y]))
    sample = training.rows(slice(_ROWS))
    data, unseen = _data(sample, float(y_spread)), _data(held_out, float(y_spread))
    tolerance = max(tolerance, min(2 * data.rounding, _MOST_ROUNDING))
    network_error = float(refit(small, training, held_out, steps=0))
    mean = sympy.Float(data.y.mean())
    error = constants.rms(constants.misfit(mean, unseen))
    found = [Found(mean, error, error <= tolerance)]
    for model in shapes.shapes(small, sample):
        # Noise lets several formulas fit, so the search goes on for a shorter one. The last shape has the longest.
        if found[-1].error <= tolerance or (model is small and any(result.fits for result in found)):
            break
        bar.update()
        error = network_error if model is small else float(refit(model, training, held_out))
        network_error = min(network_error, error)
        tree = shapes.tree_of(model, sample.x, weakest=min(max(0.3 * error, 1e-4), 0.02))
        if error > max(1.2 * network_error, 1e-2) or len(tree.all_edges()) > _MOST_EDGES + len(small.inputs):
            continue
        noise = min(1.25 * network_error, _MOST_NOISE)  # the most that the data can hold
        expression = _best_expression(tree, data, functions, error, aim=max(tolerance, noise))
        error = constants.rms(constants.misfit(expression, unseen))
        is_noise = error <= noise and _has_no_pattern(expression, data, small.inputs.tolist())
        found.append(Found(expression, error, error <= tolerance or is_noise))
    if found[-1].error > tolerance and (fitting := [result for result in found if result.fits]):
        return min(fitting, key=lambda result: sympy.count_ops(result.expression))
    return min(found, key=lambda result: result.error)


def _data(table: Table, y_spread: float) -> Data:
    x, y = on_host(table.x).numpy(), on_host(table.y).flatten().numpy()
    eps = np.finfo(np.float32 if (y.astype(np.float32) == y).all() else np.float64).eps
    rounding = max(2 * float(eps) * constants.rms(y) / y_spread, 1e-12)
    return Data(sympy.symbols(f"x:{x.shape[1]}"), x, y, y_spread, rounding)


def _best_expression(tree: Node, data: Data, functions: Sequence[Function], error: float, aim: float) -> sympy.Expr:
    """Start from simple curves and from close ones. Then try other curves edge by edge, if `aim` is within reach."""
    rankings: dict[Edge, list[list[Curve]]] = {}
    for edge in tree.all_edges():
        # A network averages over noise, so its curves are better than its error; at best they are as good as its grid.
        size = edge.values.std()
        accuracy = max(0.2 * error, 2e-5) * size / min(edge.strength, 1)
        own = curves.candidates(edge.source.values, edge.values, functions, accuracy)
        rankings[edge] = [sorted(own, key=methodcaller("rank", accuracy + slack * size)) for slack in _SLACKS]

    def built(node: Node, chosen: dict[Edge, Curve]) -> sympy.Expr:
        if node.column is not None:
            return data.symbols[node.column]
        parts = [chosen[edge].of(built(edge.source, chosen)) for edge in node.edges]
        return node.offset + (sympy.Mul if node.multiplies else sympy.Add)(*parts)

    polished = functools.cache(lambda expression: constants.polished(expression, data))

    def judged(chosen: dict[Edge, Curve]) -> Polished:
        return polished(built(tree, chosen))

    starts = [{edge: own[level][0] for edge, own in rankings.items()} for level in range(len(_SLACKS))]
    chosen = min(starts, key=lambda start: judged(start).information)
    if len(rankings) > _FEW_EDGES and judged(chosen).error > 3 * aim:
        return judged(chosen).expression
    for edge, (simplest, *_, closest) in rankings.items():
        for curve in (*closest[:3], *simplest[:2]):
            could_gain = judged(chosen).error > data.rounding or curve.cost < chosen[edge].cost
            if could_gain and judged(chosen | {edge: curve}).information < judged(chosen).information:
                chosen[edge] = curve
    best = judged(chosen)
    if best.error > 2 * aim:
        return best.expression
    forms = [constants.simplified(best.expression, data)]
    if forms[0].is_polynomial() and len(sympy.Add.make_args(expanded := forms[0].expand())) <= _MOST_TERMS:
        forms.append(constants.simplified(polished(expanded).expression, data))  # a KAN multiplies by way of squares
    return min(forms, key=sympy.count_ops)


def _has_no_pattern(expression: sympy.Expr, data: Data, columns: list[int]) -> bool:
    """Whether the misfit looks like noise: that of a row says nothing about its nearest neighbour's."""
    misfit, points = constants.misfit(expression, data), data.x[:, columns]
    points, rows = points / (points.std(0) + 1e-300), np.arange(len(points))
    first, second = KDTree(points).query(points, k=2)[1].T
    correlation = np.mean(misfit * misfit[np.where(first == rows, second, first)]) / np.mean(misfit**2)
    return bool(correlation < 4 / math.sqrt(len(rows)))
