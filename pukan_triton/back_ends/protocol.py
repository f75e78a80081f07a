"""What a back end computes.

With psi⁽ⁿ⁾ the n-th derivative of the features in x, and terms t = (channel c, order n), define the scalar

    T = sum v[c, b, o] * weight[o, i, g] * s[t, b, i] * psi_g⁽ⁿ⁾(x[b, i]).

Its partial derivatives are the three primitives, and their own derivatives are primitives again:

    forward       dT/dv                                                   (C, B, O)
    input grad    dT/ds, and dT/dx = sum_t s[t] * (dT/ds one order up)    (T, B, I) and (B, I)
    weight grad   dT/dweight                                              (O, I, G)

`expand` and `contract` are the same with the weight left out: for z = v × weight, `expand` is dT/dz, which is the
features, and `contract` is the input grad from z.

The plain layer is the single term (0, 0) with s = None, meaning ones; its output has no channel axis.
The output and v have the weight's dtype, and s has x's. Features and sums are computed in float32 or better.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..grid import GridTable

Terms = tuple[tuple[int, int], ...]
PLAIN: Terms = ((0, 0),)

# Beyond these distances from the grid the features have reached their limits, so t is clamped there.
REACH_IN_SCALES = 1e3
REACH_OF_A_RATIO = {torch.float32: 1e9, torch.float64: 1e30}  # in spacings

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]  # for x, weight and s


class Wanted(NamedTuple):
    x: bool
    weight: bool
    s: bool


class Halves(Protocol):
    """The primitives without the weight. Features and z are (C, B, I, G), with I or G adjacent in memory."""

    def expand(self, x: Tensor, s: Tensor | None, grid: GridTable, terms: Terms, out: Tensor) -> None: ...

    def contract(
        self, x: Tensor, s: Tensor | None, z: Tensor, grid: GridTable, terms: Terms, wanted: Wanted
    ) -> tuple[Tensor | None, Tensor | None]: ...


class Backend(Halves, Protocol):
    """Inputs have any strides and at least one row. Results are new contiguous tensors, never views."""

    KERNEL_ORDERS: int  # it has kernels for the derivatives below this; the others run as standard ops

    def obstacle(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """Why it cannot serve such tensors, or None if it can."""

    def rows_to_lower(self, weight_shape: tuple[int, ...], dtype: torch.dtype) -> int | None:
        """The rows from which casting a float32 weight to autocast's dtype pays, or None if it never does."""

    def forward(self, x: Tensor, weight: Tensor, s: Tensor | None, grid: GridTable, terms: Terms) -> Tensor: ...

    def gradients(
        self, x: Tensor, weight: Tensor, s: Tensor | None, v: Tensor, grid: GridTable, terms: Terms, wanted: Wanted
    ) -> Gradients:
        """The input and weight gradients, in one call so that they can share one evaluation of the features."""


def channel_count(terms: Terms) -> int:
    return max(terms)[0] + 1


def highest_order(terms: Terms, for_x: bool = False) -> int:
    """The highest derivative of the features that these terms use, or that their gradient in x does."""
    return for_x if terms is PLAIN else max([order for _, order in terms]) + for_x


def output_shape(x: Tensor, weight: Tensor, s: Tensor | None, terms: Terms) -> tuple[int, ...]:
    rows_by_outputs = (x.shape[0], weight.shape[0])
    return rows_by_outputs if s is None else (channel_count(terms), *rows_by_outputs)


def empty_gradients(x: Tensor, weight: Tensor | None, s: Tensor | None, wanted: Wanted) -> Gradients:
    return (
        torch.empty_like(x, memory_format=torch.contiguous_format) if wanted.x else None,
        torch.empty_like(weight, memory_format=torch.contiguous_format)
        if wanted.weight and weight is not None
        else None,
        torch.empty_like(s, memory_format=torch.contiguous_format) if wanted.s and s is not None else None,
    )


def plain_memory(tensor: Tensor) -> Tensor:
    """A lazily negated view, such as the imaginary part of a conjugate, holds the other sign in memory."""
    return tensor.contiguous().resolve_neg()
