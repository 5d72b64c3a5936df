// A warp's part of the matrix kernel, in the layout of multiply_tiles. The weights are the left
// operand, and each lane multiplies the words that it owns.
#pragma once

#include "../warp_tiles.h"

// A lane ends with a pair of rows in each row tile, for two adjacent tokens of every eight.
enum : u32 { LANE_ROW_PAIRS = WARP_TILES, TOKENS_PER_LANE_TOKEN = 4, FEWEST_TOKENS = 8 };

// Where a unit lies in a stage. The swizzle keeps both writes and reads free of bank conflicts.
FN u32 staged_index(u32 token, u32 unit) {
    return token * CHUNK_UNITS + (unit ^ (unit / 8 * 2) ^ (token % 2));
}

template <class P, bool ONCE>
FN WarpTiles<P> load_warp_tiles(CONSTANT Args& args, WarpBands rows, u32 chunk, u32 lane) {
    WarpTiles<P> loaded;
    UNROLL for (u32 i = 0; i < WARP_TILES; i++) {
        loaded.tiles[i] = load_tile<P, ONCE>(args, rows.bands[i], 0, chunk, lane);
    }
    return loaded;
}

// [row tile][token tile], as multiply_tiles leaves them. A token tile is eight tokens. In each, a
// lane has two tokens of its even row, and then the same two of its odd row.
template <u32 TOKENS>
struct WarpSums {
    f32x4 tiles[WARP_TILES * TOKENS / 8];
};

// Where arithmetic keeps subnormal f16, Q4K has a faster way to the matrix unit.
template <class P>
FN bool is_shrunk() {
    return P::HAS_BLOCKS && KEEPS_SUBNORMALS;
}

template <class P>
FN u32x2 four_weights(THREAD const Tile<P>& tile, u32 row, u32 i) {
    return is_shrunk<P>() ? four_shrunk_halves(tile, row, i) : four_halves(tile, row, i);
}

template <class P, u32 TOKENS>
FN void multiply_chunk(THREAD const WarpTiles<P>& weights, SHARED const u32x4* stage,
                       THREAD WarpSums<TOKENS>& sums, u32 lane) {
    enum : u32 { TOKEN_TILES = TOKENS / 8 };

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
                u32x2 even = four_weights(weights.tiles[tile], 0, 2 * unit + i);
                u32x2 odd = four_weights(weights.tiles[tile], 1, 2 * unit + i);
                left[tile] = u32x4{even[0], odd[0], even[1], odd[1]};
            }
            multiply_tiles<WARP_TILES, TOKEN_TILES>(left, right[i], sums.tiles, lane);
        }
    }
}

// Follows the last chunk.
template <class P, u32 TOKENS>
FN void complete_sums(THREAD WarpSums<TOKENS>& sums) {
    if (!is_shrunk<P>()) return;
    UNROLL for (u32 i = 0; i < WARP_TILES * TOKENS / 8; i++) {
        sums.tiles[i] = sums.tiles[i] * float(1 << SHRINKAGE);
    }
}

// The even row of one of the lane's pairs.
FN u32 lane_row(u32 first_tile, u32 pair, u32 lane) {
    return (first_tile + pair) * TILE_ROWS + lane / 4 * 2;
}

FN u32 first_lane_token(u32 lane) { return lane % 4 * 2; }
FN u32 lane_token(u32 first_token, u32 i) { return first_token + i / 2 * 8 + i % 2; }

// The product of row 0 or 1 of a pair with the lane's token i.
template <u32 TOKENS>
FN float lane_product(THREAD const WarpSums<TOKENS>& sums, u32 pair, u32 row, u32 i) {
    f32x4 four = sums.tiles[pair * TOKENS / 8 + i / 2];
    return four[2 * row + i % 2];
}
