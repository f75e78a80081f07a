"""The primitives. In the first three, the features exist only in registers, between x's load and a product.

x and s are contiguous. The weight, or the stored features, are indexed by `K`'s strides for (o or row, i, g).
Programs are numbered along one axis, which has no 65,535 limit, and offsets that grow with the rows are 64-bit.
"""

import triton
import triton.language as tl

from .features import (
    add_scaled,
    at_centre,
    coefficients_of_phi,
    combination,
    locate,
    place_of,
    read_domain,
    read_grid,
    zeros_by_order,
)
from .products import dot, finished, in_product_layout
from .terms import Inputs, channel_coefficients, finish_channel


@triton.jit
def split_index(index, size):
    """index % size and index // size."""
    return index % size, index // size


@triton.jit
def rows_of(tile, b, rows, K: tl.constexpr):
    """The tile's first row, and which of the rows b after it exist."""
    first_row = tl.cast(tile, tl.int64) * K.BLOCK_B
    return first_row, b < tl.minimum(rows - first_row, K.BLOCK_B).to(tl.int32)


@triton.jit
def load_inputs(x, grid, domain, rows, tile, b, K: tl.constexpr):
    """Where a tile's rows b and the domain's inputs lie in x, and their positions t."""
    first_row, in_rows = rows_of(tile, b, rows, K)
    at = Inputs(first_row * K.I + (b * K.I + domain.i), in_rows & (domain.i < K.I), rows.to(tl.int64) * K.I)
    return at, locate(tl.load(x + at.offsets, at.mask, 0.0), grid, domain, K)


@triton.jit
def output_tile_of(channels, channel, rows, tile, b, o, K: tl.constexpr):
    """Pointers and mask for a tile's rows b and outputs o in a (C, B, O) tensor."""
    first_row, in_rows = rows_of(tile, b, rows, K)
    return channels + (channel * rows.to(tl.int64) + first_row) * K.O + (b * K.O + o), in_rows & (o < K.O)


@triton.jit
def feature_tile_of(features, channel, rows, tile, b, i, K: tl.constexpr):
    """Pointers to centre 0 of a tile's rows b and inputs i in a (C, B, I, G) tensor."""
    row = channel * rows.to(tl.int64) + tl.cast(tile, tl.int64) * K.BLOCK_B + b
    return features + row * K.STRIDE_O + i.to(tl.int64) * K.STRIDE_I


@triton.jit
def load_weight(weight, o, i, g, K: tl.constexpr):
    return tl.load(weight + g * K.STRIDE_G + (o * K.STRIDE_O + i * K.STRIDE_I), (o < K.O) & (i < K.I), 0.0)


@triton.jit(do_not_specialize=["rows", "tiles_per_part"])
def forward(x, s, table, rows, weight, out, tiles_per_part, PROFILE: tl.constexpr, K: tl.constexpr):
    """out (parts, C, B, O): each part of the inputs' summand of y. One product for each centre, so G is not padded."""
    output_tile, program = split_index(tl.program_id(0), tl.cdiv(K.O, K.BLOCK_O))
    row_tile, summand = split_index(program, tl.cdiv(rows, K.BLOCK_B).to(tl.int32))
    channel, part = split_index(summand, K.CHANNELS)
    grid, b = read_grid(table, K), tl.arange(0, K.BLOCK_B)[:, None]
    o = output_tile * K.BLOCK_O + tl.arange(0, K.BLOCK_O)[None, :]

    y = tl.zeros((K.BLOCK_B, K.BLOCK_O), tl.float32)
    for input_tile in range(part * tiles_per_part, tl.minimum((part + 1) * tiles_per_part, tl.cdiv(K.I, K.BLOCK_I))):
        i = input_tile * K.BLOCK_I + tl.arange(0, K.BLOCK_I)
        domain = read_domain(grid, i[None, :], K)
        at, t = load_inputs(x, grid, domain, rows, row_tile, b, K)
        if weight.dtype.element_ty.primitive_bitwidth == 16:
            t = in_product_layout(t)
        place = place_of(t, grid, domain, K)
        a, factor = coefficients_of_phi(channel_coefficients(s, at, channel, domain.gain, K), place, grid, PROFILE, K)
        for g in range(K.G):
            psi = combination(a, at_centre(place, g, factor, PROFILE, K))
            w = load_weight(weight, o, i[:, None], g, K)
            y = finished(dot(psi.to(w.dtype), w, y, K), K)
    pointers, mask = output_tile_of(out, summand, rows, row_tile, b, o, K)
    tl.store(pointers, y, mask)


@triton.jit(do_not_specialize=["rows"])
def input_grad(x, s, table, rows, weight, v, dx, ds, PROFILE: tl.constexpr, K: tl.constexpr):
    """dx and ds, from sum_g z_g phi_g⁽ⁿ⁾ with z = v × weight. Normalising after the sum evaluates each centre once."""
    input_tile, row_tile = split_index(tl.program_id(0), tl.cdiv(K.I, K.BLOCK_I))
    grid, b = read_grid(table, K), tl.arange(0, K.BLOCK_B)[:, None]
    i = input_tile * K.BLOCK_I + tl.arange(0, K.BLOCK_I)[None, :]
    domain = read_domain(grid, i, K)
    at, t = load_inputs(x, grid, domain, rows, row_tile, b, K)
    place = place_of(in_product_layout(t), grid, domain, K)

    total_dx = tl.zeros((K.BLOCK_B, K.BLOCK_I), tl.float32)
    for channel in range(K.CHANNELS):
        sums, totals = zeros_by_order(t, K.ORDER), zeros_by_order(t, K.ORDER)
        for first_output in range(0, K.O, K.BLOCK_O):
            o = first_output + tl.arange(0, K.BLOCK_O)
            pointers, mask = output_tile_of(v, channel, rows, row_tile, b, o[None, :], K)
            v_tile, totals = tl.load(pointers, mask, 0.0), zeros_by_order(t, K.ORDER)
            for g in range(K.G):
                z = dot(v_tile, load_weight(weight, o[:, None], i, g, K), tl.zeros_like(total_dx), K)
                phi = at_centre(place, g, 1.0, PROFILE, K)
                sums, totals = add_scaled(sums, z, phi), add_scaled(totals, grid.normalised.to(tl.float32), phi)
        total_dx += finish_channel(sums, totals, grid, domain.gain, s, ds, at, channel, K)
    if dx is not None:
        tl.store(dx + at.offsets, total_dx, at.mask)


@triton.jit(do_not_specialize=["rows", "tiles_per_part"])
def weight_grad(x, s, table, rows, v, out, tiles_per_part, PROFILE: tl.constexpr, K: tl.constexpr):
    """out (parts, C, O, I, G): the summand of each part of the rows, and of each channel.

    A program takes several groups of centres, with one product for each, and they share its denominators.
    """
    centre_tile, program = split_index(tl.program_id(0), tl.cdiv(K.G, K.GROUPS * K.BLOCK_G))
    input_tile, program = split_index(program, tl.cdiv(K.I, K.BLOCK_I))
    output_tile, summand = split_index(program, tl.cdiv(K.O, K.BLOCK_O))
    channel, part = split_index(summand, K.CHANNELS)
    grid, b, first_centre = read_grid(table, K), tl.arange(0, K.BLOCK_B), centre_tile * (K.GROUPS * K.BLOCK_G)
    domain = read_domain(grid, input_tile * K.BLOCK_I + tl.arange(0, K.BLOCK_I)[:, None], K)
    o = output_tile * K.BLOCK_O + tl.arange(0, K.BLOCK_O)[None, :]

    totals = ()
    for _ in tl.static_range(K.GROUPS):
        totals = totals + (tl.zeros((K.BLOCK_G * K.BLOCK_I, K.BLOCK_O), tl.float32),)
    last_tile = tl.minimum((part + 1) * tiles_per_part, tl.cdiv(rows, K.BLOCK_B).to(tl.int32))
    for row_tile in range(part * tiles_per_part, last_tile):
        at, t = load_inputs(x, grid, domain, rows, row_tile, b[None, :], K)
        place = place_of(t, grid, domain, K)
        a, factor = coefficients_of_phi(channel_coefficients(s, at, channel, domain.gain, K), place, grid, PROFILE, K)
        pointers, mask = output_tile_of(v, channel, rows, row_tile, b[:, None], o, K)
        v_tile, updated = tl.load(pointers, mask, 0.0), ()
        for group in tl.static_range(K.GROUPS):
            # Padding centres stand on the last one: beyond it a ratio's exponential could overflow.
            g = tl.minimum(first_centre + group * K.BLOCK_G + tl.arange(0, K.BLOCK_G), K.G - 1).to(tl.float32)
            psi = combination(a, at_centre(place, g[:, None, None], factor, PROFILE, K))
            psi = tl.reshape(psi.to(v_tile.dtype), (K.BLOCK_G * K.BLOCK_I, K.BLOCK_B))
            updated = updated + (finished(dot(psi, v_tile, totals[group], K), K),)
        totals = updated

    feature = tl.arange(0, K.BLOCK_G * K.BLOCK_I)[:, None]
    own_i = input_tile * K.BLOCK_I + feature % K.BLOCK_I
    for group in tl.static_range(K.GROUPS):
        own_g = first_centre + group * K.BLOCK_G + feature // K.BLOCK_I
        pointers = out + summand.to(tl.int64) * (K.O * K.I * K.G) + ((o * K.I + own_i) * K.G + own_g)
        tl.store(pointers, totals[group], (own_i < K.I) & (own_g < K.G) & (o < K.O))


@triton.jit(do_not_specialize=["rows"])
def expand(x, s, table, rows, out, PROFILE: tl.constexpr, K: tl.constexpr):
    """out (C, B, I, G): each channel's features."""
    input_tile, program = split_index(tl.program_id(0), tl.cdiv(K.I, K.BLOCK_I))
    channel, row_tile = split_index(program, K.CHANNELS)
    grid, b = read_grid(table, K), tl.arange(0, K.BLOCK_B)[:, None]
    i = input_tile * K.BLOCK_I + tl.arange(0, K.BLOCK_I)[None, :]
    domain = read_domain(grid, i, K)
    at, t = load_inputs(x, grid, domain, rows, row_tile, b, K)
    place, pointers = place_of(t, grid, domain, K), feature_tile_of(out, channel, rows, row_tile, b, i, K)
    a, factor = coefficients_of_phi(channel_coefficients(s, at, channel, domain.gain, K), place, grid, PROFILE, K)
    for g in range(K.G):
        tl.store(pointers + g * K.STRIDE_G, combination(a, at_centre(place, g, factor, PROFILE, K)), at.mask)


@triton.jit(do_not_specialize=["rows"])
def contract(x, s, table, rows, z, dx, ds, PROFILE: tl.constexpr, K: tl.constexpr):
    """`input_grad` from a stored z, (C, B, I, G)."""
    input_tile, row_tile = split_index(tl.program_id(0), tl.cdiv(K.I, K.BLOCK_I))
    grid, b = read_grid(table, K), tl.arange(0, K.BLOCK_B)[:, None]
    i = input_tile * K.BLOCK_I + tl.arange(0, K.BLOCK_I)[None, :]
    domain = read_domain(grid, i, K)
    at, t = load_inputs(x, grid, domain, rows, row_tile, b, K)
    place, total_dx = place_of(t, grid, domain, K), tl.zeros_like(t)
    for channel in range(K.CHANNELS):
        pointers = feature_tile_of(z, channel, rows, row_tile, b, i, K)
        sums, totals = zeros_by_order(t, K.ORDER), zeros_by_order(t, K.ORDER)
        for g in range(K.G):
            phi = at_centre(place, g, 1.0, PROFILE, K)
            sums = add_scaled(sums, tl.load(pointers + g * K.STRIDE_G, at.mask, 0.0).to(tl.float32), phi)
            totals = add_scaled(totals, grid.normalised.to(tl.float32), phi)
        total_dx += finish_channel(sums, totals, grid, domain.gain, s, ds, at, channel, K)
    if dx is not None:
        tl.store(dx + at.offsets, total_dx, at.mask)
