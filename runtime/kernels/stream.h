// The two kernels that only pass over the residual stream. A block takes one token.
#pragma once

#include "packing.h"

enum : u32 { STREAM_WARPS = 8 };

// Also copies the position to the device, so it admits no kernel early.
template <class P>
FN void embed(CONSTANT Args& a, Place at) {
    u32 index = 32 * at.warp + at.lane, row = a.request[1 + at.block_x];
    if (at.block_x == 0 && index == 32 * STREAM_WARPS - 1) *a.position = a.request[0];
    for (u32 group = index; group < 4 * a.chunks; group += 32 * STREAM_WARPS) {
        u32 owner = row % TILE_ROWS / 2 * 4 + group % 4;
        Tile<P> tile = load_tile<P, false>(tile_address<P>(a, row / TILE_ROWS, group / 4), owner);
        DEVICE f32x4* to = (DEVICE f32x4*)(a.stream + at.block_x * a.stream_stride + 32 * group);
        UNROLL for (u32 i = 0; i < 8; i++) {
            u32x2 four = row % 2 ? four_halves(tile, 1, i) : four_halves(tile, 0, i);
            to[i] = f32x4{low_half(four[0]), high_half(four[0]), low_half(four[1]), high_half(four[1])};
        }
    }
}

FN float sum_of_squares(f32x4 x) { return x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3]; }

// The factor of the RMS norm, from each warp's sum of squares.
template <u32 WARPS>
FN float norm_scale(CONSTANT Args& a, SHARED const float* squares) {
    float total = 0;
    UNROLL for (u32 warp = 0; warp < WARPS; warp++) total += squares[warp];
    return inverse_root(total * reciprocal(float(a.width)) + a.epsilon);
}

// output = rms_norm(stream) × gains, ahead of a matrix kernel. The vector kernels do this themselves.
FN void normalize_token(CONSTANT Args& a, Place at, SHARED float* squares) {
    admit_next_kernel();
    await_previous_kernel();
    DEVICE const f32x4* from = (DEVICE const f32x4*)(a.stream + at.block_x * a.stream_stride);
    u32 index = 32 * at.warp + at.lane;
    float sum = 0;
    for (u32 i = index; i < a.width / 4; i += 32 * STREAM_WARPS) sum += sum_of_squares(from[i]);
    sum = sum_across<0, 5>(sum, at.lane);
    if (at.lane == 0) squares[at.warp] = sum;
    barrier();
    float scale = norm_scale<STREAM_WARPS>(a, squares);
    DEVICE u32x2* to = (DEVICE u32x2*)(a.output + at.block_x * a.output_stride);
    for (u32 i = index; i < a.width / 4; i += 32 * STREAM_WARPS) {
        f32x4 x = from[i] * scale * ((DEVICE const f32x4*)a.gains)[i];
        to[i] = u32x2{pack_halves(x[0], x[1]), pack_halves(x[2], x[3])};
    }
}
