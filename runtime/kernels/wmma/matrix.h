// A warp's part of the matrix kernel, in the layout of multiply_squares.
//
// Lanes j and 16 + j take rows 2j and 2j + 1 of the warp's 32. The even rows make one right operand
// and the odd rows another, so a lane ends with both rows of a pair, as the epilogue needs. The
// tokens are the left operand.
#pragma once

#include "../warp_tiles.h"

// A lane ends with one pair of rows, for every second token.
enum : u32 { LANE_ROW_PAIRS = 1, TOKENS_PER_LANE_TOKEN = 2, FEWEST_TOKENS = 16 };

// Where a unit lies in a stage. The swizzle spreads the same unit of eight tokens over all banks.
FN u32 staged_index(u32 token, u32 unit) { return token * CHUNK_UNITS + (unit ^ (token % 8)); }

// A unit of the lane's token in a square. The swizzle repeats every eight tokens and eight units,
// so the rest of the address is a constant, which spares registers.
FN u32x4 staged_unit(const u32x4* stage, u32 square, u32 unit, u32 lane) {
    const u32x4* swizzled = stage + staged_index(lane % 16, unit % 8);
    return swizzled[16 * square * CHUNK_UNITS + unit / 8 * 8];
}

// A chunk has four groups of columns. Lane 16h + j loads groups 2h and 2h + 1 of its rows.
template <class P, bool ONCE>
FN WarpTiles<P> load_warp_tiles(CONSTANT Args& args, WarpBands rows, u32 chunk, u32 lane) {
    const u32* band = lane % 16 < 8 ? rows.bands[0] : rows.bands[1];
    u32 first_owner = lane % 8 * 4 + lane / 16 * 2;

    WarpTiles<P> loaded;
    UNROLL for (u32 i = 0; i < WARP_TILES; i++) {
        loaded.tiles[i] = load_tile<P, ONCE>(args, band, 0, chunk, first_owner + i);
    }
    return loaded;
}

// Gives a group to both lanes that take its rows. It is still packed, which spares shuffles.
template <class P>
FN Tile<P> broadcast_group(const WarpTiles<P>& weights, u32 group, u32 lane) {
    u32 loader = group / 2 * 16 + lane % 16;
    Tile<P> tile = weights.tiles[0];
    UNROLL for (u32 word = 0; word < P::WORDS; word++) {
        tile.words[word] = shuffle(weights.tiles[group % 2].words[word], loader);
    }
    return tile;
}

// The first or second 16 weights of a row's group, as f16.
template <class P>
FN SquareRow sixteen_halves(const Tile<P>& tile, u32 row, u32 part) {
    SquareRow halves;
    UNROLL for (u32 unit = 0; unit < 2; unit++) {
        u32x2 first = four_halves(tile, row, 4 * part + 2 * unit);
        u32x2 second = four_halves(tile, row, 4 * part + 2 * unit + 1);
        halves.units[unit] = u32x4{first[0], first[1], second[0], second[1]};
    }
    return halves;
}

// [even or odd rows][token square], where a token square is the 16 tokens of one left operand.
template <u32 TOKENS>
struct WarpSums {
    f32x8 squares[2][TOKENS / 16];
};

template <class P, u32 TOKENS>
FN void multiply_chunk(const WarpTiles<P>& weights, const u32x4* stage, WarpSums<TOKENS>& sums,
                       u32 lane) {
    UNROLL for (u32 group = 0; group < 4; group++) {
        Tile<P> tile = broadcast_group(weights, group, lane);

        UNROLL for (u32 part = 0; part < 2; part++) {
            SquareRow even = sixteen_halves(tile, 0, part);
            SquareRow odd = sixteen_halves(tile, 1, part);
            u32 unit = 4 * group + 2 * part;

            UNROLL for (u32 square = 0; square < TOKENS / 16; square++) {
                SquareRow activations = {{staged_unit(stage, square, unit, lane),
                                          staged_unit(stage, square, unit + 1, lane)}};
                multiply_squares(activations, even, sums.squares[0][square]);
                multiply_squares(activations, odd, sums.squares[1][square]);
            }
        }
    }
}

template <class P, u32 TOKENS>
FN void complete_sums(WarpSums<TOKENS>&) {}

// The even row of the lane's pair.
FN u32 lane_row(u32 first_tile, u32, u32 lane) { return first_tile * TILE_ROWS + lane % 16 * 2; }

FN u32 first_lane_token(u32 lane) { return lane / 16; }
FN u32 lane_token(u32 first_token, u32 i) { return first_token + 2 * i; }

// The product of row 0 or 1 of the pair with the lane's token i.
template <u32 TOKENS>
FN float lane_product(const WarpSums<TOKENS>& sums, u32, u32 row, u32 i) {
    return sums.squares[row][i / 8][i % 8];
}
