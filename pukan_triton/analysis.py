"""Choosing the scale, and finding out why a network does not learn."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from . import fitting, modes
from .bases import BASES
from .grid import Domain, Grid
from .layer import PUKANLayer
from .table import table

CONDITION_LIMIT = 3e3
_BINS = 16  # for each spacing: rows that share a bin count as their mean
_OUTSIDE = 8  # spacings beyond the domain that have bins of their own


def scale_interval(
    num_centers: int, *, basis: str = "gaussian", x: Tensor | None = None, domain: Domain | None = None
) -> tuple[float, float]:
    """The useful scales (low, high), in grid spacings; divide by num_centers - 1 for the paper's eps.

    At `low` a profile has fallen to 1/e at the next centre. At `high` the worst input's feature matrix on x, (*, I),
    has condition number 3000. Without x, `high` is 2 for the Gaussian and comes from even points for the others.
    """
    if x is not None:
        x = torch.as_tensor(x)
        x = x.unsqueeze(1) if x.dim() == 1 else x
        if x.dim() == 0 or not x.numel() or not x.isfinite().all():
            raise ValueError("x must hold at least one row, and no NaN or infinity")
    grid = Grid.create(1 if x is None else x.shape[-1], num_centers, basis, domain=None if x is None else domain)
    low = BASES[basis].lowest_scale
    if basis == "cubic" or (x is None and basis == "gaussian"):
        return low, 1.0 if basis == "cubic" else 2.0
    points, counts = _binned(torch.linspace(0, 1, 50 * num_centers).unsqueeze(1) if x is None else x, grid)

    def too_wide(scale: float) -> Tensor:
        return _conditions(points, counts, fitting.with_scale(grid, scale)) > CONDITION_LIMIT

    if columns := too_wide(low).nonzero().flatten().tolist():
        message = f"columns {columns} of x leave centres unused at every scale: fit the domain, or use fewer centres"
        warnings.warn(message, stacklevel=2)
        return low, low
    good, bad = low, 1e3
    while bad > 1.001 * good:
        middle = math.sqrt(good * bad)
        good, bad = (good, middle) if too_wide(middle).any() else (middle, bad)
    return low, good


def _binned(x: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """x as a few weighted points for each input, (bins, I) twice, so that no later cost grows with its rows."""
    (lo, hi), last = fitting.bounds_of(grid), grid.num_centers - 1
    counts = torch.zeros((last + 2 * _OUTSIDE) * _BINS + 1, x.shape[-1], dtype=torch.float64, device="cpu")
    sums = torch.zeros_like(counts)
    for rows in x.detach().reshape(-1, x.shape[-1]).split(4096):
        rows = rows.to("cpu", torch.float64)
        bins = (((rows - lo) / (hi - lo) * last + _OUTSIDE) * _BINS).clamp(0, len(counts) - 1).long()
        counts.scatter_add_(0, bins, torch.ones_like(rows))
        sums.scatter_add_(0, bins, rows)
    return sums / counts.clamp(min=1), counts


def _conditions(points: Tensor, counts: Tensor, grid: Grid) -> Tensor:
    """Each input's condition number; infinite past 1e7, where its square is lost in float64."""
    (normal,) = fitting.gram(points, counts, fitting.features_of(grid), [], grid.num_centers)
    eigenvalues = torch.linalg.eigvalsh(normal)
    least, most = eigenvalues[:, 0], eigenvalues[:, -1]
    return torch.where(least > 1e-14 * most, (most / least).sqrt(), torch.inf)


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


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eager eval mode for a while; each submodule then gets its own mode back."""
    before = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        with modes.uncompiled():
            yield
    finally:
        for module, training in before:
            module.training = training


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
    lo, hi = (bound.to(x) for bound in fitting.bounds_of(layer.grid))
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
    condition = float(_conditions(*_binned(x, layer.grid), layer.grid).max())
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
