//! Which of the downloaded modules a step needs. The others may be another project's, and private,
//! so a builder must not be sent them.

use std::fs;
use std::path::{Path, PathBuf};

use dunnage_store::{Context, Result, disk};

use crate::step::{WorkFolder, ends_with_any};

/// The go command unpacks this part of its standard library among the modules.
const FIPS_MODULE: &str = "fips140@";

/// The files and folders in `modules` that the step's `go.sum` files name. Not all need exist.
pub(super) fn named_by_sums(work: &WorkFolder, modules: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for (name, _) in work.step.files.files() {
        if !ends_with_any(name, &["/go.sum", "/go.work.sum"]) {
            continue;
        }
        let sums = fs::read(work.input(name)).or_failed(name)?;
        for line in String::from_utf8_lossy(&sums).lines() {
            let inside = paths_for(line).into_iter();
            paths.extend(inside.map(|it| disk::host_path(modules, &it)));
        }
    }
    for child in fs::read_dir(modules.join("golang.org"))
        .into_iter()
        .flatten()
        .flatten()
    {
        if child.file_name().to_string_lossy().starts_with(FIPS_MODULE) {
            paths.push(child.path());
        }
    }
    Ok(paths)
}

/// A line is `MODULE VERSION HASH`, or `MODULE VERSION/go.mod HASH` for that file alone.
fn paths_for(line: &str) -> Vec<String> {
    let [module, version, _hash] = line.split_whitespace().collect::<Vec<_>>()[..] else {
        return Vec::new();
    };
    if line.contains("..") {
        return Vec::new();
    }
    let module = escape(module);
    let version = escape(version);
    let records = format!("cache/download/{module}/@v");
    match version.strip_suffix("/go.mod") {
        Some(version) => vec![format!("{records}/{version}.mod")],
        None => vec![
            format!("{module}@{version}"),
            format!("{records}/{version}.info"),
            format!("{records}/{version}.ziphash"),
        ],
    }
}

/// On disk a capital is `!` and the small letter, for file systems that ignore case.
fn escape(name: &str) -> String {
    let mut escaped = String::new();
    for letter in name.chars() {
        if letter.is_ascii_uppercase() {
            escaped.push('!');
        }
        escaped.push(letter.to_ascii_lowercase());
    }
    escaped
}
