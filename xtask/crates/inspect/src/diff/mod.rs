//! What differs between two images, however each is layered.

pub(crate) mod config;
mod entries;
mod packages;
mod pull;
mod report;

use std::collections::{BTreeMap, BTreeSet};

use dunnage_store::{Difference, Kind, Scanned, Tree, path};
use serde_json::Value;

pub use self::pull::Pull;
pub use self::report::{Change, Diff};
use crate::gpu::{self, Code, Folders};
use crate::{CheckOptions, Coverage, Facts, lookup};

/// One of the two images.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub tree: &'a Tree<Scanned<Facts>>,
    /// The `config` object of the image's configuration. A folder has `Null`, and then none is
    /// compared.
    pub config: &'a Value,
    /// The sources and patches that it was built from, by name. A change in them is shown, but does
    /// not make the images differ.
    pub pins: &'a BTreeMap<String, String>,
}

/// With `paths`, it compares only what is at or inside them, and not the configuration.
pub fn diff(old: Side, new: Side, paths: &[String]) -> Diff {
    let scope = Scope::new(paths, old, new);
    let old_facts = scope.facts_in(old.tree);
    let new_facts = scope.facts_in(new.tree);

    let mut diff = Diff {
        entries: [old_facts.len(), new_facts.len()],
        sonames: Change::between(&sonames(&old_facts), &sonames(&new_facts)),
        links: Change::between(&links(&old_facts), &links(&new_facts)),
        glibc_floor: [glibc_floor(&old_facts), glibc_floor(&new_facts)],
        gpu_coverage: coverage_changes(&old_facts, &new_facts),
        kernels: kernel_counts(&old_facts, &new_facts),
        pins: Change::between(old.pins, new.pins),
        ..Diff::default()
    };

    if paths.is_empty() && !old.config.is_null() && !new.config.is_null() {
        diff.config = Change::between(&config::settings(old.config), &config::settings(new.config));
    }

    for (path, difference) in old.tree.differences(new.tree, |file| file.content) {
        if !scope.contains(path) {
            continue;
        }
        match (old.tree.get(path), new.tree.get(path)) {
            (Some(before), Some(after)) => {
                if let Some(changed) = entries::describe(path, difference, before, after) {
                    diff.changed.push(changed);
                }
            }
            _ if difference == Difference::Added => diff.added.push(path.into()),
            _ => diff.removed.push(path.into()),
        }
    }
    diff.packages = packages::changes(old.tree, new.tree, &diff, paths.is_empty());
    diff
}

/// The part of the file system that is compared.
enum Scope {
    Everything,
    Inside(BTreeSet<String>),
}

impl Scope {
    fn new(paths: &[String], old: Side, new: Side) -> Self {
        if paths.is_empty() {
            return Self::Everything;
        }
        let mut roots = BTreeSet::new();
        for given in paths {
            // Links are followed too: `/lib/x` is `/usr/lib/x` in most images.
            let spellings = [
                path::normalize(given).ok(),
                old.tree.locate(given),
                new.tree.locate(given),
            ];
            roots.extend(spellings.into_iter().flatten());
        }
        Self::Inside(roots)
    }

    fn contains(&self, path: &str) -> bool {
        match self {
            Self::Everything => true,
            Self::Inside(roots) => roots.iter().any(|root| path::strip(path, root).is_some()),
        }
    }

    fn facts_in(&self, tree: &Tree<Scanned<Facts>>) -> Tree<Facts> {
        tree.iter()
            .filter(|(path, _)| self.contains(path))
            .map(|(path, entry)| (path.to_owned(), entry.map(|file| file.facts.clone())))
            .collect()
    }
}

/// The SONAMEs that each folder offers, whatever the files are called. The key is the folder and
/// the stem, such as `/usr/lib/libz`, so that a new version shows as a change.
fn sonames(tree: &Tree<Facts>) -> BTreeMap<String, String> {
    let mut offered: BTreeMap<String, BTreeSet<&str>> = BTreeMap::new();
    for (file, facts) in tree.files() {
        let Some(soname) = facts.soname() else {
            continue;
        };
        let key = path::join(path::parent(file), lookup::stem(soname));
        offered.entry(key).or_default().insert(soname);
    }
    offered
        .into_iter()
        .map(|(key, sonames)| (key, Vec::from_iter(sonames).join(", ")))
        .collect()
}

fn links(tree: &Tree<Facts>) -> BTreeMap<String, String> {
    let mut links = BTreeMap::new();
    for (path, entry) in tree.iter() {
        if let Kind::Link(target) = &entry.kind {
            links.insert(path.to_owned(), target.clone());
        }
    }
    links
}

fn glibc_floor(tree: &Tree<Facts>) -> Option<String> {
    tree.files()
        .filter_map(|(_, facts)| facts.elf()?.glibc_floor())
        .max()
        .map(|floor| floor.to_string())
}

/// How many files of rocBLAS and hipBLASLt data each side has for each processor.
fn kernel_counts(old: &Tree<Facts>, new: &Tree<Facts>) -> BTreeMap<String, [usize; 2]> {
    let mut counts: BTreeMap<String, [usize; 2]> = BTreeMap::new();
    for (side, tree) in [old, new].into_iter().enumerate() {
        for below in tree.files().filter_map(|(path, _)| gpu::path_in_data(path)) {
            if let Some(code) = Code::named_in(below).next() {
                counts.entry(code.name().into()).or_default()[side] += 1;
            }
        }
    }
    counts
}

fn coverage_changes(old: &Tree<Facts>, new: &Tree<Facts>) -> Vec<Change> {
    let options = CheckOptions::default();
    let old = Folders::of(old, &options);
    let new = Folders::of(new, &options);

    // Both sides are asked about the GPUs of either, since code for one GPU may serve another.
    let targets = old.targets().into_iter().chain(new.targets()).collect();
    let old = old.table(&targets);
    let new = new.table(&targets);

    // Targets that changed in the same way share a line.
    let mut groups: BTreeMap<_, Vec<String>> = BTreeMap::new();
    let folders: BTreeSet<_> = old.keys().chain(new.keys()).collect();
    for folder in folders {
        for target in &targets {
            let before = old.get(folder).and_then(|row| row.get(target));
            let before = *before.unwrap_or(&Coverage::None);
            let after = new.get(folder).and_then(|row| row.get(target));
            let after = *after.unwrap_or(&Coverage::None);
            if before != after {
                let group = groups.entry((folder, before, after)).or_default();
                group.push(target.to_string());
            }
        }
    }

    groups
        .into_iter()
        .map(|((folder, before, after), targets)| Change {
            name: format!("{folder} on {}", targets.join(", ")),
            old: Some(before.to_string()),
            new: Some(after.to_string()),
        })
        .collect()
}
