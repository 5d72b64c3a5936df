//! The same requests and files, given to llama.cpp and to us.

use std::path::Path;
use std::process::Command;

use engine::{Architecture, Shape, synthetic};
use gguf::{Format, Gguf, Tensor};
use serde_json::{Value, json};

use crate::models::{self, BYTE_TOKENS, TEXT, save};
use crate::peers::{peer, stored_model};
use crate::support::{OURS, Server, assert_contains, output, with};
use crate::{actor, ollama};

/// Bits of text on which tokenizers tend to differ.
#[rustfmt::skip]
const FRAGMENTS: &[&str] = &[
    "", " ", "  ", "\n", "\n\n", "\r\n", "\t", "\u{a0}", "\u{3000}",
    "'s", "'T", "'ll", "'",
    ".", "...", "!?", "$", "+", "<", ">", "_", "-", "`", "|",
    "7", "12345", "²", "٣",
    "the", " ship", "Cargo", "im_start", "é", "e\u{301}", "ß", "船", "корабль", "🚢",
    "\u{2581}", "\u{4}",
    "<s>", "</s>", "<note>", "<|im_start|>", "<|im_end|>",
];

fn texts_to_tokenize() -> Vec<String> {
    let long_runs = " ".repeat(300) + &"a".repeat(300);
    let mut texts = vec![TEXT.to_owned(), long_runs];

    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..60 {
        let fragments = (0..round * 3).map(|_| FRAGMENTS[random.usize(..FRAGMENTS.len())]);
        texts.push(fragments.collect());
    }
    texts
}

/// Both servers, on one model.
struct Pair {
    theirs: Server,
    ours: Server,
}

impl Pair {
    fn start(model: &Path) -> Option<Self> {
        let flags = ["-c", "1024", "--no-warmup"];
        Some(Self {
            theirs: Server::start(peer("llama-server")?, model, &flags),
            ours: Server::start(OURS, model, &flags),
        })
    }

    /// Checks that the replies are equal at each JSON pointer, and returns ours.
    fn agree(&self, path: &str, request: &Value, pointers: &[&str]) -> Value {
        let theirs = self.theirs.post(path, request);
        let ours = self.ours.post(path, request);
        for pointer in pointers {
            let expected = theirs.pointer(pointer).expect(pointer);
            let found = ours.pointer(pointer).expect(pointer);
            assert_eq!(found, expected, "{pointer} of {path} {request}");
        }
        ours
    }

    fn tokenize_alike(&self) {
        for (index, text) in texts_to_tokenize().into_iter().enumerate() {
            let request = json!({
                "content": text,
                "add_special": index % 2 == 0,
                "parse_special": index % 3 > 0,
            });
            let reply = self.agree("/tokenize", &request, &["/tokens"]);
            let request = json!({"tokens": reply["tokens"]});
            self.agree("/detokenize", &request, &["/content"]);
        }
    }
}

#[test]
fn smollm_tokenizes_and_answers_alike() {
    let Some(model) = stored_model("smol-f16") else {
        return;
    };
    let Some(pair) = Pair::start(&model) else {
        return;
    };
    pair.tokenize_alike();
    greedy_completions_agree(&pair);
    streams_agree(&pair);
    chats_agree(&pair);
}

fn greedy_completions_agree(pair: &Pair) {
    let pointers = [
        "/content",
        "/tokens",
        "/stop_type",
        "/stopping_word",
        "/tokens_evaluated",
        "/timings/predicted_n",
    ];
    let agree = |request: &Value| pair.agree("/completion", request, &pointers);
    let greedy = json!({
        "prompt": "The capital of France is",
        "temperature": 0,
        "n_predict": 24,
        "return_tokens": true,
    });

    let reply = agree(&greedy);
    assert!(reply["content"].as_str().unwrap().starts_with(" Paris"));
    agree(&with(&greedy, "stop", vec!["is the"]));
    agree(&with(&greedy, "repeat_penalty", 1.3));
    agree(&with(&greedy, "frequency_penalty", 0.7));
    agree(&with(&greedy, "prompt", &TEXT[..900]));
}

fn streams_agree(pair: &Pair) {
    // These are the fields that Ollama sends.
    let request = json!({
        "prompt": "One, two,",
        "cache_prompt": true,
        "n_predict": 6,
        "n_keep": 4,
        "temperature": 0.8,
        "top_k": 1,
        "top_p": 0.9,
        "min_p": 0,
        "stop": ["<|im_end|>"],
        "repeat_penalty": 1,
        "repeat_last_n": 64,
        "seed": -1,
        "frequency_penalty": 0,
        "presence_penalty": 0,
        "typical_p": 1,
        "preserved_tokens": ["<|im_start|>"],
    });
    let theirs = pair.theirs.events("/completion", &request);
    let ours = pair.ours.events("/completion", &request);

    assert_eq!(ours.len(), 7, "one for each token, and a final one");
    assert_eq!(ours.len(), theirs.len());
    for (found, expected) in ours.iter().zip(&theirs) {
        for key in ["content", "tokens", "stop", "stop_type"] {
            assert_eq!(found[key], expected[key], "{key} of {found}");
        }
    }
}

fn chats_agree(pair: &Pair) {
    let question = json!({"type": "text", "text": "What is the capital of Italy?"});
    let chat = json!({
        "messages": [{"role": "user", "content": [question]}],
        "temperature": 0,
        "max_tokens": 40,
    });
    let pointers = [
        "/choices/0/message",
        "/choices/0/finish_reason",
        "/object",
        "/usage/total_tokens",
    ];
    let reply = pair.agree("/v1/chat/completions", &chat, &pointers);
    let answer = reply["choices"][0]["message"]["content"].as_str().unwrap();
    assert_contains(answer, "Rome");
}

#[test]
fn every_pre_tokenizer_cuts_alike() {
    let Some(source) = stored_model("smol") else {
        return;
    };
    let source = Gguf::open(&source).unwrap();
    for name in ["llama-bpe", "qwen2", "refact", "gpt-2"] {
        let model = save(&models::byte_pair(&source, name));
        let Some(pair) = Pair::start(model.path()) else {
            return;
        };
        pair.tokenize_alike();
    }
}

/// Early files of Llama 3 name no pre-tokenizer.
#[test]
fn llama_3_is_known_by_its_special_tokens() {
    let Some(source) = stored_model("smol") else {
        return;
    };
    let source = Gguf::open(&source).unwrap();
    let start = |name| Server::start(OURS, save(&models::like_llama3(&source, name)), &[]);
    let request = json!({"content": TEXT.to_owned() + "'T .\n\n", "add_special": true});
    assert_eq!(
        start("default").post("/tokenize", &request),
        start("llama-bpe").post("/tokenize", &request)
    );
}

#[test]
fn tools_and_thinking_reach_a_template_alike() {
    let Some(pair) = Pair::start(save(&actor::with_jinja_template()).path()) else {
        return;
    };
    let arguments = r#"{"b": "é<", "a": [1.5, null]}"#;
    let function = json!({"name": "add", "arguments": arguments});
    let call = json!({"id": "1", "type": "function", "function": function});
    let mut tools = ollama::tools();
    // llama.cpp would add it, and in this place.
    let parameters = tools[0]["function"]["parameters"].take();
    tools[0]["function"] = json!({"name": "add", "description": "Adds", "parameters": parameters});
    let request = json!({
        "messages": [
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]},
            {"role": "tool", "content": "3", "tool_call_id": "1"},
        ],
        "tools": tools,
        "chat_template_kwargs": {"enable_thinking": false},
    });
    pair.agree("/apply-template", &request, &["/prompt"]);
}

/// Uses white-space control, slices, filters and Python's string methods.
const RICH_TEMPLATE: &str = concat!(
    "{{- bos_token }}\n",
    "{% if messages[0].role == 'system' %}\n",
    "  {% set rest = messages[1:] %}\n",
    "[{{ messages[0]['content'] | trim }}]\n",
    "{% else %}{% set rest = messages %}{% endif %}\n",
    "{% for message in rest %}\n",
    "  {{ loop.index }} {{ message.role.upper() + ': ' + message.content.strip() }}",
    "{{ eos_token if message.role == 'assistant' }}\n",
    "{% endfor %}\n",
    "{% if add_generation_prompt %}Reply:{% endif %}\n",
);

/// Covers what SmolLM2 lacks: SentencePiece, an output matrix of its own, Llama 3's RoPE factors
/// and a richer template.
#[test]
fn a_synthetic_llama_tokenizes_and_answers_alike() {
    let mut model = models::sentence_piece(Format::F32);
    let factors = (0..32u8).map(|pair| f32::from(1 + pair % 8));
    let factors = factors.flat_map(f32::to_le_bytes).collect();
    model.tensor("rope_freqs.weight", Tensor::new(Format::F32, 32, factors));
    model.set("tokenizer.chat_template", RICH_TEMPLATE);
    let Some(pair) = Pair::start(save(&model).path()) else {
        return;
    };
    pair.tokenize_alike();

    // The peer fails on an answer that is not UTF-8, so the byte tokens are ruled out.
    let no_bytes: Vec<_> = BYTE_TOKENS.map(|token| json!([token, false])).collect();
    let request = json!({
        "prompt": &TEXT[..300],
        "temperature": 0,
        "n_predict": 12,
        "return_tokens": true,
        "logit_bias": no_bytes,
    });
    pair.agree("/completion", &request, &["/tokens"]);

    let conversation = [
        json!({"role": "system", "content": " Be brief. "}),
        json!({"role": "user", "content": " a {{ b }}"}),
        json!({"role": "assistant", "content": "c"}),
        json!({"role": "user", "content": "d\n"}),
    ];
    let first_question = &conversation[1..2];
    for messages in [&conversation, first_question] {
        let request = json!({"messages": messages});
        pair.agree("/apply-template", &request, &["/prompt"]);
    }
}

/// `text_flag` is the flag with which the program takes the text's file.
fn perplexity(program: &Path, text_flag: &str, model: &Path) -> f64 {
    let text = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/server/harbour.txt");
    let mut command = Command::new(program);
    command.arg("-m").arg(model).args([text_flag, text]);
    command.args(["-c", "400", "-t", "1", "-ngl", "0", "--no-warmup"]);

    // llama.cpp does not flush its log at exit, so on a busy machine a run can succeed and lose its
    // last line.
    for _ in 0..5 {
        if let Some(estimate) = final_estimate(&output(&mut command)) {
            return estimate;
        }
    }
    panic!("{} printed no estimate", program.display());
}

fn final_estimate(report: &str) -> Option<f64> {
    let (_, rest) = report.split_once("Final estimate: PPL = ")?;
    rest.split(' ').next()?.parse().ok()
}

fn assert_perplexity_within_one_percent(theirs: &Path, model: &Path, label: &str) {
    let expected = perplexity(theirs, "-f", model);
    let found = perplexity(OURS.as_ref(), "--perplexity", model);
    println!("{label}: {found} against {expected}");
    assert!((found / expected - 1.0).abs() < 0.01, "{label}");
}

#[test]
fn perplexity_of_smollm_agrees_in_the_usual_files() {
    let Some(source) = stored_model("smol-f16") else {
        return;
    };
    let Some(quantize) = peer("llama-quantize") else {
        return;
    };
    let Some(theirs) = peer("llama-perplexity") else {
        return;
    };
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().join("model.gguf");

    // Rows of 576 fit no K-quant, so the K files also hold Q5_0, Q5_1 and Q8_0, as published files
    // of this model do.
    for kind in ["F16", "BF16", "Q8_0", "Q4_0", "Q4_K_M", "Q5_K_M"] {
        output(Command::new(&quantize).arg(&source).arg(&model).arg(kind));
        assert_perplexity_within_one_percent(&theirs, &model, kind);
    }
}

#[test]
fn perplexity_of_a_synthetic_model_agrees_in_each_type_alone() {
    let Some(theirs) = peer("llama-perplexity") else {
        return;
    };
    for format in Format::ALL {
        // This sharpens the predictions. Flat ones would score about the size of the vocabulary,
        // whether the logits were right or not.
        let mut model = models::sentence_piece(format);
        model.tensor("output_norm.weight", models::norm_weights(3.0));
        assert_perplexity_within_one_percent(&theirs, save(&model).path(), format.name());
    }
}

#[test]
fn perplexity_agrees_in_every_architecture() {
    let Some(theirs) = peer("llama-perplexity") else {
        return;
    };
    let vocabulary = models::sentence_piece_vocabulary();
    let check = |shape: Shape, format, adjust: fn(&mut gguf::Writer)| {
        let shape = Shape {
            vocabulary: vocabulary.len(),
            ..shape
        };
        let mut model = synthetic::model(&shape, &[format], false);
        models::set_sentence_piece(&mut model, vocabulary.clone());
        model.tensor("output_norm.weight", models::norm_weights(3.0));
        // Without this key, the two programs assume different things of Gemma.
        model.set("tokenizer.ggml.add_space_prefix", true);
        adjust(&mut model);
        let label = format!("{} in {format}", shape.architecture.name());
        assert_perplexity_within_one_percent(&theirs, save(&model).path(), &label);
    };

    for architecture in Architecture::ALL {
        check(synthetic::small(architecture), Format::F16, |_| {});
    }

    check(
        synthetic::small(Architecture::Qwen3),
        Format::F16,
        |model| {
            model.set("qwen3.rope.scaling.type", "yarn");
            model.set("qwen3.rope.scaling.factor", 4.0);
            model.set("qwen3.rope.scaling.original_context_length", 1024u32);
        },
    );

    // Gemma's own pattern of layers and size of head, with capped logits.
    let gemma = Shape {
        layers: 7,
        head_size: 256,
        ..synthetic::small(Architecture::Gemma3)
    };
    check(gemma, Format::F16, |model| {
        model.remove("gemma3.attention.sliding_window_pattern");
        model.set("gemma3.final_logit_softcapping", 8.0);
    });
}
