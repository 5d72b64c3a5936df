// Choosing each token's experts from the router's scores.
//
// Token t's choice number c has the index c × tokens + t, in `choices`, in the hidden activations
// and in the experts' products. So those products are parts, which add up like any others. A
// choice's weight is applied to its hidden activations.
#pragma once

#include "common.h"

enum : u32 {
    MAX_EXPERTS = 512,
    MAX_USED_EXPERTS = 32,
    ROUTING_WARPS = 16,
    ROUTING_THREADS = LANES * ROUTING_WARPS,
};

struct alignas(16) Routing {
    u32 keys[MAX_EXPERTS];  // see ranking_key
    float scores[MAX_EXPERTS];
    u32 chosen[MAX_USED_EXPERTS];  // the best first
};

// The first row tile of an expert's matrix.
FN u32 expert_tile(CONSTANT Args& args, u32 expert) { return expert * (args.rows / TILE_ROWS); }

// An expert's list: its length, and then the indices of the choices that name the expert.
FN DEVICE u32* expert_members(CONSTANT Args& args, u32 expert) {
    return args.members + expert * (1 + args.tokens);
}

// A 31-bit number that orders experts by their scores. Its low bits are given up to the expert's
// number, so that no two are equal: scores that differ by under one part in 8,192 may tie.
FN u32 ranking_key(float score, u32 expert) {
    enum : u32 { SIGN = 0x80000000 };
    u32 bits = bits_of(score);
    u32 ordered = bits & SIGN ? ~bits : bits | SIGN;
    return ((ordered >> 1) | (MAX_EXPERTS - 1)) - expert;
}

// The whole block fills `routing` for one token. The scores have this many parts.
template <u32 WARPS>
FN void choose_experts(CONSTANT Args& args, Place at, u32 token, u32 parts, SHARED Routing& routing) {
    static_assert(LANES * WARPS >= MAX_EXPERTS, "each expert needs a thread");
    u32 index = thread_index(at);
    u32 stride = divide_up(args.experts, CHUNK) * CHUNK;
    if (index < stride) {
        float score = 0;
        for (u32 part = 0; part < parts; part++) {
            score += args.scores[(part * args.tokens + token) * stride + index];
        }
        // This replaces a NaN, which would spoil the weights of the others.
        score = larger(score, VERY_LOW);
        routing.scores[index] = score;
        routing.keys[index] = index < args.experts ? ranking_key(score, index) : 0;
    }
    barrier();

    // Four lanes count the experts that precede each one.
    SHARED const u32x4* quads = (SHARED const u32x4*)routing.keys + at.lane % 4;
    for (u32 first = at.warp * LANES / 4; first < args.experts; first += WARPS * LANES / 4) {
        u32 expert = first + at.lane / 4;
        u32 key = routing.keys[expert];
        u32 count = 0;
        KEEP_ROLLED for (u32 start = 0; start < stride / 4; start += CHUNK / 4) {
            UNROLL for (u32 quad = 0; quad < CHUNK / 4; quad += 4) {
                u32x4 others = quads[start + quad];
                // The sign of the difference takes fewer instructions than a comparison.
                UNROLL for (u32 i = 0; i < 4; i++) count += (key - others[i]) >> 31;
            }
        }

        u32 rank = u32(sum_across<0, 2>(float(count), at.lane));
        bool is_chosen = expert < args.experts && rank < args.used_experts;
        if (is_chosen && at.lane % 4 == 0) routing.chosen[rank] = expert;
    }
    barrier();
}

// The softmax of the chosen experts' scores.
FN float expert_weight(CONSTANT Args& args, SHARED const Routing& routing, u32 choice) {
    float own = routing.scores[routing.chosen[choice]];
    float total = 0;
    for (u32 other = 0; other < args.used_experts; other++) {
        total += power_of_two(LOG2_E * (routing.scores[routing.chosen[other]] - own));
    }
    return reciprocal(total);
}

// Writes `choices`, ahead of a matrix kernel. A block takes one token.
FN void route_token(CONSTANT Args& args, Place at, SHARED Routing& routing) {
    admit_next_kernel();
    await_previous_kernel();
    choose_experts<ROUTING_WARPS>(args, at, at.block_x, args.parts, routing);

    u32 choice = thread_index(at);
    if (choice >= args.used_experts) return;
    Choice chosen = {routing.chosen[choice], expert_weight(args, routing, choice)};
    args.choices[choice * args.tokens + at.block_x] = chosen;
}

// Writes `members` from `choices`. A block takes one expert.
FN void list_members(CONSTANT Args& args, Place at, SHARED u32* counts) {
    admit_next_kernel();
    await_previous_kernel();

    u32 expert = at.block_x;
    u32 choices = args.used_experts * args.tokens;
    u32 count = 0;
    for (u32 i = thread_index(at); i < choices; i += ROUTING_THREADS) {
        count += args.choices[i].expert == expert;
    }

    Span span = allot<ROUTING_WARPS>(count, at, counts);
    DEVICE u32* members = expert_members(args, expert);
    if (thread_index(at) == 0) members[0] = span.total;
    for (u32 i = thread_index(at); i < choices; i += ROUTING_THREADS) {
        if (args.choices[i].expert == expert) members[1 + span.start++] = i;
    }
}
