"""A layer with a SiLU branch under autocast or torch.compile, as a stack of one, so that the kernels do the branch."""

from typing import Any

import torch
from torch import Tensor

from .. import back_ends, modes
from ..back_ends.protocol import PLAIN, Layer
from ..grid import table
from . import stack
from .calls import Call
from .dispatch import StandIn, checked_call
from .registered import call_from, filled


def apply_with_branch(x: Tensor, layer: Layer, backend: str) -> Tensor | None:
    """The layer's output; or None if its parts have to be applied one by one, which also reports bad input."""
    grid, weight, base_weight, bias = layer
    is_compiled = torch.compiler.is_dynamo_compiling()
    if modes.current(x, weight, base_weight, bias) != ("traced" if is_compiled else "eager"):
        return None
    if isinstance(x, StandIn) or x.is_nested or not stack.fits(layer):
        return None
    call, dtype = checked_call(x, weight, grid, PLAIN, backend)
    is_lowered = dtype != weight.dtype or dtype != x.dtype
    if call.backend == back_ends.FALLBACK or not (is_compiled or is_lowered):
        return None
    if is_lowered and back_ends.rows_to_lower(call.backend, tuple(map(modes.fixed, weight.shape)), dtype) != 0:
        return None
    parameters = [given if given is None else given.to(dtype) for given in (weight, base_weight, bias)]
    if not is_compiled:
        return stack.in_one_node(x, [call.grid], parameters, backend)
    y = _forward_op(x.reshape(-1, x.shape[-1]), *parameters, call.grid.values, call.grid.basis.name, call.backend)
    return y.view(*x.shape[:-1], weight.shape[0])


def _stack_of(x: Tensor, *rest: Any) -> tuple[list[table.GridTable], list[Any], stack.Prepared]:
    """From an op's arguments: the three parameters, and then the table, the basis and the back end."""
    *given, values, basis, backend = rest
    parameters = [parameter if parameter is None else parameter.contiguous() for parameter in given]
    call = _call(given[0], values, basis, backend)
    prepared = stack.prepare(x, [call.grid], parameters, backend) if len(x) and modes.current() == "eager" else None
    return [call.grid], parameters, prepared or _without_a_stack(call)


def _call(weight: Tensor, values: Tensor, basis: str, backend: str) -> Call:
    return call_from(weight, values, basis, backend, [0, 0])


def _without_a_stack(call: Call) -> stack.Prepared:
    return stack.Prepared(None, "auto", call.backend, call.kernel_orders)


_LAYER = "Tensor weight, Tensor base_weight, Tensor? bias, Tensor table, str basis, str backend"
_GRADIENTS = f"(Tensor x, Tensor v, bool[] needs, {_LAYER}) -> (Tensor, Tensor, Tensor)"


@torch.library.custom_op("pukan_triton::layer", mutates_args=(), schema=f"(Tensor x, {_LAYER}) -> Tensor")
def _forward_op(x: Tensor, *layer: Any) -> Tensor:
    return stack.outputs(x, *_stack_of(x, *layer), for_backward=False)[-1]


@torch.library.custom_op("pukan_triton::layer_gradients", mutates_args=(), schema=_GRADIENTS)
def _gradients_op(x: Tensor, v: Tensor, needs: list[bool], *layer: Any) -> tuple[Tensor, Tensor, Tensor]:
    """For x, the weight and the base weight."""
    grids, parameters, prepared = _stack_of(x, *layer)
    if prepared.stack:
        results = prepared.stack.gradients([x], grids, parameters, v, [*needs, False])
    else:
        with torch.no_grad():
            results = stack.chain_rule([x], grids, parameters, prepared, [v], [*needs, False])
    return filled(x, [result if result is None else result.contiguous() for result in results[:3]])


@_forward_op.register_fake
def _(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    return weight.new_empty(x.shape[0], weight.shape[0])


@_gradients_op.register_fake
def _(x: Tensor, v: Tensor, needs: list[bool], *layer: Any) -> tuple[Tensor, Tensor, Tensor]:
    inputs = x, *layer[:2]
    return filled(x, [like.new_empty(like.shape) if need else None for like, need in zip(inputs, needs, strict=True)])


def _setup(ctx: Any, inputs: Any, output: Any) -> None:
    x, weight, base_weight, _, *ctx.flat_call = inputs  # the table is held, not saved, for `autograd._save`'s reason
    ctx.save_for_backward(x, weight, base_weight)


def _backward(ctx: Any, v: Tensor) -> Any:
    (x, *weights), needs = ctx.saved_tensors, list(ctx.needs_input_grad[:4])
    if torch.is_grad_enabled() or modes.current(v) == "plain ops":
        call = _call(weights[0], *ctx.flat_call)
        results = stack.chain_rule([x], [call.grid], [*weights, None], _without_a_stack(call), [v], needs)
    else:
        results = [*_gradients_op(x, v, needs[:3], *weights, None, *ctx.flat_call), v.sum(0)]
    return *[result if need else None for result, need in zip(results, needs, strict=True)], None, None, None


_forward_op.register_autograd(_backward, setup_context=_setup)
