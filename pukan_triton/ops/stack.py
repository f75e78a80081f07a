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
from ..back_ends.protocol import PLAIN, Layer, Stack, Wanted
from ..grid import GridTable, table
from . import autograd
from .calls import Call, run_forward
from .dispatch import checked_call

_is_allowed = contextvars.ContextVar("stacks are allowed", default=True)


class Prepared(NamedTuple):
    """What stays the same from call to call. It holds no tensor."""

    stack: Stack | None  # the back end's own, if it has one for these layers
    backend: str
    kernel_orders: int
    is_named: bool

    def call_on(self, grid: GridTable) -> Call:
        return Call(self.backend, self.kernel_orders, grid, PLAIN, self.is_named)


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
    if modes.current(x, *parameters) != "eager" or not _is_allowed.get() or modes.autocast_dtype(x) is not None:
        return None
    if x.layout != torch.strided or x.is_nested or not x.dim() or not x.numel():
        return None
    rows = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
    if (prepared := _prepare(rows, grids, parameters, backend)) is None:
        return None
    if torch.is_grad_enabled():
        y = _apply(rows, *parameters, (grids, backend, prepared))[-1]
    else:
        y = _outputs(rows, grids, parameters, prepared, False)[-1]
    return y if rows is x else y.view(*x.shape[:-1], -1)


def _prepare(x: Tensor, grids: Sequence[GridTable], parameters: Sequence[Any], backend: str) -> Prepared | None:
    """Checks and plans are remembered by all that they depend on."""
    rows, width = x.shape
    key = (
        (backend, rows.bit_length(), width, x.dtype, x.device, x.is_neg()),
        *[p if p is None else (p.shape, p.dtype, p.device, p.is_contiguous(), p.is_neg()) for p in parameters],
        *[table.settings_key(grid) for grid in grids],
    )
    try:
        return _prepared[key]
    except KeyError:
        if len(_prepared) >= 1024:
            _prepared.clear()
    layers = [Layer(grid, *parameters[3 * place : 3 * place + 3]) for place, grid in enumerate(grids)]
    return _prepared.setdefault(key, _checked(x, layers, backend))


def _checked(x: Tensor, layers: list[Layer], backend: str) -> Prepared | None:
    width = x.shape[1]
    for grid, weight, base_weight, bias in layers:
        outputs = len(weight)
        shapes = (outputs, width, grid.num_centers), (outputs, width), (outputs,)
        for given, shape in zip((weight, base_weight, bias), shapes, strict=True):
            if given is not None and (given.shape, given.dtype, given.device) != (shape, x.dtype, x.device):
                return None
            if given is not None and (given.is_neg() or not given.is_contiguous()):
                return None
        call, _ = checked_call(x.new_empty(0, width), weight, grid, PLAIN, backend)
        if call.grid is not grid or modes.current(grid.values) != "eager" or not call.kernel_orders or x.is_neg():
            return None
        width = outputs
    stack = back_ends.load(call.backend).stack(layers, len(x).bit_length())
    return Prepared(stack, call.backend, call.kernel_orders, call.is_named)


def _outputs(
    x: Tensor, grids: Sequence[GridTable], parameters: Sequence[Any], prepared: Prepared, for_backward: bool
) -> list[Tensor]:
    if prepared.stack:
        return prepared.stack.forward(x, grids, parameters, for_backward)
    outputs = []
    for place, grid in enumerate(grids):
        weight, base_weight, bias = parameters[3 * place : 3 * place + 3]
        y = run_forward(x, weight, None, prepared.call_on(grid))
        if base_weight is not None:
            y.addmm_(F.silu(x), base_weight.T)
        outputs.append(x := y if bias is None else y.add_(bias))
    return outputs


class _Stack(torch.autograd.Function):
    """The hidden values are outputs too, so that a gradient that is made from them can be differentiated."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *rest: Any) -> Any:
        parameters, ctx.settings = rest[:-1], rest[-1]
        grids, _, prepared = ctx.settings
        outputs = _outputs(x, grids, parameters, prepared, True)
        ctx.save_for_backward(*(saved := (x, *parameters, *outputs[:-1])))
        ctx.set_materialize_grads(False)
        ctx.addresses = _addresses(saved)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        (grids, backend, prepared), saved, v = ctx.settings, ctx.saved_tensors, grads[-1]
        count = 1 + 3 * len(grids)
        inputs, parameters, needs = (saved[0], *saved[count:]), saved[1:count], autograd.needs_now(ctx, saved[:count])
        is_last_alone = v is not None and sum([grad is not None for grad in grads]) == 1
        is_plain = is_last_alone and prepared.stack and not torch.is_grad_enabled()
        is_plain = is_plain and modes.current(v) == "eager" and not v.is_neg()
        if is_plain and _addresses(saved) != ctx.addresses:  # through saved-tensor hooks, or an assignment to `.data`
            is_plain = modes.current(*saved) == "eager" and _prepare(inputs[0], grids, parameters, backend) is prepared
            is_plain = is_plain and all(hidden.is_contiguous() and hidden.dtype == v.dtype for hidden in inputs[1:])
        if is_plain:
            return *prepared.stack.gradients(inputs, grids, parameters, v, needs), None
        return *_gradients(inputs, [prepared.call_on(grid) for grid in grids], parameters, grads, needs), None


_apply = modes.bare_apply(_Stack)


def _addresses(tensors: Sequence[Tensor | None]) -> list[int]:
    return [tensor.data_ptr() for tensor in tensors if tensor is not None]


def _gradients(
    inputs: Sequence[Tensor], calls: list[Call], parameters: Sequence[Any], grads: Sequence[Any], needs: Sequence[bool]
) -> list[Tensor | None]:
    """The chain rule through the layers, from differentiable ops that are right in every mode."""
    results: list[Any] = [None] * len(parameters)
    dx = None
    for place in reversed(range(len(inputs))):
        if (v := autograd.add(dx, grads[place])) is None:
            continue
        x, own = inputs[place], slice(3 * place, 3 * place + 3)
        (weight, base_weight, _), (need_weight, need_base, need_bias) = parameters[own], needs[1:][own]
        wanted = Wanted(x=any(needs[: 1 + 3 * place]), weight=need_weight, s=False)
        dx, dweight, _ = autograd.gradients(x, weight, None, v, calls[place], wanted)
        if dx is not None and base_weight is not None:
            dx = dx + _times_silu_slope(v @ base_weight, x)
        results[own] = dweight, v.T @ F.silu(x) if need_base else None, v.sum(0) if need_bias else None
    return [dx, *results]


def _times_silu_slope(z: Tensor, x: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return torch.ops.aten.silu_backward(z, x)  # one pass, but it has no derivative
    sigmoid = x.sigmoid()
    return z * sigmoid * (1 + x * (1 - sigmoid))
