// Kernels that read and write each element once. A grid's x runs over rows, or over runs of them.
#include "common.cuh"

constexpr int THREADS = 256;

template <typename T> struct AddArguments {
    const T *a, *b;
    T* output;
    i64 width;
};

template <typename T, int N> DEVICE void add(const AddArguments<T>& arguments) {
    auto [a, b, output, width] = arguments;
    i64 column = first_column<N>(), at = blockIdx.x * width + column;
    if (column >= width) return;
    Floats<N> sum = load<N>(a + at), term = load<N>(b + at);
    UNROLL for (int i = 0; i < N; i++) sum[i] += term[i];
    store(output + at, sum);
}
KERNELS(add, THREADS, AddArguments, add)

// The rows that a thread goes through when it has something to read or work out once for its columns.
constexpr int ROWS_PER_THREAD = 16;

template <typename T> struct RepeatArguments {
    const T* row;
    T* output;
    i64 rows, width, output_stride;
};

// Writes a bias into each row, for a product to be added to.
template <typename T, int N> DEVICE void repeat_row(const RepeatArguments<T>& arguments) {
    auto [from, output, rows, width, stride] = arguments;
    i64 column = first_column<N>(), first = static_cast<i64>(blockIdx.x) * ROWS_PER_THREAD;
    if (column >= width) return;
    Floats<N> values = load<N>(from + column);
    for (i64 row = first; row < min(rows, first + ROWS_PER_THREAD); row++)
        store(output + row * stride + column, values);
}
KERNELS(repeat_row, THREADS, RepeatArguments, repeat_row)

enum class Activation { Gelu, ExactGelu, SwiGlu, GeGlu };

// The value and the slope of GELU, or of SiLU for SwiGLU.
template <Activation KIND> DEVICE float2 value_and_slope(float x) {
    if constexpr (KIND == Activation::Gelu || KIND == Activation::GeGlu) {
        // (1 + tanh u) / 2 is sigmoid(2u), and 2u is LINEAR * x + CUBIC * x³.
        constexpr float LINEAR = 1.5957691216057308f, CUBIC = LINEAR * 0.044715f;
        float gate = sigmoid(x * (LINEAR + CUBIC * x * x));
        return {x * gate, gate + x * gate * (1 - gate) * (LINEAR + 3 * CUBIC * x * x)};
    } else if constexpr (KIND == Activation::ExactGelu) {
        float gate = 0.5f + 0.5f * erff(x * 0.7071067811865476f);
        return {x * gate, gate + x * 0.3989422804014327f * fast_exp2(x * x * (-0.5f * LOG2_E))};
    } else {
        return silu(x);
    }
}

template <typename T> struct ActivateArguments {
    // The backward pass replaces the input by its gradient, and the output's gradient by the output.
    T *input, *output;
    // Of the output.
    i64 width;
    // Of a clamped SwiGLU.
    float alpha, limit;
};

template <typename T, int N, Activation KIND, bool BACKWARD>
DEVICE void activate(const ActivateArguments<T>& arguments) {
    constexpr bool GATED = KIND == Activation::SwiGlu || KIND == Activation::GeGlu;
    i64 width = arguments.width, column = first_column<N>();
    if (column >= width) return;
    T* input = arguments.input + blockIdx.x * width * (GATED ? 2 : 1) + column;
    T* output = arguments.output + blockIdx.x * width + column;
    Floats<N> x = load<N>(input), up{}, dy{}, y;
    if constexpr (GATED) up = load<N>(input + width);
    if constexpr (BACKWARD) dy = load<N>(output);
    UNROLL for (int i = 0; i < N; i++) {
        float2 found = value_and_slope<KIND>(x[i]);
        float factor = GATED ? up[i] : 1;
        y[i] = found.x * factor, x[i] = dy[i] * found.y * factor, up[i] = dy[i] * found.x;
    }
    store(output, y);
    if constexpr (BACKWARD) store(input, x);
    if constexpr (BACKWARD && GATED) store(input + width, up);
}
KERNELS(gelu, THREADS, ActivateArguments, activate, Activation::Gelu, false)
KERNELS(gelu_backward, THREADS, ActivateArguments, activate, Activation::Gelu, true)
KERNELS(exact_gelu, THREADS, ActivateArguments, activate, Activation::ExactGelu, false)
KERNELS(exact_gelu_backward, THREADS, ActivateArguments, activate, Activation::ExactGelu, true)
KERNELS(swiglu, THREADS, ActivateArguments, activate, Activation::SwiGlu, false)
KERNELS(swiglu_backward, THREADS, ActivateArguments, activate, Activation::SwiGlu, true)
KERNELS(geglu, THREADS, ActivateArguments, activate, Activation::GeGlu, false)
KERNELS(geglu_backward, THREADS, ActivateArguments, activate, Activation::GeGlu, true)

// Its input is pairs of a gate and an up.
template <typename T, int N, bool BACKWARD> DEVICE void clamp_and_activate(const ActivateArguments<T>& arguments) {
    auto [input, output, width, alpha, limit] = arguments;
    i64 column = first_column<N>(), at = blockIdx.x * width + column;
    if (column >= width) return;
    Floats<N> pairs[2] = {load<N>(input + 2 * at), load<N>(input + 2 * at + N)}, dy{}, y;
    if constexpr (BACKWARD) dy = load<N>(output + at);
    UNROLL for (int i = 0; i < N; i++) {
        float &gate = pairs[2 * i / N][2 * i % N], &up = pairs[(2 * i + 1) / N][(2 * i + 1) % N];
        bool is_gate_cut = gate > limit, is_up_cut = fabsf(up) > limit;
        float2 found = silu(alpha * (is_gate_cut ? limit : gate));
        float value = __fdividef(found.x, alpha), factor = 1 + (is_up_cut ? (up < 0 ? -limit : limit) : up);
        y[i] = value * factor, gate = is_gate_cut ? 0 : dy[i] * found.y * factor, up = is_up_cut ? 0 : dy[i] * value;
    }
    store(output + at, y);
    if constexpr (BACKWARD) store(input + 2 * at, pairs[0]), store(input + 2 * at + N, pairs[1]);
}
KERNELS(clamped_swiglu, THREADS, ActivateArguments, clamp_and_activate, false)
KERNELS(clamped_swiglu_backward, THREADS, ActivateArguments, clamp_and_activate, true)

template <typename T> struct RotateArguments {
    T* values;
    const float* table;
    Rows rows;
    i64 tokens, width, heads, half, head_width, heads_per_thread;
    double direction;
};

// A thread reads the angles of N pairs of one token, and turns those pairs in a run of heads. The grid's y is the run.
template <typename T, int N> DEVICE void rotate(const RotateArguments<T>& arguments) {
    auto [values, table, rows, tokens, width, heads, half, head_width, heads_per_thread, direction] = arguments;
    i64 index = static_cast<i64>(blockIdx.x) * blockDim.x + threadIdx.x, token = index / (half / N);
    if (token >= tokens) return;
    i64 pair = index % (half / N) * N, position = rows.position(token, rows.row_of(token));
    Floats<N> cos = load<N>(table + position * 2 * half + pair),
              sin = load<N>(table + (position * 2 + 1) * half + pair);
    UNROLL for (int i = 0; i < N; i++) sin[i] *= static_cast<float>(direction);
    for (i64 head = blockIdx.y * heads_per_thread; head < min(heads, (blockIdx.y + 1) * heads_per_thread); head++) {
        T* first = values + token * width + head * head_width + pair;
        Floats<N> x = load<N>(first), y = load<N>(first + half), new_x, new_y;
        UNROLL for (int i = 0; i < N; i++) {
            new_x[i] = x[i] * cos[i] - y[i] * sin[i];
            new_y[i] = y[i] * cos[i] + x[i] * sin[i];
        }
        store(first, new_x);
        store(first + half, new_y);
    }
}
KERNELS(rotate, THREADS, RotateArguments, rotate)

template <typename T> struct DropoutArguments {
    const T* input;
    T* output;
    Rows rows;
    Mask mask;
    i64 tokens, width;
};

template <typename T, int N> DEVICE void dropout(const DropoutArguments<T>& arguments) {
    auto [input, output, rows, mask, tokens, width] = arguments;
    i64 column = first_column<N>(), first = static_cast<i64>(blockIdx.x) * ROWS_PER_THREAD;
    if (column >= width) return;
    u32 channels[N];
    UNROLL for (int i = 0; i < N; i++) channels[i] = mask.channel(column + i);
    float scale = mask.scale;
    for (i64 token = first; token < min(tokens, first + ROWS_PER_THREAD); token++) {
        Floats<N> values = load<N>(input + token * width + column);
        u32 row = rows.row_of(token);
        u64 vector = key_with(mask.head_key(rows.place(row), 0), rows.position(token, row));
        UNROLL for (int i = 0; i < N; i++) values[i] *= mask.keeps(vector, channels[i]) ? scale : 0;
        store(output + token * width + column, values);
    }
}
KERNELS(dropout, THREADS, DropoutArguments, dropout)

template <typename T> struct CopyRowsArguments {
    const T* from;
    T* to;
    const u32* indices;
    i64 width;
};

// The indices choose the rows to write if SCATTER, and else those to read.
template <typename T, int N, bool SCATTER> DEVICE void copy_rows(const CopyRowsArguments<T>& arguments) {
    auto [from, to, indices, width] = arguments;
    i64 column = first_column<N>();
    if (column >= width) return;
    i64 own = blockIdx.x * width + column, chosen = indices[blockIdx.x] * width + column;
    store(to + (SCATTER ? chosen : own), load<N>(from + (SCATTER ? own : chosen)));
}
KERNELS(gather, THREADS, CopyRowsArguments, copy_rows, false)
KERNELS(scatter, THREADS, CopyRowsArguments, copy_rows, true)
