//! The kernels' logic, through their CPU dialect.

use gguf::{Format, Gguf};
use rayon::prelude::*;

use super::emulator::{self, Coverage, MatrixUnit};
use super::launch::Kernel;
use super::*;
use crate::device::best_of;
use crate::self_test::{cases, relative_error};
use crate::synthetic::{self, Random, SMALL};
use crate::{Candidate, Shape};

const ONE_LAYER: Shape = Shape { layers: 1, ..SMALL };

fn model(shape: &Shape, format: Format) -> Gguf {
    synthetic::file(shape, &[format], true).unwrap()
}

fn emulate(file: &Gguf, context: usize, batch: usize) -> Result<Engine> {
    emulator::load(file, context, batch, MatrixUnit::Mma, &Coverage::default())
}

#[test]
fn the_self_test_passes_and_reaches_every_kernel() {
    check_self_test(MatrixUnit::Mma);
}

#[test]
fn the_self_test_passes_in_the_layout_of_gfx11() {
    check_self_test(MatrixUnit::Wmma);
}

fn check_self_test(unit: MatrixUnit) {
    let coverage = Coverage::default();
    let load = |file: &Gguf, context, batch| emulator::load(file, context, batch, unit, &coverage);
    let checks: Vec<_> = cases()
        .par_iter()
        .flat_map(|case| case.run(load).unwrap())
        .collect();

    for check in &checks {
        println!("{check:?}");
    }
    assert!(checks.iter().all(crate::Check::passed));
    assert_eq!(
        *coverage.lock().unwrap(),
        Kernel::all().into_iter().collect()
    );
}

#[test]
fn the_self_test_notices_a_wrong_model() {
    let shape = Shape {
        norm_epsilon: 1e-4,
        ..ONE_LAYER
    };
    let wrong_model = synthetic::file(&shape, &[Format::F32], false).unwrap();
    let checks = cases()[0].run(|_, context, batch| emulate(&wrong_model, context, batch));
    assert!(checks.unwrap().iter().all(|check| !check.passed()));
}

#[test]
fn a_reused_prefix_gives_the_logits_of_a_fresh_start() {
    let file = model(&ONE_LAYER, Format::F16);
    let first = Random(1).tokens(50, SMALL.vocabulary);
    let second = [&first[..21], &Random(2).tokens(14, SMALL.vocabulary)].concat();

    let mut reused = emulate(&file, 64, 16).unwrap();
    reused.eval(&first).unwrap();
    assert_eq!(reused.reuse_prefix(&second), 21);
    reused.eval(&second[21..]).unwrap();

    let mut fresh = emulate(&file, 64, 16).unwrap();
    fresh.feed(&second[..34]).unwrap();
    fresh.eval(&second[34..]).unwrap();

    let error = relative_error(reused.logits().unwrap(), fresh.logits().unwrap());
    assert!(error < 0.004);
}

#[test]
fn the_best_tokens_are_those_of_a_full_search() {
    let shape = Shape {
        vocabulary: 1001,
        ..ONE_LAYER
    };
    let mut engine = emulate(&model(&shape, Format::Q8_0), 8, 8).unwrap();
    engine.eval(&[3]).unwrap();

    let mut all: Vec<_> = Candidate::numbered(0, engine.logits().unwrap()).collect();
    let searched = best_of(all.iter().copied(), 40);
    all.sort_by(|a, b| b.logit.total_cmp(&a.logit));
    assert_eq!(searched, all[..40]);

    for count in [0, 1, 7, 40, 1001, usize::MAX] {
        assert_eq!(
            engine.best(count).unwrap(),
            all[..count.min(shape.vocabulary)]
        );
    }
}

#[test]
fn a_model_that_cannot_run_is_refused_before_the_device_is_opened() {
    let gpu = GpuInfo {
        name: "CUDA9".into(),
        description: String::new(),
        target: "sm_90".into(),
        total_bytes: 8 << 20,
        free_bytes: 8 << 20,
    };
    let refusal = |shape, context| {
        let file = model(&shape, Format::Q8_0);
        load(&file, &gpu, context, 64).err().unwrap().to_string()
    };

    assert_eq!(
        refusal(SMALL, 8192),
        "the model needs 2 MiB for weights and 11 MiB for a context of 8192 tokens, \
         but CUDA9 has 8 MiB free; use a shorter context or a smaller quantisation"
    );

    let odd_heads = Shape {
        head_size: 96,
        ..SMALL
    };
    assert!(refusal(odd_heads, 64).contains("heads of 64 or 128 values"));
    assert!(refusal(SMALL, 64).contains("there is no device CUDA9"));
}
