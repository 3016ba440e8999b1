"""The parts of a float32 or a float64: its sign, exponent and fraction, and rounding by addition."""

import math
from fractions import Fraction

import numpy as np

from luthier.ir.expressions import Binary, Cast, Const, Expr, MultiplyAdd, Reinterpret, Select
from luthier.ir.types import FLOAT32, FLOAT64, INT16, INT32, INT64

FRACTION_BITS = {FLOAT32: 23, FLOAT64: 52}
LEAST_NORMAL = {FLOAT32: 2.0**-126, FLOAT64: 2.0**-1022}
# Floats near these are whole, so adding one rounds a far smaller number to even, and leaves it in the low bits.
ROUNDERS = {dtype: 1.5 * 2**bits for dtype, bits in FRACTION_BITS.items()}
ROUNDER_BITS = 0x4B400000  # of ROUNDERS[FLOAT32]
EXPONENT_BIAS = {FLOAT32: 127, FLOAT64: 1023}


def bits_of(x: Expr) -> Expr:
    return Reinterpret(x, INT32 if x.dtype == FLOAT32 else INT64)


def times_sign(value: Expr, bits: Expr) -> Expr:
    """Return the value, negated where `bits`, an integer of the same size, has its top bit set."""
    sign = Binary("and", bits, bits.like(-(1 << 8 * bits.dtype.bytes - 1)))
    return Reinterpret(Binary("xor", bits_of(value), sign), value.dtype)


def nearest_power(x: Expr, factor: float, shift: int = 0) -> tuple[Expr, Expr]:
    """Return n, the integer nearest to x * factor, and 2^(n + shift), which is 0 just below the least normal."""
    rounder = ROUNDERS[x.dtype] + EXPONENT_BIAS[x.dtype] + shift
    rounded = MultiplyAdd(x, factor, rounder)
    bits = bits_of(rounded)
    return rounded - rounder, Reinterpret(Binary("shift_left", bits, bits.like(FRACTION_BITS[x.dtype])), x.dtype)


def exponent_and_mantissa(x: Expr) -> tuple[Expr, Expr]:
    """Return n and m, with x = 2^n m and m in [sqrt(1/2), sqrt(2)]. x is positive and normal."""
    bits, width = bits_of(x), FRACTION_BITS[x.dtype]
    root_of_half = int(np.array(math.sqrt(0.5), x.dtype.numpy).view(bits.dtype.numpy))
    bits -= root_of_half
    exponent: Expr = Binary("shift_right", bits, bits.like(width))
    if x.dtype == FLOAT64:
        exponent = Cast(exponent, INT32)  # few processors convert a vector of int64
    fraction = Binary("and", bits, bits.like((1 << width) - 1))
    return Cast(exponent, x.dtype), Reinterpret(fraction + root_of_half, x.dtype)


def head(x: Expr, count: int) -> Expr:
    """Return the first `count` significant bits of x. Short heads multiply exactly."""
    bits = bits_of(x)
    return Reinterpret(Binary("and", bits, bits.like(-(1 << FRACTION_BITS[x.dtype] + 1 - count))), x.dtype)


def pieces(constant: Fraction, bits: int, count: int) -> tuple[float, ...]:
    """Return a positive constant as a sum: `count` heads of so many bits, and the float64 nearest to the rest."""
    if not count:
        return (float(constant),)
    unit = Fraction(2) ** (math.frexp(constant)[1] - bits)
    return (float(constant // unit * unit), *pieces(constant % unit, bits, count - 1))


def widen_float16(half: Expr) -> Expr:
    """Return a float16 as float32, exactly, where there is no instruction and LLVM would make a call for each lane."""
    bits, unit = Cast(Reinterpret(half, INT16), INT32), 1 << FRACTION_BITS[FLOAT32]  # of the exponent
    moved = Binary("shift_left", Binary("and", bits, Const(0x7FFF, INT32)), Const(13, INT32))
    bias = Select(moved < 31 * unit, Const(112 * unit, INT32), Const(224 * unit, INT32))
    # A subnormal is given the least normal's leading one, which is then taken off. No float32 here is subnormal.
    subnormal = Reinterpret(moved + 113 * unit, FLOAT32) - 2.0**-14
    return times_sign(Select(moved < unit, subnormal, Reinterpret(moved + bias, FLOAT32)), bits)
