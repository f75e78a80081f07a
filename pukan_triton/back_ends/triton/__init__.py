"""The GPU back end: the route that a call takes. Importing it needs Triton."""

import torch
import triton
from torch import Tensor

from ...grid import GridTable
from ..protocol import Gradients, Layer, Terms, Wanted, plain_memory
from ..wide import WideRoute
from . import launch, sums, tiles
from .launch import contract, expand
from .stacks import stack

__all__ = ["KERNEL_ORDERS", "contract", "expand", "forward", "gradients", "obstacle", "rows_to_lower", "stack"]

KERNEL_ORDERS = 6
WIDE = WideRoute(launch, chunk=2**27)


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


def forward(x: Tensor, weight: Tensor, s: Tensor | None, grid: GridTable, terms: Terms) -> Tensor:
    if _is_wide(x, weight):
        return WIDE.forward(x, plain_memory(weight), s, grid, terms)
    return launch.forward(x, s, Layer(grid, plain_memory(weight), None, None), terms)


def gradients(
    x: Tensor, weight: Tensor, s: Tensor | None, v: Tensor, grid: GridTable, terms: Terms, wanted: Wanted
) -> Gradients:
    if _is_wide(x, weight):
        return WIDE.gradients(x, plain_memory(weight), s, v, grid, terms, wanted)
    layer = Layer(grid, plain_memory(weight), None, None)
    results = launch.gradients(x, s, v.to(weight.dtype), layer, terms, wanted)
    sums.add_up(results.split_sums)
    return results.x, results.weight, results.s


def _is_wide(x: Tensor, weight: Tensor) -> bool:
    chip = tiles.card(x.device)
    return tiles.is_wide(x.shape[0], weight.shape, tiles.precision(weight.dtype, chip), chip)
