//! The tests' Ollama model store: `smol` in Q8_0 and `smol-f16`, made by the real Ollama.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use crate::peers::Peers;
use crate::{Result, run};

const REPOSITORY: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const REVISION: &str = "12fd25f77366fa6b3b4b768ec3050bf629380bac";
const FILES: [&str; 6] = [
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
];
const WEIGHTS_BLOB: &str =
    "sha256-5af571cbf074e6d21a03528d2330792e532ca608f24ac70a143f6b369968ab8c";
const TIME_TO_START: Duration = Duration::from_secs(60);

pub fn install(peers: &Peers) -> Result {
    peers.once("models", &format!("{REPOSITORY} {REVISION}"), |store| {
        let weights = peers.folder.join("weights");
        download(peers, &weights)?;
        convert(peers, &weights, store)?;

        // Ollama keeps a copy of its input among the blobs, where no model needs it.
        fs::remove_file(store.join("blobs").join(WEIGHTS_BLOB))?;
        Ok(fs::remove_dir_all(weights)?)
    })
}

fn download(peers: &Peers, weights: &Path) -> Result {
    let mut hf = Command::new(peers.folder.join("venv/bin/hf"));
    hf.args(["download", REPOSITORY]).args(FILES);
    hf.args(["--quiet", "--revision", REVISION]);
    run(hf.arg("--local-dir").arg(weights))
}

fn convert(peers: &Peers, weights: &Path, store: &Path) -> Result {
    fs::write(weights.join("Modelfile"), "FROM .\n")?;
    let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    let ollama = |arguments: &[&str]| {
        let mut ollama = peers.command("ollama");
        ollama
            .args(arguments)
            .current_dir(weights)
            .env("OLLAMA_MODELS", store)
            .env("OLLAMA_HOST", address.to_string())
            .env("OLLAMA_NO_CLOUD", "1")
            .env("HOME", weights)
            .stderr(Stdio::null());
        ollama
    };
    let create_both = || {
        wait_for_ollama(address)?;
        run(&mut ollama(&["create", "smol", "-q", "q8_0"]))?;
        run(&mut ollama(&["create", "smol-f16"]))
    };

    let mut server = ollama(&["serve"]).stdout(Stdio::null()).spawn()?;
    let created = create_both();
    server.kill()?;
    server.wait()?;
    created
}

fn wait_for_ollama(address: SocketAddr) -> Result {
    let started = Instant::now();
    while TcpStream::connect(address).is_err() {
        if started.elapsed() > TIME_TO_START {
            return Err("ollama did not start".into());
        }
        thread::sleep(Duration::from_millis(100));
    }
    Ok(())
}
