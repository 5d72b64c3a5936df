//! What lasts from one Cargo build to the next: the vendored crates, and what was compiled of them.
//!
//! Cargo tells by times whether a file has changed, and every input has the same fixed time. So
//! whatever was made from an input is removed before each build.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use cargo_metadata::Metadata;
use dunnage_store::{Context, Digest, Result, disk, path};

use super::{CargoBuild, TARGET_DIR, VENDOR_CONFIG, run};
use crate::process;
use crate::step::{WorkFolder, ends_with_any};

/// A dependency that reads one of these leaves a trace of that, which [`has_read_from`] finds.
const TRACED_FILES: &[&str] = &[".rs", ".md", "Cargo.toml", "Cargo.lock"];

/// With one of these, a setting or a variable may lead a dependency to the project's files.
const POINTERS: [&str; 4] = ["relative", "linker", "..", "/proc/"];

impl CargoBuild {
    /// Puts the crates of `Cargo.lock` into the cache, and writes the settings that point at them.
    pub(super) fn vendor(&self, work: &WorkFolder) -> Result<()> {
        let decides_crates = |name: &str| {
            path::file_name(name) == "Cargo.lock" || self.settings.is_in_crate_folder(name)
        };
        let state = work.step.digest_of_inputs(decides_crates);
        when_changed(&work.path("cache/vendored"), state, || {
            let mut cargo = Command::new(work.toolchain.join("bin/cargo"));
            cargo
                .current_dir(disk::host_path(work.project.root(), &self.workspace))
                .env("RUSTC", work.toolchain.join("bin/rustc"))
                .env_remove("RUSTC_WRAPPER")
                .env_remove("CARGO_TERM_QUIET")
                .args(["vendor", "--locked", "--versioned-dirs"])
                .arg("--respect-source-config")
                .arg(work.path("cache/vendor"));

            // Cargo would keep a crate of the same name and version, wherever that came from.
            disk::remove_folder(&work.path("cache/vendor"))?;
            let config = process::output(&mut cargo)?;
            disk::replace(&work.path(VENDOR_CONFIG), config.as_bytes())
        })
    }

    pub(super) fn remove_what_inputs_made(
        &self,
        work: &WorkFolder,
        metadata: &Metadata,
    ) -> Result<()> {
        let target = work.path(TARGET_DIR);
        let state = self.state_of_dependencies(work)?;
        when_changed(&work.path("cache/built-with"), state, || {
            disk::remove_folder(&target)
        })?;
        if !target.exists() {
            return Ok(());
        }

        let own_crates = metadata
            .packages
            .iter()
            .filter(|package| package.source.is_none());
        let names: BTreeSet<_> = own_crates.map(|package| package.name.as_str()).collect();
        let mut clean = self.cargo(work, "clean");
        clean.args(["--release", "--target", self.triple]);
        for name in names {
            clean.args(["--package", name]);
        }
        run(work, &clean)?;

        if has_read_from(&target, &work.path("src"))? {
            disk::remove_folder(&target)?;
        }
        Ok(())
    }

    /// All that can reach a dependency and leave no trace. A `-sys` crate may have bundled a library
    /// that another step made, for example.
    fn state_of_dependencies(&self, work: &WorkFolder) -> Result<Digest> {
        let mut settings: Vec<_> = self.table.env.values().cloned().collect();
        for name in self.settings.files.iter().chain(&self.settings.included) {
            settings.push(fs::read_to_string(work.input(name)).or_failed(name)?);
        }
        let is_pointer = |text: &String| POINTERS.iter().any(|word| text.contains(word));
        let may_see_project = self.table.apple_sdk.is_some() || settings.iter().any(is_pointer);

        let may_reach = |name: &str| {
            if !work.step.is_file(name) {
                // The table also lists `inputs`, so the keys of it that matter are taken below.
                return name.starts_with('(');
            }
            self.settings.is_in_crate_folder(name)
                || (may_see_project && !ends_with_any(name, TRACED_FILES))
        };
        let inputs = work.step.digest_of_inputs(may_reach);
        let table = (&self.table.env, &self.table.host_tools);
        Ok(Digest::of_value(&(inputs, table, settings)))
    }
}

/// Whether rustc or a build script has recorded in `target` that it read a file in `folder`. A
/// dependency can be pointed at the project's files by a variable.
fn has_read_from(target: &Path, folder: &Path) -> Result<bool> {
    let folder = folder.to_string_lossy();
    let as_rustc_writes_it = folder.replace(' ', "\\ ");
    for (name, file) in disk::walk(target, &|name| !name.ends_with("/out"))?.files() {
        let is_rustcs_record = name.ends_with(".d") && path::parent(name).ends_with("/deps");
        if is_rustcs_record || name.ends_with("/output") {
            let record = fs::read(&file.path).or_failed(name)?;
            let record = String::from_utf8_lossy(&record);
            if record.contains(&*folder) || record.contains(&as_rustc_writes_it) {
                return Ok(true);
            }
        }
    }
    Ok(false)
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
