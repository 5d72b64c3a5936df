//! `--self-test`: the GPU's kernels against the CPU, and with `--model` that model's logits too.

use std::process::ExitCode;

use anyhow::Result;
use engine::GpuInfo;
use gguf::Gguf;

use crate::devices;
use crate::flags::Flags;
use crate::tokenizer::{Encoding, Tokenizer};

/// What Automake, and so most test harnesses, read as "skipped".
const NO_GPU: u8 = 77;

/// How many tokens a model without a vocabulary is compared on.
const TOKENS_WITHOUT_VOCABULARY: usize = 200;

/// Prose, because a trained model's activations on random tokens are unlike those in real use.
const PASSAGE: &str = "\
    The capital of France is Paris, which lies on the Seine about 370 kilometres from the sea by \
    river. Barges have carried grain, wine and building stone to the city since Roman times, and \
    they still bring in most of its sand and gravel. A large barge holds as much as two hundred \
    trucks and burns far less fuel, but it needs two days for a journey that takes three hours \
    by road. The river is kept deep enough by a series of weirs, each with a lock beside it. A \
    boat enters the lock, the gates close behind it, and water is let in until the level matches \
    that of the next stretch. In winter the problem is reversed: when the water rises too high, \
    boats can no longer pass under the old bridges, and traffic stops until the flood has gone \
    down. The worst flood of modern times came in January 1910, when people crossed the streets \
    on planks and the trains stood still for weeks. Four large lakes have since been built \
    upstream to hold the water back, and to release it again in dry summers.";

pub fn run(flags: &Flags) -> Result<ExitCode> {
    let choice = devices::choose(flags)?;
    if choice.gpus.is_empty() {
        println!(
            "self-test not run, since the CPU is the only device: {}",
            choice.reason
        );
        return Ok(NO_GPU.into());
    }

    let mut targets = Vec::new();
    let mut all_passed = true;
    for gpu in &choice.gpus {
        // GPUs of one architecture run the same code.
        if !targets.contains(&gpu.target) {
            all_passed &= test(gpu, flags)?;
            targets.push(gpu.target.clone());
        }
    }
    if !all_passed {
        return Ok(ExitCode::FAILURE);
    }

    // A gate reads these lines to learn which targets have run.
    for target in targets {
        println!("self-test passed on {target}");
    }
    Ok(ExitCode::SUCCESS)
}

/// Prints each check, and returns whether all of them passed.
fn test(gpu: &GpuInfo, flags: &Flags) -> Result<bool> {
    let mut checks = engine::self_test(gpu)?;
    if flags.model.is_some() {
        let file = flags.open_model()?;
        let tokens = passage_tokens(&file)?;
        let model_checks = engine::compare_model(&file, gpu, &tokens, flags.threads())?;
        checks.extend(model_checks);
    }

    for check in &checks {
        let verdict = if check.passed() { "ok" } else { "FAILED" };
        println!(
            "{verdict:<6} {}: error {:.1e}, tolerance {:.1e}",
            check.name, check.error, check.tolerance
        );
    }
    let passed = checks.iter().filter(|check| check.passed()).count();
    let failed = checks.len() - passed;
    println!(
        "{} ({}): {passed} passed, {failed} failed",
        gpu.name, gpu.description
    );
    Ok(failed == 0)
}

fn passage_tokens(file: &Gguf) -> Result<Vec<u32>> {
    let tokenizer = Tokenizer::read(file)?;
    if let Ok(tokens) = tokenizer.encode(PASSAGE, Encoding::PLAIN_TEXT) {
        return Ok(tokens);
    }
    // Only a model without a vocabulary cannot encode. It gets the passage's bytes as token ids.
    let vocabulary = tokenizer.size() as u32;
    let bytes = PASSAGE.bytes().take(TOKENS_WITHOUT_VOCABULARY);
    Ok(bytes.map(|byte| u32::from(byte) % vocabulary).collect())
}
