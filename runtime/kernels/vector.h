// A matrix times one token's activations. This is nearly all the time of decoding, and memory
// bandwidth limits it.
//
// A block takes a few row tiles over all columns. Its tiles, in order of chunk, are dealt to the
// warps in equal runs. A warp rounds a chunk of activations to bytes in its own registers, so
// nothing waits at a barrier until the sums are gathered. The norm's factor is the same for all
// columns, so it is applied to the gathered sums.
//
// With NORMED, the activations are rms_norm(stream) × gains. Otherwise they are `input`.
//
// With ROUTED, the matrix is that of the experts which the router's scores choose. Their gate and
// up matrices each get a block_y. Their down matrices are taken side by side, as one.
#pragma once

#include "epilogue.h"
#include "packing.h"
#include "routing.h"

enum : u32 {
    VECTOR_WARPS = 16,
    MAX_BLOCK_TILES = 16,
    // The rows that a warp finishes, two to a lane. Their logits share an entry of `peaks`.
    PEAK_SPAN = 2 * LANES,
};

// 1.5 × 2²³. Adding it to a small float leaves the nearest integer in the low bits.
#define ROUNDER 12582912.0f
// Keeps the scale of a group of zeros from being zero, which would have no reciprocal.
#define SMALLEST_PEAK 1e-30f

struct alignas(16) VectorScratch {
    float sums[VECTOR_WARPS][MAX_BLOCK_TILES * TILE_ROWS];
    float squares[VECTOR_WARPS];
    Routing routing;
};

// Lane 4g + t's part of a chunk as it is loaded: values 4g to 4g + 3 of group t.
struct Loaded {
    f32x4 values, gains;  // with NORMED
    u32x2 halves;         // without
};

template <bool NORMED>
FN Loaded load_activations(CONSTANT Args& args, u32 chunk, u32 lane) {
    u32 index = LANES * chunk + lane % 4 * 8 + lane / 4;
    Loaded loaded = {};
    if (NORMED) {
        loaded.values = ((DEVICE const f32x4*)args.stream)[index];
        loaded.gains = ((DEVICE const f32x4*)args.gains)[index];
    } else {
        loaded.halves = ((DEVICE const u32x2*)args.input)[index];
    }
    return loaded;
}

// The group of 32 activations that meets a lane's weights.
struct Group {
    f32x4 own;      // the lane's four values unrounded, for F16 weights
    u32 quants[8];  // all 32 values divided by the scale, a byte each
    float scale;
    float sums[2];  // of the quants that meet each of the weights' scales
};

// Which of a group's scales applies to weights 4i to 4i + 3.
template <class P>
FN u32 scale_index(u32 i) {
    return P::HAS_TWO_SCALES ? i / 4 : 0;
}

FN float magnitude(float x) { return float_of(bits_of(x) & 0x7fffffff); }

// The eight lanes that loaded a group round it to bytes together, and each gets all of it.
template <class P, bool NORMED>
FN Group share_group(Loaded loaded, u32 lane) {
    f32x4 values = NORMED ? loaded.values * loaded.gains : floats_of(loaded.halves);
    Group group = {};
    group.own = values;
    if (P::BITS == 16) return group;

    float peak = SMALLEST_PEAK;
    UNROLL for (u32 i = 0; i < 4; i++) peak = larger(peak, magnitude(values[i]));
    group.scale = largest_across<2, 5>(peak, lane) * (1.0f / 127);

    f32x4 rounded = values * reciprocal(group.scale) + ROUNDER;
    u32 bytes = 0;
    UNROLL for (u32 i = 0; i < 4; i++) bytes |= (bits_of(rounded[i]) & 0xff) << (8 * byte_of<P>(i));

    int sums[2] = {0, 0};
    UNROLL for (u32 i = 0; i < 8; i++) {
        group.quants[i] = shuffle(bytes, 4 * i + lane % 4);
        u32 part = scale_index<P>(i);
        sums[part] = dot4(0x01010101, group.quants[i], sums[part]);
    }
    group.sums[0] = float(sums[0]);
    group.sums[1] = float(sums[1]);
    return group;
}

// The upper nibbles are left where they are, and so count 16 times.
template <class P>
FN int dot_nibbles(THREAD const Tile<P>& tile, u32 row, THREAD const Group& group) {
    int upper = 0;
    UNROLL for (u32 i = 0; i < 4; i++) {
        upper = dot4(tile.words[4 * row + i] & 0xf0f0f0f0, group.quants[2 * i + 1], upper);
    }
    int dot = upper >> 4;
    UNROLL for (u32 i = 0; i < 4; i++) {
        dot = dot4(tile.words[4 * row + i] & 0x0f0f0f0f, group.quants[2 * i], dot);
    }
    return dot;
}

template <class P>
FN float dot_quantized(THREAD const Tile<P>& tile, u32 row, THREAD const Group& group) {
    int dots[2] = {0, 0};
    if (P::BITS == 4) {
        dots[0] = dot_nibbles(tile, row, group);
    } else {
        UNROLL for (u32 i = 0; i < 8; i++) {
            u32 part = scale_index<P>(i);
            dots[part] = dot4(four_quants(tile, row, i), group.quants[i], dots[part]);
        }
    }

    // ZERO is taken from the sums, and not from each weight.
    u32 both = factors(tile, row);
    float zero = float(P::ZERO);
    float centred = P::ZERO == 0 ? float(dots[0]) : float(dots[0]) - zero * group.sums[0];
    float sum = low_half(both) * centred;
    if (P::HAS_TWO_SCALES) sum += high_half(both) * (float(dots[1]) - zero * group.sums[1]);
    if (P::HAS_OFFSET) sum += high_half(both) * group.sums[0];
    return group.scale * sum;
}

// The lane's two rows times its group.
template <class P>
FN f32x2 dot_tile(THREAD const Tile<P>& tile, THREAD const Group& group, u32 lane) {
    if (P::BITS < 16) return f32x2{dot_quantized(tile, 0, group), dot_quantized(tile, 1, group)};

    f32x2 low_sums = {0, 0};
    f32x2 high_sums = {0, 0};
    UNROLL for (u32 i = 0; i < 8; i++) {
        u32x2 even = four_halves(tile, 0, i);
        u32x2 odd = four_halves(tile, 1, i);
        UNROLL for (u32 j = 0; j < 2; j++) {
            f32x2 low = {low_half(even[j]), low_half(odd[j])};
            low_sums += low * shuffle(group.own[2 * j], 4 * i + lane % 4);
            f32x2 high = {high_half(even[j]), high_half(odd[j])};
            high_sums += high * shuffle(group.own[2 * j + 1], 4 * i + lane % 4);
        }
    }
    return low_sums + high_sums;
}

// A place in a block's run of tiles.
struct Cursor {
    u32 chunk, tile;
};

FN Cursor advance(Cursor cursor, u32 tiles) {
    bool ends_chunk = cursor.tile + 1 == tiles;
    return ends_chunk ? Cursor{cursor.chunk + 1, 0} : Cursor{cursor.chunk, cursor.tile + 1};
}

template <class P, bool SIDE_BY_SIDE>
FN Tile<P> fetch_tile(CONSTANT Args& args, SHARED VectorScratch& scratch, u32 first_tile,
                      Cursor cursor, u32 lane) {
    u32 chunk = cursor.chunk;
    if (SIDE_BY_SIDE) {
        u32 choice = small_quotient(chunk, args.chunks);
        first_tile += expert_tile(args, scratch.routing.chosen[choice]);
        chunk -= choice * args.chunks;
    }
    return load_tile<P, true>(args, band_address<P>(args, first_tile), cursor.tile, chunk, lane);
}

// Adds the four lanes of each row into a tile's sums. Even lanes collect the even row, and odd
// lanes the odd one.
FN void add_dots(SHARED float* sums, f32x2 dots, u32 lane) {
    bool odd = lane % 2;
    float kept = odd ? dots[1] : dots[0];
    float given = odd ? dots[0] : dots[1];
    float sum = kept + shuffle(given, lane ^ 1);
    sum = sum_across<1, 2>(sum, lane);
    if (lane % 4 < 2) sums[lane / 4 * 2 + lane % 2] += sum;
}

// Adds up the warps' sums. Thread i takes the block's rows 2i and 2i + 1.
template <bool NORMED>
FN f32x2 gather_sums(CONSTANT Args& args, u32 index, SHARED VectorScratch& scratch) {
    f32x2 pair = {0, 0};
    UNROLL for (u32 warp = 0; warp < VECTOR_WARPS; warp++) {
        pair += ((SHARED const f32x2*)scratch.sums[warp])[index];
    }
    if (!NORMED) return pair;

    float squares = 0;
    UNROLL for (u32 warp = 0; warp < VECTOR_WARPS; warp++) squares += scratch.squares[warp];
    return pair * norm_scale(args, squares, args.width);
}

// The epilogue, in a form from which the compiler can tell which ones never occur.
template <bool NORMED, bool ROUTED>
FN u32 known_epilogue(CONSTANT Args& args) {
    if (NORMED) return ROUTED ? u32(GATE) : args.epilogue;
    return args.epilogue == ADD ? ADD : STORE;
}

template <class P, bool NORMED, bool ROUTED>
FN void multiply_vector(CONSTANT Args& args, Place at, SHARED VectorScratch& scratch) {
    enum : u32 {
        // Tiles that a warp has in flight.
        DEPTH = P::BITS == 16 ? 1 : P::BITS > 4 ? 2 : ROUTED && NORMED ? 4 : 3,
        ROUTED_GATE = ROUTED && NORMED,
        SIDE_BY_SIDE = ROUTED && !NORMED,
    };

    // The experts' first kernel admits their second only once the router has finished. So the
    // second can read the scores, and then its weights, without waiting.
    if (ROUTED_GATE) await_previous_kernel();
    admit_next_kernel();
    if (ROUTED) choose_experts<VECTOR_WARPS>(args, at, 0, 1, scratch.routing);

    // The block's row tiles, and this warp's run of `count` tiles among them.
    u32 first_tile = at.block_x * args.block_tiles;
    u32 tiles = smaller(args.block_tiles, divide_up(args.rows, TILE_ROWS) - first_tile);
    u32 chunks = SIDE_BY_SIDE ? args.chunks * args.used_experts : args.chunks;
    u32 begin = tiles * chunks * at.warp / VECTOR_WARPS;
    u32 end = tiles * chunks * (at.warp + 1) / VECTOR_WARPS;
    u32 count = end - begin;
    u32 first_chunk = small_quotient(begin, tiles);
    Cursor current = {first_chunk, begin - first_chunk * tiles};
    Cursor ahead = current;

    // The gate's kernel has waited already, and its activations should not queue behind weights.
    Loaded next = {};
    if (ROUTED_GATE) next = load_activations<NORMED>(args, current.chunk, at.lane);
    u32 expert = ROUTED_GATE ? scratch.routing.chosen[at.block_y] : 0;
    u32 stored_tile = first_tile + expert_tile(args, expert);

    // Weights do not depend on the previous kernel, so they are fetched while it runs.
    Tile<P> ring[DEPTH] = {};
    UNROLL for (u32 slot = 0; slot < DEPTH; slot++) {
        if (slot < count) {
            ring[slot] = fetch_tile<P, SIDE_BY_SIDE>(args, scratch, stored_tile, ahead, at.lane);
        }
        ahead = advance(ahead, tiles);
    }
    if (NORMED && at.block_x == 0 && thread_index(at) == 0) {
        prefetch(args.gains, F32_BYTES * CHUNK * args.chunks);
    }
    UNROLL for (u32 first = 0; first < MAX_BLOCK_TILES * TILE_ROWS / 4; first += LANES) {
        ((SHARED f32x4*)scratch.sums[at.warp])[first + at.lane] = f32x4{0, 0, 0, 0};
    }
    u32 position = NORMED && !ROUTED ? args.batch->position : 0;
    u32 sequence = NORMED && !ROUTED ? args.batch->sequence : 0;
    barrier();
    if (!ROUTED_GATE) {
        await_previous_kernel();
        next = load_activations<NORMED>(args, current.chunk, at.lane);
    }

    // Start loading the operand of the two rows that this thread will finish.
    u32 index = thread_index(at);
    u32 row = first_tile * TILE_ROWS + 2 * index;
    u32 epilogue = known_epilogue<NORMED, ROUTED>(args);
    bool has_rows = 2 * index < tiles * TILE_ROWS && row < args.rows;
    f32x2 operand = has_rows ? load_operand(args, epilogue, position, 0, row) : f32x2{0, 0};
    if (ROUTED_GATE && has_rows) operand[0] = expert_weight(args, scratch.routing, at.block_y);

    // Multiply the run, refilling each slot of the ring as soon as it has been used.
    Group group = {};
    float squares = 0;
    for (u32 item = 0; item < count; item += DEPTH) {
        UNROLL for (u32 slot = 0; slot < DEPTH; slot++) {
            if (item + slot >= count) break;

            bool enters_chunk = current.tile == 0 || item + slot == 0;
            if (enters_chunk) {
                // Two warps may share a chunk. The one that has its first tile counts its squares.
                if (NORMED && current.tile == 0) squares += sum_of_squares(next.values);
                group = share_group<P, NORMED>(next, at.lane);
                u32 next_chunk = smaller(current.chunk + 1, chunks - 1);
                next = load_activations<NORMED>(args, next_chunk, at.lane);
            }

            f32x2 dots = dot_tile(ring[slot], group, at.lane);
            if (item + slot + DEPTH < count) {
                ring[slot] =
                    fetch_tile<P, SIDE_BY_SIDE>(args, scratch, stored_tile, ahead, at.lane);
            }
            add_dots(scratch.sums[at.warp] + current.tile * TILE_ROWS, dots, at.lane);
            current = advance(current, tiles);
            ahead = advance(ahead, tiles);
        }
    }
    prefetch_upcoming(args, expert, at.block_x * VECTOR_WARPS + at.warp, at.lane);
    if (NORMED) {
        squares = sum_across<0, 5>(squares, at.lane);
        if (at.lane == 0) scratch.squares[at.warp] = squares;
    }
    barrier();

    // The first warps gather the sums and finish the rows.
    if (PEAK_SPAN * at.warp >= tiles * TILE_ROWS) return;
    float peak = VERY_LOW;
    if (has_rows) {
        f32x2 pair = gather_sums<NORMED>(args, index, scratch);
        if (ROUTED_GATE) pair[1] *= operand[0];
        finish(args, epilogue, Target{at.block_y, sequence, position}, row, pair, operand);
        peak = row + 1 < args.rows ? larger(pair[0], pair[1]) : pair[0];
    }
    if (NORMED && !ROUTED && epilogue == STORE && args.peaks) {
        peak = largest_across<0, 5>(peak, at.lane);
        if (at.lane == 0) args.peaks[row / PEAK_SPAN] = peak;
    }
}
