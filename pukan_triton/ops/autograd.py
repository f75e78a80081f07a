"""The differentiable primitives: one set of derivative rules over any back end, in every PyTorch mode.

See `back_ends.protocol` for the scalar T whose partial derivatives these are.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .. import back_ends, modes
from ..back_ends import reference
from ..back_ends.protocol import PLAIN, Gradients, Wanted, highest_order
from .calls import Call, mode_of, run_expand, run_forward, run_gradients, unit_factors, warn_of_reference
from .registered import call_from, flat, forward_op, gradients_op, only
from .transforms import Rules, Tensors, peeled

# Asking autograd whether it wants a leaf's gradient can cost an exception, which is as slow as this many multiply-adds.
_WORTH_ASKING = 2**22


def forward(x: Tensor, weight: Tensor, s: Tensor | None, call: Call) -> Tensor:
    """dT/dv: the layer's output."""
    if s is not None and weight.dtype == torch.float16:  # one centre's derivative can overflow where the sum does not
        return forward(x, weight.float(), s, call).half()
    mode = mode_of(call, False, x, weight, s)
    if mode == "eager":
        return _Forward.apply(x, weight, s, call) if torch.is_grad_enabled() else run_forward(x, weight, s, call)
    if mode == "traced":
        return forward_op(x, weight, s, *flat(call))
    if mode == "plain ops":
        return reference.forward(x, weight, s, call.grid, call.terms)
    if mode.maps_over(weight):
        return reference.forward_from(_stored(x, call, False), weight, s, call.terms)
    rules = Rules(lambda *args: [forward(*args)], _forward_tangent, _forward_rule)
    return peeled(mode, rules, call, (x, weight, s))[0]


def gradients(x: Tensor, weight: Tensor, s: Tensor | None, v: Tensor, call: Call, wanted: Wanted) -> Gradients:
    """dT/dx, dT/dweight and dT/ds, each None unless wanted."""
    if not any(wanted):
        return None, None, None
    if s is not None and weight.dtype == torch.float16:
        dx, dweight, ds = gradients(x, weight.float(), s, v.float(), call, wanted)
        return dx, None if dweight is None else dweight.half(), ds
    mode = mode_of(call, wanted.x, x, weight, s, v)
    if mode == "eager":
        if not torch.is_grad_enabled():
            return run_gradients(x, weight, s, v, call, wanted)
        if wanted.weight or min(x.itemsize, weight.itemsize) < 4:  # in half precision, a slope alone could overflow
            return _Gradients.apply(x, weight, s, v, call, wanted)
        return _input_gradients(x, weight, s, v, call, wanted)
    if mode == "traced":
        return only(wanted, gradients_op(x, weight, s, v, *flat(call), list(wanted)))
    if mode == "plain ops":
        return reference.gradients(x, weight, s, v, call.grid, call.terms, wanted)
    if mode.maps_over(weight):
        return reference.gradients_from(_stored(x, call, wanted.x), x, weight, s, v, call.terms, wanted)
    if wanted.weight and mode.maps_over(x, s, v):  # each sample has its own
        dx, _, ds = gradients(x, weight, s, v, call, wanted._replace(weight=False))
        alone = Wanted(x=False, weight=True, s=False)
        return dx, reference.gradients_from(_stored(x, call, False), x, weight, s, v, call.terms, alone)[1], ds
    rules = Rules(partial(gradients, wanted=wanted), partial(_gradients_tangent, wanted), _gradients_rule)
    dx, dweight, ds = peeled(mode, rules, call, (x, weight, s, v))
    return dx, dweight, ds


def features(x: Tensor, call: Call, dtype: torch.dtype) -> Tensor:
    """psi⁽ⁿ⁾ for the call's one term (0, n): (B, I, G)."""
    mode = mode_of(call, False, x)
    if isinstance(mode, modes.Transform):
        rules = Rules(lambda x, call: [features(x, call, dtype)], partial(_features_tangent, dtype), _features_rule, 2)
        return peeled(mode, rules, call, (x,))[0]
    if mode == "traced" and call.is_named:
        warn_of_reference(call.backend, "features in a compiled or recorded program")
    if mode == "eager" and x.numel():
        return _Features.apply(x, call, dtype)
    return reference.features(x, call.grid, highest_order(call.terms))[-1].to(dtype)


def _stored(x: Tensor, call: Call, for_x: bool) -> dict[int, Tensor]:
    """The features that a call uses, by order, for standard ops to multiply."""
    orders = {order + rise for _, order in call.terms for rise in range(1 + for_x)}
    return {n: features(x, call._replace(terms=((0, n),)), call.grid.values.dtype) for n in orders}


# The derivative rules. None stands for a derivative that is zero or not needed.


def _forward_rule(call: Call, inputs: Tensors, needs: Sequence[bool], grads: Tensors) -> Tensors:
    x, weight, s = inputs
    return gradients(x, weight, s, grads[0], call, Wanted(*needs))


def _gradients_rule(call: Call, inputs: Tensors, needs: Sequence[bool], grads: Tensors) -> Tensors:
    """Differentiate gx·dT/dx + gweight·dT/dweight + gs·dT/ds, which is the change of T along (gx, gweight, gs)."""
    x, weight, s, v = inputs
    dx, dweight, ds = _changed_gradients(call, inputs, grads, Wanted(*needs[:3]))
    dv = _forward_tangent(call, (x, weight, s), grads)[0] if needs[3] else None
    return dx, dweight, ds, None if dv is None else dv.view_as(v)


def _forward_tangent(call: Call, inputs: Tensors, changes: Tensors) -> Tensors:
    (x, weight, s), (cx, cweight, cs) = inputs, changes
    y = None if cweight is None else forward(x, cweight, s, call)
    if cx is not None or cs is not None:
        more = forward(x, weight, *_changed_factors(call, s, cx, cs))
        y = add(y, more.squeeze(0) if s is None else more)
    return [y]


def _gradients_tangent(wanted: Wanted, call: Call, inputs: Tensors, changes: Tensors) -> Tensors:
    (x, weight, s, _), cv = inputs, changes[3]
    along_v = (None, None, None) if cv is None else gradients(x, weight, s, cv, call, wanted)
    return [add(a, b) for a, b in zip(_changed_gradients(call, inputs, changes[:3], wanted), along_v, strict=True)]


def _changed_gradients(call: Call, inputs: Tensors, changes: Tensors, wanted: Wanted) -> Gradients:
    """T's Hessian in (x, weight, s) times a change of those. It is symmetric, so this serves both modes of AD."""
    (x, weight, s, v), (cx, cweight, cs) = inputs, changes
    dx = dweight = ds = None
    if cx is not None or cs is not None:
        factors, changed = _changed_factors(call, s, cx, cs)
        dx, dweight, dfactors = gradients(
            x, weight, factors, v, changed, wanted._replace(s=wanted.s and cx is not None)
        )
        ds = None if dfactors is None else cx * dfactors[: len(call.terms)]
    if cweight is not None:
        more_dx, _, more_ds = gradients(x, cweight, s, v, call, wanted._replace(weight=False))
        dx, ds = add(dx, more_dx), add(ds, more_ds)
    return dx, dweight, ds


def _changed_factors(call: Call, s: Tensor | None, cx: Tensor | None, cs: Tensor | None) -> tuple[Tensor, Call]:
    """The change of T along cx and cs has T's own form: cx * s on the terms one order up, and cs on the terms."""
    by_rise = {1: None if cx is None else cx.unsqueeze(0) if s is None else cx * s, 0: cs}
    given = {rise: factor for rise, factor in by_rise.items() if factor is not None}
    return _joined(list(given.values())), call.raised(list(given))


def _features_rule(call: Call, inputs: Tensors, needs: Sequence[bool], grads: Tensors) -> Tensors:
    (x,), (z,) = inputs, grads
    return [(z * features(x, call.raised([1]), call.grid.values.dtype)).sum(-1).to(x.dtype)]


def _features_tangent(dtype: torch.dtype, call: Call, inputs: Tensors, changes: Tensors) -> Tensors:
    (x,), (cx,) = inputs, changes
    return [
        None if cx is None else (cx.unsqueeze(-1) * features(x, call.raised([1]), call.grid.values.dtype)).to(dtype)
    ]


def add(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a + b


def _joined(factors: list[Tensor]) -> Tensor:
    return factors[0] if len(factors) == 1 else torch.cat(factors)


# Eager mode: Functions in the ctx style, which cost a quarter of a custom op's overhead.


def _save(ctx: Any, call: Call, ask_engine: bool, *tensors: Any) -> None:
    """The grid table is held, not saved: DDP rewrites it with the same values at every forward, which autograd
    would take for a change."""
    ctx.save_for_backward(*tensors)
    ctx.call, ctx.ask_engine = call, ask_engine


def needs_now(ctx: Any, inputs: Tensors, ask_engine: bool = True) -> Sequence[bool]:
    """Which of a node's first inputs, starting with x and a weight, the running backward pass needs a gradient for."""
    needs = ctx.needs_input_grad[: len(inputs)]
    if not (ask_engine and (torch.is_grad_enabled() or inputs[0].shape[0] * inputs[1].numel() > _WORTH_ASKING)):
        return needs
    edges = iter(ctx.next_functions)  # one for each tensor
    nodes = [None if tensor is None else next(edges)[0] for tensor in inputs]
    return [need and modes.engine_wants(node) for need, node in zip(needs, nodes, strict=True)]


def _backward(rule: Callable, ctx: Any, grads: Tensors) -> Tensors:
    inputs = ctx.saved_tensors
    return rule(ctx.call, inputs, needs_now(ctx, inputs, ctx.ask_engine), grads)


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, s: Tensor | None, call: Call) -> Tensor:
        _save(ctx, call, True, x, weight, s)
        return run_forward(x, weight, s, call)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return *_backward(_forward_rule, ctx, grads), None


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, s: Tensor | None, v: Tensor, call: Call, wanted: Wanted) -> Any:
        _save(ctx, call, True, x, weight, s, v)
        ctx.set_materialize_grads(False)
        return run_gradients(x, weight, s, v, call, wanted)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return *_backward(_gradients_rule, ctx, grads), None, None


class _Features(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: Call, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(x)
        ctx.call = call
        return run_expand(x, call, dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        (x,), (z,), call = ctx.saved_tensors, grads, ctx.call
        if torch.is_grad_enabled() or mode_of(call, True, z, warn=False) != "eager":
            return *_features_rule(call, [x], [True], grads), None, None
        wanted, s = Wanted(x=True, weight=False, s=False), unit_factors(x, call)
        dx, _ = back_ends.load(call.backend).contract(x, s, z.unsqueeze(0), call.grid, call.terms, wanted)
        return dx, None, None


# Nested autograd in x visits every node again at each order. With a `_Gradients` for each derivative of the features,
# it would evaluate that again at every visit, and make a kernel call for each node where `_Slopes` makes one for all.


def _input_gradients(x: Tensor, weight: Tensor, s: Tensor | None, v: Tensor, call: Call, wanted: Wanted) -> Gradients:
    slopes = _SlopeValues(x, weight, v, call, {})
    by_rise = slopes.attached([0] * wanted.s + [1] * wanted.x, _Slopes.apply(*slopes))
    dx = None if not wanted.x else by_rise[1].squeeze(0) if s is None else _dot(s, by_rise[1])
    return dx, None, by_rise.get(0)


class _SlopeValues(NamedTuple):
    """dT/ds for one v, with the terms' orders raised by 0, 1, 2...: each is the derivative in x of the one before."""

    x: Tensor
    weight: Tensor
    v: Tensor
    call: Call
    known: dict[int, Tensor]  # by rise, with no graph

    def attached(self, rises: list[int], zeros: Tensors) -> dict[int, Tensor]:
        x, weight, v, call, known = self
        missing = [rise for rise in rises if rise not in known]
        if missing == [1] and call.terms is PLAIN:  # which has faster routes of its own
            known[1] = cast(Tensor, run_gradients(x, weight, None, v, call, Wanted(x=True, weight=False, s=False))[0])
        elif missing:
            unread = x.new_empty(len(missing) * len(call.terms), *x.shape)
            ds = run_gradients(x, weight, unread, v, call.raised(missing), Wanted(x=False, weight=False, s=True))[2]
            known.update(zip(missing, cast(Tensor, ds).chunk(len(missing)), strict=True))
        return {rise: zeros[rise] + known[rise] for rise in rises}


class _Slopes(torch.autograd.Function):
    """One node for all of a `_SlopeValues`. Its outputs are zeros, to which values are added once they are needed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, v: Tensor, call: Call, known: dict[int, Tensor]) -> Any:
        rises = call.kernel_orders - highest_order(call.terms)
        zeros = x.new_zeros(()).expand(rises, len(call.terms), *x.shape).unbind()
        _save(ctx, call, True, x, weight, v, *zeros)
        ctx.known = known
        ctx.set_materialize_grads(False)
        return zeros

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        x, weight, v, *zeros = ctx.saved_tensors
        need_x, need_weight, need_v = needs_now(ctx, (x, weight, v))
        if not (rises := [rise for rise, grad in enumerate(grads) if grad is not None]):
            return None, None, None, None, None
        s, call = _joined([grads[rise] for rise in rises]), ctx.call.raised(rises)
        reuses = need_x and torch.is_grad_enabled() and mode_of(call, True, s, warn=False) == "eager"
        dx, dweight, _ = gradients(x, weight, s, v, call, Wanted(need_x and not reuses, need_weight, False))
        if reuses:
            next_up = _SlopeValues(x, weight, v, ctx.call, ctx.known).attached([rise + 1 for rise in rises], zeros)
            dx = _dot(s, _joined(list(next_up.values())))
        return dx, dweight, forward(x, weight, s, call).view_as(v) if need_v else None, None, None


def _dot(s: Tensor, slopes: Tensor) -> Tensor:
    return (s * slopes).squeeze(0) if s.shape[0] == 1 else (s * slopes).sum(0)


# Traced modes: the registered ops get the same rules.


def _setup_forward(ctx: Any, inputs: Any, output: Any) -> None:
    x, weight, s, *call = inputs
    _save(ctx, call_from(weight, *call), False, x, weight, s)


def _setup_gradients(ctx: Any, inputs: Any, output: Any) -> None:
    x, weight, s, v, *call, ctx.wanted = inputs
    _save(ctx, call_from(weight, *call), False, x, weight, s, v)


forward_op.register_autograd(
    lambda ctx, v: (*_backward(_forward_rule, ctx, [v]), *[None] * 4), setup_context=_setup_forward
)
gradients_op.register_autograd(
    lambda ctx, *grads: (*_backward(_gradients_rule, ctx, only(ctx.wanted, grads)), *[None] * 5),
    setup_context=_setup_gradients,
)
