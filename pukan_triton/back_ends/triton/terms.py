"""The terms of `protocol.py` as device functions. They are compiled in, so no launch needs a table of them.

At n * CHANNELS + c, `K.TERM_INDICES` and `K.TERM_ORDERS` hold the n-th term of channel c, or -1 where c has fewer.
A term's factor is its part of s. If s is a jet, that part is raised to the power in `K.TERM_POWERS`, and may be shared.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .features import add_scaled, normalised, zeros_by_order
from .profiles import times_gain


class Inputs(NamedTuple):
    """A tile's place in x, and so in dx and in each term's part of s and ds."""

    offsets: tl.tensor
    mask: tl.tensor
    term_size: tl.tensor


@triton.jit
def nth_term(channel, N: tl.constexpr, K: tl.constexpr):
    term, order, power = -1, -1, 1
    for c in tl.static_range(K.CHANNELS):
        term = tl.where(channel == c, K.TERM_INDICES[N * K.CHANNELS + c], term)
        order = tl.where(channel == c, K.TERM_ORDERS[N * K.CHANNELS + c], order)
        power = tl.where(channel == c, K.TERM_POWERS[N * K.CHANNELS + c], power)
    return term, order, power


@triton.jit
def load_s(s, term, at):
    return tl.load(s + term * at.term_size + at.offsets, tl.where(term >= 0, at.mask, False), 0.0).to(tl.float32)


@triton.jit
def raised(value, power, K: tl.constexpr):
    if K.IS_JET:
        value = tl.where(power == 0, 1.0, tl.where(power == 1, value, value * value))
    return value


@triton.jit
def channel_coefficients(s, at, channel, gain, K: tl.constexpr):
    """For each order n, the sum of s * gainⁿ over the channel's terms of that order."""
    if s is None:
        result = (1.0,)
    else:
        sums = zeros_by_order(at.offsets, K.ORDER)
        for slot in tl.static_range(len(K.TERM_ORDERS) // K.CHANNELS):
            term, order, power = nth_term(channel, slot, K)
            picks = ()
            for n in tl.static_range(K.ORDER + 1):
                picks = picks + (tl.where(order == n, 1.0, 0.0),)
            sums = add_scaled(sums, raised(load_s(s, term, at), power, K), picks)
        result = times_gain(sums, gain)
    return result


@triton.jit
def pick(by_order, order):
    result = tl.zeros_like(by_order[0])
    for n in tl.static_range(len(by_order)):
        result = tl.where(order == n, by_order[n], result)
    return result


@triton.jit
def store_ds(pointers, gradient, value, term, power, at, K: tl.constexpr):
    """From the gradient of a term's factor. A square's adds to what the first power stored, in an earlier channel."""
    if K.IS_JET:
        tl.debug_barrier()  # another thread may have stored it
        earlier = tl.load(pointers, tl.where(power == 2, at.mask, False), 0.0, volatile=True)
        gradient = tl.where(power == 2, earlier + 2 * value * gradient, gradient)
    tl.store(pointers, gradient, tl.where((term >= 0) & (power > 0), at.mask, False))


@triton.jit
def finish_channel(sums, totals, grid, gain, s, ds, at, channel, K: tl.constexpr):
    """From the sums of z * phi⁽ⁿ⁾ and of phi⁽ⁿ⁾ over the centres: store the channel's ds, and return its part of dx."""
    sums = times_gain(normalised(sums, totals, grid), gain)
    if s is None:
        dx = sums[1]
    else:
        dx = tl.zeros_like(sums[0])
        for slot in tl.static_range(len(K.TERM_ORDERS) // K.CHANNELS):
            term, order, power = nth_term(channel, slot, K)
            value = load_s(s, term, at)
            if ds is not None:
                store_ds(ds + term * at.term_size + at.offsets, pick(sums, order), value, term, power, at, K)
            dx += raised(value, power, K) * pick(sums, tl.where(term >= 0, order + 1, -1))
    return dx
