//! Requirements files. uv finds their wheels; this reads their hashes.

use std::collections::BTreeMap;

use dunnage_store::{Digest, Result, bad_input};

use super::normalize_name;

const INCLUDES: [&str; 4] = ["-r", "--requirement", "-c", "--constraint"];

pub(super) struct Requirements {
    /// The file, less the packages that were left out.
    pub text: String,
    pub hashes: BTreeMap<String, Vec<Digest>>,
}

pub(super) fn read(text: &str, is_left_out: impl Fn(&str) -> bool) -> Result<Requirements> {
    let mut kept = Vec::new();
    let mut hashes: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for line in lines(text) {
        let first = words(&line).next().unwrap_or_default();
        if INCLUDES.iter().any(|option| first.starts_with(option)) {
            let error = bad_input!("`{first}` takes in another file");
            return Err(error.hint("join them with `uv pip compile --generate-hashes`"));
        }
        // The project itself, as `uv export` writes it.
        if ["-e .", "."].contains(&line.as_str()) {
            continue;
        }
        // A folder has no hash, and only uv can tell which package it holds.
        let is_folder = first.starts_with(['.', '/']) && !first.ends_with(".whl");
        if line.starts_with('-') || is_folder {
            kept.push(line);
            continue;
        }

        let name = name_in(first);
        if is_left_out(&name) {
            continue;
        }
        let digests = words(&line).filter_map(|word| word.strip_prefix("sha256:"));
        let digests: Vec<_> = digests.map(Digest::from_hex).collect::<Result<_>>()?;
        if digests.is_empty() {
            let error = bad_input!("`{name}` has no --hash=sha256");
            return Err(error.hint("write the file with `uv pip compile --generate-hashes`"));
        }
        hashes.entry(name).or_default().extend(digests);
        kept.push(line);
    }
    Ok(Requirements {
        text: kept.join("\n"),
        hashes,
    })
}

/// The folders of `--find-links` and the wheels that are named by path. Some may be URLs.
pub(super) fn local_paths(text: &str) -> Vec<String> {
    let mut paths = Vec::new();
    for line in lines(text) {
        let mut words = words(&line);
        let path = match line.starts_with("-f") || line.starts_with("--find-links") {
            true => words.nth(1),
            false => words.find(|word| word.ends_with(".whl")),
        };
        paths.extend(path.map(str::to_owned));
    }
    paths
}

/// Of a requirement's first word, which may be a wheel's path.
fn name_in(word: &str) -> String {
    let name = match word.ends_with(".whl") && !word.contains('@') {
        true => word.rsplit('/').next().and_then(|it| it.split('-').next()),
        false => word.split(['[', '<', '>', '~', '!', ';', '@']).next(),
    };
    normalize_name(name.unwrap_or(word))
}

fn words(line: &str) -> impl Iterator<Item = &str> {
    line.split([' ', '\t', '=']).filter(|word| !word.is_empty())
}

/// With continued lines joined, and without comments.
fn lines(text: &str) -> Vec<String> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let joined = text.replace("\\\n", " ");
    let mut lines = Vec::new();
    for line in joined.lines() {
        let line = line.split(" #").next().unwrap_or(line).trim();
        if !line.is_empty() && !line.starts_with('#') {
            lines.push(line.to_owned());
        }
    }
    lines
}
