"""The GPU back end: the route that a call takes. Importing it needs Triton."""

import torch
import triton
from torch import Tensor

from ...grid import Grid
from .. import wide
from ..contract import Gradients, Terms, Wanted, empty_gradients, output_shape
from . import tiles
from .launch import Launcher, plain_memory, tables

__all__ = ["forward", "gradients", "obstacle", "tables"]

CHUNK = 2**25  # features at a time, on the wide route
PACK_FROM_ROWS = 2048  # below this, a launch that repacks the weight costs more than strided loads do


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype == torch.float64:
        return "the Triton kernels take float32, bfloat16 and float16"
    if device.type == "cpu" and triton.knobs.runtime.interpret:
        return None
    if device.type != "cuda":
        return "Triton needs a GPU, or TRITON_INTERPRET=1 for CPU tensors"
    if not torch.version.hip and torch.cuda.get_device_capability(device) < (8, 0):
        return "the Triton kernels need compute capability 8.0 or later"
    try:  # Triton builds its driver and launchers with the system's C compiler
        limits = triton.runtime.driver.active.utils.get_device_properties(device.index or 0)
    except Exception as error:
        return f"Triton could not start: {error}"
    return "the GPU has too little shared memory" if limits["max_shared_mem"] < tiles.SMALLEST_SHARED_MEMORY else None


def forward(x: Tensor, weight: Tensor, s: Tensor | None, grid: Grid, terms: Terms) -> Tensor:
    launcher = Launcher(weight, grid, terms, x.shape[0])
    if launcher.wide:
        route = _WideRoute(launcher, weight, x.shape[0])
        return wide.forward(x, route.matrix, s, terms, CHUNK, route.expand)
    y, packed = weight.new_empty(output_shape(x, weight, s, terms)), _packed(weight, x.shape[0], summed_axis=1)
    launcher.forward(x, packed, s, y, packed.stride())
    return y


def gradients(
    x: Tensor, weight: Tensor, s: Tensor | None, v: Tensor, grid: Grid, terms: Terms, wanted: Wanted
) -> Gradients:
    launcher = Launcher(weight, grid, terms, x.shape[0])
    if launcher.wide:
        route = _WideRoute(launcher, weight, x.shape[0], wanted)
        dx, total, ds = wide.gradients(x, route.matrix, s, v, terms, wanted, CHUNK, route.expand, route.contract)
        if total is not None:
            total = weight.new_empty(weight.shape).copy_(total.as_strided(weight.shape, route.strides))
        return dx, total, ds
    (dx, dweight, ds), v = empty_gradients(x, weight, s, wanted), plain_memory(v.to(weight.dtype))
    if wanted.x or wanted.s:
        packed = _packed(weight, x.shape[0], summed_axis=0)
        launcher.input_grad(x, packed, s, v, dx, ds, packed.stride())
    if dweight is not None:
        launcher.weight_grad(x, s, v, dweight)
    return dx, dweight, ds


def _packed(weight: Tensor, rows: int, summed_axis: int) -> Tensor:
    """For many rows, a copy that holds each centre's matrix together, with the axis that a product sums over last."""
    if rows < PACK_FROM_ROWS:
        return plain_memory(weight)
    order = (2, 1 - summed_axis, summed_axis)
    return plain_memory(weight.permute(order)).permute(*(order.index(axis) for axis in range(3)))


class _WideRoute:
    """The kernels' halves of the wide route. For many rows, features run along the inputs, so that stores coalesce."""

    def __init__(self, launcher: Launcher, weight: Tensor, rows: int, wanted: Wanted | None = None) -> None:
        (_, I, G), packs = weight.shape, rows >= PACK_FROM_ROWS
        self.launcher, self.weight, self.wanted = launcher, weight, wanted or Wanted(False, False, False)
        self.matrix = plain_memory(weight.mT if packs else weight).flatten(1)
        self.strides = (I * G, 1, I) if packs else (I * G, G, 1)

    def expand(self, x: Tensor, s: Tensor | None) -> Tensor:
        features = self.matrix.new_empty(self.launcher.channels, len(x), self.matrix.shape[1])
        self.launcher.forward(x, None, s, features, self.strides)
        return features

    def contract(self, x: Tensor, s: Tensor | None, z: Tensor) -> tuple[Tensor | None, Tensor | None]:
        dx, _, ds = empty_gradients(x, self.weight, s, self.wanted._replace(weight=False))
        self.launcher.input_grad(x, None, s, z, dx, ds, self.strides)
        return dx, ds
