"""Tensor-core products, in the forms that come out right as compiled."""

import triton
import triton.language as tl


@triton.jit
def dot(a, b, total, K: tl.constexpr):
    if K.PRECISION == "widened":  # Triton's interpreter cannot multiply bfloat16
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    elif K.PRECISION == "tf32" and K.IS_PTX:
        total = tl.dot(nearest_tf32(a), nearest_tf32(b), total, input_precision="tf32")
    else:
        total = tl.dot(a, b, total, input_precision=K.PRECISION)
    return total


@triton.jit
def nearest_tf32(x):
    """Tensor cores truncate their operands, which more than doubles the error."""
    return tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def finished(total, K: tl.constexpr):
    """`total`, once the product that makes it is complete.

    On Hopper a product that only feeds the next one stays in flight, and the next features then overwrite the
    registers that it is still reading (triton-lang/triton#9433). Any other use of the result makes Triton wait for it.
    This use is a move that Triton cannot see through and that ptxas removes.
    """
    if K.IS_PTX:
        total = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [total], tl.float32, is_pure=True, pack=1)
    return total


@triton.jit
def in_product_layout(t):
    """t, spread over threads as a product's result is. What is made from it then meets products without a trip
    through shared memory for every centre."""
    return t + tl.dot(tl.zeros((t.shape[0], 16), tl.float16), tl.zeros((16, t.shape[1]), tl.float16))
