//! One strip of weights times every token's inputs.
//!
//! A token's sums are formed in the same order whatever tile it falls in, so batches do not change results.

use gguf::{Format, GROUP};

use super::activations::Block;
use super::packing::{HALVES, Quantized, Strip, WORDS};
use super::simd::{Lanes, Simd};

/// How far ahead weights are requested. The hardware's own prefetcher stops at page boundaries.
const PREFETCH_BYTES: usize = 2048;

/// `out[token] += strip × inputs[..][token]`, where `inputs` is `[group][token]`.
#[inline(always)]
pub(super) fn multiply<S: Simd>(s: S, strip: Strip, inputs: &[Block], out: &mut [Lanes]) {
    let done = if S::WIDE {
        tiles::<S, 4>(s, strip, inputs, out, 0)
    } else {
        tiles::<S, 2>(s, strip, inputs, out, 0)
    };
    tiles::<S, 1>(s, strip, inputs, out, done);
}

/// Takes `T` tokens at a time from `first` on, and returns the first that is left over.
#[inline(always)]
fn tiles<S: Simd, const T: usize>(
    s: S,
    strip: Strip,
    inputs: &[Block],
    out: &mut [Lanes],
    mut first: usize,
) -> usize {
    let tokens = out.len();
    while let Some(out) = out[first..].first_chunk_mut::<T>() {
        let tile = Tile::<S, T> {
            s,
            weights: strip.bytes,
            inputs,
            tokens,
            first,
        };
        let sums = match Quantized::of(strip.format).map(|layout| (layout.bits, layout.has_offset))
        {
            Some((4, false)) => tile.quantized::<4, false>(),
            Some((4, true)) => tile.quantized::<4, true>(),
            Some((5, false)) => tile.quantized::<5, false>(),
            Some((5, true)) => tile.quantized::<5, true>(),
            Some((6, _)) => tile.quantized::<6, false>(),
            Some(_) => tile.quantized::<8, false>(),
            None if strip.format == Format::F16 => tile.floats::<HALVES>(S::load_f16),
            None if strip.format == Format::BF16 => tile.floats::<HALVES>(S::load_bf16),
            None => tile.floats::<WORDS>(S::load_f32),
        };
        for (out, sums) in out.iter_mut().zip(sums) {
            for (out, sum) in out.iter_mut().zip(s.store(sums)) {
                *out += sum;
            }
        }
        first += T;
    }
    first
}

#[derive(Clone, Copy)]
struct Tile<'a, S, const T: usize> {
    s: S,
    weights: &'a [u8],
    inputs: &'a [Block],
    tokens: usize,
    first: usize,
}

impl<'a, S: Simd, const T: usize> Tile<'a, S, T> {
    #[inline(always)]
    fn inputs(self, group: usize) -> &'a [Block; T] {
        self.inputs[group * self.tokens + self.first..]
            .first_chunk()
            .expect("a block for each token")
    }

    /// Later tiles find the strip in the cache.
    #[inline(always)]
    fn prefetch(self, bytes: &[u8]) {
        if self.first == 0 {
            for line in 0..bytes.len() / 64 {
                self.s
                    .prefetch(bytes.as_ptr().wrapping_add(PREFETCH_BYTES + 64 * line));
            }
        }
    }

    #[inline(always)]
    fn floats<const BYTES: usize>(
        self,
        load: impl Fn(S, &[u8; BYTES]) -> S::Floats,
    ) -> [S::Floats; T] {
        let s = self.s;
        let mut sums = [s.splat(0.0); T];
        for (group, columns) in self
            .weights
            .as_chunks::<BYTES>()
            .0
            .as_chunks::<GROUP>()
            .0
            .iter()
            .enumerate()
        {
            let inputs = self.inputs(group);
            for (index, column) in columns.iter().enumerate() {
                self.prefetch(column);
                let weights = load(s, column);
                for token in 0..T {
                    sums[token] =
                        s.mul_add(weights, s.splat(inputs[token].values[index]), sums[token]);
                }
            }
        }
        sums
    }

    #[inline(always)]
    fn quantized<const BITS: usize, const OFFSET: bool>(self) -> [S::Floats; T] {
        let (s, layout) = (
            self.s,
            Quantized {
                bits: BITS,
                has_offset: OFFSET,
            },
        );
        let mut sums = [s.splat(0.0); T];
        for (group, block) in self.weights.chunks_exact(layout.block_bytes()).enumerate() {
            self.prefetch(block);
            let inputs = self.inputs(group);
            let mut dots = self.start(layout, inputs, if layout.has_two_scales() { 0 } else { 2 });
            self.four_steps(layout, block, 0, inputs, &mut dots);
            if layout.has_two_scales() {
                self.add_scaled(&dots, layout.factor(s, block, 0), inputs, &mut sums);
                dots = self.start(layout, inputs, 1);
            }
            self.four_steps(layout, block, 4, inputs, &mut dots);
            self.add_scaled(
                &dots,
                layout.factor(s, block, layout.has_two_scales().into()),
                inputs,
                &mut sums,
            );
            if OFFSET {
                let offsets = layout.factor(s, block, 1);
                for token in 0..T {
                    sums[token] = s.mul_add(offsets, s.splat(inputs[token].sum), sums[token]);
                }
            }
        }
        sums
    }

    const fn centres(layout: Quantized) -> bool {
        layout.bits == 8 && !S::FULL_BYTES
    }

    /// Starts each integer sum at what cancels [`Quantized::zero`].
    #[inline(always)]
    fn start(self, layout: Quantized, inputs: &[Block; T], part: usize) -> [S::Words; T] {
        let s = self.s;
        let mut dots = [s.splat_word(0); T];
        if !layout.has_offset && !Self::centres(layout) {
            for token in 0..T {
                dots[token] = s.shift(
                    s.splat_word(inputs[token].negated_sums[part]),
                    layout.bits as i32 - 1,
                );
            }
        }
        dots
    }

    /// Spelt out, since every shift and address must fold to a constant.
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

    #[inline(always)]
    fn step(
        self,
        layout: Quantized,
        block: &[u8],
        step: usize,
        inputs: &[Block; T],
        dots: &mut [S::Words; T],
    ) {
        let (s, weights) = (self.s, layout.step(self.s, block, step));
        for (dot, input) in dots.iter_mut().zip(inputs) {
            let four = s.splat_word(i32::from_le_bytes(input.quants.as_chunks().0[step]));
            *dot = if Self::centres(layout) {
                s.dot_centred(weights, four, *dot)
            } else {
                s.dot(weights, four, *dot)
            };
        }
    }

    #[inline(always)]
    fn add_scaled(
        self,
        dots: &[S::Words; T],
        scales: S::Floats,
        inputs: &[Block; T],
        sums: &mut [S::Floats; T],
    ) {
        let s = self.s;
        for token in 0..T {
            let scales = s.mul(scales, s.splat(inputs[token].scale));
            sums[token] = s.mul_add(s.to_floats(dots[token]), scales, sums[token]);
        }
    }
}
