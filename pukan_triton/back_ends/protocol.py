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

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..grid import GridTable

Terms = tuple[tuple[int, int], ...]
PLAIN: Terms = ((0, 0),)
Factors = tuple[tuple[int, int], ...]  # see `JetRule`

# Beyond these distances from the grid the features have reached their limits, so t is clamped there.
REACH_IN_SCALES = 1e3
REACH_OF_A_RATIO = {torch.float32: 1e9, torch.float64: 1e30}  # in spacings

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]  # for x, weight and s


class Wanted(NamedTuple):
    x: bool
    weight: bool
    s: bool


class Halves(Protocol):
    """The primitives without the weight. Features and z are (C, B, I, G), and `out` is contiguous."""

    def expand(self, x: Tensor, s: Tensor | None, grid: GridTable, terms: Terms, out: Tensor) -> None: ...

    def contract(
        self, x: Tensor, s: Tensor | None, z: Tensor, grid: GridTable, terms: Terms, wanted: Wanted
    ) -> tuple[Tensor | None, Tensor | None]: ...


class Layer(NamedTuple):
    """A whole plain layer: its output is `forward` + base_weight @ silu(x) + bias. The last two may be None."""

    grid: GridTable
    weight: Tensor
    base_weight: Tensor | None
    bias: Tensor | None


def layers_of(grids: Sequence[GridTable], parameters: Sequence[Any]) -> list[Layer]:
    """From a stack's list of parameters."""
    return [Layer(grid, *parameters[3 * place : 3 * place + 3]) for place, grid in enumerate(grids)]


class JetRule(NamedTuple):
    """The chain rule for a jet, (C, B, I), whose channel 0 is x and whose other channels are derivatives of x.

    A term's s is one of those channels to the power 0, 1 or 2. Each channel but x has one term with its first power,
    and its square serves only later channels.
    """

    terms: Terms
    factors: Factors  # each term's channel of the jet, and its power


class Stack(Protocol):
    """Plain layers that feed one another, prepared for many calls with the same shapes, dtype and grid settings.

    Parameters are contiguous, and come as one list: each layer's weight, base weight and bias, with None for an absent
    one. Everything has one dtype, but for the grids; and for x, if `rows_to_lower` is 0. With a `JetRule`, x and the
    outputs are whole jets in float32, and the layers have only their weights.
    """

    def forward(
        self, x: Tensor, grids: Sequence[GridTable], parameters: Sequence[Any], for_backward: bool
    ) -> list[Tensor]:
        """Each layer's output. Unless they are for a backward pass, it may leave out all but the last."""

    def gradients(
        self,
        inputs: Sequence[Tensor],
        grids: Sequence[GridTable],
        parameters: Sequence[Any],
        v: Tensor,
        needs: Sequence[bool],
    ) -> list[Tensor | None]:
        """For x and then the parameters, where `needs` asks, from each layer's input and the last output's gradient."""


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

    def stack(self, layers: Sequence[Layer], row_bits: int, rule: JetRule | None) -> Stack | None:
        """For layers like these, and row counts of that bit length. None leaves them to `forward` and `gradients`."""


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
