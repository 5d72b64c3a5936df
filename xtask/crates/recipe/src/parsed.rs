//! Reads the project's TOML files.

use std::fs;
use std::ops::Deref;
use std::path::Path;

use dunnage_store::{Context, Digest, Result, bad_input};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::urls;

const MAX_FILE_SIZE: u64 = 4 << 20;

/// A file both typed and as written. Digests are taken of what was written, so that a key which a
/// later release adds does not make a gated recipe look changed.
pub struct Parsed<T> {
    pub file: String,
    pub typed: T,
    pub written: Value,
}

impl<T> Deref for Parsed<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.typed
    }
}

pub fn digest_of(written: &Value) -> Digest {
    Digest::of(dunnage_oci::canonical_json(written))
}

/// Reads `file`, which is relative to `root`.
pub fn read_toml<T: DeserializeOwned>(root: &Path, file: &str) -> Result<Parsed<T>> {
    let path = root.join(file);
    let metadata = fs::metadata(&path).or_bad_input(file)?;
    // A pipe would never answer, and a device might never end.
    if !metadata.is_file() {
        return Err(bad_input!("{file} is not a regular file"));
    }
    if metadata.len() > MAX_FILE_SIZE {
        return Err(bad_input!(
            "{file} is over the limit of {MAX_FILE_SIZE} bytes"
        ));
    }

    // Without this, a script in a recipe would differ between checkouts.
    let text = fs::read_to_string(&path).or_bad_input(file)?;
    let text = text.replace("\r\n", "\n");
    Ok(Parsed {
        file: file.into(),
        typed: parse(&text, file)?,
        written: parse(&text, file)?,
    })
}

fn parse<T: DeserializeOwned>(text: &str, file: &str) -> Result<T> {
    toml::from_str(text)
        .or_bad_input(file)
        .map_err(|mut error| {
            // The message quotes the faulty line.
            error.message = urls::redact(&error.message);
            error
        })
}
