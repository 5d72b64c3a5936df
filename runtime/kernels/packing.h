// How weights lie in device memory. engine/src/gpu/packing.rs writes this layout.
//
// A tile is 16 rows by 128 columns. Lane 4g + t owns columns 32t to 32t + 31 of rows 2g and 2g + 1,
// which is one quantisation group of each row. Its words are the two rows' main bits, then their
// extra bits, then their factors. In memory the lanes' words are interleaved in planes of four, and
// the remainder singly, so that every load is coalesced.
//
// The tiles of 16 rows make a band. Q4K has factors for each block of 256 weights too, and a band
// ends with those: a word for each row, for one block after another.
#pragma once

#include "common.h"

// A weight is scale × (quant − ZERO) + offset, where the quant is unsigned. Where offsets are
// stored in f16, ZERO is the middle of the range, which keeps them too small for that to do harm.
template <u32 bits, u32 factor_words, bool has_blocks = false>
struct Packing {
    enum : u32 {
        BITS = bits,
        HAS_BLOCKS = has_blocks,
        ZERO = has_blocks ? 0 : 1 << (bits - 1),
        HAS_OFFSET = has_blocks || (bits < 6 && factor_words == 2),
        HAS_TWO_SCALES = bits == 6,
        MAIN_WORDS = bits < 8 ? 4 : bits,  // of one row
        EXTRA_WORDS = bits - MAIN_WORDS,   // of one row
        FACTOR_WORDS = factor_words,       // of both rows
        WORDS = 2 * bits + factor_words,
        TILE_WORDS = LANES * WORDS,
        // What each chunk adds to a band. A block is two chunks.
        CHUNK_WORDS = TILE_WORDS + (has_blocks ? TILE_ROWS / 2 : 0),
    };
};

typedef Packing<4, 1> Q4;         // an f16 scale for each row
typedef Packing<4, 2> Q4Offset;   // a scale and an offset
typedef Packing<4, 1, true> Q4K;  // a byte for each of those, which multiplies the block's
typedef Packing<5, 2> Q5Offset;   // a scale and an offset
typedef Packing<6, 2> Q6;         // a scale for each 16 weights
typedef Packing<8, 1> Q8;         // a scale
typedef Packing<16, 0> F16;       // no factors

// One lane's share of a tile.
template <class P>
struct Tile {
    u32 words[P::WORDS];
    u32x2 block_factors;  // of the two rows
};

template <class P>
FN DEVICE const u32* band_address(CONSTANT Args& args, u32 row_tile) {
    return args.weights + u64(row_tile * args.chunks) * P::CHUNK_WORDS;
}

// Loads from the band that is `band` after `first_band`. Offsets from there fit in 32 bits, which
// spares instructions. ONCE says that the tile need not stay in the cache.
template <class P, bool ONCE>
FN Tile<P> load_tile(CONSTANT Args& args, DEVICE const u32* first_band, u32 band, u32 chunk,
                     u32 lane) {
    u32 band_start = band * (args.chunks * P::CHUNK_WORDS);
    u32 start = band_start + chunk * P::TILE_WORDS;
    Tile<P> tile = {};
    UNROLL for (u32 plane = 0; plane < P::WORDS / 4; plane++) {
        DEVICE const u32x4* address = (DEVICE const u32x4*)(first_band + 4 * lane + start);
        u32x4 four = ONCE ? load_once(address + LANES * plane) : address[LANES * plane];
        UNROLL for (u32 i = 0; i < 4; i++) tile.words[4 * plane + i] = four[i];
    }
    UNROLL for (u32 word = P::WORDS / 4 * 4; word < P::WORDS; word++) {
        DEVICE const u32* address = first_band + (start + lane) + LANES * word;
        tile.words[word] = ONCE ? load_once(address) : *address;
    }
    if (P::HAS_BLOCKS) {
        u32 first_factors = args.chunks * P::TILE_WORDS + lane / 4 * 2;
        u32 factors = band_start + chunk / 2 * TILE_ROWS + first_factors;
        DEVICE const u32x2* address = (DEVICE const u32x2*)(first_band + factors);
        tile.block_factors = ONCE ? load_once(address) : *address;
    }
    return tile;
}

// Which byte of a word holds each of four weights. With four bits the middle two change places,
// so that one mask picks two neighbours, each in its own half of a word.
template <class P>
FN u32 byte_of(u32 weight) {
    return P::BITS == 4 ? weight % 2 * 2 + weight / 2 : weight;
}

// The quants of weights 4i to 4i + 3 of the lane's row 0 or 1, a byte each. It is for five bits
// or more, since nibbles are used where they lie.
template <class P>
FN u32 four_quants(THREAD const Tile<P>& tile, u32 row, u32 i) {
    if (P::BITS >= 8) return tile.words[P::MAIN_WORDS * row + i];

    u32 low = (tile.words[4 * row + i / 2] >> (i % 2 * 4)) & 0x0f0f0f0f;
    u32 bit = i * P::EXTRA_WORDS;
    u32 mask = P::BITS == 5 ? 0x01010101 : 0x03030303;
    u32 extra = tile.words[2 * P::MAIN_WORDS + P::EXTRA_WORDS * row + bit / 8];
    u32 high = (extra >> (bit % 8)) & mask;
    return low | (high << 4);
}

// A power of two as f16. Below 2⁻¹⁴ it is subnormal.
FN u32 half_power(int exponent) {
    return exponent < -14 ? 1 << (exponent + 24) : (exponent + 15) << 10;
}

// A row of Q4K has the scale and the offset of its block, each times a byte of its own. This gives
// them multiplied by two to the given powers.
template <class P>
FN u32 factors_from_block(THREAD const Tile<P>& tile, u32 row, int scale_power, int offset_power) {
    // A block's factors are stored 2¹³ times too large, so that none is subnormal.
    enum : int { EXCESS = 13 };
    enum : u32 { NEGATIVE = 0x8000 * BOTH_HALVES };
    int low = scale_power - EXCESS;
    int high = offset_power - EXCESS;
    u32 powers = half_power(low) | (half_power(high) << 16);
    u32 times_1024 = half_power(low + 10) | (half_power(high + 10) << 16);

    u32 raised = bytes_plus_1024(tile.words[P::WORDS - 1], row);
    u32 multipliers = fma_halves(raised, powers, times_1024 | NEGATIVE);
    return fma_halves(multipliers, tile.block_factors[row], 0);
}

// A quantised row's scale in the low half. The high half is its offset, or Q6's second scale.
template <class P>
FN u32 factors(THREAD const Tile<P>& tile, u32 row) {
    if (P::HAS_BLOCKS) return factors_from_block(tile, row, 0, 0);
    u32 last = tile.words[P::WORDS - 1];
    if (P::FACTOR_WORDS == 1) return last >> (16 * row);
    return row ? last : tile.words[P::WORDS - 2];
}

// The f16 with the bits 0xe400 + n is −(1024 + n).
FN u32 minus_1024_and(u32 n) { return (0xe400 + n) * BOTH_HALVES; }
FN u32 minus_64_and(u32 n) { return (0xd400 + 16 * n) * BOTH_HALVES; }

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
    enum : u32 { ONE_SIXTEENTH = 0x2c00 * BOTH_HALVES };
    u32 raised = bits_plus_1024(nibbles, 0x00f000f0);
    return fma_halves(raised, ONE_SIXTEENTH, minus_64_and(P::ZERO));
}

// Weights 4i to 4i + 3 of a row, as f16.
template <class P>
FN u32x2 four_halves(THREAD const Tile<P>& tile, u32 row, u32 i) {
    if (P::BITS == 16) {
        u32 word = P::MAIN_WORDS * row + 2 * i;
        return u32x2{tile.words[word], tile.words[word + 1]};
    }

    u32 both = factors(tile, row);
    u32 first = low_half_twice(both);
    u32 second = high_half_twice(both);
    u32 scale = P::HAS_TWO_SCALES && i >= 4 ? second : first;
    u32 offset = P::HAS_OFFSET ? second : 0;
    return u32x2{fma_halves(two_centred_quants(tile, row, i, 0), scale, offset),
                 fma_halves(two_centred_quants(tile, row, i, 1), scale, offset)};
}

// four_shrunk_halves gives weights that are too small by two to this power.
enum : int { SHRINKAGE = 3 };

// As four_halves for Q4K, with half the arithmetic. The eleven low bits of an f16 count multiples
// of 2⁻²⁴, so a masked quant is already a number, only a tiny one. A huge scale makes up for most of
// that. The host uses this packing only where that scale fits in an f16.
template <class P>
FN u32x2 four_shrunk_halves(THREAD const Tile<P>& tile, u32 row, u32 i) {
    // The two shifts put the quants at bit 3 or 7 of each half.
    u32 word = tile.words[4 * row + i / 2];
    int bit = 3 + 4 * (i % 2);
    u32 mask = (0xf << bit) * BOTH_HALVES;

    u32 both = factors_from_block(tile, row, 24 - bit - SHRINKAGE, -SHRINKAGE);
    u32 scale = low_half_twice(both);
    u32 offset = high_half_twice(both);
    return u32x2{fma_halves((word << 3) & mask, scale, offset),
                 fma_halves((word >> 5) & mask, scale, offset)};
}
