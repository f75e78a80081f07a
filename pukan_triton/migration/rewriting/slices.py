"""Taking a weight apart in one operation. Autograd gives each slice of it a whole weight of zeros, and adds them up."""

import collections
import operator

from . import graph
from .graph import Node, call
from .loops import positions_taken


def split_at_once(nodes: list[Node]) -> None:
    """Slices that together make up a tensor of the layer's, such as its cosines and sines, become one `split`."""
    slices = collections.defaultdict(list)
    for node in nodes:
        if node.shape is not None and not node.varies and (place := _place(node)):
            whole, (axis, start) = node.args[0], place
            unreshaped = whole.args[0] if whole.name == "reshape" else whole
            slices[unreshaped, whole.shape, axis].append((start, node))
    for (whole, shape, axis), parts in slices.items():
        parts.sort(key=operator.itemgetter(0))
        lengths = [node.size * shape[axis] // graph.product(shape) for _, node in parts]
        ends = [start + length for (start, _), length in zip(parts, lengths, strict=True)]
        if len(parts) > 1 and [0, *ends] == [*[start for start, _ in parts], shape[axis]]:
            pieces = call("split", graph.reshaped(whole, shape), lengths, axis)
            for index, (_, node) in enumerate(parts):
                node.become(graph.reshaped(call(operator.getitem, pieces, index), node.shape))


def _place(node: Node) -> tuple[int, int] | None:
    """The axis and the start of a slice along one axis, of a tensor of fixed sizes."""
    if node.function != "narrow" and node.name != "getitem":
        return None
    shape = node.args[0].shape
    if not shape or not all(type(size) is int and size for size in shape):
        return None
    if node.name == "getitem":
        taken = positions_taken(node.args[1], shape) if graph.is_basic(node.args[1]) else None
        return taken.popitem() if taken and len(taken) == 1 else None
    return node.args[1:3] if node.name == "ours" else None
