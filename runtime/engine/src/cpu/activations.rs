//! Arithmetic on 32 values at a time, in loops that the compiler vectorises for whichever instruction set inlines them.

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
    /// Minus the sum of the first 16 quants, the second 16, and all. They cancel what was added to the weights.
    pub negated_sums: [i32; 3],
}

/// Adding it to a small float leaves the nearest integer in the low bits.
const ROUNDER: f32 = 12_582_912.0;

impl Block {
    #[inline(always)]
    pub fn set(&mut self, values: &Lanes) {
        // The bits of magnitudes order as integers do, which lets the search be vectorised and keeps a NaN.
        let mut peak = 0;
        for value in values {
            peak = value.abs().to_bits().max(peak);
        }
        let scale = f32::from_bits(peak) / 127.0;
        let inverse = if scale >= f32::MIN_POSITIVE {
            scale.recip()
        } else {
            0.0
        };
        for (quant, value) in self.quants.iter_mut().zip(values) {
            *quant = (value * inverse + ROUNDER).to_bits() as u8;
        }
        let mut sums = [0i32; 2];
        for (sum, half) in sums.iter_mut().zip(self.quants.as_chunks::<16>().0) {
            for quant in half {
                *sum = sum.wrapping_add(quant.cast_signed().into());
            }
        }
        let total = sums[0] + sums[1];
        (self.values, self.scale, self.sum) = (*values, scale, scale * total as f32);
        self.negated_sums = [-sums[0], -sums[1], -total];
    }
}

/// Within 1 part in 100,000 from -87 to 87, and clamped to that range.
#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    let power = x.clamp(-87.0, 87.0) * std::f32::consts::LOG2_E;
    let rounded = power + ROUNDER;
    let rest = (power - (rounded - ROUNDER)) * std::f32::consts::LN_2;
    let mut series = 1.0 / 720.0;
    for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series * rest + coefficient;
    }
    series * f32::from_bits(rounded.to_bits().wrapping_add(127) << 23)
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

/// `blocks = silu(gates) * ups`
#[inline(always)]
pub(super) fn gate(gates: &[Lanes], ups: &[Lanes], blocks: &mut [Block]) {
    for ((gates, ups), block) in gates.iter().zip(ups).zip(blocks) {
        let mut values = *ups;
        for (value, gate) in values.iter_mut().zip(gates) {
            *value *= gate / (1.0 + exp(-gate));
        }
        block.set(&values);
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
    for ([x, y], [cos, sin]) in values
        .as_chunks_mut()
        .0
        .iter_mut()
        .zip(angles.as_chunks().0)
    {
        (*x, *y) = (*x * cos - *y * sin, *x * sin + *y * cos);
    }
}
