"""One name for the many ways to write a torch op: as a function, method, operator, ATen op or alias."""

import functools
import operator
from typing import Any

from . import modes

# The first three are told apart by their results alone. The others take the same arguments under each name.
_SPELLINGS = {
    "reshape": "view _unsafe_view view_as reshape_as flatten unflatten ravel squeeze unsqueeze",
    "expand": "expand_as broadcast_to",
    "to": "_to_copy float double half bfloat16 type type_as",
    "transpose": "swapaxes swapdims",
    "movedim": "moveaxis",
    "cat": "concat concatenate",
    "matmul": "mm bmm mv",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide truediv true_divide",
    "floor_divide": "floordiv",
    "remainder": "mod",
    "neg": "negative",
    "abs": "absolute",
    "clamp": "clip",
    "sigmoid": "expit",
    **{f"a{curve}": f"arc{curve}" for curve in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
}
_NAMES = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings.split()}


@modes.constant_when_compiled
def name_of(op: Any) -> str:
    """`a += b` is "add_", `2 - a` is "rsub" and `a.T` is ".T". Another library's op keeps its module's name."""
    return _name(op)


@functools.lru_cache(maxsize=1024)
def _name(op: Any) -> str:
    if op.__name__ == "__get__":
        return "." + getattr(op.__self__, "__name__", "")
    name, module = op.__name__.split(".")[0], getattr(op, "__module__", None) or "torch"
    if module == "_operator" or name.startswith("__"):  # strict export hands over Python's operators as they are
        return _operator_name(name.strip("_"))
    if module == "torch._ops.aten" or (module.split(".")[0] == "torch" and not module.startswith("torch._ops")):
        return _NAMES.get(name := name.removeprefix("special_"), name)
    return f"{module}.{name}"


def _operator_name(bare: str) -> str:
    if python_operator(bare[1:]) and bare[0] in "ir":
        name = _NAMES.get(bare[1:], bare[1:])
        return f"{name}_" if bare[0] == "i" else f"r{name}"
    return _NAMES.get(bare, bare) if python_operator(bare) else bare


def python_operator(bare: str) -> Any:
    """The function behind the special method `__bare__`, or None. torch still calls its division `div`."""
    return getattr(operator, f"__{'truediv' if bare == 'div' else bare}__", None)
