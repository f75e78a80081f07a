"""The package's own ops. All of a jet's channels go through a layer in one kernel call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import ops
from ...back_ends.protocol import PLAIN, Terms, channel_count
from ...grid import GridTable
from ...op_names import name_of
from ..factors import blocks_of, parts_of, stacked, times_factors
from ..jet import Jet, NoRule, chain
from ..nodes import can_join, through_layers, through_stack
from .layout import reshaped
from .table import rule


@rule(name_of(ops.apply_terms))
def _apply_terms(op: Callable, x: Any, weight: Any, s: Any, grid: GridTable, terms: Terms, backend: str) -> Jet:
    """The chain rule as terms. For the plain layer they are psi; psi' x'; and psi'' x'x' + psi' x''.

    The factors s are there when the call is itself a sweep's, inside the model that this sweep differentiates.
    """
    if not isinstance(x, Jet) or isinstance(weight, Jet) or x.rows[-1]:
        raise NoRule
    if s is None and can_join(x, [weight], [grid]):
        return through_layers(x, [weight], [grid], backend)
    blocks = blocks_of(x) if s is None else times_factors(blocks_of(x), x, s)
    factors, new_terms = stacked(blocks, x, terms)
    y = ops.apply_terms(x.value, weight, factors, grid, new_terms, backend)
    y = y if s is None else y.unflatten(0, (-1, channel_count(terms)))
    return Jet(*parts_of(y, x.request), x.rows if s is None else (0, *x.rows), x.request)


@rule(name_of(ops.apply_in_turn))
def _apply_in_turn(op: Callable, x: Jet, weights: Sequence[Tensor], grids: Sequence[GridTable], backend: str) -> Jet:
    if not x.rows[-1] and can_join(x, weights, grids):
        # One node would hold on to what a frozen first layer does not need.
        trains = [weight.requires_grad for weight in weights]
        if (trains[0] or not any(trains)) and (y := through_stack(x, weights, grids, backend)):
            return y
        if trains[0]:
            return through_layers(x, weights, grids, backend)
    for weight, grid in zip(weights, grids, strict=True):
        x = _apply_terms(op, x, weight, None, grid, PLAIN, backend)
    return x


@rule(name_of(ops.features))
def _features(op: Callable, x: Any, weight: Any, grid: GridTable, backend: str, order: int) -> Jet:
    if not isinstance(x, Jet) or isinstance(weight, Jet):
        raise NoRule
    psi = [ops.features(x.value, weight, grid, backend, order + rise) for rise in range(3)]
    return chain(reshaped(torch.unsqueeze, x, -1), *psi)
