//! The cache, and the launches from the stream to attention's results.

use half::f16;

use super::driver::Address;
use super::launch::*;
use super::memory::{cache_positions, qkv_rows, stride};
use super::operations::Gpu;
use crate::Shape;
use crate::device::{Attention, Capacity, Prefix, Token, runs};

/// How much of the keys and values attention keeps on its way into the L2 cache.
const PREFETCH_BYTES: usize = 8 << 20;

pub(super) struct Cache {
    pub keys: Address,
    pub values: Address,
}

impl Cache {
    /// Copies whole blocks of positions, since the values of a block are transposed.
    pub fn copies(&self, capacity: &Capacity, prefix: Prefix) -> [Launch; 2] {
        let shape = &capacity.shape;
        let position_bytes = shape.head_size * size_of::<f16>();
        let head_bytes = cache_positions(capacity) * position_bytes;
        let bytes = prefix.length.next_multiple_of(KEY_BLOCK) * position_bytes;

        let start = |sequence: usize| (sequence * shape.kv_heads * head_bytes) as Address;
        [self.keys, self.values].map(|cache| {
            let from = cache + start(prefix.from);
            let to = cache + start(prefix.to);
            Launch::copy(from, to, bytes, shape.kv_heads, head_bytes)
        })
    }
}

/// The tokens at the start of the batch that are each alone in their sequence.
fn single_tokens(batch: &[Token]) -> &[Token] {
    &batch[..runs(batch).take_while(|run| run.len() == 1).count()]
}

/// The blocks of one token's attention, before its keys are split.
fn token_blocks(shape: &Shape) -> usize {
    head_slices(shape) * shape.heads_per_kv_head().div_ceil(BLOCK_QUERIES)
}

fn head_slices(shape: &Shape) -> usize {
    shape.kv_heads * shape.head_size.div_ceil(SLICE_COLUMNS)
}

/// Past this many keys, splitting them over more blocks repays the launch that merges the results.
fn most_unsplit_keys(shape: &Shape, tokens: usize) -> usize {
    // Several tokens gain less, and blocks for large heads keep the next product off their cores.
    let is_costly = tokens > 1 && shape.head_size > HEAD_SIZES[0];
    let rounds = if is_costly { 3 } else { 2 };
    rounds * Kernel::AttendOne(shape.head_size).warps() * KEY_BLOCK
}

/// Over how many blocks each single token's keys are split. The longest sequence gets a share of the
/// cores in proportion to its keys. The result is a power of two, so that few recordings serve.
pub(super) fn key_splits(shape: &Shape, batch: &[Token], cores: usize) -> usize {
    let lengths = single_tokens(batch).iter().map(|token| token.position + 1);
    let longest = lengths.clone().max().unwrap_or(0);
    if longest <= most_unsplit_keys(shape, lengths.len()) {
        return 1;
    }

    let work = lengths.sum::<usize>() * token_blocks(shape);
    let splits = cores * longest / work;
    1 << splits.clamp(1, MAX_SPLITS).ilog2()
}

impl Gpu {
    /// Returns the arguments for [`Self::attend_runs`]. If they have parts, the heads are still
    /// products.
    pub fn project_qkv(
        &mut self,
        attention: &Attention<Self>,
        rope: Address,
        cache: &Cache,
    ) -> Args {
        let shape = self.capacity.shape;
        let args = Args {
            rope,
            bias: attention.bias.unwrap_or(NULL),
            product_gains: attention.head_norms.unwrap_or(NULL),
            product_stride: stride(qkv_rows(&shape)) as u32,
            query: self.activations.query,
            keys: cache.keys,
            values: cache.values,
            partials: self.activations.partials,
            output: self.activations.attended,
            output_stride: stride(shape.query_width()) as u32,
            window: attention.window as u32,
            scale: attention.scale,
            ..self.shared
        };

        // The queries are in the first matrix, so it is the largest.
        let parts = self.parts(&attention.qkv[0]);
        let is_plain = parts == 1 && attention.bias.is_none() && attention.head_norms.is_none();
        let mut projection = self.normalize(attention.norm, args);
        projection.epilogue = if is_plain {
            Epilogue::Rotate
        } else {
            Epilogue::Store
        };
        for matrix in &attention.qkv {
            self.multiply(matrix, parts, projection);
            projection.first_row += matrix.rows as u32;
        }

        let parts = if is_plain { 0 } else { parts as u32 };
        Args { parts, ..args }
    }

    pub fn attend_runs(&mut self, mut args: Args) {
        let shape = self.capacity.shape;
        let tokens = self.batch.len();
        let singles = single_tokens(&self.batch).len();

        // Only the kernel for single tokens can finish the heads by itself.
        if args.parts > 0 && singles < tokens {
            let kernel = Kernel::FinishHeads(shape.head_size);
            self.launch(kernel, [shape.kv_heads, tokens], args);
            args.parts = 0;
        }
        if singles > 0 {
            self.attend_singles(singles, args);
        }

        let lengths: Vec<usize> = runs(&self.batch[singles..]).map(<[Token]>::len).collect();
        args.first_token = singles as u32;
        for length in lengths {
            let kernel = Kernel::AttendBatch(shape.head_size);
            let queries = length * shape.heads_per_kv_head();
            let query_blocks = queries.div_ceil(WARP_QUERIES * kernel.warps());
            args.tokens = length as u32;
            self.launch(kernel, [head_slices(&shape), query_blocks], args);
            args.first_token += args.tokens;
        }
    }

    fn attend_singles(&mut self, tokens: usize, args: Args) {
        let shape = self.capacity.shape;
        let kernel = Kernel::AttendOne(shape.head_size);
        let splits = args.splits as usize;
        let blocks = [token_blocks(&shape), tokens * splits];

        // In a round, every warp reads one block of keys and one of values.
        let warps = blocks[0] * blocks[1] * kernel.warps();
        let key_block_bytes = size_of::<f16>() * KEY_BLOCK * shape.head_size;
        let round_bytes = warps * 2 * key_block_bytes;
        // Several tokens have more warps, which hide more of the delay by themselves.
        let lookahead = (PREFETCH_BYTES / tokens.min(2)).div_ceil(round_bytes) as u32;

        self.launch(kernel, blocks, Args { lookahead, ..args });
        if splits > 1 {
            self.launch(Kernel::MergeSplits, [shape.heads, tokens], args);
        }
    }
}
