// Apple GPUs, in Metal Shading Language 3.1. That is C++14 without lambdas, derived classes or
// global variables.
#pragma once

#include <metal_stdlib>

#define DEVICE device
#define SHARED threadgroup
#define THREAD thread
#define CONSTANT constant
#define FN inline __attribute__((always_inline))
#define SHARED_VARIABLE threadgroup
#define KERNEL(name, warps, resident)                                               \
    [[max_total_threads_per_threadgroup(32 * (warps))]] kernel void name(           \
        constant Args& args [[buffer(0)]], uint lane [[thread_index_in_simdgroup]], \
        uint warp [[simdgroup_index_in_threadgroup]], uint2 block [[threadgroup_position_in_grid]])
#define HERE (Place{lane, warp, block[0], block[1]})

typedef uint2 u32x2;
typedef uint4 u32x4;
typedef float2 f32x2;
typedef float4 f32x4;

FN u32 bits_of(float x) { return as_type<u32>(x); }
FN float float_of(u32 bits) { return as_type<float>(bits); }
FN float larger(float x, float y) { return metal::fmax(x, y); }

FN void barrier() { metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup); }
FN u32 shuffle(u32 value, u32 lane) { return metal::simd_shuffle(value, u16(lane)); }

FN float power_of_two(float x) { return metal::exp2(x); }
FN float reciprocal(float x) { return 1.0f / x; }
FN float inverse_root(float x) { return metal::rsqrt(x); }

FN int dot4(u32 unsigned_bytes, u32 signed_bytes, int sum) {
    uchar4 x = as_type<uchar4>(unsigned_bytes);
    char4 y = as_type<char4>(signed_bytes);
    return sum + x[0] * y[0] + x[1] * y[1] + x[2] * y[2] + x[3] * y[3];
}

FN float low_half(u32 pair) { return as_type<half2>(pair)[0]; }
FN float high_half(u32 pair) { return as_type<half2>(pair)[1]; }

FN u32 pack_halves(float low, float high) {
    half2 pair = {half(metal::clamp(low, -F16_MAX, F16_MAX)),
                  half(metal::clamp(high, -F16_MAX, F16_MAX))};
    return as_type<u32>(pair);
}

FN u32 add_halves(u32 x, u32 y) { return as_type<u32>(as_type<half2>(x) + as_type<half2>(y)); }

FN u32 fma_halves(u32 x, u32 y, u32 z) {
    return as_type<u32>(metal::fma(as_type<half2>(x), as_type<half2>(y), as_type<half2>(z)));
}

#include "portable.h"
