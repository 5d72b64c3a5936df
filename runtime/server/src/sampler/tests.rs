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
