"""A model's value, gradient and second derivatives in one forward sweep."""

import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import modes
from .by_autograd import jet_by_autograd
from .carrier import Carrier, Sweep, carry
from .jet import Jet, NoRule, Request, as_columns

Step = Callable[[Tensor], Tensor]

_reported: set[str] = set()


class Derivatives(NamedTuple):
    """What `derivatives` returns by default."""

    value: Tensor  # (N, O)
    gradient: Tensor  # (N, O, d)
    second: Tensor  # (N, O, d): d²u/dx_k², with no mixed terms
    laplacian: Tensor  # (N, O): the sum of `second` over all d inputs

    @property
    def hessian(self) -> Tensor:
        raise AttributeError("mixed derivatives are computed on request: call derivatives(model, x, hessian=True)")


class WithHessian(NamedTuple):
    """What `derivatives` returns for `hessian=True`."""

    value: Tensor
    gradient: Tensor
    second: Tensor
    laplacian: Tensor
    hessian: Tensor  # (N, O, d, d)


class LaplacianAlone(NamedTuple):
    """What `derivatives` returns for a `laplacian` without a `hessian`."""

    value: Tensor
    gradient: Tensor
    laplacian: Tensor


def derivatives(
    model: Step | Sequence[Step], x: Tensor, *, hessian: bool = False, laplacian: bool | Sequence[int] = False
) -> Any:
    """The model's output at the points x, and its derivatives in x. All can be trained on.

    The model is called once, on a tensor that carries the derivatives along, with one kernel call for each layer.
    If an op has no rule for that, a warning names it, and the model is called again for autograd.
    Autocast is off inside: second derivatives do not survive half precision.

    Args:
        model: a module or function from (N, d) to (N, O) or (N,), or a sequence of them to apply in turn.
            Each row of its output must depend on that row of x alone.
        x: the points, (N, d).
        hessian: also compute the mixed second derivatives.
        laplacian: True, or the indices of the inputs to sum over, computes the Laplacian without its separate terms.
            That is faster for many inputs. With `hessian`, it only chooses the inputs.

    Returns:
        A named tuple of `value` (N, O), `gradient` (N, O, d), `second` (N, O, d) and `laplacian` (N, O).
        `hessian=True` adds `hessian` (N, O, d, d), and `laplacian` by itself leaves `second` out.
    """
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise TypeError(f"x must be a floating-point tensor; got {x.dtype if torch.is_tensor(x) else type(x).__name__}")
    if x.dim() != 2 or x.shape[1] == 0:
        raise ValueError(f"x must have shape (points, inputs); got {tuple(x.shape)}")
    steps, d = _steps(model), modes.fixed(x.shape[1])
    chosen = _chosen_inputs(laplacian, d)
    left = [i for i in range(d) for _ in range(i, d)] if hessian else chosen
    right = [j for i in range(d) for j in range(i, d)] if hessian else chosen
    request = Request(x.shape[0], d, left, right, summed=laplacian is not False and not hessian)

    if modes.autocast_dtype(x) is not None and x.dtype in (torch.bfloat16, torch.float16):
        x = x.float()
    with modes.without_autocast(x):
        jet = _jet(steps, x if _is_trainable() else x.detach(), request)

    value, gradient = jet.value, jet.full(jet.first).contiguous().permute(1, 2, 0)
    second = value.new_zeros(request.channels, *value.shape) if jet.second is None else jet.full(jet.second)
    if request.summed:
        return LaplacianAlone(value, gradient, second.squeeze(0).contiguous())
    if not hessian:
        return Derivatives(value, gradient, second.contiguous().permute(1, 2, 0), second.sum(0))
    channel_of = {pair: channel for channel, pair in enumerate(zip(left, right, strict=True))}
    matrix = second[[channel_of[min(i, j), max(i, j)] for i in range(d) for j in range(d)]].permute(1, 2, 0)
    diagonal = second[[channel_of[k, k] for k in range(d)]]
    return WithHessian(value, gradient, diagonal.permute(1, 2, 0), diagonal[chosen].sum(0), matrix.unflatten(2, (d, d)))


def _steps(model: Any) -> list[Step]:
    if isinstance(model, list | tuple | nn.ModuleList):
        return [step for part in model for step in _steps(part)]
    if not callable(model):
        raise TypeError(f"model must be a module, a function or a sequence of them; got {type(model).__name__}")
    return [model]


def _chosen_inputs(laplacian: Any, d: int) -> list[int]:
    if isinstance(laplacian, bool):
        return list(range(d))
    if not isinstance(laplacian, list | tuple | range) or any(isinstance(k, bool | float) for k in laplacian):
        raise TypeError(f"laplacian must be True, False or a list of input indices; got {laplacian!r}")
    chosen = sorted({modes.fixed(operator.index(k)) % d for k in laplacian if -d <= k < d})
    if not chosen or len(chosen) != len(laplacian):
        raise ValueError(f"laplacian must list one or more distinct inputs, of the {d} that x has; got {laplacian!r}")
    return chosen


def _is_trainable() -> bool:
    """A recording must not detach the weights, since it may be trained later."""
    return torch.is_grad_enabled() or modes.is_exported()


def _jet(steps: list[Step], x: Tensor, request: Request) -> Jet:
    if torch.compiler.is_dynamo_compiling():
        try:  # at a graph break in here, the compiler leaves this whole function to Python
            if isinstance(x, Carrier):  # the compiler hides one sweep's ops from the other
                raise NoRule("a call of `derivatives` inside another")
            return _swept(steps, x, request)
        except NoRule as cause:
            modes.break_graph(f"derivatives has no rule for {cause.args[0]}, and compiled code has no double backward")
    return _eager_jet(steps, x, request)


@modes.never_compiled
def _eager_jet(steps: list[Step], x: Tensor, request: Request) -> Jet:
    with modes.uncompiled():
        try:
            return _swept(steps, x, request)
        except (RuntimeError, TypeError, AttributeError) as error:  # if the model is at fault, it raises again below
            cause = str(error) if isinstance(error, NoRule) else f"the code that raised {error!r}"
        jet = jet_by_autograd(steps, x, request, cause)
    if cause not in _reported:
        _reported.add(cause)
        warnings.warn(
            f"derivatives has no rule for {cause}, as this model uses it. The results come from autograd, "
            "which is several times slower.",
            stacklevel=1,
        )
    return jet


def _swept(steps: list[Step], x: Tensor, request: Request) -> Jet:
    outer = x.cargo.sweep if isinstance(x, Carrier) else None
    sweep = Sweep(_is_trainable(), outer)
    # Either of these turns gradients on, even if none is needed, so that a `no_grad` inside the model shows.
    with torch.enable_grad() if torch.compiler.is_dynamo_compiling() else torch.inference_mode(False):
        slopes = torch.eye(request.inputs, dtype=x.dtype, device=x.device).unsqueeze(1)
        points = Jet(x.clone(), slopes, None, (1 if request.points > 1 else 0, 0), request)
        y: Any = carry(sweep, points.value, points)
        try:
            for step in steps:
                y = step(y)
        except RuntimeError:
            if sweep.ended_by is None:
                raise
        finally:
            sweep.is_running = False
    if sweep.ended_by is not None:
        raise NoRule(sweep.ended_by)
    if not (isinstance(y, Carrier) and y.cargo.sweep is sweep):  # it does not depend on x
        value = as_columns(y, request.points)
        value = value if sweep.trainable else value.detach()
        return Jet(value, value.new_zeros(request.inputs, 1, 1), None, points.rows, request)
    jet = y.cargo.checked_jet()
    if isinstance(jet, str):
        raise NoRule(jet)
    value = as_columns(jet.value, request.points)
    if any(jet.rows[1:]):
        raise NoRule("an output whose columns are the points")
    return jet if value is jet.value else jet.mapped(value, points.rows, lambda part: part.unsqueeze(2))
