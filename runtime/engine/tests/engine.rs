//! The public interface, on the CPU.

use engine::synthetic::{self, Random, SMALL};
use engine::{Append, Architecture, Engine, Error, Logits, Options, Shape};
use gguf::{Format, Gguf, Tensor, Value, Writer};

fn model() -> Writer {
    synthetic::model(&Shape { layers: 1, ..SMALL }, &[Format::F16], true)
}

fn load(model: &Writer, context: usize) -> engine::Result<Engine> {
    let file = Gguf::from_bytes(model.to_bytes()).unwrap();
    let options = Options {
        gpu: None,
        sequences: 3,
        context,
        batch: 4,
        threads: 1,
    };
    Engine::load(&file, &options)
}

fn logits(model: &Writer) -> Vec<f32> {
    let mut engine = load(model, 64).unwrap();
    engine
        .eval(0, &Random(1).tokens(60, SMALL.vocabulary))
        .unwrap();
    engine.logits(0).unwrap().to_vec()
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
            "mamba".into(),
            "the architecture \"mamba\" is not supported",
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
            "longrope".into(),
            "\"longrope\" is not supported",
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
    assert!(matches!(engine.logits(0), Err(Error::Input(_))));
    engine.eval(0, &[1, 2, 3]).unwrap();
    let before = engine.best(0, 3).unwrap();

    let cases: [(&[Append], &str); _] = [
        (&[], "from 1 to 4 tokens, not 0"),
        (&[append(0, &[])], "no tokens"),
        (
            &[append(0, &[1]), append(1, &[300])],
            "token 300 is outside",
        ),
        (&[append(0, &[1; 6])], "9 tokens do not fit"),
        (&[append(0, &[1]), append(0, &[1])], "appears twice"),
        (
            &[append(0, &[1]), append(1, &[1; 4])],
            "from 1 to 4 tokens, not 5",
        ),
    ];
    for (appends, expected) in cases {
        let Err(Error::Input(message)) = engine.step(appends) else {
            panic!("{appends:?} was accepted")
        };
        assert!(message.contains(expected), "{message}");
    }

    assert_eq!(engine.tokens(0), [1, 2, 3]);
    assert_eq!(engine.best(0, 3).unwrap(), before);
}

fn append(sequence: usize, tokens: &[u32]) -> Append<'_> {
    Append {
        sequence,
        tokens,
        logits: Logits::Last,
    }
}

#[test]
fn a_prompt_keeps_its_common_prefix_but_never_its_last_token() {
    let mut engine = load(&model(), 8).unwrap();
    engine.eval(0, &[1, 2, 3, 4, 5]).unwrap();
    let mut reuse = |prompt: &[u32]| engine.reuse_prefix(0, prompt).unwrap();
    assert_eq!(reuse(&[1, 2, 3, 4, 5, 6]), 5);
    assert_eq!(reuse(&[1, 2, 3, 4, 5]), 4);
    assert_eq!(reuse(&[1, 2, 9, 4, 5]), 2);
    assert_eq!(reuse(&[]), 0);
}

#[test]
fn a_sequence_gets_the_logits_that_it_would_get_alone() {
    let model = synthetic::model(&SMALL, &[Format::Q4_0], true);
    let alone = |tokens: &[u32]| {
        let mut engine = load(&model, 64).unwrap();
        engine.eval(0, tokens).unwrap();
        engine.logits(0).unwrap().to_vec()
    };
    let first = Random(1).tokens(50, SMALL.vocabulary);
    let second = [&first[..35], &[7, 8]].concat();

    // The second takes its start from the first, over what an earlier sequence left.
    let mut engine = load(&model, 64).unwrap();
    engine.feed(1, &[9; 60]).unwrap();
    engine.feed(2, &first[..49]).unwrap();
    assert_eq!(engine.reuse_prefix(1, &second).unwrap(), 35);
    let appends = [
        append(1, &second[35..]),
        append(2, &first[49..]),
        append(0, &[5]),
    ];
    engine.step(&appends).unwrap();

    assert_eq!(engine.logits(0).unwrap(), alone(&[5]));
    assert_eq!(engine.logits(1).unwrap(), alone(&second));
    assert_eq!(engine.logits(2).unwrap(), alone(&first));

    // Logits last only until the next step.
    engine.step(&[append(0, &[6])]).unwrap();
    assert!(matches!(engine.logits(1), Err(Error::Input(_))));
}

#[test]
fn gemma_is_read_as_ollama_writes_it() {
    let shape = Shape {
        trained_context: 131_072,
        norm_epsilon: 1e-6,
        ..synthetic::small(Architecture::Gemma3)
    };
    let mut model = synthetic::model(&shape, &[Format::F16], true);
    model.set("gemma3.rope.freq_base", 500_000.0);
    model.set("gemma3.rope.freq_base_swa", 100.0);
    let expected = logits(&model);

    for key in [
        "attention.layer_norm_rms_epsilon",
        "rope.freq_base",
        "rope.freq_base_swa",
        "rope.scaling.type",
        "rope.scaling.factor",
    ] {
        model.remove(&format!("gemma3.{key}"));
    }
    model.set("gemma3.rope.global.freq_base", 500_000.0);
    model.set("gemma3.rope.local.freq_base", 100.0);
    model.set("gemma3.attention.sliding_window_pattern", vec![true, false]);
    model.tensor("v.blk.0.attn_q.weight", floats(&[0.0; 8]));
    model.tensor("mm.mm_soft_emb_norm.weight", floats(&[0.0; 8]));
    assert_eq!(logits(&model), expected);
}

#[test]
fn what_ollama_s_files_misstate_is_taken_from_the_model_s_size() {
    let narrow = |architecture, layers| {
        let shape = Shape {
            layers,
            width: 32,
            hidden: 32,
            ..synthetic::small(architecture)
        };
        synthetic::model(&shape, &[Format::F16], true)
    };

    let mut gemma_1b = narrow(Architecture::Gemma3, 26);
    let uncapped = logits(&gemma_1b);
    assert_eq!(
        logits(gemma_1b.set("gemma3.final_logit_softcapping", 30.0)),
        uncapped
    );

    let mut gemma_4b = narrow(Architecture::Gemma3, 34);
    let stretched = logits(&gemma_4b);
    gemma_4b.remove("gemma3.rope.scaling.type");
    gemma_4b.remove("gemma3.rope.scaling.factor");
    assert_eq!(logits(&gemma_4b), stretched);

    let mut mixture = narrow(Architecture::Qwen3Moe, 1);
    let expected = logits(&mixture);
    mixture.remove("qwen3moe.expert_feed_forward_length");
    assert_eq!(logits(&mixture), expected);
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
