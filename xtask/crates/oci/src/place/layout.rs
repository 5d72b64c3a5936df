//! Reads OCI image layouts, in a folder or in a tar.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use dunnage_store::{Content, Context, Digest, Error, Result, bad_input, damaged, disk};

use super::{Archive, docker_save};
use crate::layer::LooseFile;
use crate::media::{ANNOTATION_REF_NAME, CONTAINERD_NAME_ANNOTATION};
use crate::{
    BlobReader, Descriptor, Index, Layer, MAX_DOCUMENT, Manifest, Reference, Source, Verified,
    canonical_json,
};

/// The file that says that this is a layout.
pub(super) const MARKER: &str = "oci-layout";
pub(super) const MARKER_JSON: &[u8] = br#"{"imageLayoutVersion":"1.0.0"}"#;
pub(super) const INDEX: &str = "index.json";
/// An archive lists evidence here. Docker and skopeo would take it for more images in `index.json`.
pub(super) const ARCHIVED_REFERRERS: &str = "referrers.json";

pub(super) fn blob_name(digest: Digest) -> String {
    format!("blobs/sha256/{}", digest.hex())
}

enum Files {
    Folder(PathBuf),
    Archive(Archive),
}

impl Files {
    fn open(&self, name: &str) -> Result<Option<BlobReader>> {
        let path = match self {
            Self::Archive(archive) => return Ok(archive.open(name)),
            Self::Folder(folder) => folder.join(name),
        };
        if !path.is_file() {
            return Ok(None);
        }
        let file = File::open(path).or_bad_input(name)?;
        Ok(Some(Box::new(file)))
    }

    fn loose_file(&self, name: &str) -> Option<LooseFile> {
        match self {
            Self::Archive(archive) => archive.loose_file(name),
            Self::Folder(folder) => {
                let stat = disk::HostFile::at(folder.join(name)).ok()?.stat;
                Some(LooseFile { stat, offset: 0 })
            }
        }
    }

    fn document(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let Some(reader) = self.open(name)? else {
            return Ok(None);
        };
        read_document(reader, name).map(Some)
    }
}

/// A layout or an archive, for reading.
pub struct Layout {
    files: Files,
    entries: Vec<Descriptor>,
    origin: Reference,
}

impl Layout {
    pub fn in_folder(folder: &Path) -> Result<Self> {
        let folder = std::path::absolute(folder).or_bad_input(folder.display())?;
        let origin = Reference::Layout(folder.clone(), None);
        Self::new(Files::Folder(folder), origin)
    }

    /// Reads an OCI archive, or the older form that `docker save` wrote before Docker 25.
    pub fn in_archive(mut archive: Archive, origin: Reference) -> Result<Self> {
        if archive.open(INDEX).is_none() {
            docker_save::add_layout(&mut archive)?;
        }
        Self::new(Files::Archive(archive), origin)
    }

    fn new(files: Files, origin: Reference) -> Result<Self> {
        let Some(index) = files.document(INDEX)? else {
            return Err(bad_input!("there is no {INDEX}: it is not an OCI layout"));
        };
        let mut entries = Index::parse(&index)?.manifests;
        if let Some(referrers) = files.document(ARCHIVED_REFERRERS)? {
            entries.extend(Index::parse(&referrers)?.manifests);
        }
        Ok(Self {
            files,
            entries,
            origin,
        })
    }

    /// The image with this tag, name or digest, or the only one.
    pub fn select(&self, tag: Option<&str>) -> Result<Vec<u8>> {
        let mut images: Vec<_> = self
            .entries
            .iter()
            .filter(|entry| !is_artifact(entry))
            .collect();
        let tags: Vec<_> = images.iter().copied().filter_map(tag_of).collect();
        let hint = format!("add one of its tags to the reference: {}", tags.join(", "));
        if let Some(tag) = tag {
            let missing = || bad_input!("there is no image `{tag}`").hint(hint);
            let found = match tag.parse() {
                Ok(digest) => self.manifest(digest)?,
                Err(_) => self.tagged(tag)?,
            };
            return found.ok_or_else(missing);
        }

        images.sort_by_key(|entry| entry.digest);
        images.dedup_by_key(|entry| entry.digest);
        if let [only] = images[..] {
            return self.listed_manifest(only);
        }
        if !tags.is_empty() {
            return Err(bad_input!("it holds {} images", images.len()).hint(hint));
        }

        // With no tags to choose by, the caller chooses by platform.
        let index = Index::new(images.into_iter().cloned().collect());
        Ok(canonical_json(&index))
    }

    /// The tag, if there is exactly one.
    pub fn only_tag(&self) -> Option<&str> {
        let tags: Vec<_> = self.entries.iter().filter_map(tag_of).collect();
        match tags[..] {
            [only] => Some(only),
            _ => None,
        }
    }

    fn missing(&self, blob: Digest) -> Error {
        bad_input!("blob {blob} is missing from {}", self.origin)
    }

    fn listed_manifest(&self, entry: &Descriptor) -> Result<Vec<u8>> {
        self.manifest(entry.digest)?
            .ok_or_else(|| bad_input!("manifest {} is missing", entry.digest))
    }
}

pub(super) fn read_document(reader: impl Read, name: &str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader
        .take(MAX_DOCUMENT + 1)
        .read_to_end(&mut bytes)
        .or_bad_input(name)?;
    if bytes.len() as u64 > MAX_DOCUMENT {
        return Err(bad_input!(
            "{name} is over the limit of {MAX_DOCUMENT} bytes"
        ));
    }
    Ok(bytes)
}

pub(super) fn tag_of(entry: &Descriptor) -> Option<&str> {
    entry.annotation(ANNOTATION_REF_NAME)
}

fn is_artifact(entry: &Descriptor) -> bool {
    entry.artifact_type.is_some()
}

fn is_named(entry: &Descriptor, name: &str) -> bool {
    // containerd's name is in full, with the default registry in front.
    let ends_in_name = |full: &str| full == name || full.ends_with(&format!("/{name}"));
    let containerd_name = entry.annotation(CONTAINERD_NAME_ANNOTATION);
    tag_of(entry) == Some(name) || containerd_name.is_some_and(ends_in_name)
}

impl Source for Layout {
    fn blob(&self, blob: Content) -> Result<BlobReader> {
        let file = self.files.open(&blob_name(blob.digest))?;
        let file = file.ok_or_else(|| self.missing(blob.digest))?;
        Ok(Box::new(Verified::new(file, blob)))
    }

    fn loose_file(&self, layer: &Layer) -> Result<Option<LooseFile>> {
        let digest = layer.blob.digest;
        match self.files.loose_file(&blob_name(digest)) {
            Some(file) => Ok(Some(file)),
            None => Err(self.missing(digest)),
        }
    }

    fn manifest(&self, digest: Digest) -> Result<Option<Vec<u8>>> {
        match self.files.document(&blob_name(digest))? {
            Some(bytes) if Digest::of(&bytes) != digest => {
                Err(damaged!("digest mismatch in manifest {digest}"))
            }
            bytes => Ok(bytes),
        }
    }

    fn tagged(&self, tag: &str) -> Result<Option<Vec<u8>>> {
        match self.entries.iter().find(|entry| is_named(entry, tag)) {
            Some(entry) => self.listed_manifest(entry).map(Some),
            None => Ok(None),
        }
    }

    fn referrers(&self, subject: Digest) -> Result<Vec<Descriptor>> {
        let mut referrers = Vec::new();
        for entry in self.entries.iter().filter(|entry| is_artifact(entry)) {
            // Another tool's artifact may be in a form that is no manifest.
            let Ok(manifest) = Manifest::parse(&self.listed_manifest(entry)?) else {
                continue;
            };
            if manifest.subject.is_some_and(|of| of.digest == subject) {
                referrers.push(entry.clone());
            }
        }
        Ok(referrers)
    }

    fn origin(&self, _: Digest) -> Option<Reference> {
        Some(self.origin.clone())
    }
}
