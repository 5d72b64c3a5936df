use gguf::Format;

use super::*;
use crate::forward::{Llama, Model};
use crate::reference::Reference;
use crate::self_test::relative_error;
use crate::synthetic::{self, Random, SMALL};
use crate::weights::Weights;

const TOKENS: usize = 43;

/// Heads of three groups, five to a key head, and a vocabulary that ends inside a strip.
const ODD: Shape = Shape {
    width: 96,
    hidden: 160,
    heads: 10,
    kv_heads: 2,
    head_size: 96,
    vocabulary: 77,
    ..SMALL
};

fn capacity(shape: Shape) -> Capacity {
    Capacity {
        shape,
        context: TOKENS,
        batch: TOKENS,
    }
}

fn cpu(shape: Shape, threads: usize, instruction_set: usize) -> Cpu {
    let kernels = kernels::available().remove(instruction_set);
    Cpu::with_kernels(capacity(shape), threads, kernels).unwrap()
}

/// Every token's logits, computed `batch_size` tokens at a time.
fn logits(device: impl Device, shape: Shape, formats: &[Format], batch_size: usize) -> Vec<f32> {
    let file = synthetic::file(&shape, formats, false).unwrap();
    let weights = Weights::read(&file, &shape).unwrap();
    let mut model = Llama::load(device, &weights, TOKENS).unwrap();
    let tokens = Random(7).tokens(TOKENS + 5, shape.vocabulary);
    let (sequence, other_sequence) = tokens.split_at(TOKENS);

    // What another sequence left in the cache must not matter.
    let earlier = Batch {
        tokens: other_sequence,
        position: 0,
        logits: Logits::None,
    };
    model.run(earlier).unwrap();

    let wanted = if batch_size == 1 {
        Logits::Last
    } else {
        Logits::All
    };
    let mut all = Vec::new();
    for (index, tokens) in sequence.chunks(batch_size).enumerate() {
        let batch = Batch {
            tokens,
            position: index * batch_size,
            logits: wanted,
        };
        model.run(batch).unwrap();
        all.extend(model.logits().unwrap());
    }
    all
}

fn assert_agrees_with_the_reference(shape: Shape, formats: &[Format]) {
    let expected = logits(Reference::new(capacity(shape)), shape, formats, TOKENS);
    // Quantised weights meet activations rounded to 8 bits. With floats, only the cache is rounded.
    let tolerance = if formats[0].is_quantized() {
        0.03
    } else {
        0.001
    };

    for kernels in kernels::available() {
        let name = kernels.name();
        let cpu = Cpu::with_kernels(capacity(shape), 2, kernels).unwrap();
        let found = logits(cpu, shape, formats, TOKENS);
        assert_eq!(found.len(), expected.len());

        let error = relative_error(&found, &expected);
        assert!(error < tolerance, "{formats:?} with {name}: error {error}");
    }
}

#[test]
fn every_format_agrees_with_the_reference_on_every_instruction_set() {
    for format in Format::ALL {
        assert_agrees_with_the_reference(SMALL, &[format]);
    }
    let mixed = [Format::Q4_0, Format::F16, Format::Q8_0, Format::Q5_1];
    assert_agrees_with_the_reference(ODD, &mixed);
}

#[test]
fn batches_and_threads_do_not_change_a_bit() {
    let models = [
        (SMALL, &Format::ALL[..]),
        (ODD, &[Format::Q8_0, Format::BF16]),
    ];
    for (shape, formats) in models {
        for instruction_set in 0..kernels::available().len() {
            let run = |threads, batch_size| {
                let cpu = cpu(shape, threads, instruction_set);
                logits(cpu, shape, formats, batch_size)
            };
            let all_at_once = run(1, TOKENS);
            assert!(all_at_once == run(2, 1));
            assert!(all_at_once == run(3, 7));
        }
    }
}

#[test]
fn exp_is_as_close_as_it_says() {
    for hundredths in -8700..=8700 {
        let x = hundredths as f32 / 100.0;
        assert!((activations::exp(x) / x.exp() - 1.0).abs() < 1e-5, "{x}");
    }
    assert!(activations::exp(f32::NAN).is_nan());
}
