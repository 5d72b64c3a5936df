//! Picks the next token. The steps and their order are llama.cpp's: biases and penalties, top-k,
//! typical, top-p, min-p, temperature.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use engine::{Candidate, Error, Result, SHORTLIST};

use crate::constraint::Constraint;
use crate::shared_engine::SharedEngine;

#[derive(Clone)]
pub struct Sampling {
    /// `None` draws a fresh one.
    pub seed: Option<u64>,
    /// 0 always takes the likeliest token.
    pub temperature: f32,
    /// 0 keeps every token.
    pub top_k: usize,
    pub typical_p: f32,
    pub top_p: f32,
    pub min_p: f32,
    /// How many of the latest tokens the penalties look at.
    pub repeat_last_n: usize,
    pub repeat_penalty: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub biases: BTreeMap<u32, f32>,
}

/// llama-server's defaults.
impl Default for Sampling {
    fn default() -> Self {
        Self {
            seed: None,
            temperature: 0.8,
            top_k: 40,
            typical_p: 1.0,
            top_p: 0.95,
            min_p: 0.05,
            repeat_last_n: 64,
            repeat_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            biases: BTreeMap::new(),
        }
    }
}

impl Sampling {
    fn has_penalty(&self) -> bool {
        self.repeat_penalty != 1.0 || self.presence_penalty != 0.0 || self.frequency_penalty != 0.0
    }

    fn never_raises_a_logit(&self) -> bool {
        self.repeat_penalty >= 1.0
            && self.presence_penalty >= 0.0
            && self.frequency_penalty >= 0.0
            && self.biases.values().all(|&bias| bias <= 0.0)
    }

    /// How many candidates the top-k step keeps. `None` is all of them.
    fn effective_top_k(&self) -> Option<usize> {
        // With typical sampling, even a temperature of 0 may not pick the likeliest token.
        let is_greedy = self.temperature == 0.0 && self.typical_p >= 1.0;
        if is_greedy {
            Some(1)
        } else if self.top_k > 0 {
            Some(self.top_k)
        } else {
            None
        }
    }

    /// Applies the token's bias, and then its penalties.
    fn adjust(&self, candidate: &mut Candidate, repeats: &Repeats) {
        let Candidate { token, logit } = candidate;
        *logit += self.biases.get(token).unwrap_or(&0.0);

        let Some(count) = repeats.get(token) else {
            return;
        };
        if *logit > 0.0 {
            *logit /= self.repeat_penalty;
        } else {
            *logit *= self.repeat_penalty;
        }
        *logit -= count * self.frequency_penalty + self.presence_penalty;
    }
}

/// How often each token occurs among the latest.
type Repeats = BTreeMap<u32, f32>;

pub struct Sampler {
    settings: Sampling,
    random: fastrand::Rng,
    pub constraint: Option<Constraint>,
    /// Whether the last token took a mask. Then the shortlist is unlikely to do for the next.
    took_mask: bool,
}

impl Sampler {
    pub fn new(settings: Sampling) -> Self {
        let random = match settings.seed {
            Some(seed) => fastrand::Rng::with_seed(seed),
            None => fastrand::Rng::new(),
        };
        Self {
            settings,
            random,
            constraint: None,
            took_mask: false,
        }
    }

    /// Picks the token that follows `sequence`, after a step that computed its logits.
    pub fn next(&mut self, engine: &SharedEngine, sequence: usize) -> Result<u32> {
        let Some(constraint) = &mut self.constraint else {
            return self.next_freely(engine, sequence);
        };
        let token = match constraint.take_dictated() {
            Some(token) => token,
            None => self.next_allowed(engine, sequence)?,
        };
        self.constraint().accept(token).map_err(grammar_failed)
    }

    fn constraint(&mut self) -> &mut Constraint {
        self.constraint.as_mut().expect("there is a constraint")
    }

    fn next_freely(&mut self, engine: &SharedEngine, sequence: usize) -> Result<u32> {
        let repeats = self.repeats(engine.lock().tokens(sequence));
        let candidates = match self.shortlist_size(&repeats) {
            Some(count) => engine.lock().best(sequence, count)?,
            None => every_candidate(engine.lock().logits(sequence)?),
        };

        let is_finite = |candidate: &Candidate| candidate.logit.is_finite();
        if !candidates.iter().all(is_finite) {
            return Err(Error::Model(
                "the model's output is not a number; its weights may be damaged".into(),
            ));
        }
        self.pick(candidates, &repeats).ok_or_else(no_token_is_left)
    }

    /// Tries three ways, each dearer and more rarely needed than the one before: the free pick, the
    /// best tokens that a GPU has ready, and a mask over the whole vocabulary.
    fn next_allowed(&mut self, engine: &SharedEngine, sequence: usize) -> Result<u32> {
        let free_pick = self.next_freely(engine, sequence)?;
        if self.constraint().allows(free_pick) {
            self.took_mask = false;
            return Ok(free_pick);
        }

        let repeats = self.repeats(engine.lock().tokens(sequence));
        if !self.took_mask && self.settings.never_raises_a_logit() {
            let mut shortlist = engine.lock().best(sequence, SHORTLIST)?;
            shortlist.retain(|candidate| self.constraint().allows(candidate.token));
            if let Some(token) = self.pick(shortlist, &repeats) {
                return Ok(token);
            }
        }

        self.took_mask = true;
        let allowed = self.constraint().allowed().map_err(grammar_failed)?;
        let candidates = candidates_for(&allowed, engine.lock().logits(sequence)?);
        self.pick(candidates, &repeats).ok_or_else(no_token_is_left)
    }

    /// Empty if no penalty is set.
    fn repeats(&self, history: &[u32]) -> Repeats {
        let mut repeats = Repeats::new();
        if self.settings.has_penalty() {
            for &token in history.iter().rev().take(self.settings.repeat_last_n) {
                *repeats.entry(token).or_default() += 1.0;
            }
        }
        repeats
    }

    /// How many of the best raw logits are enough to find the top k after biases and penalties, so
    /// that a GPU need not send the rest. `None` if all are needed.
    fn shortlist_size(&self, repeats: &Repeats) -> Option<usize> {
        let top_k = self.settings.effective_top_k()?;
        if !self.settings.never_raises_a_logit() {
            return None;
        }
        // Each token that is lowered can let one other into the top k.
        let lowered = repeats.len() + self.settings.biases.len();
        Some(top_k.saturating_add(lowered))
    }

    /// `None` if the biases leave no candidate.
    fn pick(&mut self, mut candidates: Vec<Candidate>, repeats: &Repeats) -> Option<u32> {
        let settings = &self.settings;
        candidates.retain_mut(|candidate| {
            settings.adjust(candidate, repeats);
            candidate.logit.is_finite()
        });

        if let Some(top_k) = settings.effective_top_k()
            && top_k < candidates.len()
        {
            candidates.select_nth_unstable_by(top_k, best_first);
            candidates.truncate(top_k);
        }
        if settings.typical_p < 1.0 {
            keep_typical(&mut candidates, settings.typical_p);
        }

        candidates.sort_unstable_by(best_first);
        let best = *candidates.first()?;
        if settings.temperature == 0.0 {
            return Some(best.token);
        }

        if settings.top_p < 1.0 {
            keep_first(&mut candidates, settings.top_p);
        }
        let min_logit = best.logit + settings.min_p.ln();
        candidates.retain(|candidate| candidate.logit >= min_logit);

        let draw = self.random.f32();
        let drawn = index_at_mass(&candidates, settings.temperature, draw);
        Some(candidates[drawn].token)
    }
}

fn no_token_is_left() -> Error {
    Error::Input("logit_bias or ignore_eos rules out every token that could come next".into())
}

fn grammar_failed(error: anyhow::Error) -> Error {
    Error::Input(format!("the schema or grammar cannot be followed: {error}"))
}

fn every_candidate(logits: &[f32]) -> Vec<Candidate> {
    (0..)
        .zip(logits)
        .map(|(token, &logit)| Candidate { token, logit })
        .collect()
}

fn candidates_for(tokens: &[u32], logits: &[f32]) -> Vec<Candidate> {
    let candidate = |&token: &u32| Candidate {
        token,
        logit: logits[token as usize],
    };
    tokens.iter().map(candidate).collect()
}

/// Of equal logits, the lower token comes first.
fn best_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.logit.total_cmp(&a.logit).then(a.token.cmp(&b.token))
}

fn softmax(candidates: &[Candidate], temperature: f32) -> Vec<f64> {
    let logits = candidates.iter().map(|candidate| candidate.logit);
    let peak = logits.clone().fold(f32::MIN, f32::max);
    let weight = |logit: f32| f64::from(((logit - peak) / temperature).exp());
    let mut weights: Vec<f64> = logits.map(weight).collect();

    let total: f64 = weights.iter().sum();
    for weight in &mut weights {
        *weight /= total;
    }
    weights
}

/// The first index at which the probabilities so far add up to `mass`.
fn index_at_mass(candidates: &[Candidate], temperature: f32, mass: f32) -> usize {
    let mut remaining = f64::from(mass);
    for (index, probability) in softmax(candidates, temperature).into_iter().enumerate() {
        remaining -= probability;
        if remaining <= 0.0 {
            return index;
        }
    }
    // Rounding can leave the total just short of the mass.
    candidates.len().saturating_sub(1)
}

/// Keeps the first candidates, until their probabilities add up to `mass`.
fn keep_first(candidates: &mut Vec<Candidate>, mass: f32) {
    let last = index_at_mass(candidates, 1.0, mass);
    candidates.truncate(last + 1);
}

/// Keeps the candidates whose surprise is nearest the distribution's entropy.
fn keep_typical(candidates: &mut Vec<Candidate>, mass: f32) {
    // Surprise is a constant minus the logit, so the entropy corresponds to the mean logit.
    let mut mean = 0.0;
    for (candidate, probability) in candidates.iter().zip(softmax(candidates, 1.0)) {
        mean += probability * f64::from(candidate.logit);
    }
    let distance = |candidate: &Candidate| (candidate.logit - mean as f32).abs();
    candidates.sort_by(|a, b| distance(a).total_cmp(&distance(b)));
    keep_first(candidates, mass);
}

#[cfg(test)]
mod tests;
