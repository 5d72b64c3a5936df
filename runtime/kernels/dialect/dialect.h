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
// A dialect without faster forms of the functions in portable.h includes that file.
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
