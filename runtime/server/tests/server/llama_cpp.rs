//! The same requests and files, given to llama.cpp and to us.

use std::path::Path;
use std::process::Command;

use engine::synthetic::SMALL;
use gguf::{Format, Gguf, Tensor};
use serde_json::{Value, json};

use crate::models::{self, TEXT, save};
use crate::support::{OURS, Server, output, peer, stored_model, with};

struct Pair([Server; 2]);

impl Pair {
    fn start(model: &Path, flags: &[&str]) -> Option<Self> {
        let flags = [&["-c", "1024", "--no-warmup"], flags].concat();
        Some(Self([
            Server::start(peer("llama-server")?, model, &flags),
            Server::start(OURS, model, &flags),
        ]))
    }

    /// Returns the first of the compared values.
    fn agree(&self, path: &str, request: &Value, pointers: &[&str]) -> Value {
        let [theirs, ours] = self.0.each_ref().map(|server| {
            let reply = server.post(path, request);
            Vec::from_iter(
                pointers
                    .iter()
                    .map(|at| reply.pointer(at).expect(at).clone()),
            )
        });
        assert_eq!(ours, theirs, "{path} {request}");
        ours[0].clone()
    }

    fn tokenize_alike(&self) {
        let atoms = " |  |\n|\n\n|\r\n|\t|\u{a0}|\u{3000}|'s|'T|'ll|'|.|...|!?|$|+|<|_|-|`|7|12345|²|٣|the| ship|Cargo|é|e\u{301}|\
            ß|船|корабль|🚢|\u{2581}|\u{4}|<s>|</s>|<note>|<|im_start|>";
        let atoms: Vec<&str> = atoms.split('|').chain(["<|im_end|>", "|"]).collect();
        let mut random = fastrand::Rng::with_seed(1);
        let mut jumble =
            |length| String::from_iter((0..length).map(|_| atoms[random.usize(..atoms.len())]));
        let texts = [TEXT.to_owned(), " ".repeat(300) + &"a".repeat(300)].into_iter();
        for (index, text) in texts
            .chain((0..60).map(|round| jumble(round * 3)))
            .enumerate()
        {
            let request = json!({"content": text, "add_special": index % 2 == 0, "parse_special": index % 3 > 0});
            let tokens = self.agree("/tokenize", &request, &["/tokens"]);
            self.agree("/detokenize", &json!({"tokens": tokens}), &["/content"]);
        }
    }
}

#[test]
fn smollm_tokenizes_and_answers_alike() {
    let Some(pair) = stored_model("smol-f16").and_then(|model| Pair::start(&model, &[])) else {
        return;
    };
    pair.tokenize_alike();

    let fields = [
        "/content",
        "/tokens",
        "/stop_type",
        "/stopping_word",
        "/tokens_evaluated",
        "/timings/predicted_n",
    ];
    let greedy = json!({"prompt": "The capital of France is", "temperature": 0, "n_predict": 24, "return_tokens": true});
    assert!(
        pair.agree("/completion", &greedy, &fields)
            .as_str()
            .unwrap()
            .starts_with(" Paris")
    );
    pair.agree(
        "/completion",
        &with(&greedy, "stop", vec!["is the"]),
        &fields,
    );
    pair.agree(
        "/completion",
        &with(&greedy, "repeat_penalty", 1.3),
        &fields,
    );
    pair.agree(
        "/completion",
        &with(&greedy, "frequency_penalty", 0.7),
        &fields,
    );
    pair.agree(
        "/completion",
        &with(&greedy, "prompt", &TEXT[..900]),
        &fields,
    );

    let as_ollama_asks = json!({
        "prompt": "One, two,", "cache_prompt": true, "n_predict": 6, "n_keep": 4, "temperature": 0.8, "top_k": 1,
        "top_p": 0.9, "min_p": 0, "stop": ["<|im_end|>"], "repeat_penalty": 1, "repeat_last_n": 64, "seed": -1,
        "frequency_penalty": 0, "presence_penalty": 0, "typical_p": 1, "preserved_tokens": ["<|im_start|>"],
    });
    let [theirs, ours] = pair.0.each_ref().map(|server| {
        let summary = |event: Value| {
            json!([
                event["content"],
                event["tokens"],
                event["stop"],
                event["stop_type"]
            ])
        };
        Vec::from_iter(
            server
                .events("/completion", &as_ollama_asks)
                .into_iter()
                .map(summary),
        )
    });
    assert_eq!((ours.len(), ours), (7, theirs));

    let messages = json!([{"role": "user", "content": [{"type": "text", "text": "What is the capital of Italy?"}]}]);
    let chat = json!({"messages": messages, "temperature": 0, "max_tokens": 40});
    let fields = [
        "/choices/0/message",
        "/choices/0/finish_reason",
        "/object",
        "/usage/total_tokens",
    ];
    assert!(
        pair.agree("/v1/chat/completions", &chat, &fields)["content"]
            .as_str()
            .unwrap()
            .contains("Rome")
    );
}

#[test]
fn every_pre_tokenizer_cuts_alike() {
    let Some(source) = stored_model("smol").map(|path| Gguf::open(&path).unwrap()) else {
        return;
    };
    for name in ["llama-bpe", "smollm", "gpt-2"] {
        let Some(pair) = Pair::start(save(&models::byte_pair(&source, name)).path(), &[]) else {
            return;
        };
        pair.tokenize_alike();
    }
}

/// What SmolLM2 lacks: SentencePiece, an output matrix of its own, Llama 3's RoPE factors and a richer template.
#[test]
fn a_synthetic_llama_tokenizes_and_answers_alike() {
    let mut model = models::sentence_piece(Format::F32);
    let factors = (0..32u8)
        .flat_map(|pair| f32::from(1 + pair % 8).to_le_bytes())
        .collect();
    model.tensor("rope_freqs.weight", Tensor::new(Format::F32, 32, factors));
    let template = "{{- bos_token }}\n{% if messages[0].role == 'system' %}\n  {% set rest = messages[1:] %}\n\
        [{{ messages[0]['content'] | trim }}]\n{% else %}{% set rest = messages %}{% endif %}\n\
        {% for message in rest %}\n  {{ loop.index }} {{ message.role.upper() + ': ' + message.content.strip() }}\
        {{ eos_token if message.role == 'assistant' }}\n{% endfor %}\n{% if add_generation_prompt %}Reply:{% endif %}\n";
    model.set("tokenizer.chat_template", template);
    let Some(pair) = Pair::start(save(&model).path(), &[]) else {
        return;
    };
    pair.tokenize_alike();

    let request =
        json!({"prompt": &TEXT[..300], "temperature": 0, "n_predict": 12, "return_tokens": true});
    // The peer fails on an answer that is not UTF-8, so the byte tokens are ruled out.
    let no_bytes: Vec<_> = (4..260).map(|token| json!([token, false])).collect();
    pair.agree(
        "/completion",
        &with(&request, "logit_bias", no_bytes),
        &["/tokens"],
    );
    let turns = [
        ("system", " Be brief. "),
        ("user", " a {{ b }}"),
        ("assistant", "c"),
        ("user", "d\n"),
    ];
    let turns = turns.map(|(role, content)| json!({"role": role, "content": content}));
    for messages in [&turns[..], &turns[1..2]] {
        pair.agree(
            "/apply-template",
            &json!({"messages": messages}),
            &["/prompt"],
        );
    }
}

fn assert_perplexity_within_one_percent(theirs: &Path, model: &Path, label: &str) {
    let text = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/server/harbour.txt");
    let [expected, found]: [f64; 2] =
        [(theirs, "-f"), (OURS.as_ref(), "--perplexity")].map(|(program, flag)| {
            let flags = [
                flag,
                text,
                "-c",
                "400",
                "-t",
                "1",
                "-ngl",
                "0",
                "--no-warmup",
                "-m",
            ];
            // llama.cpp does not flush its log at exit, so on a busy machine a run can succeed and lose its last line.
            let mut reports = (0..5).map(|_| output(Command::new(program).args(flags).arg(model)));
            let estimate = |report: String| {
                report
                    .split_once("Final estimate: PPL = ")?
                    .1
                    .split(' ')
                    .next()?
                    .parse()
                    .ok()
            };
            reports
                .find_map(estimate)
                .unwrap_or_else(|| panic!("{} printed no estimate", program.display()))
        });
    println!("{label}: {found} against {expected}");
    assert!((found / expected - 1.0).abs() < 0.01, "{label}");
}

#[test]
fn perplexity_of_smollm_agrees_in_the_usual_files() {
    let (Some(source), Some(quantize), Some(theirs)) = (
        stored_model("smol-f16"),
        peer("llama-quantize"),
        peer("llama-perplexity"),
    ) else {
        return;
    };
    let folder = tempfile::tempdir().unwrap();
    // Rows of 576 fit no K-quant, so these files mix it with Q5_0, Q5_1 and Q8_0, as a download of this model does.
    for kind in ["F16", "BF16", "Q8_0", "Q4_0", "Q4_K_M", "Q5_K_M"] {
        let model = folder.path().join("model.gguf");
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
        // Sharper predictions, or any logits at all would score about the size of the vocabulary.
        let gains = Tensor::new(
            Format::F32,
            SMALL.width,
            3f32.to_le_bytes().repeat(SMALL.width),
        );
        let model = save(models::sentence_piece(format).tensor("output_norm.weight", gains));
        assert_perplexity_within_one_percent(&theirs, model.path(), format.name());
    }
}
