// The argument that every kernel takes, and reductions across a warp.
#pragma once

enum : u32 {
    // Columns in a tile of weights. Every row of activations is padded with zeros to a multiple of this.
    CHUNK = 128,
    // Rows in a tile of weights.
    TILE_ROWS = 16,
    // Positions that attention takes at a time. The caches hold a multiple of this.
    KEY_BLOCK = 32,
};

// What happens to the products of a matrix: see epilogue.h.
enum : u32 { ADD, ROTATE, GATE, LOGITS };

// Mirrors `Args` in engine/src/gpu/launch.rs. A u16 is an f16.
struct Args {
    DEVICE const u32* request;  // the first token's position, then the tokens; in host memory
    DEVICE u32* position;       // the device's copy
    DEVICE const u32* weights;  // [row tile][chunk] tiles: see packing.h
    DEVICE const float* gains;  // [column], of the norm
    DEVICE const float* rope;   // [position][head_size / 2][cos, sin]
    DEVICE float* stream;       // [token][stream_stride]
    DEVICE const u16* input;    // [token][chunks × CHUNK]
    DEVICE u16* output;         // [token][output_stride]
    DEVICE u16* keys;           // [kv_head][position][head_size]
    DEVICE u16* values;         // [kv_head][position / KEY_BLOCK][head_size][KEY_BLOCK]
    DEVICE float* partials;     // [head][split][head_size + 2]: attention's sums, peak and total
    DEVICE float* logits;       // [token][rows]; in host memory
    DEVICE float* peaks;        // the largest of every 64 logits; in host memory
    u32 tokens, width, stream_stride, output_stride;
    u32 heads, kv_heads, head_size, context, splits;
    u32 rows, chunks, epilogue;
    u32 first_row;    // of this matrix, where query, key and value are stacked
    u32 block_tiles;  // row tiles in a block of a vector kernel
    u32 lookahead;    // key blocks that a warp of attend_one prefetches
    float epsilon;
};

FN u32 smaller(u32 x, u32 y) { return x < y ? x : y; }
FN u32 divide_up(u32 x, u32 y) { return (x + y - 1) / y; }
FN float shuffle(float value, u32 lane) { return float_of(shuffle(bits_of(value), lane)); }

// Over the lanes whose numbers differ from this one's only in the bits from FIRST up to, but without, END.
template <u32 FIRST, u32 END>
FN float sum_across(float value, u32 lane) {
    UNROLL for (u32 bit = FIRST; bit < END; bit++) value += shuffle(value, lane ^ 1 << bit);
    return value;
}

template <u32 FIRST, u32 END>
FN float largest_across(float value, u32 lane) {
    UNROLL for (u32 bit = FIRST; bit < END; bit++) value = larger(value, shuffle(value, lane ^ 1 << bit));
    return value;
}

// Stands for minus infinity, and still gives a number when subtracted from itself.
#define VERY_LOW -1e30f
#define LOG2_E 1.44269504f

FN void store_halves(DEVICE u16* to, float low, float high) { *(DEVICE u32*)to = pack_halves(low, high); }
