//! ggml's weight formats. Their bit layouts are known here alone: back ends repack from [`Group`]s.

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

/// Consecutive weights of any quantised format: weight `i` is `scales[i / 16] * quants[i] + offset`.
///
/// Formats without an offset (Q4_0, Q5_0, Q6_K, Q8_0) have signed quants, and the others have unsigned ones.
/// The two scales differ only in Q6_K.
#[derive(Clone, Copy, Debug)]
pub struct Group {
    pub quants: [i8; GROUP],
    pub scales: [f32; 2],
    pub offset: f32,
}

impl Format {
    pub const ALL: [Self; 11] = [
        F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4_K, Q5_K, Q6_K,
    ];

    pub fn from_id(id: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|&format| format as u32 == id)
    }

    /// The name, the weights in a block, and the bytes in a block.
    const fn traits(self) -> (&'static str, usize, usize) {
        match self {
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
        }
    }

    pub const fn name(self) -> &'static str {
        self.traits().0
    }

    pub const fn block_weights(self) -> usize {
        self.traits().1
    }

    pub const fn block_bytes(self) -> usize {
        self.traits().2
    }

    pub const fn is_quantized(self) -> bool {
        self.block_weights() > 1
    }

    /// The size of so many weights.
    pub const fn bytes(self, weights: usize) -> usize {
        weights / self.block_weights() * self.block_bytes()
    }

    /// The reference conversion, which every faster path is tested against.
    pub fn dequantize(self, bytes: &[u8], out: &mut [f32]) {
        assert_eq!(bytes.len(), self.bytes(out.len()));
        match self {
            F32 => out
                .iter_mut()
                .zip(bytes.as_chunks().0)
                .for_each(|(x, b)| *x = f32::from_le_bytes(*b)),
            F16 => out
                .iter_mut()
                .zip(bytes.as_chunks().0)
                .for_each(|(x, b)| *x = f16::from_le_bytes(*b).into()),
            BF16 => out
                .iter_mut()
                .zip(bytes.as_chunks().0)
                .for_each(|(x, b)| *x = bf16::from_le_bytes(*b).into()),
            _ => {
                for (index, out) in out.as_chunks_mut::<GROUP>().0.iter_mut().enumerate() {
                    let Group {
                        quants,
                        scales,
                        offset,
                    } = self.group(bytes, index);
                    *out = from_fn(|i| scales[i / 16] * f32::from(quants[i]) + offset);
                }
            }
        }
    }

    /// Group `index` of quantised `bytes`.
    #[inline]
    pub fn group(self, bytes: &[u8], index: usize) -> Group {
        let per_block = self.block_weights() / GROUP;
        let (block, part) = (
            &bytes[index / per_block * self.block_bytes()..][..self.block_bytes()],
            index % per_block,
        );
        let half_at = |at: usize| f16::from_le_bytes([block[at], block[at + 1]]).to_f32();
        let run =
            |at: usize| -> &[u8; GROUP] { block[at..].first_chunk().expect("inside the block") };
        let small = |low_at: usize, high_at: Option<usize>, zero: i8, offset: f32| {
            let low: &[u8; 16] = block[low_at..].first_chunk().expect("inside the block");
            let high = high_at.map_or(0, |at| u32::from_le_bytes(from_fn(|i| block[at + i])));
            let quant = |i: usize| {
                (low[i % 16] >> (i / 16 * 4) & 15 | ((high >> i & 1) as u8) << 4) as i8 - zero
            };
            Group {
                quants: from_fn(quant),
                scales: [half_at(0); 2],
                offset,
            }
        };
        match self {
            Q4_0 => small(2, None, 8, 0.0),
            Q4_1 => small(4, None, 0, half_at(2)),
            Q5_0 => small(6, Some(2), 16, 0.0),
            Q5_1 => small(8, Some(4), 0, half_at(2)),
            Q8_0 => Group {
                quants: run(2).map(u8::cast_signed),
                scales: [half_at(0); 2],
                offset: 0.0,
            },
            Q4_K | Q5_K => {
                let (low_at, high) = if self == Q5_K {
                    (48, run(16))
                } else {
                    (16, &[0; GROUP])
                };
                let low = run(low_at + part / 2 * GROUP);
                let (scale, minimum) = six_bit_pair(&block[4..16], part);
                Group {
                    quants: from_fn(|i| {
                        (low[i] >> (part % 2 * 4) & 15 | (high[i] >> part & 1) << 4) as i8
                    }),
                    scales: [half_at(0) * f32::from(scale); 2],
                    offset: -half_at(2) * f32::from(minimum),
                }
            }
            Q6_K => {
                let (side, quarter) = (part / 4, part % 4);
                let (low, high) = (
                    run(side * 64 + quarter % 2 * GROUP),
                    run(128 + side * GROUP),
                );
                let quant = |i: usize| {
                    low[i] >> (quarter / 2 * 4) & 15 | (high[i] >> (quarter * 2) & 3) << 4
                };
                Group {
                    quants: from_fn(|i| quant(i) as i8 - 32),
                    scales: from_fn(|i| {
                        half_at(208) * f32::from(block[192 + part * 2 + i].cast_signed())
                    }),
                    offset: 0.0,
                }
            }
            F32 | F16 | BF16 => unreachable!("{self} has no groups"),
        }
    }
}

/// The scale and minimum of one group, from the twelve bytes that hold all eight pairs.
fn six_bit_pair(packed: &[u8], group: usize) -> (u8, u8) {
    if group < 4 {
        (packed[group] & 63, packed[group + 4] & 63)
    } else {
        (
            packed[group + 4] & 15 | packed[group - 4] >> 6 << 4,
            packed[group + 4] >> 4 | packed[group] >> 6 << 4,
        )
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
