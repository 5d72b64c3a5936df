// Picks the dialect. Each one defines:
//
//   DEVICE SHARED THREAD CONSTANT    address spaces, for pointers and references
//   SHARED_VARIABLE                  declares a block's shared memory, inside a kernel
//   FN                               an inlined function
//   KERNEL(name, warps, resident)    a kernel with the argument `args`; `resident` is how many of
//                                    its blocks should fit on a core at once
//   HERE                             inside a kernel, the thread's Place
//   barrier                          waits for all threads of the block
//   shuffle                          reads another lane's value; all 32 lanes must call it
//   dot4                             adds the products of four unsigned and four signed bytes
//   pack_halves low_half high_half   two f16 in a word; packing saturates
//   add_halves fma_halves            arithmetic on both f16 of a word
//   bits_of float_of                 a float's bits, and back
//   larger power_of_two reciprocal inverse_root
//
// portable.h then adds plain forms of the functions that the dialect has no instructions for.
//
// A dialect that defines HAS_WMMA has AMD's kind of matrix unit. The kernels then use the files in
// wmma/ in place of those in mma/, and this function in place of multiply_tiles:
//
//   multiply_squares(left, right, sums)
//       A warp computes sums[16][16] += left[16][16] × right[16][16]ᵀ, from f16 to f32. Lanes j and
//       16 + j must both hold row j of each operand. Lane 16h + j has sums[2v + h][j] as value v.
#pragma once

#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#define KEEP_ROLLED _Pragma("clang loop unroll(disable)")
#else
#define UNROLL
#define KEEP_ROLLED
#endif

typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long u64;

// The largest finite f16.
#define F16_MAX 65504.0f

// Multiplying 16 bits by this copies them into both halves of a word.
enum : u32 { BOTH_HALVES = 0x10001 };

// Where a thread is in its grid.
struct Place {
    u32 lane, warp, block_x, block_y;
};

#if defined(__METAL_VERSION__)
#include "metal.h"
#elif defined(__HIP__)
#include "hip.h"
#elif defined(__CUDA__)
#include "cuda.h"
#else
#include "cpu.h"
#endif
