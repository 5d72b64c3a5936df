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

struct WarpBands {
    DEVICE const u32* bands[WARP_TILES];
};

// Past the last tile a warp repeats it, and later drops the result.
template <class P>
FN WarpBands find_bands(CONSTANT Args& args, u32 first_tile, u32 last_tile) {
    WarpBands found;
    UNROLL for (u32 i = 0; i < WARP_TILES; i++) {
        found.bands[i] = band_address<P>(args, smaller(first_tile + i, last_tile));
    }
    return found;
}
