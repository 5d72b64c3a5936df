//! What every place that holds images can do.

use std::io::{self, Read};

use dunnage_store::{Content, Context, Digest, Error, Hashing, Result, bad_input};

use crate::layer::LooseFile;
use crate::{Descriptor, IndexDocument, Layer, Manifest, Reference};

pub type BlobReader = Box<dyn Read + Send>;

/// Somewhere to read from. Whatever it returns has the digest that was asked for.
pub trait Source: Send + Sync {
    /// A [`Verified`] stream.
    fn blob(&self, blob: Content) -> Result<BlobReader>;

    /// The bytes of a manifest or an index.
    fn manifest(&self, digest: Digest) -> Result<Option<Vec<u8>>>;

    /// The bytes of the manifest or index that a tag names.
    fn tagged(&self, _tag: &str) -> Result<Option<Vec<u8>>> {
        Ok(None)
    }

    fn referrers(&self, subject: Digest) -> Result<Vec<Descriptor>>;

    /// Where a blob can be had again later. A registry can mount it from there, and the store can
    /// leave it there.
    fn origin(&self, blob: Digest) -> Option<Reference>;

    /// A layer's tar, compressed or not. Docker knows layers only by diff ID, which the layer's
    /// reader checks.
    fn layer(&self, layer: &Layer) -> Result<BlobReader> {
        self.blob(layer.blob.content())
    }

    /// The file that holds a layer, if this is a layout or an archive. It fails if there is none.
    fn loose_file(&self, _layer: &Layer) -> Result<Option<LooseFile>> {
        Ok(None)
    }

    /// Fails if it has lost a layer, as a registry or the store may through garbage collection.
    fn require_layer(&self, layer: &Layer) -> Result<()> {
        self.loose_file(layer).map(drop)
    }

    /// A small blob.
    fn read(&self, blob: Content, limit: u64) -> Result<Vec<u8>> {
        if blob.size > limit {
            return Err(bad_input!(
                "{blob} is over the limit of {limit} bytes for a document"
            ));
        }
        let mut bytes = Vec::new();
        self.blob(blob)?
            .read_to_end(&mut bytes)
            .or_bad_input("cannot read a document")?;
        Ok(bytes)
    }
}

/// Somewhere to write to, a blob at a time.
pub trait Sink: Sync {
    /// Does nothing, and does not touch `from`, if the blob is here already.
    fn put_blob(&self, blob: Content, from: &dyn Source) -> Result<()>;

    /// Stores a manifest whose blobs are here, and lists it among its subject's referrers. A tag
    /// that named another digest is moved, with a note.
    fn put_manifest(&self, manifest: &Manifest, tag: Option<&str>) -> Result<()>;

    /// Stores an index whose manifests are here. A tag is moved as for a manifest.
    fn put_index(&self, index: &IndexDocument, tag: Option<&str>) -> Result<()>;

    /// [`Sink::put_manifest`] for several in order, with no tag.
    fn put_manifests(&self, manifests: &[&Manifest]) -> Result<()> {
        for manifest in manifests {
            self.put_manifest(manifest, None)?;
        }
        Ok(())
    }
}

/// A stream that withholds its last bytes unless all of them were right.
pub struct Verified<R> {
    reader: Hashing<R>,
    expected: Content,
    left: u64,
    on_damage: Option<Box<dyn FnOnce() -> Error + Send>>,
    /// What `on_damage` returned, so that every later read fails alike.
    damage: Option<Error>,
}

impl<R: Read> Verified<R> {
    pub fn new(reader: R, expected: Content) -> Self {
        Self {
            reader: Hashing::new(reader),
            expected,
            left: expected.size,
            on_damage: None,
            damage: None,
        }
    }

    /// Fails unless all that was read is what was expected.
    fn verify(&mut self) -> Result<()> {
        let Err(mismatch) = self.reader.content().must_be(self.expected) else {
            return Ok(());
        };
        if let Some(react) = self.on_damage.take() {
            self.damage = Some(react());
        }
        Err(self.damage.clone().unwrap_or(mismatch))
    }

    /// If the bytes prove wrong, calls `react` once, and fails with the error that it returns.
    pub fn on_damage(self, react: impl FnOnce() -> Error + Send + 'static) -> Self {
        Self {
            on_damage: Some(Box::new(react)),
            ..self
        }
    }
}

impl<R: Read> Read for Verified<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if buffer.is_empty() {
            return Ok(0);
        }
        let wanted = self.left.min(buffer.len() as u64) as usize;
        let count = if wanted == 0 {
            0
        } else {
            self.reader.read(&mut buffer[..wanted])?
        };
        self.left -= count as u64;

        let is_at_end = count == 0 || self.left == 0;
        if is_at_end {
            self.verify()?;
        }
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_that_stops_at_the_last_byte_still_sees_the_damage() {
        let read =
            |bytes: &[u8]| Verified::new(bytes, Content::of(b"right")).read_exact(&mut [0; 5]);
        assert!(read(b"right").is_ok());
        for (bytes, cause) in [("wrong", "digest mismatch"), ("rig", "truncated")] {
            let error = read(bytes.as_bytes()).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
}
