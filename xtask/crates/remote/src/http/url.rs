//! The parts of a URL, and keeping its secrets out of messages.

use std::net::IpAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::percent_decode_str;
use reqwest::Url;
use reqwest::header::HeaderValue;

/// `HOST[:PORT]`
pub(crate) fn authority(url: &Url) -> String {
    let host = url.host_str().unwrap_or_default();
    match url.port() {
        Some(port) => format!("{host}:{port}"),
        None => host.into(),
    }
}

pub(crate) fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host == "localhost" || address.is_ok_and(|address| address.is_loopback())
}

/// A URL without its login, its query, and a conda channel's `/t/TOKEN/`.
pub fn shown(url: &Url) -> String {
    let mut parts: Vec<_> = url.path().split('/').collect();
    if let Some(marker) = parts.iter().position(|part| *part == "t")
        && let Some(token) = parts.get_mut(marker + 1)
    {
        *token = "***";
    }
    format!("{}://{}{}", url.scheme(), authority(url), parts.join("/"))
}

/// A label that was cut from the end of a URL may hold some of its login or query.
pub(super) fn shown_label(label: &str, url: &str) -> String {
    let may_hold_a_secret = url.ends_with(label) && url.contains(['@', '?']);
    if !may_hold_a_secret {
        return label.into();
    }
    match Url::parse(url) {
        Ok(url) if url.has_host() => shown(&url),
        _ => "a download".into(),
    }
}

/// Moves a URL's user and password into an `Authorization` header.
pub(super) fn take_login(url: &mut Url) -> Option<HeaderValue> {
    if url.username().is_empty() && url.password().is_none() {
        return None;
    }
    let user = percent_decode_str(url.username()).decode_utf8_lossy();
    let password = percent_decode_str(url.password().unwrap_or_default()).decode_utf8_lossy();
    let login = basic(&user, &password);

    url.set_username("").expect("an HTTP URL has a host");
    url.set_password(None).expect("an HTTP URL has a host");
    Some(login)
}

/// An `Authorization` header for a user and a password.
pub(crate) fn basic(user: &str, password: &str) -> HeaderValue {
    let encoded = BASE64_STANDARD.encode(format!("{user}:{password}"));
    let mut header = HeaderValue::try_from(format!("Basic {encoded}")).expect("base64 is ASCII");
    header.set_sensitive(true);
    header
}
