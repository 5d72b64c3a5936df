//! [`Simd`] in two 512-bit registers, and in four of 256 bits.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use super::simd::{LANES, Lanes, Simd, checked_set, per_register};

/// The methods of [`Simd`] that do not depend on the width of a register.
macro_rules! shared_methods {
    () => {
        #[inline(always)]
        fn enable<R>(self, work: impl FnOnce() -> R) -> R {
            // SAFETY: `self` exists only if the processor has these instructions.
            unsafe { Self::enabled(work) }
        }

        #[inline(always)]
        fn prefetch(self, address: *const u8) {
            // SAFETY: a prefetch is a hint, which never faults.
            unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
        }

        #[inline(always)]
        fn store(self, floats: Self::Floats) -> Lanes {
            // SAFETY: both types are 32 floats.
            unsafe { transmute::<Self::Floats, Lanes>(floats) }
        }
    };
}

checked_set!(
    Avx512, is_x86_feature_detected: "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni"
);
checked_set!(Avx2, is_x86_feature_detected: "avx2", "fma", "f16c");

impl Simd for Avx512 {
    const NAME: &'static str = "AVX-512 VNNI";
    const WIDE: bool = true;
    const FULL_BYTES: bool = true;
    type Floats = [__m512; 2];
    type Words = [__m512i; 2];

    shared_methods!();

    per_register! {
        for i in [0, 1]:

        fn splat(value: f32) -> Self::Floats {
            _mm512_set1_ps(value)
        }

        fn load_f32(bytes: &[u8; 4 * LANES]) -> Self::Floats {
            _mm512_loadu_ps(bytes[64 * i..].as_ptr().cast())
        }

        fn load_f16(bytes: &[u8; 2 * LANES]) -> Self::Floats {
            _mm512_cvtph_ps(_mm256_loadu_si256(bytes[32 * i..].as_ptr().cast()))
        }

        fn load_bf16(bytes: &[u8; 2 * LANES]) -> Self::Floats {
            let halves = _mm256_loadu_si256(bytes[32 * i..].as_ptr().cast());
            let widened = _mm512_cvtepu16_epi32(halves);
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(widened))
        }

        fn mul(a: Self::Floats, b: Self::Floats) -> Self::Floats {
            _mm512_mul_ps(a[i], b[i])
        }

        fn mul_add(a: Self::Floats, b: Self::Floats, sum: Self::Floats) -> Self::Floats {
            _mm512_fmadd_ps(a[i], b[i], sum[i])
        }

        fn splat_word(word: i32) -> Self::Words {
            _mm512_set1_epi32(word)
        }

        fn load_words(bytes: &[u8; 4 * LANES]) -> Self::Words {
            _mm512_loadu_si512(bytes[64 * i..].as_ptr().cast())
        }

        fn to_floats(words: Self::Words) -> Self::Floats {
            _mm512_cvtepi32_ps(words[i])
        }

        fn shift(words: Self::Words, left: i32) -> Self::Words {
            match left {
                0.. => _mm512_sll_epi32(words[i], _mm_cvtsi32_si128(left)),
                _ => _mm512_srl_epi32(words[i], _mm_cvtsi32_si128(-left)),
            }
        }

        fn and(a: Self::Words, b: Self::Words) -> Self::Words {
            _mm512_and_si512(a[i], b[i])
        }

        fn or(a: Self::Words, b: Self::Words) -> Self::Words {
            _mm512_or_si512(a[i], b[i])
        }

        fn dot(weights: Self::Words, inputs: Self::Words, sum: Self::Words) -> Self::Words {
            _mm512_dpbusd_epi32(sum[i], weights[i], inputs[i])
        }
    }
}

/// Returns `sum`, but hides where it came from. Otherwise the compiler regroups a chain of additions
/// so that all the products come first, and 16 registers cannot hold them.
#[inline]
#[target_feature(enable = "avx2")]
fn in_order(mut sum: __m256i) -> __m256i {
    // SAFETY: there is no instruction, only a comment.
    unsafe {
        asm!(
            "/* {sum} */",
            sum = inout(ymm_reg) sum,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

impl Simd for Avx2 {
    const NAME: &'static str = "AVX2";
    const WIDE: bool = false;
    /// Pairs of products are summed in 16 bits, which holds weights up to 128.
    const FULL_BYTES: bool = false;
    const NARROW_SUMS: bool = true;
    type Floats = [__m256; 4];
    type Words = [__m256i; 4];

    shared_methods!();

    per_register! {
        for i in [0, 1, 2, 3]:

        fn splat(value: f32) -> Self::Floats {
            _mm256_set1_ps(value)
        }

        fn load_f32(bytes: &[u8; 4 * LANES]) -> Self::Floats {
            _mm256_loadu_ps(bytes[32 * i..].as_ptr().cast())
        }

        fn load_f16(bytes: &[u8; 2 * LANES]) -> Self::Floats {
            _mm256_cvtph_ps(_mm_loadu_si128(bytes[16 * i..].as_ptr().cast()))
        }

        fn load_bf16(bytes: &[u8; 2 * LANES]) -> Self::Floats {
            let halves = _mm_loadu_si128(bytes[16 * i..].as_ptr().cast());
            let widened = _mm256_cvtepu16_epi32(halves);
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(widened))
        }

        fn mul(a: Self::Floats, b: Self::Floats) -> Self::Floats {
            _mm256_mul_ps(a[i], b[i])
        }

        fn mul_add(a: Self::Floats, b: Self::Floats, sum: Self::Floats) -> Self::Floats {
            _mm256_fmadd_ps(a[i], b[i], sum[i])
        }

        fn splat_word(word: i32) -> Self::Words {
            _mm256_set1_epi32(word)
        }

        fn load_words(bytes: &[u8; 4 * LANES]) -> Self::Words {
            _mm256_loadu_si256(bytes[32 * i..].as_ptr().cast())
        }

        fn to_floats(words: Self::Words) -> Self::Floats {
            _mm256_cvtepi32_ps(words[i])
        }

        fn shift(words: Self::Words, left: i32) -> Self::Words {
            match left {
                0.. => _mm256_sll_epi32(words[i], _mm_cvtsi32_si128(left)),
                _ => _mm256_srl_epi32(words[i], _mm_cvtsi32_si128(-left)),
            }
        }

        fn and(a: Self::Words, b: Self::Words) -> Self::Words {
            _mm256_and_si256(a[i], b[i])
        }

        fn or(a: Self::Words, b: Self::Words) -> Self::Words {
            _mm256_or_si256(a[i], b[i])
        }

        fn dot(weights: Self::Words, inputs: Self::Words, sum: Self::Words) -> Self::Words {
            in_order(_mm256_add_epi16(sum[i], _mm256_maddubs_epi16(weights[i], inputs[i])))
        }

        fn widen_centred(weights: Self::Words) -> Self::Words {
            let even_bytes = _mm256_and_si256(weights[i], _mm256_set1_epi16(0xff));
            _mm256_sub_epi16(even_bytes, _mm256_set1_epi16(128))
        }

        fn dot_pairs(a: Self::Words, b: Self::Words, sum: Self::Words) -> Self::Words {
            in_order(_mm256_add_epi32(sum[i], _mm256_madd_epi16(a[i], b[i])))
        }

        fn dot_centred(weights: Self::Words, inputs: Self::Words, sum: Self::Words) -> Self::Words {
            let signed = _mm256_xor_si256(weights[i], _mm256_set1_epi8(i8::MIN));
            // The instruction wants unsigned weights, so their signs move to the inputs.
            let magnitudes = _mm256_abs_epi8(signed);
            let flipped_inputs = _mm256_sign_epi8(inputs[i], signed);
            let pairs = _mm256_maddubs_epi16(magnitudes, flipped_inputs);
            _mm256_add_epi32(sum[i], _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
        }
    }
}
