//! ggml's weight formats. Only this file knows their bit layouts: back ends repack weights from
//! [`Group`]s.

use std::array::from_fn;
use std::fmt;

use half::{bf16, f16};

/// The discriminants are ggml's type ids.
#[allow(non_camel_case_types, reason = "ggml's names")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    F32 = 0,
    F16 = 1,
    Q4_0 = 2,
    Q4_1 = 3,
    Q5_0 = 6,
    Q5_1 = 7,
    Q8_0 = 8,
    Q4_K = 12,
    Q5_K = 13,
    Q6_K = 14,
    BF16 = 30,
}
use Format::*;

/// Weights in a [`Group`].
pub const GROUP: usize = 32;

/// Consecutive weights of any quantised format. Weight `i` is
/// `scales[i / 16] * quants[i] + offset`.
///
/// Formats without an offset (Q4_0, Q5_0, Q6_K, Q8_0) have signed quants, and the others have
/// unsigned ones. The two scales differ only in Q6_K.
#[derive(Clone, Copy, Debug)]
pub struct Group {
    pub quants: [i8; GROUP],
    pub scales: [f32; 2],
    pub offset: f32,
}

/// The factors of a block of Q4_K or Q5_K, as it stores them. A weight of a group is
/// `scale × multipliers[0] × quant − minimum × multipliers[1]`.
pub struct KFactors {
    pub scale: f32,
    pub minimum: f32,
    /// For each group.
    pub multipliers: [[u8; 2]; 8],
}

impl KFactors {
    #[inline(always)]
    pub fn read(bytes: &[u8]) -> Self {
        let block = Block(bytes);
        Self {
            scale: block.f16(0),
            minimum: block.f16(2),
            multipliers: std::array::from_fn(|group| six_bit_pair(block.array(4), group).into()),
        }
    }
}

struct Layout {
    name: &'static str,
    block_weights: usize,
    block_bytes: usize,
}

impl Format {
    pub const ALL: [Self; 11] = [
        F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4_K, Q5_K, Q6_K,
    ];

    pub fn from_id(id: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|&format| format as u32 == id)
    }

    #[inline]
    const fn layout(self) -> Layout {
        let (name, block_weights, block_bytes) = match self {
            F32 => ("F32", 1, 4),
            F16 => ("F16", 1, 2),
            BF16 => ("BF16", 1, 2),
            Q4_0 => ("Q4_0", 32, 18),
            Q4_1 => ("Q4_1", 32, 20),
            Q5_0 => ("Q5_0", 32, 22),
            Q5_1 => ("Q5_1", 32, 24),
            Q8_0 => ("Q8_0", 32, 34),
            Q4_K => ("Q4_K", 256, 144),
            Q5_K => ("Q5_K", 256, 176),
            Q6_K => ("Q6_K", 256, 210),
        };
        Layout {
            name,
            block_weights,
            block_bytes,
        }
    }

    pub const fn name(self) -> &'static str {
        self.layout().name
    }

    #[inline]
    pub const fn block_weights(self) -> usize {
        self.layout().block_weights
    }

    #[inline]
    pub const fn block_bytes(self) -> usize {
        self.layout().block_bytes
    }

    pub const fn is_quantized(self) -> bool {
        self.block_weights() > 1
    }

    /// The bytes that this many weights take.
    #[inline]
    pub const fn bytes(self, weights: usize) -> usize {
        weights / self.block_weights() * self.block_bytes()
    }

    /// The reference conversion, which every faster path is tested against.
    pub fn dequantize(self, bytes: &[u8], out: &mut [f32]) {
        assert_eq!(bytes.len(), self.bytes(out.len()));
        match self {
            F32 => convert_floats(bytes, out, f32::from_le_bytes),
            F16 => convert_floats(bytes, out, |bytes| f16::from_le_bytes(bytes).into()),
            BF16 => convert_floats(bytes, out, |bytes| bf16::from_le_bytes(bytes).into()),
            _ => {
                let (groups, _) = out.as_chunks_mut::<GROUP>();
                for (index, weights) in groups.iter_mut().enumerate() {
                    *weights = self.group(bytes, index).weights();
                }
            }
        }
    }

    /// Group `index` of quantised `bytes`.
    #[inline(always)]
    pub fn group(self, bytes: &[u8], index: usize) -> Group {
        let groups_per_block = self.block_weights() / GROUP;
        let start = index / groups_per_block * self.block_bytes();
        let block = Block(&bytes[start..][..self.block_bytes()]);
        let part = index % groups_per_block;

        match self {
            Q4_0 => block.small_group(block.array(2), 0, 8, 0.0),
            Q4_1 => block.small_group(block.array(4), 0, 0, block.f16(2)),
            Q5_0 => block.small_group(block.array(6), block.u32(2), 16, 0.0),
            Q5_1 => block.small_group(block.array(8), block.u32(4), 0, block.f16(2)),
            Q8_0 => block.q8_group(),
            Q4_K | Q5_K => block.k_group(self == Q5_K, part),
            Q6_K => block.q6_group(part),
            F32 | F16 | BF16 => unreachable!("{self} has no groups"),
        }
    }
}

impl Group {
    fn weights(self) -> [f32; GROUP] {
        from_fn(|i| self.scales[i / 16] * f32::from(self.quants[i]) + self.offset)
    }
}

fn convert_floats<const SIZE: usize>(
    bytes: &[u8],
    out: &mut [f32],
    convert: impl Fn([u8; SIZE]) -> f32,
) {
    let (floats, _) = bytes.as_chunks();
    for (weight, &float) in out.iter_mut().zip(floats) {
        *weight = convert(float);
    }
}

/// One block of a quantised format. Its fields are read by their byte offsets.
#[derive(Clone, Copy)]
struct Block<'a>(&'a [u8]);

impl<'a> Block<'a> {
    #[inline]
    fn array<const N: usize>(self, at: usize) -> &'a [u8; N] {
        self.0[at..].first_chunk().expect("inside the block")
    }

    /// This conversion has no side effect, so the groups of a block can share it.
    #[inline(always)]
    fn f16(self, at: usize) -> f32 {
        f16::from_le_bytes(*self.array(at)).to_f32_const()
    }

    #[inline]
    fn u32(self, at: usize) -> u32 {
        u32::from_le_bytes(*self.array(at))
    }

    /// Q4_0, Q4_1, Q5_0 and Q5_1, whose block is one group and starts with its scale. The first 16
    /// quants are in the low nibbles and the rest in the high ones. Each is stored plus `zero`.
    // When this is inlined, the quants become 32 scalars, which slows the repacking of a model.
    #[inline(never)]
    fn small_group(self, nibbles: &[u8; 16], fifth_bits: u32, zero: i8, offset: f32) -> Group {
        let quants = from_fn(|i| {
            let low = (nibbles[i % 16] >> (i / 16 * 4)) & 0xf;
            let high = ((fifth_bits >> i) & 1) as u8;
            (low | (high << 4)) as i8 - zero
        });
        Group {
            quants,
            scales: [self.f16(0); 2],
            offset,
        }
    }

    /// Q8_0: a scale, then a signed byte for each weight.
    #[inline]
    fn q8_group(self) -> Group {
        Group {
            quants: self.array(2).map(u8::cast_signed),
            scales: [self.f16(0); 2],
            offset: 0.0,
        }
    }

    /// Group `part` of Q4_K or Q5_K. The block starts with an f16 that multiplies all eight scales,
    /// another for the minimums, and then those scales and minimums in six bits each.
    #[inline(always)]
    fn k_group(self, has_fifth_bits: bool, part: usize) -> Group {
        const QUANTS_AT: usize = 16;

        // Q5_K's fifth bits come before the nibbles.
        let (fifth_bits, nibbles_at) = if has_fifth_bits {
            (self.array(QUANTS_AT), QUANTS_AT + GROUP)
        } else {
            (&[0; GROUP], QUANTS_AT)
        };
        // An even group and the next one share 32 bytes.
        let nibbles: &[u8; GROUP] = self.array(nibbles_at + part / 2 * GROUP);
        let quants = join_bits(
            Field::new(nibbles, part % 2 * 4, 4),
            Field::new(fifth_bits, part, 1),
        );

        let (scale, minimum) = six_bit_pair(self.array(4), part);
        Group {
            quants,
            scales: [self.f16(0) * f32::from(scale); 2],
            offset: -self.f16(2) * f32::from(minimum),
        }
    }

    /// Group `part` of Q6_K. The block starts with the quants' low four bits.
    #[inline(always)]
    fn q6_group(self, part: usize) -> Group {
        const HIGH_BITS_AT: usize = 128;
        const SCALES_AT: usize = 192;
        const BLOCK_SCALE_AT: usize = 208;

        // In each half of the block, four groups share 64 bytes of low bits and 32 of high bits.
        let half = part / 4;
        let quarter = part % 4;
        let low_bits: &[u8; GROUP] = self.array(half * 2 * GROUP + quarter % 2 * GROUP);
        let high_bits: &[u8; GROUP] = self.array(HIGH_BITS_AT + half * GROUP);
        let quants = join_bits(
            Field::new(low_bits, quarter / 2 * 4, 4),
            Field::new(high_bits, quarter * 2, 2),
        );

        let block_scale = self.f16(BLOCK_SCALE_AT);
        let scales: &[u8; 2] = self.array(SCALES_AT + 2 * part);
        Group {
            quants: from_fn(|i| quants[i] - 32),
            scales: scales.map(|scale| block_scale * f32::from(scale.cast_signed())),
            offset: 0.0,
        }
    }
}

/// Some bits of each of a group's bytes, moved to the bottom. Eight bytes are handled as one number,
/// which makes loading a model several times faster.
struct Field([u64; GROUP / 8]);

impl Field {
    #[inline(always)]
    fn new(bytes: &[u8; GROUP], first_bit: usize, bits: u32) -> Self {
        let mask = u64::from_le_bytes([(1 << bits) - 1; 8]);
        let (eights, _) = bytes.as_chunks();
        Self(from_fn(|i| {
            (u64::from_le_bytes(eights[i]) >> first_bit) & mask
        }))
    }
}

/// Quants from their low four bits and the rest.
#[inline(always)]
fn join_bits(low: Field, high: Field) -> [i8; GROUP] {
    let eights: [[u8; 8]; GROUP / 8] = from_fn(|i| (low.0[i] | (high.0[i] << 4)).to_le_bytes());
    from_fn(|i| eights.as_flattened()[i].cast_signed())
}

/// The scale and minimum of one group, from the twelve bytes that hold all eight pairs.
#[inline]
fn six_bit_pair(packed: &[u8; 12], group: usize) -> (u8, u8) {
    if group < 4 {
        return (packed[group] & 0x3f, packed[group + 4] & 0x3f);
    }

    // The last four pairs keep their top two bits in the bytes of the first four.
    let nibbles = packed[group + 4];
    let scale = (nibbles & 0xf) | ((packed[group - 4] >> 6) << 4);
    let minimum = (nibbles >> 4) | ((packed[group] >> 6) << 4);
    (scale, minimum)
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
