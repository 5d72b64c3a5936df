use gguf::{Format, Gguf};

use super::*;
use crate::forward::{Llama, Model};
use crate::reference::Reference;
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

fn plan(shape: Shape) -> Plan {
    Plan {
        shape,
        context: TOKENS,
        batch: TOKENS,
    }
}

/// Every token's logits, computed `batch` tokens at a time over a cache that another sequence has used.
fn logits(device: impl Device, shape: Shape, formats: &[Format], batch: usize) -> Vec<f32> {
    let file = Gguf::from_bytes(synthetic::model(&shape, formats, false).to_bytes()).unwrap();
    let mut model = Llama::load(device, &Weights::read(&file, &shape).unwrap(), TOKENS).unwrap();
    let tokens = Random(7).tokens(TOKENS + 5, shape.vocabulary);
    model
        .run(Batch {
            tokens: &tokens[TOKENS..],
            position: 0,
            logits: Logits::None,
        })
        .unwrap();
    let mut all = Vec::new();
    for (index, tokens) in tokens[..TOKENS].chunks(batch).enumerate() {
        let logits = if batch == 1 {
            Logits::Last
        } else {
            Logits::All
        };
        model
            .run(Batch {
                tokens,
                position: index * batch,
                logits,
            })
            .unwrap();
        all.extend(model.logits().unwrap());
    }
    all
}

#[test]
fn every_format_agrees_with_the_reference_on_every_instruction_set() {
    let mixed: &[Format] = &[Format::Q4_0, Format::F16, Format::Q8_0, Format::Q5_1];
    let single = Format::ALL
        .iter()
        .map(|format| (SMALL, std::slice::from_ref(format)));
    for (shape, formats) in single.chain([(ODD, mixed)]) {
        let expected = logits(Reference::new(plan(shape)), shape, formats, TOKENS);
        // Quantised weights meet activations rounded to 8 bits. Floats lose only to the f16 cache.
        let tolerance = if formats[0].is_quantized() {
            0.03
        } else {
            0.001
        };
        for kernels in kernels::available() {
            let name = kernels.name();
            let found = logits(
                Cpu::with_kernels(plan(shape), 2, kernels).unwrap(),
                shape,
                formats,
                TOKENS,
            );
            assert_eq!(found.len(), expected.len());
            let squares = |values: &mut dyn Iterator<Item = f32>| {
                values.map(|value| value * value).sum::<f32>()
            };
            let error = squares(&mut found.iter().zip(&expected).map(|(a, b)| a - b));
            let error = (error / squares(&mut expected.iter().copied())).sqrt();
            assert!(error < tolerance, "{formats:?} with {name}: error {error}");
        }
    }
}

#[test]
fn batches_and_threads_do_not_change_a_bit() {
    for (shape, formats) in [
        (SMALL, &Format::ALL[..]),
        (ODD, &[Format::Q8_0, Format::BF16]),
    ] {
        for set in 0..kernels::available().count() {
            let run = |threads, batch| {
                let cpu =
                    Cpu::with_kernels(plan(shape), threads, kernels::available().nth(set).unwrap());
                logits(cpu.unwrap(), shape, formats, batch)
            };
            let whole = run(1, TOKENS);
            assert!(whole == run(2, 1) && whole == run(3, 7));
        }
    }
}

#[test]
fn exp_is_as_close_as_it_says() {
    for x in (-8700..=8700).map(|hundredths| hundredths as f32 / 100.0) {
        assert!((activations::exp(x) / x.exp() - 1.0).abs() < 1e-5, "{x}");
    }
    assert!(activations::exp(f32::NAN).is_nan());
}
