"""A node that may hold a basis, and how a formula is compared with it on probe values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...back_ends import reference
from ...bases import Knotted
from ...grid.table import GridTable, feature_dtype
from . import graph
from .graph import (
    Node,
    Shape,
    ancestors,
    call,
)


@dataclass(eq=False)
class Expansion:
    """In memory order, `node` has the shape `frame` with `count` features put in before `axis`, and z has `frame`."""

    node: Node
    z: Node
    frame: Shape
    axis: int
    count: int
    basis: Knotted
    knots: list[Node]  # the parts of a row. Each broadcasts against the features, with its own length at `axis`
    mix: Node | None = None  # for trained polynomials: the matrix that gives the node's features from the basis's
    signed: Sequence[Node] = ()  # it holds only while none of these is negative, such as the steps between knots
    error: float = 0.0  # on the probe

    @property
    def basis_count(self) -> int:
        return self.count if self.mix is None else self.mix.shape[0]


class Candidate:
    """A node, the last tensor z with fewer elements through which it depends on the inputs, and the nodes between."""

    def __init__(self, node: Node, z: Node, count: int, sizes: dict[Any, int]) -> None:
        self.node, self.z, self.count, self.sizes = node, z, count, sizes
        self.region = ancestors([node], lambda other: other is z or not other.varies)
        self.names = {step.name for step in self.region}
        self.fixed = [operand for step in self.region for operand in step.operands if not operand.varies]
        self.dtype = feature_dtype(torch.promote_types(z.dtype, node.dtype))
        self.tolerance = 1e-10 if self.dtype == torch.float64 else 1e-6
        self.generator = torch.Generator().manual_seed(0)

    @property
    def is_trained(self) -> bool:
        return any(source.tensor.requires_grad for operand in self.fixed for source in operand.sources)

    def shape(self, shape: Shape) -> list[int]:
        return [graph.at(self.sizes, size) for size in shape]

    def value(self, node: Node, given: dict[Node, Tensor] | None = None) -> Tensor:
        return graph.evaluate(node, given or {}, self.sizes)

    def constant(self, value: Tensor | float, exact: bool = False) -> Node:
        dtype = torch.float64 if exact and self.z.device.type != "mps" else self.dtype
        return graph.constant(torch.as_tensor(value, dtype=torch.float64), dtype, self.z.device)

    def widened(self, value: Any) -> Any:
        """A tensor in the features' dtype, so that arithmetic on it is not done in a half type."""
        is_narrow = isinstance(value, Node) and value.dtype != self.dtype
        return call("to", value, self.dtype, shape=value.shape) if is_narrow else value

    def uniform(self, shape: Shape) -> Tensor:
        return torch.rand(self.shape(shape), generator=self.generator, dtype=torch.float64)

    def own_features(self, z: Tensor, axis: int, given: dict[Node, Tensor] | None = None) -> Tensor:
        """(*z.shape, count)"""
        features = self.value(self.node, {self.z: z.reshape(self.shape(self.z.shape)), **(given or {})})
        return features.double().reshape(*z.shape[:axis], self.count, *z.shape[axis:]).movedim(axis, -1)

    def knots(self, found: Expansion, given: dict[Node, Tensor] | None = None) -> Tensor:
        """(*frame, the length of a row)"""
        frame, rows = self.shape(found.frame), []
        for part in found.knots:
            values = self.value(part, given).double()
            values = values[(None,) * (len(frame) + 1 - values.dim())].movedim(found.axis, -1)
            rows.append(values.expand(*frame, found.count if values.shape[-1] == 1 else -1))
        return torch.cat(rows, -1)

    def agrees(
        self, found: Expansion, z: Tensor, given: Any = None, slack: float = 1, is_singular: bool = False
    ) -> bool:
        """At singular settings, such as repeated knots, anything will do where the layer gives NaN for a finite z."""
        table = GridTable(self.knots(found, given).flatten(0, -2), found.basis, found.basis_count)
        ours, own = reference.features(z.flatten(), table)[0], self.own_features(z, found.axis, given).flatten(0, -2)
        ours = ours if found.mix is None else ours @ self.value(found.mix, given)
        excused = ~own.isfinite() & (~ours.isfinite() | (z.reshape(-1, 1).isfinite() & is_singular))
        errors = (ours - own).abs() / own.nan_to_num(0, 0, 0).abs().amax(0).clamp(min=1)
        error = float(errors.masked_fill(excused, 0).nan_to_num(math.inf).max())
        found.error = max(found.error, error / slack)
        return error <= self.tolerance * slack


def feature_axis(candidate: Candidate, spread: Node) -> tuple[Shape, int] | None:
    """The frame and axis, given a node in which z has met the features."""
    own = candidate.z.shape
    for axis, size in reversed(list(enumerate(spread.shape))):
        frame = spread.shape[:axis] + spread.shape[axis + 1 :]
        is_new = size != 1 and (len(own) != len(spread.shape) or own[axis] == 1)
        if is_new and [size for size in frame if size != 1] == [size for size in own if size != 1]:
            return frame, axis
    return None


def origin(node: Node, names: set[str]) -> Node:
    while node.name in names:
        node = node.args[0]
    return node


def more_points(candidate: Candidate, z: Tensor) -> list[Tensor]:
    """The points in other orders and nudged, as often as it takes for a small tensor to give enough of them."""
    return [z + (candidate.uniform(z.shape) - 0.5) * (z.abs().max() + 1e-3) * 2 for _ in range(32 // z.numel())]
