// What the two layouts of the matrix kernel have in common.
#pragma once

#include "packing.h"

enum : u32 {
    // The row tiles that a warp takes.
    WARP_TILES = 2,
    BLOCK_TOKENS = 64,
    // A unit is 16 bytes: eight activations.
    CHUNK_UNITS = CHUNK / 8,
};

// A lane's share of one chunk of its warp's rows.
template <class P>
struct WarpTiles {
    Tile<P> tiles[WARP_TILES];
};

// Loads what the lane `owner` owns of a tile. Past the matrix's end a warp repeats the last tile,
// and later drops the result.
template <class P>
FN Tile<P> load_share(CONSTANT Args& args, u32 row_tile, u32 chunk, u32 owner) {
    u32 tile = smaller(row_tile, (args.rows - 1) / TILE_ROWS);
    return load_tile<P, false>(tile_address<P>(args, tile, chunk), owner);
}
