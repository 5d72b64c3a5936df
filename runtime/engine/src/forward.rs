//! The forward pass, written once for every architecture and every back end.

use gguf::Tensor;

use crate::device::{
    Attention, Candidate, Device, FeedForward, Prefix, Residual, Token, count_outputs,
};
use crate::rope::{reorder_rows, reorder_values};
use crate::weights::{self, Weights};
use crate::{MAX_CONTEXT, Result};

/// A [`Transformer`] on any device.
pub(crate) trait Model: Send {
    fn run(&mut self, batch: &[Token]) -> Result<()>;
    fn copy_prefix(&mut self, prefix: Prefix) -> Result<()>;
    fn logits(&mut self, output: usize) -> Result<&[f32]>;
    fn best(&mut self, output: usize, count: usize) -> Result<Vec<Candidate>>;
}

pub(crate) struct Transformer<D: Device> {
    embedding: D::Matrix,
    embedding_scale: f32,
    rope_tables: Vec<D::Vector>,
    layers: Vec<Layer<D>>,
    /// One for each layer.
    caches: Vec<D::Cache>,
    output_norm: D::Vector,
    /// `None` where the embedding serves as the output matrix too.
    output: Option<D::Matrix>,
    device: D,
}

struct Layer<D: Device> {
    attention: Attention<D>,
    rope_table: usize,
    attention_output: D::Matrix,
    after_attention: Residual<D>,
    feed_forward: FeedForward<D>,
    /// With a router, `feed_forward` holds many experts.
    router: Option<D::Matrix>,
    after_feed_forward: Residual<D>,
}

impl<D: Device> Model for Transformer<D> {
    fn run(&mut self, batch: &[Token]) -> Result<()> {
        let last_layer = self.layers.len() - 1;
        let layers = self.layers.iter().zip(&mut self.caches).enumerate();

        self.device.run(batch, |device| {
            device.embed(&self.embedding, self.embedding_scale);
            for (index, (layer, cache)) in layers {
                device.attend(&layer.attention, &self.rope_tables[layer.rope_table], cache);
                // The caches are complete, and the rest matters only to tokens that get logits.
                if index == last_layer && count_outputs(batch) == 0 {
                    return;
                }
                device.add_attended(&layer.attention_output, &layer.after_attention);
                if index == last_layer {
                    device.keep_outputs();
                }

                let residual = &layer.after_feed_forward;
                match &layer.router {
                    Some(router) => device.add_experts(router, &layer.feed_forward, residual),
                    None => device.add_feed_forward(&layer.feed_forward, residual),
                }
            }
            let output = self.output.as_ref().unwrap_or(&self.embedding);
            device.project_logits(&self.output_norm, output);
        })
    }

    fn copy_prefix(&mut self, prefix: Prefix) -> Result<()> {
        self.device.copy_prefix(&mut self.caches, prefix)
    }

    fn logits(&mut self, output: usize) -> Result<&[f32]> {
        self.device.logits(output)
    }

    fn best(&mut self, output: usize, count: usize) -> Result<Vec<Candidate>> {
        self.device.best(output, count)
    }
}

impl<D: Device> Transformer<D> {
    pub fn load(mut device: D, weights: &Weights, context: usize) -> Result<Self> {
        let mut layers = Vec::new();
        let mut caches = Vec::new();
        for layer in &weights.layers {
            layers.push(Layer::load(&mut device, layer, weights)?);
            caches.push(device.cache()?);
        }

        let mut rope_tables = Vec::new();
        for rotation in &weights.rotations {
            rope_tables.push(device.vector(rotation.table(context))?);
        }

        // Scaling the last norm's gains scales the logits.
        let mut output_norm = weights.output_norm.to_f32();
        for gain in &mut output_norm {
            *gain *= weights.settings.logit_scale;
        }

        Ok(Self {
            embedding: device.matrix(&weights.embedding)?,
            embedding_scale: weights.settings.embedding_scale,
            rope_tables,
            layers,
            caches,
            output_norm: device.vector(output_norm)?,
            output: load_some(weights.output.as_ref(), |it| device.matrix(it))?,
            device,
        })
    }
}

impl<D: Device> Layer<D> {
    fn load(device: &mut D, layer: &weights::Layer, weights: &Weights) -> Result<Self> {
        let residual = |device: &mut D, norm: &Option<Tensor>| -> Result<_> {
            Ok(Residual {
                norm: load_some(norm.as_ref(), |it| device.vector(it.to_f32()))?,
                scale: weights.settings.residual_scale,
            })
        };

        Ok(Self {
            attention: load_attention(device, layer, weights)?,
            rope_table: layer.window.is_some().into(),
            attention_output: device.matrix(&layer.attention_output)?,
            after_attention: residual(device, &layer.post_attention_norm)?,
            feed_forward: FeedForward {
                norm: device.vector(layer.feed_forward_norm.to_f32())?,
                gate_up: device.gate_up(&layer.gate_up)?,
                activation: weights.shape.architecture.definition().activation,
                down: device.matrix(&layer.down)?,
            },
            router: load_some(layer.router.as_ref(), |it| device.matrix(it))?,
            after_feed_forward: residual(device, &layer.post_feed_forward_norm)?,
        })
    }
}

/// Reorders whatever makes queries and keys, so that RoPE's pairs are adjacent.
fn load_attention<D: Device>(
    device: &mut D,
    layer: &weights::Layer,
    weights: &Weights,
) -> Result<Attention<D>> {
    let Weights {
        shape, settings, ..
    } = weights;
    let pairs = shape.architecture.definition().pairs;
    let order = settings.rope.adjacent_order(pairs, shape.head_size);
    let reordered = |vector: &Tensor| reorder_values(&vector.to_f32(), &order);

    let [query, key, value] = &layer.qkv;
    let qkv = [
        reorder_rows(query, &order),
        reorder_rows(key, &order),
        value.clone(),
    ];
    let bias = load_some(layer.biases.as_ref(), |[query, key, value]| {
        device.vector([reordered(query), reordered(key), value.to_f32()].concat())
    })?;
    let head_norms = load_some(layer.head_norms.as_ref(), |norms| {
        device.vector(norms.each_ref().map(reordered).concat())
    })?;

    Ok(Attention {
        norm: device.vector(layer.attention_norm.to_f32())?,
        qkv: device.qkv(&qkv)?,
        bias,
        head_norms,
        scale: settings.attention_scale,
        window: layer.window.unwrap_or(MAX_CONTEXT).min(MAX_CONTEXT),
    })
}

fn load_some<T, U>(part: Option<T>, load: impl FnOnce(T) -> Result<U>) -> Result<Option<U>> {
    part.map(load).transpose()
}
