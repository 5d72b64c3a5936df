//! Findings about a digest. They sit beside the image as OCI referrers, so they never change it.

use std::collections::BTreeMap;
use std::sync::Arc;

use dunnage_store::{Content, Digest, Result, Store};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{
    BlobReader, Descriptor, Layer, MAX_DOCUMENT, Manifest, Reference, Source, canonical_json, media,
};

/// Signatures on evidence are two deep. Anything far deeper is no evidence.
const MAX_DEPTH: usize = 4;

/// An artifact whose subject is an image, an index or other evidence.
///
/// Anyone who can push can attach one, so this type can be listed and copied but has no way to be
/// read. `dunnage_release` reads what has passed its trust check.
#[derive(Clone, Debug)]
pub struct Evidence {
    pub manifest: Manifest,
}

/// An in-toto statement.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Statement<P> {
    #[serde(rename = "_type")]
    pub statement_type: String,
    pub subject: Vec<Subject>,
    pub predicate_type: String,
    pub predicate: P,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subject {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    pub digest: BTreeMap<String, String>,
}

impl Subject {
    pub fn new(name: Option<String>, digest: Digest) -> Self {
        Self {
            name,
            digest: [("sha256".into(), digest.hex())].into(),
        }
    }
}

impl<P> Statement<P> {
    pub fn new(subject: Digest, predicate_type: &str, predicate: P) -> Self {
        let statement_type = "https://in-toto.io/Statement/v1".into();
        Self {
            statement_type,
            subject: vec![Subject::new(None, subject)],
            predicate_type: predicate_type.into(),
            predicate,
        }
    }

    pub fn is_about(&self, digest: Digest) -> bool {
        self.subject
            .iter()
            .any(|subject| subject.digest.get("sha256") == Some(&digest.hex()))
    }
}

impl Evidence {
    /// Makes the manifest. Its blobs are the caller's to store, and [`Sink::put_manifest`](crate::Sink) attaches it.
    pub fn new(
        store: &Store,
        subject: impl Into<Descriptor>,
        artifact_type: &str,
        blobs: &[Descriptor],
        annotations: &BTreeMap<String, String>,
    ) -> Result<Self> {
        let mut manifest = json!({
            "schemaVersion": 2,
            "mediaType": media::OCI_MANIFEST,
            "artifactType": artifact_type,
            "config": Descriptor::new(media::OCI_EMPTY, store.put(b"{}")?),
            "layers": blobs,
            "subject": subject.into(),
        });
        if !annotations.is_empty() {
            manifest["annotations"] = json!(annotations);
        }
        Ok(Self {
            manifest: Manifest::parse(&canonical_json(&manifest))?,
        })
    }

    /// The evidence of one type about `subject`, in the order in which the source lists it.
    pub fn find(source: &dyn Source, subject: Digest, artifact_type: &str) -> Result<Vec<Self>> {
        // Some registries list a referrer under the type of its config.
        let may_be = |entry: &Descriptor| match entry.artifact_type.as_deref() {
            Some(listed) => listed == artifact_type || listed == media::OCI_EMPTY,
            None => true,
        };
        let mut found = Self::directly_about(source, subject, may_be)?;
        found.retain(|evidence| evidence.manifest.artifact_type() == artifact_type);
        Ok(found)
    }

    /// All evidence about `subject` and about that evidence, each after its own subject.
    pub fn all_about(source: &dyn Source, subject: Digest) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        let mut subjects = vec![subject];
        for _ in 0..MAX_DEPTH {
            let about_each = subjects
                .par_iter()
                .map(|subject| Self::directly_about(source, *subject, |_| true));
            let level = about_each.collect::<Result<Vec<_>>>()?.concat();
            subjects = level.iter().map(|it| it.manifest.digest()).collect();
            all.extend(level);
        }
        Ok(all)
    }

    fn directly_about(
        source: &dyn Source,
        subject: Digest,
        wanted: impl Fn(&Descriptor) -> bool,
    ) -> Result<Vec<Self>> {
        let mut found = Vec::new();
        for entry in source.referrers(subject)? {
            if entry.media_type != media::OCI_MANIFEST || !wanted(&entry) {
                continue;
            }
            // A fallback tag outlives a referrer that was deleted.
            let Some(bytes) = source.manifest(entry.digest)? else {
                continue;
            };
            let manifest = Manifest::parse(&bytes)?;
            if manifest.is_about(subject) {
                found.push(Self { manifest });
            }
        }
        Ok(found)
    }

    /// A source in which the manifests that this evidence encloses can be found, with their own referrers.
    pub fn enclosures(&self, source: &Arc<dyn Source>) -> Result<Arc<dyn Source>> {
        let manifests = self.manifest.read_enclosed(&**source)?;
        let outer = source.clone();
        Ok(Arc::new(Enclosures { manifests, outer }))
    }
}

impl Manifest {
    pub fn is_about(&self, subject: Digest) -> bool {
        self.subject.as_ref().is_some_and(|it| it.digest == subject)
    }

    /// The blobs that are manifests themselves.
    pub fn enclosed(&self) -> impl Iterator<Item = &Descriptor> {
        let blobs = self.layers.iter();
        blobs.filter(|blob| blob.media_type == media::ENCLOSED_MANIFEST)
    }

    pub fn read_enclosed(&self, source: &dyn Source) -> Result<Vec<Self>> {
        let read = |blob: &Descriptor| Self::parse(&source.read(blob.content(), MAX_DOCUMENT)?);
        self.enclosed().map(read).collect()
    }
}

struct Enclosures {
    manifests: Vec<Manifest>,
    outer: Arc<dyn Source>,
}

impl Source for Enclosures {
    fn blob(&self, blob: Content) -> Result<BlobReader> {
        self.outer.blob(blob)
    }

    fn manifest(&self, digest: Digest) -> Result<Option<Vec<u8>>> {
        Ok(self
            .manifests
            .iter()
            .find(|manifest| manifest.digest() == digest)
            .map(|manifest| manifest.bytes().into()))
    }

    fn referrers(&self, subject: Digest) -> Result<Vec<Descriptor>> {
        let about = self.manifests.iter().filter(|it| it.is_about(subject));
        Ok(about.map(Manifest::descriptor).collect())
    }

    fn origin(&self, blob: Digest) -> Option<Reference> {
        self.outer.origin(blob)
    }

    fn layer(&self, layer: &Layer) -> Result<BlobReader> {
        self.outer.layer(layer)
    }
}
