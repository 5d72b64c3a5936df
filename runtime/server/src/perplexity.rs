//! `--perplexity`, by llama-perplexity's method: the text is cut into chunks, and the second half
//! of each is scored.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use engine::Engine;

use crate::flags::Flags;
use crate::tokenizer::{Encoding, Tokenizer};
use crate::{devices, statistics};

const DEFAULT_CHUNK_SIZE: usize = 512;
const MIN_CHUNK_SIZE: usize = 4;

pub fn run(flags: &Flags, path: &Path) -> Result<()> {
    let text = read_text(path)?;
    let file = flags.open_model()?;
    let tokenizer = Tokenizer::read(&file)?;
    let mut tokens = tokenizer.encode(&text, Encoding::PLAIN_TEXT)?;

    let chunk_size = flags.ctx_size.unwrap_or(DEFAULT_CHUNK_SIZE);
    ensure!(
        chunk_size >= MIN_CHUNK_SIZE,
        "--ctx-size must be at least {MIN_CHUNK_SIZE} to measure perplexity"
    );
    ensure!(
        tokens.len() >= chunk_size,
        "{} holds {} tokens, less than one chunk of {chunk_size}; \
         use a longer text or a smaller --ctx-size",
        path.display(),
        tokens.len()
    );

    let mut engine = devices::load(flags, &file, chunk_size, 1)?;
    let mut losses = Vec::new();
    for chunk in tokens.chunks_exact_mut(chunk_size) {
        if let Some(bos) = tokenizer.added_bos() {
            chunk[0] = bos;
        }
        losses.extend(second_half_losses(&mut engine, chunk)?);
    }

    let perplexity = statistics::mean(&losses).exp();
    let count = losses.len();
    let error = perplexity * statistics::deviation(&losses) / (count as f64).sqrt();
    println!("Final estimate: PPL = {perplexity:.4} +/- {error:.5} over {count} tokens");
    Ok(())
}

/// Drops a byte-order mark and carriage returns, so that the score does not depend on the editor.
/// It also drops the last newline, as llama.cpp does.
fn read_text(path: &Path) -> Result<String> {
    let text =
        std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    let mut text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    if text.ends_with('\n') {
        text.pop();
    }
    Ok(text)
}

fn second_half_losses(engine: &mut Engine, chunk: &[u32]) -> Result<Vec<f64>> {
    let (history, scored) = chunk.split_at(chunk.len() / 2);
    engine.truncate(0, 0);
    engine.feed(0, history)?;

    // Each token's logits predict the token after it, so those of the last one are not used.
    let mut following = scored[1..].iter();
    let mut losses = Vec::new();
    engine.eval_each(0, scored, |logits| {
        if let Some(&token) = following.next() {
            losses.push(loss(logits, token));
        }
    })?;
    Ok(losses)
}

/// The negative logarithm of the token's probability.
fn loss(logits: &[f32], token: u32) -> f64 {
    let peak = logits.iter().copied().fold(f32::MIN, f32::max);
    let total: f64 = logits
        .iter()
        .map(|logit| f64::from((logit - peak).exp()))
        .sum();
    total.ln() - f64::from(logits[token as usize] - peak)
}
