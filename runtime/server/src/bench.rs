//! `--bench`, by llama-bench's method: random tokens, a warm-up, then the mean and deviation of the
//! repetitions.

use std::time::Instant;

use anyhow::Result;
use engine::Engine;

use crate::flags::Flags;
use crate::{devices, statistics};

struct Test<'a> {
    /// llama-bench's: `pp` for prompt processing, `tg` for text generation.
    kind: &'static str,
    tokens: &'a [u32],
    /// Tokens evaluated at once.
    step: usize,
    /// Tokens already in the context.
    depth: usize,
}

pub fn run(flags: &Flags) -> Result<()> {
    let workload = &flags.workload;
    let prompt = workload.n_prompt as usize;
    let generated = workload.n_gen as usize;
    let depth = workload.n_depth as usize;

    let context = depth + prompt.max(generated);
    let mut engine = devices::load(flags, &flags.open_model()?, context)?;
    let tokens = random_tokens(&engine);
    let (earlier, tokens) = tokens.split_at(depth);
    if depth > 0 {
        engine.feed(earlier)?;
    }

    println!("{:<16} {:>12} {:>10}", "test", "tokens/s", "deviation");
    for (kind, count, step) in [("pp", prompt, prompt), ("tg", generated, 1)] {
        if count == 0 {
            continue;
        }
        let test = Test {
            kind,
            tokens: &tokens[..count],
            step,
            depth,
        };
        test.report(&mut engine, workload.repetitions.get())?;
    }
    Ok(())
}

/// Enough to fill the context, and the same on every run.
fn random_tokens(engine: &Engine) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(0);
    let vocabulary = engine.shape().vocabulary as u32;
    (0..engine.context())
        .map(|_| random.u32(..vocabulary))
        .collect()
}

impl Test<'_> {
    fn report(&self, engine: &mut Engine, repetitions: usize) -> Result<()> {
        let warm_up = &self.tokens[..self.step];
        self.tokens_per_second(engine, warm_up)?;

        let mut speeds = Vec::new();
        for _ in 0..repetitions {
            speeds.push(self.tokens_per_second(engine, self.tokens)?);
        }
        let mean = statistics::mean(&speeds);
        let deviation = statistics::deviation(&speeds);
        println!("{:<16} {mean:>12.2} {deviation:>10.2}", self.name());
        Ok(())
    }

    /// Unlike llama-bench, each step also picks the likeliest token, as generation must.
    fn tokens_per_second(&self, engine: &mut Engine, tokens: &[u32]) -> Result<f64> {
        engine.truncate(self.depth);
        let started = Instant::now();
        for batch in tokens.chunks(self.step) {
            engine.eval(batch)?;
            engine.best(1)?;
        }
        Ok(tokens.len() as f64 / started.elapsed().as_secs_f64())
    }

    fn name(&self) -> String {
        let name = format!("{}{}", self.kind, self.tokens.len());
        match self.depth {
            0 => name,
            depth => format!("{name}@d{depth}"),
        }
    }
}
