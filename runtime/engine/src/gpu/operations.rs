//! The device interface on a GPU: each operation adds launches to a list, which the driver then
//! runs.

use gguf::Tensor;
use half::f16;

use super::driver::{Address, Driver, Mapped};
use super::launch::*;
use super::memory::{Activations, SPLITS, cache_bytes, cache_positions, stride};
use super::packing::Packing;
use crate::Result;
use crate::device::{Batch, Candidate, Capacity, Device, Input, Logits, best_of};

/// From this many keys on, splitting attention over more blocks repays the launch that merges them.
const SPLIT_FROM: usize = 128;
/// How much of the keys and values attention fetches into the L2 cache while its predecessor runs.
const PREFETCH_BYTES: usize = 8 << 20;

pub(super) struct Gpu {
    capacity: Capacity,
    activations: Activations,
    /// Room for a whole batch's logits, made when they are first asked for.
    all_logits: Option<Mapped<f32>>,
    /// The arguments that all launches of the current run share.
    shared: Args,
    wanted: Logits,
    launches: Vec<Launch>,
    /// Reused between uploads, which spares the page faults.
    staging: Vec<u32>,
    driver: Box<dyn Driver>,
}

pub(super) struct Matrix {
    address: Address,
    packing: Packing,
    rows: usize,
    chunks: usize,
}

pub(super) struct Cache {
    keys: Address,
    values: Address,
}

impl Gpu {
    pub fn new(mut driver: Box<dyn Driver>, capacity: Capacity) -> Result<Self> {
        let activations = Activations::new(&mut *driver, &capacity)?;
        let shared = Args {
            request: activations.request.address,
            position: activations.position,
            stream: activations.stream,
            partials: activations.partials,
            peaks: activations.peaks.address,
            width: capacity.shape.width as u32,
            stream_stride: stride(capacity.shape.width) as u32,
            heads: capacity.shape.heads as u32,
            kv_heads: capacity.shape.kv_heads as u32,
            head_size: capacity.shape.head_size as u32,
            context: cache_positions(&capacity) as u32,
            epsilon: capacity.shape.norm_epsilon,
            ..Args::default()
        };

        Ok(Self {
            capacity,
            activations,
            all_logits: None,
            shared,
            wanted: Logits::None,
            launches: Vec::new(),
            staging: Vec::new(),
            driver,
        })
    }

    /// Packs `rows`, each a tensor and a row of it, into one matrix on the device.
    fn upload(&mut self, packing: Packing, rows: Vec<(&Tensor, usize)>) -> Result<Matrix> {
        packing.pack(&rows, &mut self.staging);
        let address = self.driver.upload(&self.staging)?;
        let (first_tensor, _) = rows[0];
        Ok(Matrix {
            address,
            packing,
            rows: rows.len(),
            chunks: first_tensor.columns.div_ceil(CHUNK),
        })
    }

    /// Uploads the tensors as one matrix, one below the other.
    fn upload_stacked(&mut self, tensors: &[Tensor]) -> Result<Matrix> {
        let rows = tensors
            .iter()
            .flat_map(|tensor| (0..tensor.rows).map(move |row| (tensor, row)));
        self.upload(Packing::common(tensors), rows.collect())
    }

    fn launch(&mut self, kernel: Kernel, blocks: [usize; 2], args: Args) {
        self.launches.push(Launch {
            kernel,
            blocks: blocks.map(|count| count as u32),
            overlaps: self.may_start_early(kernel),
            args,
        });
    }

    /// Whether `kernel` may start while the last one in the list still runs.
    fn may_start_early(&self, kernel: Kernel) -> bool {
        let Some(previous) = self.launches.last() else {
            return false;
        };
        // Kernels read the position as soon as they start, so its writer must have finished.
        let previous_writes_position = matches!(previous.kernel, Kernel::Embed(_));
        // A matrix kernel that starts early crowds onto the cores that come free first.
        let is_slower_when_early = matches!(kernel, Kernel::Matrix(_));
        !previous_writes_position && !is_slower_when_early
    }

    /// Returns `args` with the normalised stream as their input.
    fn normalize(&mut self, gains: Address, args: Args) -> Args {
        let normed = self.activations.normed;
        // A single token goes to a vector kernel, which normalises by itself.
        if args.tokens > 1 {
            let args = Args {
                gains,
                output: normed,
                output_stride: args.stream_stride,
                ..args
            };
            self.launch(Kernel::Normalize, [args.tokens as usize, 1], args);
        }
        Args {
            gains,
            input: normed,
            ..args
        }
    }

    fn multiply(&mut self, matrix: &Matrix, epilogue: Epilogue, args: Args) {
        let mut args = Args {
            weights: matrix.address,
            rows: matrix.rows as u32,
            chunks: matrix.chunks as u32,
            epilogue,
            ..args
        };

        if args.tokens > 1 {
            let token_blocks = (args.tokens as usize).div_ceil(BLOCK_TOKENS);
            let row_blocks = matrix.rows.div_ceil(BLOCK_ROWS);
            self.launch(
                Kernel::Matrix(matrix.packing),
                [token_blocks, row_blocks],
                args,
            );
        } else {
            let tiles = matrix.rows.div_ceil(TILE_ROWS);
            let block_tiles = self.vector_block_tiles(tiles, epilogue);
            args.block_tiles = block_tiles as u32;
            let blocks = tiles.div_ceil(block_tiles);
            self.launch(Kernel::Vector(matrix.packing), [blocks, 1], args);
        }
    }

    /// The row tiles for each block of a vector kernel. They are spread evenly over the cores, in
    /// as few rounds of one block for each core as possible.
    fn vector_block_tiles(&self, tiles: usize, epilogue: Epilogue) -> usize {
        let cores = self.driver.cores();
        let rounds = tiles.div_ceil(cores * MAX_BLOCK_TILES);
        let block_tiles = tiles.div_ceil(cores * rounds);
        if epilogue == Epilogue::Logits {
            // The logits that share a peak must be in one block.
            block_tiles.next_multiple_of(PEAK_SPAN / TILE_ROWS)
        } else {
            block_tiles
        }
    }

    /// The arguments of a kernel that uses `cache`, and whose output has the size of the query.
    fn attention_args(&self, cache: &Cache) -> Args {
        let output_stride = stride(self.capacity.shape.query_width()) as u32;
        Args {
            keys: cache.keys,
            values: cache.values,
            output_stride,
            ..self.shared
        }
    }

    fn attend_batch(&mut self, args: Args) {
        let shape = self.capacity.shape;
        let kernel = Kernel::AttendBatch(shape.head_size);
        let queries = args.tokens as usize * shape.heads_per_kv_head();
        let query_blocks = queries.div_ceil(WARP_QUERIES * kernel.warps());
        self.launch(kernel, [shape.kv_heads, query_blocks], args);
    }

    fn attend_one(&mut self, args: Args) {
        let shape = self.capacity.shape;
        let kernel = Kernel::AttendOne(shape.head_size);
        let query_blocks = shape.kv_heads * shape.heads_per_kv_head().div_ceil(BLOCK_QUERIES);
        let splits = args.splits as usize;

        // In a round, every warp reads one block of keys and one of values.
        let warps = query_blocks * splits * kernel.warps();
        let key_block_bytes = size_of::<f16>() * KEY_BLOCK * shape.head_size;
        let round_bytes = warps * 2 * key_block_bytes;
        let lookahead = PREFETCH_BYTES.div_ceil(round_bytes) as u32;

        self.launch(kernel, [query_blocks, splits], Args { lookahead, ..args });
        if splits > 1 {
            self.launch(Kernel::MergeSplits, [shape.heads, 1], args);
        }
    }

    /// The arguments that treat the batch's last token as a batch of its own.
    fn last_token_args(&self) -> Args {
        let earlier_values = (self.shared.tokens - 1) * self.shared.stream_stride;
        let offset = size_of::<f32>() * earlier_values as usize;
        Args {
            stream: self.shared.stream + offset as Address,
            tokens: 1,
            ..self.shared
        }
    }
}

impl Device for Gpu {
    type Vector = Address;
    type Matrix = Matrix;
    /// One matrix for each run of tensors that are packed alike.
    type Qkv = Vec<Matrix>;
    /// With the two tensors' rows interleaved.
    type GateUp = Matrix;
    type Cache = Cache;

    fn vector(&mut self, mut values: Vec<f32>) -> Result<Address> {
        values.resize(stride(values.len()), 0.0);
        let words: Vec<u32> = values.into_iter().map(f32::to_bits).collect();
        self.driver.upload(&words)
    }

    fn matrix(&mut self, tensor: &Tensor) -> Result<Matrix> {
        self.upload_stacked(std::slice::from_ref(tensor))
    }

    fn qkv(&mut self, tensors: &[Tensor; 3]) -> Result<Vec<Matrix>> {
        tensors
            .chunk_by(|a, b| Packing::of(a.format) == Packing::of(b.format))
            .map(|run| self.upload_stacked(run))
            .collect()
    }

    fn gate_up(&mut self, tensors: &[Tensor; 2]) -> Result<Matrix> {
        let [gate, up] = tensors;
        let rows = (0..gate.rows).flat_map(|row| [(gate, row), (up, row)]);
        self.upload(Packing::common(tensors), rows.collect())
    }

    fn cache(&mut self) -> Result<Cache> {
        let bytes = cache_bytes(&self.capacity);
        Ok(Cache {
            keys: self.driver.zeroed(bytes)?,
            values: self.driver.zeroed(bytes)?,
        })
    }

    fn run(&mut self, batch: Batch, pass: impl FnOnce(&mut Self) + Send) -> Result<()> {
        // Loading is over, so this memory can go.
        self.staging = Vec::new();
        if batch.logits == Logits::All && self.all_logits.is_none() {
            let count = self.capacity.batch * self.capacity.shape.vocabulary;
            self.all_logits = Some(Mapped::new(&mut *self.driver, count)?);
        }

        let request = self.activations.request.items();
        request[0] = batch.position as u32;
        request[1..][..batch.tokens.len()].copy_from_slice(batch.tokens);
        self.shared.tokens = batch.tokens.len() as u32;
        self.shared.splits = if batch.position < SPLIT_FROM {
            1
        } else {
            SPLITS as u32
        };
        self.wanted = batch.logits;

        self.launches.clear();
        pass(self);
        let repeated = batch.tokens.len() == 1;
        self.driver.run(&self.launches, repeated)
    }

    fn embed(&mut self, table: &Matrix) {
        let args = Args {
            weights: table.address,
            chunks: table.chunks as u32,
            ..self.shared
        };
        let blocks = [args.tokens as usize, 1];
        self.launch(Kernel::Embed(table.packing), blocks, args);
    }

    fn project_qkv(
        &mut self,
        &gains: &Address,
        qkv: &Vec<Matrix>,
        &rope: &Address,
        cache: &mut Cache,
    ) {
        let args = Args {
            rope,
            output: self.activations.query,
            ..self.attention_args(cache)
        };
        let mut args = self.normalize(gains, args);
        for matrix in qkv {
            self.multiply(matrix, Epilogue::Rotate, args);
            args.first_row += matrix.rows as u32;
        }
    }

    fn attend(&mut self, cache: &Cache) {
        let args = Args {
            input: self.activations.query,
            output: self.activations.attended,
            ..self.attention_args(cache)
        };
        if args.tokens > 1 {
            self.attend_batch(args);
        } else {
            self.attend_one(args);
        }
    }

    fn project_gated(&mut self, &gains: &Address, gate_up: &Matrix) {
        let args = Args {
            output: self.activations.hidden,
            output_stride: stride(self.capacity.shape.hidden) as u32,
            ..self.shared
        };
        let args = self.normalize(gains, args);
        self.multiply(gate_up, Epilogue::Gate, args);
    }

    fn add_projection(&mut self, matrix: &Matrix, input: Input) {
        let mut args = self.shared;
        args.input = match input {
            Input::Attended => self.activations.attended,
            Input::Hidden => self.activations.hidden,
        };
        self.multiply(matrix, Epilogue::Add, args);
    }

    fn project_logits(&mut self, &gains: &Address, matrix: &Matrix) {
        let args = match (self.wanted, &self.all_logits) {
            (Logits::All, Some(all)) => Args {
                logits: all.address,
                ..self.shared
            },
            _ => Args {
                logits: self.activations.logits.address,
                ..self.last_token_args()
            },
        };
        let args = self.normalize(gains, args);
        self.multiply(matrix, Epilogue::Logits, args);
    }

    fn logits(&mut self) -> Result<&[f32]> {
        match (self.wanted, &mut self.all_logits) {
            (Logits::All, Some(all)) => {
                let count = self.shared.tokens as usize * self.capacity.shape.vocabulary;
                Ok(&all.items()[..count])
            }
            _ => Ok(self.activations.logits.items()),
        }
    }

    /// The best tokens all lie in the spans with the best peaks, so the host reads no other logits.
    fn best(&mut self, count: usize) -> Result<Vec<Candidate>> {
        // Here a candidate's `token` is the number of a span.
        let peaks = Candidate::numbered(0, self.activations.peaks.items());
        let mut spans = best_of(peaks, count);
        spans.sort_unstable_by_key(|span| span.token);

        let logits = &*self.activations.logits.items();
        let candidates = spans.iter().flat_map(|span| {
            let first_token = span.token * PEAK_SPAN as u32;
            Candidate::numbered(first_token, &logits[first_token as usize..]).take(PEAK_SPAN)
        });
        Ok(best_of(candidates, count))
    }
}
