"""The features as device functions. The formulas and names are `reference.py`'s.

Derivatives travel as tuples indexed by order. `K` is the kernel's `variants.Constants`.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ...grid import table as layout
from .. import protocol
from .knotted import bump, knotted_place
from .products import unstack
from .profiles import Place, gaussian_run

UNNORMALISED, NORMALISED, TAKEN = map(tl.constexpr, (layout.UNNORMALISED, layout.NORMALISED, layout.TAKEN))
SCALE, GUARD, BASIS, BOUNDS = map(tl.constexpr, (layout.SCALE, layout.GUARD, layout.BASIS, layout.BOUNDS))
DOMAIN_CHOSEN = tl.constexpr(layout.DOMAIN_CHOSEN)
REACH_IN_SCALES = tl.constexpr(protocol.REACH_IN_SCALES)
REACH_OF_A_RATIO = tl.constexpr(min(protocol.REACH_OF_A_RATIO.values()))


class Grid(NamedTuple):
    """A grid table's header. Without normalisation, the total is left out and the guard is 1."""

    bounds: tl.tensor  # a pointer, to the knots for a knotted basis
    chosen: tl.tensor
    inverse_scale: tl.tensor
    normalised: tl.tensor
    guard: tl.tensor
    reach: tl.tensor
    window: tl.tensor
    last: tl.tensor  # G - 1, or NaN if the table is not of this kernel's basis alone


class Domain(NamedTuple):
    i: tl.tensor
    lo: tl.tensor
    lo_tail: tl.tensor
    width: tl.tensor
    gain: tl.tensor  # dt/dx


@triton.jit
def quotient(a, b):
    """a / b to the last bit. `/` alone is approximate, and `tl.div_rn` calls a subroutine, which costs registers."""
    inverse = 1 / b
    estimate = a * inverse
    corrected = tl.fma(tl.fma(-estimate, b, a), inverse, estimate)
    return tl.where(tl.abs(estimate) < float("inf"), corrected, estimate)


@triton.jit
def read_grid(table, K: tl.constexpr):
    if K.KNOTS > 0:
        one = tl.full((), 1.0, tl.float32)
        grid = Grid(table, one, one, tl.full((), K.NORMALIZE, tl.int1), one * K.GUARD, one, one * K.G, one)
    else:
        scale, normalised = tl.load(table + SCALE), tl.load(table + NORMALISED) > TAKEN
        guard = tl.where(normalised, tl.load(table + GUARD), 1.0)
        reach = tl.where(guard == 0, REACH_OF_A_RATIO, scale * REACH_IN_SCALES)
        window = tl.minimum(tl.maximum(tl.ceil(K.WINDOW[0] * scale + K.WINDOW[1]), 2.0), K.G)
        is_whole = (tl.load(table + BASIS + K.SLOT) > TAKEN) & (normalised | (tl.load(table + UNNORMALISED) > TAKEN))
        last, chosen = tl.where(is_whole, K.G - 1.0, float("nan")), tl.load(table + DOMAIN_CHOSEN)
        grid = Grid(table + BOUNDS, chosen, quotient(1.0, scale), normalised, guard, reach, window, last)
    return grid


@triton.jit
def read_domain(grid, i, K: tl.constexpr):
    """Of inputs i. Padding inputs get the last one's."""
    if K.KNOTS > 0:
        domain = Domain(i, 0.0, 0.0, 1.0, 1.0)
    else:
        unit = quotient(1.0, tl.where(grid.chosen == 0, 1.0, grid.chosen))
        pieces = tl.load(grid.bounds + tl.arange(0, 4) * K.I + tl.minimum(i, K.I - 1)[:, :, None]) * unit
        lo, hi, lo_tail, hi_tail = unstack(pieces)
        width = tl.where(grid.chosen == 0, 1.0, (hi - lo) + (hi_tail - lo_tail))
        domain = Domain(i, lo, lo_tail, width, quotient(grid.last, width))
    return domain


@triton.jit
def locate(x, grid, domain, K: tl.constexpr):
    """x's position t in spacings; for a knotted basis, x itself."""
    t = x.to(tl.float32)
    if K.KNOTS == 0:
        t = quotient(t - domain.lo - domain.lo_tail, domain.width) * grid.last  # x = hi lands on the last centre
        t = tl.maximum(t, -grid.reach, propagate_nan=tl.PropagateNan.ALL)
        t = tl.minimum(t, K.G - 1 + grid.reach, propagate_nan=tl.PropagateNan.ALL)
    return t


@triton.jit
def place_of(t, grid, domain, K: tl.constexpr):
    if K.KNOTS > 0:
        place = knotted_place(t, grid.bounds + tl.minimum(domain.i, K.I - 1).to(tl.int64) * K.KNOTS, K)
    else:
        nearest = tl.floor(tl.minimum(tl.maximum(t, 0.0), K.G - 1) + 0.5)
        cell = tl.where(t == K.G - 1, t - 1, tl.floor(t))
        place = Place(t, tl.where(grid.guard == 0, nearest, t), cell, grid.inverse_scale, grid.guard == 0)
    return place


@triton.jit
def at_centre(place, g, factor, PROFILE: tl.constexpr, K: tl.constexpr):
    """factor * phi at centre g and its derivatives, as a tuple by order."""
    if K.KNOTS == 0:
        phi = PROFILE(place, g, factor, K.CONSTANTS, K.ORDER)
    elif K.IS_BUMP:
        phi = bump(place, tl.cast(g, tl.int32), factor, PROFILE, K)
    else:
        phi = PROFILE(place, tl.cast(g, tl.int32), factor, K)
    return phi


@triton.jit
def at_centres(place, first, factor, COUNT: tl.constexpr, PROFILE: tl.constexpr, K: tl.constexpr):
    """`at_centre` for COUNT centres from `first` on, as a tuple by centre."""
    phi, first = (), tl.cast(first, tl.float32)
    if K.RUN > 0:
        for j in tl.static_range(0, COUNT, K.RUN):
            phi = phi + gaussian_run(place, first + j, factor, min(K.RUN, COUNT - j), K)
    else:
        for j in tl.static_range(COUNT):
            phi = phi + (at_centre(place, first + j, factor, PROFILE, K),)
    return phi


@triton.jit
def zeros_by_order(like, ORDER: tl.constexpr):
    """Negative ones, which the compiler can leave out of a sum."""
    zeros = ()
    for _ in tl.static_range(ORDER + 1):
        zeros = zeros + (tl.full(like.shape, -0.0, tl.float32),)
    return zeros


@triton.jit
def add_scaled(sums, factor, phi):
    result = ()
    for n in tl.static_range(len(sums)):
        result = result + (sums[n] + factor * phi[n],)
    return result


@triton.jit
def combination(a, phi):
    result = a[0] * phi[0]
    for n in tl.static_range(1, len(a)):
        result += a[n] * phi[n]
    return result


@triton.constexpr_function
def binomial(n, m):
    return math.comb(n, m)  # noqa: TID251


@triton.jit
def if_normalised(totals, grid):
    result = ()
    for n in tl.static_range(len(totals)):
        result = result + (tl.where(grid.normalised, totals[n], 0.0),)
    return result


@triton.jit
def normalised(phi, totals, grid):
    """Leibniz's rule on phi = psi * total. It is linear, so it serves sums over the centres too."""
    totals = if_normalised(totals, grid)
    inverse = 1 / (totals[0] + grid.guard)
    psi = ()
    for n in tl.static_range(len(totals)):
        rest = phi[n]
        for m in tl.static_range(n):
            rest -= binomial(n, m) * psi[m] * totals[n - m]
        psi = psi + (rest * inverse,)
    return psi


@triton.jit
def coefficients_of_phi(of_psi, totals, grid):
    """The transpose of `normalised`: a and a factor, with sum_n of_psi[n] psi⁽ⁿ⁾ = factor * sum_n a[n] phi⁽ⁿ⁾."""
    ORDER: tl.constexpr = len(of_psi) - 1
    totals = if_normalised(totals, grid)
    inverse = 1 / (totals[0] + grid.guard)
    a = ()
    for down in tl.static_range(ORDER + 1):  # from the highest order
        rest = of_psi[ORDER - down]
        for up in tl.static_range(1, down + 1):
            rest -= binomial(ORDER - down + up, up) * a[up - 1] * (totals[up] * inverse)
        a = (rest,) + a
    return a, inverse
