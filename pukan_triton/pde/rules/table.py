"""The rules, by `op_names.name_of`: `torch.sin`, `Tensor.sin` and `torch.ops.aten.sin.default` share one.

A rule takes the op, and then its arguments with jets in place of the tensors that depend on the points. It returns
jets, or constants. It raises `NoRule` for a use that it does not cover, as a `TypeError` from its signature does.
Rules use only ops that have rules, so a jet's tensors may carry an outer sweep's derivatives.
"""

from collections.abc import Callable

RULES: dict[str, Callable] = {}
VIEWS = {"detach", ".data"}  # ops whose results may share their argument's memory

# Their results have no slope, so they need no rule.
CONSTANTS = {
    *("detach", ".data", "floor", "ceil", "round", "trunc", "sign", "floor_divide", "heaviside"),
    *("zeros_like", "ones_like", "full_like", "empty_like", "rand_like", "randn_like"),
    *("new_zeros", "new_ones", "new_full", "new_empty", "new_tensor"),
}


def rule[Rule: Callable](names: str, views: bool = False) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        VIEWS.update(names.split() if views else ())
        return function

    return register
