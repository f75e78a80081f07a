"""The back ends, and which one serves a call.

The underscore in this package's name matters: torch.compile refuses to trace any path with "triton/backends" in it.
"""

import functools
import importlib
import warnings
from typing import cast

import torch

from .. import modes
from .protocol import Backend

NAMES = ("auto", "triton", "native", "reference")
FALLBACK = "reference"  # serves every device, dtype and mode
_FASTEST = {"cpu": "native", "cuda": "triton"}


def checked_name(name: str) -> str:
    if name not in NAMES:
        raise ValueError(f"backend must be one of {', '.join(NAMES)}; got {name!r}")
    return name


@functools.cache
def load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"{__name__}.{name}"))


def obstacle(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why this back end cannot serve such tensors, or None if it can."""
    try:
        return load(name).obstacle(device, dtype)
    except Exception as error:  # a library can fail to load in any way: absent, damaged, or short of a symbol
        return f"{type(error).__name__}: {error}"


@modes.constant_when_compiled
def choose(name: str, device: torch.device, dtype: torch.dtype) -> tuple[str, int]:
    """The back end that `name` stands for on such tensors, and how many orders of derivative its kernels cover."""
    return _choice(name, device, dtype)


@functools.lru_cache(maxsize=256)
def _choice(name: str, device: torch.device, dtype: torch.dtype) -> tuple[str, int]:
    chosen = _name_for(name, device, dtype)
    return chosen, load(chosen).KERNEL_ORDERS


def _name_for(name: str, device: torch.device, dtype: torch.dtype) -> str:
    if device.type == "meta":  # only shapes are computed
        return FALLBACK
    if name != "auto":
        if reason := obstacle(name, device, dtype):
            raise RuntimeError(f"backend={name!r} cannot serve {dtype} tensors on {device}: {reason}")
        return name
    fastest = _FASTEST.get(device.type, FALLBACK)
    if reason := obstacle(fastest, device, dtype):
        warnings.warn(f"pukan_triton uses its slower PyTorch reference for {dtype} on {device}: {reason}", stacklevel=2)
        return FALLBACK
    return fastest


@modes.constant_when_compiled
def rows_to_lower(name: str, weight_shape: tuple[int, ...], dtype: torch.dtype) -> int | None:
    return load(name).rows_to_lower(weight_shape, dtype)
