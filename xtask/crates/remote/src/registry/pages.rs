//! Lists that a registry gives a page at a time.

use dunnage_oci::MAX_DOCUMENT;
use dunnage_store::{Result, failed};
use reqwest::header::LINK;
use reqwest::{Method, Url};

use super::session::{Access, Session};
use crate::http::{Request, Response};

/// Some registries give only 50 tags a page.
const MAX_PAGES: usize = 2000;
const MAX_BYTES: usize = 256 << 20;

impl Session {
    /// The body of every page, or `None` if the first answer has a status that `is_unsupported`.
    pub fn pages(
        &self,
        path: &str,
        access: &Access,
        is_unsupported: fn(u16) -> bool,
    ) -> Result<Option<Vec<Vec<u8>>>> {
        let mut request = self.request(Method::GET, path)?;
        let mut pages = Vec::new();
        let mut bytes = 0;

        while pages.len() < MAX_PAGES && bytes < MAX_BYTES {
            let answer = self.patience().retry(|| {
                let response = self.attempt_allowing_refusal(&request, access)?;
                if pages.is_empty() && is_unsupported(response.status()) {
                    return Ok(None);
                }
                let mut response = self.unless_refused(response)?.successful()?;
                Ok(Some((response.read(MAX_DOCUMENT)?, next_page(&response))))
            })?;
            let Some((page, next)) = answer else {
                return Ok(None);
            };

            bytes += page.len();
            pages.push(page);
            match next {
                Some(next) => request = Request::new(Method::GET, next),
                None => return Ok(Some(pages)),
            }
        }
        Err(failed!(
            "{}/{path} has not ended after {} pages",
            self.name,
            pages.len()
        ))
    }
}

/// The target of `Link: <TARGET>; rel="next"`.
fn next_page(response: &Response) -> Option<Url> {
    let links = response.headers(LINK).flat_map(|header| header.split('<'));
    let (target, _) = links
        .filter_map(|link| link.split_once('>'))
        .find(|(_, relation)| relation.contains("next"))?;
    response.url().join(target).ok()
}
