//! The public interface, on the CPU.

use engine::synthetic::{self, Random, SMALL};
use engine::{Engine, Error, Options, Shape};
use gguf::{Format, Gguf, Tensor, Value, Writer};

fn model() -> Writer {
    synthetic::model(&Shape { layers: 1, ..SMALL }, &[Format::F16], true)
}

fn load(model: &Writer, context: usize) -> engine::Result<Engine> {
    let file = Gguf::from_bytes(model.to_bytes()).unwrap();
    let options = Options {
        gpu: None,
        context,
        batch: 4,
        threads: 1,
    };
    Engine::load(&file, &options)
}

fn logits(model: &Writer) -> Vec<f32> {
    let mut engine = load(model, 16).unwrap();
    engine.eval(&Random(1).tokens(9, SMALL.vocabulary)).unwrap();
    engine.logits().unwrap().to_vec()
}

fn floats(values: &[f32]) -> Tensor {
    let bytes = values.iter().flat_map(|x| x.to_le_bytes()).collect();
    Tensor::new(Format::F32, values.len(), bytes)
}

#[track_caller]
fn assert_refused(model: &Writer, expected: &str) {
    let Err(Error::Model(message)) = load(model, 16) else {
        panic!("no refusal with {expected:?}")
    };
    assert!(message.contains(expected), "{message}");
}

#[test]
fn unsupported_models_are_refused_with_the_cause() {
    let cases: [(&str, Value, &str); _] = [
        (
            "general.architecture",
            "gemma3".into(),
            "the architecture \"gemma3\" is not supported",
        ),
        ("llama.expert_count", 8u32.into(), "mixture-of-experts"),
        ("split.count", 2u32.into(), "split over several files"),
        (
            "llama.block_count",
            2u32.into(),
            "lacks the tensor blk.1.attn_norm.weight",
        ),
        (
            "llama.block_count",
            u32::MAX.into(),
            "llama.block_count is 4294967295",
        ),
        ("llama.attention.head_count", 0u32.into(), "head_count is 0"),
        (
            "llama.attention.head_count_kv",
            3u32.into(),
            "cannot share 3 key heads",
        ),
        (
            "llama.feed_forward_length",
            1024u32.into(),
            "is 256 by 512, but the model's metadata implies",
        ),
        (
            "llama.attention.layer_norm_rms_epsilon",
            f32::NAN.into(),
            "norm epsilon of NaN",
        ),
        (
            "llama.rope.scaling.type",
            "yarn".into(),
            "\"yarn\" is not supported",
        ),
        ("llama.rope.freq_base", 0f32.into(), "RoPE settings"),
        ("llama.rope.dimension_count", 128u32.into(), "RoPE settings"),
    ];
    for (key, value, expected) in cases {
        assert_refused(model().set(key, value), expected);
    }

    assert_refused(
        model().tensor("blk.0.attn_q.bias", floats(&[0.0; 256])),
        "\"blk.0.attn_q.bias\", which is not supported",
    );
}

#[test]
fn bad_input_leaves_the_sequence_as_it_was() {
    assert!(matches!(load(&model(), 0), Err(Error::Input(_))));
    let mut engine = load(&model(), 8).unwrap();
    assert!(matches!(engine.logits(), Err(Error::Input(_))));
    engine.eval(&[1, 2, 3]).unwrap();
    let before = engine.best(3).unwrap();

    let cases = [
        (&[][..], "no tokens"),
        (&[1, 300], "token 300 is outside"),
        (&[1; 6], "9 tokens do not fit"),
    ];
    for (tokens, expected) in cases {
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
    let factors = (0..32).map(|pair| 50f32.powf(pair as f32 / 32.0)).collect();
    assert!(close(&rebased, &with_factors(factors)));
}
