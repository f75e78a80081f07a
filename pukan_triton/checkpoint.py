"""A grid as the uint8 tensor in a `state_dict`. Bytes survive casts, safetensors and sharding; floats do not."""

import struct

import torch
from torch import Tensor

from .grid import Grid

VERSION = 1
# Magic, version, centres, basis, scale, normalize, guard. Then lo and hi for every input: the length depends on
# nothing but the layer's width, because distributed checkpoints load in place.
_HEADER = struct.Struct("<4sHI16sd?d")
_PAIR = struct.Struct("<dd")
_MAGIC = b"PUKN"


def encode(grid: Grid, in_features: int) -> Tensor:
    header = _HEADER.pack(
        _MAGIC, VERSION, grid.num_centers, grid.basis.encode(), grid.scale, grid.normalize, grid.guard
    )
    domain = b"".join(_PAIR.pack(*pair) for pair in grid.domain) * (in_features // len(grid.domain))
    return torch.tensor(list(header + domain), dtype=torch.uint8, device="cpu")


def decode(state: object, in_features: int) -> Grid:
    if not isinstance(state, Tensor) or state.dtype != torch.uint8 or state.dim() != 1:
        raise ValueError("the saved grid is not a uint8 vector: when casting or averaging a checkpoint, copy it as is")
    raw = bytes(state.tolist())
    if len(raw) < _HEADER.size or not raw.startswith(_MAGIC):
        raise ValueError("the saved grid is damaged, or was not written by a PUKANLayer")
    _, version, num_centers, basis, scale, normalize, guard = _HEADER.unpack_from(raw)
    if version != VERSION:
        raise ValueError(f"the saved grid has format {version}, and this release reads {VERSION}: upgrade pukan_triton")
    saved_inputs = (len(raw) - _HEADER.size) / _PAIR.size
    if saved_inputs != in_features:
        raise ValueError(f"the saved grid has {saved_inputs:g} inputs, and the layer {in_features}")
    domain = list(_PAIR.iter_unpack(raw[_HEADER.size :]))
    name = basis.rstrip(b"\0").decode(errors="replace")
    return Grid.create(in_features, num_centers, name, scale, domain, normalize, guard)
