//! Which package owns each path of a tree, by the databases of dpkg, apk, Python and conda.

mod claims;
mod database;

use std::collections::HashMap;
use std::fmt;

use dunnage_store::{Tree, path};
use serde::{Deserialize, Serialize};

pub(crate) use self::claims::is_conda_cache;
use self::claims::{Claim, Databases};
pub use self::database::is_package_database;
pub(crate) use self::database::{Database, Listing};
use crate::Facts;

/// In the order in which they win a file that two list. pip overwrites what conda installed, and
/// not the other way round.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PackageKind {
    Python,
    Conda,
    Apk,
    Deb,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Package {
    pub kind: PackageKind,
    /// A Python package's is normalised: `typing-extensions`.
    pub name: String,
    /// A conda package's ends with its build: `1.3.1-hb9d3cd8_2`.
    pub version: String,
    /// Where it is installed: `/`, a conda prefix, or a folder such as `site-packages`.
    pub location: String,
}

/// The packages of a tree, and the owner of each path that is no folder.
pub struct Packages<'a> {
    all: Vec<Package>,
    /// Every path that is no folder, with the position of its owner in `all`.
    owners: HashMap<&'a str, Option<usize>>,
    /// The further owners of the few paths that several packages of one kind list.
    co_owners: HashMap<&'a str, Vec<usize>>,
}

impl<'a> Packages<'a> {
    /// `facts` matter only for the files that are a [package database](is_package_database).
    pub fn of<F>(tree: &'a Tree<F>, facts: impl Fn(&'a F) -> &'a Facts) -> Self {
        let mut claims = Databases::of(tree, facts).claims();
        let mut links = LinkedFolders::new(tree);
        for claim in &mut claims {
            links.follow(&mut claim.paths);
        }
        drop_bundled_python_packages(&mut claims);

        let mut all: Vec<_> = claims.iter().map(|it| it.package.clone()).collect();
        all.sort();
        all.dedup();
        let leaves = tree.iter().filter(|(_, entry)| !entry.is_folder());
        let mut packages = Self {
            all,
            owners: leaves.map(|(leaf, _)| (leaf, None)).collect(),
            co_owners: HashMap::new(),
        };

        claims.sort_by(|a, b| (a.is_guess, &a.package).cmp(&(b.is_guess, &b.package)));
        for claim in &claims {
            packages.grant(claim);
        }
        packages.grant_bytecode();
        packages
    }

    /// Sorted by kind and name.
    pub fn all(&self) -> &[Package] {
        &self.all
    }

    /// The first of [`Self::owners`].
    pub fn owner(&self, path: &str) -> Option<&Package> {
        Some(&self.all[self.position_of_owner(path)?])
    }

    /// Most paths have one. A file such as a namespace's `__init__.py` may be in several wheels.
    pub fn owners(&self, path: &str) -> impl Iterator<Item = &Package> + use<'_> {
        let others = self.co_owners.get(path).into_iter().flatten().copied();
        let positions = self.position_of_owner(path).into_iter().chain(others);
        positions.map(|position| &self.all[position])
    }

    /// Where [`Self::owner`] is in [`Self::all`].
    pub(crate) fn position_of_owner(&self, path: &str) -> Option<usize> {
        *self.owners.get(path)?
    }

    fn grant(&mut self, claim: &Claim) {
        let position = self.all.partition_point(|it| *it < claim.package);
        for claimed in &claim.paths {
            let Some((&leaf, &owner)) = self.owners.get_key_value(claimed.as_str()) else {
                continue;
            };
            let Some(first) = owner else {
                self.owners.insert(leaf, Some(position));
                continue;
            };
            if first != position && self.all[first].kind == claim.package.kind && !claim.is_guess {
                let others = self.co_owners.entry(leaf).or_default();
                if !others.contains(&position) {
                    others.push(position);
                }
            }
        }
    }

    /// Bytecode is often compiled after its package was recorded. It goes with its source.
    fn grant_bytecode(&mut self) {
        let unowned = self.owners.iter().filter(|(_, owner)| owner.is_none());
        let compiled = unowned.filter_map(|(&file, _)| Some((file, path::python_source_of(file)?)));
        for (bytecode, source) in Vec::from_iter(compiled) {
            let owner = self.position_of_owner(&source);
            self.owners.insert(bytecode, owner);
            if let Some(others) = self.co_owners.get(source.as_str()) {
                self.co_owners.insert(bytecode, others.clone());
            }
        }
    }
}

/// A Python package whose record another package lists is a part of that one: Debian's
/// `python3-yaml`, conda's `numpy`, or what setuptools vendors.
fn drop_bundled_python_packages(claims: &mut Vec<Claim>) {
    let is_python = |claim: &&Claim| claim.package.kind == PackageKind::Python;
    let records = claims.iter().filter(is_python);
    let mut is_bundled: HashMap<_, _> = records.map(|it| (it.source.clone(), false)).collect();

    for claim in claims.iter() {
        for listed in claim.paths.iter().filter(|it| **it != claim.source) {
            if let Some(is_bundled) = is_bundled.get_mut(listed) {
                *is_bundled = true;
            }
        }
    }
    claims.retain(|claim| is_bundled.get(&claim.source) != Some(&true));
}

/// Finds where listed files really are. dpkg lists `/bin/ls` where `/bin` is a link to `usr/bin`.
struct LinkedFolders<'a, F> {
    tree: &'a Tree<F>,
    real_folders: HashMap<String, Option<String>>,
}

impl<'a, F> LinkedFolders<'a, F> {
    fn new(tree: &'a Tree<F>) -> Self {
        Self {
            tree,
            real_folders: HashMap::new(),
        }
    }

    /// A package that lists files in `/bin` lists `/bin` too. That is a folder to it, so it does not
    /// own the link.
    fn follow(&mut self, paths: &mut Vec<String>) {
        let mut linked = Vec::new();
        for listed in paths.iter_mut() {
            let folder = path::parent(listed);
            if !self.real_folders.contains_key(folder) {
                let real = self.tree.locate(folder).filter(|real| real != folder);
                self.real_folders.insert(folder.into(), real);
            }
            if let Some(real) = &self.real_folders[folder] {
                let moved = path::join(real, path::file_name(listed));
                linked.push(std::mem::replace(listed, moved));
            }
        }

        let mut folders: Vec<_> = linked.iter().flat_map(|it| path::ancestors(it)).collect();
        folders.sort_unstable();
        folders.dedup();
        paths.retain(|listed| folders.binary_search(&listed.as_str()).is_err());
    }
}

/// Such as `numpy 2.2.6` for each package, with its location where two would read alike.
pub(crate) fn labels<'a>(packages: impl Iterator<Item = &'a Package> + Clone) -> Vec<String> {
    let plain = |package: &Package| format!("{} {}", package.name, package.version);
    let mut counts: HashMap<String, usize> = HashMap::new();
    for package in packages.clone() {
        *counts.entry(plain(package)).or_default() += 1;
    }
    let label = |package: &Package| match counts[&plain(package)] {
        1 => plain(package),
        _ => format!("{} in {}", plain(package), package.location),
    };
    packages.map(label).collect()
}

impl fmt::Display for PackageKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Python => "python",
            Self::Conda => "conda",
            Self::Apk => "apk",
            Self::Deb => "deb",
        })
    }
}
