// What the two layouts of attention have in common. SIZE is the size of a head.
#pragma once

#include "common.h"

// Where a key head of a sequence starts, in the keys and in the values.
FN u64 head_start(CONSTANT Args& args, u32 sequence, u32 kv_head) {
    return u64(sequence * args.kv_heads + kv_head) * (args.context * args.head_size);
}

// One key head's cache. A warp has registers for the sums of 128 columns, so a larger head is cut
// into slices, each of which computes the same scores. `values` starts at the slice.
template <u32 SIZE>
struct Head {
    enum : u32 { COLUMNS = SIZE < 128 ? SIZE : 128, SLICES = SIZE / COLUMNS };
    DEVICE const u16* keys;
    DEVICE const u16* values;
};

template <u32 SIZE>
FN Head<SIZE> cached_head(CONSTANT Args& args, u32 sequence, u32 kv_head, u32 first_column) {
    u64 start = head_start(args, sequence, kv_head);
    return Head<SIZE>{args.keys + start, args.values + start + first_column * KEY_BLOCK};
}

// Whether the query at `position` sees `key`. For a later key the difference wraps around.
FN bool sees(CONSTANT Args& args, u32 position, u32 key) { return position - key < args.window; }

FN u32 first_visible_block(CONSTANT Args& args, u32 position) {
    return (position - smaller(position, args.window - 1)) / KEY_BLOCK;
}

// With log₂e in it, the softmax can use powers of two.
FN float score_scale(CONSTANT Args& args) { return LOG2_E * args.scale; }
