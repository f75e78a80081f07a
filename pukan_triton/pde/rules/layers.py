"""The package's own ops. All of a jet's channels go through a layer in one kernel call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import ops
from ...back_ends.protocol import Terms, channel_count
from ...grid import GridTable
from ..jet import Jet, NoRule, chain, common_rows, plus
from .layout import reshaped
from .table import name_of, rule


@rule(name_of(ops.apply_terms))
def _apply_terms(op: Callable, x: Any, weight: Tensor, s: Any, grid: GridTable, terms: Terms, backend: str) -> Jet:
    """The chain rule as terms. For the plain layer they are psi; psi' x'; and psi'' x'x' + psi' x''.

    The factors s are there when the call is itself a sweep's, inside the model that this sweep differentiates.
    """
    if not isinstance(x, Jet) or isinstance(weight, Jet):
        raise NoRule
    x.own_axis(-1)
    request, channels, shape = x.request, channel_count(terms), (len(terms), *x.value.shape)
    first, second = 1, 1 + request.inputs  # where their blocks of channels start, after the value's

    # Each block of factors is (directions, terms, rows, inputs). Its key is its first channel, and the rise in order.
    blocks: dict[tuple[int, int], Tensor | None]
    if s is None:
        blocks = {(0, 0): x.value.new_ones(1, 1, 1, 1), (first, 1): x.first.unsqueeze(1)}
        blocks[second, 2] = request.pairs(x.first, x.first).unsqueeze(1)
        blocks[second, 1] = None if x.second is None else x.second.unsqueeze(1)
    else:
        blocks = _with_factors(x.with_axes(3), s, first, second)
    given = {key: block for key, block in blocks.items() if block is not None}
    factors = torch.cat([block.expand(-1, *shape) for block in given.values()]).flatten(0, 1)
    new_terms = [
        ((start + k) * channels + channel, order + rise)
        for (start, rise), block in given.items()
        for k in range(len(block))
        for channel, order in terms
    ]
    y = ops.apply_terms(x.value, weight, factors, grid, tuple(new_terms), backend)
    value, *parts = (y if s is None else y.unflatten(0, (-1, channels))).split([1, request.inputs, request.channels])
    return Jet(value.squeeze(0), parts[0], parts[1], x.rows if s is None else (0, *x.rows), request)


def _with_factors(x: Jet, s: Any, first: int, second: int) -> dict[tuple[int, int], Any]:
    """The derivatives of s psi(x), by the product rule."""
    factor = s.value if isinstance(s, Jet) else s
    blocks = {(0, 0): factor.unsqueeze(0), (first, 1): x.first * factor}
    blocks[second, 2] = x.request.pairs(x.first, x.first) * factor
    blocks[second, 1] = None if x.second is None else x.second * factor
    if isinstance(s, Jet):
        common_rows([x, s])
        blocks[second, 1] = plus(blocks[second, 1], x.request.cross(x.first, s.first))
        blocks[first, 0], blocks[second, 0] = s.first, s.second
    return blocks


@rule(name_of(ops.features))
def _features(op: Callable, x: Any, weight: Any, grid: GridTable, backend: str, order: int) -> Jet:
    if not isinstance(x, Jet) or isinstance(weight, Jet):
        raise NoRule
    psi = [ops.features(x.value, weight, grid, backend, order + rise) for rise in range(3)]
    return chain(reshaped(torch.unsqueeze, x, -1), *psi)
