//! An answer, whose body is read with a limit on silence.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use dunnage_store::{Error, Result, bad_input, failed, text};
use reqwest::Url;
use reqwest::header::{AsHeaderName, LOCATION, RETRY_AFTER};
use serde_json::Value;

use super::client::{classify, wait_for};
use super::{Attempt, shown};

const MAX_ERROR_BODY: u64 = 64 << 10;
const MAX_REASONS: usize = 3;
const LONGEST_REASON: usize = 300;
/// A shorter value of a query would be found in ordinary words too.
const SHORTEST_SECRET: usize = 4;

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

    /// `Retry-After` is a number of seconds, or a date.
    pub(super) fn retry_after(&self) -> Option<Duration> {
        let text = self.header(RETRY_AFTER)?.trim();
        if let Ok(seconds) = text.parse() {
            return Some(Duration::from_secs(seconds));
        }
        let date = httpdate::parse_http_date(text).ok()?;
        date.duration_since(SystemTime::now()).ok()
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

    /// The status, with the reasons that a registry gives.
    pub fn into_error(self) -> Error {
        self.into_error_and_codes().0
    }

    /// Also gives the registry's error codes, such as `BLOB_UNKNOWN`.
    pub fn into_error_and_codes(mut self) -> (Error, Vec<String>) {
        // A body in any other form is not shown: it may be a page that repeats the request.
        let body = self.read(MAX_ERROR_BODY).unwrap_or_default();
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();

        let mut message = format!("{} answered {}", shown(&self.url), self.inner.status());
        let mut codes = Vec::new();
        for reason in body["errors"]
            .as_array()
            .into_iter()
            .flatten()
            .take(MAX_REASONS)
        {
            let code = reason["code"].as_str();
            if let Some(said) = reason["message"].as_str().or(code) {
                let said: String = self
                    .without_secrets(said)
                    .chars()
                    .take(LONGEST_REASON)
                    .collect();
                message += &format!(": {}", text::printable(&said));
            }
            if let Some(code) = code {
                codes.push(code.to_owned());
            }
        }
        (failed!("{message}"), codes)
    }

    /// A server may quote the request. So this hides the query, whole or value by value.
    fn without_secrets(&self, said: &str) -> String {
        let Some(query) = self.url.query().filter(|query| !query.is_empty()) else {
            return said.to_owned();
        };
        let mut said = said.replace(query, "***");
        let as_sent = query
            .split('&')
            .filter_map(|pair| Some(pair.split_once('=')?.1.into()));
        let decoded = self.url.query_pairs().map(|(_, value)| value);
        for value in as_sent.chain(decoded) {
            if value.len() >= SHORTEST_SECRET {
                said = said.replace(&*value, "***");
            }
        }
        said
    }
}
