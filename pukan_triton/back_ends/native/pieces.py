"""A grid's features as polynomials on each cell between two centres, for csrc/runs.h and csrc/cells.h.

An edge is then one polynomial on each cell too, which costs fewer multiply-adds than its window and no exponential.
The fits are made from the reference and checked against it, so they serve any basis and scale that is smooth enough.
"""

import ctypes
import functools

import numpy as np
import torch

from ...bases import Basis
from ...grid import Grid, GridTable, table
from ...grid.table import Header
from .. import reference
from .library import Pieces

MOST_CENTRES = 512
MOST_MARGIN = 24  # cells beyond each end of the domain
_POWERS = (4, 6, 8, 10, 12)  # that csrc/cells.h is compiled for
_NODES = 24  # at which a cell is sampled, for the fit and the check
_TOLERANCE = 2 * torch.finfo(torch.float32).eps


@functools.lru_cache(maxsize=64)
def pieces(header: Header, centres: int, order: int) -> Pieces:
    """In float32, for the derivatives up to `order`: the fewest powers that reach its rounding, or none."""
    basis, scale, normalize, guard, _ = header
    if not isinstance(basis, Basis) or centres > MOST_CENTRES:
        return Pieces()
    window = basis.window(torch.float32, order).at(scale)
    span, cells = min(centres, window + window % 2), np.arange(-MOST_MARGIN, centres - 1 + MOST_MARGIN)
    nodes = np.polynomial.chebyshev.chebpts1(_NODES)  # across the cell, from -1 to 1
    grid = Grid(centres, basis.name, scale, ((0.0, centres - 1.0),), normalize, guard)
    values = GridTable(table.encode(grid, 1, torch.float64), basis, centres)
    psi = np.stack(
        [
            psi.numpy()
            for psi in reference.features(
                torch.from_numpy(cells[:, None, None] + (1 + nodes[:, None]) / 2), values, order
            )
        ]
    )
    spans = np.clip(cells + 1 - span // 2, 0, centres - span)[:, None] + np.arange(span)
    psi = np.take_along_axis(psi.squeeze(3), spans[None, :, None], 3)  # (orders, cells, nodes, span)

    sizes = abs(psi).max((2, 3))  # each cell's own, so that the small slopes outside the domain keep their digits
    allowed = _TOLERANCE * sizes + 1e-14 * sizes.max(1, keepdims=True)
    for powers in _POWERS:
        chebyshev = np.polynomial.chebyshev.chebvander(nodes, powers - 1)
        series = np.linalg.pinv(chebyshev) @ psi
        is_close = (abs(chebyshev @ series - psi).max((2, 3)) <= allowed).all(0)
        if is_close[MOST_MARGIN:-MOST_MARGIN].all():
            margin = int(np.cumprod(is_close[:MOST_MARGIN][::-1] & is_close[-MOST_MARGIN:]).sum())
            fits = _to_powers(powers) @ series[:, MOST_MARGIN - margin : len(cells) - MOST_MARGIN + margin]
            fits = fits.astype(np.float32)
            layouts = {"by_power": fits, "by_centre": fits.swapaxes(2, 3).copy()}
            pointers = {name: layout.ctypes.data_as(ctypes.c_void_p) for name, layout in layouts.items()}
            result = Pieces(powers=powers, cells=fits.shape[1], margin=margin, span=span, **pointers)
            result.kept = layouts
            return result
    return Pieces()


def _to_powers(powers: int) -> np.ndarray:
    """The matrix from a Chebyshev series on (-1, 1) to powers of a u in (-1/2, 1/2), highest first."""
    matrix = np.zeros((powers, powers))
    for degree in range(powers):
        matrix[: degree + 1, degree] = np.polynomial.chebyshev.cheb2poly([0] * degree + [1])
    return (2.0 ** np.arange(powers)[:, None] * matrix)[::-1]
