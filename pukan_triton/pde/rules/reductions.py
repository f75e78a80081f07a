"""Sums, products and normalisations within each point's own values."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..jet import Jet, NoRule, chain, product, total
from .arithmetic import power, quotient
from .layout import reshaped, split
from .table import rule


def _axes(x: Jet, dim: int | Sequence[int] | None) -> list[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(len(x.rows))
    return [x.own_axis(each) for each in dims]


@rule("sum mean")
def reduced(op: Callable, x: Jet, dim: Any = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Jet:
    if not (axes := _axes(x, dim)):
        raise NoRule
    rows = tuple(run for axis, run in enumerate(x.rows) if keepdim or axis - len(x.rows) not in axes)
    value = op(x.value, axes, keepdim, dtype=dtype)
    return x.mapped(value, rows, lambda part: op(x.full(part), axes, keepdim, dtype=dtype))


@rule("prod")
def _prod(op: Callable, x: Jet, dim: int, keepdim: bool = False) -> Jet:
    """By halves, since dividing the product by a factor would fail on a boundary where that is 0."""
    axis = x.own_axis(dim)
    left_over: list[Jet] = []
    while (size := x.value.shape[axis]) != 1:
        if size == 0:
            raise NoRule
        left, right, odd = split(torch.split, x, [size // 2, size // 2, size % 2], axis)
        x, left_over = product(left, right), [*left_over, odd] if size % 2 else left_over
    x = functools.reduce(product, left_over, x)
    return x if keepdim else reshaped(torch.squeeze, x, axis)


def _sum_of_squares(x: Jet, dim: Any, keepdim: bool, divisor: float = 1) -> Jet:
    return product(reduced(torch.sum, power(torch.pow, x, 2), dim, keepdim), 1 / divisor)


def _root(x: Jet) -> Jet:
    """With autograd's slope of 0 at the origin."""
    is_zero = x.value == 0
    root = x.value.masked_fill(is_zero, 1).sqrt()
    return chain(x, *[part.masked_fill(is_zero, 0) for part in (root, 0.5 / root, -0.25 / root**3)])


@rule("norm linalg_norm linalg_vector_norm")
def _norm(op: Callable, x: Jet, p: Any = 2, dim: Any = None, keepdim: bool = False, **rest: Any) -> Jet:
    p = rest.pop("ord", p)
    if p not in (2, "fro", None) or len(_axes(x, dim)) != 1 or any(value is not None for value in rest.values()):
        raise NoRule
    return _root(_sum_of_squares(x, dim, keepdim))


rule("hypot")(lambda op, a, other: _root(total(*[product(x, x) if isinstance(x, Jet) else x * x for x in (a, other)])))


def _centred(x: Jet, dim: Any) -> Jet:
    return total(x, reduced(torch.mean, x, dim, True), -1)


def _count(x: Jet, dim: Any) -> int:
    return math.prod([x.value.shape[axis] for axis in _axes(x, dim)])


@rule("var")
def _var(op: Callable, x: Jet, dim: Any, unbiased: bool = True, keepdim: bool = False, correction: Any = None) -> Jet:
    divisor = _count(x, dim) - (int(unbiased) if correction is None else correction)
    if isinstance(dim, bool) or divisor <= 0:
        raise NoRule
    return _sum_of_squares(_centred(x, dim), dim, keepdim, divisor)


rule("std")(lambda op, x, *args, **kwargs: _root(_var(op, x, *args, **kwargs)))


def _affine(x: Jet, weight: Any, bias: Any) -> Jet:
    x = x if weight is None else product(x, weight)
    return x if bias is None else total(x, bias)


def _last_axes(x: Jet, normalized_shape: Sequence[int]) -> list[int]:
    if tuple(x.value.shape[-len(normalized_shape) :]) != tuple(normalized_shape):
        raise NoRule  # the op itself then says what is wrong
    return list(range(-len(normalized_shape), 0))


def _inverse_rms(x: Jet, axes: list[int], eps: float) -> Jet:
    return power(torch.pow, total(_sum_of_squares(x, axes, True, _count(x, axes)), eps), -0.5)


@rule("rms_norm")
def _rms_norm(op: Callable, x: Jet, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Jet:
    eps = torch.finfo(torch.promote_types(x.value.dtype, torch.float32)).eps if eps is None else eps
    return _affine(product(x, _inverse_rms(x, _last_axes(x, normalized_shape), eps)), weight, None)


@rule("native_layer_norm")
def _native_layer_norm(op: Callable, x: Jet, shape: Any, weight: Any, bias: Any, eps: float) -> tuple[Any, ...]:
    """Autograd takes the mean and the inverse deviation, which it also returns, as constants."""
    axes = _last_axes(x, shape)
    mean = reduced(torch.mean, x, axes, True)
    centred = total(x, mean, -1)
    gain = _inverse_rms(centred, axes, eps)
    return _affine(product(centred, gain), weight, bias), mean.value.detach(), gain.value.detach()


@rule("layer_norm")
def _layer_norm(
    op: Callable, x: Jet, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *unused: bool
) -> Jet:
    return _native_layer_norm(op, x, normalized_shape, weight, bias, eps)[0]


@rule("batch_norm")
def _batch_norm(op: Callable, x: Jet, mean: Tensor, variance: Tensor, **settings: Any) -> Jet:
    if settings.get("training") or any(isinstance(setting, Jet) for setting in settings.values()):
        raise NoRule
    gain, weight = (variance + settings.get("eps", 1e-5)).rsqrt(), settings.get("weight")
    gain = gain if weight is None else gain * weight
    return chain(x, op(x.value, mean, variance, **settings), gain.view(-1, *[1] * (len(x.rows) - 2)))


@rule("softmax _softmax")
def _softmax(op: Callable, x: Jet, dim: int, dtype: Any = None, _stacklevel: int = 3) -> Jet:
    if dim is None or dtype:
        raise NoRule
    weights = (x.value - x.value.detach().amax(x.own_axis(dim), keepdim=True)).exp()
    numerator = chain(x, weights, weights, weights)
    return quotient(numerator, reduced(torch.sum, numerator, dim, True))
