// What the two forms of attention share: their arguments, and which part of the work a block takes.
//
// The backward pass is two kernels, so that no two blocks add to one gradient. The first goes by queries, and leaves
// each query's mean slope for the second, which goes by keys.
#pragma once
#include "common.cuh"

template <typename T> struct AttentionArguments {
    // For each token, the query heads, the key heads and then the value heads.
    const T* input;
    // For each position, the key heads and then the value heads: those in `input`, or a cache of one row.
    const T* keys;
    i64 key_stride;
    // The positions of that row before the first token of `input`. Only the forward pass takes any.
    i64 earlier;
    T* output;
    // For each token and query head, the base-2 logarithm of the softmax's denominator.
    float* log_sums;
    Rows rows;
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

    DEVICE i64 input_stride() const { return (heads + 2 * key_heads) * head_width; }
    DEVICE i64 output_stride() const { return heads * head_width; }
    DEVICE int group() const { return static_cast<int>(heads) / static_cast<int>(key_heads); }

    // Where a head's vector of a token is, in the input and in the output, and in their gradients.
    DEVICE i64 query_at(i64 token, int head) const { return token * input_stride() + head * head_width; }
    DEVICE i64 key_at(i64 token, int key_head) const { return query_at(token, heads + key_head); }
    DEVICE i64 value_at(i64 token, int key_head) const { return query_at(token, heads + key_heads + key_head); }
    DEVICE i64 output_at(i64 token, int head) const { return (token * heads + head) * head_width; }

    DEVICE const T* key(i64 position, int key_head) const {
        return keys + position * key_stride + key_head * head_width;
    }
    DEVICE const T* value(i64 position, int key_head) const { return key(position, key_heads + key_head); }
};

// A block's tile of positions, in one head of one row.
struct Work {
    int head, first, length;
    // The row's first token, and its place in the step.
    i64 start;
    u32 place;

    DEVICE bool is_empty() const { return first >= length; }
};

// The grid has a block for each head of each row, for each tile of the longest row. Late queries see the most keys, and
// early keys the most queries, so those blocks come first.
template <int TILE, bool BY_QUERIES> DEVICE Work find_work(const Rows& rows, u32 heads) {
    u32 each = heads * static_cast<u32>(rows.count), row = blockIdx.x % each / heads, tile = blockIdx.x / each;
    int first = (BY_QUERIES ? gridDim.x / each - 1 - tile : tile) * TILE;
    int length = rows.start(row + 1) - rows.start(row);
    return {static_cast<int>(blockIdx.x % heads), first, length, rows.start(row), rows.place(row)};
}

DEVICE bool sees(int query, int key, int window) { return static_cast<u32>(query - key) < static_cast<u32>(window); }
