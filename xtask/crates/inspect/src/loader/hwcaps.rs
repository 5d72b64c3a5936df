//! The subfolders in which glibc first looks for a copy of a library that suits the processor.

use std::collections::{BTreeSet, HashMap};

use dunnage_store::{Tree, path};

use super::{Process, System};
use crate::Facts;
use crate::facts::Version;

// The levels of x86-64. Other processors count as the baseline.
pub(super) const BASELINE: u8 = 1;
pub(super) const HIGHEST_LEVEL: u8 = 4;

const FOLDER: &str = "glibc-hwcaps";
const FIRST_WITH_LEVELS: Version = Version(2, 33);
const FIRST_WITHOUT_LEGACY_FOLDERS: Version = Version(2, 37);

/// The names of the libraries that lie in such a subfolder, each with the levels of its copies.
pub(super) struct Copies<'a>(HashMap<&'a str, BTreeSet<u8>>);

impl<'a> Copies<'a> {
    pub fn in_tree(tree: &'a Tree<Facts>) -> Self {
        let mut copies: HashMap<_, BTreeSet<_>> = HashMap::new();
        for (folder, _) in tree.iter().filter(|(_, entry)| entry.is_folder()) {
            let level = match path::file_name(folder) {
                "tls" | "x86_64" | "aarch64" => Some(BASELINE),
                _ => level_of_folder(folder),
            };
            let Some(level) = level else { continue };
            for (file, _) in tree.inside(folder) {
                copies
                    .entry(path::file_name(file))
                    .or_default()
                    .insert(level);
            }
        }
        Self(copies)
    }

    pub fn has(&self, library: &str) -> bool {
        self.0.contains_key(library)
    }
}

/// 3 for `/lib/glibc-hwcaps/x86-64-v3/libz.so.1`.
pub(crate) fn level_of_copy(file: &str) -> Option<u8> {
    level_of_folder(path::parent(file))
}

fn level_of_folder(folder: &str) -> Option<u8> {
    let level = path::file_name(folder)
        .strip_prefix("x86-64-v")?
        .parse()
        .ok()?;
    let is_known = level > BASELINE && level <= HIGHEST_LEVEL;
    (is_known && path::file_name(path::parent(folder)) == FOLDER).then_some(level)
}

impl System<'_> {
    /// The baseline, and each level that some library has a copy for.
    pub fn levels(&self) -> BTreeSet<u8> {
        let levels = self.copies.0.values().flatten().copied();
        levels.chain([BASELINE]).collect()
    }
}

impl Process<'_> {
    /// The levels above its own at which this process may load other files.
    pub fn later_levels(&self) -> BTreeSet<u8> {
        let copies = &self.system.copies.0;
        let levels = self
            .names
            .keys()
            .filter_map(|name| copies.get(name))
            .flatten();
        levels
            .copied()
            .filter(|level| *level > self.conditions.level)
            .collect()
    }

    /// What the loader tries inside each folder of a search, in order.
    pub(super) fn subfolders(&self, library: &str, level: u8) -> Vec<String> {
        let mut subfolders = Vec::new();
        if self.is_musl() || !self.system.copies.has(library) {
            return subfolders;
        }
        let release = self.system.glibc_release(self.loader);
        let platform = match self.root().elf.machine.as_str() {
            "amd64" => "x86_64",
            "arm64" => "aarch64",
            _ => return subfolders,
        };

        // A loader that the host supplies is taken to be recent.
        let is_from_host = self
            .loader
            .path
            .is_none_or(|it| self.system.open(it).is_none());
        if platform == "x86_64" && (is_from_host || release >= Some(FIRST_WITH_LEVELS)) {
            for level in (BASELINE + 1..=level).rev() {
                subfolders.push(format!("{FOLDER}/x86-64-v{level}"));
            }
        }
        if !is_from_host && release < Some(FIRST_WITHOUT_LEGACY_FOLDERS) {
            subfolders.extend([format!("tls/{platform}"), "tls".into(), platform.into()]);
        }
        subfolders
    }
}
