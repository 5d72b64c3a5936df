//! OCI image layouts, in a folder or in a tar.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use dunnage_store::{Content, Context, Digest, Result, Store, bad_input, disk, progress};
use tempfile::NamedTempFile;

use super::{Archive, docker_save, note_moved_tag};
use crate::media::{ANNOTATION_REF_NAME, CONTAINERD_NAME_ANNOTATION};
use crate::{
    BlobReader, Descriptor, Index, MAX_DOCUMENT, Manifest, Reference, Sink, Source, Verified,
    canonical_json,
};

pub(super) const MARKER: (&str, &[u8]) = ("oci-layout", br#"{"imageLayoutVersion":"1.0.0"}"#);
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
        Self {
            files: Files::Folder(folder),
            entries: Vec::new(),
            origin,
        }
        .listed()
    }

    /// Reads OCI archives, and what `docker save` wrote before they did.
    pub fn in_archive(mut archive: Archive, origin: Reference) -> Result<Self> {
        if archive.open(INDEX).is_none() {
            docker_save::add_layout(&mut archive)?;
        }
        Self {
            files: Files::Archive(archive),
            entries: Vec::new(),
            origin,
        }
        .listed()
    }

    fn listed(mut self) -> Result<Self> {
        let index = self
            .document(INDEX)?
            .ok_or_else(|| bad_input!("there is no {INDEX}: it is not an OCI layout"))?;
        self.entries = Index::parse(&index)?.manifests;
        if let Some(referrers) = self.document(ARCHIVED_REFERRERS)? {
            self.entries.extend(Index::parse(&referrers)?.manifests);
        }
        Ok(self)
    }

    fn open(&self, name: &str) -> Result<Option<BlobReader>> {
        match &self.files {
            Files::Archive(archive) => Ok(archive.open(name)),
            Files::Folder(folder) if !folder.join(name).is_file() => Ok(None),
            Files::Folder(folder) => Ok(Some(Box::new(
                File::open(folder.join(name)).or_bad_input(name)?,
            ))),
        }
    }

    fn document(&self, name: &str) -> Result<Option<Vec<u8>>> {
        self.open(name)?
            .map(|reader| read_document(reader, name))
            .transpose()
    }

    /// The image with this tag or name, or the only one.
    pub fn select(&self, tag: Option<&str>) -> Result<Vec<u8>> {
        let mut images: Vec<_> = self
            .entries
            .iter()
            .filter(|entry| entry.artifact_type.is_none())
            .collect();
        let tags: Vec<_> = images
            .iter()
            .filter_map(|entry| entry.annotation(ANNOTATION_REF_NAME))
            .collect();
        let hint = format!("add one of its tags to the reference: {}", tags.join(", "));
        match tag {
            Some(tag) => self
                .tagged(tag)?
                .ok_or_else(|| bad_input!("there is no image `{tag}`").hint(hint)),
            None => {
                images.sort_by_key(|entry| entry.digest);
                images.dedup_by_key(|entry| entry.digest);
                match images[..] {
                    [only] => self.listed_manifest(only),
                    _ if tags.is_empty() => Ok(canonical_json(&Index::new(
                        images.into_iter().cloned().collect(),
                    ))),
                    _ => Err(bad_input!("it holds {} images", images.len()).hint(hint)),
                }
            }
        }
    }

    /// The tag, if there is exactly one.
    pub fn only_tag(&self) -> Option<&str> {
        let mut tags = self
            .entries
            .iter()
            .filter_map(|entry| entry.annotation(ANNOTATION_REF_NAME));
        tags.next().filter(|_| tags.next().is_none())
    }

    fn listed_manifest(&self, entry: &Descriptor) -> Result<Vec<u8>> {
        self.manifest(entry.digest)?
            .ok_or_else(|| bad_input!("manifest {} is missing", entry.digest))
    }
}

pub(super) fn read_document(reader: impl Read, name: &str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if reader
        .take(MAX_DOCUMENT + 1)
        .read_to_end(&mut bytes)
        .or_bad_input(name)? as u64
        > MAX_DOCUMENT
    {
        return Err(bad_input!(
            "{name} is over the limit of {MAX_DOCUMENT} bytes"
        ));
    }
    Ok(bytes)
}

impl Source for Layout {
    fn blob(&self, blob: Content) -> Result<BlobReader> {
        let file = self.open(&blob_name(blob.digest))?;
        let file =
            file.ok_or_else(|| bad_input!("blob {} is missing from {}", blob.digest, self.origin))?;
        Ok(Box::new(Verified::new(file, blob)))
    }

    fn manifest(&self, digest: Digest) -> Result<Option<Vec<u8>>> {
        match self.document(&blob_name(digest))? {
            Some(bytes) if Digest::of(&bytes) != digest => Err(dunnage_store::damaged!(
                "digest mismatch in manifest {digest}"
            )),
            bytes => Ok(bytes),
        }
    }

    fn tagged(&self, tag: &str) -> Result<Option<Vec<u8>>> {
        // containerd's name is in full, with the default registry in front.
        let ends_in_tag = |name: &str| name == tag || name.ends_with(&format!("/{tag}"));
        let is_named = |entry: &&Descriptor| {
            entry.annotation(ANNOTATION_REF_NAME) == Some(tag)
                || entry
                    .annotation(CONTAINERD_NAME_ANNOTATION)
                    .is_some_and(ends_in_tag)
        };
        self.entries
            .iter()
            .find(is_named)
            .map(|entry| self.listed_manifest(entry))
            .transpose()
    }

    fn referrers(&self, subject: Digest) -> Result<Vec<Descriptor>> {
        let mut referrers = Vec::new();
        for entry in self
            .entries
            .iter()
            .filter(|entry| entry.artifact_type.is_some())
        {
            let manifest = Manifest::parse(&self.listed_manifest(entry)?);
            if manifest
                .is_ok_and(|manifest| manifest.subject.is_some_and(|of| of.digest == subject))
            {
                referrers.push(entry.clone());
            }
        }
        Ok(referrers)
    }

    fn origin(&self, _: Digest) -> Option<Reference> {
        Some(self.origin.clone())
    }
}

/// A layout in a folder, for writing. Any number of processes may write to one.
pub struct LayoutSink {
    folder: PathBuf,
    spares_from: Option<Store>,
}

impl LayoutSink {
    pub fn create(folder: &Path) -> Result<Self> {
        disk::make_folder(folder)?;
        let sink = Self {
            folder: folder.into(),
            spares_from: None,
        };
        let _lock = sink.lock()?;
        if !folder.join(MARKER.0).exists() {
            if folder.join(INDEX).exists() {
                return Err(bad_input!(
                    "{} has an {INDEX} but is not an OCI layout",
                    folder.display()
                ));
            }
            disk::replace(&folder.join(MARKER.0), MARKER.1)?;
        }
        Ok(sink)
    }

    /// Takes the spare copies of new layers that `store` made, in place of copying those layers.
    pub fn taking_spares_from(self, store: &Store) -> Self {
        Self {
            spares_from: Some(store.clone()),
            ..self
        }
    }

    fn lock(&self) -> Result<File> {
        let folder = File::open(&self.folder).or_failed(self.folder.display())?;
        folder.lock().or_failed(self.folder.display())?;
        Ok(folder)
    }

    fn write_blob(
        &self,
        blob: Content,
        spare: Option<NamedTempFile>,
        open: impl FnOnce() -> Result<BlobReader>,
    ) -> Result<()> {
        let path = self.folder.join(blob_name(blob.digest));
        if disk::has_sealed(&path, blob) {
            return Ok(());
        }
        disk::make_folder(path.parent().unwrap_or(&self.folder))?;
        if spare.is_some_and(|spare| {
            disk::seal(spare.as_file()).is_ok() && spare.persist(&path).is_ok()
        }) {
            return Ok(());
        }
        disk::require_space(&self.folder, blob.size)?;
        let bar = progress::bytes(&format!("writing {}", blob.digest.short()), blob.size);
        // Made beside `blobs`, where a file that a kill leaves behind is not taken for a blob.
        let mut file = disk::temporary_in(&self.folder)?;
        disk::copy(bar.wrap_read(open()?), &mut file)
            .or_bad_input(format_args!("blob {}", blob.digest.short()))?;

        disk::seal(file.as_file()).or_failed(path.display())?;
        file.persist(&path).map(drop).or_failed(path.display())
    }
}

impl Sink for LayoutSink {
    fn put_blob(&self, blob: Content, from: &dyn Source) -> Result<()> {
        let spare = self
            .spares_from
            .as_ref()
            .and_then(|store| store.take_spare(blob));
        self.write_blob(blob, spare, || from.blob(blob))
    }

    fn put_manifest(&self, manifest: &Manifest, tag: Option<&str>) -> Result<()> {
        let mut entry = manifest.descriptor();
        self.write_blob(entry.content(), None, || {
            Ok(Box::new(std::io::Cursor::new(manifest.bytes().to_vec())))
        })?;
        let _lock = self.lock()?;
        let before = disk::read_if_present(&self.folder.join(INDEX))?;
        let mut index = before
            .as_deref()
            .map_or(Ok(Index::new(Vec::new())), Index::parse)?;
        if let Some(tag) = tag {
            entry = entry.annotated(ANNOTATION_REF_NAME, tag);
            let has_tag = |old: &mut Descriptor| old.annotation(ANNOTATION_REF_NAME) == Some(tag);
            let old: Vec<_> = index.manifests.extract_if(.., has_tag).collect();
            note_moved_tag(tag, old.first().map(|old| old.digest), entry.digest);
            index.manifests.push(entry);
        } else if manifest.subject.is_some() && !index.manifests.contains(&entry) {
            index.manifests.push(entry);
        }
        match canonical_json(&index) {
            after if Some(&after) == before.as_ref() => Ok(()),
            after => disk::replace(&self.folder.join(INDEX), &after),
        }
    }
}
