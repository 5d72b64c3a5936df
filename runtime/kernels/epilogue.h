// What follows a matrix product, fused into it. A thread holds the products of an even row and the
// next one. They are a pair that RoPE rotates, or a gate and its up value.
//
//   ADD      adds them to the stream
//   ROTATE   applies RoPE, and stores the query and the cache
//   GATE     multiplies the up value by a function of the gate
//   STORE    leaves them in `products`, for a kernel that needs more of them than two
#pragma once

#include "key_blocks.h"

// Where a token's products go: its index in the activations, and its place in the cache.
struct Target {
    u32 token, sequence, position;
};

FN Target target_of(CONSTANT Args& args, u32 token) {
    return Target{token, args.batch[token].sequence, args.batch[token].position};
}

// What `finish` needs from memory: the stream's old values, or RoPE's cosine and sine. This is a
// step of its own so that the load can start early.
FN f32x2 load_operand(CONSTANT Args& args, u32 epilogue, u32 position, u32 token, u32 row) {
    if (epilogue == ADD) return *(DEVICE const f32x2*)(token_stream(args, token) + row);
    if (epilogue != ROTATE) return f32x2{0, 0};

    u32 column = row & (args.head_size - 1);
    return *(DEVICE const f32x2*)(args.rope + position * args.head_size + column);
}

FN float zero_if_nan(float x) { return x == x ? x : 0; }

// The rows are the query heads, then the key heads, then the value heads. Values are not rotated.
FN void rotate_and_cache(CONSTANT Args& args, Target target, u32 row, f32x2 pair, f32x2 cos_sin) {
    // Heads are 64, 128 or 256 wide, which spares a division.
    u32 head = row >> (6 + args.head_size / 128);
    u32 column = row & (args.head_size - 1);
    u32 rotated = pack_halves(pair[0] * cos_sin[0] - pair[1] * cos_sin[1],
                              pair[0] * cos_sin[1] + pair[1] * cos_sin[0]);

    if (head < args.heads) {
        *(DEVICE u32*)(args.query + target.token * args.output_stride + row) = rotated;
    } else if (head < args.heads + args.kv_heads) {
        DEVICE u16* keys = args.keys + head_start(args, target.sequence, head - args.heads);
        *(DEVICE u32*)(keys + (target.position * args.head_size + column)) = rotated;
    } else {
        u32 kv_head = head - args.heads - args.kv_heads;
        DEVICE u16* values = args.values + head_start(args, target.sequence, kv_head);
        u32 block_start = target.position / KEY_BLOCK * KEY_BLOCK * args.head_size;
        DEVICE u16* to = values + (block_start + column * KEY_BLOCK + target.position % KEY_BLOCK);
        // A later sequence gives what is left here a weight of zero, which would not remove a NaN.
        u32 halves = pack_halves(zero_if_nan(pair[0]), zero_if_nan(pair[1]));
        to[0] = u16(halves);
        to[KEY_BLOCK] = u16(halves >> 16);
    }
}

// SiLU or GELU, by the coefficients.
FN float activate(CONSTANT Args& args, float x) {
    float exponent = x * (args.sigmoid[0] + args.sigmoid[1] * x * x);
    return x * reciprocal(1 + power_of_two(-LOG2_E * exponent));
}

// Stores the products of rows `row` and `row + 1`.
FN void finish(CONSTANT Args& args, u32 epilogue, Target target, u32 row, f32x2 pair,
               f32x2 operand) {
    if (epilogue == ADD) {
        *(DEVICE f32x2*)(token_stream(args, target.token) + row) = operand + pair * args.scale;
    } else if (epilogue == ROTATE) {
        rotate_and_cache(args, target, args.first_row + row, pair, operand);
    } else if (epilogue == GATE) {
        float gated = activate(args, pair[0]) * pair[1] * args.scale;
        args.output[target.token * args.output_stride + row / 2] = u16(pack_halves(gated, 0));
    } else {
        u32 index = target.token * args.product_stride + args.first_row + row;
        *(DEVICE f32x2*)(args.products + index) = pair;
    }
}
