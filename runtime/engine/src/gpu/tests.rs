//! The kernels' logic, through their CPU dialect.

use gguf::{Format, Gguf};
use rayon::prelude::*;

use super::emulator::{self, Coverage};
use super::launch::Kernel;
use super::*;
use crate::device::best_of;
use crate::self_test::{cases, relative_error};
use crate::synthetic::{self, Random, SMALL};
use crate::{Candidate, Shape};

fn model(shape: &Shape, format: Format) -> Gguf {
    Gguf::from_bytes(synthetic::model(shape, &[format], true).to_bytes()).unwrap()
}

#[test]
fn the_self_test_passes_and_reaches_every_kernel() {
    let coverage = Coverage::default();
    let load = |file: &Gguf, context, batch| emulator::load(file, context, batch, &coverage);
    let checks: Vec<_> = cases()
        .par_iter()
        .flat_map(|case| case.run(load).unwrap())
        .collect();
    checks.iter().for_each(|check| println!("{check:?}"));
    assert!(checks.iter().all(crate::Check::passed));
    assert_eq!(*coverage.lock().unwrap(), Kernel::all().collect());
}

#[test]
fn the_self_test_notices_a_wrong_model() {
    let shape = Shape {
        layers: 1,
        norm_epsilon: 1e-4,
        ..SMALL
    };
    let other =
        Gguf::from_bytes(synthetic::model(&shape, &[Format::F32], false).to_bytes()).unwrap();
    let checks = cases()[0]
        .run(|_, context, batch| emulator::load(&other, context, batch, &Coverage::default()));
    assert!(checks.unwrap().iter().all(|check| !check.passed()));
}

#[test]
fn a_reused_prefix_gives_the_logits_of_a_fresh_start() {
    let file = model(&Shape { layers: 1, ..SMALL }, Format::F16);
    let load = || emulator::load(&file, 64, 16, &Coverage::default()).unwrap();
    let first = Random(1).tokens(50, SMALL.vocabulary);
    let second = [&first[..21], &Random(2).tokens(14, SMALL.vocabulary)].concat();

    let (mut reused, mut fresh) = (load(), load());
    reused.eval(&first).unwrap();
    assert_eq!(reused.reuse_prefix(&second), 21);
    reused.eval(&second[21..]).unwrap();
    fresh.feed(&second[..34]).unwrap();
    fresh.eval(&second[34..]).unwrap();
    assert!(relative_error(reused.logits().unwrap(), fresh.logits().unwrap()) < 0.004);
}

#[test]
fn the_best_tokens_are_those_of_a_full_search() {
    let file = model(
        &Shape {
            layers: 1,
            vocabulary: 1001,
            ..SMALL
        },
        Format::Q8_0,
    );
    let mut engine = emulator::load(&file, 8, 8, &Coverage::default()).unwrap();
    engine.eval(&[3]).unwrap();
    let mut all: Vec<_> = (0..)
        .zip(engine.logits().unwrap())
        .map(|(token, &logit)| Candidate { token, logit })
        .collect();
    let searched = best_of(all.iter().copied(), 40);
    all.sort_by(|a, b| b.logit.total_cmp(&a.logit));
    assert_eq!(searched, all[..40]);
    for count in [0, 1, 7, 40, 1001, usize::MAX] {
        assert_eq!(engine.best(count).unwrap(), all[..count.min(1001)]);
    }
}

#[test]
fn a_model_that_cannot_run_is_refused_before_the_device_is_opened() {
    let gpu = GpuInfo {
        name: "CUDA9".into(),
        description: String::new(),
        total_bytes: 8 << 20,
        free_bytes: 8 << 20,
    };
    let refusal = |shape, context| {
        load(&model(&shape, Format::Q8_0), &gpu, context, 64)
            .err()
            .unwrap()
            .to_string()
    };
    assert_eq!(
        refusal(SMALL, 8192),
        "the model needs 2 MiB for weights and 11 MiB for a context of 8192 tokens, but CUDA9 has 8 MiB free; \
         use a shorter context or a smaller quantisation"
    );
    assert!(
        refusal(
            Shape {
                head_size: 96,
                ..SMALL
            },
            64
        )
        .contains("heads of 64 or 128 values")
    );
    assert!(refusal(SMALL, 64).contains("there is no device CUDA9"));
}
