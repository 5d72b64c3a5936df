// A matrix times a batch of tokens, on the matrix units. This is nearly all the time of reading a
// prompt, and of decoding for several sequences.
//
// A block takes TOKENS tokens by a few row tiles. The activations pass through shared memory in
// stages. Each warp has rows of its own, so its weights go straight from memory to registers, and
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

// The sizes of the kernel for blocks of this many tokens.
template <class P, u32 tokens>
struct Form {
    enum : u32 {
        // The matrix unit may have to multiply more.
        TOKENS = tokens < FEWEST_TOKENS ? u32(FEWEST_TOKENS) : tokens,
        // A narrow block is alone in reading its weights, and has too little arithmetic to hide
        // their delay. So it has a core to itself, and several chunks in flight.
        IS_NARROW = tokens < 64,
        WARPS = IS_NARROW ? 8 : 4,
        STAGE_CHUNKS = !IS_NARROW || P::BITS == 16 ? 1 : tokens == 32 || P::BITS > 4 ? 2 : 3,
        // The tokens whose chunk a block copies at once, with a unit for each thread.
        COPY_TOKENS = LANES * WARPS / CHUNK_UNITS,
        COPIES = (TOKENS + COPY_TOKENS - 1) / COPY_TOKENS,
    };
};

// One stage is multiplied while the next arrives.
template <class F>
struct MatrixScratch {
    u32x4 stages[2][F::STAGE_CHUNKS][F::TOKENS * CHUNK_UNITS];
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
template <class F>
struct Sources {
    u32 units[F::COPIES];
};

template <class F>
FN Sources<F> find_sources(CONSTANT Args& args, Place at, Members members) {
    Sources<F> sources;
    UNROLL for (u32 i = 0; i < F::COPIES; i++) {
        u32 token = member(members, thread_index(at) / CHUNK_UNITS + i * F::COPY_TOKENS);
        // All of a token's experts take the same input to their gates.
        if (members.list && args.epilogue == GATE) token %= args.tokens;
        // Without the shuffle, ptxas would finish this only once the first weights have arrived.
        token = shuffle(token, at.lane);
        sources.units[i] = token * args.chunks * CHUNK_UNITS + thread_index(at) % CHUNK_UNITS;
    }
    return sources;
}

// Starts copying one chunk of the block's `count` tokens into its place in a stage.
template <class F>
FN void start_chunk(CONSTANT Args& args, Place at, THREAD const Sources<F>& sources, u32 count,
                    u32 chunk, SHARED u32x4* staged) {
    u32 token = thread_index(at) / CHUNK_UNITS;
    // What is left in the place of a missing token reaches only products that are dropped.
    if (F::COPIES == 1 && token >= count) return;

    SHARED u32x4* to = staged + staged_index(token, thread_index(at) % CHUNK_UNITS);
    DEVICE const u32x4* from = (DEVICE const u32x4*)args.input + chunk * CHUNK_UNITS;
    UNROLL for (u32 i = 0; i < F::COPIES; i++) {
        start_copy(to + i * F::COPY_TOKENS * CHUNK_UNITS, from + sources.units[i]);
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
template <class P, u32 BLOCK_TOKENS>
FN void multiply_matrix(CONSTANT Args& args, Place at,
                        SHARED MatrixScratch<Form<P, BLOCK_TOKENS>>& scratch) {
    typedef Form<P, BLOCK_TOKENS> F;
    enum : u32 { DEPTH = F::STAGE_CHUNKS, ONCE = F::IS_NARROW };
    // Wide blocks that started early would crowd onto the cores that have room.
    if (F::IS_NARROW) admit_next_kernel();

    u32 row_tiles = divide_up(args.rows, TILE_ROWS);
    u32 row_blocks = small_quotient(row_tiles + args.block_tiles - 1, args.block_tiles);
    u32 turn = small_quotient(at.block_y, row_blocks);
    u32 first_tile = (at.block_y - turn * row_blocks) * args.block_tiles + at.warp * WARP_TILES;
    u32 part = args.members ? 0 : turn;
    u32 expert = args.members ? turn : 0;
    u32 begin = small_quotient(args.chunks * part, args.parts);
    u32 end = small_quotient(args.chunks * (part + 1), args.parts);
    // The other warps only help to copy the activations.
    bool has_rows = !F::IS_NARROW || at.warp * WARP_TILES < args.block_tiles;

    Members members = {nullptr, at.block_x * BLOCK_TOKENS, args.tokens};
    if (args.members) {
        await_previous_kernel();
        DEVICE const u32* list = expert_members(args, expert);
        members.list = list + 1;
        members.count = list[0];
    }
    if (members.first >= members.count) return;
    members.count = smaller(members.count - members.first, BLOCK_TOKENS);
    Sources<F> sources = find_sources<F>(args, at, members);

    u32 last_tile = (expert + 1) * row_tiles - 1;
    WarpBands rows = find_bands<P>(args, expert * row_tiles + first_tile, last_tile);

    // Each round requests a whole stage, and multiplies the one before. On NVIDIA, waiting for one
    // load waits for all, so a load before the loop or between products would stall every round.
    WarpSums<F::TOKENS> sums = {};
    WarpTiles<P> weights[DEPTH] = {};
    KEEP_ROLLED for (u32 first = begin, stage = 0;; first += DEPTH, stage ^= 1) {
        WarpTiles<P> next[DEPTH];
        if (first < end && has_rows) {
            UNROLL for (u32 i = 0; i < DEPTH; i++) {
                u32 chunk = smaller(first + i, end - 1);
                next[i] = load_warp_tiles<P, ONCE>(args, rows, chunk, at.lane);
            }
        }
        // Weights do not depend on the previous kernel, so the first are fetched while it runs.
        if (first == begin) await_previous_kernel();
        UNROLL for (u32 i = 0; i < DEPTH; i++) {
            if (first + i >= end) continue;
            start_chunk(args, at, sources, members.count, first + i, scratch.stages[stage][i]);
        }

        if (first > begin && has_rows) {
            UNROLL for (u32 i = 0; i < DEPTH; i++) {
                if (i > 0 && first - DEPTH + i >= end) break;
                multiply_chunk(weights[i], scratch.stages[stage ^ 1][i], sums, at.lane);
            }
        }
        if (first >= end) break;

        if (has_rows) {
            UNROLL for (u32 i = 0; i < DEPTH; i++) weights[i] = next[i];
        }
        await_copies();
        barrier();
    }
    complete_sums<P>(sums);
    if (F::IS_NARROW) prefetch_upcoming(args, 0, at.block_y * F::WARPS + at.warp, at.lane);
    if (!F::IS_NARROW) admit_next_kernel();
    if (!has_rows) return;

    if (args.epilogue == ADD) finish_warp<ADD>(args, at, members, 0, first_tile, sums);
    if (args.epilogue == ROTATE) finish_warp<ROTATE>(args, at, members, 0, first_tile, sums);
    if (args.epilogue == GATE) finish_warp<GATE>(args, at, members, 0, first_tile, sums);
    if (args.epilogue == STORE) finish_warp<STORE>(args, at, members, part, first_tile, sums);
}
