// Copies between matrices of different widths, many in one launch.
#include "pieces.cuh"

// The `count` elements of `to` get those of `from`, moved right by `shift` columns, and zeros where it has none.
template <typename T> struct Placement {
    i64 first_block, count;
    T* to;
    const T* from;
    i64 width, from_rows, from_width, shift;
};

// The counts keep a kernel's parameter within 4 KiB.
template <typename T> using Placements = Tensors<Placement<T>, 63>;

template <typename T> DEVICE void place_all(const Placements<T>& placements) {
    const Placement<T> own = placements.own();
    auto place = [&](i64 at) {
        i64 row = at / own.width, column = at - row * own.width - own.shift;
        bool is_inside = row < own.from_rows && column >= 0 && column < own.from_width;
        own.to[at] = is_inside ? own.from[row * own.from_width + column] : T{};
    };
    for_each_element(own, false, place, place);
}
KERNEL(place_f32, (THREADS), Placements<float>, place_all)
KERNEL(place_bf16, (THREADS), Placements<bf16>, place_all)

// The `count` elements of `sum` get those of a block of a wider matrix added.
struct Addition {
    i64 first_block, count;
    float* sum;
    const float* from;
    i64 width, from_stride;
    // Whether the sum holds nothing yet.
    i64 is_first;
};

using Additions = Tensors<Addition, 63>;

DEVICE void add_all(const Additions& additions) {
    const Addition own = additions.own();
    auto add = [&](i64 at) {
        i64 row = at / own.width;
        float term = own.from[row * own.from_stride + at - row * own.width];
        own.sum[at] = own.is_first ? term : own.sum[at] + term;
    };
    for_each_element(own, false, add, add);
}
KERNEL(add_blocks, (THREADS), Additions, add_all)
