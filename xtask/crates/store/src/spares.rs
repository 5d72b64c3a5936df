//! A second copy of each new layer, written in the same pass, for a layout that is sure to want it.
//!
//! Copying it afterwards would read and hash it again, on one core. A hard link would let an edit of the layout damage
//! the store.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Sender, channel};

use tempfile::NamedTempFile;

use crate::{BlobWriter, Content, Context, Result, Store, disk};

#[derive(Debug, Default)]
pub(crate) struct Spares {
    are_wanted: AtomicBool,
    files: Mutex<HashMap<Content, NamedTempFile>>,
}

impl Spares {
    pub(crate) fn keep(&self, content: Content, spare: Spare) {
        self.files
            .lock()
            .expect("not poisoned")
            .insert(content, spare.file);
    }
}

/// A spare that is being written.
///
/// It is the copy that will be read next, so the store's own leaves the page cache as soon as the disk has it. Its pages
/// then serve again, which is cheaper than fresh ones and spares the build's inputs from being pushed out.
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
            lengths
                .iter()
                .for_each(|length| release_from_page_cache(&original, length))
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
        if self.written / Self::RELEASE_EVERY > before / Self::RELEASE_EVERY {
            let _ = self
                .to_release
                .send(self.written - self.written % Self::RELEASE_EVERY);
        }
        Ok(())
    }
}

/// Starts to write the first `length` bytes to disk, and frees those that are there already. It is only advice.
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

impl Store {
    /// Makes spares from now on, if they could be renamed into `folder`, which need not exist yet.
    pub fn make_spares_for(&self, folder: &Path) {
        let device = |path: &Path| {
            std::path::absolute(path)
                .ok()?
                .ancestors()
                .find_map(|part| Some(part.metadata().ok()?.dev()))
        };
        self.spares
            .are_wanted
            .fetch_or(device(folder) == device(self.root()), Ordering::Relaxed);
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
                .or_failed("cannot write to the store")?;
            writer.spare = Some(Spare::new(
                disk::temporary_in(&self.root().join("tmp"))?,
                original,
            ));
        }
        Ok(writer)
    }

    pub fn take_spare(&self, content: Content) -> Option<NamedTempFile> {
        self.spares
            .files
            .lock()
            .expect("not poisoned")
            .remove(&content)
    }
}
