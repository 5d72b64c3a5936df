//! Picks the next token. The steps and their order are llama.cpp's: biases and penalties, top-k,
//! typical, top-p, min-p, temperature.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use engine::{Candidate, Engine, Error, Result};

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
}

impl Sampler {
    pub fn new(settings: Sampling) -> Self {
        let random = match settings.seed {
            Some(seed) => fastrand::Rng::with_seed(seed),
            None => fastrand::Rng::new(),
        };
        Self { settings, random }
    }

    pub fn next(&mut self, engine: &mut Engine) -> Result<u32> {
        let repeats = self.repeats(engine.tokens(0));
        let candidates = match self.shortlist_size(&repeats) {
            Some(count) => engine.best(0, count)?,
            None => every_candidate(engine.logits(0)?),
        };

        let is_finite = |candidate: &Candidate| candidate.logit.is_finite();
        if !candidates.iter().all(is_finite) {
            return Err(Error::Model(
                "the model's output is not a number; its weights may be damaged".into(),
            ));
        }
        self.pick(candidates, &repeats)
            .ok_or_else(|| Error::Input("logit_bias rules out every token".into()))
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

fn every_candidate(logits: &[f32]) -> Vec<Candidate> {
    (0..)
        .zip(logits)
        .map(|(token, &logit)| Candidate { token, logit })
        .collect()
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
mod tests {
    use super::*;

    /// The odds of four tokens before any filter.
    const ODDS: [f32; 4] = [1.0, 4.0, 3.0, 2.0];

    /// Turns every filter off, applies `change`, and draws after a history of token 1 twice.
    #[track_caller]
    fn assert_odds(change: fn(&mut Sampling), odds: [f32; 4]) {
        const DRAWS: usize = 4000;
        let mut settings = Sampling {
            seed: Some(1),
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            ..Sampling::default()
        };
        change(&mut settings);
        let mut sampler = Sampler::new(settings);
        let repeats = sampler.repeats(&[1, 1]);

        let mut shares = [0.0f32; 4];
        for _ in 0..DRAWS {
            let candidates = every_candidate(&ODDS.map(f32::ln));
            let token = sampler.pick(candidates, &repeats).unwrap();
            shares[token as usize] += 1.0 / DRAWS as f32;
        }

        let total: f32 = odds.iter().sum();
        let expected = odds.map(|weight| weight / total);
        for (share, wanted) in shares.into_iter().zip(expected) {
            // A token that is ruled out must never be drawn.
            let tolerance = wanted.min(0.025);
            assert!(
                (share - wanted).abs() <= tolerance,
                "{shares:?}, expected {expected:?}"
            );
        }
    }

    #[test]
    fn draws_follow_the_filtered_distribution() {
        assert_odds(|_| {}, ODDS);
        assert_odds(|s| s.temperature = 0.5, [1.0, 16.0, 9.0, 4.0]);
        assert_odds(|s| s.temperature = 0.0, [0.0, 1.0, 0.0, 0.0]);
        assert_odds(|s| s.top_k = 2, [0.0, 4.0, 3.0, 0.0]);
        assert_odds(|s| s.top_p = 0.75, [0.0, 4.0, 3.0, 2.0]);
        assert_odds(|s| s.top_p = 0.0, [0.0, 1.0, 0.0, 0.0]);
        assert_odds(|s| s.min_p = 0.6, [0.0, 4.0, 3.0, 0.0]);
        assert_odds(|s| s.typical_p = 0.45, [0.0, 0.0, 3.0, 2.0]);
        assert_odds(|s| s.presence_penalty = 2f32.ln(), [1.0, 2.0, 3.0, 2.0]);
        assert_odds(|s| s.frequency_penalty = 2f32.ln(), [1.0, 1.0, 3.0, 2.0]);
        assert_odds(|s| s.repeat_penalty = 2.0, [1.0, 2.0, 3.0, 2.0]);
        assert_odds(
            |s| s.biases = [(0, 5f32.ln()), (2, f32::NEG_INFINITY)].into(),
            [5.0, 4.0, 0.0, 2.0],
        );
    }

    #[test]
    fn a_shortlist_picks_what_the_whole_vocabulary_would() {
        const VOCABULARY: u32 = 30;
        let mut random = fastrand::Rng::with_seed(2);
        for seed in 0..500 {
            let settings = Sampling {
                seed: Some(seed),
                top_k: random.usize(1..6),
                repeat_penalty: 0.8 + random.f32(),
                presence_penalty: random.f32() * 4.0 - 0.5,
                biases: [(random.u32(..VOCABULARY), 1.0 - 8.0 * random.f32())].into(),
                ..Sampling::default()
            };
            let logits: Vec<f32> = (0..VOCABULARY).map(|_| random.f32() * 4.0 - 2.0).collect();
            let history: Vec<u32> = (0..10).map(|_| random.u32(..VOCABULARY)).collect();
            let mut all = every_candidate(&logits);
            all.sort_by(best_first);

            let mut sampler = Sampler::new(settings.clone());
            let repeats = sampler.repeats(&history);
            let size = sampler.shortlist_size(&repeats).unwrap_or(all.len());
            let from_shortlist = sampler.pick(all[..size].to_vec(), &repeats);
            let from_all = Sampler::new(settings).pick(all, &repeats);
            assert_eq!(from_shortlist, from_all);
        }
    }
}
