"""A primitive under torch.func: take off the innermost transform, call the primitive outside it, and put it back on.

Each step is exact by itself, so every nesting is. An autograd Function's `jvp` would hide its work from the outer
transforms, which gives silent zeros.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch.autograd import forward_ad

from .. import modes
from .calls import Call

Tensors = Sequence[Any]  # with None for an absent input, an unwanted result, or a derivative of zero


class Rules(NamedTuple):
    run: Callable[..., Tensors]  # takes the inputs, and then the call
    tangents: Callable[[Call, Tensors, Tensors], Tensors]  # of the results, from the inputs and theirs
    backward: Callable[[Call, Tensors, Sequence[bool], Tensors], Tensors]  # from the inputs, needs and gradients
    axes_after_rows: int = 1  # in the results


def peeled(transform: modes.Transform, rules: Rules, call: Call, inputs: Tensors) -> Tensors:
    """The results of a primitive. Its second input is the weight, which `vmap` must not map over."""
    call = call.on_table(transform.unwrapped(call.grid.values)[0])
    if transform.kind == "vmap":
        return _mapped(transform, rules, call, inputs)
    if transform.kind == "jvp":
        return _pushed_forward(transform, rules, call, inputs)
    outside = _unwrapped(transform, inputs)
    with transform.outside():
        results = rules.run(*outside, call)

    def backward(inputs: Tensors, needs: Sequence[bool], grads: Tensors) -> Tensors:
        if all(grad is None for grad in grads):
            return [None] * len(inputs)
        return rules.backward(call.on_table(modes.alive(call.grid.values)), inputs, needs, grads)

    # A tensor from an outer transform joins this one as a constant.
    own = [t if t is None or t is not other else transform.wrapped(t) for t, other in zip(inputs, outside, strict=True)]
    return transform.with_backward(_wrapped(transform, results), own, backward)


def _mapped(transform: modes.Transform, rules: Rules, call: Call, inputs: Tensors) -> Tensors:
    """The batch becomes more rows."""
    size, rows = transform.batch_size, inputs[0].shape[0]
    outside = [(None, None) if t is None else transform.unwrapped(t) for t in inputs]
    is_mapped = any(axis is not None for _, axis in outside)

    def as_rows(tensor: Any, axis: int | None, is_weight: bool) -> Any:
        if tensor is None or is_weight or not is_mapped:
            return tensor
        if axis is None:
            return tensor.unsqueeze(-3).expand(*tensor.shape[:-2], size, -1, -1).flatten(-3, -2)
        return tensor.movedim(axis, -3).flatten(-3, -2)

    with transform.outside():
        results = rules.run(*[as_rows(t, axis, place == 1) for place, (t, axis) in enumerate(outside)], call)
        if not is_mapped:
            return results
        results = [t if t is None else t.unflatten(-1 - rules.axes_after_rows, (size, rows)) for t in results]
    return [t if t is None else transform.wrapped(t, t.dim() - 2 - rules.axes_after_rows) for t in results]


def _pushed_forward(transform: modes.Transform, rules: Rules, call: Call, inputs: Tensors) -> Tensors:
    duals = [(None, None) if t is None else forward_ad.unpack_dual(t) for t in inputs]
    primals, tangents = (_unwrapped(transform, part) for part in zip(*duals, strict=True))
    with transform.outside():
        results = rules.run(*primals, call)
        slopes = rules.tangents(call, primals, tangents)
    return [
        result if result is None or slope is None else forward_ad.make_dual(result, slope)
        for result, slope in zip(_wrapped(transform, results), _wrapped(transform, slopes), strict=True)
    ]


def _unwrapped(transform: modes.Transform, tensors: Tensors) -> Tensors:
    return [t if t is None else transform.unwrapped(t)[0] for t in tensors]


def _wrapped(transform: modes.Transform, tensors: Tensors) -> Tensors:
    return [t if t is None else transform.wrapped(t) for t in tensors]
