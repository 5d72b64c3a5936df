//! What a model keeps on the GPU, and whether it will fit.

use gguf::Tensor;
use half::f16;

use super::driver::{Address, Driver, Mapped};
use super::launch::*;
use super::outputs::row_bytes;
use super::packing::Packing;
use crate::device::Capacity;
use crate::weights::Weights;
use crate::{Error, GpuInfo, Memory, Result, Shape};

/// With more tokens than this over all parts, a product fills any GPU.
const MAX_SPLIT_TOKENS: usize = 1024;
/// The second dimension of a grid of blocks can be no larger, and some kernels count tokens in it.
const MAX_GRID_ROWS: usize = 65_535;

/// The length of a row of activations, with its padding.
pub(super) fn stride(columns: usize) -> usize {
    columns.next_multiple_of(CHUNK)
}

pub(super) fn qkv_rows(shape: &Shape) -> usize {
    shape.query_width() + 2 * shape.kv_width()
}

/// How many tokens' products there is room for, counting each part.
pub(super) fn product_rows(capacity: &Capacity) -> usize {
    let split = (capacity.batch * MAX_PARTS).min(MAX_SPLIT_TOKENS);
    split.max(capacity.batch)
}

pub(super) fn cache_positions(capacity: &Capacity) -> usize {
    capacity.context.next_multiple_of(KEY_BLOCK)
}

/// The size of one layer's keys. Its values take as much again.
pub(super) fn cache_bytes(capacity: &Capacity) -> usize {
    size_of::<f16>() * capacity.sequences * cache_positions(capacity) * capacity.shape.kv_width()
}

/// Rounded up.
pub(super) fn mebibytes(bytes: usize) -> usize {
    bytes.div_ceil(1 << 20)
}

/// The buffers that every layer uses in turn. `kernels/common.h` describes most of them.
pub(super) struct Activations {
    pub request: Mapped<DeviceToken>,
    pub batch: Address,
    pub stream: Address,
    /// Replaces the stream when only some tokens are outputs.
    pub kept: Address,
    pub normed: Address,
    pub query: Address,
    pub attended: Address,
    pub hidden: Address,
    pub products: Address,
    pub partials: Address,
    pub scores: Address,
    pub choices: Address,
    pub members: Address,
}

/// The bytes of the [`Activations`] that lie in device memory, in their order.
fn activation_bytes(capacity: &Capacity) -> [usize; 12] {
    const FLOAT: usize = size_of::<f32>();
    const HALF: usize = size_of::<f16>();
    let &Capacity { shape, batch, .. } = capacity;

    let stream = batch * stride(shape.width);
    let query = batch * stride(shape.query_width());
    let choices = batch * shape.used_experts.max(1);
    let dense_products = product_rows(capacity) * stride(qkv_rows(&shape).max(shape.width));
    let expert_products = choices * stride(shape.width);
    // A split leaves its sums, then their peak and total.
    let partials = capacity.sequences * shape.heads * MAX_SPLITS * (shape.head_size + 2);
    let experts = shape.experts.max(1);
    [
        size_of::<DeviceToken>() * batch,
        FLOAT * stream,
        FLOAT * stream,
        HALF * stream,
        HALF * query,
        HALF * query,
        HALF * choices * stride(shape.hidden),
        FLOAT * dense_products.max(expert_products),
        FLOAT * partials,
        FLOAT * product_rows(capacity) * stride(experts),
        size_of::<(u32, f32)>() * choices,
        size_of::<u32>() * experts * (1 + batch),
    ]
}

impl Activations {
    pub fn new(driver: &mut dyn Driver, capacity: &Capacity) -> Result<Self> {
        let [
            batch,
            stream,
            kept,
            normed,
            query,
            attended,
            hidden,
            products,
            partials,
            scores,
            choices,
            members,
        ] = activation_bytes(capacity).map(|bytes| driver.zeroed(bytes));

        Ok(Self {
            request: Mapped::new(driver, capacity.batch)?,
            batch: batch?,
            stream: stream?,
            kept: kept?,
            normed: normed?,
            query: query?,
            attended: attended?,
            hidden: hidden?,
            products: products?,
            partials: partials?,
            scores: scores?,
            choices: choices?,
            members: members?,
        })
    }
}

pub(super) fn needed(capacity: &Capacity, weights: &Weights) -> Memory {
    let packed_bytes = |tensors: &[Tensor]| {
        let rows = tensors.iter().map(|tensor| tensor.rows).sum();
        Packing::common(tensors).bytes(tensors[0].columns, rows) as u64
    };
    let activations: usize = activation_bytes(capacity).iter().sum();
    let logits = capacity.sequences * row_bytes(capacity.shape.vocabulary);

    Memory {
        weights: weights.matrices().into_iter().map(packed_bytes).sum(),
        cache: (2 * capacity.shape.layers * cache_bytes(capacity)) as u64,
        scratch: (activations + logits + capacity.rope_bytes(weights)) as u64,
    }
}

/// Refuses a model that the kernels cannot run or the GPU cannot hold, before any of it is read.
pub(super) fn check_fit(gpu: &GpuInfo, capacity: &Capacity, weights: &Weights) -> Result<()> {
    check_kernel_limits(capacity)?;

    let memory = needed(capacity, weights);
    let for_weights = mebibytes(memory.weights as usize);
    let for_context = mebibytes((memory.cache + memory.scratch) as usize);
    let free = mebibytes(gpu.free_bytes as usize);
    let name = &gpu.name;
    let summary = format!(
        "{for_weights} MiB for weights and {for_context} MiB for a context of {} tokens",
        capacity.sequences * capacity.context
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
    let shape = &capacity.shape;
    let head_size = shape.head_size;
    if !HEAD_SIZES.contains(&head_size) {
        return Err(Error::Model(format!(
            "the GPU kernels take heads of 64, 128 or 256 values, and this model's have \
             {head_size}; run it on the CPU"
        )));
    }

    let expert_rows = shape.width.max(2 * shape.hidden);
    let expert_blocks = shape.experts * expert_rows.div_ceil(WIDE_BLOCK_TILES * TILE_ROWS);
    let experts_fit = shape.experts <= MAX_EXPERTS
        && shape.used_experts <= MAX_USED_EXPERTS
        && expert_blocks <= MAX_GRID_ROWS;
    if !experts_fit {
        return Err(Error::Model(
            "the model's experts are too many or too large for the GPU kernels; run it on the CPU"
                .into(),
        ));
    }

    // Kernels index activations and logits with 32 bits.
    let logits = capacity.batch * stride(shape.vocabulary);
    let largest = activation_bytes(capacity)
        .into_iter()
        .fold(logits, usize::max);
    if largest > u32::MAX as usize || capacity.batch > MAX_GRID_ROWS {
        return Err(Error::Input(format!(
            "a batch of {} tokens is too large for a GPU; lower it",
            capacity.batch
        )));
    }
    Ok(())
}
