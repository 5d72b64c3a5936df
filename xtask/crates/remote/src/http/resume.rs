//! A download that goes on where its connection broke.

use std::io::{self, Read};

use bytes::{Buf, Bytes};
use dunnage_store::{Content, Result, damaged, failed};
use reqwest::header::{CONTENT_LENGTH, CONTENT_RANGE, ETAG, LAST_MODIFIED, RANGE};

use super::{Attempt, AttemptError, Patience, Request, Response, Tries, shown};

pub(crate) struct Resuming<S> {
    request: Request<'static>,
    send: S,
    patience: Patience,
    expected: Option<Content>,
    size: Option<u64>,
    /// The `ETag` or `Last-Modified`. Without a digest, it shows that two answers are of one file.
    validator: Option<String>,
    response: Option<Response>,
    /// How many bytes of the file have come.
    received: u64,
    /// How many of those the current answer will send again before anything new.
    to_skip: u64,
    unread: Bytes,
}

impl<S: Fn(&Request) -> Attempt<Response>> Resuming<S> {
    pub fn open(
        request: Request<'static>,
        send: S,
        expected: Option<Content>,
        patience: Patience,
    ) -> Result<Self> {
        let response = patience.retry(|| send(&request))?.successful()?;
        let stated = response
            .header(CONTENT_LENGTH)
            .and_then(|length| length.parse().ok());
        if let (Some(stated), Some(expected)) = (stated, expected)
            && stated != expected.size
        {
            return Err(damaged!(
                "digest mismatch: {} has {stated} bytes, and is not {expected}",
                shown(&request.url)
            ));
        }

        Ok(Self {
            request,
            send,
            patience,
            expected,
            size: expected.map(|content| content.size).or(stated),
            validator: validator(&response),
            response: Some(response),
            received: 0,
            to_skip: 0,
            unread: Bytes::new(),
        })
    }

    pub fn size(&self) -> Option<u64> {
        self.size
    }

    fn reconnect(&mut self) -> Attempt<Response> {
        let range = format!("bytes={}-", self.received);
        self.request
            .headers
            .insert(RANGE, range.parse().expect("digits are a valid header"));
        let response = (self.send)(&self.request)?.successful()?;
        let name = shown(&self.request.url);

        let is_unchanged = self.validator.is_some() && self.validator == validator(&response);
        let can_resume = self.received == 0 || self.expected.is_some() || is_unchanged;
        if !can_resume {
            let error =
                failed!("{name}: the connection broke, and the file may have changed since");
            return Err(error.into());
        }

        // A server may ignore the range, and start again.
        let start = if response.status() == 206 {
            range_start(&response)
        } else {
            Some(0)
        };
        let repeated = start.and_then(|start| self.received.checked_sub(start));
        self.to_skip = repeated.ok_or_else(|| failed!("{name} sent another range than {range}"))?;
        Ok(response)
    }

    /// The next bytes that are new, or none at the end.
    fn advance(&mut self) -> Attempt<Bytes> {
        let mut response = match self.response.take() {
            Some(response) => response,
            None => self.reconnect()?,
        };
        while let Some(mut piece) = response.piece()? {
            let old = self.to_skip.min(piece.len() as u64);
            self.to_skip -= old;
            piece.advance(old as usize);
            if !piece.is_empty() {
                self.received += piece.len() as u64;
                self.response = Some(response);
                return Ok(piece);
            }
        }

        let received = self.received;
        if let Some(size) = self.size
            && received < size
        {
            let name = shown(&self.request.url);
            let error = failed!("{name} is truncated: {received} of {size} bytes");
            return Err(AttemptError::Broken(error));
        }
        self.size = Some(received);
        Ok(Bytes::new())
    }
}

impl<S: Fn(&Request) -> Attempt<Response>> Read for Resuming<S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // Only failures with no progress between them count, so a long download survives any number
        // of cuts.
        let mut tries = Tries::default();
        while self.unread.is_empty() && self.size.is_none_or(|size| self.received < size) {
            match self.advance() {
                Ok(piece) => self.unread = piece,
                Err(failure) => tries.pause_or_give_up(failure, &self.patience)?,
            }
        }
        let count = buffer.len().min(self.unread.len());
        self.unread.copy_to_slice(&mut buffer[..count]);
        Ok(count)
    }
}

fn validator(response: &Response) -> Option<String> {
    response
        .header(ETAG)
        .or(response.header(LAST_MODIFIED))
        .map(str::to_owned)
}

/// `FIRST` of `Content-Range: bytes FIRST-LAST/SIZE`.
fn range_start(response: &Response) -> Option<u64> {
    let range = response.header(CONTENT_RANGE)?.strip_prefix("bytes ")?;
    let (first, _) = range.split_once('-')?;
    first.parse().ok()
}
