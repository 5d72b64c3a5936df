//! `--self-test`: the GPU's kernels against the CPU, and with `--model` that model's logits too.

use std::process::ExitCode;

use anyhow::Result;
use gguf::Gguf;

use crate::devices;
use crate::flags::Flags;
use crate::tokenizer::{Encoding, Tokenizer};

/// What Automake, and so most test harnesses, read as "skipped".
const NO_GPU: u8 = 77;

/// Prose, because a trained model's activations on random tokens are not those that it will meet.
const PASSAGE: &str = "The capital of France is Paris, which lies on the Seine about 370 kilometres from the sea by \
    river. Barges have carried grain, wine and building stone to the city since Roman times, and they still bring in \
    most of its sand and gravel. A large barge holds as much as two hundred trucks and burns far less fuel, but it \
    needs two days for a journey that takes three hours by road. The river is kept deep enough by a series of weirs, \
    each with a lock beside it. A boat enters the lock, the gates close behind it, and water is let in until the level \
    matches that of the next stretch. In winter the problem is reversed: when the water rises too high, boats can no \
    longer pass under the old bridges, and traffic stops until the flood has gone down. The worst flood of modern \
    times came in January 1910, when people crossed the streets on planks and the trains stood still for weeks. Four \
    large lakes have since been built upstream to hold the water back, and to release it again in dry summers.";

pub fn run(flags: &Flags) -> Result<ExitCode> {
    let (gpu, why) = devices::choose(flags)?;
    let Some(gpu) = gpu else {
        println!("self-test not run, since the CPU is the only device: {why}");
        return Ok(NO_GPU.into());
    };
    let mut checks = engine::self_test(&gpu)?;
    if flags.model.is_some() {
        let file = flags.open_model()?;
        checks.extend(engine::compare_model(
            &file,
            &gpu,
            &passage(&file)?,
            flags.threads(),
        )?);
    }
    for check in &checks {
        let verdict = if check.passed() { "ok" } else { "FAILED" };
        println!(
            "{verdict:<6} {}: error {:.1e}, tolerance {:.1e}",
            check.name, check.error, check.tolerance
        );
    }
    let failed = checks.iter().filter(|check| !check.passed()).count();
    println!(
        "{} ({}): {} passed, {failed} failed",
        gpu.name,
        gpu.description,
        checks.len() - failed
    );
    Ok(if failed == 0 {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

/// A model without a vocabulary, the one kind that cannot encode, gets the passage's bytes as token ids.
fn passage(file: &Gguf) -> Result<Vec<u32>> {
    let tokenizer = Tokenizer::read(file)?;
    let bytes = |_| {
        PASSAGE
            .bytes()
            .take(200)
            .map(|byte| u32::from(byte) % tokenizer.size() as u32)
            .collect()
    };
    Ok(tokenizer
        .encode(
            PASSAGE,
            Encoding {
                add_special: true,
                parse_special: false,
            },
        )
        .unwrap_or_else(bytes))
}
