//! The real programs that the tests are held against. All but Debian's go under `target/peers`.

use std::ffi::{OsStr, OsString};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use crate::{Result, models, run};

/// A folder of packages that are installed together.
struct Prefix {
    name: &'static str,
    /// With spaces between them. When they change, the folder is made again.
    packages: &'static str,
    /// Those that the tests find on their PATH, with spaces between them.
    programs: &'static str,
}

/// Ollama and llama.cpp each bring their own ggml, so they cannot share a prefix.
const FROM_CONDA_FORGE: &[Prefix] = &[
    Prefix {
        name: "tools",
        packages: "crane skopeo oras cosign=3 syft actionlint cuda-cuobjdump patchelf go-nocgo=1.26",
        programs: "crane skopeo oras cosign syft actionlint cuobjdump patchelf go gofmt",
    },
    Prefix {
        name: "grype",
        packages: "grype=0.110.0",
        programs: "grype",
    },
    Prefix {
        name: "python",
        packages: "python=3.12 pip",
        programs: "",
    },
    Prefix {
        name: "uv",
        packages: "uv=0.12.21",
        programs: "uv",
    },
    Prefix {
        name: "ollama",
        packages: "ollama=0.24.0=cpu*",
        programs: "ollama",
    },
    Prefix {
        name: "llama",
        packages: "llama.cpp=9222=cpu*",
        programs: "llama-server llama-quantize llama-perplexity",
    },
];

const PODMAN: Prefix = Prefix {
    name: "podman",
    packages: "podman=5.8",
    programs: "",
};

const FROM_PYPI: Prefix = Prefix {
    name: "venv",
    packages: "ollama==0.6.5 openai==3.77.0 langchain-ollama==1.2.0 litellm==1.115.1 \
               instructor==1.18.0 jsonschema==4.26.0 gguf==0.19.0 huggingface_hub spdx-tools==0.8.5 \
               ruff==0.17.8 mypy==2.5.0",
    programs: "python3 pyspdxtools ruff mypy",
};

/// A program, and the package that has it.
const FROM_DEBIAN: &[(&str, &str)] = &[
    ("chromium-headless-shell", "chromium-headless-shell"),
    ("umoci", "umoci"),
    ("docker-registry", "docker-registry"),
    ("musl-gcc", "musl-tools"),
    ("c++", "g++"),
    ("openssl", "openssl"),
    ("gpg", "gnupg"),
    ("gpgv", "gpgv"),
    ("ip", "iproute2"),
    ("qemu-aarch64", "qemu-user"),
    ("docker-compose", "docker-compose"),
];

const APT_INSTALL: &str = r#"
    as_root=; [ "$(id -u)" = 0 ] || as_root=sudo
    $as_root apt-get update -qq && $as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq --yes --no-install-recommends "$@""#;

pub struct Peers {
    pub folder: PathBuf,
    pub path: OsString,
}

impl Peers {
    /// Installs what is missing.
    pub fn install(root: &Path) -> Result<Self> {
        let folder = root.join("target/peers");
        fs::create_dir_all(&folder)?;
        // A second `cargo ci` waits, or it would remove what this one has half installed.
        let lock = fs::File::create(folder.join("lock"))?;
        lock.lock()?;

        let peers = Self {
            path: search_path(&folder)?,
            folder,
        };

        peers.install_from_debian();
        if !peers.has("micromamba") {
            peers.once("micromamba", "pinned", |it| unpack_micromamba(root, it))?;
        }
        for prefix in FROM_CONDA_FORGE {
            peers.install_from_conda_forge(prefix)?;
        }
        peers.install_from_pypi(&FROM_PYPI)?;
        models::install(&peers)?;
        Ok(peers)
    }

    /// A command that finds the peers.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .env("PATH", &self.path)
            .env("DUNNAGE_TEST_MODELS", self.folder.join("models"))
            .env("CGO_ENABLED", "0");
        if env::var_os("CI").is_some() {
            // One build gains nothing from it, and it takes gigabytes.
            command.env("CARGO_INCREMENTAL", "0");
        }
        command
    }

    /// Makes the folder `name`, unless it was made whole from the same `recipe` before.
    pub fn once(&self, name: &str, recipe: &str, make: impl FnOnce(&Path) -> Result) -> Result {
        let stamp = self.folder.join(format!("{name}.made"));
        if fs::read_to_string(&stamp).is_ok_and(|made_from| made_from == recipe) {
            return Ok(());
        }

        eprintln!("== installing {name}: {recipe}");
        let folder = self.folder.join(name);
        let _ = fs::remove_dir_all(&folder);
        make(&folder)?;
        Ok(fs::write(stamp, recipe)?)
    }

    fn has(&self, program: &str) -> bool {
        env::split_paths(&self.path).any(|folder| folder.join(program).is_file())
    }

    /// A failure is only reported, since the host may not be Debian or may have no sudo.
    fn install_from_debian(&self) {
        let mut missing = Vec::new();
        for (program, package) in FROM_DEBIAN {
            if !self.has(program) {
                missing.push(*package);
            }
        }
        if missing.is_empty() {
            return;
        }

        eprintln!("== installing with apt: {}", missing.join(" "));
        let mut shell = Command::new("sh");
        shell.args(["-c", APT_INSTALL, "sh"]).args(&missing);
        if let Err(error) = run(shell.stdout(Stdio::null())) {
            let missing = missing.join(", ");
            eprintln!("{error}");
            eprintln!("the tests that need {missing} will be skipped, or fail under CI=true");
        }
    }

    pub fn install_podman(&self) -> Result<PathBuf> {
        self.install_from_conda_forge(&PODMAN)?;
        Ok(self.folder.join(PODMAN.name))
    }

    fn install_from_conda_forge(&self, prefix: &Prefix) -> Result {
        self.once(prefix.name, prefix.packages, |folder| {
            let mut micromamba = self.command("micromamba");
            micromamba.args(["create", "--quiet", "--yes"]);
            micromamba.args(["--override-channels", "--channel", "conda-forge"]);
            micromamba.arg("--prefix").arg(folder);

            // The downloads would otherwise stay in the home folder, and take a gigabyte.
            let downloads = self.folder.join("downloads");
            micromamba.env("CONDA_PKGS_DIRS", &downloads);
            run(micromamba.args(prefix.packages.split_whitespace()))?;
            Ok(fs::remove_dir_all(downloads)?)
        })?;
        self.link_programs(prefix)
    }

    fn install_from_pypi(&self, prefix: &Prefix) -> Result {
        self.once(prefix.name, prefix.packages, |folder| {
            let mut python = Command::new(self.folder.join("python/bin/python3"));
            run(python.args(["-m", "venv"]).arg(folder))?;

            let mut pip = Command::new(folder.join("bin/pip"));
            // Most of these modules are never imported, so compiling them all would waste disk.
            pip.args(["install", "--quiet", "--no-compile", "--no-cache-dir"]);
            run(pip.args(prefix.packages.split_whitespace()))
        })?;
        self.link_programs(prefix)
    }

    /// Writes scripts and not links, since Python and Go find their own files from the path that
    /// they were started by.
    fn link_programs(&self, prefix: &Prefix) -> Result {
        let links = self.folder.join("links");
        fs::create_dir_all(&links)?;
        for program in prefix.programs.split_whitespace() {
            let here = r#"$(dirname "$(readlink -f "$0")")"#;
            let real = format!("{here}/../{}/bin/{program}", prefix.name);
            let script = links.join(program);
            fs::write(&script, format!("#!/bin/sh\nexec \"{real}\" \"$@\"\n"))?;
            fs::set_permissions(&script, fs::Permissions::from_mode(0o755))?;
        }
        Ok(())
    }
}

/// The prefixes also hold their own openssl, zstd and the like. So only the pinned programs come
/// before the host's.
fn search_path(peers: &Path) -> Result<OsString> {
    let mut folders = vec![peers.join("links")];
    folders.extend(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
    for name in ["micromamba/bin", "ollama/bin", "llama/bin"] {
        folders.push(peers.join(name));
    }
    Ok(env::join_paths(folders)?)
}

/// dunnage fetches it, by the pin that `lock` uses.
fn unpack_micromamba(root: &Path, folder: &Path) -> Result {
    fs::create_dir_all(folder)?;
    let project = Path::new(env!("CARGO_MANIFEST_DIR")).join("micromamba");
    let archive = folder.join("micromamba.tgz");

    let mut dunnage = Command::new("cargo");
    dunnage.args(["run", "--locked", "--package", "dunnage", "--"]);
    dunnage.args(["payload", "--arch", "cpu"]);
    dunnage.arg("-C").arg(project).arg("--out").arg(&archive);
    dunnage.env("DUNNAGE_CACHE", folder.join("cache"));
    run(dunnage.current_dir(root))?;

    let mut tar = Command::new("tar");
    run(tar.arg("-xzf").arg(&archive).current_dir(folder))
}
