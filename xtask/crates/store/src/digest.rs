//! SHA-256 digests, and streams that compute them.

use std::io::{self, Read, Write};
use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use crate::{Error, bad_input, damaged};

const PREFIX: &str = "sha256:";
const HEX_DIGITS: usize = 64;

/// The SHA-256 of some bytes, written `sha256:<hex>`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest([u8; 32]);

/// The digest of a layer's uncompressed tar, which must never be mistaken for the digest of its
/// blob.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DiffId(pub Digest);

/// What identifies a file or a blob.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Content {
    pub size: u64,
    pub digest: Digest,
}

impl Digest {
    pub(crate) const SHORT_DIGITS: usize = 12;

    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    /// The digest of a value's JSON, for cache keys. The value must hold no hash map.
    pub fn of_value(value: &impl Serialize) -> Self {
        Self::of(serde_json::to_vec(value).expect("cache keys are plain data"))
    }

    pub fn from_hex(text: &str) -> Result<Self, Error> {
        match hex::decode_to_array(text) {
            // The decoder would let a `0x` in front pass, so the length is checked too.
            Ok(bytes) if text.len() == HEX_DIGITS => Ok(Self(bytes)),
            _ => Err(bad_input!("`{text}` is not 64 hexadecimal digits")),
        }
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn hex(&self) -> String {
        hex::encode(self.0)
    }

    /// The first 12 digits, as Docker shows them.
    pub fn short(&self) -> String {
        hex::encode(&self.0[..Self::SHORT_DIGITS / 2])
    }
}

impl Content {
    pub fn of(bytes: &[u8]) -> Self {
        Self {
            size: bytes.len() as u64,
            digest: Digest::of(bytes),
        }
    }

    /// Fails, naming both, unless these are the bytes that were expected.
    pub fn must_be(self, expected: Self) -> Result<(), Error> {
        if self == expected {
            Ok(())
        } else if self.size < expected.size {
            Err(bad_input!(
                "{} is truncated: {} of {} bytes",
                expected.digest,
                self.size,
                expected.size
            ))
        } else {
            Err(damaged!(
                "digest mismatch: expected {expected}, found {self}"
            ))
        }
    }
}

impl fmt::Display for Content {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({} bytes)", self.digest, self.size)
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PREFIX}{}", self.hex())
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Digest {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.strip_prefix(PREFIX) {
            Some(digits) => Self::from_hex(digits),
            None => Err(bad_input!("`{text}` is not a sha256 digest")),
        }
    }
}

impl TryFrom<String> for Digest {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl Serialize for Digest {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        // A layer's memo holds a digest for every file, so this allocates nothing.
        let mut text = [0; PREFIX.len() + HEX_DIGITS];
        let (prefix, digits) = text.split_at_mut(PREFIX.len());
        prefix.copy_from_slice(PREFIX.as_bytes());
        hex::encode_to_slice(self.0, digits).expect("32 bytes are 64 digits");
        serializer.serialize_str(str::from_utf8(&text).expect("hexadecimal is ASCII"))
    }
}

/// Counts and hashes bytes.
#[derive(Clone, Default)]
pub struct Hasher {
    state: Sha256,
    size: u64,
}

impl Hasher {
    pub fn update(&mut self, bytes: &[u8]) {
        self.state.update(bytes);
        self.size += bytes.len() as u64;
    }

    /// Gives both hashers the bytes, in short turns. Each SHA instruction waits for the one before
    /// it in its stream, so the processor can overlap two streams: together they take 1.5 times as
    /// long as one.
    pub fn update_both(&mut self, other: &mut Self, bytes: &[u8]) {
        const TURN: usize = 128;
        for turn in bytes.chunks(TURN) {
            self.update(turn);
            other.update(turn);
        }
    }

    pub fn content(&self) -> Content {
        Content {
            size: self.size,
            digest: Digest(self.state.clone().finalize().into()),
        }
    }
}

/// A reader or writer that hashes what passes through it.
pub struct Hashing<T> {
    pub inner: T,
    hasher: Hasher,
}

impl<T> Hashing<T> {
    pub fn new(inner: T) -> Self {
        Self {
            inner,
            hasher: Hasher::default(),
        }
    }

    /// What has passed so far.
    pub fn content(&self) -> Content {
        self.hasher.content()
    }
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        self.hasher.update(&buffer[..count]);
        Ok(count)
    }
}

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.inner.write(bytes)?;
        self.hasher.update(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_the_published_vector_and_round_trips() {
        let text = "sha256:ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
        assert_eq!(Digest::of("abc"), text.parse().unwrap());
        assert_eq!(serde_json::to_value(Digest::of("abc")).unwrap(), text);
    }

    #[test]
    fn a_digest_can_never_be_a_path() {
        for text in [
            "sha256:../../etc/passwd",
            "sha512:00",
            "",
            "sha256:",
            &format!("sha256:0x{:064}", 0),
        ] {
            assert!(text.parse::<Digest>().is_err(), "{text}");
        }
    }
}
