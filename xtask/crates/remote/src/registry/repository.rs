//! A repository as a place that holds images.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, OnceLock};

use dunnage_oci::place::note_moved_tag;
use dunnage_oci::{
    BlobReader, Descriptor, MAX_DOCUMENT, Manifest, Reference, Sink, Source, Verified,
};
use dunnage_oci::{media, validate_tag};
use dunnage_store::{Content, Digest, Result, bad_input, progress};
use reqwest::Method;
use reqwest::header::{ACCEPT, CONTENT_TYPE};

use super::host::Host;
use super::lock;
use super::name::Name;
use super::session::{Access, Session};
use crate::http::{Body, Request, Response, Resuming};

pub struct Repository {
    pub(super) session: Arc<Session>,
    /// Blobs and manifests that are known to be here.
    known: Mutex<HashMap<Digest, Presence>>,
    pub(super) has_referrers_api: OnceLock<bool>,
    /// Held while a list of referrers is rewritten.
    pub(super) listing: Mutex<()>,
}

#[derive(Clone, Copy, PartialEq)]
enum Presence {
    Found,
    Added,
}

impl Repository {
    pub(super) fn new(host: Arc<Host>, name: Name) -> Self {
        let (known, has_referrers_api, listing) = Default::default();
        Self {
            session: Arc::new(Session::new(host, name)),
            known,
            has_referrers_api,
            listing,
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
            if response
                .header(CONTENT_TYPE)
                .is_some_and(|kind| kind.contains("distribution.manifest.v1"))
            {
                return Err(
                    bad_input!("the image is in Docker's schema 1, which is obsolete").into(),
                );
            }
            let bytes = response.read(MAX_DOCUMENT)?;
            let (promised, found) = (
                tag_or_digest.parse().ok().or(stated_digest(&response)),
                Digest::of(&bytes),
            );
            match promised {
                Some(promised) if promised != found => {
                    let name = &self.session.name;
                    Err(dunnage_store::damaged!(
                        "digest mismatch: {name} gave {found} for the manifest {promised}"
                    )
                    .into())
                }
                _ => Ok(Some(bytes)),
            }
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
        let response = self.session.send(&request, &Access::Push)?.successful()?;
        match stated_digest(&response) {
            Some(stored) if stored != Digest::of(bytes) => Err(dunnage_store::damaged!(
                "digest mismatch: {} stored {} as {stored}",
                self.session.name,
                Digest::of(bytes)
            )),
            _ => Ok(response),
        }
    }

    /// The digest of a manifest that is here.
    fn resolve(&self, tag_or_digest: &str) -> Result<Option<Digest>> {
        let request = self.manifest_request(Method::HEAD, tag_or_digest)?;
        let Some(response) = if_found(self.session.send(&request, &Access::Push)?)? else {
            return Ok(None);
        };
        match stated_digest(&response) {
            None => Ok(self
                .get_manifest(tag_or_digest, &Access::Push)?
                .map(Digest::of)),
            stated => Ok(stated),
        }
    }

    fn has_manifest(&self, manifest: &Manifest) -> Result<bool> {
        let presence = |digest| lock(&self.known).get(&digest).copied();
        if presence(manifest.digest()).is_some() {
            return Ok(true);
        }
        // It cannot have been here without one of its blobs.
        let lacked_a_blob = manifest
            .blobs()
            .any(|blob| presence(blob.digest) == Some(Presence::Added));
        Ok(!lacked_a_blob && self.resolve(&manifest.digest().to_string())?.is_some())
    }

    pub(super) fn has_blob(&self, blob: Content) -> Result<bool> {
        let request = self
            .session
            .request(Method::HEAD, &format!("blobs/{}", blob.digest))?;
        Ok(if_found(self.session.send(&request, &Access::Push)?)?.is_some())
    }

    /// Another repository of this registry that should have a blob.
    fn holder(&self, blob: Digest, from: &dyn Source) -> Option<String> {
        let Session { host, name, .. } = &*self.session;
        let seen = lock(&host.holders).get(&blob).cloned();
        let origin = || match from.origin(blob)? {
            Reference::Registry(origin) => Name::of(&origin)
                .ok()
                .filter(|origin| origin.host == name.host),
            _ => None,
        };
        seen.or_else(|| Some(origin()?.path))
            .filter(|path| *path != name.path)
    }

    /// Gives the subject under which it has yet to be listed, where the registry keeps no such lists itself.
    fn store_manifest(&self, manifest: &Manifest, tag: Option<&str>) -> Result<Option<Digest>> {
        let digest = manifest.digest();
        let send = |name: &str| self.send_manifest(name, manifest.media_type(), manifest.bytes());
        let response = match tag {
            None if self.has_manifest(manifest)? => None,
            None => Some(send(&digest.to_string())?),
            Some(tag) => {
                let old = self.resolve(self.checked(tag)?)?;
                let response = (old != Some(digest)).then(|| send(tag)).transpose()?;
                note_moved_tag(&format!("{}:{tag}", self.session.name), old, digest);
                response
            }
        };
        lock(&self.known).insert(digest, Presence::Found);
        match (&manifest.subject, response) {
            (None, _) => Ok(None),
            (Some(_), Some(response)) if response.header("oci-subject").is_some() => Ok(None),
            // It may be here from a run that was cut short before it was listed.
            (Some(subject), None)
                if self
                    .referrers_by_api(subject.digest, &Access::Push)?
                    .is_some() =>
            {
                Ok(None)
            }
            (Some(subject), _) => Ok(Some(subject.digest)),
        }
    }

    fn checked<'a>(&self, tag: &'a str) -> Result<&'a str> {
        validate_tag(tag).map(|()| tag)
    }
}

impl Source for Repository {
    fn blob(&self, blob: Content) -> Result<BlobReader> {
        let (session, patience) = (self.session.clone(), self.session.patience());
        // A registry that mirrors another may fetch the whole blob before it answers.
        let request = session
            .request(Method::GET, &format!("blobs/{}", blob.digest))?
            .waiting(patience.for_size(blob.size));
        let send = move |request: &Request| session.attempt(request, &Access::Pull);
        let stream = Resuming::open(request, send, Some(blob), patience)?;
        let name = self.session.name.clone();
        let mismatch =
            move || dunnage_store::damaged!("digest mismatch: {name} gave other bytes for {blob}");
        Ok(Box::new(Verified::new(stream, blob).on_damage(mismatch)))
    }

    fn manifest(&self, digest: Digest) -> Result<Option<Vec<u8>>> {
        self.get_manifest(&digest.to_string(), &Access::Pull)
    }

    fn tagged(&self, tag: &str) -> Result<Option<Vec<u8>>> {
        self.get_manifest(self.checked(tag)?, &Access::Pull)
    }

    fn referrers(&self, subject: Digest) -> Result<Vec<Descriptor>> {
        self.list_referrers(subject, &Access::Pull)
    }

    fn origin(&self, _blob: Digest) -> Option<Reference> {
        Some(Reference::Registry(
            self.session.name.to_string().parse().ok()?,
        ))
    }
}

impl Sink for Repository {
    fn put_blob(&self, blob: Content, from: &dyn Source) -> Result<()> {
        if lock(&self.known).contains_key(&blob.digest) {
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
        lock(&self.known).insert(blob.digest, presence);
        lock(&self.session.host.holders).insert(blob.digest, self.session.name.path.clone());
        Ok(())
    }

    fn put_manifest(&self, manifest: &Manifest, tag: Option<&str>) -> Result<()> {
        let unlisted_under = self.store_manifest(manifest, tag)?;
        unlisted_under.map_or(Ok(()), |subject| {
            self.add_to_fallback_tag(subject, &[manifest.descriptor()])
        })
    }

    /// Rewrites each subject's list once, since that takes three requests.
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
        unlisted
            .iter()
            .try_for_each(|(subject, entries)| self.add_to_fallback_tag(*subject, entries))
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
