"""Run other libraries' layers on our kernels, in place."""

import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import functional, modes, ops
from ..fitting.least_squares import relative_error
from ..grid import GridTable
from . import probe
from .readings import Reading, Unsupported, reader_for
from .report import Entry, Report
from .snapshot import Snapshot


class _Plan(NamedTuple):
    grid: GridTable
    inputs: int
    verified: probe.Verified
    error: float


# Kept beside the layers, so that their attributes, copies and pickles hold nothing of ours. A plan of None means
# that the layer in that state has to run its own code.
_plans: "weakref.WeakKeyDictionary[nn.Module, tuple[Snapshot, _Plan | None]]" = weakref.WeakKeyDictionary()


def accelerate(model: nn.Module) -> Report:
    """Run the model's PU-GKAN, FastKAN and efficient-kan layers on our kernels. Only speed and memory change.

    Each layer's code is first checked against its expected function, and checked again whenever its settings or grid
    change. A layer that fails the check runs its own code; the report says why.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate takes a torch.nn.Module; got {type(model).__name__}")
    report, swaps = Report(), []
    for name, layer in model.named_modules():
        if (reader := reader_for(layer)) is None:
            continue
        try:
            if reader.returns_tuple:
                raise Unsupported("it also returns each edge's activations; use convert")
            kind = probe.swappable_class(layer)
            plan = _new_plan(layer, reader, kind.forward)
        except Unsupported as reason:
            report.entries.append(Entry(name, reader.kind, False, str(reason)))
            continue
        swaps.append((layer, reader, plan, _accelerated_class(kind, reader)))
        report.entries.append(
            Entry(name, reader.kind, True, f"{plan.grid.basis.name}, {plan.grid.num_centers} centres", plan.error)
        )
    for layer, reader, plan, new_class in swaps:  # only now, so that a failure above leaves the model whole
        layer.__class__ = new_class
        _plans[layer] = Snapshot(layer, reader(layer, True).knots), plan
    if not swaps:
        warnings.warn(f"accelerate found no layer to swap.\n{report}", stacklevel=2)
    return report


@torch.no_grad()
def _new_plan(layer: nn.Module, reader: type[Reading], forward: Callable[..., Any]) -> _Plan:
    verified = probe.verify(layer, reader, forward, on_grid=True)
    reading = reader(layer, verified.variant)
    coefficients = reading.coefficients()
    grid = functional.table_of(reading.grid(), coefficients.shape[1], coefficients)
    return _Plan(grid, coefficients.shape[1], verified, _measured_error(reading, grid, forward))


def _on_kernels(reading: Reading, grid: GridTable, x: Tensor) -> Tensor:
    return reading.output(x, lambda z, coefficients: ops.apply(z, coefficients, grid, "auto"))


def _measured_error(reading: Reading, grid: GridTable, forward: Callable[..., Any]) -> float:
    """With the layer's real weights, dtype and device."""
    with probe.isolated(reading.knots.device), torch.no_grad():
        x = probe.probe_inputs(reading, torch.Generator().manual_seed(1), far=False).to(reading.coefficients())
        error = relative_error(_on_kernels(reading, grid, x), forward(reading.layer, x))
    if error > max(1e-2, 32 * torch.finfo(x.dtype).eps):  # far above the rounding of TF32 and of the half types
        raise Unsupported(f"in {x.dtype} its code computes another function (off by {error:.1e})")
    return error


def _plan_for(layer: nn.Module, reader: type[Reading], forward: Callable[..., Any], x: Any) -> _Plan | None:
    """The plan for this call, or None to run the layer's own code, errors and all."""
    # A traced graph could not notice a later change of grid, and DataParallel makes new replicas for every call.
    if not isinstance(x, Tensor) or modes.current(x) != "eager" or hasattr(layer, "_is_replica") or not x.numel():
        return None
    knots = getattr(reader(layer, True), "knots", None)
    if knots is None or x.is_meta or (x.dtype != knots.dtype and modes.autocast_dtype(x) is None):
        return None
    snapshot, plan = _plans.get(layer, (None, None))
    if modes.is_captured(x):  # comparing grids would wait for the GPU
        return None
    if snapshot is None or not snapshot.matches(layer, knots):
        try:
            plan = _new_plan(layer, reader, forward)
        except Unsupported:
            plan = None
        _plans[layer] = Snapshot(layer, knots), plan
    return plan if plan and x.dim() in plan.verified.ranks and x.shape[-1] == plan.inputs else None


@functools.cache
def _accelerated_class(original: Any, reader: type[Reading]) -> type:
    """A subclass under the same name. Unlike a patched `forward`, it follows the layer into shallow copies."""

    @functools.wraps(original.forward)
    def forward(self: nn.Module, *args: Any, **keywords: Any) -> Any:
        plan = _plan_for(self, reader, original.forward, args[0]) if len(args) == 1 and not keywords else None
        if plan is None:
            return original.forward(self, *args, **keywords)
        return _on_kernels(reader(self, plan.verified.variant), plan.grid, args[0])

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (original, reader), self.__getstate__()

    members = {
        "forward": forward,
        "__reduce_ex__": reduce,
        "_original_class": original,
        "__module__": original.__module__,
    }
    return type(original)(original.__name__, (original,), members)


def _blank(original: type, reader: type[Reading]) -> nn.Module:
    """Pickles name this function: keep it where it is."""
    return object.__new__(_accelerated_class(original, reader))
