//! `--perplexity`: llama-perplexity's method. The text is cut into chunks, and the second half of each is scored.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::bench::mean_and_deviation;
use crate::devices;
use crate::flags::Flags;
use crate::tokenizer::{Encoding, Tokenizer};

pub fn run(flags: &Flags, path: &Path) -> Result<()> {
    let text =
        std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    // Line endings and a byte-order mark are the editor's, not the text's. llama.cpp also drops the last newline.
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let text = text.strip_suffix('\n').unwrap_or(&text);
    let file = flags.open_model()?;
    let tokenizer = Tokenizer::read(&file)?;
    let mut tokens = tokenizer.encode(
        text,
        Encoding {
            add_special: true,
            parse_special: false,
        },
    )?;
    let chunk_size = flags.ctx_size.unwrap_or(512);
    ensure!(
        chunk_size >= 4,
        "--ctx-size must be at least 4 to measure perplexity"
    );
    ensure!(
        tokens.len() >= chunk_size,
        "{} holds {} tokens, less than one chunk of {chunk_size}; use a longer text or a smaller --ctx-size",
        path.display(),
        tokens.len()
    );

    let mut engine = devices::load(flags, &file, chunk_size)?;
    let mut losses = Vec::new();
    for chunk in tokens.chunks_exact_mut(chunk_size) {
        chunk[0] = tokenizer.added_bos().unwrap_or(chunk[0]);
        let (history, scored) = chunk.split_at(chunk_size / 2);
        let mut next = scored[1..].iter();
        engine.truncate(0);
        engine.feed(history)?;
        engine.eval_each(scored, |logits| {
            losses.extend(next.next().map(|&token| loss(logits, token)))
        })?;
    }
    let (mean, deviation) = mean_and_deviation(&losses);
    let error = mean.exp() * deviation / (losses.len() as f64).sqrt();
    println!(
        "Final estimate: PPL = {:.4} +/- {error:.5} over {} tokens",
        mean.exp(),
        losses.len()
    );
    Ok(())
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
