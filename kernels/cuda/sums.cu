// Sums over rows. None uses atomics, so each adds in the same order in every run.
#include "common.cuh"

constexpr int THREADS = 256;

template <typename T> struct AddToRowsArguments {
    const T* values;
    float* sum;
    // For each row of the sum that gets anything: its index, and where its tokens start in `tokens`. Then their end.
    const u32 *indices, *starts, *tokens;
    i64 width;
};

// An embedding's gradient, in place. The grid's x runs over `indices`.
template <typename T, int N> DEVICE void add_to_rows(const AddToRowsArguments<T>& arguments) {
    auto [values, sum, indices, starts, tokens, width] = arguments;
    i64 column = first_column<N>();
    if (column >= width) return;
    float* row = sum + indices[blockIdx.x] * width + column;
    Floats<N> total = load<N>(row);
    for (u32 at = starts[blockIdx.x], end = starts[blockIdx.x + 1]; at < end; at++) {
        Floats<N> term = load<N>(values + tokens[at] * width + column);
        UNROLL for (int i = 0; i < N; i++) total[i] += term[i];
    }
    store(row, total);
}
KERNELS(add_to_rows, THREADS, AddToRowsArguments, add_to_rows)

template <typename T> struct ColumnSumArguments {
    const T* values;
    float* parts;
    i64 rows, width, stride, rows_per_part;
};

// A row of `parts` for each run of rows. The grid's x runs over those.
template <typename T, int N> DEVICE void column_sums(const ColumnSumArguments<T>& arguments) {
    auto [values, parts, rows, width, stride, rows_per_part] = arguments;
    i64 column = first_column<N>(), first = blockIdx.x * rows_per_part;
    if (column >= width) return;
    Floats<N> total{};
    for (i64 row = first; row < min(rows, first + rows_per_part); row++) {
        Floats<N> term = load<N>(values + row * stride + column);
        UNROLL for (int i = 0; i < N; i++) total[i] += term[i];
    }
    store(parts + blockIdx.x * width + column, total);
}
KERNELS(column_sums, THREADS, ColumnSumArguments, column_sums)

struct AddPartsArguments {
    const float* parts;
    float* sum;
    i64 rows, width;
    // Whether the sum holds nothing yet.
    i64 is_first;
};

// Adds all rows of `parts` to the sum. A block takes 32 columns, and its warps share the rows.
DEVICE void add_parts_to_sum(const AddPartsArguments& arguments) {
    auto [parts, sum, rows, width, is_first] = arguments;
    i64 column = static_cast<i64>(blockIdx.x) * WARP + lane();
    float total = sum_column<THREADS / WARP>(parts + column, column < width ? rows : 0, width);
    if (warp() == 0 && column < width) sum[column] = is_first ? total : sum[column] + total;
}
KERNEL(add_parts, (THREADS), AddPartsArguments, add_parts_to_sum)

template <typename T> struct TotalArguments {
    const double* terms;
    T* total;
    i64 count;
};

// One block adds up what the blocks of another kernel left.
template <typename T> DEVICE void add_up(const TotalArguments<T>& arguments) {
    double total = 0;
    for (i64 at = threadIdx.x; at < arguments.count; at += blockDim.x) total += arguments.terms[at];
    total = sum_block(total);
    if (threadIdx.x == 0) *arguments.total = total;
}
KERNEL(total_f32, (1024), TotalArguments<float>, add_up)
KERNEL(total_f64, (1024), TotalArguments<double>, add_up)
