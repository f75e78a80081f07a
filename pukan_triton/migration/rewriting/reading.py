"""For `convert`: reading a layer's coefficients, norm and base branch from its rewritten graph."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...bases import KNOTTED
from ...bases.knotted import Bumps, Splines
from ..calls import Call
from ..readings import Reading
from ..report import Unsupported
from . import branches, graph, planning
from .graph import Node


def read(layer: nn.Module, forward: Callable, call: Call) -> Reading:
    """Raises `Unsupported` if the layer computes anything else. It must be a copy: its modes change for a while."""
    (x, *options), keywords = call
    trained = {weight for weight in layer.parameters() if weight.requires_grad}
    modes = {module: module.training for module in layer.modules()}
    try:
        layer.requires_grad_(False)  # trained centres and widths are read as they stand
        evaluated, reading = (_read(layer.train(mode), forward, call, trained) for mode in (False, True))
        batches = x.new_empty(()).expand(x.shape[0], x.shape[0] + 1, x.shape[-1])
        _, output = planning.rewritten(layer, forward, (batches, *options), keywords)
    finally:
        for weight in trained:
            weight.requires_grad_()
        for module, training in modes.items():
            module.training = training
    if not all(map(_are_equal, vars(evaluated).values(), vars(reading).values())):
        raise Unsupported("its code computes another function in eval mode")
    reading.flattens = isinstance(output, Node) and len(output.shape) == 2
    return reading


def _are_equal(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.shape == b.shape and a.allclose(b, 0, 0, equal_nan=True)
    return a is b or type(a) is type(b) is nn.Identity


def _read(layer: nn.Module, forward: Callable, call: Call, trained: set[nn.Parameter]) -> Reading:
    plan, outputs = planning.rewritten(layer, forward, *call)
    if plan.has_effects:
        raise Unsupported("its code keeps state or draws random numbers")
    if plan.program is None:
        raise Unsupported(plan.note)
    returns_tuple = isinstance(outputs, tuple) and len(outputs) == 4
    if not isinstance(y := outputs[0] if returns_tuple else outputs, Node):
        raise Unsupported("its code returns more than a tensor")
    parts = branches.addends(y)
    kernels, biases = list(filter(branches.is_kernel, parts)), [x for x in parts if branches.is_bias(x, y)]
    bases = [branch for x in parts if x.varies and (branch := branches.as_branch(x))]
    if len(kernels) != 1 or len(parts) > 1 + len(bases) + len(biases) or len(bases) + any(kernels[0].args[5:6]) > 1:
        raise Unsupported("its output is not a sum of one basis, one base branch and a bias")
    z, coefficients, knots, basis, dtype, *joined = kernels[0].args
    if not isinstance(KNOTTED[basis], Splines | Bumps):
        raise Unsupported(f"its {basis} have no range of their own to fit a grid to")

    def value(node: Node) -> Tensor:
        steps = graph.ancestors([node])
        if node.varies or any(map(graph.computes_with_a_size, steps)):
            raise Unsupported("its weights depend on its input")
        is_trained = any(source.tensor in trained for source in node.sources)
        return graph.evaluate(node, {}, {}).to(y.device, dtype, copy=True).requires_grad_(is_trained)

    norm, (base_weight, bias) = _step_to(z, layer), joined or (None, None)
    activation = base_weight and _step_to(graph.call(F.silu, z), layer)
    for base in bases:
        activation, base_weight = _step_to(base.activation, layer) or nn.Identity(), base.weight
    biases += [x for x in (bias, *[base.bias for base in bases]) if x]
    return Reading(
        layer,
        value(coefficients),
        KNOTTED[basis],
        graph.evaluate(knots, {}, {}),
        norm,
        activation,
        base_weight and value(base_weight),
        value(functools.reduce(Node.__add__, biases)).flatten() if biases else None,
        returns_tuple,
        takes_options=len(inspect.signature(forward).parameters) > 2,
    )


def _step_to(node: Node, layer: nn.Module) -> Any:
    """What makes the node from the layer's input: a module inside it, or a function of torch. None for the input."""
    if (last := branches.rows_of(node)).is_input:
        return None
    x, *others = (source for source in node.sources if source.is_input)
    held = {id(source.tensor) for source in node.sources if not source.is_input}
    steps = [
        step for step in (*list(layer.modules())[1:], last.function, getattr(torch, last.name, 0)) if callable(step)
    ]
    probe = torch.randn(x.tensor.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64, device="cpu")
    probe *= torch.logspace(-3, 6, len(probe), device="cpu").unsqueeze(1)  # far enough to meet any clamp
    expected = graph.evaluate(node, {x: probe}, dict(zip(x.shape, probe.shape, strict=True)))
    is_differentiable = all(step.name != "detach" for step in graph.ancestors([node]))
    for step in steps if is_differentiable and not others else ():
        is_module = isinstance(step, nn.Module)
        if held == set(map(id, [*step.parameters(), *step.buffers()] if is_module else [])):
            with contextlib.suppress(Exception):  # most of them take something else
                result = (copy.deepcopy(step).cpu().double() if is_module else step)(probe.clone())
                torch.testing.assert_close(result, expected, equal_nan=True)
                return step
    raise Unsupported("what comes before its basis or its base branch is not one module or function")
