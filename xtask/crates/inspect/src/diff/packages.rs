//! The packages behind the paths that differ.

use std::collections::{BTreeMap, BTreeSet};

use dunnage_store::{Scanned, Tree};
use serde::{Deserialize, Serialize};

use super::Diff;
use super::report::shown;
use crate::document::counted;
use crate::{Facts, PackageKind, Packages};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PackageChange {
    pub kind: PackageKind,
    pub name: String,
    /// The version. A package that is installed in several places may have several.
    pub old: Option<String>,
    pub new: Option<String>,
    /// How many of its paths were added, removed or changed.
    pub paths: usize,
}

type Identity<'a> = (PackageKind, &'a str);

/// A version can change while no file does. That counts if the trees were compared `as_wholes`.
pub(super) fn changes(
    old: &Tree<Scanned<Facts>>,
    new: &Tree<Scanned<Facts>>,
    diff: &Diff,
    as_wholes: bool,
) -> Vec<PackageChange> {
    let changed = diff.changed.iter().map(|it| &it.path);
    let paths: Vec<_> = changed.chain(&diff.added).chain(&diff.removed).collect();
    if paths.is_empty() {
        return Vec::new();
    }
    let old = Packages::of(old, |file| &file.facts);
    let new = Packages::of(new, |file| &file.facts);

    let mut counts: BTreeMap<Identity, usize> = BTreeMap::new();
    for path in paths {
        let owners = old.owners(path).chain(new.owners(path));
        let identities: BTreeSet<_> = owners.map(|it| (it.kind, it.name.as_str())).collect();
        for identity in identities {
            *counts.entry(identity).or_default() += 1;
        }
    }

    let old_versions = versions(&old);
    let new_versions = versions(&new);
    for identity in old_versions.keys().chain(new_versions.keys()) {
        if as_wholes && old_versions.get(identity) != new_versions.get(identity) {
            counts.entry(*identity).or_default();
        }
    }
    let describe = |(identity @ (kind, name), paths): (Identity, usize)| PackageChange {
        kind,
        name: name.into(),
        old: old_versions.get(&identity).cloned(),
        new: new_versions.get(&identity).cloned(),
        paths,
    };
    counts.into_iter().map(describe).collect()
}

fn versions<'a>(packages: &'a Packages) -> BTreeMap<Identity<'a>, String> {
    let mut versions: BTreeMap<Identity, BTreeSet<&str>> = BTreeMap::new();
    for package in packages.all() {
        let identity = (package.kind, package.name.as_str());
        versions
            .entry(identity)
            .or_default()
            .insert(&package.version);
    }
    let joined = |(identity, all)| (identity, Vec::from_iter(all).join(", "));
    versions.into_iter().map(joined).collect()
}

impl PackageChange {
    pub(super) fn line(&self) -> String {
        let Self { kind, name, .. } = self;
        let old = shown(&self.old);
        if self.old == self.new {
            let paths = counted(self.paths, "path");
            format!("{name} ({kind}): still {old}, but differs in {paths}")
        } else {
            format!("{name} ({kind}): {old} → {}", shown(&self.new))
        }
    }
}
