"""Results that are computed only if they are used."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import modes
from ..nested import mapped


class Later:
    """Results that are computed when one is first used, from copies of the tensors as they were at the call.

    pykan's layers return every edge's activations, which cost more than their sum and are often never read.
    """

    def __init__(self, program: Callable, inputs: tuple[Any, ...]) -> None:
        self._program, self._results = program, None
        self._inputs = [x.clone() if isinstance(x, Tensor) else x for x in inputs]
        self._lowered, self.needs_grad = modes.autocast_dtype(inputs[0]), torch.is_grad_enabled()

    def results(self) -> Any:
        if self._results is None:
            autocast = torch.autocast(self._inputs[0].device.type, self._lowered, enabled=self._lowered is not None)
            with torch.inference_mode(False), torch.set_grad_enabled(self.needs_grad), autocast:
                self._results, self._inputs = self._program(*self._inputs), []
        return self._results


def _refuse_gradient(gradient: Tensor) -> None:
    raise RuntimeError("this output of the layer is computed on demand; pass a clone of it to the Function")


class Deferred(Tensor):
    """Stands for one of `Later`'s results in every torch function."""

    later: Later
    place: int  # among its results

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*mapped(_value, args), **mapped(_value, kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return cls.__torch_function__(function, types, args, kwargs)


def _value(x: Any) -> Any:
    return x.later.results()[x.place] if isinstance(x, Deferred) else x


def deferred(later: Later, index: int, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """It has no memory, so torch refuses what would go around its functions, such as `other.data = tensor`."""
    hollow = torch.empty(shape, dtype=dtype, device="meta")
    tensor = Tensor._make_subclass(Deferred, hollow, later.needs_grad, dispatch_device=True)
    tensor.later, tensor.place = later, index
    if later.needs_grad:  # a custom Function takes the stand-in itself, and its gradient would end here unnoticed
        with torch._C.DisableTorchFunctionSubclass():
            tensor._backward_hooks = {0: _refuse_gradient}
    return tensor
