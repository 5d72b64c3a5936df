//! A repository as a place that holds images.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Mutex, OnceLock};

use dunnage_oci::place::note_moved_tag;
use dunnage_oci::{
    BlobReader, Descriptor, IndexDocument, Layer, MAX_DOCUMENT, Manifest, Reference, Sink, Source,
    Verified,
};
use dunnage_oci::{media, validate_tag};
use dunnage_store::{Content, Digest, Result, bad_input, damaged, progress};
use reqwest::Method;
use reqwest::header::{ACCEPT, CONTENT_TYPE};

use super::fallback::Fallback;
use super::host::Host;
use super::lock;
use super::name::Name;
use super::session::{Access, Session};
use crate::http::{AttemptError, Body, Request, Response, Resuming};

pub struct Repository {
    pub(super) session: Arc<Session>,
    /// What is known to be here. A registry may have some bytes as a manifest and not as a blob.
    blobs: Mutex<HashMap<Digest, Presence>>,
    manifests: Mutex<HashSet<Digest>>,
    /// Whether the registry has the referrers API, once it has been asked.
    pub(super) referrers_api: OnceLock<bool>,
    pub(super) fallback: Fallback,
}

#[derive(Clone, Copy, PartialEq)]
enum Presence {
    /// It was here already.
    Found,
    /// This process sent it.
    Added,
}

impl Repository {
    pub(super) fn new(host: Arc<Host>, name: Name) -> Self {
        Self {
            session: Arc::new(Session::new(host, name)),
            blobs: Mutex::default(),
            manifests: Mutex::default(),
            referrers_api: OnceLock::new(),
            fallback: Fallback::default(),
        }
    }

    fn manifest_request<'a>(&self, method: Method, tag_or_digest: &str) -> Result<Request<'a>> {
        let types = [
            media::OCI_MANIFEST,
            media::OCI_INDEX,
            media::DOCKER_MANIFEST,
            media::DOCKER_INDEX,
        ];
        self.session
            .request(method, &format!("manifests/{tag_or_digest}"))?
            .header(ACCEPT, &types.join(", "))
    }

    pub(super) fn get_manifest(
        &self,
        tag_or_digest: &str,
        access: &Access,
    ) -> Result<Option<Vec<u8>>> {
        let request = self.manifest_request(Method::GET, tag_or_digest)?;
        self.session.patience().retry(|| {
            let Some(mut response) = if_found(self.session.attempt(&request, access)?)? else {
                return Ok(None);
            };
            let media_type = response.header(CONTENT_TYPE).unwrap_or_default();
            if media_type.contains("distribution.manifest.v1") {
                let error = bad_input!("the image is in Docker's schema 1, which is obsolete");
                return Err(error.into());
            }

            let bytes = response.read(MAX_DOCUMENT)?;
            let found = Digest::of(&bytes);
            let promised = tag_or_digest.parse().ok().or(stated_digest(&response));
            if let Some(promised) = promised
                && promised != found
            {
                let name = &self.session.name;
                let error =
                    damaged!("digest mismatch: {name} gave {found} for the manifest {promised}");
                return Err(error.into());
            }
            Ok(Some(bytes))
        })
    }

    pub(super) fn send_manifest(
        &self,
        tag_or_digest: &str,
        media_type: &str,
        bytes: &[u8],
    ) -> Result<Response> {
        let request = self
            .session
            .request(Method::PUT, &format!("manifests/{tag_or_digest}"))?;
        let request = request
            .header(CONTENT_TYPE, media_type)?
            .body(Body::Bytes(bytes.to_vec().into()));

        let response = self.session.patience().retry(|| {
            let response = self.session.attempt(&request, &Access::Push)?;
            if response.status() != 400 {
                return Ok(response.successful()?);
            }
            // Distribution loses sight of a blob for an instant while someone else sends it too.
            let (error, codes) = response.into_error_and_codes();
            if codes.iter().any(|code| code == "MANIFEST_BLOB_UNKNOWN") {
                return Err(AttemptError::Unavailable(error, None));
            }
            Err(error.into())
        })?;

        let sent = Digest::of(bytes);
        if let Some(stored) = stated_digest(&response)
            && stored != sent
        {
            let name = &self.session.name;
            return Err(damaged!(
                "digest mismatch: {name} stored {sent} as {stored}"
            ));
        }
        Ok(response)
    }

    /// The digest of a manifest that is here.
    pub(super) fn resolve(&self, tag_or_digest: &str) -> Result<Option<Digest>> {
        let request = self.manifest_request(Method::HEAD, tag_or_digest)?;
        let Some(response) = if_found(self.session.send(&request, &Access::Push)?)? else {
            return Ok(None);
        };
        if let Some(digest) = stated_digest(&response) {
            return Ok(Some(digest));
        }
        let bytes = self.get_manifest(tag_or_digest, &Access::Push)?;
        Ok(bytes.map(Digest::of))
    }

    /// Whether this process had to send one of its blobs, without which it cannot have been here.
    pub(super) fn is_new(&self, manifest: &Manifest) -> bool {
        let blobs = lock(&self.blobs);
        let was_added = |blob: Content| blobs.get(&blob.digest) == Some(&Presence::Added);
        !lock(&self.manifests).contains(&manifest.digest()) && manifest.blobs().any(was_added)
    }

    fn has_manifest(&self, manifest: &Manifest) -> Result<bool> {
        if lock(&self.manifests).contains(&manifest.digest()) {
            return Ok(true);
        }
        Ok(!self.is_new(manifest) && self.resolve(&manifest.digest().to_string())?.is_some())
    }

    pub(super) fn has_blob(&self, blob: Content) -> Result<bool> {
        self.finds_blob(blob, &Access::Push)
    }

    fn finds_blob(&self, blob: Content, access: &Access) -> Result<bool> {
        let request = self
            .session
            .request(Method::HEAD, &format!("blobs/{}", blob.digest))?;
        Ok(if_found(self.session.send(&request, access)?)?.is_some())
    }

    /// Another repository of this registry that should have a blob.
    fn holder(&self, blob: Digest, from: &dyn Source) -> Option<String> {
        let seen_in = lock(&self.session.host.holders).get(&blob).cloned();
        let holder = seen_in.or_else(|| self.origin_in_this_registry(blob, from))?;
        (holder != self.session.name.path).then_some(holder)
    }

    fn origin_in_this_registry(&self, blob: Digest, from: &dyn Source) -> Option<String> {
        let Reference::Registry(origin) = from.origin(blob)? else {
            return None;
        };
        let origin = Name::of(&origin).ok()?;
        (origin.host == self.session.name.host).then_some(origin.path)
    }

    /// Gives the subject in whose shared index the manifest must still be listed, if any.
    fn store_manifest(&self, manifest: &Manifest, tag: Option<&str>) -> Result<Option<Digest>> {
        let has_own_tag = self.store_under_own_tag(manifest)?;
        let response = match tag {
            Some(tag) => self.move_tag(tag, manifest.media_type(), manifest.bytes())?,
            None if has_own_tag || self.has_manifest(manifest)? => None,
            None => {
                let digest = manifest.digest().to_string();
                Some(self.send_manifest(&digest, manifest.media_type(), manifest.bytes())?)
            }
        };
        lock(&self.manifests).insert(manifest.digest());

        let Some(subject) = &manifest.subject else {
            return Ok(None);
        };
        let registry_lists_it = match response {
            Some(response) => response.header("oci-subject").is_some(),
            // It may be here from a run that was cut short before it was listed.
            None => self.has_referrers_api(subject.digest)?,
        };
        Ok((!registry_lists_it).then_some(subject.digest))
    }

    /// Gives the registry's answer, or `None` if the tag named this document already.
    fn move_tag(&self, tag: &str, media_type: &str, bytes: &[u8]) -> Result<Option<Response>> {
        validate_tag(tag)?;
        let digest = Digest::of(bytes);
        let old = self.resolve(tag)?;
        if old == Some(digest) {
            return Ok(None);
        }
        let response = self.send_manifest(tag, media_type, bytes)?;
        note_moved_tag(&format!("{}:{tag}", self.session.name), old, digest);
        Ok(Some(response))
    }
}

impl Source for Repository {
    fn blob(&self, blob: Content) -> Result<BlobReader> {
        let session = self.session.clone();
        let patience = session.patience();
        // A registry that mirrors another may fetch the whole blob before it answers.
        let request = session
            .request(Method::GET, &format!("blobs/{}", blob.digest))?
            .waiting(patience.for_size(blob.size));
        let send = move |request: &Request| session.attempt(request, &Access::Pull);
        let stream = Resuming::open(request, send, Some(blob), patience)?;

        let name = self.session.name.clone();
        let mismatch = move || damaged!("digest mismatch: {name} gave other bytes for {blob}");
        Ok(Box::new(Verified::new(stream, blob).on_damage(mismatch)))
    }

    fn require_layer(&self, layer: &Layer) -> Result<()> {
        match self.finds_blob(layer.blob.content(), &Access::Pull)? {
            true => Ok(()),
            false => Err(bad_input!(
                "{} has lost the layer {}",
                self.session.name,
                layer.blob.digest
            )),
        }
    }

    fn manifest(&self, digest: Digest) -> Result<Option<Vec<u8>>> {
        self.get_manifest(&digest.to_string(), &Access::Pull)
    }

    fn tagged(&self, tag: &str) -> Result<Option<Vec<u8>>> {
        validate_tag(tag)?;
        self.get_manifest(tag, &Access::Pull)
    }

    fn referrers(&self, subject: Digest) -> Result<Vec<Descriptor>> {
        self.list_referrers(subject)
    }

    fn origin(&self, _blob: Digest) -> Option<Reference> {
        Some(Reference::Registry(
            self.session.name.to_string().parse().ok()?,
        ))
    }
}

impl Sink for Repository {
    fn put_blob(&self, blob: Content, from: &dyn Source) -> Result<()> {
        if lock(&self.blobs).contains_key(&blob.digest) {
            return Ok(());
        }
        let presence = if self.has_blob(blob)? {
            Presence::Found
        } else {
            let bar = progress::bytes(&format!("pushing {}", blob.digest.short()), blob.size);
            let open = || {
                bar.reset();
                Ok(Box::new(bar.wrap_read(from.blob(blob)?)) as BlobReader)
            };
            self.upload(blob, self.holder(blob.digest, from), &open)?;
            Presence::Added
        };
        lock(&self.blobs).insert(blob.digest, presence);
        lock(&self.session.host.holders).insert(blob.digest, self.session.name.path.clone());
        Ok(())
    }

    fn put_manifest(&self, manifest: &Manifest, tag: Option<&str>) -> Result<()> {
        if let Some(subject) = self.store_manifest(manifest, tag)? {
            self.add_to_shared_index(subject, &[manifest.descriptor()])?;
        }
        Ok(())
    }

    fn put_index(&self, index: &IndexDocument, tag: Option<&str>) -> Result<()> {
        let media_type = index.descriptor().media_type;
        let digest = index.digest().to_string();
        if let Some(tag) = tag {
            self.move_tag(tag, &media_type, index.bytes())?;
        } else if self.resolve(&digest)?.is_none() {
            self.send_manifest(&digest, &media_type, index.bytes())?;
        }
        Ok(())
    }

    /// Rewrites each subject's shared index once, since that takes three requests.
    fn put_manifests(&self, manifests: &[&Manifest]) -> Result<()> {
        let mut unlisted: BTreeMap<Digest, Vec<Descriptor>> = BTreeMap::new();
        for manifest in manifests {
            if let Some(subject) = self.store_manifest(manifest, None)? {
                unlisted
                    .entry(subject)
                    .or_default()
                    .push(manifest.descriptor());
            }
        }
        for (subject, entries) in unlisted {
            self.add_to_shared_index(subject, &entries)?;
        }
        Ok(())
    }
}

fn if_found(response: Response) -> Result<Option<Response>> {
    if response.status() == 404 {
        Ok(None)
    } else {
        response.successful().map(Some)
    }
}

fn stated_digest(response: &Response) -> Option<Digest> {
    response.header("docker-content-digest")?.parse().ok()
}
