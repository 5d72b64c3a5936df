//! The public interface, on the CPU.

use engine::synthetic::{self, Random, SMALL};
use engine::{Engine, Error, Options, Shape};
use gguf::{Format, Gguf, Tensor, Writer};

fn model() -> Writer {
    synthetic::model(&Shape { layers: 1, ..SMALL }, &[Format::F16], true)
}

fn load(model: &Writer, context: usize) -> engine::Result<Engine> {
    Engine::load(
        &Gguf::from_bytes(model.to_bytes()).unwrap(),
        &Options {
            gpu: None,
            context,
            batch: 4,
            threads: 1,
        },
    )
}

fn logits(model: &Writer) -> Vec<f32> {
    let mut engine = load(model, 16).unwrap();
    engine.eval(&Random(1).tokens(9, SMALL.vocabulary)).unwrap();
    engine.logits().unwrap().to_vec()
}

fn floats(values: &[f32]) -> Tensor {
    Tensor::new(
        Format::F32,
        values.len(),
        values.iter().flat_map(|x| x.to_le_bytes()).collect(),
    )
}

#[test]
fn unsupported_models_are_refused_with_the_cause() {
    for (model, expected) in [
        (
            model().set("general.architecture", "gemma3"),
            "the architecture \"gemma3\" is not supported",
        ),
        (
            model().set("llama.expert_count", 8u32),
            "mixture-of-experts",
        ),
        (model().set("split.count", 2u32), "split over several files"),
        (
            model().set("llama.block_count", 2u32),
            "lacks the tensor blk.1.attn_norm.weight",
        ),
        (
            model().set("llama.block_count", u32::MAX),
            "llama.block_count is 4294967295",
        ),
        (
            model().set("llama.attention.head_count", 0u32),
            "head_count is 0",
        ),
        (
            model().set("llama.attention.head_count_kv", 3u32),
            "cannot share 3 key heads",
        ),
        (
            model().set("llama.feed_forward_length", 1024u32),
            "is 256 by 512, but the model's metadata implies",
        ),
        (
            model().set("llama.attention.layer_norm_rms_epsilon", f32::NAN),
            "norm epsilon of NaN",
        ),
        (
            model().set("llama.rope.scaling.type", "yarn"),
            "\"yarn\" is not supported",
        ),
        (model().set("llama.rope.freq_base", 0.0), "RoPE settings"),
        (
            model().set("llama.rope.dimension_count", 128u32),
            "RoPE settings",
        ),
        (
            model().tensor("blk.0.attn_q.bias", floats(&[0.0; 256])),
            "\"blk.0.attn_q.bias\", which is not supported",
        ),
    ] {
        let Err(Error::Model(message)) = load(model, 16) else {
            panic!("no refusal with {expected:?}")
        };
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn bad_input_leaves_the_sequence_as_it_was() {
    assert!(matches!(load(&model(), 0), Err(Error::Input(_))));
    let mut engine = load(&model(), 8).unwrap();
    assert!(matches!(engine.logits(), Err(Error::Input(_))));
    engine.eval(&[1, 2, 3]).unwrap();
    let before = engine.best(3).unwrap();
    for (tokens, expected) in [
        (&[][..], "no tokens"),
        (&[1, 300], "token 300 is outside"),
        (&[1; 6], "9 tokens do not fit"),
    ] {
        let Err(Error::Input(message)) = engine.eval(tokens) else {
            panic!("{tokens:?} was accepted")
        };
        assert!(message.contains(expected), "{message}");
    }
    assert_eq!(engine.tokens(), [1, 2, 3]);
    assert_eq!(engine.best(3).unwrap(), before);
}

#[test]
fn a_prompt_keeps_its_common_prefix_but_never_its_last_token() {
    let mut engine = load(&model(), 8).unwrap();
    engine.eval(&[1, 2, 3, 4, 5]).unwrap();
    assert_eq!(engine.reuse_prefix(&[1, 2, 3, 4, 5, 6]), 5);
    assert_eq!(engine.reuse_prefix(&[1, 2, 3, 4, 5]), 4);
    assert_eq!(engine.reuse_prefix(&[1, 2, 9, 4, 5]), 2);
    assert_eq!(engine.reuse_prefix(&[]), 0);
}

#[test]
fn rope_factors_divide_each_frequency() {
    let close = |a: &[f32], b: &[f32]| a.iter().zip(b).all(|(x, y)| (x - y).abs() < 0.02);
    let with_factors =
        |factors: Vec<f32>| logits(model().tensor("rope_freqs.weight", floats(&factors)));

    let stretched = logits(model().set("llama.rope.scaling.factor", 4.0));
    assert!(!close(&stretched, &logits(&model())));
    assert!(close(&stretched, &with_factors(vec![4.0; 32])));

    // Pair i turns at base^(-i / 32), so these factors raise the base from 10,000 to 500,000.
    let rebased = logits(model().set("llama.rope.freq_base", 500_000.0));
    assert!(!close(&rebased, &logits(&model())));
    assert!(close(
        &rebased,
        &with_factors((0..32).map(|pair| 50f32.powf(pair as f32 / 32.0)).collect())
    ));
}
