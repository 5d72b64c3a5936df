//! What refers to a digest: by the referrers API or, where a registry has none, by tags.

use dunnage_oci::{Descriptor, Index};
use dunnage_store::{Digest, Result};

use super::Repository;
use super::session::Access;

impl Repository {
    pub(super) fn list_referrers(&self, subject: Digest) -> Result<Vec<Descriptor>> {
        match self.referrers_by_api(subject, &Access::Pull)? {
            Some(listed) => Ok(listed),
            None => self.referrers_by_tags(subject),
        }
    }

    /// Asks about `subject`, unless an earlier answer has settled it.
    pub(super) fn has_referrers_api(&self, subject: Digest) -> Result<bool> {
        match self.referrers_api.get() {
            Some(known) => Ok(*known),
            None => Ok(self.referrers_by_api(subject, &Access::Push)?.is_some()),
        }
    }

    /// `None` if the registry has no such API.
    fn referrers_by_api(
        &self,
        subject: Digest,
        access: &Access,
    ) -> Result<Option<Vec<Descriptor>>> {
        if self.referrers_api.get() == Some(&false) {
            return Ok(None);
        }

        // The specification says 404, but proxies refuse a path that they do not know in many ways.
        let is_unsupported = |status| matches!(status, 400..=406 | 501);
        let pages = self
            .session
            .pages(&format!("referrers/{subject}"), access, is_unsupported)?;
        self.referrers_api.get_or_init(|| pages.is_some());
        let Some(pages) = pages else {
            return Ok(None);
        };

        let mut listed = Vec::new();
        for page in pages {
            let index = Index::parse(&page)
                .map_err(|error| error.within(format_args!("the referrers of {subject}")))?;
            listed.extend(index.manifests);
        }
        Ok(Some(listed))
    }
}
