//! Flags, modes, and models that cannot be served.

use std::path::Path;
use std::process::Command;

use engine::synthetic::{self, SMALL};
use gguf::{Format, Value};
use serde_json::json;

use crate::models::{self, save};
use crate::support::{OURS, Server, assert_contains, output};

/// What the server prints as it refuses to start.
fn refusal(model: &Path, flags: &[&str]) -> String {
    let result = Command::new(OURS)
        .arg("-m")
        .arg(model)
        .args(["--port", "0"])
        .args(flags)
        .output()
        .unwrap();
    let text = String::from_utf8(result.stderr).unwrap();
    // An error exits with 1, and wrong usage with 2. Anything else is a crash.
    let is_clean_exit = matches!(result.status.code(), Some(1 | 2));
    assert!(is_clean_exit, "{:?}: {text}", result.status);
    text
}

#[test]
fn takes_the_flags_that_ollama_passes_and_stops_on_sigterm() {
    let flags = "--host 127.0.0.1 --no-webui --offline -c 64 -np 2 --log-verbosity 4 \
        --no-log-prefix --no-log-timestamps --flash-attn auto -b 16 -ub 16 \
        --cache-type-k f16 --cache-type-v f16 --load-mode none --context-shift --keep 4 \
        --no-jinja --chat-template chatml --split-mode none --kv-unified --cache-ram 0 \
        --direct-io --mmproj model.gguf --no-mmproj-offload";
    let flags: Vec<&str> = flags.split(' ').collect();
    let model = save(&models::sentence_piece(Format::Q4_K));
    let mut server = Server::start(OURS, &model, &flags);

    let request = json!({"prompt": vec![300; 20], "ignore_eos": true});
    let reply = server.post("/completion", &request);
    // -np 2 halves the context, and as it shifts the answer may fill it ten times.
    assert_eq!(reply["tokens_predicted"], 64 / 2 * 10);
    assert_contains(&server.log(), "memory: CPU KV buffer size = ");
    assert!(server.terminate().success());
}

#[test]
fn a_model_that_cannot_be_served_is_named_with_its_cause() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    assert_contains(&refusal(&path, &[]), "model.gguf: No such file");

    let refused = |bytes: &[u8], cause: &str| {
        std::fs::write(&path, bytes).unwrap();
        let text = refusal(&path, &[]);
        assert_contains(&text, "error: ");
        assert_contains(&text, cause);
        assert_contains(&refusal(&path, &["--check"]), cause);
    };
    let whole = models::sentence_piece(Format::Q8_0).to_bytes();
    refused(
        b"<html>Sign in to download this file</html>",
        "not a GGUF file",
    );
    refused(&whole[..1000], "model.gguf");
    refused(&whole[..whole.len() - 100], "model.gguf");

    let refused_with = |key: &str, value: Value, cause: &str| {
        let mut model = models::sentence_piece(Format::Q8_0);
        model.set(key, value);
        refused(&model.to_bytes(), cause);
    };
    refused_with(
        "general.architecture",
        "mamba".into(),
        "\"mamba\" is not supported",
    );
    refused_with(
        "tokenizer.ggml.model",
        "bert".into(),
        "\"bert\" is not supported",
    );
    refused_with("tokenizer.ggml.tokens", vec!["a"].into(), "but names 1");
    refused_with("tokenizer.ggml.scores", vec![0.0].into(), "has 1 scores");
    refused_with(
        "tokenizer.ggml.model",
        "gpt2".into(),
        "lacks tokenizer.ggml.merges",
    );
}

#[test]
fn flags_that_cannot_be_honoured_are_errors() {
    let model = save(&models::sentence_piece(Format::Q8_0));
    let refused = |flags: [&str; 2], cause: &str| {
        assert_contains(&refusal(model.path(), &flags), cause);
    };
    refused(["-ctk", "q4_0"], "possible values: f16");
    refused(["--lora", "adapter.gguf"], "unexpected argument '--lora'");
    refused(
        ["--chat-template", "vicuna"],
        "neither Jinja source nor chatml",
    );
    refused(["-c", "99999999"], "the context must be from");

    // No kernels lie beside the test binary, so it has no GPU on any machine.
    refused(["-ngl", "99"], "a GPU was asked for and is not available");
    refused(
        ["--device", "CUDA0"],
        "\"CUDA0\" was asked for and is not available",
    );
}

#[test]
fn without_a_gpu_none_is_listed_and_the_self_test_skips() {
    let devices = output(Command::new(OURS).arg("--list-devices"));
    assert_eq!(devices, "Available devices:\n");

    let self_test = Command::new(OURS).arg("--self-test").output().unwrap();
    assert_eq!(self_test.status.code(), Some(77));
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
    let model = save(&synthetic::model(&shape, &[Format::Q4_0], true));
    let text = refusal(model.path(), &["-c", "1048576"]);
    assert_contains(&text, "4194304 MiB for a context of 1048576");
}

#[test]
fn weights_that_are_not_numbers_give_an_error_and_no_text() {
    let mut model = models::sentence_piece(Format::Q8_0);
    model.tensor("blk.0.ffn_norm.weight", models::norm_weights(f32::NAN));
    let server = Server::start(OURS, save(&model), &[]);

    let reply = server.send("/completion", r#"{"prompt": "a"}"#);
    assert_contains(&reply.body, "not a number");
    assert_eq!(reply.status, 500);
}

#[test]
fn a_model_without_a_vocabulary_takes_token_ids_and_can_be_timed() {
    let model = save(&synthetic::model(&SMALL, &[Format::Q4_0], true));
    let server = Server::start(OURS, &model, &[]);
    let from_ids = server.post("/completion", &json!({"prompt": [1, 2], "n_predict": 3}));
    assert_eq!(from_ids["tokens_predicted"], 3);
    let from_text = server.send("/completion", r#"{"prompt": "a"}"#);
    assert_contains(&from_text.body, "no vocabulary");

    let flags = "--bench -p 9 -n 4 -d 3 -lv 1".split(' ');
    let table = output(Command::new(OURS).arg("-m").arg(model.path()).args(flags));
    let first_column: Vec<_> = table
        .lines()
        .map(|line| line.split(' ').next().unwrap())
        .collect();
    assert_eq!(first_column, ["test", "pp9@d3", "tg4@d3"]);
}
