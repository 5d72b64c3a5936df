//! Bytes under their digest.
//!
//! Each is [sealed](disk::seal). Readers still hash what they read, which catches damage below the
//! file system.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;

use tempfile::NamedTempFile;

use crate::folders::{self, BLOBS};
use crate::spares::Spare;
use crate::store::list;
use crate::{Content, Context, Digest, Error, Hashing, Result, Store, disk, failed, progress};

pub(crate) const CANNOT_WRITE: &str = "cannot write to the store";

/// A blob being written. It has no name until it is whole, and then only the one that its bytes
/// give it.
pub struct BlobWriter<'a> {
    pub(crate) store: &'a Store,
    pub(crate) file: Hashing<NamedTempFile>,
    pub(crate) spare: Option<Spare>,
}

impl Write for BlobWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write_all(bytes).or_failed(CANNOT_WRITE)?;
        if let Some(spare) = &mut self.spare {
            spare.write_all(bytes).or_failed(CANNOT_WRITE)?;
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl BlobWriter<'_> {
    /// What has been written so far.
    pub fn content(&self) -> Content {
        self.file.content()
    }

    /// For reading back what has been written, before it is known whether it is worth keeping.
    pub fn as_file(&self) -> &File {
        self.file.inner.as_file()
    }

    pub fn finish(self) -> Result<Content> {
        let content = self.content();
        let path = self.store.blob_path(content.digest);
        disk::seal(self.file.inner.as_file()).or_failed(path.display())?;
        if let Some(spare) = self.spare {
            self.store.spares.keep(content, spare);
        }

        // A whole blob is never replaced, since another process may be reading it and watching for
        // changes.
        if let Err(refused) = self.file.inner.persist_noclobber(&path)
            && !self.store.has(content)
        {
            refused.file.persist(&path).or_failed(path.display())?;
        }
        Ok(content)
    }
}

impl Store {
    pub fn blob_path(&self, digest: Digest) -> PathBuf {
        self.root().join(BLOBS).join(digest.hex())
    }

    pub fn blob_writer(&self) -> Result<BlobWriter<'_>> {
        Ok(BlobWriter {
            store: self,
            spare: None,
            file: Hashing::new(self.temporary_file()?),
        })
    }

    pub fn has(&self, content: Content) -> bool {
        disk::has_sealed(&self.blob_path(content.digest), content)
    }

    pub fn put(&self, bytes: &[u8]) -> Result<Content> {
        let content = Content::of(bytes);
        if self.has(content) {
            return Ok(content);
        }
        let mut writer = self.blob_writer()?;
        writer.write_all(bytes).or_failed(CANNOT_WRITE)?;
        writer.finish()
    }

    /// Stores a stream. If it is not the one `expected`, nothing is stored.
    pub fn put_stream(&self, reader: impl Read, expected: Option<Content>) -> Result<Content> {
        let mut writer = self.blob_writer()?;
        // One byte more than expected is enough to show that a stream is too long.
        let limit = expected.map_or(u64::MAX, |content| content.size.saturating_add(1));
        disk::copy(reader.take(limit), &mut writer).or_bad_input("cannot store a blob")?;
        if let Some(expected) = expected {
            writer.content().must_be(expected)?;
        }
        writer.finish()
    }

    /// Moves a file that lies in the store's own folder in among the blobs.
    pub fn adopt(&self, file: &disk::HostFile) -> Result<Content> {
        // Moving one name of a hard-linked file would look like a change to its other names.
        let has_one_name = fs::metadata(&file.path).is_ok_and(|meta| meta.nlink() == 1);
        if !has_one_name {
            let mut writer = self.blob_writer()?;
            file.copy_to(&mut writer)?;
            return writer.finish();
        }

        let content = file.hash()?;
        if !self.has(content) {
            let name = file.path.display();
            let opened = File::open(&file.path).or_failed(&name)?;
            disk::seal(&opened).or_failed(&name)?;
            fs::rename(&file.path, self.blob_path(content.digest)).or_failed(&name)?;
        }
        Ok(content)
    }

    /// A blob as a file to read. Its reader must check what it reads.
    pub fn blob_file(&self, content: Content) -> Result<disk::HostFile> {
        disk::HostFile::at(self.blob_path(content.digest))
    }

    /// The blob's bytes, not yet verified. If they prove wrong, call [`Store::verify_blob`].
    pub fn open_blob(&self, digest: Digest) -> Result<File> {
        File::open(self.blob_path(digest))
            .or_failed(format_args!("blob {digest} is not in the store"))
    }

    /// A small blob, verified.
    pub fn read_blob(&self, content: Content) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.copy_blob(content, &mut bytes)?;
        Ok(bytes)
    }

    /// Writes a blob out, and fails at its end if it was damaged.
    pub fn copy_blob(&self, content: Content, writer: impl Write) -> Result<()> {
        let mut reader = Hashing::new(self.open_blob(content.digest)?);
        disk::copy(&mut reader, writer).or_failed(content.digest)?;
        if reader.content() == content {
            return Ok(());
        }
        Err(self.evict_damaged(content.digest))
    }

    /// Removes a blob that a reader found damaged, and says so.
    pub fn evict_damaged(&self, digest: Digest) -> Error {
        if let Err(error) = self.verify_blob(digest) {
            return error;
        }
        failed!("blob {digest} was damaged in the store, and has been removed")
            .hint("build or copy the image again")
    }

    /// Rehashes a blob, and removes it if it is damaged, so that the next run makes it again.
    pub fn verify_blob(&self, digest: Digest) -> Result<bool> {
        let mut reader = Hashing::new(self.open_blob(digest)?);
        disk::copy(&mut reader, io::sink()).or_failed(digest)?;
        let whole = reader.content().digest == digest;
        if whole {
            // Another user's blob cannot be sealed again, and is merely hashed each time.
            let _ = disk::seal(&reader.inner);
        } else {
            fs::remove_file(self.blob_path(digest)).or_failed(digest)?;
            self.evicted.store(true, Ordering::Relaxed);
        }
        Ok(whole)
    }

    /// Runs `work` again for as long as it fails by finding a damaged blob, which the next attempt
    /// makes anew.
    pub fn despite_damage<T>(&self, mut work: impl FnMut() -> Result<T>) -> Result<T> {
        const MAX_REPAIRS: usize = 8;
        for _ in 0..MAX_REPAIRS {
            match work() {
                Err(error) if self.evicted.swap(false, Ordering::Relaxed) => {
                    progress::note(format!("{error}; trying again"))
                }
                outcome => return outcome,
            }
        }
        work()
    }

    pub fn blobs(&self) -> Result<Vec<Digest>> {
        let paths = list(&self.root().join(BLOBS), folders::is_keyed_file)?;
        Ok(paths
            .iter()
            .filter_map(|path| digest_of_blob(path))
            .collect())
    }
}

/// The inverse of [`Store::blob_path`].
pub(crate) fn digest_of_blob(path: &Path) -> Option<Digest> {
    Digest::from_hex(path.file_name()?.to_str()?).ok()
}

#[cfg(test)]
mod tests {
    use std::{fs::Permissions, os::unix::fs::PermissionsExt, time::SystemTime};

    use super::*;

    #[test]
    fn wrong_bytes_never_enter() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).unwrap();
        let expected = Some(Content::of(b"right"));
        for (bytes, cause) in [("wrong", "digest mismatch"), ("rig", "truncated")] {
            let error = store.put_stream(bytes.as_bytes(), expected).unwrap_err();
            assert!(error.message.contains(cause), "{error}");
        }
        assert_eq!(store.blobs().unwrap(), []);
        assert_eq!(fs::read_dir(store.tmp()).unwrap().count(), 0);
    }

    #[test]
    fn a_blob_that_was_written_to_is_gone_and_one_that_was_touched_is_not() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).unwrap();
        let content = store.put(b"right").unwrap();
        let path = store.blob_path(content.digest);

        let blob = File::open(&path).unwrap();
        blob.set_modified(SystemTime::now()).unwrap();
        assert!(store.has(content));

        fs::set_permissions(&path, Permissions::from_mode(0o644)).unwrap();
        fs::write(&path, "wrong").unwrap();
        assert!(!store.has(content));
    }
}
