//! A pinned conda package.

use dunnage_store::{Content, Digest, Result, bad_input};

use super::PinnedPackage;
use crate::Processor;

#[derive(Clone, Debug)]
pub struct Pin {
    pub file: String,
    pub name: String,
    pub version: String,
    pub build: String,
    pub channel: String,
    pub subdir: String,
    pub content: Content,
}

impl Pin {
    /// `key` is from [`PinnedPackage::key`].
    pub(super) fn new(key: &str, pinned: &PinnedPackage) -> Result<Self> {
        let folder = format!("{}/", pinned.subdir);
        let file = key.strip_prefix(&folder).unwrap_or(key);
        let (name, version, build) = split_file_name(file)
            .ok_or_else(|| bad_input!("`{file}` is not the file name of a conda package"))?;
        let digest = Digest::from_hex(&pinned.sha256).map_err(|error| error.within(file))?;
        Ok(Self {
            file: file.into(),
            name: name.into(),
            version: version.into(),
            build: build.into(),
            channel: pinned.channel.clone(),
            subdir: pinned.subdir.clone(),
            content: Content {
                size: pinned.size,
                digest,
            },
        })
    }
}

impl PinnedPackage {
    /// Its name in the lock file. A file for arm64 may have the name of one for x86-64.
    pub fn key(&self, file: &str) -> String {
        match self.subdir == Processor::Arm64.conda_subdir() {
            true => format!("{}/{file}", self.subdir),
            false => file.into(),
        }
    }
}

/// The three parts of `NAME-VERSION-BUILD.conda`. Only the name may hold a dash.
fn split_file_name(file: &str) -> Option<(&str, &str, &str)> {
    if file.contains('/') {
        return None;
    }
    let stem = file
        .strip_suffix(".conda")
        .or_else(|| file.strip_suffix(".tar.bz2"))?;
    let (rest, build) = stem.rsplit_once('-')?;
    let (name, version) = rest.rsplit_once('-')?;
    Some((name, version, build))
}
