//! Compares a GPU with the CPU, on small models that between them reach every kernel.

use gguf::{Format, Gguf};

use crate::reference::Reference;
use crate::synthetic::{self, Random, SMALL};
use crate::{Candidate, Engine, GpuInfo, Options, Result, Shape, gpu};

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
/// How many tokens are evaluated one at a time after the prompt.
const CASE_DECODED_TOKENS: usize = 4;
const MODEL_DECODED_TOKENS: usize = 16;
/// How many tokens [`Engine::best`] is asked for.
const BEST_TOKENS: usize = 5;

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
        checks.extend(case.run(|file, context, batch| gpu::load(file, gpu, context, batch))?);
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
    let load = |gpu| {
        let options = Options {
            gpu,
            context: tokens.len(),
            batch: MODEL_BATCH,
            threads,
        };
        Engine::load(file, &options)
    };
    let decoded = MODEL_DECODED_TOKENS.min(tokens.len() / 2);
    let prompt_length = tokens.len() - decoded;
    let mut tested = load(Some(gpu.clone()))?;

    let exact = compare(
        &mut tested,
        reference(file, tokens.len())?,
        tokens,
        prompt_length,
    )?;
    let cpu = compare(&mut tested, load(None)?, tokens, prompt_length)?;

    let check = |name: &str, errors: &[f32], tolerance| Check {
        name: format!("the model against {name}"),
        error: root_mean_square(errors),
        tolerance,
    };
    Ok(vec![
        check("f32, prompt", &exact.prompt, DEEP_HALF_TOLERANCE),
        check("f32, decode", &exact.decode, DEEP_BYTE_TOLERANCE),
        // The CPU back end rounds a prompt's activations to bytes too.
        check("the CPU back end, prompt", &cpu.prompt, DEEP_BYTE_TOLERANCE),
        check("the CPU back end, decode", &cpu.decode, DEEP_BYTE_TOLERANCE),
    ])
}

fn root_mean_square(errors: &[f32]) -> f32 {
    let squares: f32 = errors.iter().map(|error| error * error).sum();
    (squares / errors.len() as f32).sqrt()
}

fn reference(file: &Gguf, context: usize) -> Result<Engine> {
    Engine::load_on(file, context, MODEL_BATCH, |capacity, _| {
        Ok(Reference::new(capacity))
    })
}

/// A random model, and how long a prompt to give it.
pub(crate) struct Case {
    name: &'static str,
    shape: Shape,
    formats: Vec<Format>,
    /// Whether the embedding serves as the output matrix too.
    tied: bool,
    prompt_length: usize,
}

const ONE_LAYER: Shape = Shape { layers: 1, ..SMALL };

const NARROW: Shape = Shape {
    width: 128,
    hidden: 128,
    heads: 2,
    kv_heads: 1,
    vocabulary: 64,
    ..ONE_LAYER
};

/// No size fills a tile or a block, and nine queries share a key.
const RAGGED: Shape = Shape {
    width: 96,
    hidden: 160,
    heads: 9,
    kv_heads: 1,
    vocabulary: 333,
    ..ONE_LAYER
};

pub(crate) fn cases() -> Vec<Case> {
    use Format::*;

    let long_rows = Shape {
        hidden: 4352,
        ..NARROW
    };
    let large_vocabulary = Shape {
        vocabulary: 40_000,
        ..NARROW
    };
    let large_heads = Shape {
        head_size: 128,
        ..NARROW
    };
    let unshared_heads = Shape {
        kv_heads: 2,
        ..large_heads
    };

    let mut cases = Vec::new();
    for format in Format::ALL {
        cases.push(Case::new(format.name(), ONE_LAYER, &[format], 40));
    }
    cases.extend([
        Case::new("mixed formats", SMALL, &[Q6_K, Q4_K, Q4_K, Q5_0], 40).tied(),
        Case::new("ragged sizes", RAGGED, &[F16], 70).tied(),
        Case::new("ragged sizes in Q4_0", RAGGED, &[Q4_0], 5),
        Case::new("long rows", long_rows, &[Q4_0], 2),
        Case::new("a large vocabulary", large_vocabulary, &[Q8_0], 1).tied(),
        Case::new("heads of 128, unshared", unshared_heads, &[F16], 150),
        Case::new("attention that starts to split", NARROW, &[F16], 126),
        Case::new("a long context, heads of 128", large_heads, &[F16], 600),
    ]);
    cases
}

impl Case {
    fn new(name: &'static str, shape: Shape, formats: &[Format], prompt_length: usize) -> Self {
        Self {
            name,
            shape,
            formats: formats.into(),
            tied: false,
            prompt_length,
        }
    }

    fn tied(self) -> Self {
        Self { tied: true, ..self }
    }

    /// `load` takes the file, the context and the batch size.
    pub fn run(
        &self,
        load: impl FnOnce(&Gguf, usize, usize) -> Result<Engine>,
    ) -> Result<Vec<Check>> {
        let file = synthetic::file(&self.shape, &self.formats, self.tied)?;
        let context = self.prompt_length + CASE_DECODED_TOKENS;
        let tokens = Random(7).tokens(context, self.shape.vocabulary);

        let mut tested = load(&file, context, CASE_BATCH)?;
        let trusted = reference(&file, context)?;
        let errors = compare(&mut tested, trusted, &tokens, self.prompt_length)?;

        let check = |phase: &str, errors: Vec<f32>, tolerance| Check {
            name: format!("{}, {phase}", self.name),
            error: errors.into_iter().fold(0.0, f32::max),
            tolerance,
        };
        Ok(vec![
            check("prompt", errors.prompt, self.tolerance(self.prompt_length)),
            check("decode", errors.decode, self.tolerance(1)),
        ])
    }

    /// The tolerance for this many tokens evaluated together.
    fn tolerance(&self, tokens: usize) -> f32 {
        let is_quantized = self.formats.iter().any(|format| format.is_quantized());
        if tokens == 1 && is_quantized {
            BYTE_TOLERANCE
        } else {
            HALF_TOLERANCE
        }
    }
}

/// The relative error of each token's logits.
#[derive(Default)]
struct TokenErrors {
    prompt: Vec<f32>,
    decode: Vec<f32>,
}

/// `tested` takes the first `prompt_length` tokens in batches, and the rest one at a time.
fn compare(
    tested: &mut Engine,
    mut trusted: Engine,
    tokens: &[u32],
    prompt_length: usize,
) -> Result<TokenErrors> {
    let mut expected = Vec::new();
    trusted.eval_each(tokens, |logits| expected.push(logits.to_vec()))?;

    let mut errors = TokenErrors::default();
    tested.truncate(0);
    tested.eval_each(&tokens[..prompt_length], |logits| {
        let position = errors.prompt.len();
        errors
            .prompt
            .push(relative_error(logits, &expected[position]));
    })?;

    for position in prompt_length..tokens.len() {
        tested.eval(&[tokens[position]])?;
        let best = tested.best(BEST_TOKENS)?;
        let logits = tested.logits()?;
        let error = if agrees_with_a_full_search(&best, logits) {
            relative_error(logits, &expected[position])
        } else {
            f32::INFINITY
        };
        errors.decode.push(error);
    }
    Ok(errors)
}

/// Checks the short cut that [`Engine::best`] takes on a GPU.
fn agrees_with_a_full_search(best: &[Candidate], logits: &[f32]) -> bool {
    for (rank, candidate) in best.iter().enumerate() {
        let higher = logits.iter().filter(|&&logit| logit > candidate.logit);
        if higher.count() > rank {
            return false;
        }
    }
    best.len() == logits.len().min(BEST_TOKENS)
}

/// ‖found − expected‖ / ‖expected‖, or infinity if a value is not a number.
pub(crate) fn relative_error(found: &[f32], expected: &[f32]) -> f32 {
    let pairs = found.iter().zip(expected);
    let squared_distance: f32 = pairs.map(|(x, y)| (x - y).powi(2)).sum();
    let squared_length: f32 = expected.iter().map(|y| y * y).sum();
    let error = (squared_distance / squared_length).sqrt();
    if error.is_nan() { f32::INFINITY } else { error }
}
