"""Noticing that a layer has changed."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from .. import modes

_BOOKKEEPING = frozenset(vars(nn.Module())) | {"_compiled_call_impl"}


class Snapshot:
    """Whatever about a layer could change its function, short of its trained parameters' values."""

    def __init__(self, layer: nn.Module, knots: Tensor | None = None) -> None:
        self._objects, tensors = self._read(layer, knots)
        self._tensors = [tensor.detach().clone() for tensor in tensors]

    def matches(self, layer: nn.Module, knots: Tensor | None = None) -> bool:
        objects, tensors = self._read(layer, knots)
        return (
            len(objects) == len(self._objects)
            and all(
                a is b or (type(a) in (int, float) and type(b) in (int, float) and a == b)
                for a, b in zip(objects, self._objects, strict=True)
            )
            and len(tensors) == len(self._tensors)
            and all(map(_same, tensors, self._tensors))
        )

    @staticmethod
    def _read(layer: nn.Module, knots: Tensor | None) -> tuple[list[Any], list[Tensor]]:
        objects: list[Any] = []
        modules: list[Any] = [layer]
        for module in modules:
            attributes = vars(module)
            objects += (type(module), module is not layer and modes.has_hooks(module), *module._buffers.values())
            objects += [parameter is None for parameter in module._parameters.values()]
            objects += [value for name, value in attributes.items() if name not in _BOOKKEEPING]
            for kind in _foreign_classes(module.__class__):
                objects += vars(kind).values()
            modules += [child for child in module._modules.values() if child is not None and child not in modules]
        objects += [item for value in objects if type(value) in (list, dict) for item in _items(value)]
        tensors = [value for value in objects if isinstance(value, Tensor)]
        tensors += [knots] if isinstance(knots, nn.Parameter) else []
        flags = [tensor.requires_grad for tensor in tensors]
        return [value for value in objects if not isinstance(value, Tensor)] + flags, tensors


@functools.cache
def _foreign_classes(kind: Any) -> list[type]:
    return [base for base in kind.__mro__ if base.__module__.partition(".")[0] not in ("torch", "builtins")]


def _items(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def _same(a: Tensor, b: Tensor) -> bool:
    """By value, since an edit through `.data` leaves no other trace."""
    return a.dtype == b.dtype and a.device == b.device and torch.equal(a, b)
