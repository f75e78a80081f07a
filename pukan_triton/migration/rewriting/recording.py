"""A call of a layer as a graph. The layer's code runs on fake tensors, whose sizes are symbols."""

import contextlib
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.overrides import TorchFunctionMode

from ...nested import leaves, mapped
from ...op_names import name_of, python_operator
from ..report import Unsupported
from . import runtime
from .graph import ARITHMETIC, SMOOTH, Node, is_basic, plain, product
from .observing import Observer

_FACTS = {"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "len", "dtype", "device", "layout", "to"}
_FACTS |= {"is_cuda", "is_cpu", "is_sparse", "is_nested", "is_floating_point", "is_complex", "requires_grad"}
_PERMUTATIONS = {"transpose", "movedim", "t", "T", "mT"}
_FILLS = {"ones_like": 1, "zeros_like": 0, "empty_like": 0, "new_ones": 1, "new_zeros": 0, "new_empty": 0}
_MOST_NODES = 5000  # recording takes up to a millisecond for each
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class _FakeMode(FakeTensorMode):
    # With no GPU, torch 2.11 would register a stand-in for CUDA that dies with the thread, and crash on its next use.
    avoid_device_init = False


class Recorder(TorchFunctionMode):
    """The code is handed the real tensors, and each is exchanged for its fake as an operation takes it."""

    def __init__(self, observer: Observer, fixed_sizes: set[int]) -> None:
        super().__init__()
        self.observer, self.state, self._fixed_sizes = observer, observer.state, fixed_sizes
        self.shapes = ShapeEnv(duck_shape=False, allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        self.fake_mode = _FakeMode(shape_env=self.shapes, allow_fallback_kernels=False)
        self.nodes: list[Node] = []
        self.symbols: dict[str, Any] = {}  # by the expression that reads each from the inputs
        self.names: dict[str, Any] = {}  # the same as SymPy's symbols
        self.changed: list[Node] = []  # sources that are changed in place
        self.reads_requires_grad = False
        self._sources: list[tuple[Tensor, Node]] = []
        self._fakes: dict[int, Tensor] = {}  # of the real tensors
        self._current: dict[int, tuple[Tensor, Node | None]] = {}  # each fake's value. None once a view changed it

    def __enter__(self) -> "Recorder":
        self._modes = torch.is_grad_enabled(), _autocast_state()
        return super().__enter__()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self.observer.switched(on=False):
            try:
                result = self._record(function, *mapped(self.fake_of, (args, kwargs or {})))
                # `self.weight = self.weight.to(device)` needs the real parameter back.
                return args[0] if args and result is self._fakes.get(id(args[0]), self) else result
            except (DataDependentOutputException, DynamicOutputShapeException):
                refusal = Unsupported("its code depends on the values in a tensor")
            except Unsupported as error:
                refusal = error
            self.observer.refusal = self.observer.refusal or refusal
            raise refusal

    def fake_of(self, tensor: Any) -> Any:
        if not isinstance(tensor, Tensor) or id(tensor) in self._current:
            return tensor
        if id(tensor) not in self.state.variables:
            raise Unsupported("its code uses a tensor that neither it nor the layer's state explains")
        if id(tensor) not in self._fakes:
            self._fakes[id(tensor)] = self._new_source(tensor)
        return self._fakes[id(tensor)]

    def node_of(self, value: Any) -> Any:
        if isinstance(value, _SYMBOLIC):
            return value.node.expr
        if not isinstance(value, Tensor):
            return value
        if (node := self._current[id(self.fake_of(value))][1]) is None:
            raise Unsupported("its code changes a tensor in place through a view")
        return node

    def settled(self, value: Any) -> Any:
        """A size, with what the whole call has shown about it."""
        return plain(self.shapes.replace(value)) if hasattr(value, "free_symbols") else value

    def _new_source(self, tensor: Tensor) -> Tensor:
        variable, is_input = self.state.variables[id(tensor)], id(tensor) in self.state.inputs
        shape, source = list(tensor.shape), self.state.source
        self.state.require(f"{variable}.dtype == {tensor.dtype} and {variable}.device == {source.name(tensor.device)}")
        if is_input:
            self.state.require(f"{variable}.dim() == {len(shape)}")
            for axis, size in enumerate(shape):
                shape[axis] = self._size_of_input(f"{variable}.shape[{axis}]", size, axis)
        else:
            self.state.require(
                f"{variable}.shape == {tuple(shape)} and {variable}.requires_grad == {tensor.requires_grad}"
            )
        fake = torch.empty(shape, dtype=tensor.dtype, device=tensor.device, requires_grad=tensor.requires_grad)
        self._sources.append((fake, self._name(fake, Node("source", variable, is_input=is_input, tensor=tensor))))
        return fake

    def _size_of_input(self, path: str, size: int, axis: int) -> Any:
        if size < 2 or (axis and size in self._fixed_sizes):  # a width would be fixed soon anyway, and symbols are slow
            self.state.require(f"{path} == {size}")
            return size
        symbol = self.shapes.create_symbol(size, ConstantSource(f"size_{len(self.symbols)}"), DimDynamic.DYNAMIC)
        self.names[path] = symbol
        self.symbols[path] = self.shapes.create_symintnode(symbol, hint=size)
        return self.symbols[path]

    def _name(self, fake: Tensor, node: Node) -> Node:
        node.shape, node.dtype, node.device = tuple(map(self.node_of, fake.shape)), fake.dtype, fake.device
        self._current[id(fake)] = fake, node
        self.nodes.append(node)
        if len(self.nodes) > _MOST_NODES:
            raise Unsupported("its code loops over edges or features in thousands of operations", lasting=True)
        return node

    def _record(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, target, operands = _canonical(function, args)
        tensors = leaves((args, kwargs), Tensor)
        versions = [tensor._version for tensor in tensors]
        # torch 2.11's `matmul` takes symbolic batches only in its Python form.
        with enable_python_dispatcher() if name == "matmul" else contextlib.nullcontext():
            result = function(*args, **kwargs)
        written = [tensor for tensor, version in zip(tensors, versions, strict=True) if tensor._version != version]
        results = leaves(result, Tensor)
        if not results and not written:
            self.reads_requires_grad |= name == "requires_grad"
            # Setting an attribute to a parameter checks that it has no history.
            is_fact = name in _FACTS or (name == "grad_fn" and isinstance(self.node_of(args[0]).tensor, nn.Parameter))
            if tensors and not is_fact:
                raise Unsupported(f"its code uses a tensor's {name}")
            return result

        operands, kwargs = mapped(self.node_of, (operands, kwargs))
        if _autocast_state() != self._modes[1] or torch.is_grad_enabled() > self._modes[0]:
            raise Unsupported("its code switches autocast, or switches gradients on")
        if torch.is_grad_enabled() < self._modes[0]:
            if written:
                raise Unsupported("its code changes a tensor in place under no_grad")
            operands, kwargs = mapped(self._detached, (operands, kwargs))
        node = Node(name, target, tuple(operands), kwargs)
        if written or name.endswith("_"):
            self._record_change(node, written, args[0])
        elif not isinstance(result, Tensor):
            if len(results) != len(result):
                raise Unsupported(f"its code calls {name}, whose result is not made of tensors alone")
            self.nodes.append(node)
            for index, item in enumerate(results):
                self._name(item, Node("item", operator.getitem, (node, index)))
        elif not (tensors and result is tensors[0] and name in ("to", "dropout")):  # these did nothing
            self._name(result, self._simplified(node, function, result))
        return result

    def _detached(self, value: Any) -> Any:
        if not isinstance(value, Node):
            return value
        self.nodes.append(Node("detach", "detach", (value,), {}, value.shape, value.dtype, value.device))
        return self.nodes[-1]

    def _record_change(self, node: Node, written: list[Tensor], first: Tensor) -> None:
        """An operation in place becomes one that makes a new tensor."""
        if not written or written[0] is not first:
            raise Unsupported(f"its code uses {node.name} in place")
        target, name = node.args[0], node.name.removesuffix("_")
        for key, (fake, _) in self._current.items():
            if _shares_memory(fake, first):
                self._current[key] = fake, None
        self.changed += [source for fake, source in self._sources if _shares_memory(fake, first)]
        if target.name == "source":
            node.name = "change"
        elif name == "setitem":
            node = Node("with_item", runtime.with_item, node.args)
        elif "inplace" in node.kwargs:
            node.kwargs["inplace"] = False
        elif name in ARITHMETIC | SMOOTH and all(operand.dtype == target.dtype for operand in node.operands):
            node = self._simplified(Node(name, name, node.args, node.kwargs), None, first)
        elif name in ARITHMETIC:
            mixed = self._name(first, Node(name, name, node.args, node.kwargs))
            node = Node("to", "to", (mixed,), {"dtype": target.dtype})
        else:
            copy = self._name(first, Node("clone", "clone", (target,)))
            node = Node(node.name, node.function, (copy, *node.args[1:]), node.kwargs)
        self._name(first, node)

    def _simplified(self, node: Node, function: Any, result: Tensor) -> Node:
        """One form for each way of moving values, and no dependence on a tensor that only lends its shape or dtype."""
        shape, kind = tuple(map(self.node_of, result.shape)), {"dtype": result.dtype, "device": result.device}
        if node.name in _FILLS and "requires_grad" not in node.kwargs:
            return Node("full", torch.full, (shape, _FILLS[node.name]), kind)
        if not (node.args and isinstance(first := node.args[0], Node)):
            return node
        if node.name == "reshape" and result.dtype != first.dtype:
            raise Unsupported("its code views a tensor as another dtype")
        is_whole = node.name == "getitem" and is_basic(node.args[1]) and product(shape) == first.size
        if node.name == "reshape" or is_whole:
            return Node("reshape", "reshape", (first, shape))
        pairs = zip(reversed(first.shape or ()), reversed(shape), strict=False)
        if node.name == "expand" or (node.name == "repeat" and all(old in (1, new) for old, new in pairs)):
            return Node("expand", "expand", (first, shape))
        if node.name == "to" and not node.kwargs.keys() & {"memory_format", "copy"}:
            return Node("to" if result.is_floating_point() else "rounding", "to", (first,), kind)
        if node.name in ("addmm", "baddbmm") and not node.kwargs and first.dtype == result.dtype:
            self.nodes.append(Node("matmul", torch.matmul, node.args[1:], {}, shape, result.dtype, result.device))
            return Node("add", operator.add, (self.nodes[-1], first))
        if node.name == "permute":
            sizes = range(2, 2 + len(shape))
            moved = function(torch.empty(*sizes, device="meta"), *node.args[1:], **node.kwargs) if shape else result
            return Node("permute", "permute", (first, tuple(map(sizes.index, moved.shape))))
        if node.name in SMOOTH | {"clamp", "pow", "square"} and first.name == "expand" and node.operands == [first]:
            narrow = first.args[0]  # do it before the values are repeated
            early = Node(
                node.name,
                node.function,
                (narrow, *node.args[1:]),
                node.kwargs,
                narrow.shape,
                result.dtype,
                result.device,
            )
            self.nodes.append(early)
            return Node("expand", "expand", (early, shape))
        return node


def _canonical(function: Any, args: Any) -> tuple[str, Callable | str, Any]:
    """An operation's name, what to call to repeat it, and with which arguments."""
    name, spelling = name_of(function), function.__name__
    name = "permute" if name.removeprefix(".") in _PERMUTATIONS else name.removeprefix(".")
    if spelling == "__get__":  # a property
        return name, getattr, (*args, getattr(function.__self__, "__name__", "property"))
    if spelling.startswith("__r") and (reflected := python_operator(spelling[3:-2])):
        return name[1:], reflected, args[::-1]
    if spelling.startswith("__"):
        return name, python_operator(spelling[2:-2]) or spelling, args
    if spelling == "pow":  # `2 ** x` and `x ** 2` are both called so
        return name, operator.pow if len(args) == 2 else function, args
    is_method = getattr(Tensor, spelling, None) is function or hasattr(function, "__objclass__")
    return name, spelling if is_method else function, args


def _shares_memory(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage()._cdata == b.untyped_storage()._cdata


def _autocast_state() -> list[Any]:
    return [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")]
