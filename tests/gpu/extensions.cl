// OpenCL's extensions for bytes and halves, from their specifications, for a driver that lacks them. Like Oclgrind, it
// defines their macros whatever the device lists. A test defines ARM_MARK and KHR_MARK, which dot products add, to see
// which of them a kernel calls.
#define ANY __attribute__((overloadable))

#define cl_arm_integer_dot_product_int8 1
ANY int stand_in_arm_dot(char4 a, char4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w + ARM_MARK; }
#define arm_dot stand_in_arm_dot

// Clang declares these only for OpenCL C 2.0 and later. The first component is the least significant byte.
#if __OPENCL_C_VERSION__ >= 200
#define cl_khr_integer_dot_product 1
#define __opencl_c_integer_dot_product_input_4x8bit_packed 1
#define PACKED(a, b, type, n) ((type)((a) >> 8 * n) * (char)((b) >> 8 * n))
#define PACKED_DOT(a, b, type) \
    (PACKED(a, b, type, 0) + PACKED(a, b, type, 1) + PACKED(a, b, type, 2) + PACKED(a, b, type, 3) + KHR_MARK)
#define dot_4x8packed_ss_int(a, b) PACKED_DOT(a, b, char)
#define dot_4x8packed_us_int(a, b) PACKED_DOT(a, b, uchar)
#endif

// cl_khr_fp16, on the compiler's own 16-bit type. Nothing converts a vector of them unasked.
#define cl_khr_fp16 1
#define half _Float16
ANY half fma(half a, half b, half c) { return fma((float)a, (float)b, (float)c); }
#define IN_SPACE(space)                                                   \
    ANY float vload_half(size_t at, const space half *p) { return p[at]; } \
    ANY void vstore_half_rte(float x, size_t at, space half *p) { p[at] = x; }
IN_SPACE(__global)
IN_SPACE(__local)
#define VECTORS_IN_SPACE(N, space)                                                                        \
    ANY half##N vload##N(size_t at, const space half *p) {                                                \
        return __builtin_astype(vload##N(at, (const space ushort *)p), half##N);                          \
    }                                                                                                     \
    ANY void vstore##N(half##N x, size_t at, space half *p) {                                             \
        vstore##N(__builtin_astype(x, ushort##N), at, (space ushort *)p);                                 \
    }                                                                                                     \
    ANY float##N vload_half##N(size_t at, const space half *p) { return convert_float##N(vload##N(at, p)); } \
    ANY void vstore_half##N##_rte(float##N x, size_t at, space half *p) { vstore##N(convert_half##N(x), at, p); }
#define VECTORS(N)                                                                                        \
    typedef half half##N __attribute__((ext_vector_type(N)));                                             \
    ANY float##N convert_float##N(half##N x) { return __builtin_convertvector(x, float##N); }             \
    ANY half##N convert_half##N(float##N x) { return __builtin_convertvector(x, half##N); }               \
    ANY half##N fma(half##N a, half##N b, half##N c) {                                                    \
        return convert_half##N(fma(convert_float##N(a), convert_float##N(b), convert_float##N(c)));       \
    }                                                                                                     \
    VECTORS_IN_SPACE(N, __global)                                                                         \
    VECTORS_IN_SPACE(N, __local)
VECTORS(2)
VECTORS(4)
VECTORS(8)
VECTORS(16)
