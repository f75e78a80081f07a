"""The primitives. In the first three, the features exist only on the chip, between x's load and a product."""

import triton
import triton.language as tl

from .features import read_grid, zeros_by_order
from .indexing import (
    domain_of,
    in_features,
    in_outputs,
    input_layout,
    load_inputs,
    load_v,
    outputs_of,
    row_tiles,
    split_index,
)
from .products import dot, finish, left_operand, operand, product_layout, transposed, unstack
from .spans import add_sums, normalisation, span_features, span_phi
from .terms import channel_coefficients, finish_channel
from .weights import (
    add_branch_slope,
    centres_in,
    feature_columns,
    from_columns,
    in_packed,
    in_weight,
    load_weight,
    stacked,
    with_branch,
)


@triton.jit(do_not_specialize=["rows", "tiles_per_part"])
def forward(x, s, table, weight, base, bias, out, rows, tiles_per_part, PROFILE: tl.constexpr, K: tl.constexpr):
    """out (parts, C, B, O): each part of the inputs' summand of y."""
    output_tile, program = split_index(tl.program_id(0), tl.cdiv(K.O, K.BLOCK_O))
    row_tile, summand = split_index(program, row_tiles(rows, K))
    channel, part = split_index(summand, K.CHANNELS)
    grid, layout, o = read_grid(table, K), input_layout(K), outputs_of(output_tile, K)

    y = tl.zeros((K.BLOCK_B, K.BLOCK_O), tl.float32)
    for input_tile in range(part * tiles_per_part, tl.minimum((part + 1) * tiles_per_part, tl.cdiv(K.I, K.BLOCK_I))):
        domain = domain_of(grid, input_tile, K)
        at, values, place = load_inputs(x, layout, grid, domain, rows, row_tile, K)
        a, factor = normalisation(channel_coefficients(s, at, channel, domain.gain, K), place, grid, PROFILE, K)
        for span in range(tl.cdiv(K.G, K.SPAN)):
            psi = with_branch(span_features(a, span_phi(place, span, factor, PROFILE, K), grid, K), values, K)
            for product in tl.static_range(len(K.CUTS) - 1):
                w = transposed(load_weight(weight, base, o, input_tile, span, product, K, K.PACKED))
                y = dot(operand(feature_columns(psi, product, w[0].dtype, K), K), w, y, K)
            finish(y, K)
    if bias is not None:
        y += tl.where(part == 0, tl.load(bias + o, o < K.O, 0.0).to(tl.float32), 0.0)
    pointers, mask = in_outputs(out, summand, rows, row_tile, o, K)
    tl.store(pointers, y, mask)


@triton.jit(do_not_specialize=["rows", "x_programs", "input_tiles_per_part", "row_tiles_per_part"])
def gradients(
    x, s, table, v, weight, base, dx, ds, out, base_out,
    rows, x_programs, input_tiles_per_part, row_tiles_per_part,
    PROFILE: tl.constexpr, FOR_X: tl.constexpr, FOR_WEIGHT: tl.constexpr,
):  # fmt: skip
    """`input_grad` in the first programs and `weight_grad` in the rest, each with its own constants or else left out.

    Sharing a launch saves the host's time, and lets them run side by side where neither fills the chip.
    """
    program = tl.program_id(0)
    if FOR_X is not None and program < x_programs:
        input_grad(program, x, s, table, rows, v, weight, base, dx, ds, input_tiles_per_part, PROFILE, FOR_X)
    elif FOR_WEIGHT is not None:
        program -= x_programs
        weight_grad(
            program, x, s, table, rows, v, weight, base, dx, out, base_out, row_tiles_per_part, PROFILE, FOR_WEIGHT
        )


@triton.jit
def input_grad(
    program, x, s, table, rows, v, weight, base, dx, ds, tiles_per_part, PROFILE: tl.constexpr, K: tl.constexpr
):
    """dx and ds, from sum_g z_g phi_g⁽ⁿ⁾ with z = v × weight. Normalising after the sum evaluates each centre once."""
    row_tile, part = split_index(program, row_tiles(rows, K))
    grid, layout = read_grid(table, K), input_layout(K)
    HAS_ONE_V: tl.constexpr = K.CHANNELS == 1 and K.O <= K.BLOCK_O
    if HAS_ONE_V:
        only_v = operand(load_v(v, 0, rows, row_tile, outputs_of(0, K), K), K)

    for input_tile in range(part * tiles_per_part, tl.minimum((part + 1) * tiles_per_part, tl.cdiv(K.I, K.BLOCK_I))):
        domain = domain_of(grid, input_tile, K)
        at, values, place = load_inputs(x, layout, grid, domain, rows, row_tile, K)
        total_dx = tl.zeros_like(values)
        for channel in range(K.CHANNELS):
            sums, totals = zeros_by_order(values, K.ORDER), zeros_by_order(values, K.ORDER)
            for span in range(tl.cdiv(K.G, K.SPAN)):
                phi = span_phi(place, span, 1.0, PROFILE, K)
                for product in tl.static_range(len(K.CUTS) - 1):
                    z = tl.zeros((K.BLOCK_B, centres_in(product, K.CUTS) * K.BLOCK_I), tl.float32)
                    for output_tile in range(tl.cdiv(K.O, K.BLOCK_O)):
                        o = outputs_of(output_tile, K)
                        v_parts = only_v if HAS_ONE_V else operand(load_v(v, channel, rows, row_tile, o, K), K)
                        w = load_weight(weight, base, o, input_tile, span, product, K, K.PACKED)
                        z = dot(v_parts, w, z if K.O > K.BLOCK_O else None, K)
                        finish(z, K)
                    z_tiles = unstack(from_columns(z, K))
                    sums, totals = add_sums(sums, totals, z_tiles, phi, span, K.CUTS[product], K)
                    total_dx = add_branch_slope(total_dx, z_tiles, values, K.CUTS[product], K)
            total_dx += finish_channel(sums, totals, grid, domain.gain, s, ds, at, channel, K)
        if dx is not None:
            tl.store(dx + at.offsets, total_dx, at.mask)


@triton.jit
def weight_grad(
    program, x, s, table, rows, v, weight, base, dx, out, base_out, tiles_per_part,
    PROFILE: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """out (parts, C, O, I, G) and base_out (parts, O, I): the summands of each part of the rows, and of each channel.

    A program that holds all of a plain layer's centres and outputs can give dx too, from the same features.
    """
    span, program = split_index(program, tl.cdiv(K.G, K.SPAN))
    input_tile, program = split_index(program, tl.cdiv(K.I, K.BLOCK_I))
    output_tile, summand = split_index(program, tl.cdiv(K.O, K.BLOCK_O))
    channel, part = split_index(summand, K.CHANNELS)
    grid, layout, o = read_grid(table, K), input_layout(K), outputs_of(output_tile, K)
    domain, transposed_layout = domain_of(grid, input_tile, K), product_layout(8 * K.BLOCK_I, K.BLOCK_B)

    w, dweight = (), ()
    for product in tl.static_range(len(K.CUTS) - 1):
        dweight += (tl.zeros((centres_in(product, K.CUTS) * K.BLOCK_I, K.BLOCK_O), tl.float32),)
        if K.GIVES_DX:
            w += (load_weight(weight, base, o, input_tile, 0, product, K, PACKED=False),)

    for row_tile in range(part * tiles_per_part, tl.minimum((part + 1) * tiles_per_part, row_tiles(rows, K))):
        at, values, place = load_inputs(x, layout, grid, domain, rows, row_tile, K)
        a, factor = normalisation(channel_coefficients(s, at, channel, domain.gain, K), place, grid, PROFILE, K)
        v_parts = operand(load_v(v, channel, rows, row_tile, o, K), K)
        phi = span_phi(place, span, factor, PROFILE, K)
        if K.GIVES_DX:
            sums, totals = zeros_by_order(values, K.ORDER), zeros_by_order(values, K.ORDER)
            total_dx = tl.zeros_like(values)
            for product in tl.static_range(len(K.CUTS) - 1):
                z_tiles = unstack(from_columns(dot(v_parts, w[product], None, K), K))
                sums, totals = add_sums(sums, totals, z_tiles, phi, 0, K.CUTS[product], K)
                total_dx = add_branch_slope(total_dx, z_tiles, values, K.CUTS[product], K)
            total_dx += finish_channel(sums, totals, grid, domain.gain, None, None, at, 0, K)
            tl.store(dx + at.offsets, total_dx, at.mask)
        psi, updated = with_branch(span_features(a, phi, grid, K), values, K), ()
        for product in tl.static_range(len(K.CUTS) - 1):
            features = feature_columns(psi, product, v.dtype.element_ty, K).T
            updated += (dot(left_operand(features, transposed_layout, K), v_parts, dweight[product], K),)
            finish(updated[product], K)
        dweight = updated

    out += summand.to(tl.int64) * (K.O * K.I * K.G)
    if K.BRANCH:
        base_out += summand.to(tl.int64) * (K.O * K.I)
    for product in tl.static_range(len(K.CUTS) - 1):
        pointers, mask = in_weight(out, base_out, o, input_tile, span, product, K)
        tl.store(pointers, from_columns(dweight[product].T, K), mask)


@triton.jit
def pack(weight, base, packed, PROFILE: tl.constexpr, K: tl.constexpr):
    """The weight and the base weight, as the operands that the kernel with these constants will load."""
    output_tile, program = split_index(tl.program_id(0), tl.cdiv(K.O, K.BLOCK_O))
    span, input_tile = split_index(program, tl.cdiv(K.G, K.SPAN))
    o = outputs_of(output_tile, K)
    for product in tl.static_range(len(K.CUTS) - 1):
        parts = load_weight(weight, base, o, input_tile, span, product, K, PACKED=False)
        for part in tl.static_range(len(parts)):
            tl.store(in_packed(packed, o, input_tile, span, product, K) + part * K.PACKED, parts[part])


@triton.jit(do_not_specialize=["rows"])
def expand(x, s, table, out, rows, PROFILE: tl.constexpr, K: tl.constexpr):
    """out (C, B, I, G): each channel's features."""
    input_tile, program = split_index(tl.program_id(0), tl.cdiv(K.I, K.BLOCK_I))
    channel, row_tile = split_index(program, K.CHANNELS)
    grid, layout = read_grid(table, K), input_layout(K)
    domain = domain_of(grid, input_tile, K)
    at, _, place = load_inputs(x, layout, grid, domain, rows, row_tile, K)
    a, factor = normalisation(channel_coefficients(s, at, channel, domain.gain, K), place, grid, PROFILE, K)
    for span in range(tl.cdiv(K.G, K.SPAN)):
        psi = span_features(a, span_phi(place, span, factor, PROFILE, K), grid, K)
        for product in tl.static_range(len(K.CUTS) - 1):
            pointers, mask = in_features(out, channel, at, span, product, K)
            tl.store(pointers, stacked(psi, product, K), mask)


@triton.jit(do_not_specialize=["rows"])
def contract(x, s, table, z, dx, ds, rows, PROFILE: tl.constexpr, K: tl.constexpr):
    """`input_grad` from a stored z, (C, B, I, G)."""
    input_tile, row_tile = split_index(tl.program_id(0), tl.cdiv(K.I, K.BLOCK_I))
    grid, layout = read_grid(table, K), input_layout(K)
    domain = domain_of(grid, input_tile, K)
    at, values, place = load_inputs(x, layout, grid, domain, rows, row_tile, K)
    total_dx = tl.zeros_like(values)
    for channel in range(K.CHANNELS):
        sums, totals = zeros_by_order(values, K.ORDER), zeros_by_order(values, K.ORDER)
        for span in range(tl.cdiv(K.G, K.SPAN)):
            phi = span_phi(place, span, 1.0, PROFILE, K)
            for product in tl.static_range(len(K.CUTS) - 1):
                pointers, mask = in_features(z, channel, at, span, product, K)
                z_tiles = unstack(tl.load(pointers, mask, 0.0).to(tl.float32))
                sums, totals = add_sums(sums, totals, z_tiles, phi, span, K.CUTS[product], K)
        total_dx += finish_channel(sums, totals, grid, domain.gain, s, ds, at, channel, K)
    if dx is not None:
        tl.store(dx + at.offsets, total_dx, at.mask)


@triton.jit
def add_parts(summands, totals, odd_parts, odd_sizes, PARTS: tl.constexpr, ELEMENTS: tl.constexpr):
    """Several totals, each from its (parts, size) summands. The order is fixed, so results repeat to the bit."""
    program = tl.program_id(0)
    for n in tl.static_range(len(totals)):
        parts, size = odd_parts[n] // 2, odd_sizes[n] // 2
        programs = tl.cdiv(size, ELEMENTS)
        if program >= 0 and program < programs:
            element = program * ELEMENTS + tl.arange(0, ELEMENTS)
            sums = tl.zeros((PARTS, ELEMENTS), tl.float32)
            for first in range(0, parts, PARTS):
                part = first + tl.arange(0, PARTS)[:, None]
                sums += tl.load(
                    summands[n] + part.to(tl.int64) * size + element, (part < parts) & (element < size), 0.0
                )
            tl.store(totals[n] + element, tl.sum(sums, 0), element < size)
        program -= programs
