// What the two layouts of attention have in common. SIZE is the size of a head.
#pragma once

#include "common.h"

// Where a block of positions starts, in the keys and in the values.
template <u32 SIZE>
FN u64 block_offset(CONSTANT Args& args, u32 kv_head, u32 block) {
    return u64(kv_head * args.context + block * KEY_BLOCK) * SIZE;
}

// 1 / √SIZE, times log₂e so that the softmax can use powers of two.
template <u32 SIZE>
FN float score_scale() {
    return LOG2_E * inverse_root(float(SIZE));
}
