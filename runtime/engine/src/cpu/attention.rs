//! The key and value cache, and attention over it.

use half::f16;
use half::slice::HalfFloatSliceExt;
use memmap2::MmapMut;

use super::activations::{exp, reduce};
use super::packing::{HALVES, allocate};
use super::simd::{LANES, Lanes, Simd};
use crate::Result;
use crate::device::Plan;

/// The queries that share one pass over a head's keys and values.
pub(super) const QUERIES: usize = 4;

/// One layer's, in f16. A key vector has a lane for each position, and a value vector one for each dimension, so
/// both products are sums of scaled vectors.
pub(crate) struct Cache {
    /// `[kv_head][position / 32][dimension][position % 32]`
    keys: MmapMut,
    /// `[kv_head][dimension / 32][position][dimension % 32]`
    values: MmapMut,
    /// Rounded up to whole vectors.
    positions: usize,
    head_size: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Head<'a> {
    keys: &'a [[u8; HALVES]],
    values: &'a [[u8; HALVES]],
    positions: usize,
}

fn to_halves(values: &Lanes) -> [[u8; 2]; LANES] {
    let mut halves = [f16::ZERO; LANES];
    halves.convert_from_f32_slice(values);
    halves.map(f16::to_le_bytes)
}

impl Cache {
    pub fn new(plan: &Plan) -> Result<Self> {
        let positions = plan.context.next_multiple_of(LANES);
        let half = || {
            allocate(
                2 * positions * plan.shape.kv_width(),
                "the key and value cache; use a smaller context",
            )
        };
        Ok(Self {
            keys: half()?,
            values: half()?,
            positions,
            head_size: plan.shape.head_size,
        })
    }

    /// Stores the `group`th 32 of a position's keys and values.
    pub fn store(&mut self, position: usize, group: usize, keys: &Lanes, values: &Lanes) {
        let (head, dimension) = (
            group * LANES / self.head_size,
            group * LANES % self.head_size,
        );
        let first = (head * self.positions + position) / LANES * self.head_size + dimension;
        for (vector, key) in self.keys.as_chunks_mut::<HALVES>().0[first..]
            .iter_mut()
            .zip(to_halves(keys))
        {
            vector.as_chunks_mut().0[position % LANES] = key;
        }
        let vector =
            &mut self.values.as_chunks_mut::<HALVES>().0[group * self.positions + position];
        vector.copy_from_slice(to_halves(values).as_flattened());
    }

    pub(super) fn head(&self, index: usize) -> Head<'_> {
        let vectors = self.positions * self.head_size / LANES;
        let [keys, values] =
            [&self.keys, &self.values].map(|all| &all.as_chunks().0[index * vectors..][..vectors]);
        Head {
            keys,
            values,
            positions: self.positions,
        }
    }
}

/// Replaces each of up to [`QUERIES`] queries with its mix of the values at the first `lengths` positions.
#[inline(always)]
pub(super) fn attend<S: Simd>(
    s: S,
    head: Head,
    queries: &mut [Lanes],
    lengths: &[usize],
    scores: &mut Vec<Lanes>,
) {
    if S::WIDE {
        return tile::<S, QUERIES>(s, head, queries, lengths, scores);
    }
    let groups = queries.len() / lengths.len();
    for (queries, lengths) in queries.chunks_mut(2 * groups).zip(lengths.chunks(2)) {
        tile::<S, 2>(s, head, queries, lengths, scores);
    }
}

#[inline(always)]
fn tile<S: Simd, const T: usize>(
    s: S,
    head: Head,
    queries: &mut [Lanes],
    lengths: &[usize],
    scores: &mut Vec<Lanes>,
) {
    let (rows, longest) = (lengths.len(), lengths[lengths.len() - 1]);
    let (groups, blocks) = (queries.len() / rows, longest.div_ceil(LANES));
    scores.resize(rows * blocks, [0.0; LANES]);
    for (block, keys) in head.keys.chunks(groups * LANES).take(blocks).enumerate() {
        let sums = weighted_sums::<S, T>(s, keys, queries, rows);
        for (row, sums) in sums.into_iter().enumerate().take(rows) {
            scores[row * blocks + block] = s.store(sums);
        }
    }
    let mut totals = [1.0; T];
    for ((total, scores), &length) in totals
        .iter_mut()
        .zip(scores.chunks_mut(blocks))
        .zip(lengths)
    {
        *total = exponentiate(scores, length, ((groups * LANES) as f32).sqrt().recip());
    }
    for (group, values) in head.values.chunks(head.positions).enumerate() {
        let sums = weighted_sums::<S, T>(s, &values[..longest], scores, rows);
        for (row, sums) in sums.into_iter().enumerate().take(rows) {
            queries[row * groups + group] = s.store(s.mul(sums, s.splat(totals[row].recip())));
        }
    }
}

/// For each of the `rows` in `weights`, the sum of the vectors so weighted. A tile that is not full repeats its last.
#[inline(always)]
fn weighted_sums<S: Simd, const T: usize>(
    s: S,
    vectors: &[[u8; HALVES]],
    weights: &[Lanes],
    rows: usize,
) -> [S::Floats; T] {
    let row = |index: usize| {
        &weights[index.min(rows - 1) * (weights.len() / rows)..].as_flattened()[..vectors.len()]
    };
    let weights: [&[f32]; T] = std::array::from_fn(row);
    let mut sums = [s.splat(0.0); T];
    for (index, vector) in vectors.iter().enumerate() {
        s.prefetch(vector.as_ptr().wrapping_add(16 * HALVES));
        let vector = s.load_f16(vector);
        for (sum, weights) in sums.iter_mut().zip(weights) {
            *sum = s.mul_add(vector, s.splat(weights[index]), *sum);
        }
    }
    sums
}

/// The softmax of the first `length` scores, but for the division by the total that it returns. The rest become 0.
#[inline(always)]
fn exponentiate(scores: &mut [Lanes], length: usize, scale: f32) -> f32 {
    let larger = |a: f32, b: f32| if a > b { a } else { b };
    scores.as_flattened_mut()[length..].fill(f32::NEG_INFINITY);
    let mut peaks = [f32::MIN; LANES];
    for scores in &*scores {
        for (peak, &score) in peaks.iter_mut().zip(scores) {
            *peak = larger(*peak, score);
        }
    }
    let (peak, mut totals) = (reduce(peaks, larger), [0.0; LANES]);
    for scores in scores {
        for (total, score) in totals.iter_mut().zip(scores) {
            // Weights this small change nothing, and their products would be subnormal, which is slow.
            let exponent = (*score - peak) * scale;
            *score = if exponent < -50.0 { 0.0 } else { exp(exponent) };
            *total += *score;
        }
    }
    reduce(totals, |a, b| a + b)
}
