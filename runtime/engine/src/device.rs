//! What a back end provides: six fused operations over activations that it keeps itself.
//!
//! The activations of a batch are `stream [token][width]`, `query [token][heads × head_size]`,
//! `attended` (the same size), `hidden [token][hidden]` and the logits. Their precision and layout
//! are the back end's choice.

use gguf::Tensor;

use crate::{Result, Shape};

/// The sizes that a back end allocates for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Capacity {
    pub shape: Shape,
    pub context: usize,
    /// The most tokens in a [`Batch`].
    pub batch: usize,
}

/// The tokens of a batch that get logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Logits {
    None,
    Last,
    All,
}

/// Consecutive tokens, all in the vocabulary and inside the context. The caches already hold
/// everything before them.
#[derive(Clone, Copy)]
pub(crate) struct Batch<'a> {
    pub tokens: &'a [u32],
    pub position: usize,
    pub logits: Logits,
}

/// The activations that [`Device::add_projection`] multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Input {
    Attended,
    Hidden,
}

/// A token and its logit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Candidate {
    pub token: u32,
    pub logit: f32,
}

impl Candidate {
    /// The candidates whose logits these are, counting tokens from `first_token`.
    pub(crate) fn numbered(first_token: u32, logits: &[f32]) -> impl Iterator<Item = Self> {
        (first_token..)
            .zip(logits)
            .map(|(token, &logit)| Self { token, logit })
    }
}

pub(crate) trait Device: Send + Sized {
    type Vector: Send;
    type Matrix: Send;
    /// The query, key and value matrices, which may differ in format.
    type Qkv: Send;
    /// The gate and up matrices, which may differ in format.
    type GateUp: Send;
    /// One layer's keys and values.
    type Cache: Send;

    // These move a model onto the device.
    fn vector(&mut self, values: Vec<f32>) -> Result<Self::Vector>;
    fn matrix(&mut self, tensor: &Tensor) -> Result<Self::Matrix>;
    fn qkv(&mut self, tensors: &[Tensor; 3]) -> Result<Self::Qkv>;
    fn gate_up(&mut self, tensors: &[Tensor; 2]) -> Result<Self::GateUp>;
    fn cache(&mut self) -> Result<Self::Cache>;

    /// Runs the operations that `pass` issues on `batch`, and waits for them. Which operations it
    /// issues depends only on `batch.logits`, so a back end may replay a recording instead.
    fn run(&mut self, batch: Batch, pass: impl FnOnce(&mut Self) + Send) -> Result<()>;

    /// `stream = table[token]`
    fn embed(&mut self, table: &Self::Matrix);

    /// `query, key, value = qkv × rms_norm(stream)`; rotates adjacent pairs of query and key by
    /// `rope [position][head_size / 2][cos, sin]`, and caches key and value.
    fn project_qkv(
        &mut self,
        norm: &Self::Vector,
        qkv: &Self::Qkv,
        rope: &Self::Vector,
        cache: &mut Self::Cache,
    );

    /// `attended = softmax(query × keys / √head_size) × values`, over each token's own and earlier
    /// positions.
    fn attend(&mut self, cache: &Self::Cache);

    /// `hidden = silu(gate × rms_norm(stream)) * (up × rms_norm(stream))`
    fn project_gated(&mut self, norm: &Self::Vector, gate_up: &Self::GateUp);

    /// `stream += matrix × input`
    fn add_projection(&mut self, matrix: &Self::Matrix, input: Input);

    /// `logits = matrix × rms_norm(stream)`, for the tokens that the batch names.
    fn project_logits(&mut self, norm: &Self::Vector, matrix: &Self::Matrix);

    /// `[token][vocabulary]`, from the last run.
    fn logits(&mut self) -> Result<&[f32]>;

    /// The `count` likeliest tokens, best first, after a run with [`Logits::Last`].
    fn best(&mut self, count: usize) -> Result<Vec<Candidate>> {
        let candidates = Candidate::numbered(0, self.logits()?);
        Ok(best_of(candidates, count))
    }
}

/// The `count` highest logits, best first. Of equal logits the lowest token wins, provided that the
/// candidates come in token order.
pub(crate) fn best_of(candidates: impl Iterator<Item = Candidate>, count: usize) -> Vec<Candidate> {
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
