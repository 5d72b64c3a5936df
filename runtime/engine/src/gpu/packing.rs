//! Repacks GGUF rows into the tiles that `kernels/packing.h` describes.

use gguf::{Format, GROUP, Group, Tensor};
use half::f16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;

use super::launch::{CHUNK, TILE_ROWS};

const LANES: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Packing {
    Q4,
    Q4Offset,
    Q5Offset,
    Q6,
    Q8,
    F16,
}

impl Packing {
    pub const ALL: [Self; 6] = [
        Self::Q4,
        Self::Q4Offset,
        Self::Q5Offset,
        Self::Q6,
        Self::Q8,
        Self::F16,
    ];

    pub fn of(format: Format) -> Self {
        match format {
            Format::Q4_0 => Self::Q4,
            Format::Q4_1 | Format::Q4_K => Self::Q4Offset,
            Format::Q5_0 | Format::Q5_1 | Format::Q5_K => Self::Q5Offset,
            Format::Q6_K => Self::Q6,
            Format::Q8_0 => Self::Q8,
            Format::F32 | Format::F16 | Format::BF16 => Self::F16,
        }
    }

    /// The packing for rows of all these tensors. F16 can hold any mix.
    pub fn common(tensors: &[Tensor]) -> Self {
        let first = Self::of(tensors[0].format);
        if tensors
            .iter()
            .all(|tensor| Self::of(tensor.format) == first)
        {
            first
        } else {
            Self::F16
        }
    }

    /// The kernels' suffix, the bits of a weight, and the words of factors for two rows.
    const fn traits(self) -> (&'static str, usize, usize) {
        match self {
            Self::Q4 => ("q4", 4, 1),
            Self::Q4Offset => ("q4_offset", 4, 2),
            Self::Q5Offset => ("q5_offset", 5, 2),
            Self::Q6 => ("q6", 6, 2),
            Self::Q8 => ("q8", 8, 1),
            Self::F16 => ("f16", 16, 0),
        }
    }

    pub fn name(self) -> &'static str {
        self.traits().0
    }

    fn lane_words(self) -> usize {
        let (_, bits, factor_words) = self.traits();
        2 * bits + factor_words
    }

    pub fn tile_bytes(self) -> usize {
        4 * LANES * self.lane_words()
    }

    pub fn bytes(self, columns: usize, rows: usize) -> usize {
        rows.div_ceil(TILE_ROWS) * columns.div_ceil(CHUNK) * self.tile_bytes()
    }

    /// Packs `rows`, each a tensor and a row of it, into `out`. Whole tiles are filled up with zero weights.
    pub fn pack(self, rows: &[(&Tensor, usize)], out: &mut Vec<u32>) {
        let columns = rows[0].0.columns;
        out.resize(self.bytes(columns, rows.len()) / 4, 0);
        let bands = out
            .par_chunks_mut(self.bytes(columns, TILE_ROWS) / 4)
            .zip(rows.par_chunks(TILE_ROWS));
        bands.for_each(|(band, rows)| {
            band.fill(0);
            for (index, &(tensor, row)) in rows.iter().enumerate() {
                self.pack_row(tensor.format, tensor.row(row), columns, index, band);
            }
        });
    }

    fn pack_row(self, format: Format, bytes: &[u8], columns: usize, row: usize, band: &mut [u32]) {
        let words = self.lane_words();
        let halves = if self == Self::F16 {
            to_halves(format, bytes, columns)
        } else {
            Vec::new()
        };
        for group in 0..columns / GROUP {
            let (tile, lane) = (
                &mut band[group / 4 * LANES * words..][..LANES * words],
                row / 2 * 4 + group % 4,
            );
            let mut put = |word: usize, bits: u32| {
                let in_plane = word < words / 4 * 4;
                tile[if in_plane {
                    (word / 4 * LANES + lane) * 4 + word % 4
                } else {
                    word * LANES + lane
                }] |= bits;
            };
            if self == Self::F16 {
                for (i, &[low, high]) in halves[group * GROUP..][..GROUP]
                    .as_chunks()
                    .0
                    .iter()
                    .enumerate()
                {
                    put(row % 2 * 16 + i, pair(low, high));
                }
            } else {
                self.pack_group(format, format.group(bytes, group), row % 2, put);
            }
        }
    }

    /// `side` is 0 for a lane's even row and 1 for its odd one.
    fn pack_group(
        self,
        format: Format,
        group: Group,
        side: usize,
        mut put: impl FnMut(usize, u32),
    ) {
        let (_, bits, factor_words) = self.traits();
        let signed = matches!(
            format,
            Format::Q4_0 | Format::Q5_0 | Format::Q6_K | Format::Q8_0
        );
        let middle: u8 = 1 << (bits - 1);
        let (added, moved) = if signed { (middle, 0) } else { (0, middle) };
        let quants = group
            .quants
            .map(|quant| quant.cast_unsigned().wrapping_add(added));
        for (i, &four) in quants.as_chunks().0.iter().enumerate() {
            let four = u32::from_le_bytes(four);
            if bits == 8 {
                put(8 * side + i, four);
                continue;
            }
            put(4 * side + i / 2, (four & 0x0f0f_0f0f) << (i % 2 * 4));
            let extra = bits - 4;
            if extra > 0 {
                put(
                    8 + extra * side + i * extra / 8,
                    (four >> 4 & 0x0303_0303) << (i * extra % 8),
                );
            }
        }
        let [scale, second_scale] = group.scales;
        let second = if self == Self::Q6 {
            second_scale
        } else {
            group.offset + scale * f32::from(moved)
        };
        match factor_words {
            1 => put(
                2 * bits,
                u32::from(f16::from_f32(scale).to_bits()) << (16 * side),
            ),
            _ => put(
                2 * bits + side,
                pair(f16::from_f32(scale), f16::from_f32(second)),
            ),
        }
    }
}

fn pair(low: f16, high: f16) -> u32 {
    u32::from(low.to_bits()) | u32::from(high.to_bits()) << 16
}

fn to_halves(format: Format, bytes: &[u8], columns: usize) -> Vec<f16> {
    if format == Format::F16 {
        return bytes
            .as_chunks()
            .0
            .iter()
            .map(|&two| f16::from_le_bytes(two))
            .collect();
    }
    let (mut floats, mut halves) = (vec![0.0; columns], vec![f16::ZERO; columns]);
    format.dequantize(bytes, &mut floats);
    floats
        .iter_mut()
        .for_each(|x| *x = x.clamp(f16::MIN.into(), f16::MAX.into()));
    halves.convert_from_f32_slice(&floats);
    halves
}
