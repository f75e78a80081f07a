"""The differentiable primitives: one set of derivative rules over any back end, in every PyTorch mode.

See `back_ends.protocol` for the scalar T whose partial derivatives these are.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import back_ends, modes
from ..back_ends.protocol import PLAIN, Backend, Gradients, Terms, Wanted, empty_gradients, highest_order, output_shape
from ..grid import GridTable, table

_STANDARD_OPS = back_ends.load(back_ends.FALLBACK)

# Asking autograd whether it wants a leaf's gradient can cost an exception, which is as slow as this many multiply-adds.
_WORTH_ASKING = 2**22


class Call(NamedTuple):
    """A primitive's arguments that are not differentiated."""

    backend: str
    kernel_orders: int
    grid: GridTable
    terms: Terms


def forward(x: Tensor, weight: Tensor, s: Tensor | None, call: Call) -> Tensor:
    """dT/dv: the layer's output."""
    if s is not None and weight.dtype == torch.float16:  # one centre's derivative can overflow where the sum does not
        return forward(x, weight.float(), s, call).half()
    mode = _mode(call, False, x, weight, s)
    if mode == "plain ops":
        return _STANDARD_OPS.forward(x, weight, s, call.grid, call.terms)
    if mode == "traced":
        return _forward_op(x, weight, s, *_flat(call))
    if torch.is_grad_enabled():
        return _Forward.apply(x, weight, s, call)
    return _run_forward(x, weight, s, call)


def gradients(x: Tensor, weight: Tensor, s: Tensor | None, v: Tensor, call: Call, wanted: Wanted) -> Gradients:
    """dT/dx, dT/dweight and dT/ds, each None unless wanted."""
    if not any(wanted):
        return None, None, None
    if s is not None and weight.dtype == torch.float16:
        dx, dweight, ds = gradients(x, weight.float(), s, v.float(), call, wanted)
        return dx, None if dweight is None else dweight.half(), ds
    mode = _mode(call, wanted.x, x, weight, s, v)
    if mode == "plain ops":
        return _STANDARD_OPS.gradients(x, weight, s, v, call.grid, call.terms, wanted)
    if mode == "traced":
        return _only(wanted, _gradients_op(x, weight, s, v, *_flat(call), list(wanted)))
    if not torch.is_grad_enabled():
        return _run_gradients(x, weight, s, v, call, wanted)
    if wanted.weight or min(x.itemsize, weight.itemsize) < 4:  # in half precision, a slope by itself could overflow
        return _Gradients.apply(x, weight, s, v, call, wanted)
    slopes = _Slopes(x, weight, v, call, {})
    by_rise = slopes.attached([0] * wanted.s + [1] * wanted.x, _AllSlopes.apply(x, weight, v, call, slopes.known))
    dx = None if not wanted.x else by_rise[1].squeeze(0) if s is None else _dot(s, by_rise[1])
    return dx, None, by_rise.get(0)


def features(x: Tensor, call: Call, dtype: torch.dtype) -> Tensor:
    """psi⁽ⁿ⁾ for the call's one term (0, n): (B, I, G)."""
    if x.numel() and _mode(call, False, x) == "eager":
        return _Features.apply(x, call, dtype)
    return _run_expand(_STANDARD_OPS, x, call, dtype)


def _mode(call: Call, for_x: bool, *tensors: Tensor | None) -> modes.Mode:
    if highest_order(call.terms, for_x) >= call.kernel_orders:
        return "plain ops"
    return modes.current(call.grid.values, *tensors)


def _run_forward(x: Tensor, weight: Tensor, s: Tensor | None, call: Call) -> Tensor:
    if not x.numel():
        return weight.new_empty(output_shape(x, weight, s, call.terms))
    return back_ends.load(call.backend).forward(x, weight, s, call.grid, call.terms)


def _run_gradients(x: Tensor, weight: Tensor, s: Tensor | None, v: Tensor, call: Call, wanted: Wanted) -> Gradients:
    if not x.numel():
        dx, dweight, ds = empty_gradients(x, weight, s, wanted)
        return dx, None if dweight is None else dweight.zero_(), ds
    return back_ends.load(call.backend).gradients(x, weight, s, v, call.grid, call.terms, wanted)


def _run_expand(backend: Backend, x: Tensor, call: Call, dtype: torch.dtype) -> Tensor:
    out = x.new_empty((*x.shape, call.grid.num_centers), dtype=dtype)
    backend.expand(x, _unit_factors(x, call), call.grid, call.terms, out.unsqueeze(0))
    return out


def _unit_factors(x: Tensor, call: Call) -> Tensor | None:
    return None if call.terms == PLAIN else x.new_ones(1, *x.shape)


# The derivative rules.


def _forward_rule(ctx: Any, v: Tensor) -> Gradients:
    x, weight, s = ctx.saved_tensors
    return gradients(x, weight, s, v, ctx.call, Wanted(*_needs(ctx, x, weight, 3)))


def _gradients_rule(ctx: Any, gx: Tensor | None, gweight: Tensor | None, gs: Tensor | None) -> list[Tensor | None]:
    """Differentiate gx·dT/dx + gweight·dT/dweight + gs·dT/ds, which is a sum of two scalars of T's own form."""
    x, weight, s, v = ctx.saved_tensors
    call: Call = ctx.call
    need_x, need_weight, need_s, need_v = _needs(ctx, x, weight, 4)
    dx = dweight = ds = dv = None

    # The first has s replaced: by gx * s on the terms one order up, and by gs on the terms themselves.
    factors: list[Tensor] = []
    terms: Terms = ()
    if gx is not None:
        factors.append(gx.unsqueeze(0) if s is None else gx * s)
        terms += tuple((c, n + 1) for c, n in call.terms)
    if gs is not None:
        factors.append(gs)
        terms += call.terms
    if factors:
        new_s, new_call = factors[0] if len(factors) == 1 else torch.cat(factors), call._replace(terms=terms)
        wanted = Wanted(need_x, need_weight, need_s and gx is not None)
        dx, dweight, dnew_s = gradients(x, weight, new_s, v, new_call, wanted)
        if gx is not None and dnew_s is not None:
            ds = gx * dnew_s[: len(call.terms)]
        if need_v:
            dv = forward(x, weight, new_s, new_call).view_as(v)

    # The second has the weight replaced by gweight.
    if gweight is not None:
        more_dx, _, more_ds = gradients(x, gweight, s, v, call, Wanted(need_x, False, need_s))
        dx, ds = _add(dx, more_dx), _add(ds, more_ds)
        if need_v:
            dv = _add(dv, forward(x, gweight, s, call).view_as(v))
    return [dx, dweight, ds, dv]


def _add(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a + b


def _needs(ctx: Any, x: Tensor, weight: Tensor, count: int) -> list[bool]:
    """Which of the first `count` inputs the running backward pass needs a gradient for."""
    needs = list(ctx.needs_input_grad[:count])
    if ctx.ask_engine and (torch.is_grad_enabled() or x.shape[0] * weight.numel() > _WORTH_ASKING):
        edges = iter(ctx.next_functions)  # one for each tensor, so none for s = None
        for index in range(count):
            if index != 2 or ctx.has_s:
                node = next(edges)[0]
                needs[index] = needs[index] and modes.engine_wants(node)
    return needs


def _save(ctx: Any, call: Call, ask_engine: bool, *tensors: Any) -> None:
    """The grid table is held, not saved: DDP rewrites it with the same values at every forward, which autograd
    would take for a change."""
    ctx.save_for_backward(*tensors)
    ctx.call, ctx.ask_engine, ctx.has_s = call, ask_engine, tensors[2] is not None


# Eager mode: Functions in the ctx style, which cost a quarter of a custom op's overhead.


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, s: Tensor | None, call: Call) -> Tensor:
        _save(ctx, call, True, x, weight, s)
        return _run_forward(x, weight, s, call)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return *_forward_rule(ctx, *grads), None


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, s: Tensor | None, v: Tensor, call: Call, wanted: Wanted) -> Any:
        _save(ctx, call, True, x, weight, s, v)
        ctx.set_materialize_grads(False)
        return _run_gradients(x, weight, s, v, call, wanted)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return *_gradients_rule(ctx, *grads), None, None


class _Slopes(NamedTuple):
    """dT/ds for one v, with the terms' orders raised by 0, 1, 2...: each is the derivative in x of the one before."""

    x: Tensor
    weight: Tensor
    v: Tensor
    call: Call
    known: dict[int, Tensor]  # by rise, with no graph

    def attached(self, rises: list[int], zeros: Sequence[Tensor]) -> dict[int, Tensor]:
        x, weight, v, call, known = self
        missing = [rise for rise in rises if rise not in known]
        if missing == [1] and call.terms is PLAIN:  # which has routes of its own
            known[1] = _run_gradients(x, weight, None, v, call, Wanted(x=True, weight=False, s=False))[0]
        elif missing:
            raised = _raised(call, missing)
            unread = x.new_empty(len(raised.terms), *x.shape)
            ds = _run_gradients(x, weight, unread, v, raised, Wanted(x=False, weight=False, s=True))[2]
            known.update(zip(missing, ds.chunk(len(missing)), strict=True))
        return {rise: zeros[rise] + known[rise] for rise in rises}


class _AllSlopes(torch.autograd.Function):
    """One node for all of a `_Slopes`. Its outputs are zeros, to which values are added once an order is needed.

    Nested autograd visits every node again at each order. With a node for each rise, it would evaluate the same rise
    again at every visit, and make a kernel call for each node where this makes one for all.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, v: Tensor, call: Call, known: dict[int, Tensor]) -> Any:
        zero, shape = x.new_zeros(()), (len(call.terms), *x.shape)
        zeros = tuple(zero.expand(shape) for _ in range(call.kernel_orders - highest_order(call.terms)))
        _save(ctx, call, True, x, weight, v, *zeros)
        ctx.known = known
        ctx.set_materialize_grads(False)
        return zeros

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        x, weight, v, *zeros = ctx.saved_tensors
        need_x, need_weight, need_v = _needs(ctx, x, weight, 3)
        if not (rises := [rise for rise, grad in enumerate(grads) if grad is not None]):
            return None, None, None, None, None
        s, call = _joined([grads[rise] for rise in rises]), _raised(ctx.call, rises)
        reuses = need_x and torch.is_grad_enabled() and _mode(call, True, s) == "eager"
        dx, dweight, _ = gradients(x, weight, s, v, call, Wanted(need_x and not reuses, need_weight, False))
        if reuses:
            next_up = _Slopes(x, weight, v, ctx.call, ctx.known).attached([rise + 1 for rise in rises], zeros)
            dx = _dot(s, _joined(list(next_up.values())))
        return dx, dweight, forward(x, weight, s, call).view_as(v) if need_v else None, None, None


def _raised(call: Call, rises: list[int]) -> Call:
    return call._replace(terms=tuple((channel, order + rise) for rise in rises for channel, order in call.terms))


def _joined(factors: list[Tensor]) -> Tensor:
    return factors[0] if len(factors) == 1 else torch.cat(factors)


def _dot(s: Tensor, slopes: Tensor) -> Tensor:
    return (s * slopes).squeeze(0) if len(s) == 1 else (s * slopes).sum(0)


class _Features(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: Call, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(x)
        ctx.call = call
        return _run_expand(back_ends.load(call.backend), x, call, dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        (x,), (z,), call = ctx.saved_tensors, grads, ctx.call
        if torch.is_grad_enabled() or _mode(call, True, z) != "eager":
            slopes = features(x, call._replace(terms=((0, highest_order(call.terms) + 1),)), call.grid.values.dtype)
            return (z * slopes).sum(-1).to(x.dtype), None, None
        wanted, s = Wanted(x=True, weight=False, s=False), _unit_factors(x, call)
        dx, _ = back_ends.load(call.backend).contract(x, s, z.unsqueeze(0), call.grid, call.terms, wanted)
        return dx, None, None


# Traced modes: registered ops with the same rules. An op takes only flat values and returns only tensors.


def _flat(call: Call) -> tuple[Tensor, str, str, list[int]]:
    return call.grid.values, call.grid.basis.name, call.backend, [value for term in call.terms for value in term]


def _call(weight: Tensor, values: Tensor, basis: str, backend: str, terms: list[int]) -> Call:
    grid = table.resolved(values, basis, weight.shape[2])
    return Call(backend, back_ends.load(backend).KERNEL_ORDERS, grid, tuple(zip(terms[::2], terms[1::2], strict=True)))


def _only(wanted: Any, tensors: Any) -> Gradients:
    dx, dweight, ds = (tensor if want else None for want, tensor in zip(wanted, tensors, strict=True))
    return dx, dweight, ds


def _filled(x: Tensor, results: Gradients) -> tuple[Tensor, Tensor, Tensor]:
    dx, dweight, ds = (x.new_empty(0) if result is None else result for result in results)
    return dx, dweight, ds


_FLAT_CALL = "Tensor table, str basis, str backend, int[] terms"
_FORWARD = f"(Tensor x, Tensor weight, Tensor? s, {_FLAT_CALL}) -> Tensor"
_GRADIENTS = f"(Tensor x, Tensor weight, Tensor? s, Tensor v, {_FLAT_CALL}, bool[] wanted) -> (Tensor, Tensor, Tensor)"


@torch.library.custom_op("pukan_triton::forward", mutates_args=(), schema=_FORWARD)
def _forward_op(x: Tensor, weight: Tensor, s: Tensor | None, *call: Any) -> Tensor:
    return _run_forward(x, weight, s, _call(weight, *call))


@torch.library.custom_op("pukan_triton::gradients", mutates_args=(), schema=_GRADIENTS)
def _gradients_op(x: Tensor, weight: Tensor, s: Tensor | None, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    *call, wanted = rest
    return _filled(x, _run_gradients(x, weight, s, v, _call(weight, *call), Wanted(*wanted)))


@_forward_op.register_fake
def _(x: Tensor, weight: Tensor, s: Tensor | None, *call: Any) -> Tensor:
    return weight.new_empty(output_shape(x, weight, s, _call(weight, *call).terms))


@_gradients_op.register_fake
def _(x: Tensor, weight: Tensor, s: Tensor | None, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _filled(x, empty_gradients(x, weight, s, Wanted(*rest[-1])))


def _setup_forward(ctx: Any, inputs: Any, output: Any) -> None:
    x, weight, s, *call = inputs
    _save(ctx, _call(weight, *call), False, x, weight, s)


def _setup_gradients(ctx: Any, inputs: Any, output: Any) -> None:
    x, weight, s, v, *call, ctx.wanted = inputs
    _save(ctx, _call(weight, *call), False, x, weight, s, v)


_forward_op.register_autograd(lambda ctx, v: (*_forward_rule(ctx, v), *[None] * 4), setup_context=_setup_forward)
_gradients_op.register_autograd(
    lambda ctx, *grads: (*_gradients_rule(ctx, *_only(ctx.wanted, grads)), *[None] * 5), setup_context=_setup_gradients
)
