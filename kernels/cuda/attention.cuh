// What the two forms of attention share: their arguments, and which part of the work a block takes.
//
// The backward pass is two kernels, so that no two blocks add to one gradient. The first goes by queries, and leaves
// each query's mean slope for the second, which goes by keys.
#pragma once
#include "common.cuh"

template <typename T> struct AttentionArguments {
    // For each token, the query heads, the key heads and then the value heads.
    const T* input;
    // For each position, the key heads and then the value heads: those in `input`, or the cache of a slice's row.
    const T* keys;
    i64 key_stride;
    // The positions of that row before the first token of `input`.
    i64 earlier;
    T* output;
    // For each token and query head, the base-2 logarithm of the softmax's denominator.
    float* log_sums;
    Rows rows;
    // Those that this launch takes. A slice is the first, and has a launch of its own.
    i64 first_row, row_count;
    Mask mask;
    i64 heads, key_heads, head_width;
    // The most keys that a query sees, and no more than the longest row has.
    i64 window;
    double scale;
    // The rest is for the backward pass.
    const T* gradient;
    T* input_gradient;
    // For each token and query head, its output times that output's gradient.
    float* means;
    // If several blocks share the work on a tile of keys, each leaves its sums in a copy of its own of this matrix,
    // which has a row for each token: the gradients of the key heads, and then of the value heads.
    float* parts;
    i64 tokens;
    // For a slice, `parts` is its cache's sums instead, with a row for each position, and is added to.
    i64 is_slice;

    DEVICE i64 input_stride() const { return (heads + 2 * key_heads) * head_width; }
    DEVICE i64 output_stride() const { return heads * head_width; }
    DEVICE int group() const { return static_cast<int>(heads) / static_cast<int>(key_heads); }

    // Where a head's vector of a token is, in the input and in the output, and in their gradients.
    DEVICE i64 query_at(i64 token, int head) const { return token * input_stride() + head * head_width; }
    DEVICE i64 key_at(i64 token, int key_head) const { return query_at(token, heads + key_head); }
    DEVICE i64 value_at(i64 token, int key_head) const { return query_at(token, heads + key_heads + key_head); }
    DEVICE i64 output_at(i64 token, int head) const { return (token * heads + head) * head_width; }

    DEVICE const T* key(i64 token, int key_head) const {
        return keys + (earlier + token) * key_stride + key_head * head_width;
    }
    DEVICE const T* value(i64 token, int key_head) const { return key(token, key_heads + key_head); }
    // Where `parts` has the sums of a token's key head, or with `index` 1 of its value head.
    DEVICE float* sums(i64 token, int key_head, int index) const {
        return parts + ((earlier + token) * 2 * key_heads + index * key_heads + key_head) * head_width;
    }
};

// A block's tile of positions, in one head of one row.
struct Work {
    int head, first, length;
    // The token that has the row's position 0, which for a slice is before the input. Then the row's place in the step.
    int start;
    u32 place;

    DEVICE bool is_empty() const { return first >= length; }
};

// The grid has a block for each head of each row, for each tile of the longest row. Late queries see the most keys, and
// early keys the most queries, so those blocks come first.
template <int TILE, bool BY_QUERIES, typename T> DEVICE Work find_work(const AttentionArguments<T>& a) {
    u32 heads = BY_QUERIES ? a.heads : a.key_heads, each = heads * static_cast<u32>(a.row_count);
    u32 row = a.first_row + blockIdx.x % each / heads, tile = blockIdx.x / each;
    int earlier = a.earlier, start = a.rows.start(row) - earlier, length = a.rows.start(row + 1) - start;
    int first = BY_QUERIES ? earlier + (gridDim.x / each - 1 - tile) * TILE : tile * TILE;
    return {static_cast<int>(blockIdx.x % heads), first, length, start, a.rows.place(row)};
}

DEVICE bool sees(int query, int key, int window) { return static_cast<u32>(query - key) < static_cast<u32>(window); }
