// Plain forms of what some GPUs have instructions for. A dialect with a faster form defines the
// HAS_ macro that guards the plain one. The comments here are the contract for all forms.
#pragma once

#ifndef HAS_BYTE_PERMUTE
// Bytes 2 × pair and 2 × pair + 1 as two f16, each 1024 too large. This needs no conversion,
// because the f16 with the bits 0x6400 + n is 1024 + n.
FN u32 bytes_plus_1024(u32 bytes, u32 pair) {
    u32 two = bytes >> (16 * pair);
    return (two & 0xff) | ((two & 0xff00) << 8) | 0x64006400;
}
#endif

#ifndef HAS_HALF_SELECTORS
FN u32 low_half_twice(u32 pair) { return (pair & 0xffff) * BOTH_HALVES; }
FN u32 high_half_twice(u32 pair) { return (pair >> 16) * BOTH_HALVES; }
#endif

// Whether fma_halves is sure to compute with subnormal numbers, and not to take them for zero.
#ifdef HAS_SUBNORMAL_HALVES
enum : bool { KEEPS_SUBNORMALS = true };
#else
enum : bool { KEEPS_SUBNORMALS = false };
#endif

#ifndef HAS_MASKED_OR
// The same for the bits under a mask, which covers at most the low byte of each half.
FN u32 bits_plus_1024(u32 bits, u32 mask) { return (bits & mask) | 0x64006400; }
#endif

#ifndef HAS_MMA
FN float dot_halves(u32 x, u32 y, float sum) {
    return sum + low_half(x) * low_half(y) + high_half(x) * high_half(y);
}

// Multiplies each of M left tiles with each of N right ones, into sums[M][N]. For one of each, a
// warp computes sums[16][8] += left[16][16] × right[8][16]ᵀ, from f16 to f32. Lane 4g + t holds
//   left:  a quarter of row g in words 0 and 2, and the same quarter of row g + 8 in words 1 and 3
//   right: that quarter of row g
//   sums:  [g][2t], [g][2t + 1], [g + 8][2t], [g + 8][2t + 1]
// Which columns make up quarter t does not matter, as long as both sides agree.
template <u32 M, u32 N>
FN void multiply_tiles(THREAD const u32x4* left, THREAD const u32x2* right, THREAD f32x4* sums,
                       u32 lane) {
    // Unrolled, this loop would hold more shuffled values than there are registers.
    KEEP_ROLLED for (u32 quarter = 0; quarter < 4; quarter++) {
        u32 rows[M][4];
        UNROLL for (u32 i = 0; i < 4 * M; i++) {
            rows[i / 4][i % 4] = shuffle(left[i / 4][i % 4], lane / 4 * 4 + quarter);
        }

        UNROLL for (u32 i = 0; i < 2 * N; i++) {
            u32 n = i / 2;
            u32 column = i % 2;
            u32 owner = lane % 4 * 8 + column * 4 + quarter;
            u32 first = shuffle(right[n][0], owner);
            u32 second = shuffle(right[n][1], owner);

            UNROLL for (u32 j = 0; j < 2 * M; j++) {
                u32 m = j / 2;
                u32 side = j % 2;
                float sum = dot_halves(rows[m][side], first, sums[m * N + n][2 * side + column]);
                sums[m * N + n][2 * side + column] = dot_halves(rows[m][2 + side], second, sum);
            }
        }
    }
}
#endif

#ifndef HAS_STREAMING_LOAD
// A load that should not push other data out of the cache.
FN u32x4 load_once(DEVICE const u32x4* from) { return *from; }
FN u32x2 load_once(DEVICE const u32x2* from) { return *from; }
FN u32 load_once(DEVICE const u32* from) { return *from; }

// Keeps the compiler from putting off the loads above until their values are needed.
FN void start_loads() {}
#endif

#ifndef HAS_ASYNC_COPY
// A copy that is complete once the same thread has called await_copies.
FN void start_copy(SHARED u32x4* to, DEVICE const u32x4* from) { *to = *from; }
FN void await_copies() {}
#endif

#ifndef HAS_OVERLAP
// A kernel may start once its predecessor admits it. Until it has awaited that kernel, it may read
// only what no kernel in flight writes (weights and the batch), and write only shared memory.
FN void admit_next_kernel() {}
FN void await_previous_kernel() {}

// A hint that these bytes will soon be read. Address and size are multiples of 16.
FN void prefetch(DEVICE const void*, u32) {}
#endif
