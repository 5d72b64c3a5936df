//! What cannot be recomputed, and so is never trimmed.
//!
//! A record is one line, a checksum and then its key and value in JSON. The line is written twice,
//! so that one damaged spot loses nothing.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use serde::{Serialize, de::DeserializeOwned};

use crate::folders::{self, RECORDS};
use crate::store::list;
use crate::{Context, Digest, Result, Store, disk, failed};

const COPIES: usize = 2;

impl Store {
    fn records_folder(&self, kind: &str) -> PathBuf {
        self.root().join(RECORDS).join(kind)
    }

    fn record_path(&self, kind: &str, key: &str) -> PathBuf {
        self.records_folder(kind).join(Digest::of(key).hex())
    }

    /// Stores what trimming must never drop.
    pub fn set_record(&self, kind: &str, key: &str, value: &impl Serialize) -> Result<()> {
        let json = serde_json::to_string(&(key, value)).or_failed(kind)?;
        let line = format!("{} {json}\n", Digest::of(&json).hex());
        let bytes = line.repeat(COPIES).into_bytes();

        let path = self.record_path(kind, key);
        if disk::read_if_present(&path)?.as_ref() == Some(&bytes) {
            return Ok(());
        }
        self.write_whole(&path, &[&bytes])
    }

    /// [`Store::set_record`] for what must survive a power cut.
    pub fn set_record_durably(&self, kind: &str, key: &str, value: &impl Serialize) -> Result<()> {
        self.set_record(kind, key, value)?;
        flush_to_disk(&self.record_path(kind, key))?;
        flush_to_disk(&self.records_folder(kind))
    }

    pub fn record<T: DeserializeOwned>(&self, kind: &str, key: &str) -> Result<Option<T>> {
        let record = read_record(&self.record_path(kind, key))?;
        Ok(record.map(|(_key, value)| value))
    }

    /// Every record of a kind, sorted by key.
    pub fn records<T: DeserializeOwned>(&self, kind: &str) -> Result<Vec<(String, T)>> {
        // A record that was made a link still counts: it may keep an image from being trimmed.
        let is_record: folders::Filter = |name, _| Digest::from_hex(name).is_ok();
        let mut records = Vec::new();
        for path in list(&self.records_folder(kind), is_record)? {
            if let Some(record) = read_record::<T>(&path)? {
                records.push(record);
            }
        }
        records.sort_by(|(a, _), (b, _)| a.cmp(b));
        Ok(records)
    }

    pub fn remove_record(&self, kind: &str, key: &str) -> Result<()> {
        fs::remove_file(self.record_path(kind, key))
            .or_failed(format_args!("cannot remove {kind} {key}"))
    }
}

fn flush_to_disk(path: &Path) -> Result<()> {
    File::open(path)
        .and_then(|file| file.sync_all())
        .or_failed(path.display())
}

fn read_record<T: DeserializeOwned>(path: &Path) -> Result<Option<(String, T)>> {
    let Some(bytes) = disk::read_if_present(path)? else {
        return Ok(None);
    };
    let line_length = bytes.len().div_ceil(COPIES).max(1);
    let Some(json) = bytes.chunks(line_length).find_map(json_if_whole) else {
        let error = failed!("the store's record {} is damaged", path.display());
        return Err(error.hint("delete that file, then build or copy the image again"));
    };
    serde_json::from_str(json)
        .map(Some)
        .or_failed(path.display())
}

fn json_if_whole(line: &[u8]) -> Option<&str> {
    let line = str::from_utf8(line).ok()?.strip_suffix('\n')?;
    let (checksum, json) = line.split_once(' ')?;
    (Digest::of(json).hex() == checksum).then_some(json)
}
