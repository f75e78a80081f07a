"""The primitives as calls of the CPU kernels, which work in float32 or float64."""

import torch
from torch import Tensor

from ...grid import GridTable, table
from ..protocol import Gradients, Terms, Wanted, empty_gradients, output_shape
from . import library
from .library import Plan, Tensors
from .plans import plan

_PLAIN_ROUTES, _ROUTES_FOR_TERMS = ("dense", "edges", "band", "flat"), ("edges", "band")


def forward(x: Tensor, weight: Tensor, s: Tensor | None, grid: GridTable, terms: Terms) -> Tensor:
    dtype = grid.values.dtype
    y, matrix = x.new_empty(output_shape(x, weight, s, terms), dtype=dtype), _dense(weight, dtype)
    tensors = Tensors(weight=matrix.data_ptr(), y=y.data_ptr())
    _run(_plan(x, weight.shape, s, grid, terms, None), tensors, x, s, grid)
    return y if weight.dtype == dtype else y.to(weight.dtype)


def gradients(
    x: Tensor, weight: Tensor, s: Tensor | None, v: Tensor, grid: GridTable, terms: Terms, wanted: Wanted
) -> Gradients:
    dtype = grid.values.dtype
    if x.dtype != dtype or weight.dtype != dtype or v.dtype != dtype:
        dx, dweight, ds = gradients(x.to(dtype), weight.to(dtype), _cast(s, dtype), v.to(dtype), grid, terms, wanted)
        return _cast(dx, x.dtype), _cast(dweight, weight.dtype), _cast(ds, x.dtype)
    (dx, dweight, ds), v, weight = empty_gradients(x, weight, s, wanted), v.resolve_neg(), _dense(weight, dtype)
    tensors = Tensors(weight=weight.data_ptr(), v=v.data_ptr(), dx=_at(dx), dweight=_at(dweight), ds=_at(ds))
    tensors.v_channel_stride, tensors.v_row_stride, tensors.v_output_stride = (0, *v.stride())[-3:]
    _run(_plan(x, weight.shape, s, grid, terms, wanted), tensors, x, s, grid)
    return dx, dweight, ds


def expand(x: Tensor, s: Tensor | None, grid: GridTable, terms: Terms, out: Tensor) -> None:
    dtype = grid.values.dtype
    features = out if out.dtype == dtype and out.is_contiguous() else out.new_empty(out.shape, dtype=dtype)
    _run(_stored_plan(x, grid, terms, False), Tensors(features=features.data_ptr()), x, s, grid)
    out.copy_(features)


def contract(
    x: Tensor, s: Tensor | None, z: Tensor, grid: GridTable, terms: Terms, wanted: Wanted
) -> tuple[Tensor | None, Tensor | None]:
    dtype, given = grid.values.dtype, x.dtype
    x, s, z = x.to(dtype), _cast(s, dtype), _dense(z, dtype)
    dx, _, ds = empty_gradients(x, None, s, wanted)
    _run(_stored_plan(x, grid, terms, wanted.x), Tensors(z=z.data_ptr(), dx=_at(dx), ds=_at(ds)), x, s, grid)
    return _cast(dx, given), _cast(ds, given)


def _plan(
    x: Tensor, weight_shape: torch.Size, s: Tensor | None, grid: GridTable, terms: Terms, wanted: Wanted | None
) -> Plan:
    """`wanted` is None for the forward pass."""
    routes, backward = _PLAIN_ROUTES if s is None else _ROUTES_FOR_TERMS, wanted is not None
    values, for_x, row_bits = grid.values, wanted is not None and wanted.x, x.shape[0].bit_length()
    return plan(table.header(values), weight_shape, values.dtype, terms, for_x, row_bits, routes, backward)


def _stored_plan(x: Tensor, grid: GridTable, terms: Terms, for_x: bool) -> Plan:
    values, shape = grid.values, (1, x.shape[1], grid.num_centers)
    return plan(table.header(values), shape, values.dtype, terms, for_x, 0, ("stored",), False)


def _run(chosen: Plan, tensors: Tensors, x: Tensor, s: Tensor | None, grid: GridTable) -> None:
    """Fill in what every call takes, and make it."""
    values = grid.values
    x = x.resolve_neg() if x.dtype == values.dtype else x.to(values.dtype)
    s = None if s is None else _dense(s, values.dtype)
    tensors.threads, tensors.rows = torch.get_num_threads(), x.shape[0]
    tensors.x, tensors.s, tensors.bounds = x.data_ptr(), _at(s), values.data_ptr() + table.BOUNDS * values.itemsize
    tensors.x_row_stride, tensors.x_input_stride = x.stride()
    if library.LIBRARY.pukan_run(chosen, tensors):
        raise MemoryError("the CPU kernels could not allocate their scratch memory")


def _dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A lazily negated view, such as the imaginary part of a conjugate, holds the other sign in memory."""
    return (tensor if tensor.dtype == dtype else tensor.to(dtype)).contiguous().resolve_neg()


def _cast(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else tensor.to(dtype)


def _at(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
