"""One form of arguments for the many ways to write a call."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ... import modes

Arguments = tuple[Any, dict[str, Any]]

_SYNONYMS = {"axis": "dim", "keepdims": "keepdim", "chunks": "sections", "split_size": "sections"}


def for_rule(args: Any, kwargs: dict[str, Any]) -> Arguments:
    """Where the result goes is not a rule's concern."""
    kwargs = {_SYNONYMS.get(key, key): value for key, value in kwargs.items() if key not in ("inplace", "out")}
    return (kwargs.pop("input"), *args) if "input" in kwargs else args, kwargs


# The compiler hands over calls as they were written, where eager PyTorch tidies them first.


def as_in_eager_mode(op: Any, args: Any, kwargs: dict[str, Any]) -> Arguments:
    """A function of `torch.nn.functional` passes its optional arguments on by name."""
    required, optional = _parameters(op)
    if not optional:
        return args, kwargs
    return args[:required], {**dict(zip(optional, args[required:], strict=False)), **kwargs}


@modes.constant_when_compiled
def _parameters(op: Any) -> tuple[int, tuple[str, ...]]:
    if getattr(op, "__module__", None) != "torch.nn.functional" or not inspect.isfunction(op):
        return 0, ()
    parameters = inspect.signature(op).parameters.values()
    optional = tuple(parameter.name for parameter in parameters if parameter.default is not parameter.empty)
    return len(parameters) - len(optional), optional


@modes.constant_when_compiled
def is_method(name: str) -> bool:
    """A method that is written in Python, such as `split`, arrives as an attribute that is called later."""
    return name.startswith(".") and callable(getattr(Tensor, name[1:], None))


def method(name: str) -> Callable:
    return lambda x, *args, **kwargs: getattr(x, name)(*args, **kwargs)
