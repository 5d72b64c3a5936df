//! `--bench`, on random tokens: a warm-up, then the mean and deviation of the repetitions. One
//! sequence is measured as llama-bench does, and several (`-np`) as llama-batched-bench does.

use std::time::Instant;

use anyhow::Result;
use engine::{Append, Engine, Logits};

use crate::flags::Flags;
use crate::{devices, statistics};

struct Bench {
    engine: Engine,
    /// For each sequence, enough tokens to fill its context.
    tokens: Vec<Vec<u32>>,
    repetitions: usize,
}

/// Adds this many tokens to every sequence.
type Work = fn(&mut Bench, usize) -> Result<()>;

pub fn run(flags: &Flags) -> Result<()> {
    let workload = &flags.workload;
    let prompt = workload.n_prompt as usize;
    let generated = workload.n_gen as usize;
    let depth = workload.n_depth as usize;
    let sequences = flags.parallel.get();

    // llama-batched-bench generates after the prompts, and llama-bench in place of them.
    let generation_depth = if sequences > 1 { depth + prompt } else { depth };
    let context = (depth + prompt).max(generation_depth + generated);
    let engine = devices::load(flags, &flags.open_model()?, context, sequences)?;
    let mut bench = Bench::new(engine, workload.repetitions.get());
    if depth > 0 {
        bench.read_prompts(depth)?;
    }

    println!("{:<16} {:>12} {:>10}", "test", "tokens/s", "deviation");
    bench.report("pp", Bench::read_prompts, prompt, depth)?;
    bench.report("tg", Bench::generate, generated, generation_depth)
}

impl Bench {
    fn new(engine: Engine, repetitions: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(0);
        let vocabulary = engine.shape().vocabulary as u32;
        let mut draw = |_| {
            (0..engine.context())
                .map(|_| random.u32(..vocabulary))
                .collect()
        };
        Self {
            tokens: (0..engine.sequences()).map(&mut draw).collect(),
            engine,
            repetitions,
        }
    }

    /// Prints the tokens a second over all sequences, each of which starts with `depth` tokens.
    fn report(&mut self, kind: &str, work: Work, count: usize, depth: usize) -> Result<()> {
        if count == 0 {
            return Ok(());
        }

        let sequences = self.engine.sequences();
        let mut speeds = Vec::new();
        for _ in 0..=self.repetitions {
            for sequence in 0..sequences {
                self.engine.truncate(sequence, depth);
            }
            let started = Instant::now();
            work(self, count)?;
            speeds.push((sequences * count) as f64 / started.elapsed().as_secs_f64());
        }
        let after_warm_up = &speeds[1..];

        let mut name = format!("{kind}{count}");
        if depth > 0 {
            name += &format!("@d{depth}");
        }
        if sequences > 1 {
            name += &format!("x{sequences}");
        }
        let mean = statistics::mean(after_warm_up);
        let deviation = statistics::deviation(after_warm_up);
        println!("{name:<16} {mean:>12.2} {deviation:>10.2}");
        Ok(())
    }

    fn read_prompts(&mut self, count: usize) -> Result<()> {
        for (sequence, tokens) in self.tokens.iter().enumerate() {
            let start = self.engine.tokens(sequence).len();
            self.engine.eval(sequence, &tokens[start..][..count])?;
            self.engine.best(sequence, 1)?;
        }
        Ok(())
    }

    /// Unlike llama.cpp's tools, each step also picks the likeliest tokens, as generation must.
    fn generate(&mut self, count: usize) -> Result<()> {
        let start = self.engine.tokens(0).len();
        for position in start..start + count {
            let appends = self
                .tokens
                .iter()
                .enumerate()
                .map(|(sequence, tokens)| Append {
                    sequence,
                    tokens: &tokens[position..=position],
                    logits: Logits::Last,
                });
            self.engine.step(&appends.collect::<Vec<_>>())?;
            for sequence in 0..self.engine.sequences() {
                self.engine.best(sequence, 1)?;
            }
        }
        Ok(())
    }
}
