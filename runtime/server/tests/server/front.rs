//! The Go front over a runtime, as an image has them, used by real clients.

use std::path::Path;
use std::process::Command;

use gguf::Format;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::peers::{peer, python_with_clients, store};
use crate::store::Store;
use crate::support::{OURS, Server, assert_contains, output};
use crate::{actor, models};

pub struct Front {
    pub server: Server,
    /// The folder that it is installed in.
    prefix: TempDir,
}

impl Front {
    /// Builds the front, installs it beside `runtime`, and serves `models`.
    pub fn start(runtime: &Path, models: &Path, variables: &[(&str, &str)]) -> Option<Self> {
        let go = peer("go")?;
        let prefix = tempfile::tempdir().unwrap();
        let program = prefix.path().join("bin/ollama");
        output(
            Command::new(go)
                .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../front"))
                .env("CGO_ENABLED", "0")
                .args(["build", "-buildvcs=false"])
                .arg("-ldflags=-X main.version=1.2.3-test")
                .arg("-o")
                .arg(&program),
        );
        let version = output(Command::new(&program).arg("--version"));
        assert_eq!(version, "ollama version is 1.2.3-test\n");

        let lib = prefix.path().join("lib/ollama");
        std::fs::create_dir_all(&lib).unwrap();
        std::os::unix::fs::symlink(runtime, lib.join("llama-server")).unwrap();

        let server = Server::spawn("/api/version", |port| {
            let mut command = Command::new(program);
            command.arg("serve");
            command.env("OLLAMA_HOST", format!("127.0.0.1:{port}"));
            command.env("OLLAMA_MODELS", models);
            command.envs(variables.iter().copied());
            command
        });
        Some(Self { server, prefix })
    }
}

#[test]
fn the_ollama_program_lists_and_runs() {
    let Some(store) = store() else { return };
    let Some(ollama) = peer("ollama") else { return };
    let Some(mut front) = Front::start(OURS.as_ref(), &store, &[]) else {
        return;
    };
    let client = |words: &[&str]| {
        output(
            Command::new(&ollama)
                .args(words)
                .env("OLLAMA_HOST", &front.server.address)
                .env("HOME", front.prefix.path()),
        )
    };

    assert_contains(&client(&["list"]), "smol-f16:latest");
    assert_contains(&client(&["show", "smol"]), "134.52M");
    // The program cannot set a seed, so only the shape of the answer is known.
    let answer = client(&["run", "smol", "--verbose", "What is the capital of France?"]);
    assert_contains(&answer, "eval rate:");
    assert_contains(&client(&["ps"]), "100% CPU");

    let our_client = |verb: &str| {
        let mut command = Command::new(front.prefix.path().join("bin/ollama"));
        output(command.arg(verb).env("OLLAMA_HOST", &front.server.address))
    };
    // Times are worded differently, so only the columns before them are compared.
    for (verb, columns) in [("list", 4), ("ps", 7)] {
        let expected = first_words(&client(&[verb]), columns);
        assert_eq!(first_words(&our_client(verb), columns), expected);
    }

    client(&["stop", "smol"]);
    assert!(!client(&["ps"]).contains("smol"));
    assert!(front.server.terminate().success());
}

fn first_words(table: &str, count: usize) -> Vec<String> {
    let shorten = |line: &str| Vec::from_iter(line.split_whitespace().take(count)).join(" ");
    table.lines().map(shorten).collect()
}

#[test]
fn the_python_clients_work() {
    let Some(python) = python_with_clients() else {
        return;
    };
    let Some(store) = Store::start() else { return };
    let Some(()) = store.add_smol() else { return };
    store.derive("clerk", "bare", "{{ .Prompt }}<json>", "");
    let variables = [("OLLAMA_MAX_LOADED_MODELS", "3")];
    let Some(front) = Front::start(OURS.as_ref(), &store.folder(), &variables) else {
        return;
    };

    let address = format!("http://{}", front.server.address);
    let mut clients = Command::new(python);
    clients.args(["-c", include_str!("clients.py")]);
    clients.envs([("OLLAMA_HOST", &address), ("OLLAMA_API_BASE", &address)]);
    // The clients must reach nothing but the front. LiteLLM would download a list of prices.
    clients.env("LITELLM_LOCAL_MODEL_COST_MAP", "True");
    output(clients.env("no_proxy", "127.0.0.1"));
}

fn greedy_reply(runtime: &Path, store: &Path) -> Option<Value> {
    let mut front = Front::start(runtime, store, &[])?;
    let request = json!({
        "model": "smol-f16",
        "prompt": "Name a colour.",
        "stream": false,
        "options": {"temperature": 0, "num_predict": 12, "num_thread": 1, "num_ctx": 256},
    });
    let reply = front.server.post("/api/generate", &request);
    assert!(front.server.terminate().success());
    Some(reply)
}

#[test]
fn the_front_drives_the_real_llama_server_to_the_same_answer() {
    let Some(store) = store() else { return };
    let Some(llama_server) = peer("llama-server") else {
        return;
    };
    let Some(theirs) = greedy_reply(&llama_server, &store) else {
        return;
    };
    let ours = greedy_reply(OURS.as_ref(), &store).unwrap();

    assert_ne!(ours["response"], "");
    for key in [
        "response",
        "context",
        "done_reason",
        "prompt_eval_count",
        "eval_count",
    ] {
        assert!(!ours[key].is_null(), "{key}");
        assert_eq!(ours[key], theirs[key], "{key}");
    }
}

#[test]
fn plain_files_are_served_and_the_runtime_s_refusal_reaches_the_client() {
    let folder = tempfile::tempdir().unwrap();
    let mut model = models::sentence_piece(Format::Q8_0);
    model.set("tokenizer.chat_template", "<note>{{ messages[0].content }}");
    std::fs::write(folder.path().join("good.gguf"), model.to_bytes()).unwrap();
    model.set("general.architecture", "mamba");
    std::fs::write(folder.path().join("other.gguf"), model.to_bytes()).unwrap();
    let Some(front) = Front::start(OURS.as_ref(), folder.path(), &[]) else {
        return;
    };

    let request = json!({
        "model": "good",
        "prompt": "a",
        "stream": false,
        "options": {"num_predict": 2},
    });
    let reply = front.server.post("/api/generate", &request);
    assert_eq!(
        reply["context"][0], 3,
        "the file's template starts with token 3"
    );

    let request = r#"{"model": "other", "prompt": "a"}"#;
    let refusal = front.server.send("/api/generate", request);
    assert_contains(
        &refusal.body,
        r#"the architecture \"mamba\" is not supported"#,
    );
    assert_eq!(refusal.status, 500);
    let loaded = &front.server.get("/api/ps")["models"];
    assert_eq!(loaded[0]["name"], "good:latest");
}

#[test]
fn long_exchanges_go_on_without_their_start() {
    let folder = tempfile::tempdir().unwrap();
    let model = actor::with_jinja_template().to_bytes();
    std::fs::write(folder.path().join("actor.gguf"), model).unwrap();
    let variables = [("OLLAMA_CONTEXT_LENGTH", "256")];
    let Some(front) = Front::start(OURS.as_ref(), folder.path(), &variables) else {
        return;
    };

    let mut messages = vec![json!({"role": "user", "content": "Count"})];
    for round in 0..30 {
        let call = json!({"function": {"name": "add", "arguments": {"a": round}}});
        messages.push(json!({"role": "assistant", "tool_calls": [call]}));
        messages.push(json!({"role": "tool", "content": format!("({round})")}));
    }
    let chat = json!({"model": "actor", "messages": messages, "_debug_render_only": true});
    let reply = front.server.post("/api/chat", &chat);
    let prompt = reply["_debug_info"]["rendered_template"].as_str().unwrap();
    assert!(prompt.starts_with("[user]Count[assistant]"), "{prompt}");
    assert!(
        prompt.contains("(29)") && !prompt.contains("(9)"),
        "{prompt}"
    );
    assert_contains(&front.server.log(), "outgrew its context");

    let mut request = json!({"model": "actor", "prompt": "And then?", "stream": false});
    for _ in 0..20 {
        request["context"] = front.server.post("/api/generate", &request)["context"].take();
    }
    request["prompt"] = "1 ".repeat(256).into();
    let refusal = front.server.send("/api/generate", &request.to_string());
    assert_contains(&refusal.body, "exceeds the available context");
}
