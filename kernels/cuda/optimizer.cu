// AdamW and the gradients' norm.
#include "pieces.cuh"

struct Update {
    i64 first_block, count;
    const float* gradient;
    float *weight, *first, *second;
    // It may be null.
    bf16* bf16_copy;
    // `AdamWRule::to_f32`, and one more to fill the last 8 bytes.
    float scale, beta1, gain1, beta2, gain2, keep, rate, unbias, epsilon, unused;
};

// Each rounding is spelled out, so that copies of a weight stay bit-equal whichever N updates them.
template <int N> DEVICE void update_elements(const Update& rule, i64 at) {
    Floats<N> sum = load<N>(rule.gradient + at), weight = load<N>(rule.weight + at);
    Floats<N> first = load<N>(rule.first + at), second = load<N>(rule.second + at);
    UNROLL for (int i = 0; i < N; i++) {
        float gradient = __fmul_rn(sum[i], rule.scale);
        first[i] = __fmaf_rn(rule.beta1, first[i], __fmul_rn(rule.gain1, gradient));
        second[i] = __fmaf_rn(rule.beta2, second[i], __fmul_rn(__fmul_rn(rule.gain2, gradient), gradient));
        float denominator = __fmaf_rn(__fsqrt_rn(second[i]), rule.unbias, rule.epsilon);
        weight[i] = __fmaf_rn(rule.keep, weight[i], -__fdiv_rn(__fmul_rn(rule.rate, first[i]), denominator));
    }
    store(rule.weight + at, weight);
    store(rule.first + at, first);
    store(rule.second + at, second);
    if (rule.bf16_copy) store(rule.bf16_copy + at, weight);
}

// The counts keep a kernel's parameter within 4 KiB.
using Updates = Tensors<Update, 42>;

DEVICE void update_all(const Updates& updates) {
    const Update rule = updates.own();
    // Only a gradient can be a view into a larger tensor.
    bool is_aligned = reinterpret_cast<u64>(rule.gradient) % 16 == 0;
    for_each_element(
        rule, is_aligned, [&](i64 at) { update_elements<4>(rule, at); }, [&](i64 at) { update_elements<1>(rule, at); });
}
KERNEL(adamw, (THREADS), Updates, update_all)

struct Values {
    i64 first_block, count;
    const float* values;
};

struct SquaresArguments {
    // One for each block.
    double* sums;
    Tensors<Values, 170> tensors;
};

DEVICE void add_squares(const SquaresArguments& arguments) {
    const Values own = arguments.tensors.own();
    double sum = 0;
    auto add = [&](double value) { sum += value * value; };
    auto add_four = [&](i64 at) {
        Floats<4> four = load<4>(own.values + at);
        UNROLL for (int i = 0; i < 4; i++) add(four[i]);
    };
    for_each_element(own, reinterpret_cast<u64>(own.values) % 16 == 0, add_four, [&](i64 at) { add(own.values[at]); });
    sum = sum_block(sum);
    if (threadIdx.x == 0) arguments.sums[blockIdx.x] = sum;
}
KERNEL(sum_of_squares, (THREADS), SquaresArguments, add_squares)
