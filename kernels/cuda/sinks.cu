// Attention's sinks: for each head, one more key whose value is zeros. A few lanes take a query.
#include "common.cuh"

constexpr int THREADS = 128, LANES = 8;

template <typename T> struct SinkArguments {
    T* output;
    float* log_sums;
    const T* sinks;
    i64 queries, heads, head_width;
    // Unless it is null, the output has its sinks already, and each query leaves its term of their gradient.
    const T* gradient;
    float* terms;
};

template <typename T, int N> DEVICE void apply_sinks(const SinkArguments<T>& arguments) {
    auto [output, log_sums, sinks, queries, heads, head_width, gradient, terms] = arguments;
    i64 query = (static_cast<i64>(blockIdx.x) * THREADS + threadIdx.x) / LANES;
    bool is_real = query < queries;
    float before = is_real ? log_sums[query] : 0, sink = load<1>(sinks + query % heads)[0] * LOG2_E, mean = 0;
    float after = fmaxf(before, sink) + log2f(1 + fast_exp2(-fabsf(before - sink))), kept = fast_exp2(before - after);
    for (i64 column = threadIdx.x % LANES * N; is_real && column < head_width; column += LANES * N) {
        i64 at = query * head_width + column;
        Floats<N> y = load<N>(output + at), dy = gradient ? load<N>(gradient + at) : Floats<N>{};
        UNROLL for (int i = 0; i < N; i++) mean += y[i] * dy[i], y[i] *= kept;
        if (!gradient) store(output + at, y);
    }
    mean = reduce_lanes<LANES>(mean, Plus{});
    __syncwarp();
    if (!is_real || threadIdx.x % LANES > 0) return;
    if (gradient) {
        terms[query] = -fast_exp2(sink - before) * mean;
    } else {
        log_sums[query] = after;
    }
}
KERNELS(sinks, THREADS, SinkArguments, apply_sinks)
