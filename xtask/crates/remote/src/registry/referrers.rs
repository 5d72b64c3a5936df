//! What refers to a digest: by the referrers API or, where a registry has none, by an index under a tag.

use dunnage_oci::{Descriptor, Index, MAX_DOCUMENT, canonical_json, media};
use dunnage_store::{Digest, Result, failed};
use reqwest::header::LINK;
use reqwest::{Method, Url};

use super::session::Access;
use super::{Repository, lock};
use crate::http::{Request, Response};

const MAX_PAGES: usize = 100;
const MAX_REWRITES: usize = 5;

impl Repository {
    pub(super) fn list_referrers(
        &self,
        subject: Digest,
        access: &Access,
    ) -> Result<Vec<Descriptor>> {
        match self.referrers_by_api(subject, access)? {
            Some(listed) => Ok(listed),
            None => Ok(self.fallback_index(subject, access)?.manifests),
        }
    }

    /// `None` if the registry has no such API.
    pub(super) fn referrers_by_api(
        &self,
        subject: Digest,
        access: &Access,
    ) -> Result<Option<Vec<Descriptor>>> {
        if self.has_referrers_api.get() == Some(&false) {
            return Ok(None);
        }
        let mut request = self
            .session
            .request(Method::GET, &format!("referrers/{subject}"))?;
        let mut listed = Vec::new();
        for page in 0..MAX_PAGES {
            let answer = self.session.patience().retry(|| {
                let response = self.session.attempt_allowing_refusal(&request, access)?;
                // The specification says 404, but proxies refuse a path that they do not know in many ways.
                if page == 0 && matches!(response.status(), 400..=406 | 501) {
                    return Ok(None);
                }
                let mut response = response.successful()?;
                Ok(Some((response.read(MAX_DOCUMENT)?, next_page(&response))))
            })?;
            let Some((body, next)) = answer else {
                self.has_referrers_api.get_or_init(|| false);
                return Ok(None);
            };
            self.has_referrers_api.get_or_init(|| true);
            listed.extend(
                Index::parse(&body)
                    .map_err(|error| error.within(format_args!("the referrers of {subject}")))?
                    .manifests,
            );
            let Some(next) = next else {
                return Ok(Some(listed));
            };
            request = Request::new(Method::GET, next);
        }
        Err(failed!(
            "{} lists more than {MAX_PAGES} pages of referrers of {subject}",
            self.session.name
        ))
    }

    fn fallback_index(&self, subject: Digest, access: &Access) -> Result<Index> {
        let tag = fallback_tag(subject);
        let Some(bytes) = self.get_manifest(&tag, access)? else {
            return Ok(Index::new(Vec::new()));
        };
        Index::parse(&bytes)
            .map_err(|error| error.within(format_args!("{}:{tag}", self.session.name)))
    }

    /// A tag cannot be changed atomically, so the list is read back, in case another writer has replaced it.
    pub(super) fn add_to_fallback_tag(
        &self,
        subject: Digest,
        entries: &[Descriptor],
    ) -> Result<()> {
        let _listing = lock(&self.listing);
        for _ in 0..MAX_REWRITES {
            let mut index = self.fallback_index(subject, &Access::Push)?;
            let is_missing = |entry: &&Descriptor| {
                index
                    .manifests
                    .iter()
                    .all(|listed| listed.digest != entry.digest)
            };
            let missing: Vec<_> = entries.iter().filter(is_missing).cloned().collect();
            if missing.is_empty() {
                return Ok(());
            }
            index.manifests.extend(missing);
            self.send_manifest(
                &fallback_tag(subject),
                media::OCI_INDEX,
                &canonical_json(&index),
            )?;
        }
        let error = failed!(
            "{}:{} does not keep what is added to it",
            self.session.name,
            fallback_tag(subject)
        );
        Err(error.hint("this tag lists an image's evidence, so it must be mutable"))
    }
}

fn fallback_tag(subject: Digest) -> String {
    format!("sha256-{}", subject.hex())
}

/// The target of `Link: <TARGET>; rel="next"`.
fn next_page(response: &Response) -> Option<Url> {
    let links = response.headers(LINK).flat_map(|header| header.split('<'));
    let (target, _) = links
        .filter_map(|link| link.split_once('>'))
        .find(|(_, relation)| relation.contains("next"))?;
    response.url().join(target).ok()
}
