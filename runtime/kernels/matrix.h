// A matrix times a batch of tokens, on the matrix units. This is nearly all the time of reading a
// prompt.
//
// A block takes 64 tokens by 128 rows. The activations pass through shared memory a chunk at a
// time. Each warp has rows of its own, so its weights go straight from memory to registers, and
// become f16 there.
#pragma once

#include "epilogue.h"
#include "packing.h"

enum : u32 {
    MATRIX_WARPS = 4,
    // The row tiles that a warp takes.
    WARP_TILES = 2,
    BLOCK_TOKENS = 64,
    // A token tile is the eight tokens of one right tile of multiply_tiles.
    TOKEN_TILES = BLOCK_TOKENS / 8,
    // A unit is 16 bytes: eight activations.
    CHUNK_UNITS = CHUNK / 8,
    // The tokens whose chunk a block copies at once, with a unit for each thread.
    COPY_TOKENS = LANES * MATRIX_WARPS / CHUNK_UNITS,
};

// One chunk is multiplied while the next arrives.
struct MatrixScratch {
    u32x4 stages[2][BLOCK_TOKENS * CHUNK_UNITS];
};

// Where a unit lies in a stage. The swizzle keeps both writes and reads free of bank conflicts.
FN u32 staged_index(u32 token, u32 unit) {
    return token * CHUNK_UNITS + (unit ^ (unit / 8 * 2) ^ (token % 2));
}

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

template <class P>
struct WarpTiles {
    Tile<P> tiles[WARP_TILES];
};

// Past the matrix's end a warp repeats the last tile, and later drops the result.
template <class P>
FN WarpTiles<P> load_warp_tiles(CONSTANT Args& args, u32 first_tile, u32 chunk, u32 lane) {
    WarpTiles<P> loaded;
    UNROLL for (u32 i = 0; i < WARP_TILES; i++) {
        u32 tile = smaller(first_tile + i, (args.rows - 1) / TILE_ROWS);
        loaded.tiles[i] = load_tile<P, false>(tile_address<P>(args, tile, chunk), lane);
    }
    return loaded;
}

// [row tile][token tile], as multiply_tiles leaves them. In each, a lane has two tokens of its even
// row, and then the same two of its odd row.
struct WarpSums {
    f32x4 tiles[WARP_TILES * TOKEN_TILES];
};

template <class P>
FN void multiply_chunk(THREAD const WarpTiles<P>& weights, SHARED const u32x4* stage,
                       THREAD WarpSums& sums, u32 lane) {
    // A lane's group is four units, and each unit feeds two products.
    UNROLL for (u32 unit = 0; unit < 4; unit++) {
        u32x2 right[2][TOKEN_TILES];
        UNROLL for (u32 tile = 0; tile < TOKEN_TILES; tile++) {
            u32 in_first_tile = staged_index(lane / 4, lane % 4 * 4 + unit);
            u32x4 staged = stage[in_first_tile + 8 * tile * CHUNK_UNITS];
            right[0][tile] = u32x2{staged[0], staged[1]};
            right[1][tile] = u32x2{staged[2], staged[3]};
        }

        UNROLL for (u32 i = 0; i < 2; i++) {
            u32x4 left[WARP_TILES];
            UNROLL for (u32 tile = 0; tile < WARP_TILES; tile++) {
                u32x2 even = four_halves(weights.tiles[tile], 0, 2 * unit + i);
                u32x2 odd = four_halves(weights.tiles[tile], 1, 2 * unit + i);
                left[tile] = u32x4{even[0], odd[0], even[1], odd[1]};
            }
            multiply_tiles<WARP_TILES, TOKEN_TILES>(left, right[i], sums.tiles, lane);
        }
    }
}

// A lane has two adjacent tokens in each token tile.
template <u32 EPILOGUE>
FN void finish_warp(CONSTANT Args& args, Place at, u32 first_tile, THREAD const WarpSums& sums) {
    u32 position = *args.position;
    u32 first_token = at.block_x * BLOCK_TOKENS + at.lane % 4 * 2;
    UNROLL for (u32 tile = 0; tile < WARP_TILES; tile++) {
        u32 row = (first_tile + tile) * TILE_ROWS + at.lane / 4 * 2;
        if (row >= args.rows) break;

        // All loads go first, or each would wait for the store before it.
        f32x2 operands[2 * TOKEN_TILES];
        UNROLL for (u32 i = 0; i < 2 * TOKEN_TILES; i++) {
            u32 token = smaller(first_token + i / 2 * 8 + i % 2, args.tokens - 1);
            operands[i] = load_operand(args, EPILOGUE, position, token, row);
        }

        UNROLL for (u32 i = 0; i < 2 * TOKEN_TILES; i++) {
            u32 token = first_token + i / 2 * 8 + i % 2;
            f32x4 four = sums.tiles[tile * TOKEN_TILES + i / 2];
            f32x2 pair = {four[i % 2], four[2 + i % 2]};
            if (token < args.tokens) {
                finish(args, EPILOGUE, position, token, row, pair, operands[i]);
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
