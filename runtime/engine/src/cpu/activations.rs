//! Arithmetic on 32 values at a time, in loops that the compiler vectorises for whichever
//! instruction set they are inlined into.

use super::simd::{LANES, Lanes};

/// 32 consecutive inputs of a matrix product. The bytes and their factors share one cache line.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub(super) struct Block {
    /// For float weights.
    pub values: Lanes,
    /// For quantised weights: `values / scale`, rounded.
    pub quants: [u8; LANES],
    pub scale: f32,
    /// The sum of the rounded values, which a weight's offset multiplies.
    pub sum: f32,
    /// Minus the sum of the quants of each [`Part`]. They cancel what was added to the weights to
    /// make them unsigned.
    pub negated_sums: [i32; 3],
    /// The even quants again, and the odd ones, each widened to an `i16`.
    pub widened: [[[u8; 2]; LANES / 2]; 2],
}

/// Which of a block's values a sum covers.
#[derive(Clone, Copy)]
pub(super) enum Part {
    FirstHalf,
    SecondHalf,
    Whole,
}

/// 1.5 × 2²³. Adding it to a small float leaves the nearest integer in the low bits.
const ROUNDER: f32 = 12_582_912.0;
pub(super) const MAX_QUANT: f32 = 127.0;

impl Block {
    /// Stores `values`, and rounds them to bytes.
    #[inline(always)]
    pub fn set(&mut self, values: &Lanes) {
        // Positive floats sort as their bits do. Comparing the bits lets the search be vectorised,
        // and keeps a NaN.
        let mut peak = 0;
        for value in values {
            peak = value.abs().to_bits().max(peak);
        }

        let scale = f32::from_bits(peak) / MAX_QUANT;
        let inverse = if scale >= f32::MIN_POSITIVE {
            scale.recip()
        } else {
            0.0
        };

        // These loops are kept apart, since the compiler does not vectorise them as one.
        let mut rounded = [0; LANES];
        for (rounded, value) in rounded.iter_mut().zip(values) {
            let bits = (value * inverse + ROUNDER).to_bits();
            *rounded = i32::from(bits as i8);
        }
        for (quant, rounded) in self.quants.iter_mut().zip(rounded) {
            *quant = rounded as u8;
        }

        // The shifts extend each byte's sign.
        let (twos, _) = self.quants.as_chunks();
        for (index, &two) in twos.iter().enumerate() {
            let two = i16::from_le_bytes(two);
            self.widened[0][index] = ((two << 8) >> 8).to_le_bytes();
            self.widened[1][index] = (two >> 8).to_le_bytes();
        }

        let (first_half, second_half) = rounded.split_at(LANES / 2);
        let sums: [i32; 2] = [first_half.iter().sum(), second_half.iter().sum()];
        let total = sums[0] + sums[1];

        self.values = *values;
        self.scale = scale;
        self.sum = scale * total as f32;
        self.negated_sums = [-sums[0], -sums[1], -total];
    }
}

/// eˣ, to within 1 part in 100,000. `x` is first clamped to the range from -87 to 87.
#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    const EXPONENT_BIAS: u32 = 127;
    const MANTISSA_BITS: u32 = 23;

    // eˣ = 2ⁿ × e^rest, where n is the integer in the low bits of `rounded`.
    let power = x.clamp(-87.0, 87.0) * std::f32::consts::LOG2_E;
    let rounded = power + ROUNDER;
    let rest = (power - (rounded - ROUNDER)) * std::f32::consts::LN_2;

    // The Taylor series of e^rest.
    let mut series = 1.0 / 720.0;
    for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series * rest + coefficient;
    }

    let exponent = rounded.to_bits().wrapping_add(EXPONENT_BIAS);
    series * f32::from_bits(exponent << MANTISSA_BITS)
}

/// Combines the lanes by halves, which takes five steps instead of 31.
#[inline(always)]
pub(super) fn reduce(mut lanes: Lanes, combine: impl Fn(f32, f32) -> f32) -> f32 {
    for half in [16, 8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = combine(lanes[lane], lanes[lane + half]);
        }
    }
    lanes[0]
}

/// `blocks = activation(gates) * ups`, for the activation that has these coefficients. Overwrites
/// `ups`.
#[inline(always)]
pub(super) fn gate(
    [linear, cubic]: [f32; 2],
    gates: &[Lanes],
    ups: &mut [Lanes],
    blocks: &mut [Block],
) {
    // Two short loops let the processor overlap more of their slow steps than one long one.
    for (up, gate) in ups.as_flattened_mut().iter_mut().zip(gates.as_flattened()) {
        *up *= gate / (1.0 + exp(-gate * (linear + cubic * gate * gate)));
    }
    for (block, values) in blocks.iter_mut().zip(ups) {
        block.set(values);
    }
}

/// `blocks = stream * gains * scale`, with a scale for each token.
#[inline(always)]
pub(super) fn scale(stream: &[Lanes], gains: &Lanes, scales: &[f32], blocks: &mut [Block]) {
    for ((values, scale), block) in stream.iter().zip(scales).zip(blocks) {
        let mut values = *values;
        for (value, gain) in values.iter_mut().zip(gains) {
            *value = *value * scale * gain;
        }
        block.set(&values);
    }
}

/// The sum of the squares of every `stride`th group.
#[inline(always)]
pub(super) fn sum_of_squares(groups: &[Lanes], stride: usize) -> f32 {
    let mut sums = [0.0; LANES];
    for values in groups.iter().step_by(stride) {
        for (sum, value) in sums.iter_mut().zip(values) {
            *sum += value * value;
        }
    }
    reduce(sums, |a, b| a + b)
}

/// Turns each pair of values by its `[cos, sin]`.
#[inline(always)]
pub(super) fn rotate(values: &mut Lanes, angles: &Lanes) {
    let (pairs, _) = values.as_chunks_mut();
    let (angles, _) = angles.as_chunks();
    for (pair, [cos, sin]) in pairs.iter_mut().zip(angles) {
        let [x, y] = *pair;
        *pair = [x * cos - y * sin, x * sin + y * cos];
    }
}
