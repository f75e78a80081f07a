"""What a basis must say about itself. Positions are in grid spacings: centre g is at g, and x is at t."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from .. import modes


@modes.constant_when_compiled
def binomial(n: int, k: int) -> int:
    """torch.compile cannot trace it, or its like, since Python 3.15 moved them to `math.integer`."""
    return math.comb(n, k)  # noqa: TID251


class Window(NamedTuple):
    """How many centres around an input decide its features: a line in the scale, so that a kernel can follow it."""

    per_scale: float
    extra: float

    def at(self, scale: float) -> int:
        return max(2, math.ceil(self.per_scale * scale + self.extra))


class Place(NamedTuple):
    """Where inputs stand. A profile is divided through by its value for a centre at `anchor`.

    For a pure ratio the anchor is the nearest centre: the factor cancels, and nothing underflows however far out t is.
    Otherwise the anchor is t itself, and the factor is 1.
    """

    t: Tensor
    anchor: Tensor
    cell: Tensor  # the centre at or below t; at hi, the one before the last
    scale: Tensor | float
    is_ratio: Tensor | bool

    def side(self, g: Tensor) -> Tensor:
        """+1 to the right of centre g, else -1. Autograd through `abs` would give 0 on the centre."""
        return (2 * (self.cell - g) + 1).clamp(-1, 1)

    def further_than_anchor(self, g: Tensor) -> Tensor:
        """|t - g| - |t - anchor|, in a form that loses no digits far outside the grid."""
        side = self.side(g)
        return side * (self.anchor - g) + (side - self.side(self.anchor)) * (self.t - self.anchor)


@dataclass(frozen=True, eq=False)
class Basis(ABC):
    """A radial profile k, written as exp(exponent) times a factor of moderate size."""

    name: str
    slot: int  # where a grid table marks this basis. Checkpoints hold it, so it never changes
    lowest_scale: float  # where k(1/scale) = 1/e; below it neighbours barely overlap
    constants: tuple[float, ...] = ()  # up to three, which the kernels receive
    highest_order: float = math.inf  # of the derivatives that it is smooth enough to be trained on

    family: ClassVar[str]  # names its Triton function and its C++ struct
    highest_scale: ClassVar[float | None] = None  # the highest useful one, where that is known without data
    has_scale: ClassVar[bool] = True

    def checked(self, scale: float | None, normalize: bool) -> tuple[float, bool]:
        """The scale and normalisation for a user's arguments."""
        return 1.5 * self.lowest_scale if scale is None else scale, normalize

    @abstractmethod
    def window(self, dtype: torch.dtype, order: int) -> Window:
        """For derivatives up to `order`, to dtype's rounding."""

    @abstractmethod
    def exponent(self, place: Place, g: Tensor) -> Tensor:
        """At centres g, relative to the anchor's. It is largest at the nearest centre, and never positive."""

    @abstractmethod
    def derivatives(self, place: Place, g: Tensor, decay: Tensor, order: int) -> list[Tensor]:
        """phi and its derivatives in t, given `decay`, a constant multiple of exp(exponent)."""
