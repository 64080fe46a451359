// The gated delta rule, in the letters of `src/delta.rs`.
//
// `solve` takes all chunks at once, and finds what does not depend on the state. `forward` then goes along each row
// with a strip of the state in registers, and `backward_states` goes back with its gradient. That leaves each chunk
// what `backward_chunks` needs to take all at once again.
#include "delta_chunk.cuh"

template <typename T, int WIDTH> DEVICE void solve(const DeltaArguments<T>& a) {
    using S = Sizes<T, WIDTH>;
    constexpr int CHUNK = S::CHUNK;
    struct Layout {
        typename S::Keys q, k;
        float a[CHUNK][CHUNK], strengths[CHUNK], g[CHUNK], sums[CHUNK];
    };
    auto& shared = shared_memory<Layout, 52>();
    auto chunk = Chunk<T, CHUNK>::of_block(a);
    if (chunk.count <= 0) return;
    chunk.start_loading(shared.q, shared.k);
    int own = threadIdx.x;
    if (own < CHUNK) {
        float3 gates = own < chunk.count ? a.gates(chunk.first + own) : float3{};
        shared.strengths[own] = gates.x, shared.g[own] = gates.y;
    }
    __syncthreads();
    if (own < CHUNK) {
        float sum = 0;
        for (int token = 0; token <= own; token++) sum += shared.g[token];
        chunk.sums()[own] = shared.sums[own] = sum * LOG2_E;
    }
    finish_copies();

    typename S::OwnSquare qk{}, kk{};
    multiply<false, true>(qk, shared.q, shared.k, a.key_width, own_tokens());
    multiply<false, true>(kk, shared.k, shared.k, a.key_width, own_tokens());
    for_each_of_tokens(qk, [&](float& value, int token, int earlier, int, int n, int i) {
        float decay = earlier <= token ? fast_exp2(shared.sums[token] - shared.sums[earlier]) : 0;
        value *= decay;
        shared.a[token][earlier] = shared.strengths[token] * decay * kk.at[0][n][i];
    });
    write(qk, chunk.solved(1) + own_tokens() * CHUNK, CHUNK, 16, CHUNK);
    __syncthreads();

    // A thread finds one column, by substitution.
    if (own >= CHUNK) return;
    float column[CHUNK], strength = shared.strengths[own];
    UNROLL for (int token = 0; token < CHUNK; token++) {
        column[token] = token == own ? strength : 0;
        UNROLL for (int earlier = 0; earlier < token; earlier++) column[token] -=
            shared.a[token][earlier] * column[earlier];
        store(chunk.solved(0) + token * CHUNK + own, Floats<1>{column[token]});
    }
}

// Each direction reads the state, or its gradient, with the keys, solves for the values, and then adds to it.
template <typename T, int WIDTH, bool BACKWARD> DEVICE void go_along_row(const DeltaArguments<T>& a) {
    using S = Sizes<T, WIDTH>;
    constexpr int CHUNK = S::CHUNK;
    struct Layout {
        typename S::Keys q, k;
        typename S::Square solved, scores;
        typename S::State state;
        typename S::Values given, residual, solution, scaled;
    };
    auto& shared = shared_memory<Layout, 84>();
    u32 row = blockIdx.x % static_cast<u32>(a.rows.count);
    int column = blockIdx.x / static_cast<u32>(a.rows.count) * S::STRIP, columns = a.value_width - column;
    int first_row = warp() * S::STATE_ROWS, rows = a.key_width - first_row, depth = a.key_width;
    int chunks = (a.rows.start(row + 1) - a.rows.start(row) + CHUNK - 1) / CHUNK;
    i64 within = first_row * a.value_width, of_head = blockIdx.y * a.key_width * a.value_width + within + column;

    typename S::OwnState state{};
    if (row == 0 && a.given) {
        state.for_each([&](float& value, int m, int half, int n, int i) {
            if (state.row(m, half) >= rows || state.column(n, i) >= columns) return;
            value = a.given[of_head + state.row(m, half) * a.value_width + state.column(n, i)];
        });
    }
    for (int done = 0; done < chunks; done++) {
        Chunk<T, CHUNK> chunk(a, row, BACKWARD ? chunks - 1 - done : done);
        chunk.start_loading(shared.q, shared.k);
        shared.solved.start_loading(chunk.solved(0), CHUNK, CHUNK, CHUNK);
        shared.scores.start_loading(chunk.solved(1), CHUNK, CHUNK, CHUNK);
        BACKWARD ? chunk.start_loading_output(shared.given, column)
                 : chunk.start_loading_values(shared.given, a.input, column);
        Decays decays(chunk.sums(), CHUNK);
        write(state, (BACKWARD ? a.state_gradients : a.states) + chunk.state_at(column) + within, a.value_width, rows,
              columns);
        state.for_each([&](float& value, int m, int half, int n, int i) {
            shared.state.put(first_row + state.row(m, half), state.column(n, i), value);
            value *= decays.whole;
        });
        finish_copies();

        // `R`, or the gradient of `U`.
        typename S::OwnValues residual{}, solution{};
        multiply<false, false>(residual, shared.k, shared.state, depth, own_tokens());
        for_each_of_tokens(residual, [&](float& value, int token, int at, int half, int, int) {
            float given = shared.given.get(token, at);
            value = BACKWARD ? value * decays.until_end[half] : given - value * decays.since_start[half];
            if (BACKWARD) shared.scaled.put(token, at, given * decays.since_start[half]);
        });
        if (BACKWARD) multiply<true, false>(residual, shared.scores, shared.given, chunk.count, own_tokens());
        for_each_of_tokens(
            residual, [&](float value, int token, int at, int, int, int) { shared.residual.put(token, at, value); });
        __syncthreads();

        // `U`, or the gradient of `R`.
        multiply<BACKWARD, false>(solution, shared.solved, shared.residual, chunk.count, own_tokens());
        for_each_of_tokens(solution, [&](float value, int token, int at, int half, int, int) {
            shared.solution.put(token, at, value * (BACKWARD ? -decays.since_start[half] : decays.until_end[half]));
            if (!BACKWARD) shared.scaled.put(token, at, value);
        });
        __syncthreads();

        multiply<true, false>(state, shared.k, shared.solution, chunk.count, first_row);
        if constexpr (BACKWARD) {
            multiply<true, false>(state, shared.q, shared.scaled, chunk.count, first_row);
            chunk.write_tokens(solution, a.input_gradient + chunk.value_at(column), a.stride(), columns);
        } else {
            typename S::OwnValues output{};
            multiply<false, false>(output, shared.q, shared.state, depth, own_tokens());
            output.for_each([&](float& value, int, int half, int, int) { value *= decays.since_start[half]; });
            multiply<false, false>(output, shared.scores, shared.scaled, chunk.count, own_tokens());
            chunk.write_tokens(output, a.output + chunk.output_at(column), a.output_stride(), columns);
        }
        __syncthreads();
    }
    if (row == 0) write(state, a.left + of_head, a.value_width, rows, columns);
}

// It has the gradient of the values, which is that of `R`, and finds those of the queries, the keys and the gates.
template <typename T, int WIDTH> DEVICE void backward_chunks(const DeltaArguments<T>& a) {
    using S = Sizes<T, WIDTH>;
    constexpr int CHUNK = S::CHUNK, STRIP = S::STRIP;
    struct Strips {
        typename S::Square solved;
        typename S::State of_state;
        typename S::Values r, of_r, u, of_recalled, written;
    };
    struct Squares {
        typename S::Square of_qk, of_kk;
        float of_distances[CHUNK][CHUNK + 1];
    };
    struct Layout {
        typename S::Keys q, k;
        typename S::State state;
        typename S::Values of_output;
        union {
            Strips strips;
            Squares squares;
        };
        float sums[CHUNK], of_sums[CHUNK], of_strengths[CHUNK];
    };
    auto& shared = shared_memory<Layout, 96>();
    auto chunk = Chunk<T, CHUNK>::of_block(a);
    if (chunk.count <= 0) return;
    int own = threadIdx.x, depth = a.key_width;
    Strips& strips = shared.strips;
    chunk.start_loading(shared.q, shared.k);
    strips.solved.start_loading(chunk.solved(0), CHUNK, CHUNK, CHUNK);
    if (own < CHUNK) shared.sums[own] = chunk.sums()[own];
    Decays decays(chunk.sums(), CHUNK);

    // The lane's terms of the gradients of its tokens' `γ` and `ln β`, and of the last `γ`.
    float of_sums[2] = {}, of_strengths[2] = {}, of_last = 0;
    typename S::OwnSquare of_qk{}, of_kk{};
    typename S::OwnKeys of_vectors{};
    for (int column = 0; column < a.value_width; column += STRIP) {
        chunk.start_loading_state(shared.state, a.states, column);
        chunk.start_loading_state(strips.of_state, a.state_gradients, column);
        chunk.start_loading_values(strips.r, a.input, column);
        chunk.start_loading_values(strips.of_r, a.input_gradient, column);
        chunk.start_loading_output(shared.of_output, column);
        finish_copies();

        shared.state.template for_each_run<1>([&](int row, int at) {
            of_last += decays.whole * shared.state.get(row, at) * strips.of_state.get(row, at);
        });
        typename S::OwnValues recalled{}, u{}, read{};
        multiply<false, false>(recalled, shared.k, shared.state, depth, own_tokens());
        for_each_of_tokens(recalled, [&](float value, int token, int at, int half, int, int) {
            float of_r = strips.of_r.get(token, at), decay = decays.since_start[half];
            float r = strips.r.get(token, at) - decay * value;
            of_sums[half] -= of_r * decay * value, of_strengths[half] += of_r * r;
            strips.r.put(token, at, r), strips.of_recalled.put(token, at, -decay * of_r);
        });
        __syncthreads();

        multiply<false, false>(u, strips.solved, strips.r, chunk.count, own_tokens());
        multiply<false, false>(read, shared.k, strips.of_state, depth, own_tokens());
        for_each_of_tokens(u, [&](float value, int token, int at, int half, int n, int i) {
            float written = value * decays.until_end[half];
            of_sums[half] -= written * read.at[0][n][i], of_last += written * read.at[0][n][i];
            strips.u.put(token, at, value), strips.written.put(token, at, written);
        });
        __syncthreads();

        multiply<false, true>(of_qk, shared.of_output, strips.u, STRIP, own_tokens());
        multiply<false, true>(of_kk, strips.of_r, strips.u, STRIP, own_tokens());
        multiply<false, true>(of_vectors, strips.of_recalled, shared.state, STRIP, own_tokens());
        multiply<false, true>(of_vectors, strips.written, strips.of_state, STRIP, own_tokens());
        __syncthreads();
    }

    Squares& squares = shared.squares;
    for_each_of_tokens(of_qk, [&](float& value, int token, int earlier, int, int n, int i) {
        float decay = earlier <= token ? fast_exp2(shared.sums[token] - shared.sums[earlier]) : 0;
        value *= decay, of_kk.at[0][n][i] *= earlier < token ? -decay : 0;
        squares.of_qk.put(token, earlier, value), squares.of_kk.put(token, earlier, of_kk.at[0][n][i]);
    });
    typename S::OwnSquare dots{};
    multiply<false, true>(dots, shared.q, shared.k, depth, own_tokens());
    of_qk.for_each([&](float& value, int, int, int n, int i) { value *= dots.at[0][n][i], dots.at[0][n][i] = 0; });
    multiply<false, true>(dots, shared.k, shared.k, depth, own_tokens());
    for_each_of_tokens(dots, [&](float value, int token, int earlier, int half, int n, int i) {
        float through_a = value * of_kk.at[0][n][i];
        of_strengths[half] += through_a;
        squares.of_distances[token][earlier] = earlier < token ? through_a + of_qk.at[0][n][i] : 0;
    });
    __syncthreads();

    i64 width = 2 * a.keys();
    float* parts = a.key_parts + (blockIdx.y % a.group() * a.tokens + chunk.first) * width + a.query_column();
    multiply<true, false>(of_vectors, squares.of_qk, shared.q, chunk.count, own_tokens());
    multiply<false, false>(of_vectors, squares.of_kk, shared.k, chunk.count, own_tokens());
    multiply<true, false>(of_vectors, squares.of_kk, shared.k, chunk.count, own_tokens());
    chunk.write_tokens(of_vectors, parts + a.keys(), width, a.key_width);

    of_vectors = {};
    for (int column = 0; column < a.value_width; column += STRIP) {
        chunk.start_loading_state(shared.state, a.states, column);
        chunk.start_loading_output(shared.of_output, column);
        finish_copies();
        multiply<false, true>(of_vectors, shared.of_output, shared.state, STRIP, own_tokens());
        __syncthreads();
    }
    for_each_of_tokens(of_vectors, [&](float& value, int token, int at, int half, int, int) {
        value *= decays.since_start[half], of_sums[half] += value * shared.q.get(token, at);
    });
    multiply<false, false>(of_vectors, squares.of_qk, shared.k, chunk.count, own_tokens());
    chunk.write_tokens(of_vectors, parts, width, a.key_width);

    UNROLL for (int half = 0; half < 2; half++) {
        int token = own_tokens() + of_qk.row(0, half);
        for (int other = lane() % 4; other < CHUNK; other += 4) {
            of_sums[half] += squares.of_distances[token][other] - squares.of_distances[other][token];
        }
        float of_sum = reduce_lanes<4>(of_sums[half], Plus{}),
              of_strength = reduce_lanes<4>(of_strengths[half], Plus{});
        if (lane() % 4 == 0) shared.of_sums[token] = of_sum, shared.of_strengths[token] = of_strength;
    }
    float of_g = sum_block(of_last);
    if (own >= chunk.count) return;
    for (int token = own; token < chunk.count; token++) of_g += shared.of_sums[token];
    float3 gates = a.gates(chunk.first + own);
    T* of_b = a.input_gradient + (chunk.first + own) * a.stride() + a.b_column();
    store(of_b, Floats<1>{shared.of_strengths[own] * (1 - gates.x)});
    store(of_b + a.heads, Floats<1>{of_g * gates.z});
    store(a.rate_terms + (chunk.first + own) * a.heads + blockIdx.y, Floats<1>{of_g * gates.y});
}

#define DELTA(form, T, WIDTH)                                                                                          \
    KERNEL(delta_##form##_solve, (THREADS, 1), DeltaArguments<T>, solve<T, WIDTH>)                                     \
    KERNEL(delta_##form##_forward, (THREADS, 1), DeltaArguments<T>, go_along_row<T, WIDTH, false>)                     \
    KERNEL(delta_##form##_backward_states, (THREADS, 1), DeltaArguments<T>, go_along_row<T, WIDTH, true>)              \
    KERNEL(delta_##form##_backward_chunks, (THREADS, 1), DeltaArguments<T>, backward_chunks<T, WIDTH>)

// The number is the widest key.
DELTA(f32_32, float, 32)
DELTA(f32_128, float, 128)
DELTA(bf16_128, bf16, 128)
