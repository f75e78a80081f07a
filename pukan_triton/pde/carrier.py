"""The tensor that a model receives in a sweep: every op on it is handed to a rule, which carries its derivatives.

An op with no rule gives a value whose derivatives are lost. That matters only if the value reaches the model's output,
so a hook or an assertion may compute what it likes. An op that could hide the loss ends the sweep at once.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import modes, ops
from ..nested import leaves, mapped
from ..op_names import name_of
from .jet import Jet, NoRule
from .rules import CONSTANTS, RULES, VIEWS, spelling

_CANNOT_VARY = (bool, int, float, str, Tensor, torch.dtype, torch.device, torch.SymInt, torch.SymBool, list)
# What a compiled carrier holds in place of its values, so that no op can read them unnoticed.
_NOT_A_NUMBER = torch.tensor(float("nan"), device="cpu", requires_grad=True)


@dataclass(eq=False)
class Sweep:
    """One call of a model."""

    trainable: bool
    outer: "Sweep | None"  # the sweep that the points come from, if `derivatives` is called inside a model
    is_running: bool = True
    ended_by: str | None = None

    def end(self, cause: str) -> NoRule:
        self.ended_by = self.ended_by or cause  # kept here too, since the model may catch the exception
        return NoRule(cause)

    def is_inside(self, other: "Sweep") -> bool:
        return self is other or (self.outer is not None and self.outer.is_inside(other))


@dataclass(eq=False)
class Memory:
    """What views of one tensor share. An in-place op gives its target a new jet, which the other views do not see."""

    writes: int = 0
    has_plain_view: bool = False


@dataclass(eq=False)
class Cargo:
    sweep: Sweep
    value: Tensor
    jet: Jet | str  # or the op at which the derivatives were lost
    memory: Memory
    writes_seen: int

    def checked_jet(self) -> Jet | str:
        if self.writes_seen != self.memory.writes:
            raise self.sweep.end("an in-place change of a view")
        return self.jet


class Carrier(ops.StandIn):
    cargo: Cargo

    @classmethod
    def __torch_function__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _intercepted(op, args, kwargs or {})


class _EagerCarrier(Carrier):
    """It has no memory, so code that does not go through Python cannot read the value and drop the derivatives."""

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        cargoes = _cargoes(args, kwargs or {})
        if live := [cargo for cargo in cargoes if cargo.sweep.is_running]:
            raise live[0].sweep.end(f"`{name_of(op)}` from TorchScript, torch.func or C++")
        _refuse_to_drop_gradients(cargoes)
        return op(*mapped(_unwrapped, args), **mapped(_unwrapped, kwargs or {}))


def carry(sweep: Sweep, value: Tensor, jet: Jet | str, memory: Memory | None = None) -> Carrier:
    if torch.compiler.is_dynamo_compiling():
        # The compiler cannot trace a tensor with no memory. It would not notice a custom Function whose inputs need
        # no gradient.
        carrier = _NOT_A_NUMBER.to(value.device, value.dtype).expand(value.shape).as_subclass(Carrier)
    else:
        carrier = modes.without_memory(_EagerCarrier, value)
    return _loaded(carrier, sweep, value, jet, memory or Memory())


def _loaded(carrier: Carrier, sweep: Sweep, value: Tensor, jet: Jet | str, memory: Memory) -> Carrier:
    if isinstance(jet, Jet) and value.is_complex():
        jet = "complex numbers"
    elif isinstance(jet, Jet) and value.dtype != jet.first.dtype:  # a constant has promoted it
        jet = jet.mapped(value, jet.rows, lambda part: part.to(value.dtype))
    carrier.cargo = Cargo(sweep, value, jet, memory, memory.writes)
    carrier.training_data = ops.as_data(value) if sweep.trainable else None
    return carrier


def _cargoes(args: Any, kwargs: dict[str, Any]) -> list[Cargo]:
    return [carrier.cargo for carrier in leaves((*args, *kwargs.values()), Carrier)]


def _unwrapped(x: Any) -> Any:
    return x.cargo.value if isinstance(x, Carrier) else x


def _is_live(sweep: Sweep) -> bool:
    return sweep.is_running or modes.is_in_backward()  # checkpointing repeats a part of the model in the backward


def _value_if_left_over(x: Any) -> Any:
    """A carrier that a hook has kept stands for its value once its sweep is over."""
    return _value_if_left_over(x.cargo.value) if isinstance(x, Carrier) and not _is_live(x.cargo.sweep) else x


def _refuse_to_drop_gradients(left_over: list[Cargo]) -> None:
    if not torch.is_inference_mode_enabled() and any(cargo.value.requires_grad for cargo in left_over):
        raise RuntimeError(
            "this tensor was kept from inside `derivatives`, and its gradient would not pass through a custom "
            "Function or TorchScript: pass its .clone() instead"
        )


def _intercepted(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = name_of(op)
    if torch.compiler.is_dynamo_compiling():
        if spelling.is_method(name):
            return lambda *rest, **keywords: _call(spelling.method(name[1:]), name[1:], (args[0], *rest), keywords)
        args, kwargs = spelling.as_in_eager_mode(op, args, kwargs)
    if name.startswith(".") or name in ("dim", "size"):
        fact = op(_unwrapped(args[0]), *args[1:], **kwargs)
        if not isinstance(fact, Tensor):  # such as the shape
            return fact
    return _call(op, name, args, kwargs)


def _call(op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    cargoes = _cargoes(args, kwargs)
    if not all(_is_live(cargo.sweep) for cargo in cargoes):
        if modes.may_be_in_custom_function():
            _refuse_to_drop_gradients(cargoes)
        args, kwargs = mapped(_value_if_left_over, args), mapped(_value_if_left_over, kwargs)
        if not (cargoes := _cargoes(args, kwargs)):
            return op(*args, **kwargs)
    sweep = _innermost([cargo.sweep for cargo in cargoes])
    call, own = _Call(op, name, args, kwargs, sweep), [cargo for cargo in cargoes if cargo.sweep is sweep]
    lost = [jet for jet in [cargo.checked_jet() for cargo in own] if isinstance(jet, str)]
    if modes.may_be_in_custom_function():
        raise sweep.end("a custom autograd Function")
    if name.endswith("_") or kwargs.get("inplace"):
        return _in_place(call, lost)
    if name == "setitem" or kwargs.get("out") is not None:
        raise sweep.end("writing into a tensor")
    if name in CONSTANTS or not torch.is_grad_enabled():
        own[0].memory.has_plain_view = own[0].memory.has_plain_view or name in VIEWS
        return call.on_values()
    if not lost and (result := call.by_rule()) is not None:
        memory = own[0].memory if name in VIEWS else None
        return mapped(lambda x: carry(sweep, x.value, x, memory) if isinstance(x, Jet) else x, result)
    return _without_derivatives(call, lost[0] if lost else f"`{name}`", own[0].memory)


def _innermost(sweeps: list[Sweep]) -> Sweep:
    """Its rules take the other sweeps' carriers for constants."""
    for sweep in sweeps:
        if len(sweeps) == 1 or all(sweep.is_inside(other) for other in sweeps):
            return sweep
    errors = [sweep.end("a mix of two calls of `derivatives`") for sweep in sweeps]
    raise errors[0] if errors else NoRule("a tensor inside an unusual container")


class _Call(NamedTuple):
    op: Any
    name: str
    args: Any
    kwargs: dict[str, Any]
    sweep: Sweep

    def opened(self, part: str) -> tuple[Any, dict[str, Any]]:
        """The arguments, with that part of the cargo in place of each of this sweep's carriers."""
        needs_no_graph = self.sweep.is_running and not self.sweep.trainable

        def replaced(x: Any) -> Any:
            if isinstance(x, Carrier) and x.cargo.sweep is self.sweep:
                return getattr(x.cargo, part)
            return x.detach() if needs_no_graph and isinstance(x, Tensor) else x

        return mapped(replaced, self.args), mapped(replaced, self.kwargs)

    def on_values(self) -> Any:
        args, kwargs = self.opened("value")
        return self.op(*args, **kwargs)

    def by_rule(self) -> Any:
        """None if no rule covers the call."""
        if self.name not in RULES:
            return None
        args, kwargs = spelling.for_rule(*self.opened("jet"))
        try:
            return RULES[self.name](self.op, *args, **kwargs)
        except (NoRule, TypeError, AttributeError, IndexError, ValueError):  # if the call is wrong, the op says so
            return None


def _in_place(call: _Call, lost: list[str]) -> Carrier:
    """Give the target the jet of the same op out of place."""
    target, name, result = call.args[0] if call.args else None, call.name.removesuffix("_"), None
    if isinstance(target, Carrier) and target.cargo.sweep is call.sweep and torch.is_grad_enabled() and not lost:
        op = call.op if "inplace" in call.kwargs else getattr(Tensor, name, None)
        if op is not None and not target.cargo.memory.has_plain_view:
            result = call._replace(op=op, name=name_of(op)).by_rule()
    if not (isinstance(result, Jet) and isinstance(target, Carrier)):
        raise call.sweep.end(lost[0] if lost else f"`{name}` in place")
    before = target.cargo
    if (result.value.shape, result.value.dtype) != (before.value.shape, before.value.dtype):
        raise call.sweep.end(f"`{name}` in place")
    before.memory.writes += 1
    return _loaded(target, call.sweep, result.value, result, before.memory)


def _without_derivatives(call: _Call, cause: str, memory: Memory) -> Any:
    def marked(x: Any) -> Any:
        if isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex()):
            return carry(call.sweep, x, cause, memory)
        if not isinstance(x, _CANNOT_VARY):  # such as a NumPy array, or the None of an op with a side effect
            raise call.sweep.end(cause)
        return x

    try:
        result = call.on_values()
    except RuntimeError as error:  # `autograd.grad` needs a graph that a sweep does not build
        raise call.sweep.end(cause) from error
    return type(result)(mapped(marked, result)) if isinstance(result, tuple | list) else marked(result)
