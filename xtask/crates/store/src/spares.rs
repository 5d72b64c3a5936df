//! A second copy of each new layer, written in the same pass, for a layout that is sure to want it.
//!
//! Copying it afterwards would read and hash it again, on one core. A hard link would let an edit
//! of the layout damage the store.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Mutex, MutexGuard};

use tempfile::NamedTempFile;

use crate::blobs::CANNOT_WRITE;
use crate::{BlobWriter, Content, Context, Result, Store};

#[derive(Debug, Default)]
pub(crate) struct Spares {
    are_wanted: AtomicBool,
    files: Mutex<HashMap<Content, NamedTempFile>>,
}

impl Spares {
    pub(crate) fn keep(&self, content: Content, spare: Spare) {
        self.files().insert(content, spare.file);
    }

    fn files(&self) -> MutexGuard<'_, HashMap<Content, NamedTempFile>> {
        self.files.lock().expect("not poisoned")
    }
}

/// A spare that is being written.
///
/// The spare is the copy that will be read next, so the store's own copy leaves the page cache as
/// soon as it is on the disk. Reusing those pages is cheaper than taking fresh ones, and keeps the
/// build's inputs cached.
pub(crate) struct Spare {
    file: NamedTempFile,
    written: u64,
    to_release: Sender<u64>,
}

impl Spare {
    const RELEASE_EVERY: u64 = 8 << 20;

    fn new(file: NamedTempFile, original: File) -> Self {
        let (to_release, lengths) = channel();
        // Nothing waits for this thread, so a slow disk does not hold the build up.
        std::thread::spawn(move || {
            for length in lengths {
                release_from_page_cache(&original, length);
            }
        });
        Self {
            file,
            written: 0,
            to_release,
        }
    }

    pub(crate) fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes)?;
        let before = self.written;
        self.written += bytes.len() as u64;

        let last_boundary = self.written - self.written % Self::RELEASE_EVERY;
        if last_boundary > before {
            let _ = self.to_release.send(last_boundary);
        }
        Ok(())
    }
}

/// Starts to write the first `length` bytes to disk, and frees those that are there already. It is
/// only advice.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
fn release_from_page_cache(file: &File, length: u64) {
    #[cfg(target_os = "linux")]
    let _ = rustix::fs::fadvise(
        file,
        0,
        length.try_into().ok(),
        rustix::fs::Advice::DontNeed,
    );
}

/// The file system that `path` is on, or would be on if it were made.
fn device_of(path: &Path) -> Option<u64> {
    let path = std::path::absolute(path).ok()?;
    let nearest = path.ancestors().find_map(|above| above.metadata().ok())?;
    Some(nearest.dev())
}

impl Store {
    /// Makes spares from now on, if they could be renamed into `folder`, which need not exist yet.
    pub fn make_spares_for(&self, folder: &Path) {
        if device_of(folder) == device_of(self.root()) {
            self.spares.are_wanted.store(true, Ordering::Relaxed);
        }
    }

    /// [`Store::blob_writer`] for a blob that is large enough to be worth a spare.
    pub fn layer_writer(&self) -> Result<BlobWriter<'_>> {
        let mut writer = self.blob_writer()?;
        if self.spares.are_wanted.load(Ordering::Relaxed) {
            let original = writer
                .file
                .inner
                .as_file()
                .try_clone()
                .or_failed(CANNOT_WRITE)?;
            let copy = self.temporary_file()?;
            writer.spare = Some(Spare::new(copy, original));
        }
        Ok(writer)
    }

    pub fn take_spare(&self, content: Content) -> Option<NamedTempFile> {
        self.spares.files().remove(&content)
    }
}
