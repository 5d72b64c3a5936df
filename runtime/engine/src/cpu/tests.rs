use gguf::Format;

use super::packing::{Quantized, Strip, WORD_VECTOR_BYTES};
use super::*;
use crate::reference::Reference;
use crate::self_test::{Script, options, relative_error};
use crate::synthetic::{self, SMALL};
use crate::{Architecture, Engine, Shape};

/// Longer than a sliding window.
const SCRIPT: Script = Script {
    prompt_length: 83,
    companions: 3,
};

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

/// The logits of every output of the script.
fn logits<D: Device + 'static>(
    open: impl FnOnce(Capacity) -> Result<D>,
    shape: Shape,
    formats: &[Format],
    batch: usize,
) -> Vec<f32> {
    let file = synthetic::file(&shape, formats, false).unwrap();
    let options = options(SCRIPT.sequences(), SCRIPT.context(), batch);
    let mut engine = Engine::load_on(&file, &options, |capacity, _| open(capacity)).unwrap();
    let phases = SCRIPT.play(&mut engine).unwrap();
    phases
        .into_iter()
        .flat_map(|phase| phase.logits.concat())
        .collect()
}

fn assert_agrees_with_the_reference(shape: Shape, formats: &[Format]) {
    let expected = logits(|capacity| Ok(Reference::new(capacity)), shape, formats, 128);
    // Quantised weights meet activations rounded to 8 bits. With floats, only the cache is rounded.
    let tolerance = if formats[0].is_quantized() {
        0.03
    } else {
        0.002
    };

    for kernels in kernels::available() {
        let name = kernels.name();
        let open = |capacity| Cpu::with_kernels(capacity, 2, kernels);
        let found = logits(open, shape, formats, 128);
        assert_eq!(found.len(), expected.len());

        let error = relative_error(&found, &expected);
        assert!(
            error < tolerance,
            "{shape:?} in {formats:?} with {name}: error {error}"
        );
    }
}

#[test]
fn every_architecture_agrees_with_the_reference() {
    for architecture in Architecture::ALL {
        assert_agrees_with_the_reference(synthetic::small(architecture), &[Format::F32]);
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
        (synthetic::small(Architecture::Gemma3), &[Format::Q4_K]),
        (synthetic::small(Architecture::Qwen3Moe), &[Format::Q4_0]),
    ];
    for (shape, formats) in models {
        for instruction_set in 0..kernels::available().len() {
            let run = |threads, batch| {
                let kernels = kernels::available().remove(instruction_set);
                let open = |capacity| Cpu::with_kernels(capacity, threads, kernels);
                logits(open, shape, formats, batch)
            };
            let all_at_once = run(1, 128);
            assert!(all_at_once == run(2, 1));
            assert!(all_at_once == run(3, 7));
        }
    }
}

#[test]
fn the_largest_quants_overflow_no_sum() {
    for format in Format::ALL {
        let Some(layout) = Quantized::of(format) else {
            continue;
        };
        // With factors of 1 every result is a small integer, which all sets must get exactly.
        let factors = half::f16::ONE
            .to_le_bytes()
            .repeat(layout.factors() * LANES);
        for (weight_byte, input) in [(0xff, 127.0), (0xff, -127.0), (0, 127.0), (0, -127.0)] {
            let mut bytes = vec![weight_byte; layout.bits * WORD_VECTOR_BYTES];
            bytes.extend(&factors);
            let strip = Strip {
                format,
                bytes: &bytes,
            };
            let weights: f32 = strip.row(0).flatten().sum();

            let mut block = Block::default();
            block.set(&[input; LANES]);
            for kernels in kernels::available() {
                for tokens in [1, 3, 67] {
                    let mut out = vec![ZERO; tokens];
                    kernels.multiply(strip, &vec![block; tokens], &mut out);
                    let expected = vec![[weights * input; LANES]; tokens];
                    assert_eq!(out, expected, "{format:?} with {}", kernels.name());
                }
            }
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
