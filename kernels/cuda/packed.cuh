// Elements of a matrix in 4 bits. `src/packed.rs` describes its words.
#pragma once
#include "common.cuh"

DEVICE float rounded_as_f16(float value) {
    unsigned short half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}

struct Packed {
    static constexpr int OFFSET = 16, ROUNDING = 17, SCALE_VALUES = 20, CODES = SCALE_VALUES + 256, GROUP = 256;
    const u32* words;
    // A block has 2 to the power of `block_bits` elements.
    u64 count, is_nested, block_bits;

    // N elements of one word. Products and sums are rounded apart, as bitsandbytes rounds them.
    template <int N> DEVICE Floats<N> decode(u64 first) const {
        const float* floats = reinterpret_cast<const float*>(words);
        u64 block = first >> block_bits, blocks = ((count - 1) >> block_bits) + 1;
        u64 scales = CODES + (blocks << block_bits) / 8;
        float scale;
        if (is_nested) {
            u32 byte = words[scales + block / 4] >> block % 4 * 8 & 255;
            float of_group = floats[scales + (blocks + 3) / 4 + block / GROUP];
            scale = __fadd_rn(__fmul_rn(floats[SCALE_VALUES + byte], of_group), floats[OFFSET]);
        } else {
            scale = floats[scales + block];
        }
        u32 codes = words[CODES + first / 8], rounding = words[ROUNDING];
        Floats<N> values;
        UNROLL for (int i = 0; i < N; i++) {
            float value = __fmul_rn(floats[codes >> 4 * ((first % 8 / N * N + i) ^ 1) & 15], scale);
            values[i] = rounding == 1 ? low_bf16(pack_bf16(value, 0)) : rounding == 2 ? rounded_as_f16(value) : value;
        }
        return values;
    }
};
