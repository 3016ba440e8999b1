// mma.sync, written from the PTX ISA's sections "Matrix Fragments for mma.m16n8k16 with floating point type" and
// "Matrix Fragments for mma.m16n8k32". It goes by single elements as they do, and shares nothing with the compiler.
#pragma once

#include <cstdio>
#include <cstring>

namespace tensor_cores {

struct Place {
    int row, column;
};

// Where element i of a thread's fragment lies. `group` is the manual's groupID, and `member` its threadID_in_group.
static Place place_in_a(int k, int group, int member, int i) {
    if (k == 16) return {i < 2 || (4 <= i && i < 6) ? group : group + 8, member * 2 + (i & 1) + (i >= 4 ? 8 : 0)};
    return {i < 4 || (8 <= i && i < 12) ? group : group + 8, member * 4 + (i & 3) + (i >= 8 ? 16 : 0)};
}

static Place place_in_b(int k, int group, int member, int i) {
    if (k == 16) return {member * 2 + (i & 1) + (i >= 2 ? 8 : 0), group};
    return {member * 4 + (i & 3) + (i >= 4 ? 16 : 0), group};
}

static Place place_in_c(int group, int member, int i) { return {i < 2 ? group : group + 8, member * 2 + (i & 1)}; }

// Elements run from the low bits of the first register to the high bits of the last.
static double element(const unsigned *registers, const char *type, int i) {
    if (*type == 'f') return ((const _Float16 *)registers)[i];
    return *type == 'u' ? ((const unsigned char *)registers)[i] : ((const signed char *)registers)[i];
}

static void multiply(stand_in_fragments *const warp[32]) {
    int k = 0, length = 0;
    char types[4][4] = {};  // of D, A, B and C
    const char *opcode = warp[0]->opcode;
    sscanf(opcode, "mma.sync.aligned.m16n8k%d.row.col.%3[^.].%3[^.].%3[^.].%3[^.]%n", &k, types[0], types[1], types[2],
           types[3], &length);
    auto are = [&](int number, const char *name) { return !strcmp(types[number], name); };
    auto are_bytes = [&](int number) { return are(number, "s8") || are(number, "u8"); };
    bool has_halves = k == 16 && are(0, "f32") && are(1, "f16") && are(2, "f16") && are(3, "f32");
    bool has_bytes = k == 32 && are(0, "s32") && are_bytes(1) && are_bytes(2) && are(3, "s32");
    if (opcode[length] || !(has_halves || has_bytes)) violation("the unknown instruction %s", opcode);
    double a[16][32], b[32][8];
    for (int lane = 0; lane < 32; lane++) {
        for (int i = 0; i < k / 2; i++) {
            Place at = place_in_a(k, lane >> 2, lane % 4, i);
            a[at.row][at.column] = element(warp[lane]->a, types[1], i);
        }
        for (int i = 0; i < k / 4; i++) {
            Place at = place_in_b(k, lane >> 2, lane % 4, i);
            b[at.row][at.column] = element(warp[lane]->b, types[2], i);
        }
    }
    for (int lane = 0; lane < 32; lane++)
        for (int i = 0; i < 4; i++) {
            Place at = place_in_c(lane >> 2, lane % 4, i);
            double sum = 0;
            for (int term = 0; term < k; term++) sum += a[at.row][term] * b[term][at.column];
            unsigned c = warp[lane]->c[i];
            if (has_bytes)
                warp[lane]->d[i] = c + (int)sum;
            else
                warp[lane]->d[i] = __builtin_bit_cast(unsigned, (float)(__builtin_bit_cast(float, c) + sum));
        }
}

}  // namespace tensor_cores
