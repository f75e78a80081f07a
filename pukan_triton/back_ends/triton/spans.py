"""A span: the `K.SPAN` consecutive centres that a kernel holds in registers at once, as a tuple of tiles.

A span that would pass the last centre moves back to end on it, so no formula meets a centre beyond the grid. The
centres that it then shares with the span before have a weight of zero, and count for nothing in its sums.
"""

import triton
import triton.language as tl

from .features import add_scaled, at_centre, at_centres, coefficients_of_phi, combination, zeros_by_order
from .profiles import can_walk, gaussian_walk


@triton.jit
def repeated(start, COUNT: tl.constexpr, K: tl.constexpr):
    """By how many centres a span from `start` moves back."""
    return 0 if K.G % COUNT == 0 else tl.maximum(start + COUNT - K.G, 0)


@triton.jit
def span_phi(place, span, factor, PROFILE: tl.constexpr, K: tl.constexpr):
    return at_centres(place, span * K.SPAN - repeated(span * K.SPAN, K.SPAN, K), factor, K.SPAN, PROFILE, K)


@triton.jit
def add_totals(totals, phi, moved):
    """Add phi to the totals by order, but for the first `moved` centres."""
    for j in tl.static_range(len(phi)):
        totals = add_scaled(totals, tl.where(j < moved, 0.0, 1.0), phi[j])
    return totals


@triton.jit
def add_sums(sums, totals, z, phi, span, FIRST: tl.constexpr, K: tl.constexpr):
    """Add z * phi to the sums and phi to the totals. z begins at the span's centre FIRST, and may run past its end."""
    for j in tl.static_range(FIRST, min(FIRST + len(z), K.SPAN)):
        sums = add_scaled(sums, z[j - FIRST], phi[j])
        totals = add_totals(totals, (phi[j],), repeated(span * K.SPAN, K.SPAN, K) - j)
    return sums, totals


@triton.jit
def window_totals(place, grid, PROFILE: tl.constexpr, K: tl.constexpr):
    """The sums of phi and of its derivatives over the centres that matter to them."""
    STEP: tl.constexpr = min(K.G, 7 if K.RUN > 0 else 4)  # two steps cover the default Gaussian's window
    first, count = 0.0, K.G
    if K.KNOTS == 0:
        count = tl.minimum(tl.cdiv(grid.window.to(tl.int32), STEP) * STEP, K.G)
        first = tl.maximum(tl.minimum(tl.floor(place.t - (count / 2 - 1)), K.G - count), 0.0)
    totals = zeros_by_order(place.t, K.ORDER)
    if grid.normalised:
        in_steps = count // STEP * STEP
        if K.RUN > 0:
            in_steps = tl.where(can_walk(place), in_steps, 0)
        for start in range(0, in_steps, STEP):
            if K.RUN > 0:  # a sum needs no order, and only `input_grad`, which has no window, takes derivatives of runs
                walk, _ = gaussian_walk(place, first + start, 1.0, STEP)
                for j in tl.static_range(STEP):
                    totals = (totals[0] + walk[j],)
            else:
                totals = add_totals(totals, at_centres(place, first + start, 1.0, STEP, PROFILE, K), 0)
        for rest in range(in_steps, count):
            totals = add_scaled(totals, 1.0, at_centre(place, first + rest, 1.0, PROFILE, K))
    return totals


@triton.jit
def normalisation(of_psi, place, grid, PROFILE: tl.constexpr, K: tl.constexpr):
    """`coefficients_of_phi` from the window. A span that holds the whole grid has its own totals, and needs none."""
    if K.SPAN == K.G:
        a, factor = of_psi, 1.0
    else:
        a, factor = coefficients_of_phi(of_psi, window_totals(place, grid, PROFILE, K), grid)
    return a, factor


@triton.jit
def span_features(a, phi, grid, K: tl.constexpr):
    """A channel's features, from `normalisation`'s a, and phi with its factor."""
    factor, psi = 1.0, ()
    if K.SPAN == K.G:
        a, factor = coefficients_of_phi(a, add_totals(zeros_by_order(phi[0][0], K.ORDER), phi, 0), grid)
    for j in tl.static_range(K.SPAN):
        psi = psi + (factor * combination(a, phi[j]),)
    return psi
