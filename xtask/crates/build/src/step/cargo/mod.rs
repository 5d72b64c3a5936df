//! `[cargo.NAME]`. Crates are vendored first, with the user's settings, and then the build runs offline.

mod inputs;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use cargo_metadata::{Message, Metadata};
use dunnage_inspect::Target;
use dunnage_store::{Context, Digest, Result, bad_input, disk, path};

pub(crate) use inputs::metadata;

use super::plan::{Derived, Planner};
use super::{Action, Workshop};
use crate::evidence::Package;
use crate::process;
use crate::recipe::Cargo;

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
    let inputs::Sources { package, workspace, mut files, stand_ins } =
        inputs::derive(planner.files, &manifest, table.package.as_deref())?;
    let triple = if targets == [Target::Metal] { MACOS } else { LINUX };
    if triple == MACOS {
        let sdk = table.apple_sdk.as_ref().ok_or_else(|| bad_input!("a build for macOS needs `apple_sdk`"))?;
        planner
            .files
            .select_all(&[sdk.clone(), "!**/*.md".into()])?
            .into_iter()
            .for_each(|(name, entry)| files.insert(name, entry));
    }
    Ok(Derived::new(files, Build { table: table.clone(), package, workspace, stand_ins, triple })
        .with("platform", triple))
}

impl Action for Build {
    fn run(&self, workshop: &Workshop) -> Result<Vec<Package>> {
        for stand_in in self.stand_ins.iter().map(|name| workshop.source(name)).filter(|file| !file.exists()) {
            disk::replace(&stand_in, b"")?;
        }
        workshop.touch_inputs()?;
        let (root, messages) = (workshop.source(&self.workspace), workshop.path("tmp/messages.json"));
        let configs: Vec<_> = [root.join(".cargo/config.toml"), vendor(workshop, &self.workspace)?]
            .into_iter()
            .filter(|file| file.exists())
            .collect();
        let cargo = |verb: &[&str], stdout: &Path| {
            let mut cargo = workshop.command("/bin/sh");
            cargo.args(["-c", r#"exec cargo "$@" >"$STDOUT""#, "cargo"]).env("STDOUT", stdout).args(verb);
            // Cargo reads the configuration of every folder above its own, and those are not inputs.
            cargo.current_dir("/").args(["--frozen", "--manifest-path"]).arg(root.join("Cargo.toml"));
            cargo.args(configs.iter().flat_map(|file| ["--config".as_ref(), file.as_os_str()]));
            cargo.env("CARGO_HOME", workshop.path("tmp")).env("CARGO_TARGET_DIR", workshop.path("cache/target"));
            cargo.env("RUSTC", workshop.path("bin/rustc")).env("CARGO_INCREMENTAL", "0");
            cargo
        };

        let mut build = cargo(&["build", "--release", "--message-format=json-render-diagnostics"], &messages);
        build.args(["--package", &self.package, "--target", self.triple, "--features", &self.table.features.join(",")]);
        build.args(self.table.no_default_features.then_some("--no-default-features"));
        if let (MACOS, Some(sdk)) = (self.triple, &self.table.apple_sdk) {
            build.env("SDKROOT", workshop.source(sdk)).env("MACOSX_DEPLOYMENT_TARGET", "14.0");
            // Without `-S` the UUID and the ad hoc signature follow the toolchain's path.
            build.args([
                "--config",
                &format!(
                    r#"target.{MACOS}.rustflags = ["-Clinker=rust-lld", "-Clinker-flavor=ld64.lld", "-Clink-arg=-S"]"#
                ),
            ]);
        }
        workshop.isolated(&build)?;

        let described = workshop.path("tmp/metadata.json");
        workshop.isolated(&cargo(&["metadata", "--format-version=1", "--all-features"], &described))?;
        let metadata: Metadata =
            serde_json::from_slice(&fs::read(&described).or_failed("cargo metadata")?).or_failed("cargo metadata")?;
        self.collect(workshop, &metadata, &fs::read(&messages).or_failed("cargo's messages")?)
    }
}

impl Build {
    /// Delivers what the package built, and returns the crates that were compiled for the target.
    fn collect(&self, workshop: &Workshop, metadata: &Metadata, messages: &[u8]) -> Result<Vec<Package>> {
        let mut packages = Vec::new();
        for message in Message::parse_stream(messages) {
            let Message::CompilerArtifact(artifact) = message.or_failed("cargo's messages")? else { continue };
            let package = &metadata[&artifact.package_id];
            let is_ours = package.name == self.package && package.source.is_none();
            let is_library = |file: &&cargo_metadata::camino::Utf8PathBuf| {
                artifact.target.is_cdylib() && matches!(file.extension(), Some("so" | "dylib"))
            };
            for file in
                artifact.executable.iter().chain(artifact.filenames.iter().filter(is_library)).filter(|_| is_ours)
            {
                workshop.deliver(file.as_std_path(), file.file_name().unwrap_or_default())?;
            }
            if artifact.filenames.iter().any(|file| file.starts_with(workshop.path("cache/target").join(self.triple))) {
                let (name, version) = (package.name.as_str(), package.version.to_string());
                packages.push(Package {
                    license: package.license.clone(),
                    ..Package::new(name, &version, format!("pkg:cargo/{name}@{version}"))
                });
                workshop.keep_licenses(
                    name,
                    package.manifest_path.parent().unwrap_or(&package.manifest_path).as_std_path(),
                )?;
            }
        }
        packages.sort();
        packages.dedup();
        Ok(packages)
    }
}

/// Has the crates of `Cargo.lock` in the cache, checked against it, and returns the configuration that points at them.
fn vendor(workshop: &Workshop, workspace: &str) -> Result<PathBuf> {
    let root = workshop.source(workspace);
    let lock = fs::read(root.join("Cargo.lock")).or_failed("Cargo.lock")?;
    let (config, stamp) = (workshop.path("cache/vendor.toml"), workshop.path("cache/vendored"));
    let wanted = Digest::of(lock).hex().into_bytes();
    if disk::read_if_present(&stamp)?.as_ref() != Some(&wanted) {
        disk::replace(&stamp, b"")?;
        let mut cargo = Command::new(workshop.prefix.join("bin/cargo"));
        cargo.current_dir(disk::host_path(workshop.project.root(), workspace));
        cargo
            .env("RUSTC", workshop.prefix.join("bin/rustc"))
            .env_remove("RUSTC_WRAPPER")
            .env_remove("CARGO_TERM_QUIET");
        cargo
            .args(["vendor", "--locked", "--versioned-dirs", "--respect-source-config", "--manifest-path"])
            .arg(root.join("Cargo.toml"));
        disk::replace(&config, process::output(cargo.arg(workshop.path("cache/vendor")))?.as_bytes())?;
        disk::replace(&stamp, &wanted)?;
    }
    Ok(config)
}
