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

// A warp's row tiles. Past the matrix's end it repeats the last tile, and later drops the result.
struct Band {
    u32 first_tile, last_tile;
};

template <class P>
FN DEVICE const u32* band_address(CONSTANT Args& args, Band band, u32 tile, u32 chunk) {
    return tile_address<P>(args, smaller(band.first_tile + tile, band.last_tile), chunk);
}
