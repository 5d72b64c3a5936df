//! Picks the next token. The steps and their order are llama.cpp's: biases and penalties, top-k, typical, top-p,
//! min-p, temperature.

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
    /// The penalties count tokens among so many of the latest.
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

pub struct Sampler {
    settings: Sampling,
    random: fastrand::Rng,
}

impl Sampler {
    pub fn new(settings: Sampling) -> Self {
        Self {
            random: settings
                .seed
                .map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed),
            settings,
        }
    }

    pub fn next(&mut self, engine: &mut Engine) -> Result<u32> {
        let repeats = self.repeats(engine.tokens());
        let candidates = match self.shortlist(repeats.len()) {
            Some(count) => engine.best(count)?,
            None => (0..)
                .zip(engine.logits()?)
                .map(|(token, &logit)| Candidate { token, logit })
                .collect(),
        };
        if candidates
            .iter()
            .any(|candidate| !candidate.logit.is_finite())
        {
            return Err(Error::Model(
                "the model's output is not a number; its weights may be damaged".into(),
            ));
        }
        self.pick(candidates, &repeats)
            .ok_or_else(|| Error::Input("logit_bias rules out every token".into()))
    }

    /// How often each token is among the latest, if there is a penalty for it.
    fn repeats(&self, history: &[u32]) -> BTreeMap<u32, f32> {
        let settings = &self.settings;
        let mut counts = BTreeMap::new();
        if settings.repeat_penalty != 1.0
            || settings.presence_penalty != 0.0
            || settings.frequency_penalty != 0.0
        {
            history
                .iter()
                .rev()
                .take(settings.repeat_last_n)
                .for_each(|&token| *counts.entry(token).or_default() += 1.0);
        }
        counts
    }

    fn kept(&self) -> Option<usize> {
        // With typical sampling even a greedy pick may not be the likeliest token.
        let greedy = self.settings.temperature == 0.0 && self.settings.typical_p >= 1.0;
        Some(if greedy { 1 } else { self.settings.top_k }).filter(|&count| count > 0)
    }

    /// How many of the best raw logits must contain the top k after adjustment. A GPU then need not send the rest.
    fn shortlist(&self, penalised: usize) -> Option<usize> {
        let settings = &self.settings;
        let only_lowers = settings.repeat_penalty >= 1.0
            && settings.presence_penalty >= 0.0
            && settings.frequency_penalty >= 0.0
            && settings.biases.values().all(|&bias| bias <= 0.0);
        self.kept()
            .filter(|_| only_lowers)
            .map(|kept| kept.saturating_add(penalised + settings.biases.len()))
    }

    fn pick(
        &mut self,
        mut candidates: Vec<Candidate>,
        repeats: &BTreeMap<u32, f32>,
    ) -> Option<u32> {
        let settings = &self.settings;
        candidates.retain_mut(|Candidate { token, logit }| {
            *logit += settings.biases.get(token).unwrap_or(&0.0);
            if let Some(count) = repeats.get(token) {
                *logit = if *logit > 0.0 {
                    *logit / settings.repeat_penalty
                } else {
                    *logit * settings.repeat_penalty
                };
                *logit -= count * settings.frequency_penalty + settings.presence_penalty;
            }
            logit.is_finite()
        });
        let best_first =
            |a: &Candidate, b: &Candidate| b.logit.total_cmp(&a.logit).then(a.token.cmp(&b.token));
        if let Some(kept) = self.kept().filter(|&kept| kept < candidates.len()) {
            candidates.select_nth_unstable_by(kept, best_first);
            candidates.truncate(kept);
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
            candidates.truncate(count_to_reach(&candidates, 1.0, settings.top_p));
        }
        candidates.retain(|candidate| candidate.logit >= best.logit + settings.min_p.ln());
        Some(
            candidates[count_to_reach(&candidates, settings.temperature, self.random.f32()) - 1]
                .token,
        )
    }
}

fn probabilities(candidates: &[Candidate], temperature: f32) -> Vec<f64> {
    let peak = candidates
        .iter()
        .map(|candidate| candidate.logit)
        .fold(f32::MIN, f32::max);
    let mut weights: Vec<f64> = candidates
        .iter()
        .map(|c| ((c.logit - peak) / temperature).exp().into())
        .collect();
    let total: f64 = weights.iter().sum();
    weights.iter_mut().for_each(|weight| *weight /= total);
    weights
}

/// How many of the first candidates it takes for their probabilities to reach `mass`.
fn count_to_reach(candidates: &[Candidate], temperature: f32, mass: f32) -> usize {
    let mut left = f64::from(mass);
    let reached = probabilities(candidates, temperature)
        .into_iter()
        .position(|probability| {
            left -= probability;
            left <= 0.0
        });
    reached.map_or(candidates.len(), |index| index + 1)
}

/// Keeps the candidates whose surprise is nearest the distribution's entropy.
fn keep_typical(candidates: &mut Vec<Candidate>, mass: f32) {
    // Surprise and logit differ by a constant, so the entropy corresponds to the mean logit.
    let weighted = probabilities(candidates, 1.0).into_iter().zip(&*candidates);
    let mean = weighted
        .map(|(probability, candidate)| probability * f64::from(candidate.logit))
        .sum::<f64>() as f32;
    candidates.sort_by(|a, b| (a.logit - mean).abs().total_cmp(&(b.logit - mean).abs()));
    candidates.truncate(count_to_reach(candidates, 1.0, mass));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn candidates(logits: impl IntoIterator<Item = f32>) -> Vec<Candidate> {
        (0..)
            .zip(logits)
            .map(|(token, logit)| Candidate { token, logit })
            .collect()
    }

    #[test]
    fn draws_follow_the_filtered_distribution() {
        let plain = || Sampling {
            seed: Some(1),
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            ..Sampling::default()
        };
        for (settings, weights) in [
            (plain(), [1.0, 4.0, 3.0, 2.0]),
            (
                Sampling {
                    temperature: 0.5,
                    ..plain()
                },
                [1.0, 16.0, 9.0, 4.0],
            ),
            (
                Sampling {
                    temperature: 0.0,
                    ..plain()
                },
                [0.0, 1.0, 0.0, 0.0],
            ),
            (
                Sampling {
                    top_k: 2,
                    ..plain()
                },
                [0.0, 4.0, 3.0, 0.0],
            ),
            (
                Sampling {
                    top_p: 0.75,
                    ..plain()
                },
                [0.0, 4.0, 3.0, 2.0],
            ),
            (
                Sampling {
                    top_p: 0.0,
                    ..plain()
                },
                [0.0, 1.0, 0.0, 0.0],
            ),
            (
                Sampling {
                    min_p: 0.6,
                    ..plain()
                },
                [0.0, 4.0, 3.0, 0.0],
            ),
            (
                Sampling {
                    typical_p: 0.45,
                    ..plain()
                },
                [0.0, 0.0, 3.0, 2.0],
            ),
            (
                Sampling {
                    presence_penalty: 2f32.ln(),
                    ..plain()
                },
                [1.0, 2.0, 3.0, 2.0],
            ),
            (
                Sampling {
                    frequency_penalty: 2f32.ln(),
                    ..plain()
                },
                [1.0, 1.0, 3.0, 2.0],
            ),
            (
                Sampling {
                    repeat_penalty: 2.0,
                    ..plain()
                },
                [1.0, 2.0, 3.0, 2.0],
            ),
            (
                Sampling {
                    biases: [(0, 5f32.ln()), (2, f32::NEG_INFINITY)].into(),
                    ..plain()
                },
                [5.0, 4.0, 0.0, 2.0],
            ),
        ] {
            let (mut sampler, mut shares) = (Sampler::new(settings), [0.0f32; 4]);
            let repeats = sampler.repeats(&[1, 1]);
            for _ in 0..4000 {
                let token = sampler
                    .pick(candidates([1.0, 4.0, 3.0, 2.0].map(f32::ln)), &repeats)
                    .unwrap();
                shares[token as usize] += 1.0 / 4000.0;
            }
            let expected = weights.map(|weight| weight / weights.iter().sum::<f32>());
            let close =
                |(share, expected): (&f32, f32)| (share - expected).abs() <= 0.025f32.min(expected);
            assert!(
                shares.iter().zip(expected).all(close),
                "{shares:?}, expected {expected:?}"
            );
        }
    }

    #[test]
    fn a_shortlist_picks_what_the_whole_vocabulary_would() {
        let mut random = fastrand::Rng::with_seed(2);
        for seed in 0..500 {
            let settings = Sampling {
                seed: Some(seed),
                top_k: random.usize(1..6),
                repeat_penalty: 0.8 + random.f32(),
                presence_penalty: random.f32() * 4.0 - 0.5,
                biases: [(random.u32(..30), 1.0 - 8.0 * random.f32())].into(),
                ..Sampling::default()
            };
            let mut all = candidates((0..30).map(|_| random.f32() * 4.0 - 2.0));
            all.sort_by(|a, b| b.logit.total_cmp(&a.logit));
            let mut sampler = Sampler::new(settings.clone());
            let repeats = sampler.repeats(&[(); 10].map(|()| random.u32(..30)));
            let short = all[..sampler.shortlist(repeats.len()).unwrap_or(30)].to_vec();
            assert_eq!(
                sampler.pick(short, &repeats),
                Sampler::new(settings).pick(all, &repeats)
            );
        }
    }
}
