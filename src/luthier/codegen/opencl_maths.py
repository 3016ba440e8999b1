"""OpenCL C for the functions that a driver may get a few units wrong, so that floor(6 / 3) could be 1.

Any value may reach a rounding or a comparison, in a later kernel or in the caller, so every use goes through these.
They rest on integer arithmetic and on what OpenCL does fix: sums, products, conversions, and the results at zeros,
infinities and NaN. In the texts, `$n` is a vector's lanes, and is empty for a scalar.
"""

import re
from collections.abc import Mapping
from string import Template

# The runtime defines LUTHIER_EXACT_DRIVER where the driver rounds these two correctly when asked.
_DIVIDE = """
float$n luthier_divide$n(float$n a, float$n b) {
#ifdef LUTHIER_EXACT_DRIVER
  return a / b;
#else
  const int$n a_bits = as_int$n(a), b_bits = as_int$n(b);
  const int$n fraction = (a_bits & 0x7fffff) | 0x800000, divisor = (b_bits & 0x7fffff) | 0x800000;
  const int$n doubling = as_int$n(as_uint$n(fraction - divisor) >> 31), dividend = fraction << doubling;
  const float$n inverse = 1.0f / convert_float$n(divisor);
  // A quotient of 24 bits, a few units off. The remainder is small, so its low 32 bits are all of it.
  const int$n guess = convert_int$n(convert_float$n(dividend) * inverse * 0x1p23f);
  const int$n rest = as_int$n((as_uint$n(dividend) << 23) - as_uint$n(guess) * as_uint$n(divisor));
  const int$n step = convert_int$n(floor(convert_float$n(rest) * inverse));
  const int$n quotient = 2 * (rest - step * divisor) > divisor ? guess + step + 1 : guess + step;
  const int$n exponent = (a_bits >> 23 & 255) - (b_bits >> 23 & 255) - doubling + 127;
  const int$n bounded = clamp(exponent, (int$n)(0), (int$n)(255));
  const int$n bits = min((bounded - 2) * 0x800000 + quotient, (int$n)(0x7f000000));
  const float$n size = bits < 0 ? (float$n)(0.0f) : as_float$n(bits + 0x800000);
  return isnormal(a) && isnormal(b) ? copysign(size, as_float$n(a_bits ^ b_bits)) : a / b;
#endif
}"""
_SQRT = """
float$n luthier_sqrt$n(float$n x) {
#ifdef LUTHIER_EXACT_DRIVER
  return sqrt(x);
#else
  const int$n exponent = (as_int$n(x) >> 23 & 255) + 127;
  const int$n square = ((as_int$n(x) & 0x7fffff) | 0x800000) << (exponent & 1);
  const float$n rough = sqrt(convert_float$n(square) * 0x1p23f);
  const uint$n guess = convert_uint$n(rough), low_bits = as_uint$n(square) << 23;
  const float$n step = convert_float$n(as_int$n(low_bits - guess * guess)) * 0.5f;
  const uint$n below = guess + as_uint$n(convert_int$n(floor(step / rough)));
  const uint$n root = as_int$n(low_bits - below * below) > as_int$n(below) ? below + 1u : below;
  return isnormal(x) && x > 0.0f ? as_float$n(((exponent >> 1) - 1) * 0x800000 + as_int$n(root)) : sqrt(x);
#endif
}"""
# 2^(y log2 |x|) in fixed point. It is good to about 30 bits, so a power that a float can hold comes out exact.
_POWER = """
float luthier_power(float x, float y) {
  const float rough = pow(x, y);
  if (!isnormal(x) || !isnormal(y) || isnan(rough) || fabs(y * log2(fabs(x))) > 130.0f) return rough;
  long logarithm = (as_int(x) >> 23 & 255) - 127;
  ulong rest = (ulong)(as_uint(x) | 0x800000u) << 40;
  for (int bit = 0; bit < 55; bit++) {  // each squaring gives one more bit
    const ulong square = mul_hi(rest, rest), carry = square >> 63;
    logarithm = 2 * logarithm + (long)carry;
    rest = square << (1 - carry);
  }
  int scale;
  const long product = mul_hi(logarithm, (long)(frexp(y, &scale) * 0x1p62f));
  const long exponent = scale > 21 ? product << (scale - 21) : product >> min(21 - scale, 63);  // 32 bits of fraction
  const uint natural = mul_hi((uint)exponent, 0xb17217f8u);
  uint series = 0x80000000u;
  for (uint term = 11; term > 0; term--) series = 0x80000000u + mul_hi(series, natural) / term;
  return copysign(ldexp((float)series * 0x1p-31f, (int)(exponent >> 32)), rough);
}"""
# It never passes 1, and is 1 from where that is the nearest float.
_SATURATING = """
float$n luthier_NAME$n(float$n x) {
  const float$n rough = NAME(x);
  return fabs(x) > REACH || fabs(rough) > 1.0f ? sign(x) : rough;
}"""
# Near a peak the other function is small, and gives the distance from 1 far more exactly.
_PEAKING = """
float$n luthier_NAME$n(float$n x) {
  const float$n rough = NAME(x), other = OTHER(x);
  return fabs(other) < 0x1p-7f ? copysign(1.0f - 0.5f * other * other, rough) : rough;
}"""
FUNCTIONS = {
    "divide": _DIVIDE,
    "sqrt": _SQRT,
    "power": _POWER,
    "tanh": _SATURATING.replace("NAME", "tanh").replace("REACH", "9.011f"),
    "erf": _SATURATING.replace("NAME", "erf").replace("REACH", "3.9193f"),
    "sin": _PEAKING.replace("NAME", "sin").replace("OTHER", "cos"),
    "cos": _PEAKING.replace("NAME", "cos").replace("OTHER", "sin"),
}


def definitions(kernels: str, functions: Mapping[str, str] = FUNCTIONS) -> str:
    """Return the definitions of the functions that the kernels call, with guards so that sources can be joined."""
    texts = []
    for name, lanes in sorted(set(re.findall(rf"\bluthier_({'|'.join(functions)})(\d*)\b", kernels))):
        guard = f"LUTHIER_{name.upper()}{lanes}"
        texts.append(f"#ifndef {guard}\n#define {guard}{Template(functions[name]).substitute(n=lanes)}\n#endif\n")
    return "".join(texts)
