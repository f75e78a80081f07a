"""Tensor-core products, in the forms that come out right as compiled.

An operand is a tuple of parts: the tile itself, or for exact float32 a head that TF32 can hold and the rest.
"""

import triton
import triton.language as tl

TF32_BITS, HALF_A_TF32_STEP = tl.constexpr(-(2**13)), tl.constexpr(2**12)


@triton.jit
def operand(x, K: tl.constexpr):
    """Tensor cores truncate what they are given, which would bias the result, so it is rounded here.

    Hopper rounds in one instruction, if ties may go to the even side.
    """
    if K.PRECISION == "tf32x3" and K.IS_HOPPER:
        SPLIT: tl.constexpr = "cvt.rn.tf32.f32 $0, $2; sub.f32 $1, $2, $0;"
        parts = tl.inline_asm_elementwise(SPLIT, "=&r,=r,r", [x], (tl.float32, tl.float32), is_pure=True, pack=1)
    elif K.PRECISION == "tf32x3":
        head = ((x.to(tl.int32, bitcast=True) + HALF_A_TF32_STEP) & TF32_BITS).to(tl.float32, bitcast=True)
        parts = (head, x - head)
    elif K.PRECISION == "tf32" and K.IS_PTX:
        ROUND: tl.constexpr = "cvt.rn.tf32.f32 $0, $1;" if K.IS_HOPPER else "cvt.rna.tf32.f32 $0, $1;"
        parts = (tl.inline_asm_elementwise(ROUND, "=r,r", [x], tl.float32, is_pure=True, pack=1),)
    else:
        parts = (x,)
    return parts


@triton.jit
def transposed(parts):
    result = ()
    for part in tl.static_range(len(parts)):
        result += (parts[part].T,)
    return result


@triton.jit
def dot(a, b, total, K: tl.constexpr):
    """a × b, plus `total` unless that is None."""
    if K.PRECISION == "tf32x3":
        # Tensor cores truncate their sums too, so the small terms go first and the total is added outside.
        product = tl.dot(a[0], b[1], tl.dot(a[1], b[0], input_precision="tf32"), input_precision="tf32")
        product = tl.dot(a[0], b[0], product, input_precision="tf32")
        if total is not None:
            product += total
    elif K.PRECISION == "widened":  # Triton's interpreter cannot multiply bfloat16
        product = tl.dot(a[0].to(tl.float32), b[0].to(tl.float32), total, input_precision="ieee")
    else:
        product = tl.dot(a[0], b[0], total, input_precision=K.PRECISION)
    return product


@triton.jit
def finish(total, K: tl.constexpr):
    """Wait for the product that makes `total`.

    On Hopper a product that only feeds the next one stays in flight, and the next features then overwrite the
    registers that it is still reading (triton-lang/triton#9433). Any other use of the result makes Triton wait for it,
    even this one, which has no instructions. It also stops the compiler from putting off a split product's last sum,
    which would hold on to its registers.
    """
    if K.IS_PTX:
        tl.inline_asm_elementwise("", "=r,r", [total], tl.float32, is_pure=False, pack=1)


@triton.jit
def opaque(x, K: tl.constexpr):
    """x, with its origin hidden. Triton 3.9's LLVM can abort when it vectorises values that come out of a branch."""
    if K.IS_PTX:
        x = tl.inline_asm_elementwise("", "=r,0", [x], tl.float32, is_pure=True, pack=1)
    return x


@triton.jit
def product_layout(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """A product's result, which serves only to show how one is spread over threads. Make it outside of loops."""
    return tl.dot(tl.zeros((ROWS, 16), tl.float16), tl.zeros((16, COLUMNS), tl.float16))


@triton.jit
def laid_out_as(layout, tile, K: tl.constexpr):
    """Triton has no way to ask for a layout, but it gives the same one to all operands of an instruction."""
    if K.IS_PTX:
        tile = tl.inline_asm_elementwise("", "=r,0,r", [tile, layout], tl.float32, is_pure=True, pack=1)
    else:
        tile -= layout  # it is zero. Triton would turn a sum into the product's accumulator
    return tile


@triton.jit
def left_operand(tile, layout, K: tl.constexpr):
    """`operand`, for a tile that other threads hold. It travels whole, where Triton would send each part by itself.

    A thread holds neighbouring columns of a result, and of a TF32 operand those that are 4 apart. Shuffling the columns
    before the trip, and back after it, leaves each value in the thread that needs it.
    """
    if K.IS_HOPPER and tile.dtype == tl.float32:
        tile = shuffled(laid_out_as(layout, shuffled(tile, 2), K), 4)
    return operand(tile, K)


@triton.jit
def shuffled(tile, PILES: tl.constexpr):
    """Each 8 columns, cut into piles and interleaved."""
    return tile.reshape(tile.shape[0], tile.shape[1] // 8, PILES, 8 // PILES).permute(0, 1, 3, 2).reshape(tile.shape)


@triton.constexpr_function
def log2(n):
    return n.bit_length() - 1


@triton.jit
def stack(tiles, FIRST: tl.constexpr, COUNT: tl.constexpr):
    """COUNT of the (rows, inputs) tiles as (rows, inputs, COUNT), with zeros for those beyond the last."""
    joined = ()
    for j in tl.static_range(FIRST, min(FIRST + COUNT, len(tiles))):
        joined = joined + (tiles[j],)
    for _ in tl.static_range(len(tiles), FIRST + COUNT):
        joined = joined + (tl.zeros_like(tiles[0]),)
    for _ in tl.static_range(log2(COUNT)):
        pairs = ()
        for j in tl.static_range(len(joined) // 2):
            pairs = pairs + (tl.join(joined[j], joined[j + len(joined) // 2]),)
        joined = pairs
    return tl.reshape(joined[0], (tiles[0].shape[0], tiles[0].shape[1], COUNT))


@triton.jit
def unstack(stacked):
    """The inverse of `stack`."""
    ROWS: tl.constexpr = stacked.shape[0]
    INPUTS: tl.constexpr = stacked.shape[1]
    tiles = (tl.reshape(stacked, [ROWS, INPUTS] + [2] * log2(stacked.shape[2])),)
    for _ in tl.static_range(log2(stacked.shape[2])):
        evens, odds = (), ()
        for j in tl.static_range(len(tiles)):
            even, odd = tl.split(tiles[j])
            evens, odds = evens + (even,), odds + (odd,)
        tiles = evens + odds
    return tiles
