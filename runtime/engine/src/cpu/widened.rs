//! A strip of Q8_0 times many tokens, for an instruction set that cannot multiply full bytes.
//!
//! Moving the weights' signs to the inputs takes three multiplier slots for every 32 products, and
//! some processors have only two slots a cycle. So each block of weights is widened to 16 bits once,
//! and then takes two slots for every token. The results are those of `multiply.rs`, bit for bit.

use std::array::{from_mut, from_ref};

use gguf::GROUP;

use super::activations::{Block, Part};
use super::multiply::prefetch_after;
use super::packing::{Quantized, Strip};
use super::simd::{LANES, Lanes, Simd};

const LAYOUT: Quantized = Quantized {
    bits: 8,
    has_offset: false,
};
const PAIRS: usize = GROUP / 2;
/// The tokens whose sums stay in the first cache while a strip passes.
const PASS_TOKENS: usize = 64;

/// `out[token] += strip × inputs[..][token]`
#[inline(always)]
pub(super) fn multiply<S: Simd>(simd: S, strip: Strip, inputs: &[Block], out: &mut [Lanes]) {
    let tokens = out.len();
    for (pass, out) in out.chunks_mut(PASS_TOKENS).enumerate() {
        let mut sums = [simd.splat(0.0); PASS_TOKENS];
        let blocks = strip.bytes.chunks_exact(LAYOUT.block_bytes());
        for (block, inputs) in blocks.zip(inputs.chunks_exact(tokens)) {
            prefetch_after(simd, block);
            let weights = widen(simd, block);
            let scales = LAYOUT.factor(simd, block, 0);

            let inputs = &inputs[pass * PASS_TOKENS..][..out.len()];
            let (twos, rest) = inputs.as_chunks::<2>();
            let (sum_twos, _) = sums.as_chunks_mut();
            for (inputs, sums) in twos.iter().zip(sum_twos) {
                for input in inputs {
                    prefetch_next_group(simd, input, tokens);
                }
                add_block(simd, &weights, scales, inputs, sums);
            }
            if let [last] = rest {
                let sum = from_mut(&mut sums[inputs.len() - 1]);
                add_block(simd, &weights, scales, from_ref(last), sum);
            }
        }

        for (out, sums) in out.iter_mut().zip(sums) {
            let sums = simd.store(sums);
            for lane in 0..LANES {
                out[lane] += sums[lane];
            }
        }
    }
}

/// A batch's inputs outgrow the nearer caches. This requests the two lines of them that are read.
#[inline(always)]
fn prefetch_next_group(simd: impl Simd, input: &Block, tokens: usize) {
    let step = tokens * size_of::<Block>();
    for field in [&input.negated_sums[0], &input.pairs[PAIRS - 1]] {
        simd.prefetch(std::ptr::from_ref(field).cast::<u8>().wrapping_add(step));
    }
}

/// A block's quants in the order of [`Block::pairs`].
#[inline(always)]
fn widen<S: Simd>(simd: S, block: &[u8]) -> [S::Words; PAIRS] {
    let even_bytes = simd.splat_word(0x00ff_00ff);
    let mut pairs = [even_bytes; PAIRS];
    for step in 0..PAIRS / 2 {
        let four = LAYOUT.step(simd, block, step);
        pairs[2 * step] = simd.and(four, even_bytes);
        pairs[2 * step + 1] = simd.and(simd.shift(four, -8), even_bytes);
    }
    pairs
}

/// Takes `T` tokens at once, so that they share the loads of the weights.
#[inline(always)]
fn add_block<S: Simd, const T: usize>(
    simd: S,
    weights: &[S::Words; PAIRS],
    scales: S::Floats,
    inputs: &[Block; T],
    sums: &mut [S::Floats; T],
) {
    let mut dots = [simd.splat_word(0); T];
    for token in 0..T {
        // This start cancels what was added to the weights to make them unsigned.
        let negated_sum = inputs[token].negated_sums[Part::Whole as usize];
        dots[token] = simd.splat_word(negated_sum * i32::from(LAYOUT.zero()));
    }

    for (pair, &weights) in weights.iter().enumerate() {
        for token in 0..T {
            let input = simd.splat_word(inputs[token].pairs[pair]);
            dots[token] = simd.dot_pairs(weights, input, dots[token]);
        }
    }

    for token in 0..T {
        let scales = simd.mul(scales, simd.splat(inputs[token].scale));
        sums[token] = simd.mul_add(simd.to_floats(dots[token]), scales, sums[token]);
    }
}
