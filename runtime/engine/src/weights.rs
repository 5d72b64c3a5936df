//! A model's tensors, found by name and checked against its shape.

use std::collections::BTreeMap;

use gguf::{Gguf, Tensor};

use crate::{Error, Result, Shape};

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
        let &Shape {
            width,
            hidden,
            vocabulary,
            ..
        } = shape;
        let mut unused = Unused(file.tensors().clone());
        let mut layers = Vec::new();
        for index in 0..shape.layers {
            let mut take =
                |name, columns, rows| unused.require(&format!("blk.{index}.{name}"), columns, rows);
            layers.push(Layer {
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
            });
        }
        let weights = Self {
            embedding: unused.require("token_embd", width, vocabulary)?,
            layers,
            output_norm: unused.require("output_norm", width, 1)?,
            output: unused.take("output", width, vocabulary)?,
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
        let angles = (0..context).flat_map(|position| {
            self.rope_frequencies
                .iter()
                .map(move |f| f * position as f64)
        });
        angles
            .flat_map(|angle| [angle.cos() as f32, angle.sin() as f32])
            .collect()
    }
}

fn rope_frequencies(file: &Gguf, shape: &Shape, unused: &mut Unused) -> Result<Vec<f64>> {
    let base: f32 = file.get("llama.rope.freq_base")?.unwrap_or(10_000.0);
    let rotated: usize = file
        .get("llama.rope.dimension_count")?
        .unwrap_or(shape.head_size);
    let factor = file
        .get::<f32>("llama.rope.scaling.factor")?
        .or(file.get("llama.rope.scale_linear")?);
    let stretch = match file.get("llama.rope.scaling.type")?.unwrap_or("linear") {
        "none" => 1.0,
        "linear" => factor.filter(|&factor| factor != 0.0).unwrap_or(1.0),
        other => {
            return Err(Error::Model(format!(
                "RoPE scaling of type {other:?} is not supported"
            )));
        }
    };
    // Llama 3 stretches each frequency by a factor of its own.
    let factors = unused
        .take("rope_freqs", rotated / 2, 1)?
        .map(|tensor| tensor.to_f32());
    let frequency = |pair: usize| {
        let own = factors.as_ref().map_or(1.0, |factors| factors[pair]);
        f64::from(base).powf(-2.0 * pair as f64 / rotated as f64) / f64::from(stretch * own)
    };
    let frequencies: Vec<_> = (0..shape.head_size / 2)
        .map(|pair| {
            if pair < rotated / 2 {
                frequency(pair)
            } else {
                0.0
            }
        })
        .collect();
    if rotated > shape.head_size
        || !rotated.is_multiple_of(2)
        || !frequencies.iter().all(|f| f.is_finite())
    {
        return Err(Error::Model(format!(
            "the model's RoPE settings (base {base}, {rotated} dimensions) are invalid"
        )));
    }
    Ok(frequencies)
}

struct Unused(BTreeMap<String, Tensor>);

impl Unused {
    fn take(&mut self, name: &str, columns: usize, rows: usize) -> Result<Option<Tensor>> {
        match self.0.remove(&format!("{name}.weight")) {
            Some(found) if (found.columns, found.rows) != (columns, rows) => {
                Err(Error::Model(format!(
                    "the tensor {name}.weight is {} by {}, but the model's metadata implies {columns} by {rows}",
                    found.columns, found.rows
                )))
            }
            found => Ok(found),
        }
    }

    fn require(&mut self, name: &str, columns: usize, rows: usize) -> Result<Tensor> {
        self.take(name, columns, rows)?
            .ok_or_else(|| Error::Model(format!("the model lacks the tensor {name}.weight")))
    }
}
