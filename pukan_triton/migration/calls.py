"""How a model's modules are called: as seen on examples, or as guessed from their sizes."""

import contextlib
import copy
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.utils._pytree import tree_map_only

from ..modes import evaluating
from .examples import Batch

Call = tuple[tuple[Any, ...], dict[str, Any]]

_WIDTH_NAME = re.compile(r"^(in|input)_?(features?|dims?|size|channels)$|^(n|num|d)_(in|inputs?)$")
_MOST_WIDTHS = 4
_ROWS, _SIDE = 23, 19


@contextlib.contextmanager
def watching(modules: list[nn.Module], on_call: Callable[..., None]) -> Iterator[None]:
    """Calls on_call(module, args, kwargs) before each one's forward. Unlike a hook, it also sees `layer.forward(x)`."""

    def watched(module: nn.Module, forward: Callable, *args: Any, **kwargs: Any) -> Any:
        on_call(module, args, kwargs)
        return forward(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        for module in modules:
            own = vars(module)
            stack.callback(
                *((own.__setitem__, "forward", own["forward"]) if "forward" in own else (own.pop, "forward"))
            )
            own["forward"] = functools.partial(watched, module, module.forward)
        yield


def seen_calls(model: nn.Module, modules: list[nn.Module], batches: list[Batch]) -> dict[nn.Module, Call]:
    """Each module's first call, with tensors that have only the shape. The model's attributes and buffers are kept."""
    calls: dict[nn.Module, Call] = {}

    def hollow(x: Tensor) -> Tensor:
        return torch.empty((), dtype=x.dtype, device=x.device).expand(x.shape) if _is_dense(x) else x

    def note(module: nn.Module, *call: Any) -> None:
        calls.setdefault(module, tree_map_only(Tensor, hollow, call))

    settled = [module for module in model.modules() if not isinstance(module, LazyModuleMixin | torch.jit.ScriptModule)]
    holders: list[Any] = [holder for module in settled for holder in (vars(module), module._buffers)]
    holders += [value for module in settled for value in vars(module).values() if type(value) is list]
    contents = [copy.copy(holder) for holder in holders]
    buffers = [(x, x.clone()) for module in settled for x in module.buffers(recurse=False) if _is_dense(x)]
    try:
        with evaluating(model), watching(modules, note):
            for batch in batches:
                model(*batch)
    finally:
        for holder, before in zip(holders, contents, strict=True):
            holder.clear()
            holder.extend(before) if isinstance(holder, list) else holder.update(before)
        for buffer, values in buffers:
            if not torch.equal(buffer, values):
                buffer.data.copy_(values)
    return calls


def _is_dense(x: Tensor) -> bool:
    return not nn.parameter.is_lazy(x) and x.layout == torch.strided and not x.is_nested


def guessed_calls(module: nn.Module) -> Iterator[Call]:
    """One tensor, of each likely shape in turn. A wrong guess costs only time, since every real call is checked."""
    named = [value for name, value in vars(module).items() if _WIDTH_NAME.match(name) and type(value) is int]
    tensors = list(filter(_is_dense, [*module.parameters(), *module.buffers()]))
    sizes = [x.shape[axis] for axis in (1, 0, 2) for x in tensors if x.dim() > axis]
    counts = [len(x) for x in tensors if not x.requires_grad and x.dim() == 1 and len(x) > 1]  # of centres, perhaps
    flat = next((x.shape[::-1] for x in tensors if x.dim() == 2), sizes[:1])
    unflattened = [size // count for size in flat for count in counts if size % count == 0]
    widths = list(dict.fromkeys(named or unflattened + sizes or [1]))[:_MOST_WIDTHS]
    is_convolution = any(hasattr(inner, "kernel_size") for inner in module.modules()) or any(
        x.dim() > 3 for x in tensors
    )
    like = next((x for x in tensors if x.is_floating_point()), torch.empty(0))
    for width in widths:
        images = [(_ROWS, width, *[_SIDE] * rank) for rank in (2, 1, 3) if is_convolution]
        for shape in [(_ROWS, width), *images, (_ROWS, _SIDE, width), (_ROWS, width, 1)]:
            yield (like.new_empty(()).expand(shape),), {}
