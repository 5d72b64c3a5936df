//! Compares a GPU with the CPU, on small models that between them reach every kernel.

use gguf::{Format, Gguf};

use crate::reference::Reference;
use crate::synthetic::{self, Random, SMALL};
use crate::{Engine, GpuInfo, Options, Result, Shape, gpu};

/// Where activations are rounded to f16: prompts, and F16 weights.
const HALF_TOLERANCE: f32 = 0.01;
/// Where they are rounded to bytes: single tokens times quantised weights.
const BYTE_TOLERANCE: f32 = 0.05;
/// The same two for a user's model, where rounding builds up over dozens of layers.
const DEEP_HALF_TOLERANCE: f32 = 0.03;
const DEEP_BYTE_TOLERANCE: f32 = 0.15;

/// One comparison with the CPU.
#[derive(Clone, Debug)]
pub struct Check {
    pub name: String,
    /// ‖gpu − cpu‖ / ‖cpu‖ of the logits: the worst token's, or for a user's model the root mean square of all.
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
    let checks = cases()
        .into_iter()
        .map(|case| case.run(|file, context, batch| gpu::load(file, gpu, context, batch)));
    Ok(checks.collect::<Result<Vec<_>>>()?.concat())
}

/// Compares `gpu` with plain f32 arithmetic and with the CPU back end, on a model of the user's. The last 16 of at
/// least two `tokens` are evaluated one at a time.
pub fn compare_model(
    file: &Gguf,
    gpu: &GpuInfo,
    tokens: &[u32],
    threads: usize,
) -> Result<Vec<Check>> {
    let load = |gpu| {
        Engine::load(
            file,
            &Options {
                gpu,
                context: tokens.len(),
                batch: 512,
                threads,
            },
        )
    };
    let (prompt, singles) = tokens.split_at(tokens.len() - (tokens.len() / 2).min(16));
    let mut tested = load(Some(gpu.clone()))?;
    let mut against = |name, trusted, tolerances| {
        let typical = |errors: Vec<f32>| {
            (errors.iter().map(|e| e * e).sum::<f32>() / errors.len() as f32).sqrt()
        };
        Ok(checks(
            name,
            compare(&mut tested, trusted, prompt, singles)?.map(typical),
            tolerances,
        ))
    };
    let exact: Result<_> = against(
        "the model against f32",
        reference(file, tokens.len())?,
        [DEEP_HALF_TOLERANCE, DEEP_BYTE_TOLERANCE],
    );
    // The CPU back end rounds a prompt's activations to bytes too.
    Ok([
        exact?,
        against(
            "the model against the CPU back end",
            load(None)?,
            [DEEP_BYTE_TOLERANCE; 2],
        )?,
    ]
    .concat())
}

fn reference(file: &Gguf, context: usize) -> Result<Engine> {
    Engine::load_on(file, context, 512, |plan, _| Ok(Reference::new(plan)))
}

pub(crate) struct Case {
    name: String,
    shape: Shape,
    formats: Vec<Format>,
    tied: bool,
    prompt: usize,
}

pub(crate) fn cases() -> Vec<Case> {
    use Format::*;
    let case = |name: &str, shape, formats: &[Format], tied, prompt| Case {
        name: name.into(),
        shape,
        formats: formats.into(),
        tied,
        prompt,
    };
    let shallow = Shape { layers: 1, ..SMALL };
    let narrow = Shape {
        width: 128,
        hidden: 128,
        heads: 2,
        kv_heads: 1,
        vocabulary: 64,
        ..shallow
    };
    // No size fills a tile or a block, and nine queries share a key.
    let ragged = Shape {
        width: 96,
        hidden: 160,
        heads: 9,
        kv_heads: 1,
        vocabulary: 333,
        ..shallow
    };
    let mut cases: Vec<_> = Format::ALL
        .iter()
        .map(|&f| case(f.name(), shallow, &[f], false, 40))
        .collect();
    cases.extend([
        case("mixed formats", SMALL, &[Q6_K, Q4_K, Q4_K, Q5_0], true, 40),
        case("ragged sizes", ragged, &[F16], true, 70),
        case("ragged sizes in Q4_0", ragged, &[Q4_0], false, 5),
        case(
            "long rows",
            Shape {
                hidden: 4352,
                ..narrow
            },
            &[Q4_0],
            false,
            2,
        ),
        case(
            "a large vocabulary",
            Shape {
                vocabulary: 40_000,
                ..narrow
            },
            &[Q8_0],
            true,
            1,
        ),
        case(
            "heads of 128, unshared",
            Shape {
                head_size: 128,
                kv_heads: 2,
                ..narrow
            },
            &[F16],
            false,
            150,
        ),
        case("attention that starts to split", narrow, &[F16], false, 126),
        case(
            "a long context, heads of 128",
            Shape {
                head_size: 128,
                ..narrow
            },
            &[F16],
            false,
            600,
        ),
    ]);
    cases
}

impl Case {
    /// `load` takes the file, the context and the batch size.
    pub fn run(
        &self,
        load: impl FnOnce(&Gguf, usize, usize) -> Result<Engine>,
    ) -> Result<Vec<Check>> {
        let file =
            Gguf::from_bytes(synthetic::model(&self.shape, &self.formats, self.tied).to_bytes())?;
        let tokens = Random(7).tokens(self.prompt + 4, self.shape.vocabulary);
        let (prompt, singles) = tokens.split_at(self.prompt);
        let errors = compare(
            &mut load(&file, tokens.len(), 128)?,
            reference(&file, tokens.len())?,
            prompt,
            singles,
        )?;
        let errors = errors.map(|errors| errors.into_iter().fold(0.0, f32::max));
        let rounds_to_bytes = self.formats.iter().any(|format| format.is_quantized());
        let single = if rounds_to_bytes {
            BYTE_TOLERANCE
        } else {
            HALF_TOLERANCE
        };
        Ok(checks(
            &self.name,
            errors,
            [
                if self.prompt > 1 {
                    HALF_TOLERANCE
                } else {
                    single
                },
                single,
            ],
        ))
    }
}

fn checks(name: &str, errors: [f32; 2], tolerances: [f32; 2]) -> Vec<Check> {
    let check = |i: usize, part| Check {
        name: format!("{name}, {part}"),
        error: errors[i],
        tolerance: tolerances[i],
    };
    vec![check(0, "prompt"), check(1, "decode")]
}

/// The errors of the prompt's tokens, and of the single ones.
fn compare(
    tested: &mut Engine,
    mut trusted: Engine,
    prompt: &[u32],
    singles: &[u32],
) -> Result<[Vec<f32>; 2]> {
    let mut expected = Vec::new();
    trusted.eval_each(&[prompt, singles].concat(), |logits| {
        expected.push(logits.to_vec())
    })?;
    let mut expected = expected.iter();
    let mut error_of =
        |logits: &[f32]| relative_error(logits, expected.next().expect("logits for every token"));

    let (mut prompt_errors, mut single_errors) = (Vec::new(), Vec::new());
    tested.truncate(0);
    tested.eval_each(prompt, |logits| prompt_errors.push(error_of(logits)))?;
    for &token in singles {
        tested.eval(&[token])?;
        let best = tested.best(5)?;
        let logits = tested.logits()?;
        // The short cut to the best tokens must find what a search finds.
        let beaten = |rank: usize| {
            logits
                .iter()
                .filter(|&&logit| logit > best[rank].logit)
                .count()
                > rank
        };
        let found = best.len() == logits.len().min(5) && !(0..best.len()).any(beaten);
        single_errors.push(error_of(logits).max(if found { 0.0 } else { f32::INFINITY }));
    }
    Ok([prompt_errors, single_errors])
}

/// Infinite if a value is not a number.
pub(crate) fn relative_error(found: &[f32], expected: &[f32]) -> f32 {
    let distance: f32 = found
        .iter()
        .zip(expected)
        .map(|(x, y)| (x - y).powi(2))
        .sum();
    let error = (distance / expected.iter().map(|y| y * y).sum::<f32>()).sqrt();
    if error.is_nan() { f32::INFINITY } else { error }
}
