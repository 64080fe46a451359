// What the delta rule's kernels share: their arguments, and a chunk of one head. The grid's y is the head.
#pragma once
#include "block_products.cuh"

template <typename T> struct DeltaArguments {
    // For each token, the query heads, the key heads, the value heads, each head's `b` and each one's `a`.
    const T *input, *log_rates, *biases;
    Rows rows;
    i64 heads, key_heads, key_width, value_width;
    // For each chunk and head: `(I + A)⁻¹ β` and `D ⊙ Q Kᵀ`; `γ` in base 2; and the state before it.
    T* solved;
    float* sums;
    T* states;
    // Going forward, the first row's first state, which may be null, and its last. Going backward, the other way round.
    const float* given;
    float* left;
    // In the backward pass, this is the output's gradient.
    T* output;
    // The rest is for that pass. A chunk has the gradient of the state after it.
    T *input_gradient, *state_gradients, *rate_terms;
    // For each value head of a key head, a matrix with each token's gradients of all query heads and key heads.
    float* key_parts;
    i64 tokens;

    DEVICE i64 keys() const { return key_heads * key_width; }
    DEVICE i64 output_stride() const { return heads * value_width; }
    DEVICE i64 stride() const { return 2 * keys() + output_stride() + 2 * heads; }
    DEVICE u32 group() const { return static_cast<u32>(heads) / static_cast<u32>(key_heads); }

    // This head's columns.
    DEVICE i64 query_column() const { return blockIdx.y / group() * key_width; }
    DEVICE i64 value_column() const { return 2 * keys() + blockIdx.y * value_width; }
    DEVICE i64 b_column() const { return 2 * keys() + output_stride() + blockIdx.y; }

    // A token's `β` and `g`, and the slope of `g` along `a`.
    DEVICE float3 gates(i64 token) const {
        const T* b = input + token * stride() + b_column();
        float a = load<1>(b + heads)[0] + load<1>(biases + blockIdx.y)[0],
              rate = expf(load<1>(log_rates + blockIdx.y)[0]);
        return {sigmoid(load<1>(b)[0]), -rate * (fmaxf(a, 0) + log1pf(expf(-fabsf(a)))), -rate * sigmoid(a)};
    }
};

// For keys of up to WIDTH elements. A warp has 16 of a chunk's tokens. The state is taken a strip of columns at a time.
template <typename T, int WIDTH> struct Sizes {
    static constexpr int CHUNK = sizeof(T) == 2 ? 64 : 32, STRIP = CHUNK / 2, STATE_ROWS = WIDTH / (CHUNK / 16);
    using Keys = Shared<T, CHUNK, WIDTH>;
    using Square = Shared<T, CHUNK, CHUNK>;
    using Values = Shared<T, CHUNK, STRIP>;
    using State = Shared<T, WIDTH, STRIP>;
    using OwnKeys = Fragments<1, WIDTH / 8>;
    using OwnSquare = Fragments<1, CHUNK / 8>;
    using OwnValues = Fragments<1, STRIP / 8>;
    using OwnState = Fragments<STATE_ROWS / 16, STRIP / 8>;
};

// `src/cuda/delta.rs` gives each kernel this many KiB.
template <typename Layout, int KIB> DEVICE Layout& shared_memory() {
    static_assert(sizeof(Layout) <= KIB << 10);
    extern __shared__ __align__(128) char shared[];
    return *reinterpret_cast<Layout*>(shared);
}

// The first of this warp's tokens in a chunk.
DEVICE int own_tokens() { return 16 * warp(); }

// Calls `visit(element, token, column, half, n, i)` for a warp's matrix that has a row for each of its tokens.
template <int N, typename Visit> DEVICE void for_each_of_tokens(Fragments<1, N>& values, Visit visit) {
    values.for_each([&](float& value, int, int half, int n, int i) {
        visit(value, own_tokens() + values.row(0, half), values.column(n, i), half, n, i);
    });
}

// The chunks of row `r` are numbered from `start(r) / CHUNK + r` on, so none of two rows have one number.
template <typename T, int CHUNK> struct Chunk {
    const DeltaArguments<T>& a;
    int count;
    i64 first, index;

    DEVICE Chunk(const DeltaArguments<T>& a, u32 row, u32 number) : a(a) {
        first = a.rows.start(row) + number * CHUNK, count = min(CHUNK, static_cast<int>(a.rows.start(row + 1) - first));
        index = (a.rows.start(row) / CHUNK + row + number) * a.heads + blockIdx.y;
    }

    // Of a kernel that has a block for each chunk of the longest row, in each row.
    static DEVICE Chunk of_block(const DeltaArguments<T>& a) {
        u32 rows = a.rows.count;
        return {a, blockIdx.x % rows, blockIdx.x / rows};
    }

    DEVICE T* solved(int which) const { return a.solved + (2 * index + which) * CHUNK * CHUNK; }
    DEVICE float* sums() const { return a.sums + index * CHUNK; }
    DEVICE i64 state_at(int column) const { return index * a.key_width * a.value_width + column; }
    DEVICE i64 value_at(int column) const { return first * a.stride() + a.value_column() + column; }
    DEVICE i64 output_at(int column) const { return first * a.output_stride() + blockIdx.y * a.value_width + column; }

    template <typename Keys> DEVICE void start_loading(Keys& queries, Keys& keys) const {
        const T* from = a.input + first * a.stride() + a.query_column();
        queries.start_loading(from, a.stride(), count, a.key_width);
        keys.start_loading(from + a.keys(), a.stride(), count, a.key_width);
    }

    template <typename Values> DEVICE void start_loading_values(Values& to, const T* all, int column) const {
        to.start_loading(all + value_at(column), a.stride(), count, a.value_width - column);
    }

    template <typename Values> DEVICE void start_loading_output(Values& to, int column) const {
        to.start_loading(a.output + output_at(column), a.output_stride(), count, a.value_width - column);
    }

    template <typename State> DEVICE void start_loading_state(State& to, const T* all, int column) const {
        to.start_loading(all + state_at(column), a.value_width, a.key_width, a.value_width - column);
    }

    // Writes a warp's tokens of a matrix whose first token's row is at `to`.
    template <int N, typename To>
    DEVICE void write_tokens(Fragments<1, N>& values, To* to, i64 stride, int columns) const {
        write(values, to + own_tokens() * stride, stride, count - own_tokens(), columns);
    }
};

// For a lane's two tokens, `exp(γ)` and `exp(γ[last] - γ)`. Then `exp(γ[last])`.
struct Decays {
    float since_start[2], until_end[2], whole;

    DEVICE Decays(const float* sums, int count) {
        UNROLL for (int half = 0; half < 2; half++) {
            float sum = sums[own_tokens() + Fragments<1, 1>::row(0, half)];
            since_start[half] = fast_exp2(sum), until_end[half] = fast_exp2(sums[count - 1] - sum);
        }
        whole = fast_exp2(sums[count - 1]);
    }
};
