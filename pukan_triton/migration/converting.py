"""Replace other libraries' layers with partition-of-unity layers, in a copy of the model."""

import contextlib
import copy
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .. import modes
from ..bases.knotted import Bumps
from ..fitting.least_squares import MAX_FITTED_CENTERS, features_of, on_host, relative_error
from ..grid.settings import MAX_CENTERS, checked_count
from ..modes import evaluating
from . import examples, pykan_model
from .accelerating import survey
from .calls import guessed_calls, watching
from .converted import AdaptedLayer, ConvertedLayer, refuse_old_checkpoints
from .readings import Reading
from .report import Entry, Report, Unsupported
from .search import Job, search


@torch.inference_mode(False)
def convert(
    model: nn.Module,
    example_inputs: examples.Examples | None = None,
    *,
    fresh: bool = False,
    tolerance: float = 1e-3,
    num_centers: int | None = None,
) -> tuple[nn.Module, Report]:
    """A copy of the model with partition-of-unity layers for its layers of splines or bumps.

    Args:
        model: left unchanged.
        example_inputs: keep the learned function, by fitting on these. A tensor, a tuple of arguments with equal
            rows, or a list of whole batches. A fifth is held out.
        fresh: start the new layers from a new initialisation instead.
        tolerance: the RMS error allowed in each of the model's outputs on the held-out examples, as a share of
            that output's standard deviation.
        num_centers: None is the fewest that meet the tolerance, or with `fresh` the original's number.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert takes a torch.nn.Module; got {type(model).__name__}")
    if fresh == (example_inputs is not None):
        raise ValueError("pass either example_inputs, to keep the learned function, or fresh=True, to drop it")
    if not tolerance > 0:
        raise ValueError(f"tolerance must be positive; got {tolerance}")
    if num_centers is not None:
        checked_count("num_centers", num_centers, 2, MAX_CENTERS if fresh else MAX_FITTED_CENTERS)
    fit, held_out = ([], []) if example_inputs is None else examples.split(example_inputs)

    _refuse_closures(model)
    original, report = _copy(model), Report()  # running a model can change it, so the caller's never runs
    jobs = _jobs(original, fresh, num_centers, report)
    replacements: dict[nn.Module, nn.Module] = {job.reading.layer: job.new for job in jobs}
    for module in original.modules():
        if pykan_model.is_pykan_model(module):
            own_jobs = [
                job
                for layer in module.get_submodule("act_fun").children()
                for job in jobs
                if job.reading.layer is layer
            ]
            width = fit[0][0].shape[-1] if fit and module is original else None
            replacements[module] = pykan_model.plain_network(module, own_jobs, width, fresh)
    converted = _copy(original, replacements)

    errors: dict[str, float] = {}
    if not fresh:
        with evaluating(original), evaluating(converted):
            errors = _keep_function(original, converted, jobs, fit, held_out, tolerance, num_centers, report)
    for job in jobs:
        note = (
            f"{job.new.basis}, {job.coefficients.shape[2]} → {job.new.num_centers} centres, scale {job.new.scale:.3g}"
        )
        note += ", newly initialised" if fresh else ", not reached by the examples" * (job.samples is None)
        report.entries.append(Entry(job.name, type(job.reading.layer).__name__, True, note, errors.get(job.name)))
    for old, new in {**replacements, original: converted}.items():
        refuse_old_checkpoints(new, old.state_dict())
    report.left_behind = sorted({name for old, new in replacements.items() for name in _methods(old) - _methods(new)})
    report.parameter_growth = _size(converted) / _size(original)
    return converted, report


def _refuse_closures(model: nn.Module) -> None:
    """A copy shares its functions with the original, so through such a one it would run and train the original."""
    modules = set(map(id, model.modules()))
    for name, module in model.named_modules():
        for attribute, value in vars(module).items():
            for function in filter(inspect.isfunction, tree_leaves(value) if attribute[0] != "_" else [value]):
                held = [*inspect.getclosurevars(function).nonlocals.values(), *(function.__defaults__ or ())]
                if any(id(getattr(item, "__self__", item)) in modules for item in tree_leaves(held)):
                    raise ValueError(
                        f"cannot convert: {name or 'model'}.{attribute} is a closure over the model's own modules, "
                        "which a copy would go on calling. Make it a method"
                    )


def _copy(model: nn.Module, replacements: dict[nn.Module, nn.Module] | None = None) -> Any:
    """A deep copy, with the replacements wherever their originals are referred to."""
    memo: dict[int, Any] = {id(old): new for old, new in (replacements or {}).items()}
    for module in model.modules():  # pykan caches activations that are part of a graph, which deepcopy refuses
        for value in vars(module).values():
            for item in value if isinstance(value, list | tuple) else [value]:
                if isinstance(item, Tensor) and not item.is_leaf:
                    memo[id(item)] = item.detach().clone()
    return copy.deepcopy(model, memo)


def _jobs(model: nn.Module, fresh: bool, num_centers: int | None, report: Report) -> list[Job]:
    jobs, in_pykan_model, around = [], set(), set()
    for module in filter(pykan_model.is_pykan_model, model.modules()):
        pykan_model.check_is_sum_network(module)
        in_pykan_model |= set(module.get_submodule("act_fun").children())
        around |= {module, *module.get_submodule("symbolic_fun").modules()}
    for module, entry in survey(model, ignored=around).items():
        try:
            reading = _reading(module)
        except Unsupported as reason:
            if module in in_pykan_model:
                raise ValueError(f"cannot convert the pykan layer {entry.name}: {reason}") from None
            report.entries.append(Entry(entry.name, entry.kind, False, str(reason)))
            continue
        new = _new_layer(reading, fresh, num_centers, module in in_pykan_model)
        jobs.append(Job(entry.name, reading, new, reading.coefficients.detach()))
    if not jobs:
        raise ValueError(f"convert found no layer to convert.\n{report}")
    return jobs


def _reading(layer: nn.Module) -> Reading:
    from .accelerated import original_class  # these import torch's compiler, which takes a second
    from .rewriting.reading import read

    if modes.has_hooks(layer) or "forward" in vars(layer):
        raise Unsupported("it has a hook or a patched forward")
    if any(weight.is_meta for weight in layer.parameters()):
        raise Unsupported("it is on the meta device")
    reasons = []
    for call in (call for call in guessed_calls(layer) if call[0][0].dim() == 2):
        try:
            return read(layer, original_class(layer).forward, call)
        except Unsupported as reason:
            reasons.append(reason)
    raise min(reasons, key=lambda reason: "raised" in str(reason))  # a wrong guess of its input says the least


def _new_layer(reading: Reading, fresh: bool, num_centers: int | None, in_pykan_model: bool) -> ConvertedLayer:
    coefficients, basis = reading.coefficients, reading.basis
    if not fresh and not coefficients.isfinite().all():
        raise ValueError("cannot keep a function whose weights hold NaN or infinity")
    outputs, inputs, count = coefficients.shape
    is_papers = isinstance(basis, Bumps) and reading.norm is None and reading.activation is None
    is_adapted = reading.norm is not None or reading.flattens or reading.returns_tuple or reading.takes_options
    new = (AdaptedLayer if is_adapted and not in_pykan_model else ConvertedLayer)(
        inputs,
        outputs,
        num_centers or max(count, 2),
        basis=basis.profile.name if isinstance(basis, Bumps) else "gaussian",
        domain=torch.stack(reading.usual_range(), 1),
        base_activation=reading.activation,
        bias=in_pykan_model or reading.bias is not None,
        init="paper" if is_papers and not reading.takes_options else "fan_in",
        device=coefficients.device,
        dtype=coefficients.dtype,
    )
    if isinstance(new, AdaptedLayer):
        new.layernorm, new.flattens, new.returns_tuple = reading.norm, reading.flattens, reading.returns_tuple
    new.training = reading.layer.training
    new.weight.requires_grad_(coefficients.requires_grad)
    for parameter, old in ((new.base_weight, reading.base_weight), (new.bias, reading.bias)):
        if parameter is not None and old is not None:
            parameter.requires_grad_(old.requires_grad)
            if not fresh:
                parameter.data.copy_(old)
    return new


def _keep_function(
    original: nn.Module,
    converted: nn.Module,
    jobs: list[Job],
    fit: list[examples.Batch],
    held_out: list[examples.Batch],
    tolerance: float,
    num_centers: int | None,
    report: Report,
) -> dict[str, float]:
    """Fit the jobs' layers, fill in the report's errors, and return each layer's own."""
    first_only = isinstance(converted, AdaptedLayer) and converted.returns_tuple
    with _recording(jobs) as seen:
        examples.outputs(original, fit, first_only)
    for job in jobs:
        if job.name in seen:
            job.samples = seen[job.name].T.to("cpu", torch.float32).contiguous().sort().values
    with _recording(jobs) as seen:
        expected = examples.outputs(original, held_out, first_only)
    if not all(tensor is None or tensor.isfinite().all() for tensor in (*expected, *[job.samples for job in jobs])):
        raise ValueError("the original model meets NaN or infinity on example_inputs")
    if not seen:
        raise ValueError(
            "a copy of the model calls none of its KAN layers on example_inputs; does a closure call them?"
        )
    unreached = [(job, _usual_inputs(job.reading)) for job in jobs if job.samples is None]

    def output_error() -> float:
        return max(map(examples.error_by_spread, examples.outputs(converted, held_out, first_only), expected))

    # A layer that the examples do not reach has to meet the tolerance by itself.
    search(jobs, lambda: max([output_error(), *[_edge_error(*pair) for pair in unreached]]), tolerance, num_centers)
    report.error = output_error()
    new, old = (examples.input_gradients(model, held_out, first_only) for model in (converted, original))
    report.gradient_error = None if new is None or old is None else relative_error(new, old)
    return {job.name: _edge_error(job, seen[job.name][:256]) for job in jobs if job.name in seen}


@contextlib.contextmanager
def _recording(jobs: list[Job]) -> Iterator[dict[str, Tensor]]:
    """Afterwards holds, by name, the rows that each original layer's basis received."""
    rows: dict[str, list[Tensor]] = {}
    joined: dict[str, Tensor] = {}
    by_layer = {job.reading.layer: job for job in jobs}

    def record(layer: nn.Module, args: Any, keywords: Any) -> None:
        job = by_layer[layer]
        x, *options = list(args) + list(keywords.values())
        z = job.new.basis_input(x) if all(options) else x  # FastKAN's use_layernorm
        rows.setdefault(job.name, []).append(z.detach().reshape(-1, job.new.in_features).clone())

    with watching(list(by_layer), record):
        yield joined
    joined.update({name: torch.cat(calls) for name, calls in rows.items() if sum(map(len, calls))})


def _usual_inputs(reading: Reading) -> Tensor:
    lo, hi = reading.usual_range()
    return lo + (hi - lo) * torch.rand(16, len(lo), generator=torch.Generator().manual_seed(0), device="cpu")


def _edge_error(job: Job, z: Tensor) -> float:
    """Of the part of the layer's output that was fitted."""
    z = on_host(z)
    result, expected = (
        features(z).flatten(1) @ on_host(weight).flatten(1).T
        for features, weight in (
            (features_of(job.new.grid), job.new.weight),
            (job.reading.features, job.coefficients),
        )
    )
    return relative_error(result, expected)


def _methods(module: nn.Module) -> set[str]:
    return {name for name, _ in inspect.getmembers(type(module), inspect.isfunction) if not name.startswith("_")}


def _size(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
