"""The CPU back end: the route that a call takes. Importing it fails if the kernels were not built."""

import math

import torch
from torch import Tensor

from ...grid import GridTable
from ..protocol import Gradients, Terms, Wanted
from ..wide import WideRoute
from . import fused
from .fused import contract, expand
from .stacks import stack

__all__ = ["KERNEL_ORDERS", "contract", "expand", "forward", "gradients", "obstacle", "rows_to_lower", "stack"]

KERNEL_ORDERS = 6
WIDE = WideRoute(fused, chunk=2**22)
_MULTIPLIES_BFLOAT16 = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    return None if device.type == "cpu" else "it runs on the CPU only"


def rows_to_lower(weight_shape: tuple[int, ...], dtype: torch.dtype) -> int | None:
    """The fused kernels multiply in float32, so lowering the weight for them would only cost two casts."""
    rows = wide_from(weight_shape, dtype)
    return None if rows == math.inf else max(int(rows), 64)


def forward(x: Tensor, weight: Tensor, s: Tensor | None, grid: GridTable, terms: Terms) -> Tensor:
    if _is_wide(x, weight, s):
        return WIDE.forward(x, weight.contiguous(), s, grid, terms)
    return fused.forward(x, weight, s, grid, terms)


def gradients(
    x: Tensor, weight: Tensor, s: Tensor | None, v: Tensor, grid: GridTable, terms: Terms, wanted: Wanted
) -> Gradients:
    if _is_wide(x, weight, s):
        return WIDE.gradients(x, weight.contiguous(), s, v, grid, terms, wanted)
    return fused.gradients(x, weight, s, v, grid, terms, wanted)


def _is_wide(x: Tensor, weight: Tensor, s: Tensor | None) -> bool:
    return weight.dtype == torch.bfloat16 and s is None and x.shape[0] >= wide_from(weight.shape, weight.dtype)


def wide_from(weight_shape: tuple[int, ...], dtype: torch.dtype) -> float:
    """The rows from which `torch.mm` on stored features beats the fused kernels, which multiply in float32."""
    outputs, inputs, centres = weight_shape
    if not (_MULTIPLIES_BFLOAT16 and dtype == torch.bfloat16 and centres <= 64 and outputs >= 192):
        return math.inf
    rows = 2**25 // (outputs * inputs * centres)
    return rows if rows > 64 else 0  # for so large a weight, the cast to float32 alone costs more
