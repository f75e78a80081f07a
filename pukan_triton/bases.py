"""The radial profiles k(s), as constants that every back end reads."""

import functools
import math
from typing import NamedTuple

import torch


class Basis(NamedTuple):
    family: str  # which formula evaluates it: "gaussian", "matern" or "cubic"
    lowest_scale: float  # where k(1/scale) = 1/e; below it neighbours barely overlap
    rate: float = 0.0  # Matérn: k = P(r) exp(-r) with r = rate * s
    polynomial: tuple[float, float, float] = (0.0, 0.0, 0.0)  # Matérn: P, constant term first


BASES = {
    "gaussian": Basis("gaussian", 1.0),
    "matern12": Basis("matern", 1.4142, math.sqrt(2), (1.0, 0.0, 0.0)),
    "matern32": Basis("matern", 1.1413, math.sqrt(6), (1.0, 1.0, 0.0)),
    "matern52": Basis("matern", 1.0887, math.sqrt(10), (1.0, 1.0, 1 / 3)),
    "cubic": Basis("cubic", 1.0),
}


def matern_polynomial(basis: str, order: int) -> tuple[float, float, float]:
    """Q such that the order-th derivative of P(r) exp(-r) is Q(r) exp(-r)."""
    q0, q1, q2 = BASES[basis].polynomial
    for _ in range(order):
        q0, q1, q2 = q1 - q0, 2 * q2 - q1, -q2
    return q0, q1, q2


@functools.lru_cache(maxsize=1024)
def window(basis: str, scale: float, dtype: torch.dtype, order: int) -> int:
    """How many centres around an input decide its features, up to the order-th derivative, to dtype's rounding."""
    family, _, rate, (p0, p1, p2) = BASES[basis]
    if family == "cubic":
        return 4

    def log_profile(s: float) -> float:
        r = rate * s
        return -s * s if family == "gaussian" else math.log(p0 + p1 * r + p2 * r * r) - r

    def log_left_out(width: int) -> float:
        # The nearest centre is within half a spacing, and those left out at least half a window away.
        s = width / 2 / scale
        growth = max(1.0, s if family == "gaussian" else 1.0)  # of a derivative's tail, relative to its peak
        return log_profile(s) - log_profile(0.5 / scale) + order * math.log(growth)

    # Both tails are left out, each about `scale` centres deep.
    limit = math.log(torch.finfo(dtype).eps / max(1.0, scale / 2))
    width = 2
    while log_left_out(width) > limit:
        width += 1
    return width
