"""Elementwise activations with their first two derivatives, for `derivatives` to sweep through.

Closed forms, because torch.func fails under activation checkpointing, and on torch 2.11 gives zeros in inference mode.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import modes

Rule = Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]


def _tanh(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    y = x.tanh()
    slope = 1 - y * y
    return y, slope, -2 * y * slope


def _sigmoid(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    y = x.sigmoid()
    slope = y * (1 - y)
    return y, slope, slope * (1 - 2 * y)


def _silu(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    gate, slope, curvature = _sigmoid(x)
    return x * gate, gate + x * slope, 2 * slope + x * curvature


def _gelu(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    gate, density = (1 + torch.erf(x / math.sqrt(2))) / 2, torch.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    return x * gate, gate + x * density, (2 - x * x) * density


def _sin(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    y = x.sin()
    return y, x.cos(), -y


def _relu(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return x.relu(), (x > 0).to(x.dtype), torch.zeros_like(x)


def _identity(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return x, torch.ones_like(x), torch.zeros_like(x)


_KNOWN: list[tuple[Rule, type[nn.Module] | None, tuple[Any, ...]]] = [
    (_tanh, nn.Tanh, (torch.tanh, F.tanh)),
    (_sigmoid, nn.Sigmoid, (torch.sigmoid, F.sigmoid)),
    (_silu, nn.SiLU, (F.silu,)),
    (_gelu, nn.GELU, (F.gelu,)),
    (_sin, None, (torch.sin,)),
    (_relu, nn.ReLU, (torch.relu, F.relu)),
    (_identity, nn.Identity, ()),
]


def rule_for(activation: Any) -> Rule | None:
    for rule, module, functions in _KNOWN:
        if module is not None and modes.is_stock(activation, module):
            return rule if getattr(activation, "approximate", "none") == "none" else None
        if any(activation is function for function in functions):
            return rule
    return None
