"""A call of a primitive: its fixed arguments, the mode that it has to run in, and the bare call of a back end."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import back_ends, modes
from ..back_ends.protocol import PLAIN, Gradients, Terms, Wanted, empty_gradients, highest_order, output_shape
from ..grid import GridTable


class Call(NamedTuple):
    """A primitive's arguments that are not differentiated."""

    backend: str
    kernel_orders: int
    grid: GridTable
    terms: Terms
    is_named: bool = False  # whether the user asked for this back end, and so has to be told when it is not used

    def raised(self, rises: Sequence[int]) -> "Call":
        """With a copy of the terms for each rise, that many derivatives up."""
        return self._replace(terms=tuple((channel, order + rise) for rise in rises for channel, order in self.terms))

    def on_table(self, values: Tensor) -> "Call":
        return self if values is self.grid.values else self._replace(grid=self.grid._replace(values=values))


def mode_of(call: Call, for_x: bool, *tensors: Tensor | None, warn: bool = True) -> modes.Mode | modes.Transform:
    """`modes.current`, with what the kernels can do about it. `for_x` says that the gradient in x is wanted too."""
    if (order := highest_order(call.terms, for_x)) >= call.kernel_orders:
        if warn and call.kernel_orders:
            warn_of_reference(
                call.backend, f"derivatives of order {order}: its kernels go to order {call.kernel_orders - 1}"
            )
        return "plain ops"
    mode: modes.Mode | modes.Transform = modes.current(call.grid.values, *tensors)
    if mode != "plain ops":
        return mode
    mode = modes.transformed(call.grid.values, *tensors)
    if isinstance(mode, modes.Transform) and mode.maps_over(call.grid.values):
        mode = "plain ops"
    if mode == "plain ops" and warn and call.is_named:
        warn_of_reference(call.backend, _OTHER_MODES)
    return mode


_OTHER_MODES = (
    "this call: export, tracing, dual tensors, is_grads_batched, tensor subclasses, vmap over grids, and torch.func "
    "under the compiler all need standard ops"
)


@modes.constant_when_compiled
def warn_of_reference(backend: str, what: str) -> None:
    warnings.warn(f"pukan_triton uses its slower PyTorch reference instead of {backend!r} for {what}", stacklevel=1)


def run_forward(x: Tensor, weight: Tensor, s: Tensor | None, call: Call) -> Tensor:
    if not x.numel():
        return weight.new_empty(output_shape(x, weight, s, call.terms))
    return back_ends.load(call.backend).forward(x, weight, s, call.grid, call.terms)


def run_gradients(x: Tensor, weight: Tensor, s: Tensor | None, v: Tensor, call: Call, wanted: Wanted) -> Gradients:
    if not x.numel():
        dx, dweight, ds = empty_gradients(x, weight, s, wanted)
        return dx, None if dweight is None else dweight.zero_(), ds
    return back_ends.load(call.backend).gradients(x, weight, s, v, call.grid, call.terms, wanted)


def run_expand(x: Tensor, call: Call, dtype: torch.dtype) -> Tensor:
    out = x.new_empty((*x.shape, call.grid.num_centers), dtype=dtype)
    if x.numel():
        back_ends.load(call.backend).expand(x, unit_factors(x, call), call.grid, call.terms, out.unsqueeze(0))
    return out


def unit_factors(x: Tensor, call: Call) -> Tensor | None:
    return None if call.terms == PLAIN else x.new_ones(1, *x.shape)
