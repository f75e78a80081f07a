"""The GPU back end: the route that a call takes. Importing it needs Triton."""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from ...grid import GridTable
from ..protocol import Gradients, Layer, Stack, Terms, Wanted, empty_gradients, output_shape, plain_memory
from ..wide import WideRoute
from . import launch, tiles
from .launch import contract, expand

__all__ = ["KERNEL_ORDERS", "contract", "expand", "forward", "gradients", "obstacle", "rows_to_lower", "stack"]

KERNEL_ORDERS = 6
WIDE = WideRoute(launch, chunk=2**25)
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


def rows_to_lower(weight_shape: tuple[int, ...], dtype: torch.dtype) -> int | None:
    return 0


def stack(layers: Sequence[Layer], row_bits: int) -> Stack | None:
    return None


def forward(x: Tensor, weight: Tensor, s: Tensor | None, grid: GridTable, terms: Terms) -> Tensor:
    if _is_wide(x, weight):
        return WIDE.forward(x, plain_memory(weight), s, grid, terms)
    y = weight.new_empty(output_shape(x, weight, s, terms))
    launch.forward(x, _packed(weight, len(x), "goi"), s, grid, terms, y)
    return y


def gradients(
    x: Tensor, weight: Tensor, s: Tensor | None, v: Tensor, grid: GridTable, terms: Terms, wanted: Wanted
) -> Gradients:
    if _is_wide(x, weight):
        return WIDE.gradients(x, plain_memory(weight), s, v, grid, terms, wanted)
    (dx, dweight, ds), v = empty_gradients(x, weight, s, wanted), plain_memory(v.to(weight.dtype))
    if wanted.x or wanted.s:
        launch.input_grad(x, _packed(weight, len(x), "gio"), s, v, grid, terms, dx, ds)
    if dweight is not None:
        launch.weight_grad(x, s, v, grid, terms, dweight)
    return dx, dweight, ds


def _is_wide(x: Tensor, weight: Tensor) -> bool:
    chip = tiles.card(x.device)
    return tiles.is_wide(len(x), weight.shape, tiles.precision(weight.dtype, chip), chip)


def _packed(weight: Tensor, rows: int, axes: str) -> Tensor:
    """For many rows, the weight with its axes in this order in memory, so that loads and stores coalesce."""
    if rows < PACK_FROM_ROWS:
        return plain_memory(weight)
    return plain_memory(weight.permute(*map("oig".index, axes))).permute(*map(axes.index, "oig"))
