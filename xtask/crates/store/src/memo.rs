//! Remembers what can be recomputed. Anything wrong with an entry makes it a miss.
//!
//! A memo is three lines: the digest of the rest, the blobs that it needs, and its value.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Serialize, de::DeserializeOwned};

use crate::folders::{self, MEMOS, WORK};
use crate::{Content, Context, Digest, Result, Store, disk};

/// The kind of memo that holds a work folder's fingerprint, as its last borrower left it.
const FINGERPRINTS: &str = "work";

pub(crate) struct Memo<'a> {
    pub needs: Vec<Content>,
    json: &'a [u8],
}

impl Store {
    fn memo_path(&self, kind: &str, key: Digest) -> PathBuf {
        self.root().join(MEMOS).join(kind).join(key.hex())
    }

    /// Remembers `value` for as long as the blobs that it `needs` are in the store.
    pub fn remember(
        &self,
        kind: &str,
        key: Digest,
        value: &impl Serialize,
        needs: &[Content],
    ) -> Result<()> {
        let mut body = serde_json::to_vec(needs).or_failed(kind)?;
        body.push(b'\n');
        serde_json::to_writer(&mut body, value).or_failed(kind)?;

        let checksum = Digest::of(&body).hex();
        let path = self.memo_path(kind, key);
        self.write_whole(&path, &[checksum.as_bytes(), b"\n", &body])
    }

    pub fn recall<T: DeserializeOwned>(&self, kind: &str, key: Digest) -> Option<T> {
        let path = self.memo_path(kind, key);
        let bytes = fs::read(&path).ok()?;
        let memo = parse(&bytes)?;
        mark_used(&path);

        if !memo.needs.iter().all(|blob| self.has(*blob)) {
            return None;
        }
        serde_json::from_slice(memo.json).ok()
    }

    pub(crate) fn work_folder(&self, name: &str) -> PathBuf {
        self.root().join(WORK).join(folders::work_folder_name(name))
    }

    /// Lends `work` the folder `name`, which lasts from run to run and is used by one process at a
    /// time. The folder is emptied first unless it is exactly as the last borrower left it; `work`
    /// is told whether it is.
    pub fn with_work_folder<T>(
        &self,
        name: &str,
        work: impl FnOnce(&Path, bool) -> Result<T>,
    ) -> Result<T> {
        let _lock = self.lock(name)?;
        let folder = self.work_folder(name);
        let key = Digest::of(name);

        let left_as: Option<Digest> = self.recall(FINGERPRINTS, key);
        let intact = left_as.is_some() && left_as == disk::fingerprint(&folder).ok();
        if !intact {
            disk::remove_folder(&folder)?;
            disk::make_folder(&folder)?;
        }
        mark_used(&folder);

        let result = work(&folder, intact)?;
        self.remember(FINGERPRINTS, key, &disk::fingerprint(&folder)?, &[])?;
        Ok(result)
    }
}

/// Trimming goes by this time. A cache that cannot record it is still of use.
pub(crate) fn mark_used(path: &Path) {
    let _ = File::open(path).and_then(|file| file.set_modified(SystemTime::now()));
}

/// `None` if the memo is damaged.
pub(crate) fn parse(bytes: &[u8]) -> Option<Memo<'_>> {
    let (checksum, body) = split_line(bytes)?;
    if checksum != Digest::of(body).hex().as_bytes() {
        return None;
    }
    let (needs, json) = split_line(body)?;
    let needs = serde_json::from_slice(needs).ok()?;
    Some(Memo { needs, json })
}

fn split_line(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let end = bytes.iter().position(|byte| *byte == b'\n')?;
    Some((&bytes[..end], &bytes[end + 1..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damage_or_a_missing_blob_is_a_miss() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).unwrap();
        let key = Digest::of("key");
        let blob = store.put(b"blob").unwrap();
        store.remember("test", key, &41, &[blob]).unwrap();
        assert_eq!(store.recall("test", key), Some(41));

        let path = store.memo_path("test", key);
        let whole = fs::read_to_string(&path).unwrap();
        fs::write(&path, whole.replace("\n41", "\n42")).unwrap();
        assert_eq!(store.recall::<u32>("test", key), None);

        fs::write(&path, whole).unwrap();
        fs::remove_file(store.blob_path(blob.digest)).unwrap();
        assert_eq!(store.recall::<u32>("test", key), None);
    }

    #[test]
    fn a_work_folder_that_was_tampered_with_starts_empty() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).unwrap();
        let borrow = || {
            store
                .with_work_folder("tools", |at, intact| Ok((at.join("cc"), intact)))
                .unwrap()
        };
        let (_, intact) = borrow();
        assert!(!intact, "a new folder");
        let (file, intact) = borrow();
        assert!(intact);

        fs::write(&file, "damage").unwrap();
        let (_, intact) = borrow();
        assert!(!intact);
        assert!(!file.exists());
    }
}
