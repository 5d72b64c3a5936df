// A warp's part of attention, in the layout of multiply_squares. mma/attention.h says what each
// function does.
//
// The queries are the right operand, so lanes j and 16 + j share row j and have no other. Of every
// 16 keys, and of every 16 columns of the result, lane 16h + j ends with numbers 8h to 8h + 7.
#pragma once

#include "../key_blocks.h"

enum : u32 { LANE_SIDES = 1, KEY_SQUARES = KEY_BLOCK / 16 };

template <u32 SIZE>
struct Attention {
    SquareRow query[SIZE / 16];
    u32 last_key;                          // the last position that the row may see
    f32x8 sums[Head<SIZE>::COLUMNS / 16];  // of the weighted values
    float peak[LANE_SIDES];                // the largest score so far, times log₂e
    float total;                           // this lane's share of the sum of the weights
};

FN SquareRow load_square_row(const u16* from) {
    const u32x4* units = (const u32x4*)from;
    return SquareRow{{units[0], units[1]}};
}

template <u32 SIZE>
FN void load_query(Attention<SIZE>& state, u32, const u16* query, u32 last_key, u32) {
    UNROLL for (u32 i = 0; i < SIZE / 16; i++) state.query[i] = load_square_row(query + 16 * i);
    state.last_key = last_key;
    state.peak[0] = VERY_LOW;
}

// Which of 16 keys, or columns, a lane gives as its row of a left operand. The two halves of a warp
// get the products of alternate rows, so this order leaves each with eight neighbours.
FN u32 left_row(u32 lane) { return lane % 2 * 8 + lane % 16 / 2; }

// Makes a right operand from the eight weights that each lane of a row has.
FN SquareRow join_weights(const f32x8& weights, u32 lane) {
    SquareRow joined;
    UNROLL for (u32 i = 0; i < 4; i++) {
        u32 pair = pack_halves(weights[2 * i], weights[2 * i + 1]);
        joined.units[0][i] = shuffle(pair, lane % 16);
        joined.units[1][i] = shuffle(pair, 16 + lane % 16);
    }
    return joined;
}

// Turns a block's scores into weights = 2^(score − peak). When the peak rises, what was summed
// before fades to match.
template <u32 SIZE>
FN void weigh_scores(const Args& args, Attention<SIZE>& state, f32x8* scores, u32 block, u32 lane) {
    float peak = state.peak[0];
    UNROLL for (u32 square = 0; square < KEY_SQUARES; square++) {
        u32 first_key = block * KEY_BLOCK + 16 * square + lane / 16 * 8;
        UNROLL for (u32 i = 0; i < 8; i++) {
            bool visible = sees(args, state.last_key, first_key + i);
            scores[square][i] = visible ? scores[square][i] * score_scale(args) : VERY_LOW;
            peak = larger(peak, scores[square][i]);
        }
    }
    peak = largest_across<4, 5>(peak, lane);

    float fade = power_of_two(state.peak[0] - peak);
    state.peak[0] = peak;
    state.total *= fade;
    UNROLL for (u32 i = 0; i < Head<SIZE>::COLUMNS / 16; i++) state.sums[i] *= fade;

    UNROLL for (u32 square = 0; square < KEY_SQUARES; square++) {
        UNROLL for (u32 i = 0; i < 8; i++) {
            scores[square][i] = power_of_two(scores[square][i] - peak);
            state.total += scores[square][i];
        }
    }
}

template <u32 SIZE, u32 SIDES>
FN void attend_block(const Args& args, Attention<SIZE>& state, Head<SIZE> head, u32 block,
                     u32 lane) {
    const u16* keys = head.keys + block * KEY_BLOCK * SIZE + left_row(lane) * SIZE;
    const u16* values = head.values + block * KEY_BLOCK * SIZE + left_row(lane) * KEY_BLOCK;

    // scores = keys × query
    f32x8 scores[KEY_SQUARES] = {};
    UNROLL for (u32 part = 0; part < SIZE / 16; part++) {
        UNROLL for (u32 square = 0; square < KEY_SQUARES; square++) {
            SquareRow key = load_square_row(keys + 16 * square * SIZE + 16 * part);
            multiply_squares(key, state.query[part], scores[square]);
        }
    }
    weigh_scores(args, state, scores, block, lane);

    // sums += values × weights
    UNROLL for (u32 square = 0; square < KEY_SQUARES; square++) {
        SquareRow weights = join_weights(scores[square], lane);
        UNROLL for (u32 part = 0; part < Head<SIZE>::COLUMNS / 16; part++) {
            SquareRow column = load_square_row(values + 16 * part * KEY_BLOCK + 16 * square);
            multiply_squares(column, weights, state.sums[part]);
        }
    }
}

FN u32 side_row(u32 first_row, u32, u32 lane) { return first_row + lane % 16; }
FN bool leads_row(u32 lane) { return lane < 16; }

template <u32 SIZE>
FN float row_total(const Attention<SIZE>& state, u32, u32 lane) {
    return sum_across<4, 5>(state.total, lane);
}

template <u32 SIZE>
FN void store_row(const Attention<SIZE>& state, u32, float scale, u16* row, u32 lane) {
    UNROLL for (u32 part = 0; part < Head<SIZE>::COLUMNS / 16; part++) {
        f32x8 result = state.sums[part] * scale;
        u32x4 unit;
        UNROLL for (u32 i = 0; i < 4; i++) unit[i] = pack_halves(result[2 * i], result[2 * i + 1]);
        ((u32x4*)row)[2 * part + lane / 16] = unit;
    }
}

template <u32 SIZE>
FN void copy_sums(const Attention<SIZE>& state, f32x2* row, u32 lane) {
    UNROLL for (u32 part = 0; part < Head<SIZE>::COLUMNS / 16; part++) {
        f32x2* to = row + 8 * part + lane / 16 * 4;
        UNROLL for (u32 i = 0; i < 4; i++) {
            to[i] = f32x2{state.sums[part][2 * i], state.sums[part][2 * i + 1]};
        }
    }
}
