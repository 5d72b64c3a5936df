//! Weights, laid out in the order that the kernels read them.
//!
//! A matrix is cut into strips of 32 rows, and a strip into blocks of 32 columns. Each vector in a block holds one
//! lane for each row, so a product needs no sum across lanes and a strip is one forward read of memory.

use gguf::{Format, GROUP, Group, Tensor};
use half::f16;
use memmap2::MmapMut;
use rayon::prelude::*;

use super::simd::{LANES, Lanes, Portable, Simd};
use crate::{Error, Result};

/// The bytes of a vector of words, and of one of halves.
pub(super) const WORDS: usize = 4 * LANES;
pub(super) const HALVES: usize = 2 * LANES;

/// A quantised block: `bits` vectors of words, a vector of f16 scales, and perhaps a second of scales or offsets.
///
/// Step `j` is the four weights of columns `4j..4j + 4`. Below 8 bits, vector `j / 2` holds their low nibbles and
/// the vectors from the fifth on hold the bits above.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Quantized {
    pub bits: usize,
    /// Weights are `scale × quant + offset`. Without an offset, quants are stored plus half their range.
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

    pub const fn block_bytes(self) -> usize {
        self.bits * WORDS
            + HALVES
                * if self.has_offset || self.has_two_scales() {
                    2
                } else {
                    1
                }
    }

    /// The vector, and the bit in each of its bytes, where a step's high bits start.
    const fn high_bits(self, step: usize) -> (usize, usize) {
        let position = step * (self.bits - 4);
        (4 + position / 8, position % 8)
    }

    const fn high_mask(self) -> u32 {
        0x1010_1010 * ((1 << (self.bits - 4)) - 1)
    }

    /// The quants of one step, a byte each.
    #[inline(always)]
    pub fn step<S: Simd>(self, s: S, block: &[u8], step: usize) -> S::Words {
        let vectors = block.as_chunks::<WORDS>().0;
        if self.bits == 8 {
            return s.load_words(&vectors[step]);
        }
        let low = s.and(
            s.shift(s.load_words(&vectors[step / 2]), step as i32 % 2 * -4),
            s.splat_word(0x0f0f_0f0f),
        );
        if self.bits == 4 {
            return low;
        }
        let (vector, bit) = self.high_bits(step);
        s.or(
            low,
            s.and(
                s.shift(s.load_words(&vectors[vector]), 4 - bit as i32),
                s.splat_word(self.high_mask() as i32),
            ),
        )
    }

    /// Factor 0 is the scale. Factor 1 is the offset, or the second scale.
    #[inline(always)]
    pub fn factor<S: Simd>(self, s: S, block: &[u8], index: usize) -> S::Floats {
        s.load_f16(&block.as_chunks::<HALVES>().0[2 * self.bits + index])
    }

    fn pack(self, group: &Group, block: &mut [u8], lane: usize) {
        let quants = group
            .quants
            .map(|quant| quant.cast_unsigned().wrapping_add(self.zero()));
        let mut words = [0; 8];
        for (step, word) in quants
            .as_chunks()
            .0
            .iter()
            .map(|&four| u32::from_le_bytes(four))
            .enumerate()
        {
            if self.bits == 8 {
                words[step] = word;
            } else {
                let (vector, bit) = self.high_bits(step);
                words[step / 2] |= (word & 0x0f0f_0f0f) << (step % 2 * 4);
                words[vector] |= (word & self.high_mask()) >> 4 << bit;
            }
        }
        let (vectors, factors) = block.split_at_mut(self.bits * WORDS);
        for (vector, word) in vectors.as_chunks_mut::<WORDS>().0.iter_mut().zip(words) {
            vector.as_chunks_mut().0[lane] = word.to_le_bytes();
        }
        // A K-quant's factor is an f16 times a small integer. Rounding it to f16 costs at most 1 part in 2,048.
        let values = [
            group.scales[0],
            if self.has_offset {
                group.offset
            } else {
                group.scales[1]
            },
        ];
        for (vector, value) in factors.as_chunks_mut::<HALVES>().0.iter_mut().zip(values) {
            vector.as_chunks_mut().0[lane] = f16::from_f32(value).to_le_bytes();
        }
    }

    fn unpack(self, block: &[u8], lane: usize) -> Lanes {
        let factor = |index| self.factor(Portable, block, index)[lane];
        let scales = [factor(0), factor(usize::from(self.has_two_scales()))];
        let offset = if self.has_offset { factor(1) } else { 0.0 };
        let steps: [[u8; 4]; 8] =
            std::array::from_fn(|step| self.step(Portable, block, step)[lane].to_le_bytes());
        std::array::from_fn(|i| {
            scales[i / 16] * (f32::from(steps[i / 4][i % 4]) - f32::from(self.zero())) + offset
        })
    }
}

/// A block of floats is a vector for each column.
fn block_bytes(format: Format) -> usize {
    Quantized::of(format).map_or(format.bytes(GROUP * LANES), Quantized::block_bytes)
}

/// A place in a [`Store`].
pub(crate) struct Matrix {
    format: Format,
    /// The rows, padded with zeros to whole strips.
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
        self.bytes
            .chunks(block_bytes(self.format))
            .map(move |block| match Quantized::of(self.format) {
                Some(layout) => layout.unpack(block, lane),
                None => {
                    let (mut row, size) = ([0.0; GROUP], self.format.block_bytes());
                    for (weight, column) in row.chunks_mut(1).zip(block.chunks(size * LANES)) {
                        self.format
                            .dequantize(&column[lane * size..][..size], weight);
                    }
                    row
                }
            })
    }
}

/// Holds all matrices in a few large regions, so that they can lie in huge pages.
#[derive(Default)]
pub(super) struct Store {
    regions: Vec<MmapMut>,
    /// Of the last region.
    used: usize,
}

/// Pages that are never written cost nothing.
const REGION_BYTES: usize = 256 << 20;

impl Store {
    pub fn add(&mut self, tensor: &Tensor) -> Result<Matrix> {
        let Tensor {
            format,
            columns,
            rows,
            ..
        } = *tensor;
        let (strips, strip_bytes) = (rows.div_ceil(LANES), columns / GROUP * block_bytes(format));
        let size = strips * strip_bytes;
        if self
            .regions
            .last()
            .is_none_or(|region| region.len() - self.used < size)
        {
            let region = allocate(
                size.max(REGION_BYTES),
                "the weights; use a smaller model or quantisation",
            )?;
            #[cfg(target_os = "linux")]
            let _ = region.advise(memmap2::Advice::HugePage); // Only a hint.
            self.regions.push(region);
            self.used = 0;
        }
        let matrix = Matrix {
            format,
            strips,
            strip_bytes,
            region: self.regions.len() - 1,
            start: self.used,
        };
        self.used += size;
        let packed =
            self.regions[matrix.region][matrix.start..][..size].par_chunks_mut(strip_bytes);
        packed.enumerate().for_each(|(index, strip)| {
            for (lane, row) in (index * LANES..rows).take(LANES).enumerate() {
                pack_row(format, tensor.row(row), strip, lane);
            }
        });
        Ok(matrix)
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
    fn floats<const SIZE: usize>(row: &[u8], strip: &mut [u8], lane: usize) {
        let columns = strip.as_chunks_mut::<SIZE>().0.as_chunks_mut::<LANES>().0;
        columns
            .iter_mut()
            .zip(row.as_chunks().0)
            .for_each(|(column, weight)| column[lane] = *weight);
    }
    match Quantized::of(format) {
        Some(layout) => {
            for (index, block) in strip.chunks_mut(layout.block_bytes()).enumerate() {
                layout.pack(&format.group(row, index), block, lane);
            }
        }
        None if format == Format::F32 => floats::<4>(row, strip, lane),
        None => floats::<2>(row, strip, lane),
    }
}

/// Zeroed memory, whose lack is an error and not an abort.
pub(super) fn allocate(bytes: usize, purpose: &str) -> Result<MmapMut> {
    MmapMut::map_anon(bytes).map_err(|cause| {
        Error::Device(format!(
            "{cause}: {} MiB more are needed for {purpose}",
            bytes >> 20
        ))
    })
}
