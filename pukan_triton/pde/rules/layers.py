"""The package's own ops. All of a jet's channels go through a layer in one kernel call."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import modes, ops
from ...back_ends.protocol import PLAIN, Terms, Wanted, channel_count
from ...grid import GridTable
from ...op_names import name_of
from ..jet import Jet, NoRule, Request, chain, common_rows, plus, value_of
from .layout import reshaped
from .table import rule

Blocks = dict[tuple[int, int], Any]  # factors for a run of channels, by its first channel and its rise in order


@rule(name_of(ops.apply_terms))
def _apply_terms(op: Callable, x: Any, weight: Any, s: Any, grid: GridTable, terms: Terms, backend: str) -> Jet:
    """The chain rule as terms. For the plain layer they are psi; psi' x'; and psi'' x'x' + psi' x''.

    The factors s are there when the call is itself a sweep's, inside the model that this sweep differentiates.
    """
    if not isinstance(x, Jet) or isinstance(weight, Jet) or x.rows[-1]:
        raise NoRule
    if s is None and _can_fuse(x, weight, grid):
        value, first, second = _ThroughLayer.apply(x.value, weight, x.first, x.second, x.request, grid, backend)
        return Jet(value, first, second, x.rows, x.request)
    blocks = _blocks(x) if s is None else _times_factors(_blocks(x), x, s)
    factors, new_terms = _stacked(blocks, x, terms)
    y = ops.apply_terms(x.value, weight, factors, grid, new_terms, backend)
    y = y if s is None else y.unflatten(0, (-1, channel_count(terms)))
    return Jet(*_parts(y, x.request), x.rows if s is None else (0, *x.rows), x.request)


def _blocks(x: Jet) -> Blocks:
    ones, second = x.value.new_ones(1, *x.value.shape), 1 + x.request.inputs
    blocks = {(0, 0): ones, (1, 1): x.first, (second, 2): x.request.pairs(x.first, x.first)}
    return blocks if x.second is None else {**blocks, (second, 1): x.second}


def _stacked(blocks: Blocks, x: Jet, terms: Terms) -> tuple[Tensor, Terms]:
    runs = tuple([(start, rise, modes.fixed(block.shape[0]) // len(terms)) for (start, rise), block in blocks.items()])
    return torch.cat([x.full(block) for block in blocks.values()]), _terms_for(terms, runs)


def _parts(y: Tensor, request: Request) -> tuple[Tensor, Tensor, Tensor]:
    value, first, second = y.split_with_sizes([1, request.inputs, request.channels])
    return value.squeeze(0), first, second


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


def _can_fuse(x: Jet, weight: Tensor, grid: GridTable) -> bool:
    is_eager = (
        modes.current(x.value, x.first, x.second, weight, grid.values) == "eager"
        and modes.autocast_dtype(weight) is None
    )
    return is_eager and x.request.left == x.request.right == list(range(x.request.inputs))


class _ThroughLayer(torch.autograd.Function):
    """The plain layer's rule as one autograd node in place of seven, which shortens a small step."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, weight: Tensor, first: Tensor, second: Any, *settings: Any) -> Any:
        ctx.request, grid, backend = settings
        x = Jet(value, first, second, (), ctx.request)
        factors, terms = _stacked(_blocks(x), x, PLAIN)
        ctx.call, _ = ops.checked_call(value, weight, grid, terms, backend)
        ctx.save_for_backward(value, weight, first, second, factors)
        return _parts(ops.forward(value, weight, factors, ctx.call), ctx.request)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        (value, weight, first, second, factors), request = ctx.saved_tensors, ctx.request
        need_value, need_weight, need_first, need_second = ctx.needs_input_grad[:4]
        if torch.is_grad_enabled():  # this backward will be differentiated, so the factors need their graph
            x = Jet(value, first, second, (), request)
            factors, need_weight = _stacked(_blocks(x), x, PLAIN)[0], modes.engine_wants(ctx.next_functions[1][0])
        v = torch.cat([grads[0].unsqueeze(0), *grads[1:]])
        wanted = Wanted(need_value, need_weight, need_first or need_second)
        dvalue, dweight, ds = ops.gradients(value, weight, factors, v, ctx.call, wanted)
        if ds is None:
            return dvalue, dweight, None, None, None, None, None
        _, dfirst, dpairs, dsecond = ds.tensor_split([1, 1 + request.inputs, 1 + request.inputs + request.channels])
        dfirst = dfirst.addcmul(first, dpairs, value=2)
        return dvalue, dweight, dfirst, dsecond if need_second else None, None, None, None


@rule(name_of(ops.features))
def _features(op: Callable, x: Any, weight: Any, grid: GridTable, backend: str, order: int) -> Jet:
    if not isinstance(x, Jet) or isinstance(weight, Jet):
        raise NoRule
    psi = [ops.features(x.value, weight, grid, backend, order + rise) for rise in range(3)]
    return chain(reshaped(torch.unsqueeze, x, -1), *psi)
