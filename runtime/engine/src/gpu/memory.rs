//! What a model keeps on the GPU, and whether it will fit.

use gguf::Tensor;
use half::f16;

use super::driver::{Address, Driver, Mapped};
use super::launch::{BLOCK_TOKENS, CHUNK, HEAD_SIZES, KEY_BLOCK, PEAK_SPAN};
use super::packing::Packing;
use crate::device::Capacity;
use crate::weights::Weights;
use crate::{Error, GpuInfo, Result};

/// How many blocks share a long context's keys when decoding. The kernel that merges their results
/// needs a multiple of 16.
pub(super) const SPLITS: usize = 16;

/// The length of a row of activations, with its padding.
pub(super) fn stride(columns: usize) -> usize {
    columns.next_multiple_of(CHUNK)
}

pub(super) fn cache_positions(capacity: &Capacity) -> usize {
    capacity.context.next_multiple_of(KEY_BLOCK)
}

/// The size of one layer's keys. Its values take as much again.
pub(super) fn cache_bytes(capacity: &Capacity) -> usize {
    size_of::<f16>() * cache_positions(capacity) * capacity.shape.kv_width()
}

/// Rounded up.
pub(super) fn mebibytes(bytes: usize) -> usize {
    bytes.div_ceil(1 << 20)
}

/// The buffers that every layer uses in turn.
pub(super) struct Activations {
    pub request: Mapped<u32>,
    pub position: Address,
    pub stream: Address,
    pub normed: Address,
    pub query: Address,
    pub attended: Address,
    pub hidden: Address,
    pub partials: Address,
    pub logits: Mapped<f32>,
    pub peaks: Mapped<f32>,
}

/// The bytes of those [`Activations`] that lie in device memory.
struct ActivationSizes {
    position: usize,
    stream: usize,
    normed: usize,
    query: usize,
    attended: usize,
    hidden: usize,
    partials: usize,
}

impl ActivationSizes {
    fn new(capacity: &Capacity) -> Self {
        let shape = &capacity.shape;
        let tokens = capacity.batch.next_multiple_of(BLOCK_TOKENS);
        let values = |columns| tokens * stride(columns);
        // The sums, then the peak and the total.
        let partial_values = shape.head_size + 2;

        Self {
            position: size_of::<u32>(),
            stream: size_of::<f32>() * values(shape.width),
            normed: size_of::<f16>() * values(shape.width),
            query: size_of::<f16>() * values(shape.query_width()),
            attended: size_of::<f16>() * values(shape.query_width()),
            hidden: size_of::<f16>() * values(shape.hidden),
            partials: size_of::<f32>() * shape.heads * SPLITS * partial_values,
        }
    }

    fn all(&self) -> [usize; 7] {
        [
            self.position,
            self.stream,
            self.normed,
            self.query,
            self.attended,
            self.hidden,
            self.partials,
        ]
    }
}

impl Activations {
    pub fn new(driver: &mut dyn Driver, capacity: &Capacity) -> Result<Self> {
        let sizes = ActivationSizes::new(capacity);
        Ok(Self {
            position: driver.zeroed(sizes.position)?,
            stream: driver.zeroed(sizes.stream)?,
            normed: driver.zeroed(sizes.normed)?,
            query: driver.zeroed(sizes.query)?,
            attended: driver.zeroed(sizes.attended)?,
            hidden: driver.zeroed(sizes.hidden)?,
            partials: driver.zeroed(sizes.partials)?,
            // The position, then the tokens.
            request: Mapped::new(driver, 1 + capacity.batch)?,
            logits: Mapped::new(driver, capacity.shape.vocabulary)?,
            peaks: Mapped::new(driver, capacity.shape.vocabulary.div_ceil(PEAK_SPAN))?,
        })
    }
}

/// Refuses a model that the kernels cannot run or the GPU cannot hold, before any of it is read.
pub(super) fn check_fit(gpu: &GpuInfo, capacity: &Capacity, weights: &Weights) -> Result<()> {
    check_kernel_limits(capacity)?;

    let for_weights = mebibytes(weight_bytes(weights));
    let for_context = mebibytes(context_bytes(capacity));
    let free = mebibytes(gpu.free_bytes as usize);
    let name = &gpu.name;
    let summary = format!(
        "{for_weights} MiB for weights and {for_context} MiB for a context of {} tokens",
        capacity.context
    );

    if for_weights + for_context > free {
        return Err(Error::Device(format!(
            "the model needs {summary}, but {name} has {free} MiB free; \
             use a shorter context or a smaller quantisation"
        )));
    }
    log::debug!("{name}: {summary}");
    Ok(())
}

fn check_kernel_limits(capacity: &Capacity) -> Result<()> {
    let head_size = capacity.shape.head_size;
    if !HEAD_SIZES.contains(&head_size) {
        return Err(Error::Model(format!(
            "the GPU kernels take heads of 64 or 128 values, and this model's have {head_size}; \
             run it on the CPU"
        )));
    }

    // Kernels index activations with 32 bits.
    let sizes = ActivationSizes::new(capacity).all();
    if sizes.iter().any(|&bytes| bytes > u32::MAX as usize) {
        return Err(Error::Input(format!(
            "a batch of {} tokens is too large for a GPU; lower it",
            capacity.batch
        )));
    }
    Ok(())
}

/// The size of the matrices, once they are packed.
fn weight_bytes(weights: &Weights) -> usize {
    let packed = |tensor: &Tensor| Packing::of(tensor.format).bytes(tensor.columns, tensor.rows);

    let mut bytes = packed(&weights.embedding);
    bytes += weights.output.as_ref().map_or(0, packed);
    for layer in &weights.layers {
        bytes += layer.qkv.iter().map(packed).sum::<usize>();
        bytes += packed(&layer.attention_output);
        bytes += packed(&layer.down);

        // These two become one matrix.
        let [gate, up] = &layer.gate_up;
        bytes += Packing::common(&layer.gate_up).bytes(gate.columns, gate.rows + up.rows);
    }
    bytes
}

/// The size of everything but the weights.
fn context_bytes(capacity: &Capacity) -> usize {
    let keys_and_values = 2 * capacity.shape.layers * cache_bytes(capacity);
    let rope_table = size_of::<f32>() * capacity.context * capacity.shape.head_size;
    let activations: usize = ActivationSizes::new(capacity).all().iter().sum();
    keys_and_values + rope_table + activations
}
