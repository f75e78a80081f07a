"""One device function for each family of bases, named after it. The formulas and names are those in `bases`.

Each returns factor * phi at centre g and its derivatives in t, as a tuple by order.
The compiler hoists what depends on the place alone out of loops over g.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .products import opaque

LOG2_E = tl.constexpr(1.4426950408889634)


class Place(NamedTuple):
    t: tl.tensor
    anchor: tl.tensor
    cell: tl.tensor
    inverse_scale: tl.tensor
    is_ratio: tl.tensor


@triton.jit
def times_gain(in_t, gain):
    """Derivatives in t as derivatives in x."""
    in_x, power = (in_t[0],), gain
    for n in tl.static_range(1, len(in_t)):
        in_x, power = in_x + (in_t[n] * power,), power * gain
    return in_x


@triton.jit
def side_of(place, g):
    return tl.where(place.cell >= g, 1.0, -1.0)


@triton.jit
def further_than_anchor(place, g):
    side = side_of(place, g)
    return side * (place.anchor - g) + (side - side_of(place, place.anchor)) * (place.t - place.anchor)


@triton.jit
def gaussian(place, g, factor, CONSTANTS: tl.constexpr, ORDER: tl.constexpr):
    return hermite(gaussian_decay(place, g, factor), place, g, 0, ORDER)


@triton.jit
def gaussian_decay(place, g, factor):
    rate, steps = place.inverse_scale * place.inverse_scale * LOG2_E, g - place.anchor
    return factor * tl.exp2(steps * ((2 * rate) * (place.t - place.anchor) + -rate * steps))


@triton.jit
def hermite(decay, place, first, j, ORDER: tl.constexpr):
    """The Gaussian at centre first + j, and its derivatives."""
    phi, rate = (decay,), 2 * place.inverse_scale * place.inverse_scale
    for n in tl.static_range(ORDER):
        slope = (rate * (first - place.anchor) + rate * j) * phi[n]
        if n > 0:
            slope -= tl.where(place.is_ratio, 0.0, n * rate) * phi[n - 1]
        phi = phi + (slope,)
    return phi


@triton.jit
def gaussian_walk(place, first, factor, COUNT: tl.constexpr):
    """The Gaussian at COUNT centres from `first` on, with two exponentials in all; and whether they come last to first.

    Each value is its neighbour's times a ratio, and each ratio is the one before times a constant. The walk starts at
    the end nearer to t, so it climbs for at most half the run.
    """
    rate, last = place.inverse_scale * place.inverse_scale * LOG2_E, first + (COUNT - 1)
    from_first, from_last = place.t - first, last - place.t
    goes_down = from_last < from_first
    walk = (gaussian_decay(place, tl.where(goes_down, last, first), factor),)
    ratio = tl.exp2((2 * rate) * tl.minimum(from_first, from_last) - rate)
    for step in tl.static_range(COUNT - 1):
        walk = walk + (walk[step] * (ratio * tl.exp2(rate * (-2.0 * step)) if step else ratio),)
    return walk, goes_down


@triton.jit
def can_walk(place):
    """A narrow Gaussian would lose digits on the way."""
    return place.inverse_scale <= 1


@triton.jit
def gaussian_run(place, first, factor, COUNT: tl.constexpr, K: tl.constexpr):
    """`gaussian` at COUNT centres from `first` on."""
    if can_walk(place):
        walk, goes_down = gaussian_walk(place, first, factor, COUNT)
        decays = ()
        for j in tl.static_range(COUNT):
            decays = decays + (opaque(tl.where(goes_down, walk[COUNT - 1 - j], walk[j]), K),)
    else:
        decays = ()
        for j in tl.static_range(COUNT):
            decays = decays + (opaque(gaussian_decay(place, first + j, factor), K),)
    phi = ()
    for j in tl.static_range(COUNT):
        phi = phi + (hermite(decays[j], place, first, j, K.ORDER),)
    return phi


@triton.jit
def matern(place, g, factor, CONSTANTS: tl.constexpr, ORDER: tl.constexpr):
    rate = CONSTANTS[0] * place.inverse_scale
    decay, dr_dt = factor * tl.exp2((rate * -LOG2_E) * further_than_anchor(place, g)), rate * side_of(place, g)
    r = dr_dt * (place.t - g)
    q0, q1, q2 = 1.0, CONSTANTS[1], CONSTANTS[2]
    phi = ()
    for _ in tl.static_range(ORDER + 1):
        phi = phi + ((q0 + r * (q1 + r * q2)) * decay,)
        q0, q1, q2, decay = q1 - q0, 2 * q2 - q1, -q2, decay * dr_dt
    return phi


@triton.jit
def cubic(place, g, factor, CONSTANTS: tl.constexpr, ORDER: tl.constexpr):
    side = side_of(place, g)
    distance, cells_away = side * (place.t - g), side * (place.cell + 0.5 - g)
    outer = tl.maximum(2 - distance, 0.0, propagate_nan=tl.PropagateNan.ALL)
    inner = tl.maximum(1 - distance, 0.0, propagate_nan=tl.PropagateNan.ALL)
    return (
        factor * (outer * outer * outer - 4 * inner * inner * inner) * (1 / 6),
        factor * side * (2 * inner * inner - 0.5 * outer * outer),
        factor * (outer - 4 * inner),
        factor * side * tl.where(cells_away < 1, 3.0, tl.where(cells_away < 2, -1.0, 0 * place.t)),
        factor * 0 * distance,
        factor * 0 * distance,
    )


@triton.jit
def sech2(place, g, factor, CONSTANTS: tl.constexpr, ORDER: tl.constexpr):
    side, rate = side_of(place, g), 2 * place.inverse_scale
    q = tl.exp2((rate * -LOG2_E) * side * (place.t - g))
    inverse = 1 / (1 + q)
    k = 4 * factor * tl.exp2((rate * -LOG2_E) * further_than_anchor(place, g)) * inverse * inverse
    u = rate * side * (q - 1) * inverse  # k' / k
    u2, r2 = u * u, rate * rate
    return (
        k,
        k * u,
        k * (1.5 * u2 - 0.5 * r2),
        k * u * (3 * u2 - 2 * r2),
        k * (7.5 * u2 * (u2 - r2) + r2 * r2),
        k * u * (u2 * (22.5 * u2 - 30 * r2) + 8.5 * r2 * r2),
    )
