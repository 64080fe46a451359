// Chooses each token's experts, and sorts the choices into slots. `src/experts.rs` describes the lists.
#include "common.cuh"

constexpr int THREADS = 256, SORTING_THREADS = 1024;

struct Routing {
    u32 *starts, *tokens, *experts, *slots;
    float* shares;
    i64 token_count, expert_count, chosen, renormalises;

    DEVICE float* is_chosen(i64 token) const { return shares + 2 * token * expert_count; }
    DEVICE float* probabilities(i64 token) const { return is_chosen(token) + expert_count; }

    // What the probabilities of a token's choices are divided by.
    DEVICE float divisor(i64 token) const {
        if (!renormalises) return 1;
        float total = 0;
        for (int choice = 0; choice < chosen; choice++) total += probabilities(token)[experts[token * chosen + choice]];
        return total;
    }
};

// In the backward pass, each of these but `busiest` stands for its gradient.
template <typename T> struct RouteArguments {
    Routing routing;
    Rows rows;
    T *logits, *weights;
    float *tally, *busiest;
};

DEVICE i64 token_of_warp() { return static_cast<i64>(blockIdx.x) * (THREADS / WARP) + warp(); }

// Each round finds the first of the largest logits that rank after the last choice.
template <typename T> DEVICE void choose(const RouteArguments<T>& arguments) {
    const Routing& routing = arguments.routing;
    i64 token = token_of_warp();
    if (token >= routing.token_count) return;
    int count = routing.expert_count, last = -1;
    auto logit = [&](int expert) { return load<1>(arguments.logits + token * count + expert)[0]; };
    // A logit that is NaN counts as the least, so that the choices are still experts.
    auto key = [&](int expert) { return fmaxf(logit(expert), LOWEST); };
    float least = -minus_infinity(), largest = 0, total = 0;
    auto is_left = [&](int expert) { return key(expert) < least || (key(expert) == least && expert > last); };
    for (int choice = 0; choice < routing.chosen; choice++) {
        float own_best = minus_infinity();
        u32 own = NONE;
        for (int expert = lane(); expert < count; expert += WARP) {
            if (is_left(expert) && key(expert) > own_best) own_best = key(expert), own = expert;
        }
        least = reduce_lanes(own_best, Larger{});
        last = reduce_lanes(own_best == least ? own : NONE, Smaller{});
        if (choice == 0) largest = least;
        if (lane() == 0) routing.experts[token * routing.chosen + choice] = last;
    }
    for (int expert = lane(); expert < count; expert += WARP) total += fast_exp2((logit(expert) - largest) * LOG2_E);
    total = reduce_lanes(total, Plus{});
    for (int expert = lane(); expert < count; expert += WARP) {
        routing.is_chosen(token)[expert] = is_left(expert) ? 0 : 1;
        routing.probabilities(token)[expert] = fast_exp2((logit(expert) - largest) * LOG2_E) / total;
    }
}
KERNEL(choose_f32, (THREADS), RouteArguments<float>, choose)
KERNEL(choose_bf16, (THREADS), RouteArguments<bf16>, choose)

// A block takes an expert, and each warp a run of all the choices. They count first, and then give out the slots.
template <typename T> DEVICE void sort(const RouteArguments<T>& arguments) {
    __shared__ u32 of_warps[WARP];
    const Routing& routing = arguments.routing;
    u32 expert = blockIdx.x, all = routing.token_count * routing.chosen, earlier = 0, own = 0;
    u32 each = (all + SORTING_THREADS - 1) / SORTING_THREADS * WARP, first = warp() * each,
        end = min(all, first + each);
    for (u32 choice = first + lane(); choice < end; choice += WARP) {
        earlier += routing.experts[choice] < expert, own += routing.experts[choice] == expert;
    }
    own = reduce_lanes(own, Plus{});
    if (lane() == 0) of_warps[warp()] = own;
    u32 start = sum_block(earlier), next = start + reduce_lanes(lane() < warp() ? of_warps[lane()] : 0, Plus{});
    if (threadIdx.x == 0) routing.starts[expert] = start;
    if (threadIdx.x == 0 && expert == 0) routing.starts[routing.expert_count] = all;
    for (; first < end; first += WARP) {
        u32 choice = first + lane();
        bool is_own = choice < end && routing.experts[choice] == expert;
        u32 takers = __ballot_sync(ALL_LANES, is_own), slot = next + __popc(takers & ((1u << lane()) - 1));
        next += __popc(takers);
        if (is_own) {
            u32 token = choice / static_cast<u32>(routing.chosen);
            routing.slots[choice] = slot, routing.tokens[slot] = token;
            store(arguments.weights + slot, Floats<1>{routing.probabilities(token)[expert] / routing.divisor(token)});
        }
    }
}
KERNEL(sort_f32, (SORTING_THREADS), RouteArguments<float>, sort)
KERNEL(sort_bf16, (SORTING_THREADS), RouteArguments<bf16>, sort)

// A block takes 32 columns of a row's shares.
DEVICE void add_up_shares(const RouteArguments<void>& arguments) {
    const Routing& routing = arguments.routing;
    i64 width = 2 * routing.expert_count, column = blockIdx.y * WARP + lane(), first = arguments.rows.start(blockIdx.x);
    i64 tokens = column < width ? arguments.rows.start(blockIdx.x + 1) - first : 0;
    float total = sum_column<THREADS / WARP>(routing.is_chosen(first) + column, tokens, width), most = 0;
    if (warp() > 0) return;
    if (column < width) arguments.tally[blockIdx.x * width + column] = total;
    if (blockIdx.x + blockIdx.y > 0) return;
    for (int expert = lane(); expert < routing.expert_count; expert += WARP) {
        most = fmaxf(most, routing.starts[expert + 1] - routing.starts[expert]);
    }
    most = reduce_lanes(most, Larger{});
    if (lane() == 0) *arguments.busiest = most;
}
KERNEL(tally, (THREADS), RouteArguments<void>, add_up_shares)

template <typename T> DEVICE void route_backward(const RouteArguments<T>& arguments) {
    const Routing& routing = arguments.routing;
    i64 token = token_of_warp(), first = token * routing.chosen;
    if (token >= routing.token_count) return;
    int count = routing.expert_count;
    const float* probabilities = routing.probabilities(token);
    const float* of_row = arguments.tally + (2ll * arguments.rows.row_of(token) + 1) * count;
    auto slope = [&](int choice) { return load<1>(arguments.weights + routing.slots[first + choice])[0]; };
    float divisor = routing.divisor(token), mean = 0, shift = 0;
    for (int choice = lane(); choice < routing.chosen; choice += WARP) {
        mean += probabilities[routing.experts[first + choice]] / divisor * slope(choice);
    }
    for (int expert = lane(); expert < count; expert += WARP) shift += probabilities[expert] * of_row[expert];
    // The mean slope of the weights goes to the softmax that they come from.
    mean = reduce_lanes(mean, Plus{});
    shift = reduce_lanes(shift, Plus{}) + (routing.renormalises ? 0 : mean);
    for (int expert = lane(); expert < count; expert += WARP) {
        float found = of_row[expert] - shift;
        for (int choice = 0; choice < routing.chosen; choice++) {
            if (routing.experts[first + choice] != expert) continue;
            found += (slope(choice) - (routing.renormalises ? mean : 0)) / divisor;
        }
        store(arguments.logits + token * count + expert, Floats<1>{probabilities[expert] * found});
    }
}
KERNEL(route_backward_f32, (THREADS, 1), RouteArguments<float>, route_backward)
KERNEL(route_backward_bf16, (THREADS, 1), RouteArguments<bf16>, route_backward)

template <typename T> struct CollectArguments {
    const T* values;
    T* output;
    const u32* slots;
    i64 chosen, width;
};

// The grid's x runs over tokens.
template <typename T, int N> DEVICE void collect(const CollectArguments<T>& arguments) {
    auto [values, output, slots, chosen, width] = arguments;
    i64 column = first_column<N>();
    if (column >= width) return;
    Floats<N> total{};
    for (i64 choice = blockIdx.x * chosen; choice < (blockIdx.x + 1) * chosen; choice++) {
        Floats<N> term = load<N>(values + slots[choice] * width + column);
        UNROLL for (int i = 0; i < N; i++) total[i] += term[i];
    }
    store(output + blockIdx.x * width + column, total);
}
KERNELS(collect, THREADS, CollectArguments, collect)
