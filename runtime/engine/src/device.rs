//! What a back end provides: a few fused operations over activations that it keeps itself.
//!
//! Between operations, the activations of a batch are `stream [token][width]`,
//! `attended [token][heads × head_size]` and the logits. Their precision and layout are the back
//! end's choice.

use gguf::Tensor;
use half::f16;

use crate::architecture::Activation;
use crate::weights::Weights;
use crate::{Memory, Result, Shape};

/// The sizes that a back end allocates for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Capacity {
    pub shape: Shape,
    pub sequences: usize,
    /// The most tokens in each sequence.
    pub context: usize,
    /// The most tokens in a batch.
    pub batch: usize,
}

impl Capacity {
    pub fn rope_bytes(&self, weights: &Weights) -> usize {
        weights.rotations.len() * self.context * self.shape.head_size * size_of::<f32>()
    }
}

/// One token of a batch. It is in the vocabulary and inside the context, and the caches hold all of
/// its sequence that comes before the batch.
///
/// The tokens of a sequence are adjacent and in order: they are a run. Runs of one token come first.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Token {
    pub id: u32,
    pub sequence: usize,
    pub position: usize,
    /// Whether it gets logits. Outputs are numbered in the batch's order.
    pub is_output: bool,
}

pub(crate) fn runs(batch: &[Token]) -> impl Iterator<Item = &[Token]> {
    batch.chunk_by(|a, b| a.sequence == b.sequence)
}

pub(crate) fn count_outputs(batch: &[Token]) -> usize {
    batch.iter().filter(|token| token.is_output).count()
}

/// The first `length` positions of the sequence `from`, which the sequence `to` is to start with.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Prefix {
    pub from: usize,
    pub to: usize,
    pub length: usize,
}

pub(crate) struct Attention<D: Device> {
    pub norm: D::Vector,
    pub qkv: D::Qkv,
    /// For the rows of query, key and value in turn.
    pub bias: Option<D::Vector>,
    /// The gains for every query head, then those for every key head.
    pub head_norms: Option<D::Vector>,
    pub scale: f32,
    /// How many positions a query sees, counting back from its own.
    pub window: usize,
}

pub(crate) struct FeedForward<D: Device> {
    pub norm: D::Vector,
    pub gate_up: D::GateUp,
    pub activation: Activation,
    pub down: D::Matrix,
}

/// How a product joins the stream: `stream += scale × rms_norm(product)`, or without the norm.
pub(crate) struct Residual<D: Device> {
    pub norm: Option<D::Vector>,
    pub scale: f32,
}

/// A token and its logit.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct Candidate {
    pub token: u32,
    pub logit: f32,
}

impl Candidate {
    pub(crate) fn numbered(first_token: u32, logits: &[f32]) -> impl Iterator<Item = Self> {
        (first_token..)
            .zip(logits)
            .map(|(token, &logit)| Self { token, logit })
    }
}

pub(crate) trait Device: Send + Sized {
    type Vector: Send + Sync;
    type Matrix: Send + Sync;
    /// The query, key and value matrices, which may differ in format.
    type Qkv: Send + Sync;
    /// The gate and up matrices, which may differ in format.
    type GateUp: Send + Sync;
    /// One layer's keys and values, for every sequence.
    type Cache: Send;

    /// What a model will take. By default: its file's weights, and keys and values in f16.
    fn memory(capacity: &Capacity, weights: &Weights) -> Memory {
        let tensors = weights.matrices().into_iter().flatten();
        let positions = capacity.sequences * capacity.context;
        let cached_values = 2 * weights.layers.len() * positions * capacity.shape.kv_width();
        Memory {
            weights: tensors.map(|tensor| tensor.bytes().len() as u64).sum(),
            cache: (cached_values * size_of::<f16>()) as u64,
            scratch: capacity.rope_bytes(weights) as u64,
        }
    }

    // These move a model onto the device.
    fn vector(&mut self, values: Vec<f32>) -> Result<Self::Vector>;
    fn matrix(&mut self, tensor: &Tensor) -> Result<Self::Matrix>;
    fn qkv(&mut self, tensors: &[Tensor; 3]) -> Result<Self::Qkv>;
    fn gate_up(&mut self, tensors: &[Tensor; 2]) -> Result<Self::GateUp>;
    fn cache(&mut self) -> Result<Self::Cache>;

    /// Runs the operations that `pass` issues on `batch`, and waits for them. Which operations it
    /// issues depends only on whether there are outputs, so a back end may replay a recording instead.
    fn run(&mut self, batch: &[Token], pass: impl FnOnce(&mut Self) + Send) -> Result<()>;

    /// `stream = scale × table[token]`
    fn embed(&mut self, table: &Self::Matrix, scale: f32);

    /// 1. `query, key, value = qkv × rms_norm(stream) + bias`
    /// 2. Normalises each head of query and key, and rotates its adjacent pairs by
    ///    `rope [position][head_size / 2][cos, sin]`.
    /// 3. Caches key and value.
    /// 4. `attended = softmax(scale × query × keys) × values`, over the window.
    fn attend(&mut self, attention: &Attention<Self>, rope: &Self::Vector, cache: &mut Self::Cache);

    /// Adds `matrix × attended` to the stream.
    fn add_attended(&mut self, matrix: &Self::Matrix, residual: &Residual<Self>);

    /// Adds `down × (activation(gate × x) * (up × x))` to the stream, where `x = rms_norm(stream)`.
    fn add_feed_forward(&mut self, block: &FeedForward<Self>, residual: &Residual<Self>);

    /// The same, summed over the experts whose scores in `router × x` are highest, and weighted by
    /// the softmax of those scores. Of equal scores the lower expert wins.
    fn add_experts(
        &mut self,
        router: &Self::Matrix,
        experts: &FeedForward<Self>,
        residual: &Residual<Self>,
    );

    /// Drops the tokens that are not outputs from the batch. At least one is left.
    fn keep_outputs(&mut self);

    /// `logits = matrix × rms_norm(stream)`
    fn project_logits(&mut self, norm: &Self::Vector, matrix: &Self::Matrix);

    /// It may overwrite positions after the prefix too.
    fn copy_prefix(&mut self, caches: &mut [Self::Cache], prefix: Prefix) -> Result<()>;

    /// The logits of one of the last run's outputs.
    fn logits(&mut self, output: usize) -> Result<&[f32]>;

    /// The `count` best of them, best first.
    fn best(&mut self, output: usize, count: usize) -> Result<Vec<Candidate>> {
        Ok(best_of(self.logits(output)?, count))
    }
}

/// The `count` highest logits, best first. Of equal logits the lowest token wins.
pub(crate) fn best_of(logits: &[f32], count: usize) -> Vec<Candidate> {
    best_among(Candidate::numbered(0, logits), count)
}

/// The same for candidates in the order of their tokens.
pub(crate) fn best_among(
    candidates: impl Iterator<Item = Candidate>,
    count: usize,
) -> Vec<Candidate> {
    let best_first =
        |a: &Candidate, b: &Candidate| b.logit.total_cmp(&a.logit).then(a.token.cmp(&b.token));

    let mut best = Vec::new();
    // The highest logit that has been dropped. Most candidates are below it, and cost one test.
    let mut floor = None;
    for candidate in candidates {
        if floor.is_none_or(|floor| candidate.logit > floor) {
            best.push(candidate);
            if best.len() / 2 > count {
                let (_, first_dropped, _) = best.select_nth_unstable_by(count, best_first);
                floor = Some(first_dropped.logit);
                best.truncate(count);
            }
        }
    }

    best.sort_unstable_by(best_first);
    best.truncate(count);
    best
}
