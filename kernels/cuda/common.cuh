// Types, wide loads and stores, reductions, and dropout's hash.
//
// Each kernel takes one struct whose fields are all 8 bytes, in the order in which `src/cuda` lists them.
#pragma once

using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffff;
// An index that stands for no row and no class.
constexpr u32 NONE = 0xffffffff;
constexpr float LOG2_E = 1.4426950408889634f;
// A finite start for a running maximum, since infinity minus infinity is NaN.
constexpr float LOWEST = -3.0e38f;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

struct bf16 {
    unsigned short bits;
};

DEVICE u32 pack_bf16(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE float low_bf16(u32 pair) { return __uint_as_float(pair << 16); }
DEVICE float high_bf16(u32 pair) { return __uint_as_float(pair & 0xffff0000); }

// The value as it would be after a store and a load.
DEVICE float rounded_as(const float*, float value) { return value; }
DEVICE float rounded_as(const bf16*, float value) { return low_bf16(pack_bf16(value, 0)); }

DEVICE float fast_exp2(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

DEVICE float sigmoid(float x) { return __fdividef(1, 1 + fast_exp2(fminf(-x * LOG2_E, 100))); }

// The value and the slope.
DEVICE float2 silu(float x) {
    float gate = sigmoid(x);
    return {x * gate, gate + x * gate * (1 - gate)};
}

DEVICE float minus_infinity() { return __uint_as_float(0xff800000); }

// Neighbouring elements in registers. With N above 1, they are loaded and stored 8 or 16 bytes at a time.
template <int N> struct Floats {
    float at[N];
    DEVICE float& operator[](int index) { return at[index]; }
    DEVICE float operator[](int index) const { return at[index]; }
};

template <int N> DEVICE Floats<N> load(const float* from) {
    Floats<N> values;
    if constexpr (N == 1) {
        values[0] = *from;
    } else {
        UNROLL for (int i = 0; i < N; i += 4) {
            float4 four = *reinterpret_cast<const float4*>(from + i);
            values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
        }
    }
    return values;
}

template <int N> DEVICE Floats<N> load(const bf16* from) {
    if constexpr (N == 1) {
        return {low_bf16(from->bits)};
    } else {
        uint4 pairs = *reinterpret_cast<const uint4*>(from);
        return {low_bf16(pairs.x), high_bf16(pairs.x), low_bf16(pairs.y), high_bf16(pairs.y),
                low_bf16(pairs.z), high_bf16(pairs.z), low_bf16(pairs.w), high_bf16(pairs.w)};
    }
}

template <int N> DEVICE void store(float* to, const Floats<N>& values) {
    if constexpr (N == 1) {
        *to = values[0];
    } else {
        UNROLL for (int i = 0; i < N; i += 4) {
            *reinterpret_cast<float4*>(to + i) = {values[i], values[i + 1], values[i + 2], values[i + 3]};
        }
    }
}

template <int N> DEVICE void store(bf16* to, const Floats<N>& values) {
    if constexpr (N == 1) {
        to->bits = static_cast<unsigned short>(pack_bf16(values[0], 0));
    } else if constexpr (N == 4) {
        *reinterpret_cast<uint2*>(to) = {pack_bf16(values[0], values[1]), pack_bf16(values[2], values[3])};
    } else {
        *reinterpret_cast<uint4*>(to) = {pack_bf16(values[0], values[1]), pack_bf16(values[2], values[3]),
                                         pack_bf16(values[4], values[5]), pack_bf16(values[6], values[7])};
    }
}

struct Plus {
    template <typename T> DEVICE T operator()(T a, T b) const { return a + b; }
};

struct Larger {
    DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
    DEVICE double operator()(double a, double b) const { return fmax(a, b); }
};

struct Smaller {
    DEVICE u32 operator()(u32 a, u32 b) const { return min(a, b); }
};

DEVICE u32 lane() { return threadIdx.x % WARP; }
DEVICE u32 warp() { return threadIdx.x / WARP; }

// Combines the values of each run of LANES lanes, and gives the result to all of them.
template <int LANES = WARP, typename T, typename Join> DEVICE T reduce_lanes(T value, Join join) {
    UNROLL for (int distance = LANES / 2; distance > 0; distance /= 2) {
        value = join(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

// The same over a block of whole warps.
template <typename T, typename Join> DEVICE T reduce_block(T value, Join join, T neutral) {
    __shared__ T of_warps[WARP];
    value = reduce_lanes(value, join);
    if (blockDim.x == WARP) return value;
    __syncthreads();
    if (lane() == 0) of_warps[warp()] = value;
    __syncthreads();
    return reduce_lanes(lane() < blockDim.x / WARP ? of_warps[lane()] : neutral, join);
}

template <typename T> DEVICE T sum_block(T value) { return reduce_block(value, Plus{}, T{0}); }

// For each lane, the sum of its column of `rows` rows, which the block's warps share. Only the first warp gets it.
template <int WARPS> DEVICE float sum_column(const float* column, i64 rows, i64 stride) {
    __shared__ float of_warps[WARPS][WARP];
    float total = 0;
    for (i64 row = warp(); row < rows; row += WARPS) total += column[row * stride];
    of_warps[warp()][lane()] = total;
    __syncthreads();
    if (warp() > 0) return 0;
    UNROLL for (int other = 1; other < WARPS; other++) total += of_warps[other][lane()];
    return total;
}

// The rows of a microbatch, as in `src/rows.rs`.
struct Rows {
    // Each row's first token, the number of tokens, and then each row's place in the step.
    const u32* table;
    i64 count;
    // The position of the first token in its row.
    i64 earlier;

    DEVICE u32 start(u32 row) const { return table[row]; }
    DEVICE u32 place(u32 row) const { return table[count + 1 + row]; }

    DEVICE u32 position(u32 token, u32 row) const { return token - start(row) + (row == 0 ? earlier : 0); }

    DEVICE u32 row_of(u32 token) const {
        u32 low = 0, high = count;
        while (high - low > 1) {
            u32 middle = (low + high) / 2;
            if (start(middle) <= token) {
                low = middle;
            } else {
                high = middle;
            }
        }
        return low;
    }
};

// `Key::with`, of `src/key.rs`.
DEVICE u64 key_with(u64 key, u64 value) {
    u64 z = key + (value + 1) * 0x9e3779b97f4a7c15ull;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9ull;
    z = (z ^ (z >> 27)) * 0x94d049bb133111ebull;
    return z ^ (z >> 31);
}

// Dropout's mask, as in `src/mask.rs`. With a threshold of 0, nothing is dropped.
struct Mask {
    u64 vectors, channels, threshold;
    double scale;

    DEVICE u64 head_key(u32 place, u32 head) const { return key_with(key_with(vectors, place), head); }
    DEVICE u32 channel(u32 index) const { return key_with(channels, index) >> 33; }

    // `vector` is `key_with(head_key, position)`, whose halves are the factor and the offset.
    DEVICE bool keeps(u64 vector, u32 channel) const {
        return (static_cast<u32>(vector >> 32) | 1) * channel + static_cast<u32>(vector) >= static_cast<u32>(threshold);
    }
};

// The first of a thread's N columns, in a grid whose y runs along the rows of a matrix.
template <int N> DEVICE i64 first_column() { return (static_cast<i64>(blockIdx.y) * blockDim.x + threadIdx.x) * N; }

// Defines the kernel `name`, which calls the function that follows with its one parameter. `bounds` are the most
// threads, and may go on with the least blocks on a multiprocessor, in brackets.
#define KERNEL(name, bounds, Arguments, ...)                                                                           \
    extern "C" __global__ void __launch_bounds__ bounds name(const __grid_constant__ Arguments arguments) {            \
        __VA_ARGS__(arguments);                                                                                        \
    }

// Defines a kernel for each dtype, with wide accesses and with single elements for rows that are not aligned. With no
// count of blocks, ptxas would spill the first kind for 12.0.
#define KERNELS(name, threads, ...) BOUNDED_KERNELS(name, threads, (threads), __VA_ARGS__)
#define BOUNDED_KERNELS(name, threads, wide_bounds, Arguments, function, ...)                                          \
    KERNEL(name##_f32x1, (threads, 1), Arguments<float>, function<float, 1, ##__VA_ARGS__>)                            \
    KERNEL(name##_f32x8, wide_bounds, Arguments<float>, function<float, 8, ##__VA_ARGS__>)                             \
    KERNEL(name##_bf16x1, (threads, 1), Arguments<bf16>, function<bf16, 1, ##__VA_ARGS__>)                             \
    KERNEL(name##_bf16x8, wide_bounds, Arguments<bf16>, function<bf16, 8, ##__VA_ARGS__>)
