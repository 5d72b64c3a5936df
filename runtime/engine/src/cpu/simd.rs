//! Vectors of 32 lanes, one for each row of a strip, and their portable form.

use std::array::from_fn;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

pub(super) const LANES: usize = 32;

pub(super) type Lanes = [f32; LANES];

/// An instruction set. Holding a value proves that the processor has it.
pub(super) trait Simd: Copy + Send + Sync + 'static {
    const NAME: &'static str;
    /// Whether four inputs' sums fit in registers at once, or only two.
    const WIDE: bool;
    /// Whether [`Self::dot`] is exact for weights up to 255. If not, it must be for those below
    /// 128, and full bytes go to [`Self::dot_centred`].
    const FULL_BYTES: bool;
    /// Whether [`Self::dot`] keeps two `i16` sums in each word, with two products added to each.
    /// Only such a set has [`Self::widen_centred`] and [`Self::dot_pairs`].
    const NARROW_SUMS: bool = false;

    /// An `f32` in each lane.
    type Floats: Copy;
    /// An `i32`, or four bytes, in each lane.
    type Words: Copy;

    /// Compiles `work`, which must be inlined, for this instruction set.
    fn enable<R>(self, work: impl FnOnce() -> R) -> R;
    fn prefetch(self, _address: *const u8) {}

    fn splat(self, value: f32) -> Self::Floats;
    fn load_f32(self, bytes: &[u8; 4 * LANES]) -> Self::Floats;
    fn load_f16(self, bytes: &[u8; 2 * LANES]) -> Self::Floats;
    fn load_bf16(self, bytes: &[u8; 2 * LANES]) -> Self::Floats;
    fn store(self, floats: Self::Floats) -> Lanes;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul_add(self, a: Self::Floats, b: Self::Floats, sum: Self::Floats) -> Self::Floats;

    fn splat_word(self, word: i32) -> Self::Words;
    fn load_words(self, bytes: &[u8; 4 * LANES]) -> Self::Words;
    fn to_floats(self, words: Self::Words) -> Self::Floats;
    /// Shifts each word left, or right by a negative count.
    fn shift(self, words: Self::Words, left: i32) -> Self::Words;
    fn and(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn or(self, a: Self::Words, b: Self::Words) -> Self::Words;
    /// Adds the four products of unsigned weights and signed inputs, which are never -128.
    fn dot(self, weights: Self::Words, inputs: Self::Words, sum: Self::Words) -> Self::Words;
    /// The same, with 128 taken from each weight. Its sums are never narrow.
    fn dot_centred(
        self,
        _weights: Self::Words,
        _inputs: Self::Words,
        _sum: Self::Words,
    ) -> Self::Words {
        unreachable!("{} multiplies full bytes", Self::NAME)
    }
    /// Bytes 0 and 2 of each word as `i16`, with 128 taken from each.
    fn widen_centred(self, _weights: Self::Words) -> Self::Words {
        unreachable!("{} has no narrow sums", Self::NAME)
    }
    /// Adds the two products of a word's `i16`.
    fn dot_pairs(self, _a: Self::Words, _b: Self::Words, _sum: Self::Words) -> Self::Words {
        unreachable!("{} has no narrow sums", Self::NAME)
    }
}

/// Defines methods from their code for one register, which is repeated with `$i` set to each of the
/// `$registers`. A closure could not do this, since it would lose the instruction set.
macro_rules! per_register {
    (
        for $i:ident in $registers:tt:
        $(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)*
    ) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            // SAFETY: `self` exists only if the processor has these instructions, and each load is
            // of one register's share of an array that fills them all.
            unsafe { per_register!(@each $registers, $i, $body) }
        }
    )*};
    (@each [$($index:literal),*], $i:ident, $body:expr) => {
        [$({
            #[allow(unused_variables)]
            let $i: usize = $index;
            $body
        }),*]
    };
}

/// Declares a type whose only constructor checks that the processor has the features.
macro_rules! checked_set {
    ($name:ident, $is_detected:ident: $($feature:tt),*) => {
        #[derive(Clone, Copy)]
        pub(super) struct $name(());

        impl $name {
            pub fn detect() -> Option<Self> {
                let is_supported = $($is_detected!($feature))&&*;
                is_supported.then_some(Self(()))
            }

            $(#[target_feature(enable = $feature)])*
            fn enabled<R>(work: impl FnOnce() -> R) -> R {
                work()
            }
        }
    };
}

pub(super) use {checked_set, per_register};

/// Plain loops, which the compiler vectorises for the target's baseline.
#[derive(Clone, Copy)]
pub(super) struct Portable;

impl Simd for Portable {
    const NAME: &'static str = "portable";
    const WIDE: bool = false;
    const FULL_BYTES: bool = true;
    type Floats = Lanes;
    type Words = [i32; LANES];

    fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    fn splat(self, value: f32) -> Lanes {
        [value; LANES]
    }

    fn load_f32(self, bytes: &[u8; 4 * LANES]) -> Lanes {
        from_fn(|lane| f32::from_le_bytes(bytes.as_chunks().0[lane]))
    }

    fn load_f16(self, bytes: &[u8; 2 * LANES]) -> Lanes {
        let halves: [f16; LANES] = from_fn(|lane| f16::from_le_bytes(bytes.as_chunks().0[lane]));
        let mut floats = [0.0; LANES];
        halves.convert_to_f32_slice(&mut floats);
        floats
    }

    fn load_bf16(self, bytes: &[u8; 2 * LANES]) -> Lanes {
        from_fn(|lane| bf16::from_le_bytes(bytes.as_chunks().0[lane]).to_f32())
    }

    fn store(self, floats: Lanes) -> Lanes {
        floats
    }

    fn mul(self, a: Lanes, b: Lanes) -> Lanes {
        from_fn(|lane| a[lane] * b[lane])
    }

    fn mul_add(self, a: Lanes, b: Lanes, sum: Lanes) -> Lanes {
        from_fn(|lane| a[lane] * b[lane] + sum[lane])
    }

    fn splat_word(self, word: i32) -> Self::Words {
        [word; LANES]
    }

    fn load_words(self, bytes: &[u8; 4 * LANES]) -> Self::Words {
        from_fn(|lane| i32::from_le_bytes(bytes.as_chunks().0[lane]))
    }

    fn to_floats(self, words: Self::Words) -> Lanes {
        words.map(|word| word as f32)
    }

    fn shift(self, words: Self::Words, left: i32) -> Self::Words {
        words.map(|word| {
            if left < 0 {
                (word.cast_unsigned() >> -left).cast_signed()
            } else {
                word << left
            }
        })
    }

    fn and(self, a: Self::Words, b: Self::Words) -> Self::Words {
        from_fn(|lane| a[lane] & b[lane])
    }

    fn or(self, a: Self::Words, b: Self::Words) -> Self::Words {
        from_fn(|lane| a[lane] | b[lane])
    }

    fn dot(self, weights: Self::Words, inputs: Self::Words, sum: Self::Words) -> Self::Words {
        from_fn(|lane| {
            let product = |byte: i32| {
                let weight = (weights[lane] >> (8 * byte)) & 0xff;
                let input = (inputs[lane] >> (8 * byte)) as i8;
                weight * i32::from(input)
            };
            sum[lane] + product(0) + product(1) + product(2) + product(3)
        })
    }
}
