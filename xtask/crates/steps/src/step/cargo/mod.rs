//! `[cargo.NAME]`. Crates are vendored first, with the user's settings, and then the build runs offline.

mod inputs;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use cargo_metadata::{Message, Metadata};
use dunnage_inspect::Target;
use dunnage_store::{Context, Digest, Result, bad_input, disk, path};

pub use inputs::metadata;

use super::plan::{Derived, Planner};
use super::{Action, BEHAVIOUR, WorkFolder};
use crate::Package;
use crate::process;
use dunnage_recipe::Cargo;

const LINUX: &str = "x86_64-unknown-linux-gnu";
const MACOS: &str = "aarch64-apple-darwin";

struct Build {
    table: Cargo,
    package: String,
    workspace: String,
    stand_ins: BTreeSet<String>,
    triple: &'static str,
}

pub(super) fn derive(planner: &Planner, table: &Cargo, targets: &[Target]) -> Result<Derived> {
    let manifest = path::normalize(table.manifest.as_deref().unwrap_or("Cargo.toml"))?;
    let manifest = disk::host_path(planner.files.project.root(), &manifest);
    let inputs::Sources {
        package,
        workspace,
        mut files,
        stand_ins,
    } = inputs::derive(planner.files, &manifest, table.package.as_deref())?;
    let triple = if targets == [Target::Metal] {
        MACOS
    } else {
        LINUX
    };
    if triple == MACOS {
        let sdk = table
            .apple_sdk
            .as_ref()
            .ok_or_else(|| bad_input!("a build for macOS needs `apple_sdk`"))?;
        planner
            .files
            .select_all(&[sdk.clone(), "!**/*.md".into()])?
            .into_iter()
            .for_each(|(name, entry)| files.insert(name, entry));
    }
    Ok(Derived::new(
        files,
        Build {
            table: table.clone(),
            package,
            workspace,
            stand_ins,
            triple,
        },
    )
    .with("platform", triple))
}

impl Action for Build {
    fn run(&self, work_folder: &WorkFolder) -> Result<Vec<Package>> {
        for stand_in in self
            .stand_ins
            .iter()
            .map(|name| work_folder.source(name))
            .filter(|file| !file.exists())
        {
            disk::replace(&stand_in, b"")?;
        }
        work_folder.touch_inputs()?;
        // A `-sys` crate may have bundled a library of a step that has changed since.
        let untracked =
            work_folder
                .step
                .inputs_apart_from(&[".rs", ".md", "Cargo.toml", "Cargo.lock"]);
        when_changed(
            &work_folder.path("cache/built-with"),
            Digest::of_value(&(BEHAVIOUR, untracked)),
            || disk::remove_folder(&work_folder.path("cache/target")),
        )?;
        let (root, messages) = (
            work_folder.source(&self.workspace),
            work_folder.path("tmp/messages.json"),
        );
        let configs: Vec<_> = [
            root.join(".cargo/config.toml"),
            root.join(".cargo/config"),
            vendor(work_folder, &self.workspace)?,
        ]
        .into_iter()
        .filter(|file| file.exists())
        .collect();
        let cargo = |verb: &[&str], stdout: &Path| {
            let mut cargo = work_folder.command("/bin/sh");
            cargo
                .args(["-c", r#"exec cargo "$@" >"$STDOUT""#, "cargo"])
                .env("STDOUT", stdout)
                .args(verb);
            // Cargo reads the configuration of every folder above its own, and those are not inputs.
            cargo
                .current_dir("/")
                .args(["--frozen", "--manifest-path"])
                .arg(root.join("Cargo.toml"));
            cargo.args(
                configs
                    .iter()
                    .flat_map(|file| ["--config".as_ref(), file.as_os_str()]),
            );
            // Its search for a workspace stops at its home, and the store may lie inside someone else's.
            cargo
                .env("CARGO_HOME", work_folder.path(""))
                .env("CARGO_TARGET_DIR", work_folder.path("cache/target"));
            cargo
                .env("RUSTC", work_folder.path("bin/rustc"))
                .env("CARGO_INCREMENTAL", "0");
            cargo.env("CARGO_STEP", &work_folder.step.label);
            cargo
        };

        let mut build = cargo(
            &[
                "build",
                "--release",
                "--message-format=json-render-diagnostics",
            ],
            &messages,
        );
        build.args([
            "--package",
            &self.package,
            "--target",
            self.triple,
            "--features",
            &self.table.features.join(","),
        ]);
        build.args(
            self.table
                .no_default_features
                .then_some("--no-default-features"),
        );
        if let (MACOS, Some(sdk)) = (self.triple, &self.table.apple_sdk) {
            build
                .env("SDKROOT", work_folder.source(sdk))
                .env("MACOSX_DEPLOYMENT_TARGET", "14.0");
            // Without `-S` the UUID and the ad hoc signature follow the toolchain's path.
            build.args([
                "--config",
                &format!(
                    r#"target.{MACOS}.rustflags = ["-Clinker=rust-lld", "-Clinker-flavor=ld64.lld", "-Clink-arg=-S"]"#
                ),
            ]);
        }
        work_folder.isolated(&build)?;

        let described = work_folder.path("tmp/metadata.json");
        work_folder.isolated(&cargo(
            &["metadata", "--format-version=1", "--all-features"],
            &described,
        ))?;
        let metadata: Metadata =
            serde_json::from_slice(&fs::read(&described).or_failed("cargo metadata")?)
                .or_failed("cargo metadata")?;
        self.collect(
            work_folder,
            &metadata,
            &fs::read(&messages).or_failed("cargo's messages")?,
        )
    }
}

impl Build {
    /// Delivers what the package built, and returns the crates that were compiled for the target.
    fn collect(
        &self,
        work_folder: &WorkFolder,
        metadata: &Metadata,
        messages: &[u8],
    ) -> Result<Vec<Package>> {
        let mut packages = Vec::new();
        for message in Message::parse_stream(messages) {
            let artifact = match message.or_failed("cargo's messages")? {
                Message::CompilerArtifact(artifact) => artifact,
                Message::BuildScriptExecuted(script) => {
                    require_watched_inputs(
                        work_folder,
                        &metadata[&script.package_id],
                        script.out_dir.as_std_path(),
                    )?;
                    continue;
                }
                _ => continue,
            };
            let package = &metadata[&artifact.package_id];
            let is_ours = package.name == self.package && package.source.is_none();
            let is_library = |file: &&cargo_metadata::camino::Utf8PathBuf| {
                artifact.target.is_cdylib() && matches!(file.extension(), Some("so" | "dylib"))
            };
            for file in artifact
                .executable
                .iter()
                .chain(artifact.filenames.iter().filter(is_library))
                .filter(|_| is_ours)
            {
                work_folder.deliver(file.as_std_path(), file.file_name().unwrap_or_default())?;
            }
            if artifact
                .filenames
                .iter()
                .any(|file| file.starts_with(work_folder.path("cache/target").join(self.triple)))
            {
                let (name, version) = (package.name.as_str(), package.version.to_string());
                packages.push(Package {
                    license: package.license.clone(),
                    ..Package::new(name, &version, format!("pkg:cargo/{name}@{version}"))
                });
                work_folder.keep_licenses(
                    name,
                    package
                        .manifest_path
                        .parent()
                        .unwrap_or(&package.manifest_path)
                        .as_std_path(),
                )?;
            }
        }
        packages.sort();
        packages.dedup();
        Ok(packages)
    }
}

/// A build script may take a missing file for an empty list, and succeed. What it says it reads must be an input.
fn require_watched_inputs(
    work_folder: &WorkFolder,
    package: &cargo_metadata::Package,
    out_dir: &Path,
) -> Result<()> {
    let said = disk::read_if_present(&out_dir.with_file_name("output"))?.unwrap_or_default();
    for watched in String::from_utf8_lossy(&said)
        .lines()
        .filter_map(|line| Some(line.split_once(inputs::WATCH)?.1))
    {
        let copy = package
            .manifest_path
            .as_std_path()
            .with_file_name("")
            .join(watched);
        let name = copy
            .strip_prefix(work_folder.path("src"))
            .ok()
            .and_then(|name| path::normalize(name.to_str()?).ok());
        let Some(name) = name.filter(|name| !name.contains("/.git") && !copy.exists()) else {
            continue;
        };
        if disk::host_path(work_folder.project.root(), &name).exists() {
            return Err(bad_input!(
                "the build script of {} reads `{}`, which is not an input",
                package.name,
                &name[1..]
            )
            .hint("add it to `inputs`"));
        }
    }
    Ok(())
}

/// Has the crates of `Cargo.lock` in the cache, checked against it, and returns the configuration that points at them.
fn vendor(work_folder: &WorkFolder, workspace: &str) -> Result<PathBuf> {
    let lock =
        fs::read(work_folder.source(workspace).join("Cargo.lock")).or_failed("Cargo.lock")?;
    let config = work_folder.path("cache/vendor.toml");
    when_changed(
        &work_folder.path("cache/vendored"),
        Digest::of(lock),
        || {
            let mut cargo = Command::new(work_folder.prefix.join("bin/cargo"));
            cargo.current_dir(disk::host_path(work_folder.project.root(), workspace));
            cargo
                .env("RUSTC", work_folder.prefix.join("bin/rustc"))
                .env_remove("RUSTC_WRAPPER")
                .env_remove("CARGO_TERM_QUIET");
            cargo.args([
                "vendor",
                "--locked",
                "--versioned-dirs",
                "--respect-source-config",
            ]);
            disk::replace(
                &config,
                process::output(cargo.arg(work_folder.path("cache/vendor")))?.as_bytes(),
            )
        },
    )?;
    Ok(config)
}

/// Runs `refresh` unless it last succeeded for the same `state`.
fn when_changed(stamp: &Path, state: Digest, refresh: impl FnOnce() -> Result<()>) -> Result<()> {
    if disk::read_if_present(stamp)? != Some(state.hex().into_bytes()) {
        disk::replace(stamp, b"")?;
        refresh()?;
        disk::replace(stamp, state.hex().as_bytes())?;
    }
    Ok(())
}
