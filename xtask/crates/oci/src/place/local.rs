//! Images in the store. A layer that a swap never read stays where it was, and its origin is recorded instead.

use std::collections::BTreeSet;
use std::sync::Arc;

use dunnage_store::{Content, Digest, Result, Store, bad_input, disk, failed, progress};

use super::note_moved_tag;
use crate::{
    BlobReader, Descriptor, Evidence, Layer, Manifest, Opened, Reference, Sink, Source, Verified,
    media,
};
use crate::{ImageName, MAX_DOCUMENT};

const TAGS: &str = "tag";
const REFERRERS: &str = "referrers";
const ORIGINS: &str = "origins";
const MAX_ORIGINS: usize = 16;

/// Opens the place where a blob was left.
pub type OpenOrigin = Arc<dyn Fn(&Reference) -> Result<Arc<dyn Source>> + Send + Sync>;

#[derive(Clone)]
pub struct Local {
    store: Store,
    open_origin: OpenOrigin,
}

impl Local {
    pub fn new(store: Store, open_origin: OpenOrigin) -> Self {
        Self { store, open_origin }
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    /// The image `NAME:TAG`, `NAME@DIGEST` or `DIGEST`.
    pub fn open(&self, name: &ImageName) -> Result<Opened> {
        let manifest = match name.digest() {
            Some(digest) => self.manifest(digest)?,
            None => self.tagged(&name.tagged()?)?,
        };
        let hint = format!(
            "`dunnage cache` lists the store; other places are docker-daemon:{name} and docker://{name}"
        );
        let manifest =
            manifest.ok_or_else(|| bad_input!("there is no such image in the store").hint(hint))?;
        Opened::new(Arc::new(self.clone()), manifest, None)
    }

    pub fn tags(&self) -> Result<Vec<(String, Descriptor)>> {
        self.store.records(TAGS)
    }

    pub fn untag(&self, name: &ImageName) -> Result<()> {
        let name = name.tagged()?;
        match self.store.record::<Descriptor>(TAGS, &name)? {
            Some(_) => self.store.remove_record(TAGS, &name),
            None => Err(bad_input!("there is no image {name} in the store")),
        }
    }

    /// Stores an image's manifest, config and evidence, and only notes where its layers are.
    pub fn keep_without_layers(&self, opened: &Opened) -> Result<()> {
        for layer in opened.image.layers() {
            self.leave_at_origin(layer.blob.content(), &*opened.source)?;
        }
        self.store.put(opened.image.config_bytes())?;
        self.put_manifest(opened.image.manifest(), None)
    }

    /// Notes where a blob can be had, or takes it if the source cannot say.
    pub fn leave_at_origin(&self, blob: Content, from: &dyn Source) -> Result<()> {
        match from.origin(blob.digest) {
            Some(origin) => {
                let earlier = self
                    .origins(blob.digest)
                    .into_iter()
                    .filter(|earlier| *earlier != origin);
                let origins: Vec<_> = [origin.clone()]
                    .into_iter()
                    .chain(earlier)
                    .take(MAX_ORIGINS)
                    .collect();
                self.store
                    .set_record(ORIGINS, &blob.digest.to_string(), &origins)
            }
            None => self.put_blob(blob, from),
        }
    }

    /// Attaches evidence in place of any other of its type, which described an earlier build of the same digest.
    pub fn supersede(&self, evidence: &Manifest) -> Result<()> {
        self.store.put(evidence.bytes())?;
        self.list_referrer(evidence, |other| {
            other.artifact_type.as_deref() != Some(evidence.artifact_type())
        })
    }

    fn list_referrer(
        &self,
        evidence: &Manifest,
        keeps: impl Fn(&Descriptor) -> bool,
    ) -> Result<()> {
        let Some(subject) = &evidence.subject else {
            return Ok(());
        };
        let _lock = self.store.lock_briefly(REFERRERS)?;
        let (mut referrers, entry) = (self.referrers(subject.digest)?, evidence.descriptor());
        referrers.retain(|other| *other == entry || keeps(other));
        if !referrers.contains(&entry) {
            referrers.push(entry);
        }
        // Only the order within a type means anything. Between types it must not follow which thread came first.
        referrers.sort_by(|a, b| a.artifact_type.cmp(&b.artifact_type));
        self.store
            .set_record(REFERRERS, &subject.digest.to_string(), &referrers)
    }

    /// Every blob of the images that are tagged or gated, and of their evidence.
    pub fn pinned(&self) -> Result<BTreeSet<Content>> {
        let mut images: BTreeSet<Digest> =
            self.tags()?.iter().map(|(_, entry)| entry.digest).collect();
        for (subject, referrers) in self.store.records::<Vec<Descriptor>>(REFERRERS)? {
            if referrers
                .iter()
                .any(|entry| entry.artifact_type.as_deref() == Some(media::GATE))
            {
                images.insert(subject.parse()?);
            }
        }
        let mut pinned = BTreeSet::new();
        for digest in images {
            let image = self
                .manifest(digest)?
                .map(|bytes| Manifest::parse(&bytes))
                .transpose()?;
            let evidence = Evidence::all_about(self, digest)?
                .into_iter()
                .map(|evidence| evidence.manifest);
            for manifest in image.into_iter().chain(evidence) {
                pinned.extend(manifest.with_blobs());
            }
        }
        Ok(pinned)
    }

    /// The places where a blob was seen, newest first.
    pub fn origins(&self, blob: Digest) -> Vec<Reference> {
        self.store
            .record(ORIGINS, &blob.to_string())
            .ok()
            .flatten()
            .unwrap_or_default()
    }

    fn read_at_origin(
        &self,
        blob: Digest,
        read: impl Fn(&dyn Source) -> Result<BlobReader>,
    ) -> Result<BlobReader> {
        let mut trouble = failed!("blob {blob} is not in the store");
        for origin in self.origins(blob) {
            match (self.open_origin)(&origin).and_then(|source| read(&*source)) {
                Ok(reader) => return Ok(reader),
                Err(error) => {
                    trouble = failed!("blob {} was left in {origin}: {error}", blob.short())
                }
            }
        }
        Err(trouble.hint("build or copy the image again"))
    }
}

impl Source for Local {
    fn blob(&self, blob: Content) -> Result<BlobReader> {
        if !self.store.has(blob) {
            return self.read_at_origin(blob.digest, |source| source.blob(blob));
        }
        let store = self.store.clone();
        let reader = Verified::new(self.store.open_blob(blob.digest)?, blob);
        Ok(Box::new(
            reader.on_damage(move || store.evict_damaged(blob.digest)),
        ))
    }

    fn layer(&self, layer: &Layer) -> Result<BlobReader> {
        let blob = layer.blob.content();
        if self.store.has(blob) {
            self.blob(blob)
        } else {
            self.read_at_origin(blob.digest, |source| source.layer(layer))
        }
    }

    fn manifest(&self, digest: Digest) -> Result<Option<Vec<u8>>> {
        let Ok(file) = disk::HostFile::at(self.store.blob_path(digest)) else {
            return Ok(None);
        };
        self.read(
            Content {
                size: file.stat.size,
                digest,
            },
            MAX_DOCUMENT,
        )
        .map(Some)
    }

    fn tagged(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let entry: Option<Descriptor> = self.store.record(TAGS, name)?;
        entry
            .map(|entry| self.read(entry.content(), MAX_DOCUMENT))
            .transpose()
    }

    fn referrers(&self, subject: Digest) -> Result<Vec<Descriptor>> {
        Ok(self
            .store
            .record(REFERRERS, &subject.to_string())?
            .unwrap_or_default())
    }

    fn origin(&self, blob: Digest) -> Option<Reference> {
        self.origins(blob).into_iter().next()
    }
}

impl Sink for Local {
    fn put_blob(&self, blob: Content, from: &dyn Source) -> Result<()> {
        if self.store.has(blob) {
            return Ok(());
        }
        disk::require_space(self.store.root(), blob.size)?;
        let bar = progress::bytes(&format!("storing {}", blob.digest.short()), blob.size);
        self.store
            .put_stream(bar.wrap_read(from.blob(blob)?), Some(blob))
            .map(drop)
    }

    fn put_manifest(&self, manifest: &Manifest, tag: Option<&str>) -> Result<()> {
        self.store.put(manifest.bytes())?;
        let entry = manifest.descriptor();
        self.list_referrer(manifest, |_| true)?;
        let Some(name) = tag else {
            return Ok(());
        };
        // A damaged record is being replaced, which is the cure for it.
        let old = self.store.record::<Descriptor>(TAGS, name).ok().flatten();
        note_moved_tag(name, old.map(|old| old.digest), entry.digest);
        self.store.set_record(TAGS, name, &entry)
    }
}
