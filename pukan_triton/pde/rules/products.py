"""Linear layers, matrix products and `einsum`."""

import string
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..jet import Jet, NoRule, plus, total, value_of
from .table import rule


@rule("linear")
def _linear(op: Callable, x: Any, weight: Any, bias: Any = None) -> Jet:
    if not isinstance(x, Jet) or isinstance(weight, Jet) or isinstance(bias, Jet) or weight.dim() != 2:
        raise NoRule
    x.own_axis(-1)
    value = F.linear(x.value, weight, bias)
    return x.mapped(value, x.rows, lambda part: F.linear(part.expand(*part.shape[:-1], weight.shape[1]), weight))


@rule("matmul")
def _matmul(op: Callable, a: Any, b: Any) -> Jet:
    if isinstance(b, Tensor) and b.dim() == 2:
        return _linear(op, a, b.T)
    rows, columns = "i" * (value_of(a).dim() > 1), "k" * (value_of(b).dim() > 1)
    if value_of(a).shape[-1] != value_of(b).shape[-1 - len(columns)]:  # `einsum` would broadcast them
        raise NoRule
    return _einsum(op, f"...{rows}j,...j{columns}->...{rows}{columns}", a, b)


rule("rmatmul")(lambda op, a, b: _matmul(op, b, a))


@rule("addmm")
def _addmm(op: Callable, bias: Any, a: Any, b: Any, *, alpha: Any = 1) -> Jet:
    return total(bias, _matmul(op, a, b) if isinstance(a, Jet) or isinstance(b, Jet) else a @ b, alpha)


@rule("outer")
def _outer(op: Callable, a: Any, b: Any) -> Jet:
    return _einsum(op, "i,j->ij", a, b)


@rule("einsum")
def _einsum(op: Callable, equation: str, *operands: Any) -> Jet:
    """Linear in each operand, so the product rule serves any number of them."""
    operands = tuple(operands[0]) if isinstance(operands[0], list | tuple) else operands
    values = [value_of(x) for x in operands]
    value = torch.einsum(equation, *values)
    labels, result, channel = _spelled_out(equation, [x.dim() for x in values])
    jets = [(place, x) for place, x in enumerate(operands) if isinstance(x, Jet)]

    def with_parts(parts: dict[int, Tensor]) -> Tensor:
        names = ",".join(channel + own if place in parts else own for place, own in enumerate(labels))
        tensors = [operands[place].full(parts[place]) if place in parts else x for place, x in enumerate(values)]
        return torch.einsum(f"{names}->{channel}{result}", *tensors)

    runs = [{label: run for label, run in zip(labels[place], x.rows, strict=True) if run} for place, x in jets]
    if any(own != runs[0] for own in runs) or any(label not in result for label in runs[0]):
        raise NoRule
    request, first, second = jets[0][1].request, None, None
    for count, (place, x) in enumerate(jets):
        first = plus(first, with_parts({place: x.first}))
        second = plus(second, None if x.second is None else with_parts({place: x.second}))
        for earlier, y in jets[:count]:
            cross = request.cross(y.first, x.first, lambda a, b, i=earlier, j=place: with_parts({i: a, j: b}))  # type: ignore[misc]
            second = plus(second, cross)
    assert first is not None
    return Jet(value, first, second, tuple(runs[0].get(label, 0) for label in result), request)


def _spelled_out(equation: str, axes: list[int]) -> tuple[list[str], str, str]:
    """A letter for each axis of each operand, and of the result; and one that is still free."""
    if "->" not in equation:
        raise NoRule
    given, result = equation.replace(" ", "").split("->")
    channel, *free = [letter for letter in string.ascii_letters if letter not in equation]
    counts = [count - len(own) + 3 if "..." in own else 0 for own, count in zip(given.split(","), axes, strict=True)]
    dots = "".join(free[: max(counts)])
    labels = [
        own.replace("...", dots[len(dots) - count :]) for own, count in zip(given.split(","), counts, strict=True)
    ]
    return labels, result.replace("...", dots), channel
