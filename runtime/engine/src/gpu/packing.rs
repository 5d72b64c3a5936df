//! Repacks GGUF rows into the tiles that `kernels/packing.h` describes.

use std::array::from_fn;

use gguf::{Format, GROUP, Group, KFactors, Tensor};
use half::f16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;

use super::launch::{CHUNK, LANES, TILE_ROWS};

const GROUPS_PER_CHUNK: usize = CHUNK / GROUP;
/// Lanes are interleaved this many words at a time.
const PLANE_WORDS: usize = 4;
const K_BLOCK: usize = Format::Q4_K.block_weights();
/// See `factors_from_block` in `kernels/packing.h`.
const BLOCK_FACTOR_EXCESS: f32 = (1 << 13) as f32;
/// The most that `four_shrunk_halves` there multiplies a block's scale by: a group's six bits, and 2¹⁸.
const LARGEST_SCALE_MULTIPLIER: f32 = (63 << 18) as f32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Packing {
    Q4,
    Q4Offset,
    Q4K,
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
    pub const ALL: [Self; 7] = [
        Self::Q4,
        Self::Q4Offset,
        Self::Q4K,
        Self::Q5Offset,
        Self::Q6,
        Self::Q8,
        Self::F16,
    ];

    /// The packing that holds any weights of this format.
    #[inline(always)]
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

    /// [`Self::common`], unless the weights are too large for it. This reads them.
    pub fn holding(tensors: &[Tensor]) -> Self {
        match Self::common(tensors) {
            Self::Q4K if !tensors.iter().all(has_small_factors) => Self::Q4Offset,
            packing => packing,
        }
    }

    /// The packing for rows of all these tensors. F16 can hold any mix.
    pub fn common(tensors: &[Tensor]) -> Self {
        if tensors.iter().all(|tensor| tensor.format == Format::Q4_K) {
            return Self::Q4K;
        }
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
            Self::Q4K => ("q4_k", 4, 1),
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

    pub fn words(self, columns: usize, rows: usize) -> usize {
        let blocks = if self == Self::Q4K {
            columns / K_BLOCK
        } else {
            0
        };
        let band = columns.div_ceil(CHUNK) * self.tile_words() + blocks * TILE_ROWS;
        rows.div_ceil(TILE_ROWS) * band
    }

    pub fn bytes(self, columns: usize, rows: usize) -> usize {
        size_of::<u32>() * self.words(columns, rows)
    }

    /// Packs up to 16 rows, each a tensor and a row of it, into the tiles that hold them. What the
    /// rows do not fill gets weights of zero.
    pub fn pack_band<'a>(self, rows: impl Iterator<Item = (&'a Tensor, usize)>, band: &mut [u32]) {
        band.fill(0);
        for (index, (tensor, row)) in rows.enumerate() {
            let bytes = tensor.row(row);
            let columns = tensor.columns;
            let row = Row { band, index };
            // With a constant format, every shift and address in the inner loop is a constant too.
            match tensor.format {
                format if self == Self::F16 => row.put_floats(format, bytes, columns),
                Format::Q4_0 => row.put_groups(Format::Q4_0, bytes, columns),
                Format::Q4_K if self == Self::Q4K => row.put_k_blocks(bytes, columns),
                Format::Q6_K => row.put_groups(Format::Q6_K, bytes, columns),
                Format::Q8_0 => row.put_groups(Format::Q8_0, bytes, columns),
                format => row.put_groups(format, bytes, columns),
            }
        }
    }
}

/// Whether the kernels' multiples of each Q4_K block's factors fit in an f16. They do if no group's
/// weights can span more than 3.7.
fn has_small_factors(tensor: &Tensor) -> bool {
    let largest = f16::MAX.to_f32();
    let blocks = tensor.bytes().par_chunks_exact(Format::Q4_K.block_bytes());
    blocks.all(|bytes| {
        let factors = KFactors::read(bytes);
        factors.scale.abs() * LARGEST_SCALE_MULTIPLIER <= largest
            && factors.minimum.abs() * BLOCK_FACTOR_EXCESS <= largest
    })
}

/// One row of a band of tiles, while it is written.
struct Row<'a> {
    band: &'a mut [u32],
    index: usize,
}

impl Row<'_> {
    /// The lane that owns a group of the row.
    #[inline(always)]
    fn lane(&mut self, packing: Packing, group: usize) -> Lane<'_> {
        let tile_words = packing.tile_words();
        Lane {
            tile: &mut self.band[group / GROUPS_PER_CHUNK * tile_words..][..tile_words],
            index: self.index % TILE_ROWS / 2 * GROUPS_PER_CHUNK + group % GROUPS_PER_CHUNK,
            words: packing.lane_words(),
            side: self.index % 2,
        }
    }

    fn put_floats(mut self, format: Format, bytes: &[u8], columns: usize) {
        let halves = to_halves(format, bytes, columns);
        for (index, group) in halves.chunks(GROUP).enumerate() {
            self.lane(Packing::F16, index).put_halves(group);
        }
    }

    fn put_k_blocks(mut self, bytes: &[u8], columns: usize) {
        let format = Format::Q4_K;
        let packing = Packing::Q4K;
        let tiles_end = columns / CHUNK * packing.tile_words();
        for (block, bytes) in bytes.chunks_exact(format.block_bytes()).enumerate() {
            let factors = KFactors::read(bytes);
            let [scale, offset] =
                [factors.scale, -factors.minimum].map(|it| f16::from_f32(it * BLOCK_FACTOR_EXCESS));
            self.band[tiles_end + block * TILE_ROWS + self.index] = pair(scale, offset);

            for (part, multipliers) in factors.multipliers.into_iter().enumerate() {
                let mut lane = self.lane(packing, block * K_BLOCK / GROUP + part);
                let quants = format.group(bytes, part).quants.map(i8::cast_unsigned);
                lane.put_quants(&quants, packing.layout().bits);
                lane.put_single_factor(packing, u16::from_le_bytes(multipliers));
            }
        }
    }

    #[inline(always)]
    fn put_groups(mut self, format: Format, bytes: &[u8], columns: usize) {
        let packing = Packing::of(format);
        let block_groups = format.block_weights() / GROUP;
        let mut factors = vec![[0.0; 2]; columns / GROUP];
        let blocks = bytes.chunks_exact(format.block_bytes());
        for (block, (bytes, factors)) in blocks
            .zip(factors.chunks_exact_mut(block_groups))
            .enumerate()
        {
            for (part, factors) in factors.iter_mut().enumerate() {
                let mut lane = self.lane(packing, block * block_groups + part);
                *factors = lane.put_group(format, format.group(bytes, part));
            }
        }

        // Converting a whole row at once is several times faster.
        let mut halves = vec![[f16::ZERO; 2]; factors.len()];
        halves
            .as_flattened_mut()
            .convert_from_f32_slice(factors.as_flattened());
        for (group, factors) in halves.into_iter().enumerate() {
            self.lane(packing, group).put_factors(packing, factors);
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
    #[inline(always)]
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

    #[inline(always)]
    fn put_plane(&mut self, plane: usize, words: [u32; PLANE_WORDS]) {
        let (planes, _) = self.tile.as_chunks_mut();
        planes[plane * LANES + self.index] = words;
    }

    #[inline]
    fn put_halves(&mut self, halves: &[f16]) {
        let first_word = self.side * GROUP / 2;
        let (pairs, _) = halves.as_chunks();
        for (i, &[low, high]) in pairs.iter().enumerate() {
            self.put(first_word + i, pair(low, high));
        }
    }

    /// Puts the quants, and returns the two factors that go with them.
    #[inline(always)]
    fn put_group(&mut self, format: Format, group: Group) -> [f32; 2] {
        let packing = Packing::of(format);
        let bits = packing.layout().bits;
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

        let quants: [u8; GROUP] = from_fn(|i| {
            group.quants[i]
                .cast_unsigned()
                .wrapping_add(added_to_quants)
        });
        self.put_quants(&quants, bits);

        [
            scale,
            if packing == Packing::Q6 {
                second_scale
            } else {
                offset
            },
        ]
    }

    #[inline(always)]
    fn put_factors(&mut self, packing: Packing, [scale, second]: [f16; 2]) {
        let layout = packing.layout();
        if layout.factor_words == 1 {
            self.put_single_factor(packing, scale.to_bits());
        } else {
            self.put(2 * layout.bits + self.side, pair(scale, second));
        }
    }

    /// Where the two rows share one word of factors.
    #[inline(always)]
    fn put_single_factor(&mut self, packing: Packing, bits: u16) {
        let word = 2 * packing.layout().bits;
        self.put(word, u32::from(bits) << (16 * self.side));
    }

    #[inline(always)]
    fn put_quants(&mut self, quants: &[u8; GROUP], bits: usize) {
        let (fours, _) = quants.as_chunks();
        let four = |i: usize| u32::from_le_bytes(fours[i]);
        if bits == 8 {
            self.put_plane(2 * self.side, from_fn(four));
            self.put_plane(2 * self.side + 1, from_fn(|i| four(PLANE_WORDS + i)));
            return;
        }

        // The low four bits take four words for each row.
        let low = |i: usize| four(i) & 0x0f0f_0f0f;
        let words = from_fn(|i| low(2 * i) | (low(2 * i + 1) << 4));
        if bits == 4 {
            return self.put_plane(self.side, words.map(swap_middle_bytes));
        }
        self.put_plane(self.side, words);

        // After those eight words, each extra bit takes one more for each row.
        let extra_bits = bits - 4;
        for i in 0..fours.len() {
            let high = (four(i) >> 4) & 0x0303_0303;
            let bit = i * extra_bits;
            self.put(8 + extra_bits * self.side + bit / 8, high << (bit % 8));
        }
    }
}

/// See `byte_of` in `kernels/packing.h`.
#[inline(always)]
fn swap_middle_bytes(word: u32) -> u32 {
    (word & 0xff00_00ff) | ((word & 0xff00) << 8) | ((word >> 8) & 0xff00)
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
