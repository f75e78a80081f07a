"""A jet's way through plain layers that feed one another, as one autograd node in place of seven for each layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import modes, ops
from ..back_ends.protocol import PLAIN, Wanted
from ..grid import GridTable
from ..ops.calls import Call
from ..ops.stack import places, prepare
from .factors import blocks_of, jet_rule, parts_of, stacked, whole
from .jet import Jet, Request


def can_join(x: Jet, weights: Sequence[Tensor], grids: Sequence[GridTable]) -> bool:
    tensors = x.value, x.first, x.second, *weights, *[grid.values for grid in grids]
    is_eager = modes.current(*tensors) == "eager" and modes.autocast_dtype(weights[0]) is None
    return is_eager and x.request.left == x.request.right == list(range(x.request.inputs))


def through_layers(x: Jet, weights: Sequence[Tensor], grids: Sequence[GridTable], backend: str) -> Jet:
    value, first, second = _apply_layers(x.value, *weights, x.first, x.second, (x.request, grids, backend))
    return Jet(value, first, second, x.rows, x.request)


def through_stack(x: Jet, weights: Sequence[Tensor], grids: Sequence[GridTable], backend: str) -> Jet | None:
    """None unless the back end's kernels can make the factors from this jet."""
    has_long_sum = x.request.summed and x.request.inputs > 3  # each of its squares would be a term
    if has_long_sum or not x.value.numel() or not x.value.dtype == weights[0].dtype == torch.float32:
        return None
    prepared = prepare(x.value, grids, _as_parameters(weights), backend, jet_rule(x.request.inputs, x.request.summed))
    if prepared is None or prepared.stack is None:
        return None
    value, first, second = _apply_stack(
        x.value, *weights, x.first, x.second, (x.request, grids, backend, prepared.stack)
    )
    return Jet(value, first, second, x.rows, x.request)


def _inputs_of_layers(
    x: Jet, weights: Sequence[Tensor], grids: Sequence[GridTable], backend: str
) -> tuple[list[Tensor], list[Call]]:
    """The value, first derivatives and factors that each layer takes, in one list; and each layer's call."""
    inputs, calls = [], []
    for weight, grid in zip(weights, grids, strict=True):
        factors, terms = stacked(blocks_of(x), x, PLAIN)
        inputs += [x.value, x.first, factors]
        calls.append(ops.checked_call(x.value, weight, grid, terms, backend)[0])
        if len(calls) < len(weights):
            x = Jet(*parts_of(ops.forward(x.value, weight, factors, calls[-1]), x.request), (), x.request)
    return inputs, calls


class _ThroughLayers(torch.autograd.Function):
    """On the primitives, with torch's ops between them."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, *rest: Any) -> Any:
        *weights, first, second, ctx.settings = rest
        request, grids, backend = ctx.settings
        inputs, calls = _inputs_of_layers(Jet(value, first, second, (), request), weights, grids, backend)
        ctx.call, *ctx.later_calls = calls  # see training/uses.py for `call`
        ctx.save_for_backward(second, *weights, *inputs)
        last_value, _, factors = inputs[-3:]
        return parts_of(ops.forward(last_value, weights[-1], factors, calls[-1]), request)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        (second, *saved), (request, grids, backend) = ctx.saved_tensors, ctx.settings
        weights, inputs, calls = saved[: len(grids)], saved[len(grids) :], [ctx.call, *ctx.later_calls]
        value, first = inputs[:2]
        needs = ops.needs_now(ctx, (value, *weights, first, second))
        if torch.is_grad_enabled():  # this backward will be differentiated, so the inputs need their graph
            inputs, _ = _inputs_of_layers(Jet(value, first, second, (), request), weights, grids, backend)
        return *_chain_rule(inputs, calls, weights, request, grads, needs), None


def _chain_rule(
    inputs: list[Tensor], calls: list[Call], weights: list[Tensor], request: Request, grads: Any, needs: Sequence[bool]
) -> list[Tensor | None]:
    """From the gradients of the last jet's parts to those of the value, the weights, `first` and `second`."""
    (dvalue, dfirst, dsecond), (need_value, *need_weights, need_first, need_second) = grads, needs
    dweights: list[Tensor | None] = []
    ends = [1, 1 + request.inputs, 1 + request.inputs + request.channels]  # of `blocks_of`
    for place in reversed(range(len(weights))):
        value, first, factors = inputs[3 * place : 3 * place + 3]
        wanted = Wanted(place > 0 or need_value, need_weights[place], place > 0 or need_first or need_second)
        v = whole(dvalue, dfirst, dsecond)
        dvalue, dweight, ds = ops.gradients(value, weights[place], factors, v, calls[place], wanted)
        dweights.insert(0, dweight)
        if ds is not None:
            _, dfirst, dpairs, dsecond = ds.tensor_split(ends)
            dfirst = dfirst.addcmul(first, dpairs, value=2)
    return [dvalue, *dweights, dfirst if need_first else None, dsecond if need_second else None]


def _as_parameters(of_weights: Sequence[Any]) -> list[Any]:
    """A stack's list, with None for the base weights and biases."""
    return [entry for own in of_weights for entry in (own, None, None)]


class _ThroughStack(torch.autograd.Function):
    """On a back end's stack, where each kernel takes the jet that the one before gave."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, *rest: Any) -> Any:
        *weights, first, second, ctx.settings = rest
        request, grids, _, stack = ctx.settings
        x = Jet(value, first, second, (), request)
        curvature = value.new_zeros(request.channels, *value.shape) if second is None else x.full(second)
        jet = whole(value, x.full(first), curvature)
        *hidden, y = stack.forward(jet, grids, _as_parameters(weights), any(ctx.needs_input_grad))
        ctx.save_for_backward(value, *weights, first, second, jet, *hidden)
        ctx.places = places(*weights)
        return parts_of(y, request)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        saved, (request, grids, backend, stack) = ctx.saved_tensors, ctx.settings
        given, jets = saved[: -len(grids)], saved[-len(grids) :]
        value, *weights, first, second = given
        need_value, *need_weights, need_first, need_second = needs = ops.needs_now(ctx, given)
        if torch.is_grad_enabled() or modes.current(*grads) != "eager" or places(*weights) != ctx.places:
            inputs, calls = _inputs_of_layers(Jet(value, first, second, (), request), weights, grids, backend)
            return *_chain_rule(inputs, calls, weights, request, grads, needs), None
        stack_needs = [need_value or need_first or need_second, *_as_parameters(need_weights)]
        djet, *dparameters = stack.gradients(jets, grids, _as_parameters(weights), whole(*grads), stack_needs)
        dvalue, dfirst, dsecond = (None, None, None) if djet is None else parts_of(djet, request)
        return dvalue, *dparameters[::3], dfirst, dsecond if need_second else None, None


_apply_layers, _apply_stack = modes.bare_apply(_ThroughLayers), modes.bare_apply(_ThroughStack)
