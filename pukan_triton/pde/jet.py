"""A tensor together with its first and second derivatives in the points, and the chain and product rules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Times = Callable[[Tensor, Tensor], Tensor]

# Which point each element belongs to. One axis has an entry r > 0: along it, index j belongs to point (j // r) % N.
# The other entries are 0, and so are all for a single point. An op that cannot keep this form may mix the points.
Rows = tuple[int, ...]


class NoRule(RuntimeError):
    """The derivatives cannot be carried through this call."""


@dataclass(frozen=True)
class Request:
    """The second derivatives that a sweep carries: a channel for each pair (left[p], right[p]), or for their sum."""

    points: int
    inputs: int
    left: Sequence[int]
    right: Sequence[int]
    summed: bool

    @property
    def channels(self) -> int:
        return 1 if self.summed else len(self.left)

    def pairs(self, a: Tensor, b: Tensor, times: Times = torch.mul) -> Tensor:
        """The products of two tensors' first derivatives, in the channels of the second."""
        products = times(self._picked(a, self.left), self._picked(b, self.right))
        return products.sum(0, keepdim=True) if self.summed else products

    def cross(self, a: Tensor, b: Tensor, times: Times = torch.mul) -> Tensor:
        """The middle term of (ab)'' = a''b + 2a'b' + ab''."""
        if self.left == self.right:
            return 2 * self.pairs(a, b, times)
        return self.pairs(a, b, times) + self.pairs(b, a, lambda b, a: times(a, b))

    def _picked(self, first: Tensor, inputs: Sequence[int]) -> Tensor:
        if inputs != list(range(inputs[0], inputs[-1] + 1)):
            return first.index_select(0, torch.tensor(inputs, device=first.device))
        return first if len(inputs) == self.inputs else first[inputs[0] : inputs[-1] + 1]


@dataclass
class Jet:
    """`first` and `second` have a leading axis of channels. Their other axes have size 1 where nothing varies."""

    value: Tensor
    first: Tensor
    second: Tensor | None  # None for zeros
    rows: Rows
    request: Request

    def mapped(self, value: Tensor, rows: Rows, linear: Callable[[Tensor], Tensor]) -> "Jet":
        """The result of an op that is linear in this jet."""
        return Jet(value, linear(self.first), None if self.second is None else linear(self.second), rows, self.request)

    def full(self, part: Tensor) -> Tensor:
        return part if part.shape[1:] == self.value.shape else part.expand(-1, *self.value.shape)

    def with_axes(self, count: int) -> "Jet":
        """With the leading axes that broadcasting would add to the value."""
        if (extra := count - len(self.rows)) == 0:
            return self
        return self.mapped(self.value, (0,) * extra + self.rows, lambda part: part[(slice(None), *[None] * extra)])

    def own_axis(self, dim: int) -> int:
        """`dim`, counted from the end so that it serves the derivatives too. It must not run over the points."""
        if self.rows[dim]:
            raise NoRule
        return dim - len(self.rows) if dim >= 0 else dim


def value_of(x: Any) -> Any:
    return x.value if isinstance(x, Jet) else x


def plus(a: Tensor | None, b: Tensor | None) -> Any:
    return b if a is None else a if b is None else a + b


def common_rows(jets: Sequence[Jet]) -> Rows:
    if any(jet.rows != jets[0].rows for jet in jets[1:]):
        raise NoRule
    return jets[0].rows


def weighted_sum(value: Tensor, *terms: tuple[Any, Any]) -> Jet:
    """The elementwise `value`, to first order in each (operand, slope). Operands may be constants."""
    jets: list[Jet] = []
    first = second = None
    for x, slope in terms:
        if isinstance(x, Jet):
            x = x.with_axes(value.dim())
            if isinstance(slope, Tensor) or slope != 1:
                x = x.mapped(value, x.rows, lambda part, slope=slope: part * slope)  # type: ignore[misc]
            jets, first, second = [*jets, x], plus(first, x.first), plus(second, x.second)
    assert first is not None
    return Jet(value, first, second, common_rows(jets), jets[0].request)


def chain(x: Jet, value: Tensor, slope: Any, curvature: Any = None) -> Jet:
    """f(x), from f, f' and f'' at x's value."""
    y = weighted_sum(value, (x, slope))
    if curvature is not None:
        first = x.with_axes(value.dim()).first
        y.second = plus(y.second, x.request.pairs(first, first) * curvature)
    return y


def product(a: Any, b: Any) -> Jet:
    value = value_of(a) * value_of(b)
    if not (isinstance(a, Jet) and isinstance(b, Jet)):
        return weighted_sum(value, (a, value_of(b)), (b, value_of(a)))
    a, b, request = a.with_axes(value.dim()), b.with_axes(value.dim()), a.request
    second = request.cross(a.first, b.first)
    for x, other in ((a, b), (b, a)):  # `addcmul` saves a pass over the derivatives, which is most of the time
        second = second if x.second is None else second.addcmul(x.second, other.value)
    return Jet(value, (a.first * b.value).addcmul(b.first, a.value), second, common_rows([a, b]), request)


def total(a: Any, b: Any, factor: Any = 1) -> Jet:
    """a + factor * b."""
    value = value_of(a) + (value_of(b) if factor == 1 else factor * value_of(b))
    return weighted_sum(value, (a, 1), (b, factor))


def as_columns(output: Any, points: int) -> Tensor:
    if not isinstance(output, Tensor) or output.dim() not in (1, 2) or output.shape[0] != points:
        raise ValueError(f"the model must return ({points}, outputs); got {getattr(output, 'shape', type(output))}")
    return output if output.dim() == 2 else output.unsqueeze(1)
