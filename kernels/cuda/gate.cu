// Gates, and taking their columns out of a matrix. A grid's x runs over rows.
#include "common.cuh"

constexpr int THREADS = 256;

template <typename T> struct ColumnArguments {
    T *whole, *picked, *rest;
    // Of the whole, and then `Columns` of `src/operands.rs`.
    i64 width, start, run, stride, count;
};

template <typename T, int N, bool MERGE> DEVICE void copy_columns(const ColumnArguments<T>& arguments) {
    auto [whole, picked, rest, width, start, run, stride, count] = arguments;
    i64 column = first_column<N>();
    if (column >= width) return;
    // The runs that start at or before the column, and how far it is from the start of the last.
    i64 begun = column < start ? 0 : min(count, static_cast<u32>(column - start) / static_cast<u32>(stride) + 1ll);
    i64 within = column - start - (begun - 1) * stride;
    T* part = begun > 0 && within < run ? picked + (blockIdx.x * count + begun - 1) * run + within
                                        : rest + blockIdx.x * (width - count * run) + column - begun * run;
    T* own = whole + blockIdx.x * width + column;
    store(MERGE ? own : part, load<N>(MERGE ? part : own));
}
KERNELS(split, THREADS, ColumnArguments, copy_columns, false)
KERNELS(merge, THREADS, ColumnArguments, copy_columns, true)

enum class Gate : i64 { Plain, Sigmoid, Silu };

template <typename T> struct GateArguments {
    const T* values;
    T *gates, *output;
    // Unless it is null, it is replaced by the gradient of the values, and the gates by their own.
    T* gradient;
    // A row has one gate, or one for each element.
    i64 width, gate_count;
    Gate gate;
};

// The value and the slope.
DEVICE float2 opening(float x, Gate gate) {
    float open = sigmoid(x);
    return gate == Gate::Plain ? float2{x, 1} : gate == Gate::Sigmoid ? float2{open, open * (1 - open)} : silu(x);
}

template <typename T, int N> DEVICE void apply_gates(const GateArguments<T>& arguments) {
    auto [values, gates, output, gradient, width, gate_count, gate] = arguments;
    bool is_shared = gate_count == 1;
    float shared_gate = is_shared ? load<1>(gates + blockIdx.x)[0] : 0, total = 0;
    for (i64 column = threadIdx.x * N; column < width; column += blockDim.x * N) {
        i64 at = blockIdx.x * width + column;
        Floats<N> x = load<N>(values + at), own = is_shared ? Floats<N>{} : load<N>(gates + at);
        Floats<N> dy = gradient ? load<N>(gradient + at) : Floats<N>{};
        UNROLL for (int i = 0; i < N; i++) {
            float2 found = opening(is_shared ? shared_gate : own[i], gate);
            own[i] = dy[i] * x[i] * found.y, x[i] *= found.x, dy[i] *= found.x;
            total += own[i];
        }
        store(output + at, x);
        if (gradient) store(gradient + at, dy);
        if (gradient && !is_shared) store(gates + at, own);
    }
    if (!gradient || !is_shared) return;
    total = sum_block(total);
    // All threads have read the gate by then.
    __syncthreads();
    if (threadIdx.x == 0) store(gates + blockIdx.x, Floats<1>{total});
}
KERNELS(gate, THREADS, GateArguments, apply_gates)
