// Small matrices in shared memory, and a warp's products of them: on tensor cores in bf16, and element by element in
// f32.
#pragma once
#include "tensor_cores.cuh"

// Whether rows that start here, this far apart, can be taken 16 bytes at a time up to this many columns.
template <typename T> DEVICE bool is_aligned(const T* start, i64 stride, int columns) {
    return (reinterpret_cast<u64>(start) | stride * sizeof(T) | columns * sizeof(T)) % 16 == 0;
}

// Each row is padded by 16 bytes, so that the same columns of eight rows lie in all 32 banks.
template <typename T, int ROWS, int COLUMNS> struct __align__(16) Shared {
    static constexpr int RUN = 16 / sizeof(T);
    T at[ROWS][COLUMNS + RUN];

    DEVICE float get(int row, int column) const { return load<1>(&at[row][column])[0]; }
    DEVICE void put(int row, int column, float value) { store(&at[row][column], Floats<1>{value}); }
    DEVICE u32 address(int row, int column) const { return __cvta_generic_to_shared(&at[row][column]); }

    // The block's threads together call `visit(row, column)` for each run of N elements.
    template <int N, typename Visit> static DEVICE void for_each_run(Visit visit) {
        for (u32 run = threadIdx.x; run < ROWS * COLUMNS / N; run += blockDim.x) {
            visit(static_cast<int>(run / (COLUMNS / N)), static_cast<int>(run % (COLUMNS / N) * N));
        }
    }

    // The whole block starts to copy `rows` by `columns` elements, where `row_at` gives a row's start. The rest gets
    // zeros.
    template <typename RowAt> DEVICE void start_gathering(RowAt row_at, int rows, int columns, bool is_wide) {
        if (!is_wide) {
            return for_each_run<1>([&](int row, int column) {
                at[row][column] = row < rows && column < columns ? row_at(row)[column] : T{};
            });
        }
        for_each_run<RUN>([&](int row, int column) {
            bool is_valid = row < rows && column < columns;
            start_copy<16>(address(row, column), row_at(is_valid ? row : 0) + (is_valid ? column : 0), is_valid);
        });
    }

    DEVICE void start_loading(const T* from, i64 stride, int rows, int columns) {
        start_gathering([=](int row) { return from + row * stride; }, rows, columns, is_aligned(from, stride, columns));
    }
};

// Adds to `sums` the product of `a` and `b`, or of their transposes, from a row and a column of that product on. Both
// have zeros from `depth` up to the next multiple of 16.
template <bool A_TRANSPOSED, bool B_TRANSPOSED, int M, int N, typename A, typename B>
DEVICE void multiply(Fragments<M, N>& sums, const A& a, const B& b, int depth, int first_row, int first_column = 0) {
    if constexpr (sizeof(a.at[0][0]) == sizeof(bf16)) {
        int of_16 = lane() % 16, half = lane() / 16 * 8, of_8 = half + lane() % 8, quarter = lane() / 8 % 2 * 8;
        for (int k = 0; k < depth; k += 16) {
            uint4 rows[M];
            UNROLL for (int m = 0; m < M; m++) {
                int i = first_row + 16 * m;
                u32 at = A_TRANSPOSED ? a.address(k + of_8, i + quarter) : a.address(i + of_16, k + half);
                rows[m] = load_matrices<A_TRANSPOSED>(at);
            }
            UNROLL for (int n = 0; n < N; n += 2) {
                int j = first_column + 8 * n;
                u32 at = B_TRANSPOSED ? b.address(j + of_8, k + quarter) : b.address(k + of_16, j + half);
                uint4 columns = load_matrices<!B_TRANSPOSED>(at);
                UNROLL for (int m = 0; m < M; m++) {
                    mma(sums.at[m][n], rows[m], columns.x, columns.y);
                    mma(sums.at[m][n + 1], rows[m], columns.z, columns.w);
                }
            }
        }
    } else {
        _Pragma("unroll 1") for (int k = 0; k < depth; k++) {
            sums.for_each([&](float& sum, int m, int half, int n, int at) {
                int i = first_row + sums.row(m, half), j = first_column + sums.column(n, at);
                sum += (A_TRANSPOSED ? a.at[k][i] : a.at[i][k]) * (B_TRANSPOSED ? b.at[j][k] : b.at[k][j]);
            });
        }
    }
}

DEVICE void store_pair(float* to, float first, float second, bool adds) {
    float2 before = adds ? *reinterpret_cast<float2*>(to) : float2{};
    *reinterpret_cast<float2*>(to) = {before.x + first, before.y + second};
}

DEVICE void store_pair(bf16* to, float first, float second, bool adds) {
    u32 before = adds ? *reinterpret_cast<u32*>(to) : 0;
    *reinterpret_cast<u32*>(to) = pack_bf16(low_bf16(before) + first, high_bf16(before) + second);
}

// Writes or adds the first `rows` by `columns` elements of a warp's matrix.
template <int M, int N, typename T>
DEVICE void write(Fragments<M, N>& values, T* to, i64 stride, int rows, int columns, bool adds = false) {
    if (is_aligned(to, stride, columns)) {
        return values.for_each([&](float value, int m, int half, int n, int i) {
            int row = values.row(m, half), column = values.column(n, i);
            if (i % 2 == 1 || row >= rows || column >= columns) return;
            store_pair(to + row * stride + column, value, values.at[m][n][i + 1], adds);
        });
    }
    values.for_each([&](float value, int m, int half, int n, int i) {
        int row = values.row(m, half), column = values.column(n, i);
        if (row >= rows || column >= columns) return;
        T* own = to + row * stride + column;
        store(own, Floats<1>{value + (adds ? load<1>(own)[0] : 0)});
    });
}
