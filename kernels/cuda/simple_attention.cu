// Attention without tensor cores, for f32 and for odd head widths. A few lanes hold one query's vectors, or one key's,
// and go through the other side a position at a time.
#include "attention.cuh"

constexpr int THREADS = 128;

// A lane's share of a head's vector: every LANES-th element, with zeros past the end.
template <int LANES, int ITEMS> struct Vector : Floats<ITEMS> {
    static DEVICE int column(int item) { return item * LANES + threadIdx.x % LANES; }

    template <typename T> static DEVICE Vector read(const T* from, int width) {
        Vector vector{};
        UNROLL for (int item = 0; item < ITEMS; item++) {
            if (column(item) < width) vector[item] = load<1>(from + column(item))[0];
        }
        return vector;
    }

    template <typename T> DEVICE void write(T* to, int width, float factor) const {
        UNROLL for (int item = 0; item < ITEMS; item++) {
            if (column(item) < width) store(to + column(item), Floats<1>{this->at[item] * factor});
        }
    }

    DEVICE void add_to(float* sums, int width, float factor) const {
        Vector total = read(sums, width);
        total.add(factor, *this);
        total.write(sums, width, 1);
    }

    DEVICE float dot(const Vector& other) const {
        float sum = 0;
        UNROLL for (int item = 0; item < ITEMS; item++) sum += this->at[item] * other[item];
        return reduce_lanes<LANES>(sum, Plus{});
    }

    // `this = keep * this + factor * other`.
    DEVICE void add(float factor, const Vector& other, float keep = 1) {
        UNROLL for (int item = 0; item < ITEMS; item++) this->at[item] = keep * this->at[item] + factor * other[item];
    }
};

// The position that these lanes hold, and those of their whole warp, whose lanes must all take the same path.
template <int LANES> struct Positions {
    int own, first, last;
    bool is_in_row;

    DEVICE explicit Positions(const Work& work) {
        first = work.first + threadIdx.x / WARP * (WARP / LANES);
        last = min(first + WARP / LANES, work.length) - 1;
        own = work.first + threadIdx.x / LANES;
        is_in_row = own <= last;
        own = min(own, last);
    }

    DEVICE bool is_empty() const { return last < first; }
};

DEVICE float multiplier(const Mask& mask, u64 head_key, int query, int key) {
    if (mask.threshold == 0) return 1;
    return mask.keeps(key_with(head_key, query), mask.channel(key)) ? static_cast<float>(mask.scale) : 0;
}

template <typename T, int LANES, int ITEMS> DEVICE void forward(const AttentionArguments<T>& a) {
    using V = Vector<LANES, ITEMS>;
    Work work = find_work<THREADS / LANES, true>(a);
    Positions<LANES> queries(work);
    if (queries.is_empty()) return;
    int width = a.head_width, window = a.window, key_head = work.head / a.group();
    i64 token = work.start + queries.own;
    u64 head_key = a.mask.head_key(work.place, work.head);
    V query = V::read(a.input + a.query_at(token, work.head), width), output{};
    float scale = static_cast<float>(a.scale) * LOG2_E, largest = LOWEST, total = 0;
    for (int key = max(0, queries.first + 1 - window); key <= queries.last; key++) {
        float score = __fmul_rn(query.dot(V::read(a.key(work.start + key, key_head), width)), scale);
        V value = V::read(a.value(work.start + key, key_head), width);
        if (!sees(queries.own, key, window)) continue;
        float before = largest;
        largest = fmaxf(largest, score);
        float keep = fast_exp2(before - largest), power = fast_exp2(score - largest);
        total = keep * total + power;
        output.add(power * multiplier(a.mask, head_key, queries.own, key), value, keep);
    }
    if (!queries.is_in_row) return;
    output.write(a.output + a.output_at(token, work.head), width, 1 / total);
    if (threadIdx.x % LANES == 0) a.log_sums[token * a.heads + work.head] = largest + log2f(total);
}

template <typename T, int LANES, int ITEMS> DEVICE void backward_queries(const AttentionArguments<T>& a) {
    using V = Vector<LANES, ITEMS>;
    Work work = find_work<THREADS / LANES, true>(a);
    Positions<LANES> queries(work);
    if (queries.is_empty()) return;
    int width = a.head_width, window = a.window, key_head = work.head / a.group();
    i64 token = work.start + queries.own;
    u64 head_key = a.mask.head_key(work.place, work.head);
    V query = V::read(a.input + a.query_at(token, work.head), width), d_query{};
    V gradient = V::read(a.gradient + a.output_at(token, work.head), width);
    float mean = gradient.dot(V::read(a.output + a.output_at(token, work.head), width));
    float scale = static_cast<float>(a.scale) * LOG2_E, log_sum = a.log_sums[token * a.heads + work.head];
    for (int position = max(0, queries.first + 1 - window); position <= queries.last; position++) {
        V key = V::read(a.key(work.start + position, key_head), width);
        float probability = fast_exp2(__fmul_rn(query.dot(key), scale) - log_sum);
        float slope = gradient.dot(V::read(a.value(work.start + position, key_head), width));
        if (!sees(queries.own, position, window)) continue;
        d_query.add(probability * (slope * multiplier(a.mask, head_key, queries.own, position) - mean), key);
    }
    if (!queries.is_in_row) return;
    d_query.write(a.input_gradient + a.query_at(token, work.head), width, a.scale);
    if (threadIdx.x % LANES == 0) a.means[token * a.heads + work.head] = mean;
}

template <typename T, int LANES, int ITEMS> DEVICE void backward_keys(const AttentionArguments<T>& a) {
    using V = Vector<LANES, ITEMS>;
    Work work = find_work<THREADS / LANES, false>(a);
    Positions<LANES> keys(work);
    if (keys.is_empty()) return;
    int width = a.head_width, window = a.window, end = min(work.length, keys.last + window);
    i64 own = work.start + keys.own;
    V key = V::read(a.key(own, work.head), width), value = V::read(a.value(own, work.head), width), d_key{}, d_value{};
    float scale = static_cast<float>(a.scale) * LOG2_E;
    for (int head = work.head * a.group(); head < (work.head + 1) * a.group(); head++) {
        u64 head_key = a.mask.head_key(work.place, head);
        for (int position = max(keys.first, static_cast<int>(a.earlier)); position < end; position++) {
            i64 token = work.start + position;
            V query = V::read(a.input + a.query_at(token, head), width);
            V gradient = V::read(a.gradient + a.output_at(token, head), width);
            float probability = fast_exp2(__fmul_rn(query.dot(key), scale) - a.log_sums[token * a.heads + head]);
            float slope = gradient.dot(value), mean = a.means[token * a.heads + head];
            if (!sees(position, keys.own, window)) continue;
            float kept = multiplier(a.mask, head_key, position, keys.own);
            d_value.add(probability * kept, gradient);
            d_key.add(probability * (slope * kept - mean), query);
        }
    }
    if (!keys.is_in_row) return;
    if (a.is_slice) {
        d_key.add_to(a.sums(own, work.head, 0), width, a.scale);
        d_value.add_to(a.sums(own, work.head, 1), width, 1);
    } else {
        d_key.write(a.input_gradient + a.key_at(own, work.head), width, a.scale);
        d_value.write(a.input_gradient + a.value_at(own, work.head), width, 1);
    }
}

#define ATTENTION(form, T, LANES, ITEMS)                                                                               \
    KERNEL(attention_##form##_forward, (THREADS, 4), AttentionArguments<T>, forward<T, LANES, ITEMS>)                  \
    KERNEL(attention_##form##_backward_queries, (THREADS, 4), AttentionArguments<T>,                                   \
           backward_queries<T, LANES, ITEMS>)                                                                          \
    KERNEL(attention_##form##_backward_keys, (THREADS, 4), AttentionArguments<T>, backward_keys<T, LANES, ITEMS>)

// The number is the widest head.
ATTENTION(f32_16, float, 4, 4)
ATTENTION(f32_64, float, 8, 8)
ATTENTION(f32_256, float, 32, 8)
ATTENTION(bf16_16, bf16, 4, 4)
ATTENTION(bf16_64, bf16, 8, 8)
ATTENTION(bf16_256, bf16, 32, 8)
