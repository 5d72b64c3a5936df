//! The kernels' logic, through their CPU dialect.

use std::collections::HashSet;

use gguf::{Format, Gguf, Tensor, Writer};
use half::f16;
use rayon::prelude::*;

use super::emulator::{self, Coverage, MatrixUnit};
use super::launch::Kernel;
use super::packing::Packing;
use super::*;
use crate::self_test::{cases, options, relative_error};
use crate::synthetic::{self, Random, SMALL};
use crate::{Append, Candidate, Logits, Shape};

const ONE_LAYER: Shape = Shape { layers: 1, ..SMALL };

fn model(shape: &Shape, format: Format) -> Gguf {
    synthetic::file(shape, &[format], true).unwrap()
}

fn emulate(file: &Gguf, options: &Options) -> Result<Engine> {
    emulator::load(file, options, MatrixUnit::Mma, &Coverage::default())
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
    let load = |file: &Gguf, options: &Options| emulator::load(file, options, unit, &coverage);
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
    let case = &cases()[0];
    let shape = Shape {
        norm_epsilon: 1e-4,
        ..case.shape
    };
    let wrong_model = synthetic::file(&shape, &case.formats, false).unwrap();
    let checks = case.run(|_, options| emulate(&wrong_model, options));
    assert!(checks.unwrap().iter().all(|check| !check.passed()));
}

/// Checks lists of every length, after a step with this many outputs. Returns whether the longest
/// shortlist was had without fetching logits.
fn picks_the_best_unaided(file: &Gguf, outputs: usize) -> bool {
    let coverage = Coverage::default();
    let mut engine = emulator::load(file, &options(2, 8, 8), MatrixUnit::Mma, &coverage).unwrap();
    let append = |sequence| Append {
        sequence,
        tokens: &[3],
        logits: Logits::Last,
    };
    engine.step(&[append(1), append(0)][2 - outputs..]).unwrap();
    engine.best(0, SHORTLIST).unwrap();
    let is_unaided = !coverage.lock().unwrap().contains(&Kernel::Copy);

    let mut all: Vec<_> = Candidate::numbered(0, engine.logits(0).unwrap()).collect();
    all.sort_by(|a, b| b.logit.total_cmp(&a.logit));
    for count in [0, 1, 40, SHORTLIST, SHORTLIST + 1, usize::MAX] {
        assert_eq!(engine.best(0, count).unwrap(), all[..count.min(all.len())]);
    }
    is_unaided
}

#[test]
fn the_best_tokens_are_those_of_a_full_search() {
    let shape = |vocabulary| Shape {
        width: 32,
        hidden: 32,
        vocabulary,
        ..ONE_LAYER
    };
    // The largest gives some bands a second turn.
    for (vocabulary, outputs) in [(1001, 1), (1001, 2), (135_001, 2)] {
        let file = model(&shape(vocabulary), Format::Q8_0);
        assert!(picks_the_best_unaided(&file, outputs));
    }

    let mut all_equal = synthetic::model(&shape(3000), &[Format::Q8_0], true);
    all_equal.tensor("output_norm.weight", floats(32, &[0.0; 32]));
    let all_equal = Gguf::from_bytes(all_equal.to_bytes()).unwrap();
    assert!(!picks_the_best_unaided(&all_equal, 2));
}

fn floats(columns: usize, values: &[f32]) -> Tensor {
    let bytes = values.iter().flat_map(|value| value.to_le_bytes());
    Tensor::new(Format::F32, columns, bytes.collect())
}

#[test]
fn gated_values_may_pass_the_largest_f16() {
    // With these gains, gates and up values are both in the hundreds.
    let mut model = synthetic::model(&ONE_LAYER, &[Format::F16], true);
    model.tensor(
        "blk.0.ffn_norm.weight",
        floats(SMALL.width, &[300.0; SMALL.width]),
    );
    check_agreement_with_the_cpu(&model, 0.01);
}

/// For one token, and for a batch. Returns the kernels that ran.
fn check_agreement_with_the_cpu(model: &Writer, tolerance: f32) -> HashSet<Kernel> {
    let file = Gguf::from_bytes(model.to_bytes()).unwrap();
    let options = options(1, 4, 4);
    let coverage = Coverage::default();
    let mut gpu = emulator::load(&file, &options, MatrixUnit::Mma, &coverage).unwrap();
    let mut cpu = Engine::load(&file, &options).unwrap();
    for tokens in [&[1][..], &[2, 3]] {
        let [found, expected] = [&mut gpu, &mut cpu].map(|engine| {
            engine.eval_each(0, tokens, |_| {}).unwrap();
            engine.logits(0).unwrap().to_vec()
        });
        let error = relative_error(&found, &expected);
        assert!(error < tolerance, "{error}");
    }
    coverage.lock().unwrap().clone()
}

#[test]
fn q4_k_weights_of_any_size_keep_their_values() {
    let format = Format::Q4_K;
    let sizes = [
        (0.000_001, 0.000_008, true),
        (0.0039, 0.03, true),
        (0.001, 7.9, true),
        (0.004, 0.03, false),
        (-0.05, 0.03, false),
        (0.001, 8.0, false),
    ];
    for (scale, minimum, is_compact) in sizes {
        let random = Random(3).matrix(format, SMALL.width, SMALL.vocabulary);
        let mut bytes = random.bytes().to_vec();
        for block in bytes.chunks_mut(format.block_bytes()) {
            block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
            block[2..4].copy_from_slice(&f16::from_f32(minimum).to_le_bytes());
        }
        let mut model = synthetic::model(&ONE_LAYER, &[Format::F16], false);
        model.tensor("output.weight", Tensor::new(format, SMALL.width, bytes));

        let kernels = check_agreement_with_the_cpu(&model, 0.02);
        assert_eq!(kernels.contains(&Kernel::Vector(Packing::Q4K)), is_compact);
    }
}

#[test]
fn what_is_not_a_number_does_not_outlast_its_sequence() {
    let mut embedding = vec![1.0; SMALL.vocabulary * SMALL.width];
    embedding[0] = f32::NAN;
    let mut model = synthetic::model(&ONE_LAYER, &[Format::F16], false);
    model.tensor("token_embd.weight", floats(SMALL.width, &embedding));
    let file = Gguf::from_bytes(model.to_bytes()).unwrap();

    let mut engine = emulate(&file, &options(1, 4, 4)).unwrap();
    engine.eval(0, &[1, 1, 0]).unwrap();
    assert!(engine.logits(0).unwrap()[0].is_nan());
    engine.truncate(0, 0);
    engine.eval(0, &[1]).unwrap();
    assert!(engine.logits(0).unwrap()[0].is_finite());
}

#[test]
fn a_model_that_cannot_run_is_refused_before_the_device_is_opened() {
    let gpu = GpuInfo {
        name: "CUDA9".into(),
        description: String::new(),
        target: "sm_90".into(),
        total_bytes: 8 << 20,
        free_bytes: 8 << 20,
        _context: None,
    };
    let refusal = |shape, context| {
        let file = model(&shape, Format::Q8_0);
        load(&file, &gpu, &options(1, context, 64))
            .err()
            .unwrap()
            .to_string()
    };

    assert_eq!(
        refusal(SMALL, 8192),
        "the model needs 2 MiB for weights and 12 MiB for a context of 8192 tokens, \
         but CUDA9 has 8 MiB free; use a shorter context or a smaller quantisation"
    );

    let odd_heads = Shape {
        head_size: 96,
        ..SMALL
    };
    assert!(refusal(odd_heads, 64).contains("heads of 64, 128 or 256 values"));
    assert!(refusal(SMALL, 64).contains("there is no device CUDA9"));
}
