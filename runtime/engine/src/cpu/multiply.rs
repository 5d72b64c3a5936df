//! One strip of weights times every token's inputs.
//!
//! A token's sums are formed in the same order whatever tile it falls in, so batches do not
//! change results.

use gguf::{Format, GROUP};

use super::activations::Block;
use super::packing::{HALF_VECTOR_BYTES, Quantized, Strip, WORD_VECTOR_BYTES};
use super::products::add_products;
use super::simd::{Lanes, Simd};
use super::unpacked;

/// How far ahead weights are requested. The hardware's own prefetcher stops at page boundaries.
const PREFETCH_BYTES: usize = 2048;
const CACHE_LINE: usize = 64;
/// Fewer tokens than this do not repay unpacking the weights ahead.
const MIN_UNPACKED_TOKENS: usize = 6;

/// Compiles `$work` once for each layout, so that its shifts and addresses fold to constants.
macro_rules! with_constant_layout {
    ($layout:ident, $work:expr) => {
        with_constant_layout!($layout, $work, [
            (4, false), (4, true), (5, false), (5, true), (6, false), (8, false)
        ])
    };
    ($layout:ident, $work:expr, [$(($bits:literal, $has_offset:literal)),*]) => {
        match ($layout.bits, $layout.has_offset) {
            $(($bits, $has_offset) => {
                let $layout = Quantized { bits: $bits, has_offset: $has_offset };
                $work
            })*
            _ => unreachable!("no format has this layout"),
        }
    };
}

/// `out[token] += strip × inputs[..][token]`, where `inputs` is `[group][token]`.
#[inline(always)]
pub(super) fn multiply<S: Simd>(simd: S, strip: Strip, inputs: &[Block], out: &mut [Lanes]) {
    if S::NARROW_SUMS
        && out.len() >= MIN_UNPACKED_TOKENS
        && let Some(layout) = Quantized::of(strip.format)
    {
        return with_constant_layout!(layout, unpacked::multiply(simd, layout, strip, inputs, out));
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

        let sums = match Quantized::of(strip.format) {
            Some(layout) => with_constant_layout!(layout, tile.quantized(layout)),
            None if strip.format == Format::F16 => tile.floats::<HALF_VECTOR_BYTES>(S::load_f16),
            None if strip.format == Format::BF16 => tile.floats::<HALF_VECTOR_BYTES>(S::load_bf16),
            None => tile.floats::<WORD_VECTOR_BYTES>(S::load_f32),
        };

        add_lanes(simd, out, &sums);
        first += T;
    }
    first
}

/// `out += sums`
#[inline(always)]
pub(super) fn add_lanes<S: Simd>(simd: S, out: &mut [Lanes], sums: &[S::Floats]) {
    for (out, &sums) in out.iter_mut().zip(sums) {
        for (out, sum) in out.iter_mut().zip(simd.store(sums)) {
            *out += sum;
        }
    }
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
    fn quantized(self, layout: Quantized) -> [S::Floats; T] {
        let simd = self.simd;
        let mut sums = [simd.splat(0.0); T];
        for (group, block) in self.weights.chunks_exact(layout.block_bytes()).enumerate() {
            self.prefetch(block);
            add_products(simd, layout, block, self.inputs(group), &mut sums);
        }
        sums
    }
}
