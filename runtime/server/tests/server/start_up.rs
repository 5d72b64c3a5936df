//! Flags, modes, and models that cannot be served.

use std::path::Path;
use std::process::Command;

use engine::synthetic::{self, SMALL};
use gguf::{Format, Tensor, Value};
use serde_json::json;

use crate::models::{self, save};
use crate::support::{OURS, Server, output};

fn refusal(model: &Path, flags: &[&str]) -> String {
    let result = Command::new(OURS)
        .arg("-m")
        .arg(model)
        .args(["--port", "0"])
        .args(flags)
        .output()
        .unwrap();
    let text = String::from_utf8(result.stderr).unwrap();
    assert!(
        matches!(result.status.code(), Some(1 | 2)),
        "{:?}: {text}",
        result.status
    );
    text
}

#[test]
fn takes_the_flags_that_ollama_passes_and_stops_on_sigterm() {
    let flags = "--host 127.0.0.1 --no-webui --offline -c 64 -np 2 --log-verbosity 4 --no-log-prefix \
        --no-log-timestamps --flash-attn auto -b 16 -ub 16 --cache-type-k f16 --cache-type-v f16 --load-mode none \
        --context-shift --keep 4 --no-jinja --chat-template chatml --split-mode none";
    let model = save(&models::sentence_piece(Format::Q4_K));
    let mut server = Server::start(OURS, &model, &flags.split(' ').collect::<Vec<_>>());
    let reply = server.post(
        "/completion",
        &json!({"prompt": vec![300; 20], "ignore_eos": true}),
    );
    assert_eq!(reply["tokens_predicted"], 64 / 2 - 20);
    assert!(server.terminate().success());
}

#[test]
fn a_model_that_cannot_be_served_is_named_with_its_cause() {
    let changed = |key: &str, value: Value| {
        models::sentence_piece(Format::Q8_0)
            .set(key, value)
            .to_bytes()
    };
    let whole = models::sentence_piece(Format::Q8_0).to_bytes();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    assert!(refusal(&path, &[]).contains("model.gguf: No such file"));
    for (bytes, expected) in [
        (
            b"<html>Sign in to download this file</html>".to_vec(),
            "not a GGUF file",
        ),
        (whole[..1000].to_vec(), "model.gguf"),
        (whole[..whole.len() - 100].to_vec(), "model.gguf"),
        (
            changed("general.architecture", "mamba".into()),
            "\"mamba\" is not supported",
        ),
        (
            changed("tokenizer.ggml.model", "bert".into()),
            "\"bert\" is not supported",
        ),
        (
            changed("tokenizer.ggml.tokens", vec!["a"].into()),
            "but names 1",
        ),
        (
            changed("tokenizer.ggml.scores", vec![0.0].into()),
            "has 1 scores",
        ),
        (
            changed("tokenizer.ggml.model", "gpt2".into()),
            "lacks tokenizer.ggml.merges",
        ),
    ] {
        std::fs::write(&path, bytes).unwrap();
        let text = refusal(&path, &[]);
        assert!(
            text.contains("error: ") && text.contains(expected),
            "{expected}: {text}"
        );
    }
}

#[test]
fn flags_that_cannot_be_honoured_are_errors() {
    let model = save(&models::sentence_piece(Format::Q8_0));
    // No kernels lie beside the test binary, so it has no GPU on any machine.
    for (flags, expected) in [
        (["-ngl", "99"], "a GPU was asked for and is not available"),
        (
            ["--device", "CUDA0"],
            "\"CUDA0\" was asked for and is not available",
        ),
        (["-ctk", "q4_0"], "possible values: f16"),
        (["--lora", "adapter.gguf"], "unexpected argument '--lora'"),
        (
            ["--chat-template", "vicuna"],
            "neither Jinja source nor chatml",
        ),
        (["-c", "99999999"], "the context must be from"),
    ] {
        let text = refusal(model.path(), &flags);
        assert!(text.contains(expected), "{expected}: {text}");
    }
    assert_eq!(
        output(Command::new(OURS).arg("--list-devices")),
        "Available devices:\n"
    );
    assert_eq!(
        Command::new(OURS)
            .arg("--self-test")
            .output()
            .unwrap()
            .status
            .code(),
        Some(77)
    );
}

#[test]
#[cfg(target_os = "linux")]
fn a_model_too_large_for_memory_is_refused_before_it_loads() {
    // Its cache would take 4 TiB.
    let shape = engine::Shape {
        layers: 64,
        width: 32,
        hidden: 32,
        heads: 256,
        kv_heads: 256,
        ..SMALL
    };
    let text = refusal(
        save(&synthetic::model(&shape, &[Format::Q4_0], true)).path(),
        &["-c", "1048576"],
    );
    assert!(
        text.contains("4194304 MiB for a context of 1048576"),
        "{text}"
    );
}

#[test]
fn weights_that_are_not_numbers_give_an_error_and_no_text() {
    let mut model = models::sentence_piece(Format::Q8_0);
    let gains = f32::NAN.to_le_bytes().repeat(SMALL.width);
    model.tensor(
        "blk.0.ffn_norm.weight",
        Tensor::new(Format::F32, SMALL.width, gains),
    );
    let (status, reply) =
        Server::start(OURS, save(&model), &[]).send("/completion", r#"{"prompt": "a"}"#);
    assert!(status == 500 && reply.contains("not a number"), "{reply}");
}

#[test]
fn a_model_without_a_vocabulary_takes_token_ids_and_can_be_timed() {
    let model = save(&synthetic::model(&SMALL, &[Format::Q4_0], true));
    let server = Server::start(OURS, &model, &[]);
    assert_eq!(
        server.post("/completion", &json!({"prompt": [1, 2], "n_predict": 3}))["tokens_predicted"],
        3
    );
    assert!(
        server
            .send("/completion", r#"{"prompt": "a"}"#)
            .1
            .contains("no vocabulary")
    );

    let table = output(
        Command::new(OURS)
            .arg("-m")
            .arg(model.path())
            .args("--bench -p 9 -n 4 -d 3 -lv 1".split(' ')),
    );
    let tests: Vec<_> = table
        .lines()
        .map(|line| line.split(' ').next().unwrap())
        .collect();
    assert_eq!(tests, ["test", "pp9@d3", "tg4@d3"]);
}
