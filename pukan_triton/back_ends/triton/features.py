"""The features as device functions. The formulas and names are `reference.py`'s.

Derivatives travel as tuples indexed by order. `K` is the kernel's `launch.Constants`.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ...grid import table as layout
from .. import protocol
from .knotted import bump, knotted_place
from .profiles import Place

UNNORMALISED, NORMALISED, TAKEN = map(tl.constexpr, (layout.UNNORMALISED, layout.NORMALISED, layout.TAKEN))
SCALE, GUARD, BASIS, BOUNDS = map(tl.constexpr, (layout.SCALE, layout.GUARD, layout.BASIS, layout.BOUNDS))
DOMAIN_CHOSEN = tl.constexpr(layout.DOMAIN_CHOSEN)
SHORT_GRID = tl.constexpr(13)  # the default Gaussian's window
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
        grid = Grid(table + BOUNDS, chosen, tl.div_rn(1.0, scale), normalised, guard, reach, window, last)
    return grid


@triton.jit
def read_domain(grid, i, K: tl.constexpr):
    """Of inputs i. Padding inputs get the last one's."""
    if K.KNOTS > 0:
        domain = Domain(i, 0.0, 0.0, 1.0, 1.0)
    else:
        unit, pieces = tl.div_rn(1.0, tl.where(grid.chosen == 0, 1.0, grid.chosen)), ()
        for index in tl.static_range(4):
            pieces = pieces + (tl.load(grid.bounds + index * K.I + tl.minimum(i, K.I - 1)) * unit,)
        lo, hi, lo_tail, hi_tail = pieces
        width = tl.where(grid.chosen == 0, 1.0, (hi - lo) + (hi_tail - lo_tail))
        domain = Domain(i, lo, lo_tail, width, tl.div_rn(tl.broadcast_to(grid.last, width.shape), width))
    return domain


@triton.jit
def locate(x, grid, domain, K: tl.constexpr):
    """x's position t in spacings; for a knotted basis, x itself."""
    t = x.to(tl.float32)
    if K.KNOTS == 0:
        offset, width = tl.broadcast(t - domain.lo - domain.lo_tail, domain.width)
        t = tl.div_rn(offset, width) * grid.last  # `/` is approximate, and x = hi must land on the last centre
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
def zeros_by_order(like, ORDER: tl.constexpr):
    zeros = ()
    for _ in tl.static_range(ORDER + 1):
        zeros = zeros + (tl.zeros(like.shape, tl.float32),)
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
    return math.comb(n, m)


@triton.jit
def normalised(phi, totals, grid):
    """Leibniz's rule on phi = psi * total. It is linear, so it serves sums over the centres too."""
    inverse = 1 / (totals[0] + grid.guard)
    psi = ()
    for n in tl.static_range(len(totals)):
        rest = phi[n]
        for m in tl.static_range(n):
            rest -= binomial(n, m) * psi[m] * totals[n - m]
        psi = psi + (rest * inverse,)
    return psi


@triton.jit
def window_totals(place, grid, PROFILE: tl.constexpr, K: tl.constexpr):
    """The sum of phi and of its derivatives over the centres that matter to it; zeros without normalisation."""
    if K.G <= SHORT_GRID or K.KNOTS > 0:  # a loop of known length is unrolled
        first, count = 0.0, K.G
    else:
        first = tl.minimum(tl.maximum(tl.floor(place.t - (grid.window / 2 - 1)), 0.0), K.G - grid.window)
        count = grid.window.to(tl.int32)
    totals = zeros_by_order(place.t, K.ORDER)
    if grid.normalised:
        for step in range(count):
            totals = add_scaled(totals, 1.0, at_centre(place, first + step, 1.0, PROFILE, K))
    return totals


@triton.jit
def coefficients_of_phi(of_psi, place, grid, PROFILE: tl.constexpr, K: tl.constexpr):
    """The transpose of `normalised`: a and a factor, with sum_n of_psi[n] psi⁽ⁿ⁾ = factor * sum_n a[n] phi⁽ⁿ⁾."""
    totals = window_totals(place, grid, PROFILE, K)
    inverse = 1 / (totals[0] + grid.guard)
    a = ()
    for down in tl.static_range(K.ORDER + 1):  # from the highest order
        rest = of_psi[K.ORDER - down]
        for up in tl.static_range(1, down + 1):
            rest -= binomial(K.ORDER - down + up, up) * a[up - 1] * (totals[up] * inverse)
        a = (rest,) + a
    return a, inverse
