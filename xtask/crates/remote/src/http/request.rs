//! A request that can be sent any number of times.

use std::time::Duration;

use bytes::Bytes;
use dunnage_oci::BlobReader;
use dunnage_store::{Context, Result};
use reqwest::header::{HeaderMap, HeaderName};
use reqwest::{Method, Url};

pub(crate) enum Body<'a> {
    None,
    Bytes(Bytes),
    /// That many bytes, opened anew for each try.
    Stream(u64, &'a (dyn Fn() -> Result<BlobReader> + Sync)),
}

pub(crate) struct Request<'a> {
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
    pub body: Body<'a>,
    /// How long the answer may take to begin, where that is longer than the limit on silence.
    pub(super) wait: Duration,
}

impl<'a> Request<'a> {
    pub fn new(method: Method, url: Url) -> Self {
        Self {
            method,
            url,
            headers: HeaderMap::new(),
            body: Body::None,
            wait: Duration::ZERO,
        }
    }

    pub fn header(mut self, name: HeaderName, value: &str) -> Result<Self> {
        self.headers
            .insert(&name, value.parse().or_bad_input(&name)?);
        Ok(self)
    }

    pub fn body(self, body: Body<'a>) -> Self {
        Self { body, ..self }
    }

    pub fn waiting(self, wait: Duration) -> Self {
        Self { wait, ..self }
    }
}

impl Body<'_> {
    /// Its size and its bytes, unless there is no body.
    pub(super) fn open(&self) -> Result<Option<(u64, BlobReader)>> {
        Ok(match self {
            Self::None => None,
            Self::Bytes(bytes) => {
                let reader = std::io::Cursor::new(bytes.clone());
                Some((bytes.len() as u64, Box::new(reader)))
            }
            Self::Stream(size, open) => Some((*size, open()?)),
        })
    }
}
