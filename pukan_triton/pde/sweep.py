"""A model's value, gradient and second derivatives in one forward sweep."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import modes, ops
from ..functional import formula
from ..layer import PUKANLayer
from ..network import PUKAN
from .activations import rule_for

Step = Callable[[Tensor], Tensor]


class Derivatives(NamedTuple):
    value: Tensor  # (N, O)
    gradient: Tensor  # (N, O, d)
    second: Tensor  # (N, O, d): d²u/dx_k², with no mixed terms
    laplacian: Tensor  # (N, O): the sum of `second` over all d inputs


@dataclass
class _Jet:
    value: Tensor  # (N, width)
    first: Tensor  # (d, N, width)
    second: Tensor | None  # (d, N, width), or None for zeros

    @property
    def dtype(self) -> torch.dtype:
        return self.value.dtype

    def __add__(self, other: "_Jet | Tensor") -> "_Jet":
        if isinstance(other, Tensor):  # a constant
            return _Jet(self.value + other, self.first, self.second)
        assert self.second is not None and other.second is not None  # both have been through a curve
        return _Jet(self.value + other.value, self.first + other.first, self.second + other.second)


def derivatives(model: Step | Sequence[Step], x: Tensor) -> Derivatives:
    """The model's output at the points x, (N, d), and its derivatives in x. All can be trained on.

    A layer, a `PUKAN`, or a sequence of those, `nn.Linear`s and common elementwise activations is swept once, with one
    kernel call for each layer. Any other model goes through autograd, and must treat its rows independently.
    Autocast is off inside: second derivatives do not survive half precision.
    """
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise TypeError(f"x must be a floating-point tensor; got {getattr(x, 'dtype', type(x).__name__)}")
    if x.dim() != 2:
        raise ValueError(f"x must have shape (points, inputs); got {tuple(x.shape)}")
    steps = _steps(model)
    lowered = modes.autocast_dtype(x) is not None
    if lowered and x.dtype in (torch.bfloat16, torch.float16):
        x = x.float()
    with modes.without_autocast(x):
        if all(_can_sweep(step) for step in steps):
            jet = _sweep(steps, x)
        elif torch.compiler.is_compiling():  # compiled code has no double backward
            jet = torch.compiler.disable(_by_autograd)(steps, x)
        else:
            jet = _by_autograd(steps, x)
    second = torch.zeros_like(jet.first) if jet.second is None else jet.second
    return Derivatives(jet.value, jet.first.permute(1, 2, 0), second.permute(1, 2, 0), second.sum(0))


def _steps(model: Any) -> list[Step]:
    if isinstance(model, list | tuple | nn.ModuleList) or modes.is_stock(model, nn.Sequential):
        return [step for part in model for step in _steps(part)]
    if (
        isinstance(model, nn.Module) and "_orig_mod" in model._modules and not modes.has_hooks(model)
    ):  # torch.compile's wrapper
        return _steps(model._orig_mod)
    if not callable(model):
        raise TypeError(f"model must be a module, a function or a sequence of them; got {type(model).__name__}")
    return [model]


def _can_sweep(step: Any) -> bool:
    if modes.is_stock(step, PUKAN):
        return all(_can_sweep(layer) for layer in step.layers)
    if modes.is_stock(step, PUKANLayer):
        return step.base_activation is None or rule_for(step.base_activation) is not None
    return modes.is_stock(step, nn.Linear) or rule_for(step) is not None


def _sweep(steps: list[Step], x: Tensor) -> _Jet:
    rows, d = x.shape
    jet = _Jet(x, torch.eye(d, dtype=x.dtype, device=x.device).unsqueeze(1).expand(d, rows, d), None)
    return functools.reduce(_through, steps, jet)


def _through(jet: _Jet, step: Any) -> _Jet:
    if isinstance(step, PUKAN):
        return functools.reduce(_through, step.layers, jet)
    if isinstance(step, PUKANLayer):
        edges = functools.partial(_through_edges, layer=step)
        activation = functools.partial(_through_elementwise, activation=step.base_activation)
        return formula(jet, None, edges, activation, step.base_weight, step.bias, _through_linear)
    if isinstance(step, nn.Linear):
        return _through_linear(jet, step.weight, step.bias)
    return _through_elementwise(jet, step)


def _through_edges(jet: _Jet, layer: PUKANLayer) -> _Jet:
    """The chain rule as channels: psi, then psi' * first, then psi'' * first² + psi' * second."""
    d = jet.first.shape[0]
    factors = [torch.ones_like(jet.value).unsqueeze(0), jet.first, jet.first.square()]
    terms = [(0, 0), *[(1 + k, 1) for k in range(d)], *[(1 + d + k, 2) for k in range(d)]]
    if jet.second is not None:
        factors.append(jet.second)
        terms += [(1 + d + k, 1) for k in range(d)]
    grid = layer.table_for_call(jet.value)
    y = ops.apply_terms(jet.value, layer.weight, torch.cat(factors), grid, tuple(terms), layer.backend)
    value, first, second = y.split([1, d, d])
    return _Jet(value.squeeze(0), first, second)


def _through_linear(jet: _Jet, weight: Tensor, bias: Tensor | None) -> _Jet:
    second = None if jet.second is None else F.linear(jet.second, weight)
    return _Jet(F.linear(jet.value, weight, bias), F.linear(jet.first, weight), second)


def _through_elementwise(jet: _Jet, activation: Any) -> _Jet:
    rule = rule_for(activation)
    assert rule is not None
    value, slope, curvature = rule(jet.value)
    second = curvature * jet.first.square()
    return _Jet(value, slope * jet.first, second if jet.second is None else second + slope * jet.second)


def _by_autograd(steps: list[Step], x: Tensor) -> _Jet:
    def slopes(column: Tensor) -> Tensor:
        if not column.requires_grad:
            return torch.zeros_like(points)
        return torch.autograd.grad(column.sum(), points, create_graph=True, materialize_grads=True)[0]

    trainable = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad(), modes.uncompiled():
        points = x.clone().requires_grad_()
        value = functools.reduce(lambda hidden, step: step(hidden), steps, points.clone())
        if not isinstance(value, Tensor) or value.dim() not in (1, 2) or len(value) != len(x):
            raise ValueError(f"the model must return ({len(x)}, outputs); got {getattr(value, 'shape', type(value))}")
        value = value if value.dim() == 2 else value.unsqueeze(1)
        by_output = [slopes(column) for column in value.unbind(1)]
        first = torch.stack([gradient.T for gradient in by_output], dim=2)
        second = torch.stack(
            [torch.stack([slopes(gradient[:, k])[:, k] for k in range(x.shape[1])]) for gradient in by_output], dim=2
        )
    return _Jet(value, first, second) if trainable else _Jet(value.detach(), first.detach(), second.detach())
