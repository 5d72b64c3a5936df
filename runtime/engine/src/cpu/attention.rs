//! The key and value cache, and attention over it.

use std::ops::Range;

use half::f16;
use half::slice::HalfFloatSliceExt;
use memmap2::MmapMut;

use super::Cpu;
use super::activations::{exp, reduce};
use super::packing::{HALF_VECTOR_BYTES, allocate};
use super::simd::{LANES, Lanes, Simd};
use crate::Result;
use crate::device::{Attention, Capacity, Prefix, Token};

/// How many queries share one pass over a head's keys and values.
pub(super) const QUERIES: usize = 4;

/// How far ahead keys and values are requested.
const PREFETCH_BYTES: usize = 16 * HALF_VECTOR_BYTES;
/// Smaller weights change nothing, and their products would be subnormal, which is slow.
const SMALLEST_EXPONENT: f32 = -50.0;

/// One layer's keys and values, in f16. A key vector has a lane for each position, and a value
/// vector has one for each dimension, so both of attention's products are sums of scaled vectors.
pub(crate) struct Cache {
    /// `[sequence][kv_head][position / 32][dimension][position % 32]`
    keys: MmapMut,
    /// `[sequence][kv_head][dimension / 32][position][dimension % 32]`
    values: MmapMut,
    /// Rounded up to whole vectors.
    positions: usize,
    kv_heads: usize,
    head_size: usize,
}

/// One sequence's part of a [`Cache`] for one key head, and how to attend to it.
#[derive(Clone, Copy)]
pub(super) struct Head<'a> {
    keys: &'a [[u8; HALF_VECTOR_BYTES]],
    values: &'a [[u8; HALF_VECTOR_BYTES]],
    positions: usize,
    scale: f32,
    window: usize,
}

fn to_halves(values: &Lanes) -> [[u8; 2]; LANES] {
    let mut halves = [f16::ZERO; LANES];
    halves.convert_from_f32_slice(values);
    halves.map(f16::to_le_bytes)
}

impl Cache {
    pub fn new(capacity: &Capacity) -> Result<Self> {
        let positions = capacity.context.next_multiple_of(LANES);
        let bytes = size_of::<f16>() * capacity.sequences * positions * capacity.shape.kv_width();
        let purpose = "the key and value cache; use a smaller context";
        Ok(Self {
            keys: allocate(bytes, purpose)?,
            values: allocate(bytes, purpose)?,
            positions,
            kv_heads: capacity.shape.kv_heads,
            head_size: capacity.shape.head_size,
        })
    }

    /// Stores one group of a token's keys and values.
    pub fn store(&mut self, token: &Token, group: usize, keys: &Lanes, values: &Lanes) {
        let position = token.position;
        let group = token.sequence * self.kv_heads * self.head_size / LANES + group;
        let head = group * LANES / self.head_size;
        let dimension = group * LANES % self.head_size;

        // The keys go into one lane of 32 vectors.
        let (key_vectors, _) = self.keys.as_chunks_mut::<HALF_VECTOR_BYTES>();
        let first = (head * self.positions + position) / LANES * self.head_size + dimension;
        for (vector, key) in key_vectors[first..].iter_mut().zip(to_halves(keys)) {
            let (lanes, _) = vector.as_chunks_mut();
            lanes[position % LANES] = key;
        }

        // The values fill one vector.
        let (value_vectors, _) = self.values.as_chunks_mut::<HALF_VECTOR_BYTES>();
        let vector = &mut value_vectors[group * self.positions + position];
        vector.copy_from_slice(to_halves(values).as_flattened());
    }

    pub fn copy(&mut self, prefix: Prefix) {
        let positions = prefix.length.next_multiple_of(LANES);
        let sequence_bytes = size_of::<f16>() * self.positions * self.kv_heads * self.head_size;

        // Positions are consecutive within each head of keys, and within each group of values.
        for (cache, width) in [(&mut self.keys, self.head_size), (&mut self.values, LANES)] {
            let position_bytes = size_of::<f16>() * width;
            for start in (0..sequence_bytes).step_by(self.positions * position_bytes) {
                let from = prefix.from * sequence_bytes + start;
                let to = prefix.to * sequence_bytes + start;
                cache.copy_within(from..from + positions * position_bytes, to);
            }
        }
    }

    pub(super) fn head(
        &self,
        sequence: usize,
        kv_head: usize,
        attention: &Attention<Cpu>,
    ) -> Head<'_> {
        let index = sequence * self.kv_heads + kv_head;
        let count = self.positions * self.head_size / LANES;
        let (keys, _) = self.keys.as_chunks();
        let (values, _) = self.values.as_chunks();
        Head {
            keys: &keys[index * count..][..count],
            values: &values[index * count..][..count],
            positions: self.positions,
            scale: attention.scale,
            window: attention.window,
        }
    }
}

/// Replaces each of up to [`QUERIES`] queries with its weighted mean of the values. `lengths` says
/// how long each query's sequence is, in rising order. `scores` is scratch space.
#[inline(always)]
pub(super) fn attend<S: Simd>(
    simd: S,
    head: Head,
    queries: &mut [Lanes],
    lengths: &[usize],
    scores: &mut Vec<Lanes>,
) {
    if S::WIDE {
        return tile::<S, QUERIES>(simd, head, queries, lengths, scores);
    }

    let groups = queries.len() / lengths.len();
    for (queries, lengths) in queries.chunks_mut(2 * groups).zip(lengths.chunks(2)) {
        tile::<S, 2>(simd, head, queries, lengths, scores);
    }
}

/// [`attend`] for up to `T` queries, each of which is a row of `scores`.
#[inline(always)]
fn tile<S: Simd, const T: usize>(
    simd: S,
    head: Head,
    queries: &mut [Lanes],
    lengths: &[usize],
    scores: &mut Vec<Lanes>,
) {
    let rows = lengths.len();
    let longest = lengths[rows - 1];
    let groups = queries.len() / rows;
    let head_size = groups * LANES;

    // The blocks of positions that lie before every query's window are skipped.
    let start = lengths[0].saturating_sub(head.window) / LANES * LANES;

    // scores = queries × keys, for a block of 32 positions at a time
    let blocks = (longest - start).div_ceil(LANES);
    scores.resize(rows * blocks, [0.0; LANES]);
    let key_blocks = head.keys.chunks(head_size).skip(start / LANES);
    for (block, keys) in key_blocks.take(blocks).enumerate() {
        let sums = weighted_sums::<S, T>(simd, keys, queries, rows);
        for (row, sums) in sums.into_iter().enumerate().take(rows) {
            scores[row * blocks + block] = simd.store(sums);
        }
    }

    let mut totals = [1.0; T];
    let score_rows = scores.chunks_mut(blocks);
    for ((total, scores), &length) in totals.iter_mut().zip(score_rows).zip(lengths) {
        let visible = length.saturating_sub(head.window) - start..length - start;
        *total = exponentiate(scores, visible, head.scale);
    }

    // queries = scores × values / totals
    for (group, values) in head.values.chunks(head.positions).enumerate() {
        let sums = weighted_sums::<S, T>(simd, &values[start..longest], scores, rows);
        for (row, sums) in sums.into_iter().enumerate().take(rows) {
            let mean = simd.mul(sums, simd.splat(totals[row].recip()));
            queries[row * groups + group] = simd.store(mean);
        }
    }
}

/// The sum of `vectors` weighted by each of the `rows` in `weights`. If there are fewer than `T`
/// rows, the last is repeated.
#[inline(always)]
fn weighted_sums<S: Simd, const T: usize>(
    simd: S,
    vectors: &[[u8; HALF_VECTOR_BYTES]],
    weights: &[Lanes],
    rows: usize,
) -> [S::Floats; T] {
    let row = |index: usize| {
        let start = index.min(rows - 1) * (weights.len() / rows);
        &weights[start..].as_flattened()[..vectors.len()]
    };
    let weights: [&[f32]; T] = std::array::from_fn(row);

    let mut sums = [simd.splat(0.0); T];
    for (index, vector) in vectors.iter().enumerate() {
        simd.prefetch(vector.as_ptr().wrapping_add(PREFETCH_BYTES));
        let vector = simd.load_f16(vector);
        for (sum, weights) in sums.iter_mut().zip(weights) {
            *sum = simd.mul_add(vector, simd.splat(weights[index]), *sum);
        }
    }
    sums
}

/// Turns the `visible` scores into the numerators of their softmax, and the rest into 0.
/// Returns the denominator.
#[inline(always)]
fn exponentiate(scores: &mut [Lanes], visible: Range<usize>, scale: f32) -> f32 {
    let larger = |a: f32, b: f32| if a > b { a } else { b };
    scores.as_flattened_mut()[..visible.start].fill(f32::NEG_INFINITY);
    scores.as_flattened_mut()[visible.end..].fill(f32::NEG_INFINITY);

    let mut peaks = [f32::MIN; LANES];
    for scores in &*scores {
        for (peak, &score) in peaks.iter_mut().zip(scores) {
            *peak = larger(*peak, score);
        }
    }
    let peak = reduce(peaks, larger);

    let mut totals = [0.0; LANES];
    for scores in scores {
        for (total, score) in totals.iter_mut().zip(scores) {
            let exponent = (*score - peak) * scale;
            *score = if exponent < SMALLEST_EXPONENT {
                0.0
            } else {
                exp(exponent)
            };
            *total += *score;
        }
    }
    reduce(totals, |a, b| a + b)
}
