//! Other people's programs and models. A test that lacks one says so and skips, except in CI.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::support::OURS;

/// Importing them would take seconds.
const FIND_CLIENTS: &str = "
from importlib.metadata import version
for name in 'ollama openai langchain-ollama litellm instructor jsonschema'.split(): version(name)
";

fn missing<T>(what: &str) -> Option<T> {
    let is_ci = std::env::var("CI").as_deref() == Ok("true");
    assert!(!is_ci, "{what} is missing");
    // The test harness would hide what `eprintln!` prints.
    let _ = writeln!(std::io::stderr(), "skipped: {what} is missing");
    None
}

pub fn peer(program: &str) -> Option<PathBuf> {
    let folders = std::env::var_os("PATH").unwrap_or_default();
    for folder in std::env::split_paths(&folders) {
        let path = folder.join(program);
        // Cargo may put its own output, and so our llama-server, on the path.
        if path.is_file() && path != Path::new(OURS) {
            return Some(path);
        }
    }
    missing(program)
}

pub fn python_with_clients() -> Option<PathBuf> {
    let python = peer("python3")?;
    let installed = Command::new(&python)
        .args(["-c", FIND_CLIENTS])
        .output()
        .unwrap();
    if !installed.status.success() {
        return missing("a python3 with the clients that `cargo ci` installs");
    }
    Some(python)
}

/// An Ollama store that holds SmolLM2-135M-Instruct as `smol` (Q8_0) and `smol-f16`.
pub fn store() -> Option<PathBuf> {
    match std::env::var_os("DUNNAGE_TEST_MODELS") {
        Some(path) => Some(path.into()),
        None => missing("DUNNAGE_TEST_MODELS"),
    }
}

/// The GGUF file of a model in the [`store`].
pub fn stored_model(name: &str) -> Option<PathBuf> {
    let store = store()?;
    let mut hosts = std::fs::read_dir(store.join("manifests")).unwrap();
    let host = hosts.next().unwrap().unwrap().path();
    let manifest = std::fs::read(host.join("library").join(name).join("latest")).unwrap();
    let manifest: Value = serde_json::from_slice(&manifest).unwrap();
    let digest = manifest["layers"][0]["digest"].as_str().unwrap();
    Some(store.join("blobs").join(digest.replace(':', "-")))
}
