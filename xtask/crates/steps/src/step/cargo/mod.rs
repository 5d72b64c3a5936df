//! `[cargo.NAME]`. Crates are vendored first, with the user's settings. The build then runs
//! offline.

mod artifacts;
mod inputs;
mod mentions;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use cargo_metadata::Metadata;
use dunnage_inspect::Target;
use dunnage_recipe::CargoTable;
use dunnage_store::{Context, Digest, Result, bad_input, disk, path};

pub use inputs::metadata;

use super::plan::{Derived, Planner};
use super::{Action, WorkFolder, ends_with_any};
use crate::files::merge;
use crate::{Package, process};

const LINUX: &str = "x86_64-unknown-linux-gnu";
const MACOS: &str = "aarch64-apple-darwin";

/// Without `-S` the UUID and the ad hoc signature would depend on the toolchain's path.
const MACOS_RUSTFLAGS: &str =
    r#"["-Clinker=rust-lld", "-Clinker-flavor=ld64.lld", "-Clink-arg=-S"]"#;

/// A change to any other input may reach a dependency without Cargo's noticing: a `-sys` crate may
/// have bundled a library that another step made.
const TRACKED_BY_CARGO: &[&str] = &[".rs", ".md", "Cargo.toml", "Cargo.lock"];

// Places in the work folder.
const TARGET_DIR: &str = "cache/target";
const VENDOR_DIR: &str = "cache/vendor";
const VENDOR_CONFIG: &str = "cache/vendor.toml";
const STDOUT: &str = "tmp/cargo-stdout";

struct CargoBuild {
    table: CargoTable,
    package: String,
    workspace: String,
    target_roots: BTreeSet<String>,
    triple: &'static str,
}

pub(super) fn derive(planner: &Planner, table: &CargoTable, targets: &[Target]) -> Result<Derived> {
    let manifest = path::normalize(table.manifest.as_deref().unwrap_or("Cargo.toml"))?;
    let manifest = disk::host_path(planner.files.project.root(), &manifest);
    let inputs = inputs::derive(planner.files, &manifest, table.package.as_deref())?;
    let mut files = inputs.files;

    let triple = if targets == [Target::Metal] {
        MACOS
    } else {
        LINUX
    };
    if triple == MACOS {
        let Some(sdk) = table.apple_sdk.clone() else {
            return Err(bad_input!("a build for macOS needs `apple_sdk`"));
        };
        merge(
            &mut files,
            planner.files.select_all(&[sdk, "!**/*.md".into()])?,
        );
    }

    let build = CargoBuild {
        table: table.clone(),
        package: inputs.package,
        workspace: inputs.workspace,
        target_roots: inputs.target_roots,
        triple,
    };
    Ok(Derived::new(files, build).with_setting("platform", triple))
}

impl Action for CargoBuild {
    fn run(&self, work: &WorkFolder) -> Result<Vec<Package>> {
        self.write_stand_ins(work)?;
        self.vendor(work)?;
        let metadata = self.metadata(work)?;
        self.forget_stale_results(work)?;
        let messages = self.build(work)?;
        self.collect_artifacts(work, &metadata, &messages)
    }
}

impl CargoBuild {
    fn write_stand_ins(&self, work: &WorkFolder) -> Result<()> {
        for root in self.target_roots.iter().map(|name| work.input(name)) {
            if !root.exists() {
                disk::replace(&root, b"")?;
            }
        }
        Ok(())
    }

    /// Puts the crates of `Cargo.lock` into the cache, and writes the settings that point at them.
    fn vendor(&self, work: &WorkFolder) -> Result<()> {
        let lock = work.input(&self.workspace).join("Cargo.lock");
        let lock = fs::read(lock).or_failed("Cargo.lock")?;
        when_changed(&work.path("cache/vendored"), Digest::of(lock), || {
            let mut cargo = Command::new(work.toolchain.join("bin/cargo"));
            cargo
                .current_dir(disk::host_path(work.project.root(), &self.workspace))
                .env("RUSTC", work.toolchain.join("bin/rustc"))
                .env_remove("RUSTC_WRAPPER")
                .env_remove("CARGO_TERM_QUIET")
                .args(["vendor", "--locked", "--versioned-dirs"])
                .arg("--respect-source-config")
                .arg(work.path(VENDOR_DIR));
            let config = process::output(&mut cargo)?;
            disk::replace(&work.path(VENDOR_CONFIG), config.as_bytes())
        })
    }

    fn forget_stale_results(&self, work: &WorkFolder) -> Result<()> {
        work.touch_inputs()?;
        let is_untracked = |name: &str| !ends_with_any(name, TRACKED_BY_CARGO);
        let untracked = work.step.digest_of_inputs(is_untracked);
        when_changed(&work.path("cache/built-with"), untracked, || {
            disk::remove_folder(&work.path(TARGET_DIR))
        })
    }

    fn metadata(&self, work: &WorkFolder) -> Result<Metadata> {
        let mut cargo = self.cargo(work, "metadata");
        cargo.args(["--format-version=1", "--all-features"]);
        serde_json::from_slice(&run(work, &cargo)?).or_failed("cargo metadata")
    }

    /// Returns Cargo's messages.
    fn build(&self, work: &WorkFolder) -> Result<Vec<u8>> {
        let mut cargo = self.cargo(work, "build");
        cargo
            .args(["--release", "--message-format=json-render-diagnostics"])
            .args(["--package", &self.package, "--target", self.triple])
            .args(["--features", &self.table.features.join(",")]);
        if self.table.no_default_features {
            cargo.arg("--no-default-features");
        }
        if let Some(sdk) = &self.table.apple_sdk
            && self.triple == MACOS
        {
            cargo
                .env("SDKROOT", work.input(sdk))
                .env("MACOSX_DEPLOYMENT_TARGET", "14.0")
                .arg("--config")
                .arg(format!("target.{MACOS}.rustflags = {MACOS_RUSTFLAGS}"));
        }
        run(work, &cargo)
    }

    /// A command for [`run`].
    fn cargo(&self, work: &WorkFolder, verb: &str) -> Command {
        let mut cargo = work.command("/bin/sh");
        cargo
            .args(["-c", r#"exec cargo "$@" >"$STDOUT""#, "cargo", verb])
            .args(["--frozen", "--manifest-path"])
            .arg(work.input(&self.workspace).join("Cargo.toml"))
            .env("STDOUT", work.path(STDOUT))
            .env("RUSTC", work.path("bin/rustc"))
            .env("CARGO_TARGET_DIR", work.path(TARGET_DIR))
            .env("CARGO_INCREMENTAL", "0")
            .env("CARGO_STEP", &work.step.label);

        // Cargo would read the settings of every folder above its own, and those are not inputs.
        cargo.current_dir("/");
        for config in self.configs(work) {
            cargo.arg("--config").arg(config);
        }
        // Its search for a workspace stops at its home, and the store may lie inside a workspace.
        cargo.env("CARGO_HOME", work.path(""));
        cargo
    }

    /// The files of settings. A later one overrules an earlier one.
    fn configs(&self, work: &WorkFolder) -> Vec<PathBuf> {
        let root = work.input(&self.workspace);
        let mut configs = vec![
            root.join(".cargo/config.toml"),
            root.join(".cargo/config"),
            work.path(VENDOR_CONFIG),
        ];
        configs.retain(|file| file.exists());
        configs
    }
}

/// Runs Cargo, and returns what it printed.
fn run(work: &WorkFolder, cargo: &Command) -> Result<Vec<u8>> {
    work.run_in_sandbox(cargo)?;
    fs::read(work.path(STDOUT)).or_failed("cargo's output")
}

/// Runs `refresh` unless it last succeeded for the same `state`, which `marker` holds.
fn when_changed(marker: &Path, state: Digest, refresh: impl FnOnce() -> Result<()>) -> Result<()> {
    if disk::read_if_present(marker)? != Some(state.hex().into_bytes()) {
        disk::replace(marker, b"")?;
        refresh()?;
        disk::replace(marker, state.hex().as_bytes())?;
    }
    Ok(())
}
