"""A GPU's narrow arithmetic: products of bytes, float16, and tensor cores.

Where devices differ, the text holds each form and the preprocessor picks one, so a library is right on all of them.
"""

from collections.abc import Sequence

from luthier.ir.fragments import MatrixInstruction
from luthier.ir.types import FLOAT16

# A compiler may define an extension's macro for a device that lacks it. So the runtime defines one too, for each that
# the device lists. `$n` is as in opencl_maths.py.
_HALF = """
#if defined(cl_khr_fp16) && defined(LUTHIER_cl_khr_fp16)
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
typedef half$n luthier_half$n;
#define luthier_load$n vload$n
#define luthier_store$n vstore$n
#define luthier_round$n convert_half$n
#define luthier_fma$n fma
#else
typedef float$n luthier_half$n;
#define luthier_load$n vload_half$n
#define luthier_store$n vstore_half${n}_rte
#define luthier_round$n(x) (x)
#define luthier_fma$n(a, b, c) ((a) * (b) + (c))
#endif"""
_OPENCL_DOT = """
#if defined(cl_arm_integer_dot_product_int8) && defined(LUTHIER_cl_arm_integer_dot_product_int8)
#pragma OPENCL EXTENSION cl_arm_integer_dot_product_int8 : enable
int luthier_dot_{name}(uint a, uint b, int total) {{ return total + {arm}; }}
#elif defined(__opencl_c_integer_dot_product_input_4x8bit_packed) && defined(LUTHIER_cl_khr_integer_dot_product)
int luthier_dot_{name}(uint a, uint b, int total) {{ return total + dot_4x8packed_{sign}s_int(a, b); }}
#else
int luthier_dot_{name}(uint a, uint b, int total) {{
  const int4 products = convert_int4(as_{byte}4(a)) * convert_int4(as_char4(b));
  return total + products.x + products.y + products.z + products.w;
}}
#endif"""
_ARM_SIGNED = "arm_dot(as_char4(a), as_char4(b))"
# Arm's takes no mixed signs. Flipping a byte's top bit subtracts 128, and the rows of a tile share what adds it back.
_ARM_UNSIGNED = "arm_dot(as_char4(a ^ 0x80808080u), as_char4(b)) - arm_dot(as_char4(0x80808080u), as_char4(b))"
_CUDA_DOT = """
static __device__ __forceinline__ int luthier_dot_{name}(unsigned a, unsigned b, int total) {{
#if __CUDA_ARCH__ >= 610
  asm("dp4a.{sign}32.s32 %0, %1, %2, %3;" : "=r"(total) : "r"(a), "r"(b), "r"(total));
#else
  for (int bit = 0; bit < 32; bit += 8) total += ({byte} char)(a >> bit) * (signed char)(b >> bit);
#endif
  return total;
}}"""
# Unlike a shift, this costs nothing: an instruction on halves can take either part of a register.
_CUDA_HALVES = """
static __device__ __forceinline__ ushort2 luthier_halves(unsigned word) {
  ushort2 parts;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(parts.x), "=h"(parts.y) : "r"(word));
  return parts;
}"""
HELPERS = {
    "opencl": {
        "half": _HALF,
        "dot_int8": _OPENCL_DOT.format(name="int8", sign="s", byte="char", arm=_ARM_SIGNED),
        "dot_uint8": _OPENCL_DOT.format(name="uint8", sign="u", byte="uchar", arm=_ARM_UNSIGNED),
    },
    "cuda": {
        "halves": _CUDA_HALVES,
        "dot_int8": _CUDA_DOT.format(name="int8", sign="s", byte="signed"),
        "dot_uint8": _CUDA_DOT.format(name="uint8", sign="u", byte="unsigned"),
    },
}


def matrix_assembly(
    instruction: MatrixInstruction, totals: Sequence[str], left: Sequence[str], right: Sequence[str]
) -> str:
    """Return the CUDA statement that adds a product of fragments to these variables."""
    if instruction.element == FLOAT16:
        types, register = "f32.f16.f16.f32", "f"
    else:
        types, register = f"s32.s8.{'u8' if instruction.has_unsigned_right else 's8'}.s32", "r"
    numbers = iter(range(len(totals) + len(left) + len(right)))
    sums, first, second = (f"{{{', '.join(f'%{next(numbers)}' for _ in part)}}}" for part in (totals, left, right))
    shape = f"m{instruction.rows}n{instruction.columns}k{instruction.terms}"
    changed = ", ".join(f'"+{register}"({total})' for total in totals)
    given = ", ".join(f'"r"({word})' for word in (*left, *right))
    # Volatile, so that it is not moved into a branch that only some of the warp take.
    text = f"mma.sync.aligned.{shape}.row.col.{types} {sums}, {first}, {second}, {sums};"
    return f'asm volatile("{text}" : {changed} : {given});'
