"""A grid as one floating-point vector: the layer's buffer, and what the kernels read. docs/architecture.md draws it.

Every entry that a kernel reads is linear in the settings, so the average of two tables is a table.
"""

import ctypes
import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import modes
from ..bases import BASES, BY_SLOT, KNOTTED, Basis, Knotted
from .settings import Grid, checked_pairs

VERSION = 2
PIECES = 4  # a number is the sum of this many float32 values, which is exact for a float64. Float32 code reads two
SLOTS = 32

# Where the entries start. A choice has an entry for each option, 1 if it is taken: averaging keeps the zeros exact.
FORMAT, DOMAIN_CHOSEN, UNNORMALISED, NORMALISED = range(4)
SCALE = 4
GUARD = SCALE + PIECES
BASIS = GUARD + PIECES
# lo and hi, as (PIECES, 2, inputs), are divided by DOMAIN_CHOSEN. An open domain is all zeros and reads as (0, 1),
# so that an average of tables has the average of the domains that were chosen.
BOUNDS = BASIS + SLOTS
TAKEN = 0.98  # a choice above this is taken; below, the table is a mix of two kinds of layer
COPIES = 5  # the entries, and then each of their four bytes as a number, which survives a cast to a half type
_HEADER_BYTES = {dtype: ctypes.c_char * (BOUNDS * dtype.itemsize) for dtype in (torch.float32, torch.float64)}


class GridTable(NamedTuple):
    """A table as back ends take it: contiguous, and in the features' dtype. For a knotted basis, its knots."""

    values: Tensor
    basis: Basis | Knotted  # picks the code. If `values` mark another, the result is NaN
    num_centers: int


class Header(NamedTuple):
    """The settings that all inputs share."""

    basis: Basis | Knotted
    scale: float
    normalize: bool
    guard: float
    domain_chosen: float  # 0 or 1, unless tables were averaged


class Examined:
    """A table that was found fit for calls, and what it takes to see at once that it still is.

    After every `pause` calls it says no once, so that the layer can look at its input.
    """

    __slots__ = ("address", "header", "header_then", "memory", "table", "turns", "values")

    def __init__(self, table: GridTable, pause: float) -> None:
        self.table, self.values, self.address = table, table.values, table.values.data_ptr()
        self.memory = self.values.detach()  # an alias, so that no other tensor gets this address
        viewed = _HEADER_BYTES[self.values.dtype] if self.values.is_cpu else ctypes.c_char * 0
        self.header = viewed.from_address(self.address)  # a live view, on the CPU; on a device, of nothing
        self.header_then = self.header.raw
        self.turns = itertools.cycle([True] if pause == math.inf else [True] * int(pause) + [False])

    def still_holds(self, values: Tensor) -> bool:
        if values is self.values and values.data_ptr() == self.address and self.header.raw == self.header_then:
            return next(self.turns)
        return False


def length(inputs: int) -> int:
    return COPIES * (BOUNDS + PIECES * 2 * inputs)


def feature_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def encode(grid: Grid, inputs: int, dtype: torch.dtype, domain_chosen: bool = True) -> Tensor:
    """The table, on the CPU, for a layer of that dtype."""
    entries = entries_of(grid, inputs, dtype, domain_chosen)
    with np.errstate(over="ignore"):
        digits = entries.astype("<f4").view(np.uint8).reshape(-1, 4).T
    return torch.tensor(np.concatenate([entries, *digits]), dtype=feature_dtype(dtype), device="cpu")


@np.errstate(over="ignore")
def entries_of(grid: Grid, inputs: int, dtype: torch.dtype, domain_chosen: bool = True) -> np.ndarray:
    """The part of the table that back ends read."""
    ends = np.broadcast_to(np.array(grid.domain).T, (2, inputs))
    widths = ends[1] - ends[0]
    if dtype != torch.float64 and not (abs(ends).max() < 1e38 and widths.min() > 1e-37):
        raise ValueError("domain is too narrow or too wide for float32: rescale the inputs, or build in float64")
    entries = np.zeros(length(inputs) // COPIES)
    entries[[FORMAT, DOMAIN_CHOSEN]] = VERSION, domain_chosen
    entries[[NORMALISED if grid.normalize else UNNORMALISED, BASIS + BASES[grid.basis].slot]] = 1
    entries[SCALE:BASIS] = _pieces(np.array([grid.scale, grid.guard]), 0).T.ravel()
    # Float32 code ignores a bound's rounding error where that is harmless, so that x = hi lands on the last centre.
    entries[BOUNDS:] = _pieces(ends, 2**-20 * widths).ravel() * domain_chosen
    return entries


def _pieces(values: np.ndarray, negligible: np.ndarray | float) -> np.ndarray:
    def single(rest: np.ndarray) -> np.ndarray:  # what float32 cannot hold is left to the last piece
        return np.nan_to_num(rest.astype(np.float32), posinf=0, neginf=0).astype(np.float64)

    head = single(values)
    tail = single(values - head) * (abs(values - head) > negligible)
    third = single(values - head - tail)
    return np.stack([head, tail, third, values - head - tail - third])


def decode(table: Tensor, inputs: int, num_centers: int) -> Grid:
    """Raises `ValueError` for what is not a table of that many inputs. It waits for the device."""
    check_shape(table, inputs)
    table = usable(table.cpu(), torch.float64)
    basis, scale, normalize, guard, _ = _parse(table[:BOUNDS].tolist())
    return Grid(num_centers, basis.name, scale, checked_pairs(bounds(table, inputs).T, inputs), normalize, guard)


def bounds(table: Tensor, inputs: int) -> Tensor:
    """lo and hi, as (2, inputs) in float64 on the CPU."""
    entries = usable(table.cpu(), torch.float64)
    pieces, chosen = entries[BOUNDS : len(entries) // COPIES].reshape(PIECES, 2, inputs), entries[DOMAIN_CHOSEN]
    return sum(pieces[1:], pieces[0]) / chosen if chosen else entries.new_tensor([[0], [1]]).repeat(1, inputs)


def header(table: Tensor) -> Header:
    """Of a contiguous CPU table in float32 or float64. It is read afresh, and takes under a microsecond."""
    return _parse_bytes(_HEADER_BYTES[table.dtype].from_address(table.data_ptr()).raw)


def header_of(table: GridTable) -> Header:
    return header(table.values) if table.values.dim() == 1 else _knotted_header(table.basis)


def settings_key(table: GridTable) -> tuple[Any, ...]:
    """Equal for tables whose calls can share their checks and plans. It does not wait for a device."""
    values, basis, num_centers = table
    is_readable = type(values) is Tensor and values.is_cpu and values.dim() == 1
    raw_header = _HEADER_BYTES[values.dtype].from_address(values.data_ptr()).raw if is_readable else None
    return basis, num_centers, type(values), values.dtype, values.device, raw_header


@functools.cache
def _knotted_header(basis: Knotted) -> Header:
    return Header(basis, 1.0, basis.normalize, basis.guard, 1.0)


@functools.lru_cache(maxsize=256)
def _parse_bytes(raw: bytes) -> Header:
    return _parse(np.frombuffer(raw, f"f{len(raw) // BOUNDS}").tolist())


def _parse(entries: list[float]) -> Header:
    forms, slots = entries[UNNORMALISED:SCALE], entries[BASIS:BOUNDS]
    scale, guard = sum(entries[SCALE:GUARD]), sum(entries[GUARD:BASIS])
    if not (abs(sum(forms) - 1) < 1 - TAKEN and abs(sum(slots) - 1) < 1 - TAKEN and scale > 0 and guard >= 0):
        raise ValueError("the grid table is damaged or uninitialised: load a checkpoint, or call reset_parameters()")
    if min(forms) > 1e-6 or sorted(slots)[-2] > 1e-6:
        raise ValueError("the grid table is a mix of layers that differ in `basis` or `normalize`")
    basis = BY_SLOT.get(slots.index(max(slots)))
    if abs(entries[FORMAT] - VERSION) > 0.25 or basis is None:
        raise ValueError(f"the grid table (format {entries[FORMAT]:.0f}) is from a later release: upgrade pukan_triton")
    return Header(basis, scale, entries[NORMALISED] > TAKEN, guard, entries[DOMAIN_CHOSEN])


def usable(table: Tensor, dtype: torch.dtype) -> Tensor:
    """The table as back ends take it for features of that dtype. The rounding of a cast to a half type is undone."""
    if table.dtype == dtype and table.is_contiguous():
        return table
    if table.dtype.itemsize < 4:
        entries, exact = table.view(COPIES, -1)[0], _from_bytes(table)
        # The bytes of an average of two different grids mean nothing.
        table = torch.cat([exact.where(exact.to(table.dtype) == entries, entries), table[len(entries) :]])
    return table.to(dtype).contiguous()


def unrounded(table: Tensor, inputs: int) -> Tensor:
    """A checkpoint's table. If it has been through a half type and back, it returns to that type, for `usable`."""
    check_shape(table, inputs)
    entries, exact = table.view(COPIES, -1)[0], _from_bytes(table)
    halves = (half for half in (torch.bfloat16, torch.float16) if torch.equal(exact.to(half).to(table.dtype), entries))
    return table.to(next(halves, table.dtype))


def _from_bytes(table: Tensor) -> Tensor:
    return table.view(COPIES, -1)[1:].T.round().to(torch.uint8).contiguous().view(torch.float32).flatten()


def check_shape(table: Tensor, inputs: int) -> None:
    if not isinstance(table, Tensor) or table.shape != (length(inputs),):
        raise ValueError(f"the grid table is not that of a layer with {inputs} inputs")
    if not table.is_floating_point() or table.dtype.itemsize < 2:
        raise ValueError(f"the grid table was cast to {table.dtype}, which cannot hold it")


def resolved(table: Tensor, last_known: str, num_centers: int) -> GridTable:
    """A usable table, with the basis that it marks wherever that can be read without waiting for a device."""
    if last_known in KNOTTED:
        return GridTable(table, KNOTTED[last_known], num_centers)
    return GridTable(table, header(table).basis if modes.is_on_host(table) else BASES[last_known], num_centers)


def check_resolution(grid: Grid, dtype: torch.dtype) -> None:
    if dtype != torch.float64 and any(np.float32(lo) == np.float32(hi) for lo, hi in grid.domain):
        raise ValueError("domain is too narrow for float32 to tell lo from hi: rescale the inputs, or use float64")
