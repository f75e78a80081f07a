"""The package's own ops. All of a jet's channels go through a layer in one kernel call."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import modes, ops
from ...back_ends.protocol import Terms, channel_count
from ...grid import GridTable
from ..jet import Jet, NoRule, chain, common_rows, plus, value_of
from .layout import reshaped
from .table import name_of, rule

Blocks = dict[tuple[int, int], Any]  # factors for a run of channels, by its first channel and its rise in order


@rule(name_of(ops.apply_terms))
def _apply_terms(op: Callable, x: Any, weight: Tensor, s: Any, grid: GridTable, terms: Terms, backend: str) -> Jet:
    """The chain rule as terms. For the plain layer they are psi; psi' x'; and psi'' x'x' + psi' x''.

    The factors s are there when the call is itself a sweep's, inside the model that this sweep differentiates.
    """
    if not isinstance(x, Jet) or isinstance(weight, Jet) or x.rows[-1]:
        raise NoRule
    request, (rows, inputs), second = x.request, x.value.shape, 1 + x.request.inputs
    blocks: Blocks = {(0, 0): x.value.new_ones(1, rows, inputs), (1, 1): x.first, (second, 2): request.pairs(x.first, x.first)}
    if x.second is not None:
        blocks[second, 1] = x.second
    if s is not None:
        blocks = _times_factors(blocks, x, s)
    factors = torch.cat([x.full(block) for block in blocks.values()])
    runs = tuple([(start, rise, modes.fixed(block.shape[0]) // len(terms)) for (start, rise), block in blocks.items()])
    y = ops.apply_terms(x.value, weight, factors, grid, _terms_for(terms, runs), backend)
    y = y if s is None else y.unflatten(0, (-1, channel_count(terms)))
    value, first, curvature = y.split_with_sizes([1, request.inputs, request.channels])
    return Jet(value.squeeze(0), first, curvature, x.rows if s is None else (0, *x.rows), request)


def _times_factors(blocks: Blocks, x: Jet, s: Any) -> Blocks:
    """From the derivatives of psi(x) to those of s psi(x), by the product rule."""
    factor, second = value_of(s), 1 + x.request.inputs
    blocks = {key: block.unsqueeze(1) * factor for key, block in blocks.items()}
    if isinstance(s, Jet):
        common_rows([x.with_axes(3), s])
        blocks[second, 1] = plus(blocks.get((second, 1)), x.request.cross(x.first.unsqueeze(1), s.first))
        blocks[1, 0], blocks[second, 0] = s.first, s.second
    return {key: block.expand(-1, *factor.shape).flatten(0, 1) for key, block in blocks.items() if block is not None}


@modes.constant_when_compiled
def _terms_for(terms: Terms, runs: tuple[tuple[int, int, int], ...]) -> Terms:
    return _cached_terms(terms, runs)


@functools.lru_cache(maxsize=256)
def _cached_terms(terms: Terms, runs: tuple[tuple[int, int, int], ...]) -> Terms:
    """Each of the jet's channels gets a copy of the call's own."""
    channels = channel_count(terms)
    return tuple(
        ((start + k) * channels + channel, order + rise)
        for start, rise, count in runs
        for k in range(count)
        for channel, order in terms
    )


@rule(name_of(ops.features))
def _features(op: Callable, x: Any, weight: Any, grid: GridTable, backend: str, order: int) -> Jet:
    if not isinstance(x, Jet) or isinstance(weight, Jet):
        raise NoRule
    psi = [ops.features(x.value, weight, grid, backend, order + rise) for rise in range(3)]
    return chain(reshaped(torch.unsqueeze, x, -1), *psi)
