"""The layer as a function of its tensors: argument checks, autocast and leading dimensions."""

import contextlib
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from . import autograd, back_ends, modes
from .back_ends.contract import PLAIN, Terms, feature_dtype
from .grid import Domain, Grid

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
MAX_FEATURES = 2**24  # inputs or outputs


def pukan(
    x: Tensor,
    weight: Tensor,
    *,
    basis: str = "gaussian",
    scale: float | None = None,
    domain: Domain | None = None,
    normalize: bool = True,
    guard: float = 0.0,
    backend: str = "auto",
) -> Tensor:
    """y[..., o] = sum over i and g of weight[o, i, g] * psi_g(x[..., i]). See `PUKANLayer` for the keywords."""
    if not isinstance(weight, Tensor) or weight.dim() != 3:
        raise ValueError(f"weight must be a tensor of shape (out, in, centres); got {getattr(weight, 'shape', weight)}")
    inputs, centres = modes.fixed(weight.shape[1]), modes.fixed(weight.shape[2])
    grid = Grid.create(inputs, centres, basis, scale, domain, normalize, guard)
    if not torch.compiler.is_compiling():
        grid = Grid.from_key(grid.key)  # the one that holds earlier calls' plans
    return apply(x, weight, grid, back_ends.checked_name(backend))


def apply(x: Tensor, weight: Tensor, grid: Grid, backend: str) -> Tensor:
    """`pukan` for a grid that is already built."""
    if isinstance(x, Tensor) and x.dim() == 2:
        return apply_terms(x, weight, None, grid, PLAIN, backend)
    check_input(x, weight.shape[1])
    y = apply_terms(x.reshape(-1, x.shape[-1]), weight, None, grid, PLAIN, backend)
    return y.view(*x.shape[:-1], weight.shape[0])


def apply_terms(x: Tensor, weight: Tensor, s: Tensor | None, grid: Grid, terms: Terms, backend: str) -> Tensor:
    """The `forward` primitive on rows x, checked and under autocast's rules."""
    dtype = _product_dtype(x, weight, grid)
    call = autograd.Call(back_ends.choose(backend, x.device, dtype), grid, terms)
    if dtype == weight.dtype:
        return autograd.forward(x, weight, s, call)
    if call.backend == "native" and modes.current() != "plain ops":
        # The fused CPU kernels multiply in float32, so lowering the weight for them would only cost two casts.
        least = _least_rows_to_lower(tuple(map(modes.fixed, weight.shape)), dtype)
        if least is None or x.shape[0] < least:
            return autograd.forward(x, weight, s, call).to(dtype)
    return autograd.forward(x, weight.to(dtype), s, call)


@modes.constant_when_compiled
def _least_rows_to_lower(weight_shape: tuple[int, ...], dtype: torch.dtype) -> int | None:
    rows = back_ends.load("native").wide_from(weight_shape, dtype)  # type: ignore[attr-defined]
    return None if rows == math.inf else max(rows, 64)


def features(x: Tensor, weight: Tensor, grid: Grid, backend: str) -> Tensor:
    """psi at x, (*, I, G), as a layer with one input and an identity for its weight."""
    dtype = _product_dtype(x, weight, grid)
    lo, width = grid.bounds(x.shape[-1], feature_dtype(x.dtype), x.device)
    identity = torch.eye(grid.num_centers, dtype=dtype, device=x.device).unsqueeze(1)
    call = autograd.Call(back_ends.choose(backend, x.device, dtype), grid.on_unit_domain(), PLAIN)
    return autograd.forward(((x - lo) / width).reshape(-1, 1), identity, None, call).view(*x.shape, grid.num_centers)


def backend_for(x: Tensor, weight: Tensor, grid: Grid, backend: str) -> str:
    name = back_ends.choose(backend, x.device, _product_dtype(x, weight, grid))
    return "reference" if modes.current(x, weight) == "plain ops" else name


def add_base(
    y: Tensor, x: Tensor, activation: Callable[[Tensor], Tensor] | None, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    """y + activation(x) @ weight.T + bias, in y's dtype."""
    if activation is not None and weight is not None:
        return F.linear(activation(x.clone() if getattr(activation, "inplace", False) else x), weight, bias) + y
    return y if bias is None else y + bias.to(y.dtype)


def check_input(x: Tensor, in_features: int) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a torch.Tensor; got {type(x).__name__}")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError("x must be a dense tensor, not a sparse or nested one")
    if x.dim() == 0 or x.shape[-1] != in_features:
        raise ValueError(f"x has shape {tuple(x.shape)}, but the layer takes (*, {in_features})")


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    kind = device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager:
    return contextlib.nullcontext() if autocast_dtype(device) is None else torch.autocast(device.type, enabled=False)


def _product_dtype(x: Tensor, weight: Tensor, grid: Grid) -> torch.dtype:
    """Check that x suits the weight, and return the output's dtype. Autocast lowers the weight but never x."""
    shape = weight.shape
    if len(shape) != 3 or shape[2] != grid.num_centers or not (0 < shape[0] <= MAX_FEATURES >= shape[1] > 0):
        raise ValueError(
            f"weight has shape {tuple(shape)}, but must be (out, in, {grid.num_centers}) "
            f"with widths from 1 to {MAX_FEATURES}"
        )
    check_input(x, shape[1])
    device, dtype = x.device, weight.dtype
    if device != weight.device:
        raise ValueError(f"x is on {device}, but the weight is on {weight.device}")
    if dtype not in DTYPES:
        raise TypeError(f"the weight is {dtype}, but must be float32, float64, bfloat16 or float16")
    lowered = autocast_dtype(device)
    if lowered is not None and x.dtype in DTYPES and torch.float64 not in (x.dtype, dtype):
        return lowered
    if x.dtype != dtype:
        raise TypeError(f"x is {x.dtype}, but the weight is {dtype}")
    return dtype
