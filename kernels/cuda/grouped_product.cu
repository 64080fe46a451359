// The products of all experts in one launch. A block takes a square tile of one expert's result, and each warp a
// quarter of it. Its factors pass through two buffers, so that the next step is copied while this one is multiplied.
#include "block_products.cuh"
#include "packed.cuh"

template <typename T> constexpr int TILE = sizeof(T) == 2 ? 128 : 64;
template <typename T> constexpr int STEP = sizeof(T) == 2 ? 32 : 16;

// A step of a factor, whose rows run along the depth or across it.
template <typename T, bool DEPTH_FIRST>
using Factor = Shared<T, DEPTH_FIRST ? STEP<T> : TILE<T>, DEPTH_FIRST ? TILE<T> : STEP<T>>;

// A vector for each slot: its own, or unless `tokens` is null, its token's.
template <typename T> struct Routed {
    const T* values;
    const u32* tokens;
    i64 width;

    template <typename To> DEVICE void start_loading(To& to, int slot, int slots, int column) const {
        auto row_at = [&](int row) { return values + (tokens ? tokens[slot + row] : slot + row) * width + column; };
        to.start_gathering(row_at, slots, width - column, is_aligned(values, width, 0));
    }
};

// Writes or adds the first `rows` by `columns` elements of a tile. `start_loading` gets both factors and a depth.
template <typename T, bool A_DEPTH_FIRST, bool B_DEPTH_FIRST, typename Out, typename Load>
DEVICE void multiply_tile(Out* to, i64 stride, int rows, int columns, int depth, bool adds, Load start_loading) {
    __shared__ Factor<T, A_DEPTH_FIRST> a[2];
    __shared__ Factor<T, B_DEPTH_FIRST> b[2];
    constexpr int HALF = TILE<T> / 2;
    int row = warp() / 2 * HALF, column = warp() % 2 * HALF;
    Fragments<HALF / 16, HALF / 8> sums{};
    for (int first = -STEP<T>, buffer = 1; first < depth; first += STEP<T>, buffer ^= 1) {
        finish_copies();
        if (first + STEP<T> < depth) start_loading(a[buffer ^ 1], b[buffer ^ 1], first + STEP<T>);
        if (first < 0 || row >= rows || column >= columns) continue;
        multiply<A_DEPTH_FIRST, !B_DEPTH_FIRST>(sums, a[buffer], b[buffer], STEP<T>, row, column);
    }
    write(sums, to + row * stride + column, stride, rows - row, columns - column, adds);
}

template <typename T> struct GroupedArguments {
    const u32* starts;
    i64 experts;
    Routed<T> input;
    // If it has no elements, its words are the plain matrices.
    Packed weight;
    T* output;
    i64 outputs, adds;

    // For some rows of `width` of an expert's matrix, from the element `first` of all matrices on.
    template <typename To> DEVICE void start_loading(To& to, i64 first, i64 width, int rows, int columns) const {
        if (weight.count == 0)
            return to.start_loading(reinterpret_cast<const T*>(weight.words) + first, width, rows, columns);
        if (width % 8 == 0) return decode<To::RUN>(to, first, width, rows, columns);
        decode<1>(to, first, width, rows, columns);
    }

    template <int N, typename To> DEVICE void decode(To& to, i64 first, i64 width, int rows, int columns) const {
        to.template for_each_run<N>([&](int row, int column) {
            bool is_valid = row < rows && column < columns;
            store(&to.at[row][column], is_valid ? weight.decode<N>(first + row * width + column) : Floats<N>{});
        });
    }
};

// The tiles of slots of expert `e` are numbered from `starts[e] / TILE + e` on, so none of two experts have one number.
template <typename T, bool INPUTS_FIRST> DEVICE void grouped_product(const GroupedArguments<T>& arguments) {
    const u32* starts = arguments.starts;
    int inputs = arguments.input.width, outputs = arguments.outputs, across = (outputs + TILE<T> - 1) / TILE<T>;
    u32 tile = blockIdx.x / across, expert = 0;
    for (u32 end = arguments.experts; end - expert > 1;) {
        u32 middle = (expert + end) / 2;
        (starts[middle] / TILE<T> + middle <= tile ? expert : end) = middle;
    }
    int slot = starts[expert] + (tile - starts[expert] / TILE<T> - expert) * TILE<T>, slots = starts[expert + 1] - slot;
    if (slots <= 0) return;
    int column = blockIdx.x % across * TILE<T>, columns = outputs - column;
    auto start_loading = [&](auto& a, auto& b, int first) {
        arguments.input.start_loading(a, slot, slots, first);
        if constexpr (INPUTS_FIRST) {
            i64 start = (static_cast<i64>(expert) * inputs + first) * outputs + column;
            arguments.start_loading(b, start, outputs, inputs - first, columns);
        } else {
            i64 start = (static_cast<i64>(expert) * outputs + column) * inputs + first;
            arguments.start_loading(b, start, inputs, columns, inputs - first);
        }
    };
    T* to = arguments.output + slot * arguments.outputs + column;
    multiply_tile<T, false, INPUTS_FIRST>(to, outputs, slots, columns, inputs, arguments.adds, start_loading);
}
KERNEL(grouped_inputs_first_f32, (THREADS, 2), GroupedArguments<float>, grouped_product<float, true>)
KERNEL(grouped_inputs_first_bf16, (THREADS, 2), GroupedArguments<bf16>, grouped_product<bf16, true>)
KERNEL(grouped_outputs_first_f32, (THREADS, 2), GroupedArguments<float>, grouped_product<float, false>)
KERNEL(grouped_outputs_first_bf16, (THREADS, 2), GroupedArguments<bf16>, grouped_product<bf16, false>)

template <typename T> struct GradientArguments {
    const u32* starts;
    float* sum;
    i64 adds;
    Routed<T> left, right;
};

// The grid's y is the expert, and the depth is its slots.
template <typename T> DEVICE void grouped_gradient(const GradientArguments<T>& arguments) {
    int height = arguments.left.width, width = arguments.right.width, across = (width + TILE<T> - 1) / TILE<T>;
    int slot = arguments.starts[blockIdx.y], slots = arguments.starts[blockIdx.y + 1] - slot;
    if (slots == 0 && arguments.adds) return;
    int row = blockIdx.x / across * TILE<T>, column = blockIdx.x % across * TILE<T>;
    auto start_loading = [&](auto& a, auto& b, int first) {
        arguments.left.start_loading(a, slot + first, slots - first, row);
        arguments.right.start_loading(b, slot + first, slots - first, column);
    };
    float* to = arguments.sum + (static_cast<i64>(blockIdx.y) * height + row) * width + column;
    multiply_tile<T, true, true>(to, width, height - row, width - column, slots, arguments.adds, start_loading);
}
KERNEL(grouped_gradient_f32, (THREADS, 2), GradientArguments<float>, grouped_gradient)
KERNEL(grouped_gradient_bf16, (THREADS, 2), GradientArguments<bf16>, grouped_gradient)
