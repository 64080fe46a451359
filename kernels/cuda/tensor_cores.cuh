// Tiles of bf16 vectors in shared memory, and a warp's products of them on tensor cores.
#pragma once
#include "common.cuh"

constexpr int WARPS = 4;
constexpr int THREADS = WARPS * WARP;

// Starts a copy of 4 or 16 bytes to shared memory, or of zeros unless `is_valid`.
template <int BYTES> DEVICE void start_copy(u32 to, const void* from, bool is_valid) {
    u32 read = is_valid ? BYTES : 0;
    if constexpr (BYTES == 16) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(read) : "memory");
    } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(read) : "memory");
    }
}

// After this, the whole block sees all its copies, and has finished with what it read before.
DEVICE void finish_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

// A warp's matrix of `16 * M` rows and `8 * N` columns, as `mma` spreads it over the lanes.
template <int M, int N> struct Fragments {
    float at[M][N][4];

    // Of a lane's elements `at[m][n][i]`. Those with `i / 2 == half` share a row.
    static DEVICE int row(int m, int half) { return 16 * m + 8 * half + lane() / 4; }
    static DEVICE int column(int n, int i) { return 8 * n + lane() % 4 * 2 + i % 2; }

    // Calls `visit(element, m, half, n, i)`.
    template <typename Visit> DEVICE void for_each(Visit visit) {
        UNROLL for (int n = 0; n < N; n++) {
            UNROLL for (int m = 0; m < M; m++) {
                UNROLL for (int i = 0; i < 4; i++) visit(at[m][n][i], m, i / 2, n, i);
            }
        }
    }
};

// `ROWS` vectors of `WIDTH` elements. The 16-byte chunks of each are permuted by its row, so that the same chunk of
// eight rows lies in all 32 banks.
template <int ROWS, int WIDTH> struct Tile {
    static constexpr int CHUNKS = WIDTH / 8;
    static constexpr int BYTES = ROWS * WIDTH * 2;
    u32 start;

    DEVICE u32 address(u32 row, u32 chunk) const { return start + (row * CHUNKS + (chunk ^ row % 8)) * 16; }

    // The whole block starts to copy `rows` vectors of `width`. The rest of the tile gets zeros.
    DEVICE void start_loading(const bf16* from, i64 stride, int rows, int width) const {
        int chunk = threadIdx.x % CHUNKS, first_row = threadIdx.x / CHUNKS;
        const bf16* own = from + first_row * stride + chunk * 8;
        UNROLL for (int step = 0; step < ROWS; step += THREADS / CHUNKS) {
            bool is_valid = first_row + step < rows && chunk * 8 < width;
            start_copy<16>(address(first_row + step, chunk), is_valid ? own + step * stride : from, is_valid);
        }
    }

    // Writes a warp's result to `rows` vectors of `width`, through that warp's own rows of the tile, so that each lane
    // stores 16 bytes at a time.
    template <int M> DEVICE void write(Fragments<M, CHUNKS>& result, bf16* to, i64 stride, int rows, int width) const {
        int first_row = warp() * 16 * M, chunk = lane() % CHUNKS;
        __syncwarp();
        result.for_each([&](float, int m, int half, int n, int i) {
            if (i % 2 == 1) return;
            u32 at = address(first_row + result.row(m, half), n) + lane() % 4 * 4;
            u32 pair = pack_bf16(result.at[m][n][i], result.at[m][n][i + 1]);
            asm volatile("st.shared.b32 [%0], %1;" ::"r"(at), "r"(pair) : "memory");
        });
        __syncwarp();
        UNROLL for (int step = 0; step < 16 * M; step += WARP / CHUNKS) {
            int row = first_row + step + lane() / CHUNKS;
            uint4 eight;
            asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                         : "=r"(eight.x), "=r"(eight.y), "=r"(eight.z), "=r"(eight.w)
                         : "r"(address(row, chunk))
                         : "memory");
            if (row < rows && chunk * 8 < width) *reinterpret_cast<uint4*>(to + row * stride + chunk * 8) = eight;
        }
    }
};

// Writes or adds a warp's result in f32 to its own rows among `rows` vectors of `width`.
template <int M, int N>
DEVICE void write_floats(Fragments<M, N>& result, float* to, i64 stride, int rows, int width, bool adds) {
    result.for_each([&](float, int m, int half, int n, int i) {
        int row = warp() * 16 * M + result.row(m, half), column = result.column(n, i);
        if (i % 2 == 1 || row >= rows || column >= width) return;
        float2* pair = reinterpret_cast<float2*>(to + row * stride + column);
        float2 before = adds ? *pair : float2{};
        *pair = {before.x + result.at[m][n][i], before.y + result.at[m][n][i + 1]};
    });
}

// Four matrices of 8 by 8. Each run of eight lanes gives the addresses of one's rows.
template <bool TRANSPOSED> DEVICE uint4 load_matrices(u32 address) {
    uint4 four;
    if constexpr (TRANSPOSED) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(four.x), "=r"(four.y), "=r"(four.z), "=r"(four.w)
                     : "r"(address)
                     : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(four.x), "=r"(four.y), "=r"(four.z), "=r"(four.w)
                     : "r"(address)
                     : "memory");
    }
    return four;
}

// `sums += a b`, for 16 rows, a depth of 16, and 8 columns.
DEVICE void mma(float (&sums)[4], uint4 a, u32 b_front, u32 b_back) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_front), "r"(b_back));
}

// The dot products of this warp's quarter of `own` with all of `other`.
template <int OWN, int OTHER, int WIDTH>
DEVICE Fragments<OWN / WARPS / 16, OTHER / 8> dot_products(Tile<OWN, WIDTH> own, Tile<OTHER, WIDTH> other) {
    constexpr int M = OWN / WARPS / 16;
    Fragments<M, OTHER / 8> sums{};
    UNROLL for (int chunk = 0; chunk < WIDTH / 8; chunk += 2) {
        uint4 a[M];
        UNROLL for (int m = 0; m < M; m++) {
            a[m] = load_matrices<false>(own.address((warp() * M + m) * 16 + lane() % 16, chunk + lane() / 16));
        }
        UNROLL for (int n = 0; n < OTHER / 8; n += 2) {
            uint4 b = load_matrices<false>(other.address((n + lane() / 16) * 8 + lane() % 8, chunk + lane() / 8 % 2));
            UNROLL for (int m = 0; m < M; m++) {
                mma(sums.at[m][n], a[m], b.x, b.y);
                mma(sums.at[m][n + 1], a[m], b.z, b.w);
            }
        }
    }
    return sums;
}

// Adds the vectors of `other`, weighted by each row of `weights` in bf16.
template <int M, int OTHER, int WIDTH>
DEVICE void add_weighted(Fragments<M, WIDTH / 8>& sums, const Fragments<M, OTHER / 8>& weights,
                         Tile<OTHER, WIDTH> other) {
    UNROLL for (int n = 0; n < OTHER / 8; n += 2) {
        uint4 a[M];
        UNROLL for (int m = 0; m < M; m++) {
            const float (&front)[4] = weights.at[m][n], (&back)[4] = weights.at[m][n + 1];
            a[m] = {pack_bf16(front[0], front[1]), pack_bf16(front[2], front[3]), pack_bf16(back[0], back[1]),
                    pack_bf16(back[2], back[3])};
        }
        UNROLL for (int chunk = 0; chunk < WIDTH / 8; chunk += 2) {
            uint4 b = load_matrices<true>(other.address(n * 8 + lane() % 16, chunk + lane() / 16));
            UNROLL for (int m = 0; m < M; m++) {
                mma(sums.at[m][chunk], a[m], b.x, b.y);
                mma(sums.at[m][chunk + 1], a[m], b.z, b.w);
            }
        }
    }
}
