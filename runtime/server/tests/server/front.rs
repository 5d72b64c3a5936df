//! The Go front over a runtime, as an image has them, used by real clients.

use std::path::Path;
use std::process::Command;

use gguf::Format;
use serde_json::json;
use tempfile::TempDir;

use crate::models;
use crate::support::{OURS, Server, output, peer, python_with_clients, store};

/// The server, and the folder that it is installed in.
fn front(runtime: &Path, models: &Path) -> Option<(Server, TempDir)> {
    let (go, prefix) = (peer("go")?, tempfile::tempdir().unwrap());
    let program = prefix.path().join("bin/ollama");
    let mut build = Command::new(go);
    build
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../front"))
        .env("CGO_ENABLED", "0");
    output(
        build
            .args([
                "build",
                "-buildvcs=false",
                "-ldflags=-X main.version=1.2.3-test",
                "-o",
            ])
            .arg(&program),
    );
    std::fs::create_dir_all(prefix.path().join("lib/ollama")).unwrap();
    std::os::unix::fs::symlink(runtime, prefix.path().join("lib/ollama/llama-server")).unwrap();
    assert_eq!(
        output(Command::new(&program).arg("--version")),
        "ollama version is 1.2.3-test\n"
    );
    let server = Server::spawn("/api/version", |port| {
        let mut serve = Command::new(program);
        serve
            .arg("serve")
            .env("OLLAMA_HOST", format!("127.0.0.1:{port}"))
            .env("OLLAMA_MODELS", models);
        serve
    });
    Some((server, prefix))
}

#[test]
fn the_ollama_program_lists_and_runs() {
    let (Some(store), Some(ollama)) = (store(), peer("ollama")) else {
        return;
    };
    let Some((mut server, home)) = front(OURS.as_ref(), &store) else {
        return;
    };
    let client = |words: &[&str]| {
        output(
            Command::new(&ollama)
                .args(words)
                .env("OLLAMA_HOST", &server.address)
                .env("HOME", home.path()),
        )
    };
    assert!(client(&["list"]).contains("smol-f16:latest"));
    assert!(client(&["show", "smol"]).contains("134.52M"));
    // The program cannot set a seed, so only the shape of the answer is known.
    assert!(
        client(&["run", "smol", "--verbose", "What is the capital of France?"])
            .contains("eval rate:")
    );
    assert!(client(&["ps"]).contains("100% CPU"));
    client(&["stop", "smol"]);
    assert!(!client(&["ps"]).contains("smol"));
    assert!(server.terminate().success());
}

#[test]
fn the_python_clients_work() {
    let (Some(store), Some(python)) = (store(), python_with_clients()) else {
        return;
    };
    let Some((server, _prefix)) = front(OURS.as_ref(), &store) else {
        return;
    };
    output(Command::new(python).args(["-c", include_str!("clients.py"), &server.address]));
}

#[test]
fn the_front_drives_the_real_llama_server_to_the_same_answer() {
    let (Some(store), Some(theirs)) = (store(), peer("llama-server")) else {
        return;
    };
    let answers = [&theirs, Path::new(OURS)].map(|runtime| {
        let (mut server, _prefix) = front(runtime, &store)?;
        let options = json!({"temperature": 0, "num_predict": 12, "num_thread": 1, "num_ctx": 256});
        let request = json!({"model": "smol-f16", "prompt": "Name a colour.", "stream": false, "options": options});
        let reply = server.post("/api/generate", &request);
        assert!(server.terminate().success());
        Some(["response", "context", "done_reason", "prompt_eval_count", "eval_count"].map(|key| reply[key].clone()))
    });
    assert_eq!(answers[0], answers[1]);
    assert!(
        answers
            .iter()
            .flatten()
            .all(|fields| fields[0] != "" && !fields.contains(&json!(null)))
    );
}

#[test]
fn plain_files_are_served_and_the_runtime_s_refusal_reaches_the_client() {
    let (folder, mut model) = (
        tempfile::tempdir().unwrap(),
        models::sentence_piece(Format::Q8_0),
    );
    model.set("tokenizer.chat_template", "<note>{{ messages[0].content }}");
    std::fs::write(folder.path().join("good.gguf"), model.to_bytes()).unwrap();
    std::fs::write(
        folder.path().join("other.gguf"),
        model.set("general.architecture", "mamba").to_bytes(),
    )
    .unwrap();
    let Some((server, _prefix)) = front(OURS.as_ref(), folder.path()) else {
        return;
    };

    let (status, reply) = server.send("/api/generate", r#"{"model": "other", "prompt": "a"}"#);
    assert!(
        status == 500 && reply.contains(r#"the architecture \"mamba\" is not supported"#),
        "{reply}"
    );
    let request =
        json!({"model": "good", "prompt": "a", "stream": false, "options": {"num_predict": 2}});
    assert_eq!(
        server.post("/api/generate", &request)["context"][0],
        3,
        "the file's template starts with token 3"
    );
}
