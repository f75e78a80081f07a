"""Where a tile lies in the tensors. All of them are contiguous, and offsets that grow with the rows are 64-bit."""

import triton
import triton.language as tl

from .features import locate, place_of, read_domain
from .products import laid_out_as, product_layout
from .terms import Inputs
from .weights import along_centres


@triton.jit
def split_index(index, size):
    """index % size and index // size. Programs are numbered along one axis, which has no 65,535 limit."""
    return index % size, index // size


@triton.jit
def row_tiles(rows, K: tl.constexpr):
    return tl.cdiv(rows, K.BLOCK_B).to(tl.int32)


@triton.jit
def rows_of(tile, rows, K: tl.constexpr):
    """The tile's first row, the rows b after it, and which of them exist."""
    first_row, b = tl.cast(tile, tl.int64) * K.BLOCK_B, tl.arange(0, K.BLOCK_B)[:, None]
    return first_row, b, b < tl.minimum(rows - first_row, K.BLOCK_B).to(tl.int32)


@triton.jit
def outputs_of(tile, K: tl.constexpr):
    return tile * K.BLOCK_O + tl.arange(0, K.BLOCK_O)


@triton.jit
def domain_of(grid, tile, K: tl.constexpr):
    return read_domain(grid, tile * K.BLOCK_I + tl.arange(0, K.BLOCK_I)[None, :], K)


@triton.jit
def input_layout(K: tl.constexpr):
    """With x in a product's layout, each thread makes the very features that a product needs from it, with no trip
    through shared memory. Only `weight_grad` takes fewer rows than a product has."""
    return product_layout(max(K.BLOCK_B, 64), K.BLOCK_I)


@triton.jit
def load_inputs(x, layout, grid, domain, rows, tile, K: tl.constexpr):
    """Where a tile's rows and the domain's inputs lie in x, their values, and their place in the grid."""
    first_row, b, in_rows = rows_of(tile, rows, K)
    offsets = first_row * K.I + (b * K.I + domain.i)
    if K.BLOCK_B < 64 and x.dtype.element_ty == tl.float32:  # then a thread takes rows of one input, with one domain
        offsets = tl.multiple_of(offsets, (1, 1))
    at = Inputs(offsets, in_rows & (domain.i < K.I), rows.to(tl.int64) * K.I)
    values = tl.load(x + at.offsets, at.mask, 0.0).to(tl.float32)
    if K.BLOCK_B >= 64:
        values = laid_out_as(layout, values, K)
    return at, values, place_of(locate(values, grid, domain, K), grid, domain, K)


@triton.jit
def in_outputs(channels, channel, rows, tile, o, K: tl.constexpr):
    """Pointers and mask for a tile's rows and the outputs o in a (C, B, O) tensor."""
    first_row, b, in_rows = rows_of(tile, rows, K)
    return channels + (channel * rows.to(tl.int64) + first_row) * K.O + (b * K.O + o[None, :]), in_rows & (o < K.O)


@triton.jit
def load_v(v, channel, rows, tile, o, K: tl.constexpr):
    pointers, mask = in_outputs(v, channel, rows, tile, o, K)
    return tl.load(pointers, mask, 0.0)


@triton.jit
def in_features(features, channel, at, span, PRODUCT: tl.constexpr, K: tl.constexpr):
    """Pointers and mask for a tile of x and one product's centres in a (C, B, I, G) tensor."""
    first = features + (channel * at.term_size + at.offsets) * K.G
    pointers, mask, _ = along_centres(first, at.mask, span, PRODUCT, K)
    return pointers, mask
