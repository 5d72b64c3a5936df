//! A pinned conda package.

use dunnage_store::{Content, Digest, Result, bad_input};

use super::PinnedPackage;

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
    pub(super) fn new(file: &str, pinned: &PinnedPackage) -> Result<Self> {
        let stem = file
            .strip_suffix(".conda")
            .or_else(|| file.strip_suffix(".tar.bz2"))
            .filter(|stem| !stem.contains('/'));
        let [build, version, name] = stem
            .unwrap_or_default()
            .rsplitn(3, '-')
            .map(str::to_owned)
            .collect::<Vec<_>>()
            .try_into()
            .map_err(|_| bad_input!("`{file}` is not the file name of a conda package"))?;
        let content = Content {
            size: pinned.size,
            digest: Digest::from_hex(&pinned.sha256).map_err(|error| error.within(file))?,
        };
        let (channel, subdir) = (pinned.channel.clone(), pinned.subdir.clone());
        Ok(Self {
            file: file.into(),
            name,
            version,
            build,
            channel,
            subdir,
            content,
        })
    }
}
