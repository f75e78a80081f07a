"""The Python state that a call of a layer can read, as a function that checks that it is still the same.

Code reaches state by name. So from the layer, its arguments and the code's globals, every attribute that the code names
is followed, and every item of a container. The checks hold paths and no objects, so that equal layers can share them.
"""

import enum
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ... import modes
from ..report import Unsupported
from .graph import Source

# These libraries hold no state that a layer's function could depend on, but for what `observing` handles.
TRUSTED = {"torch", "math", "builtins", "operator", "numpy", "einops", "sympy", "typing", "abc", "warnings"}
TRUSTED |= {"functools", "itertools", "contextlib", "collections"}
_VALUES = (bool, int, float, complex, str, bytes, range, slice, frozenset, torch.Size, torch.device, np.generic)
_SINGLETONS = (type(None), type(...), enum.Enum, torch.dtype, torch.memory_format, torch.layout)
_MODULE_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"} | {"_compiled_call_impl"}
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_READ_ANY_NAME = {"getattr", "hasattr", "vars", "__dict__"}
_MOST_CHECKS = 3000
_ABSENT = object()


def is_trusted(module_name: str | None) -> bool:
    return str(module_name).partition(".")[0].lstrip("_") in TRUSTED


def is_module_code(module_name: str) -> bool:
    """Whether it is code of one of torch's own layers, which reads attributes as a user's does."""
    is_layer = module_name.startswith(("torch.nn.modules.", "torch.nn.utils.parametri"))
    return is_layer and module_name != nn.Module.__module__


class Store(NamedTuple):
    """An attribute of a module that the call sets."""

    module: str  # its variable
    name: str
    before: Any
    value: Any


class State:
    def __init__(self, layer: nn.Module) -> None:
        self.source = Source()
        self.variables: dict[int, str] = {}  # of the tensors and objects that were found, by id
        self.inputs: set[int] = set()  # the tensors that came with the call
        self.names = {"forward", "__call__", "__getitem__", "__iter__", "__len__"}
        self._quoted: set[str] = set()  # names in strings, which `hasattr` may ask about
        self._layer = layer
        self._holders: list[tuple[str, Any, set[str]]] = []  # of attributes, with the names that were looked for
        self._undo: list[Callable[[], Iterable[Store | str]]] = []
        self._found: list[Any] = []  # kept alive, so that their ids stay their own

    def begin(self, forward: Callable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._see("args", args, is_input=True)
        self._see("kwargs", kwargs, is_input=True)
        self._see("layer", self._layer)
        owner = next(kind for kind in type(self._layer).__mro__ if getattr(kind, "forward", None) is forward)
        self._see(f"{self.source.name(owner)}.forward", forward)

    def require(self, condition: str) -> None:
        self.source.lines.append(f"if not ({condition}): return None")

    def will_run(self, code: types.CodeType, scope: dict[str, Any], variables: set[str], imports: set[str]) -> None:
        """Take in what this code could read, before it runs. `variables` are the globals that it uses."""
        module = sys.modules.get(scope.get("__name__", ""))
        home = self.source.name(module if getattr(module, "__dict__", None) is scope else scope)
        for name in sorted(variables & scope.keys()):
            self._see(
                f"{home}.{name}" if getattr(module, "__dict__", None) is scope else f"{home}[{name!r}]", scope[name]
            )
        self._keep_entries(scope, "a global variable", variables)
        for name in imports & sys.modules.keys():
            self._see(self.source.name(sys.modules[name]), sys.modules[name])
        self.names |= set(code.co_names)
        if _READ_ANY_NAME.intersection(code.co_names):
            self._quoted |= {name for name in code.co_consts if isinstance(name, str) and name.isidentifier()}
        for holder in self._holders:  # the list grows meanwhile
            self._see_attributes(*holder)

    def restore(self) -> list[Store | str]:
        """Undo what the call changed. Returns its stores into modules, and a description of each other change."""
        return [change for undo in self._undo for change in undo()]

    def _see(self, path: str, value: Any, is_input: bool = False) -> None:
        if len(self.source.lines) > _MOST_CHECKS:
            raise Unsupported("its code reads more Python state than can be checked at each call", lasting=True)
        if isinstance(value, _VALUES):
            same = f"{path} == {self.source.text(value)}" if value == value else f"{path} != {path}"
            return self.require(f"type({path}) is {self.source.name(type(value))} and {same}")
        if isinstance(value, _SINGLETONS) or _is_fixed(value):
            return self.require(f"{path} is {self.source.name(value)}")
        if id(value) in self.variables and not isinstance(value, tuple):
            return self.require(f"{path} is {self.variables[id(value)]}")
        self.variables[id(value)] = variable = f"found_{len(self._found)}"
        self._found.append(value)
        self.source.lines.append(f"{variable} = {path}")
        if isinstance(value, Tensor):  # `recording` adds its shape if it is used
            self.inputs |= {id(value)} if is_input else set()
            return self.require(f"isinstance({variable}, torch.Tensor)")
        if isinstance(value, type | types.ModuleType):
            self.require(f"{variable} is {self.source.name(value)}")
        elif isinstance(value, types.FunctionType):
            self.require(f"{variable}.__code__ is {self.source.name(value.__code__)}")
        elif not isinstance(value, types.MethodType) and value is not self._layer:  # plans are kept by its class
            self.require(f"type({variable}) is {self.source.name(type(value))}")
        self._see_inside(variable, value, is_input)

    def _see_inside(self, variable: str, value: Any, is_input: bool) -> None:
        if isinstance(value, list | tuple | dict):
            keys = list(value) if isinstance(value, dict) else range(len(value))
            self.require(
                f"list({variable}) == {self.source.text(keys)}"
                if isinstance(keys, list) and keys
                else f"len({variable}) == {len(keys)}"
            )
            self._keep_contents(value)
            for key in keys:
                self._see(f"{variable}[{self.source.text(key)}]", value[key], is_input)
        elif isinstance(value, set):
            self.require(f"{variable} == {self.source.name(set(value))}")
            self._keep_contents(value)
        elif isinstance(value, types.FunctionType):
            self._see_function(variable, value)
        elif parts := _parts(value):
            if hasattr(type(value), "cache_info"):
                self._keep_fakes_out(value)
            for name in parts:
                self._see(f"{variable}.{name}", getattr(value, name))
        elif hasattr(value, "__dict__") or hasattr(value, "__slots__"):
            self._see_holder(variable, value)
        else:
            raise Unsupported(
                f"its code reads a {type(value).__name__}, whose changes cannot be followed", lasting=True
            )

    def _see_function(self, variable: str, function: Any) -> None:
        for name in ("__defaults__", "__kwdefaults__"):
            if defaults := getattr(function, name):
                self._see(f"{variable}.{name}", defaults)
        for index, cell in enumerate(function.__closure__ or ()):
            self._keep_attribute(cell, "cell_contents")
            self._see(f"{variable}.__closure__[{index}].cell_contents", cell.cell_contents)

    def _see_holder(self, variable: str, holder: Any) -> None:
        if isinstance(holder, nn.Module):
            self._see_module(variable, holder)
        elif not isinstance(holder, type | types.ModuleType) and hasattr(holder, "__dict__"):
            self._keep_entries(vars(holder), f"a {type(holder).__name__}")
        self._holders.append((variable, holder, set()))
        self._see_attributes(*self._holders[-1])

    def _see_module(self, variable: str, module: nn.Module) -> None:
        # An attribute that is added later may hide a method, or end an AttributeError.
        self.require(f"is_compiled or len({variable}.__dict__) == {len(vars(module))}")
        if module is not self._layer:  # its own hooks run around our program as they did around its code
            has_hooks, global_hooks = modes.has_hooks(module), "torch.nn.modules.module._has_any_global_hook()"
            hooks = " or ".join([*[f"{variable}.{name}" for name in _HOOKS], global_hooks])
            self.require(hooks if has_hooks else f"not ({hooks})")
            if has_hooks:
                raise Unsupported(f"its {type(module).__name__} has a hook, or there are global hooks")
        for entries in (vars(module), module._buffers, module._parameters):
            self._keep_entries(entries, "", module=variable)
        for registry in _REGISTRIES:
            if entries := getattr(module, registry):
                self.require(f"len({variable}.{registry}) == {len(entries)}")
            for name, item in entries.items():
                self._see(f"{variable}.{registry}[{name!r}]", item)

    def _see_attributes(self, variable: str, holder: Any, looked_for: set[str]) -> None:
        own, is_instance = getattr(holder, "__dict__", {}), not isinstance(holder, type | types.ModuleType)
        reads_any = is_instance and bool(self.names & _READ_ANY_NAME)
        names = self.names | self._quoted | {name for name in own if reads_any and name.isidentifier()}
        classes = holder.__mro__ if isinstance(holder, type) else type(holder).__mro__
        for name in sorted(names - looked_for - _MODULE_BOOKKEEPING):
            looked_for.add(name)
            if name in own and not isinstance(holder, type):
                self._see(f"{variable}.{name}", own[name])
                continue
            if holder is self._layer and name == "forward":
                continue
            owners = [kind for kind in classes if name in vars(kind)]
            for kind in owners:  # all of them, because of `super()`
                if not _is_fixed(kind):
                    self._see_member(variable, holder, kind, name)
            # The compiler cannot count attributes, so it is asked about those that would matter if they were added.
            if owners and inspect.isfunction(method := vars(owners[0])[name]) and not _is_fixed(method):
                self.require(f"not is_compiled or {variable}.{name}.__code__ is {self.source.name(method.__code__)}")
            elif not owners and name in self._quoted and isinstance(holder, nn.Module) and not hasattr(holder, name):
                self.require(f"not is_compiled or not hasattr({variable}, {name!r})")

    def _see_member(self, variable: str, holder: Any, kind: type, name: str) -> None:
        member = vars(kind)[name]
        if name.startswith("__") and not inspect.isfunction(member):  # Python's own, such as `__dict__`
            return
        if isinstance(member, types.MemberDescriptorType):  # a slot
            self._keep_attribute(holder, name)
            self._see(f"{variable}.{name}", getattr(holder, name))
        elif hasattr(member, "__get__"):
            self._see(f"{self.source.name(kind)}.{name}", getattr(kind, name))
        else:
            self._keep_attribute(kind, name)
            self._see(f"{variable}.{name}", getattr(holder, name))

    def _keep_entries(
        self, entries: dict[str, Any], what: str, names: set[str] | None = None, module: str = ""
    ) -> None:
        before = dict(entries) if names is None else {name: entries[name] for name in names & entries.keys()}

        def undo() -> Iterable[Store | str]:
            for name in list({**before, **entries} if names is None else names):
                old, new = before.get(name, _ABSENT), entries.get(name, _ABSENT)
                if old is not new:
                    entries.pop(name) if old is _ABSENT else entries.update({name: old})
                    yield Store(module, name, old, new) if module and new is not _ABSENT else what or "a module"

        self._undo.append(undo)

    def _keep_contents(self, container: Any) -> None:
        def contents() -> list[Any]:
            return [*container, *container.values()] if isinstance(container, Mapping) else list(container)

        before, copy = contents(), (dict if isinstance(container, dict) else list)(container)

        def undo() -> Iterable[str]:
            if list(map(id, contents())) != list(map(id, before)):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(copy)
                yield f"a {type(container).__name__}"

        self._undo.append(undo)

    def _keep_fakes_out(self, cached: Any) -> None:
        misses = cached.cache_info().misses

        def undo() -> Iterable[str]:
            if cached.cache_info().misses != misses:
                cached.cache_clear()
            return ()

        self._undo.append(undo)

    def _keep_attribute(self, holder: Any, name: str) -> None:
        before = getattr(holder, name)

        def undo() -> Iterable[str]:
            if getattr(holder, name) is not before:
                setattr(holder, name, before)
                yield "a variable outside the layer"

        self._undo.append(undo)


def _is_fixed(value: Any) -> bool:
    """Whether it is known by its identity alone: a module, class or function of a trusted library, or written in C."""
    if isinstance(value, types.ModuleType):
        return is_trusted(value.__name__)
    if isinstance(value, types.FunctionType):  # a decorator of torch's may wrap a user's function
        return is_trusted(value.__globals__.get("__name__")) and not (
            value.__closure__ and hasattr(value, "__wrapped__") and not is_trusted(value.__module__)
        )
    if isinstance(value, type):
        return is_trusted(value.__module__) or getattr(value, "__flags__", 0) & 256 != 0  # an immutable type
    is_in_c = isinstance(value, types.BuiltinFunctionType | types.MethodDescriptorType | np.ufunc)
    return is_in_c and not isinstance(getattr(value, "__self__", None), list | dict | set)


def _parts(value: Any) -> tuple[str, ...]:
    """The attributes that make up a wrapper."""
    if isinstance(value, types.MethodType):
        return "__func__", "__self__"
    if isinstance(value, functools.partial):
        return "func", "args", "keywords"
    if isinstance(value, property):
        return ("fget",)
    return ("__wrapped__",) if hasattr(type(value), "cache_info") else ()  # under `lru_cache`
