"""Following axes through reshapes. A tensor's dimension is a list of axes, which it merges in memory order."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from . import graph
from .graph import Node, Size, call


class NoMatch(Exception):
    """The computation is not of the form that was tried."""


@dataclass(eq=False)
class Axis:
    size: Size
    parts: Sequence["Axis"] = ()  # once a reshape has split it


Dims = list[list[Axis]]


def new_dims(shape: Iterable[Size]) -> Dims:
    return [[] if size == 1 else [Axis(size)] for size in shape]


def flat(*dims: Iterable[Axis]) -> list[Axis]:
    """The axes in order, each split as far as it has been."""
    return [part for dim in dims for axis in dim for part in (flat(axis.parts) if axis.parts else [axis])]


def size_of(axes: Iterable[Axis]) -> Size:
    return graph.product(axis.size for axis in axes)


def fixed(size: Size) -> int:
    """A size that must not depend on the inputs'."""
    if not isinstance(size, int):
        raise NoMatch
    return size


def regrouped(dims: Dims, shape: Sequence[Size]) -> Dims:
    """The dimensions after a reshape."""
    axes, result = flat(*dims), new_dims([1] * len(shape))
    for dim, size in zip(result, shape, strict=True):
        while size != 1:
            if not axes:
                raise NoMatch
            if (rest := graph.quotient(size, axes[0].size)) is not None:
                dim.append(axes.pop(0))
                size = rest
            elif (rest := graph.quotient(axes[0].size, size)) is not None:
                axes[0].parts = [Axis(size), Axis(rest)]
                axes = flat(axes)
            else:
                raise NoMatch
    return result


def arranged(node: Node, dims: Dims, wanted: Dims, repeat: bool = True) -> Node:
    """The tensor with its axes in the wanted dimensions. Along those that it lacks it is repeated, or has size 1."""
    own, all_wanted = flat(*dims), flat(*wanted)
    order = [axis for axis in all_wanted if axis in own]
    if len(order) != len(own):
        raise NoMatch
    if order != own:
        node = graph.reshaped(node, [axis.size for axis in own])
        node = call("permute", node, tuple(map(own.index, order)), shape=tuple(axis.size for axis in order))
    if repeat and len(order) < len(all_wanted):
        node = graph.reshaped(node, [axis.size if axis in own else 1 for axis in all_wanted])
        node = call("expand", node, full := tuple(axis.size for axis in all_wanted), shape=full)
    return graph.reshaped(node, [size_of(axis for axis in flat(dim) if repeat or axis in own) for dim in wanted])
