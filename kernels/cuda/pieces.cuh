// One launch over many tensors. A block takes a piece of one.
#pragma once
#include "common.cuh"

constexpr int THREADS = 256;
constexpr int PIECE = 16 * THREADS;

template <typename Entry, int MOST> struct Tensors {
    i64 count;
    Entry entries[MOST];

    // The entry that this block works on.
    DEVICE const Entry& own() const {
        int low = 0, high = count;
        while (high - low > 1) {
            int middle = (low + high) / 2;
            if (entries[middle].first_block <= blockIdx.x) {
                low = middle;
            } else {
                high = middle;
            }
        }
        return entries[low];
    }
};

// Calls `wide` for this thread's runs of 4 elements in the block's piece, and `single` for what is left of it.
template <typename Entry, typename Wide, typename Single>
DEVICE void for_each_element(const Entry& entry, bool is_aligned, Wide wide, Single single) {
    i64 start = (blockIdx.x - entry.first_block) * PIECE, end = min(entry.count, start + PIECE);
    i64 wide_end = is_aligned ? end / 4 * 4 : start;
    for (i64 at = start + 4 * threadIdx.x; at < wide_end; at += 4 * THREADS) wide(at);
    for (i64 at = wide_end + threadIdx.x; at < end; at += THREADS) single(at);
}
