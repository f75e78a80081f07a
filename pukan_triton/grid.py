"""Everything but the weights that defines a layer's function."""

import ast
import functools
import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from . import modes
from .bases import BASES

Domain = Sequence[float] | Sequence[Sequence[float]] | Tensor
Pairs = tuple[tuple[float, float], ...]

MAX_CENTERS = 2**20  # float32 still resolves an eighth of a spacing
MIN_SCALE, MAX_SCALE = 1e-2, 1e4  # within these, no intermediate overflows float32
MIN_GUARD = 1e-30  # a smaller one would vanish in float32 and leave 0/0


@dataclass(frozen=True)
class Grid:
    """Validated settings, as Python values so that no `.half()` rounds them. Build one with `Grid.create`."""

    num_centers: int
    basis: str
    scale: float
    domain: Pairs  # one pair for all inputs, or one for each
    normalize: bool
    guard: float
    key: str = field(init=False, repr=False, compare=False)  # the form in which a grid crosses a custom op
    cache: dict[Any, Any] = field(init=False, repr=False, compare=False)  # what back ends derive from the settings

    def __post_init__(self) -> None:
        object.__setattr__(self, "key", repr(self._settings()))
        object.__setattr__(self, "cache", {})

    def __reduce__(self) -> tuple[Any, ...]:
        return Grid, self._settings()

    def _settings(self) -> tuple[Any, ...]:
        return self.num_centers, self.basis, self.scale, self.domain, self.normalize, self.guard

    @staticmethod
    def create(
        in_features: int,
        num_centers: int,
        basis: str = "gaussian",
        scale: float | None = None,
        domain: Domain | None = None,
        normalize: bool = True,
        guard: float = 0.0,
    ) -> "Grid":
        """Check a user's arguments and fill in the defaults."""
        num_centers = checked_count("num_centers", num_centers, 2, MAX_CENTERS)
        if not isinstance(basis, str) or basis not in BASES:
            raise ValueError(f"basis must be one of {', '.join(BASES)}; got {basis!r}")
        if basis == "cubic":  # B-splines sum to one by themselves
            if scale is not None and scale != 1:
                raise ValueError(f"scale is always 1 for the cubic basis; got {scale!r}")
            scale, normalize = 1.0, False
        scale = _number("scale", 1.5 * BASES[basis].lowest_scale if scale is None else scale)
        if not MIN_SCALE <= scale <= MAX_SCALE:
            raise ValueError(f"scale must be from {MIN_SCALE} to {MAX_SCALE} grid spacings; got {scale}")
        guard = _number("guard", guard)
        if not (guard == 0 or MIN_GUARD <= guard <= 1 / MIN_GUARD):
            raise ValueError(f"guard must be 0, or from {MIN_GUARD} to {1 / MIN_GUARD:g}; got {guard}")
        if normalize not in (True, False):
            raise ValueError(f"normalize must be True or False; got {normalize!r}")
        pairs = _pairs(domain, in_features)
        return Grid(num_centers, basis, scale, pairs, bool(normalize), guard if normalize else 0.0)

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def from_key(key: str) -> "Grid":
        return Grid(*ast.literal_eval(key))

    @property
    def shifted(self) -> bool:
        """Whether the features are a pure ratio, so that dividing through by the nearest centre's value is exact."""
        return self.normalize and self.guard == 0

    def on_unit_domain(self) -> "Grid":
        if "unit" not in self.cache:
            self.cache["unit"] = replace(self, domain=((0.0, 1.0),))
        return self.cache["unit"]

    def reach(self, dtype: torch.dtype) -> float:
        """The distance from the grid, in spacings, at which the features have reached their limit in dtype."""
        if not self.shifted:
            return 1e3 * self.scale
        return 1e30 if dtype == torch.float64 else 1e9

    def bounds(self, in_features: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """(2, in_features): each input's lo, and its hi - lo rounded so that x = hi maps exactly to 1."""
        slot = (in_features, dtype, device)
        eager = modes.current() == "eager"
        if eager and slot in self.cache:
            return self.cache[slot]
        if not eager:
            return self._new_bounds(in_features, dtype, device)
        with torch.inference_mode(False):
            bounds = self._new_bounds(in_features, dtype, torch.device("cpu"))
            if not (bounds.isfinite().all() and (bounds[1] > 0).all()):
                raise ValueError(f"domain is too narrow or too wide for {dtype}: rescale the inputs")
            return self.cache.setdefault(slot, bounds.to(device))

    def _new_bounds(self, in_features: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        lo, hi = torch.tensor(self.domain, dtype=dtype, device=device).expand(in_features, 2).unbind(1)
        return torch.stack([lo, hi - lo])


def checked_count(name: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise ValueError(f"{name} must be an integer from {least} to {most}; got {value!r}")
    return int(value)


def _number(name: str, value: Any) -> float:
    if isinstance(value, Tensor) and value.requires_grad:
        raise ValueError(f"{name} is fixed and cannot be trained; pass a number")
    try:
        return modes.fixed(float(value))
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a number; got {value!r}") from None


def _pairs(domain: Domain | None, in_features: int) -> Pairs:
    if domain is None:
        return ((0.0, 1.0),)
    rows: Any = domain.tolist() if hasattr(domain, "tolist") else domain
    expected = f"domain must be one (lo, hi) pair, or one for each of the {in_features} inputs"
    try:
        if getattr(rows[0], "ndim", isinstance(rows[0], Sequence)) == 0:
            rows = [rows]
        pairs = tuple((modes.fixed(float(lo)), modes.fixed(float(hi))) for lo, hi in rows)
    except (TypeError, ValueError, LookupError):
        raise ValueError(f"{expected}; got {domain!r}") from None
    if len(pairs) not in (1, in_features):
        raise ValueError(f"{expected}; got {len(pairs)} pairs")
    for lo, hi in pairs:
        if not (lo < hi and math.isfinite(hi - lo)):
            raise ValueError(f"domain needs finite bounds with lo < hi; got ({lo}, {hi})")
    return pairs[:1] if len(set(pairs)) == 1 else pairs
