/* Making and comparing elements of every type. */
#include "agent.h"

#include "checksum.h"

enum {
    FLOAT32 = 1, UINT8, INT8, UINT16, INT16, INT32, INT64,
    BOOL = 9, FLOAT16, FLOAT64, UINT32, UINT64,
    BFLOAT16 = 16
};

/* 0 for a type that the agent does not know. */
size_t element_size(int dtype) {
    switch (dtype) {
    case UINT8: case INT8: case BOOL: return 1;
    case UINT16: case INT16: case FLOAT16: case BFLOAT16: return 2;
    case FLOAT32: case INT32: case UINT32: return 4;
    case INT64: case UINT64: case FLOAT64: return 8;
    default: return 0;
    }
}

bool is_floating(int dtype) { return dtype == FLOAT32 || dtype == FLOAT64 || dtype == FLOAT16 || dtype == BFLOAT16; }

typedef union {
    float value;
    uint32_t bits;
} single;

static double from_half(uint16_t bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    double magnitude = exponent == 31  ? (fraction ? NAN : INFINITY)
                       : exponent == 0 ? fraction * 0x1p-24
                                       : (1024 + fraction) * 0x1p-25 * (1 << exponent);
    return bits >> 15 ? -magnitude : magnitude;
}

/* Rounds towards zero. */
static uint16_t to_half(double value) {
    double magnitude = fabs(value) < 65504 ? fabs(value) : 65504;
    uint32_t bits = magnitude < 0x1p-14 ? (uint32_t)(magnitude * 0x1p24)
                                        : ((single){.value = (float)magnitude}.bits >> 13) - ((127 - 15) << 10);
    return (uint16_t)(bits | (value < 0 ? 0x8000 : 0));
}

static double load(const void *data, int dtype, size_t index) {
    switch (dtype) {
    case FLOAT32: return ((const float *)data)[index];
    case FLOAT64: return ((const double *)data)[index];
    case FLOAT16: return from_half(((const uint16_t *)data)[index]);
    case BFLOAT16: return (single){.bits = (uint32_t)((const uint16_t *)data)[index] << 16}.value;
    case INT8: return ((const int8_t *)data)[index];
    case INT16: return ((const int16_t *)data)[index];
    case INT32: return ((const int32_t *)data)[index];
    case INT64: return (double)((const int64_t *)data)[index];
    case UINT16: return ((const uint16_t *)data)[index];
    case UINT32: return ((const uint32_t *)data)[index];
    case UINT64: return (double)((const uint64_t *)data)[index];
    default: return ((const uint8_t *)data)[index];
    }
}

static int64_t round_down(double value) {
    if (!(fabs(value) < 0x1p63)) return value < 0 ? INT64_MIN : INT64_MAX;
    return (int64_t)value - ((double)(int64_t)value > value);
}

static void store(void *data, int dtype, size_t index, double value) {
    switch (dtype) {
    case FLOAT32: ((float *)data)[index] = (float)value; break;
    case FLOAT64: ((double *)data)[index] = value; break;
    case FLOAT16: ((uint16_t *)data)[index] = to_half(value); break;
    case BFLOAT16: ((uint16_t *)data)[index] = (uint16_t)((single){.value = (float)value}.bits >> 16); break;
    case BOOL: ((uint8_t *)data)[index] = round_down(value) != 0; break;
    default: {
        int64_t whole = round_down(value); /* little-endian: its first bytes are the narrower type's */
        memcpy((uint8_t *)data + index * element_size(dtype), &whole, element_size(dtype));
    }
    }
}

void fill_uniform(void *data, int dtype, size_t count, double low, double high, bool rectified, uint64_t seed) {
    /* SplitMix64. 24 bits of each draw, so that rounding to float32 does not reach `high`. */
    uint64_t state = seed << 40;
    for (size_t index = 0; index < count; index++) {
        uint64_t mixed = luthier_scramble(state += 0x9E3779B97F4A7C15u);
        double value = low + (high - low) * 0x1p-24 * (double)(int32_t)(mixed >> 40);
        store(data, dtype, index, rectified && value < 0 ? 0 : value);
    }
}

/* Of the finite elements. */
double largest_magnitude(const void *data, int dtype, size_t count) {
    double largest = 0;
    for (size_t index = 0; index < count; index++) {
        double magnitude = fabs(load(data, dtype, index));
        if (magnitude > largest && isfinite(magnitude)) largest = magnitude;
    }
    return largest;
}

/* Over the largest magnitude in `expected`. It is infinite where one has a NaN or an infinity and the other has not. */
double relative_difference(const void *actual, const void *expected, int dtype, size_t count) {
    double largest = 0;
    for (size_t index = 0; index < count; index++) {
        double ours = load(actual, dtype, index), theirs = load(expected, dtype, index);
        if (ours == theirs || (isnan(ours) && isnan(theirs))) continue;
        double error = isfinite(ours - theirs) ? fabs(ours - theirs) : INFINITY;
        if (error > largest) largest = error;
    }
    return largest == 0 ? 0 : largest / largest_magnitude(expected, dtype, count);
}

/* The usual case, as a loop that vectorises. A NaN or an infinity fails it. */
static bool floats_within(const float *actual, const float *expected, size_t count, float limit) {
    int within = 1;
    for (size_t index = 0; index < count; index++) within &= fabsf(actual[index] - expected[index]) <= limit;
    return within;
}

/* Floating types may differ by `tolerance` times `magnitude`, and always by their own last bit. NaN and
 * infinities must be where the reference has them. Integers may differ by the whole part of `tolerance`. */
void compare_values(const void *actual, const void *expected, int dtype, size_t count, double magnitude,
                    double tolerance, verdict *result) {
    double last_bit = dtype == FLOAT16 ? 0x1p-10 : dtype == BFLOAT16 ? 0x1p-7 : 0;
    double limit = !is_floating(dtype) ? (double)round_down(tolerance)
                                       : magnitude * (tolerance > last_bit ? tolerance : last_bit);
    if (dtype == FLOAT32 && floats_within(actual, expected, count, (float)limit)) return;

    size_t size = element_size(dtype), wrong = 0, worst = 0;
    double largest = 0;
    for (size_t index = 0; index < count; index++) {
        size_t offset = index * size;
        if (memcmp((const uint8_t *)actual + offset, (const uint8_t *)expected + offset, size) == 0) continue;
        double ours = load(actual, dtype, index), theirs = load(expected, dtype, index), error = fabs(ours - theirs);
        if (is_floating(dtype) && (error <= limit || (isnan(ours) && isnan(theirs)))) continue;
        if (limit > 0 && error <= limit) continue;
        if (isnan(error)) error = INFINITY;
        if (wrong++ == 0 || error > largest) {
            largest = error;
            worst = index;
        }
    }
    if (wrong)
        condemn(result, FAILURE_WRONG_RESULT,
                "%zu of %zu elements are wrong; the largest error is %.3g where %.3g is allowed: "
                "element %zu is %.9g, not %.9g",
                wrong, count, largest, limit, worst, load(actual, dtype, worst), load(expected, dtype, worst));
}
