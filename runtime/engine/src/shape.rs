//! A model's dimensions, read from its metadata and checked before anything is allocated.

use gguf::{GROUP, Gguf};

use crate::architecture::Keys;
use crate::{Architecture, Error, Result};

/// The longest context that can be asked for, in tokens.
pub const MAX_CONTEXT: usize = 1 << 20;
const MAX_DIMENSION: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shape {
    pub architecture: Architecture,
    pub layers: usize,
    /// The width of the residual stream. Like `hidden` and `head_size`, a multiple of 32.
    pub width: usize,
    /// The width of the feed-forward block, or of one expert.
    pub hidden: usize,
    /// In each layer of a mixture of experts. A dense model has 0.
    pub experts: usize,
    /// How many of them a token goes to.
    pub used_experts: usize,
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
        let architecture = Architecture::read(file)?;
        let definition = architecture.definition();
        let keys = Keys { file, architecture };
        check_whole(file)?;

        let width = dimension(keys, "embedding_length", None, GROUP)?;
        let heads = dimension(keys, "attention.head_count", None, 1)?;
        let hidden_key = definition.expert_width_key.unwrap_or("feed_forward_length");
        let (experts, used_experts) = read_experts(keys)?;
        let embedding = file.tensors().get("token_embd.weight");
        // Some of Ollama's files do not state it.
        let gates = file.tensors().get("blk.0.ffn_gate_exps.weight");
        let expert_width = gates.and_then(|gates| gates.rows.checked_div(experts));
        let epsilon_key = "attention.layer_norm_rms_epsilon";

        let shape = Self {
            architecture,
            layers: dimension(keys, "block_count", None, 1)?,
            width,
            hidden: dimension(keys, hidden_key, expert_width, GROUP)?,
            experts,
            used_experts,
            heads,
            kv_heads: dimension(keys, "attention.head_count_kv", Some(heads), 1)?,
            head_size: dimension(keys, "attention.key_length", Some(width / heads), GROUP)?,
            vocabulary: embedding.map_or(0, |table| table.rows),
            trained_context: keys.require("context_length")?,
            norm_epsilon: keys.get_or(epsilon_key, definition.norm_epsilon)?,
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
        if self.used_experts > self.experts {
            return refuse(format!(
                "a token cannot go to {} of {} experts",
                self.used_experts, self.experts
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

/// How many experts a layer has, and how many a token goes to.
fn read_experts(keys: Keys) -> Result<(usize, usize)> {
    if keys.architecture.definition().expert_width_key.is_some() {
        let experts = dimension(keys, "expert_count", None, 1)?;
        return Ok((experts, dimension(keys, "expert_used_count", None, 1)?));
    }

    if keys.get("expert_count")?.unwrap_or(0usize) > 0 {
        return refuse(format!(
            "mixture-of-experts models of the architecture {:?} are not supported",
            keys.architecture.name()
        ));
    }
    Ok((0, 0))
}

fn check_whole(file: &Gguf) -> Result<()> {
    let files: usize = file.get("split.count")?.unwrap_or(1);
    if files > 1 {
        return refuse(
            "the model is split over several files; join them with `llama-gguf-split --merge`",
        );
    }
    Ok(())
}

/// The value of `key`, which must be a multiple of `step`. Without a default, the key is required.
fn dimension(keys: Keys, key: &str, default: Option<usize>, step: usize) -> Result<usize> {
    let value = keys.get_or(key, default)?;
    let is_supported = (1..=MAX_DIMENSION).contains(&value) && value.is_multiple_of(step);
    if !is_supported {
        let key = keys.full_name(key);
        return refuse(format!(
            "the model's {key} is {value}; \
             this runtime supports values from {step} to {MAX_DIMENSION} in steps of {step}"
        ));
    }
    Ok(value)
}
