//! Getting a blob into a repository: by a mount, else in one request, else in chunks.

use std::io::Read;

use bytes::Bytes;
use dunnage_oci::BlobReader;
use dunnage_store::{Content, Context, Result, failed};
use reqwest::header::{CONTENT_RANGE, CONTENT_TYPE, RANGE};
use reqwest::{Method, Url};

use super::Repository;
use super::session::Access;
use crate::http::{Attempt, AttemptError, Body, Request, Response};

/// No chunk size suits every registry, and one request suits nearly all. So chunks are for when that has failed,
/// behind a proxy that limits a body or on a link that breaks, and they shrink with each further failure.
const CHUNK_SIZES: [u64; 3] = [16 << 20, 4 << 20, 1 << 20];
const BINARY: &str = "application/octet-stream";

type Open<'a> = &'a (dyn Fn() -> Result<BlobReader> + Sync);

/// An upload that the registry has begun.
struct Upload {
    location: Url,
    least_chunk: u64,
}

impl Upload {
    fn begun(response: &Response) -> Result<Self> {
        /// Chunks are held in memory.
        const LARGEST_CHUNK: u64 = 128 << 20;
        let least_chunk = response
            .header("oci-chunk-min-length")
            .and_then(|length| length.parse().ok())
            .unwrap_or(0);
        Ok(Self {
            location: response.location()?,
            least_chunk: LARGEST_CHUNK.min(least_chunk),
        })
    }
}

impl Repository {
    pub(super) fn upload(&self, blob: Content, holder: Option<String>, open: Open) -> Result<()> {
        let mut begun = None;
        // Whatever keeps a mount from working, the blob can still be sent.
        if let Some(Ok(response)) = holder.map(|holder| self.mount(blob, holder)) {
            match response.status() {
                201 => return Ok(()),
                202 => begun = Upload::begun(&response).ok(),
                _ => {}
            }
        }
        let mut breaks = 0_usize;
        self.session.patience().retry(|| {
            // Only the answer may have been lost.
            if breaks > 0 && self.has_blob(blob)? {
                return Ok(());
            }
            let upload = begun.take().map_or_else(|| self.begin(), Ok)?;
            let sent = match breaks.checked_sub(1) {
                None => self.finish(upload.location, blob, Body::Stream(blob.size, open)),
                Some(step) => self.send_chunks(
                    upload,
                    blob,
                    open,
                    CHUNK_SIZES[step.min(CHUNK_SIZES.len() - 1)],
                ),
            };
            breaks += usize::from(matches!(
                sent,
                Err(AttemptError::Broken(_) | AttemptError::TimedOut(_))
            ));
            sent
        })
    }

    fn mount(&self, blob: Content, holder: String) -> Result<Response> {
        let mut request = self
            .session
            .request(Method::POST, "blobs/uploads/")?
            .body(Body::Bytes(Bytes::new()));
        request
            .url
            .query_pairs_mut()
            .append_pair("mount", &blob.digest.to_string())
            .append_pair("from", &holder);
        self.session.send(&request, &Access::MountFrom(holder))
    }

    fn begin(&self) -> Attempt<Upload> {
        let request = self
            .session
            .request(Method::POST, "blobs/uploads/")?
            .body(Body::Bytes(Bytes::new()));
        Ok(Upload::begun(
            &self
                .session
                .attempt(&request, &Access::Push)?
                .successful()?,
        )?)
    }

    fn finish(&self, mut location: Url, blob: Content, body: Body) -> Attempt<()> {
        location
            .query_pairs_mut()
            .append_pair("digest", &blob.digest.to_string());
        let wait = self.session.patience().for_size(blob.size);
        self.send_part(
            &Request::new(Method::PUT, location)
                .header(CONTENT_TYPE, BINARY)?
                .body(body)
                .waiting(wait),
        )
        .map(drop)
    }

    fn send_part(&self, request: &Request) -> Attempt<Response> {
        let response = self
            .session
            .attempt_allowing_refusal(request, &Access::Push)?;
        match response.status() {
            // A token that does not outlast the request, an upload that was forgotten, or a body that is too large.
            401 => Err(AttemptError::Broken(self.session.refusal(response))),
            404 | 413 | 416 => Err(AttemptError::Broken(response.into_error())),
            403 => Err(self.session.refusal(response).into()),
            _ => Ok(response.successful()?),
        }
    }

    fn send_chunks(&self, upload: Upload, blob: Content, open: Open, size: u64) -> Attempt<()> {
        let (mut location, mut reader, mut start) = (upload.location, open()?, 0);
        while start < blob.size {
            let mut chunk = vec![0; size.max(upload.least_chunk).min(blob.size - start) as usize];
            reader
                .read_exact(&mut chunk)
                .or_failed("cannot read what is to be sent")?;
            let end = start + chunk.len() as u64;
            location = self.send_chunk(location, start, chunk.into())?;
            start = end;
        }
        self.finish(location, blob, Body::Bytes(Bytes::new()))
    }

    /// Gives where the next chunk goes. After a failure it asks how much has arrived, and sends the rest.
    fn send_chunk(&self, mut location: Url, start: u64, chunk: Bytes) -> Attempt<Url> {
        let (end, patience) = (start + chunk.len() as u64, self.session.patience());
        let mut is_retry = false;
        // The inner failures are those that another try of this chunk cannot mend.
        patience.retry(|| {
            let mut from = start;
            if std::mem::replace(&mut is_retry, true) {
                match self.progress(&location) {
                    Ok((next, arrived)) if (start..=end).contains(&arrived) => {
                        (location, from) = (next, arrived)
                    }
                    _ => {
                        return Ok(Err(AttemptError::Broken(failed!(
                            "{} lost a part of an upload",
                            self.session.name
                        ))));
                    }
                }
            }
            if from == end {
                return Ok(Ok(location.clone()));
            }
            let request = Request::new(Method::PATCH, location.clone())
                .header(CONTENT_TYPE, BINARY)?
                .header(CONTENT_RANGE, &format!("{from}-{}", end - 1))?
                .body(Body::Bytes(chunk.slice((from - start) as usize..)))
                .waiting(patience.for_size(end - from));
            match self.send_part(&request) {
                Ok(response) => Ok(Ok(response.location().unwrap_or_else(|_| location.clone()))),
                // The first chunk tries the size out.
                Err(broken @ AttemptError::Broken(_)) if start == 0 => Ok(Err(broken)),
                Err(failure) => Err(failure),
            }
        })?
    }

    /// Where an upload goes on, and how many bytes it has.
    fn progress(&self, location: &Url) -> Result<(Url, u64)> {
        let response = self
            .session
            .send(&Request::new(Method::GET, location.clone()), &Access::Push)?
            .successful()?;
        let last = response
            .header(RANGE)
            .and_then(|range| range.rsplit('-').next()?.parse::<u64>().ok());
        // `0-0` stands for nothing at all.
        let arrived = last
            .filter(|last| *last > 0)
            .map_or(0, |last| last.saturating_add(1));
        Ok((
            response.location().unwrap_or_else(|_| location.clone()),
            arrived,
        ))
    }
}
