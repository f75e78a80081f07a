"""The layer as a function of its tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import back_ends, modes, ops
from .back_ends.protocol import Layer, layers_of
from .bases import BASES
from .grid import Domain, Grid, GridTable, table

_captured: dict[int, Tensor] = {}  # tables that a CUDA graph reads, which must outlive the cache


def formula(
    x: Tensor,
    norm: Callable | None,
    edges: Callable,
    activation: Callable | None,
    base_weight: Tensor | None,
    bias: Tensor | None,
    linear: Callable = F.linear,
) -> Tensor:
    """A whole layer: edges(norm(x)) + linear(activation(x), base_weight) + bias."""
    y = edges(x if norm is None else norm(x))
    if activation is not None and base_weight is not None:
        return y + linear(activation(x.clone() if getattr(activation, "inplace", False) else x), base_weight, bias)
    if bias is not None and y.is_nested:  # these do not broadcast
        return torch.nested.as_nested_tensor([rows + bias.to(y.dtype) for rows in y.unbind()])
    return y if bias is None else y + bias.to(y.dtype)


def stacked(x: Tensor, grids: Sequence[GridTable], parameters: Sequence[Any], backend: str) -> Tensor:
    """Layers that feed one another, as one autograd node where the mode allows it.

    `parameters` lists each layer's weight, the weight of its SiLU branch and its bias. The last two may be None.
    """
    if (y := ops.apply_stack(x, grids, parameters, backend)) is not None:
        return y
    if len(grids) > 1:
        for layer in layers_of(grids, parameters):
            x = stacked(x, [layer.grid], layer[1:], backend)
        return x
    weight, base_weight, bias = parameters
    if base_weight is not None and (y := ops.apply_with_branch(x, Layer(grids[0], *parameters), backend)) is not None:
        return y
    edges = functools.partial(ops.apply, weight=weight, grid=grids[0], backend=backend)
    return formula(x, None, edges, F.silu, base_weight, bias)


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
    """y[..., o] = sum over i and g of weight[o, i, g] * psi_g(x[..., i]).

    Args:
        x: the input, (*, in).
        weight: (out, in, centres).
        basis, scale, normalize, guard, backend: as for `PUKANLayer`.
        domain: likewise, except that None is always (0, 1), since a function keeps no state.
    """
    if not isinstance(weight, Tensor) or weight.dim() != 3 or 0 in weight.shape:
        raise ValueError(f"weight must be a tensor of shape (out, in, centres); got {getattr(weight, 'shape', weight)}")
    inputs, centres = modes.fixed(weight.shape[1]), modes.fixed(weight.shape[2])
    grid = Grid.create(inputs, centres, basis, scale, domain, normalize, guard)
    return stacked(x, [table_of(grid, inputs, weight)], [weight, None, None], back_ends.checked_name(backend))


def table_of(grid: Grid, inputs: int, like: Tensor) -> GridTable:
    """The table of a grid that no layer holds, for the dtype and device of `like`."""
    settings = (grid.num_centers, grid.basis, grid.scale, grid.domain, grid.normalize, grid.guard)
    if modes.current() == "eager":
        values = _cached_table(settings, inputs, like.dtype, like.device)
        if modes.is_captured(values):
            _captured[id(values)] = values
    else:  # what is made under a mode may be fake or wrapped, and must not outlive the call
        entries = _entries(settings, inputs, like.dtype)
        values = torch.tensor(entries, dtype=table.feature_dtype(like.dtype), device=like.device)
    return GridTable(values, BASES[grid.basis], grid.num_centers)


@functools.lru_cache(maxsize=32)
def _cached_table(settings: tuple[Any, ...], inputs: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(_entries(settings, inputs, dtype), dtype=table.feature_dtype(dtype), device=device)


@modes.constant_when_compiled
def _entries(settings: tuple[Any, ...], inputs: int, dtype: torch.dtype) -> tuple[float, ...]:
    entries = table.entries_of(grid := Grid(*settings), inputs, dtype)
    table.check_resolution(grid, dtype)
    return tuple(entries.tolist())
