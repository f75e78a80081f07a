"""Finding out why a network does not learn."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..layer import PUKANLayer
from ..modes import evaluating
from .markdown import table
from .scales import CONDITION_LIMIT, binned, conditions


@dataclass(frozen=True)
class LayerDiagnosis:
    name: str
    minimum: float
    maximum: float
    outside: float  # the share of input values outside the domain
    condition: float  # of the worst input's feature matrix
    problem: str | None  # its cause and cure


class Diagnosis(list[LayerDiagnosis]):
    """One entry for each layer that ran, in order. Prints as a table."""

    def __str__(self) -> str:
        rows = [("layer", "input range", "outside the domain", "condition number")]
        rows += [
            (d.name or "(root)", f"{d.minimum:.3g} to {d.maximum:.3g}", f"{d.outside:.1%}", f"{d.condition:.2g}")
            for d in self
        ]
        problems = [f"{d.name or '(root)'}: {d.problem}" for d in self if d.problem]
        return "\n".join([table(rows), *(problems or ["No problem found."])])

    __repr__ = __str__


def diagnose(model: nn.Module, x: Tensor) -> Diagnosis:
    """Run the model on x, leaving it unchanged, and report on what each `PUKANLayer` in it receives."""
    names = {module: name for name, module in model.named_modules() if isinstance(module, PUKANLayer)}
    seen: dict[PUKANLayer, list[Tensor]] = {}

    def record(layer: Any, args: Any, keywords: Any, output: Any) -> None:
        inputs = layer.basis_input(args[0] if args else keywords["x"])
        seen.setdefault(layer, []).append(inputs.reshape(-1, layer.in_features).clone())

    with contextlib.ExitStack() as hooks, evaluating(model), torch.no_grad():
        for layer in names:
            hooks.enter_context(layer.register_forward_hook(record, with_kwargs=True))
        model(x)
    if not seen or not x.numel():
        raise ValueError("diagnose needs a model that runs a PUKANLayer, and at least one row of x")
    return Diagnosis(
        _examine(names[layer], layer, calls[0] if len(calls) == 1 else torch.cat(calls), first=not index)
        for index, (layer, calls) in enumerate(seen.items())
    )


def _examine(name: str, layer: PUKANLayer, x: Tensor, first: bool) -> LayerDiagnosis:
    lo, hi = (bound.to(x) for bound in layer.grid.bounds())
    least, most = x.aminmax(dim=0)
    outside = float(((x < lo) | (x > hi)).count_nonzero() / x.numel())
    if not (least.isfinite().all() and most.isfinite().all()):
        cure = "clean the data" if first else "lower the learning rate, and look at the layers before"
        return LayerDiagnosis(
            name, float(least.min()), float(most.max()), outside, math.nan, f"NaN or infinite inputs: {cure}."
        )

    spacing = (hi - lo) / (layer.num_centers - 1)
    tail = 2 * layer.scale * spacing  # this far out, an edge is nearly flat
    missing = (((x < lo - tail) | (x > hi + tail)).count_nonzero(0) > len(x) / 2).nonzero().flatten().tolist()
    condition = float(conditions(*binned(x, layer.grid), layer.grid).max())
    problem = None
    if missing and (first or len(missing) > layer.in_features / 2):
        cure = "call fit_domain(x), or scale the data" if first else "widen hidden_domain, or lower the learning rate"
        which = f"{len(missing)} of {layer.in_features} inputs, such as input {missing[0]},"
        problem = f"{which} mostly miss the domain, where edges are flat: {cure}."
    elif len(x) > 1 and ((most - least) / spacing).max() < 0.25:
        cure = "call fit_domain(x)" if first else 'mend any problem above, use init="fan_in", or narrow hidden_domain'
        problem = (
            f"collapsed: no input varies by a quarter of a grid spacing, so the output is nearly constant: {cure}."
        )
    elif first and condition > CONDITION_LIMIT:
        cure = "call fit_domain(x), or lower the scale or num_centers"
        problem = f"ill-conditioned: the data cannot tell some centres apart: {cure}."
    return LayerDiagnosis(name, float(least.min()), float(most.max()), outside, condition, problem)
