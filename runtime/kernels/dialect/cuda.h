// NVIDIA, sm_75 and later, through clang's builtins and inline PTX. It needs no CUDA headers and no
// libdevice.
#pragma once

#define FN static inline __attribute__((device, always_inline))
#define SHARED_VARIABLE __attribute__((shared))
#define KERNEL(name, warps, resident)                                           \
    extern "C" __attribute__((global, launch_bounds(32 * (warps), (resident)))) \
    void name(const Args args)
#define HERE here()

#if __CUDA_ARCH__ < 750
#error "these kernels need the matrix units of sm_75 or later"
#endif

#include "vectors.h"

FN void barrier() { __syncthreads(); }
FN u32 shuffle(u32 value, u32 lane) { return __nvvm_shfl_sync_idx_i32(~0u, value, lane, 31); }

// The shuffle tells ptxas that the warp number is the same in all lanes.
FN Place here() {
    u32 index = __nvvm_read_ptx_sreg_tid_x();
    u32 lane = index % 32;
    u32 warp = shuffle(index / 32, 0);
    u32 block_x = __nvvm_read_ptx_sreg_ctaid_x();
    u32 block_y = __nvvm_read_ptx_sreg_ctaid_y();
    return {lane, warp, block_x, block_y};
}

FN float power_of_two(float x) { return __nvvm_ex2_approx_ftz_f(x); }
FN float reciprocal(float x) { return __nvvm_rcp_approx_ftz_f(x); }
FN float inverse_root(float x) { return __nvvm_rsqrt_approx_ftz_f(x); }

FN int dot4(u32 unsigned_bytes, u32 signed_bytes, int sum) {
    asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(unsigned_bytes), "r"(signed_bytes));
    return sum;
}

#if __CUDA_ARCH__ >= 800
FN u32 pack_halves(float low, float high) {
    u32 pair;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}
#else
FN u32 half_bits(float x) {
    float saturated = __builtin_fminf(larger(x, -F16_MAX), F16_MAX);
    return __builtin_bit_cast(u16, _Float16(saturated));
}

FN u32 pack_halves(float low, float high) { return half_bits(low) | (half_bits(high) << 16); }
#endif

FN u32 add_halves(u32 x, u32 y) {
    asm("add.rn.f16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
    return x;
}

FN u32 fma_halves(u32 x, u32 y, u32 z) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
    return x;
}

// -DPORTABLE leaves out the rest, so that the portable forms can be tested on an NVIDIA card.
// portable.h says what each function does.
#ifndef PORTABLE

#define HAS_BYTE_PERMUTE
// Each digit of the selector picks a byte of the result: 0 to 3 from `bytes`, and 4 for 0x64.
FN u32 bytes_plus_1024(u32 bytes, u32 pair) {
    u32 selector = pair ? 0x4342 : 0x4140;
    return __nvvm_prmt(bytes, 0x64646464, selector);
}

#define HAS_HALF_SELECTORS
// ptxas folds these into the instruction that uses the result.
FN u32 low_half_twice(u32 pair) {
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low};}" : "+r"(pair));
    return pair;
}

FN u32 high_half_twice(u32 pair) {
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high};}" : "+r"(pair));
    return pair;
}

#define HAS_SUBNORMAL_HALVES

#define HAS_MASKED_OR
// 0xea is the truth table of (a & b) | c. Left to itself, ptxas takes two instructions.
FN u32 bits_plus_1024(u32 bits, u32 mask) {
    asm("lop3.b32 %0, %0, %1, 0x64006400, 0xea;" : "+r"(bits) : "r"(mask));
    return bits;
}

FN void multiply_tile(u32x4 x, u32x2 y, f32x4& sum) {
    float s0 = sum[0], s1 = sum[1], s2 = sum[2], s3 = sum[3];
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(s0), "+f"(s1), "+f"(s2), "+f"(s3)
        : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(y[0]), "r"(y[1]));
#else
    // sm_75 takes eight columns at a time.
    UNROLL for (u32 i = 0; i < 2; i++) {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
            "{%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
            : "+f"(s0), "+f"(s1), "+f"(s2), "+f"(s3)
            : "r"(x[2 * i]), "r"(x[2 * i + 1]), "r"(y[i]));
    }
#endif
    sum = f32x4{s0, s1, s2, s3};
}

#define HAS_MMA
template <u32 M, u32 N>
FN void multiply_tiles(const u32x4* left, const u32x2* right, f32x4* sums, u32) {
    UNROLL for (u32 i = 0; i < M * N; i++) {
        u32 m = i % M;
        u32x4 x = left[m];
        u32 n = i / M;
        u32x2 y = right[n];
        multiply_tile(x, y, sums[m * N + n]);
    }
}

#define HAS_STREAMING_LOAD
FN u32x4 load_once(const u32x4* from) {
    u32 w0, w1, w2, w3;
    asm volatile("ld.global.cs.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(w0), "=r"(w1), "=r"(w2), "=r"(w3)
                 : "l"(from));
    return u32x4{w0, w1, w2, w3};
}

FN u32x2 load_once(const u32x2* from) {
    u32 w0, w1;
    asm volatile("ld.global.cs.v2.u32 {%0,%1}, [%2];" : "=r"(w0), "=r"(w1) : "l"(from));
    return u32x2{w0, w1};
}

FN u32 load_once(const u32* from) {
    u32 word;
    asm volatile("ld.global.cs.u32 %0, [%1];" : "=r"(word) : "l"(from));
    return word;
}

// ptxas moves no load across a warp's barrier.
FN void start_loads() { asm volatile("bar.warp.sync -1;" ::: "memory"); }

#if __CUDA_ARCH__ >= 800
#define HAS_ASYNC_COPY
FN void start_copy(u32x4* to, const u32x4* from) {
    // The instruction takes an offset into shared memory, which is address space 3.
    u32 address = u32(u64((__attribute__((address_space(3))) u32x4*)to));
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from) : "memory");
}

FN void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
#endif

// The host knows this limit too, and does not let older kernels overlap.
#if __CUDA_ARCH__ >= 900
#define HAS_OVERLAP
FN void admit_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }
FN void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

FN void prefetch(const void* from, u32 bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}
#endif

#endif  // PORTABLE

#include "portable.h"
