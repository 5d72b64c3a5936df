//! The device interface on a GPU: each operation adds launches to a list, which the driver then runs.

use gguf::Tensor;

use super::driver::{Address, Driver, Mapped};
use super::launch::*;
use super::memory::{Activations, SPLITS, cache_bytes, cache_positions, stride};
use super::packing::Packing;
use crate::Result;
use crate::device::{Batch, Candidate, Device, Input, Logits, Plan, best_of};

/// From this many keys on, splitting attention over more blocks repays the launch that merges them.
const SPLIT_FROM: usize = 128;
/// The keys and values that attention fetches into the L2 cache while its predecessor runs.
const PREFETCH_BYTES: usize = 8 << 20;

pub(super) struct Gpu {
    plan: Plan,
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
    pub fn new(mut driver: Box<dyn Driver>, plan: Plan) -> Result<Self> {
        let activations = Activations::new(&mut *driver, &plan)?;
        let shared = Args {
            request: activations.request.address,
            position: activations.position,
            stream: activations.stream,
            partials: activations.partials,
            peaks: activations.peaks.address,
            width: plan.shape.width as u32,
            stream_stride: stride(plan.shape.width) as u32,
            heads: plan.shape.heads as u32,
            kv_heads: plan.shape.kv_heads as u32,
            head_size: plan.shape.head_size as u32,
            context: cache_positions(&plan) as u32,
            epsilon: plan.shape.norm_epsilon,
            ..Args::default()
        };
        let (launches, staging) = Default::default();
        Ok(Self {
            plan,
            activations,
            all_logits: None,
            shared,
            wanted: Logits::None,
            launches,
            staging,
            driver,
        })
    }

    fn upload(&mut self, packing: Packing, rows: Vec<(&Tensor, usize)>) -> Result<Matrix> {
        packing.pack(&rows, &mut self.staging);
        let address = self.driver.upload(&self.staging)?;
        Ok(Matrix {
            address,
            packing,
            rows: rows.len(),
            chunks: rows[0].0.columns.div_ceil(CHUNK),
        })
    }

    fn stacked(&mut self, tensors: &[Tensor]) -> Result<Matrix> {
        let rows = tensors
            .iter()
            .flat_map(|tensor| (0..tensor.rows).map(move |row| (tensor, row)));
        self.upload(Packing::common(tensors), rows.collect())
    }

    fn launch(&mut self, kernel: Kernel, blocks: [usize; 2], args: Args) {
        // Kernels read the position as soon as they start, so the one that writes it must have finished.
        let has_position = self
            .launches
            .last()
            .is_some_and(|last| !matches!(last.kernel, Kernel::Embed(_)));
        // A matrix kernel that starts early crowds onto the cores that come free first, and takes longer.
        let overlaps = has_position && !matches!(kernel, Kernel::Matrix(_));
        self.launches.push(Launch {
            kernel,
            blocks: blocks.map(|count| count as u32),
            overlaps,
            args,
        });
    }

    /// Makes the normalised stream the input of `args`. The vector kernels normalise by themselves.
    fn normalized(&mut self, gains: Address, args: Args) -> Args {
        if args.tokens > 1 {
            let (output, output_stride) = (self.activations.normed, args.stream_stride);
            self.launch(
                Kernel::Normalize,
                [args.tokens as usize, 1],
                Args {
                    gains,
                    output,
                    output_stride,
                    ..args
                },
            );
        }
        Args {
            gains,
            input: self.activations.normed,
            ..args
        }
    }

    fn multiply(&mut self, matrix: &Matrix, epilogue: Epilogue, args: Args) {
        let &Matrix {
            address,
            packing,
            rows,
            chunks,
        } = matrix;
        let args = Args {
            weights: address,
            rows: rows as u32,
            chunks: chunks as u32,
            epilogue,
            ..args
        };
        if args.tokens > 1 {
            let blocks = [
                (args.tokens as usize).div_ceil(BLOCK_TOKENS),
                rows.div_ceil(BLOCK_ROWS),
            ];
            return self.launch(Kernel::Matrix(packing), blocks, args);
        }
        // One block for each core, or as few rounds of them as can be.
        let (kernel, tiles, cores) = (
            Kernel::Vector(packing),
            rows.div_ceil(TILE_ROWS),
            self.driver.cores(),
        );
        let mut block_tiles = tiles.div_ceil(cores * tiles.div_ceil(cores * MAX_BLOCK_TILES));
        if epilogue == Epilogue::Logits {
            block_tiles = block_tiles.next_multiple_of(PEAK_SPAN / TILE_ROWS);
        }
        self.launch(
            kernel,
            [tiles.div_ceil(block_tiles), 1],
            Args {
                block_tiles: block_tiles as u32,
                ..args
            },
        );
    }

    fn with_query_stride(&self, cache: &Cache) -> Args {
        let output_stride = stride(self.plan.shape.query_width()) as u32;
        Args {
            keys: cache.keys,
            values: cache.values,
            output_stride,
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
        self.driver
            .upload(&values.into_iter().map(f32::to_bits).collect::<Vec<_>>())
    }

    fn matrix(&mut self, tensor: &Tensor) -> Result<Matrix> {
        self.stacked(std::slice::from_ref(tensor))
    }

    fn qkv(&mut self, tensors: &[Tensor; 3]) -> Result<Vec<Matrix>> {
        tensors
            .chunk_by(|a, b| Packing::of(a.format) == Packing::of(b.format))
            .map(|run| self.stacked(run))
            .collect()
    }

    fn gate_up(&mut self, tensors: &[Tensor; 2]) -> Result<Matrix> {
        let rows =
            (0..tensors[0].rows).flat_map(|row| tensors.iter().map(move |tensor| (tensor, row)));
        self.upload(Packing::common(tensors), rows.collect())
    }

    fn cache(&mut self) -> Result<Cache> {
        let bytes = cache_bytes(&self.plan);
        Ok(Cache {
            keys: self.driver.zeroed(bytes)?,
            values: self.driver.zeroed(bytes)?,
        })
    }

    fn run(&mut self, batch: Batch, pass: impl FnOnce(&mut Self) + Send) -> Result<()> {
        self.staging = Vec::new();
        if batch.logits == Logits::All && self.all_logits.is_none() {
            self.all_logits = Some(Mapped::new(
                &mut *self.driver,
                self.plan.batch * self.plan.shape.vocabulary,
            )?);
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
        self.driver.run(&self.launches, batch.tokens.len() == 1)
    }

    fn embed(&mut self, table: &Matrix) {
        let args = Args {
            weights: table.address,
            chunks: table.chunks as u32,
            ..self.shared
        };
        self.launch(
            Kernel::Embed(table.packing),
            [args.tokens as usize, 1],
            args,
        );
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
            ..self.with_query_stride(cache)
        };
        let mut args = self.normalized(gains, args);
        for matrix in qkv {
            self.multiply(matrix, Epilogue::Rotate, args);
            args.first_row += matrix.rows as u32;
        }
    }

    fn attend(&mut self, cache: &Cache) {
        let shape = self.plan.shape;
        let (input, output) = (self.activations.query, self.activations.attended);
        let args = Args {
            input,
            output,
            ..self.with_query_stride(cache)
        };
        let rows = args.tokens as usize * (shape.heads / shape.kv_heads);
        if args.tokens > 1 {
            let kernel = Kernel::AttendBatch(shape.head_size);
            return self.launch(
                kernel,
                [shape.kv_heads, rows.div_ceil(16 * kernel.warps())],
                args,
            );
        }
        let (kernel, blocks) = (
            Kernel::AttendOne(shape.head_size),
            shape.kv_heads * rows.div_ceil(8),
        );
        let round =
            blocks * args.splits as usize * kernel.warps() * 4 * KEY_BLOCK * shape.head_size;
        let lookahead = PREFETCH_BYTES.div_ceil(round) as u32;
        self.launch(
            kernel,
            [blocks, args.splits as usize],
            Args { lookahead, ..args },
        );
        if args.splits > 1 {
            self.launch(Kernel::MergeSplits, [shape.heads, 1], args);
        }
    }

    fn project_gated(&mut self, &gains: &Address, gate_up: &Matrix) {
        let (output, output_stride) = (
            self.activations.hidden,
            stride(self.plan.shape.hidden) as u32,
        );
        let args = self.normalized(
            gains,
            Args {
                output,
                output_stride,
                ..self.shared
            },
        );
        self.multiply(gate_up, Epilogue::Gate, args);
    }

    fn add_projection(&mut self, matrix: &Matrix, input: Input) {
        let input = if input == Input::Attended {
            self.activations.attended
        } else {
            self.activations.hidden
        };
        self.multiply(
            matrix,
            Epilogue::Add,
            Args {
                input,
                ..self.shared
            },
        );
    }

    fn project_logits(&mut self, &gains: &Address, matrix: &Matrix) {
        let args = match (self.wanted, &self.all_logits) {
            (Logits::All, Some(all)) => Args {
                logits: all.address,
                ..self.shared
            },
            _ => {
                let last = self.shared.stream
                    + 4 * u64::from((self.shared.tokens - 1) * self.shared.stream_stride);
                Args {
                    logits: self.activations.logits.address,
                    stream: last,
                    tokens: 1,
                    ..self.shared
                }
            }
        };
        let args = self.normalized(gains, args);
        self.multiply(matrix, Epilogue::Logits, args);
    }

    fn logits(&mut self) -> Result<&[f32]> {
        Ok(match (self.wanted, &mut self.all_logits) {
            (Logits::All, Some(all)) => {
                &all.items()[..self.shared.tokens as usize * self.plan.shape.vocabulary]
            }
            _ => self.activations.logits.items(),
        })
    }

    /// The best tokens all lie in the spans with the best peaks, so the host reads no other logits.
    fn best(&mut self, count: usize) -> Result<Vec<Candidate>> {
        let candidate = |(token, &logit)| Candidate { token, logit };
        let mut spans = best_of(
            (0..).zip(&*self.activations.peaks.items()).map(candidate),
            count,
        );
        spans.sort_unstable_by_key(|span| span.token);
        let logits = &*self.activations.logits.items();
        let tokens = spans.iter().map(|span| span.token * PEAK_SPAN as u32);
        let candidates =
            tokens.flat_map(|first| (first..).zip(&logits[first as usize..]).take(PEAK_SPAN));
        Ok(best_of(candidates.map(candidate), count))
    }
}
