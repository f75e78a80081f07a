"""The bases of `bases/knotted.py` as device functions. Each family's gives what a profile gives, in x."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ...bases import knotted
from .profiles import Place, times_gain

BUMP_REACH, TAU = tl.constexpr(knotted.BUMP_REACH), tl.constexpr(math.tau)


class KnottedPlace(NamedTuple):
    t: tl.tensor  # x itself
    knots: tl.tensor  # pointers to each input's row
    lowest: tl.tensor  # for splines: the first that reaches x
    elsewhere: tl.tensor  # the value of those that do not
    reaching: tuple  # the values of those that do, at order * (degree + 1) + spline. For a softmax, `nearest_bump`


@triton.jit
def knotted_place(x, knots, K: tl.constexpr):
    """Splines are made here, once for all the centres, from the knots around x's cell."""
    lowest, elsewhere, reaching = 0, 0.0, (0.0,)
    if K.DEGREE > 0:
        cell, previous = tl.full(x.shape, -1, tl.int32), tl.load(knots)
        elsewhere = tl.zeros_like(previous)
        for j in range(K.KNOTS):
            knot = tl.load(knots + j)
            cell += (x >= knot).to(tl.int32)
            elsewhere, previous = tl.where(previous > knot, float("nan"), elsewhere), knot
        lowest, reaching = cell - K.DEGREE, splines_around(x, knots, cell, K)
        if not K.FORGIVING:
            elsewhere = elsewhere + x * 0
    elif K.NORMALIZE and not K.IS_BUMP:
        reaching = nearest_bump(x, knots, K)
    return KnottedPlace(x, knots, lowest, elsewhere, reaching)


@triton.jit
def splines_around(x, knots, cell, K: tl.constexpr):
    left, right = (), ()
    for j in tl.static_range(K.DEGREE + 1):  # beyond the ends, the end knots stand in
        left = left + (tl.load(knots + tl.maximum(cell - j, 0)),)
        right = right + (tl.load(knots + tl.minimum(cell + 1 + j, K.KNOTS - 1)),)
    phi = (1.0,)
    for _ in tl.static_range(K.ORDER):
        phi = phi + (0.0,)
    for step in tl.static_range(K.DEGREE):
        raised = ()
        for n in tl.static_range(K.ORDER + 1):
            rising = 0.0
            for j in tl.static_range(step + 1):
                inverse_span = 1 / (right[j] - left[step - j])
                share, slope = inverse_span * phi[n * (step + 1) + j], 0.0
                if n > 0:
                    slope = inverse_span * phi[(n - 1) * (step + 1) + j] * n
                value = (right[j] - x) * share - slope + rising
                if K.FORGIVING and j == 0:
                    value = tl.where(left[step + 1] == left[0], 0.0, value)
                raised, rising = raised + (value,), (x - left[step - j]) * share + slope
            if K.FORGIVING:
                rising = tl.where(right[step + 1] == right[0], 0.0, rising)
            raised = raised + (rising,)
        phi = raised
    return phi


@triton.jit
def spline(place, g, factor, K: tl.constexpr):
    phi = ()
    for n in tl.static_range(K.ORDER + 1):
        value = 0.0
        for j in tl.static_range(K.DEGREE + 1):
            value = tl.where(place.lowest + j == g, place.reaching[n * (K.DEGREE + 1) + j], value)
        phi = phi + ((value + place.elsewhere) * factor,)
    return phi


@triton.jit
def bump(place, g, factor, PROFILE: tl.constexpr, K: tl.constexpr):
    rate = tl.load(place.knots + K.G + g)
    u = (place.t - tl.load(place.knots + g)) * rate
    u = tl.where(tl.abs(u) > BUMP_REACH, BUMP_REACH, u)
    in_u = PROFILE(
        Place(u, u, u, tl.full((), 1.0, tl.float32), tl.full((), 0, tl.int1)), 0.0, factor, K.CONSTANTS, K.ORDER
    )
    if K.FORGIVING:
        rate = tl.where(u == 0, 0.0, rate)
    return times_gain(in_u, rate)


@triton.jit
def nearest_bump(x, knots, K: tl.constexpr):
    """x's distance from it in widths, and its rate."""
    nearest, its_rate = tl.full(x.shape, float("inf"), tl.float32), tl.zeros(x.shape, tl.float32)
    for g in range(K.G):
        rate = tl.load(knots + K.G + g)
        u = (x - tl.load(knots + g)) * rate
        is_nearer = tl.abs(u) < tl.abs(nearest)
        nearest, its_rate = tl.where(is_nearer, u, nearest), tl.where(is_nearer, rate, its_rate)
    return nearest, its_rate


@triton.jit
def softmax(place, g, factor, K: tl.constexpr):
    nearest, its_rate = place.reaching
    rate = tl.load(place.knots + K.G + g)
    u = (place.t - tl.load(place.knots + g)) * rate
    slope, curvature = 2 * (nearest * its_rate - u * rate), 2 * (its_rate - rate) * (its_rate + rate)
    phi = (factor * tl.exp((tl.abs(nearest) - tl.abs(u)) * (tl.abs(nearest) + tl.abs(u))),)
    for n in tl.static_range(K.ORDER):
        phi = phi + (slope * phi[n] + n * curvature * phi[n - 1] if n > 0 else slope * phi[n],)
    return phi


@triton.jit
def sine_within_a_quarter(turns):
    """sin(2π turns), by Taylor's series. `tl.sin` keeps a stack for huge angles, which would count as a spill."""
    angle, series = turns * TAU, 1.0
    for done in tl.static_range(6):
        series = 1 - angle * angle * series * (1 / ((12 - 2 * done) * (13 - 2 * done)))
    return angle * series


@triton.jit
def wave(place, g, factor, K: tl.constexpr):
    frequency = tl.load(place.knots + g)
    turns = frequency * place.t
    turns = turns - tl.floor(turns + 0.5) + tl.load(place.knots + K.G + g)
    turns -= tl.floor(turns + 0.5)
    mirrored = tl.where(tl.abs(turns) > 0.25, tl.where(turns > 0, 0.5, -0.5) - turns, turns)
    sine, cosine = sine_within_a_quarter(mirrored) * factor, sine_within_a_quarter(0.25 - tl.abs(turns)) * factor
    return times_gain((sine, cosine, -sine, -cosine, sine, cosine), frequency * TAU)


@triton.jit
def polynomial(place, g, factor, K: tl.constexpr):
    """Clenshaw's recurrence, which sums the series from its last term. For powers it is Horner's."""
    IN_POWERS: tl.constexpr = K.CONSTANTS[0] != 0
    TERMS: tl.constexpr = (K.KNOTS - 2) // K.G
    rate, coefficients = tl.load(place.knots + 1), place.knots + 2 + g * TERMS
    u = (place.t - tl.load(place.knots)) * rate
    now, later = (), ()  # if they began as the same values, Triton would not carry `later` through the loop
    for _ in tl.static_range(K.ORDER + 1):
        now, later = now + (tl.zeros_like(u),), later + (tl.zeros_like(u),)
    for done in range(TERMS):  # unrolled, its loads would take Triton minutes to compile at a high degree
        twice = 1.0 if IN_POWERS else tl.where(done == TERMS - 1, 1.0, 2.0)
        earlier = (tl.load(coefficients + (TERMS - 1 - done)) * factor + u * now[0] * twice - later[0],)
        for n in tl.static_range(1, K.ORDER + 1):
            earlier = earlier + ((u * now[n] + now[n - 1] * n) * twice - later[n],)
        if not IN_POWERS:
            later = now
        now = earlier
    return times_gain(now, rate)
