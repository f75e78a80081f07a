"""How features and the weight meet in products.

A product's columns are several centres of a tile's inputs, one centre after another. A span's products begin at its
centres `K.CUTS`. With `K.BRANCH`, silu(x) follows the span as one more centre, which has the base weight in the first
span and zero in the others. Zeros pad the last product. `K.EVENS_FIRST` orders a centre's inputs 0, 2, 4, 6, 1, 3, ...,
which is how the threads that made them feed a TF32 product.
"""

import triton
import triton.language as tl

from .products import operand, stack
from .spans import repeated


@triton.constexpr_function
def centres_in(product, cuts):
    return cuts[product + 1] - cuts[product]


@triton.jit
def as_columns(tile, K: tl.constexpr):
    """(n, inputs, centres) as (n, columns)."""
    N: tl.constexpr = tile.shape[0]
    COUNT: tl.constexpr = tile.shape[2]
    tile = tile.permute(0, 2, 1)
    if K.EVENS_FIRST:
        tile = tl.reshape(tile, (N, COUNT, K.BLOCK_I // 2, 2)).permute(0, 1, 3, 2)
    return tl.reshape(tile, (N, COUNT * K.BLOCK_I))


@triton.jit
def from_columns(tile, K: tl.constexpr):
    """The inverse of `as_columns`, for the gradients, whose inputs stay in order."""
    return tl.reshape(tile, (tile.shape[0], tile.shape[1] // K.BLOCK_I, K.BLOCK_I)).permute(0, 2, 1)


@triton.jit
def stacked(features, PRODUCT: tl.constexpr, K: tl.constexpr):
    """One product's share of a span's features, (rows, inputs, centres)."""
    return stack(features, K.CUTS[PRODUCT], centres_in(PRODUCT, K.CUTS))


@triton.jit
def feature_columns(features, PRODUCT: tl.constexpr, dtype: tl.constexpr, K: tl.constexpr):
    """The same as (rows, columns), in the weight's dtype."""
    columns = as_columns(stacked(features, PRODUCT, K), K)
    if K.IS_PTX and not K.IS_HOPPER and dtype.primitive_bitwidth == 16:
        # Hide the stacking. Triton takes it for unpacking, and would spend moves and shuffles on wider fragments.
        columns = tl.inline_asm_elementwise("", "=r,0", [columns], tl.float32, is_pure=False, pack=1)
    return columns.to(dtype)


@triton.jit
def along_centres(first, exists, span, PRODUCT: tl.constexpr, K: tl.constexpr):
    """Pointers and mask for one product's centres, from those for centre 0, and each centre's place in the span."""
    j, moved = K.CUTS[PRODUCT] + tl.arange(0, centres_in(PRODUCT, K.CUTS)), repeated(span * K.SPAN, K.SPAN, K)
    return first[:, :, None] + (span * K.SPAN - moved + j), exists[:, :, None] & ((j >= moved) & (j < K.SPAN)), j


@triton.jit
def in_weight(weight, base, o, input_tile, span, PRODUCT: tl.constexpr, K: tl.constexpr):
    """Pointers and mask, (outputs, inputs, centres), in a weight (O, I, G) and its base weight (O, I)."""
    i = input_tile * K.BLOCK_I + tl.arange(0, K.BLOCK_I)
    edge, exists = o[:, None] * K.I + i, (o[:, None] < K.O) & (i < K.I)
    pointers, mask, j = along_centres(weight + edge * K.G, exists, span, PRODUCT, K)
    if K.BRANCH and K.CUTS[PRODUCT + 1] > K.SPAN:
        pointers = tl.where(j == K.SPAN, (base + edge)[:, :, None], pointers)
        mask |= exists[:, :, None] & tl.where(span == 0, j == K.SPAN, False)
    return pointers, mask


@triton.jit
def in_packed(packed, o, input_tile, span, PRODUCT: tl.constexpr, K: tl.constexpr):
    """Pointers, (outputs, columns), in a packed weight's first part, which is padded to whole tiles."""
    first = ((input_tile * tl.cdiv(K.G, K.SPAN) + span) * K.CUTS[len(K.CUTS) - 1] + K.CUTS[PRODUCT]) * K.BLOCK_I
    column = tl.arange(0, centres_in(PRODUCT, K.CUTS) * K.BLOCK_I)
    return packed + first * K.COLUMN_STRIDE + (o[:, None] * K.OUTPUT_STRIDE + column * K.COLUMN_STRIDE)


@triton.jit
def load_weight(weight, base, o, input_tile, span, PRODUCT: tl.constexpr, K: tl.constexpr, PACKED: tl.constexpr):
    """A product's operand, (outputs, columns)."""
    if PACKED:
        pointers = in_packed(weight, o, input_tile, span, PRODUCT, K)
        parts = (tl.load(pointers),)
        if K.PRECISION == "tf32x3":
            parts += (tl.load(pointers + K.PACKED),)
    else:
        pointers, mask = in_weight(weight, base, o, input_tile, span, PRODUCT, K)
        parts = operand(as_columns(tl.load(pointers, mask, 0.0), K), K)
    return parts


@triton.jit
def with_branch(psi, x, K: tl.constexpr):
    if K.BRANCH:
        psi += (x * tl.sigmoid(x),)
    return psi


@triton.jit
def add_branch_slope(dx, z, x, FIRST: tl.constexpr, K: tl.constexpr):
    """Add the base branch's part of dx, if it is among the z that begin at the span's centre FIRST."""
    if K.BRANCH and FIRST <= K.SPAN and FIRST + len(z) > K.SPAN:
        sigmoid = tl.sigmoid(x)
        dx += z[K.SPAN - FIRST] * (sigmoid * (1 + x * (1 - sigmoid)))
    return dx
