//! A regular file on the host, and how to tell that it has changed.

use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::copy_about;
use crate::{Content, Context, Hashing, Result, bad_input, failed};

/// A regular file on the host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostFile {
    pub path: PathBuf,
    pub stat: Stat,
}

/// What changes when a file does. A program can put back the modification time, but not the change
/// time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stat {
    pub size: u64,
    pub inode: u64,
    /// Nanoseconds since 1970.
    pub modified: i64,
    pub changed: i64,
}

impl From<&Metadata> for Stat {
    fn from(meta: &Metadata) -> Self {
        let nanos = |seconds: i64, fraction: i64| {
            seconds.wrapping_mul(1_000_000_000).wrapping_add(fraction)
        };
        Self {
            size: meta.len(),
            inode: meta.ino(),
            modified: nanos(meta.mtime(), meta.mtime_nsec()),
            changed: nanos(meta.ctime(), meta.ctime_nsec()),
        }
    }
}

impl HostFile {
    /// The regular file that `path` leads to.
    pub fn at(path: PathBuf) -> Result<Self> {
        let meta = fs::metadata(&path).or_bad_input(path.display())?;
        if !meta.is_file() {
            return Err(bad_input!("{} is not a file", path.display()));
        }
        Ok(Self {
            path,
            stat: Stat::from(&meta),
        })
    }

    /// Hashes the file while copying it to `writer`.
    pub fn copy_to(&self, writer: impl Write) -> Result<Content> {
        let name = self.path.display();
        let mut reader = Hashing::new(File::open(&self.path).or_bad_input(&name)?);
        copy_about(self.stat.size, &mut reader, writer).or_bad_input(&name)?;

        let content = reader.content();
        let after = reader.inner.metadata().or_bad_input(&name)?;
        self.must_be_unchanged(Stat::from(&after), content.size)?;
        Ok(content)
    }

    pub fn hash(&self) -> Result<Content> {
        self.copy_to(io::sink())
    }

    /// [`HostFile::hash`] for a file that another process may link to meanwhile, which changes its `Stat`.
    pub fn hash_unwatched(&self) -> Result<Content> {
        let mut hashing = Hashing::new(io::sink());
        let copied = File::open(&self.path).and_then(|mut file| io::copy(&mut file, &mut hashing));
        copied.or_failed(self.path.display())?;
        Ok(hashing.content())
    }

    /// Fails if the bytes that were read may be a mixture of two versions of the file.
    pub fn must_be_unchanged(&self, after: Stat, bytes_read: u64) -> Result<()> {
        if after == self.stat && bytes_read == after.size {
            return Ok(());
        }
        let error = failed!("{} changed while it was being read", self.path.display());
        Err(error.hint("run the command again"))
    }
}
