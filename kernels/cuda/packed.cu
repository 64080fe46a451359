// Decodes a matrix in 4 bits. `src/packed.rs` describes its words.
#include "common.cuh"

constexpr int OFFSET = 16, ROUNDING = 17, SCALE_VALUES = 20, CODES = SCALE_VALUES + 256, BLOCK = 64, GROUP = 256;

template <typename T> struct DecodeArguments {
    const u32* words;
    T* output;
    i64 count, is_nested;
};

DEVICE float rounded_as_f16(float value) {
    unsigned short half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}

// Products and sums are rounded apart, as bitsandbytes rounds them.
template <typename T, int N> DEVICE void decode_run(const DecodeArguments<T>& arguments) {
    auto [words, output, count, is_nested] = arguments;
    u64 first = (static_cast<u64>(blockIdx.x) * blockDim.x + threadIdx.x) * N;
    if (first >= count) return;
    const float* floats = reinterpret_cast<const float*>(words);
    u64 block = first / BLOCK, blocks = static_cast<u64>(count + BLOCK - 1) / BLOCK,
        scales = CODES + blocks * BLOCK / 8;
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
        float value = __fmul_rn(floats[codes >> 4 * ((first + i) % 8 ^ 1) & 15], scale);
        values[i] = rounding == 1 ? low_bf16(pack_bf16(value, 0)) : rounding == 2 ? rounded_as_f16(value) : value;
    }
    store(output + first, values);
}
KERNELS(decode, 256, DecodeArguments, decode_run)
