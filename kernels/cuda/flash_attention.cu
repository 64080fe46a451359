// Attention on tensor cores, for bf16 heads of up to WIDTH elements in multiples of 8.
//
// A block holds a tile of `64 * M` queries, or keys, and each warp a quarter of it. Tiles of STEP positions of the
// other side pass through two buffers, so that the next is copied while this one is multiplied. A block never loads a
// tile that it cannot see, and a warp masks only those that it sees in part.
#include "attention.cuh"
#include "tensor_cores.cuh"

using Arguments = AttentionArguments<bf16>;

// Shared memory: OWN_TILES tiles that stay, then two buffers of two tiles, then a few floats for each buffer.
template <int WIDTH, int M, int STEP, int OWN_TILES> struct Layout {
    using Own = Tile<64 * M, WIDTH>;
    using Passing = Tile<STEP, WIDTH>;
    static constexpr int FLOATS_START = OWN_TILES * Own::BYTES + 4 * Passing::BYTES;

    static DEVICE char* memory() {
        extern __shared__ __align__(128) char shared[];
        return shared;
    }
    static DEVICE u32 start() { return __cvta_generic_to_shared(memory()); }
    static DEVICE Own own(int index) { return {start() + index * Own::BYTES}; }
    static DEVICE Passing passing(int buffer, int index) {
        return {start() + OWN_TILES * Own::BYTES + (2 * buffer + index) * Passing::BYTES};
    }
    static DEVICE float* floats(int buffer, int index) {
        return reinterpret_cast<float*>(memory() + FLOATS_START) + (2 * buffer + index) * STEP;
    }
};

// How a run of queries sees a run of keys.
struct Overlap {
    int least_distance, most_distance, window;

    DEVICE Overlap(int first_query, int queries, int first_key, int keys, int window)
        : least_distance(first_query - (first_key + keys - 1)), most_distance(first_query + queries - 1 - first_key),
          window(window) {}
    DEVICE bool is_none() const { return most_distance < 0 || least_distance >= window; }
    DEVICE bool is_whole() const { return least_distance >= 0 && most_distance < window; }
};

// The scores of a warp's queries, from `first_query` on, with minus infinity where they do not see a key.
template <typename Own, typename Passing>
DEVICE auto masked_scores(Own queries, Passing keys, int first_query, int first_key, Overlap overlap) {
    auto scores = dot_products(queries, keys);
    if (!overlap.is_whole()) {
        scores.for_each([&](float& score, int m, int half, int n, int i) {
            int query = first_query + scores.row(m, half), key = first_key + scores.column(n, i);
            if (!sees(query, key, overlap.window)) score = minus_infinity();
        });
    }
    return scores;
}

// Dropout on a matrix whose rows are queries.
template <int M, int N>
DEVICE void drop(Fragments<M, N>& values, const Mask& mask, u64 head_key, int first_query, int first_key) {
    float scale = mask.scale;
    values.for_each([&](float& value, int m, int half, int n, int i) {
        u64 vector = key_with(head_key, first_query + values.row(m, half));
        value = mask.keeps(vector, mask.channel(first_key + values.column(n, i))) ? value * scale : 0;
    });
}

// Calls `visit(keys, values, first_key, overlap)` for each tile of keys that this warp's queries see.
template <typename Shared, int M, int STEP, typename Visit>
DEVICE void for_each_key_tile(const Arguments& a, const Work& work, Visit visit) {
    int window = a.window, first_query = work.first + warp() * 16 * M;
    int end = min(work.length, work.first + 64 * M);
    const bf16* keys = a.key(work.start, work.head / a.group());
    auto start_loading = [&](int first, int buffer) {
        const bf16* from = keys + first * a.key_stride;
        Shared::passing(buffer, 0).start_loading(from, a.key_stride, end - first, a.head_width);
        from += a.key_heads * a.head_width;
        Shared::passing(buffer, 1).start_loading(from, a.key_stride, end - first, a.head_width);
    };
    int first = max(0, work.first + 1 - window) / STEP * STEP;
    start_loading(first, 0);
    for (int buffer = 0; first < end; first += STEP, buffer ^= 1) {
        finish_copies();
        if (first + STEP < end) start_loading(first + STEP, buffer ^ 1);
        Overlap overlap(first_query, 16 * M, first, STEP, window);
        if (first_query >= end || overlap.is_none()) continue;
        visit(Shared::passing(buffer, 0), Shared::passing(buffer, 1), first, overlap);
    }
}

template <int WIDTH, int M, int STEP, bool DROPOUT> DEVICE void forward(const Arguments& a) {
    using Shared = Layout<WIDTH, M, STEP, 1>;
    Work work = find_work<64 * M, true>(a);
    if (work.is_empty()) return;
    i64 first_token = work.start + work.first;
    int rows = work.length - work.first, first_query = work.first + warp() * 16 * M;
    Shared::own(0).start_loading(a.input + a.query_at(first_token, work.head), a.input_stride(), rows, a.head_width);

    Fragments<M, WIDTH / 8> output{};
    // For each of the lane's queries: the largest scaled score so far, and the lane's part of the sum of the powers.
    float scale = static_cast<float>(a.scale) * LOG2_E, largest[M][2], totals[M][2] = {};
    UNROLL for (int m = 0; m < M; m++) largest[m][0] = largest[m][1] = LOWEST;
    auto add_tile = [&](auto keys, auto values, int first_key, Overlap overlap) {
        auto scores = masked_scores(Shared::own(0), keys, first_query, first_key, overlap);
        float corrections[M][2];
        UNROLL for (int row = 0; row < 2 * M; row++) {
            int m = row / 2, half = row % 2;
            float most = minus_infinity(), before = largest[m][half];
            UNROLL for (int n = 0; n < STEP / 8; n++) {
                most = fmaxf(most, fmaxf(scores.at[m][n][2 * half], scores.at[m][n][2 * half + 1]));
            }
            largest[m][half] = fmaxf(before, reduce_lanes<4>(most, Larger{}) * scale);
            corrections[m][half] = fast_exp2(before - largest[m][half]);
            totals[m][half] *= corrections[m][half];
        }
        scores.for_each([&](float& score, int m, int half, int, int) {
            score = fast_exp2(fmaf(score, scale, -largest[m][half]));
            totals[m][half] += score;
        });
        output.for_each([&](float& value, int m, int half, int, int) { value *= corrections[m][half]; });
        if constexpr (DROPOUT) drop(scores, a.mask, a.mask.head_key(work.place, work.head), first_query, first_key);
        add_weighted(output, scores, values);
    };
    for_each_key_tile<Shared, M, STEP>(a, work, add_tile);

    UNROLL for (int row = 0; row < 2 * M; row++) {
        int m = row / 2, half = row % 2, in_tile = warp() * 16 * M + output.row(m, half);
        float total = reduce_lanes<4>(totals[m][half], Plus{});
        if (in_tile < rows && lane() % 4 == 0) {
            a.log_sums[(first_token + in_tile) * a.heads + work.head] = largest[m][half] + __log2f(total);
        }
        totals[m][half] = __fdividef(1, total);
    }
    output.for_each([&](float& value, int m, int half, int, int) { value *= totals[m][half]; });
    Shared::own(0).write(output, a.output + a.output_at(first_token, work.head), a.output_stride(), rows, a.head_width);
}

// A query's output times its gradient, by the four lanes that hold that query.
DEVICE float mean_slope(const Arguments& a, i64 token, int head, bool is_in_row) {
    float sum = 0;
    for (int column = lane() % 4 * 8; is_in_row && column < a.head_width; column += 32) {
        i64 at = a.output_at(token, head) + column;
        Floats<8> output = load<8>(a.output + at), gradient = load<8>(a.gradient + at);
        UNROLL for (int i = 0; i < 8; i++) sum += output[i] * gradient[i];
    }
    return reduce_lanes<4>(sum, Plus{});
}

template <int WIDTH, int M, int STEP, bool DROPOUT> DEVICE void backward_queries(const Arguments& a) {
    using Shared = Layout<WIDTH, M, STEP, 2>;
    Work work = find_work<64 * M, true>(a);
    if (work.is_empty()) return;
    i64 first_token = work.start + work.first, queries_at = a.query_at(first_token, work.head);
    int rows = work.length - work.first, first_query = work.first + warp() * 16 * M;
    Shared::own(0).start_loading(a.input + queries_at, a.input_stride(), rows, a.head_width);
    Shared::own(1).start_loading(a.gradient + a.output_at(first_token, work.head), a.output_stride(), rows,
                                 a.head_width);

    Fragments<M, WIDTH / 8> d_queries{};
    float scale = static_cast<float>(a.scale) * LOG2_E, log_sums[M][2], means[M][2];
    UNROLL for (int row = 0; row < 2 * M; row++) {
        int m = row / 2, half = row % 2, query = first_query + d_queries.row(m, half);
        i64 at = (work.start + query) * a.heads + work.head;
        log_sums[m][half] = query < work.length ? a.log_sums[at] : 0;
        means[m][half] = mean_slope(a, work.start + query, work.head, query < work.length);
        if (query < work.length && lane() % 4 == 0) a.means[at] = means[m][half];
    }
    for_each_key_tile<Shared, M, STEP>(a, work, [&](auto keys, auto values, int first_key, Overlap overlap) {
        auto scores = masked_scores(Shared::own(0), keys, first_query, first_key, overlap);
        auto slopes = dot_products(Shared::own(1), values);
        if constexpr (DROPOUT) drop(slopes, a.mask, a.mask.head_key(work.place, work.head), first_query, first_key);
        slopes.for_each([&](float& slope, int m, int half, int n, int i) {
            slope = (slope - means[m][half]) * fast_exp2(fmaf(scores.at[m][n][i], scale, -log_sums[m][half]));
        });
        add_weighted(d_queries, slopes, keys);
    });
    d_queries.for_each([&](float& value, int, int, int, int) { value *= static_cast<float>(a.scale); });
    Shared::own(0).write(d_queries, a.input_gradient + queries_at, a.input_stride(), rows, a.head_width);
}

// Here a matrix has a row for each key and a column for each query. Queries past the end of the row need no mask, since
// their gradients and means are zeros.
//
// A tile of keys meets each tile of queries of each head of its group. The block takes its `part` of those meetings.
template <int WIDTH, int M, int STEP, bool DROPOUT, bool KEYS, bool VALUES>
DEVICE void sum_over_queries(const Arguments& a, int part, int parts) {
    using Shared = Layout<WIDTH, M, STEP, 2>;
    Work work = find_work<64 * M, false>(a);
    // The queries that see any of these keys.
    int window = a.window, begin = max(work.first, static_cast<int>(a.earlier));
    int end = min(work.length, work.first + 64 * M - 1 + window);
    if (begin >= end) return;
    int rows = work.length - work.first, first_key = work.first + warp() * 16 * M;
    i64 first_token = work.start + work.first;
    Shared::own(0).start_loading(a.key(first_token, work.head), a.key_stride, rows, a.head_width);
    if constexpr (KEYS) Shared::own(1).start_loading(a.value(first_token, work.head), a.key_stride, rows, a.head_width);

    auto start_loading = [&](int head, int first, int buffer) {
        i64 token = work.start + first;
        const bf16 *queries = a.input + a.query_at(token, head), *gradients = a.gradient + a.output_at(token, head);
        Shared::passing(buffer, 0).start_loading(queries, a.input_stride(), end - first, a.head_width);
        Shared::passing(buffer, 1).start_loading(gradients, a.output_stride(), end - first, a.head_width);
        int index = threadIdx.x / STEP, query = threadIdx.x % STEP;
        if (index >= 2) return;
        bool is_valid = first + query < end;
        const float* from = (index == 0 ? a.log_sums : a.means) + (token + (is_valid ? query : 0)) * a.heads + head;
        start_copy<4>(__cvta_generic_to_shared(Shared::floats(buffer, index) + query), from, is_valid);
    };

    Fragments<M, WIDTH / 8> d_keys{}, d_values{};
    float scale = static_cast<float>(a.scale) * LOG2_E;
    auto add_tile = [&](int head, int first, int buffer, Overlap overlap) {
        auto scores = dot_products(Shared::own(0), Shared::passing(buffer, 0));
        decltype(scores) slopes{};
        if constexpr (KEYS) slopes = dot_products(Shared::own(1), Shared::passing(buffer, 1));
        if (!overlap.is_whole()) {
            scores.for_each([&](float& score, int m, int half, int n, int i) {
                if (!sees(first + scores.column(n, i), first_key + scores.row(m, half), window))
                    score = minus_infinity();
            });
        }
        scores.for_each([&](float& score, int m, int half, int n, int i) {
            int query = scores.column(n, i);
            float probability = fast_exp2(fmaf(score, scale, -Shared::floats(buffer, 0)[query])), kept = 1;
            if constexpr (DROPOUT) {
                u64 vector = key_with(a.mask.head_key(work.place, head), first + query);
                kept = a.mask.keeps(vector, a.mask.channel(first_key + scores.row(m, half))) ? a.mask.scale : 0;
            }
            score = probability * kept;
            slopes.at[m][n][i] = probability * (slopes.at[m][n][i] * kept - Shared::floats(buffer, 1)[query]);
        });
        if constexpr (VALUES) add_weighted(d_values, scores, Shared::passing(buffer, 1));
        if constexpr (KEYS) add_weighted(d_keys, slopes, Shared::passing(buffer, 0));
    };

    int tiles = (end - begin + STEP - 1) / STEP, each = (tiles * a.group() + parts - 1) / parts;
    int left = min(each, tiles * a.group() - part * each);
    int head = work.head * a.group() + part * each / tiles, first = begin + part * each % tiles * STEP;
    if (left > 0) start_loading(head, first, left % 2);
    for (; left > 0; left--) {
        int buffer = left % 2;
        int next_head = first + STEP < end ? head : head + 1, next = first + STEP < end ? first + STEP : begin;
        finish_copies();
        if (left > 1) start_loading(next_head, next, buffer ^ 1);
        Overlap overlap(first, STEP, first_key, 16 * M, window);
        if (first_key < work.length && !overlap.is_none()) add_tile(head, first, buffer, overlap);
        head = next_head, first = next;
    }
    // A part with no meetings has not waited for its keys.
    finish_copies();

    // Found again, so that it takes no registers during the loop.
    work = find_work<64 * M, false>(a), rows = work.length - work.first, first_token = work.start + work.first;
    auto write = [&](Fragments<M, WIDTH / 8>& sums, int index) {
        if (a.parts != nullptr) {
            float* to = a.sums(part * a.tokens + first_token, work.head, index);
            return write_floats(sums, to, 2 * a.key_heads * a.head_width, rows, a.head_width, a.is_slice);
        }
        bf16* to = a.input_gradient + a.key_at(first_token, index * a.key_heads + work.head);
        Shared::own(index).write(sums, to, a.input_stride(), rows, a.head_width);
    };
    d_keys.for_each([&](float& value, int, int, int, int) { value *= static_cast<float>(a.scale); });
    if constexpr (KEYS) write(d_keys, 0);
    if constexpr (VALUES) write(d_values, 1);
}

// The grid's y is the part. The sums of the widest keys and of their values do not fit the registers together, so they
// have a block each.
template <int WIDTH, int M, int STEP, bool DROPOUT> DEVICE void backward_keys(const Arguments& a) {
    if constexpr (WIDTH <= 128) {
        sum_over_queries<WIDTH, M, STEP, DROPOUT, true, true>(a, blockIdx.y, gridDim.y);
    } else if (blockIdx.y % 2 == 0) {
        sum_over_queries<WIDTH, M, STEP, DROPOUT, true, false>(a, blockIdx.y / 2, gridDim.y / 2);
    } else {
        sum_over_queries<WIDTH, M, STEP, DROPOUT, false, true>(a, blockIdx.y / 2, gridDim.y / 2);
    }
}

// A kernel's name tells `src/cuda/attention.rs` its sizes.
#define FLASH(pass, WIDTH, M, STEP)                                                                                    \
    KERNEL(flash_##WIDTH##_##pass##_##M##x##STEP, (THREADS, 2), Arguments, pass<WIDTH, M, STEP, false>)
#define FLASH_WITH_DROPOUT(pass, WIDTH, M, STEP)                                                                       \
    KERNEL(flash_##WIDTH##_dropout_##pass##_##M##x##STEP, (THREADS, 2), Arguments, pass<WIDTH, M, STEP, true>)

#include "flash_tiles.cuh"

template <typename T> struct KeyPartsArguments {
    const float* parts;
    T* gradient;
    i64 count, tokens, width, stride;
};

// Adds up the parts that either form of `backward_keys` left, in their order. The grid's x runs over tokens.
template <typename T, int N> DEVICE void add_up_parts(const KeyPartsArguments<T>& arguments) {
    auto [parts, gradient, count, tokens, width, stride] = arguments;
    i64 column = first_column<N>();
    if (column >= width) return;
    Floats<N> total{};
    for (i64 part = 0; part < count; part++) {
        Floats<N> term = load<N>(parts + (part * tokens + blockIdx.x) * width + column);
        UNROLL for (int i = 0; i < N; i++) total[i] += term[i];
    }
    store(gradient + blockIdx.x * stride + column, total);
}
KERNELS(add_key_parts, 256, KeyPartsArguments, add_up_parts)
