// What follows a matrix product, fused into it. A thread holds the products of an even row and the next one, which
// are a pair that RoPE rotates, or a gate and its up value.
#pragma once

#include "common.h"

// What `finish` needs from memory, apart so that it can be loaded early.
FN f32x2 load_operand(CONSTANT Args& a, u32 epilogue, u32 position, u32 token, u32 row) {
    if (epilogue == ADD) return *(DEVICE const f32x2*)(a.stream + token * a.stream_stride + row);
    if (epilogue != ROTATE) return f32x2{0, 0};
    return *(DEVICE const f32x2*)(a.rope + (position + token) * a.head_size + (row & (a.head_size - 1)));
}

FN void rotate_and_cache(CONSTANT Args& a, u32 position, u32 token, u32 row, f32x2 pair, f32x2 turn) {
    // Heads are 64 or 128 wide, which spares a division.
    u32 head = row >> (a.head_size == 64 ? 6 : 7), column = row & (a.head_size - 1);
    u32 rotated = pack_halves(pair[0] * turn[0] - pair[1] * turn[1], pair[0] * turn[1] + pair[1] * turn[0]);
    if (head < a.heads) {
        *(DEVICE u32*)(a.output + token * a.output_stride + row) = rotated;
    } else if (head < a.heads + a.kv_heads) {
        *(DEVICE u32*)(a.keys + u64((head - a.heads) * a.context + position) * a.head_size + column) = rotated;
    } else {
        u32 block_start = (head - a.heads - a.kv_heads) * a.context + position / KEY_BLOCK * KEY_BLOCK;
        DEVICE u16* to = a.values + u64(block_start) * a.head_size + column * KEY_BLOCK + position % KEY_BLOCK;
        u32 halves = pack_halves(pair[0], pair[1]);
        to[0] = u16(halves);
        to[KEY_BLOCK] = u16(halves >> 16);
    }
}

FN void finish(CONSTANT Args& a, u32 epilogue, u32 position, u32 token, u32 row, f32x2 pair, f32x2 operand) {
    if (epilogue == ADD) {
        *(DEVICE f32x2*)(a.stream + token * a.stream_stride + row) = operand + pair;
    } else if (epilogue == ROTATE) {
        rotate_and_cache(a, position + token, token, a.first_row + row, pair, operand);
    } else if (epilogue == GATE) {
        float gated = pair[0] * reciprocal(1 + power_of_two(-LOG2_E * pair[0])) * pair[1];
        a.output[token * a.output_stride + row / 2] = u16(pack_halves(gated, 0));
    } else {
        // Only a vocabulary can have an odd size.
        DEVICE float* to = a.logits + u64(token) * a.rows + row;
        if (a.rows % 2 == 0) {
            *(DEVICE f32x2*)to = pair;
        } else {
            to[0] = pair[0];
            if (row + 1 < a.rows) to[1] = pair[1];
        }
    }
}
