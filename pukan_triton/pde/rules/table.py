"""The rules, by name: `torch.sin`, `Tensor.sin` and `torch.ops.aten.sin.default` share one.

A rule takes the op, and then its arguments with jets in place of the tensors that depend on the points. It returns
jets, or constants. It raises `NoRule` for a use that it does not cover, as a `TypeError` from its signature does.
Rules use only ops that have rules, so a jet's tensors may carry an outer sweep's derivatives.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from ... import modes

Rule = TypeVar("Rule", bound=Callable)

RULES: dict[str, Callable] = {}
VIEWS = {"detach", ".data"}  # ops whose results may share their argument's memory

# Their results have no slope, so they need no rule.
CONSTANTS = {
    *("detach", ".data", "floor", "ceil", "round", "trunc", "sign", "floor_divide", "__floordiv__", "heaviside"),
    *("zeros_like", "ones_like", "full_like", "empty_like", "rand_like", "randn_like"),
    *("new_zeros", "new_ones", "new_full", "new_empty", "new_tensor"),
}


def rule(names: str, views: bool = False) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        VIEWS.update(names.split() if views else ())
        return function

    return register


@modes.constant_when_compiled
def name_of(op: Any) -> str:
    """An attribute's name starts with a dot. Another library's op keeps its module's, and is not taken for torch's."""
    return _name(op)


@functools.lru_cache(maxsize=1024)
def _name(op: Any) -> str:
    if op.__name__ == "__get__":
        return "." + getattr(op.__self__, "__name__", "")
    name, module = op.__name__.split(".")[0], getattr(op, "__module__", None) or "torch"
    is_torch = module == "torch._ops.aten" or (module.split(".")[0] == "torch" and not module.startswith("torch._ops"))
    return name.removeprefix("special_") if is_torch else f"{module}.{name}"
