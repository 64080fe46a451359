// Draws from a key, as `src/random.rs` does on the host: initial weights, and a generated token.
#include "common.cuh"

constexpr int THREADS = 256;

// `Key::uniform`.
DEVICE double uniform(u64 key) { return static_cast<double>(key >> 11) * 0x1p-53; }

enum class Law : i64 { Uniform, Symmetric, Normal };

template <typename T> struct DrawArguments {
    T* output;
    i64 count;
    u64 key;
    Law law;
    double offset, factor;
};

template <typename T> DEVICE void draw(const DrawArguments<T>& arguments) {
    auto [output, count, key, law, offset, factor] = arguments;
    i64 index = static_cast<i64>(blockIdx.x) * THREADS + threadIdx.x;
    if (index >= count) return;
    u64 own = key_with(key, index);
    double x = uniform(own);
    if (law == Law::Symmetric) x = 2 * x - 1;
    if (law == Law::Normal) x = sqrt(-2 * log(1 - x)) * cospi(2 * uniform(key_with(own, 0)));
    store(output + index, Floats<1>{static_cast<float>(__dadd_rn(offset, __dmul_rn(factor, x)))});
}
KERNEL(draw_f32, (THREADS), DrawArguments<float>, draw)
KERNEL(draw_bf16, (THREADS), DrawArguments<bf16>, draw)

template <typename T> struct SampleArguments {
    const T* logits;
    u32* token;
    i64 classes;
    u64 key;
    double temperature;
    // What is added to the largest logit to give the least that may be drawn.
    double reach;
};

// One block finds the first of the largest logits after Gumbel noise, or NONE if a logit is NaN or infinite.
template <typename T> DEVICE void sample(const SampleArguments<T>& arguments) {
    auto [logits, token, classes, key, temperature, reach] = arguments;
    float largest = minus_infinity();
    u32 damaged = 0;
    for (i64 at = threadIdx.x; at < classes; at += blockDim.x) {
        float logit = load<1>(logits + at)[0];
        largest = fmaxf(largest, logit), damaged |= !(logit < -minus_infinity());
    }
    double least = reduce_block(largest, Larger{}, minus_infinity()) + reach, own_best = minus_infinity();
    u32 own_token = 0;
    for (i64 at = threadIdx.x; at < classes; at += blockDim.x) {
        double score = load<1>(logits + at)[0];
        if (temperature > 0 && score < least) continue;
        if (temperature > 0) score -= temperature * log(-log(uniform(key_with(key, at))));
        if (score > own_best) own_best = score, own_token = at;
    }
    double best = reduce_block(own_best, Larger{}, static_cast<double>(minus_infinity()));
    u32 first = reduce_block(own_best == best ? own_token : NONE, Smaller{}, NONE), failures = sum_block(damaged);
    if (threadIdx.x == 0) *token = failures > 0 ? NONE : first;
}
KERNEL(sample_f32, (1024), SampleArguments<float>, sample)
KERNEL(sample_bf16, (1024), SampleArguments<bf16>, sample)
