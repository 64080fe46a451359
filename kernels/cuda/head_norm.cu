// RMS norm of each head in a run of columns, in place. A few lanes take a head, with 8 elements each.
#include "common.cuh"

constexpr int THREADS = 256;
constexpr int ITEMS = 8, HEADS_PER_BLOCK = 256;

// A thread's share of a head: ITEMS elements in runs of N, with zeros past the head's end.
template <int N, int LANES> struct Head : Floats<ITEMS> {
    static DEVICE int column(int item) { return (item / N * LANES + threadIdx.x % LANES) * N; }

    template <typename T> static DEVICE Head read(const T* head, int width) {
        Head share{};
        UNROLL for (int item = 0; item < ITEMS; item += N) {
            if (column(item) >= width) continue;
            Floats<N> run = load<N>(head + column(item));
            UNROLL for (int i = 0; i < N; i++) share[item + i] = run[i];
        }
        return share;
    }

    template <typename T> DEVICE void write(T* head, int width) const {
        UNROLL for (int item = 0; item < ITEMS; item += N) {
            Floats<N> run;
            UNROLL for (int i = 0; i < N; i++) run[i] = at[item + i];
            if (column(item) < width) store(head + column(item), run);
        }
    }

    DEVICE float dot(const Head& other) const {
        float sum = 0;
        UNROLL for (int item = 0; item < ITEMS; item++) sum += at[item] * other[item];
        return reduce_lanes<LANES>(sum, Plus{});
    }
};

template <typename T> struct HeadNormArguments {
    // Both start at the first head. In the forward pass they are the same, and in the backward pass `values` is the
    // gradient.
    const T* input;
    T* values;
    const T* weight;
    double offset, epsilon;
    i64 tokens, stride, heads, width;
    // A row for each block of the backward pass. It may be null.
    float* weight_parts;

    template <typename Share> DEVICE Share factors() const {
        Share found = Share::read(weight, width);
        for (float& factor : found.at) factor += static_cast<float>(offset);
        return found;
    }
};

// Calls `work` with where each of the thread's heads starts, and with its width. Past the last head that is 0, since
// all lanes of a warp must reach its sums.
template <int LANES, typename T, typename Work>
DEVICE void for_each_head(const HeadNormArguments<T>& arguments, Work work) {
    i64 first = static_cast<i64>(blockIdx.x) * HEADS_PER_BLOCK, count = arguments.tokens * arguments.heads;
    for (i64 round = first; round < min(count, first + HEADS_PER_BLOCK); round += THREADS / LANES) {
        i64 index = round + threadIdx.x / LANES, token = index / arguments.heads;
        i64 at = token * arguments.stride + (index - token * arguments.heads) * arguments.width;
        work(at, index < count ? static_cast<int>(arguments.width) : 0);
    }
}

template <typename T, int N, int LANES> DEVICE void forward(const HeadNormArguments<T>& arguments) {
    using Share = Head<N, LANES>;
    Share weight = arguments.template factors<Share>();
    for_each_head<LANES>(arguments, [&](i64 at, int width) {
        Share x = Share::read(arguments.input + at, width);
        float scale = rsqrtf(x.dot(x) / arguments.width + static_cast<float>(arguments.epsilon));
        UNROLL for (int item = 0; item < ITEMS; item++) x[item] *= scale * weight[item];
        x.write(arguments.values + at, width);
    });
}

template <typename T, int N, int LANES> DEVICE void backward(const HeadNormArguments<T>& arguments) {
    using Share = Head<N, LANES>;
    Share weight = arguments.template factors<Share>(), d_weight{};
    for_each_head<LANES>(arguments, [&](i64 at, int width) {
        Share x = Share::read(arguments.input + at, width), dy = Share::read(arguments.values + at, width);
        float scale = rsqrtf(x.dot(x) / arguments.width + static_cast<float>(arguments.epsilon));
        UNROLL for (int item = 0; item < ITEMS; item++) {
            x[item] = width > 0 ? x[item] * scale : 0;
            d_weight[item] += dy[item] * x[item];
            dy[item] *= weight[item];
        }
        float along = dy.dot(x) / arguments.width;
        UNROLL for (int item = 0; item < ITEMS; item++) dy[item] = (dy[item] - x[item] * along) * scale;
        dy.write(arguments.values + at, width);
    });
    if (!arguments.weight_parts) return;
    constexpr int GROUPS = THREADS / LANES;
    __shared__ __align__(16) float of_groups[GROUPS][LANES * ITEMS];
    d_weight.write(of_groups[threadIdx.x / LANES], arguments.width);
    __syncthreads();
    if (threadIdx.x >= arguments.width) return;
    float sum = 0;
    UNROLL for (int group = 0; group < GROUPS; group++) sum += of_groups[group][threadIdx.x];
    arguments.weight_parts[blockIdx.x * arguments.width + threadIdx.x] = sum;
}

// The number is the widest head.
KERNELS(head_norm_128, THREADS, HeadNormArguments, forward, 16)
KERNELS(head_norm_backward_128, THREADS, HeadNormArguments, backward, 16)
KERNELS(head_norm_256, THREADS, HeadNormArguments, forward, 32)
KERNELS(head_norm_backward_256, THREADS, HeadNormArguments, backward, 32)
