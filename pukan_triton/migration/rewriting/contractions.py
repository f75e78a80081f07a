"""Replacing sums over a basis with kernel calls.

From a sum, the operations that are linear in the features are undone one by one: layout, products with other tensors,
additions and joins. What is left is a few terms, each a source times some factors, and the factors make the weight.
"""

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F

from ...bases.knotted import Polynomials
from ...grid.table import feature_dtype
from . import graph, runtime
from .axes import Axis, Dims, NoMatch, arranged, fixed, flat, new_dims, regrouped, size_of
from .einsums import as_einsum
from .graph import COPIES, LAYOUT, SUMS, Node, call
from .objections import Rearranged
from .probing import Expansion, origin

_CONVOLUTIONS = {"conv1d": F.conv1d, "conv2d": F.conv2d, "conv3d": F.conv3d}
_SCALINGS = {"mul", "div", "neg", "permute", "expand", *COPIES}
_LINEAR = _SCALINGS | SUMS - _CONVOLUTIONS.keys() | {"reshape", "add", "sub", "cat", "stack"}
_MOST_GROUPS = 64  # each is a kernel call


@dataclass(frozen=True)
class Factor:
    node: Node
    dims: Dims


@dataclass(frozen=True)
class Term:
    """scale * source * factors, summed over the axes that the result lacks."""

    source: Node
    dims: Dims
    factors: tuple[Factor, ...] = ()
    scale: Any = 1

    @property
    def weighted(self) -> list[Axis]:
        return flat(*[dim for factor in self.factors for dim in factor.dims])


class Rewriter:
    def __init__(self, expansions: list[Expansion], sizes: dict[Any, int], exposed: set[Node]) -> None:
        """The caller can get at `exposed` nodes and ask for gradients in them, so nothing is fused across one."""
        self.expansions = {found.node: found for found in expansions if found.node not in exposed}
        self._sizes, self._exposed = sizes, exposed
        self.routes: dict[Node, str] = {}  # how each basis came to be served
        self.rearranged = Rearranged()

    def fuse(self, node: Node) -> None:
        """Replace the node if it sums a basis against a weight."""
        if node.name not in SUMS or not any(map(self._reaches_a_basis, node.operands)):
            return
        result = new_dims(node.shape)
        try:
            if node.name in _CONVOLUTIONS:
                terms, parts = self._convolved(node, result)
            else:
                terms = [term for piece in self._undone(Term(node, result)) for term in self._terms(piece)]
                parts = [self._contracted(term, result, node) for term in terms]
        except NoMatch:
            return
        if node.name in ("linear", *_CONVOLUTIONS) and (bias := node.argument(2, "bias")):
            shape = (-1, *[1] * (len(node.shape) - 2)) if node.name in _CONVOLUTIONS else bias.shape
            bias = graph.reshaped(bias, shape)
            parts.append(bias if bias.dtype == node.dtype else call("to", bias, node.dtype, shape=bias.shape))
        route = "convolved in chunks" if node.name in _CONVOLUTIONS else "fused"
        self.routes |= {term.source: route for term in terms if term.source in self.expansions}
        if node.name in _CONVOLUTIONS:
            self.rearranged.convolved_weights += node.argument(1, "weight").size
            self.rearranged.convolved_outputs += len(parts) * node.size
        node.become(functools.reduce(lambda a, b: call(operator.add, a, b, shape=node.shape), parts))

    def store(self, found: Expansion) -> None:
        """Have the features themselves come from a kernel. Polynomials are as fast by their own recurrence."""
        if isinstance(found.basis, Polynomials):
            return
        dims = new_dims((*found.frame[: found.axis], found.count, *found.frame[found.axis :]))
        frame = [*dims[: found.axis], *dims[found.axis + 1 :]]
        placed = flat(*[dim for part in found.knots for dim in _broadcast(part, dims)], frame[-1] if frame else [])
        inputs = [axis for axis in flat(*frame) if axis in placed and isinstance(axis.size, int)]
        rows = [axis for axis in flat(*frame) if axis not in inputs]
        try:
            basis = self._basis(found, dims, [inputs], found.node)
        except NoMatch:
            return
        features = call(
            runtime.features, arranged(_own_copy(found.z), frame, [rows, inputs]), *basis, found.count, found.node.dtype
        )
        features = arranged(features, [rows, inputs, dims[found.axis]], dims)
        self.routes.setdefault(found.node, "stored")
        found.node.become(graph.reshaped(call("contiguous", features, shape=features.shape), found.node.shape))

    def _reaches_a_basis(self, node: Node) -> bool:
        def is_end(step: Node) -> bool:
            return step.name not in _LINEAR or step in self.expansions or step in self._exposed or not step.varies

        linear = graph.ancestors([node], is_end)
        return any(step in self.expansions for step in (node, *[x for step in linear for x in step.operands]))

    def _terms(self, term: Term) -> Iterator[Term]:
        """Beside a basis there may be a base branch. That is undone only as far as it is spread out and scaled."""
        node = term.source
        is_scaled = node.name in _SCALINGS | {"reshape"} and sum(operand.varies for operand in node.operands) == 1
        is_closed = node in self.expansions or node in self._exposed
        if not is_closed and (is_scaled or (node.name in _LINEAR and self._reaches_a_basis(node))):
            for piece in self._undone(term):
                yield from self._terms(piece)
        else:
            yield term

    def _undone(self, term: Term) -> Iterator[Term]:
        """The term, in terms of its source's operands."""
        node = term.source
        if node.name == "reshape":
            yield replace(term, source=node.args[0], dims=regrouped(term.dims, node.args[0].shape))
        elif node.name in ("cat", "stack"):
            yield from _pieces(term)
        elif node.name in ("add", "sub"):
            if node.kwargs or len(node.operands) != 2:
                raise NoMatch
            for operand, sign in zip(node.args, (1, -1 if node.name == "sub" else 1), strict=True):
                yield _checked(
                    replace(term, source=operand, dims=_broadcast(operand, term.dims), scale=term.scale * sign), term
                )
        else:
            yield _checked(self._through_product(term), term)

    def _through_product(self, term: Term) -> Term:
        node = term.source
        operands, labels, result_labels, scale = as_einsum(node)
        axes = dict(zip(result_labels, term.dims, strict=True))
        for operand, own in zip(operands, labels, strict=True):
            axes |= {
                label: [Axis(size)]
                for label, size in zip(own, operand.shape, strict=True)
                if label not in axes and size != 1
            }
        factors = [
            Factor(operand, [[] if size == 1 else axes[label] for label, size in zip(own, operand.shape, strict=True)])
            for operand, own in zip(operands, labels, strict=True)
        ]
        followed = [x for x in factors if self._reaches_a_basis(x.node)] or [x for x in factors if x.node.varies]
        if len(followed) != 1:
            raise NoMatch
        others = [_unreshaped(factor) for factor in factors if factor is not followed[0]]
        if node.name == "div" and len(factors) == 2 and followed[0] is factors[0]:
            others = [Factor(others[0].node ** -1.0, others[0].dims)]
        elif node.name == "div" and followed[0].node is not node.args[0]:
            raise NoMatch
        return Term(followed[0].node, followed[0].dims, (*term.factors, *others), term.scale * scale)

    def _opened(self, term: Term) -> tuple[Term, Expansion | None, Dims, list[Axis]]:
        """With z for its source and the basis's own features; the expansion; its dimensions; the features' axes."""
        if (found := self.expansions.get(term.source)) is None:
            return term, None, [], []
        dims = regrouped(term.dims, (*found.frame[: found.axis], found.count, *found.frame[found.axis :]))
        features, factors = dims[found.axis], term.factors
        if found.mix is not None:
            factors, features = (*factors, Factor(found.mix, [own := [Axis(found.basis_count)], features])), own
        frame = [*dims[: found.axis], *dims[found.axis + 1 :]]
        return Term(_own_copy(found.z), frame, factors, term.scale), found, dims, features

    def _contracted(self, term: Term, result: Dims, node: Node) -> Node:
        given, (term, found, dims, features) = term, self._opened(term)
        kept, own, weighted = flat(*result), flat(*term.dims), term.weighted
        rows = [axis for axis in own if axis in kept and axis not in weighted]
        groups = [axis for axis in own if axis in kept and axis in weighted]
        inputs, outputs = [axis for axis in own if axis not in kept], [axis for axis in kept if axis not in own]
        if not given.source.varies or (found and any(axis in kept for axis in flat(dims[found.axis]))):
            raise NoMatch
        if groups and not (inputs and isinstance(size_of(groups), int) and size_of(groups) <= _MOST_GROUPS):
            raise NoMatch  # with no inputs, each edge is kept apart. A later sum may join them
        lead = [groups] if groups else []
        weight = _weight(term, [*lead, outputs, inputs, *([features] if found else [])], given)
        self.rearranged.mixed_weights += weight.size if found and found.mix else 0
        basis = self._basis(found, dims, [*lead, inputs], node) if found else (None, None)
        z = arranged(term.source, term.dims, [*lead, rows, inputs])
        y = call(runtime.grouped if groups else runtime.contracted, z, weight, *basis, node.dtype)
        y.shape = tuple(map(size_of, [*lead, rows, outputs]))
        y = arranged(y, [*lead, rows, outputs], result)
        return y if flat(*lead, rows, outputs) == kept else call("contiguous", y, shape=y.shape)

    def _convolved(self, node: Node, result: Dims) -> tuple[list[Term], list[Node]]:
        x, weight, rank = node.argument(0, "input"), node.argument(1, "weight"), int(node.name[4])
        settings = [
            node.argument(3 + k, *given)
            for k, given in enumerate((("stride", 1), ("padding", 0), ("dilation", 1), ("groups", 1)))
        ]
        if len(x.shape) != rank + 2 or self._reaches_a_basis(weight):
            raise NoMatch
        batch, _, *space = new_dims(x.shape)
        groups, outputs, channels, *kernel = new_dims((settings[3], weight.shape[0] // settings[3], *weight.shape[1:]))
        factor = _unreshaped(Factor(weight, [groups + outputs, channels, *kernel]))
        terms, parts = list(self._terms(Term(x, [batch, groups + channels, *space], (factor,)))), []
        for given in terms:
            term, found, dims, features = self._opened(given)
            inputs = [axis for axis in flat(*term.dims) if axis not in flat(batch, groups, *space)]
            z = arranged(term.source, term.dims, [batch, groups + inputs, *space])
            weight = _weight(term, [groups + outputs, inputs, *([features] if found else []), *kernel], given)
            if any(axis not in flat(*term.dims) for axis in flat(groups)) or any(
                axis in term.weighted for axis in flat(batch, *space)
            ):
                raise NoMatch
            if found:
                basis = self._basis(found, dims, [groups + inputs], node)
                parts.append(call(runtime.convolved, z, weight, *basis, node.dtype, tuple(settings)))
            else:
                parts.append(call(_CONVOLUTIONS[node.name], z, weight, None, *settings))
        return terms, parts

    def _basis(self, found: Expansion, dims: Dims, inputs: Dims, user: Node) -> tuple[Node, str]:
        """The table of knots, (*inputs, a row), and the basis's name."""
        dtype, parts = feature_dtype(torch.promote_types(found.z.dtype, user.dtype)), []
        for part in found.knots:
            own, length = _broadcast(part, dims), ((1,) * len(dims) + part.shape)[found.axis - len(dims)]
            row = [Axis(found.count if length == 1 else length)]
            if length != 1:
                own[found.axis - len(dims)] = row
            parts.append(arranged(part, own, [*inputs, row]))

        def settled(part: Node) -> Node:
            if part.sources:
                return part
            return graph.constant(graph.evaluate(part, {}, self._sizes).contiguous(), dtype, found.z.device)

        # `cat` makes a copy, so a backward pass is not upset by new knots.
        return settled(call(torch.cat, list(map(settled, parts)), -1)), found.basis.name


def _own_copy(z: Node) -> Node:
    """Kernels save z for the backward pass. The layer's code did not, so its caller may write `x += layer(x)`."""
    if not origin(z, LAYOUT - {"clone"} | {"getitem", "item", "split", "chunk"}).is_input:
        return z
    unreshaped = origin(z, {"reshape"})
    return graph.reshaped(call("clone", unreshaped, shape=unreshaped.shape), z.shape)


def _broadcast(operand: Node, dims: Dims) -> Dims:
    own = dims[len(dims) - len(operand.shape) :]
    return [[] if size == 1 else dim for size, dim in zip(operand.shape, own, strict=True)]


def _checked(term: Term, before: Term) -> Term:
    """An axis that neither the source nor a factor has would be a repetition, which no weight stands for."""
    if any(axis not in flat(*term.dims, term.weighted) for axis in flat(*before.dims)):
        raise NoMatch
    return term


def _unreshaped(factor: Factor) -> Factor:
    """Axes say all that a reshape does."""
    node = factor.node
    while node.name == "reshape":
        node = node.args[0]
    return Factor(node, factor.dims)


def _pieces(term: Term) -> Iterator[Term]:
    """Each joined tensor meets its own part of the factors."""
    node, start = term.source, 0
    dim = node.argument(1, "dim", node.kwargs.get("axis", 0)) % len(node.shape)
    for piece in node.argument(0, "tensors"):
        if node.shape[dim] == 1:
            raise NoMatch
        length = 1 if node.name == "stack" else piece.shape[dim]
        whole, *inner = flat(term.dims[dim])
        if not isinstance(length := graph.quotient(length, size_of(inner)), int) or whole not in term.weighted:
            raise NoMatch
        (part,) = new_dims([length])
        factors = tuple(_narrowed(factor, whole, start, part) for factor in term.factors)
        dims = [*term.dims[:dim], *([] if node.name == "stack" else [part + inner]), *term.dims[dim + 1 :]]
        yield Term(piece, dims, factors, term.scale)
        start += length


def _narrowed(factor: Factor, whole: Axis, start: int, part: list[Axis]) -> Factor:
    if whole not in (axes := flat(*factor.dims)):
        return factor
    dims = [part if axis is whole else [axis] for axis in axes]
    split = graph.reshaped(factor.node, [axis.size for axis in axes])
    return Factor(call("narrow", split, axes.index(whole), start, size_of(part), shape=tuple(map(size_of, dims))), dims)


def _weight(term: Term, wanted: Dims, given: Term) -> Node:
    """The product of the factors, summed over the axes that are not wanted."""
    needed, largest = (
        flat(*wanted),
        max([size_of(flat(*factor.dims)) for factor in given.factors], default=0, key=fixed),
    )
    if (
        not given.factors
        or fixed(size_of(set(given.weighted))) > largest
        or not all(isinstance(axis.size, int) for axis in needed)
    ):
        raise NoMatch  # factors that are smaller than their product are cheaper apart
    factors = sorted(given.factors, key=lambda factor: size_of(flat(*factor.dims)))
    order = flat(*factors[-1].dims)  # the product is laid out as the largest is
    aligned = [arranged(factor.node, factor.dims, [[axis] for axis in order], repeat=False) for factor in factors]
    weight = functools.reduce(operator.mul, aligned[1:], aligned[0] * term.scale)
    for mix in term.factors[len(given.factors) :]:
        own, features = mix.dims
        order, weight = [axis for axis in order if axis not in flat(features)], Factor(weight, [order])
        weight = call(runtime.mixed, arranged(weight.node, weight.dims, [order, features]), mix.node)
        weight.shape, order = (size_of(order), size_of(own)), order + own
    if summed := [axis for axis in order if axis not in needed]:
        rest = [axis for axis in order if axis in needed]
        weight, order = call("sum", arranged(weight, [order], [rest, summed]), 1, shape=(size_of(rest),)), rest
    return arranged(weight, [order], wanted)
