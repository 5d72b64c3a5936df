// A warp's part of attention, in the layout of multiply_tiles. The queries are the left operand.
#pragma once

#include "../key_blocks.h"

enum : u32 { LANE_SIDES = 2 };

// A warp's state for 16 rows. Lane 4g + t has a quarter of rows g and g + 8: its sides 0 and 1.
template <u32 SIZE>
struct Attention {
    u32x4 query[SIZE / 16];
    u32 last_key[2];                      // the last position that the row may see
    f32x4 sums[Head<SIZE>::COLUMNS / 8];  // of the weighted values
    float peak[2];                        // the largest score so far, times log₂e
    float total[2];                       // this lane's share of the sum of the weights
};

template <u32 SIZE>
FN void load_query(THREAD Attention<SIZE>& state, u32 side, DEVICE const u16* query, u32 last_key,
                   u32 lane) {
    UNROLL for (u32 part = 0; part < SIZE / 32; part++) {
        u32x4 eight = ((DEVICE const u32x4*)query)[4 * part + lane % 4];
        UNROLL for (u32 i = 0; i < 4; i++) {
            state.query[2 * part + i / 2][i % 2 * 2 + side] = eight[i];
        }
    }
    state.last_key[side] = last_key;
    state.peak[side] = VERY_LOW;
}

// A lane's 16-byte loads. Each feeds two products, whose right tiles are `parts[0]` and `parts[1]`.
template <u32 COUNT>
struct RightTiles {
    u32x2 parts[2][COUNT];
};

template <u32 COUNT, bool ONCE>
FN RightTiles<COUNT> load_right_tiles(DEVICE const u32x4* from, u32 stride) {
    RightTiles<COUNT> tiles;
    UNROLL for (u32 i = 0; i < COUNT; i++) {
        u32x4 eight = ONCE ? load_once(from + i * stride) : from[i * stride];
        tiles.parts[0][i] = u32x2{eight[0], eight[1]};
        tiles.parts[1][i] = u32x2{eight[2], eight[3]};
    }
    return tiles;
}

// Adds one block of keys and values to `state`. Until a row has seen a key its sums mean nothing,
// and the first key that it sees fades them to zero.
template <u32 SIZE, u32 SIDES>
FN void attend_block(CONSTANT Args& args, THREAD Attention<SIZE>& state, Head<SIZE> head, u32 block,
                     u32 lane) {
    enum : u32 { COLUMN_TILES = Head<SIZE>::COLUMNS / 8 };
    DEVICE const u32x4* keys = (DEVICE const u32x4*)(head.keys + block * KEY_BLOCK * SIZE);
    DEVICE const u32x4* values = (DEVICE const u32x4*)(head.values + block * KEY_BLOCK * SIZE);

    // For a single token, nothing else reads these values, and little work hides their delay.
    RightTiles<COLUMN_TILES> value_tiles;
    if (SIDES == 1) {
        value_tiles = load_right_tiles<COLUMN_TILES, true>(values + lane, LANES);
        // There are no registers for the keys of a larger head beside these.
        if (SIZE <= 128) start_loads();
    }

    // scores = query × keys. The keys are dealt to the four products so that lane 4g + t ends with
    // the scores of keys 8t to 8t + 7.
    u32 first_key = lane / 8 * 8 + lane / 4 % 2;
    keys += first_key * (SIZE / 8) + lane % 4;
    f32x4 scores[4] = {};
    UNROLL for (u32 part = 0; part < SIZE / 32; part++) {
        RightTiles<4> key_tiles = load_right_tiles<4, false>(keys + 4 * part, 2 * SIZE / 8);
        multiply_tiles<1, 4>(&state.query[2 * part], key_tiles.parts[0], scores, lane);
        multiply_tiles<1, 4>(&state.query[2 * part + 1], key_tiles.parts[1], scores, lane);
    }
    if (SIDES > 1) value_tiles = load_right_tiles<COLUMN_TILES, false>(values + lane, LANES);

    // weights = 2^(score − peak). When the peak rises, what was summed before fades to match.
    u32x4 weights[2] = {};
    f32x4 fade = {};
    UNROLL for (u32 side = 0; side < SIDES; side++) {
        float scaled[8];
        float peak = state.peak[side];
        UNROLL for (u32 i = 0; i < 8; i++) {
            bool visible = sees(args, state.last_key[side], block * KEY_BLOCK + lane % 4 * 8 + i);
            scaled[i] = visible ? scores[i / 2][2 * side + i % 2] * score_scale(args) : VERY_LOW;
            peak = larger(peak, scaled[i]);
        }
        peak = largest_across<0, 2>(peak, lane);

        float factor = power_of_two(state.peak[side] - peak);
        fade[2 * side] = factor;
        fade[2 * side + 1] = factor;
        state.peak[side] = peak;
        state.total[side] *= factor;

        UNROLL for (u32 i = 0; i < 4; i++) {
            float even = power_of_two(scaled[2 * i] - peak);
            float odd = power_of_two(scaled[2 * i + 1] - peak);
            state.total[side] += even + odd;
            weights[i / 2][i % 2 * 2 + side] = pack_halves(even, odd);
        }
    }

    // sums = sums × fade + weights × values
    UNROLL for (u32 i = 0; i < COLUMN_TILES; i++) state.sums[i] *= fade;
    UNROLL for (u32 i = 0; i < 2; i++) {
        multiply_tiles<1, COLUMN_TILES>(&weights[i], value_tiles.parts[i], state.sums, lane);
    }
}

FN u32 side_row(u32 first_row, u32 side, u32 lane) { return first_row + 8 * side + lane / 4; }

// True for one of the lanes that share a row.
FN bool leads_row(u32 lane) { return lane % 4 == 0; }

// The sum of a row's weights. All lanes must call it.
template <u32 SIZE>
FN float row_total(THREAD const Attention<SIZE>& state, u32 side, u32 lane) {
    return sum_across<0, 2>(state.total[side], lane);
}

// Stores the lane's share of a row's sums, times `scale`, as f16.
template <u32 SIZE>
FN void store_row(THREAD const Attention<SIZE>& state, u32 side, float scale, DEVICE u16* row,
                  u32 lane) {
    UNROLL for (u32 i = 0; i < Head<SIZE>::COLUMNS / 8; i++) {
        f32x4 result = state.sums[i] * scale;
        store_halves(row + 8 * i + lane % 4 * 2, result[2 * side], result[2 * side + 1]);
    }
}

// Copies the lane's share of the sums of its side 0.
template <u32 SIZE>
FN void copy_sums(THREAD const Attention<SIZE>& state, SHARED f32x2* row, u32 lane) {
    UNROLL for (u32 i = 0; i < Head<SIZE>::COLUMNS / 8; i++) {
        row[4 * i + lane % 4] = f32x2{state.sums[i][0], state.sums[i][1]};
    }
}
