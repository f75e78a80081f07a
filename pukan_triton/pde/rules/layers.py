"""The package's own ops. All of a jet's channels go through a layer in one kernel call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import modes, ops
from ...back_ends.protocol import PLAIN, Terms, Wanted, channel_count
from ...grid import GridTable
from ...op_names import name_of
from ...ops.calls import Call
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
    if s is None and _can_fuse(x, [weight], [grid]):
        return _fused(x, [weight], [grid], backend)
    blocks = _blocks(x) if s is None else _times_factors(_blocks(x), x, s)
    factors, new_terms = _stacked(blocks, x, terms)
    y = ops.apply_terms(x.value, weight, factors, grid, new_terms, backend)
    y = y if s is None else y.unflatten(0, (-1, channel_count(terms)))
    return Jet(*_parts(y, x.request), x.rows if s is None else (0, *x.rows), x.request)


@rule(name_of(ops.apply_in_turn))
def _apply_in_turn(op: Callable, x: Jet, weights: Sequence[Tensor], grids: Sequence[GridTable], backend: str) -> Jet:
    # One node would hold on to factors that a frozen first layer does not need.
    if weights[0].requires_grad and not x.rows[-1] and _can_fuse(x, weights, grids):
        return _fused(x, weights, grids, backend)
    for weight, grid in zip(weights, grids, strict=True):
        x = _apply_terms(op, x, weight, None, grid, PLAIN, backend)
    return x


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


def _can_fuse(x: Jet, weights: Sequence[Tensor], grids: Sequence[GridTable]) -> bool:
    tensors = x.value, x.first, x.second, *weights, *[grid.values for grid in grids]
    is_eager = modes.current(*tensors) == "eager" and modes.autocast_dtype(weights[0]) is None
    return is_eager and x.request.left == x.request.right == list(range(x.request.inputs))


def _fused(x: Jet, weights: Sequence[Tensor], grids: Sequence[GridTable], backend: str) -> Jet:
    value, first, second = _apply(x.value, *weights, x.first, x.second, (x.request, grids, backend))
    return Jet(value, first, second, x.rows, x.request)


def _inputs_of_layers(
    x: Jet, weights: Sequence[Tensor], grids: Sequence[GridTable], backend: str
) -> tuple[list[Tensor], list[Call]]:
    """The value, first derivatives and factors that each layer takes, in one list; and each layer's call."""
    inputs, calls = [], []
    for weight, grid in zip(weights, grids, strict=True):
        factors, terms = _stacked(_blocks(x), x, PLAIN)
        inputs += [x.value, x.first, factors]
        calls.append(ops.checked_call(x.value, weight, grid, terms, backend)[0])
        if len(calls) < len(weights):
            x = Jet(*_parts(ops.forward(x.value, weight, factors, calls[-1]), x.request), (), x.request)
    return inputs, calls


class _ThroughLayers(torch.autograd.Function):
    """The rule for plain layers that feed one another, as one autograd node in place of seven for each layer."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, *rest: Any) -> Any:
        *weights, first, second, ctx.settings = rest
        request, grids, backend = ctx.settings
        inputs, calls = _inputs_of_layers(Jet(value, first, second, (), request), weights, grids, backend)
        ctx.call, *ctx.later_calls = calls  # see training/uses.py for `call`
        ctx.save_for_backward(second, *weights, *inputs)
        last_value, _, factors = inputs[-3:]
        return _parts(ops.forward(last_value, weights[-1], factors, calls[-1]), request)

    @staticmethod
    def backward(ctx: Any, dvalue: Any, dfirst: Any, dsecond: Any) -> Any:
        (second, *saved), (request, grids, backend) = ctx.saved_tensors, ctx.settings
        weights, inputs, calls = saved[: len(grids)], saved[len(grids) :], [ctx.call, *ctx.later_calls]
        value, first = inputs[:2]
        need_value, *need_weights, need_first, need_second = ops.needs_now(ctx, (value, *weights, first, second))
        if torch.is_grad_enabled():  # this backward will be differentiated, so the inputs need their graph
            inputs, _ = _inputs_of_layers(Jet(value, first, second, (), request), weights, grids, backend)
        dweights: list[Tensor | None] = []
        ends = [1, 1 + request.inputs, 1 + request.inputs + request.channels]  # of `_blocks`
        for place in reversed(range(len(weights))):
            value, first, factors = inputs[3 * place : 3 * place + 3]
            wanted = Wanted(place > 0 or need_value, need_weights[place], place > 0 or need_first or need_second)
            v = torch.cat([dvalue.unsqueeze(0), dfirst, dsecond])
            dvalue, dweight, ds = ops.gradients(value, weights[place], factors, v, calls[place], wanted)
            dweights.insert(0, dweight)
            if ds is not None:
                _, dfirst, dpairs, dsecond = ds.tensor_split(ends)
                dfirst = dfirst.addcmul(first, dpairs, value=2)
        return dvalue, *dweights, dfirst if need_first else None, dsecond if need_second else None, None


_apply = modes.bare_apply(_ThroughLayers)


@rule(name_of(ops.features))
def _features(op: Callable, x: Any, weight: Any, grid: GridTable, backend: str, order: int) -> Jet:
    if not isinstance(x, Jet) or isinstance(weight, Jet):
        raise NoRule
    psi = [ops.features(x.value, weight, grid, backend, order + rise) for rise in range(3)]
    return chain(reshaped(torch.unsqueeze, x, -1), *psi)
