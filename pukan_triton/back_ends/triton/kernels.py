"""The three primitives. The features exist only in registers, between x's load and a tensor-core product.

x and s are contiguous. The weight, or on the wide route the features, are indexed by strides for (o or row, i, g).
Programs are numbered along one axis, which has no 65,535 limit, and offsets that grow with the rows are 64-bit.
With `weight` None a kernel is its half of the wide route: it stores the features, or loads z, instead of a product.
"""

import triton
import triton.language as tl

from .features import (
    add_scaled,
    channel_coefficients,
    coefficients_of_phi,
    combination,
    locate,
    normalised,
    pick,
    profile,
    times_gain,
    window_totals,
    zeros_by_order,
)


@triton.jit
def dot(a, b, total, PRECISION: tl.constexpr):
    if PRECISION == "widened":  # Triton's interpreter cannot multiply bfloat16
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    else:
        total = tl.dot(a, b, total, input_precision=PRECISION)
    return total


@triton.jit
def in_product_layout(t):
    """t, spread over threads as a product's result is. What is made from it then meets products without a trip
    through shared memory for every centre."""
    return t + tl.dot(tl.zeros((t.shape[0], 16), tl.float16), tl.zeros((16, t.shape[1]), tl.float16))


@triton.jit
def split_index(index, size):
    """index % size and index // size."""
    return index % size, index // size


@triton.jit(do_not_specialize=["rows", "term_count", "channels", "tiles_per_part"])
def forward(
    x, weight, s, out, bounds, terms, k, rows, term_count, channels, tiles_per_part,
    I: tl.constexpr, O: tl.constexpr, G: tl.constexpr,
    STRIDE_O: tl.constexpr, STRIDE_I: tl.constexpr, STRIDE_G: tl.constexpr,
    FAMILY: tl.constexpr, NORMALIZE: tl.constexpr, SHIFTED: tl.constexpr, WINDOW: tl.constexpr, ORDER: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK_B: tl.constexpr, BLOCK_I: tl.constexpr, BLOCK_O: tl.constexpr,
):  # fmt: skip
    """out (parts, C, B, O): each part of the inputs' summand of y. One product for each centre, so G is not padded."""
    output_tile, program = split_index(tl.program_id(0), 1 if weight is None else tl.cdiv(O, BLOCK_O))
    rows = rows.to(tl.int64)
    row_tile, program = split_index(program, tl.cdiv(rows, BLOCK_B).to(tl.int32))
    channel, part = split_index(program, channels)
    first_row = row_tile.to(tl.int64) * BLOCK_B
    b = tl.arange(0, BLOCK_B)[:, None]
    o = output_tile * BLOCK_O + tl.arange(0, BLOCK_O)[None, :]
    in_rows = b < tl.minimum(rows - first_row, BLOCK_B).to(tl.int32)

    y = tl.zeros((BLOCK_B, BLOCK_O), tl.float32)
    for input_tile in range(part * tiles_per_part, tl.minimum((part + 1) * tiles_per_part, tl.cdiv(I, BLOCK_I))):
        inputs = input_tile * BLOCK_I + tl.arange(0, BLOCK_I)
        i = inputs[None, :]
        offsets, mask = first_row * I + (b * I + i), in_rows & (i < I)
        t, gain = locate(tl.load(x + offsets, mask, 0.0), bounds, i, k, I, G)
        if weight is not None and weight.dtype.element_ty.primitive_bitwidth == 16:
            t = in_product_layout(t)
        a, factor = channel_coefficients(s, offsets, mask, terms, term_count, rows * I, channel, gain, ORDER), 1.0
        if NORMALIZE:
            a, factor = coefficients_of_phi(a, window_totals(t, k, G, WINDOW, FAMILY, SHIFTED, ORDER), k, ORDER)
        for g in range(G):
            psi = combination(a, profile(t, g, factor, k, G, FAMILY, SHIFTED, ORDER), ORDER)
            if weight is None:
                place = (channel * rows + first_row + b) * STRIDE_O + (i.to(tl.int64) * STRIDE_I + g * STRIDE_G)
                tl.store(out + place, psi, mask)
            else:
                place = o * STRIDE_O + inputs[:, None] * STRIDE_I
                w = tl.load(weight + g * STRIDE_G + place, (inputs[:, None] < I) & (o < O), 0.0)
                y = dot(psi.to(w.dtype), w, y, PRECISION)
    if weight is not None:
        tl.store(out + ((part * channels + channel) * rows + first_row) * O + (b * O + o), y, in_rows & (o < O))


@triton.jit(do_not_specialize=["rows", "term_count", "channels"])
def input_grad(
    x, weight, s, v, dx, ds, bounds, terms, k, rows, term_count, channels,
    I: tl.constexpr, O: tl.constexpr, G: tl.constexpr,
    STRIDE_O: tl.constexpr, STRIDE_I: tl.constexpr, STRIDE_G: tl.constexpr,
    FAMILY: tl.constexpr, NORMALIZE: tl.constexpr, SHIFTED: tl.constexpr, ORDER: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK_B: tl.constexpr, BLOCK_I: tl.constexpr, BLOCK_O: tl.constexpr,
):  # fmt: skip
    """dx and ds, from sum_g z_g phi_g⁽ⁿ⁾ with z = v × weight. Normalising after the sum evaluates each centre once."""
    input_tile, row_tile = split_index(tl.program_id(0), tl.cdiv(I, BLOCK_I))
    rows = rows.to(tl.int64)
    first_row = row_tile.to(tl.int64) * BLOCK_B
    b = tl.arange(0, BLOCK_B)[:, None]
    i = input_tile * BLOCK_I + tl.arange(0, BLOCK_I)[None, :]
    in_rows = b < tl.minimum(rows - first_row, BLOCK_B).to(tl.int32)
    offsets, mask = first_row * I + (b * I + i), in_rows & (i < I)
    t, gain = locate(tl.load(x + offsets, mask, 0.0), bounds, i, k, I, G)
    if weight is not None:
        t = in_product_layout(t)

    total_dx = tl.zeros((BLOCK_B, BLOCK_I), tl.float32)
    for channel in range(1 if s is None else channels):
        sums, totals = zeros_by_order(t, ORDER), zeros_by_order(t, ORDER)
        for first_output in range(0, 1 if weight is None else O, BLOCK_O):
            if weight is not None:
                o = first_output + tl.arange(0, BLOCK_O)
                v_rows = v + (channel * rows + first_row) * O
                v_tile = tl.load(v_rows + (b * O + o[None, :]), in_rows & (o[None, :] < O), 0.0)
            totals = zeros_by_order(t, ORDER)
            for g in range(G):
                if weight is None:
                    place = (channel * rows + first_row + b) * STRIDE_O + (i.to(tl.int64) * STRIDE_I + g * STRIDE_G)
                    z = tl.load(v + place, mask, 0.0).to(tl.float32)
                else:
                    place = o[:, None] * STRIDE_O + i * STRIDE_I
                    w = tl.load(weight + g * STRIDE_G + place, (o[:, None] < O) & (i < I), 0.0)
                    z = dot(v_tile, w, tl.zeros((BLOCK_B, BLOCK_I), tl.float32), PRECISION)
                phi = profile(t, g, 1.0, k, G, FAMILY, SHIFTED, ORDER)
                sums, totals = add_scaled(sums, z, phi, ORDER), add_scaled(totals, 1.0, phi, ORDER)
        if NORMALIZE:
            sums = normalised(sums, totals, k, ORDER)
        sums = times_gain(sums, gain, ORDER)

        if s is None:
            total_dx = sums[1]
        else:
            for term in range(term_count):
                if tl.load(terms + 2 * term) == channel:
                    order, term_offsets = tl.load(terms + 2 * term + 1), term * rows * I + offsets
                    if ds is not None:
                        tl.store(ds + term_offsets, pick(sums, order, ORDER), mask)
                    total_dx += tl.load(s + term_offsets, mask, 0.0).to(tl.float32) * pick(sums, order + 1, ORDER)
    if dx is not None:
        tl.store(dx + offsets, total_dx, mask)


@triton.jit(do_not_specialize=["rows", "term_count", "channels", "tiles_per_part"])
def weight_grad(
    x, s, v, out, bounds, terms, k, rows, term_count, channels, tiles_per_part,
    I: tl.constexpr, O: tl.constexpr, G: tl.constexpr,
    FAMILY: tl.constexpr, NORMALIZE: tl.constexpr, SHIFTED: tl.constexpr, WINDOW: tl.constexpr, ORDER: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK_B: tl.constexpr, BLOCK_I: tl.constexpr, BLOCK_O: tl.constexpr, BLOCK_G: tl.constexpr,
):  # fmt: skip
    """out (parts, C, O, I, G): the summand of each part of the rows, and of each channel."""
    centre_tile, program = split_index(tl.program_id(0), tl.cdiv(G, BLOCK_G))
    input_tile, program = split_index(program, tl.cdiv(I, BLOCK_I))
    output_tile, summand = split_index(program, tl.cdiv(O, BLOCK_O))
    channel, part = split_index(summand, channels)
    rows = rows.to(tl.int64)
    b = tl.arange(0, BLOCK_B)
    i = input_tile * BLOCK_I + tl.arange(0, BLOCK_I)[:, None]
    g = (centre_tile * BLOCK_G + tl.arange(0, BLOCK_G))[:, None, None].to(tl.float32)
    o = output_tile * BLOCK_O + tl.arange(0, BLOCK_O)[None, :]

    total = tl.zeros((BLOCK_G * BLOCK_I, BLOCK_O), tl.float32)
    last_tile = tl.minimum((part + 1) * tiles_per_part, tl.cdiv(rows, BLOCK_B).to(tl.int32))
    for tile in range(part * tiles_per_part, last_tile):
        first_row = tl.cast(tile, tl.int64) * BLOCK_B
        in_rows = b < tl.minimum(rows - first_row, BLOCK_B).to(tl.int32)
        offsets, mask = first_row * I + (b[None, :] * I + i), in_rows[None, :] & (i < I)
        t, gain = locate(tl.load(x + offsets, mask, 0.0), bounds, i, k, I, G)
        a, factor = channel_coefficients(s, offsets, mask, terms, term_count, rows * I, channel, gain, ORDER), 1.0
        if NORMALIZE:
            a, factor = coefficients_of_phi(a, window_totals(t, k, G, WINDOW, FAMILY, SHIFTED, ORDER), k, ORDER)
        # Padding centres stand on the last one: beyond it a shifted exponential could overflow.
        psi = combination(a, profile(t, tl.minimum(g, G - 1), factor, k, G, FAMILY, SHIFTED, ORDER), ORDER)
        v_rows = v + (channel * rows + first_row) * O
        v_tile = tl.load(v_rows + (b[:, None] * O + o), in_rows[:, None] & (o < O), 0.0)
        total = dot(tl.reshape(psi.to(v_tile.dtype), (BLOCK_G * BLOCK_I, BLOCK_B)), v_tile, total, PRECISION)

    feature = tl.arange(0, BLOCK_G * BLOCK_I)[:, None]
    own_i, own_g = input_tile * BLOCK_I + feature % BLOCK_I, centre_tile * BLOCK_G + feature // BLOCK_I
    place = (o * I + own_i) * G + own_g
    tl.store(out + summand.to(tl.int64) * (O * I * G) + place, total, (own_i < I) & (own_g < G) & (o < O))
