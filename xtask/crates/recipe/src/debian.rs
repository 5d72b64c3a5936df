//! `[debian.NAME]`, and its part of the lock file.

use std::collections::BTreeMap;

use dunnage_store::{Content, Digest, Result, bad_input};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Installs Debian or Ubuntu packages with their dependencies, on the image's base if it has one.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DebianTable {
    /// Such as `trixie` or `noble`.
    pub suite: String,
    /// Such as `curl`, `curl=8.14.1-2` or `curl (>= 8)`.
    pub packages: Vec<String>,
    /// The address above `dists/`. The default is the one that the host's apt uses.
    pub mirror: Option<String>,
    /// The default is `main`.
    #[serde(default)]
    pub components: Vec<String>,
    /// A file of OpenPGP keys, one of which must have signed the index.
    /// The default is the host's keyring for Debian or Ubuntu.
    pub keyring: Option<String>,
    /// More repositories, such as that of security updates.
    #[serde(default)]
    pub repositories: Vec<DebianRepository>,
    /// Also takes the packages that are marked essential, such as a shell and coreutils.
    #[serde(default)]
    pub essential: bool,
    /// Dependencies to do without.
    #[serde(default)]
    pub without: Vec<String>,
    /// Accepts an index whose `Valid-Until` has passed, as that of a snapshot has.
    #[serde(default)]
    pub snapshot: bool,
}

/// Its keys mean what they do in `[debian.NAME]`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DebianRepository {
    /// For a flat repository, a folder that ends with `/`, such as `./`.
    pub suite: String,
    pub mirror: Option<String>,
    #[serde(default)]
    pub components: Vec<String>,
    pub keyring: Option<String>,
}

impl DebianTable {
    /// The table's own repository, then the others.
    pub fn all_repositories(&self) -> Vec<DebianRepository> {
        let mut all = vec![DebianRepository {
            suite: self.suite.clone(),
            mirror: self.mirror.clone(),
            components: self.components.clone(),
            keyring: self.keyring.clone(),
        }];
        all.extend(self.repositories.iter().cloned());
        for repository in &mut all {
            if repository.components.is_empty() {
                repository.components.push("main".into());
            }
        }
        all
    }

    pub(crate) fn validate(&self) -> Result<()> {
        if self.packages.is_empty() && !self.essential {
            return Err(bad_input!("`packages` must name a package"));
        }
        for repository in self.all_repositories() {
            if repository.suite.is_empty() {
                return Err(bad_input!("`suite` must name a release, such as `trixie`"));
            }
            let mirror = repository.mirror.as_deref();
            if mirror.is_some_and(|mirror| !crate::validate::is_http(mirror)) {
                return Err(bad_input!("`mirror` must start with https:// or http://"));
            }
        }
        Ok(())
    }
}

/// What one step of one image installs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PinnedDebs {
    /// A digest of what was asked for, and of the base. It tells when the pins are stale.
    pub request: Digest,
    /// As Debian names it.
    pub architecture: String,
    pub packages: BTreeMap<String, PinnedDeb>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PinnedDeb {
    pub version: String,
    /// An index into [`DebianTable::all_repositories`].
    pub repository: usize,
    /// Its path below the mirror.
    pub file: String,
    pub size: u64,
    pub sha256: String,
}

impl PinnedDeb {
    pub fn content(&self) -> Result<Content> {
        Ok(Content {
            size: self.size,
            digest: Digest::from_hex(&self.sha256).map_err(|error| error.within(&self.file))?,
        })
    }
}
