//! `--bench`: llama-bench's method. Random tokens, a warm-up, then the mean and deviation of the repetitions.

use std::time::Instant;

use anyhow::Result;
use engine::Engine;

use crate::devices;
use crate::flags::Flags;

pub fn run(flags: &Flags) -> Result<()> {
    let work = &flags.workload;
    let [prompt, generated, depth] =
        [work.n_prompt, work.n_gen, work.n_depth].map(|count| count as usize);
    let mut engine = devices::load(flags, &flags.open_model()?, depth + prompt.max(generated))?;
    let (mut random, vocabulary) = (
        fastrand::Rng::with_seed(0),
        engine.shape().vocabulary as u32,
    );
    let tokens: Vec<u32> = (0..engine.context())
        .map(|_| random.u32(..vocabulary))
        .collect();
    let (earlier, tokens) = tokens.split_at(depth);
    if depth > 0 {
        engine.feed(earlier)?;
    }
    println!("{:<16} {:>12} {:>10}", "test", "tokens/s", "deviation");
    for (test, count, step) in [("pp", prompt, prompt), ("tg", generated, 1)] {
        if count == 0 {
            continue;
        }
        speed(&mut engine, depth, &tokens[..step], step)?;
        let speeds =
            (0..work.repetitions.get()).map(|_| speed(&mut engine, depth, &tokens[..count], step));
        let (mean, deviation) = mean_and_deviation(&speeds.collect::<Result<Vec<_>>>()?);
        let name = if depth == 0 {
            format!("{test}{count}")
        } else {
            format!("{test}{count}@d{depth}")
        };
        println!("{name:<16} {mean:>12.2} {deviation:>10.2}");
    }
    Ok(())
}

/// Tokens a second. Unlike llama-bench, each step also picks the likeliest token, as generation must.
fn speed(engine: &mut Engine, depth: usize, tokens: &[u32], step: usize) -> Result<f64> {
    engine.truncate(depth);
    let started = Instant::now();
    for part in tokens.chunks(step) {
        engine.eval(part)?;
        engine.best(1)?;
    }
    Ok(tokens.len() as f64 / started.elapsed().as_secs_f64())
}

/// The deviation is that of a sample, and 0 for a single value.
pub fn mean_and_deviation(values: &[f64]) -> (f64, f64) {
    let count = values.len() as f64;
    let mean = values.iter().sum::<f64>() / count;
    (
        mean,
        (values
            .iter()
            .map(|value| (value - mean).powi(2))
            .sum::<f64>()
            / (count - 1.0).max(1.0))
        .sqrt(),
    )
}
