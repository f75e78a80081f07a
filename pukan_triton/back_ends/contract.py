"""What a back end computes.

With psi⁽ⁿ⁾ the n-th derivative of the features in x, and terms t = (channel c, order n), define the scalar

    T = sum v[c, b, o] * weight[o, i, g] * s[t, b, i] * psi_g⁽ⁿ⁾(x[b, i]).

Its partial derivatives are the three primitives, and their own derivatives are primitives again:

    forward       dT/dv                                                   (C, B, O)
    input grad    dT/ds, and dT/dx = sum_t s[t] * (dT/ds one order up)    (T, B, I) and (B, I)
    weight grad   dT/dweight                                              (O, I, G)

The plain layer is the single term (0, 0) with s = None, meaning ones; its output has no channel axis.
The output and v have the weight's dtype, and s has x's. Features and sums are computed in float32 or better.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..grid import Grid

Terms = tuple[tuple[int, int], ...]
PLAIN: Terms = ((0, 0),)
MAX_KERNEL_ORDER = 3

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]  # for x, weight and s


class Wanted(NamedTuple):
    x: bool
    weight: bool
    s: bool


class Backend(Protocol):
    """Inputs have any strides and at least one row. Results are new contiguous tensors, never views."""

    def forward(self, x: Tensor, weight: Tensor, s: Tensor | None, grid: Grid, terms: Terms) -> Tensor: ...

    def gradients(
        self, x: Tensor, weight: Tensor, s: Tensor | None, v: Tensor, grid: Grid, terms: Terms, wanted: Wanted
    ) -> Gradients:
        """The input and weight gradients, in one call so that they can share one evaluation of the features."""


def channel_count(terms: Terms) -> int:
    return max(terms)[0] + 1


def highest_order(terms: Terms, for_x: bool = False) -> int:
    """The highest derivative of the features that these terms use, or that their gradient in x does."""
    return max([order for _, order in terms]) + for_x


def output_shape(x: Tensor, weight: Tensor, s: Tensor | None, terms: Terms) -> tuple[int, ...]:
    rows_by_outputs = (x.shape[0], weight.shape[0])
    return rows_by_outputs if s is None else (channel_count(terms), *rows_by_outputs)


def empty_gradients(x: Tensor, weight: Tensor, s: Tensor | None, wanted: Wanted) -> Gradients:
    return (
        torch.empty_like(x, memory_format=torch.contiguous_format) if wanted.x else None,
        torch.empty_like(weight, memory_format=torch.contiguous_format) if wanted.weight else None,
        torch.empty_like(s, memory_format=torch.contiguous_format) if wanted.s and s is not None else None,
    )


def feature_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32
