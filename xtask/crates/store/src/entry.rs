//! What a [`Tree`](crate::Tree) has at one path.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Content;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry<F = Content> {
    pub kind: Kind<F>,
    /// Permission bits, with setuid, setgid and sticky.
    pub mode: u32,
    /// User and group.
    #[serde(default, skip_serializing_if = "is_root")]
    pub owner: (u64, u64),
    /// Extended attributes, such as `security.capability`, with their values in hexadecimal.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub xattrs: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind<F> {
    File(F),
    Folder,
    /// A symbolic link and its target. A hard link is a second [`Kind::File`].
    Link(String),
    /// A device or a pipe, described as `char 1:3`, `block 8:0` or `fifo`.
    Special(String),
}

fn is_root(owner: &(u64, u64)) -> bool {
    *owner == (0, 0)
}

impl<F> Entry<F> {
    pub fn new(kind: Kind<F>, mode: u32) -> Self {
        Self {
            kind,
            mode,
            owner: (0, 0),
            xattrs: BTreeMap::new(),
        }
    }

    pub fn file(file: F, executable: bool) -> Self {
        Self::new(Kind::File(file), if executable { 0o755 } else { 0o644 })
    }

    pub fn folder() -> Self {
        Self::new(Kind::Folder, 0o755)
    }

    pub fn link(target: impl Into<String>) -> Self {
        Self::new(Kind::Link(target.into()), 0o777)
    }

    pub fn as_file(&self) -> Option<&F> {
        if let Kind::File(file) = &self.kind {
            Some(file)
        } else {
            None
        }
    }

    pub fn is_folder(&self) -> bool {
        matches!(self.kind, Kind::Folder)
    }

    /// Whether its owner may run it.
    pub(crate) fn is_executable(&self) -> bool {
        self.mode & 0o100 != 0
    }

    /// The same entry, with something else known of its file.
    pub fn try_map<G, E>(&self, convert: impl FnOnce(&F) -> Result<G, E>) -> Result<Entry<G>, E> {
        let kind = match &self.kind {
            Kind::File(file) => Kind::File(convert(file)?),
            Kind::Folder => Kind::Folder,
            Kind::Link(target) => Kind::Link(target.clone()),
            Kind::Special(what) => Kind::Special(what.clone()),
        };
        Ok(Entry {
            kind,
            mode: self.mode,
            owner: self.owner,
            xattrs: self.xattrs.clone(),
        })
    }

    pub fn map<G>(&self, convert: impl FnOnce(&F) -> G) -> Entry<G> {
        let Ok(entry) = self.try_map(|file| Ok::<G, std::convert::Infallible>(convert(file)));
        entry
    }

    /// Drops what a host adds: only the executable bit is left of mode and owner.
    pub fn normalized(self) -> Self {
        let executable = self.is_executable();
        match self.kind {
            Kind::File(file) => Self::file(file, executable),
            Kind::Folder => Self::folder(),
            Kind::Link(target) => Self::link(target),
            special @ Kind::Special(_) => Self::new(special, 0o644),
        }
    }
}
