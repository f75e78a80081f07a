"""Run other libraries' layers on our kernels, in place: finding them, and reporting on each."""

import re
import warnings
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrize

from ..basis_layer import BasisLayer
from . import examples
from .calls import Call, guessed_calls, seen_calls
from .report import Entry, Report

_KAN_LIKE_NAME = re.compile("KA[A-Z]?N|Kan(?![a-z])|Kolmogorov|^KAT")


def accelerate(model: nn.Module, example_inputs: examples.Examples | None = None) -> Report:
    """Run the model's KAN layers on our kernels, whichever library they come from. Only speed and memory change.

    A layer is known by what its code computes: a basis of each input, summed against a weight. That part is replaced,
    and the rest stays the layer's own. Parameters, optimisers and checkpoints are not touched.

    Args:
        model: changed in place.
        example_inputs: a tensor, a tuple of arguments, or a list of such batches. The model is run on them in eval
            mode, to see how each layer is called. Without them, a layer's input is guessed from its sizes.

    Returns:
        A report of each layer that was swapped, and of each KAN-like one that was not, with the reason.
    """
    from . import accelerated  # it imports torch's compiler, which takes a second

    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate takes a torch.nn.Module; got {type(model).__name__}")
    entries = survey(model, example_inputs)
    report = Report(list(entries.values()))
    for module, entry in entries.items():  # only now, so that a failure above leaves the model whole
        if entry.swapped:
            module.__class__ = accelerated.accelerated_class(accelerated.original_class(module))
    if not report.swapped:
        warnings.warn(f"accelerate found no layer to swap.\n{report}", stacklevel=2)
    return report


def survey(
    model: nn.Module, example_inputs: examples.Examples | None = None, ignored: Collection[nn.Module] = ()
) -> dict[nn.Module, Entry]:
    """The model's KAN layers and KAN-like ones, each with what `accelerate` would do to it."""
    modules = {
        module: name for name, module in model.named_modules() if _is_candidate(module) and module not in ignored
    }
    seen = {} if example_inputs is None else seen_calls(model, list(modules), examples.batches(example_inputs))
    entries: dict[nn.Module, Entry] = {}
    unexplained: set[nn.Module] = set()  # listed for their names alone, so a module around them may still be served

    for module in sorted(modules, key=lambda module: len(list(module.modules()))):  # the innermost first
        inner = [child for child in module.modules() if child in entries]
        layers = [child for child in inner if child not in unexplained]
        own = _own_weights(module, inner, modules) if layers else set()
        if layers and not own:
            continue
        plan = _best_plan(module, [seen[module]] if module in seen else guessed_calls(module))
        if layers and own.isdisjoint(plan.weights):
            continue
        if not plan.has_basis:
            if inner or not _looks_like_a_kan(module):
                continue
            unexplained.add(module)
        elif not layers or (plan.program and not _obstacle(module)):  # its plan covers the modules inside it
            entries = {other: entry for other, entry in entries.items() if other not in inner}
        reason = _obstacle(module) if plan.program else plan.note
        if not plan.has_run and module not in seen:
            reason = f"pass example_inputs: on an input guessed from its sizes, {plan.note}"
        entries[module] = Entry(modules[module], type(module).__name__, not reason, reason or plan.note, plan.error)
    return {module: entries[module] for module in modules if module in entries}


def _is_candidate(module: nn.Module) -> bool:
    """It has weights, and it or a module inside it has code from neither torch nor this package."""
    if isinstance(module, torch.jit.ScriptModule):
        return False
    in_python = [inner for inner in module.modules() if not isinstance(inner, torch.jit.ScriptModule)]
    homes = {inner: getattr(type(inner).forward, "__module__", None) or "" for inner in in_python}
    foreign = [inner for inner, home in homes.items() if not home.startswith(("torch.", "pukan_triton."))]
    is_callable = type(module).forward is not nn.Module.forward and not isinstance(module, BasisLayer)
    is_wrapper = module not in foreign and not isinstance(module, nn.Sequential)
    return bool(foreign) and is_callable and not is_wrapper and next(module.parameters(), None) is not None


def _own_weights(module: nn.Module, layers: list[nn.Module], candidates: Collection[nn.Module]) -> set[str]:
    """The names of the matrices that a basis of its own could be summed against, beside the layers inside it."""
    holders = [x for x in module.modules() if x in candidates and x is not module and set(layers) & set(x.modules())]
    if set(holders) - set(layers):  # it is a model around blocks, and slow to record
        return set()
    theirs = {weight for layer in layers for weight in layer.parameters()}
    return {name for name, x in module.named_parameters() if x not in theirs and not is_lazy(x) and x.dim() > 1}


def _looks_like_a_kan(module: nn.Module) -> bool:
    """By its name, or by a weight for each edge and feature. It decides only whether a skipped module is listed."""
    has_edges = any(x.dim() == 3 and min(x.shape) > 1 for x in module.parameters(recurse=False) if not is_lazy(x))
    return has_edges or any(_KAN_LIKE_NAME.search(kind.__name__) for kind in type(module).__mro__)


def _best_plan(module: nn.Module, calls: Iterable[Call]) -> Any:
    """That of the first call that the module's code accepts; or else of the first of all, which is the likeliest."""
    from . import accelerated

    refused = []
    for args, kwargs in calls:
        accelerated.forget(module)
        if (plan := accelerated.plan_for(module, accelerated.original_class(module), args, kwargs)).has_run:
            return plan
        refused.append(plan)
    return refused[0]


def _obstacle(module: nn.Module) -> str | None:
    """Why a change of class would not do."""
    from . import accelerated

    if "forward" in vars(module):
        return "its forward has been replaced on the instance"
    if parametrize.is_parametrized(module):
        return "it is parametrized, which takes a class of its own"
    try:
        accelerated.accelerated_class(accelerated.original_class(module))
    except Exception as error:  # from a registry of subclasses, say
        return f"its class refuses a subclass: {error}"
    return None


def _blank(original: type, reader: type) -> nn.Module:
    """Earlier pickles name this function, and a class from `readings`: keep both where they are."""
    from . import accelerated

    return accelerated.blank(original)
