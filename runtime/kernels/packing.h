// How weights lie in device memory. engine/src/gpu/packing.rs writes this layout.
//
// A tile is 16 rows by 128 columns. Lane 4g + t owns columns 32t to 32t + 31 of rows 2g and 2g + 1: one quantisation
// group of each. Its words are the two rows' main bits, then their extra bits, then their factors. In memory the
// lanes' words are interleaved four at a time, and the remainder singly, so that every load is coalesced.
#pragma once

#include "common.h"

// With q a weight's unsigned bits, its value is scale × (q − ZERO) + offset. ZERO is the middle of the range, which
// keeps offsets small and so their rounding to f16 harmless.
template <u32 bits, u32 factor_words>
struct Packing {
    enum : u32 {
        BITS = bits,
        ZERO = 1 << (bits - 1),
        HAS_OFFSET = bits < 6 && factor_words == 2,
        MAIN_WORDS = bits < 8 ? 4 : bits,  // of one row
        EXTRA_WORDS = bits - MAIN_WORDS,   // likewise
        FACTOR_WORDS = factor_words,       // of both rows
        WORDS = 2 * bits + factor_words,
    };
};

typedef Packing<4, 1> Q4;        // an f16 scale for each row
typedef Packing<4, 2> Q4Offset;  // a scale and an offset
typedef Packing<5, 2> Q5Offset;
typedef Packing<6, 2> Q6;  // a scale for each 16 weights
typedef Packing<8, 1> Q8;
typedef Packing<16, 0> F16;

// One lane's share of a tile.
template <class P>
struct Tile {
    u32 words[P::WORDS];
};

template <class P>
FN DEVICE const u32* tile_address(CONSTANT Args& a, u32 row_tile, u32 chunk) {
    return a.weights + u64(row_tile * a.chunks + chunk) * (32 * P::WORDS);
}

template <class P, bool ONCE>
FN Tile<P> load_tile(DEVICE const u32* from, u32 lane) {
    Tile<P> tile;
    UNROLL for (u32 plane = 0; plane < P::WORDS / 4; plane++) {
        DEVICE const u32x4* address = (DEVICE const u32x4*)from + lane + 32 * plane;
        u32x4 four = ONCE ? load_once(address) : *address;
        UNROLL for (u32 i = 0; i < 4; i++) tile.words[4 * plane + i] = four[i];
    }
    UNROLL for (u32 word = P::WORDS / 4 * 4; word < P::WORDS; word++) {
        DEVICE const u32* address = from + lane + 32 * word;
        tile.words[word] = ONCE ? load_once(address) : *address;
    }
    return tile;
}

// The bits of weights 4i to 4i + 3 of a quantised row, a byte each.
template <class P>
FN u32 four_quants(THREAD const Tile<P>& tile, u32 row, u32 i) {
    if (P::BITS >= 8) return tile.words[P::MAIN_WORDS * row + i];
    u32 low = tile.words[4 * row + i / 2] >> i % 2 * 4 & 0x0f0f0f0f;
    if (P::BITS == 4) return low;
    u32 bit = i * P::EXTRA_WORDS, mask = P::BITS == 5 ? 0x01010101 : 0x03030303;
    return low | (tile.words[8 + P::EXTRA_WORDS * row + bit / 8] >> bit % 8 & mask) << 4;
}

// A quantised row's scale in the low half. The high half is its offset, or Q6's second scale.
template <class P>
FN u32 factors(THREAD const Tile<P>& tile, u32 row) {
    u32 last = tile.words[P::WORDS - 1];
    if (P::FACTOR_WORDS == 1) return last >> 16 * row;
    return row ? last : tile.words[P::WORDS - 2];
}

// Weights 4i to 4i + 3 of a row, as f16.
template <class P>
FN u32x2 four_halves(THREAD const Tile<P>& tile, u32 row, u32 i) {
    if (P::BITS == 16) return u32x2{tile.words[P::BITS * row + 2 * i], tile.words[P::BITS * row + 2 * i + 1]};
    u32 both = factors(tile, row), first = (both & 0xffff) * 0x10001, second = (both >> 16) * 0x10001;
    u32 scale = P::BITS == 6 && i >= 4 ? second : first, offset = P::HAS_OFFSET ? second : 0;
    u32 quants = four_quants(tile, row, i), minus_1024_and_zero = (0xe400 + P::ZERO) * 0x10001u;
    return u32x2{fma_halves(add_halves(bytes_plus_1024(quants, 0), minus_1024_and_zero), scale, offset),
                 fma_halves(add_halves(bytes_plus_1024(quants, 1), minus_1024_and_zero), scale, offset)};
}
