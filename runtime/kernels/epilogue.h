// What follows a matrix product, fused into it. A thread holds the products of an even row and the
// next one. They are a pair that RoPE rotates, or a gate and its up value.
#pragma once

#include "common.h"

// What `finish` needs from memory: the stream's old values, or RoPE's cosine and sine. This is a
// step of its own so that the load can start early.
FN f32x2 load_operand(CONSTANT Args& args, u32 epilogue, u32 position, u32 token, u32 row) {
    if (epilogue == ADD) return *(DEVICE const f32x2*)(token_stream(args, token) + row);
    if (epilogue != ROTATE) return f32x2{0, 0};

    DEVICE const float* angles = args.rope + (position + token) * args.head_size;
    u32 column = row & (args.head_size - 1);
    return *(DEVICE const f32x2*)(angles + column);
}

// The rows are the query heads, then the key heads, then the value heads. Values are not rotated.
FN void rotate_and_cache(CONSTANT Args& args, u32 position, u32 token, u32 row, f32x2 pair,
                         f32x2 cos_sin) {
    // Heads are 64 or 128 wide, which spares a division.
    u32 head = row >> (args.head_size == 64 ? 6 : 7);
    u32 column = row & (args.head_size - 1);
    u32 rotated = pack_halves(pair[0] * cos_sin[0] - pair[1] * cos_sin[1],
                              pair[0] * cos_sin[1] + pair[1] * cos_sin[0]);

    if (head < args.heads) {
        *(DEVICE u32*)(args.output + token * args.output_stride + row) = rotated;
    } else if (head < args.heads + args.kv_heads) {
        DEVICE u16* keys = args.keys;
        u32 kv_head = head - args.heads;
        u64 key_start = u64(kv_head * args.context + position) * args.head_size;
        *(DEVICE u32*)(keys + key_start + column) = rotated;
    } else {
        u32 kv_head = head - args.heads - args.kv_heads;
        u32 block_start = kv_head * args.context + position / KEY_BLOCK * KEY_BLOCK;
        DEVICE u16* block = args.values + u64(block_start) * args.head_size;
        DEVICE u16* to = block + column * KEY_BLOCK + position % KEY_BLOCK;
        u32 halves = pack_halves(pair[0], pair[1]);
        to[0] = u16(halves);
        to[KEY_BLOCK] = u16(halves >> 16);
    }
}

FN float silu(float x) { return x * reciprocal(1 + power_of_two(-LOG2_E * x)); }

// Stores the products of rows `row` and `row + 1`. `position` is that of the batch's first token.
FN void finish(CONSTANT Args& args, u32 epilogue, u32 position, u32 token, u32 row, f32x2 pair,
               f32x2 operand) {
    if (epilogue == ADD) {
        *(DEVICE f32x2*)(token_stream(args, token) + row) = operand + pair;
    } else if (epilogue == ROTATE) {
        rotate_and_cache(args, position + token, token, args.first_row + row, pair, operand);
    } else if (epilogue == GATE) {
        float gated = silu(pair[0]) * pair[1];
        args.output[token * args.output_stride + row / 2] = u16(pack_halves(gated, 0));
    } else {
        // Only a vocabulary can have an odd size.
        DEVICE float* to = args.logits + u64(token) * args.rows + row;
        if (args.rows % 2 == 0) {
            *(DEVICE f32x2*)to = pair;
        } else {
            to[0] = pair[0];
            if (row + 1 < args.rows) to[1] = pair[1];
        }
    }
}
