"""Ops that move, copy or cast elements. The derivatives get the same op, behind their axis of channels."""

import math
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ..jet import Jet, NoRule, Rows, common_rows, value_of
from .table import rule

ALL = slice(None)


def _on_values(op: Callable, *args: Any, **kwargs: Any) -> Any:
    return op(*[value_of(arg) for arg in args], **{name: value_of(arg) for name, arg in kwargs.items()})


@rule("clone")
@rule("to cpu cuda contiguous alias", views=True)
def _cast(op: Callable, x: Any, *args: Any, **kwargs: Any) -> Any:
    value = _on_values(op, x, *args, **kwargs)
    if isinstance(x, Jet) and isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()):
        return x if value is x.value else x.mapped(value, x.rows, lambda part: part.to(value.device, value.dtype))
    return value


@rule("reshape", views=True)
def reshaped(op: Callable, x: Any, *args: Any, **kwargs: Any) -> Any:
    value = _on_values(op, x, *args, **kwargs)
    if not isinstance(x, Jet):
        return value
    if value.dtype != x.value.dtype:  # a view of the bits
        raise NoRule
    return x.mapped(value, _reshaped_rows(x, value.shape), lambda part: x.full(part).reshape(len(part), *value.shape))


def _reshaped_rows(x: Jet, shape: Sequence[int]) -> Rows:
    """A reshape keeps the distance between the points in the flattened tensor. One axis has to span them all."""
    distance = sum(run * math.prod(x.value.shape[axis + 1 :]) for axis, run in enumerate(x.rows))
    if not any(x.rows):
        return (0,) * len(shape)
    step = 1
    for axis in reversed(range(len(shape))):
        span = step * shape[axis]
        if distance and step and distance % step == 0 and span % (distance * x.request.points) == 0:
            return tuple(distance // step if other == axis else 0 for other in range(len(shape)))
        step = span
    raise NoRule


@rule("expand", views=True)
def _expand(op: Callable, x: Any, *args: Any, **kwargs: Any) -> Any:
    value = _on_values(op, x, *args, **kwargs)
    if not isinstance(x, Jet):
        return value
    x = x.with_axes(value.dim())
    return x.mapped(value, x.rows, lambda part: part)


@rule("repeat tile")
def _repeat(op: Callable, x: Jet, *args: Any) -> Jet:
    value = op(x.value, *args)
    counts, wider = args[0] if isinstance(args[0], Sequence) else args, x.with_axes(value.dim())
    return wider.mapped(value, wider.rows, lambda part: part.expand(-1, *_padded(x, value.dim())).tile(counts))


def _padded(x: Jet, axes: int) -> tuple[int, ...]:
    return (1,) * (axes - len(x.rows)) + tuple(x.value.shape)


@rule("permute", views=True)
def _permute(op: Callable, x: Jet, *args: Any, dims: Sequence[int] | None = None) -> Jet:
    order = dims if dims is not None else args[0] if isinstance(args[0], Sequence) else args
    shifted = [0, *[1 + axis % len(x.rows) for axis in order]]
    return x.mapped(x.value.permute(*order), tuple(x.rows[axis] for axis in order), lambda part: part.permute(shifted))


@rule("transpose", views=True)
def _transpose(op: Callable, x: Jet, dim0: int, dim1: int) -> Jet:
    order = list(range(len(x.rows)))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return _permute(op, x, order)


@rule("movedim", views=True)
def _move(op: Callable, x: Jet, source: int, destination: int) -> Jet:
    order = list(range(len(x.rows)))
    order.insert(destination % len(order), order.pop(source))
    return _permute(op, x, order)


rule("t .T", views=True)(lambda op, x: _permute(op, x, list(reversed(range(len(x.rows))))))
rule(".mT", views=True)(lambda op, x: _transpose(op, x, -2, -1))


def _check_cut(x: Jet, axis: int, *places: int) -> None:
    """A batch that holds all the points several times, as `cat([x, -x])` does, can be cut between the copies."""
    if x.rows[axis] and any(place % (x.rows[axis] * x.request.points) for place in places):
        raise NoRule


@rule("getitem", views=True)
def indexed(op: Callable, x: Any, index: Any) -> Jet:
    """Integers, slices, new axes, and one list or tensor of indices."""
    items = list(index) if isinstance(index, tuple) else [index]
    lists = [item for item in items if not (item is None or item is ... or isinstance(item, slice | Integral))]
    if not isinstance(x, Jet) or len(lists) > 1 or any(isinstance(item, bool) for item in items):
        raise NoRule
    value, rows, axis = x.value[index], [], 0
    for item in items:
        if item is None:
            rows.append(0)
        elif item is ...:
            count = len(x.rows) - sum(other is not None for other in items) + 1
            rows, axis = [*rows, *x.rows[axis : axis + count]], axis + count
        elif isinstance(item, slice):
            if x.rows[axis] and not (item.start is None and item.stop is None and item.step is None):
                size = x.value.shape[axis]
                stop = size if item.stop is None else min(item.stop, size)
                _check_cut(x, axis, item.start or 0, stop, 0 if item.step in (None, 1) else 1)
            rows, axis = [*rows, x.rows[axis]], axis + 1
        else:
            x.own_axis(axis)
            rows, axis = rows + [0] * _axes_of_index(item), axis + 1
    return x.mapped(value, (*rows, *x.rows[axis:]), lambda part: x.full(part)[(ALL, *items)])


def _axes_of_index(item: Any) -> int:
    if isinstance(item, Integral):
        return 0
    if isinstance(item, Tensor) and (item.dim() == 1 or item.dtype in (torch.int32, torch.int64)):
        return item.dim()
    if isinstance(item, list | tuple | range) and all(isinstance(entry, int) for entry in item):
        return 1
    raise NoRule


def _along(x: Jet, dim: int, item: Any) -> Jet:
    return indexed(Tensor.__getitem__, x, (*[ALL] * (dim % len(x.rows)), item))


rule("select", views=True)(lambda op, x, dim, index: _along(x, dim, index))
rule("index_select")(lambda op, x, dim, index: _along(x, dim, index.reshape(-1)))
rule("index")(lambda op, x, indices: indexed(op, x, tuple(ALL if item is None else item for item in indices)))
rule("slice", views=True)(lambda op, x, dim=0, start=None, end=None, step=1: _along(x, dim, slice(start, end, step)))


@rule("narrow", views=True)
def _narrow(op: Callable, x: Jet, dim: int, start: int, length: int) -> Jet:
    return _along(x, dim, slice(start, None if start < 0 and start + length == 0 else start + length))


@rule("split split_with_sizes chunk tensor_split", views=True)
def split(op: Callable, x: Jet, sections: Any, dim: int = 0) -> tuple[Jet, ...]:
    values, axis = op(x.value, sections, dim), dim % len(x.rows)
    sizes = [value.shape[axis] for value in values]
    _check_cut(x, axis, *sizes)
    firsts = x.full(x.first).split(sizes, axis + 1)
    seconds = [None] * len(sizes) if x.second is None else x.full(x.second).split(sizes, axis + 1)
    return tuple(Jet(*parts, x.rows, x.request) for parts in zip(values, firsts, seconds, strict=True))


@rule("unbind", views=True)
def _unbind(op: Callable, x: Jet, dim: int = 0) -> tuple[Jet, ...]:
    return tuple(reshaped(torch.squeeze, piece, dim) for piece in split(torch.split, x, 1, x.own_axis(dim)))


@rule("cat")
def joined(op: Callable, tensors: Sequence[Any], dim: int = 0) -> Jet:
    value, jets = torch.cat([value_of(x) for x in tensors], dim), [x for x in tensors if isinstance(x, Jet)]
    rows, axis = common_rows(jets), dim % value.dim()
    tensors = [x for x in tensors if value_of(x).dim() == value.dim()]  # `cat` skips an empty vector
    _check_cut(jets[0], axis, *[value_of(x).shape[axis] for x in tensors])

    def of_parts(name: str, channels: int) -> Tensor:
        parts = [value.new_zeros(()) if getattr(x, name, None) is None else getattr(x, name) for x in tensors]
        shapes = [(channels, *value_of(x).shape) for x in tensors]
        return torch.cat([part.expand(shape) for part, shape in zip(parts, shapes, strict=True)], axis + 1)

    request, is_curved = jets[0].request, any(jet.second is not None for jet in jets)
    second = of_parts("second", request.channels) if is_curved else None
    return Jet(value, of_parts("first", request.inputs), second, rows, request)


@rule("stack")
def _stack(op: Callable, tensors: Sequence[Any], dim: int = 0) -> Jet:
    return joined(op, [reshaped(torch.unsqueeze, x, dim) for x in tensors], dim)


@rule("column_stack")
def _column_stack(op: Callable, tensors: Sequence[Any]) -> Jet:
    return joined(op, [reshaped(torch.unsqueeze, x, 1) if value_of(x).dim() == 1 else x for x in tensors], 1)


rule("hstack")(lambda op, tensors: joined(op, tensors, min(1, value_of(tensors[0]).dim() - 1)))


def _within_rows(x: Jet, linear: Callable[[Tensor], Tensor]) -> Jet:
    return x.mapped(linear(x.value), x.rows, lambda part: linear(x.full(part)))


@rule("flip")
def _flip(op: Callable, x: Jet, *args: Any, dims: Sequence[int] | None = None) -> Jet:
    axes = [x.own_axis(dim) for dim in dims or (args[0] if isinstance(args[0], Sequence) else args)]
    return _within_rows(x, lambda part: part.flip(axes))


@rule("roll")
def _roll(op: Callable, x: Jet, shifts: Any, dims: Any) -> Jet:
    axes = [x.own_axis(dim) for dim in (dims if isinstance(dims, Sequence) else [dims])]
    if not axes:  # it would roll the flattened tensor
        raise NoRule
    return _within_rows(x, lambda part: part.roll(shifts, axes))


rule("cumsum")(lambda op, x, dim: _within_rows(x, lambda part: part.cumsum(x.own_axis(dim))))
rule("repeat_interleave")(
    lambda op, x, repeats, dim: _within_rows(x, lambda part: part.repeat_interleave(repeats, x.own_axis(dim)))
)
