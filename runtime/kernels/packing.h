// How weights lie in device memory. engine/src/gpu/packing.rs writes this layout.
//
// A tile is 16 rows by 128 columns. Lane 4g + t owns columns 32t to 32t + 31 of rows 2g and 2g + 1,
// which is one quantisation group of each row. Its words are the two rows' main bits, then their
// extra bits, then their factors. In memory the lanes' words are interleaved in planes of four, and
// the remainder singly, so that every load is coalesced.
#pragma once

#include "common.h"

// A weight is scale × (quant − ZERO) + offset, where the quant is unsigned. ZERO is the middle of
// its range, which keeps offsets so small that rounding them to f16 does no harm.
template <u32 bits, u32 factor_words>
struct Packing {
    enum : u32 {
        BITS = bits,
        ZERO = 1 << (bits - 1),
        HAS_OFFSET = bits < 6 && factor_words == 2,
        HAS_TWO_SCALES = bits == 6,
        MAIN_WORDS = bits < 8 ? 4 : bits,  // of one row
        EXTRA_WORDS = bits - MAIN_WORDS,   // of one row
        FACTOR_WORDS = factor_words,       // of both rows
        WORDS = 2 * bits + factor_words,
    };
};

typedef Packing<4, 1> Q4;        // an f16 scale for each row
typedef Packing<4, 2> Q4Offset;  // a scale and an offset
typedef Packing<5, 2> Q5Offset;  // a scale and an offset
typedef Packing<6, 2> Q6;        // a scale for each 16 weights
typedef Packing<8, 1> Q8;        // a scale
typedef Packing<16, 0> F16;      // no factors

// One lane's share of a tile.
template <class P>
struct Tile {
    u32 words[P::WORDS];
};

template <class P>
FN DEVICE const u32* tile_address(CONSTANT Args& args, u32 row_tile, u32 chunk) {
    return args.weights + u64(row_tile * args.chunks + chunk) * (LANES * P::WORDS);
}

template <class P>
FN void prefetch_tile(DEVICE const u32* tile, u32 lane) {
    if (lane == 0) prefetch(tile, LANES * P::WORDS * sizeof(u32));
}

// ONCE says that the tile will not be read again soon, so it need not stay in the cache.
template <class P, bool ONCE>
FN Tile<P> load_tile(DEVICE const u32* from, u32 lane) {
    Tile<P> tile;
    UNROLL for (u32 plane = 0; plane < P::WORDS / 4; plane++) {
        DEVICE const u32x4* address = (DEVICE const u32x4*)from + lane + LANES * plane;
        u32x4 four = ONCE ? load_once(address) : *address;
        UNROLL for (u32 i = 0; i < 4; i++) tile.words[4 * plane + i] = four[i];
    }
    UNROLL for (u32 word = P::WORDS / 4 * 4; word < P::WORDS; word++) {
        DEVICE const u32* address = from + lane + LANES * word;
        tile.words[word] = ONCE ? load_once(address) : *address;
    }
    return tile;
}

// Which byte of four_quants holds each of the four weights. With four bits the middle two change
// places, so that one mask picks two neighbours, each in its own half of a word.
template <class P>
FN u32 byte_of(u32 weight) {
    return P::BITS == 4 ? weight % 2 * 2 + weight / 2 : weight;
}

// The quants of weights 4i to 4i + 3 of the lane's row 0 or 1, a byte each.
template <class P>
FN u32 four_quants(THREAD const Tile<P>& tile, u32 row, u32 i) {
    if (P::BITS >= 8) return tile.words[P::MAIN_WORDS * row + i];

    u32 low = (tile.words[4 * row + i / 2] >> (i % 2 * 4)) & 0x0f0f0f0f;
    if (P::BITS == 4) return low;

    u32 bit = i * P::EXTRA_WORDS;
    u32 mask = P::BITS == 5 ? 0x01010101 : 0x03030303;
    u32 extra = tile.words[2 * P::MAIN_WORDS + P::EXTRA_WORDS * row + bit / 8];
    u32 high = (extra >> (bit % 8)) & mask;
    return low | (high << 4);
}

// A quantised row's scale in the low half. The high half is its offset, or Q6's second scale.
template <class P>
FN u32 factors(THREAD const Tile<P>& tile, u32 row) {
    u32 last = tile.words[P::WORDS - 1];
    if (P::FACTOR_WORDS == 1) return last >> (16 * row);
    return row ? last : tile.words[P::WORDS - 2];
}

// Multiplying 16 bits by this copies them into both halves of a word.
enum : u32 { BOTH_HALVES = 0x10001 };

// The f16 with the bits 0xe400 + n is −(1024 + n).
FN u32 minus_1024_and(u32 n) { return (0xe400 + n) * BOTH_HALVES; }

// Quants 4i + 2 × pair and the next of a row, minus ZERO, as f16.
template <class P>
FN u32 two_centred_quants(THREAD const Tile<P>& tile, u32 row, u32 i, u32 pair) {
    if (P::BITS > 4) {
        u32 raised = bytes_plus_1024(four_quants(tile, row, i), pair);
        return add_halves(raised, minus_1024_and(P::ZERO));
    }

    u32 nibbles = tile.words[4 * row + i / 2] >> (8 * pair);
    if (i % 2 == 0) return add_halves(bits_plus_1024(nibbles, 0x000f000f), minus_1024_and(P::ZERO));

    // An upper nibble is left where it is, and so counts 16 times.
    enum : u32 { ONE_SIXTEENTH = 0x2c00 * BOTH_HALVES, MINUS_72 = 0xd480 * BOTH_HALVES };
    return fma_halves(bits_plus_1024(nibbles, 0x00f000f0), ONE_SIXTEENTH, MINUS_72);
}

// Weights 4i to 4i + 3 of a row, as f16.
template <class P>
FN u32x2 four_halves(THREAD const Tile<P>& tile, u32 row, u32 i) {
    if (P::BITS == 16) {
        u32 word = P::MAIN_WORDS * row + 2 * i;
        return u32x2{tile.words[word], tile.words[word + 1]};
    }

    u32 both = factors(tile, row);
    u32 first = (both & 0xffff) * BOTH_HALVES;
    u32 second = (both >> 16) * BOTH_HALVES;
    u32 scale = P::HAS_TWO_SCALES && i >= 4 ? second : first;
    u32 offset = P::HAS_OFFSET ? second : 0;
    return u32x2{fma_halves(two_centred_quants(tile, row, i, 0), scale, offset),
                 fma_halves(two_centred_quants(tile, row, i, 1), scale, offset)};
}
