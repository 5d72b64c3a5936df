// Attention with a running softmax, on the matrix units.
//
// The queries that share a key head, over all tokens, are the rows of one matrix, so keys and
// values are read once for all of them. The caches lie in the order that multiply_tiles wants, so
// each warp works alone, from memory to registers. The query is `input` and the result is `output`,
// and they have the same stride. SIZE is the size of a head.
#pragma once

#include "common.h"

enum : u32 {
    ATTENTION_WARPS = 4,
    ATTENTION_THREADS = LANES * ATTENTION_WARPS,
    // The rows that a warp of attend_batch takes.
    WARP_QUERIES = 16,
    // The rows that a block of attend_one takes.
    BLOCK_QUERIES = 8,
    MERGE_WARPS = 2,
    // The splits whose loads merge_head has in flight at once.
    MERGE_SPLITS = 16,
};

// A warp's state for 16 rows. Lane 4g + t has a quarter of rows g and g + 8: its sides 0 and 1.
template <u32 SIZE>
struct Attention {
    u32x4 query[SIZE / 16];
    u32 last_key[2];       // the last position that the row may see
    f32x4 sums[SIZE / 8];  // of the weighted values
    float peak[2];         // the largest score so far, times log₂e
    float total[2];        // this lane's share of the sum of the weights
};

template <u32 SIZE>
FN void load_query(THREAD Attention<SIZE>& state, u32 side, DEVICE const u16* query, u32 last_key,
                   u32 lane) {
    UNROLL for (u32 part = 0; part < SIZE / 32; part++) {
        u32x4 eight = ((DEVICE const u32x4*)query)[4 * part + lane % 4];
        UNROLL for (u32 i = 0; i < 4; i++) {
            state.query[2 * part + i / 2][i % 2 * 2 + side] = eight[i];
        }
    }
    state.last_key[side] = last_key;
    state.peak[side] = VERY_LOW;
}

// Where a block of positions starts, in the keys and in the values.
template <u32 SIZE>
FN u64 block_offset(CONSTANT Args& args, u32 kv_head, u32 block) {
    return u64(kv_head * args.context + block * KEY_BLOCK) * SIZE;
}

// A lane's 16-byte loads. Each feeds two products, whose right tiles are `parts[0]` and `parts[1]`.
template <u32 COUNT>
struct RightTiles {
    u32x2 parts[2][COUNT];
};

template <u32 COUNT>
FN RightTiles<COUNT> load_right_tiles(DEVICE const u32x4* from, u32 stride) {
    RightTiles<COUNT> tiles;
    UNROLL for (u32 i = 0; i < COUNT; i++) {
        u32x4 eight = from[i * stride];
        tiles.parts[0][i] = u32x2{eight[0], eight[1]};
        tiles.parts[1][i] = u32x2{eight[2], eight[3]};
    }
    return tiles;
}

// 1 / √SIZE, times log₂e so that the softmax can use powers of two.
template <u32 SIZE>
FN float score_scale() {
    return LOG2_E * inverse_root(float(SIZE));
}

// Adds one block of keys and values to `state`. In the first block that a row is given, it must be
// able to see at least one key.
template <u32 SIZE, u32 SIDES>
FN void attend_block(CONSTANT Args& args, THREAD Attention<SIZE>& state, u32 kv_head, u32 block,
                     u32 lane) {
    DEVICE const u32x4* keys =
        (DEVICE const u32x4*)(args.keys + block_offset<SIZE>(args, kv_head, block));
    DEVICE const u32x4* values =
        (DEVICE const u32x4*)(args.values + block_offset<SIZE>(args, kv_head, block));

    // scores = query × keys. The keys are dealt to the four products so that lane 4g + t ends with
    // the scores of keys 8t to 8t + 7.
    u32 first_key = lane / 8 * 8 + lane / 4 % 2;
    keys += first_key * (SIZE / 8) + lane % 4;
    f32x4 scores[4] = {};
    UNROLL for (u32 part = 0; part < SIZE / 32; part++) {
        RightTiles<4> key_tiles = load_right_tiles<4>(keys + 4 * part, 2 * SIZE / 8);
        multiply_tiles<1, 4>(&state.query[2 * part], key_tiles.parts[0], scores, lane);
        multiply_tiles<1, 4>(&state.query[2 * part + 1], key_tiles.parts[1], scores, lane);
    }
    RightTiles<SIZE / 8> value_tiles = load_right_tiles<SIZE / 8>(values + lane, LANES);

    // weights = 2^(score − peak). When the peak rises, what was summed before fades to match.
    u32x4 weights[2] = {};
    f32x4 fade = {};
    UNROLL for (u32 side = 0; side < SIDES; side++) {
        float scaled[8];
        float peak = state.peak[side];
        UNROLL for (u32 i = 0; i < 8; i++) {
            bool visible = block * KEY_BLOCK + lane % 4 * 8 + i <= state.last_key[side];
            scaled[i] = visible ? scores[i / 2][2 * side + i % 2] * score_scale<SIZE>() : VERY_LOW;
            peak = larger(peak, scaled[i]);
        }
        peak = largest_across<0, 2>(peak, lane);

        float factor = power_of_two(state.peak[side] - peak);
        fade[2 * side] = factor;
        fade[2 * side + 1] = factor;
        state.peak[side] = peak;
        state.total[side] *= factor;

        UNROLL for (u32 i = 0; i < 4; i++) {
            float even = power_of_two(scaled[2 * i] - peak);
            float odd = power_of_two(scaled[2 * i + 1] - peak);
            state.total[side] += even + odd;
            weights[i / 2][i % 2 * 2 + side] = pack_halves(even, odd);
        }
    }

    // sums = sums × fade + weights × values
    UNROLL for (u32 i = 0; i < SIZE / 8; i++) state.sums[i] *= fade;
    UNROLL for (u32 i = 0; i < 2; i++) {
        multiply_tiles<1, SIZE / 8>(&weights[i], value_tiles.parts[i], state.sums, lane);
    }
}

// For a batch: a warp takes 16 rows over all their keys.
template <u32 SIZE>
FN void attend_batch(CONSTANT Args& args, Place at) {
    admit_next_kernel();
    await_previous_kernel();

    u32 kv_head = at.block_x;
    u32 heads_per_key = args.heads / args.kv_heads;
    u32 rows = args.tokens * heads_per_key;
    u32 position = *args.position;

    // Late tokens have the most keys, so they go to the warps that start first.
    u32 rank = at.block_y * ATTENTION_WARPS + at.warp;
    u32 row_tiles = divide_up(rows, WARP_QUERIES);
    if (rank >= row_tiles) return;
    u32 first_row = (row_tiles - 1 - rank) * WARP_QUERIES;

    // Past the last row, a lane repeats that row and later drops the result.
    Attention<SIZE> state = {};
    u32 offsets[2];
    UNROLL for (u32 side = 0; side < 2; side++) {
        u32 row = smaller(first_row + 8 * side + at.lane / 4, rows - 1);
        u32 token = row / heads_per_key;
        u32 token_start = token * args.output_stride;
        u32 head = kv_head * heads_per_key + row % heads_per_key;
        offsets[side] = token_start + head * SIZE;
        load_query(state, side, args.input + offsets[side], position + token, at.lane);
    }

    u32 last_row = smaller(first_row + (WARP_QUERIES - 1), rows - 1);
    u32 last_key = position + last_row / heads_per_key;
    for (u32 block = 0; block <= last_key / KEY_BLOCK; block++) {
        attend_block<SIZE, 2>(args, state, kv_head, block, at.lane);
    }

    UNROLL for (u32 side = 0; side < 2; side++) {
        float scale = reciprocal(sum_across<0, 2>(state.total[side], at.lane));
        if (first_row + 8 * side + at.lane / 4 >= rows) continue;
        UNROLL for (u32 i = 0; i < SIZE / 8; i++) {
            f32x4 result = state.sums[i] * scale;
            DEVICE u16* to = args.output + offsets[side] + 8 * i + at.lane % 4 * 2;
            store_halves(to, result[2 * side], result[2 * side + 1]);
        }
    }
}

// Two columns of attention over some of the keys.
struct Partial {
    f32x2 sums;
    float peak, total;
};

FN Partial combine(Partial x, Partial y) {
    float peak = larger(x.peak, y.peak);
    float fade_x = power_of_two(x.peak - peak);
    float fade_y = power_of_two(y.peak - peak);
    return Partial{x.sums * fade_x + y.sums * fade_y, peak, x.total * fade_x + y.total * fade_y};
}

FN void store_attended(DEVICE u16* to, Partial whole) {
    f32x2 result = whole.sums * reciprocal(whole.total);
    store_halves(to, result[0], result[1]);
}

// Each row holds its sums in pairs, then its peak and total, then padding against bank conflicts.
template <u32 SIZE>
struct AttentionScratch {
    f32x2 rows[ATTENTION_WARPS][BLOCK_QUERIES][SIZE / 2 + 4];
};

// For one token: a block takes up to eight queries of a key head, and its warps share out the keys.
// A long context is split over block_y as well, and then merge_head follows.
template <u32 SIZE>
FN void attend_one(CONSTANT Args& args, Place at, SHARED AttentionScratch<SIZE>& scratch) {
    enum : u32 { PAIRS = SIZE / 2, KEY_BLOCK_BYTES = F16_BYTES * KEY_BLOCK * SIZE };
    admit_next_kernel();

    // The block's queries.
    u32 heads_per_key = args.heads / args.kv_heads;
    u32 kv_head = at.block_x % args.kv_heads;
    u32 first_row = at.block_x / args.kv_heads * BLOCK_QUERIES;
    u32 first_head = kv_head * heads_per_key + first_row;
    u32 rows = smaller(BLOCK_QUERIES, heads_per_key - first_row);

    // The warp's blocks of keys. The first few are prefetched while the previous kernel runs.
    u32 position = *args.position;
    u32 first_block = at.warp * args.splits + at.block_y;
    u32 step = ATTENTION_WARPS * args.splits;
    u32 blocks = position / KEY_BLOCK + 1;
    for (u32 block = first_block; block < smaller(blocks, args.lookahead * step); block += step) {
        prefetch(args.keys + block_offset<SIZE>(args, kv_head, block), KEY_BLOCK_BYTES, at.lane);
        prefetch(args.values + block_offset<SIZE>(args, kv_head, block), KEY_BLOCK_BYTES, at.lane);
    }
    await_previous_kernel();

    Attention<SIZE> state = {};
    DEVICE const u16* query = args.input + (first_head + smaller(at.lane / 4, rows - 1)) * SIZE;
    load_query(state, 0, query, position, at.lane);
    for (u32 block = first_block; block < blocks; block += step) {
        attend_block<SIZE, 1>(args, state, kv_head, block, at.lane);
    }

    // Each warp leaves its partial result in shared memory.
    SHARED f32x2* own = scratch.rows[at.warp][at.lane / 4];
    UNROLL for (u32 i = 0; i < SIZE / 8; i++) {
        own[4 * i + at.lane % 4] = f32x2{state.sums[i][0], state.sums[i][1]};
    }
    float total = sum_across<0, 2>(state.total[0], at.lane);
    if (at.lane % 4 == 0) own[PAIRS] = f32x2{state.peak[0], total};
    barrier();

    // A thread merges the warps' results for one pair of columns at a time.
    for (u32 index = thread_index(at); index < rows * PAIRS; index += ATTENTION_THREADS) {
        u32 row = index / PAIRS;
        u32 pair = index % PAIRS;
        u32 head = first_head + row;
        Partial merged = {f32x2{0, 0}, VERY_LOW, 0};
        UNROLL for (u32 warp = 0; warp < ATTENTION_WARPS; warp++) {
            SHARED const f32x2* from = scratch.rows[warp][row];
            merged = combine(merged, Partial{from[pair], from[PAIRS][0], from[PAIRS][1]});
        }

        if (args.splits == 1) {
            store_attended(args.output + head * SIZE + 2 * pair, merged);
        } else {
            DEVICE f32x2* partials = (DEVICE f32x2*)args.partials;
            DEVICE f32x2* to = partials + (head * args.splits + at.block_y) * (PAIRS + 1);
            to[pair] = merged.sums;
            if (pair == 0) to[PAIRS] = f32x2{merged.peak, merged.total};
        }
    }
}

// Merges the splits of attend_one, whose number is a multiple of MERGE_SPLITS. A block takes one
// head, and a thread one pair of its columns.
FN void merge_head(CONSTANT Args& args, Place at) {
    admit_next_kernel();
    await_previous_kernel();

    u32 head = at.block_x;
    u32 pair = thread_index(at);
    u32 pairs = args.head_size / 2;
    if (pair >= pairs) return;

    DEVICE const f32x2* partials = (DEVICE const f32x2*)args.partials;
    DEVICE const f32x2* first = partials + head * args.splits * (pairs + 1);
    Partial merged = {f32x2{0, 0}, VERY_LOW, 0};
    for (u32 split = 0; split < args.splits; split += MERGE_SPLITS) {
        UNROLL for (u32 i = 0; i < MERGE_SPLITS; i++) {
            DEVICE const f32x2* from = first + (split + i) * (pairs + 1);
            f32x2 peak_and_total = from[pairs];
            merged = combine(merged, Partial{from[pair], peak_and_total[0], peak_and_total[1]});
        }
    }
    store_attended(args.output + head * args.head_size + 2 * pair, merged);
}
