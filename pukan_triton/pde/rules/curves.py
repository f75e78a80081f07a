"""Elementwise functions of one tensor.

Their derivatives are closed forms, since compiled code has no double backward. At a kink they take autograd's side.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..jet import Jet, NoRule, chain, plus
from .table import rule

Slopes = tuple[Any, Any]  # f' and f'', or None for no curvature


def _tanh(x: Tensor, y: Tensor) -> Slopes:
    slope = 1 - y * y
    return slope, -2 * y * slope


def _sigmoid(x: Tensor, y: Tensor) -> Slopes:
    slope = y * (1 - y)
    return slope, slope * (1 - 2 * y)


def _gated(x: Tensor, gate: Tensor, slope: Tensor, curvature: Tensor) -> Slopes:
    """Of x * gate(x)."""
    return gate + x * slope, 2 * slope + x * curvature


def _tanh_of(inner: Tensor, slope: Any, curvature: Any) -> tuple[Tensor, Tensor, Tensor]:
    y = inner.tanh()
    outer_slope, outer_curvature = _tanh(inner, y)
    return y, outer_slope * slope, outer_curvature * slope * slope + outer_slope * curvature


def _silu(x: Tensor, y: Tensor) -> Slopes:
    gate = x.sigmoid()
    return _gated(x, gate, *_sigmoid(x, gate))


def _gelu(x: Tensor, y: Tensor, approximate: str = "none") -> Slopes:
    if approximate == "tanh":
        a, b = math.sqrt(2 / math.pi), 0.044715 * math.sqrt(2 / math.pi)
        gate, slope, curvature = _tanh_of(x * (a + b * x * x), a + 3 * b * x * x, 6 * b * x)
        return _gated(x, (1 + gate) / 2, slope / 2, curvature / 2)
    density = torch.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    return _gated(x, (1 + torch.erf(x / math.sqrt(2))) / 2, density, -x * density)


def _softplus(x: Tensor, y: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Slopes:
    slope = (beta * x).sigmoid().where(beta * x <= threshold, 1)
    return slope, beta * slope * (1 - slope)


def _mish(x: Tensor, y: Tensor) -> Slopes:
    return _gated(x, *_tanh_of(torch.nn.functional.softplus(x), *_softplus(x, y)))


def _elu(x: Tensor, y: Tensor, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Slopes:
    left = alpha * scale * input_scale * (input_scale * x.clamp(max=0)).exp()
    return left.where(x <= 0, scale), (input_scale * left).where(x < 0, 0)


def _erf(x: Tensor, y: Tensor, sign: int = 1) -> Slopes:
    slope = sign * 2 / math.sqrt(math.pi) * torch.exp(-x * x)
    return slope, -2 * x * slope


def _log(x: Tensor, base: float = math.e) -> Slopes:
    slope = 1 / (math.log(base) * x)
    return slope, -slope / x


def _inverse(x: Tensor, slope: Tensor, bend: Any) -> Slopes:
    """The inverse trigonometric and hyperbolic functions all have f'' = bend * x * f'²."""
    return slope, bend * x * slope * slope


def _step(x: Tensor, is_steep: Tensor, flat: float = 0.0) -> Slopes:
    return torch.full_like(x, flat).masked_fill(is_steep, 1), None


_CURVES: dict[str, Any] = {
    "neg": lambda x, y: (-1, None),
    "positive frac": lambda x, y: (1, None),
    "deg2rad": lambda x, y: (math.pi / 180, None),
    "rad2deg": lambda x, y: (180 / math.pi, None),
    "square": lambda x, y: (2 * x, 2),
    "reciprocal": lambda x, y: (-y * y, 2 * y * y * y),
    "rsqrt": lambda x, y: (-0.5 * y / x, 0.75 * y / (x * x)),
    "exp": lambda x, y: (y, y),
    "expm1": lambda x, y: (y + 1, y + 1),
    "exp2": lambda x, y: (math.log(2) * y, math.log(2) ** 2 * y),
    "log": lambda x, y: _log(x),
    "log1p": lambda x, y: _log(1 + x),
    "log2": lambda x, y: _log(x, 2),
    "log10": lambda x, y: _log(x, 10),
    "sin": lambda x, y: (x.cos(), -y),
    "cos": lambda x, y: (-x.sin(), -y),
    "tan": lambda x, y: (1 + y * y, 2 * y * (1 + y * y)),
    "sinh": lambda x, y: (x.cosh(), y),
    "cosh": lambda x, y: (x.sinh(), y),
    "tanh": _tanh,
    "atan": lambda x, y: _inverse(x, 1 / (1 + x * x), -2),
    "atanh": lambda x, y: _inverse(x, 1 / (1 - x * x), 2),
    "asinh": lambda x, y: _inverse(x, 1 / y.cosh(), -1 / y.cosh()),
    "logit": lambda x, y: (1 / (x - x * x), (2 * x - 1) / (x - x * x) ** 2),
    "erf": _erf,
    "erfc": lambda x, y: _erf(x, y, -1),
    "sigmoid": _sigmoid,
    "log_sigmoid": lambda x, y: ((-x).sigmoid(), -x.sigmoid() * (-x).sigmoid()),
    "softplus": _softplus,
    "softsign": lambda x, y: ((1 + x.abs()) ** -2, -2 * x.sign() * (1 + x.abs()) ** -3),
    "silu": _silu,
    "gelu": _gelu,
    "mish": _mish,
    "elu": _elu,
    "celu": lambda x, y, alpha=1.0: _elu(x, y, alpha, 1.0, 1 / alpha),
    "selu": lambda x, y: _elu(x, y, 1.6732632423543772, 1.0507009873554805),
    "abs": lambda x, y: (x.sign(), None),
    "relu": lambda x, y: _step(x, x > 0),
    "tanhshrink": lambda x, y: (x.tanh() ** 2, -_tanh(x, x.tanh())[1]),
    "relu6": lambda x, y: _step(x, (x > 0) & (x < 6)),
    "leaky_relu": lambda x, y, negative_slope=0.01: _step(x, x > 0, negative_slope),
    "hardtanh": lambda x, y, min_val=-1.0, max_val=1.0: _step(x, (x > min_val) & (x < max_val)),
}

# These are finite at a point where their derivatives are not.
_STEEP_CURVES: dict[str, Callable[..., Slopes]] = {
    "sqrt": lambda x, y: (0.5 / y, -0.25 / (x * y)),
    "asin": lambda x, y: _inverse(x, (1 - x * x).rsqrt(), (1 - x * x).rsqrt()),
    "acos": lambda x, y: _inverse(x, -(1 - x * x).rsqrt(), -(1 - x * x).rsqrt()),
    "acosh": lambda x, y: _inverse(x, (x * x - 1).rsqrt(), -(x * x - 1).rsqrt()),
}


def steep_chain(x: Jet, value: Tensor, slope: Tensor, curvature: Tensor) -> Jet:
    """`chain`, where an infinite slope stays out of the other inputs' derivatives: those of √t in x are 0 at t = 0."""

    def times(part: Tensor, factor: Tensor) -> Tensor:
        return part * factor.where(~factor.isinf() | (part != 0), 0)

    x = x.with_axes(value.dim())
    y = x.mapped(value, x.rows, lambda part: times(part, slope))
    y.second = plus(y.second, times(x.request.pairs(x.first, x.first), curvature))
    return y


def _through(chain: Callable, slopes: Callable[..., Slopes], op: Callable, x: Jet, *args: Any, **kwargs: Any) -> Jet:
    if any(isinstance(setting, Jet) for setting in (*args, *kwargs.values())):
        raise NoRule
    y = op(x.value, *args, **kwargs)
    return chain(x, y, *slopes(x.value, y, *args, **kwargs))


for _chain, _curves in ((chain, _CURVES), (steep_chain, _STEEP_CURVES)):
    for _names, _slopes in _curves.items():
        rule(_names)(functools.partial(_through, _chain, _slopes))
