//! Sizes, and trimming. A trim removes only what has a name and type of [`crate::folders`], and
//! follows no link.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::Serialize;

use crate::blobs::digest_of_blob;
use crate::folders::{self, BLOBS, Filter, LOGS, MEMOS, RECORDS, TMP, WORK};
use crate::store::list;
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

/// The sizes of files by device and inode, so that one with several names counts once.
type Sizes = HashMap<(u64, u64), u64>;

/// A memo, a work folder or a log.
struct Cached {
    path: PathBuf,
    used: SystemTime,
    files: Sizes,
    needs: Vec<Content>,
}

impl Cached {
    fn new(path: PathBuf, needs: Vec<Content>) -> Self {
        let modified = fs::metadata(&path).and_then(|meta| meta.modified());
        let mut files = Sizes::new();
        measure(&path, &mut files);
        Self {
            used: modified.unwrap_or(SystemTime::UNIX_EPOCH),
            files,
            needs,
            path,
        }
    }
}

impl TrimPolicy {
    /// Whether `item` stays, if with it the store holds `total` bytes.
    fn keeps(&self, item: &Cached, total: u64) -> bool {
        let age = item.used.elapsed().unwrap_or_default();
        let is_too_old = self.max_age.is_some_and(|max| age >= max);
        let is_too_large = self.max_size.is_some_and(|max| total > max);
        !is_too_old && !is_too_large
    }
}

impl Usage {
    pub fn total(&self) -> u64 {
        self.blobs + self.work + self.other
    }
}

impl Store {
    pub fn usage(&self) -> Result<Usage> {
        let size = |folder: &str| {
            let mut files = Sizes::new();
            measure_inside(&self.root().join(folder), &mut files);
            files.values().sum::<u64>()
        };
        Ok(Usage {
            blobs: size(BLOBS),
            work: size(WORK),
            other: size(MEMOS) + size(RECORDS) + size(LOGS) + size(TMP),
        })
    }

    /// Waits until no other process uses the store, then drops what `policy` does not keep, apart
    /// from the blobs that `pinned` returns. Memos go before their blobs, so a kill leaves nothing
    /// that points at nothing.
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

        let needed = self.trim_cached(policy, &pinned()?)?;
        for path in self.removable(BLOBS, folders::is_keyed_file)? {
            let is_needed = digest_of_blob(&path).is_some_and(|digest| needed.contains(&digest));
            if !is_needed {
                remove(&path)?;
            }
        }
        for path in self.removable(TMP, folders::is_temporary)? {
            remove(&path)?;
        }
        for folder in self.removable(WORK, folders::is_objects_folder)? {
            for path in list(&folder, folders::is_temporary)? {
                remove(&path)?;
            }
            // It stays unless it is empty.
            let _ = fs::remove_dir(folder);
        }

        let left = self.usage()?.total();
        self.in_use
            .lock_shared()
            .or_failed("cannot lock the cache")?;
        Ok(Trimmed {
            freed: before.saturating_sub(left),
            left,
        })
    }

    /// Drops the memos, work folders and logs that `policy` does not keep. Returns the blobs that
    /// are pinned, or needed by a memo that stays.
    fn trim_cached(
        &self,
        policy: &TrimPolicy,
        pinned: &BTreeSet<Content>,
    ) -> Result<BTreeSet<Digest>> {
        let mut needed: BTreeSet<Digest> = pinned.iter().map(|blob| blob.digest).collect();
        let mut total: u64 = pinned.iter().map(|blob| blob.size).sum();
        let mut kept_files = HashSet::new();
        for item in self.cached()? {
            let new_blobs = item
                .needs
                .iter()
                .filter(|blob| !needed.contains(&blob.digest));
            let new_files = item
                .files
                .iter()
                .filter(|(id, _)| !kept_files.contains(*id));
            let cost = new_files.map(|(_, size)| size).sum::<u64>()
                + new_blobs.map(|blob| blob.size).sum::<u64>();
            if policy.keeps(&item, total + cost) {
                needed.extend(item.needs.iter().map(|blob| blob.digest));
                kept_files.extend(item.files.into_keys());
                total += cost;
            } else {
                remove(&item.path)?;
            }
        }
        Ok(needed)
    }

    /// Everything that trimming may drop, most recently used first.
    fn cached(&self) -> Result<Vec<Cached>> {
        let mut cached = Vec::new();
        for kind in self.removable(MEMOS, |_, file_type| file_type.is_dir())? {
            for path in list(&kind, folders::is_keyed_file)? {
                let bytes = fs::read(&path).or_failed(path.display())?;
                let needs = memo::parse(&bytes).map(|memo| memo.needs);
                cached.push(Cached::new(path, needs.unwrap_or_default()));
            }
        }
        let of_objects = self.removable(WORK, folders::is_objects_folder)?;
        let mut in_work = self.removable(WORK, folders::is_work_folder)?;
        in_work.retain(|folder| !of_objects.contains(folder));
        for folder in &of_objects {
            in_work.extend(list(folder, folders::is_keyed_file)?);
        }
        for path in in_work {
            cached.push(Cached::new(path, Vec::new()));
        }
        for path in self.removable(LOGS, folders::is_log)? {
            cached.push(Cached::new(path, Vec::new()));
        }
        cached.sort_by_key(|item| Reverse(item.used));
        Ok(cached)
    }

    /// What dunnage put in one of the store's folders. A folder behind a link may be shared with
    /// another store or program, so nothing in it counts.
    fn removable(&self, folder: &str, is_ours: Filter) -> Result<Vec<PathBuf>> {
        let folder = self.root().join(folder);
        // The root has no link in its path.
        if let Some(link) = folder.ancestors().find(|path| path.is_symlink()) {
            progress::note(format!("{} is a link, and is not trimmed", link.display()));
            return Ok(Vec::new());
        }
        list(&folder, is_ours)
    }
}

/// What vanishes under a running build counts as nothing.
fn measure(path: &Path, files: &mut Sizes) {
    match fs::symlink_metadata(path) {
        Ok(meta) if meta.is_dir() => measure_inside(path, files),
        Ok(meta) => drop(files.insert((meta.dev(), meta.ino()), meta.len())),
        Err(_) => {}
    }
}

fn measure_inside(folder: &Path, files: &mut Sizes) {
    for child in fs::read_dir(folder).into_iter().flatten().flatten() {
        measure(&child.path(), files);
    }
}

fn remove(path: &Path) -> Result<()> {
    if path.is_dir() {
        disk::remove_folder(path)
    } else {
        fs::remove_file(path).or_failed(path.display())
    }
}
