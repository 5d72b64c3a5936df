//! The cache's folder. Each entry is one file that never changes: a line of JSON, then the object.
//!
//! Its name is half of the command's key, then half of the digest of that line. The line holds the
//! object's digest, so an entry that is damaged anywhere is a miss.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use dunnage_store::{Content, Context, Digest, Result, disk};
use serde::{Deserialize, Serialize};

use super::reads::Reads;

const HALF: usize = 32;
/// One command has an entry for each state of its headers. Only the latest are tried.
const MOST_TRIED: usize = 32;
const MARKED_EVERY: Duration = Duration::from_secs(24 * 60 * 60);
const ZSTD_LEVEL: i32 = 1;

#[derive(Serialize, Deserialize)]
pub(super) struct Header {
    pub command: Digest,
    pub reads: Reads,
    /// What `reads` came to when the object was compiled.
    pub state: Digest,
    /// The work folder, if the object may hold its path.
    pub only_in: Option<PathBuf>,
    pub object: Content,
    /// The one that the command asked for, if it did.
    pub depfile: Option<String>,
    pub stdout: String,
    pub stderr: String,
}

pub(super) struct Found {
    pub name: String,
    pub header: Header,
    pub object: Vec<u8>,
}

pub(crate) struct Entries {
    folder: PathBuf,
}

impl Entries {
    pub fn in_folder(folder: &Path) -> Self {
        Self {
            folder: folder.into(),
        }
    }

    /// Names come from a step and from shared caches, so they are checked.
    pub fn path_of(&self, name: &str) -> Result<PathBuf> {
        Ok(self.folder.join(Digest::from_hex(name)?.hex()))
    }

    /// A link is no entry. A step could make one, to lead dunnage to any file of the host.
    pub fn has(&self, name: &str) -> bool {
        let is_file = |at: PathBuf| at.symlink_metadata().is_ok_and(|it| it.is_file());
        self.path_of(name).is_ok_and(is_file)
    }

    /// The latest entry for `command` that still `holds`.
    pub(super) fn find(&self, command: Digest, holds: impl Fn(&Header) -> bool) -> Option<Found> {
        for name in self.names_for(command) {
            let path = self.folder.join(&name);
            let Ok(mut file) = File::open(&path).map(BufReader::new) else {
                continue;
            };
            let object = match read_header(&mut file, &name) {
                Some(header) if header.command != command || !holds(&header) => continue,
                Some(header) => read_object(&mut file, &header).map(|object| (header, object)),
                None => None,
            };
            let Some((header, object)) = object else {
                // While it is there, a shared cache would not be asked for a whole one.
                let _ = fs::remove_file(&path);
                continue;
            };
            return Some(Found {
                name,
                header,
                object,
            });
        }
        None
    }

    /// Returns the entry's name.
    pub(super) fn add(&self, header: &Header, object: &[u8]) -> Result<String> {
        let subject = "the compiler cache";
        let mut line = serde_json::to_vec(header).or_failed(subject)?;
        line.push(b'\n');
        let name = format!("{}{}", half(header.command), half(Digest::of(&line)));
        disk::replace_with(&self.folder.join(&name), |file| {
            file.write_all(&line).or_failed(subject)?;
            zstd::stream::copy_encode(object, file, ZSTD_LEVEL).or_failed(subject)
        })?;
        Ok(name)
    }

    /// Trimming goes by an entry's time. It is set seldom, since a builder is sent a file again when
    /// its time has changed.
    pub(super) fn mark_used(&self, name: &str) -> Option<()> {
        let at = self.path_of(name).ok()?;
        let metadata = fs::symlink_metadata(&at).ok()?;
        let age = metadata.modified().ok()?.elapsed().ok()?;
        if metadata.is_file() && age > MARKED_EVERY {
            File::open(at).ok()?.set_modified(SystemTime::now()).ok()?;
        }
        Some(())
    }

    /// The most recently used come first.
    fn names_for(&self, command: Digest) -> Vec<String> {
        let start = half(command);
        let children = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let mut names: Vec<_> = children
            .filter_map(|child| child.file_name().into_string().ok())
            .filter(|name| name.starts_with(&start))
            .collect();
        names.sort_by_cached_key(|name| {
            let metadata = fs::metadata(self.folder.join(name));
            Reverse(metadata.and_then(|it| it.modified()).ok())
        });
        names.truncate(MOST_TRIED);
        names
    }
}

fn half(digest: Digest) -> String {
    digest.hex()[..HALF].into()
}

fn read_header(file: &mut impl BufRead, name: &str) -> Option<Header> {
    let mut line = Vec::new();
    file.read_until(b'\n', &mut line).ok()?;
    if !name.ends_with(&half(Digest::of(&line))) {
        return None;
    }
    serde_json::from_slice(&line).ok()
}

fn read_object(file: &mut impl BufRead, header: &Header) -> Option<Vec<u8>> {
    let object = zstd::decode_all(file).ok()?;
    (Content::of(&object) == header.object).then_some(object)
}
