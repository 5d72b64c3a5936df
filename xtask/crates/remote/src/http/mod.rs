//! HTTP for large files on imperfect networks: every wait is bounded, what may pass is retried, and a download resumes.

mod client;
mod patience;
mod response;
mod resume;

use dunnage_oci::{BlobReader, Verified};
use dunnage_store::{Content, Result, bad_input, progress};
use reqwest::header::HeaderValue;
use reqwest::{Method, Url};

pub(crate) use client::{Body, Client, PlainHttp, Request, authority, client_builder, is_loopback};
pub use patience::Patience;
pub(crate) use patience::{Attempt, AttemptError};
pub(crate) use response::Response;
pub(crate) use resume::Resuming;

/// Streams a file, [`Verified`] if it is `expected`. A user and password in the URL go to that server alone.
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

    let mut url = Url::parse(url).map_err(|error| bad_input!("{label}: not a URL: {error}"))?;
    if !["http", "https"].contains(&url.scheme()) {
        return Err(bad_input!(
            "{label}: the URL must start with https:// or http://"
        ));
    }
    let login = take_login(&mut url);
    let name = shown(&url);
    // A mirror may fetch the whole file before it answers.
    let wait = patience.for_size(expected.map_or(USUAL_PACKAGE, |content| content.size));
    let request = Request::new(Method::GET, url).waiting(wait);
    let send = move |request: &Request| CLIENT.send(request, login.as_ref(), &patience);
    let stream =
        Resuming::open(request, send, expected, patience).map_err(|error| error.within(label))?;
    let stream = progress::bytes(label, stream.size().unwrap_or(0)).wrap_read(stream);
    let Some(expected) = expected else {
        return Ok(Box::new(stream));
    };
    let mismatch = move || dunnage_store::damaged!("digest mismatch: {name} is not {expected}");
    Ok(Box::new(
        Verified::new(stream, expected).on_damage(mismatch),
    ))
}

const USUAL_PACKAGE: u64 = 500_000_000;

fn take_login(url: &mut Url) -> Option<HeaderValue> {
    if url.username().is_empty() && url.password().is_none() {
        return None;
    }
    let decode = |text: &str| {
        percent_encoding::percent_decode_str(text)
            .decode_utf8_lossy()
            .into_owned()
    };
    let login = basic(
        &decode(url.username()),
        &decode(url.password().unwrap_or_default()),
    );
    url.set_username("")
        .and(url.set_password(None))
        .expect("an HTTP URL has a host");
    Some(login)
}

/// An `Authorization` header for a user and a password.
pub(crate) fn basic(user: &str, password: &str) -> HeaderValue {
    use base64::prelude::{BASE64_STANDARD, Engine};
    let encoded = BASE64_STANDARD.encode(format!("{user}:{password}"));
    let mut header = HeaderValue::try_from(format!("Basic {encoded}")).expect("base64 is ASCII");
    header.set_sensitive(true);
    header
}

/// A URL without the places where secrets travel: the login, the query, and a conda channel's `/t/TOKEN/`.
pub fn shown(url: &Url) -> String {
    let mut parts: Vec<_> = url.path().split('/').collect();
    if let Some(token) = parts
        .iter()
        .position(|part| *part == "t")
        .and_then(|at| parts.get_mut(at + 1))
    {
        *token = "***";
    }
    format!("{}://{}{}", url.scheme(), authority(url), parts.join("/"))
}
