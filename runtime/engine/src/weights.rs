//! A model as its file describes it: a list of layers, whose tensors are found by name and checked
//! against the model's shape.

use std::collections::BTreeMap;

use gguf::{Gguf, Tensor};

use crate::architecture::{Definition, Keys, Settings};
use crate::rope::Rotation;
use crate::{Error, Result, Shape};

/// Ollama keeps a model's image encoder in the same file, under these names.
const VISION_PREFIXES: [&str; 2] = ["v.", "mm."];

pub(crate) struct Weights {
    pub shape: Shape,
    pub settings: Settings,
    pub embedding: Tensor,
    pub layers: Vec<Layer>,
    pub output_norm: Tensor,
    /// `None` where the embedding serves as the output matrix too.
    pub output: Option<Tensor>,
    /// RoPE in global layers, and then in sliding ones if there are any.
    pub rotations: Vec<Rotation>,
}

pub(crate) struct Layer {
    pub attention_norm: Tensor,
    pub qkv: [Tensor; 3],
    pub biases: Option<[Tensor; 3]>,
    /// Of the query and of the key.
    pub head_norms: Option<[Tensor; 2]>,
    /// How many positions a query sees, if not all.
    pub window: Option<usize>,
    pub attention_output: Tensor,
    pub post_attention_norm: Option<Tensor>,
    pub feed_forward_norm: Tensor,
    /// With a router, `gate_up` and `down` hold each expert's rows in turn.
    pub router: Option<Tensor>,
    pub gate_up: [Tensor; 2],
    pub down: Tensor,
    pub post_feed_forward_norm: Option<Tensor>,
}

/// A tensor that a model of some shape must have.
pub(crate) struct Expected {
    pub name: String,
    pub columns: usize,
    pub rows: usize,
}

/// Where a layer's tensors come from: a file, or a generator.
pub(crate) type Source<'a> = &'a mut dyn FnMut(Expected) -> Result<Tensor>;

impl Weights {
    pub fn read(file: &Gguf) -> Result<Self> {
        let shape = Shape::read(file)?;
        let architecture = shape.architecture;
        let keys = Keys { file, architecture };
        let settings = (architecture.definition().read_settings)(keys, &shape)?;

        let mut unused = Unused::new(file);
        let mut layers = Vec::new();
        for index in 0..shape.layers {
            let mut layer = Layer::new(index, &shape, &mut |tensor| unused.require(tensor))?;
            let sliding = settings.sliding.as_ref();
            layer.window = sliding.and_then(|it| it.layers[index].then_some(it.window));
            layers.push(layer);
        }

        let weight = Expected::weight;
        let weights = Self {
            shape,
            embedding: unused.require(weight("token_embd", shape.width, shape.vocabulary))?,
            layers,
            output_norm: unused.require(weight("output_norm", shape.width, 1))?,
            output: unused.take(&weight("output", shape.width, shape.vocabulary))?,
            rotations: read_rotations(&settings, &shape, &mut unused)?,
            settings,
        };

        // Running without a tensor, a bias say, would give wrong answers in silence.
        match unused.0.keys().next() {
            Some(name) => Err(Error::Model(format!(
                "the model has the tensor {name:?}, which is not supported"
            ))),
            None => Ok(weights),
        }
    }

    /// Every matrix, in the groups that a back end may join into one.
    pub fn matrices(&self) -> Vec<&[Tensor]> {
        let alone = std::slice::from_ref;
        let mut matrices = vec![alone(&self.embedding)];
        matrices.extend(self.output.as_ref().map(alone));
        for layer in &self.layers {
            matrices.extend(layer.qkv.iter().map(alone));
            matrices.extend(layer.router.as_ref().map(alone));
            matrices.extend([&layer.attention_output, &layer.down].map(alone));
            matrices.push(&layer.gate_up);
        }
        matrices
    }
}

impl Layer {
    /// Takes the tensors that layer `index` has in the shape's architecture.
    pub fn new(index: usize, shape: &Shape, source: Source) -> Result<Self> {
        let &Shape { width, hidden, .. } = shape;
        let definition: &Definition = shape.architecture.definition();
        let mut names = LayerNames { index, source };

        let queries = shape.query_width();
        let keys = shape.kv_width();
        let is_mixture = shape.experts > 0;
        let suffix = if is_mixture { "_exps" } else { "" };
        let copies = shape.experts.max(1);

        let mut layer = Self {
            attention_norm: names.weight("attn_norm", width, 1)?,
            qkv: [
                names.weight("attn_q", width, queries)?,
                names.weight("attn_k", width, keys)?,
                names.weight("attn_v", width, keys)?,
            ],
            attention_output: names.weight("attn_output", queries, width)?,
            feed_forward_norm: names.weight("ffn_norm", width, 1)?,
            gate_up: [
                names.weight(&format!("ffn_gate{suffix}"), width, copies * hidden)?,
                names.weight(&format!("ffn_up{suffix}"), width, copies * hidden)?,
            ],
            down: names.weight(&format!("ffn_down{suffix}"), hidden, copies * width)?,
            biases: None,
            head_norms: None,
            window: None,
            post_attention_norm: None,
            router: None,
            post_feed_forward_norm: None,
        };

        if definition.has_biases {
            layer.biases = Some([
                names.bias("attn_q", queries)?,
                names.bias("attn_k", keys)?,
                names.bias("attn_v", keys)?,
            ]);
        }
        if definition.has_head_norms {
            layer.head_norms = Some([
                names.weight("attn_q_norm", shape.head_size, 1)?,
                names.weight("attn_k_norm", shape.head_size, 1)?,
            ]);
        }
        if definition.has_post_norms {
            layer.post_attention_norm = Some(names.weight("post_attention_norm", width, 1)?);
            layer.post_feed_forward_norm = Some(names.weight("post_ffw_norm", width, 1)?);
        }
        if is_mixture {
            layer.router = Some(names.weight("ffn_gate_inp", width, shape.experts)?);
        }
        Ok(layer)
    }
}

/// Asks a source for the tensors of one layer.
struct LayerNames<'a> {
    index: usize,
    source: Source<'a>,
}

impl LayerNames<'_> {
    fn weight(&mut self, name: &str, columns: usize, rows: usize) -> Result<Tensor> {
        let name = format!("blk.{}.{name}", self.index);
        (self.source)(Expected::weight(&name, columns, rows))
    }

    fn bias(&mut self, name: &str, columns: usize) -> Result<Tensor> {
        (self.source)(Expected {
            name: format!("blk.{}.{name}.bias", self.index),
            columns,
            rows: 1,
        })
    }
}

impl Expected {
    pub fn weight(name: &str, columns: usize, rows: usize) -> Self {
        Self {
            name: format!("{name}.weight"),
            columns,
            rows,
        }
    }
}

fn read_rotations(
    settings: &Settings,
    shape: &Shape,
    unused: &mut Unused,
) -> Result<Vec<Rotation>> {
    let pairs = settings.rope.rotated / 2;
    let factors = unused.take(&Expected::weight("rope_freqs", pairs, 1))?;
    let factors = factors.as_ref().map(Tensor::to_f32);

    let mut ropes = vec![settings.rope];
    ropes.extend(settings.sliding.as_ref().map(|sliding| sliding.rope));
    ropes
        .into_iter()
        .map(|rope| rope.rotation(shape.head_size, factors.as_deref()))
        .collect()
}

/// The file's tensors that have not been given a place in the model yet.
struct Unused(BTreeMap<String, Tensor>);

impl Unused {
    fn new(file: &Gguf) -> Self {
        let is_vision = |name: &str| VISION_PREFIXES.iter().any(|start| name.starts_with(start));
        let mut tensors = file.tensors().clone();
        tensors.retain(|name, _| !is_vision(name));
        Self(tensors)
    }

    fn take(&mut self, expected: &Expected) -> Result<Option<Tensor>> {
        let Expected {
            name,
            columns,
            rows,
        } = expected;
        let Some(tensor) = self.0.remove(name) else {
            return Ok(None);
        };
        if tensor.columns != *columns || tensor.rows != *rows {
            return Err(Error::Model(format!(
                "the tensor {name} is {} by {}, \
                 but the model's metadata implies {columns} by {rows}",
                tensor.columns, tensor.rows
            )));
        }
        Ok(Some(tensor))
    }

    fn require(&mut self, expected: Expected) -> Result<Tensor> {
        self.take(&expected)?
            .ok_or_else(|| Error::Model(format!("the model lacks the tensor {}", expected.name)))
    }
}
