//! Matrices on the device, and how their products are divided among the cores.

use gguf::Tensor;

use super::driver::{Address, Driver};
use super::launch::*;
use super::memory::product_rows;
use super::operations::Gpu;
use super::packing::Packing;
use crate::Result;

#[derive(Clone, Copy)]
pub(super) struct Matrix {
    address: Address,
    pub packing: Packing,
    pub rows: usize,
    chunks: usize,
}

impl Matrix {
    /// Uploads the tensors as one matrix, one below the other.
    pub fn stacked(driver: &mut dyn Driver, tensors: &[Tensor]) -> Result<Self> {
        Self::upload(driver, tensors, |mut row| {
            for tensor in tensors {
                if row < tensor.rows {
                    return (tensor, row);
                }
                row -= tensor.rows;
            }
            unreachable!("the row is in one of the tensors")
        })
    }

    pub fn interleaved(driver: &mut dyn Driver, tensors: &[Tensor; 2]) -> Result<Self> {
        Self::upload(driver, tensors, |row| (&tensors[row % 2], row / 2))
    }

    /// `source` gives the tensor that holds each row, and which of its rows that is.
    fn upload<'a>(
        driver: &mut dyn Driver,
        tensors: &[Tensor],
        source: impl Fn(usize) -> (&'a Tensor, usize) + Sync,
    ) -> Result<Self> {
        let packing = Packing::holding(tensors);
        let columns = tensors[0].columns;
        let rows = tensors.iter().map(|tensor| tensor.rows).sum();
        let band_words = packing.words(columns, TILE_ROWS);

        let address =
            driver.upload(packing.words(columns, rows), band_words, &|first, words| {
                let first_row = first / band_words * TILE_ROWS;
                let end = rows.min(first_row + TILE_ROWS);
                packing.pack_band((first_row..end).map(&source), words);
            })?;
        Ok(Self {
            address,
            packing,
            rows,
            chunks: columns.div_ceil(CHUNK),
        })
    }

    fn tiles(&self) -> usize {
        self.rows.div_ceil(TILE_ROWS)
    }

    /// Gives each block this many row tiles, and returns the number of blocks.
    fn cut_rows(&self, block_tiles: usize, args: &mut Args) -> usize {
        args.block_tiles = block_tiles as u32;
        self.tiles().div_ceil(block_tiles)
    }

    pub fn args(&self, args: Args) -> Args {
        Args {
            weights: self.address,
            rows: self.rows as u32,
            chunks: self.chunks as u32,
            ..args
        }
    }
}

/// The narrowest matrix kernel that takes this many tokens at once, or else the widest.
fn block_tokens(tokens: usize) -> usize {
    let fitting = BLOCK_TOKENS.into_iter().find(|&width| width >= tokens);
    fitting.unwrap_or(WIDEST_BLOCK)
}

fn most_block_tiles(width: usize) -> usize {
    if width == WIDEST_BLOCK {
        WIDE_BLOCK_TILES
    } else {
        MAX_BLOCK_TILES
    }
}

impl Gpu {
    /// Into how many parts the matrix's columns are best cut, for the current batch.
    pub fn parts(&self, matrix: &Matrix) -> usize {
        let tokens = self.shared.tokens as usize;
        if tokens == 1 {
            return 1;
        }

        let width = block_tokens(tokens);
        let blocks = tokens.div_ceil(width) * matrix.tiles().div_ceil(most_block_tiles(width));
        let blocks_on_a_core = if width == WIDEST_BLOCK { 2 } else { 1 };
        let wanted = blocks_on_a_core * self.driver.cores() / blocks;
        let room = product_rows(&self.capacity) / tokens;
        wanted.min(room).min(matrix.chunks).clamp(1, MAX_PARTS)
    }

    /// Only a product that is stored can have more parts than one.
    pub fn multiply(&mut self, matrix: &Matrix, parts: usize, args: Args) {
        let tokens = args.tokens as usize;
        let mut args = Args {
            parts: parts as u32,
            ..matrix.args(args)
        };

        if tokens == 1 {
            // The logits that share a peak must be in one block.
            let together = if args.peaks == NULL {
                1
            } else {
                PEAK_SPAN / TILE_ROWS
            };
            let block_tiles = self.spread_tiles(matrix, 1).next_multiple_of(together);
            let blocks = matrix.cut_rows(block_tiles, &mut args);
            self.launch(Kernel::Vector(matrix.packing), [blocks, 1], args);
        } else {
            let width = block_tokens(tokens);
            let block_tiles = if width == WIDEST_BLOCK {
                WIDE_BLOCK_TILES
            } else {
                self.spread_tiles(matrix, parts)
                    .next_multiple_of(WARP_TILES)
            };
            let row_blocks = parts * matrix.cut_rows(block_tiles, &mut args);
            let kernel = Kernel::Matrix(matrix.packing, width);
            self.launch(kernel, [tokens.div_ceil(width), row_blocks], args);
        }
    }

    /// `all` holds the matrix of every expert. Each token meets those that were chosen for it.
    pub fn multiply_experts(&mut self, all: &Matrix, args: Args) {
        let shape = self.capacity.shape;
        let tokens = args.tokens as usize;
        let matrix = Matrix {
            rows: all.rows / shape.experts,
            ..*all
        };
        let mut args = Args {
            parts: 1,
            ..matrix.args(args)
        };

        if tokens == 1 {
            let is_gate = args.epilogue == Epilogue::Gate;
            let copies = if is_gate { shape.used_experts } else { 1 };
            let blocks = matrix.cut_rows(self.spread_tiles(&matrix, copies), &mut args);
            self.launch(Kernel::Experts(matrix.packing), [blocks, copies], args);
        } else {
            // One expert may get every token. Blocks that find none return at once.
            // Many get more than the mean, and a second block would read their weights again.
            let mean = (tokens * shape.used_experts).div_ceil(shape.experts);
            let width = block_tokens(tokens.min(mean + mean / 2));
            let row_blocks = shape.experts * matrix.cut_rows(most_block_tiles(width), &mut args);
            let kernel = Kernel::Matrix(matrix.packing, width);
            self.launch(kernel, [tokens.div_ceil(width), row_blocks], args);
        }
    }

    /// The row tiles for each block that has a core to itself, when `copies` such matrices share
    /// the cores. Tiles are spread evenly, in as few rounds of one block for each core as possible.
    fn spread_tiles(&self, matrix: &Matrix, copies: usize) -> usize {
        let cores = (self.driver.cores() / copies).max(1);
        let rounds = matrix.tiles().div_ceil(cores * MAX_BLOCK_TILES);
        matrix.tiles().div_ceil(cores * rounds)
    }
}
