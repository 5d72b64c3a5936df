//! A strip of quantised weights times many tokens, for a set with [`Simd::NARROW_SUMS`].
//!
//! Its registers hold the sums of only two tokens, which is too few to share the work of unpacking
//! the weights. So each block is unpacked once, and the sums of many tokens wait in memory.

use std::array::{from_mut, from_ref};

use super::activations::Block;
use super::multiply::{add_lanes, prefetch_after};
use super::packing::{Quantized, STEPS, Strip};
use super::products::{Dots, Weights, add_products};
use super::simd::{Lanes, Simd};

/// The most tokens whose sums stay in the first cache while a strip passes.
const PASS_TOKENS: usize = 64;

/// `out[token] += strip × inputs[..][token]`
#[inline(always)]
pub(super) fn multiply<S: Simd>(
    simd: S,
    layout: Quantized,
    strip: Strip,
    inputs: &[Block],
    out: &mut [Lanes],
) {
    let tokens = out.len();
    for (pass, out) in out.chunks_mut(PASS_TOKENS).enumerate() {
        let mut sums = [simd.splat(0.0); PASS_TOKENS];
        let sums = &mut sums[..out.len()];

        let blocks = strip.bytes.chunks_exact(layout.block_bytes());
        for (block, inputs) in blocks.zip(inputs.chunks_exact(tokens)) {
            prefetch_after(simd, block);
            let inputs = &inputs[pass * PASS_TOKENS..][..out.len()];
            if layout.bits == 8 {
                let weights = Pairs::new(simd, layout, block);
                add_block(simd, layout, &weights, inputs, tokens, sums);
            } else {
                let weights = Bytes::new(simd, layout, block);
                add_block(simd, layout, &weights, inputs, tokens, sums);
            }
        }
        add_lanes(simd, out, sums);
    }
}

/// `sums[token] += weights × inputs[token]`, for some of a batch of `tokens`.
#[inline(always)]
fn add_block<S: Simd>(
    simd: S,
    layout: Quantized,
    weights: &impl Weights<S>,
    inputs: &[Block],
    tokens: usize,
    sums: &mut [S::Floats],
) {
    // Two tokens share each load of the weights.
    let (input_twos, odd_input) = inputs.as_chunks::<2>();
    let (sum_twos, odd_sum) = sums.as_chunks_mut::<2>();
    for (inputs, sums) in input_twos.iter().zip(sum_twos) {
        for input in inputs {
            prefetch_next_group(simd, layout, input, tokens);
        }
        add_products(simd, layout, weights, inputs, sums);
    }
    if let ([input], [sum]) = (odd_input, odd_sum) {
        add_products(simd, layout, weights, from_ref(input), from_mut(sum));
    }
}

/// A batch's inputs outgrow the nearer caches. This requests the lines of them that are read.
#[inline(always)]
fn prefetch_next_group(simd: impl Simd, layout: Quantized, input: &Block, tokens: usize) {
    let step = tokens * size_of::<Block>();
    simd.prefetch(input.quants.as_ptr().wrapping_add(step));
    if layout.bits == 8 {
        simd.prefetch(input.widened[1].as_flattened().as_ptr().wrapping_add(step));
    }
}

/// A block of fewer than 8 bits, with a byte for each weight.
struct Bytes<S: Simd> {
    steps: [S::Words; STEPS],
    factors: [S::Floats; 2],
}

impl<S: Simd> Bytes<S> {
    #[inline(always)]
    fn new(simd: S, layout: Quantized, block: &[u8]) -> Self {
        let mut steps = [simd.splat_word(0); STEPS];
        for (step, weights) in steps.iter_mut().enumerate() {
            *weights = layout.step(simd, block, step);
        }
        let mut factors = [simd.splat(0.0); 2];
        for (index, factor) in factors[..layout.factors()].iter_mut().enumerate() {
            *factor = layout.factor(simd, block, index);
        }
        Self { steps, factors }
    }
}

impl<S: Simd> Weights<S> for Bytes<S> {
    #[inline(always)]
    fn factor(&self, _: S, _: Quantized, index: usize) -> S::Floats {
        self.factors[index]
    }

    #[inline(always)]
    fn add_step<const T: usize>(&self, step: usize, dots: &mut Dots<S, T>) {
        dots.add_bytes(step, self.steps[step]);
    }
}

/// A block of 8 bits, with an `i16` for each weight. Full bytes overflow a narrow sum, and
/// [`Simd::dot_centred`] avoids that with more instructions than multiplying `i16` takes.
struct Pairs<S: Simd> {
    /// The even columns of each step, and the odd ones.
    steps: [[S::Words; 2]; STEPS],
    scales: S::Floats,
}

impl<S: Simd> Pairs<S> {
    #[inline(always)]
    fn new(simd: S, layout: Quantized, block: &[u8]) -> Self {
        let mut steps = [[simd.splat_word(0); 2]; STEPS];
        for (step, pairs) in steps.iter_mut().enumerate() {
            let four = layout.step(simd, block, step);
            *pairs = [
                simd.widen_centred(four),
                simd.widen_centred(simd.shift(four, -8)),
            ];
        }
        let scales = layout.factor(simd, block, 0);
        Self { steps, scales }
    }
}

impl<S: Simd> Weights<S> for Pairs<S> {
    #[inline(always)]
    fn factor(&self, _: S, _: Quantized, _: usize) -> S::Floats {
        self.scales
    }

    #[inline(always)]
    fn add_step<const T: usize>(&self, step: usize, dots: &mut Dots<S, T>) {
        let [even, odd] = self.steps[step];
        dots.add_pairs(step, 0, even);
        dots.add_pairs(step, 1, odd);
    }
}
