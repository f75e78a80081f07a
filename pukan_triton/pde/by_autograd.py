"""A jet by nested autograd, for a model that the rules do not cover."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import modes
from ..op_names import name_of
from .jet import Jet, Request, as_columns

_FEW_POINTS = 64


def jet_by_autograd(steps: list[Callable], x: Tensor, request: Request, cause: str) -> Jet:
    def slopes(column: Tensor) -> Tensor:
        if not column.requires_grad:
            return torch.zeros_like(points)
        return torch.autograd.grad(column.sum(), points, create_graph=True, materialize_grads=True)[0]

    def curvatures(gradient: Tensor) -> Tensor:
        by_input = {i: slopes(gradient[:, i]) for i in set(request.left)}
        pairs = torch.stack([by_input[i][:, j] for i, j in zip(request.left, request.right, strict=True)])
        return pairs.sum(0, keepdim=True) if request.summed else pairs

    trainable = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad():
        points = x.clone().requires_grad_()
        value = points.clone()
        with _LayerNormInPlainOps():
            for step in steps:
                value = step(value)
        value = as_columns(value, len(x))
        if _mixes_rows(value, points):
            raise ValueError(
                f"the model mixes rows, probably in {cause}: its output at one point depends on other points, so it "
                "has no derivatives point by point. Use fixed statistics, and put BatchNorm in eval mode."
            )
        gradients = [slopes(column) for column in value.unbind(1)]
        first = torch.stack([gradient.T for gradient in gradients], dim=2)
        second = torch.stack([curvatures(gradient) for gradient in gradients], dim=2)
    if not trainable:
        value, first, second = value.detach(), first.detach(), second.detach()
    return Jet(value, first, second, (1, 0), request)


class _LayerNormInPlainOps(TorchFunctionMode):
    """PyTorch's third derivative of its own LayerNorm is wrong, and training on second ones needs it."""

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **(kwargs or {})), name_of(op)
        if name == "layer_norm":
            return _layer_norm(*args, **(kwargs or {}))
        return (_layer_norm(*args), *result[1:]) if name == "native_layer_norm" else result


def _layer_norm(
    input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *unused: bool
) -> Tensor:
    axes = list(range(-len(normalized_shape), 0))
    centred = input - input.mean(axes, keepdim=True)
    y = centred * (centred.square().mean(axes, keepdim=True) + eps).rsqrt()
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def _mixes_rows(value: Tensor, points: Tensor) -> bool:
    """Whether the outputs of some points have a slope in the others. Without mixing, that is exactly zero."""
    if not value.requires_grad or not modes.can_wait_for(points):
        return False
    generator = torch.Generator().manual_seed(0)
    weights = (1 + torch.rand(value.shape, generator=generator, device="cpu")).to(value)  # so that nothing cancels
    for some in _halves(len(points), generator):
        some = some.to(value.device).unsqueeze(1)
        (slopes,) = torch.autograd.grad(value, points, weights * some, retain_graph=True, materialize_grads=True)
        if ((slopes.abs() > 0) & ~some.to(slopes.device)).any():
            return True
    return False


def _halves(count: int, generator: torch.Generator) -> Iterator[Tensor]:
    """Masks that part every pair of a few points. Among many, mixing joins so many pairs that one split will do."""
    labels = torch.randperm(count, generator=generator, device="cpu")
    for bit in range(max(count - 1, 0).bit_length() if count <= _FEW_POINTS else 1):
        half = (labels >> bit) % 2 == 0
        yield from (half, ~half)
