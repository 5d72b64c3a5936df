//! A model's dimensions, read from its metadata and checked before anything is allocated.

use gguf::Gguf;

use crate::{Error, Result};

/// The longest context that can be asked for, in tokens.
pub const MAX_CONTEXT: usize = 1 << 20;
const MAX_DIMENSION: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shape {
    pub layers: usize,
    /// Of the residual stream. Like `hidden` and `head_size`, a multiple of 32.
    pub width: usize,
    /// Of the feed-forward block.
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
        let refuse = |message: String| Err(Error::Model(message));
        let architecture: &str = file.require("general.architecture")?;
        if architecture != "llama" {
            return refuse(format!(
                "the architecture {architecture:?} is not supported; use a \"llama\" model"
            ));
        }
        if file
            .get::<usize>("llama.expert_count")?
            .is_some_and(|count| count > 0)
        {
            return refuse("mixture-of-experts models are not supported; use a dense one".into());
        }
        if file
            .get::<usize>("split.count")?
            .is_some_and(|count| count > 1)
        {
            return refuse(
                "the model is split over several files; join them with `llama-gguf-split --merge`"
                    .into(),
            );
        }
        let dimension = |key: &str, default: Option<usize>, multiple: usize| {
            let value = match default {
                Some(default) => file.get(key)?.unwrap_or(default),
                None => file.require(key)?,
            };
            if (1..=MAX_DIMENSION).contains(&value) && value.is_multiple_of(multiple) {
                return Ok(value);
            }
            let range = format!("from {multiple} to {MAX_DIMENSION} in steps of {multiple}");
            Err(Error::Model(format!(
                "the model's {key} is {value}; this runtime supports values {range}"
            )))
        };
        let width = dimension("llama.embedding_length", None, 32)?;
        let heads = dimension("llama.attention.head_count", None, 1)?;
        let shape = Self {
            layers: dimension("llama.block_count", None, 1)?,
            width,
            hidden: dimension("llama.feed_forward_length", None, 32)?,
            heads,
            kv_heads: dimension("llama.attention.head_count_kv", Some(heads), 1)?,
            head_size: dimension("llama.attention.key_length", Some(width / heads), 32)?,
            vocabulary: file
                .tensors()
                .get("token_embd.weight")
                .map_or(0, |table| table.rows),
            trained_context: file.require("llama.context_length")?,
            norm_epsilon: file.require("llama.attention.layer_norm_rms_epsilon")?,
        };
        if !heads.is_multiple_of(shape.kv_heads) {
            return refuse(format!(
                "{heads} attention heads cannot share {} key heads evenly",
                shape.kv_heads
            ));
        }
        if shape.vocabulary == 0 {
            return refuse("the model lacks the tensor token_embd.weight".into());
        }
        if !(0.0..1.0).contains(&shape.norm_epsilon) {
            return refuse(format!(
                "the model's norm epsilon of {} is not between 0 and 1",
                shape.norm_epsilon
            ));
        }
        Ok(shape)
    }

    pub fn query_width(&self) -> usize {
        self.heads * self.head_size
    }

    pub fn kv_width(&self) -> usize {
        self.kv_heads * self.head_size
    }
}
