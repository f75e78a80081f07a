"""The CPU back end: the route that a call takes. Importing it fails if the kernels were not built."""

import math

import torch
from torch import Tensor

from ...grid import Grid
from .. import wide
from ..contract import PLAIN, Gradients, Terms, Wanted, feature_dtype
from . import fused

CHUNK = 2**22  # features at a time, on the wide route
_MULTIPLIES_BFLOAT16 = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    return None if device.type == "cpu" else "it runs on the CPU only"


def forward(x: Tensor, weight: Tensor, s: Tensor | None, grid: Grid, terms: Terms) -> Tensor:
    if s is None and x.shape[0] >= wide_from(weight.shape, weight.dtype):
        route = _WideRoute(x, weight, grid)
        return wide.forward(x, route.matrix, None, terms, CHUNK, route.expand)
    return fused.forward(x, weight, s, grid, terms)


def gradients(
    x: Tensor, weight: Tensor, s: Tensor | None, v: Tensor, grid: Grid, terms: Terms, wanted: Wanted
) -> Gradients:
    if s is None and x.shape[0] >= wide_from(weight.shape, weight.dtype):
        route = _WideRoute(x, weight, grid)
        dx, total, _ = wide.gradients(x, route.matrix, None, v, terms, wanted, CHUNK, route.expand, route.contract)
        return dx, None if total is None else total.to(weight.dtype).view(weight.shape).detach(), None
    return fused.gradients(x, weight, s, v, grid, terms, wanted)


def wide_from(weight_shape: tuple[int, ...], dtype: torch.dtype) -> float:
    """The rows from which `torch.mm` on stored features beats the fused kernels, which multiply in float32."""
    outputs, inputs, centres = weight_shape
    if not (_MULTIPLIES_BFLOAT16 and dtype == torch.bfloat16 and centres <= 64 and outputs >= 192):
        return math.inf
    rows = 2**25 // (outputs * inputs * centres)
    return rows if rows > 64 else 0  # for so large a weight, the cast to float32 alone costs more


class _WideRoute:
    """The kernels' halves of the wide route. The features are a layer with one input and an identity for its weight."""

    def __init__(self, x: Tensor, weight: Tensor, grid: Grid) -> None:
        self.matrix, self.dtype = weight.contiguous().flatten(1), feature_dtype(weight.dtype)
        self.lo, self.width = grid.bounds(x.shape[1], self.dtype, x.device)
        self.identity = torch.eye(grid.num_centers, dtype=self.dtype, device=x.device).unsqueeze(1)
        self.grid = grid.on_unit_domain()

    def expand(self, x: Tensor, s: Tensor | None) -> Tensor:
        features = fused.forward(self._column(x), self.identity, None, self.grid, PLAIN)
        return features.to(self.matrix.dtype).view(1, len(x), -1)

    def contract(self, x: Tensor, s: Tensor | None, z: Tensor) -> tuple[Tensor | None, None]:
        z, only_x = z.view(x.numel(), -1), Wanted(True, False, False)
        du = fused.gradients(self._column(x), self.identity, None, z, self.grid, PLAIN, only_x)[0]
        return None if du is None else du.view(x.shape) / self.width, None

    def _column(self, x: Tensor) -> Tensor:
        return ((x - self.lo) / self.width).reshape(-1, 1)
