"""Elementwise functions of several tensors, any of which may be a constant."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..jet import Jet, NoRule, chain, common_rows, plus, product, total, value_of, weighted_sum
from .curves import steep_chain
from .table import rule

# On a bound, autograd then gives x half the slope if the bound is a tensor, and none if it is a number.
_CLAMP_SHARES_TIES = torch.__version__ >= "2.14"


@rule("add")
def _add(op: Callable, a: Any, other: Any, alpha: Any = 1) -> Jet:
    return total(a, other, alpha)


@rule("sub")
def _sub(op: Callable, a: Any, other: Any, alpha: Any = 1) -> Jet:
    return weighted_sum(torch.sub(value_of(a), value_of(other), alpha=alpha), (a, 1), (other, -alpha))


@rule("mul")
def _mul(op: Callable, a: Any, other: Any) -> Jet:
    return product(a, other)


@rule("div")
def _div(op: Callable, a: Any, other: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is not None:
        return torch.div(value_of(a), value_of(other), rounding_mode=rounding_mode).detach()
    return quotient(a, other)


def quotient(a: Any, b: Any) -> Jet:
    """From a = y b, by the product rule."""
    value = value_of(a) / value_of(b)
    if not isinstance(b, Jet):
        a = a.with_axes(value.dim())
        return a.mapped(value, a.rows, lambda part: part / b)
    y = weighted_sum(value, (a, 1 / b.value), (b, -value / b.value))
    y.second = plus(y.second, b.request.cross(y.first, b.with_axes(value.dim()).first) / -b.value)
    return y


@rule("pow")
def power(op: Callable, x: Any, exponent: Any) -> Any:
    base, p = value_of(x), value_of(exponent)
    y = base**p
    if isinstance(exponent, Jet):
        if isinstance(x, Jet):
            logarithm = product(chain(x, base.log(), 1 / base, -1 / (base * base)), exponent)
            return chain(logarithm, y, y, y)
        rate = base.where(base != 0, 1).to(y.dtype).log() if isinstance(base, Tensor) else math.log(base or 1)
        return chain(exponent, y, y * rate, y * rate * rate)
    if isinstance(p, Tensor):

        def term(factor: Tensor, lowered: Tensor) -> Tensor:  # 0 * 0⁻¹ is 0 here
            return factor * base ** lowered.where((factor != 0) | (base != 0), 0)

        return steep_chain(x, y, term(p, p - 1), term(p * (p - 1), p - 2))
    if p in (0, 1, 2):
        return chain(x, y, 2 * base, 2) if p == 2 else chain(x, y, p)
    return (steep_chain if 0 < p < 2 else chain)(x, y, p * base ** (p - 1), p * (p - 1) * base ** (p - 2))


rule("rsub")(lambda op, a, other, alpha=1: total(other, a, -alpha))
rule("rdiv")(lambda op, a, other: quotient(other, a))
rule("rpow")(lambda op, a, other: power(op, other, a))


@rule("remainder fmod")
def _remainder(op: Callable, a: Any, other: Any) -> Jet:
    if isinstance(other, Jet):
        raise NoRule
    return chain(a, op(a.value, other), 1)


@rule("addcmul")
def _addcmul(op: Callable, a: Any, b: Any, c: Any, value: Any = 1) -> Jet:
    return total(a, product(b, c) if isinstance(b, Jet) or isinstance(c, Jet) else b * c, value)


@rule("lerp")
def _lerp(op: Callable, a: Any, end: Any, weight: Any) -> Jet:
    step = total(end, a, -1) if isinstance(a, Jet) or isinstance(end, Jet) else end - a
    return total(a, product(step, weight))


@rule("atan2")
def _atan2(op: Callable, y: Any, x: Any) -> Jet:
    """The angle is Im log z, so its second derivative is Im (z''/z - z'z'/z²), and Re z'/z is the slope of log r."""
    a, b = value_of(x), value_of(y)
    angle, squared = torch.atan2(b, a), a * a + b * b
    result = weighted_sum(angle, (x, -b / squared), (y, a / squared))
    log_radius = weighted_sum(angle, (x, a / squared), (y, b / squared))
    result.second = plus(result.second, -result.request.cross(log_radius.first, result.first))
    return result


@rule("where")
def _where(op: Callable, *args: Any) -> Jet:
    """`torch.where` takes the condition first, and `Tensor.where` second."""
    is_first = not isinstance(args[0], Jet) and args[0].dtype == torch.bool
    condition, a, b = args if is_first else (args[1], args[0], args[2])
    return chosen(condition, a, b)


def chosen(condition: Tensor, a: Any, b: Any) -> Jet:
    """It selects and does not multiply, so the other branch may be NaN."""
    value = torch.where(condition, value_of(a), value_of(b))
    a, b = (x.with_axes(value.dim()) if isinstance(x, Jet) else None for x in (a, b))
    jets = [x for x in (a, b) if x is not None]

    def select(left: Tensor | None, right: Tensor | None) -> Any:
        if left is None and right is None:
            return None
        return torch.where(condition, 0 if left is None else left, 0 if right is None else right)

    first, second = (select(getattr(a, part, None), getattr(b, part, None)) for part in ("first", "second"))
    return Jet(value, first, second, common_rows(jets), jets[0].request)


rule("masked_fill")(lambda op, x, mask, value: chosen(mask, value, x))


@rule("maximum minimum max min")
def _extreme(op: Callable, a: Any, other: Any) -> Jet:
    """A tie takes half of each."""
    if not isinstance(other, Jet | Tensor):  # a reduction
        raise NoRule
    value = op(value_of(a), value_of(other))
    from_a, from_other = (value == value_of(a)).to(value.dtype), (value == value_of(other)).to(value.dtype)
    share = (1 + from_a - from_other) / 2
    return weighted_sum(value, (a, share), (other, 1 - share))


@rule("clamp")
def _clamp(op: Callable, x: Any, min: Any = None, max: Any = None) -> Jet:
    if isinstance(min, Jet) or isinstance(max, Jet):
        raise NoRule
    lo, hi = -math.inf if min is None else min, math.inf if max is None else max
    value, at_lo, at_hi = x.value.clamp(min, max), x.value == lo, x.value == hi
    slope = ((x.value >= lo) & (x.value <= hi)).to(value.dtype)
    if _CLAMP_SHARES_TIES:
        has_tensor = isinstance(min, Tensor) or isinstance(max, Tensor)
        slope = torch.where(at_lo ^ at_hi, slope / 2, slope) if has_tensor else slope.masked_fill(at_lo | at_hi, 0)
    return chain(x, value, slope)


rule("clamp_min")(lambda op, x, min: _clamp(op, x, min))
rule("clamp_max")(lambda op, x, max: _clamp(op, x, None, max))


@rule("dropout", views=True)
def _dropout(op: Callable, x: Jet, *args: Any, **kwargs: Any) -> Jet:
    ones = torch.ones_like(x.value)
    mask = op(ones, *args, **kwargs)
    return product(x, mask) if mask is not ones else x


@rule("prelu")
def _prelu(op: Callable, x: Jet, weight: Tensor) -> Jet:
    slopes = weight.reshape(-1, *[1] * (len(x.rows) - 2))
    return chain(x, op(x.value, weight), torch.where(x.value > 0, 1, slopes))
