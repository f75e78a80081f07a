"""The features as Triton device functions. The formulas and names are `reference.py`'s.

`k` is the run-time tuple (rate, p1, p2, guard, reach): the profile's rate per spacing, Matérn's polynomial, and
the grid's guard and reach. Derivatives travel as tuples indexed by order.
"""

import triton
import triton.language as tl


@triton.jit
def locate(x, bounds, i, k, I: tl.constexpr, G: tl.constexpr):
    """x's position t in spacings, and dt/dx, for inputs i."""
    lo = tl.load(bounds + i, i < I, other=0.0)
    width = tl.load(bounds + I + i, i < I, other=1.0)
    offset, widths = tl.broadcast(x.to(tl.float32) - lo, width)
    t = tl.div_rn(offset, widths) * (G - 1)  # `/` is approximate, and x = hi must land on the last centre
    t = tl.maximum(t, -k[4], propagate_nan=tl.PropagateNan.ALL)
    return tl.minimum(t, G - 1 + k[4], propagate_nan=tl.PropagateNan.ALL), (G - 1) / width


@triton.jit
def profile(t, g, factor, k, G: tl.constexpr, FAMILY: tl.constexpr, SHIFTED: tl.constexpr, ORDER: tl.constexpr):
    """factor * phi at centre g, and its derivatives in t. What depends on t alone is hoisted out of loops over g."""
    rate, rate_base2 = k[0], k[0] * 1.4426950408889634
    anchor = tl.floor(tl.minimum(tl.maximum(t, 0.0), G - 1) + 0.5) if SHIFTED else t
    if FAMILY == "gaussian":
        j = g - anchor
        phi = (factor * tl.exp2(j * ((2 * rate_base2) * (t - anchor) - rate_base2 * j)),)
        for n in tl.static_range(ORDER):
            slope = (2 * rate) * j * phi[n]
            if n > 0 and not SHIFTED:
                slope -= (2 * rate * n) * phi[n - 1]
            phi = phi + (slope,)
    else:
        cell = tl.where(t == G - 1, t - 1, tl.floor(t))
        side = tl.where(cell >= g, 1.0, -1.0)
        distance = side * (t - g)
        if FAMILY == "matern":
            exponent = -distance
            if SHIFTED:
                exponent = side * (g - anchor) - (side - tl.where(cell >= anchor, 1.0, -1.0)) * (t - anchor)
            decay, r = factor * tl.exp2(rate_base2 * exponent), rate * distance
            q0, q1, q2 = 1.0, k[1], k[2]
            phi = ()
            for _ in tl.static_range(ORDER + 1):
                phi = phi + ((q0 + r * (q1 + r * q2)) * decay,)
                q0, q1, q2, decay = q1 - q0, 2 * q2 - q1, -q2, decay * (rate * side)
        else:
            outer = tl.maximum(2 - distance, 0.0, propagate_nan=tl.PropagateNan.ALL)
            inner = tl.maximum(1 - distance, 0.0, propagate_nan=tl.PropagateNan.ALL)
            cells_away = side * (cell + 0.5 - g)
            phi = (
                factor * (outer * outer * outer - 4 * inner * inner * inner) * (1 / 6),
                factor * side * (2 * inner * inner - 0.5 * outer * outer),
                factor * (outer - 4 * inner),
                factor * side * tl.where(cells_away < 1, 3.0, tl.where(cells_away < 2, -1.0, 0 * t)),
            )
    return phi


@triton.jit
def zeros_by_order(like, ORDER: tl.constexpr):
    zeros = ()
    for _ in tl.static_range(ORDER + 1):
        zeros = zeros + (tl.zeros(like.shape, tl.float32),)
    return zeros


@triton.jit
def add_scaled(sums, factor, phi, ORDER: tl.constexpr):
    result = ()
    for n in tl.static_range(ORDER + 1):
        result = result + (sums[n] + factor * phi[n],)
    return result


@triton.jit
def window_totals(
    t, k, G: tl.constexpr, WINDOW: tl.constexpr, FAMILY: tl.constexpr, SHIFTED: tl.constexpr, ORDER: tl.constexpr
):
    """The sum of phi and of its derivatives, over the centres that matter to it."""
    first = tl.minimum(tl.maximum(tl.floor(t - (WINDOW / 2 - 1)), 0.0), G - WINDOW) if WINDOW < G else 0.0
    totals = zeros_by_order(t, ORDER)
    for step in range(WINDOW):
        totals = add_scaled(totals, 1.0, profile(t, first + step, 1.0, k, G, FAMILY, SHIFTED, ORDER), ORDER)
    return totals


@triton.constexpr_function
def binomial(n, m):
    return ((1,), (1, 1), (1, 2, 1), (1, 3, 3, 1))[n][m]


@triton.jit
def normalised(phi, totals, k, ORDER: tl.constexpr):
    """Leibniz's rule on phi = psi * total. It is linear, so it serves sums over the centres too."""
    inverse = 1 / (totals[0] + k[3])
    psi = ()
    for n in tl.static_range(ORDER + 1):
        rest = phi[n]
        for m in tl.static_range(n):
            rest -= binomial(n, m) * psi[m] * totals[n - m]
        psi = psi + (rest * inverse,)
    return psi


@triton.jit
def coefficients_of_phi(of_psi, totals, k, ORDER: tl.constexpr):
    """The transpose of `normalised`: a and a factor, with sum_n of_psi[n] psi⁽ⁿ⁾ = factor * sum_n a[n] phi⁽ⁿ⁾."""
    inverse = 1 / (totals[0] + k[3])
    a = ()
    for step in tl.static_range(ORDER + 1):  # from the highest order down
        rest = of_psi[ORDER - step]
        for up in tl.static_range(1, step + 1):
            rest -= binomial(ORDER - step + up, up) * a[up - 1] * (totals[up] * inverse)
        a = (rest,) + a
    return a, inverse


@triton.jit
def channel_coefficients(s, offsets, mask, terms, term_count, term_size, channel, gain, ORDER: tl.constexpr):
    """For each order n, the sum of s * gainⁿ over the channel's terms of that order."""
    if s is None:
        result = (1.0,)
    else:
        sums = zeros_by_order(offsets, ORDER)
        for term in range(term_count):
            if tl.load(terms + 2 * term) == channel:
                order, picks = tl.load(terms + 2 * term + 1), ()
                for n in tl.static_range(ORDER + 1):
                    picks = picks + (tl.where(order == n, 1.0, 0.0),)
                sums = add_scaled(sums, tl.load(s + term * term_size + offsets, mask, 0.0).to(tl.float32), picks, ORDER)
        result = times_gain(sums, gain, ORDER)
    return result


@triton.jit
def times_gain(in_t, gain, ORDER: tl.constexpr):
    """Derivatives in t as derivatives in x."""
    in_x, power = (in_t[0],), gain
    for n in tl.static_range(1, ORDER + 1):
        in_x, power = in_x + (in_t[n] * power,), power * gain
    return in_x


@triton.jit
def pick(by_order, order, ORDER: tl.constexpr):
    result = by_order[0]
    for n in tl.static_range(1, ORDER + 1):
        result = tl.where(order == n, by_order[n], result)
    return result


@triton.jit
def combination(a, phi, ORDER: tl.constexpr):
    result = a[0] * phi[0]
    for n in tl.static_range(1, ORDER + 1):
        result += a[n] * phi[n]
    return result
