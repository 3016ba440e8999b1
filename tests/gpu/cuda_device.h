// What CUDA C has built in, so that g++ compiles the same text for the stand-in driver.
#pragma once

// One thread's operands of an mma.sync. `d` gets the result.
struct stand_in_fragments {
    const char *opcode;
    unsigned d[4], a[4], b[2], c[4];
};

struct stand_in_thread {
    struct {
        unsigned x;
    } thread, block, size;
    void (*barrier)(int line);
    float (*shuffle)(unsigned mask, float value, int distance, int line);
    void (*mma)(stand_in_fragments *own, int line);
};

#ifndef STAND_IN_DRIVER
static stand_in_thread *running;

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static  // blocks run one at a time
#define __align__(bytes) __attribute__((aligned(bytes)))
#define threadIdx running->thread
#define blockIdx running->block
#define blockDim running->size
#define __syncthreads() running->barrier(__COUNTER__)
#define __shfl_xor_sync(mask, value, distance) running->shuffle(mask, value, distance, __COUNTER__)

#define VECTORS(name, type)                        \
    struct alignas(8) name##2 { type x, y; };      \
    struct alignas(16) name##4 { type x, y, z, w; }
using ushort2 = struct { unsigned short x, y; };
VECTORS(float, float);
VECTORS(int, int);
VECTORS(uint, unsigned);

// PTX instructions, to which cuda_stand_in.py turns inline assembly. A register has the type that its constraint names.
template <class Type> struct Pair {
    Type low, high;
};
static inline float half_value(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
static inline unsigned short half_bits(double value) { return __builtin_bit_cast(unsigned short, (_Float16)value); }

static inline float cvt_f32_f16_fh(unsigned short bits) { return half_value(bits); }
static inline unsigned short cvt_rn_f16_f32_hf(float value) { return half_bits(value); }
static inline unsigned mov_b32_rhh(Pair<unsigned short> parts) { return parts.low | (unsigned)parts.high << 16; }
static inline void mov_b32_hhr(Pair<unsigned short *> parts, unsigned word) { *parts.low = word, *parts.high = word >> 16; }

#if __CUDA_ARCH__ >= 530
static inline unsigned fma_rn_f16x2_rrrr(unsigned a, unsigned b, unsigned c) {
    auto part = [=](int bit) {
        return half_bits((double)half_value(a >> bit) * half_value(b >> bit) + half_value(c >> bit));
    };
    return mov_b32_rhh({part(0), part(16)});
}
#endif

#if __CUDA_ARCH__ >= 610
template <class First> static inline unsigned dp4a(unsigned a, unsigned b, unsigned c) {
    for (int i = 0; i < 4; i++) c += ((First *)&a)[i] * ((signed char *)&b)[i];
    return c;
}
#define dp4a_u32_s32_rrrr dp4a<unsigned char>
#define dp4a_s32_s32_rrrr dp4a<signed char>
#endif

#if __CUDA_ARCH__ >= 800
// The driver reads the opcode, and multiplies once the whole warp is here.
template <class Total>
static inline void mma(const char *opcode, int line, Total *const (&d)[4], const unsigned (&a)[4],
                       const unsigned (&b)[2], const Total (&c)[4]) {
    stand_in_fragments own = {opcode, {}, {a[0], a[1], a[2], a[3]}, {b[0], b[1]}, {}};
    __builtin_memcpy(own.c, c, sizeof own.c);
    running->mma(&own, line);
    for (int i = 0; i < 4; i++) *d[i] = __builtin_bit_cast(Total, own.d[i]);
}
#endif

extern "C" {
float acosf(float), acoshf(float), asinf(float), asinhf(float), atanf(float), atanhf(float), ceilf(float), cosf(float),
    coshf(float), erff(float), expf(float), expm1f(float), fabsf(float), floorf(float), log1pf(float), logf(float),
    rintf(float), sinf(float), sinhf(float), sqrtf(float), tanf(float), tanhf(float), truncf(float),
    fmodf(float, float), fmaf(float, float, float);
double pow(double, double);
}

static inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
static inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }

static inline int atomicMax(int *place, int value) {
    int old = *place;
    *place = old > value ? old : value;
    return old;
}

template <class... Types>
static void call_with(void (*kernel)(Types...), const unsigned long long *values) {
    int next = 0;
    struct Call {
        Call(void (*kernel)(Types...), Types... arguments) { kernel(arguments...); }
    } call{kernel, (Types)values[next++]...};  // braces keep the order
}

#define STAND_IN_ENTRY(kernel)                                                                \
    extern "C" void run_##kernel(stand_in_thread *thread, const unsigned long long *values) { \
        running = thread;                                                                     \
        call_with(kernel, values);                                                            \
    }
#endif
