//! The steps that the self-test puts two engines through.

use crate::synthetic::Random;
use crate::{Append, Candidate, Engine, Logits, Result, SHORTLIST};

/// How many tokens are evaluated one at a time after the prompt.
const DECODED_TOKENS: usize = 4;
/// How many tokens a companion adds at once, while others decode.
const SHORT_RUN: usize = 3;

/// A prompt, then single tokens, and then steps that the first sequence shares with others.
#[derive(Clone, Copy)]
pub(crate) struct Script {
    pub prompt_length: usize,
    /// How many other sequences there are.
    pub companions: usize,
}

pub(crate) struct Phase {
    pub name: &'static str,
    /// Whether each step had a single token.
    pub is_single: bool,
    /// For each output. Where [`Engine::best`] disagreed with them, they are not numbers.
    pub logits: Vec<Vec<f32>>,
}

impl Script {
    pub fn sequences(self) -> usize {
        1 + self.companions
    }

    pub fn context(self) -> usize {
        self.prompt_length + DECODED_TOKENS + SHORT_RUN + 1
    }

    pub fn play(self, engine: &mut Engine) -> Result<Vec<Phase>> {
        let length = self.prompt_length + DECODED_TOKENS;
        let tokens = Random(7).tokens(length, engine.shape().vocabulary);
        let mut phases = Vec::from(play_alone(engine, &tokens, self.prompt_length)?);
        if self.companions > 0 {
            phases.push(self.play_together(engine, &tokens)?);
        }
        Ok(phases)
    }

    /// The companions start from prefixes of the first sequence, each of another length.
    fn play_together(self, engine: &mut Engine, history: &[u32]) -> Result<Phase> {
        let sequences = self.sequences();
        for sequence in 1..sequences {
            let length = 1 + history.len() * sequence / sequences;
            engine.reuse_prefix(sequence, &history[..length])?;
        }

        // First two sequences add runs while the others decode, and then all decode.
        let mut random = Random(8);
        let mut logits = Vec::new();
        for runs in [1..3, 0..0] {
            let length = |sequence| {
                if runs.contains(&sequence) {
                    SHORT_RUN
                } else {
                    1
                }
            };
            let tokens: Vec<Vec<u32>> = (0..sequences)
                .map(|sequence| random.tokens(length(sequence), engine.shape().vocabulary))
                .collect();
            let appends = tokens.iter().enumerate().map(|(sequence, tokens)| Append {
                sequence,
                tokens,
                logits: Logits::Last,
            });

            let appends: Vec<Append> = appends.collect();
            let per_step = if engine.batch() < sequences + 2 * SHORT_RUN {
                1
            } else {
                sequences
            };
            for appends in appends.chunks(per_step) {
                engine.step(appends)?;
                for append in appends {
                    logits.push(checked_logits(engine, append.sequence)?);
                }
            }
        }
        Ok(Phase {
            name: "several sequences",
            is_single: false,
            logits,
        })
    }
}

/// Takes the first `prompt_length` tokens in batches, and the rest one at a time.
pub(crate) fn play_alone(
    engine: &mut Engine,
    tokens: &[u32],
    prompt_length: usize,
) -> Result<[Phase; 2]> {
    let (prompt_tokens, decoded_tokens) = tokens.split_at(prompt_length);
    let mut prompt = Phase {
        name: "prompt",
        is_single: prompt_length == 1,
        logits: Vec::new(),
    };
    engine.eval_each(0, prompt_tokens, |logits| {
        prompt.logits.push(logits.to_vec())
    })?;

    let mut decode = Phase {
        name: "decode",
        is_single: true,
        logits: Vec::new(),
    };
    for &token in decoded_tokens {
        engine.eval(0, &[token])?;
        decode.logits.push(checked_logits(engine, 0)?);
    }
    Ok([prompt, decode])
}

/// Also checks the short cut that [`Engine::best`] takes on a GPU.
fn checked_logits(engine: &mut Engine, sequence: usize) -> Result<Vec<f32>> {
    let count = SHORTLIST.min(engine.shape().vocabulary);
    let best = engine.best(sequence, count)?;
    let mut logits = engine.logits(sequence)?.to_vec();
    if best.len() != count || !agrees_with_a_full_search(&best, &logits) {
        logits.fill(f32::NAN);
    }
    Ok(logits)
}

fn agrees_with_a_full_search(best: &[Candidate], logits: &[f32]) -> bool {
    let mut sorted = logits.to_vec();
    sorted.sort_unstable_by(|a, b| b.total_cmp(a));
    best.iter().zip(sorted).all(|(candidate, expected)| {
        candidate.logit == expected && logits.get(candidate.token as usize) == Some(&expected)
    })
}
