//! The device interface on a GPU: each operation adds launches to a list, which the driver then
//! runs.

use std::collections::HashMap;

use gguf::Tensor;

use super::attention::{Cache, key_splits};
use super::driver::{Address, Driver};
use super::launch::*;
use super::memory::{self, Activations, cache_bytes, cache_positions, stride};
use super::multiply::Matrix;
use super::outputs::Outputs;
use super::packing::Packing;
use super::prefetch::plan_prefetches;
use crate::device::{
    Attention, Candidate, Capacity, Device, FeedForward, Prefix, Residual, Token, count_outputs,
    runs,
};
use crate::weights::Weights;
use crate::{Memory, Result};

pub(super) struct Gpu {
    pub capacity: Capacity,
    pub activations: Activations,
    pub outputs: Outputs,
    pub batch: Vec<Token>,
    /// The arguments that all launches of the current run share.
    pub shared: Args,
    pending: Option<Pending>,
    launches: Vec<Launch>,
    /// The launches of each kind of decoding step so far.
    recordings: HashMap<Step, Recording>,
    pub driver: Box<dyn Driver>,
}

/// Products that have yet to join the stream. The next norm adds them, which spares a launch.
#[derive(Clone, Copy, Default)]
struct Pending {
    parts: u32,
    gains: Address,
    scale: f32,
}

/// All that the launches depend on when each token is alone in its sequence and gets logits.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Step {
    tokens: u32,
    splits: u32,
}

struct Recording {
    number: usize,
    launches: Vec<Launch>,
}

impl Gpu {
    pub fn new(mut driver: Box<dyn Driver>, capacity: Capacity) -> Result<Self> {
        Ok(Self {
            capacity,
            activations: Activations::new(&mut *driver, &capacity)?,
            outputs: Outputs::new(&mut *driver, &capacity)?,
            batch: Vec::new(),
            shared: Args::default(),
            pending: None,
            launches: Vec::new(),
            recordings: HashMap::new(),
            driver,
        })
    }

    fn start_batch(&mut self, batch: &[Token]) {
        let mut outputs = 0..;
        for (entry, token) in self.activations.request.items().iter_mut().zip(batch) {
            let output = if token.is_output {
                outputs.next()
            } else {
                None
            };
            *entry = DeviceToken {
                id: token.id,
                sequence: token.sequence as u32,
                position: token.position as u32,
                output: output.unwrap_or(NO_OUTPUT),
            };
        }

        let shape = &self.capacity.shape;
        self.batch = batch.to_vec();
        self.pending = None;
        self.shared = Args {
            request: self.activations.request.address,
            batch: self.activations.batch,
            stream: self.activations.stream,
            products: self.activations.products,
            tokens: batch.len() as u32,
            width: shape.width as u32,
            stream_stride: stride(shape.width) as u32,
            product_stride: stride(shape.width) as u32,
            heads: shape.heads as u32,
            kv_heads: shape.kv_heads as u32,
            head_size: shape.head_size as u32,
            context: cache_positions(&self.capacity) as u32,
            splits: key_splits(shape, batch, self.driver.cores()) as u32,
            experts: shape.experts as u32,
            used_experts: shape.used_experts as u32,
            epsilon: shape.norm_epsilon,
            ..Args::default()
        };
    }

    fn list_launches(&mut self, pass: impl FnOnce(&mut Self)) -> Vec<Launch> {
        pass(self);
        let mut launches = std::mem::take(&mut self.launches);
        plan_prefetches(&mut launches);
        launches
    }

    pub fn launch(&mut self, kernel: Kernel, blocks: [usize; 2], args: Args) {
        self.launches.push(Launch {
            kernel,
            blocks: blocks.map(|count| count as u32),
            overlaps: self.may_start_early(kernel, blocks),
            args,
        });
    }

    /// Whether `kernel` may start while the last one in the list still runs.
    fn may_start_early(&self, kernel: Kernel, blocks: [usize; 2]) -> bool {
        let Some(previous) = self.launches.last() else {
            return false;
        };
        // Kernels read the batch as soon as they start, so its writer must have finished.
        let previous_writes_batch = matches!(previous.kernel, Kernel::Embed(_));
        // Wide blocks that could each have a core would instead share those that come free first.
        let is_wide = matches!(kernel, Kernel::Matrix(_, tokens) if tokens == WIDEST_BLOCK);
        let would_crowd = is_wide && 2 * blocks[0] * blocks[1] < 3 * self.driver.cores();
        !previous_writes_batch && !would_crowd
    }

    /// Brings the stream up to date. With gains, also writes its norm to `normed`.
    fn update_stream(&mut self, gains: Address) {
        let pending = self.pending.take().unwrap_or_default();
        if pending.parts == 0 && gains == NULL {
            return;
        }
        let args = Args {
            gains,
            output: self.activations.normed,
            parts: pending.parts,
            product_gains: pending.gains,
            scale: pending.scale,
            ..self.shared
        };
        let tokens = args.tokens as usize;
        let kernel = if pending.parts > 2 && tokens <= self.driver.cores() {
            Kernel::NormalizeParts
        } else {
            Kernel::Normalize
        };
        self.launch(kernel, [tokens, 1], args);
    }

    /// Returns `args` with the normalised stream as their input.
    pub fn normalize(&mut self, gains: Address, args: Args) -> Args {
        // A single token goes to a vector kernel, which normalises by itself.
        self.update_stream(if args.tokens > 1 { gains } else { NULL });
        Args {
            gains,
            input: self.activations.normed,
            ..args
        }
    }

    /// Chooses what becomes of a product that is in this many parts and must join the stream.
    pub fn join_stream(&mut self, residual: &Residual<Self>, parts: usize, args: Args) -> Args {
        if parts == 1 && residual.norm.is_none() {
            return Args {
                epilogue: Epilogue::Add,
                scale: residual.scale,
                ..args
            };
        }

        self.pending = Some(Pending {
            parts: parts as u32,
            gains: residual.norm.unwrap_or(NULL),
            scale: residual.scale,
        });
        Args {
            epilogue: Epilogue::Store,
            ..args
        }
    }

    pub fn add_product(&mut self, matrix: &Matrix, input: Address, residual: &Residual<Self>) {
        let parts = self.parts(matrix);
        let args = self.join_stream(
            residual,
            parts,
            Args {
                input,
                ..self.shared
            },
        );
        self.multiply(matrix, parts, args);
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

    fn memory(capacity: &Capacity, weights: &Weights) -> Memory {
        memory::needed(capacity, weights)
    }

    fn vector(&mut self, mut values: Vec<f32>) -> Result<Address> {
        values.resize(stride(values.len()), 0.0);
        self.driver.upload(values.len(), CHUNK, &|first, words| {
            for (word, value) in words.iter_mut().zip(&values[first..]) {
                *word = value.to_bits();
            }
        })
    }

    fn matrix(&mut self, tensor: &Tensor) -> Result<Matrix> {
        Matrix::stacked(&mut *self.driver, std::slice::from_ref(tensor))
    }

    fn qkv(&mut self, tensors: &[Tensor; 3]) -> Result<Vec<Matrix>> {
        tensors
            .chunk_by(|a, b| Packing::of(a.format) == Packing::of(b.format))
            .map(|run| Matrix::stacked(&mut *self.driver, run))
            .collect()
    }

    fn gate_up(&mut self, tensors: &[Tensor; 2]) -> Result<Matrix> {
        Matrix::interleaved(&mut *self.driver, tensors)
    }

    fn cache(&mut self) -> Result<Cache> {
        let bytes = cache_bytes(&self.capacity);
        Ok(Cache {
            keys: self.driver.zeroed(bytes)?,
            values: self.driver.zeroed(bytes)?,
        })
    }

    fn run(&mut self, batch: &[Token], pass: impl FnOnce(&mut Self) + Send) -> Result<()> {
        let outputs = count_outputs(batch);
        self.outputs.prepare(&mut *self.driver, outputs)?;
        self.start_batch(batch);

        let is_decoding = runs(batch).count() == batch.len() && outputs == batch.len();
        if !is_decoding {
            let launches = self.list_launches(pass);
            return self.driver.run(&launches, None);
        }

        let step = Step {
            tokens: self.shared.tokens,
            splits: self.shared.splits,
        };
        if !self.recordings.contains_key(&step) {
            let recording = Recording {
                number: self.recordings.len(),
                launches: self.list_launches(pass),
            };
            self.recordings.insert(step, recording);
        }
        let Recording { number, launches } = &self.recordings[&step];
        self.driver.run(launches, Some(*number))
    }

    fn embed(&mut self, table: &Matrix, scale: f32) {
        let args = Args {
            scale,
            ..table.args(self.shared)
        };
        let blocks = [args.tokens as usize, 1];
        self.launch(Kernel::Embed(table.packing), blocks, args);
    }

    fn attend(&mut self, attention: &Attention<Self>, &rope: &Address, cache: &mut Cache) {
        let args = self.project_qkv(attention, rope, cache);
        self.attend_runs(args);
    }

    fn add_attended(&mut self, matrix: &Matrix, residual: &Residual<Self>) {
        self.add_product(matrix, self.activations.attended, residual);
    }

    fn add_feed_forward(&mut self, block: &FeedForward<Self>, residual: &Residual<Self>) {
        self.add_dense(block, residual);
    }

    fn add_experts(
        &mut self,
        router: &Matrix,
        experts: &FeedForward<Self>,
        residual: &Residual<Self>,
    ) {
        self.add_mixture(router, experts, residual);
    }

    fn keep_outputs(&mut self) {
        let outputs = count_outputs(&self.batch);
        if outputs == self.batch.len() {
            return;
        }

        self.update_stream(NULL);
        let args = Args {
            products: self.activations.kept,
            ..self.shared
        };
        self.launch(Kernel::KeepOutputs, [self.batch.len(), 1], args);
        self.shared.stream = self.activations.kept;
        self.shared.tokens = outputs as u32;
    }

    fn project_logits(&mut self, &gains: &Address, matrix: &Matrix) {
        let args = self.outputs.args(self.shared);
        let args = self.normalize(gains, args);
        self.multiply(matrix, 1, args);

        let outputs = args.tokens as usize;
        if outputs > 1 {
            self.launch(Kernel::FindPeaks, [BANDS, outputs], args);
            self.launch(Kernel::PickShortlists, [1, outputs], args);
        }
    }

    fn copy_prefix(&mut self, caches: &mut [Cache], prefix: Prefix) -> Result<()> {
        let copies = caches
            .iter()
            .flat_map(|it| it.copies(&self.capacity, prefix));
        self.driver.run(&copies.collect::<Vec<_>>(), None)
    }

    fn logits(&mut self, output: usize) -> Result<&[f32]> {
        self.outputs.logits(&mut *self.driver, output)
    }

    fn best(&mut self, output: usize, count: usize) -> Result<Vec<Candidate>> {
        self.outputs.best(&mut *self.driver, output, count)
    }
}
