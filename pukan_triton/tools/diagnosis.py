"""Finding out why a network does not learn."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..basis_layer import BasisLayer
from ..grid.ranges import as_tensor
from ..modes import evaluating
from ..network import PUKAN
from . import causes
from .markdown import table
from .scales import binned, conditions


@dataclass(frozen=True)
class LayerDiagnosis:
    name: str
    minimum: float
    maximum: float
    outside: float  # the share of input values outside the domain
    condition: float  # of the worst input's feature matrix
    problem: str | None  # its cause and cure
    order: int  # the highest derivative that the basis and scale suit


class Diagnosis(list[LayerDiagnosis]):
    """One entry for each layer that ran, in order. Prints as a table."""

    def __str__(self) -> str:
        rows = [("layer", "input range", "outside the domain", "condition number", "suits derivatives to order")]
        for layer in self:
            name, span = layer.name or "(root)", f"{layer.minimum:.3g} to {layer.maximum:.3g}"
            rows.append((name, span, f"{layer.outside:.1%}", f"{layer.condition:.2g}", str(layer.order)))
        problems = [f"{layer.name or '(root)'}: {layer.problem}" for layer in self if layer.problem]
        return "\n".join([table(rows), *(problems or ["No problem found."])])

    __repr__ = __str__


def diagnose(model: nn.Module, x: Any, y: Any = None, *, order: int = 0) -> Diagnosis:
    """Run the model on x, leaving it unchanged, and report on what each of our layers and convolutions in it receives.

    Args:
        model: any module that holds our layers.
        x: its input, as a tensor, an array or a DataFrame.
        y: the targets of a regression, to check their size. Without them it is guessed from the model's output.
        order: the highest derivative in x that the loss uses.
    """
    y = y if y is None or isinstance(y, Tensor) else torch.from_numpy(np.array(y))
    names = {module: name for name, module in model.named_modules() if isinstance(module, BasisLayer)}
    hidden = {layer for module in model.modules() if isinstance(module, PUKAN) for layer in module.layers[1:]}
    if names and not isinstance(x, Tensor):
        x = as_tensor(x).to(next(iter(names)).weight)
    seen: dict[BasisLayer, list[Tensor]] = {}

    def record(layer: Any, args: Any, keywords: Any, output: Any) -> None:
        inputs = layer.basis_input(args[0] if args else keywords["x"])
        seen.setdefault(layer, []).append(inputs.reshape(-1, layer.in_features).clone())

    with contextlib.ExitStack() as hooks, evaluating(model), torch.no_grad():
        for layer in names:
            hooks.enter_context(layer.register_forward_hook(record, with_kwargs=True))
        output = model(x)
    if not seen or not x.numel():
        raise ValueError("diagnose needs a model that runs a PUKANLayer, and at least one row of x")

    report, of_targets, upstream = Diagnosis(), causes.of_targets(output, y), None
    for index, (layer, calls) in enumerate(seen.items()):
        inputs, grid = calls[0] if len(calls) == 1 else torch.cat(calls), layer.grid
        is_finite = bool(inputs.isfinite().all())
        # Bad inputs spoil every later layer, and bad targets every hidden one: only the first cause is named.
        problem = None
        if not upstream and not (index and of_targets):
            problem = upstream = causes.of_inputs(layer, inputs, not index, layer in hidden)
        if index == len(seen) - 1 and of_targets:
            problem = f"{problem} Also, {of_targets}" if problem else of_targets
        problem = problem or causes.of_scale(grid, order)
        lo, hi = (bound.to(inputs) for bound in grid.bounds())
        outside = float(((inputs < lo) | (inputs > hi)).count_nonzero() / inputs.numel())
        condition = float(conditions(*binned(inputs, grid), grid).max()) if is_finite else math.nan
        least, most = map(float, inputs.aminmax())
        report.append(LayerDiagnosis(names[layer], least, most, outside, condition, problem, causes.suited_order(grid)))
    return report
