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

struct Routing {
    float scores[MAX_EXPERTS];
    u32 chosen[MAX_USED_EXPERTS];  // the best first
};

// The first row tile of an expert's matrix.
FN u32 expert_tile(CONSTANT Args& args, u32 expert) { return expert * (args.rows / TILE_ROWS); }

// An expert's list: its length, and then the indices of the choices that name the expert.
FN DEVICE u32* expert_members(CONSTANT Args& args, u32 expert) {
    return args.members + expert * (1 + args.tokens);
}

// The whole block fills `routing` for one token. The scores have `parts` parts.
template <u32 WARPS>
FN void choose_experts(CONSTANT Args& args, Place at, u32 token, SHARED Routing& routing) {
    u32 index = thread_index(at);
    u32 stride = divide_up(args.experts, CHUNK) * CHUNK;
    for (u32 expert = index; expert < args.experts; expert += LANES * WARPS) {
        float score = 0;
        for (u32 part = 0; part < args.parts; part++) {
            score += args.scores[(part * args.tokens + token) * stride + expert];
        }
        // This replaces a NaN, which would have no rank.
        routing.scores[expert] = larger(score, VERY_LOW);
    }
    barrier();

    // Four lanes count the experts that precede each one.
    for (u32 first = at.warp * LANES / 4; first < args.experts; first += WARPS * LANES / 4) {
        u32 expert = first + at.lane / 4;
        float score = routing.scores[smaller(expert, args.experts - 1)];
        u32 count = 0;
        for (u32 other = at.lane % 4; other < args.experts; other += 4) {
            count += precedes(routing.scores[other], other, score, expert);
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
    choose_experts<ROUTING_WARPS>(args, at, at.block_x, routing);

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
