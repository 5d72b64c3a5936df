//! Gemma 3's text model. Ollama's files name some keys differently from llama.cpp's, and leave
//! others out.

use super::llama::{self, LLAMA};
use super::{Activation, Definition, Keys, Settings, Sliding};
use crate::rope::{Pairs, Rope};
use crate::{Error, Result, Shape};

pub(super) const GEMMA3: Definition = Definition {
    name: "gemma3",
    pairs: Pairs::Halves,
    activation: Activation::Gelu,
    has_head_norms: true,
    has_post_norms: true,
    norm_epsilon: Some(1e-6),
    read_settings,
    ..LLAMA
};

/// No key holds the scale of attention, which only this size takes from the width.
const LAYERS_OF_27B: usize = 62;
/// Ollama's files of this size state a cap on the logits that the model does not have.
const LAYERS_OF_1B: usize = 26;
/// The larger sizes stretch their global layers' RoPE. Ollama's files do not say so, and its first
/// ones state too short a context.
const LAYERS_OF_STRETCHED_SIZES: [usize; 3] = [34, 48, LAYERS_OF_27B];
const LONG_CONTEXT: usize = 131_072;
const LONG_CONTEXT_STRETCH: f32 = 8.0;
const GLOBAL_BASE: f32 = 1_000_000.0;
const LOCAL_BASE: f32 = 10_000.0;
/// The last of every six layers is global.
const PERIOD: usize = 6;

fn read_settings(keys: Keys, shape: &Shape) -> Result<Settings> {
    let mut settings = llama::read_settings(keys, shape)?;
    settings.embedding_scale = (shape.width as f32).sqrt();
    if shape.layers != LAYERS_OF_1B {
        settings.logit_cap = keys.factor("final_logit_softcapping")?;
    }
    if shape.layers == LAYERS_OF_27B {
        settings.attention_scale = ((shape.width / shape.heads) as f32).sqrt().recip();
    }

    let base = keys.get("rope.freq_base")?;
    let ollama_base = keys.get("rope.global.freq_base")?;
    settings.rope.base = base.or(ollama_base).unwrap_or(GLOBAL_BASE);
    let states_scaling = keys.get::<&str>("rope.scaling.type")?.is_some()
        || keys.factor("rope.scaling.factor")?.is_some();
    let is_stretched =
        shape.trained_context >= LONG_CONTEXT || LAYERS_OF_STRETCHED_SIZES.contains(&shape.layers);
    if is_stretched && !states_scaling {
        settings.rope.stretch = LONG_CONTEXT_STRETCH;
    }

    if let Some(window @ 1..) = keys.get("attention.sliding_window")? {
        let base = keys.get("rope.freq_base_swa")?;
        let ollama_base = keys.get("rope.local.freq_base")?;
        let rope = Rope {
            base: base.or(ollama_base).unwrap_or(LOCAL_BASE),
            stretch: 1.0,
            yarn: None,
            ..settings.rope
        };
        settings.sliding = Some(Sliding {
            window,
            rope,
            layers: sliding_layers(keys, shape)?,
        });
    }
    Ok(settings)
}

/// Ollama writes a flag for each layer, and llama.cpp a period.
fn sliding_layers(keys: Keys, shape: &Shape) -> Result<Vec<bool>> {
    const KEY: &str = "attention.sliding_window_pattern";
    if let Ok(Some(flags)) = keys.get::<Vec<bool>>(KEY) {
        if flags.len() != shape.layers {
            let key = keys.full_name(KEY);
            return Err(Error::Model(format!(
                "the model's {key} does not have one entry for each layer"
            )));
        }
        return Ok(flags);
    }

    let period = keys.get(KEY)?.unwrap_or(PERIOD);
    let slides = |number: usize| !number.is_multiple_of(period);
    Ok((1..=shape.layers).map(slides).collect())
}
