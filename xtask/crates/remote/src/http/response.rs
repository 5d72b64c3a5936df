//! An answer, whose body is read with a limit on silence.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use dunnage_store::{Error, Result, bad_input, failed, text};
use reqwest::Url;
use reqwest::header::{AsHeaderName, LOCATION, RETRY_AFTER};
use serde_json::Value;

use super::client::{classify, wait_for};
use super::{Attempt, shown};

pub(crate) struct Response {
    inner: reqwest::Response,
    url: Url,
    silence: Duration,
}

impl Response {
    pub(super) fn new(inner: reqwest::Response, silence: Duration) -> Self {
        Self {
            url: inner.url().clone(),
            inner,
            silence,
        }
    }

    /// Who answered, after any redirects.
    pub fn url(&self) -> &Url {
        &self.url
    }

    pub fn status(&self) -> u16 {
        self.inner.status().as_u16()
    }

    pub fn header(&self, name: impl AsHeaderName) -> Option<&str> {
        self.headers(name).next()
    }

    pub fn headers(&self, name: impl AsHeaderName) -> impl Iterator<Item = &str> {
        self.inner
            .headers()
            .get_all(name)
            .into_iter()
            .filter_map(|value| value.to_str().ok())
    }

    pub fn location(&self) -> Result<Url> {
        let location = self
            .header(LOCATION)
            .and_then(|location| self.url.join(location).ok());
        location.ok_or_else(|| {
            failed!(
                "{} answered {} with no usable Location",
                shown(&self.url),
                self.status()
            )
        })
    }

    pub(super) fn retry_after(&self) -> Option<Duration> {
        let text = self.header(RETRY_AFTER)?.trim();
        let until_date = || {
            httpdate::parse_http_date(text)
                .ok()?
                .duration_since(SystemTime::now())
                .ok()
        };
        text.parse()
            .ok()
            .map(Duration::from_secs)
            .or_else(until_date)
    }

    /// The next piece of the body.
    pub(super) fn piece(&mut self) -> Attempt<Option<Bytes>> {
        wait_for(&self.url, self.silence, self.inner.chunk())?
            .map_err(|error| classify(&self.url, error))
    }

    /// A small body.
    pub fn read(&mut self, limit: u64) -> Attempt<Vec<u8>> {
        let mut body = Vec::new();
        while let Some(piece) = self.piece()? {
            if (body.len() + piece.len()) as u64 > limit {
                return Err(
                    bad_input!("{} is over the limit of {limit} bytes", shown(&self.url)).into(),
                );
            }
            body.extend_from_slice(&piece);
        }
        Ok(body)
    }

    pub fn successful(self) -> Result<Self> {
        if self.inner.status().is_success() {
            Ok(self)
        } else {
            Err(self.into_error())
        }
    }

    /// The status, with the reasons in a registry's form. Any other body may be a page that repeats the request.
    pub fn into_error(mut self) -> Error {
        const LONGEST_REASON: usize = 300;
        let body: Value =
            serde_json::from_slice(&self.read(64 << 10).unwrap_or_default()).unwrap_or_default();
        let reasons = body["errors"].as_array().into_iter().flatten().take(3);
        let reasons =
            reasons.filter_map(|reason| reason["message"].as_str().or(reason["code"].as_str()));
        let reasons: String = reasons
            .flat_map(|reason| ": ".chars().chain(reason.chars().take(LONGEST_REASON)))
            .collect();
        failed!(
            "{} answered {}{}",
            shown(&self.url),
            self.inner.status(),
            text::printable(&reasons)
        )
    }
}
