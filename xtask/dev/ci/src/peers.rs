//! The real programs and the model that the tests are held against. All but Debian's go under `target/peers`.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs, net};

use crate::{Result, run};

/// Prefixes from conda-forge. Ollama and llama.cpp each bring their own ggml, so they cannot share one.
const CONDA: [(&str, &str); 4] = [
    (
        "tools",
        "crane skopeo oras cosign=3 syft actionlint cuda-cuobjdump patchelf go-nocgo=1.26",
    ),
    ("python", "python=3.12 pip"),
    ("ollama", "ollama=0.24.0=cpu*"),
    ("llama", "llama.cpp=9222=cpu*"),
];
const PYTHON: &str = "ollama==0.6.5 openai==3.77.0 gguf==0.19.0 huggingface_hub";
/// A program, and the Debian package that has it.
const DEBIAN: [(&str, &str); 5] = [
    ("umoci", "umoci"),
    ("docker-registry", "docker-registry"),
    ("musl-gcc", "musl-tools"),
    ("c++", "g++"),
    ("openssl", "openssl"),
];
const MODEL: [&str; 2] = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "12fd25f77366fa6b3b4b768ec3050bf629380bac",
];
const MODEL_FILES: &str = "config.json generation_config.json model.safetensors special_tokens_map.json tokenizer.json tokenizer_config.json";

pub struct Peers {
    folder: PathBuf,
    path: OsString,
}

impl Peers {
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .env("PATH", &self.path)
            .env("DUNNAGE_TEST_MODELS", self.folder.join("models"))
            .env("CGO_ENABLED", "0");
        command
    }

    fn has(&self, program: &str) -> bool {
        env::split_paths(&self.path).any(|folder| folder.join(program).is_file())
    }

    /// Makes the folder `name`, unless it was made whole from the same `recipe` before.
    fn once(&self, name: &str, recipe: &str, make: impl FnOnce(&Path) -> Result) -> Result {
        let (folder, stamp) = (
            self.folder.join(name),
            self.folder.join(format!("{name}.made")),
        );
        if fs::read_to_string(&stamp).ok().as_deref() != Some(recipe) {
            eprintln!("== installing {name}: {recipe}");
            let _ = fs::remove_dir_all(&folder);
            make(&folder)?;
            fs::write(stamp, recipe)?;
        }
        Ok(())
    }
}

pub fn install(root: &Path) -> Result<Peers> {
    let folder = root.join("target/peers");
    fs::create_dir_all(&folder)?;
    // The prefixes also hold their own openssl, zstd and the like, so the host's come first where nothing is pinned.
    let [pinned, last] = [
        &["links"][..],
        &["micromamba/bin", "ollama/bin", "llama/bin"],
    ]
    .map(|names| names.iter().map(|name| folder.join(name)));
    let inherited = env::var_os("PATH").unwrap_or_default();
    let peers = Peers {
        path: env::join_paths(pinned.chain(env::split_paths(&inherited)).chain(last))?,
        folder,
    };

    install_from_debian(&peers)?;
    if !peers.has("micromamba") {
        peers.once("micromamba", "pinned", |folder| {
            unpack_micromamba(root, folder)
        })?;
    }
    for (name, specs) in CONDA {
        peers.once(name, specs, |prefix| {
            let mut micromamba = peers.command("micromamba");
            micromamba
                .args([
                    "create",
                    "--quiet",
                    "--yes",
                    "--override-channels",
                    "--channel",
                    "conda-forge",
                    "--prefix",
                ])
                .arg(prefix);
            run(micromamba.args(specs.split(' ')))
        })?;
    }
    peers.once("venv", PYTHON, |venv| {
        run(Command::new(peers.folder.join("python/bin/python3"))
            .args(["-m", "venv"])
            .arg(venv))?;
        run(Command::new(venv.join("bin/pip"))
            .args(["install", "--quiet"])
            .args(PYTHON.split(' ')))
    })?;
    link_programs(&peers)?;
    peers.once("models", &MODEL.join(" "), |store| {
        make_models(&peers, store)
    })?;
    Ok(peers)
}

/// Scripts and not links, since Python and Go find their own files from the path that they were started by.
fn link_programs(peers: &Peers) -> Result {
    let tools = "crane skopeo oras cosign syft actionlint cuobjdump patchelf go gofmt";
    let programs = [
        ("tools", tools),
        ("venv", "python3"),
        ("ollama", "ollama"),
        ("llama", "llama-server llama-quantize llama-perplexity"),
    ];
    fs::create_dir_all(peers.folder.join("links"))?;
    for (prefix, name) in programs
        .iter()
        .flat_map(|(prefix, names)| names.split(' ').map(move |name| (prefix, name)))
    {
        let script = peers.folder.join("links").join(name);
        fs::write(
            &script,
            format!(
                "#!/bin/sh\nexec \"$(dirname \"$(readlink -f \"$0\")\")/../{prefix}/bin/{name}\" \"$@\"\n"
            ),
        )?;
        fs::set_permissions(&script, std::os::unix::fs::PermissionsExt::from_mode(0o755))?;
    }
    Ok(())
}

fn install_from_debian(peers: &Peers) -> Result {
    let missing: Vec<_> = DEBIAN
        .iter()
        .filter(|(program, _)| !peers.has(program))
        .map(|(_, package)| *package)
        .collect();
    if missing.is_empty() {
        return Ok(());
    }
    let script = r#"as_root=; [ "$(id -u)" = 0 ] || as_root=sudo
        $as_root apt-get update -qq && $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "$@""#;
    eprintln!("== installing with apt: {}", missing.join(" "));
    if let Err(error) = run(Command::new("sh")
        .args(["-c", script, "sh"])
        .args(&missing)
        .stdout(Stdio::null()))
    {
        eprintln!(
            "{error}\nthe tests that need {} will be skipped, or fail under CI=true",
            missing.join(", ")
        );
    }
    Ok(())
}

/// dunnage fetches it, by the pin that `lock` uses.
fn unpack_micromamba(root: &Path, folder: &Path) -> Result {
    fs::create_dir_all(folder)?;
    let (project, archive) = (
        Path::new(env!("CARGO_MANIFEST_DIR")).join("micromamba"),
        folder.join("micromamba.tgz"),
    );
    let mut dunnage = Command::new("cargo");
    dunnage
        .current_dir(root)
        .args([
            "run",
            "--locked",
            "--package",
            "dunnage",
            "--",
            "payload",
            "--arch",
            "cpu",
            "-C",
        ])
        .arg(project);
    run(dunnage
        .arg("--out")
        .arg(&archive)
        .env("DUNNAGE_CACHE", folder.join("cache")))?;
    run(Command::new("tar")
        .arg("-xzf")
        .arg(&archive)
        .current_dir(folder))
}

/// An Ollama model store with `smol` in Q8_0 and `smol-f16`, made by the real Ollama.
fn make_models(peers: &Peers, store: &Path) -> Result {
    let weights = peers.folder.join("weights");
    let mut download = Command::new(peers.folder.join("venv/bin/hf"));
    run(download
        .args(["download", MODEL[0]])
        .args(MODEL_FILES.split(' '))
        .args(["--quiet", "--revision", MODEL[1], "--local-dir"])
        .arg(&weights))?;
    fs::write(weights.join("Modelfile"), "FROM .\n")?;

    let address = net::TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    let ollama = |arguments: &[&str]| {
        let mut ollama = peers.command("ollama");
        ollama
            .args(arguments)
            .current_dir(&weights)
            .env("OLLAMA_MODELS", store)
            .env("OLLAMA_HOST", address.to_string());
        ollama
            .env("HOME", &weights)
            .env("OLLAMA_NO_CLOUD", "1")
            .stderr(Stdio::null());
        ollama
    };
    let mut server = ollama(&["serve"]).stdout(Stdio::null()).spawn()?;
    let is_up = (0..600).any(|_| {
        net::TcpStream::connect(address)
            .inspect_err(|_| std::thread::sleep(Duration::from_millis(100)))
            .is_ok()
    });
    let made = if is_up {
        run(&mut ollama(&["create", "smol", "-q", "q8_0"]))
            .and_then(|()| run(&mut ollama(&["create", "smol-f16"])))
    } else {
        Err("ollama did not start".into())
    };
    server.kill()?;
    server.wait()?;
    made
}
