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
/// The tokens that a block takes, in each form of the matrix kernel.
pub(super) const BLOCK_TOKENS: [usize; 4] = [8, 16, 32, WIDEST_BLOCK];
pub(super) const WIDEST_BLOCK: usize = 64;
/// The row tiles that a warp of a matrix kernel takes.
pub(super) const WARP_TILES: usize = 2;
/// The row tiles in a block of the widest matrix kernel.
pub(super) const WIDE_BLOCK_TILES: usize = 8;
/// The most row tiles in a block of any other product.
pub(super) const MAX_BLOCK_TILES: usize = 16;
/// The most parts that a product is cut into.
pub(super) const MAX_PARTS: usize = 8;
/// The logits of a single token that share an entry of `peaks`.
pub(super) const PEAK_SPAN: usize = 64;
/// The queries that a warp takes when attending for a batch.
pub(super) const WARP_QUERIES: usize = 16;
/// The queries that a block takes when attending for one token.
pub(super) const BLOCK_QUERIES: usize = 8;
/// The columns of attention's results that a warp sums.
pub(super) const SLICE_COLUMNS: usize = 128;
/// The most blocks that share one token's keys.
pub(super) const MAX_SPLITS: usize = 16;
pub(super) const HEAD_SIZES: [usize; 3] = [64, 128, 256];
pub(super) const MAX_EXPERTS: usize = 512;
pub(super) const MAX_USED_EXPERTS: usize = 32;
/// How many of the best logits a GPU picks by itself.
pub const SHORTLIST: usize = 128;
/// The bands that one token's logits are cut into, and all their peaks: see `kernels/shortlist.h`.
pub(super) const BANDS: usize = 32;
pub(super) const BAND_PEAKS: usize = BANDS * 256;
pub(super) const NO_TOKEN: u32 = u32::MAX;
pub(super) const NO_OUTPUT: u32 = u32::MAX;
pub(super) const NULL: Address = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Kernel {
    Embed(Packing),
    Vector(Packing),
    /// The vector kernel for a mixture's chosen experts.
    Experts(Packing),
    /// For blocks of this many tokens.
    Matrix(Packing, usize),
    // These three are for heads of the given size.
    FinishHeads(usize),
    AttendBatch(usize),
    AttendOne(usize),
    MergeSplits,
    Normalize,
    /// The same, for few tokens whose products are in many parts.
    NormalizeParts,
    Route,
    GroupChoices,
    KeepOutputs,
    FindPeaks,
    PickShortlists,
    Copy,
}

impl Kernel {
    pub fn all() -> Vec<Self> {
        let mut all = vec![
            Self::MergeSplits,
            Self::Normalize,
            Self::NormalizeParts,
            Self::Route,
            Self::GroupChoices,
            Self::KeepOutputs,
            Self::FindPeaks,
            Self::PickShortlists,
            Self::Copy,
        ];
        for packing in Packing::ALL {
            all.extend([Self::Embed, Self::Vector, Self::Experts].map(|kernel| kernel(packing)));
            all.extend(BLOCK_TOKENS.map(|tokens| Self::Matrix(packing, tokens)));
        }
        for kernel in [Self::FinishHeads, Self::AttendBatch, Self::AttendOne] {
            all.extend(HEAD_SIZES.map(kernel));
        }
        all
    }

    pub fn name(self) -> String {
        match self {
            Self::Embed(packing) => format!("embed_{}", packing.name()),
            Self::Vector(packing) => format!("vector_{}", packing.name()),
            Self::Experts(packing) => format!("experts_{}", packing.name()),
            Self::Matrix(packing, tokens) => format!("matrix_{tokens}_{}", packing.name()),
            Self::FinishHeads(size) => format!("finish_heads_{size}"),
            Self::AttendBatch(size) => format!("attend_batch_{size}"),
            Self::AttendOne(size) => format!("attend_one_{size}"),
            Self::MergeSplits => "merge_splits".into(),
            Self::Normalize => "normalize_stream".into(),
            Self::NormalizeParts => "normalize_parts".into(),
            Self::Route => "route_tokens".into(),
            Self::GroupChoices => "group_choices".into(),
            Self::KeepOutputs => "keep_outputs".into(),
            Self::FindPeaks => "find_peaks".into(),
            Self::PickShortlists => "pick_shortlists".into(),
            Self::Copy => "copy_rows".into(),
        }
    }

    /// The warps in a block.
    pub fn warps(self) -> usize {
        match self {
            Self::Vector(_) | Self::Experts(_) | Self::Route | Self::GroupChoices => 16,
            Self::Embed(_) | Self::KeepOutputs | Self::Copy => 16,
            Self::Normalize | Self::NormalizeParts => 16,
            Self::FindPeaks | Self::PickShortlists => 8,
            Self::Matrix(_, WIDEST_BLOCK) => WIDE_BLOCK_TILES / WARP_TILES,
            Self::Matrix(..) => MAX_BLOCK_TILES / WARP_TILES,
            Self::AttendOne(_) => 7,
            Self::AttendBatch(_) | Self::FinishHeads(_) | Self::MergeSplits => 4,
        }
    }
}

/// Mirrors `Token` in `kernels/common.h`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct DeviceToken {
    pub id: u32,
    pub sequence: u32,
    pub position: u32,
    pub output: u32,
}

/// What happens to the products of a matrix: see `kernels/epilogue.h`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u32)]
pub(super) enum Epilogue {
    #[default]
    Add,
    Rotate,
    Gate,
    Store,
}

/// Mirrors `Args` in `kernels/common.h`, which describes the fields.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub(super) struct Args {
    pub request: Address,
    pub batch: Address,
    pub weights: Address,
    pub upcoming: Address,
    pub gains: Address,
    pub product_gains: Address,
    pub bias: Address,
    pub rope: Address,
    pub stream: Address,
    pub input: Address,
    pub output: Address,
    pub products: Address,
    pub query: Address,
    pub keys: Address,
    pub values: Address,
    pub partials: Address,
    pub scores: Address,
    pub choices: Address,
    pub members: Address,
    pub peaks: Address,
    pub shortlists: Address,
    pub tokens: u32,
    pub width: u32,
    pub stream_stride: u32,
    pub output_stride: u32,
    pub product_stride: u32,
    pub parts: u32,
    pub heads: u32,
    pub kv_heads: u32,
    pub head_size: u32,
    pub context: u32,
    pub window: u32,
    pub splits: u32,
    pub first_token: u32,
    pub experts: u32,
    pub used_experts: u32,
    pub rows: u32,
    pub chunks: u32,
    pub epilogue: Epilogue,
    pub first_row: u32,
    pub block_tiles: u32,
    pub lookahead: u32,
    pub upcoming_bytes: u32,
    pub upcoming_stride: u32,
    pub epsilon: f32,
    pub scale: f32,
    pub sigmoid: [f32; 2],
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
    /// Copies the first `bytes` of each of `rows` rows. Both sizes are multiples of 16.
    pub fn copy(from: Address, to: Address, bytes: usize, rows: usize, row_bytes: usize) -> Self {
        const THREAD_BYTES: usize = 16;
        let block_bytes = THREAD_BYTES * LANES * Kernel::Copy.warps();
        Self {
            kernel: Kernel::Copy,
            blocks: [bytes.div_ceil(block_bytes) as u32, rows as u32],
            overlaps: false,
            args: Args {
                input: from,
                output: to,
                width: (bytes / size_of::<u16>()) as u32,
                output_stride: (row_bytes / size_of::<u16>()) as u32,
                ..Args::default()
            },
        }
    }

    pub fn threads(&self) -> u32 {
        (LANES * self.kernel.warps()) as u32
    }
}
