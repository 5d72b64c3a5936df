//! The llama forward pass, written once for every back end.

use crate::Result;
use crate::device::{Batch, Candidate, Device, Input, Logits};
use crate::weights::Weights;

/// A [`Llama`] on any device.
pub(crate) trait Model: Send {
    fn run(&mut self, batch: Batch) -> Result<()>;
    fn logits(&mut self) -> Result<&[f32]>;
    fn best(&mut self, count: usize) -> Result<Vec<Candidate>>;
}

pub(crate) struct Llama<D: Device> {
    embedding: D::Matrix,
    rope: D::Vector,
    layers: Vec<Layer<D>>,
    output_norm: D::Vector,
    /// `None` where the embedding serves as the output matrix too.
    output: Option<D::Matrix>,
    device: D,
}

struct Layer<D: Device> {
    attention_norm: D::Vector,
    qkv: D::Qkv,
    cache: D::Cache,
    attention_output: D::Matrix,
    feed_forward_norm: D::Vector,
    gate_up: D::GateUp,
    down: D::Matrix,
}

impl<D: Device> Llama<D> {
    pub fn load(mut device: D, weights: &Weights, context: usize) -> Result<Self> {
        let mut layers = Vec::new();
        for layer in &weights.layers {
            layers.push(Layer {
                attention_norm: device.vector(layer.attention_norm.to_f32())?,
                qkv: device.qkv(&layer.qkv)?,
                cache: device.cache()?,
                attention_output: device.matrix(&layer.attention_output)?,
                feed_forward_norm: device.vector(layer.feed_forward_norm.to_f32())?,
                gate_up: device.gate_up(&layer.gate_up)?,
                down: device.matrix(&layer.down)?,
            });
        }

        Ok(Self {
            embedding: device.matrix(&weights.embedding)?,
            rope: device.vector(weights.rope_table(context))?,
            layers,
            output_norm: device.vector(weights.output_norm.to_f32())?,
            output: match &weights.output {
                Some(tensor) => Some(device.matrix(tensor)?),
                None => None,
            },
            device,
        })
    }
}

impl<D: Device> Model for Llama<D> {
    fn run(&mut self, batch: Batch) -> Result<()> {
        let Self {
            embedding,
            rope,
            layers,
            output_norm,
            output,
            device,
        } = self;

        device.run(batch, move |device| {
            device.embed(embedding);
            for layer in layers {
                device.project_qkv(&layer.attention_norm, &layer.qkv, rope, &mut layer.cache);
                device.attend(&layer.cache);
                device.add_projection(&layer.attention_output, Input::Attended);
                device.project_gated(&layer.feed_forward_norm, &layer.gate_up);
                device.add_projection(&layer.down, Input::Hidden);
            }
            if batch.logits != Logits::None {
                device.project_logits(output_norm, output.as_ref().unwrap_or(embedding));
            }
        })
    }

    fn logits(&mut self) -> Result<&[f32]> {
        self.device.logits()
    }

    fn best(&mut self, count: usize) -> Result<Vec<Candidate>> {
        self.device.best(count)
    }
}
