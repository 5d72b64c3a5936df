//! Llama, and the many models that copy it. The other architectures say how they differ from it.

use super::{Activation, Definition, Keys, Settings};
use crate::rope::{Pairs, Rope};
use crate::{Result, Shape};

pub(super) const LLAMA: Definition = Definition {
    name: "llama",
    pairs: Pairs::Adjacent,
    activation: Activation::Silu,
    has_biases: false,
    has_head_norms: false,
    has_post_norms: false,
    expert_width_key: None,
    norm_epsilon: None,
    read_settings,
};

pub(super) fn read_settings(keys: Keys, shape: &Shape) -> Result<Settings> {
    Ok(Settings {
        embedding_scale: 1.0,
        attention_scale: (shape.head_size as f32).sqrt().recip(),
        residual_scale: 1.0,
        logit_scale: 1.0,
        logit_cap: None,
        rope: Rope::read(keys, shape)?,
        sliding: None,
    })
}
