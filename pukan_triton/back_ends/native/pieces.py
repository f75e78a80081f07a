"""A grid's features as polynomials on each cell between two centres, for csrc/runs.h and csrc/cells.h.

An edge is then one polynomial on each cell too, which costs fewer multiply-adds than its window and no exponential.
The fits are made from the reference and checked against it, so they serve any basis and scale that is smooth enough.
"""

import ctypes
import functools
import math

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
_NODES = np.polynomial.chebyshev.chebpts1(24)  # where a cell is sampled for the fit and the check, from -1 to 1
_TOLERANCE = 2 * torch.finfo(torch.float32).eps


@functools.lru_cache(maxsize=64)
def pieces(header: Header, centres: int, order: int) -> Pieces:
    """In float32, for the derivatives up to `order`: the fewest powers that reach its rounding, or none."""
    if not isinstance(header.basis, Basis) or centres > MOST_CENTRES:
        return Pieces()
    window = header.basis.window(torch.float32, order)
    if not window.per_scale:  # a spline's exact zeros would become rounding noise, of which Adam makes full steps
        return Pieces()
    span = min(centres, 2 * math.ceil(window.at(header.scale) / 2))

    # Far from the ends all cells are alike, so a short grid stands for a long one.
    short = min(centres, 2 * span)
    with np.errstate(under="ignore"):
        found = _fewest_powers(_sampled(header, short, span, order))
    if found is None:
        return Pieces()
    fits, margin = found
    repeats = np.ones(fits.shape[1], dtype=int)
    repeats[margin + short // 2 - 1] += centres - short
    by_power = np.ascontiguousarray(fits.repeat(repeats, 1))
    layouts = {"by_power": by_power, "by_centre": np.ascontiguousarray(by_power.swapaxes(2, 3))}
    pointers = {name: layout.ctypes.data_as(ctypes.c_void_p) for name, layout in layouts.items()}
    result = Pieces(powers=fits.shape[2], cells=repeats.sum(), margin=margin, span=span, **pointers)
    result.kept = layouts
    return result


def _sampled(header: Header, centres: int, span: int, order: int) -> np.ndarray:
    """The features that reach each cell, the widest margins included, as (orders, cells, nodes, span)."""
    grid = Grid(centres, header.basis.name, header.scale, ((0.0, centres - 1.0),), header.normalize, header.guard)
    cells = np.arange(-MOST_MARGIN, centres - 1 + MOST_MARGIN)
    x = torch.from_numpy(cells[:, None, None] + (1 + _NODES[:, None]) / 2)
    psi = reference.features(x, GridTable(table.encode(grid, 1, torch.float64), header.basis, centres), order)
    first_centres = np.clip(cells + 1 - span // 2, 0, centres - span)  # as in csrc/runs.h
    reached = first_centres[:, None, None] + np.arange(span)
    return np.stack([np.take_along_axis(own.squeeze(2).numpy(), reached, 2) for own in psi])


def _fewest_powers(psi: np.ndarray) -> tuple[np.ndarray, int] | None:
    """The fits as (orders, cells, powers, span), and how many of the cells lie beyond each end of the domain."""
    sizes = abs(psi).max((2, 3))  # each cell's own, so that the small slopes outside the domain keep their digits
    allowed = _TOLERANCE * sizes + 1e-14 * sizes.max(1, keepdims=True)
    for powers in _POWERS:
        at_nodes = np.polynomial.chebyshev.chebvander(_NODES, powers - 1)
        series = (at_nodes / np.square(at_nodes).sum(0)).T @ psi  # the columns are orthogonal at these nodes
        is_close = (abs(at_nodes @ series - psi).max((2, 3)) <= allowed).all(0)
        if is_close[MOST_MARGIN:-MOST_MARGIN].all():
            going_outwards = is_close[:MOST_MARGIN][::-1] & is_close[-MOST_MARGIN:]
            margin = [*going_outwards, False].index(False)
            kept = slice(MOST_MARGIN - margin, len(is_close) - MOST_MARGIN + margin)
            return (_to_powers(powers) @ series[:, kept]).astype(np.float32), margin
    return None


@functools.cache
def _to_powers(powers: int) -> np.ndarray:
    """The matrix from a Chebyshev series on (-1, 1) to powers of a u in (-1/2, 1/2), highest first."""
    matrix = np.zeros((powers, powers))
    for degree in range(powers):
        matrix[: degree + 1, degree] = np.polynomial.chebyshev.cheb2poly([0] * degree + [1])
    return (2.0 ** np.arange(powers)[:, None] * matrix)[::-1]
