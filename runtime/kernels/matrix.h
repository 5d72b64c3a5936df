// A matrix times a batch of tokens, on the matrix units. This is nearly all the time of reading a
// prompt.
//
// A block takes 64 tokens by 128 rows. The activations pass through shared memory a chunk at a
// time. Each warp has rows of its own, so its weights go straight from memory to registers, and
// become f16 there. Which lane holds what depends on the matrix unit: see mma/ and wmma/.
#pragma once

#include "epilogue.h"

#ifdef HAS_WMMA
#include "wmma/matrix.h"
#else
#include "mma/matrix.h"
#endif

enum : u32 {
    MATRIX_WARPS = 4,
    // The tokens whose chunk a block copies at once, with a unit for each thread.
    COPY_TOKENS = LANES * MATRIX_WARPS / CHUNK_UNITS,
};

// One chunk is multiplied while the next arrives.
struct MatrixScratch {
    u32x4 stages[2][BLOCK_TOKENS * CHUNK_UNITS];
};

// Starts copying one chunk of the block's tokens into `stage`.
FN void start_stage(CONSTANT Args& args, Place at, u32 chunk, SHARED u32x4* stage) {
    u32 index = thread_index(at);
    u32 unit = index % CHUNK_UNITS;
    u32 token = index / CHUNK_UNITS;
    u32 stride = args.chunks * CHUNK_UNITS;

    DEVICE const u32x4* input = (DEVICE const u32x4*)args.input;
    u32 batch_token = at.block_x * BLOCK_TOKENS + token;
    DEVICE const u32x4* from = input + (batch_token * stride + chunk * CHUNK_UNITS + unit);
    UNROLL for (u32 i = 0; i < BLOCK_TOKENS / COPY_TOKENS; i++) {
        SHARED u32x4* to = stage + staged_index(token, unit) + i * COPY_TOKENS * CHUNK_UNITS;
        start_copy(to, from + i * COPY_TOKENS * stride);
    }
}

template <u32 EPILOGUE>
FN void finish_warp(CONSTANT Args& args, Place at, u32 first_tile, THREAD const WarpSums& sums) {
    u32 position = *args.position;
    u32 first_token = at.block_x * BLOCK_TOKENS + first_lane_token(at.lane);
    UNROLL for (u32 pair = 0; pair < LANE_ROW_PAIRS; pair++) {
        u32 row = lane_row(first_tile, pair, at.lane);
        if (row >= args.rows) break;

        // All loads go first, or each would wait for the store before it.
        f32x2 operands[LANE_TOKENS];
        UNROLL for (u32 i = 0; i < LANE_TOKENS; i++) {
            u32 token = smaller(lane_token(first_token, i), args.tokens - 1);
            operands[i] = load_operand(args, EPILOGUE, position, token, row);
        }

        UNROLL for (u32 i = 0; i < LANE_TOKENS; i++) {
            u32 token = lane_token(first_token, i);
            f32x2 products = {lane_product(sums, pair, 0, i), lane_product(sums, pair, 1, i)};
            if (token < args.tokens) {
                finish(args, EPILOGUE, position, token, row, products, operands[i]);
            }
        }
    }
}

// This kernel need not await its predecessor: the host starts it only when that has finished.
template <class P>
FN void multiply_matrix(CONSTANT Args& args, Place at, SHARED MatrixScratch& scratch) {
    admit_next_kernel();
    u32 first_tile = (at.block_y * MATRIX_WARPS + at.warp) * WARP_TILES;
    WarpTiles<P> next = load_warp_tiles<P>(args, first_tile, 0, at.lane);
    start_stage(args, at, 0, scratch.stages[0]);

    WarpSums sums = {};
    for (u32 chunk = 0; chunk < args.chunks; chunk++) {
        WarpTiles<P> weights = next;
        await_copies();
        barrier();
        if (chunk + 1 < args.chunks) {
            start_stage(args, at, chunk + 1, scratch.stages[(chunk + 1) % 2]);
            next = load_warp_tiles<P>(args, first_tile, chunk + 1, at.lane);
        }
        multiply_chunk(weights, scratch.stages[chunk % 2], sums, at.lane);
    }

    if (args.epilogue == ADD) finish_warp<ADD>(args, at, first_tile, sums);
    if (args.epilogue == ROTATE) finish_warp<ROTATE>(args, at, first_tile, sums);
    if (args.epilogue == GATE) finish_warp<GATE>(args, at, first_tile, sums);
    if (args.epilogue == LOGITS) finish_warp<LOGITS>(args, at, first_tile, sums);
}
