//! A model's tensors, found by name and checked against its shape.

use std::collections::BTreeMap;

use gguf::{Gguf, Tensor};

use crate::{Error, Result, Shape};

const DEFAULT_ROPE_BASE: f32 = 10_000.0;

pub(crate) struct Weights {
    pub embedding: Tensor,
    pub layers: Vec<Layer>,
    pub output_norm: Tensor,
    /// `None` where the embedding serves as the output matrix too.
    pub output: Option<Tensor>,
    /// Radians per position, for each pair of values in a head.
    pub rope_frequencies: Vec<f64>,
}

pub(crate) struct Layer {
    pub attention_norm: Tensor,
    pub qkv: [Tensor; 3],
    pub attention_output: Tensor,
    pub feed_forward_norm: Tensor,
    pub gate_up: [Tensor; 2],
    pub down: Tensor,
}

impl Weights {
    pub fn read(file: &Gguf, shape: &Shape) -> Result<Self> {
        let mut unused = Unused(file.tensors().clone());
        let mut layers = Vec::new();
        for index in 0..shape.layers {
            layers.push(Layer::read(index, shape, &mut unused)?);
        }
        let weights = Self {
            embedding: unused.require("token_embd", shape.width, shape.vocabulary)?,
            layers,
            output_norm: unused.require("output_norm", shape.width, 1)?,
            output: unused.take("output", shape.width, shape.vocabulary)?,
            rope_frequencies: rope_frequencies(file, shape, &mut unused)?,
        };

        // Running without a tensor, a bias say, would give wrong answers in silence.
        match unused.0.keys().next() {
            Some(name) => Err(Error::Model(format!(
                "the model has the tensor {name:?}, which is not supported"
            ))),
            None => Ok(weights),
        }
    }

    /// The cosine and sine of each pair's angle: `[position][head_size / 2][2]`.
    pub fn rope_table(&self, context: usize) -> Vec<f32> {
        let mut table = Vec::with_capacity(context * self.rope_frequencies.len() * 2);
        for position in 0..context {
            for frequency in &self.rope_frequencies {
                let angle = frequency * position as f64;
                table.push(angle.cos() as f32);
                table.push(angle.sin() as f32);
            }
        }
        table
    }
}

impl Layer {
    fn read(index: usize, shape: &Shape, unused: &mut Unused) -> Result<Self> {
        let &Shape { width, hidden, .. } = shape;
        let mut take =
            |name, columns, rows| unused.require(&format!("blk.{index}.{name}"), columns, rows);

        Ok(Self {
            attention_norm: take("attn_norm", width, 1)?,
            qkv: [
                take("attn_q", width, shape.query_width())?,
                take("attn_k", width, shape.kv_width())?,
                take("attn_v", width, shape.kv_width())?,
            ],
            attention_output: take("attn_output", shape.query_width(), width)?,
            feed_forward_norm: take("ffn_norm", width, 1)?,
            gate_up: [
                take("ffn_gate", width, hidden)?,
                take("ffn_up", width, hidden)?,
            ],
            down: take("ffn_down", hidden, width)?,
        })
    }
}

fn rope_frequencies(file: &Gguf, shape: &Shape, unused: &mut Unused) -> Result<Vec<f64>> {
    let base: f32 = file
        .get("llama.rope.freq_base")?
        .unwrap_or(DEFAULT_ROPE_BASE);
    let rotated: usize = file
        .get("llama.rope.dimension_count")?
        .unwrap_or(shape.head_size);
    let stretch = rope_stretch(file)?;
    // Llama 3 stretches each frequency by a factor of its own.
    let factors = unused.take("rope_freqs", rotated / 2, 1)?;
    let factors = factors.as_ref().map(Tensor::to_f32);

    // Pairs beyond the rotated dimensions do not turn.
    let mut frequencies = vec![0.0; shape.head_size / 2];
    for (pair, frequency) in frequencies.iter_mut().enumerate().take(rotated / 2) {
        let factor = factors.as_ref().map_or(1.0, |factors| factors[pair]);
        let exponent = -2.0 * pair as f64 / rotated as f64;
        *frequency = f64::from(base).powf(exponent) / f64::from(stretch * factor);
    }

    let is_valid = rotated <= shape.head_size
        && rotated.is_multiple_of(2)
        && frequencies.iter().all(|frequency| frequency.is_finite());
    if !is_valid {
        return Err(Error::Model(format!(
            "the model's RoPE settings (base {base}, {rotated} dimensions) are invalid"
        )));
    }
    Ok(frequencies)
}

/// What linear RoPE scaling divides every frequency by.
fn rope_stretch(file: &Gguf) -> Result<f32> {
    let factor: Option<f32> = file.get("llama.rope.scaling.factor")?;
    let legacy_factor = file.get("llama.rope.scale_linear")?;

    match file.get("llama.rope.scaling.type")?.unwrap_or("linear") {
        "none" => Ok(1.0),
        "linear" => match factor.or(legacy_factor) {
            None | Some(0.0) => Ok(1.0),
            Some(factor) => Ok(factor),
        },
        other => Err(Error::Model(format!(
            "RoPE scaling of type {other:?} is not supported"
        ))),
    }
}

/// The file's tensors that have not been given a place in the model yet.
struct Unused(BTreeMap<String, Tensor>);

impl Unused {
    fn take(&mut self, name: &str, columns: usize, rows: usize) -> Result<Option<Tensor>> {
        let Some(tensor) = self.0.remove(&format!("{name}.weight")) else {
            return Ok(None);
        };
        if tensor.columns != columns || tensor.rows != rows {
            return Err(Error::Model(format!(
                "the tensor {name}.weight is {} by {}, \
                 but the model's metadata implies {columns} by {rows}",
                tensor.columns, tensor.rows
            )));
        }
        Ok(Some(tensor))
    }

    fn require(&mut self, name: &str, columns: usize, rows: usize) -> Result<Tensor> {
        self.take(name, columns, rows)?
            .ok_or_else(|| Error::Model(format!("the model lacks the tensor {name}.weight")))
    }
}
