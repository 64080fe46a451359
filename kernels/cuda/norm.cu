// Layer norm and RMS norm. A block takes a run of rows, one at a time, and holds the row and the weights in registers.
#include "common.cuh"

constexpr int MOST_THREADS = 512;
constexpr int ROWS_PER_BLOCK = 16;

// A thread's share of a row: ITEMS elements in runs of N, with zeros past the row's end.
template <int N, int ITEMS> struct Share : Floats<ITEMS> {
    static DEVICE int column(int item) { return (item / N * blockDim.x + threadIdx.x) * N; }

    template <typename T> static DEVICE Share read(const T* row, int width) {
        Share share{};
        UNROLL for (int item = 0; item < ITEMS; item += N) {
            if (column(item) >= width) continue;
            Floats<N> run = load<N>(row + column(item));
            UNROLL for (int i = 0; i < N; i++) share[item + i] = run[i];
        }
        return share;
    }

    template <typename T> DEVICE void write(T* row, int width) const {
        UNROLL for (int item = 0; item < ITEMS; item += N) {
            Floats<N> run;
            UNROLL for (int i = 0; i < N; i++) run[i] = this->at[item + i];
            if (column(item) < width) store(row + column(item), run);
        }
    }

    // Over the whole row.
    DEVICE float mean_product(const Share& other, int width) const {
        float sum = 0;
        UNROLL for (int item = 0; item < ITEMS; item++) sum += this->at[item] * other[item];
        return sum_block(sum) / width;
    }

    DEVICE void subtract_mean(int width) {
        float sum = 0;
        UNROLL for (int item = 0; item < ITEMS; item++) sum += this->at[item];
        float mean = sum_block(sum) / width;
        UNROLL for (int item = 0; item < ITEMS; item++) this->at[item] -= column(item) < width ? mean : 0;
    }

    // Gives the row a mean square of 1, and returns what it was multiplied by.
    template <bool CENTRED> DEVICE float normalise(int width, float epsilon) {
        if constexpr (CENTRED) subtract_mean(width);
        float scale = rsqrtf(mean_product(*this, width) + epsilon);
        UNROLL for (int item = 0; item < ITEMS; item++) this->at[item] *= scale;
        return scale;
    }

    DEVICE Share times_plus(const Share& weight, const Share& bias) const {
        Share result;
        UNROLL for (int item = 0; item < ITEMS; item++) result[item] = this->at[item] * weight[item] + bias[item];
        return result;
    }
};

template <typename T> struct Weights {
    const T *weight, *bias;
    double offset, epsilon;
    i64 rows, width;

    template <typename Row> DEVICE Row factors() const {
        Row found = Row::read(weight, width);
        for (float& factor : found.at) factor += static_cast<float>(offset);
        return found;
    }
};

template <typename T> struct NormArguments {
    Weights<T> weights;
    // With an addend, the norm is that of `input + addend`, which goes to `sum`.
    const T *input, *addend;
    T *sum, *output;
};

template <typename T, int N, int ITEMS, bool CENTRED> DEVICE void forward(const NormArguments<T>& arguments) {
    using Row = Share<N, ITEMS>;
    auto [weights, input, addend, sum, output] = arguments;
    int width = weights.width;
    Row weight = weights.template factors<Row>(), bias = CENTRED ? Row::read(weights.bias, width) : Row{};
    i64 first = static_cast<i64>(blockIdx.x) * ROWS_PER_BLOCK;
    for (i64 at = first * width; at < min(weights.rows, first + ROWS_PER_BLOCK) * width; at += width) {
        Row x = Row::read(input + at, width);
        if (addend) {
            Row term = Row::read(addend + at, width);
            // The backward pass will see the sum as it is stored.
            UNROLL for (int item = 0; item < ITEMS; item++) x[item] = rounded_as(sum, x[item] + term[item]);
            x.write(sum + at, width);
        }
        x.template normalise<CENTRED>(width, weights.epsilon);
        x.times_plus(weight, bias).write(output + at, width);
    }
}

template <typename T> struct NormBackwardArguments {
    Weights<T> weights;
    const T *input, *gradient, *addend;
    T *input_gradient, *output;
    // A row for each block.
    float *weight_parts, *bias_parts;
};

// `addend`, `output` and the parts may each be null.
template <typename T, int N, int ITEMS, bool CENTRED> DEVICE void backward(const NormBackwardArguments<T>& arguments) {
    using Row = Share<N, ITEMS>;
    auto [weights, input, gradient, addend, input_gradient, output, weight_parts, bias_parts] = arguments;
    int width = weights.width;
    Row weight = weights.template factors<Row>(), bias = CENTRED ? Row::read(weights.bias, width) : Row{};
    Row d_weight{}, d_bias{};
    i64 first = static_cast<i64>(blockIdx.x) * ROWS_PER_BLOCK;
    for (i64 at = first * width; at < min(weights.rows, first + ROWS_PER_BLOCK) * width; at += width) {
        Row x = Row::read(input + at, width), dy = Row::read(gradient + at, width);
        float scale = x.template normalise<CENTRED>(width, weights.epsilon);
        if (output) x.times_plus(weight, bias).write(output + at, width);
        UNROLL for (int item = 0; item < ITEMS; item++) {
            d_weight[item] += dy[item] * x[item], d_bias[item] += dy[item];
            dy[item] *= weight[item];
        }
        float along = dy.mean_product(x, width);
        if constexpr (CENTRED) dy.subtract_mean(width);
        UNROLL for (int item = 0; item < ITEMS; item++) dy[item] = (dy[item] - x[item] * along) * scale;
        if (addend) {
            Row term = Row::read(addend + at, width);
            UNROLL for (int item = 0; item < ITEMS; item++) dy[item] += term[item];
        }
        dy.write(input_gradient + at, width);
    }
    if (weight_parts) d_weight.write(weight_parts + blockIdx.x * weights.width, width);
    if (CENTRED && bias_parts) d_bias.write(bias_parts + blockIdx.x * weights.width, width);
}

// The number is the widest row.
KERNELS(rms_norm_4096, MOST_THREADS, NormArguments, forward, 8, false)
KERNELS(rms_norm_4096_backward, MOST_THREADS, NormBackwardArguments, backward, 8, false)
KERNELS(layer_norm_4096, MOST_THREADS, NormArguments, forward, 8, true)
KERNELS(layer_norm_4096_backward, MOST_THREADS, NormBackwardArguments, backward, 8, true)
KERNEL(rms_norm_8192_f32x8, (MOST_THREADS), NormArguments<float>, forward<float, 8, 16, false>)
KERNEL(rms_norm_8192_bf16x8, (MOST_THREADS), NormArguments<bf16>, forward<bf16, 8, 16, false>)
KERNEL(rms_norm_8192_backward_f32x8, (MOST_THREADS), NormBackwardArguments<float>, backward<float, 8, 16, false>)
KERNEL(rms_norm_8192_backward_bf16x8, (MOST_THREADS), NormBackwardArguments<bf16>, backward<bf16, 8, 16, false>)
