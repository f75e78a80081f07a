"""Checkpoint format 1, which kept the grid in Python values, as format 2."""

import struct
from typing import Any

import torch
from torch import Tensor

from . import table
from .settings import Grid

# Magic, version, centres, basis, scale, normalize, guard. Then lo and hi for every input.
_HEADER = struct.Struct("<4sHI16sd?d")
_PAIR = struct.Struct("<dd")


def migrate_state_dict(state: dict[str, Any], prefix: str) -> None:
    """Replace a layer's `_extra_state`, if there is one, by its `grid_table`."""
    if (saved := state.pop(prefix + "_extra_state", None)) is None:
        return
    if not isinstance(saved, Tensor) or saved.dtype != torch.uint8 or saved.dim() != 1:
        raise ValueError("the format-1 grid is not a uint8 vector: cast or average a checkpoint after loading it")
    raw = bytes(saved.tolist())
    if not raw.startswith(b"PUKN\1\0") or len(raw) <= _HEADER.size or (len(raw) - _HEADER.size) % _PAIR.size:
        raise ValueError("the format-1 grid is damaged")
    _, _, num_centers, basis, scale, normalize, guard = _HEADER.unpack_from(raw)
    domain = list(_PAIR.iter_unpack(raw[_HEADER.size :]))
    name = basis.rstrip(b"\0").decode(errors="replace")
    grid = Grid.create(len(domain), num_centers, name, scale, domain, normalize, guard)
    state[prefix + "grid_table"] = table.encode(grid, len(domain), torch.float64)
