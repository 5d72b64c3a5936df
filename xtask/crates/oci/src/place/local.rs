//! Images in the store. A layer that a swap never read stays where it was, and its origin is
//! recorded instead.

use std::collections::BTreeSet;
use std::sync::Arc;

use dunnage_store::{
    Content, Digest, Result, Store, TrimPolicy, Trimmed, bad_input, disk, failed, progress,
};
use rayon::prelude::*;

use super::note_moved_tag;
use crate::{
    BlobReader, Descriptor, Evidence, ImageName, Index, IndexDocument, Layer, MAX_DOCUMENT,
    Manifest, Opened, Reference, Sink, Source, Verified, media,
};

// The kinds of record that are kept in the store.
const TAGS: &str = "tag";
const REFERRERS: &str = "referrers";
const ORIGINS: &str = "origins";

/// How many places are remembered for one blob.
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
        Opened::new(Arc::new(self.clone()), self.document(name)?, None)
    }

    /// The manifest or the index of that name.
    pub fn document(&self, name: &ImageName) -> Result<Vec<u8>> {
        let manifest = match name.digest() {
            Some(digest) => self.manifest(digest)?,
            None => self.tagged(&name.tagged()?)?,
        };
        let Some(manifest) = manifest else {
            let hint = format!(
                "`dunnage cache` lists the store; \
                 other places are docker-daemon:{name} and docker://{name}"
            );
            return Err(bad_input!("there is no such image in the store").hint(hint));
        };
        Ok(manifest)
    }

    pub fn tags(&self) -> Result<Vec<(String, Descriptor)>> {
        self.store.records(TAGS)
    }

    fn set_tag(&self, name: Option<&str>, entry: &Descriptor) -> Result<()> {
        let Some(name) = name else {
            return Ok(());
        };
        // A record that cannot be read is no error here, since it is about to be replaced.
        let old = self.store.record::<Descriptor>(TAGS, name).ok().flatten();
        note_moved_tag(name, old.map(|old| old.digest), entry.digest);
        self.store.set_record(TAGS, name, entry)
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
        let Some(origin) = from.origin(blob.digest) else {
            return self.put_blob(blob, from);
        };

        let mut origins = self.origins(blob.digest);
        origins.retain(|earlier| *earlier != origin);
        origins.insert(0, origin);
        origins.truncate(MAX_ORIGINS);
        self.store
            .set_record(ORIGINS, &blob.digest.to_string(), &origins)
    }

    /// Attaches evidence in place of any other of its type, which described an earlier build of
    /// the same digest.
    pub fn supersede(&self, evidence: &Manifest) -> Result<()> {
        self.store.put(evidence.bytes())?;
        self.list_referrer(evidence, |other| {
            other.artifact_type.as_deref() != Some(evidence.artifact_type())
        })
    }

    /// Attaches evidence, and in the same step detaches that which it makes `outdated`.
    pub fn attach_in_place_of(&self, evidence: &Manifest, outdated: &[Evidence]) -> Result<()> {
        self.store.put(evidence.bytes())?;
        let outdated: Vec<_> = outdated.iter().map(|it| it.manifest.digest()).collect();
        self.list_referrer(evidence, |other| !outdated.contains(&other.digest))
    }

    /// Lists `evidence` among the referrers of its subject, with those others that it `keeps`.
    fn list_referrer(
        &self,
        evidence: &Manifest,
        keeps: impl Fn(&Descriptor) -> bool,
    ) -> Result<()> {
        let Some(subject) = &evidence.subject else {
            return Ok(());
        };

        let _lock = self.store.lock_briefly(REFERRERS)?;
        let mut referrers = self.referrers(subject.digest)?;
        let entry = evidence.descriptor();
        referrers.retain(|other| *other == entry || keeps(other));
        if !referrers.contains(&entry) {
            referrers.push(entry);
        }

        // Only the order within a type means anything. Between types it must not depend on which
        // thread came first.
        referrers.sort_by(|a, b| a.artifact_type.cmp(&b.artifact_type));
        self.store
            .set_record(REFERRERS, &subject.digest.to_string(), &referrers)
    }

    /// Drops what `policy` does not keep, apart from tagged images and the records of gates.
    pub fn trim(&self, policy: &TrimPolicy) -> Result<Trimmed> {
        self.store.trim(policy, || self.pinned())
    }

    /// A tagged image or index stays with its evidence. Of one that was only gated, the evidence stays, so
    /// that a failure is still known if the image is built again.
    fn pinned(&self) -> Result<BTreeSet<Content>> {
        let mut manifests = Vec::new();
        let mut subjects = BTreeSet::new();
        let mut pinned = BTreeSet::new();
        let mut pending = Vec::from_iter(self.tags()?.into_iter().map(|(_, entry)| entry));
        while let Some(entry) = pending.pop() {
            if !subjects.insert(entry.digest) {
                continue;
            }
            let Some(bytes) = self.manifest(entry.digest)? else {
                continue;
            };
            pinned.insert(Content::of(&bytes));
            match Index::parse(&bytes) {
                Ok(index) => pending.extend(index.manifests),
                Err(_) => manifests.push(Manifest::parse(&bytes)?),
            }
        }

        for (subject, referrers) in self.store.records::<Vec<Descriptor>>(REFERRERS)? {
            if referrers.iter().any(holds_a_gate) {
                subjects.insert(subject.parse()?);
            }
        }

        for subject in subjects {
            let evidence = Evidence::all_about(self, subject)?;
            manifests.extend(evidence.into_iter().map(|it| it.manifest));
        }
        pinned.extend(manifests.iter().flat_map(Manifest::with_blobs));
        Ok(pinned)
    }

    /// Rehashes every blob. Returns how many there were, and the damaged ones, which are now gone.
    pub fn verify_blobs(&self) -> Result<(usize, Vec<Digest>)> {
        let _spinner = progress::waiting("rehashing the store");
        let blobs = self.store.blobs()?;
        let are_whole = blobs.par_iter().map(|blob| self.store.verify_blob(*blob));
        let are_whole = are_whole.collect::<Result<Vec<_>>>()?;

        let mut damaged = Vec::new();
        for (blob, is_whole) in blobs.iter().zip(are_whole) {
            if !is_whole {
                damaged.push(*blob);
            }
        }
        Ok((blobs.len(), damaged))
    }

    /// The places where a blob was seen, newest first.
    pub fn origins(&self, blob: Digest) -> Vec<Reference> {
        self.store
            .record(ORIGINS, &blob.to_string())
            .ok()
            .flatten()
            .unwrap_or_default()
    }

    fn read_at_origin<T>(
        &self,
        blob: Digest,
        read: impl Fn(&dyn Source) -> Result<T>,
    ) -> Result<T> {
        let mut last_error = failed!("blob {blob} is not in the store");
        for origin in self.origins(blob) {
            match (self.open_origin)(&origin).and_then(|source| read(&*source)) {
                Ok(found) => return Ok(found),
                Err(error) => {
                    last_error = failed!("blob {} was left in {origin}: {error}", blob.short())
                }
            }
        }
        Err(last_error.hint("build or copy the image again"))
    }
}

fn holds_a_gate(referrer: &Descriptor) -> bool {
    matches!(
        referrer.artifact_type.as_deref(),
        Some(media::GATE | media::HISTORY)
    )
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

    fn require_layer(&self, layer: &Layer) -> Result<()> {
        if self.store.has(layer.blob.content()) {
            return Ok(());
        }
        self.read_at_origin(layer.blob.digest, |source| source.require_layer(layer))
    }

    fn manifest(&self, digest: Digest) -> Result<Option<Vec<u8>>> {
        let Ok(file) = disk::HostFile::at(self.store.blob_path(digest)) else {
            return Ok(None);
        };
        let content = Content {
            size: file.stat.size,
            digest,
        };
        self.read(content, MAX_DOCUMENT).map(Some)
    }

    fn tagged(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let entry: Option<Descriptor> = self.store.record(TAGS, name)?;
        entry
            .map(|entry| self.read(entry.content(), MAX_DOCUMENT))
            .transpose()
    }

    fn referrers(&self, subject: Digest) -> Result<Vec<Descriptor>> {
        let referrers = self.store.record(REFERRERS, &subject.to_string())?;
        Ok(referrers.unwrap_or_default())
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
        self.list_referrer(manifest, |_| true)?;
        self.set_tag(tag, &manifest.descriptor())
    }

    fn put_index(&self, index: &IndexDocument, tag: Option<&str>) -> Result<()> {
        self.store.put(index.bytes())?;
        self.set_tag(tag, &index.descriptor())
    }
}
