//! `[cargo.NAME]`. Crates are vendored first, with the user's settings. The build then runs
//! offline.

mod artifacts;
mod cache;
mod inputs;
mod mentions;
mod settings;

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use cargo_metadata::Metadata;
use dunnage_inspect::Target;
use dunnage_recipe::{CargoTable, Processor};
use dunnage_store::{Context, Result, bad_input, disk, path};

pub use inputs::metadata;
use settings::Settings;

use super::plan::{Derived, Planner};
use super::work_folder::epoch;
use super::{Action, Cache, WorkFolder, cross};
use crate::Package;
use crate::files::{Patterns, merge};

const LINUX: &str = "x86_64-unknown-linux-gnu";
const MACOS: &str = "aarch64-apple-darwin";

/// Without `-S` the UUID and the ad hoc signature would depend on the toolchain's path.
const MACOS_RUSTFLAGS: &str =
    r#"["-Clinker=rust-lld", "-Clinker-flavor=ld64.lld", "-Clink-arg=-S"]"#;

// Places in the work folder.
const TARGET_DIR: &str = "cache/target";

const VENDOR_CONFIG: &str = "cache/vendor.toml";
const STDOUT: &str = "tmp/cargo-stdout";

struct CargoBuild {
    table: CargoTable,
    package: String,
    workspace: String,
    target_roots: BTreeSet<String>,
    settings: Settings,
    /// What `inputs` leaves out with a `!`.
    excluded: Patterns,
    triple: &'static str,
}

pub(super) fn derive(planner: &Planner, table: &CargoTable, targets: &[Target]) -> Result<Derived> {
    let manifest = path::normalize(table.manifest.as_deref().unwrap_or("Cargo.toml"))?;
    let manifest = disk::host_path(planner.files.project.root(), &manifest);
    let excluded = Patterns::excluded_by(&table.inputs)?;
    let inputs = inputs::derive(
        planner.files,
        &manifest,
        table.package.as_deref(),
        &excluded,
    )?;
    let mut files = inputs.files;

    let mut triple = match planner.recipe.processor() {
        Processor::Amd64 => LINUX,
        Processor::Arm64 => cross::RUST_TARGET,
    };
    if let Some(sdk) = apple_sdk(table, targets)? {
        triple = MACOS;
        merge(
            &mut files,
            planner.files.select_all(&[sdk.into(), "!**/*.md".into()])?,
        );
    }

    let build = CargoBuild {
        table: table.clone(),
        package: inputs.package,
        workspace: inputs.workspace,
        target_roots: inputs.target_roots,
        settings: inputs.settings,
        excluded,
        triple,
    };
    Ok(Derived::new(files, build).with_setting("platform", triple))
}

/// The SDK to link against, if the build is for macOS.
pub(super) fn apple_sdk<'a>(table: &'a CargoTable, targets: &[Target]) -> Result<Option<&'a str>> {
    if targets != [Target::Metal] {
        return Ok(None);
    }
    match &table.apple_sdk {
        Some(sdk) => Ok(Some(sdk)),
        None => Err(bad_input!("a build for macOS needs `apple_sdk`")),
    }
}

impl Action for CargoBuild {
    fn run(&self, work: &WorkFolder) -> Result<Vec<Package>> {
        settings::note_unused_home_settings();
        self.write_stand_ins(work)?;
        self.vendor(work)?;
        let metadata = self.metadata(work)?;
        self.remove_what_inputs_made(work, &metadata)?;
        let messages = self.build(work)?;
        self.collect_artifacts(work, &metadata, &messages)
    }

    fn cache(&self) -> Cache {
        Cache::OfCompiler
    }
}

impl CargoBuild {
    fn write_stand_ins(&self, work: &WorkFolder) -> Result<()> {
        for root in self.target_roots.iter().map(|name| work.input(name)) {
            if !root.exists() {
                disk::replace(&root, b"")?;
            }
        }
        work.date_inputs(epoch())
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

        // Cargo would read the settings of every folder above its own, even above the store.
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
        let of_project = self.settings.files.iter().map(|name| work.input(name));
        of_project.chain([work.path(VENDOR_CONFIG)]).collect()
    }
}

/// Runs Cargo, and returns what it printed.
fn run(work: &WorkFolder, cargo: &Command) -> Result<Vec<u8>> {
    work.run_in_sandbox(cargo)?;
    fs::read(work.path(STDOUT)).or_failed("cargo's output")
}
