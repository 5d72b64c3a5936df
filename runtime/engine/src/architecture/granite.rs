//! Granite 3's mixtures of experts.

use super::llama::{self, LLAMA};
use super::{Definition, Keys, Settings};
use crate::{Error, Result, Shape};

pub(super) const GRANITE_MOE: Definition = Definition {
    name: "granitemoe",
    expert_width_key: Some("feed_forward_length"),
    read_settings,
    ..LLAMA
};

fn read_settings(keys: Keys, shape: &Shape) -> Result<Settings> {
    // Despite its name, this key says whether the model uses RoPE at all.
    if keys.get("rope.scaling.finetuned")? == Some(false) {
        return Err(Error::Model(
            "Granite models without RoPE are not supported".into(),
        ));
    }

    let plain = llama::read_settings(keys, shape)?;
    let attention_scale = keys.factor("attention.scale")?;
    Ok(Settings {
        embedding_scale: keys.factor("embedding_scale")?.unwrap_or(1.0),
        attention_scale: attention_scale.unwrap_or(plain.attention_scale),
        residual_scale: keys.factor("residual_scale")?.unwrap_or(1.0),
        logit_scale: keys.factor("logit_scale")?.map_or(1.0, f32::recip),
        ..plain
    })
}
