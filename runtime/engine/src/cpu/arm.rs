//! [`Simd`] in eight NEON registers, with the dot product of Armv8.2.
//!
//! Grace, Graviton 2 and Apple's M1 all have it. Three instructions are written as assembly, since
//! Rust has no stable intrinsic for them that needs no further feature.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use std::mem::transmute;

use super::simd::{LANES, Lanes, Simd, checked_set, per_register};

checked_set!(Neon, is_aarch64_feature_detected: "dotprod");

/// Adds to each lane of `sum` the four products of that lane's signed bytes.
#[inline]
#[target_feature(enable = "dotprod")]
fn signed_dot(weights: int32x4_t, inputs: int32x4_t, mut sum: int32x4_t) -> int32x4_t {
    // SAFETY: this function has the feature, and the instruction touches only these registers.
    unsafe {
        asm!(
            "sdot {sum:v}.4s, {weights:v}.16b, {inputs:v}.16b",
            sum = inout(vreg) sum,
            weights = in(vreg) weights,
            inputs = in(vreg) inputs,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

/// Four halves as floats.
#[inline(always)]
fn widen(halves: uint16x4_t) -> float32x4_t {
    let floats;
    // SAFETY: every arm64 processor has the instruction, which touches only these registers.
    unsafe {
        asm!(
            "fcvtl {floats:v}.4s, {halves:v}.4h",
            floats = lateout(vreg) floats,
            halves = in(vreg) halves,
            options(pure, nomem, nostack),
        );
    }
    floats
}

impl Simd for Neon {
    const NAME: &'static str = "NEON dot-product";
    const WIDE: bool = false;
    /// The instruction reads weights as signed, which is right for those below 128.
    const FULL_BYTES: bool = false;
    type Floats = [float32x4_t; 8];
    type Words = [int32x4_t; 8];

    #[inline(always)]
    fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        // SAFETY: `self` exists only if the processor has these instructions.
        unsafe { Self::enabled(work) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch is a hint, which never faults.
        unsafe {
            asm!(
                "prfm pldl1keep, [{address}]",
                address = in(reg) address,
                options(readonly, nostack, preserves_flags),
            );
        }
    }

    #[inline(always)]
    fn store(self, floats: Self::Floats) -> Lanes {
        // SAFETY: both types are 32 floats.
        unsafe { transmute::<Self::Floats, Lanes>(floats) }
    }

    // Everything is loaded as bytes, which need no alignment.
    per_register! {
        for i in [0, 1, 2, 3, 4, 5, 6, 7]:

        fn splat(value: f32) -> Self::Floats {
            vdupq_n_f32(value)
        }

        fn load_f32(bytes: &[u8; 4 * LANES]) -> Self::Floats {
            vreinterpretq_f32_u8(vld1q_u8(bytes[16 * i..].as_ptr()))
        }

        fn load_f16(bytes: &[u8; 2 * LANES]) -> Self::Floats {
            widen(vreinterpret_u16_u8(vld1_u8(bytes[8 * i..].as_ptr())))
        }

        fn load_bf16(bytes: &[u8; 2 * LANES]) -> Self::Floats {
            let halves = vreinterpret_u16_u8(vld1_u8(bytes[8 * i..].as_ptr()));
            vreinterpretq_f32_u32(vshll_n_u16::<16>(halves))
        }

        fn mul(a: Self::Floats, b: Self::Floats) -> Self::Floats {
            vmulq_f32(a[i], b[i])
        }

        fn mul_add(a: Self::Floats, b: Self::Floats, sum: Self::Floats) -> Self::Floats {
            vfmaq_f32(sum[i], a[i], b[i])
        }

        fn splat_word(word: i32) -> Self::Words {
            vdupq_n_s32(word)
        }

        fn load_words(bytes: &[u8; 4 * LANES]) -> Self::Words {
            vreinterpretq_s32_u8(vld1q_u8(bytes[16 * i..].as_ptr()))
        }

        fn to_floats(words: Self::Words) -> Self::Floats {
            vcvtq_f32_s32(words[i])
        }

        fn shift(words: Self::Words, left: i32) -> Self::Words {
            let unsigned = vreinterpretq_u32_s32(words[i]);
            vreinterpretq_s32_u32(vshlq_u32(unsigned, vdupq_n_s32(left)))
        }

        fn and(a: Self::Words, b: Self::Words) -> Self::Words {
            vandq_s32(a[i], b[i])
        }

        fn or(a: Self::Words, b: Self::Words) -> Self::Words {
            vorrq_s32(a[i], b[i])
        }

        fn dot(weights: Self::Words, inputs: Self::Words, sum: Self::Words) -> Self::Words {
            signed_dot(weights[i], inputs[i], sum[i])
        }

        fn dot_centred(weights: Self::Words, inputs: Self::Words, sum: Self::Words) -> Self::Words {
            let top_bits = vreinterpretq_s32_s8(vdupq_n_s8(i8::MIN));
            signed_dot(veorq_s32(weights[i], top_bits), inputs[i], sum[i])
        }
    }
}
