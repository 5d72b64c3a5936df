//! The folder that holds images and caches.
//!
//! ```text
//! v1/blobs/sha256/<hex>       bytes under their digest
//! v1/records/<kind>/<hex>     what cannot be recomputed: tags, referrers, origins
//! v1/memo/<kind>/<hex>        what can: step results, layer indexes
//! v1/work/<name>/             toolchains and compiler caches
//! v1/tmp/                     files not yet renamed into place
//! ```

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use serde::{Serialize, de::DeserializeOwned};

use crate::spares::Spares;
use crate::{Context, Digest, Result, disk, failed};

/// A change to the layout or to a record needs a new version, and a migration from this one.
const FORMAT: &str = "v1";

/// A handle on the store. Any number of processes may hold one; trimming waits for them.
#[derive(Clone, Debug)]
pub struct Store {
    root: PathBuf,
    pub(crate) in_use: Arc<File>,
    pub(crate) evicted: Arc<AtomicBool>,
    pub(crate) spares: Arc<Spares>,
}

impl Store {
    pub fn open(folder: &Path) -> Result<Self> {
        let root = std::path::absolute(folder.join(FORMAT)).or_bad_input(folder.display())?;
        disk::make_folder(&root.join("blobs/sha256"))?;
        disk::make_folder(&root.join("tmp"))?;
        let root = root.canonicalize().or_failed(root.display())?;
        let in_use = File::open(&root).or_failed(root.display())?;
        in_use
            .lock_shared()
            .or_failed(format_args!("cannot lock {}", root.display()))?;
        Ok(Self {
            root,
            in_use: Arc::new(in_use),
            evicted: Arc::default(),
            spares: Arc::default(),
        })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// A folder that is removed when dropped, or by the next trim if the process is killed.
    pub fn scratch(&self) -> Result<tempfile::TempDir> {
        let tmp = self.root.join("tmp");
        tempfile::Builder::new()
            .prefix("scratch-")
            .tempdir_in(&tmp)
            .or_failed(tmp.display())
    }

    /// A file with no name, which is gone when it is closed.
    pub fn anonymous_file(&self) -> Result<File> {
        tempfile::tempfile_in(self.root.join("tmp")).or_failed("cannot write to the store")
    }

    /// Keeps other processes out of whatever `name` stands for, until the file is dropped.
    pub fn lock(&self, name: &str) -> Result<File> {
        disk::lock(self.lock_file(name)?, name)
    }

    /// [`Store::lock`] for work so short that waiting for it is not worth a note.
    pub fn lock_briefly(&self, name: &str) -> Result<File> {
        let file = self.lock_file(name)?;
        file.lock().or_failed(format_args!("cannot lock {name}"))?;
        Ok(file)
    }

    fn lock_file(&self, name: &str) -> Result<File> {
        let path = self
            .root
            .join("tmp")
            .join(format!("lock-{}", Digest::of(name).short()));
        File::create(&path).or_failed(path.display())
    }

    fn record_path(&self, kind: &str, key: &str) -> PathBuf {
        self.root
            .join("records")
            .join(kind)
            .join(Digest::of(key).hex())
    }

    /// Stores what trimming must never drop. It is written twice with a checksum, so that one damaged spot loses nothing.
    pub fn set_record(&self, kind: &str, key: &str, value: &impl Serialize) -> Result<()> {
        let (path, json) = (
            self.record_path(kind, key),
            serde_json::to_string(&(key, value)).or_failed(kind)?,
        );
        let bytes = format!("{} {json}\n", Digest::of(&json).hex())
            .repeat(2)
            .into_bytes();
        if disk::read_if_present(&path)?.as_ref() == Some(&bytes) {
            return Ok(());
        }
        self.write_whole(&path, &[&bytes])
    }

    /// [`Store::set_record`] for what must survive a power cut.
    pub fn set_record_durably(&self, kind: &str, key: &str, value: &impl Serialize) -> Result<()> {
        self.set_record(kind, key, value)?;
        let path = self.record_path(kind, key);
        path.ancestors()
            .take(2)
            .try_for_each(|part| File::open(part)?.sync_all())
            .or_failed(path.display())
    }

    pub fn record<T: DeserializeOwned>(&self, kind: &str, key: &str) -> Result<Option<T>> {
        Ok(read_record(&self.record_path(kind, key))?.map(|(_, value)| value))
    }

    /// Every record of a kind, sorted by key.
    pub fn records<T: DeserializeOwned>(&self, kind: &str) -> Result<Vec<(String, T)>> {
        let mut records = Vec::new();
        for path in self.list(&format!("records/{kind}"))? {
            records.extend(read_record::<T>(&path)?);
        }
        records.sort_by(|(a, _), (b, _)| a.cmp(b));
        Ok(records)
    }

    pub fn remove_record(&self, kind: &str, key: &str) -> Result<()> {
        fs::remove_file(self.record_path(kind, key))
            .or_failed(format_args!("cannot remove {kind} {key}"))
    }

    /// The paths directly inside a folder of the store, which may not have been made yet.
    pub(crate) fn list(&self, folder: &str) -> Result<Vec<PathBuf>> {
        let folder = self.root.join(folder);
        if !folder.exists() {
            return Ok(Vec::new());
        }
        fs::read_dir(&folder)
            .and_then(|all| all.map(|child| Ok(child?.path())).collect())
            .or_failed(folder.display())
    }

    pub(crate) fn write_whole(&self, path: &Path, parts: &[&[u8]]) -> Result<()> {
        let mut file = disk::temporary_in(&self.root.join("tmp"))?;
        parts
            .iter()
            .try_for_each(|part| std::io::Write::write_all(&mut file, part))
            .or_failed(path.display())?;
        disk::make_folder(path.parent().unwrap_or(&self.root))?;
        file.persist(path).map(drop).or_failed(path.display())
    }
}

fn read_record<T: DeserializeOwned>(path: &Path) -> Result<Option<(String, T)>> {
    let Some(bytes) = disk::read_if_present(path)? else {
        return Ok(None);
    };
    let whole = bytes
        .chunks(bytes.len().div_ceil(2).max(1))
        .find_map(|copy| {
            let (checksum, json) = str::from_utf8(copy)
                .ok()?
                .strip_suffix('\n')?
                .split_once(' ')?;
            (Digest::of(json).hex() == checksum).then_some(json)
        });
    let damaged = || failed!("the store's record {} is damaged", path.display());
    let json = whole
        .ok_or_else(|| damaged().hint("delete that file, then build or copy the image again"))?;
    serde_json::from_str(json)
        .map(Some)
        .or_failed(path.display())
}
