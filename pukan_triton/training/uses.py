"""Where an autograd graph uses a parameter linearly.

At such a node, one row's gradient is an outer product: of the cotangent that reaches the node, and of the features that
the parameter multiplies. One ordinary backward pass therefore gives the gradients of all rows. Reading the graph, and
not the modules, serves `derivatives`, nested autograd and any wrapper alike.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import back_ends
from ..back_ends.protocol import channel_count, highest_order

Factors = tuple[Tensor, Tensor]  # (rows, a) and (rows, b), for a parameter viewed as (a, b)


class Visit(NamedTuple):
    """What a backward pass with `create_graph=True` did at a node."""

    sent: Sequence[Any]  # the gradients of its inputs
    cotangent: Any  # that of its first output


class Use(NamedTuple):
    node: Any
    parameter: Any  # None if it is frozen, or computed from others
    factors: Callable[[Visit], Factors | None]
    source: Any = None  # the node that made the layer's input


def uses_in(result: Tensor) -> list[Use]:
    uses = []
    for node in _nodes([result.grad_fn]):
        edges = [edge for edge, _ in node.next_functions]
        if hasattr(node, "call") and len(edges) > 1:  # one of the package's own, which all start with x and the weight
            uses.append(Use(node, _behind_views(edges[1])[0], _of_edges, source=edges[0]))
        elif node.name() in ("MmBackward0", "AddmmBackward0"):
            uses += _in_product(node, edges)
        elif node.name() == "AddBackward0":
            uses += _in_sum(node, edges)
    return uses


def visits_for(result: Tensor, uses: Sequence[Use]) -> dict[Any, Visit]:
    """Differentiate the sum of `result`, and say what happened at each use's node."""
    visits = {}

    def record(node: Any, sent: Sequence[Any], cotangents: Sequence[Any]) -> None:
        visits[node] = Visit(sent, cotangents[0])

    with contextlib.ExitStack() as changes:
        for node in dict.fromkeys(use.node for use in uses):
            changes.enter_context(node.register_hook(functools.partial(record, node)))
            if hasattr(node, "call") and not node.call.kernel_orders:
                # The reference would run as standard ops, which keep no record of the primitive's arguments.
                changes.callback(setattr, node, "call", node.call)
                node.call = node.call._replace(kernel_orders=highest_order(node.call.terms) + 2)
        parameters = list(dict.fromkeys(use.parameter for use in uses))
        torch.autograd.grad(result.sum(), parameters, create_graph=True, allow_unused=True)
    return visits


def feeding_layers(uses: Iterable[Use]) -> set[Tensor]:
    """The parameters on which some layer's input depends."""
    return {node.variable for node in _nodes([use.source for use in uses]) if hasattr(node, "variable")}


def _nodes(roots: list[Any]) -> Iterator[Any]:
    """The roots and all that they depend on, in a fixed order."""
    todo, seen = list(roots), {None}
    while todo:
        if (node := todo.pop()) not in seen:
            seen.add(node)
            todo += [edge for edge, _ in node.next_functions]
            yield node


def _behind_views(node: Any) -> tuple[Any, bool]:
    """The parameter of which a node makes a view, or None; and whether the view is transposed."""
    transposed = False
    while node is not None and node.name() in ("TBackward0", "ViewBackward0"):
        transposed ^= node.name() == "TBackward0"
        node = node.next_functions[0][0]
    return getattr(node, "variable", None), transposed


def _of_edges(visit: Visit) -> Factors | None:
    """Whatever the node is, the weight gradient that it sent came from that primitive, whose arguments are the factors.
    See `back_ends.protocol` for x, s and v."""
    primitive = getattr(visit.sent[1], "grad_fn", None)
    if primitive is None or not hasattr(primitive, "call"):
        return None
    (x, _, s, v), call = primitive.saved_tensors, primitive.call
    features = v.new_empty(channel_count(call.terms), *x.shape, call.grid.num_centers)
    back_ends.load(call.backend).expand(x, s, call.grid, call.terms, features)
    return v.flatten(0, -2), features.flatten(0, 1).flatten(1)


def _in_product(node: Any, edges: list[Any]) -> list[Use]:
    """rows @ matrix (+ bias): linear layers, base branches and the reference back end.

    A forward pass has the transposed weight as its matrix, and nested autograd has the weight itself.
    """
    *bias, source, matrix = edges
    weight, is_forward = _behind_views(matrix)

    def factors(visit: Visit) -> Factors | None:
        if visit.cotangent is None:
            return None
        rows = node._saved_mat1 if bias else node._saved_self
        return (visit.cotangent, rows) if is_forward else (rows, visit.cotangent)

    return [Use(node, weight, factors, source if is_forward else None), *_in_sum(node, bias)]


def _in_sum(node: Any, edges: list[Any]) -> list[Use]:
    return [Use(node, _behind_views(edge)[0], _of_bias) for edge in edges]


def _of_bias(visit: Visit) -> Factors | None:
    if visit.cotangent is None:
        return None
    rows = torch.atleast_2d(visit.cotangent).flatten(0, -2)
    return rows, torch.ones_like(rows[:, :1])
