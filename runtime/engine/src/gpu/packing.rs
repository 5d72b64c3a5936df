//! Repacks GGUF rows into the tiles that `kernels/packing.h` describes.

use gguf::{Format, GROUP, Group, Tensor};
use half::f16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;

use super::launch::{CHUNK, LANES, TILE_ROWS};

const GROUPS_PER_CHUNK: usize = CHUNK / GROUP;
/// Lanes are interleaved this many words at a time.
const PLANE_WORDS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Packing {
    Q4,
    Q4Offset,
    Q5Offset,
    Q6,
    Q8,
    F16,
}

struct Layout {
    /// The suffix of the kernels' names.
    name: &'static str,
    /// The bits of a weight, which is also how many words a group's weights take.
    bits: usize,
    /// The words that hold the scales and offsets of a lane's two rows.
    factor_words: usize,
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
        let are_alike = tensors
            .iter()
            .all(|tensor| Self::of(tensor.format) == first);
        if are_alike { first } else { Self::F16 }
    }

    const fn layout(self) -> Layout {
        let (name, bits, factor_words) = match self {
            Self::Q4 => ("q4", 4, 1),
            Self::Q4Offset => ("q4_offset", 4, 2),
            Self::Q5Offset => ("q5_offset", 5, 2),
            Self::Q6 => ("q6", 6, 2),
            Self::Q8 => ("q8", 8, 1),
            Self::F16 => ("f16", 16, 0),
        };
        Layout {
            name,
            bits,
            factor_words,
        }
    }

    pub fn name(self) -> &'static str {
        self.layout().name
    }

    fn lane_words(self) -> usize {
        let layout = self.layout();
        2 * layout.bits + layout.factor_words
    }

    fn tile_words(self) -> usize {
        LANES * self.lane_words()
    }

    fn words(self, columns: usize, rows: usize) -> usize {
        let tiles = rows.div_ceil(TILE_ROWS) * columns.div_ceil(CHUNK);
        tiles * self.tile_words()
    }

    pub fn bytes(self, columns: usize, rows: usize) -> usize {
        size_of::<u32>() * self.words(columns, rows)
    }

    /// Packs `rows`, each a tensor and a row of it, into `out`. Tiles at the edges are padded with
    /// weights of zero.
    pub fn pack(self, rows: &[(&Tensor, usize)], out: &mut Vec<u32>) {
        let (first_tensor, _) = rows[0];
        let columns = first_tensor.columns;
        out.resize(self.words(columns, rows.len()), 0);

        // A band is the tiles that hold the same 16 rows.
        let bands = out.par_chunks_mut(self.words(columns, TILE_ROWS));
        let rows_by_band = rows.par_chunks(TILE_ROWS);
        bands.zip(rows_by_band).for_each(|(band, rows)| {
            band.fill(0);
            for (index, &(tensor, row)) in rows.iter().enumerate() {
                self.pack_row(tensor.format, tensor.row(row), columns, index, band);
            }
        });
    }

    /// Packs `bytes` as row `row` of `band`.
    fn pack_row(self, format: Format, bytes: &[u8], columns: usize, row: usize, band: &mut [u32]) {
        let lane_words = self.lane_words();
        let tile_words = self.tile_words();
        let halves = if self == Self::F16 {
            to_halves(format, bytes, columns)
        } else {
            Vec::new()
        };

        for group in 0..columns / GROUP {
            let chunk = group / GROUPS_PER_CHUNK;
            let mut lane = Lane {
                tile: &mut band[chunk * tile_words..][..tile_words],
                index: row / 2 * GROUPS_PER_CHUNK + group % GROUPS_PER_CHUNK,
                words: lane_words,
                side: row % 2,
            };
            if self == Self::F16 {
                lane.put_halves(&halves[group * GROUP..][..GROUP]);
            } else {
                self.pack_group(format, format.group(bytes, group), &mut lane);
            }
        }
    }

    fn pack_group(self, format: Format, group: Group, lane: &mut Lane) {
        let Layout {
            bits, factor_words, ..
        } = self.layout();
        let [scale, second_scale] = group.scales;

        // The kernels subtract `zero` from every quant. To make up for that, it is added to signed
        // quants, and the offset of unsigned ones grows by its worth.
        let zero: u8 = 1 << (bits - 1);
        let is_signed = matches!(
            format,
            Format::Q4_0 | Format::Q5_0 | Format::Q6_K | Format::Q8_0
        );
        let added_to_quants = if is_signed { zero } else { 0 };
        let offset = group.offset + scale * f32::from(zero - added_to_quants);

        let quants = group
            .quants
            .map(|quant| quant.cast_unsigned().wrapping_add(added_to_quants));
        lane.put_quants(&quants, bits);

        let first_factor_word = 2 * bits;
        let scale = f16::from_f32(scale);
        if factor_words == 1 {
            let shift = 16 * lane.side;
            lane.put(first_factor_word, u32::from(scale.to_bits()) << shift);
        } else {
            let second = if self == Self::Q6 {
                second_scale
            } else {
                offset
            };
            let factors = pair(scale, f16::from_f32(second));
            lane.put(first_factor_word + lane.side, factors);
        }
    }
}

/// One lane's share of a tile, while a group of one of its two rows is written.
struct Lane<'a> {
    tile: &'a mut [u32],
    index: usize,
    /// How many words each lane has.
    words: usize,
    /// 0 for the lane's even row, and 1 for its odd one.
    side: usize,
}

impl Lane<'_> {
    /// Sets `bits` in one of the lane's words.
    #[inline]
    fn put(&mut self, word: usize, bits: u32) {
        let plane = word / PLANE_WORDS;
        let is_in_whole_plane = plane < self.words / PLANE_WORDS;
        let place = if is_in_whole_plane {
            (plane * LANES + self.index) * PLANE_WORDS + word % PLANE_WORDS
        } else {
            word * LANES + self.index
        };
        self.tile[place] |= bits;
    }

    #[inline]
    fn put_halves(&mut self, halves: &[f16]) {
        let first_word = self.side * GROUP / 2;
        let (pairs, _) = halves.as_chunks();
        for (i, &[low, high]) in pairs.iter().enumerate() {
            self.put(first_word + i, pair(low, high));
        }
    }

    #[inline]
    fn put_quants(&mut self, quants: &[u8; GROUP], bits: usize) {
        let (fours, _) = quants.as_chunks();
        for (i, &four) in fours.iter().enumerate() {
            let four = u32::from_le_bytes(four);
            if bits == 8 {
                self.put(8 * self.side + i, four);
                continue;
            }

            // The low four bits take four words for each row.
            let low = four & 0x0f0f_0f0f;
            self.put(4 * self.side + i / 2, low << (i % 2 * 4));

            // After those eight words, each extra bit takes one more for each row.
            let extra_bits = bits - 4;
            if extra_bits > 0 {
                let high = (four >> 4) & 0x0303_0303;
                let bit = i * extra_bits;
                self.put(8 + extra_bits * self.side + bit / 8, high << (bit % 8));
            }
        }
    }
}

fn pair(low: f16, high: f16) -> u32 {
    u32::from(low.to_bits()) | (u32::from(high.to_bits()) << 16)
}

fn to_halves(format: Format, bytes: &[u8], columns: usize) -> Vec<f16> {
    if format == Format::F16 {
        let (halves, _) = bytes.as_chunks();
        return halves.iter().copied().map(f16::from_le_bytes).collect();
    }

    let mut floats = vec![0.0; columns];
    format.dequantize(bytes, &mut floats);
    for float in &mut floats {
        *float = float.clamp(f16::MIN.into(), f16::MAX.into());
    }

    let mut halves = vec![f16::ZERO; columns];
    halves.convert_from_f32_slice(&floats);
    halves
}
