//! The host's half of the contract with `kernels/`: names, sizes and the argument block.

use super::driver::Address;
use super::packing::Packing;

/// Threads in a warp.
pub(super) const LANES: usize = 32;
/// Columns in a tile of weights. Rows of activations are padded to a multiple of this.
pub(super) const CHUNK: usize = 128;
/// Rows in a tile of weights.
pub(super) const TILE_ROWS: usize = 16;
/// Caches hold a multiple of this many positions.
pub(super) const KEY_BLOCK: usize = 32;
/// A matrix kernel's block takes this many tokens, and reads them even past the batch's end.
pub(super) const BLOCK_TOKENS: usize = 64;
/// A matrix kernel's block takes this many rows.
pub(super) const BLOCK_ROWS: usize = 128;
/// The most row tiles in a vector kernel's block.
pub(super) const MAX_BLOCK_TILES: usize = 16;
/// Logits that share an entry of `peaks`.
pub(super) const PEAK_SPAN: usize = 64;
/// The queries that a warp takes when attending for a batch.
pub(super) const WARP_QUERIES: usize = 16;
/// The queries that a block takes when attending for one token.
pub(super) const BLOCK_QUERIES: usize = 8;
pub(super) const HEAD_SIZES: [usize; 2] = [64, 128];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Kernel {
    Embed(Packing),
    Vector(Packing),
    Matrix(Packing),
    /// For heads of this size.
    AttendBatch(usize),
    /// For heads of this size.
    AttendOne(usize),
    MergeSplits,
    Normalize,
}

impl Kernel {
    pub fn all() -> Vec<Self> {
        let mut all = Vec::new();
        for packing in Packing::ALL {
            all.extend([
                Self::Embed(packing),
                Self::Vector(packing),
                Self::Matrix(packing),
            ]);
        }
        for size in HEAD_SIZES {
            all.extend([Self::AttendBatch(size), Self::AttendOne(size)]);
        }
        all.extend([Self::MergeSplits, Self::Normalize]);
        all
    }

    pub fn name(self) -> String {
        match self {
            Self::Embed(packing) => format!("embed_{}", packing.name()),
            Self::Vector(packing) => format!("vector_{}", packing.name()),
            Self::Matrix(packing) => format!("matrix_{}", packing.name()),
            Self::AttendBatch(size) => format!("attend_batch_{size}"),
            Self::AttendOne(size) => format!("attend_one_{size}"),
            Self::MergeSplits => "merge_splits".into(),
            Self::Normalize => "normalize_stream".into(),
        }
    }

    /// The warps in a block.
    pub fn warps(self) -> usize {
        match self {
            Self::Vector(_) => 16,
            Self::Embed(_) | Self::Normalize => 8,
            Self::Matrix(_) | Self::AttendBatch(_) | Self::AttendOne(_) => 4,
            Self::MergeSplits => 2,
        }
    }
}

/// What happens to the products of a matrix: see `kernels/epilogue.h`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u32)]
pub(super) enum Epilogue {
    #[default]
    Add,
    Rotate,
    Gate,
    Logits,
}

/// Mirrors `Args` in `kernels/common.h`, which describes the fields.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub(super) struct Args {
    pub request: Address,
    pub position: Address,
    pub weights: Address,
    pub gains: Address,
    pub rope: Address,
    pub stream: Address,
    pub input: Address,
    pub output: Address,
    pub keys: Address,
    pub values: Address,
    pub partials: Address,
    pub logits: Address,
    pub peaks: Address,
    pub tokens: u32,
    pub width: u32,
    pub stream_stride: u32,
    pub output_stride: u32,
    pub heads: u32,
    pub kv_heads: u32,
    pub head_size: u32,
    pub context: u32,
    pub splits: u32,
    pub rows: u32,
    pub chunks: u32,
    pub epilogue: Epilogue,
    pub first_row: u32,
    pub block_tiles: u32,
    pub lookahead: u32,
    pub epsilon: f32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Launch {
    pub kernel: Kernel,
    pub blocks: [u32; 2],
    /// Whether it may start while the launch before it still runs.
    pub overlaps: bool,
    pub args: Args,
}

impl Launch {
    pub fn threads(&self) -> u32 {
        (LANES * self.kernel.warps()) as u32
    }
}
