"""Turning a Python loop into operations on a whole tensor, whose first axis counts the loop's turns.

Features that were made one at a time then look like any others, and a loop over edges costs as few calls as one edge.
"""

import collections
import dataclasses
import functools
import operator
import string
from collections.abc import Sequence
from typing import Any

import torch

from ...nested import leaves
from . import graph
from .axes import NoMatch
from .einsums import as_einsum
from .graph import ARITHMETIC, COMPARISONS, COPIES, SMOOTH, Node, Shape

Turns = tuple[Node, ...]  # a node from each turn, all of one shape and dtype

_ELEMENTWISE = ARITHMETIC | SMOOTH | COMPARISONS | COPIES | {"and", "where", "clamp", "relu", "silu"}
_PRODUCTS = {"sum", "linear", "matmul", "einsum"}
_FEWEST_TURNS = 3
_WHOLE = slice(None)


class Roller:
    def __init__(self, exposed: set[Node]) -> None:
        """The caller can ask for gradients in `exposed` nodes, so they must stay on the way to the result."""
        self._exposed = exposed
        self.rolled = functools.cache(self._rolled)

    def roll_join(self, node: Node) -> None:
        """Rewrite a `stack`, a `cat`, or the last of the assignments that fill a tensor."""
        turns, axis = _joined(node, self._exposed)
        if len(turns) > 1 and node.varies and _are_alike(turns) and turns[0].dtype == node.dtype:
            joined = _moved(self._in_full(turns), 0, axis)
            copy = _made("clone", joined.shape, node, joined, memory_format=torch.contiguous_format)
            node.redefine(copy, "reshape", node.shape)

    def roll_total(self, node: Node) -> None:
        """Rewrite a chain of additions."""
        addends, groups = [node], collections.defaultdict(list)
        while addends:
            addend = addends.pop()
            if _is_addition(addend, node) and (addend is node or addend not in self._exposed):
                addends += addend.args[::-1]
            elif _has_a_bias(addend) and addend not in self._exposed:
                addends += [addend.args[2], dataclasses.replace(addend, args=addend.args[:2])]
            else:
                is_term = isinstance(addend, Node) and addend.varies and addend.shape == node.shape
                groups[addend.name if is_term else None].append(addend)
        turns: Turns = max([(), *[tuple(group) for name, group in groups.items() if name]], key=len)
        if len(turns) >= _FEWEST_TURNS and _are_alike(turns):
            total = _made("sum", node.shape, node, self._in_full(turns), 0)
            for other in (addend for group in groups.values() if group[0] is not turns[0] for addend in group):
                total = _made("add", node.shape, node, total, other)
            node.redefine(total, "reshape", node.shape)

    def _in_full(self, turns: Turns) -> Node:
        return _expanded(self.rolled(turns), (len(turns), *turns[0].shape))

    def _rolled(self, turns: Turns) -> Node:
        """The turns' values along a new first axis, whose size is 1 if they are all the same."""
        first, shape = turns[0], (len(turns), *turns[0].shape)
        if all(turn is first for turn in turns):
            return graph.reshaped(first, (1, *first.shape))
        if not _are_alike(turns):
            raise NoMatch
        if self._exposed.isdisjoint(turns):
            if picked := _picked(turns, self._exposed):
                return picked
            forms = [_form(turn) for turn in turns]
            try:
                if forms.count(forms[0]) == len(turns):
                    return self._through(turns)
                if len(turns) > 2 and forms == forms[:2] * (len(turns) // 2):  # such as a cosine and a sine in turn
                    pairs = [self._in_full(turns[start::2]) for start in (0, 1)]
                    return graph.reshaped(_stacked(pairs, 1), shape)
            except NoMatch:
                pass
        return _stacked(turns, 0)

    def _through(self, turns: Turns) -> Node:
        """One operation for all the turns, which have the same form."""
        first, count = turns[0], len(turns)
        columns = list(zip(*[turn.args for turn in turns], strict=True))
        if first.name == "stack":
            pieces, axis = _joined(first, self._exposed)
            inner = self._in_full(tuple(piece for turn in turns for piece in _joined(turn, self._exposed)[0]))
            return _moved(graph.reshaped(inner, (count, len(pieces), *pieces[0].shape)), 1, axis + 1)
        floats = {x.dtype for x in (first, *first.operands) if x.dtype is None or x.dtype.is_floating_point}
        if len(floats) > 1 or graph.nodes_in(first.kwargs) or any(x.device != first.device for x in first.operands):
            raise NoMatch  # a tensor with no dimensions takes the others' dtype and device, and with one it would not
        if first.name in _PRODUCTS and first.operands[0].shape:
            return self._product(turns)
        if first.name in _ELEMENTWISE and "memory_format" not in first.kwargs:
            args = [self._operand(column, first) for column in columns]
            shape = (max(x.shape[0] for x in graph.nodes_in(args)), *first.shape)
            return Node(first.name, first.function, tuple(args), first.kwargs, shape, first.dtype, first.device)
        if first.name == "expand":
            return _expanded(inner := self._operand(columns[0], first), (inner.shape[0], *first.shape))
        if first.name not in ("reshape", "permute", "getitem") or any(x != columns[1][0] for x in columns[1]):
            raise NoMatch
        inner, setting = self.rolled(columns[0]), first.args[1]
        if first.name == "reshape":
            return graph.reshaped(inner, (inner.shape[0], *first.shape))
        if first.name == "permute":
            return _permuted(inner, [0, *[axis + 1 for axis in setting]])
        if not graph.is_basic(setting):
            raise NoMatch
        return _made("getitem", (inner.shape[0], *first.shape), first, inner, (_WHOLE, *_parts(setting)))

    def _operand(self, column: tuple[Any, ...], user: Node) -> Any:
        """Of an elementwise operation, with as many dimensions as its result. Numbers that differ become a tensor."""
        if isinstance(column[0], Node):
            rolled, lacking = self.rolled(column), len(user.shape) - len(column[0].shape)
            return graph.reshaped(rolled, (rolled.shape[0], *[1] * lacking, *column[0].shape))
        if all(value == column[0] for value in column):
            return column[0]
        if user.name not in ARITHMETIC or user.dtype.itemsize < 4 or {*map(type, column)} - {int, float}:
            raise NoMatch
        numbers = torch.tensor(column, dtype=torch.float64).view(-1, *[1] * len(user.shape))
        return graph.constant(numbers, user.dtype, user.device)

    def _product(self, turns: Turns) -> Node:
        first, einsums = turns[0], [as_einsum(turn) for turn in turns]
        _, labels, result, _ = einsums[0]
        if any(einsum[1:] != einsums[0][1:] or einsum[0][0].dtype != first.dtype for einsum in einsums):
            raise NoMatch
        if first.name == "linear" and any(turn.argument(2, "bias") for turn in turns):
            raise NoMatch
        operands = [self.rolled(column) for column in zip(*[einsum[0] for einsum in einsums], strict=True)]
        letters = dict(zip(dict.fromkeys(leaves(labels)), string.ascii_lowercase, strict=False))
        *given, wanted = ("T" + "".join(letters.get(label, "") for label in own) for own in (*labels, result))
        count = max(operand.shape[0] for operand in operands)
        shape = (count, *[size for label, size in zip(result, first.shape, strict=True) if label in letters])
        if first.name == "sum":  # which autocast does not lower, as it does an einsum
            product = _made(
                "sum", shape, first, *operands, [k for k, name in enumerate(given[0]) if name not in wanted]
            )
        else:
            product = _made("einsum", shape, first, f"{','.join(given)}->{wanted}", *operands)
        return graph.reshaped(product, (count, *first.shape))


def _form(node: Node) -> Any:
    """What turns must share for one operation to stand for them all."""
    kinds = [type(x) is Node or (len(x) if isinstance(x, list | tuple) else None) for x in node.args]
    settings = node.args[1:] if node.name in ("pow", "stack") and not graph.nodes_in(node.args[1:]) else ()
    held = node.name in ("source", "constant")
    return node.name, id(node) if held else node.function, kinds, settings, node.kwargs


def _are_alike(turns: Turns) -> bool:
    return len({(turn.shape, turn.dtype, turn.device) for turn in turns}) == 1


def _is_addition(node: Any, total: Node) -> bool:
    is_plain = isinstance(node, Node) and node.name == "add" and len(node.args) == 2 and not node.kwargs
    return is_plain and all(operand.dtype == total.dtype for operand in node.operands)


def _has_a_bias(node: Any) -> bool:
    is_linear = isinstance(node, Node) and node.name == "linear" and len(node.args) == 3
    return is_linear and node.args[2] is not None and node.args[2].dtype == node.dtype


def _joined(node: Node, exposed: set[Node]) -> tuple[Turns, int]:
    """The pieces that it is made of, and the axis along which they lie. No pieces if it is not such a node."""
    if node.name in ("stack", "cat"):
        axis = node.argument(1, "dim", node.kwargs.get("axis", 0)) % len(node.shape)
        return tuple(node.argument(0, "tensors")), axis
    pieces: dict[tuple[int, int], Node] = {}  # by axis and position
    step = node
    while step.name == "with_item" and (step is node or step not in exposed):
        place, value = positions_taken(step.args[1], node.shape), step.args[2]
        if place is None or len(place) != 1 or not isinstance(value, Node):
            break
        pieces.setdefault(place.popitem(), value)
        step = step.args[0]
    axis = min(pieces, default=(0, 0))[0]
    is_filled = pieces and len(pieces) == node.shape[axis] and {along for along, _ in pieces} == {axis}
    if not is_filled or any(x.shape != node.shape[:axis] + node.shape[axis + 1 :] for x in pieces.values()):
        return (), 0
    return tuple(pieces[key] for key in sorted(pieces)), axis


def _parts(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def positions_taken(index: Any, shape: Shape) -> dict[int, int] | None:
    """The position along each axis, for an index that takes one position or all of them."""
    parts, place = list(_parts(index)), {}
    if graph.nodes_in(parts) or None in parts:
        return None
    if ... in parts:
        parts[parts.index(...) : parts.index(...) + 1] = [_WHOLE] * (len(shape) + 1 - len(parts))
    for axis, (part, size) in enumerate(zip(parts, shape, strict=False)):
        if part == _WHOLE:
            continue
        if not isinstance(size, int) or not {*map(type, leaves(part))} <= {int, type(None)}:
            return None
        taken = leaves(list(range(size)[part]) if isinstance(part, slice) else part)
        if len(taken) != 1:
            return None
        place[axis] = taken[0] % size
    return place


def _picked(turns: Turns, exposed: set[Node]) -> Node | None:
    """For turns that each take their own entries of one tensor, as `weight[j][i]` and `x[:, [i]]` do."""
    found = []
    for node in turns:
        place: dict[int, int] = {}
        while node.name == "getitem" and node not in exposed:
            own = positions_taken(node.args[1], node.args[0].shape)
            if own is None or (place and len(node.shape) + len(own) != len(node.args[0].shape)):
                break
            node = node.args[0]
            kept = [axis for axis in range(len(node.shape)) if axis not in own]
            place = dict(sorted({**own, **{kept[axis]: at for axis, at in place.items()}}.items()))
        is_reshaped = node.name == "reshape" and node not in exposed  # each turn may have done that for itself
        found.append((graph.reshaped(node.args[0], node.shape) if is_reshaped else node, place))
    whole, axes = found[0][0], list(found[0][1])
    kinds = {(node.args[0] if node.name == "reshape" else node, node.shape, *place) for node, place in found}
    if not axes or len(kinds) > 1 or any(node in exposed for node, _ in found[1:] if node is not whole):
        return None
    sizes, others = [whole.shape[axis] for axis in axes], [axis for axis in range(len(whole.shape)) if axis not in axes]
    rows = [sum(at * graph.product(sizes[k + 1 :]) for k, at in enumerate(place.values())) for _, place in found]
    count, shape = graph.product(sizes), turns[0].shape
    whole, repeats = graph.reshaped(_permuted(whole, axes + others), (count, *shape)), len(turns) // count
    if repeats and rows == sorted([*range(count)] * repeats):
        repeated = _expanded(graph.reshaped(whole, (count, 1, *shape)), (count, repeats, *shape))
        return graph.reshaped(repeated, (len(turns), *shape))
    index = graph.constant(torch.tensor(rows), torch.int64, whole.device)
    return _made("index_select", (len(turns), *shape), whole, whole, 0, index)


_FUNCTIONS = {"stack": torch.stack, "einsum": torch.einsum, "add": operator.add, "getitem": operator.getitem}


def _made(name: str, shape: Shape, like: Node, *args: Any, **kwargs: Any) -> Node:
    return Node(name, _FUNCTIONS.get(name, name), args, kwargs, shape, like.dtype, like.device)


def _stacked(pieces: Sequence[Node], axis: int) -> Node:
    shape = pieces[0].shape
    return _made("stack", (*shape[:axis], len(pieces), *shape[axis:]), pieces[0], list(pieces), axis)


def _expanded(node: Node, shape: Shape) -> Node:
    return node if node.shape == shape else _made("expand", shape, node, node, shape)


def _permuted(node: Node, order: list[int]) -> Node:
    shape = tuple(node.shape[axis] for axis in order)
    return node if order == sorted(order) else _made("permute", shape, node, node, tuple(order))


def _moved(node: Node, source: int, destination: int) -> Node:
    order = [axis for axis in range(len(node.shape)) if axis != source]
    return _permuted(node, [*order[:destination], source, *order[destination:]])
