//! The folder that holds images and caches. [`crate::folders`] says what lies where.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use crate::blobs::CANNOT_WRITE;
use crate::folders::{self, BLOBS, Filter, LOCK_PREFIX, OBJECTS_PREFIX, SCRATCH_PREFIX, TMP, WORK};
use crate::spares::Spares;
use crate::{Context, Digest, Result, bad_input, disk};

/// A change to the layout or to a record needs a new version, and a migration from this one.
const FORMAT: &str = "v1";

/// A handle on the store. Any number of processes may hold one; trimming waits for them.
#[derive(Clone, Debug)]
pub struct Store {
    root: PathBuf,
    /// The root folder, under a shared lock that a trim makes exclusive.
    pub(crate) in_use: Arc<File>,
    /// Set when a damaged blob is removed, so that the work that needed it is tried again.
    pub(crate) evicted: Arc<AtomicBool>,
    pub(crate) spares: Arc<Spares>,
}

impl Store {
    pub fn open(folder: &Path) -> Result<Self> {
        let root = std::path::absolute(folder.join(FORMAT)).or_bad_input(folder.display())?;
        require_store_or_empty(&root)?;
        disk::make_folder(&root.join(BLOBS))?;
        disk::make_folder(&root.join(TMP))?;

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

    pub(crate) fn tmp(&self) -> PathBuf {
        self.root.join(TMP)
    }

    /// A folder for files that are named by a digest and can each do without the others. A trim
    /// keeps those whose modification time is latest.
    pub fn objects_folder(&self, name: &str, scope: Digest) -> PathBuf {
        let name = format!("{OBJECTS_PREFIX}{name}-{}", scope.short());
        self.root.join(WORK).join(name)
    }

    /// A folder that is removed when dropped, or by the next trim if the process is killed.
    pub fn scratch(&self) -> Result<tempfile::TempDir> {
        let tmp = self.tmp();
        tempfile::Builder::new()
            .prefix(SCRATCH_PREFIX)
            .tempdir_in(&tmp)
            .or_failed(tmp.display())
    }

    /// A file that is removed when it is dropped, or else by the next trim.
    pub fn temporary_file(&self) -> Result<tempfile::NamedTempFile> {
        disk::temporary_in(&self.tmp())
    }

    /// A file with no name, which is gone when it is closed.
    pub fn anonymous_file(&self) -> Result<File> {
        tempfile::tempfile_in(self.tmp()).or_failed(CANNOT_WRITE)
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

    pub(crate) fn lock_file(&self, name: &str) -> Result<File> {
        let file_name = format!("{LOCK_PREFIX}{}", Digest::of(name).short());
        let path = self.tmp().join(file_name);
        File::options()
            .create(true)
            .append(true)
            .open(&path)
            .or_failed(path.display())
    }

    /// Makes `parts`, one after another, the file at `path`, which appears whole or not at all.
    pub(crate) fn write_whole(&self, path: &Path, parts: &[&[u8]]) -> Result<()> {
        let mut file = self.temporary_file()?;
        for part in parts {
            file.write_all(part).or_failed(path.display())?;
        }
        disk::make_folder(path.parent().unwrap_or(&self.root))?;
        file.persist(path).or_failed(path.display())?;
        Ok(())
    }
}

/// Refuses a folder that only happens to have the store's name. If it were an OCI layout, say, a
/// trim would take its blobs for the store's own.
fn require_store_or_empty(root: &Path) -> Result<()> {
    let is_store = root.join(BLOBS).is_dir() && root.join(TMP).is_dir();
    if is_store || list(root, folders::is_foreign)?.is_empty() {
        return Ok(());
    }
    let error = bad_input!("{} holds other files, and is no store", root.display());
    Err(error.hint("set DUNNAGE_CACHE to another folder"))
}

/// The paths that `wanted` accepts directly inside `folder`, which may not have been made yet.
pub(crate) fn list(folder: &Path, wanted: Filter) -> Result<Vec<PathBuf>> {
    let children = match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        children => children.or_failed(folder.display())?,
    };
    let mut paths = Vec::new();
    for child in children {
        let child = child.or_failed(folder.display())?;
        let file_type = child.file_type().or_failed(folder.display())?;
        if wanted(&child.file_name().to_string_lossy(), file_type) {
            paths.push(child.path());
        }
    }
    Ok(paths)
}
