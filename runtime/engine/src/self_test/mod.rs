//! Compares a GPU with the CPU, on small models that between them reach every kernel.

mod cases;
mod script;

use gguf::Gguf;

use crate::reference::Reference;
use crate::{Engine, GpuInfo, Options, Result, Shape, gpu, synthetic};
pub(crate) use cases::{Case, cases};
#[cfg(test)]
pub(crate) use script::Script;
use script::{Phase, play_alone};

/// For activations that are rounded to f16: those of prompts, and those that meet F16 weights.
const HALF_TOLERANCE: f32 = 0.01;
/// For activations that are rounded to bytes: those of single tokens that meet quantised weights.
const BYTE_TOLERANCE: f32 = 0.05;
/// The same two tolerances for a user's model, where rounding builds up over dozens of layers.
const DEEP_HALF_TOLERANCE: f32 = 0.03;
const DEEP_BYTE_TOLERANCE: f32 = 0.15;

/// The batch size for a built-in case, and for a user's model.
const CASE_BATCH: usize = 128;
const MODEL_BATCH: usize = 512;
/// How many tokens of a user's model are evaluated one at a time after the prompt.
const MODEL_DECODED_TOKENS: usize = 16;

/// One comparison with the CPU.
#[derive(Clone, Debug)]
pub struct Check {
    pub name: String,
    /// ‖gpu − cpu‖ / ‖cpu‖ of the logits: the worst token's, or for a user's model the root mean
    /// square of all tokens'.
    pub error: f32,
    pub tolerance: f32,
}

impl Check {
    pub fn passed(&self) -> bool {
        self.error <= self.tolerance
    }
}

/// Runs every kernel on `gpu`, and compares the logits with plain f32 arithmetic.
pub fn self_test(gpu: &GpuInfo) -> Result<Vec<Check>> {
    let mut checks = Vec::new();
    for case in cases() {
        checks.extend(case.run(|file, options| gpu::load(file, gpu, options))?);
    }
    Ok(checks)
}

/// Compares `gpu` with plain f32 arithmetic and with the CPU back end, on a model of the user's.
/// There must be at least two `tokens`. The last 16, or half if that is fewer, are evaluated one at
/// a time.
pub fn compare_model(
    file: &Gguf,
    gpu: &GpuInfo,
    tokens: &[u32],
    threads: usize,
) -> Result<Vec<Check>> {
    let on_cpu = Options {
        threads,
        ..options(1, tokens.len(), MODEL_BATCH)
    };
    let prompt_length = tokens.len() - MODEL_DECODED_TOKENS.min(tokens.len() / 2);
    let play = |mut engine: Engine| play_alone(&mut engine, tokens, prompt_length);

    let [prompt, decode] = play(gpu::load(file, gpu, &on_cpu)?)?;
    let [exact_prompt, exact_decode] = play(reference(file, &on_cpu)?)?;
    let [cpu_prompt, cpu_decode] = play(Engine::load(file, &on_cpu)?)?;

    let check = |name: &str, found: &Phase, expected: &Phase, tolerance| Check {
        name: format!("the model against {name}, {}", found.name),
        error: root_mean_square(&errors(found, expected)),
        tolerance,
    };
    // In a mixture, the slightest rounding can send a token to another expert.
    let is_mixture = Shape::read(file)?.experts > 0;
    let prompt_tolerance = if is_mixture {
        DEEP_BYTE_TOLERANCE
    } else {
        DEEP_HALF_TOLERANCE
    };
    Ok(vec![
        check("f32", &prompt, &exact_prompt, prompt_tolerance),
        check("f32", &decode, &exact_decode, DEEP_BYTE_TOLERANCE),
        // The CPU back end rounds a prompt's activations to bytes too.
        check(
            "the CPU back end",
            &prompt,
            &cpu_prompt,
            DEEP_BYTE_TOLERANCE,
        ),
        check(
            "the CPU back end",
            &decode,
            &cpu_decode,
            DEEP_BYTE_TOLERANCE,
        ),
    ])
}

fn root_mean_square(errors: &[f32]) -> f32 {
    let squares: f32 = errors.iter().map(|error| error * error).sum();
    (squares / errors.len() as f32).sqrt()
}

pub(crate) fn options(sequences: usize, context: usize, batch: usize) -> Options {
    Options {
        gpu: None,
        sequences,
        context,
        batch,
        threads: 1,
    }
}

fn reference(file: &Gguf, options: &Options) -> Result<Engine> {
    Engine::load_on(file, options, |capacity, _| Ok(Reference::new(capacity)))
}

impl Case {
    pub fn run(&self, load: impl FnOnce(&Gguf, &Options) -> Result<Engine>) -> Result<Vec<Check>> {
        let file = synthetic::file(&self.shape, &self.formats, self.tied)?;
        let options = options(self.script.sequences(), self.script.context(), CASE_BATCH);
        let found = self.script.play(&mut load(&file, &options)?)?;
        let expected = self.script.play(&mut reference(&file, &options)?)?;

        let is_quantized = self.formats.iter().any(|format| format.is_quantized());
        let check = |(found, expected): (&Phase, &Phase)| Check {
            name: format!("{}, {}", self.name, found.name),
            error: errors(found, expected).into_iter().fold(0.0, f32::max),
            tolerance: if found.is_single && is_quantized {
                BYTE_TOLERANCE
            } else {
                HALF_TOLERANCE
            },
        };
        Ok(found.iter().zip(&expected).map(check).collect())
    }
}

/// The relative error of each output's logits.
fn errors(found: &Phase, expected: &Phase) -> Vec<f32> {
    let pairs = found.logits.iter().zip(&expected.logits);
    pairs
        .map(|(found, expected)| relative_error(found, expected))
        .collect()
}

/// ‖found − expected‖ / ‖expected‖, or infinity if a value is not a number.
pub(crate) fn relative_error(found: &[f32], expected: &[f32]) -> f32 {
    let pairs = found.iter().zip(expected);
    let squared_distance: f32 = pairs.map(|(x, y)| (x - y).powi(2)).sum();
    let squared_length: f32 = expected.iter().map(|y| y * y).sum();
    let error = (squared_distance / squared_length).sqrt();
    if error.is_nan() { f32::INFINITY } else { error }
}
