//! `checksums/linux-64.toml`: the size and sha256 of everything that a build fetches.

mod conda;

use std::collections::BTreeMap;

use dunnage_oci::{Platform, Reference};
use dunnage_store::{Content, Digest, Error, Result, bad_input};
use serde::{Deserialize, Serialize};

pub use conda::Pin;

use crate::validate::is_full_hash;
use crate::{PinnedDebs, Processor, Project, read_toml, urls};

/// It is named after the one build host that toolchains are pinned for.
pub const LOCK_FILE: &str = "checksums/linux-64.toml";
pub const FORMAT: u32 = 1;
/// What to do about a missing pin.
pub const LOCK_HINT: &str = "run `dunnage lock`, and commit that file";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pins {
    pub format: u32,
    /// What `lock --platform` was last given. A pin for one that is not linux/amd64 has a name
    /// from [`key_for`].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub platforms: Vec<String>,
    /// Reference to manifest digest.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub images: BTreeMap<String, Digest>,
    /// The key of a [`PackageSet`], to the file names of its packages.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub sets: BTreeMap<String, Vec<String>>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub packages: BTreeMap<String, PinnedPackage>,
    /// By `IMAGE/STEP`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub debian: BTreeMap<String, PinnedDebs>,
    /// By [`urls::lock_key`].
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub archives: BTreeMap<String, Checksum>,
    /// By [`commit_key`].
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub commits: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PinnedPackage {
    pub channel: String,
    pub subdir: String,
    pub size: u64,
    pub sha256: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Checksum {
    pub size: u64,
    pub sha256: String,
}

/// Packages that are pinned together: a built-in set, or specifications for the solver.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PackageSet {
    BuiltIn(String),
    Solved {
        specs: Vec<String>,
        dependencies: bool,
    },
    /// The same packages, as they are built for linux/arm64.
    ForArm64(Box<PackageSet>),
}

impl PackageSet {
    /// The built-in sets among `wanted`, in order, then all the rest as one set for the solver.
    pub fn group<'a>(wanted: impl IntoIterator<Item = &'a str>, dependencies: bool) -> Vec<Self> {
        let mut sets = Vec::new();
        let mut specs = Vec::new();
        for item in wanted {
            if item.starts_with('@') {
                sets.push(Self::BuiltIn(item.into()));
            } else {
                specs.push(item.into());
            }
        }
        if !specs.is_empty() {
            sets.push(Self::Solved {
                specs,
                dependencies,
            });
        }
        sets
    }

    pub fn built_for(self, processor: Processor) -> Self {
        match processor {
            Processor::Amd64 => self,
            Processor::Arm64 => Self::ForArm64(self.into()),
        }
    }

    /// Its name in the lock file.
    pub fn key(&self) -> String {
        match self {
            Self::BuiltIn(name) => name.clone(),
            Self::Solved {
                specs,
                dependencies,
            } => {
                let suffix = if *dependencies {
                    " with dependencies"
                } else {
                    ""
                };
                specs.join(" + ") + suffix
            }
            Self::ForArm64(set) => key_for(&set.key(), &Platform::new("linux", "arm64")),
        }
    }
}

/// The name in the lock file of something that each platform has its own pin for.
pub fn key_for(name: &str, platform: &Platform) -> String {
    let platform = platform.without_variant();
    match platform == Platform::usual() {
        true => name.into(),
        false => format!("{name} for {platform}"),
    }
}

pub fn commit_key(url: &str, tag: &str) -> String {
    format!("{} {tag}", urls::lock_key(url))
}

fn not_pinned(what: &str) -> Error {
    bad_input!("`{what}` is not pinned in {LOCK_FILE}").hint(LOCK_HINT)
}

impl Pins {
    pub fn load(project: &Project) -> Result<Self> {
        if !project.root().join(LOCK_FILE).exists() {
            return Ok(Self::default());
        }
        let pins = read_toml::<Self>(project.root(), LOCK_FILE)?.typed;
        if pins.format != FORMAT {
            let error = bad_input!("{LOCK_FILE} has format {}, not {FORMAT}", pins.format);
            return Err(error.hint("upgrade dunnage"));
        }
        Ok(pins)
    }

    pub fn built_in() -> Self {
        toml::from_str(include_str!("built-in.toml")).expect("a test reads the built-in sets")
    }

    pub fn platforms(&self) -> Result<Vec<Platform>> {
        let parsed = self.platforms.iter().map(|platform| platform.parse());
        parsed
            .collect::<Result<_>>()
            .map_err(|error| error.within(LOCK_FILE))
    }

    pub fn platforms_or_usual(&self) -> Result<Vec<Platform>> {
        match self.platforms.is_empty() {
            true => Ok(vec![Platform::usual()]),
            false => self.platforms(),
        }
    }

    /// What is built when no platform is named: linux/amd64 if that is locked, or else the first.
    pub fn default_platform(&self) -> Result<Option<Platform>> {
        let locked = self.platforms()?.into_iter();
        Ok(locked.min_by_key(|platform| platform.without_variant() != Platform::usual()))
    }

    /// What to tell someone who builds for a `platform` that was never locked.
    pub fn hint_to_lock(&self, platform: &Platform) -> Option<String> {
        let locked = self.platforms_or_usual().ok()?;
        let is_same = |other: &Platform| other.without_variant() == platform.without_variant();
        if platform.os != "linux" || locked.iter().any(is_same) {
            return None;
        }
        let all = Vec::from_iter(locked.iter().chain([platform]).map(Platform::to_string));
        let all = all.join(",");
        Some(format!(
            "run `dunnage lock --platform {all}`, and commit that file"
        ))
    }

    /// The names in [`Pins::packages`] of a set's packages.
    pub fn members_of(&self, set: &PackageSet) -> Result<&[String]> {
        if let Some(members) = self.sets.get(&set.key()) {
            return Ok(members);
        }
        let is_portable = |member: &String| {
            let pinned = self.packages.get(member);
            pinned.is_some_and(|pinned| pinned.subdir == "noarch")
        };
        // Packages with no machine code, such as certificates, serve every platform.
        if let PackageSet::ForArm64(usual) = set
            && let Some(members) = self.sets.get(&usual.key())
            && members.iter().all(is_portable)
        {
            return Ok(members);
        }
        Err(not_pinned(&set.key()))
    }

    /// The packages to unpack, in order. Of two with one name, that of the later set wins.
    pub fn packages_for(&self, sets: &[PackageSet]) -> Result<Vec<Pin>> {
        let mut by_name = BTreeMap::new();
        for set in sets {
            for file in self.members_of(set)? {
                let pinned = self.packages.get(file).ok_or_else(|| not_pinned(file))?;
                let pin = Pin::new(file, pinned)?;
                by_name.insert(pin.name.clone(), pin);
            }
        }
        Ok(by_name.into_values().collect())
    }

    /// A pin that disagrees with the sha256 that the recipe `declared` counts as none.
    pub fn archive(&self, url: &str, declared: Option<&str>) -> Result<Content> {
        // The first release wrote the whole URL.
        let pinned = self
            .archives
            .get(&urls::lock_key(url))
            .or(self.archives.get(url));
        let agrees = |pinned: &&Checksum| {
            declared.is_none_or(|declared| declared.eq_ignore_ascii_case(&pinned.sha256))
        };
        let pinned = pinned
            .filter(agrees)
            .ok_or_else(|| not_pinned(&urls::public(url)))?;
        Ok(Content {
            size: pinned.size,
            digest: Digest::from_hex(&pinned.sha256)?,
        })
    }

    /// An image that is pinned only once is taken for any `platform`, and checked when it is opened.
    /// The commit that a repository's `tag` stood for.
    pub fn commit(&self, url: &str, tag: &str) -> Result<String> {
        let key = commit_key(url, tag);
        let pinned = self.commits.get(&key).filter(|commit| is_full_hash(commit));
        pinned.cloned().ok_or_else(|| not_pinned(&key))
    }

    pub fn image(&self, reference: &Reference, platform: Option<&Platform>) -> Result<PinnedImage> {
        let written = reference.to_string();
        let key = platform.map_or(written.clone(), |platform| key_for(&written, platform));
        let pinned = self.images.get(&key).or(self.images.get(&written));
        Ok(PinnedImage {
            reference: reference.clone(),
            platform: platform.cloned(),
            digest: *pinned.ok_or_else(|| not_pinned(&key))?,
        })
    }
}

#[derive(Clone, Debug)]
pub struct PinnedImage {
    pub reference: Reference,
    /// Which image it is, if the reference names an index.
    pub platform: Option<Platform>,
    pub digest: Digest,
}

impl PinnedImage {
    /// A registry is asked by digest. Any other place is asked by name, which may have moved.
    pub fn exact_reference(&self, project: &Project) -> Reference {
        match &self.reference {
            Reference::Registry(name) => Reference::Registry(name.at_digest(self.digest)),
            other => other.relative_to(project.root()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_built_in_set_is_whole_and_every_package_is_in_a_set() {
        let pins = Pins::built_in();
        let mut listed: Vec<_> = pins.sets.values().flatten().collect();
        listed.sort();
        listed.dedup();
        assert_eq!(listed, pins.packages.keys().collect::<Vec<_>>());
        for (set, files) in &pins.sets {
            let packages = pins.packages_for(&[PackageSet::BuiltIn(set.clone())]);
            assert_eq!(packages.unwrap().len(), files.len());
        }
    }
}
