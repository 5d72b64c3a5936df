//! Cargo's files of settings, `.cargo/config.toml`, in a package's folder and in those above it.

use std::env;
use std::path::{Path, PathBuf};

use dunnage_recipe::{Project, read_toml};
use dunnage_store::{Result, bad_input, path, progress};
use serde_json::Value;

use super::inputs::values_of;
use super::{LINUX, MACOS};
use crate::step::cross;

/// Tables that cannot change a program.
const HARMLESS_TABLES: &str = "alias cache cargo-new credential-alias doc future-incompat-report \
    http install net registries registry resolver source term";

/// Keys of `[build]` and of `[target.NAME]` that cannot change a program.
const HARMLESS_KEYS: &str = "build-dir dep-info-basedir incremental jobs runner rustc-wrapper \
    rustdoc rustdocflags target-dir";

/// The names are those in the project.
#[derive(Default)]
pub(super) struct Settings {
    /// A later one overrules an earlier one.
    pub files: Vec<String>,
    /// The files that those name with `include`.
    pub included: Vec<String>,
    /// The folders that they take crates from, in place of a registry.
    pub crate_folders: Vec<String>,
}

impl Settings {
    /// What Cargo would read if it were run in `package`, a folder of the `workspace`.
    pub fn find(project: &Project, package: &Path, workspace: &Path) -> Result<Self> {
        let mut folders: Vec<_> = package.ancestors().collect();
        if !folders.contains(&workspace) {
            folders.push(workspace);
        }
        let homes_file = cargo_home().and_then(|home| file_in(&home));

        let mut settings = Self::default();
        for folder in folders.into_iter().rev() {
            let Some(file) = file_in(&folder.join(".cargo")) else {
                continue;
            };
            if folder.starts_with(project.root()) {
                // A file of aliases above the workspace must not tie the program to its edits.
                let table = read(&file)?;
                if folder == workspace || shapes_program(&table) || locates_crates(&table) {
                    settings.files.push(project.name_of(&file)?);
                    settings.add_named_by(project, &file, &table)?;
                }
            } else if Some(&file) != homes_file.as_ref() && shapes_program(&read(&file)?) {
                let file = file.display();
                let error =
                    bad_input!("Cargo would build with {file}, which is outside the project");
                return Err(error.hint("move those settings into the project, or move the project"));
            }
        }
        Ok(settings)
    }

    fn add_named_by(&mut self, project: &Project, file: &Path, table: &Value) -> Result<()> {
        require_supported_target(file, table)?;
        let folder = file.parent().unwrap_or(file);
        for crates in crate_folders(table) {
            let base = folder.parent().unwrap_or(folder);
            self.crate_folders
                .push(project.name_of(&base.join(crates))?);
        }
        for include in table["include"].as_array().into_iter().flatten() {
            let relative = include.as_str().or(include["path"].as_str());
            let Some(other) = relative
                .map(|name| folder.join(name))
                .filter(|at| at.exists())
            else {
                continue;
            };
            let name = project.name_of(&other)?;
            if !self.included.contains(&name) {
                self.included.push(name);
                self.add_named_by(project, &other, &read(&other)?)?;
            }
        }
        Ok(())
    }

    pub fn is_in_crate_folder(&self, input: &str) -> bool {
        let name = format!("/{input}");
        self.crate_folders
            .iter()
            .any(|folder| path::strip(&name, folder).is_some())
    }
}

/// The settings in Cargo's home are the machine's, as its environment is, and no build uses them.
pub(super) fn note_unused_home_settings() {
    if let Some(file) = cargo_home().and_then(|home| file_in(&home))
        && read(&file).is_ok_and(|table| shapes_program(&table))
    {
        let file = file.display();
        progress::note(format!(
            "note: {file} is used to fetch crates, but not to compile them"
        ));
    }
}

fn cargo_home() -> Option<PathBuf> {
    let home = match env::var_os("CARGO_HOME") {
        Some(home) => home.into(),
        None => env::home_dir()?.join(".cargo"),
    };
    home.canonicalize().ok()
}

/// Of the two names, Cargo prefers the older.
fn file_in(folder: &Path) -> Option<PathBuf> {
    let mut files = ["config", "config.toml"]
        .into_iter()
        .map(|name| folder.join(name));
    files.find(|file| file.exists())
}

fn read(file: &Path) -> Result<Value> {
    Ok(read_toml::<toml::Table>(Path::new("/"), &file.to_string_lossy())?.written)
}

fn shapes_program(table: &Value) -> bool {
    let has_other_than = |table: &Value, harmless: &str| {
        let mut keys = table.as_object().into_iter().flat_map(|table| table.keys());
        keys.any(|key| !harmless.split_whitespace().any(|known| known == key))
    };
    has_other_than(table, &format!("build target {HARMLESS_TABLES}"))
        || has_other_than(&table["build"], HARMLESS_KEYS)
        || values_of(&table["target"]).any(|target| has_other_than(target, HARMLESS_KEYS))
}

fn locates_crates(table: &Value) -> bool {
    table.get("registries").is_some() || crate_folders(table).next().is_some()
}

fn crate_folders(table: &Value) -> impl Iterator<Item = &str> {
    values_of(&table["source"]).filter_map(|source| {
        source["directory"]
            .as_str()
            .or(source["local-registry"].as_str())
    })
}

/// dunnage names the target itself, which would overrule `build.target` in silence.
fn require_supported_target(file: &Path, table: &Value) -> Result<()> {
    let targets = match &table["build"]["target"] {
        Value::Null => return Ok(()),
        Value::Array(targets) => targets.clone(),
        target => vec![target.clone()],
    };
    let supported = [LINUX, cross::RUST_TARGET, MACOS, "host-tuple"];
    let is_supported = |target: &Value| supported.iter().any(|known| target == known);
    if targets.iter().any(is_supported) {
        return Ok(());
    }
    let file = file.display();
    let error = bad_input!("{file} sets `build.target`, but a `cargo` step builds for {LINUX}");
    Err(error.hint("remove that setting, or run Cargo in a `command` or `dockerfile` step"))
}
