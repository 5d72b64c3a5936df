// A matrix times a batch of tokens, on the matrix units: nearly all the time of reading a prompt.
//
// A block takes 64 tokens by 128 rows. The activations pass through shared memory a chunk at a time. Each warp has
// rows of its own, so its weights go straight from memory to registers, and become f16 there.
#pragma once

#include "epilogue.h"
#include "packing.h"

enum : u32 {
    MATRIX_WARPS = 4,
    WARP_TILES = 2,
    BLOCK_TOKENS = 64,
    EIGHTS = BLOCK_TOKENS / 8,
    // A unit is 16 bytes: eight activations.
    CHUNK_UNITS = CHUNK / 8,
};

// One chunk is multiplied while the next arrives.
struct MatrixScratch {
    u32x4 stages[2][BLOCK_TOKENS * CHUNK_UNITS];
};

// Where a unit lies in a stage. The shuffled order keeps both the writes and the reads free of bank conflicts.
FN u32 staged_index(u32 token, u32 unit) { return token * CHUNK_UNITS + (unit ^ unit / 8 * 2 ^ token % 2); }

FN void start_stage(CONSTANT Args& a, Place at, u32 chunk, SHARED u32x4* stage) {
    u32 index = 32 * at.warp + at.lane, unit = index % CHUNK_UNITS, token = index / CHUNK_UNITS;
    u32 stride = a.chunks * CHUNK_UNITS, step = 32 * MATRIX_WARPS / CHUNK_UNITS;
    DEVICE const u32x4* from =
        (DEVICE const u32x4*)a.input + ((at.block_x * BLOCK_TOKENS + token) * stride + chunk * CHUNK_UNITS + unit);
    UNROLL for (u32 i = 0; i < BLOCK_TOKENS / (32 * MATRIX_WARPS / CHUNK_UNITS); i++) {
        start_copy(stage + staged_index(token, unit) + i * step * CHUNK_UNITS, from + i * step * stride);
    }
}

template <class P>
struct WarpTiles {
    Tile<P> tiles[WARP_TILES];
};

// Past the matrix's end a warp repeats the last tile, and drops the result.
template <class P>
FN WarpTiles<P> load_warp_tiles(CONSTANT Args& a, u32 first_tile, u32 chunk, u32 lane) {
    WarpTiles<P> loaded;
    UNROLL for (u32 i = 0; i < WARP_TILES; i++) {
        u32 tile = smaller(first_tile + i, (a.rows - 1) / TILE_ROWS);
        loaded.tiles[i] = load_tile<P, false>(tile_address<P>(a, tile, chunk), lane);
    }
    return loaded;
}

// [row tile][eight tokens], in the order of multiply_tiles: a lane has two tokens of its even row, then of its odd one.
struct WarpSums {
    f32x4 at[WARP_TILES * EIGHTS];
};

template <class P>
FN void multiply_chunk(THREAD const WarpTiles<P>& weights, SHARED const u32x4* stage, THREAD WarpSums& sums, u32 lane) {
    UNROLL for (u32 unit = 0; unit < 4; unit++) {
        u32x2 right[2][EIGHTS];
        UNROLL for (u32 eight = 0; eight < EIGHTS; eight++) {
            u32x4 staged = stage[staged_index(lane / 4, lane % 4 * 4 + unit) + 8 * eight * CHUNK_UNITS];
            right[0][eight] = u32x2{staged[0], staged[1]};
            right[1][eight] = u32x2{staged[2], staged[3]};
        }
        UNROLL for (u32 i = 0; i < 2; i++) {
            u32x4 left[WARP_TILES];
            UNROLL for (u32 tile = 0; tile < WARP_TILES; tile++) {
                u32x2 even = four_halves(weights.tiles[tile], 0, 2 * unit + i);
                u32x2 odd = four_halves(weights.tiles[tile], 1, 2 * unit + i);
                left[tile] = u32x4{even[0], odd[0], even[1], odd[1]};
            }
            multiply_tiles<WARP_TILES, EIGHTS>(left, right[i], sums.at, lane);
        }
    }
}

template <u32 EPILOGUE>
FN void finish_warp(CONSTANT Args& a, Place at, u32 first_tile, THREAD const WarpSums& sums) {
    u32 position = *a.position, first_token = at.block_x * BLOCK_TOKENS + at.lane % 4 * 2;
    UNROLL for (u32 tile = 0; tile < WARP_TILES; tile++) {
        u32 row = (first_tile + tile) * TILE_ROWS + at.lane / 4 * 2;
        if (row >= a.rows) break;
        // All loads go first, or each would wait for the store before it.
        f32x2 operands[2 * EIGHTS];
        UNROLL for (u32 i = 0; i < 2 * EIGHTS; i++) {
            u32 token = smaller(first_token + i / 2 * 8 + i % 2, a.tokens - 1);
            operands[i] = load_operand(a, EPILOGUE, position, token, row);
        }
        UNROLL for (u32 i = 0; i < 2 * EIGHTS; i++) {
            u32 token = first_token + i / 2 * 8 + i % 2;
            f32x4 four = sums.at[tile * EIGHTS + i / 2];
            f32x2 pair = {four[i % 2], four[2 + i % 2]};
            if (token < a.tokens) finish(a, EPILOGUE, position, token, row, pair, operands[i]);
        }
    }
}

// The host starts this kernel only when its predecessor has finished.
template <class P>
FN void multiply_matrix(CONSTANT Args& a, Place at, SHARED MatrixScratch& scratch) {
    admit_next_kernel();
    u32 first_tile = (at.block_y * MATRIX_WARPS + at.warp) * WARP_TILES;
    WarpTiles<P> next = load_warp_tiles<P>(a, first_tile, 0, at.lane);
    start_stage(a, at, 0, scratch.stages[0]);

    WarpSums sums = {};
    for (u32 chunk = 0; chunk < a.chunks; chunk++) {
        WarpTiles<P> weights = next;
        await_copies();
        barrier();
        if (chunk + 1 < a.chunks) {
            start_stage(a, at, chunk + 1, scratch.stages[(chunk + 1) % 2]);
            next = load_warp_tiles<P>(a, first_tile, chunk + 1, at.lane);
        }
        multiply_chunk(weights, scratch.stages[chunk % 2], sums, at.lane);
    }

    if (a.epilogue == ADD) finish_warp<ADD>(a, at, first_tile, sums);
    if (a.epilogue == ROTATE) finish_warp<ROTATE>(a, at, first_tile, sums);
    if (a.epilogue == GATE) finish_warp<GATE>(a, at, first_tile, sums);
    if (a.epilogue == LOGITS) finish_warp<LOGITS>(a, at, first_tile, sums);
}
