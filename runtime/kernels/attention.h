// Attention with a running softmax, on the matrix units.
//
// The queries that share a key head, over all tokens, are the rows of one matrix, so keys and
// values are read once for all of them. The caches lie in the order that the matrix unit wants, so
// each warp works alone, from memory to registers. The query is `input` and the result is `output`,
// and they have the same stride. SIZE is the size of a head.
//
// A warp takes 16 rows. Those that one lane has a share of are its sides. Which they are depends on
// the matrix unit: see mma/ and wmma/.
#pragma once

#ifdef HAS_WMMA
#include "wmma/attention.h"
#else
#include "mma/attention.h"
#endif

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
    u32 offsets[LANE_SIDES];
    UNROLL for (u32 side = 0; side < LANE_SIDES; side++) {
        u32 row = smaller(side_row(first_row, side, at.lane), rows - 1);
        u32 token = row / heads_per_key;
        u32 token_start = token * args.output_stride;
        u32 head = kv_head * heads_per_key + row % heads_per_key;
        offsets[side] = token_start + head * SIZE;
        load_query(state, side, args.input + offsets[side], position + token, at.lane);
    }

    u32 last_row = smaller(first_row + (WARP_QUERIES - 1), rows - 1);
    u32 last_key = position + last_row / heads_per_key;
    for (u32 block = 0; block <= last_key / KEY_BLOCK; block++) {
        attend_block<SIZE, LANE_SIDES>(args, state, kv_head, block, at.lane);
    }

    UNROLL for (u32 side = 0; side < LANE_SIDES; side++) {
        float scale = reciprocal(row_total(state, side, at.lane));
        if (side_row(first_row, side, at.lane) >= rows) continue;
        store_row(state, side, scale, args.output + offsets[side], at.lane);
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
    u32 own_row = side_row(0, 0, at.lane);
    DEVICE const u16* query = args.input + (first_head + smaller(own_row, rows - 1)) * SIZE;
    load_query(state, 0, query, position, at.lane);
    for (u32 block = first_block; block < blocks; block += step) {
        attend_block<SIZE, 1>(args, state, kv_head, block, at.lane);
    }

    // Each warp leaves its partial result in shared memory.
    bool has_row = own_row < BLOCK_QUERIES;
    SHARED f32x2* own = scratch.rows[at.warp][own_row % BLOCK_QUERIES];
    if (has_row) copy_sums(state, own, at.lane);
    float total = row_total(state, 0, at.lane);
    if (has_row && leads_row(at.lane)) own[PAIRS] = f32x2{state.peak[0], total};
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
