// What the two layouts of the matrix kernel have in common.
#pragma once

#include "packing.h"

enum : u32 {
    // The row tiles that a warp takes.
    WARP_TILES = 2,
    // A unit is 16 bytes: eight activations.
    CHUNK_UNITS = CHUNK / 8,
};

// A lane's share of one chunk of its warp's rows.
template <class P>
struct WarpTiles {
    Tile<P> tiles[WARP_TILES];
};

// Where each of a warp's row tiles has the chunk that comes next.
struct Band {
    DEVICE const u32* tiles[WARP_TILES];
};

// Past the last tile a warp repeats it, and later drops the result.
template <class P>
FN Band find_band(CONSTANT Args& args, u32 first_tile, u32 last_tile, u32 chunk) {
    Band band;
    UNROLL for (u32 i = 0; i < WARP_TILES; i++) {
        band.tiles[i] = tile_address<P>(args, smaller(first_tile + i, last_tile), chunk);
    }
    return band;
}

template <class P>
FN void step_band(THREAD Band& band) {
    UNROLL for (u32 i = 0; i < WARP_TILES; i++) band.tiles[i] += LANES * P::WORDS;
}

template <class P>
FN void prefetch_band(Band band, u32 chunks_ahead, u32 lane) {
    UNROLL for (u32 i = 0; i < WARP_TILES; i++) {
        prefetch_tile<P>(band.tiles[i] + chunks_ahead * LANES * P::WORDS, lane);
    }
}
