//! Qwen 2 and 2.5, Qwen 3, and Qwen 3's mixtures of experts.

use super::llama::{self, LLAMA};
use super::{Definition, Keys, Settings};
use crate::rope::Pairs;
use crate::{Error, Result, Shape};

pub(super) const QWEN2: Definition = Definition {
    name: "qwen2",
    pairs: Pairs::Halves,
    has_biases: true,
    ..LLAMA
};

pub(super) const QWEN3: Definition = Definition {
    name: "qwen3",
    pairs: Pairs::Halves,
    has_head_norms: true,
    ..LLAMA
};

pub(super) const QWEN3_MOE: Definition = Definition {
    name: "qwen3moe",
    expert_width_key: Some("expert_feed_forward_length"),
    read_settings: read_mixture_settings,
    ..QWEN3
};

fn read_mixture_settings(keys: Keys, shape: &Shape) -> Result<Settings> {
    // Only Ollama writes this key.
    if keys.get("norm_top_k_prob")? == Some(false) {
        return Err(Error::Model(
            "experts whose weights do not add up to 1 are not supported".into(),
        ));
    }
    llama::read_settings(keys, shape)
}
