//! What differs between two images, however each is layered.

mod config;
mod entries;
mod report;

use std::collections::{BTreeMap, BTreeSet};

use dunnage_store::{Kind, Scanned, Tree, path};
use serde_json::Value;

pub use self::report::{Change, Diff};
use crate::gpu::{self, Code, Folders};
use crate::{CheckOptions, Coverage, Facts};

/// One of the two images.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub tree: &'a Tree<Scanned<Facts>>,
    /// The `config` object of the image's configuration. A folder has `Null`, and then none is compared.
    pub config: &'a Value,
    /// The sources and patches that it was built from, by name. They are shown, but are no difference.
    pub pins: &'a BTreeMap<String, String>,
}

/// With `paths`, it compares only what is at or inside them, and not the configuration.
pub fn diff(old: Side, new: Side, paths: &[String]) -> Diff {
    // `/lib/x` is `/usr/lib/x` in most images.
    let real = paths
        .iter()
        .flat_map(|path| [old, new].map(|side| side.tree.locate(path)))
        .flatten();
    let roots: BTreeSet<String> = paths
        .iter()
        .filter_map(|path| path::normalize(path).ok())
        .chain(real)
        .collect();
    let is_wanted =
        |path: &str| paths.is_empty() || roots.iter().any(|root| path::strip(path, root).is_some());
    let [before, after] = [old, new].map(|side| {
        side.tree
            .iter()
            .filter(|(path, _)| is_wanted(path))
            .collect::<BTreeMap<_, _>>()
    });
    let facts = [&before, &after].map(|entries| {
        entries
            .iter()
            .map(|(path, entry)| (path.to_string(), entry.map(|file| file.facts.clone())))
            .collect::<Tree<_>>()
    });
    let compares_config = paths.is_empty() && !old.config.is_null() && !new.config.is_null();

    let mut diff = Diff {
        entries: [before.len(), after.len()],
        sonames: changes(facts.each_ref().map(sonames)),
        links: changes(facts.each_ref().map(links)),
        gpu_coverage: coverage_changes(&facts),
        glibc_floor: facts.each_ref().map(|tree| {
            tree.files()
                .filter_map(|(_, facts)| facts.elf()?.glibc_floor())
                .max()
                .map(|floor| floor.to_string())
        }),
        config: if compares_config {
            changes([old, new].map(|side| config::settings(side.config)))
        } else {
            Vec::new()
        },
        pins: changes([old.pins.clone(), new.pins.clone()]),
        ..Diff::default()
    };
    for (side, tree) in facts.iter().enumerate() {
        for (_, below) in tree.files().filter_map(|(path, _)| gpu::data_folder(path)) {
            if let Some(code) = Code::named_in(below).next() {
                diff.kernels.entry(code.name().into()).or_default()[side] += 1;
            }
        }
    }
    for (path, entry) in &before {
        match after.get(path) {
            None => diff.removed.push(path.to_string()),
            Some(other) => diff.changed.extend(entries::compare(path, entry, other)),
        }
    }
    diff.added = after
        .keys()
        .filter(|path| !before.contains_key(*path))
        .map(ToString::to_string)
        .collect();
    diff
}

fn changes([old, new]: [BTreeMap<String, String>; 2]) -> Vec<Change> {
    let names: BTreeSet<_> = old
        .keys()
        .chain(new.keys())
        .filter(|name| old.get(*name) != new.get(*name))
        .collect();
    names
        .into_iter()
        .map(|name| Change {
            name: name.clone(),
            old: old.get(name).cloned(),
            new: new.get(name).cloned(),
        })
        .collect()
}

/// The SONAMEs that each folder offers, whatever the files are called. The name of a change is the folder and the stem.
fn sonames(tree: &Tree<Facts>) -> BTreeMap<String, String> {
    let mut offered: BTreeMap<String, BTreeSet<&str>> = BTreeMap::new();
    for (file, soname) in tree
        .files()
        .filter_map(|(file, facts)| Some((file, facts.soname()?)))
    {
        let stem = path::file_name(soname)
            .split('.')
            .next()
            .unwrap_or_default();
        offered
            .entry(path::join(path::parent(file), stem))
            .or_default()
            .insert(soname);
    }
    offered
        .into_iter()
        .map(|(name, sonames)| (name, Vec::from_iter(sonames).join(", ")))
        .collect()
}

fn links(tree: &Tree<Facts>) -> BTreeMap<String, String> {
    let link = |(path, entry): (&str, &dunnage_store::Entry<Facts>)| match &entry.kind {
        Kind::Link(target) => Some((path.to_owned(), target.clone())),
        _ => None,
    };
    tree.iter().filter_map(link).collect()
}

/// Both sides are asked about the GPUs that either was compiled for, since code for one GPU may serve another.
fn coverage_changes(trees: &[Tree<Facts>; 2]) -> Vec<Change> {
    let sides = trees
        .each_ref()
        .map(|tree| Folders::of(tree, &CheckOptions::default()));
    let targets = sides.iter().flat_map(Folders::targets).collect();
    let tables = sides.map(|folders| folders.table(&targets));
    let mut moved: BTreeMap<_, Vec<String>> = BTreeMap::new();
    for folder in tables
        .iter()
        .flat_map(BTreeMap::keys)
        .collect::<BTreeSet<_>>()
    {
        for target in &targets {
            let [old, new] = tables
                .each_ref()
                .map(|table| table.get(folder)?.get(target).copied())
                .map(|cell| cell.unwrap_or(Coverage::None));
            if old != new {
                moved
                    .entry((folder, old, new))
                    .or_default()
                    .push(target.to_string());
            }
        }
    }
    let change = |((folder, old, new), targets): ((_, Coverage, Coverage), Vec<String>)| Change {
        name: format!("{folder} on {}", targets.join(", ")),
        old: Some(old.to_string()),
        new: Some(new.to_string()),
    };
    moved.into_iter().map(change).collect()
}
