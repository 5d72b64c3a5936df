// The argument that every kernel takes, reductions across a warp, and other small helpers.
#pragma once

enum : u32 {
    // Threads in a warp.
    LANES = 32,
    // Columns in a tile of weights. Rows of activations are padded with zeros to a multiple of it.
    CHUNK = 128,
    // Rows in a tile of weights.
    TILE_ROWS = 16,
    // Positions that attention takes at a time. The caches hold a multiple of this.
    KEY_BLOCK = 32,

    F16_BYTES = 2,
    F32_BYTES = 4,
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

// The thread's number in its block.
FN u32 thread_index(Place at) { return LANES * at.warp + at.lane; }

FN DEVICE float* token_stream(CONSTANT Args& args, u32 token) {
    return args.stream + token * args.stream_stride;
}

FN float shuffle(float value, u32 lane) { return float_of(shuffle(bits_of(value), lane)); }

// These two combine the lanes whose numbers differ only in bits FIRST to END − 1. So <0, 5> is the
// whole warp, <0, 2> is lanes 4g to 4g + 3, and <2, 5> is every fourth lane.
template <u32 FIRST, u32 END>
FN float sum_across(float value, u32 lane) {
    UNROLL for (u32 bit = FIRST; bit < END; bit++) {
        value += shuffle(value, lane ^ (1 << bit));
    }
    return value;
}

template <u32 FIRST, u32 END>
FN float largest_across(float value, u32 lane) {
    UNROLL for (u32 bit = FIRST; bit < END; bit++) {
        value = larger(value, shuffle(value, lane ^ (1 << bit)));
    }
    return value;
}

// Stands for minus infinity, and still gives a number when subtracted from itself.
#define VERY_LOW -1e30f
#define LOG2_E 1.44269504f

FN f32x4 floats_of(u32x2 pairs) {
    return f32x4{low_half(pairs[0]), high_half(pairs[0]), low_half(pairs[1]), high_half(pairs[1])};
}

FN void store_halves(DEVICE u16* to, float low, float high) {
    *(DEVICE u32*)to = pack_halves(low, high);
}
