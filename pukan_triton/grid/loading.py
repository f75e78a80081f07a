"""Weights mean nothing on another grid, so a layer loads both or neither, under strict=False too."""

import re
from typing import Any

from torch import Tensor

# The keys under which a state dict holds `weight`: plain, pruned, or parametrized.
_WEIGHT_KEY = re.compile(r"weight(_orig|_g|_v)?|parametrizations\.weight\.original\d*")
_NEWER_KEY = {"weight_g": "parametrizations.weight.original0", "weight_v": "parametrizations.weight.original1"}


def saved_weight(saved: dict[str, Any], prefix: str, own: dict[str, Any]) -> Tensor | None:
    """A tensor of the saved weight, or None if nothing of it or the grid was saved. Raises `ValueError` for a part."""
    weights = _weights(saved, prefix)
    if prefix + "grid_table" not in saved:
        if weights:
            raise ValueError("missing, so the weight's grid is unknown; to set it alone, use layer.weight.copy_")
        return None
    if _shapes(weights) != (needed := _shapes(_weights(own, ""))):
        raise ValueError(f"it comes with {_shapes(weights) or 'no weight'}, and the layer needs {needed}")
    return next(iter(weights.values()))


def _weights(state: dict[str, Any], prefix: str) -> dict[str, Tensor]:
    own = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
    return {_NEWER_KEY.get(key, key): value for key, value in own.items() if _WEIGHT_KEY.fullmatch(key)}


def _shapes(weights: dict[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {key: tuple(weight.shape) for key, weight in weights.items()}
