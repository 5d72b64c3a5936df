// A matrix times a batch of tokens, on the matrix units. This is nearly all the time of reading a
// prompt, and of decoding for several sequences.
//
// A block takes TOKENS tokens by 128 rows. The activations pass through shared memory a chunk at a
// time. Each warp has rows of its own, so its weights go straight from memory to registers, and
// become f16 there. Which lane holds what depends on the matrix unit: see mma/ and wmma/.
//
// With few tokens, that would be too few blocks to fill the GPU. So the columns can be cut into
// parts, whose products a later kernel adds up. With `members`, a block takes one expert's matrix
// and some of the choices that name it: see routing.h.
#pragma once

#include "epilogue.h"
#include "routing.h"

#ifdef HAS_WMMA
#include "wmma/matrix.h"
#else
#include "mma/matrix.h"
#endif

enum : u32 {
    MATRIX_WARPS = 4,
    BLOCK_TILES = MATRIX_WARPS * WARP_TILES,
    // The tokens whose chunk a block copies at once, with a unit for each thread.
    COPY_TOKENS = LANES * MATRIX_WARPS / CHUNK_UNITS,
};

// One chunk is multiplied while the next arrives.
template <u32 TOKENS>
struct MatrixScratch {
    u32x4 stages[2][TOKENS * CHUNK_UNITS];
};

// A block's tokens.
struct Members {
    DEVICE const u32* list;  // null if they are consecutive
    u32 first, count;
};

// The index of the block's token i. Past the end it is the last one's.
FN u32 member(Members members, u32 i) {
    u32 index = members.first + smaller(i, members.count - 1);
    return members.list ? members.list[index] : index;
}

// The units that a thread copies of each chunk, as offsets into `input`.
template <u32 TOKENS>
struct Sources {
    u32 units[TOKENS / COPY_TOKENS];
};

template <u32 TOKENS>
FN Sources<TOKENS> find_sources(CONSTANT Args& args, Place at, Members members) {
    Sources<TOKENS> sources;
    UNROLL for (u32 i = 0; i < TOKENS / COPY_TOKENS; i++) {
        u32 token = member(members, thread_index(at) / CHUNK_UNITS + i * COPY_TOKENS);
        // All of a token's experts take the same input to their gates.
        if (members.list && args.epilogue == GATE) token %= args.tokens;
        sources.units[i] = token * args.chunks * CHUNK_UNITS + thread_index(at) % CHUNK_UNITS;
    }
    return sources;
}

// Starts copying one chunk of the block's tokens into its stage.
template <u32 TOKENS>
FN void start_stage(CONSTANT Args& args, Place at, THREAD const Sources<TOKENS>& sources, u32 count,
                    u32 chunk, SHARED MatrixScratch<TOKENS>& scratch) {
    SHARED u32x4* stage = scratch.stages[chunk % 2];
    u32 token = thread_index(at) / CHUNK_UNITS;
    SHARED u32x4* to = stage + staged_index(token, thread_index(at) % CHUNK_UNITS);
    DEVICE const u32x4* from = (DEVICE const u32x4*)args.input + chunk * CHUNK_UNITS;
    UNROLL for (u32 i = 0; i < TOKENS / COPY_TOKENS; i++) {
        // What is left in the place of a missing token reaches only products that are dropped.
        if (TOKENS == 16 && token + i * COPY_TOKENS >= count) break;
        start_copy(to + i * COPY_TOKENS * CHUNK_UNITS, from + sources.units[i]);
    }
}

// Finishes COUNT of the lane's tokens, from number FIRST on. All loads go first, or each would wait
// for the store before it.
template <u32 EPILOGUE, u32 FIRST, u32 COUNT, u32 TOKENS>
FN void finish_tokens(CONSTANT Args& args, Place at, Members members, u32 part, u32 first_tile,
                      THREAD const WarpSums<TOKENS>& sums) {
    u32 first_token = first_lane_token(at.lane);
    Target targets[COUNT];
    float weights[COUNT];
    UNROLL for (u32 i = 0; i < COUNT; i++) {
        u32 token = member(members, lane_token(first_token, FIRST + i));
        targets[i] = EPILOGUE == ROTATE ? target_of(args, token)
                                        : Target{part * args.tokens + token, 0, 0};
        weights[i] = EPILOGUE == GATE && members.list ? args.choices[token].weight : 1;
    }

    UNROLL for (u32 pair = 0; pair < LANE_ROW_PAIRS; pair++) {
        u32 row = lane_row(first_tile, pair, at.lane);
        if (row >= args.rows) break;

        f32x2 operands[COUNT];
        UNROLL for (u32 i = 0; i < COUNT; i++) {
            operands[i] = load_operand(args, EPILOGUE, targets[i].position, targets[i].token, row);
        }
        UNROLL for (u32 i = 0; i < COUNT; i++) {
            float even = lane_product(sums, pair, 0, FIRST + i);
            float odd = lane_product(sums, pair, 1, FIRST + i) * weights[i];
            if (lane_token(first_token, FIRST + i) < members.count) {
                finish(args, EPILOGUE, targets[i], row, f32x2{even, odd}, operands[i]);
            }
        }
    }
}

template <u32 EPILOGUE, u32 TOKENS>
FN void finish_warp(CONSTANT Args& args, Place at, Members members, u32 part, u32 first_tile,
                    THREAD const WarpSums<TOKENS>& sums) {
    // There are registers for the loads of 16 tokens.
    enum : u32 { ALL = TOKENS / TOKENS_PER_LANE_TOKEN, COUNT = ALL > 16 ? ALL / 2 : ALL };
    if (EPILOGUE == ADD || EPILOGUE == ROTATE) members.list = nullptr;

    finish_tokens<EPILOGUE, 0, COUNT>(args, at, members, part, first_tile, sums);
    if (COUNT < ALL) {
        finish_tokens<EPILOGUE, ALL - COUNT, COUNT>(args, at, members, part, first_tile, sums);
    }
}

// block_x counts blocks of tokens. block_y counts blocks of rows, for each part or expert in turn.
template <class P, u32 TOKENS>
FN void multiply_matrix(CONSTANT Args& args, Place at, SHARED MatrixScratch<TOKENS>& scratch) {
    enum : u32 {
        // A narrow block is alone in reading its weights, and does not hide their delay behind its
        // arithmetic. So it prefetches a few chunks.
        ONCE = TOKENS < 64,
        LOOKAHEAD = ONCE ? 2 : 0,
    };
    if (!args.admits_late) admit_next_kernel();

    u32 row_tiles = divide_up(args.rows, TILE_ROWS);
    u32 row_blocks = divide_up(row_tiles, BLOCK_TILES);
    u32 first_tile = at.block_y % row_blocks * BLOCK_TILES + at.warp * WARP_TILES;
    u32 part = args.members ? 0 : at.block_y / row_blocks;
    u32 expert = args.members ? at.block_y / row_blocks : 0;
    u32 begin = args.chunks * part / args.parts;
    u32 end = args.chunks * (part + 1) / args.parts;

    Members members = {nullptr, at.block_x * TOKENS, args.tokens};
    if (args.members) {
        await_previous_kernel();
        DEVICE const u32* list = expert_members(args, expert);
        members.list = list + 1;
        members.count = list[0];
    }
    if (members.first >= members.count) return;
    members.count -= members.first;

    // Weights do not depend on the previous kernel, so the first are fetched while it runs.
    u32 last_tile = (expert + 1) * row_tiles - 1;
    Band band = find_band<P>(args, expert * row_tiles + first_tile, last_tile, begin);
    Sources<TOKENS> sources = find_sources<TOKENS>(args, at, members);
    WarpSums<TOKENS> sums = {};
    WarpTiles<P> next = load_warp_tiles<P, ONCE>(band, at.lane);
    UNROLL for (u32 ahead = 1; ahead <= LOOKAHEAD; ahead++) {
        if (begin + ahead < end) prefetch_band<P>(band, ahead, at.lane);
    }
    await_previous_kernel();
    start_stage(args, at, sources, members.count, begin, scratch);

    KEEP_ROLLED for (u32 chunk = begin; chunk < end; chunk++) {
        WarpTiles<P> weights = next;
        await_copies();
        barrier();
        if (chunk + 1 < end) {
            step_band<P>(band);
            start_stage(args, at, sources, members.count, chunk + 1, scratch);
            next = load_warp_tiles<P, ONCE>(band, at.lane);
            if (ONCE && chunk + 1 + LOOKAHEAD < end) prefetch_band<P>(band, LOOKAHEAD, at.lane);
        }
        multiply_chunk(weights, scratch.stages[chunk % 2], sums, at.lane);
    }
    if (args.admits_late) admit_next_kernel();

    if (args.epilogue == ADD) finish_warp<ADD>(args, at, members, 0, first_tile, sums);
    if (args.epilogue == ROTATE) finish_warp<ROTATE>(args, at, members, 0, first_tile, sums);
    if (args.epilogue == GATE) finish_warp<GATE>(args, at, members, 0, first_tile, sums);
    if (args.epilogue == STORE) finish_warp<STORE>(args, at, members, part, first_tile, sums);
}
