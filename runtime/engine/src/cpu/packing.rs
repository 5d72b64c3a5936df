//! Weights, laid out in the order that the kernels read them.
//!
//! A matrix is cut into strips of 32 rows, and a strip into blocks of 32 columns. Each vector in a
//! block has one lane for each row. So a product needs no sum across lanes, and reads its strip
//! once from front to back.

use std::array::from_fn;

use gguf::{Format, GROUP, Group, Tensor};
use half::f16;
use memmap2::MmapMut;
use rayon::prelude::*;

use super::simd::{LANES, Lanes, Portable, Simd};
use crate::{Error, Result};

/// The size of a vector of 32-bit words.
pub(super) const WORD_VECTOR_BYTES: usize = 4 * LANES;
/// The size of a vector of f16.
pub(super) const HALF_VECTOR_BYTES: usize = 2 * LANES;

const LOW_NIBBLES: u32 = 0x0f0f_0f0f;
const FIFTH_BITS: u32 = 0x1010_1010;
/// A step is four columns, so that a word holds one row's quants.
pub(super) const STEPS: usize = GROUP / 4;

/// The layout of a quantised block: `bits` vectors of words, a vector of f16 scales, and perhaps a
/// second vector of scales or offsets.
///
/// Step `j` is the weights of columns `4j..4j + 4`. With 8 bits, vector `j` holds them. With fewer,
/// vector `j / 2` holds their low four bits, and the vectors from the fifth on hold the high bits.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Quantized {
    pub bits: usize,
    /// Weights are `scale × quant + offset`. Without an offset, half their range is added to the
    /// quants, to make them unsigned.
    pub has_offset: bool,
}

impl Quantized {
    pub const fn of(format: Format) -> Option<Self> {
        let (bits, has_offset) = match format {
            Format::F32 | Format::F16 | Format::BF16 => return None,
            Format::Q4_0 => (4, false),
            Format::Q4_1 | Format::Q4_K => (4, true),
            Format::Q5_0 => (5, false),
            Format::Q5_1 | Format::Q5_K => (5, true),
            Format::Q6_K => (6, false),
            Format::Q8_0 => (8, false),
        };
        Some(Self { bits, has_offset })
    }

    /// Whether the second 16 columns have scales of their own.
    pub const fn has_two_scales(self) -> bool {
        self.bits == 6
    }

    /// What was added to each quant.
    pub const fn zero(self) -> u8 {
        if self.has_offset {
            0
        } else {
            1 << (self.bits - 1)
        }
    }

    /// How many vectors of f16 follow the quants.
    pub const fn factors(self) -> usize {
        if self.has_offset || self.has_two_scales() {
            2
        } else {
            1
        }
    }

    pub const fn block_bytes(self) -> usize {
        self.bits * WORD_VECTOR_BYTES + self.factors() * HALF_VECTOR_BYTES
    }

    /// The vector, and the bit in each of its bytes, where a step's high bits start.
    const fn high_bits(self, step: usize) -> (usize, usize) {
        let position = step * (self.bits - 4);
        (4 + position / 8, position % 8)
    }

    /// The bits of each byte that a quant uses above its low four.
    const fn high_mask(self) -> u32 {
        FIFTH_BITS * ((1 << (self.bits - 4)) - 1)
    }

    /// The quants of one step, a byte each.
    #[inline(always)]
    pub fn step<S: Simd>(self, simd: S, block: &[u8], step: usize) -> S::Words {
        let (vectors, _) = block.as_chunks::<WORD_VECTOR_BYTES>();
        if self.bits == 8 {
            return simd.load_words(&vectors[step]);
        }

        // An odd step is in the upper nibbles.
        let nibbles = simd.shift(simd.load_words(&vectors[step / 2]), step as i32 % 2 * -4);
        let low = simd.and(nibbles, simd.splat_word(LOW_NIBBLES as i32));
        if self.bits == 4 {
            return low;
        }

        let (vector, bit) = self.high_bits(step);
        let aligned = simd.shift(simd.load_words(&vectors[vector]), 4 - bit as i32);
        let high = simd.and(aligned, simd.splat_word(self.high_mask() as i32));
        simd.or(low, high)
    }

    /// Factor 0 is the scale. Factor 1 is the offset, or the second scale.
    #[inline(always)]
    pub fn factor<S: Simd>(self, simd: S, block: &[u8], index: usize) -> S::Floats {
        let (vectors, _) = block.as_chunks::<HALF_VECTOR_BYTES>();
        let first_factor = self.bits * WORD_VECTOR_BYTES / HALF_VECTOR_BYTES;
        simd.load_f16(&vectors[first_factor + index])
    }

    /// The scales of the second 16 columns.
    fn second_half_scales<S: Simd>(self, simd: S, block: &[u8]) -> S::Floats {
        let index = if self.has_two_scales() { 1 } else { 0 };
        self.factor(simd, block, index)
    }

    /// Writes one row's group into its lane of `block`.
    fn pack(self, group: &Group, block: &mut [u8], lane: usize) {
        let quants = group
            .quants
            .map(|quant| quant.cast_unsigned().wrapping_add(self.zero()));
        let (fours, _) = quants.as_chunks();
        let steps = fours.iter().map(|&four| u32::from_le_bytes(four));

        // The row's word for each vector. Only the first `bits` are used.
        let mut words = [0; STEPS];
        for (step, word) in steps.enumerate() {
            if self.bits == 8 {
                words[step] = word;
            } else {
                let (vector, bit) = self.high_bits(step);
                words[step / 2] |= (word & LOW_NIBBLES) << (step % 2 * 4);
                words[vector] |= ((word & self.high_mask()) >> 4) << bit;
            }
        }

        let (quant_bytes, factor_bytes) = block.split_at_mut(self.bits * WORD_VECTOR_BYTES);
        let (vectors, _) = quant_bytes.as_chunks_mut::<WORD_VECTOR_BYTES>();
        for (vector, word) in vectors.iter_mut().zip(words) {
            let (lanes, _) = vector.as_chunks_mut();
            lanes[lane] = word.to_le_bytes();
        }

        // A K-quant's factor is an f16 times a small integer. Rounding that product to f16 costs
        // at most 1 part in 2,048.
        let [scale, second_scale] = group.scales;
        let second_factor = if self.has_offset {
            group.offset
        } else {
            second_scale
        };
        let (vectors, _) = factor_bytes.as_chunks_mut::<HALF_VECTOR_BYTES>();
        for (vector, factor) in vectors.iter_mut().zip([scale, second_factor]) {
            let (lanes, _) = vector.as_chunks_mut();
            lanes[lane] = f16::from_f32(factor).to_le_bytes();
        }
    }

    /// The weights of one lane of `block`.
    fn unpack(self, block: &[u8], lane: usize) -> Lanes {
        let factor = |index| self.factor(Portable, block, index)[lane];
        let scales = [factor(0), self.second_half_scales(Portable, block)[lane]];
        let offset = if self.has_offset { factor(1) } else { 0.0 };

        let steps: [[u8; 4]; STEPS] =
            from_fn(|step| self.step(Portable, block, step)[lane].to_le_bytes());
        let quants = steps.as_flattened();
        from_fn(|column| {
            let quant = f32::from(quants[column]) - f32::from(self.zero());
            scales[column / 16] * quant + offset
        })
    }
}

fn block_bytes(format: Format) -> usize {
    match Quantized::of(format) {
        Some(layout) => layout.block_bytes(),
        // A block of floats has a vector for each column.
        None => format.bytes(GROUP * LANES),
    }
}

/// Where a matrix lies in a [`Arena`].
pub(crate) struct Matrix {
    format: Format,
    /// The last strip is padded with rows of zeros.
    pub strips: usize,
    strip_bytes: usize,
    region: usize,
    start: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Strip<'a> {
    pub format: Format,
    pub bytes: &'a [u8],
}

impl Strip<'_> {
    /// The weights of one row, 32 at a time.
    pub fn row(self, lane: usize) -> impl Iterator<Item = Lanes> {
        let blocks = self.bytes.chunks(block_bytes(self.format));
        blocks.map(move |block| match Quantized::of(self.format) {
            Some(layout) => layout.unpack(block, lane),
            None => unpack_floats(self.format, block, lane),
        })
    }
}

/// Holds all matrices in a few large regions, so that they can lie in huge pages.
#[derive(Default)]
pub(super) struct Arena {
    regions: Vec<MmapMut>,
    /// The bytes in use in the last region.
    used: usize,
}

/// Generous, since pages that are never written cost nothing.
const REGION_BYTES: usize = 256 << 20;

impl Arena {
    pub fn add(&mut self, tensor: &Tensor) -> Result<Matrix> {
        let format = tensor.format;
        let strips = tensor.rows.div_ceil(LANES);
        let strip_bytes = tensor.columns / GROUP * block_bytes(format);
        let size = strips * strip_bytes;

        self.make_room(size)?;
        let region = self.regions.len() - 1;
        let start = self.used;
        self.used += size;

        let packed = self.regions[region][start..][..size].par_chunks_mut(strip_bytes);
        packed.enumerate().for_each(|(index, strip)| {
            let rows = (index * LANES..tensor.rows).take(LANES);
            for (lane, row) in rows.enumerate() {
                pack_row(format, tensor.row(row), strip, lane);
            }
        });
        Ok(Matrix {
            format,
            strips,
            strip_bytes,
            region,
            start,
        })
    }

    /// Starts a new region, unless the last one has `size` bytes free.
    fn make_room(&mut self, size: usize) -> Result<()> {
        if let Some(last) = self.regions.last()
            && last.len() - self.used >= size
        {
            return Ok(());
        }

        let purpose = "the weights; use a smaller model or quantisation";
        let region = allocate(size.max(REGION_BYTES), purpose)?;
        // Only a hint, so a refusal does not matter.
        #[cfg(target_os = "linux")]
        let _ = region.advise(memmap2::Advice::HugePage);

        self.regions.push(region);
        self.used = 0;
        Ok(())
    }

    pub fn strip(&self, matrix: &Matrix, index: usize) -> Strip<'_> {
        let start = matrix.start + index * matrix.strip_bytes;
        Strip {
            format: matrix.format,
            bytes: &self.regions[matrix.region][start..][..matrix.strip_bytes],
        }
    }
}

fn pack_row(format: Format, row: &[u8], strip: &mut [u8], lane: usize) {
    match Quantized::of(format) {
        Some(layout) => {
            for (index, block) in strip.chunks_mut(layout.block_bytes()).enumerate() {
                layout.pack(&format.group(row, index), block, lane);
            }
        }
        None if format == Format::F32 => pack_floats::<4>(row, strip, lane),
        None => pack_floats::<2>(row, strip, lane),
    }
}

fn pack_floats<const SIZE: usize>(row: &[u8], strip: &mut [u8], lane: usize) {
    let (weights, _) = row.as_chunks::<SIZE>();
    let (slots, _) = strip.as_chunks_mut::<SIZE>();
    let (columns, _) = slots.as_chunks_mut::<LANES>();
    for (column, weight) in columns.iter_mut().zip(weights) {
        column[lane] = *weight;
    }
}

fn unpack_floats(format: Format, block: &[u8], lane: usize) -> Lanes {
    let size = format.block_bytes();
    let mut row = [0.0; GROUP];
    for (weight, column) in row.chunks_mut(1).zip(block.chunks(size * LANES)) {
        format.dequantize(&column[lane * size..][..size], weight);
    }
    row
}

/// Zeroed memory. Unlike a `Vec`, this returns an error when there is not enough.
pub(super) fn allocate(bytes: usize, purpose: &str) -> Result<MmapMut> {
    MmapMut::map_anon(bytes).map_err(|cause| {
        let mebibytes = bytes >> 20;
        Error::Device(format!(
            "{cause}: {mebibytes} MiB more are needed for {purpose}"
        ))
    })
}
