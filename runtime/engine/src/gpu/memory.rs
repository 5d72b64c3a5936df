//! What a model keeps on the GPU, and whether it will fit.

use gguf::Tensor;

use super::driver::{Address, Driver, Mapped};
use super::launch::{BLOCK_TOKENS, CHUNK, HEAD_SIZES, KEY_BLOCK, PEAK_SPAN};
use super::packing::Packing;
use crate::device::Plan;
use crate::weights::Weights;
use crate::{Error, GpuInfo, Result};

/// Blocks that share a long context's keys when decoding. The kernel that merges them needs a multiple of 16.
pub(super) const SPLITS: usize = 16;

/// A row of activations, with its padding.
pub(super) fn stride(columns: usize) -> usize {
    columns.next_multiple_of(CHUNK)
}

pub(super) fn cache_positions(plan: &Plan) -> usize {
    plan.context.next_multiple_of(KEY_BLOCK)
}

/// Of one layer's keys, or of its values.
pub(super) fn cache_bytes(plan: &Plan) -> usize {
    2 * cache_positions(plan) * plan.shape.kv_width()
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

impl Activations {
    /// Of `position` to `partials`.
    fn sizes(plan: &Plan) -> [usize; 7] {
        let (shape, tokens) = (&plan.shape, plan.batch.next_multiple_of(BLOCK_TOKENS));
        let [normed, query, hidden] =
            [shape.width, shape.query_width(), shape.hidden].map(|n| 2 * tokens * stride(n));
        [
            4,
            2 * normed,
            normed,
            query,
            query,
            hidden,
            4 * shape.heads * SPLITS * (shape.head_size + 2),
        ]
    }

    pub fn new(driver: &mut dyn Driver, plan: &Plan) -> Result<Self> {
        let [position, stream, normed, query, attended, hidden, partials] =
            Self::sizes(plan).map(|n| driver.zeroed(n));
        Ok(Self {
            request: Mapped::new(driver, 1 + plan.batch)?,
            position: position?,
            stream: stream?,
            normed: normed?,
            query: query?,
            attended: attended?,
            hidden: hidden?,
            partials: partials?,
            logits: Mapped::new(driver, plan.shape.vocabulary)?,
            peaks: Mapped::new(driver, plan.shape.vocabulary.div_ceil(PEAK_SPAN))?,
        })
    }
}

/// Refuses a model that the kernels cannot run or the GPU cannot hold, before any of it is read.
pub(super) fn check_fit(gpu: &GpuInfo, plan: &Plan, weights: &Weights) -> Result<()> {
    let head_size = plan.shape.head_size;
    if !HEAD_SIZES.contains(&head_size) {
        return Err(Error::Model(format!(
            "the GPU kernels take heads of 64 or 128 values, and this model's have {head_size}; run it on the CPU"
        )));
    }
    let scratch = Activations::sizes(plan);
    // Kernels index activations with 32 bits.
    if scratch.iter().any(|&bytes| bytes > u32::MAX as usize) {
        return Err(Error::Input(format!(
            "a batch of {} tokens is too large for a GPU; lower it",
            plan.batch
        )));
    }

    let together = |parts: &[Tensor]| {
        Packing::common(parts).bytes(parts[0].columns, parts.len() * parts[0].rows)
    };
    let alone = |tensor: &Tensor| together(std::slice::from_ref(tensor));
    let layers = weights.layers.iter().map(|layer| {
        layer
            .qkv
            .iter()
            .chain([&layer.attention_output, &layer.down])
            .map(alone)
            .sum::<usize>()
            + together(&layer.gate_up)
    });
    let model = layers.sum::<usize>()
        + alone(&weights.embedding)
        + weights.output.as_ref().map_or(0, alone);
    let context = 2 * plan.shape.layers * cache_bytes(plan)
        + 4 * plan.context * head_size
        + scratch.iter().sum::<usize>();
    let [model, context, free] =
        [model as u64, context as u64, gpu.free_bytes].map(|bytes| bytes.div_ceil(1 << 20));
    let (name, tokens) = (&gpu.name, plan.context);
    let summary =
        format!("{model} MiB for weights and {context} MiB for a context of {tokens} tokens");
    if model + context > free {
        return Err(Error::Device(format!(
            "the model needs {summary}, but {name} has {free} MiB free; use a shorter context or a smaller quantisation"
        )));
    }
    log::debug!("{name}: {summary}");
    Ok(())
}
