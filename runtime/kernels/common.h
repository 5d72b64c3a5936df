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
    // The most parts that the columns of a product are cut into.
    MAX_PARTS = 8,

    F16_BYTES = 2,
    F32_BYTES = 4,
};

// What happens to the products of a matrix: see epilogue.h.
enum : u32 { ADD, ROTATE, GATE, STORE };

// One token of a batch. `output` is its row of the logits, or NO_OUTPUT.
struct alignas(16) Token {
    u32 id, sequence, position, output;
};

enum : u32 { NO_OUTPUT = ~0u };

// An expert that a token goes to.
struct alignas(8) Choice {
    u32 expert;
    float weight;
};

struct alignas(8) Candidate {
    u32 token;
    float logit;
};

// Mirrors `Args` in engine/src/gpu/launch.rs. A u16 is an f16. What a launch does not use is null.
struct Args {
    DEVICE const Token* request;        // [token]; in host memory
    DEVICE Token* batch;                // the device's copy
    DEVICE const u32* weights;          // [expert][row tile][chunk] tiles: see packing.h
    DEVICE const char* upcoming;        // the weights of a later launch
    DEVICE const float* gains;          // [column], of the stream's norm
    DEVICE const float* product_gains;  // of a norm that the products pass through
    DEVICE const float* bias;           // [row], of query, key and value
    DEVICE const float* rope;           // [position][head_size / 2][cos, sin]
    DEVICE float* stream;               // [token][stream_stride]
    DEVICE const u16* input;            // [token][chunks × CHUNK]
    DEVICE u16* output;                 // [token][output_stride]
    DEVICE float* products;             // [part][token][product_stride]; the parts add up
    DEVICE u16* query;                  // [token][output_stride]
    DEVICE u16* keys;                   // [sequence][kv_head][position][head_size]
    DEVICE u16* values;                 // the same, but each KEY_BLOCK of positions is transposed
    DEVICE float* partials;             // [token][head][split][head_size + 2]: see attention.h
    DEVICE const float* scores;         // the router's products
    DEVICE Choice* choices;             // [used expert][token]
    DEVICE u32* members;                // [expert][1 + tokens]: see routing.h
    DEVICE float* peaks;                // of the logits: see shortlist.h and vector.h
    DEVICE Candidate* shortlists;       // [token][SHORTLIST]; in host memory

    u32 tokens, width, stream_stride, output_stride, product_stride, parts;
    u32 heads, kv_heads, head_size, context;
    u32 window;       // the most positions that a query sees
    u32 splits;       // blocks that share the keys of one token
    u32 first_token;  // of the run that attend_batch takes
    u32 experts, used_experts;
    u32 rows, chunks, epilogue;
    u32 first_row;    // of this matrix, where query, key and value are stacked
    u32 block_tiles;  // row tiles in a block
    u32 lookahead;    // key blocks that a warp of attend_one prefetches
    u32 upcoming_bytes;   // of `upcoming`, that each warp prefetches
    u32 upcoming_stride;  // its bytes from one expert to the next
    float epsilon;
    float scale;        // of the embedding, the scores, the gated values or what joins the stream
    float sigmoid[2];   // the gate's function is x × σ(x × (sigmoid[0] + sigmoid[1] × x²))
};

FN u32 smaller(u32 x, u32 y) { return x < y ? x : y; }
FN u32 divide_up(u32 x, u32 y) { return (x + y - 1) / y; }

// x / y, for an x below 2¹⁸. A GPU has no instruction for it, and the general way takes twenty.
FN u32 small_quotient(u32 x, u32 y) { return u32((float(x) + 0.5f) * reciprocal(float(y))); }

// The thread's number in its block.
FN u32 thread_index(Place at) { return LANES * at.warp + at.lane; }

FN DEVICE float* token_stream(CONSTANT Args& args, u32 token) {
    return args.stream + token * args.stream_stride;
}

// Memory would stand idle between a product's last load and the next product's first. So as a warp
// ends, it prefetches a piece of the weights that follow.
FN void prefetch_upcoming(CONSTANT Args& args, u32 expert, u32 piece, u32 lane) {
    if (!args.upcoming || lane != 0) return;
    u64 start = u64(expert) * args.upcoming_stride + piece * args.upcoming_bytes;
    prefetch(args.upcoming + start, args.upcoming_bytes);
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

// The sum of a value from each thread of the block. `shared` has a place for each warp.
template <u32 WARPS>
FN float sum_across_block(float value, Place at, SHARED float* shared) {
    value = sum_across<0, 5>(value, at.lane);
    if (at.lane == 0) shared[at.warp] = value;
    barrier();

    float total = 0;
    UNROLL for (u32 warp = 0; warp < WARPS; warp++) total += shared[warp];
    return total;
}

// Where a thread's items go, when those of a block are put one after another.
struct Span {
    u32 start, total;
};

// `shared` has a place for each warp.
template <u32 WARPS>
FN Span allot(u32 count, Place at, SHARED u32* shared) {
    u32 end = count;
    UNROLL for (u32 step = 1; step < LANES; step *= 2) {
        u32 earlier = shuffle(end, (at.lane - step) % LANES);
        if (at.lane >= step) end += earlier;
    }
    if (at.lane == LANES - 1) shared[at.warp] = end;
    barrier();

    Span span = {end - count, 0};
    UNROLL for (u32 warp = 0; warp < WARPS; warp++) {
        if (warp < at.warp) span.start += shared[warp];
        span.total += shared[warp];
    }
    return span;
}

// Orders numbered values from the largest down. Of two equal ones, the lower number comes first.
FN bool precedes(float value, u32 number, float other_value, u32 other_number) {
    // The operators without a short cut leave no branches in the loops that call this.
    return (value > other_value) | ((value == other_value) & (number < other_number));
}

// Stands for minus infinity, and still gives a number when subtracted from itself.
#define VERY_LOW -1e30f
#define LOG2_E 1.44269504f

FN f32x4 floats_of(u32x2 pairs) {
    return f32x4{low_half(pairs[0]), high_half(pairs[0]), low_half(pairs[1]), high_half(pairs[1])};
}

FN float sum_of_squares(f32x4 x) { return x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3]; }

// The factor of an RMS norm over `count` values.
FN float norm_scale(CONSTANT Args& args, float squares, u32 count) {
    return inverse_root(squares * reciprocal(float(count)) + args.epsilon);
}

// A quad is four floats. This adds up the parts of a token's products, for COUNT quads that are
// `step` apart. It loads AT_ONCE parts before it uses any, so that their delays overlap.
template <u32 COUNT, u32 AT_ONCE>
FN void add_parts(CONSTANT Args& args, u32 token, u32 first_quad, u32 step, THREAD f32x4* sums) {
    DEVICE const f32x4* products = (DEVICE const f32x4*)args.products + first_quad;
    if (args.parts == 1) {
        u32 start = token * (args.product_stride / 4);
        UNROLL for (u32 i = 0; i < COUNT; i++) sums[i] += products[start + i * step];
        return;
    }

    for (u32 first = 0; first < args.parts; first += AT_ONCE) {
        // Past the last part it is loaded again, since a branch would hold up the loads after it.
        f32x4 loaded[AT_ONCE * COUNT];
        UNROLL for (u32 i = 0; i < AT_ONCE * COUNT; i++) {
            u32 part = smaller(first + i / COUNT, args.parts - 1);
            u32 start = (part * args.tokens + token) * (args.product_stride / 4);
            loaded[i] = products[start + i % COUNT * step];
        }
        UNROLL for (u32 i = 0; i < AT_ONCE * COUNT; i++) {
            sums[i % COUNT] += loaded[i] * float(first + i / COUNT < args.parts);
        }
    }
}

FN void store_halves(DEVICE u16* to, float low, float high) {
    *(DEVICE u32*)to = pack_halves(low, high);
}
