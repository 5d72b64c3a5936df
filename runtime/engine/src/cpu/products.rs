//! One block of quantised weights times the inputs of a few tokens.
//!
//! The products of quants are summed as integers, which is exact. So every way of forming those
//! sums gives the same results, bit for bit.

use super::activations::{Block, MAX_QUANT, Part};
use super::packing::Quantized;
use super::simd::Simd;

/// A block of weights, in a form that can be multiplied.
pub(super) trait Weights<S: Simd> {
    /// See [`Quantized::factor`].
    fn factor(&self, simd: S, layout: Quantized, index: usize) -> S::Floats;

    /// Adds the products of four columns to `dots`.
    fn add_step<const T: usize>(&self, step: usize, dots: &mut Dots<S, T>);
}

/// A block as it lies in its strip, which is unpacked on the way.
impl<S: Simd> Weights<S> for [u8] {
    #[inline(always)]
    fn factor(&self, simd: S, layout: Quantized, index: usize) -> S::Floats {
        layout.factor(simd, self, index)
    }

    #[inline(always)]
    fn add_step<const T: usize>(&self, step: usize, dots: &mut Dots<S, T>) {
        dots.add_bytes(step, dots.layout.step(dots.simd, self, step));
    }
}

/// `sums[token] += weights × inputs[token]`
#[inline(always)]
pub(super) fn add_products<S: Simd, const T: usize>(
    simd: S,
    layout: Quantized,
    weights: &(impl Weights<S> + ?Sized),
    inputs: &[Block; T],
    sums: &mut [S::Floats; T],
) {
    if layout.has_two_scales() {
        let mut dots = Dots::new(simd, layout, inputs, Part::FirstHalf);
        dots.add_four_steps(weights, 0);
        dots.add_scaled_to(sums, weights.factor(simd, layout, 0));

        let mut dots = Dots::new(simd, layout, inputs, Part::SecondHalf);
        dots.add_four_steps(weights, 4);
        dots.add_scaled_to(sums, weights.factor(simd, layout, 1));
    } else {
        let mut dots = Dots::new(simd, layout, inputs, Part::Whole);
        dots.add_four_steps(weights, 0);
        dots.add_four_steps(weights, 4);
        dots.add_scaled_to(sums, weights.factor(simd, layout, 0));
    }

    if layout.has_offset {
        let offsets = weights.factor(simd, layout, 1);
        for token in 0..T {
            sums[token] = simd.mul_add(offsets, simd.splat(inputs[token].sum), sums[token]);
        }
    }
}

/// For each of `T` tokens, the sum of the products of the weights' quants and the inputs' quants.
pub(super) struct Dots<'a, S: Simd, const T: usize> {
    simd: S,
    layout: Quantized,
    inputs: &'a [Block; T],
    totals: [S::Words; T],
    /// With [`Simd::NARROW_SUMS`], those that are not yet in `totals`.
    narrow: [S::Words; T],
}

impl<'a, S: Simd, const T: usize> Dots<'a, S, T> {
    /// Unless the weights are centred, each sum starts at minus [`Quantized::zero`] times the sum
    /// of the inputs, which cancels what was added to the weights.
    #[inline(always)]
    fn new(simd: S, layout: Quantized, inputs: &'a [Block; T], part: Part) -> Self {
        let zeros = [simd.splat_word(0); T];
        let mut totals = zeros;
        if !layout.has_offset && !Self::is_centred(layout) {
            let log2_of_zero = layout.bits as i32 - 1;
            for token in 0..T {
                let negated_sum = simd.splat_word(inputs[token].negated_sums[part as usize]);
                totals[token] = simd.shift(negated_sum, log2_of_zero);
            }
        }
        Self {
            simd,
            layout,
            inputs,
            totals,
            narrow: zeros,
        }
    }

    /// Whether the weights are too large for [`Simd::dot`], and so are multiplied with their signs.
    const fn is_centred(layout: Quantized) -> bool {
        layout.bits == 8 && !S::FULL_BYTES
    }

    /// Not a loop, since every shift and address must fold to a constant.
    #[inline(always)]
    fn add_four_steps(&mut self, weights: &(impl Weights<S> + ?Sized), first: usize) {
        weights.add_step(first, self);
        weights.add_step(first + 1, self);
        weights.add_step(first + 2, self);
        weights.add_step(first + 3, self);
    }

    /// Adds a step whose weights are as [`Quantized::step`] gives them.
    #[inline(always)]
    pub fn add_bytes(&mut self, step: usize, weights: S::Words) {
        let simd = self.simd;
        for token in 0..T {
            let four = splat_four(simd, &self.inputs[token].quants, step);
            let total = &mut self.totals[token];
            let narrow = &mut self.narrow[token];

            if Self::is_centred(self.layout) {
                *total = simd.dot_centred(weights, four, *total);
            } else if S::NARROW_SUMS {
                *narrow = simd.dot(weights, four, *narrow);
                if (step + 1).is_multiple_of(steps_in_a_narrow_sum(self.layout)) {
                    *total = simd.dot_pairs(*narrow, simd.splat_word(PAIR_OF_ONES), *total);
                    *narrow = simd.splat_word(0);
                }
            } else {
                *total = simd.dot(weights, four, *total);
            }
        }
    }

    /// Adds half a step, whose weights are signed `i16`: the even columns if `parity` is 0, and the
    /// odd ones if it is 1.
    #[inline(always)]
    pub fn add_pairs(&mut self, step: usize, parity: usize, weights: S::Words) {
        let simd = self.simd;
        for (total, input) in self.totals.iter_mut().zip(self.inputs) {
            let pair = splat_four(simd, input.widened[parity].as_flattened(), step);
            *total = simd.dot_pairs(weights, pair, *total);
        }
    }

    /// `sums += self × the weights' scales × each input's scale`
    #[inline(always)]
    fn add_scaled_to(self, sums: &mut [S::Floats; T], scales: S::Floats) {
        let simd = self.simd;
        for (token, sum) in sums.iter_mut().enumerate() {
            let scales = simd.mul(scales, simd.splat(self.inputs[token].scale));
            *sum = simd.mul_add(simd.to_floats(self.totals[token]), scales, *sum);
        }
    }
}

/// Multiplying by this adds up a word's two `i16`.
const PAIR_OF_ONES: i32 = 0x0001_0001;

/// How many steps an `i16` is sure to hold: 8 with 4 bits, 4 with 5 bits and 2 with 6 bits. Each
/// divides the steps that share a scale, so no narrow sum is left over.
#[inline(always)]
const fn steps_in_a_narrow_sum(layout: Quantized) -> usize {
    let largest_weight = (1 << layout.bits) - 1;
    let largest_step = 2 * largest_weight * MAX_QUANT as usize;
    i16::MAX as usize / largest_step
}

/// Puts the same four bytes in every lane.
#[inline(always)]
fn splat_four<S: Simd>(simd: S, bytes: &[u8], index: usize) -> S::Words {
    let (fours, _) = bytes.as_chunks();
    simd.splat_word(i32::from_le_bytes(fours[index]))
}
