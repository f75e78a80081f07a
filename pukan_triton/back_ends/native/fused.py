"""The primitives as calls of the CPU kernels, which work in float32 or float64."""

import torch
from torch import Tensor

from ...grid import GridTable, table
from ..protocol import Gradients, Terms, Wanted, empty_gradients, output_shape, plain_memory
from . import library
from .library import Tensors, address
from .plans import FORWARD, GRADIENTS, STORED, plan


def forward(x: Tensor, weight: Tensor, s: Tensor | None, grid: GridTable, terms: Terms) -> Tensor:
    dtype = grid.values.dtype
    if x.dtype != dtype or weight.dtype != dtype:
        return forward(x.to(dtype), weight.to(dtype), _cast(s, dtype), grid, terms).to(weight.dtype)
    y, weight = x.new_empty(*output_shape(x, weight, s, terms)), plain_memory(weight)
    _run(Tensors(weight=weight.data_ptr(), y=y.data_ptr()), x, s, grid, terms, weight.shape, FORWARD)
    return y


def gradients(
    x: Tensor, weight: Tensor, s: Tensor | None, v: Tensor, grid: GridTable, terms: Terms, wanted: Wanted
) -> Gradients:
    dtype = grid.values.dtype
    if x.dtype != dtype or weight.dtype != dtype or v.dtype != dtype:
        dx, dweight, ds = gradients(x.to(dtype), weight.to(dtype), _cast(s, dtype), v.to(dtype), grid, terms, wanted)
        return _cast(dx, x.dtype), _cast(dweight, weight.dtype), _cast(ds, x.dtype)
    (dx, dweight, ds), v, weight = empty_gradients(x, weight, s, wanted), v.resolve_neg(), plain_memory(weight)
    tensors = Tensors(
        weight=weight.data_ptr(), v=v.data_ptr(), dx=address(dx), dweight=address(dweight), ds=address(ds)
    )
    tensors.v_channel_stride, tensors.v_row_stride, tensors.v_output_stride = (0, *v.stride())[-3:]
    _run(tensors, x, s, grid, terms, weight.shape, GRADIENTS, wanted.x)
    return dx, dweight, ds


def expand(x: Tensor, s: Tensor | None, grid: GridTable, terms: Terms, out: Tensor) -> None:
    dtype = grid.values.dtype
    features = out if out.dtype == dtype and out.is_contiguous() else out.new_empty(out.shape, dtype=dtype)
    _run(Tensors(features=features.data_ptr()), x.to(dtype), _cast(s, dtype), grid, terms, (1, *out.shape[2:]), STORED)
    out.copy_(features)


def contract(
    x: Tensor, s: Tensor | None, z: Tensor, grid: GridTable, terms: Terms, wanted: Wanted
) -> tuple[Tensor | None, Tensor | None]:
    dtype, given = grid.values.dtype, x.dtype
    x, s, z = x.to(dtype), _cast(s, dtype), plain_memory(z.to(dtype))
    dx, _, ds = empty_gradients(x, None, s, wanted)
    _run(
        Tensors(z=z.data_ptr(), dx=address(dx), ds=address(ds)), x, s, grid, terms, (1, *z.shape[2:]), STORED, wanted.x
    )
    return _cast(dx, given), _cast(ds, given)


def _run(
    tensors: Tensors,
    x: Tensor,
    s: Tensor | None,
    grid: GridTable,
    terms: Terms,
    weight_shape: tuple[int, ...],
    task: str,
    for_x: bool = False,
) -> None:
    """Fill in what every call takes, and make it."""
    values, x, rows = grid.values, x.resolve_neg(), x.shape[0]
    chosen = plan(table.header_of(grid), weight_shape, x.dtype, terms, s is None, task, for_x, rows.bit_length())
    tensors.threads, tensors.rows, tensors.x = torch.get_num_threads(), rows, x.data_ptr()
    tensors.x_row_stride, tensors.x_input_stride = x.stride()
    tensors.table = values.data_ptr()
    if s is not None:
        tensors.s = (s := plain_memory(s)).data_ptr()
    library.check(library.LIBRARY.pukan_run(chosen, tensors))


def _cast(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else tensor.to(dtype)
