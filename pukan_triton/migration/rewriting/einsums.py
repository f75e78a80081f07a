"""Products, sums and permutations, all written as an einsum is: with a label for each dimension."""

import string
from typing import Any

from ...nested import leaves
from . import graph
from .axes import NoMatch, fixed
from .graph import COPIES, Node


def as_einsum(node: Node) -> tuple[list[Node], list[list[Any]], list[Any], Any]:
    """A product or a sum as its tensors, their labels, the result's labels, and a number that multiplies it."""
    labels: list[list[Any]]
    operands, result, scale = node.operands, list(range(len(node.shape))), 1.0
    first = list(range(len(operands[0].shape)))
    if node.name in ("sum", "mean"):
        summed = node.argument(1, "dim", node.kwargs.get("axis"))
        summed = {dim % len(first) for dim in (leaves(summed) if summed is not None else ())} or set(first)
        result = first if len(result) == len(first) else [dim for dim in first if dim not in summed]
        labels = [[f"summed {dim}" if dim in summed else dim for dim in first]]
        scale = 1 if node.name == "sum" else 1 / fixed(graph.product(operands[0].shape[dim] for dim in summed))
    elif node.name == "permute":
        labels, result = [first], list(node.args[1])
    elif node.name == "linear":
        operands = [node.argument(0, "input"), node.argument(1, "weight")]
        labels = [[*first[:-1], "inner"], [*result[len(first) - 1 :], "inner"]]
    elif node.name == "matmul":
        has_rows, has_columns = (len(operand.shape) > 1 for operand in operands)
        batch = result[: len(result) - has_rows - has_columns]
        tails = [*result[len(batch) :][:has_rows], "inner"], ["inner", *result[-1:][:has_columns]]
        labels = [[*batch, *tail][-len(x.shape) :] for x, tail in zip(operands, tails, strict=True)]
    elif node.name == "tensordot":
        pairs, second = node.argument(2, "dims", 2), list(range(len(first), len(first) + len(operands[1].shape)))
        pairs = (range(-pairs, 0), range(pairs)) if isinstance(pairs, int) else pairs
        for left, right in zip(*pairs, strict=True):
            second[right] = first[left]
        labels, result = [first, second], [label for label in first + second if (first + second).count(label) == 1]
    elif node.name == "einsum":
        labels, result = _parsed(node.args[0], operands)
    else:
        if node.kwargs and node.name not in COPIES:
            raise NoMatch
        labels = [result[len(result) - len(operand.shape) :] for operand in operands]
        numbers = [x for x in node.args if not isinstance(x, Node)] if node.name in ("mul", "div") else []
        if not all(isinstance(number, int | float) for number in numbers):  # such as the batch size
            raise NoMatch
        scale = -1 if node.name == "neg" else 1 if not numbers else numbers[0] if node.name == "mul" else 1 / numbers[0]
    if any(len(set(own)) < len(own) for own in labels):
        raise NoMatch
    return operands, labels, result, scale


def _parsed(equation: Any, operands: list[Node]) -> tuple[list[list[Any]], list[Any]]:
    if not isinstance(equation, str) or "->" not in equation:
        raise NoMatch
    given, result = equation.replace(" ", "").replace("...", ".").split("->")

    def labels(letters: str, rank: int) -> list[Any]:
        dots = list(range(len(letters) - 1 - rank, 0))  # counted from the right, as they broadcast
        return [label for letter in letters for label in ([letter] if letter in string.ascii_letters else dots)]

    inputs = [labels(letters, len(x.shape)) for letters, x in zip(given.split(","), operands, strict=True)]
    dots = len({label for own in inputs for label in own if isinstance(label, int)})
    return inputs, labels(result, len(result) - 1 + dots)
