//! `pylock.toml`, as far as an installer of wheels reads it.

use std::collections::BTreeMap;

use dunnage_store::{Context, Result, bad_input};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) struct Pylock {
    lock_version: String,
    pub requires_python: Option<String>,
    /// Markers, of which one must hold.
    pub environments: Option<Vec<String>>,
    #[serde(default)]
    pub extras: Vec<String>,
    #[serde(default)]
    pub dependency_groups: Vec<String>,
    /// They hold the project's own dependencies, in a lock that has several uses.
    #[serde(default)]
    pub default_groups: Vec<String>,
    #[serde(default)]
    pub packages: Vec<LockedPackage>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) struct LockedPackage {
    pub name: String,
    pub version: Option<String>,
    pub marker: Option<String>,
    pub requires_python: Option<String>,
    #[serde(default)]
    pub wheels: Vec<LockedFile>,
    /// A file that was named directly. It may be a wheel.
    pub archive: Option<LockedFile>,
}

#[derive(Deserialize)]
pub(super) struct LockedFile {
    pub name: Option<String>,
    pub url: Option<String>,
    pub path: Option<String>,
    pub size: Option<u64>,
    #[serde(default)]
    pub hashes: BTreeMap<String, String>,
}

impl Pylock {
    pub fn parse(text: &str) -> Result<Self> {
        let lock: Self = toml::from_str(text).or_bad_input("not a pylock.toml")?;
        if lock.lock_version.split('.').next() != Some("1") {
            let error = bad_input!("its lock-version is {}, not 1", lock.lock_version);
            return Err(error.hint("upgrade dunnage"));
        }
        Ok(lock)
    }
}
