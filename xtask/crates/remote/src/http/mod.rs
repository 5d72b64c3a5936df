//! HTTP for large files on imperfect networks: every wait is bounded, a failure that may pass is
//! retried, and a download resumes.

mod client;
mod patience;
mod request;
mod response;
mod resume;
mod url;

use dunnage_oci::{BlobReader, Verified};
use dunnage_store::{Content, Result, bad_input, damaged, progress};
use reqwest::{Method, Url};

pub(crate) use client::{Client, PlainHttp, client_builder};
pub use patience::Patience;
pub(crate) use patience::{Attempt, AttemptError, Tries};
pub(crate) use request::{Body, Request};
pub(crate) use response::Response;
pub(crate) use resume::Resuming;
pub use url::shown;
pub(crate) use url::{authority, basic, is_loopback};

/// The size that is assumed of a file that is not pinned yet.
const USUAL_PACKAGE: u64 = 500_000_000;

/// Streams a file, [`Verified`] if it is `expected`. A login in the URL goes to that server alone.
pub fn download(url: &str, expected: Option<Content>, label: &str) -> Result<BlobReader> {
    download_with(Patience::default(), url, expected, label)
}

/// [`download`] with other limits.
pub fn download_with(
    patience: Patience,
    url: &str,
    expected: Option<Content>,
    label: &str,
) -> Result<BlobReader> {
    static CLIENT: Client = Client::new(PlainHttp::UnlessDowngraded, Vec::new());

    let label = url::shown_label(label, url);
    let mut url = Url::parse(url).map_err(|error| bad_input!("{label}: not a URL: {error}"))?;
    if !["http", "https"].contains(&url.scheme()) {
        return Err(bad_input!(
            "{label}: the URL must start with https:// or http://"
        ));
    }
    let login = url::take_login(&mut url);
    let name = shown(&url);

    // A mirror may fetch the whole file before it answers.
    let wait = patience.for_size(expected.map_or(USUAL_PACKAGE, |content| content.size));
    let request = Request::new(Method::GET, url).waiting(wait);
    let send = move |request: &Request| CLIENT.send(request, login.as_ref(), &patience);
    let stream =
        Resuming::open(request, send, expected, patience).map_err(|error| error.within(&label))?;
    let stream = progress::bytes(&label, stream.size().unwrap_or(0)).wrap_read(stream);

    let Some(expected) = expected else {
        return Ok(Box::new(stream));
    };
    let mismatch = move || damaged!("digest mismatch: {name} is not {expected}");
    let verified = Verified::new(stream, expected).on_damage(mismatch);
    Ok(Box::new(verified))
}
