// AMD RDNA 3 and later in wave32 mode, through clang's builtins. It needs no ROCm headers and no
// device libraries.
#pragma once

#define FN static inline __attribute__((device, always_inline))
#define SHARED_VARIABLE __attribute__((shared))
#define KERNEL(name, warps, resident)                                                           \
    extern "C" __attribute__((global, amdgpu_flat_work_group_size(32 * (warps), 32 * (warps)))) \
    void name(const Args args)
#define HERE here()

#if defined(__GFX8__) || defined(__GFX9__) || defined(__GFX10__)
#error "these kernels need 32 lanes and the mixed-sign dot product of gfx11 or later"
#endif

#include "vectors.h"

FN Place here() {
    u32 index = __builtin_amdgcn_workitem_id_x();
    u32 lane = index % 32;
    u32 warp = __builtin_amdgcn_readfirstlane(index / 32);
    return {lane, warp, __builtin_amdgcn_workgroup_id_x(), __builtin_amdgcn_workgroup_id_y()};
}

FN void barrier() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

// The instruction addresses lanes in bytes.
FN u32 shuffle(u32 value, u32 lane) { return __builtin_amdgcn_ds_bpermute(lane * 4, value); }

FN float power_of_two(float x) { return __builtin_amdgcn_exp2f(x); }
FN float reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
FN float inverse_root(float x) { return __builtin_amdgcn_rsqf(x); }

FN int dot4(u32 unsigned_bytes, u32 signed_bytes, int sum) {
    return __builtin_amdgcn_sudot4(false, unsigned_bytes, true, signed_bytes, sum, false);
}

typedef _Float16 f16x2 __attribute__((ext_vector_type(2)));
FN f16x2 halves_of(u32 pair) { return __builtin_bit_cast(f16x2, pair); }

// The median of the three values.
FN float saturate_half(float x) { return __builtin_amdgcn_fmed3f(x, -F16_MAX, F16_MAX); }

FN u32 pack_halves(float low, float high) {
    f16x2 pair = {_Float16(saturate_half(low)), _Float16(saturate_half(high))};
    return __builtin_bit_cast(u32, pair);
}

FN u32 add_halves(u32 x, u32 y) { return __builtin_bit_cast(u32, halves_of(x) + halves_of(y)); }

FN u32 fma_halves(u32 x, u32 y, u32 z) {
    f16x2 pair = __builtin_elementwise_fma(halves_of(x), halves_of(y), halves_of(z));
    return __builtin_bit_cast(u32, pair);
}

#define HAS_BYTE_PERMUTE
// Each byte of the selector picks a byte of the result: 0 to 3 from `bytes`, and 4 for 0x64.
FN u32 bytes_plus_1024(u32 bytes, u32 pair) {
    u32 selector = pair ? 0x04030402 : 0x04010400;
    return __builtin_amdgcn_perm(0x64646464, bytes, selector);
}

// The matrix unit of gfx12 lays its operands out in another way, so gfx12 takes the portable form.
#ifdef __GFX11__
#define HAS_WMMA
typedef _Float16 f16x16 __attribute__((ext_vector_type(16)));

FN void multiply_squares(const SquareRow& left, const SquareRow& right, f32x8& sums) {
    f16x16 x = __builtin_bit_cast(f16x16, left);
    f16x16 y = __builtin_bit_cast(f16x16, right);
    sums = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(x, y, sums);
}
#endif

#include "portable.h"
