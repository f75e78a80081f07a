"""The GPU back end: which kernels a call launches, and on what grid. Importing it needs Triton."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton
from torch import Tensor

from ...bases import BASES, window
from ...grid import Grid
from ..contract import Gradients, Terms, Wanted, channel_count, empty_gradients, highest_order, output_shape
from . import kernels, tiles
from .tiles import Tile

CHUNK_BYTES = 2**27  # of features at a time, on the wide route
PACK_FROM_ROWS = 2048  # below this, a launch that repacks the weight costs more than strided loads do
_too_large: set[tuple[Any, ...]] = set()  # tiles that did not fit a device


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
    call, y = _Call(x, weight, s, grid, terms), weight.new_empty(output_shape(x, weight, s, terms))
    if not call.wide:
        call.forward(call.packed_weight(1), y)
        return y
    matrix = call.packed_weight(1, wide=True)
    for rows, chunk in call.chunks():
        for features, y_channel in zip(chunk.features(), y.view(call.channels, *y.shape[-2:]), strict=True):
            torch.mm(features, matrix.T, out=y_channel[rows])
    return y


def gradients(
    x: Tensor, weight: Tensor, s: Tensor | None, v: Tensor, grid: Grid, terms: Terms, wanted: Wanted
) -> Gradients:
    call, (dx, dweight, ds) = _Call(x, weight, s, grid, terms), empty_gradients(x, weight, s, wanted)
    v = _plain_memory(v.to(weight.dtype))
    if not call.wide:
        if wanted.x or wanted.s:
            call.input_grad(call.packed_weight(0), v, dx, ds)
        if dweight is not None:
            call.weight_grad(v, dweight)
        return dx, dweight, ds

    # Products write through `out=`, which autocast leaves alone.
    matrix, total = call.packed_weight(1, wide=True), None
    for rows, chunk in call.chunks():
        v_chunk = v.view(call.channels, *v.shape[-2:])[:, rows].flatten(0, 1)
        if wanted.x or wanted.s:
            z = torch.mm(v_chunk, matrix, out=v.new_empty(len(v_chunk), matrix.shape[1]))
            ds_chunk = None if ds is None else torch.empty_like(ds[:, rows], memory_format=torch.contiguous_format)
            chunk.input_grad(None, z, None if dx is None else dx[rows], ds_chunk)
            del z
            if ds is not None and ds_chunk is not None:
                ds[:, rows] = ds_chunk
        if dweight is not None:
            summand = torch.mm(v_chunk.T, chunk.features().flatten(0, 1), out=torch.empty_like(matrix))
            total = summand if total is None else total.float().add_(summand)
    if dweight is not None and total is not None:
        dweight.copy_(total.as_strided(dweight.shape, call.wide_strides))
    return dx, dweight, ds


def tables(grid: Grid, inputs: int, terms: Terms, device: torch.device) -> tuple[Tensor, Tensor]:
    """The bounds and the terms on the device. They are copied there once, and live as long as the grid."""
    if (terms, device) not in grid.cache:
        grid.cache.setdefault((terms, device), torch.tensor(terms, dtype=torch.int32, device=device))
    return grid.bounds(inputs, torch.float32, device), grid.cache[terms, device]


def _plain_memory(tensor: Tensor) -> Tensor:
    return tensor.contiguous().resolve_neg()


class _Call:
    """The arguments that the kernels share, and a launcher for each."""

    def __init__(self, x: Tensor, weight: Tensor, s: Tensor | None, grid: Grid, terms: Terms) -> None:
        self.x, self.weight, self.s = _plain_memory(x), weight, None if s is None else _plain_memory(s)
        self.grid, self.terms, self.channels, self.rows = grid, terms, channel_count(terms), x.shape[0]
        self.O, self.I, self.G = weight.shape
        self.chip = tiles.card(x.device)
        self.products = tiles.precision(weight.dtype, self.chip)
        self.wide = tiles.is_wide(self.rows, weight.shape, self.products, self.chip)
        self.packs = self.rows >= PACK_FROM_ROWS
        self.wide_strides = (self.I * self.G, *((1, self.I) if self.packs else (self.G, 1)))

    def packed_weight(self, summed_axis: int, wide: bool = False) -> Tensor:
        """For many rows, a copy with the axis that a product sums over last; as a matrix on the wide route."""
        if wide:
            return _plain_memory(self.weight.mT if self.packs else self.weight).flatten(1)
        if not self.packs:
            return _plain_memory(self.weight)
        order = (2, 1 - summed_axis, summed_axis)
        return _plain_memory(self.weight.permute(order)).permute(*(order.index(axis) for axis in range(3)))

    def chunks(self) -> Iterator[tuple[slice, "_Call"]]:
        row_bytes = self.channels * self.I * self.G * self.weight.itemsize
        step = max(16, CHUNK_BYTES // row_bytes // 16 * 16)  # whole 16s keep every chunk aligned
        for start in range(0, self.rows, step):
            rows = slice(start, start + step)
            chunk = _Call(self.x[rows], self.weight, None if self.s is None else self.s[:, rows], self.grid, self.terms)
            chunk.wide, chunk.wide_strides = True, self.wide_strides
            yield rows, chunk

    def features(self) -> Tensor:
        """(C, B, I * G), ordered as the wide route's weight is."""
        features = self.weight.new_empty(self.channels, self.rows, self.I * self.G)
        self.forward(None, features)
        return features

    def forward(self, weight: Tensor | None, out: Tensor) -> None:
        def launch(tile: Tile) -> None:
            programs = self.channels * _cdiv(self.rows, tile.rows) * (1 if self.wide else _cdiv(self.O, tile.outputs))
            input_tiles = _cdiv(self.I, tile.inputs)
            tiles_per_part = 1 if self.wide else self._share(input_tiles, programs, least=4)
            parts = _cdiv(input_tiles, tiles_per_part)
            with _summed_into(out, 1 if self.wide else parts) as summands:
                kernels.forward[(programs * parts,)](
                    weight=weight,
                    out=summands,
                    tiles_per_part=tiles_per_part,
                    WINDOW=self._window(),
                    **self._strides(weight),
                    **self._shared(tile),
                )

        self._on_a_tile_that_fits("forward", launch)

    def input_grad(self, weight: Tensor | None, v: Tensor, dx: Tensor | None, ds: Tensor | None) -> None:
        def launch(tile: Tile) -> None:
            kernels.input_grad[(_cdiv(self.rows, tile.rows) * _cdiv(self.I, tile.inputs),)](
                weight=weight, v=v, dx=dx, ds=ds, **self._strides(weight), **self._shared(tile, dx is not None)
            )

        self._on_a_tile_that_fits("input_grad", launch)

    def weight_grad(self, v: Tensor, out: Tensor) -> None:
        def launch(tile: Tile) -> None:
            blocks = zip((self.O, self.I, self.G), (tile.outputs, tile.inputs, tile.centres), strict=True)
            programs = self.channels * math.prod(_cdiv(size, block) for size, block in blocks)
            row_tiles = _cdiv(self.rows, tile.rows)
            tiles_per_part = self._share(row_tiles, programs, least=2)
            parts = _cdiv(row_tiles, tiles_per_part)
            with _summed_into(out, parts * self.channels) as summands:
                kernels.weight_grad[(programs * parts,)](
                    v=v,
                    out=summands,
                    tiles_per_part=tiles_per_part,
                    WINDOW=self._window(),
                    BLOCK_G=tile.centres,
                    **self._shared(tile),
                )

        self._on_a_tile_that_fits("weight_grad", launch)

    def _share(self, steps: int, programs: int, least: int) -> int:
        """How many of a reduction's steps one program takes, so that about four programs run on each processor."""
        return max(least, _cdiv(steps, max(1, 4 * self.chip.processors // programs)))

    def _window(self) -> int:
        return min(self.G, window(self.grid.basis, self.grid.scale, torch.float32, highest_order(self.terms)))

    def _strides(self, weight: Tensor | None) -> dict[str, int]:
        strides = self.wide_strides if weight is None else weight.stride()
        return dict(zip(("STRIDE_O", "STRIDE_I", "STRIDE_G"), strides, strict=True))

    def _shared(self, tile: Tile, for_x: bool = False) -> dict[str, Any]:
        grid, basis = self.grid, BASES[self.grid.basis]
        bounds, terms = tables(grid, self.I, self.terms, self.x.device)
        rate = 1 / grid.scale**2 if basis.family == "gaussian" else basis.rate / grid.scale
        return {
            "x": self.x,
            "s": self.s,
            "bounds": bounds,
            "terms": terms,
            "k": (rate, *basis.polynomial[1:], grid.guard, grid.reach(torch.float32)),
            "rows": self.rows,
            "term_count": len(self.terms),
            "channels": self.channels,
            "I": self.I,
            "O": self.O,
            "G": self.G,
            "FAMILY": basis.family,
            "NORMALIZE": grid.normalize,
            "SHIFTED": grid.shifted,
            "ORDER": highest_order(self.terms, for_x),
            "PRECISION": self.products,
            "BLOCK_B": tile.rows,
            "BLOCK_I": tile.inputs,
            "BLOCK_O": tile.outputs,
            "num_warps": tile.warps,
            "num_stages": tile.stages,
            "enable_fp_fusion": True,
        }

    def _on_a_tile_that_fits(self, kernel: str, launch: Callable[[Tile], None]) -> None:
        window = self._window() if self.grid.normalize else 0
        case = (self.weight.shape, self.weight.itemsize, self.products, self.s is None, window)
        *larger, smallest = tiles.choices("wide" if self.wide else kernel, *case)
        with torch.cuda.device(self.x.device.index if self.x.is_cuda else -1):  # Triton launches on the current device
            for tile in larger:
                attempt = (self.x.device, kernel, case, tile)
                if attempt not in _too_large:
                    try:
                        return launch(tile)
                    except triton.OutOfResources:
                        _too_large.add(attempt)
            launch(smallest)


@contextlib.contextmanager
def _summed_into(out: Tensor, count: int) -> Iterator[Tensor]:
    """Room for `count` summands of `out`, added afterwards in a fixed order. Atomics would not repeat."""
    summands = out if count == 1 else out.new_empty((count, *out.shape), dtype=torch.float32)
    yield summands
    if count > 1 and out.dtype == torch.float32:
        torch.sum(summands, 0, out=out)
    elif count > 1:
        out.copy_(summands.sum(0))


def _cdiv(a: int, b: int) -> int:
    return -(-a // b)
