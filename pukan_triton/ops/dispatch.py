"""From tensors as users pass them to a primitive's call: argument checks, autocast and leading dimensions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import back_ends, modes
from ..back_ends.protocol import PLAIN, Terms
from ..grid.table import GridTable, feature_dtype
from . import autograd
from .calls import Call, mode_of

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
MAX_FEATURES = 2**24  # inputs or outputs


class StandIn(Tensor):
    """A tensor whose `__torch_function__` takes over `apply_terms`, `apply_in_turn` and `features` too."""

    training_data: Tensor | None  # the values that a layer may choose its domain from; none outside training


def as_data(x: Any) -> Any:
    return x.training_data if isinstance(x, StandIn) else x


def _handed_over(function: Callable, stand_in: StandIn, *args: Any) -> Any:
    return type(stand_in).__torch_function__(function, (), args)


def apply(x: Tensor, weight: Tensor, grid: GridTable, backend: str) -> Tensor:
    """y[..., o] = sum over i and g of weight[o, i, g] * psi_g(x[..., i])."""
    if isinstance(x, Tensor) and x.dim() == 2:
        return apply_terms(x, weight, None, grid, PLAIN, backend)
    if isinstance(x, Tensor) and x.is_nested and x.layout == torch.strided:  # as `nn.TransformerEncoder` makes them
        rows = x.unbind()
        return torch.nested.as_nested_tensor(
            list(apply(torch.cat(rows), weight, grid, backend).split([*map(len, rows)]))
        )
    check_input(x, weight.shape[1])
    y = apply_terms(x.reshape(-1, x.shape[-1]), weight, None, grid, PLAIN, backend)
    return y.view(*x.shape[:-1], weight.shape[0])


def apply_terms(x: Tensor, weight: Tensor, s: Tensor | None, grid: GridTable, terms: Terms, backend: str) -> Tensor:
    """The `forward` primitive on rows x, checked and under autocast's rules."""
    if type(x) is not Tensor and isinstance(x, StandIn):
        return _handed_over(apply_terms, x, x, weight, s, grid, terms, backend)
    call, dtype = checked_call(x, weight, grid, terms, backend)
    if dtype == weight.dtype:
        return autograd.forward(x, weight, s, call)
    if modes.current() != "plain ops":
        least = back_ends.rows_to_lower(call.backend, tuple(map(modes.fixed, weight.shape)), dtype)
        if least is None or x.shape[0] < least:
            return autograd.forward(x, weight, s, call).to(dtype)
        # Features that are smaller than the output cost less to keep than to make again.
        if s is None and x.is_cpu and modes.current() == "eager" and x.shape[1] * grid.num_centers <= len(weight):
            return F.linear(autograd.features(x, call, dtype).flatten(1), weight.flatten(1))
    return autograd.forward(x, weight.to(dtype), s, call)


def apply_in_turn(x: Tensor, weights: Sequence[Tensor], grids: Sequence[GridTable], backend: str) -> Tensor:
    """Layers that feed one another, on rows x. A stand-in gets them all in one call."""
    if isinstance(x, StandIn):
        return _handed_over(apply_in_turn, x, x, weights, grids, backend)
    for weight, grid in zip(weights, grids, strict=True):
        x = apply_terms(x, weight, None, grid, PLAIN, backend)
    return x


def features(x: Tensor, weight: Tensor, grid: GridTable, backend: str, order: int = 0) -> Tensor:
    """psi at x or its derivative of that order, (*, I, G), in the dtype in which they would meet the weight."""
    if isinstance(x, StandIn):
        return _handed_over(features, x, x, weight, grid, backend, order)
    call, dtype = checked_call(x, weight, grid, ((0, order),) if order else PLAIN, backend)
    return autograd.features(x.reshape(-1, x.shape[-1]), call, dtype).view(*x.shape, grid.num_centers)


def weight_like(like: Tensor, inputs: int, centres: int) -> Tensor:
    """A layer's weight with no values, for calls that take only its sizes, dtype and device."""
    return like.new_empty(()).expand(1, inputs, centres)


def backend_for(x: Tensor, weight: Tensor, grid: GridTable, backend: str) -> str:
    call, _ = checked_call(x, weight, grid, PLAIN, backend)
    return back_ends.FALLBACK if mode_of(call, False, x, weight, warn=False) == "plain ops" else call.backend


def check_input(x: Tensor, in_features: int) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a torch.Tensor; got {type(x).__name__}")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError("x must be a dense tensor, not a sparse or nested one")
    if x.dim() == 0 or x.shape[-1] != in_features:
        raise ValueError(f"x has shape {tuple(x.shape)}, but the layer takes (*, {in_features})")


def checked_call(x: Tensor, weight: Tensor, grid: GridTable, terms: Terms, backend: str) -> tuple[Call, torch.dtype]:
    """Check that x suits the weight. Returns the output's dtype too: autocast lowers the weight, but never x."""
    shape = weight.shape
    if len(shape) != 3 or shape[2] != grid.num_centers or 0 in shape or max(shape) > MAX_FEATURES:
        raise ValueError(
            f"weight has shape {tuple(shape)}, but must be (out, in, {grid.num_centers}) "
            f"with widths from 1 to {MAX_FEATURES}"
        )
    check_input(x, shape[1])
    device, dtype, values = x.device, weight.dtype, grid.values
    if not (x.is_cpu and weight.is_cpu and values.is_cpu) and not device == weight.device == values.device:
        raise ValueError(f"x is on {device}, but the weight is on {weight.device} and the grid on {values.device}")
    if dtype not in DTYPES:
        raise TypeError(f"the weight is {dtype}, but must be float32, float64, bfloat16 or float16")
    if values.dtype != dtype and values.dtype != feature_dtype(dtype):
        grid = GridTable(values.to(feature_dtype(dtype)), grid.basis, grid.num_centers)
    lowered = modes.autocast_dtype(x)
    if lowered is not None and x.dtype in DTYPES and torch.float64 not in (x.dtype, dtype):
        dtype = lowered
    elif x.dtype != dtype:
        raise TypeError(f"x is {x.dtype}, but the weight is {dtype}")
    chosen, kernel_orders = back_ends.choose(backend, device, dtype)
    return Call(chosen, kernel_orders, grid, terms, backend != "auto"), dtype
