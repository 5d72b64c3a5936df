// Attention with a running softmax, on the matrix units.
//
// The queries that share a key head, over all tokens, are the rows of one matrix, so keys and values are read once for
// all of them. The caches lie in the order that multiply_tiles wants, so each warp works alone, from memory to
// registers. The query is `input` and the result `output`, with the same stride.
#pragma once

#include "common.h"

enum : u32 { ATTENTION_WARPS = 4, MERGE_WARPS = 2 };

// Lane 4g + t has a quarter of rows g and g + 8, which are its two sides.
template <u32 SIZE>
struct Attention {
    u32x4 query[SIZE / 16];
    u32 last_key[2];
    f32x4 sums[SIZE / 8];     // of the weighted values
    float peak[2], total[2];  // the largest score so far, times log₂e; this lane's share of the weights
};

template <u32 SIZE>
FN void load_query(THREAD Attention<SIZE>& state, u32 side, DEVICE const u16* query, u32 last_key, u32 lane) {
    UNROLL for (u32 part = 0; part < SIZE / 32; part++) {
        u32x4 eight = ((DEVICE const u32x4*)query)[4 * part + lane % 4];
        UNROLL for (u32 i = 0; i < 4; i++) state.query[2 * part + i / 2][i % 2 * 2 + side] = eight[i];
    }
    state.last_key[side] = last_key;
    state.peak[side] = VERY_LOW;
}

template <u32 SIZE>
FN u64 block_offset(CONSTANT Args& a, u32 kv_head, u32 block) {
    return u64(kv_head * a.context + block * KEY_BLOCK) * SIZE;
}

// A lane's 16-byte loads, each of which feeds two products.
template <u32 COUNT>
struct RightTiles {
    u32x2 at[2][COUNT];
};

template <u32 COUNT>
FN RightTiles<COUNT> load_right_tiles(DEVICE const u32x4* from, u32 stride) {
    RightTiles<COUNT> tiles;
    UNROLL for (u32 i = 0; i < COUNT; i++) {
        u32x4 eight = from[i * stride];
        tiles.at[0][i] = u32x2{eight[0], eight[1]};
        tiles.at[1][i] = u32x2{eight[2], eight[3]};
    }
    return tiles;
}

// Takes in one block of keys, of which every row must see at least one unless it has seen others before.
template <u32 SIZE, u32 SIDES>
FN void attend_block(CONSTANT Args& a, THREAD Attention<SIZE>& state, u32 kv_head, u32 block, u32 lane) {
    DEVICE const u32x4* keys = (DEVICE const u32x4*)(a.keys + block_offset<SIZE>(a, kv_head, block));
    DEVICE const u32x4* values = (DEVICE const u32x4*)(a.values + block_offset<SIZE>(a, kv_head, block));

    // Keys are dealt to the four products so that lane 4g + t ends with the scores of keys 8t to 8t + 7.
    keys += (lane / 8 * 8 + lane / 4 % 2) * (SIZE / 8) + lane % 4;
    f32x4 scores[4] = {};
    UNROLL for (u32 part = 0; part < SIZE / 32; part++) {
        RightTiles<4> key_tiles = load_right_tiles<4>(keys + 4 * part, 2 * SIZE / 8);
        multiply_tiles<1, 4>(&state.query[2 * part], key_tiles.at[0], scores, lane);
        multiply_tiles<1, 4>(&state.query[2 * part + 1], key_tiles.at[1], scores, lane);
    }
    RightTiles<SIZE / 8> value_tiles = load_right_tiles<SIZE / 8>(values + lane, 32);

    u32x4 weights[2] = {};
    f32x4 fade = {};
    UNROLL for (u32 side = 0; side < SIDES; side++) {
        float own[8], peak = state.peak[side];
        UNROLL for (u32 i = 0; i < 8; i++) {
            bool visible = block * KEY_BLOCK + lane % 4 * 8 + i <= state.last_key[side];
            own[i] = visible ? scores[i / 2][2 * side + i % 2] * (LOG2_E * inverse_root(float(SIZE))) : VERY_LOW;
            peak = larger(peak, own[i]);
        }
        peak = largest_across<0, 2>(peak, lane);
        float factor = power_of_two(state.peak[side] - peak);
        fade[2 * side] = factor;
        fade[2 * side + 1] = factor;
        state.peak[side] = peak;
        state.total[side] *= factor;
        UNROLL for (u32 i = 0; i < 4; i++) {
            float even = power_of_two(own[2 * i] - peak), odd = power_of_two(own[2 * i + 1] - peak);
            state.total[side] += even + odd;
            weights[i / 2][i % 2 * 2 + side] = pack_halves(even, odd);
        }
    }

    UNROLL for (u32 i = 0; i < SIZE / 8; i++) state.sums[i] *= fade;
    UNROLL for (u32 i = 0; i < 2; i++) multiply_tiles<1, SIZE / 8>(&weights[i], value_tiles.at[i], state.sums, lane);
}

// For a batch: a warp takes 16 rows over all their keys. block_x is the key head.
template <u32 SIZE>
FN void attend_batch(CONSTANT Args& a, Place at) {
    admit_next_kernel();
    await_previous_kernel();
    u32 group = a.heads / a.kv_heads, rows = a.tokens * group, position = *a.position;
    // Late tokens have the most keys, so they start first.
    u32 rank = at.block_y * ATTENTION_WARPS + at.warp, row_tiles = divide_up(rows, 16);
    if (rank >= row_tiles) return;
    u32 first_row = (row_tiles - 1 - rank) * 16;

    Attention<SIZE> state = {};
    u32 offsets[2];
    UNROLL for (u32 side = 0; side < 2; side++) {
        u32 row = smaller(first_row + 8 * side + at.lane / 4, rows - 1), token = row / group;
        offsets[side] = token * a.output_stride + (at.block_x * group + row % group) * SIZE;
        load_query(state, side, a.input + offsets[side], position + token, at.lane);
    }
    u32 last_key = position + smaller(first_row + 15, rows - 1) / group;
    for (u32 block = 0; block <= last_key / KEY_BLOCK; block++) {
        attend_block<SIZE, 2>(a, state, at.block_x, block, at.lane);
    }
    UNROLL for (u32 side = 0; side < 2; side++) {
        float scale = reciprocal(sum_across<0, 2>(state.total[side], at.lane));
        if (first_row + 8 * side + at.lane / 4 >= rows) continue;
        UNROLL for (u32 i = 0; i < SIZE / 8; i++) {
            f32x4 result = state.sums[i] * scale;
            store_halves(a.output + offsets[side] + 8 * i + at.lane % 4 * 2, result[2 * side], result[2 * side + 1]);
        }
    }
}

// Two columns of attention over some of the keys.
struct Partial {
    f32x2 sums;
    float peak, total;
};

FN Partial combine(Partial x, Partial y) {
    float peak = larger(x.peak, y.peak), fade_x = power_of_two(x.peak - peak), fade_y = power_of_two(y.peak - peak);
    return Partial{x.sums * fade_x + y.sums * fade_y, peak, x.total * fade_x + y.total * fade_y};
}

FN void store_attended(DEVICE u16* to, Partial whole) {
    f32x2 result = whole.sums * reciprocal(whole.total);
    store_halves(to, result[0], result[1]);
}

// [warp][row]: the sums in pairs, then the peak and total. The rest is padding against bank conflicts.
template <u32 SIZE>
struct AttentionScratch {
    f32x2 rows[ATTENTION_WARPS][8][SIZE / 2 + 4];
};

// For one token: a block takes up to eight queries of a key head, and its warps share out the keys. A long context
// is split over block_y as well, and merge_head follows.
template <u32 SIZE>
FN void attend_one(CONSTANT Args& a, Place at, SHARED AttentionScratch<SIZE>& scratch) {
    admit_next_kernel();
    u32 group = a.heads / a.kv_heads, kv_head = at.block_x % a.kv_heads, first_row = at.block_x / a.kv_heads * 8;
    u32 first_head = kv_head * group + first_row, rows = smaller(8, group - first_row), position = *a.position;
    u32 first_block = at.warp * a.splits + at.block_y, step = ATTENTION_WARPS * a.splits;
    u32 blocks = position / KEY_BLOCK + 1;
    for (u32 block = first_block; block < smaller(blocks, a.lookahead * step); block += step) {
        prefetch(a.keys + block_offset<SIZE>(a, kv_head, block), 2 * KEY_BLOCK * SIZE, at.lane);
        prefetch(a.values + block_offset<SIZE>(a, kv_head, block), 2 * KEY_BLOCK * SIZE, at.lane);
    }
    await_previous_kernel();

    Attention<SIZE> state = {};
    load_query(state, 0, a.input + (first_head + smaller(at.lane / 4, rows - 1)) * SIZE, position, at.lane);
    for (u32 block = first_block; block < blocks; block += step) {
        attend_block<SIZE, 1>(a, state, kv_head, block, at.lane);
    }
    SHARED f32x2* own = scratch.rows[at.warp][at.lane / 4];
    UNROLL for (u32 i = 0; i < SIZE / 8; i++) own[4 * i + at.lane % 4] = f32x2{state.sums[i][0], state.sums[i][1]};
    float total = sum_across<0, 2>(state.total[0], at.lane);
    if (at.lane % 4 == 0) own[SIZE / 2] = f32x2{state.peak[0], total};
    barrier();

    for (u32 index = 32 * at.warp + at.lane; index < rows * (SIZE / 2); index += 32 * ATTENTION_WARPS) {
        u32 row = index / (SIZE / 2), pair = index % (SIZE / 2), head = first_head + row;
        Partial merged = {f32x2{0, 0}, VERY_LOW, 0};
        UNROLL for (u32 warp = 0; warp < ATTENTION_WARPS; warp++) {
            SHARED const f32x2* from = scratch.rows[warp][row];
            merged = combine(merged, Partial{from[pair], from[SIZE / 2][0], from[SIZE / 2][1]});
        }
        if (a.splits == 1) {
            store_attended(a.output + head * SIZE + 2 * pair, merged);
        } else {
            DEVICE f32x2* to = (DEVICE f32x2*)a.partials + (head * a.splits + at.block_y) * (SIZE / 2 + 1);
            to[pair] = merged.sums;
            if (pair == 0) to[SIZE / 2] = f32x2{merged.peak, merged.total};
        }
    }
}

// A block takes one head. The number of splits is a multiple of 16, so that all their loads are in flight at once.
FN void merge_head(CONSTANT Args& a, Place at) {
    admit_next_kernel();
    await_previous_kernel();
    u32 pair = 32 * at.warp + at.lane, pairs = a.head_size / 2;
    if (pair >= pairs) return;
    DEVICE const f32x2* first = (DEVICE const f32x2*)a.partials + at.block_x * a.splits * (pairs + 1);
    Partial merged = {f32x2{0, 0}, VERY_LOW, 0};
    for (u32 split = 0; split < a.splits; split += 16) {
        UNROLL for (u32 i = 0; i < 16; i++) {
            DEVICE const f32x2* from = first + (split + i) * (pairs + 1);
            f32x2 weight = from[pairs];
            merged = combine(merged, Partial{from[pair], weight[0], weight[1]});
        }
    }
    store_attended(a.output + at.block_x * a.head_size + 2 * pair, merged);
}
