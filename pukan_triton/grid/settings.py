"""A grid as validated Python values, for building layers and for tools that work on the host."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import modes
from ..bases import BASES

Domain = Sequence[float] | Sequence[Sequence[float]] | Tensor
Pairs = tuple[tuple[float, float], ...]

MAX_CENTERS = 2**20  # float32 still resolves an eighth of a spacing
MIN_SCALE, MAX_SCALE = 1e-2, 1e4  # within these, no intermediate overflows float32
MIN_GUARD, MAX_GUARD = 1e-30, 1e30  # a smaller one would vanish in float32 and leave 0/0


@dataclass(frozen=True)
class Grid:
    """Build one from a user's arguments with `Grid.create`. Format-1 pickles give the fields in this order."""

    num_centers: int
    basis: str
    scale: float
    domain: Pairs  # one pair for all inputs, or one for each
    normalize: bool
    guard: float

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
        if normalize not in (True, False):
            raise ValueError(f"normalize must be True or False; got {normalize!r}")
        scale, normalize = BASES[basis].checked(None if scale is None else _number("scale", scale), bool(normalize))
        if not MIN_SCALE <= scale <= MAX_SCALE:
            raise ValueError(f"scale must be from {MIN_SCALE} to {MAX_SCALE} grid spacings; got {scale}")
        guard = _number("guard", guard)
        if not (guard == 0 or MIN_GUARD <= guard <= MAX_GUARD):
            raise ValueError(f"guard must be 0, or from {MIN_GUARD} to {MAX_GUARD}; got {guard}")
        pairs = checked_pairs(domain, in_features)
        return Grid(num_centers, basis, scale, pairs, normalize, guard if normalize else 0.0)

    def bounds(self) -> tuple[Tensor, Tensor]:
        """lo and hi, in float64 on the CPU."""
        lo, hi = torch.tensor(self.domain, dtype=torch.float64, device="cpu").unbind(1)
        return lo, hi

    def on_range(self, lo: Tensor, hi: Tensor, **changes: Any) -> "Grid":
        """A grid of the same kind between other bounds."""
        return Grid(**{**vars(self), "domain": checked_pairs(torch.stack([lo, hi], 1), len(lo)), **changes})


def checked_count(name: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise ValueError(f"{name} must be an integer from {least} to {most}; got {value!r}")
    return int(value)


def checked_pairs(domain: Domain | None, in_features: int) -> Pairs:
    if domain is None:
        return ((0.0, 1.0),)
    _check_untrained("domain", domain)
    rows: Any = domain.tolist() if hasattr(domain, "tolist") else domain
    expected = f"domain must be one (lo, hi) pair, or one for each of the {in_features} inputs"
    try:
        is_one_pair = getattr(rows[0], "ndim", isinstance(rows[0], Sequence)) == 0
        given = [(lo, hi) for lo, hi in ([rows] if is_one_pair else rows)]
    except (TypeError, ValueError, LookupError):
        raise ValueError(f"{expected}; got {domain!r}") from None
    if len(given) not in (1, in_features):
        raise ValueError(f"{expected}; got {len(given)} pairs")
    pairs = tuple((_number("domain", lo), _number("domain", hi)) for lo, hi in given)
    for lo, hi in pairs:
        if not (lo < hi and math.isfinite(hi - lo)):
            raise ValueError(f"domain needs finite bounds with lo < hi; got ({lo}, {hi})")
    return pairs[:1] if len(set(pairs)) == 1 else pairs


def _number(name: str, value: Any) -> float:
    _check_untrained(name, value)
    try:
        return modes.fixed(float(value))
    except (TypeError, ValueError):
        raise ValueError(f"{name} takes numbers; got {value!r}") from None


def _check_untrained(name: str, value: Any) -> None:
    if isinstance(value, Tensor) and value.requires_grad:
        raise ValueError(f"{name} is fixed and cannot be trained; pass numbers, or a detached tensor")
