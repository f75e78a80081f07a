"""An accelerated layer at run time: finding the plan that fits a call, or making one."""

import functools
import warnings
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import variables
from torch._dynamo.comptime import comptime
from torch.utils._pytree import tree_leaves

from .. import modes
from .rewriting import planning
from .rewriting.planning import Plan

# A recording takes a fraction of a second. A layer whose state changes at every call must not pay that every time.
_FREE_RECORDINGS, _CALLS_PER_RECORDING, _PLANS_KEPT = 16, 500, 16


@dataclass
class _History:
    plans: list[Plan] = field(default_factory=list)  # those with programs first
    calls: int = 0
    recordings: int = 0
    warned: set[str] = field(default_factory=set)


# Kept beside the layers, so that their attributes, copies and pickles hold nothing of ours.
_histories: "weakref.WeakKeyDictionary[nn.Module, _History]" = weakref.WeakKeyDictionary()
_shared: dict[type, "weakref.WeakSet[Plan]"] = {}  # by class: equal layers, copies and replicas need one recording


class _Compiled:
    """Its attributes are the plans that compiled code was made from."""

    latest = ""  # the name of the one for the call that the compiler has reached


def original_class(layer: nn.Module) -> Any:
    return vars(type(layer)).get("_original_class", type(layer))


@functools.cache
def accelerated_class(original: Any) -> type:
    """A subclass under the same name. Unlike a patched `forward`, it follows the layer into shallow copies."""

    @functools.wraps(original.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return _compiled_call(self, original, args, kwargs)
        history = _histories.get(self) or _histories.setdefault(self, _History())
        history.calls += 1
        reason: str | None
        if modes.current() == "plain ops":
            reason = "torch.func, forward-mode autograd, export and tracing take standard operations"
        else:
            for plan in history.plans:
                if (inputs := plan.arguments(self, args, kwargs)) is not None:
                    break
            else:
                plan = plan_for(self, original, args, kwargs)
                inputs = plan.arguments(self, args, kwargs)
            if (reason := plan.refusal(False, inputs)) is None:
                return plan.program(*inputs)
        result = original.forward(self, *args, **kwargs)  # first, since its own error says more than our reason
        _warn_once(self, reason)
        return result

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return blank, (original,), self.__getstate__()

    members = {
        "forward": forward,
        "__reduce_ex__": reduce,
        "_original_class": original,
        "__module__": original.__module__,
    }
    return type(original)(original.__name__, (original,), members)


def blank(original: type) -> nn.Module:
    """Pickles name this function: keep it where it is."""
    return object.__new__(accelerated_class(original))


def plan_for(layer: nn.Module, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Plan:
    history, shared = _histories.setdefault(layer, _History()), _shared.setdefault(original, weakref.WeakSet())
    known = (plan for plan in (*history.plans, *shared) if plan.arguments(layer, args, kwargs) is not None)
    if (plan := next(known, None)) is None:
        if (reason := _obstacle(layer, history, args, kwargs)) is not None:
            return Plan(lambda *call: (), note=reason)
        history.recordings += 1
        plan = planning.plan(layer, original.forward, args, kwargs)
        if plan.arguments(layer, args, kwargs) is None:
            plan = Plan(
                lambda *call: (), note="its code depends on the thread or mode that it runs in", is_lasting=True
            )
        if not plan.is_lasting:
            shared.add(plan)
    if plan not in history.plans:
        history.plans = sorted(
            [plan, *history.plans][:_PLANS_KEPT], key=lambda plan: (plan.program is None, plan.is_lasting)
        )
    return plan


def _obstacle(layer: nn.Module, history: _History, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """Why no recording can be made now. An empty reason is not worth a warning."""
    inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    if any(x.is_nested or x.layout != torch.strided or not x.numel() for x in inputs):
        return ""
    if any(nn.parameter.is_lazy(x) or (x.numel() and not modes.has_values(x)) for x in layer.parameters()):
        return "its parameters are on the meta device, sharded or not initialised"
    if any(map(modes.is_captured, inputs)):
        return "it was not called like this before the CUDA graph's capture began"
    if history.recordings >= _FREE_RECORDINGS + history.calls // _CALLS_PER_RECORDING:
        return "its settings, or sizes that its code depends on, change too often"
    return None


def forget(layer: nn.Module) -> None:
    _histories.pop(layer, None)


def _warn_once(layer: nn.Module, reason: str) -> None:
    history = _histories.setdefault(layer, _History())
    if reason and reason not in history.warned:
        history.warned.add(reason)
        warnings.warn(f"an accelerated {type(layer).__name__} runs its own, slower code: {reason}", stacklevel=2)


def _compiled_call(layer: nn.Module, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The compiler traces the plan's check as well as its program, and so compiles again when the state changes."""
    if modes.current() != "plain ops":
        comptime(_plan_while_compiling)
        plan = getattr(_Compiled, _latest())
        inputs = plan.gather(layer, args, kwargs, True)
        if inputs is not None and plan.refusal(True, inputs) is None:
            return plan.whole_program(*inputs)
    return original.forward(layer, *args, **kwargs)


def _plan_while_compiling(context: Any) -> None:
    """The compiler calls this with `_compiled_call`'s variables."""
    layer, original, args, kwargs = (
        _real(context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker())
        for name in ("layer", "original", "args", "kwargs")
    )
    plan = plan_for(layer, original, args, kwargs)
    _warn_once(layer, plan.refusal(True, plan.arguments(layer, args, kwargs)) or "")
    _Compiled.latest = f"plan_{id(plan)}"
    setattr(_Compiled, _Compiled.latest, plan)


def _real(variable: Any) -> Any:
    """The object behind one of the compiler's variables. A tensor has only the right shape, dtype and device."""
    variable = variable.realize()
    if isinstance(variable, variables.TensorVariable):
        fake = variable.as_proxy().node.meta["example_value"]
        shape = [size if isinstance(size, int) else size.node.hint for size in fake.shape]
        return torch.empty((), dtype=fake.dtype, device=fake.device, requires_grad=fake.requires_grad).expand(shape)
    if isinstance(variable, variables.ConstDictVariable):
        return {key: _real(item) for key, item in variable.keys_as_python_constant().items()}
    if isinstance(variable, variables.TupleVariable | variables.ListVariable):
        return variable.python_type()(map(_real, variable.items))
    if isinstance(variable, variables.SymNodeVariable):
        return variable.sym_num.node.hint
    return getattr(variable, "value", None)  # if this is not the object, the plan's own check fails


@modes.constant_when_compiled
def _latest() -> str:
    return _Compiled.latest
