//! Describes how two entries at one path differ.

use std::collections::{BTreeMap, BTreeSet};

use dunnage_store::{Difference, Entry, Kind, Scanned};

use super::report::{Change, Changed, GpuChange, Names};
use crate::Facts;

type ScannedEntry = Entry<Scanned<Facts>>;

/// `None` if the difference is one that has no effect.
pub(super) fn describe(
    path: &str,
    difference: Difference,
    old: &ScannedEntry,
    new: &ScannedEntry,
) -> Option<Changed> {
    let aspects = Change::between(&aspects(old), &aspects(new));
    if aspects.is_empty() {
        return None;
    }
    let mut changed = Changed {
        path: path.into(),
        aspects,
        ..Changed::default()
    };

    if difference == Difference::Content
        && let Some(old) = old.as_file()
        && let Some(new) = new.as_file()
    {
        changed.needed = Names::between(&needed(&old.facts), &needed(&new.facts));
        changed.exports = Names::between(&exports(&old.facts), &exports(&new.facts));
        changed.gpu_code = gpu_change(&old.facts, &new.facts);
    }
    Some(changed)
}

/// Everything about an entry that fits in a few words, by name.
fn aspects(entry: &ScannedEntry) -> BTreeMap<String, String> {
    let mut aspects = BTreeMap::new();
    let mut set = |name: &str, value: String| {
        aspects.insert(name.to_owned(), value);
    };

    let (user, group) = entry.owner;
    set("owner", format!("{user}:{group}"));
    // Linux ignores the mode of a link, so tools write what they like.
    if !matches!(entry.kind, Kind::Link(_)) {
        set("mode", format!("{:04o}", entry.mode));
    }

    match &entry.kind {
        Kind::Folder => set("type", "folder".into()),
        Kind::Special(what) => set("type", what.clone()),
        Kind::Link(target) => {
            set("type", "link".into());
            set("link target", target.clone());
        }
        Kind::File(Scanned { content, facts }) => {
            set("type", "file".into());
            set("content", content.digest.to_string());
            set("size", content.size.to_string());
            for (name, value) in binary_aspects(facts) {
                set(name, value);
            }
        }
    }

    for (name, value) in &entry.xattrs {
        match name.as_str() {
            "security.capability" => set("capabilities", value.clone()),
            _ => set(&format!("attribute {name}"), value.clone()),
        }
    }
    aspects
}

/// The aspects that only programs, libraries and GPU code have.
fn binary_aspects(facts: &Facts) -> impl Iterator<Item = (&'static str, String)> {
    let mut aspects = vec![("SONAME", facts.soname().map(String::from))];
    if let Some(elf) = facts.elf() {
        aspects.extend([
            ("machine", Some(elf.machine.clone())),
            ("interpreter", elf.interpreter.clone()),
            ("RPATH", elf.rpath.clone()),
            ("RUNPATH", elf.runpath.clone()),
            ("glibc floor", elf.glibc_floor().map(|it| it.to_string())),
        ]);
    }
    if let Some(macho) = facts.macho() {
        aspects.push(("macOS floor", macho.minimum_os.map(|it| it.to_string())));
    }
    let architectures: Vec<_> = facts.gpu_objects().into_keys().collect();
    if !architectures.is_empty() {
        aspects.push(("GPU architectures", Some(architectures.join(", "))));
    }
    aspects
        .into_iter()
        .filter_map(|(name, value)| Some((name, value?)))
}

fn needed(facts: &Facts) -> BTreeSet<String> {
    facts.needed().iter().cloned().collect()
}

fn exports(facts: &Facts) -> BTreeSet<String> {
    match facts.elf() {
        Some(elf) => elf.exports.iter().map(|it| it.to_string()).collect(),
        None => BTreeSet::new(),
    }
}

/// Whether the GPU code inside a changed program or library changed too.
fn gpu_change(old: &Facts, new: &Facts) -> Option<GpuChange> {
    // In a file that is all GPU code, nothing else can have changed.
    if old.elf().is_none() || new.elf().is_none() {
        return None;
    }
    match (old.gpu(), new.gpu()) {
        (None, None) => None,
        (Some(old), Some(new)) if old.checksum.is_none() || new.checksum.is_none() => {
            Some(GpuChange::NotCompared)
        }
        (Some(old), Some(new)) if old == new => Some(GpuChange::Identical),
        _ => Some(GpuChange::Differs),
    }
}
