//! A second copy of each new layer, written in the same pass, for a layout that is sure to want it.
//!
//! Copying it afterwards would read and hash it again, on one core. A hard link would let an edit of the layout damage
//! the store.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use tempfile::NamedTempFile;

use crate::{BlobWriter, Content, Result, Store, disk};

#[derive(Debug, Default)]
pub(crate) struct Spares {
    are_wanted: AtomicBool,
    files: Mutex<HashMap<Content, NamedTempFile>>,
}

impl Spares {
    pub(crate) fn keep(&self, content: Content, file: NamedTempFile) {
        self.files.lock().expect("not poisoned").insert(content, file);
    }
}

impl Store {
    /// Makes spares from now on, if they could be renamed into `folder`, which need not exist yet.
    pub fn make_spares_for(&self, folder: &Path) {
        let device = |path: &Path| {
            std::path::absolute(path).ok()?.ancestors().find_map(|part| Some(part.metadata().ok()?.dev()))
        };
        self.spares.are_wanted.fetch_or(device(folder) == device(self.root()), Ordering::Relaxed);
    }

    /// [`Store::blob_writer`] for a blob that is large enough to be worth a spare.
    pub fn layer_writer(&self) -> Result<BlobWriter<'_>> {
        let spare =
            self.spares.are_wanted.load(Ordering::Relaxed).then(|| disk::temporary_in(&self.root().join("tmp")));
        Ok(BlobWriter { spare: spare.transpose()?, ..self.blob_writer()? })
    }

    pub fn take_spare(&self, content: Content) -> Option<NamedTempFile> {
        self.spares.files.lock().expect("not poisoned").remove(&content)
    }
}
