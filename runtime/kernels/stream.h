// The kernels that only pass over the residual stream, or copy. A block takes one token.
#pragma once

#include "packing.h"

enum : u32 { STREAM_WARPS = 16, STREAM_THREADS = LANES * STREAM_WARPS };

// stream = the token's row of the weights, times `scale`. This kernel also copies the batch to the
// device. Later kernels read that as soon as they start, so it admits none early.
template <class P>
FN void embed(CONSTANT Args& args, Place at) {
    u32 index = thread_index(at);
    if (index == STREAM_THREADS - 1) args.batch[at.block_x] = args.request[at.block_x];

    // A thread takes one group of 32 weights at a time, and a chunk has four.
    for (u32 group = index; group < 4 * args.chunks; group += STREAM_THREADS) {
        u32 row = args.request[at.block_x].id;
        u32 owner = row % TILE_ROWS / 2 * 4 + group % 4;
        DEVICE const u32* band = band_address<P>(args, row / TILE_ROWS);
        Tile<P> tile = load_tile<P, false>(args, band, 0, group / 4, owner);

        DEVICE f32x4* to = (DEVICE f32x4*)(token_stream(args, at.block_x) + 32 * group);
        UNROLL for (u32 i = 0; i < 8; i++) {
            u32x2 halves = row % 2 ? four_halves(tile, 1, i) : four_halves(tile, 0, i);
            to[i] = floats_of(halves) * args.scale;
        }
    }
}

struct NormScratch {
    float product_squares[STREAM_WARPS];
    float stream_squares[STREAM_WARPS];
};

template <u32 AT_ONCE>
FN f32x4 whole_product(CONSTANT Args& args, u32 token, u32 quad) {
    f32x4 sum = {};
    add_parts<1, AT_ONCE>(args, token, quad, 0, &sum);
    return sum;
}

// What the products are multiplied by, apart from their gains, as they join the stream.
template <u32 AT_ONCE>
FN float product_scale(CONSTANT Args& args, Place at, SHARED NormScratch& scratch) {
    if (!args.product_gains) return args.scale;

    float squares = 0;
    for (u32 quad = thread_index(at); quad < args.width / 4; quad += STREAM_THREADS) {
        squares += sum_of_squares(whole_product<AT_ONCE>(args, at.block_x, quad));
    }
    squares = sum_across_block<STREAM_WARPS>(squares, at, scratch.product_squares);
    return args.scale * norm_scale(args, squares, args.width);
}

// Adds a quad of the products to the stream's `old` quad, and returns the result.
FN f32x4 join_quad(CONSTANT Args& args, u32 token, u32 quad, f32x4 old, f32x4 product) {
    if (args.parts == 0) return old;
    if (args.product_gains) product *= ((DEVICE const f32x4*)args.product_gains)[quad];
    ((DEVICE f32x4*)token_stream(args, token))[quad] = old + product;
    return old + product;
}

FN void store_normed(CONSTANT Args& args, u32 token, u32 quad, f32x4 x) {
    DEVICE u32x2* to = (DEVICE u32x2*)(args.output + token * args.stream_stride);
    to[quad] = u32x2{pack_halves(x[0], x[1]), pack_halves(x[2], x[3])};
}

// Adds the products to the stream, if there are any parts. Then, if there are gains, it writes
// output = rms_norm(stream) × gains for a matrix kernel. Vector kernels normalise by themselves.
// It loads AT_ONCE parts at a time.
template <u32 AT_ONCE>
FN void add_and_normalize(CONSTANT Args& args, Place at, SHARED NormScratch& scratch) {
    // A thread keeps its first quads in registers, which is all of them for most models.
    enum : u32 { KEPT = 2 };
    admit_next_kernel();
    u32 token = at.block_x;
    u32 quads = args.width / 4;
    u32 first_other = thread_index(at) + KEPT * STREAM_THREADS;
    DEVICE const f32x4* gains = (DEVICE const f32x4*)args.gains;

    f32x4 kept[KEPT] = {};
    UNROLL for (u32 i = 0; i < KEPT; i++) {
        u32 quad = thread_index(at) + i * STREAM_THREADS;
        if (gains && quad < quads) kept[i] = gains[quad];
    }
    await_previous_kernel();

    float scale = product_scale<AT_ONCE>(args, at, scratch);

    // Both kept quads are loaded before either is stored, so that their delays overlap. A thread
    // that lacks one loads another in its place.
    DEVICE const f32x4* stream = (DEVICE const f32x4*)token_stream(args, token);
    u32 first = smaller(thread_index(at), quads - 1);
    u32 step = first + STREAM_THREADS < quads ? STREAM_THREADS : 0;
    f32x4 old[KEPT] = {stream[first], stream[first + step]};
    f32x4 products[KEPT] = {};
    if (quads > STREAM_THREADS) {
        add_parts<KEPT, AT_ONCE>(args, token, first, step, products);
    } else {
        products[0] = whole_product<AT_ONCE>(args, token, first);
    }

    float squares = 0;
    UNROLL for (u32 i = 0; i < KEPT; i++) {
        u32 quad = thread_index(at) + i * STREAM_THREADS;
        if (quad >= quads) break;
        f32x4 x = join_quad(args, token, quad, old[i], products[i] * scale);
        squares += sum_of_squares(x);
        kept[i] *= x;
    }
    for (u32 quad = first_other; quad < quads; quad += STREAM_THREADS) {
        f32x4 product = whole_product<AT_ONCE>(args, token, quad) * scale;
        squares += sum_of_squares(join_quad(args, token, quad, stream[quad], product));
    }
    if (!gains) return;

    squares = sum_across_block<STREAM_WARPS>(squares, at, scratch.stream_squares);
    scale = norm_scale(args, squares, args.width);
    UNROLL for (u32 i = 0; i < KEPT; i++) {
        u32 quad = thread_index(at) + i * STREAM_THREADS;
        if (quad < quads) store_normed(args, token, quad, kept[i] * scale);
    }
    for (u32 quad = first_other; quad < quads; quad += STREAM_THREADS) {
        store_normed(args, token, quad, stream[quad] * gains[quad] * scale);
    }
}

// Copies the stream of each token that gets logits to its row of `products`.
FN void keep_output(CONSTANT Args& args, Place at) {
    admit_next_kernel();
    await_previous_kernel();
    u32 output = args.batch[at.block_x].output;
    if (output == NO_OUTPUT) return;

    DEVICE const f32x4* from = (DEVICE const f32x4*)token_stream(args, at.block_x);
    DEVICE f32x4* to = (DEVICE f32x4*)(args.products + output * args.stream_stride);
    for (u32 quad = thread_index(at); quad < args.width / 4; quad += STREAM_THREADS) {
        to[quad] = from[quad];
    }
}

// Copies the first `width` f16 of a row of `input` to `output`. Each block_y is a row.
FN void copy_row(CONSTANT Args& args, Place at) {
    u64 start = u64(at.block_y) * args.output_stride;
    DEVICE const u32x4* from = (DEVICE const u32x4*)(args.input + start);
    DEVICE u32x4* to = (DEVICE u32x4*)(args.output + start);
    u32 unit = at.block_x * STREAM_THREADS + thread_index(at);
    if (unit < args.width / 8) to[unit] = from[unit];
}
