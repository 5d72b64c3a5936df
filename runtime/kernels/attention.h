// Attention with a running softmax, on the matrix units.
//
// The queries that share a key head, over all tokens of a sequence, are the rows of one matrix, so
// keys and values are read once for all of them. The caches lie in the order that the matrix unit
// wants, so each warp works alone, from memory to registers. SIZE is the size of a head.
//
// A warp takes 16 rows. Those that one lane has a share of are its sides. Which they are depends on
// the matrix unit: see mma/ and wmma/.
#pragma once

#include "heads.h"

#ifdef HAS_WMMA
#include "wmma/attention.h"
#else
#include "mma/attention.h"
#endif

enum : u32 {
    BATCH_WARPS = 4,
    // As many as there is shared memory for.
    SINGLE_WARPS = 7,
    // The rows that a warp of attend_batch takes.
    WARP_QUERIES = 16,
    // The rows that a block of attend_one takes.
    BLOCK_QUERIES = 8,
    MERGE_WARPS = 4,
    MAX_SPLITS = 16,
};

// For a run of tokens of one sequence: a warp takes 16 rows over all their keys.
template <u32 SIZE>
FN void attend_batch(CONSTANT Args& args, Place at) {
    admit_next_kernel();
    Token first = args.batch[args.first_token];
    await_previous_kernel();

    u32 kv_head = at.block_x / Head<SIZE>::SLICES;
    u32 first_column = at.block_x % Head<SIZE>::SLICES * Head<SIZE>::COLUMNS;
    Head<SIZE> head = cached_head<SIZE>(args, first.sequence, kv_head, first_column);
    u32 heads_per_key = args.heads / args.kv_heads;
    u32 rows = args.tokens * heads_per_key;

    // Late tokens have the most keys, so they go to the warps that start first.
    u32 rank = at.block_y * BATCH_WARPS + at.warp;
    u32 row_tiles = divide_up(rows, WARP_QUERIES);
    if (rank >= row_tiles) return;
    u32 first_row = (row_tiles - 1 - rank) * WARP_QUERIES;

    // Past the last row, a lane repeats that row and later drops the result.
    Attention<SIZE> state = {};
    u32 offsets[LANE_SIDES];
    UNROLL for (u32 side = 0; side < LANE_SIDES; side++) {
        u32 row = smaller(side_row(first_row, side, at.lane), rows - 1);
        u32 token = row / heads_per_key;
        u32 token_start = (args.first_token + token) * args.output_stride;
        u32 query_head = kv_head * heads_per_key + row % heads_per_key;
        offsets[side] = token_start + query_head * SIZE;
        load_query(state, side, args.query + offsets[side], first.position + token, at.lane);
    }

    u32 last_row = smaller(first_row + (WARP_QUERIES - 1), rows - 1);
    u32 first_block = first_visible_block(args, first.position + first_row / heads_per_key);
    u32 last_block = (first.position + last_row / heads_per_key) / KEY_BLOCK;
    for (u32 block = first_block; block <= last_block; block++) {
        attend_block<SIZE, LANE_SIDES>(args, state, head, block, at.lane);
    }

    UNROLL for (u32 side = 0; side < LANE_SIDES; side++) {
        float scale = reciprocal(row_total(state, side, at.lane));
        if (side_row(first_row, side, at.lane) >= rows) continue;
        store_row(state, side, scale, args.output + offsets[side] + first_column, at.lane);
    }
}

// Two columns of attention over some of the keys.
struct Partial {
    f32x2 sums;
    float peak, total;
};

template <u32 COUNT>
FN Partial combine(THREAD const Partial* parts) {
    Partial whole = {f32x2{0, 0}, VERY_LOW, 0};
    UNROLL for (u32 i = 0; i < COUNT; i++) whole.peak = larger(whole.peak, parts[i].peak);
    UNROLL for (u32 i = 0; i < COUNT; i++) {
        float fade = power_of_two(parts[i].peak - whole.peak);
        whole.sums += parts[i].sums * fade;
        whole.total += parts[i].total * fade;
    }
    return whole;
}

FN void store_attended(DEVICE u16* to, Partial whole) {
    f32x2 result = whole.sums * reciprocal(whole.total);
    store_halves(to, result[0], result[1]);
}

// Each row holds its sums in pairs, then its peak and total, then padding against bank conflicts.
template <u32 SIZE>
struct AttentionScratch {
    f32x2 rows[SINGLE_WARPS][BLOCK_QUERIES][Head<SIZE>::COLUMNS / 2 + 4];
};

template <u32 SIZE>
FN Partial merge_warps(SHARED const AttentionScratch<SIZE>& scratch, u32 row, u32 pair) {
    Partial parts[SINGLE_WARPS];
    UNROLL for (u32 warp = 0; warp < SINGLE_WARPS; warp++) {
        SHARED const f32x2* from = scratch.rows[warp][row];
        f32x2 peak_and_total = from[Head<SIZE>::COLUMNS / 2];
        parts[warp] = Partial{from[pair], peak_and_total[0], peak_and_total[1]};
    }
    return combine<SINGLE_WARPS>(parts);
}

// A head's results for each split: its sums in pairs, then their peak and total.
FN DEVICE f32x2* head_partials(CONSTANT Args& args, u32 token, u32 head) {
    u32 start = (token * args.heads + head) * args.splits * (args.head_size / 2 + 1);
    return (DEVICE f32x2*)args.partials + start;
}

template <u32 SIZE>
FN void prefetch_block(Head<SIZE> head, u32 block, u32 lane) {
    if (lane != 0) return;
    u32 start = block * KEY_BLOCK * SIZE;
    prefetch(head.keys + start, F16_BYTES * KEY_BLOCK * SIZE);
    prefetch(head.values + start, F16_BYTES * KEY_BLOCK * Head<SIZE>::COLUMNS);
}

// For tokens that are each alone in their sequence: a block takes up to eight queries of a key
// head, and its warps share out the keys. A long context is split over several blocks as well, and
// then merge_head follows.
template <u32 SIZE>
FN void attend_one(CONSTANT Args& args, Place at, SHARED AttentionScratch<SIZE>& scratch) {
    enum : u32 { PAIRS = Head<SIZE>::COLUMNS / 2, SLICES = Head<SIZE>::SLICES };

    // The block's queries, and the columns of their results.
    u32 token = at.block_y / args.splits;
    u32 split = at.block_y % args.splits;
    u32 heads_per_key = args.heads / args.kv_heads;
    u32 first_column = at.block_x % SLICES * Head<SIZE>::COLUMNS;
    u32 kv_head = at.block_x / SLICES % args.kv_heads;
    u32 first_row = at.block_x / SLICES / args.kv_heads * BLOCK_QUERIES;
    u32 first_head = kv_head * heads_per_key + first_row;
    u32 rows = smaller(BLOCK_QUERIES, heads_per_key - first_row);

    // The warp's blocks of keys. The first few are prefetched while the previous kernel runs.
    Target target = target_of(args, token);
    Head<SIZE> head = cached_head<SIZE>(args, target.sequence, kv_head, first_column);
    u32 oldest_block = first_visible_block(args, target.position);
    u32 last_block = target.position / KEY_BLOCK;
    u32 first_block = oldest_block + at.warp * args.splits + split;
    u32 step = SINGLE_WARPS * args.splits;
    u32 ahead = args.lookahead * step;
    u32 prefetched_end = smaller(last_block + 1, first_block + ahead);
    for (u32 block = first_block; block < prefetched_end; block += step) {
        prefetch_block(head, block, at.lane);
    }
    if (args.product_gains && thread_index(at) == 0) {
        prefetch(args.product_gains, F32_BYTES * 2 * SIZE);
    }
    await_previous_kernel();

    // Where the heads are still products, a block finishes those that it reads, which spares a
    // launch. Blocks that read the same head write the same values.
    if (args.parts > 0) {
        bool reads_new_key = (last_block - oldest_block) % args.splits == split;
        HeadList list = {first_head, rows, kv_head, reads_new_key};
        finish_heads<SIZE, SINGLE_WARPS>(args, at, target, list);
        barrier();
    }

    Attention<SIZE> state = {};
    u32 own_row = side_row(0, 0, at.lane);
    u32 token_start = token * args.output_stride;
    u32 own_head = first_head + smaller(own_row, rows - 1);
    load_query(state, 0, args.query + token_start + own_head * SIZE, target.position, at.lane);
    for (u32 block = first_block; block <= last_block; block += step) {
        if (block + ahead <= last_block) prefetch_block(head, block + ahead, at.lane);
        attend_block<SIZE, 1>(args, state, head, block, at.lane);
    }

    // Only now, or the next product's weights would hold up the keys and values.
    admit_next_kernel();

    // Each warp leaves its partial result in shared memory.
    bool has_row = own_row < BLOCK_QUERIES;
    SHARED f32x2* own = scratch.rows[at.warp][own_row % BLOCK_QUERIES];
    if (has_row) copy_sums(state, own, at.lane);
    float total = row_total(state, 0, at.lane);
    if (has_row && leads_row(at.lane)) own[PAIRS] = f32x2{state.peak[0], total};
    barrier();

    // Each thread merges the warps' results for a few pairs of a row. All are merged before any is
    // stored, so that their delays overlap.
    enum : u32 { ROW_THREADS = 16, THREAD_PAIRS = PAIRS / ROW_THREADS };
    static_assert(BLOCK_QUERIES * ROW_THREADS <= LANES * SINGLE_WARPS, "each row needs threads");
    u32 row = thread_index(at) / ROW_THREADS;
    u32 first_pair = thread_index(at) % ROW_THREADS;
    if (row >= rows) return;
    Partial merged[THREAD_PAIRS];
    UNROLL for (u32 i = 0; i < THREAD_PAIRS; i++) {
        merged[i] = merge_warps(scratch, row, first_pair + i * ROW_THREADS);
    }

    UNROLL for (u32 i = 0; i < THREAD_PAIRS; i++) {
        u32 column = first_column + 2 * (first_pair + i * ROW_THREADS);
        if (args.splits == 1) {
            u32 start = token_start + (first_head + row) * SIZE;
            store_attended(args.output + start + column, merged[i]);
        } else {
            DEVICE f32x2* partials = head_partials(args, token, first_head + row);
            DEVICE f32x2* to = partials + split * (SIZE / 2 + 1);
            to[column / 2] = merged[i].sums;
            if (column == 0) to[SIZE / 2] = f32x2{merged[i].peak, merged[i].total};
        }
    }
}

// Merges the splits of attend_one. A block takes one head of one token, and a thread one pair of
// its columns.
FN void merge_head(CONSTANT Args& args, Place at) {
    admit_next_kernel();
    await_previous_kernel();

    u32 head = at.block_x;
    u32 token = at.block_y;
    u32 pair = thread_index(at);
    u32 pairs = args.head_size / 2;
    if (pair >= pairs) return;

    // Every load is made, without a branch, so that all are in flight at once.
    DEVICE const f32x2* partials = head_partials(args, token, head);
    Partial parts[MAX_SPLITS];
    UNROLL for (u32 split = 0; split < MAX_SPLITS; split++) {
        DEVICE const f32x2* from = partials + smaller(split, args.splits - 1) * (pairs + 1);
        f32x2 peak_and_total = from[pairs];
        float peak = split < args.splits ? peak_and_total[0] : VERY_LOW;
        parts[split] = Partial{from[pair], peak, peak_and_total[1]};
    }
    u32 start = token * args.output_stride + head * args.head_size;
    store_attended(args.output + start + 2 * pair, combine<MAX_SPLITS>(parts));
}
