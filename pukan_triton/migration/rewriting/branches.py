"""A rewritten layer's output as a sum of kernel calls, base branches and biases, and joining those into one call."""

import collections
import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

from . import graph, runtime
from .graph import Node, call

_COPIES = ("reshape", "clone", "contiguous", graph.same)


class Branch(NamedTuple):
    """activation @ weight.T + bias"""

    node: Node
    activation: Node
    weight: Node
    bias: Node | None


def addends(total: Node, may_open: Callable[[Node], bool] = lambda node: True) -> list[Node]:
    """What is added up to give it. The last axis stays as it is, and the others may be reshaped on the way."""
    is_sum = total.function in ("add", operator.add) and len(total.args) == len(total.operands) == 2
    if (
        is_sum
        and not total.kwargs
        and all(is_bias(x, total) or (x.varies and x.shape == total.shape) for x in total.args)
    ):
        parts = total.args
    elif total.function in _COPIES and (total.args[0].shape or ())[-1:] == total.shape[-1:]:
        parts = total.args[:1]
    else:
        return [total]
    return [addend for part in parts for addend in (addends(part, may_open) if may_open(part) else [part])]


def rows_of(node: Node) -> Node:
    """The first tensor that held the same rows."""
    earlier = node
    while earlier.function in _COPIES:
        earlier = earlier.args[0]
        node = earlier if earlier.shape and earlier.shape[-1] == node.shape[-1] else node
    return node


def is_kernel(node: Node) -> bool:
    return node.function is runtime.contracted and node.args[3] is not None


def as_branch(node: Node) -> Branch | None:
    if node.name == "linear":
        branch = Branch(node, node.argument(0, "input"), node.argument(1, "weight"), node.argument(2, "bias"))
    elif node.name == "matmul" and len(node.args) == 2 and len(node.args[1].shape) == 2:
        branch = Branch(node, node.args[0], call("t", node.args[1], shape=node.args[1].shape[::-1]), None)
    elif node.function is runtime.contracted and not is_kernel(node):
        branch = Branch(node, node.args[0], node.args[1], None)
    else:
        return None
    is_fixed = not branch.weight.varies and (branch.bias is None or is_bias(branch.bias, node))
    return branch if is_fixed and len(branch.weight.shape) == 2 else None


def is_bias(node: Node, total: Node) -> bool:
    return not node.varies and bool(node.shape and total.shape) and node.size == node.shape[-1] == total.shape[-1]


def join_branches(nodes: list[Node], exposed: set[Node]) -> None:
    """A kernel call takes over a bias, and a SiLU branch of its own input. `nodes` are those that the program runs."""
    uses = collections.Counter([operand for node in nodes for operand in node.operands] + list(exposed))
    for total in reversed(nodes):
        if not total.shape or total.dtype is None:
            continue
        parts = addends(total, lambda node: uses[node] == 1)
        free = [part for part in parts if uses[part] == 1 and _is_all_in(part, total)]
        if len(parts) < 2 or not (kernel := next((x for x in free if is_kernel(x) and len(x.args) == 5), None)):
            continue
        z = rows_of(kernel.args[0])
        branch = next((x for x in map(as_branch, free) if x and _is_silu_of(x.activation, z, exposed)), None)
        alone = None if branch and branch.bias else next((x for x in free if is_bias(x, total)), None)
        bias = branch.bias if branch and branch.bias else alone and graph.reshaped(alone, total.shape[-1:])
        if z.dtype == kernel.args[4] == total.dtype and (branch or bias):
            whole = call(runtime.contracted, *kernel.args, branch and branch.weight, bias, shape=kernel.shape)
            rest = [part for part in parts if part not in (kernel, branch and branch.node, alone)]
            rest = [graph.reshaped(part, total.shape if part.varies else total.shape[-1:]) for part in rest]
            total.become(functools.reduce(operator.add, rest, graph.reshaped(whole, total.shape)))
            uses[kernel] = 0


def _is_all_in(part: Node, total: Node) -> bool:
    """Whether it and its weights have the total's dtype, so that the order of the casts cannot matter."""
    weights = [part] if not part.varies else [x for x in part.operands[1:2] if not x.varies]
    dtypes = {part.dtype or total.dtype, *[source.dtype for weight in weights for source in weight.sources]}
    return dtypes == {total.dtype}


def _is_silu_of(activation: Node, z: Node, exposed: set[Node]) -> bool:
    silu, between = rows_of(activation), graph.ancestors([activation], lambda node: node is z)
    return silu.name == "silu" and rows_of(silu.operands[0]) is z and exposed.isdisjoint(between)
