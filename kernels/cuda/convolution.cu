// The short causal convolution of each column, with its SiLU. A thread takes its columns of a run of tokens.
#include "common.cuh"

constexpr int THREADS = 256, MOST_TAPS = 4, ROWS_PER_THREAD = 32;

// The backward pass first multiplies the gradient by the SiLU's slopes, and then convolves it the other way.
enum class Pass { Forward, Slopes, Transposed };

template <typename T> struct ConvolutionArguments {
    const T* input;
    T* output;
    const T* weight;
    Rows rows;
    // The columns from `channels` on pass through.
    i64 tokens, width, channels, taps;
    // A row for each run of tokens. It may be null.
    float* weight_parts;
};

template <typename T, int N, Pass PASS> DEVICE void convolve_run(const ConvolutionArguments<T>& arguments) {
    auto [input, output, weight, rows, tokens, width, channels, taps, weight_parts] = arguments;
    i64 column = first_column<N>();
    int first = blockIdx.x * ROWS_PER_THREAD, end = min(static_cast<int>(tokens), first + ROWS_PER_THREAD);
    if (column >= channels) {
        if (PASS != Pass::Slopes && column < width) {
            for (i64 at = first * width + column; at < end * width; at += width)
                store(output + at, load<N>(input + at));
        }
        return;
    }
    // By their distance from the token.
    Floats<N> weights[MOST_TAPS] = {}, of_weights[MOST_TAPS] = {};
    UNROLL for (int far = 0; far < MOST_TAPS; far++) {
        UNROLL for (int i = 0; i < N; i++) {
            if (far < taps) weights[far][i] = load<1>(weight + (column + i + 1) * taps - 1 - far)[0];
        }
    }
    u32 row = rows.row_of(first);
    for (int token = first; token < end; token++) {
        while (token >= rows.start(row + 1)) row++;
        int room = PASS == Pass::Transposed ? rows.start(row + 1) - token : token + 1 - rows.start(row);
        i64 at = token * width + column, step = PASS == Pass::Transposed ? width : -width;
        Floats<N> x[MOST_TAPS] = {}, sums{};
        UNROLL for (int far = 0; far < MOST_TAPS; far++) {
            if (far < room && far < taps) x[far] = load<N>(input + at + far * step);
            UNROLL for (int i = 0; i < N; i++) sums[i] += weights[far][i] * x[far][i];
        }
        if constexpr (PASS == Pass::Forward) {
            UNROLL for (int i = 0; i < N; i++) sums[i] = silu(sums[i]).x;
        } else if constexpr (PASS == Pass::Slopes) {
            Floats<N> dy = load<N>(output + at);
            UNROLL for (int i = 0; i < N; i++) {
                sums[i] = silu(sums[i]).y * dy[i];
                UNROLL for (int far = 0; far < MOST_TAPS; far++) of_weights[far][i] += sums[i] * x[far][i];
            }
        }
        store(output + at, sums);
    }
    UNROLL for (int far = 0; far < MOST_TAPS; far++) {
        UNROLL for (int i = 0; i < N; i++) {
            if (PASS == Pass::Slopes && weight_parts && far < taps)
                weight_parts[(blockIdx.x * channels + column + i + 1) * taps - 1 - far] = of_weights[far][i];
        }
    }
}
BOUNDED_KERNELS(convolve, THREADS, (THREADS, 1), ConvolutionArguments, convolve_run, Pass::Forward)
BOUNDED_KERNELS(convolve_slopes, THREADS, (THREADS, 1), ConvolutionArguments, convolve_run, Pass::Slopes)
BOUNDED_KERNELS(convolve_transposed, THREADS, (THREADS, 1), ConvolutionArguments, convolve_run, Pass::Transposed)
