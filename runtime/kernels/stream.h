// The two kernels that only pass over the residual stream. A block takes one token.
#pragma once

#include "packing.h"

enum : u32 { STREAM_WARPS = 8, STREAM_THREADS = LANES * STREAM_WARPS };

// stream = the token's row of the weights. This kernel also copies the position to the device.
// Later kernels read that as soon as they start, so it admits none early.
template <class P>
FN void embed(CONSTANT Args& args, Place at) {
    u32 index = thread_index(at);
    u32 row = args.request[1 + at.block_x];
    if (at.block_x == 0 && index == STREAM_THREADS - 1) *args.position = args.request[0];

    // A thread takes one group of 32 weights at a time, and a chunk has four.
    for (u32 group = index; group < 4 * args.chunks; group += STREAM_THREADS) {
        u32 owner = row % TILE_ROWS / 2 * 4 + group % 4;
        DEVICE const u32* from = tile_address<P>(args, row / TILE_ROWS, group / 4);
        Tile<P> tile = load_tile<P, false>(from, owner);

        DEVICE f32x4* to = (DEVICE f32x4*)(token_stream(args, at.block_x) + 32 * group);
        UNROLL for (u32 i = 0; i < 8; i++) {
            u32x2 halves = row % 2 ? four_halves(tile, 1, i) : four_halves(tile, 0, i);
            to[i] = floats_of(halves);
        }
    }
}

FN float sum_of_squares(f32x4 x) { return x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3]; }

// The factor of the RMS norm, from each warp's sum of squares.
template <u32 WARPS>
FN float norm_scale(CONSTANT Args& args, SHARED const float* squares) {
    float total = 0;
    UNROLL for (u32 warp = 0; warp < WARPS; warp++) total += squares[warp];
    return inverse_root(total * reciprocal(float(args.width)) + args.epsilon);
}

// output = rms_norm(stream) × gains, ahead of a matrix kernel. Vector kernels do this themselves.
FN void normalize_token(CONSTANT Args& args, Place at, SHARED float* squares) {
    admit_next_kernel();
    await_previous_kernel();

    DEVICE const f32x4* from = (DEVICE const f32x4*)token_stream(args, at.block_x);
    u32 index = thread_index(at);
    float sum = 0;
    for (u32 i = index; i < args.width / 4; i += STREAM_THREADS) sum += sum_of_squares(from[i]);
    sum = sum_across<0, 5>(sum, at.lane);
    if (at.lane == 0) squares[at.warp] = sum;
    barrier();

    float scale = norm_scale<STREAM_WARPS>(args, squares);
    DEVICE u32x2* to = (DEVICE u32x2*)(args.output + at.block_x * args.output_stride);
    for (u32 i = index; i < args.width / 4; i += STREAM_THREADS) {
        f32x4 x = from[i] * scale * ((DEVICE const f32x4*)args.gains)[i];
        to[i] = u32x2{pack_halves(x[0], x[1]), pack_halves(x[2], x[3])};
    }
}
