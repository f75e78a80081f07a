"""Each kernel's launch: its arguments, its tile, and how its sum is split to fill the chip."""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from ...bases import BASES, window
from ...grid import Grid
from ..contract import Terms, channel_count, highest_order
from . import kernels, tiles
from .tiles import Tile

_too_large: set[tuple[Any, ...]] = set()  # tiles that did not fit a device


def tables(grid: Grid, inputs: int, terms: Terms, device: torch.device) -> tuple[Tensor, Tensor]:
    """The bounds and the terms on the device. They are copied there once, and live as long as the grid."""
    if (terms, device) not in grid.cache:
        grid.cache.setdefault((terms, device), torch.tensor(terms, dtype=torch.int32, device=device))
    return grid.bounds(inputs, torch.float32, device), grid.cache[terms, device]


def plain_memory(tensor: Tensor) -> Tensor:
    return tensor.contiguous().resolve_neg()


class Launcher:
    """For one weight, grid and list of terms. `strides` are the weight's, or on the wide route the features'."""

    def __init__(self, weight: Tensor, grid: Grid, terms: Terms, rows: int) -> None:
        self.weight, self.grid, self.terms, self.device = weight, grid, terms, weight.device
        self.O, self.I, self.G = weight.shape
        self.channels, self.order = channel_count(terms), highest_order(terms)
        self.window = min(self.G, window(grid.basis, grid.scale, torch.float32, self.order))
        self.chip = tiles.card(self.device)
        self.products = tiles.precision(weight.dtype, self.chip)
        self.wide = tiles.is_wide(rows, weight.shape, self.products, self.chip)

    def forward(
        self, x: Tensor, weight: Tensor | None, s: Tensor | None, out: Tensor, strides: tuple[int, ...]
    ) -> None:
        def launch(tile: Tile, shared: dict[str, Any]) -> None:
            output_tiles, input_tiles = 1 if self.wide else _cdiv(self.O, tile.outputs), _cdiv(self.I, tile.inputs)
            programs = self.channels * _cdiv(x.shape[0], tile.rows) * output_tiles
            tiles_per_part = 1 if self.wide else self._share(input_tiles, programs, least=4)
            parts = _cdiv(input_tiles, tiles_per_part)
            summands = _summands(out, 1 if self.wide else parts)
            kernels.forward[(programs * parts,)](
                weight=weight,
                out=summands,
                tiles_per_part=tiles_per_part,
                WINDOW=self.window,
                **_named(strides),
                **shared,
            )
            _add_up(summands, out)

        self._launch("forward", launch, x, s, self.order)

    def input_grad(
        self,
        x: Tensor,
        weight: Tensor | None,
        s: Tensor | None,
        v: Tensor,
        dx: Tensor | None,
        ds: Tensor | None,
        strides: tuple[int, ...],
    ) -> None:
        def launch(tile: Tile, shared: dict[str, Any]) -> None:
            programs = _cdiv(x.shape[0], tile.rows) * _cdiv(self.I, tile.inputs)
            kernels.input_grad[(programs,)](weight=weight, v=v, dx=dx, ds=ds, **_named(strides), **shared)

        self._launch("input_grad", launch, x, s, self.order + (dx is not None))

    def weight_grad(self, x: Tensor, s: Tensor | None, v: Tensor, out: Tensor) -> None:
        def launch(tile: Tile, shared: dict[str, Any]) -> None:
            blocks = map(_cdiv, self.weight.shape, (tile.outputs, tile.inputs, tile.centres))
            programs, row_tiles = self.channels * math.prod(blocks), _cdiv(x.shape[0], tile.rows)
            tiles_per_part = self._share(row_tiles, programs, least=2)
            parts = _cdiv(row_tiles, tiles_per_part)
            summands = _summands(out, parts * self.channels)
            kernels.weight_grad[(programs * parts,)](
                v=v, out=summands, tiles_per_part=tiles_per_part, WINDOW=self.window, BLOCK_G=tile.centres, **shared
            )
            _add_up(summands, out)

        self._launch("weight_grad", launch, x, s, self.order)

    def _share(self, steps: int, programs: int, least: int) -> int:
        """How many of a sum's steps one program takes, so that about four programs run on each processor."""
        return max(least, _cdiv(steps, max(1, 4 * self.chip.processors // programs)))

    def _launch(
        self, kernel: str, launch: Callable[[Tile, dict[str, Any]], None], x: Tensor, s: Tensor | None, order: int
    ) -> None:
        """Call `launch` with the first tile that fits, and the arguments that all the kernels take."""
        case = (self.weight.shape, self.weight.itemsize, self.products, s is None, self.window * self.grid.normalize)
        *larger, smallest = tiles.choices("wide" if self.wide else kernel, *case)
        with torch.cuda.device(self.device.index if x.is_cuda else -1):  # Triton launches on the current device
            for tile in larger:
                attempt = (self.device, kernel, case, tile)
                if attempt not in _too_large:
                    try:
                        return launch(tile, self._shared(x, s, order, tile))
                    except triton.OutOfResources:
                        _too_large.add(attempt)
            launch(smallest, self._shared(x, s, order, smallest))

    def _shared(self, x: Tensor, s: Tensor | None, order: int, tile: Tile) -> dict[str, Any]:
        grid, basis = self.grid, BASES[self.grid.basis]
        bounds, terms = tables(grid, self.I, self.terms, self.device)
        rate = 1 / grid.scale**2 if basis.family == "gaussian" else basis.rate / grid.scale
        return {
            "x": plain_memory(x),
            "s": None if s is None else plain_memory(s),
            "bounds": bounds,
            "terms": terms,
            "k": (rate, *basis.polynomial[1:], grid.guard, grid.reach(torch.float32)),
            "rows": x.shape[0],
            "term_count": len(self.terms),
            "channels": self.channels,
            "I": self.I,
            "O": self.O,
            "G": self.G,
            "FAMILY": basis.family,
            "NORMALIZE": grid.normalize,
            "SHIFTED": grid.shifted,
            "ORDER": order,
            "PRECISION": self.products,
            "BLOCK_B": tile.rows,
            "BLOCK_I": tile.inputs,
            "BLOCK_O": tile.outputs,
            "num_warps": tile.warps,
            "num_stages": tile.stages,
            "enable_fp_fusion": True,
        }


def _named(strides: tuple[int, ...]) -> dict[str, int]:
    return {"STRIDE_O": strides[0], "STRIDE_I": strides[1], "STRIDE_G": strides[2]}


def _summands(out: Tensor, count: int) -> Tensor:
    return out if count == 1 else out.new_empty((count, *out.shape), dtype=torch.float32)


def _add_up(summands: Tensor, out: Tensor) -> None:
    """In a fixed order: atomics would not repeat."""
    if summands is out:
        return
    if out.dtype == torch.float32:
        torch.sum(summands, 0, out=out)
    else:
        out.copy_(summands.sum(0))


def _cdiv(a: int, b: int) -> int:
    return -(-a // b)
