"""Watching the Python code of a call as it runs, to stop it before it does what a recording could not repeat."""

import contextlib
import dis
import gc
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..report import Unsupported
from .state import State, is_module_code, is_trusted

_IMPURE_BUILTINS = {"print", "input", "open", "exec", "eval", "globals", "id", "breakpoint", "warn"}
_PLAIN_OWNERS = (list, tuple, dict, set, frozenset, str, int, float, slice, Tensor)  # `State` sees their changes
_INPUT_AND_OUTPUT = ("torch.serialization", "torch.distributed.", "torch.utils.tensorboard", "numpy.lib._npyio")
_MODES = (torch.is_grad_enabled, torch.is_inference_mode_enabled)
# Nothing that these call matters. The first two hold the arithmetic of symbolic sizes.
_SEALED = ("torch.fx", "torch.SymInt", "numpy", "einops", "sympy", "importlib", __package__)


def _codes_of(kind: type[torch.autograd.Function]) -> Iterator[types.CodeType]:
    """What runs when it, or a subclass, is applied. `apply` alone may be a builtin, whose call from C has no event."""
    for name in ("apply", "forward", "setup_context"):
        if name in vars(kind) and (code := getattr(inspect.unwrap(getattr(kind, name)), "__code__", None)):
            yield code
    for subclass in kind.__subclasses__():
        yield from _codes_of(subclass)


class Observer:
    def __init__(self, state: State) -> None:
        self.state = state
        self.refusal: Unsupported | None = None  # kept here, since the code may catch the exception
        self.modes_read: set[Any] = set()
        self._codes: set[types.CodeType] = set()
        self._custom_codes = set(_codes_of(torch.autograd.Function))
        self._sealed_frame: types.FrameType | None = None

    @contextlib.contextmanager
    def switched(self, on: bool) -> Iterator[None]:
        before = sys.getprofile()
        sys.setprofile(self._on_event if on else None)
        try:
            yield
        finally:
            sys.setprofile(before)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """The garbage collector waits, or its callbacks would be taken for the layer's code."""
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            with self.switched(on=True):
                yield
        finally:
            if was_collecting:
                gc.enable()

    def _on_event(self, frame: types.FrameType, event: str, function: Any) -> None:
        if self._sealed_frame is not None:
            if event == "return" and frame is self._sealed_frame:
                self._sealed_frame = None
            return
        try:
            module = frame.f_globals.get("__name__", "")
            if event == "call":
                self._on_call(frame, module)
            elif event == "c_call" and module != __name__:
                self._on_builtin(function, module)
        except Unsupported as refusal:
            self.refusal = self.refusal or refusal
            raise

    def _on_call(self, frame: types.FrameType, module: str) -> None:
        code = frame.f_code
        if module.startswith(_INPUT_AND_OUTPUT):
            raise Unsupported(f"its code calls {code.co_name}, which a recording would not repeat", lasting=True)
        if module.startswith("torch._functorch"):
            raise Unsupported("its code calls vmap or another transform of torch.func")
        if module == "torch" or module.startswith(_SEALED):
            self._sealed_frame = frame
        elif module.startswith("pukan_triton."):
            raise Unsupported("it calls this package's own layers", lasting=True)
        elif code in self._custom_codes:
            self._refuse_custom_function()
        elif code not in self._codes and (is_module_code(module) or not is_trusted(module)):
            self._codes.add(code)
            steps = list(dis.get_instructions(code))
            variables = {step.argval for step in steps if step.opname.endswith("_GLOBAL")}
            imports = {step.argval for step in steps if step.opname == "IMPORT_NAME"}
            if "random" in code.co_names:  # NumPy's generators run unseen
                raise Unsupported("its code draws random numbers in Python", lasting=True)
            self.state.will_run(code, frame.f_globals, variables, imports)

    def _refuse_custom_function(self) -> None:
        """The call goes on, to show its kind."""
        reason = "it calls a custom autograd Function, whose backward need not be the true gradient"
        self.refusal = self.refusal or Unsupported(reason)

    def _on_builtin(self, function: Any, caller: str) -> None:
        owner = getattr(function, "__self__", None)
        if function in _MODES:
            self.modes_read.add(function)
        if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
            return self._refuse_custom_function()
        if is_trusted(caller) and not isinstance(owner, torch.Generator):
            return
        if owner is None or isinstance(owner, types.ModuleType | type):
            home = getattr(owner, "__module__", getattr(owner, "__name__", "builtins"))
            is_pure = is_trusted(home) and function.__name__ not in _IMPURE_BUILTINS
        else:
            is_pure = isinstance(owner, _PLAIN_OWNERS)
        if not is_pure:
            raise Unsupported(
                f"its code calls {function.__qualname__}, which a recording would not repeat", lasting=True
            )
