//! One strip of weights times every token's inputs.
//!
//! A token's sums are formed in the same order whatever tile it falls in, so batches do not
//! change results.

use gguf::{Format, GROUP};

use super::activations::{Block, Part};
use super::packing::{HALF_VECTOR_BYTES, Quantized, Strip, WORD_VECTOR_BYTES};
use super::simd::{Lanes, Simd};

/// How far ahead weights are requested. The hardware's own prefetcher stops at page boundaries.
const PREFETCH_BYTES: usize = 2048;
const CACHE_LINE: usize = 64;
/// Fewer tokens than this do not repay widening the weights.
const MIN_WIDENED_TOKENS: usize = 16;

/// `out[token] += strip × inputs[..][token]`, where `inputs` is `[group][token]`.
#[inline(always)]
pub(super) fn multiply<S: Simd>(simd: S, strip: Strip, inputs: &[Block], out: &mut [Lanes]) {
    if S::PREFERS_PAIRS && strip.format == Format::Q8_0 && out.len() >= MIN_WIDENED_TOKENS {
        return super::widened::multiply(simd, strip, inputs, out);
    }

    let done = if S::WIDE {
        tiles::<S, 4>(simd, strip, inputs, out, 0)
    } else {
        tiles::<S, 2>(simd, strip, inputs, out, 0)
    };
    tiles::<S, 1>(simd, strip, inputs, out, done);
}

/// Takes `T` tokens at a time from `first` on, and returns the first token that is left over.
#[inline(always)]
fn tiles<S: Simd, const T: usize>(
    simd: S,
    strip: Strip,
    inputs: &[Block],
    out: &mut [Lanes],
    mut first: usize,
) -> usize {
    let tokens = out.len();
    while let Some(out) = out[first..].first_chunk_mut::<T>() {
        let tile = Tile::<S, T> {
            simd,
            weights: strip.bytes,
            inputs,
            tokens,
            first,
        };

        let layout = Quantized::of(strip.format);
        let sums = match layout.map(|layout| (layout.bits, layout.has_offset)) {
            Some((4, false)) => tile.quantized::<4, false>(),
            Some((4, true)) => tile.quantized::<4, true>(),
            Some((5, false)) => tile.quantized::<5, false>(),
            Some((5, true)) => tile.quantized::<5, true>(),
            Some((6, _)) => tile.quantized::<6, false>(),
            Some(_) => tile.quantized::<8, false>(),
            None if strip.format == Format::F16 => tile.floats::<HALF_VECTOR_BYTES>(S::load_f16),
            None if strip.format == Format::BF16 => tile.floats::<HALF_VECTOR_BYTES>(S::load_bf16),
            None => tile.floats::<WORD_VECTOR_BYTES>(S::load_f32),
        };

        for (out, sums) in out.iter_mut().zip(sums) {
            for (out, sum) in out.iter_mut().zip(simd.store(sums)) {
                *out += sum;
            }
        }
        first += T;
    }
    first
}

/// Requests as many bytes as these, some way ahead of them.
#[inline(always)]
pub(super) fn prefetch_after(simd: impl Simd, bytes: &[u8]) {
    for line in 0..bytes.len() / CACHE_LINE {
        simd.prefetch(
            bytes
                .as_ptr()
                .wrapping_add(PREFETCH_BYTES + CACHE_LINE * line),
        );
    }
}

/// A strip of weights and `T` consecutive tokens, whose sums stay in registers.
#[derive(Clone, Copy)]
struct Tile<'a, S, const T: usize> {
    simd: S,
    weights: &'a [u8],
    inputs: &'a [Block],
    /// In the whole batch.
    tokens: usize,
    /// The tile's first token.
    first: usize,
}

impl<'a, S: Simd, const T: usize> Tile<'a, S, T> {
    #[inline(always)]
    fn inputs(self, group: usize) -> &'a [Block; T] {
        self.inputs[group * self.tokens + self.first..]
            .first_chunk()
            .expect("a block for each token")
    }

    /// Only the first tile prefetches. Later ones find the strip in the cache.
    #[inline(always)]
    fn prefetch(self, bytes: &[u8]) {
        if self.first == 0 {
            prefetch_after(self.simd, bytes);
        }
    }

    #[inline(always)]
    fn floats<const BYTES: usize>(
        self,
        load: impl Fn(S, &[u8; BYTES]) -> S::Floats,
    ) -> [S::Floats; T] {
        let simd = self.simd;
        let (columns, _) = self.weights.as_chunks::<BYTES>();
        let (blocks, _) = columns.as_chunks::<GROUP>();

        let mut sums = [simd.splat(0.0); T];
        for (group, columns) in blocks.iter().enumerate() {
            let inputs = self.inputs(group);
            for (index, column) in columns.iter().enumerate() {
                self.prefetch(column);
                let weights = load(simd, column);
                for token in 0..T {
                    let input = simd.splat(inputs[token].values[index]);
                    sums[token] = simd.mul_add(weights, input, sums[token]);
                }
            }
        }
        sums
    }

    #[inline(always)]
    fn quantized<const BITS: usize, const OFFSET: bool>(self) -> [S::Floats; T] {
        let simd = self.simd;
        let layout = Quantized {
            bits: BITS,
            has_offset: OFFSET,
        };
        let two_scales = layout.has_two_scales();

        let mut sums = [simd.splat(0.0); T];
        for (group, block) in self.weights.chunks_exact(layout.block_bytes()).enumerate() {
            self.prefetch(block);
            let inputs = self.inputs(group);

            // The first 16 columns.
            let part = if two_scales {
                Part::FirstHalf
            } else {
                Part::Whole
            };
            let mut dots = self.initial_dots(layout, inputs, part);
            self.four_steps(layout, block, 0, inputs, &mut dots);
            if two_scales {
                self.add_scaled(&dots, layout.factor(simd, block, 0), inputs, &mut sums);
                dots = self.initial_dots(layout, inputs, Part::SecondHalf);
            }

            // The second 16 columns.
            self.four_steps(layout, block, 4, inputs, &mut dots);
            let scales = layout.second_half_scales(simd, block);
            self.add_scaled(&dots, scales, inputs, &mut sums);

            if OFFSET {
                let offsets = layout.factor(simd, block, 1);
                for token in 0..T {
                    sums[token] = simd.mul_add(offsets, simd.splat(inputs[token].sum), sums[token]);
                }
            }
        }
        sums
    }

    /// Whether the weights are too large for [`Simd::dot`].
    const fn needs_dot_centred(layout: Quantized) -> bool {
        layout.bits == 8 && !S::FULL_BYTES
    }

    /// Each integer sum starts at minus [`Quantized::zero`] times the sum of the inputs, which
    /// cancels what was added to the weights.
    #[inline(always)]
    fn initial_dots(self, layout: Quantized, inputs: &[Block; T], part: Part) -> [S::Words; T] {
        let simd = self.simd;
        let mut dots = [simd.splat_word(0); T];
        if !layout.has_offset && !Self::needs_dot_centred(layout) {
            let log2_of_zero = layout.bits as i32 - 1;
            for token in 0..T {
                let negated_sum = simd.splat_word(inputs[token].negated_sums[part as usize]);
                dots[token] = simd.shift(negated_sum, log2_of_zero);
            }
        }
        dots
    }

    /// Not a loop, since every shift and address must fold to a constant.
    #[inline(always)]
    fn four_steps(
        self,
        layout: Quantized,
        block: &[u8],
        first: usize,
        inputs: &[Block; T],
        dots: &mut [S::Words; T],
    ) {
        self.step(layout, block, first, inputs, dots);
        self.step(layout, block, first + 1, inputs, dots);
        self.step(layout, block, first + 2, inputs, dots);
        self.step(layout, block, first + 3, inputs, dots);
    }

    /// Adds the products of four columns to `dots`.
    #[inline(always)]
    fn step(
        self,
        layout: Quantized,
        block: &[u8],
        step: usize,
        inputs: &[Block; T],
        dots: &mut [S::Words; T],
    ) {
        let simd = self.simd;
        let weights = layout.step(simd, block, step);
        for (dot, input) in dots.iter_mut().zip(inputs) {
            let (fours, _) = input.quants.as_chunks();
            let four = simd.splat_word(i32::from_le_bytes(fours[step]));
            *dot = if Self::needs_dot_centred(layout) {
                simd.dot_centred(weights, four, *dot)
            } else {
                simd.dot(weights, four, *dot)
            };
        }
    }

    /// `sums += dots × the weights' scales × each input's scale`
    #[inline(always)]
    fn add_scaled(
        self,
        dots: &[S::Words; T],
        scales: S::Floats,
        inputs: &[Block; T],
        sums: &mut [S::Floats; T],
    ) {
        let simd = self.simd;
        for token in 0..T {
            let scales = simd.mul(scales, simd.splat(inputs[token].scale));
            sums[token] = simd.mul_add(simd.to_floats(dots[token]), scales, sums[token]);
        }
    }
}
