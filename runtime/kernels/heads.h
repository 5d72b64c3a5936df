// From `products` to queries and the cache, where the ROTATE epilogue cannot do it: the products
// are in parts, or the model has a bias or a norm for each head. SIZE is the size of a head.
#pragma once

#include "epilogue.h"

enum : u32 { HEADS_WARPS = 4 };

// Some query heads of one key head, and perhaps its key and value.
struct HeadList {
    u32 first_query, queries, kv_head;
    bool has_key_and_value;
};

// Numbers heads as the rows of the stacked matrices do.
FN u32 listed_head(CONSTANT Args& args, HeadList list, u32 item) {
    if (item < list.queries) return list.first_query + item;
    return args.heads + list.kv_head + (item == list.queries ? 0 : args.kv_heads);
}

// A few neighbouring lanes share each head. `product_gains` holds the query's, then the key's.
template <u32 SIZE, u32 WARPS>
FN void finish_heads(CONSTANT Args& args, Place at, Target target, HeadList list) {
    enum : u32 {
        LANE_BITS = SIZE == 256 ? 5 : 4,
        HEAD_LANES = 1 << LANE_BITS,
        QUADS = SIZE / 4 / HEAD_LANES,
        WARP_HEADS = LANES / HEAD_LANES,
    };
    u32 items = list.queries + (list.has_key_and_value ? 2 : 0);
    u32 first_quad = at.lane % HEAD_LANES;
    DEVICE const f32x4* rope = (DEVICE const f32x4*)(args.rope + target.position * SIZE);

    // Neighbouring heads go to different warps, since a key and a value take different branches.
    for (u32 first = at.warp; first < items; first += WARPS * WARP_HEADS) {
        // Past the list's end a lane repeats the last head, since it must take part in shuffles.
        u32 item = first + at.lane / HEAD_LANES * WARPS;
        u32 head = listed_head(args, list, smaller(item, items - 1));
        bool is_normed = args.product_gains && head < args.heads + args.kv_heads;
        u32 first_gain = head < args.heads ? 0 : SIZE / 4;

        f32x4 values[QUADS] = {};
        f32x4 angles[QUADS];
        f32x4 gains[QUADS] = {};
        UNROLL for (u32 i = 0; i < QUADS; i++) {
            u32 quad = first_quad + i * HEAD_LANES;
            angles[i] = rope[quad];
            if (args.bias) values[i] = ((DEVICE const f32x4*)args.bias)[head * SIZE / 4 + quad];
            if (is_normed) gains[i] = ((DEVICE const f32x4*)args.product_gains)[first_gain + quad];
        }
        u32 start = head * SIZE / 4 + first_quad;
        add_parts<QUADS, MAX_PARTS>(args, target.token, start, HEAD_LANES, values);

        float squares = 0;
        UNROLL for (u32 i = 0; i < QUADS; i++) squares += sum_of_squares(values[i]);
        float scale = norm_scale(args, sum_across<0, LANE_BITS>(squares, at.lane), SIZE);
        if (item >= items) continue;

        UNROLL for (u32 i = 0; i < QUADS; i++) {
            f32x4 x = is_normed ? values[i] * scale * gains[i] : values[i];
            f32x4 angle = angles[i];
            u32 row = head * SIZE + 4 * (first_quad + i * HEAD_LANES);
            rotate_and_cache(args, target, row, f32x2{x[0], x[1]}, f32x2{angle[0], angle[1]});
            rotate_and_cache(args, target, row + 2, f32x2{x[2], x[3]}, f32x2{angle[2], angle[3]});
        }
    }
}

// A block takes one key head of one token, with its queries.
template <u32 SIZE>
FN void finish_key_head(CONSTANT Args& args, Place at) {
    admit_next_kernel();
    Target target = target_of(args, at.block_y);
    await_previous_kernel();

    u32 queries = args.heads / args.kv_heads;
    HeadList list = {at.block_x * queries, queries, at.block_x, true};
    finish_heads<SIZE, HEADS_WARPS>(args, at, target, list);
}
