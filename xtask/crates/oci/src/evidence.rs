//! Findings about a digest. They sit beside the image as OCI referrers, so they never change it.

use std::collections::BTreeMap;
use std::sync::Arc;

use dunnage_store::{Content, Context, Digest, Result, Store, bad_input, refused};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::json;

use crate::{BlobReader, Descriptor, Manifest, Reference, Source, canonical_json, media};

/// Signatures on evidence are two deep. Anything far deeper is no evidence.
const MAX_DEPTH: usize = 4;
/// A gate lists every file, at about 200 bytes each.
const MAX_STATEMENT: u64 = 512 << 20;

/// An artifact whose subject is an image, or other evidence. Its first blob is what it has to say.
#[derive(Clone, Debug)]
pub struct Evidence {
    pub manifest: Manifest,
}

/// An in-toto statement.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Statement<P> {
    #[serde(rename = "_type")]
    statement_type: String,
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
        subject: &Manifest,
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
            "subject": Descriptor::new(subject.media_type(), Content::of(subject.bytes())),
        });
        if !annotations.is_empty() {
            manifest["annotations"] = json!(annotations);
        }
        Ok(Self {
            manifest: Manifest::parse(&canonical_json(&manifest))?,
        })
    }

    /// The evidence of one type about `subject`, newest first where it is dated.
    pub fn find(source: &dyn Source, subject: Digest, artifact_type: &str) -> Result<Vec<Self>> {
        // Some registries list a referrer under the type of its config.
        let may_be = |entry: &Descriptor| {
            entry
                .artifact_type
                .as_deref()
                .is_none_or(|listed| [artifact_type, media::OCI_EMPTY].contains(&listed))
        };
        let mut found = Self::directly_about(source, subject, may_be)?;
        found.retain(|evidence| evidence.manifest.artifact_type() == artifact_type);
        found.sort_by_key(|evidence| {
            std::cmp::Reverse(
                evidence
                    .manifest
                    .annotations
                    .get(media::ANNOTATION_CREATED)
                    .cloned(),
            )
        });
        Ok(found)
    }

    /// All evidence about `subject` and about that evidence, each after its own subject.
    pub fn all_about(source: &dyn Source, subject: Digest) -> Result<Vec<Self>> {
        use rayon::prelude::*;
        let (mut all, mut subjects) = (Vec::new(), vec![subject]);
        for _ in 0..MAX_DEPTH {
            let about_each = subjects
                .par_iter()
                .map(|subject| Self::directly_about(source, *subject, |_| true));
            let level: Vec<_> = about_each
                .collect::<Result<Vec<_>>>()?
                .into_iter()
                .flatten()
                .collect();
            subjects = level
                .iter()
                .map(|evidence| evidence.manifest.digest())
                .collect();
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
            if manifest
                .subject
                .as_ref()
                .is_some_and(|claimed| claimed.digest == subject)
            {
                found.push(Self { manifest });
            }
        }
        Ok(found)
    }

    /// The first blob.
    pub fn body(&self, source: &dyn Source) -> Result<Vec<u8>> {
        let blob = self
            .manifest
            .layers
            .first()
            .ok_or_else(|| bad_input!("evidence {} is empty", self.manifest.digest()))?;
        source.read(blob.content(), MAX_STATEMENT)
    }

    /// The predicate of the first blob, which must be a statement of that type about this evidence's subject.
    pub fn predicate<P: DeserializeOwned>(
        &self,
        source: &dyn Source,
        predicate_type: &str,
    ) -> Result<P> {
        let name = format!(
            "{} {}",
            self.manifest.artifact_type(),
            self.manifest.digest()
        );
        let statement: Statement<P> =
            serde_json::from_slice(&self.body(source)?).or_bad_input(&name)?;
        let about_subject = self
            .manifest
            .subject
            .as_ref()
            .is_some_and(|subject| statement.is_about(subject.digest));
        if !about_subject || statement.predicate_type != predicate_type {
            return Err(refused!("{name} holds a statement about something else"));
        }
        Ok(statement.predicate)
    }

    /// A source in which the manifests that this evidence encloses can be found, with their own referrers.
    pub fn enclosures(&self, source: &Arc<dyn Source>) -> Result<Arc<dyn Source>> {
        let enclosed = self
            .manifest
            .layers
            .iter()
            .filter(|blob| blob.media_type == media::ENCLOSED_MANIFEST);
        let manifests = enclosed
            .map(|blob| Manifest::parse(&source.read(blob.content(), crate::MAX_DOCUMENT)?));
        Ok(Arc::new(Enclosures {
            manifests: manifests.collect::<Result<_>>()?,
            outer: source.clone(),
        }))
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
        let is_about = |manifest: &&Manifest| {
            manifest
                .subject
                .as_ref()
                .is_some_and(|of| of.digest == subject)
        };
        Ok(self
            .manifests
            .iter()
            .filter(is_about)
            .map(Manifest::descriptor)
            .collect())
    }

    fn origin(&self, blob: Digest) -> Option<Reference> {
        self.outer.origin(blob)
    }

    fn layer(&self, layer: &crate::Layer) -> Result<BlobReader> {
        self.outer.layer(layer)
    }
}
