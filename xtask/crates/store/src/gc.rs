//! Sizes, and trimming.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::Serialize;

use crate::{Content, Context, Digest, Result, Store, disk, memo, progress};

/// Bytes on disk.
#[derive(Debug, Serialize)]
pub struct Usage {
    /// Images, step results and downloads.
    pub blobs: u64,
    /// Toolchains and compiler caches.
    pub work: u64,
    /// Memos, records, logs and temporary files.
    pub other: u64,
}

/// What to keep of the cache, most recently used first.
#[derive(Debug, Default)]
pub struct TrimPolicy {
    pub max_age: Option<Duration>,
    pub max_size: Option<u64>,
}

#[derive(Debug, Serialize)]
pub struct Trimmed {
    pub freed: u64,
    pub left: u64,
}

/// A memo, a work folder or a log.
struct Cached {
    path: PathBuf,
    used: SystemTime,
    size: u64,
    needs: Vec<Content>,
}

impl Usage {
    pub fn total(&self) -> u64 {
        self.blobs + self.work + self.other
    }
}

impl Store {
    pub fn usage(&self) -> Result<Usage> {
        let size = |folder: &str| {
            self.list(folder)
                .map(|paths| paths.iter().map(|path| size_of(path)).sum::<u64>())
        };
        let other = size("memo")? + size("records")? + size("logs")? + size("tmp")?;
        Ok(Usage {
            blobs: size("blobs")?,
            work: size("work")?,
            other,
        })
    }

    /// Waits until no other process uses the store, then drops what `policy` does not keep, apart from the blobs that
    /// `pinned` returns. Memos go before their blobs, so a kill leaves nothing that points at nothing.
    pub fn trim(
        &self,
        policy: &TrimPolicy,
        pinned: impl FnOnce() -> Result<BTreeSet<Content>>,
    ) -> Result<Trimmed> {
        if self.in_use.try_lock().is_err() {
            progress::note("waiting for other processes to finish with the cache");
            self.in_use.lock().or_failed("cannot lock the cache")?;
        }
        let before = self.usage()?.total();
        let mut kept: BTreeMap<Digest, u64> = pinned()?
            .iter()
            .map(|blob| (blob.digest, blob.size))
            .collect();
        let mut size: u64 = kept.values().sum();
        for item in self.cached()? {
            let new_blobs = item
                .needs
                .iter()
                .filter(|blob| !kept.contains_key(&blob.digest));
            let grown = size + item.size + new_blobs.map(|blob| blob.size).sum::<u64>();
            let too_old = policy
                .max_age
                .is_some_and(|max| item.used.elapsed().unwrap_or_default() >= max);
            if too_old || policy.max_size.is_some_and(|max| grown > max) {
                remove(&item.path)?;
            } else {
                kept.extend(item.needs.iter().map(|blob| (blob.digest, blob.size)));
                size = grown;
            }
        }
        let unneeded = self
            .blobs()?
            .into_iter()
            .filter(|digest| !kept.contains_key(digest));
        unneeded
            .map(|digest| self.blob_path(digest))
            .chain(self.list("tmp")?)
            .try_for_each(|path| remove(&path))?;
        let left = self.usage()?.total();
        self.in_use
            .lock_shared()
            .or_failed("cannot lock the cache")?;
        Ok(Trimmed {
            freed: before.saturating_sub(left),
            left,
        })
    }

    /// Everything that trimming may drop, most recently used first.
    fn cached(&self) -> Result<Vec<Cached>> {
        let mut cached = Vec::new();
        let mut add = |path: PathBuf, needs: Vec<Content>| {
            let used = fs::metadata(&path)
                .and_then(|meta| meta.modified())
                .unwrap_or(SystemTime::UNIX_EPOCH);
            cached.push(Cached {
                used,
                size: size_of(&path),
                needs,
                path,
            });
        };
        for kind in self.list("memo")? {
            for (_, memo) in disk::walk(&kind, &|_| true)?.files() {
                let bytes = fs::read(&memo.path).or_failed(memo.path.display())?;
                add(
                    memo.path.clone(),
                    memo::parse(&bytes)
                        .map(|(needs, _)| needs)
                        .unwrap_or_default(),
                );
            }
        }
        [self.list("work")?, self.list("logs")?]
            .into_iter()
            .flatten()
            .for_each(|path| add(path, Vec::new()));
        cached.sort_by_key(|item| std::cmp::Reverse(item.used));
        Ok(cached)
    }
}

/// What vanishes under a running build counts as nothing.
fn size_of(path: &Path) -> u64 {
    match fs::symlink_metadata(path) {
        Ok(meta) if meta.is_dir() => fs::read_dir(path)
            .into_iter()
            .flatten()
            .flatten()
            .map(|child| size_of(&child.path()))
            .sum(),
        Ok(meta) => meta.len(),
        Err(_) => 0,
    }
}

fn remove(path: &Path) -> Result<()> {
    if path.is_dir() {
        disk::remove_folder(path)
    } else {
        fs::remove_file(path).or_failed(path.display())
    }
}
