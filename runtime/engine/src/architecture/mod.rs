//! How the families of models differ. Each has a file here, and all share one forward pass.

mod gemma3;
mod granite;
mod llama;
mod qwen;

use gguf::{FromValue, Gguf};

use crate::rope::{Pairs, Rope};
use crate::{Error, Result, Shape};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Architecture {
    Llama,
    Qwen2,
    Qwen3,
    Qwen3Moe,
    Gemma3,
    GraniteMoe,
}

impl Architecture {
    pub const ALL: [Self; 6] = [
        Self::Llama,
        Self::Qwen2,
        Self::Qwen3,
        Self::Qwen3Moe,
        Self::Gemma3,
        Self::GraniteMoe,
    ];

    pub(crate) fn definition(self) -> &'static Definition {
        match self {
            Self::Llama => &llama::LLAMA,
            Self::Qwen2 => &qwen::QWEN2,
            Self::Qwen3 => &qwen::QWEN3,
            Self::Qwen3Moe => &qwen::QWEN3_MOE,
            Self::Gemma3 => &gemma3::GEMMA3,
            Self::GraniteMoe => &granite::GRANITE_MOE,
        }
    }

    /// Its value of `general.architecture`.
    pub fn name(self) -> &'static str {
        self.definition().name
    }

    pub(crate) fn read(file: &Gguf) -> Result<Self> {
        let name: &str = file.require("general.architecture")?;
        let found = Self::ALL.into_iter().find(|known| known.name() == name);
        found.ok_or_else(|| {
            let known = Self::ALL.map(Self::name).join(", ");
            Error::Model(format!(
                "the architecture {name:?} is not supported; use one of {known}"
            ))
        })
    }
}

/// What all models of an architecture have in common.
pub(crate) struct Definition {
    pub name: &'static str,
    pub pairs: Pairs,
    pub activation: Activation,
    /// A bias for each of query, key and value.
    pub has_biases: bool,
    /// A norm for each query head and key head, ahead of RoPE.
    pub has_head_norms: bool,
    /// A norm for whatever joins the stream.
    pub has_post_norms: bool,
    /// The key that holds the width of an expert, in a mixture of experts.
    pub expert_width_key: Option<&'static str>,
    /// For files that do not state it.
    pub norm_epsilon: Option<f32>,
    pub read_settings: fn(Keys, &Shape) -> Result<Settings>,
}

/// The numbers that one model's metadata chooses, beyond its [`Shape`].
pub(crate) struct Settings {
    pub embedding_scale: f32,
    /// Multiplies the products of queries and keys.
    pub attention_scale: f32,
    /// Multiplies whatever joins the stream.
    pub residual_scale: f32,
    pub logit_scale: f32,
    /// Logits become `cap × tanh(logit / cap)`.
    pub logit_cap: Option<f32>,
    pub rope: Rope,
    pub sliding: Option<Sliding>,
}

/// Attention that sees only the latest positions.
pub(crate) struct Sliding {
    pub window: usize,
    pub rope: Rope,
    /// Whether each layer slides.
    pub layers: Vec<bool>,
}

/// The function of the gate in a feed-forward block.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Activation {
    Silu,
    /// In its usual approximation by tanh.
    Gelu,
}

impl Activation {
    /// Both functions are `x × sigmoid(x × (a + b × x²))`. These are `a` and `b`.
    pub fn coefficients(self) -> [f32; 2] {
        match self {
            Self::Silu => [1.0, 0.0],
            Self::Gelu => {
                let linear = (8.0 / std::f32::consts::PI).sqrt();
                [linear, linear * 0.044715]
            }
        }
    }
}

/// The metadata whose keys start with the architecture's name.
#[derive(Clone, Copy)]
pub(crate) struct Keys<'a> {
    pub file: &'a Gguf,
    pub architecture: Architecture,
}

impl<'a> Keys<'a> {
    pub fn full_name(self, key: &str) -> String {
        format!("{}.{key}", self.architecture.name())
    }

    pub fn get<T: FromValue<'a>>(self, key: &str) -> Result<Option<T>> {
        Ok(self.file.get(&self.full_name(key))?)
    }

    pub fn require<T: FromValue<'a>>(self, key: &str) -> Result<T> {
        Ok(self.file.require(&self.full_name(key))?)
    }

    /// Without a default, the key is required.
    pub fn get_or<T: FromValue<'a>>(self, key: &str, default: Option<T>) -> Result<T> {
        match default {
            Some(default) => Ok(self.get(key)?.unwrap_or(default)),
            None => self.require(key),
        }
    }

    /// A positive number. Files write 0 for one that is absent.
    pub fn factor(self, key: &str) -> Result<Option<f32>> {
        match self.get::<f32>(key)? {
            None | Some(0.0) => Ok(None),
            Some(factor) if factor > 0.0 && factor.is_finite() => Ok(Some(factor)),
            Some(factor) => Err(Error::Model(format!(
                "the model's {} is {factor}, which is not a positive number",
                self.full_name(key)
            ))),
        }
    }
}
