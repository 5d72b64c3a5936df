//! A model's dimensions, read from its metadata and checked before anything is allocated.

use gguf::{GROUP, Gguf};

use crate::{Error, Result};

/// The longest context that can be asked for, in tokens.
pub const MAX_CONTEXT: usize = 1 << 20;
const MAX_DIMENSION: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shape {
    pub layers: usize,
    /// The width of the residual stream. Like `hidden` and `head_size`, a multiple of 32.
    pub width: usize,
    /// The width of the feed-forward block.
    pub hidden: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub vocabulary: usize,
    /// The context that the model was trained for.
    pub trained_context: usize,
    pub norm_epsilon: f32,
}

impl Shape {
    pub fn read(file: &Gguf) -> Result<Self> {
        check_architecture(file)?;

        let width = dimension(file, "llama.embedding_length", None, GROUP)?;
        let heads = dimension(file, "llama.attention.head_count", None, 1)?;
        let embedding = file.tensors().get("token_embd.weight");
        let shape = Self {
            layers: dimension(file, "llama.block_count", None, 1)?,
            width,
            hidden: dimension(file, "llama.feed_forward_length", None, GROUP)?,
            heads,
            kv_heads: dimension(file, "llama.attention.head_count_kv", Some(heads), 1)?,
            head_size: dimension(
                file,
                "llama.attention.key_length",
                Some(width / heads),
                GROUP,
            )?,
            vocabulary: embedding.map_or(0, |table| table.rows),
            trained_context: file.require("llama.context_length")?,
            norm_epsilon: file.require("llama.attention.layer_norm_rms_epsilon")?,
        };
        shape.check()?;
        Ok(shape)
    }

    fn check(&self) -> Result<()> {
        if !self.heads.is_multiple_of(self.kv_heads) {
            return refuse(format!(
                "{} attention heads cannot share {} key heads evenly",
                self.heads, self.kv_heads
            ));
        }
        if self.vocabulary == 0 {
            return refuse("the model lacks the tensor token_embd.weight");
        }
        if !(0.0..1.0).contains(&self.norm_epsilon) {
            return refuse(format!(
                "the model's norm epsilon of {} is not between 0 and 1",
                self.norm_epsilon
            ));
        }
        Ok(())
    }

    /// How many query heads share each key head.
    pub(crate) fn heads_per_kv_head(&self) -> usize {
        self.heads / self.kv_heads
    }

    pub fn query_width(&self) -> usize {
        self.heads * self.head_size
    }

    pub fn kv_width(&self) -> usize {
        self.kv_heads * self.head_size
    }
}

fn refuse<T>(message: impl Into<String>) -> Result<T> {
    Err(Error::Model(message.into()))
}

/// Accepts a dense llama model in a single file.
fn check_architecture(file: &Gguf) -> Result<()> {
    let architecture: &str = file.require("general.architecture")?;
    if architecture != "llama" {
        return refuse(format!(
            "the architecture {architecture:?} is not supported; use a \"llama\" model"
        ));
    }

    let experts: usize = file.get("llama.expert_count")?.unwrap_or(0);
    if experts > 0 {
        return refuse("mixture-of-experts models are not supported; use a dense one");
    }

    let files: usize = file.get("split.count")?.unwrap_or(1);
    if files > 1 {
        return refuse(
            "the model is split over several files; join them with `llama-gguf-split --merge`",
        );
    }
    Ok(())
}

/// The value of `key`, which must be a multiple of `step`. Without a default, the key is required.
fn dimension(file: &Gguf, key: &str, default: Option<usize>, step: usize) -> Result<usize> {
    let value = match default {
        Some(default) => file.get(key)?.unwrap_or(default),
        None => file.require(key)?,
    };

    let is_supported = (1..=MAX_DIMENSION).contains(&value) && value.is_multiple_of(step);
    if !is_supported {
        return refuse(format!(
            "the model's {key} is {value}; \
             this runtime supports values from {step} to {MAX_DIMENSION} in steps of {step}"
        ));
    }
    Ok(value)
}
