"""Conversions and tile products, for use inside kernels.

Triton's interpreter holds bf16 as raw bits: it multiplies those bits as integers, and truncates
when it converts to them. Only there, both are done by hand.
"""

import triton
import triton.language as tl

# Triton decides as it defines each function, and its own are defined when it is imported.
INTERPRETED = tl.constexpr(not isinstance(tl.zeros, triton.JITFunction))


@triton.jit
def narrow(values, dtype: tl.constexpr):
    """From float32, to nearest even."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = values.to(tl.uint32, bitcast=True)
        bits = tl.where(values == values, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return values.to(dtype)


@triton.jit
def store(places, values, mask):
    tl.store(places, narrow(values, places.dtype.element_ty), mask)


@triton.jit
def _dot(left, right, sums):
    if INTERPRETED and left.dtype == tl.bfloat16:
        left = (left.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
        right = (right.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return tl.dot(left, right, sums, input_precision="ieee", out_dtype=sums.dtype)


@triton.jit
def _leading_bits(values):
    """The leading 8 significant bits of float32 values as bf16, and exactly what remains."""
    bits = values.to(tl.int32, bitcast=True)
    rest = values - (bits & -0x10000).to(tl.float32, bitcast=True)
    return (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True), rest


@triton.jit
def add_product(left, right, sums):
    """sums + left @ right, with no operand rounded. Against bf16, float32 goes as three bf16
    pieces that add up to it, so that tensor cores can take it."""
    if left.dtype == right.dtype:
        sums = _dot(left, right, sums)
    elif left.dtype == tl.float32 and right.dtype == tl.bfloat16:
        for _ in tl.static_range(3):
            piece, left = _leading_bits(left)
            sums = _dot(piece, right, sums)
    elif left.dtype == tl.bfloat16 and right.dtype == tl.float32:
        for _ in tl.static_range(3):
            piece, right = _leading_bits(right)
            sums = _dot(left, piece, sums)
    else:
        sums = _dot(left.to(tl.float32), right.to(tl.float32), sums)
    return sums
