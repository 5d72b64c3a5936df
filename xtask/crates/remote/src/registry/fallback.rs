//! Referrers in a registry that has no referrers API.
//!
//! The specification lists them in an index under the *shared tag* `sha256-SUBJECT`. A tag cannot
//! be changed atomically, so two writers can lose each other's entries. Evidence that a verdict
//! rests on therefore also gets an *own tag*, `sha256-SUBJECT.REFERRER`, which nothing else writes.

use std::collections::BTreeSet;
use std::sync::{Mutex, OnceLock};

use dunnage_oci::{Descriptor, Index, Manifest, canonical_json, media};
use dunnage_store::{Context, Digest, Result, failed};
use serde::Deserialize;

use super::session::Access;
use super::{Repository, lock};

const MAX_REWRITES: usize = 5;
/// How much of a referrer's digest is in its own tag. A tag has at most 128 characters.
const REFERRER_DIGITS: usize = 32;

/// What this process knows of a repository's own tags.
#[derive(Default)]
pub(super) struct Fallback {
    /// From the registry's tag list, which is asked for once.
    listed: OnceLock<Result<BTreeSet<String>>>,
    written: Mutex<BTreeSet<String>>,
    /// Held while a shared index is rewritten.
    rewriting: Mutex<()>,
}

#[derive(Deserialize)]
struct TagList {
    tags: Option<Vec<String>>,
}

impl Repository {
    pub(super) fn referrers_by_tags(&self, subject: Digest) -> Result<Vec<Descriptor>> {
        let mut referrers = self.shared_index(subject, &Access::Pull)?.manifests;
        let lost = self.lost_from(&referrers, subject, &Access::Pull)?;
        referrers.extend(lost);
        Ok(referrers)
    }

    /// Stores a manifest under its own tag if it needs one, and says whether it did.
    pub(super) fn store_under_own_tag(&self, manifest: &Manifest) -> Result<bool> {
        let Some(subject) = &manifest.subject else {
            return Ok(false);
        };
        if !bears_on_a_verdict(manifest.artifact_type())
            || self.has_referrers_api(subject.digest)?
        {
            return Ok(false);
        }

        let tag = own_tag(subject.digest, manifest.digest());
        if self.is_new(manifest) || self.resolve(&tag)? != Some(manifest.digest()) {
            self.send_manifest(&tag, manifest.media_type(), manifest.bytes())?;
        }
        lock(&self.fallback.written).insert(tag);
        Ok(true)
    }

    /// Adds entries, and reads the index back in case another writer has replaced it.
    pub(super) fn add_to_shared_index(
        &self,
        subject: Digest,
        entries: &[Descriptor],
    ) -> Result<()> {
        let _rewriting = lock(&self.fallback.rewriting);
        let tag = shared_tag(subject);
        let mut missing = Vec::new();

        for _ in 0..MAX_REWRITES {
            let mut index = self.shared_index(subject, &Access::Push)?;
            missing = entries.to_vec();
            missing.retain(|entry| {
                index
                    .manifests
                    .iter()
                    .all(|listed| listed.digest != entry.digest)
            });
            if missing.is_empty() {
                return Ok(());
            }

            index.manifests.extend(missing.iter().cloned());
            // Mending is for other tools. Our readers ask the tags themselves, so it may fail.
            if let Ok(lost) = self.lost_from(&index.manifests, subject, &Access::Push) {
                index.manifests.extend(lost);
            }
            self.send_manifest(&tag, media::OCI_INDEX, &canonical_json(&index))?;
        }

        let written = lock(&self.fallback.written);
        let has_own_tag = |entry: &Descriptor| written.contains(&own_tag(subject, entry.digest));
        if missing.iter().all(has_own_tag) {
            return Ok(());
        }
        let error = failed!(
            "{}:{tag} does not keep what is added to it",
            self.session.name
        );
        Err(error.hint("this tag lists an image's evidence, so it must be mutable"))
    }

    fn shared_index(&self, subject: Digest, access: &Access) -> Result<Index> {
        let tag = shared_tag(subject);
        let Some(bytes) = self.get_manifest(&tag, access)? else {
            return Ok(Index::new(Vec::new()));
        };
        Index::parse(&bytes)
            .map_err(|error| error.within(format_args!("{}:{tag}", self.session.name)))
    }

    /// The referrers of `subject` that have an own tag, and are not among `listed`.
    fn lost_from(
        &self,
        listed: &[Descriptor],
        subject: Digest,
        access: &Access,
    ) -> Result<Vec<Descriptor>> {
        let mut tags = self.own_tags(subject, access)?;
        for entry in listed {
            tags.remove(&own_tag(subject, entry.digest));
        }

        let mut lost = Vec::new();
        for tag in tags {
            // It may have been deleted since the tags were listed.
            let Some(bytes) = self.get_manifest(&tag, access)? else {
                continue;
            };
            // Another tool may use a tag of the same form for something else.
            if let Ok(manifest) = Manifest::parse(bytes.as_slice())
                && let Some(about) = &manifest.subject
                && own_tag(about.digest, manifest.digest()) == tag
            {
                lost.push(manifest.descriptor());
            }
        }
        Ok(lost)
    }

    fn own_tags(&self, subject: Digest, access: &Access) -> Result<BTreeSet<String>> {
        let listed = self.fallback.listed.get_or_init(|| self.list_tags(access));
        let listed = listed.as_ref().map_err(Clone::clone)?;
        let written = lock(&self.fallback.written);

        let prefix = format!("{}.", shared_tag(subject));
        let is_own_tag = |tag: &&String| {
            tag.strip_prefix(&prefix)
                .is_some_and(|referrer| referrer.len() == REFERRER_DIGITS)
        };
        Ok(listed.union(&written).filter(is_own_tag).cloned().collect())
    }

    /// A list that cannot be read is an error, since it may hide a failed gate.
    fn list_tags(&self, access: &Access) -> Result<BTreeSet<String>> {
        let subject = format!("cannot list the tags of {}", self.session.name);
        let has_no_list = |status| matches!(status, 404 | 405 | 501);
        let pages = self
            .session
            .pages("tags/list", access, has_no_list)
            .map_err(|error| error.within(&subject))?;

        let mut tags = BTreeSet::new();
        for page in pages.unwrap_or_default() {
            let page: TagList = serde_json::from_slice(&page).or_failed(&subject)?;
            tags.extend(page.tags.unwrap_or_default());
        }
        Ok(tags)
    }
}

fn bears_on_a_verdict(artifact_type: &str) -> bool {
    media::OF_A_VERDICT.contains(&artifact_type)
}

fn shared_tag(subject: Digest) -> String {
    format!("sha256-{}", subject.hex())
}

fn own_tag(subject: Digest, referrer: Digest) -> String {
    format!(
        "{}.{}",
        shared_tag(subject),
        &referrer.hex()[..REFERRER_DIGITS]
    )
}
