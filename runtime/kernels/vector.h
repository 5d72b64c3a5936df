// A matrix times one token's activations: nearly all the time of decoding, and bound by memory.
//
// A block takes a few row tiles over all columns. Its tiles, in order of chunk, are dealt to the warps in equal runs.
// A warp rounds a chunk of activations to bytes in its own registers, so nothing waits at a barrier until the sums
// are gathered. The norm's factor is the same for all columns, and is applied then.
#pragma once

#include "epilogue.h"
#include "stream.h"

enum : u32 { VECTOR_WARPS = 16, MAX_BLOCK_TILES = 16 };

struct alignas(16) VectorScratch {
    float sums[VECTOR_WARPS][MAX_BLOCK_TILES * TILE_ROWS];
    float squares[VECTOR_WARPS];
};

// Lane 4g + t's part of a chunk as it is loaded: values 4g to 4g + 3 of group t.
struct Loaded {
    f32x4 values, gains;
    u32x2 halves;
};

template <bool NORMED>
FN Loaded load_activations(CONSTANT Args& a, u32 chunk, u32 lane) {
    u32 index = 32 * chunk + lane % 4 * 8 + lane / 4;
    Loaded loaded = {};
    if (NORMED) {
        loaded.values = ((DEVICE const f32x4*)a.stream)[index];
        loaded.gains = ((DEVICE const f32x4*)a.gains)[index];
    } else {
        loaded.halves = ((DEVICE const u32x2*)a.input)[index];
    }
    return loaded;
}

// The group of activations that meets a lane's weights.
struct Group {
    f32x4 own;  // the lane's four values unrounded, for F16 weights
    u32 quants[8];
    float scale, sums[2];  // of each 16 quants
};

template <class P, bool NORMED>
FN Group share_group(Loaded loaded, u32 lane) {
    u32x2 h = loaded.halves;
    f32x4 x = NORMED ? loaded.values * loaded.gains
                     : f32x4{low_half(h[0]), high_half(h[0]), low_half(h[1]), high_half(h[1])};
    Group group = {};
    group.own = x;
    if (P::BITS == 16) return group;

    float peak = 1e-30f;
    UNROLL for (u32 i = 0; i < 4; i++) peak = larger(peak, float_of(bits_of(x[i]) & 0x7fffffff));
    group.scale = largest_across<2, 5>(peak, lane) * (1.0f / 127);
    // Adding 1.5 × 2²³ rounds to an integer and leaves it in the low bits.
    f32x4 rounded = x * reciprocal(group.scale) + 12582912.0f;
    u32 bytes = 0;
    UNROLL for (u32 i = 0; i < 4; i++) bytes |= (bits_of(rounded[i]) & 0xff) << 8 * i;
    int sums[2] = {0, 0};
    UNROLL for (u32 i = 0; i < 8; i++) {
        group.quants[i] = shuffle(bytes, 4 * i + lane % 4);
        sums[P::BITS == 6 ? i / 4 : 0] = dot4(0x01010101, group.quants[i], sums[P::BITS == 6 ? i / 4 : 0]);
    }
    group.sums[0] = float(sums[0]);
    group.sums[1] = float(sums[1]);
    return group;
}

template <class P>
FN float dot_quantized(THREAD const Tile<P>& tile, u32 row, THREAD const Group& x) {
    int dots[2] = {0, 0};
    UNROLL for (u32 i = 0; i < 8; i++) {
        dots[P::BITS == 6 ? i / 4 : 0] = dot4(four_quants(tile, row, i), x.quants[i], dots[P::BITS == 6 ? i / 4 : 0]);
    }
    u32 both = factors(tile, row);
    float sum = low_half(both) * (float(dots[0]) - float(P::ZERO) * x.sums[0]);
    if (P::BITS == 6) sum += high_half(both) * (float(dots[1]) - float(P::ZERO) * x.sums[1]);
    if (P::HAS_OFFSET) sum += high_half(both) * x.sums[0];
    return x.scale * sum;
}

// The lane's two rows times its group.
template <class P>
FN f32x2 dot_tile(THREAD const Tile<P>& tile, THREAD const Group& x, u32 lane) {
    if (P::BITS < 16) return f32x2{dot_quantized(tile, 0, x), dot_quantized(tile, 1, x)};
    f32x2 sums = {0, 0};
    UNROLL for (u32 i = 0; i < 8; i++) {
        u32x2 even = four_halves(tile, 0, i), odd = four_halves(tile, 1, i);
        UNROLL for (u32 j = 0; j < 2; j++) {
            sums += f32x2{low_half(even[j]), low_half(odd[j])} * shuffle(x.own[2 * j], 4 * i + lane % 4);
            sums += f32x2{high_half(even[j]), high_half(odd[j])} * shuffle(x.own[2 * j + 1], 4 * i + lane % 4);
        }
    }
    return sums;
}

// A place in a block's run of tiles.
struct Cursor {
    u32 chunk, tile;
};

FN Cursor advance(Cursor cursor, u32 tiles) {
    return cursor.tile + 1 == tiles ? Cursor{cursor.chunk + 1, 0} : Cursor{cursor.chunk, cursor.tile + 1};
}

template <class P>
FN Tile<P> fetch_tile(CONSTANT Args& a, u32 first_tile, Cursor cursor, u32 lane) {
    return load_tile<P, true>(tile_address<P>(a, first_tile + cursor.tile, cursor.chunk), lane);
}

// Adds the four lanes of each row into a tile's sums. Even lanes collect the even row, and odd lanes the odd one.
FN void add_dots(SHARED float* sums, f32x2 dots, u32 lane) {
    bool odd = lane % 2;
    float sum = (odd ? dots[1] : dots[0]) + shuffle(odd ? dots[0] : dots[1], lane ^ 1);
    sum = sum_across<1, 2>(sum, lane);
    if (lane % 4 < 2) sums[lane / 4 * 2 + lane % 2] += sum;
}

// Adds up the warps' sums. Thread i takes the block's rows 2i and 2i + 1.
template <bool NORMED>
FN f32x2 gather_sums(CONSTANT Args& a, u32 index, SHARED VectorScratch& scratch) {
    f32x2 pair = {0, 0};
    UNROLL for (u32 warp = 0; warp < VECTOR_WARPS; warp++) pair += ((SHARED const f32x2*)scratch.sums[warp])[index];
    return NORMED ? pair * norm_scale<VECTOR_WARPS>(a, scratch.squares) : pair;
}

template <class P, bool NORMED>
FN void multiply_vector(CONSTANT Args& a, Place at, SHARED VectorScratch& scratch) {
    // Tiles that a warp has in flight: as many as fit its registers while two blocks share a core.
    enum : u32 { DEPTH = P::BITS == 4 ? 2 : 1 };
    admit_next_kernel();
    u32 first_tile = at.block_x * a.block_tiles;
    u32 tiles = smaller(a.block_tiles, divide_up(a.rows, TILE_ROWS) - first_tile);
    u32 begin = tiles * a.chunks * at.warp / VECTOR_WARPS;
    u32 count = tiles * a.chunks * (at.warp + 1) / VECTOR_WARPS - begin;
    Cursor current = {begin / tiles, begin % tiles}, ahead = current;

    // Weights do not depend on the previous kernel: fetch them while it runs.
    Tile<P> ring[DEPTH];
    UNROLL for (u32 slot = 0; slot < DEPTH; slot++) {
        if (slot < count) ring[slot] = fetch_tile<P>(a, first_tile, ahead, at.lane);
        ahead = advance(ahead, tiles);
    }
    if (NORMED && at.block_x == 0 && at.warp == 0) prefetch(a.gains, 4 * CHUNK * a.chunks, at.lane);
    for (u32 row = at.lane; row < tiles * TILE_ROWS; row += 32) scratch.sums[at.warp][row] = 0;
    u32 position = NORMED ? *a.position : 0;
    barrier();
    await_previous_kernel();

    Loaded next = load_activations<NORMED>(a, current.chunk, at.lane);
    u32 index = 32 * at.warp + at.lane, row = first_tile * TILE_ROWS + 2 * index;
    u32 epilogue = NORMED ? a.epilogue : u32(ADD);
    bool has_rows = 2 * index < tiles * TILE_ROWS && row < a.rows;
    f32x2 operand = has_rows ? load_operand(a, epilogue, position, 0, row) : f32x2{0, 0};

    Group x = {};
    float squares = 0;
    for (u32 item = 0; item < count; item += DEPTH) {
        UNROLL for (u32 slot = 0; slot < DEPTH; slot++) {
            if (item + slot >= count) break;
            if (current.tile == 0 || item + slot == 0) {
                // Two warps may share a chunk, but only one has its first tile.
                if (NORMED && current.tile == 0) squares += sum_of_squares(next.values);
                x = share_group<P, NORMED>(next, at.lane);
                next = load_activations<NORMED>(a, smaller(current.chunk + 1, a.chunks - 1), at.lane);
            }
            f32x2 dots = dot_tile(ring[slot], x, at.lane);
            if (item + slot + DEPTH < count) ring[slot] = fetch_tile<P>(a, first_tile, ahead, at.lane);
            add_dots(scratch.sums[at.warp] + current.tile * TILE_ROWS, dots, at.lane);
            current = advance(current, tiles);
            ahead = advance(ahead, tiles);
        }
    }
    if (NORMED) {
        squares = sum_across<0, 5>(squares, at.lane);
        if (at.lane == 0) scratch.squares[at.warp] = squares;
    }
    barrier();

    if (64 * at.warp >= tiles * TILE_ROWS) return;
    float peak = VERY_LOW;
    if (has_rows) {
        f32x2 pair = gather_sums<NORMED>(a, index, scratch);
        finish(a, epilogue, position, 0, row, pair, operand);
        peak = row + 1 < a.rows ? larger(pair[0], pair[1]) : pair[0];
    }
    if (epilogue == LOGITS) {
        peak = largest_across<0, 5>(peak, at.lane);
        if (at.lane == 0) a.peaks[row / 64] = peak;
    }
}
