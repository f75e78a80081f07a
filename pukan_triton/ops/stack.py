"""Plain layers that feed one another, as one autograd node. A small step is mostly the cost of nodes and checks.

See `back_ends.protocol.Stack` for the list of parameters.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import back_ends, modes
from ..back_ends.protocol import PLAIN, JetRule, Layer, Stack, Wanted, layers_of
from ..grid import GridTable, table
from . import autograd
from .calls import Call, run_forward
from .dispatch import StandIn, apply_in_turn, checked_call

_is_allowed = contextvars.ContextVar("stacks are allowed", default=True)


class Prepared(NamedTuple):
    """What stays the same from call to call. It holds no tensor."""

    stack: Stack | None  # the back end's own, if it has one for these layers
    asked_for: str  # the name that the user gave, such as "auto"
    backend: str
    kernel_orders: int

    def call_on(self, grid: GridTable) -> Call:
        return Call(self.backend, self.kernel_orders, grid, PLAIN, self.asked_for != "auto")


_prepared: dict[tuple[Any, ...], Prepared | None] = {}


@contextlib.contextmanager
def layer_by_layer() -> Iterator[None]:
    """For a while, each use of a parameter gets its own autograd node, for code that reads the graph."""
    token = _is_allowed.set(False)
    try:
        yield
    finally:
        _is_allowed.reset(token)


def apply_stack(x: Tensor, grids: Sequence[GridTable], parameters: Sequence[Any], backend: str) -> Tensor | None:
    """The last layer's output; or None if the layers have to be applied one by one, which also reports bad input."""
    if isinstance(x, StandIn):
        return apply_in_turn(x, parameters[::3], grids, backend) if _can_hand_over(x, parameters) else None
    if modes.current(x, *parameters) != "eager" or modes.autocast_dtype(x) is not None:
        return None
    return in_one_node(x, grids, parameters, backend) if x.dtype == parameters[0].dtype else None


def in_one_node(x: Tensor, grids: Sequence[GridTable], parameters: Sequence[Any], backend: str) -> Tensor | None:
    """`apply_stack` in eager mode. One layer's x may have another dtype than its parameters, as autocast leaves it."""
    if not _is_allowed.get() or x.layout != torch.strided or x.is_nested or not x.dim() or not x.numel():
        return None
    rows = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
    if (prepared := prepare(rows, grids, parameters, backend)) is None:
        return None
    trains = [t is not None and t.requires_grad for t in (x, *parameters)] if torch.is_grad_enabled() else []
    if not any(trains):
        y = outputs(rows, grids, parameters, prepared, False)[-1]
    elif len(grids) > 1 and (not any(trains[:4]) or modes.has_saved_tensor_hooks()):
        # One node would save what a frozen first layer does not need. And with hooks, saved outputs can leak, and a
        # checkpoint's second run has to save what its first did, whether or not the layers could be joined then.
        return None
    else:
        y = _apply(rows, *parameters, (grids, prepared))[0]
    return y if rows is x else y.view(*x.shape[:-1], -1)


def _can_hand_over(x: Tensor, parameters: Sequence[Any]) -> bool:
    has_only_weights = all(other is None for other in (*parameters[1::3], *parameters[2::3]))
    may_join = modes.current(*parameters) == "eager" and _is_allowed.get() and not modes.has_saved_tensor_hooks()
    return has_only_weights and may_join and x.dim() == 2


def prepare(
    x: Tensor, grids: Sequence[GridTable], parameters: Sequence[Any], backend: str, rule: JetRule | None = None
) -> Prepared | None:
    """Checks and plans are remembered by all that they depend on."""
    rows, width = x.shape
    key = (
        (backend, rule, rows.bit_length(), width, x.dtype, x.device, x.is_neg()),
        *[p if p is None else (p.shape, p.dtype, p.device, p.is_contiguous(), p.is_neg()) for p in parameters],
        *[table.settings_key(grid) for grid in grids],
    )
    try:
        return _prepared[key]
    except KeyError:
        if len(_prepared) >= 1024:
            _prepared.clear()
    return _prepared.setdefault(key, _checked(x, layers_of(grids, parameters), backend, rule))


def _checked(x: Tensor, layers: list[Layer], backend: str, rule: JetRule | None) -> Prepared | None:
    width, dtype = x.shape[1], layers[0].weight.dtype
    for layer in layers:
        grid, weight, *_ = layer
        if not (fits(layer) and weight.shape[1] == width and (weight.dtype, weight.device) == (dtype, x.device)):
            return None
        if any(given is not None and (given.is_neg() or not given.is_contiguous()) for given in layer[1:]):
            return None
        call, _ = checked_call(weight.new_empty(0, width), weight, grid, PLAIN, backend)
        is_reference = call.backend == back_ends.FALLBACK
        if is_reference or call.grid is not grid or modes.current(grid.values) != "eager" or x.is_neg():
            return None
        width = len(weight)
    stack = back_ends.load(call.backend).stack(layers, len(x).bit_length(), rule)
    return Prepared(stack, backend, call.backend, call.kernel_orders)


def fits(layer: Layer) -> bool:
    """Whether the parameters suit the grid and one another."""
    grid, weight, base_weight, bias = layer
    if weight.dim() != 3 or weight.shape[2] != grid.num_centers:
        return False
    return all(
        given is None or (given.shape == shape and given.dtype == weight.dtype and given.device == weight.device)
        for given, shape in ((base_weight, weight.shape[:2]), (bias, weight.shape[:1]))
    )


def outputs(
    x: Tensor, grids: Sequence[GridTable], parameters: Sequence[Any], prepared: Prepared, for_backward: bool
) -> list[Tensor]:
    if prepared.stack:
        return prepared.stack.forward(x, grids, parameters, for_backward)
    results = []
    for grid, weight, base_weight, bias in layers_of(grids, parameters):
        y = run_forward(x, weight, None, prepared.call_on(grid))
        if base_weight is not None:
            y.addmm_(F.silu(x).to(y.dtype), base_weight.T)
        results.append(x := y if bias is None else y.add_(bias))
    return results


class _Stack(torch.autograd.Function):
    """The hidden values follow y as outputs, so that a gradient that is made from them can be differentiated."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *rest: Any) -> Any:
        *parameters, (ctx.grids, ctx.prepared) = rest
        *hidden, y = outputs(x, ctx.grids, parameters, ctx.prepared, True)
        ctx.places = places(x, *hidden, *parameters)
        ctx.biases = parameters[2::3]  # not saved, since only their shapes matter: they may be edited meanwhile
        parameters[2::3] = [None] * len(ctx.biases)
        ctx.save_for_backward(x, *hidden, *parameters)
        ctx.set_materialize_grads(False)
        return y, *hidden

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        grids, prepared, saved = ctx.grids, ctx.prepared, ctx.saved_tensors
        inputs, parameters = saved[: len(grids)], list(saved[len(grids) :])
        parameters[2::3] = ctx.biases
        needs = autograd.needs_now(ctx, (inputs[0], *parameters))
        v, *of_hidden = grads
        is_first_order = not torch.is_grad_enabled() and all(grad is None for grad in of_hidden) and v is not None
        kernels_serve = prepared.stack and is_first_order and modes.current(v) == "eager" and not v.is_neg()
        # Saved-tensor hooks, FSDP and assignments to `.data` can move what was saved.
        if kernels_serve and places(*inputs, *parameters) != ctx.places:
            kernels_serve = _still_suits(prepared, inputs, grids, parameters)
        if kernels_serve:
            return *prepared.stack.gradients(inputs, grids, parameters, v, needs), None
        return *chain_rule(inputs, grids, parameters, prepared, [*of_hidden, v], needs), None


_apply = modes.bare_apply(_Stack)


def places(*tensors: Tensor | None) -> list[tuple[int, bool]]:
    return [(tensor.data_ptr(), tensor.is_contiguous()) for tensor in tensors if tensor is not None]


def _still_suits(
    prepared: Prepared, inputs: Sequence[Tensor], grids: Sequence[GridTable], parameters: Sequence[Any]
) -> bool:
    x, *hidden = inputs
    return (
        modes.current(*inputs, *parameters) == "eager"
        and prepare(x, grids, parameters, prepared.asked_for) is prepared
        and all(own.is_contiguous() and own.dtype == x.dtype for own in hidden)
    )


def chain_rule(
    inputs: Sequence[Tensor],
    grids: Sequence[GridTable],
    parameters: Sequence[Any],
    prepared: Prepared,
    grads: Sequence[Any],
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """From the gradient of each layer's output, by differentiable ops that are right in every mode."""
    results: list[Any] = [None] * len(parameters)
    dx = None
    for place, (grid, weight, base_weight, _) in reversed(list(enumerate(layers_of(grids, parameters)))):
        if (v := autograd.add(dx, grads[place])) is None:
            continue
        x, own = inputs[place], slice(3 * place, 3 * place + 3)
        need_weight, need_base, need_bias = needs[1:][own]
        wanted = Wanted(x=any(needs[: 1 + own.start]), weight=need_weight, s=False)
        dx, dweight, _ = autograd.gradients(x, weight, None, v, prepared.call_on(grid), wanted)
        if dx is not None and base_weight is not None:
            dx = dx + _times_silu_slope((v @ base_weight).to(x.dtype), x)
        results[own] = dweight, v.T @ F.silu(x).to(v.dtype) if need_base else None, v.sum(0) if need_bias else None
    return [dx, *results]


def _times_silu_slope(z: Tensor, x: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return torch.ops.aten.silu_backward(z, x)  # one pass, but it has no derivative
    sigmoid = x.sigmoid()
    return z * sigmoid * (1 + x * (1 - sigmoid))
