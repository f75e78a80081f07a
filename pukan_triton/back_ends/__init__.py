"""The back ends, and which one serves a call.

The underscore in this package's name matters: torch.compile refuses to trace any path with "triton/backends" in it.
"""

import functools
import importlib
import warnings
from typing import cast

import torch

from .. import modes
from .contract import Backend

NAMES = ("auto", "triton", "native", "reference")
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
    if name == "reference":
        return None
    try:
        return load(name).obstacle(device, dtype)  # type: ignore[attr-defined]
    except (ImportError, OSError) as error:
        return str(error)


@modes.constant_when_compiled
def choose(name: str, device: torch.device, dtype: torch.dtype) -> str:
    """The back end that `name` stands for on such tensors."""
    return _choose(name, device, dtype)


@functools.cache
def _choose(name: str, device: torch.device, dtype: torch.dtype) -> str:
    if device.type == "meta":  # only shapes are computed
        return "reference"
    if name != "auto":
        if reason := obstacle(name, device, dtype):
            raise RuntimeError(f"backend={name!r} cannot serve {dtype} tensors on {device}: {reason}")
        return name
    fastest = _FASTEST.get(device.type, "reference")
    if reason := obstacle(fastest, device, dtype):
        warnings.warn(f"pukan_triton uses its slower PyTorch reference for {dtype} on {device}: {reason}", stacklevel=2)
        return "reference"
    return fastest
