// Cross-entropy and its gradient. A block takes a row: one pass finds the softmax's denominator, and a second replaces
// the logits by their gradient.
#include "common.cuh"

template <typename T> struct CrossEntropyArguments {
    T* logits;
    const u32* targets;
    double* losses;
    // Past its classes, a row holds anything at first, and zeros at the end.
    i64 classes, stride;
};

template <typename T, int N> DEVICE void cross_entropy(const CrossEntropyArguments<T>& arguments) {
    auto [logits, targets, losses, classes, stride] = arguments;
    T* row = logits + blockIdx.x * stride;
    u32 target = targets[blockIdx.x], first = threadIdx.x * N, step = blockDim.x * N;
    if (target == NONE) {
        for (i64 column = first; column < classes; column += step) store(row + column, Floats<N>{});
        if (threadIdx.x == 0) losses[blockIdx.x] = 0;
        return;
    }

    auto read = [&, classes = classes](i64 column) {
        Floats<N> values = load<N>(row + column);
        if (column + N > classes) {
            UNROLL for (int i = 0; i < N; i++) values[i] = column + i < classes ? values[i] : minus_infinity();
        }
        return values;
    };
    float own_largest = LOWEST, own_total = 0;
    for (i64 column = first; column < classes; column += step) {
        Floats<N> values = read(column);
        float before = own_largest;
        UNROLL for (int i = 0; i < N; i++) own_largest = fmaxf(own_largest, values[i]);
        own_total *= fast_exp2((before - own_largest) * LOG2_E);
        UNROLL for (int i = 0; i < N; i++) own_total += fast_exp2((values[i] - own_largest) * LOG2_E);
    }
    float largest = reduce_block(own_largest, Larger{}, LOWEST);
    float total = sum_block(own_total * fast_exp2((own_largest - largest) * LOG2_E)), inverse = 1 / total;

    for (i64 column = first; column < classes; column += step) {
        Floats<N> values = read(column);
        UNROLL for (int i = 0; i < N; i++) {
            bool is_target = column + i == target;
            if (is_target) losses[blockIdx.x] = largest - values[i] + logf(total);
            values[i] = fast_exp2((values[i] - largest) * LOG2_E) * inverse - (is_target ? 1 : 0);
        }
        store(row + column, values);
    }
}
KERNELS(cross_entropy, 1024, CrossEntropyArguments, cross_entropy)
