"""Torch operations as a graph: building one, running it on probe values, and writing it out as Python.

A size is an int, or a SymPy expression in the sizes of the call's inputs.
"""

import functools
import linecache
import math
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.utils._sympy.printers import PythonPrinter

from ...nested import leaves, mapped

Size = Any
Shape = tuple[Size, ...]

COPIES = {"to", "clone", "contiguous"}
LAYOUT = {"reshape", "permute", "expand", *COPIES}
ARITHMETIC = {"add", "sub", "mul", "div", "neg", "pow", "square"}
SMOOTH = {"exp", "tanh", "cosh", "sigmoid", "sin", "cos", "acos", "sqrt", "reciprocal", "abs"}
JOINS = {"stack", "cat", "with_item"}
COMPARISONS = {"ge", "gt", "le", "lt"}
SELECTIONS = {"getitem", "and", "logical_and", "where", "eq", "ne", "nan_to_num", "masked_fill", "clamp"}
SUMS = {"sum", "mean", "linear", "matmul", "einsum", "tensordot", "conv1d", "conv2d", "conv3d"}
FACTORIES = {"full", "ones", "zeros", "empty", "arange", "linspace", "tensor"}
# Operations that are known to draw no random numbers and to change nothing, so that they can be dropped or put off.
PURE = LAYOUT | ARITHMETIC | SMOOTH | JOINS | COMPARISONS | SELECTIONS | SUMS | FACTORIES
PURE |= {"silu", "gelu", "relu", "softmax", "detach", "index_select", "source", "constant", "ours"}


@dataclass(eq=False)
class Node:
    name: str  # the operation's, the same for all its spellings
    function: Any  # a function, or the name of a method. For a source, its variable; for a constant, its value
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    shape: Any = None  # None for a tuple of tensors
    dtype: Any = None  # these two are known for recorded nodes
    device: Any = None
    is_input: bool = False  # a source that the caller passed, as opposed to one that the layer holds
    tensor: Any = None  # a constant's value, or a source's at the time of recording
    sources: frozenset["Node"] = frozenset()  # those whose values it depends on

    def __post_init__(self) -> None:
        own = [self] if self.name == "source" else []
        self.sources = frozenset(own).union(*[operand.sources for operand in self.operands])

    @property
    def operands(self) -> list["Node"]:
        return nodes_in((self.args, self.kwargs))

    @property
    def varies(self) -> bool:
        """Whether it depends on the call's inputs."""
        return any(source.is_input for source in self.sources)

    @property
    def size(self) -> Size:
        return product(self.shape)

    def argument(self, index: int, name: str, default: Any = None) -> Any:
        return self.args[index] if index < len(self.args) else self.kwargs.get(name, default)

    def become(self, other: "Node") -> None:
        """From now on every user of this node gets the other's value."""
        self.name, self.function, self.args, self.kwargs = "ours", same, (other,), {}

    def redefine(self, operand: "Node", method: str, *settings: Any) -> None:
        """The same value, by another operation."""
        self.name, self.function, self.args, self.kwargs = method, method, (operand, *settings), {}

    def skip_needless_reshapes(self) -> None:
        """A small layer's time goes into calls, however little they do."""
        if self.name == "reshape":
            direct = reshaped(self.args[0], self.shape)
            if direct.name == "reshape":
                self.args = direct.args
            else:
                self.become(direct)

    def __mul__(self, other: Any) -> "Node":
        return self if other == 1 else _elementwise(operator.mul, self, other)

    def __add__(self, other: Any) -> "Node":
        return self if other == 0 else _elementwise(operator.add, self, other)

    def __pow__(self, exponent: float) -> "Node":
        return _elementwise(operator.pow, self, exponent)

    __rmul__, __radd__ = __mul__, __add__


def same(value: Tensor) -> Tensor:
    return value


def _elementwise(function: Callable | str, *args: Any) -> Node:
    shapes = [node.shape for node in nodes_in(args)]
    rank = max(map(len, shapes))
    columns = zip(*[(1,) * (rank - len(shape)) + shape for shape in shapes], strict=True)
    return call(function, *args, shape=tuple(next((size for size in sizes if size != 1), 1) for sizes in columns))


def call(function: Callable | str, *args: Any, shape: Shape | None = None, **kwargs: Any) -> Node:
    return Node("ours", function, args, kwargs, shape)


def constant(exact: Tensor, dtype: torch.dtype, device: torch.device) -> Node:
    """Probes get the exact value, and programs a copy of that dtype."""
    value = exact.to(device, dtype)
    torch._dynamo.mark_static(value)
    return Node("constant", value, shape=tuple(exact.shape), dtype=dtype, device=device, tensor=exact)


def reshaped(node: Node, shape: Sequence[Size]) -> Node:
    while node.shape != tuple(shape) and node.function == "reshape":
        node = node.args[0]
    if node.shape == (shape := tuple(shape)):
        return node
    return Node("reshape", "reshape", (node, shape), {}, shape, node.dtype, node.device)


def plain(size: Size) -> Size:
    """In one form, so that `==` compares sizes."""
    if isinstance(size, int):
        return size
    return int(size) if size.is_Integer else sympy.expand(size)


def product(sizes: Iterable[Size]) -> Size:
    return plain(math.prod(sizes))


def quotient(a: Size, b: Size) -> Size | None:
    """a / b, if that is whole for all inputs."""
    if isinstance(a, int) and isinstance(b, int):
        return None if a % b else a // b
    above, below = sympy.fraction(sympy.together(sympy.cancel(a / b)))
    return plain(above) if below == 1 else None


def nodes_in(tree: Any) -> list[Node]:
    return leaves(tree, Node)


def ancestors(nodes: Iterable[Node], stop: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """The nodes and all that they are made from, each after its operands. Those that `stop` picks are left out."""
    done: dict[Node, None] = {}
    todo = [(node, False) for node in nodes][::-1]
    while todo:
        node, is_ready = todo.pop()
        if is_ready:
            done[node] = None
        elif node not in done and not stop(node):
            todo += [(node, True), *[(operand, False) for operand in node.operands[::-1]]]
    return list(done)


def rebuilt(node: Node, replacements: dict[Node, Node], sizes: dict[Any, int]) -> Node:
    """A copy of the node's computation with some nodes replaced, for inputs of these sizes."""
    new = dict(replacements)
    for old in ancestors([node], replacements.__contains__):
        args, kwargs = mapped(lambda x: new[x] if isinstance(x, Node) else x, _arguments_at(sizes, old))
        new[old] = old if old.name in ("source", "constant") else Node(old.name, old.function, args, kwargs)
    return new[node]


def at(sizes: dict[Any, int], value: Any) -> Any:
    """The value, or if it is a size, the number that it is in a probe. `sizes` maps symbols, and large numbers too."""
    if isinstance(value, sympy.Basic):
        number = value.xreplace({symbol: sizes[symbol] for symbol in value.free_symbols})
        value = int(number) if number == int(number) else float(number)
    return sizes.get(value, value) if type(value) is int else value


def _shape_places(node: Node) -> range:
    """Which of its arguments give a shape. The others are numbers to compute with."""
    if node.name in ("ones", "zeros", "empty"):
        return range(len(node.args))
    return {"reshape": range(1, 2), "expand": range(1, 2), "full": range(1)}.get(node.name, range(0))


def _arguments_at(sizes: dict[Any, int], node: Node) -> tuple[Any, dict[str, Any]]:
    places, sized = _shape_places(node), functools.partial(at, sizes)
    return tuple(mapped(sized, x) if index in places else x for index, x in enumerate(node.args)), node.kwargs


def computes_with_a_size(node: Node) -> bool:
    numbers = [x for index, x in enumerate(node.args) if index not in _shape_places(node)]
    return bool(leaves((numbers, node.kwargs), sympy.Basic))


def is_basic(index: Any) -> bool:
    """Whether the index keeps the elements in order."""
    parts = index if isinstance(index, tuple) else (index,)
    return all(part is None or part is ... or isinstance(part, slice | int) for part in parts)


def is_random(node: Node) -> bool:
    return bool(re.search("dropout|rand|bernoulli|normal_?$|uniform|multinomial|gumbel|rrelu", node.name))


def evaluate(node: Any, given: dict[Node, Tensor], sizes: dict[Any, int]) -> Tensor:
    """On the CPU, and with float64 for every floating type, so that only formulas are compared."""

    def exact(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.detach().cpu().double() if value.is_floating_point() else value.cpu()
        if isinstance(value, torch.dtype) and value.is_floating_point:
            return torch.float64
        return torch.device("cpu") if isinstance(value, torch.device) else value

    values = dict(given)
    for step in ancestors([node], given.__contains__):
        args, kwargs = mapped(lambda x: values[x] if isinstance(x, Node) else exact(x), _arguments_at(sizes, step))
        if step.name in ("source", "constant"):
            values[step] = exact(step.tensor)
        elif isinstance(step.function, str):
            values[step] = exact(getattr(args[0], step.function)(*args[1:], **kwargs))
        else:
            values[step] = exact(step.function(*args, **kwargs))
    return values[node]


class Source:
    """The text of a Python function, and the objects that it names."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[Node, str] = {}
        self._globals: dict[str, Any] = {"math": math, "torch": torch}

    def text(self, value: Any) -> str:
        if isinstance(value, Node):
            return self._names[value]
        if isinstance(value, sympy.Basic):
            return f"({PythonPrinter().doprint(value)})"
        if type(value) in (bool, int, str, type(None), type(...)) or (type(value) is float and math.isfinite(value)):
            return repr(value)
        if type(value) is dict:
            return "{" + ", ".join(f"{self.text(key)}: {self.text(item)}" for key, item in value.items()) + "}"
        if isinstance(value, slice):
            return f"slice{self.text((value.start, value.stop, value.step))}"
        if isinstance(value, list | tuple):
            items = "".join(f"{self.text(item)}, " for item in value)
            kind = self.name(type(value)) if hasattr(value, "_make") else ""
            return f"[{items}]" if isinstance(value, list) else f"{kind}({items})"
        return self.name(value)

    def name(self, value: Any) -> str:
        self._globals[name := f"object_{id(value)}"] = value
        return name

    def add(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            args = [*map(self.text, node.args), *[f"{key}={self.text(value)}" for key, value in node.kwargs.items()]]
            if node.name in ("source", "constant"):
                self._names[node] = node.function if node.name == "source" else self.name(node.function)
            elif node.function is same:
                self._names[node] = args[0]
            else:
                target = (
                    f"{args.pop(0)}.{node.function}" if isinstance(node.function, str) else self.name(node.function)
                )
                self._names[node] = f"{node.name.rpartition('.')[2]}_{len(self.lines)}"
                self.lines.append(f"{self._names[node]} = {target}({', '.join(args)})")

    def function(self, name: str, parameters: Iterable[str], more_globals: Any = ()) -> Callable[..., Any]:
        self._globals.update(more_globals)
        text = "\n    ".join([f"def {name}({', '.join(parameters)}):", *self.lines])
        path = f"<an accelerated layer's {name} {hash(text):x}>"
        exec(compile(text, path, "exec"), self._globals)
        linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path  # for tracebacks
        return self._globals[name]
